"""`model_version`, and the isolation of a loaded model from later changes to its files."""

import json
import re
import shutil

import pytest
import safetensors.torch

from models.artifacts import read_artifacts
from models.errors import ModelError
from models.loading import load_model
from testkit.images import CAT_PATH
from testkit.servers import FAULTY_COMMAND, REPO_ROOT, start_server, wait_until


@pytest.fixture
def model_directory(tmp_path):
    return shutil.copytree(REPO_ROOT / "weights", tmp_path / "model")


def modify_weights(directory):
    """Overwrite the weight file in place, keeping its inode, as `cp` does."""
    path = directory / "model.safetensors"
    state_dict = {key: tensor.clone() for key, tensor in safetensors.torch.load_file(path).items()}
    state_dict["head.bias"][8] += 100
    path.write_bytes(safetensors.torch.save(state_dict))


def modify_labels(directory):
    path = directory / "config.json"
    path.write_text(path.read_text().replace('"cat"', '"kitten"'))


def test_version_depends_only_on_inputs_that_affect_predictions(model_directory, tmp_path):
    def get_version(**options):
        return load_model(str(model_directory), **options).metadata.version

    label_file = tmp_path / "labels.txt"
    label_file.write_text("\n".join("abcdefghij"))
    original_version = get_version()
    versions = [
        original_version,
        get_version(label_file=label_file),
        get_version(overrides={"std": (1,)}),
        get_version(activation="none"),
    ]
    assert original_version == load_model("mixer-cifar10").metadata.version
    assert re.fullmatch("[0-9a-f]{12}", original_version)
    config_path = model_directory / "config.json"
    config = json.loads(config_path.read_text())
    config_path.write_text("\ufeff" + json.dumps(config, sort_keys=True))
    assert get_version() == original_version
    for modify_model in (modify_labels, modify_weights):
        modify_model(model_directory)
        versions.append(get_version())
    assert len(set(versions)) == 6


def test_modification_during_read_is_detected(model_directory, monkeypatch):
    path_class = type(model_directory)
    original_read_bytes = path_class.read_bytes

    def modify_and_read_bytes(path):
        if path.suffix == ".safetensors":
            modify_labels(model_directory)
        return original_read_bytes(path)

    monkeypatch.setattr(path_class, "read_bytes", modify_and_read_bytes)
    with pytest.raises(ModelError, match="was modified while being read"):
        read_artifacts(str(model_directory))


@pytest.mark.slow
def test_weights_are_not_memory_mapped(model_directory):
    image = CAT_PATH.read_bytes()
    with start_server("--model", model_directory, "--backend", "torch") as server:
        expected = server.predict_image(image)
        modify_weights(model_directory)
        assert server.predict_image(image) == expected
        (model_directory / "model.safetensors").write_bytes(b"")
        assert server.predict_image(image) == expected


@pytest.mark.slow
def test_replacement_worker_serves_original_model(model_directory, tmp_path):
    image = CAT_PATH.read_bytes()
    # A worker fails at startup while this file exists.
    fault_trigger = tmp_path / "cannot-start"
    env = {"FAULTY_START": str(fault_trigger)}
    flags = ["--model", model_directory, "--workers", 2]
    with start_server(*flags, program=FAULTY_COMMAND, env=env) as server:
        wait_until(lambda: server.log.count("Serving") == 2)
        server.client.headers["Connection"] = "close"
        expected = server.predict_image(image)
        modify_labels(model_directory)
        modify_weights(model_directory)
        fault_trigger.touch()
        killed_worker, healthy_worker = server.get_workers()
        killed_worker.kill()
        wait_until(lambda: "could not be replaced" in server.log)
        assert server.predict_image(image) == expected
        fault_trigger.unlink()
        wait_until(lambda: server.log.count("Serving") == 3)
        healthy_worker.suspend()
        wait_until(lambda: healthy_worker.status() == "stopped")
        assert server.predict_image(image) == expected
        healthy_worker.resume()


def test_weight_file_path_loads_config_from_its_directory(model_directory, small_vit):
    for directory in (model_directory, small_vit):
        expected = load_model(str(directory)).metadata
        actual = load_model(str(directory / "model.safetensors")).metadata
        assert actual.name == expected.name
        assert actual.version == expected.version
        assert actual.assumptions == {}


def test_assumed_preprocessing_is_logged(model_directory, command, caplog):
    (model_directory / "config.json").write_text('{"learning_rate": 0.1}')
    weight_file = model_directory / "model.safetensors"
    status, stdout, _ = command("predict", CAT_PATH, "--model", weight_file, "--std", ".2")
    assert status == 0
    assert "class_3" in stdout
    assert "--mean 0.485,0.456,0.406" in caplog.text
    assert "--std" not in caplog.text
