"""Fixtures that run `train`, `predict` and `evaluate` on one model directory."""

import json

import pytest

from app.training import backbones
from testkit.images import write_color_dataset


@pytest.fixture(scope="module")
def dataset_directory(tmp_path_factory):
    return write_color_dataset(tmp_path_factory.mktemp("classes") / "data", images_per_class=12)


@pytest.fixture
def model_directory(tmp_path):
    return tmp_path / "model"


@pytest.fixture
def run_train(command, small_dinov2, model_directory, monkeypatch):
    """Run `train` into `model_directory`, with a tiny default backbone."""
    monkeypatch.setattr(backbones, "DEFAULT_BACKBONE", str(small_dinov2))
    # For a tiny model, starting an optimized backend would take most of the run.
    monkeypatch.setattr("app.training.embeddings.MIN_IMAGES_FOR_OPTIMIZED_BACKEND", 10**6)

    def run_train(data_path, *flags, status=0):
        actual_status, stdout, stderr = command(
            "train", data_path, "--out", model_directory, *flags
        )
        assert actual_status == status, stderr
        return stdout, stderr

    return run_train


@pytest.fixture
def run_predict(command, model_directory):
    def run_predict(path, *flags, model=model_directory):
        flags = ["--model", model, "--format", "jsonl", "--backend", "torch", *flags]
        return json.loads(command("predict", path, *flags)[1])

    return run_predict


@pytest.fixture
def run_evaluate(command, model_directory):
    def run_evaluate(data_path, *flags, status=0):
        flags = ["--model", model_directory, "--json", "--backend", "torch", *flags]
        actual_status, stdout, stderr = command("evaluate", data_path, *flags)
        assert actual_status == status, stderr
        return json.loads(stdout or "null"), stderr

    return run_evaluate
