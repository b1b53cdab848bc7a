"""Load a model from a directory or the Hub, and report load and startup errors."""

import json
import shutil
import socket

import pytest
import torch
from timm.layers import GluMlp

from models.loading import load_model
from testkit import oracles
from testkit.hub import start_mock_hub
from testkit.images import CAT_PATH
from testkit.loading import get_load_error
from testkit.servers import run_cli


@pytest.fixture
def model_directory(small_mixer, tmp_path):
    return shutil.copytree(small_mixer, tmp_path / "copy")


def update_config(directory, **overrides):
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | overrides))


@pytest.mark.parametrize("spec", ["nonexistent", "./no/such", "runs/best.pth", ""])
def test_nonexistent_model_is_rejected(spec):
    assert "no such file or directory" in get_load_error(spec)


@pytest.mark.parametrize(
    ("filename", "truncated_message", "missing_message"),
    [
        ("config.json", "config.json is not valid JSON", "has no timm or transformers config.json"),
        ("model.safetensors", "model.safetensors is corrupt", "model.safetensors is missing"),
    ],
)
def test_truncated_or_missing_file_is_rejected(
    model_directory, filename, truncated_message, missing_message
):
    path = model_directory / filename
    path.write_bytes(path.read_bytes()[:-40])
    assert truncated_message in get_load_error(model_directory)
    path.unlink()
    assert missing_message in get_load_error(model_directory)


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        (
            {"architecture": "test_resnet", "pretrained_cfg": {}},
            "is missing, but test_resnet expects",
        ),
        ({"architecture": "nonexistent"}, "no architecture nonexistent"),
        ({"pretrained_cfg": {"crop_mode": "corner"}}, "crop_mode"),
        ({"label_names": ["one"]}, "1 labels but the model has 1000"),
        ({"mixserve_format": 99}, "upgrade mixserve"),
    ],
)
def test_unsupported_config_is_rejected(model_directory, overrides, expected_message):
    update_config(model_directory, **overrides)
    assert expected_message in get_load_error(model_directory)


def test_border_crop_mode_is_supported(model_directory):
    update_config(model_directory, pretrained_cfg={"crop_mode": "border"})
    assert load_model(str(model_directory)).metadata.preprocessing.crop_mode == "border"


def test_gmixer_state_dict_error_names_architecture(tmp_path):
    path = tmp_path / "model.pt"
    torch.save(oracles.create_small_timm_mixer(mlp_layer=GluMlp).state_dict(), path)
    assert "gMixer" in get_load_error(path)


def test_missing_tensor_error_names_key(tmp_path):
    state_dict = oracles.create_small_timm_mixer().state_dict()
    del state_dict["blocks.1.norm2.bias"]
    torch.save(state_dict, tmp_path / "partial.pth")
    assert "blocks.1.norm2.bias is missing" in get_load_error(tmp_path / "partial.pth")


def test_pickled_code_never_runs(tmp_path):
    marker_path = tmp_path / "executed"

    class Payload:
        def __reduce__(self):
            return open, (str(marker_path), "w")

    torch.save({"head.weight": Payload()}, tmp_path / "code.pth")
    assert "never run" in get_load_error(tmp_path / "code.pth")
    assert not marker_path.exists()


def test_label_descriptions_become_class_names(model_directory):
    ids = [f"id{index}" for index in range(1000)]
    update_config(model_directory, label_names=ids, label_descriptions={"id1": "the second"})
    labels = load_model(str(model_directory)).metadata.labels
    assert labels.names[:2] == ("id0", "the second")
    assert labels.ids[1] == "id1"


@pytest.mark.slow
def test_hub_model_loads_from_cache_when_hub_is_unreachable(small_mixer, tmp_path):
    with start_mock_hub({"some/mixer": small_mixer}, tmp_path) as hub_env:
        online_run = run_cli("predict", CAT_PATH, "--model", "some/mixer", env=hub_env)
        unknown_model_run = run_cli("summary", "--model", "some/other", env=hub_env)
    assert online_run.returncode == 0, online_run.stderr
    assert unknown_model_run.returncode == 2
    assert "returned HTTP 404" in unknown_model_run.stderr
    offline_run = run_cli("predict", CAT_PATH, "--model", "some/mixer", env=hub_env)
    assert offline_run.stdout == online_run.stdout
    uncached_run = run_cli("serve", "--port", 0, "--model", "some/third", env=hub_env)
    assert uncached_run.returncode == 2
    [message] = uncached_run.stderr.splitlines()
    assert "the download from the Hub failed" in message


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        (["--device", "cuda:99"], "cuda:99"),
        (["--device", "gpu"], "--device is not valid"),
        (["--api-key", ""], "--api-key is not valid"),
        (["--workers", "2", "--model", "nonexistent"], "no such file"),
    ],
)
@pytest.mark.slow
def test_startup_failure_exits_with_one_line_error(flags, expected_message):
    process = run_cli("serve", "--port", 0, *flags, timeout=120)
    [message] = process.stderr.splitlines()
    assert process.returncode == 2
    assert expected_message in message


def test_port_in_use_error_suggests_flags():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        process = run_cli("serve", "--port", listener.getsockname()[1])
    assert "choose another --host or --port" in process.stderr
