"""Fixtures for the tests of `export`."""

import json
from typing import NamedTuple

import pytest

from models.onnx_graph import onnxruntime


class ExportRun(NamedTuple):
    session: onnxruntime.InferenceSession
    stdout: str


@pytest.fixture
def export_path(tmp_path):
    return tmp_path / "model.onnx"


@pytest.fixture
def run_export(command, export_path):
    """A function that exports a model to `export_path`, and opens the file in ONNX Runtime."""

    def run_export(model, *flags):
        status, stdout, stderr = command("export", "--model", model, "--out", export_path, *flags)
        assert status == 0, stderr
        return ExportRun(onnxruntime.InferenceSession(export_path), stdout)

    return run_export


@pytest.fixture
def predict_image(command):
    """A function that runs `predict` on one image, and returns its result with all classes."""

    def predict_image(image_path, model, *flags):
        flags = ["--model", model, "--format", "jsonl", "--top-k", 1000, *flags]
        status, stdout, stderr = command("predict", image_path, *flags)
        assert status == 0, stderr
        return json.loads(stdout)

    return predict_image
