"""Load checkpoints in the layouts that training tools write, and compare with the saved module."""

import argparse
import json
import pickle
import shutil
import zipfile
from functools import cache

import huggingface_hub
import numpy as np
import pytest
import timm
import torch
import torchvision
from torch import nn
from torch.optim.swa_utils import AveragedModel

from models.loading import load_model
from testkit import oracles
from testkit.hub import start_mock_hub
from testkit.loading import get_load_error

TIMM = "test_resnet"
TORCHVISION = "torchvision:squeezenet1_1"
HUB_PATH_TEMPLATE = "/{repo_id}/resolve/{revision}/{filename}"


@cache
def get_network(architecture=None):
    """Return a shared 3-class network. If `architecture` is None, it is an MLP-Mixer."""
    torch.manual_seed(0)
    if architecture is None:
        return oracles.create_small_timm_mixer(num_classes=3, img_size=32)
    if architecture == TORCHVISION:
        return torchvision.models.squeezenet1_1(num_classes=3).eval()
    module = timm.create_model(architecture, num_classes=3)
    module(torch.randn(2, 3, 32, 32))  # updates the batch norms' running statistics
    return oracles.randomize_weights(module, module.fc)


def add_prefix(prefix, state_dict):
    return {prefix + key: tensor for key, tensor in state_dict.items()}


def zero_tensors(state_dict):
    return {key: torch.zeros_like(tensor) for key, tensor in state_dict.items()}


def wrap_submodules(attribute_name, state_dict):
    """Insert `attribute_name` into each key, as if each top-level submodule had a wrapper."""
    return {key.replace(".", f".{attribute_name}.", 1): value for key, value in state_dict.items()}


def build_optimizer_state():
    state = {index: {"exp_avg": torch.ones(2, 2)} for index in range(3)}
    return {"state": state, "param_groups": [{}]}


@pytest.fixture
def save_checkpoint(tmp_path):
    def save_checkpoint(content, **options):
        path = tmp_path / "saved.pt"
        torch.save(content, path, **options)
        return str(path)

    return save_checkpoint


@torch.no_grad()
def assert_same_logits(spec, original, architecture=None, **options):
    model = load_model(str(spec), architecture=architecture, overrides={"size": 32}, **options)
    images = torch.randn(2, 3, 32, 32)
    assert torch.allclose(model.network.module(images), original(images), atol=1e-4)


# Functions from a state dict to a checkpoint.
CHECKPOINT_LAYOUTS = {
    "state dict": lambda state_dict: state_dict,
    "ema": lambda state_dict: {
        "state_dict": zero_tensors(state_dict),
        "state_dict_ema": add_prefix("module.", state_dict),
    },
    "lightning": lambda state_dict: {
        "state_dict": add_prefix("model.", state_dict) | {"loss.weight": torch.ones(3)},
        "optimizer_states": [build_optimizer_state()],
    },
    # "cinema" contains "ema", but must not be selected as the EMA weights.
    "lightning ema": lambda state_dict: {
        "state_dict": add_prefix("cinema.", zero_tensors(state_dict))
        | add_prefix("ema.module.", state_dict)
    },
    "timm wrapper": lambda state_dict: add_prefix("timm_model.", state_dict),
    "custom training loop": lambda state_dict: {
        "weights": state_dict,
        "accuracy": np.float64(0.9),
        "epoch": np.int64(3),
        "losses": np.ones(3, np.float32),
        "opt": build_optimizer_state(),
    },
    "compiled": lambda state_dict: {
        "net": add_prefix("_orig_mod.module.", wrap_submodules("_orig_mod", state_dict))
    },
    "data-parallel submodules": lambda state_dict: wrap_submodules("module", state_dict),
}


@pytest.mark.parametrize("layout", CHECKPOINT_LAYOUTS)
@pytest.mark.parametrize("architecture", [None, TIMM, TORCHVISION])
def test_checkpoint_layout_loads(save_checkpoint, architecture, layout):
    original = get_network(architecture)
    path = save_checkpoint(CHECKPOINT_LAYOUTS[layout](original.state_dict()))
    assert_same_logits(path, original, architecture)


@pytest.mark.parametrize("architecture", [None, TIMM])
def test_averaged_model_weights_are_preferred(save_checkpoint, architecture):
    original = get_network(architecture)
    checkpoint = {
        "model": zero_tensors(original.state_dict()),
        "model_ema": AveragedModel(original).state_dict(),
    }
    assert_same_logits(save_checkpoint(checkpoint), original, architecture)


def test_legacy_format_loads_only_if_torch_reads_it_safely(save_checkpoint):
    path = save_checkpoint(get_network().state_dict(), _use_new_zipfile_serialization=False)
    try:
        torch.load(path, weights_only=True)
    except pickle.UnpicklingError:  # as in torch 2.16
        assert "since torch 1.6" in get_load_error(path)
    else:
        assert_same_logits(path, get_network())


def test_timm_training_checkpoint_declares_architecture_and_preprocessing(save_checkpoint):
    original = get_network(TIMM)
    arguments = argparse.Namespace(model=TIMM, mean=[0.1, 0.2, 0.3], crop_pct=None, img_size=48)
    path = save_checkpoint({"arch": TIMM, "args": arguments, "state_dict": original.state_dict()})
    assert_same_logits(path, original)
    preprocessing = load_model(path).metadata.preprocessing
    assert preprocessing.mean == (0.1, 0.2, 0.3)
    assert preprocessing.size == 48


def test_pretrained_tag_sets_preprocessing_and_integer_buffers_keep_dtype(save_checkpoint):
    path = save_checkpoint(get_network(TIMM).state_dict())
    model = load_model(path, architecture=f"{TIMM}.r160_in1k")
    assert model.metadata.preprocessing.size == 160
    assert model.metadata.assumptions.keys() == {"--activation", "labels"}
    assert model.network.module.bn1.num_batches_tracked.dtype == torch.int64


@pytest.mark.parametrize(
    ("filename", "expected_label"), [("timm_train.pth.tar", "car"), ("lightning.ckpt", "cat")]
)
def test_reported_checkpoint_predicts_expected_label(
    shared_data, command, filename, expected_label
):
    directory = shared_data / "reports"
    flags = ["--model", directory / filename, "--labels", directory / "index_to_name.json"]
    flags += ["--backend", "torch", "--format", "jsonl"]
    status, stdout, stderr = command("predict", directory / "reference.png", *flags)
    assert status == 0, stderr
    assert json.loads(stdout)["predictions"][0]["label"] == expected_label


def test_reported_multi_label_model_uses_sigmoid(shared_data):
    model = load_model(str(shared_data / "reports/vit_multi_label"))
    assert model.metadata.activation == "sigmoid"


@pytest.mark.parametrize(
    ("architecture", "head_prefix"), [(None, "head."), (TIMM, "fc."), (TORCHVISION, "classifier.")]
)
def test_missing_head_error_suggests_train_command(save_checkpoint, architecture, head_prefix):
    state_dict = {
        key: tensor
        for key, tensor in get_network(architecture).state_dict().items()
        if not key.startswith(head_prefix)
    }
    path = save_checkpoint(state_dict)
    assert "mixserve train" in get_load_error(path, architecture=architecture)


@pytest.mark.parametrize(("architecture", "head_prefix"), [(None, "head."), (TIMM, "fc.")])
def test_sequential_head_loads_with_one_linear_layer_and_is_rejected_with_two(
    save_checkpoint, architecture, head_prefix
):
    original = get_network(architecture)
    state_dict = {
        key.replace(head_prefix, f"{head_prefix}1."): tensor
        for key, tensor in original.state_dict().items()
    }
    assert_same_logits(save_checkpoint(state_dict), original, architecture, head_activation="none")
    state_dict[f"{head_prefix}3.weight"] = torch.ones(3, 3)
    path = save_checkpoint(state_dict)
    assert f"{head_prefix}1." in get_load_error(path, architecture=architecture)


@pytest.mark.parametrize(
    ("architecture", "expected_message"),
    [
        (None, "--architecture"),
        (TORCHVISION, "not a standard torchvision:squeezenet1_1"),
        ("test_vit", "not a standard test_vit"),
        (f"{TIMM}.nonexistent", "no pretrained tag"),
        ("torchvision:nonexistent", "no classifier nonexistent"),
    ],
)
def test_incorrect_architecture_is_rejected(save_checkpoint, architecture, expected_message):
    path = save_checkpoint(get_network(TIMM).state_dict())
    assert expected_message in get_load_error(path, architecture=architecture)


def test_checkpoint_with_two_networks_is_rejected(save_checkpoint):
    state_dict = get_network().state_dict()
    path = save_checkpoint({"student": state_dict, "teacher": state_dict})
    assert "student and teacher" in get_load_error(path)


def test_pickled_module_is_rejected(save_checkpoint):
    message = get_load_error(save_checkpoint(nn.Linear(2, 2)))
    assert "pickled code (torch.nn.modules.linear.Linear)" in message
    assert "state_dict()" in message


def write_archive(path, records):
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in {"version": b"3", **records}.items():
            archive.writestr(f"archive/{name}", content)
    return path


def test_ultralytics_checkpoint_error_suggests_onnx_export(tmp_path):
    records = {"data.pkl": b"\x80\x02cultralytics.nn.tasks\nClassificationModel\n."}
    path = write_archive(tmp_path / "yolo.pt", records)
    assert "yolo export format=onnx" in get_load_error(path)


def test_pickle_protocol_4_is_rejected(save_checkpoint):
    path = save_checkpoint(get_network().state_dict(), pickle_protocol=4)
    assert "pickle protocol" in get_load_error(path)


def test_torchscript_is_rejected_without_warnings(tmp_path, recwarn):
    # torch no longer writes TorchScript, but detects it by the `constants.pkl` record.
    path = write_archive(tmp_path / "script.pt", {"constants.pkl": b"\x80\x02)."})
    assert "is TorchScript" in get_load_error(path)
    assert not recwarn.list


def copy_model(source, destination, **config_overrides):
    shutil.copytree(source, destination)
    config = oracles.read_config(source) | config_overrides
    (destination / "config.json").write_text(json.dumps(config))
    return destination


def test_remote_code_never_runs(small_vit, tmp_path):
    auto_map = {"AutoModelForImageClassification": "custom.Model"}
    directory = copy_model(small_vit, tmp_path / "copy", auto_map=auto_map)
    marker_path = tmp_path / "executed"
    (directory / "custom.py").write_text(f"open({str(marker_path)!r}, 'w')")
    assert "never run" in get_load_error(directory)
    assert not marker_path.exists()


@pytest.mark.parametrize("key", ["attn_implementation", "_attn_implementation_internal"])
def test_hub_attention_kernel_in_config_is_ignored(small_vit, tmp_path, monkeypatch, key):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    directory = copy_model(small_vit, tmp_path / "copy", **{key: "some/kernel"})
    config = load_model(str(directory)).network.module.config
    assert config._attn_implementation in ("sdpa", "eager")


@pytest.mark.parametrize("key", ["checkpoint_path", "pretrained_cfg_overlay"])
def test_model_args_that_reference_files_are_rejected(tmp_path, key):
    source = oracles.save_timm_model(get_network(TIMM), tmp_path / "saved")
    directory = copy_model(source, tmp_path / "copy", model_args={key: str(tmp_path / "other.pt")})
    assert f"model_args.{key}" in get_load_error(directory)


def test_transformers_timm_wrapper_directory_loads(tmp_path):
    original = get_network(TIMM)
    source = oracles.save_timm_model(original, tmp_path / "saved")
    directory = copy_model(source, tmp_path / "copy", model_args=None, model_type="timm_wrapper")
    (directory / "model.safetensors").unlink()
    torch.save(add_prefix("timm_model.", original.state_dict()), directory / "pytorch_model.bin")
    assert_same_logits(directory, original)


@pytest.mark.parametrize("is_sharded", [False, True])
def test_hub_cache_without_safetensors_loads_offline(tmp_path, monkeypatch, is_sharded):
    original = get_network(TIMM)
    directory = oracles.save_timm_model(original, tmp_path / "published")
    (directory / "model.safetensors").unlink()
    state_dict = original.state_dict()
    if is_sharded:
        # The head has a separate shard, which therefore contains a single matrix.
        weight_map = {key: f"part-{int(key.startswith('fc.'))}.bin" for key in state_dict}
        index_path = directory / "pytorch_model.bin.index.json"
        index_path.write_text(json.dumps({"weight_map": weight_map}))
    else:
        weight_map = dict.fromkeys(state_dict, "pytorch_model.bin")
    for filename in set(weight_map.values()):
        shard = {key: tensor for key, tensor in state_dict.items() if weight_map[key] == filename}
        torch.save(shard, directory / filename)
    with start_mock_hub({"some/net": directory}, tmp_path) as hub_env:
        # huggingface_hub reads its environment variables at import time.
        constants = {
            "HUGGINGFACE_CO_URL_TEMPLATE": hub_env["HF_ENDPOINT"] + HUB_PATH_TEMPLATE,
            "ENDPOINT": hub_env["HF_ENDPOINT"],
            "HF_HUB_CACHE": hub_env["HF_HUB_CACHE"],
            "HF_HOME": hub_env["HF_HOME"],
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in constants.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        assert huggingface_hub.hf_hub_url("some/net", "a").startswith(hub_env["HF_ENDPOINT"])
        assert_same_logits("some/net", original)
    # Remove the negative cache entries, which a cache populated by another library lacks.
    shutil.rmtree(tmp_path / "hub/models--some--net/.no_exist")
    assert_same_logits("some/net", original)
