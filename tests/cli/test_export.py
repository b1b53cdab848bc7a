"""`export` writes one file that matches the model in ONNX Runtime, OpenVINO and mixserve."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from transformers import AutoModelForImageClassification

from app.atomic_files import atomic_write
from app.export import exporter
from benchmarks.inputs import resize_with_noise
from testkit.exports import open_export
from testkit.images import CAT_PATH, create_image, write_color_dataset
from testkit.oracles import get_probabilities
from testkit.servers import REPO_ROOT

FIXTURE_DIRECTORY = REPO_ROOT / "tests" / "fixtures"


@pytest.mark.parametrize("flags", ["", "--crop-mode border --activation sigmoid"])
def test_export_matches_service_on_raw_pixels(
    run_export, export_path, predict_image, flags, tmp_path
):
    run_export("mixer-cifar10", *flags.split())
    runtimes = open_export(export_path)
    image_path = tmp_path / "image.png"
    for size in ((451, 300), (20, 47), (32, 32)):
        image = Image.open(CAT_PATH).convert("RGB").resize(size)
        image.save(image_path)
        result = predict_image(image_path, "mixer-cifar10", *flags.split(), "--backend=torch")
        for run_graph in runtimes.values():
            actual = run_graph(np.array(image)[None])
            np.testing.assert_allclose(actual, get_probabilities(result), atol=5e-3)
    graph = onnx.shape_inference.infer_shapes(onnx.load(export_path)).graph
    element_types = {value.type.tensor_type.elem_type for value in graph.value_info}
    element_types |= {tensor.data_type for tensor in graph.initializer}
    assert onnx.TensorProto.BOOL not in element_types


@pytest.mark.slow
@pytest.mark.parametrize("model", ["mixer-cifar10", "timm/resnet18.a1_in1k"])
def test_export_matches_service_on_small_and_12_megapixel_jpegs(
    run_export, export_path, predict_image, model, tmp_path
):
    run_export(model)
    runtimes = open_export(export_path)
    image_path = tmp_path / "image.jpg"
    for size, flags in (((500, 375), []), ((4032, 3024), ["--exact-decoding"])):
        resize_with_noise(CAT_PATH, size, 4).save(image_path, quality=92)
        result = predict_image(image_path, model, "--backend=torch", *flags)
        for run_graph in runtimes.values():
            actual = run_graph(np.array(Image.open(image_path))[None])
            np.testing.assert_allclose(actual, get_probabilities(result), atol=0.005)


def test_export_from_previous_release_is_served(predict_image, tmp_path):
    create_image().save(tmp_path / "image.png")
    actual = predict_image(tmp_path / "image.png", FIXTURE_DIRECTORY / "export-1.onnx")
    expected = predict_image(tmp_path / "image.png", FIXTURE_DIRECTORY / "format-3")
    assert actual.keys() == expected.keys()
    assert actual["familiarity"] == pytest.approx(expected["familiarity"], abs=1e-3)
    np.testing.assert_allclose(get_probabilities(actual), get_probabilities(expected), atol=1e-3)


def test_export_that_differs_only_in_openvino_is_not_written(command, export_path, monkeypatch):
    faulty_runtimes = {"OpenVINO": lambda image: [np.zeros((1, 10))]}
    monkeypatch.setattr(exporter, "_compile_for_openvino", lambda _: faulty_runtimes)
    _, _, stderr = command("export", "--out", export_path)
    assert "In OpenVINO" in stderr
    assert not list(export_path.parent.iterdir())


def test_export_removes_only_stale_temporary_files(run_export, export_path):
    script = """
import os, pathlib, signal, sys
from app.atomic_files import atomic_write
with atomic_write(pathlib.Path(sys.argv[1])):
    os.kill(os.getpid(), signal.SIGKILL)
"""
    subprocess.run([sys.executable, "-c", script, export_path], cwd=REPO_ROOT)
    [stale_path] = export_path.parent.iterdir()
    with atomic_write(export_path) as concurrent_writer:
        run_export("mixer-cifar10")
        assert Path(concurrent_writer.name).exists()
    assert not stale_path.exists()


def test_export_preserves_labels_threshold_and_ood_detector(
    run_export, export_path, predict_image, command, small_siglip, tmp_path
):
    data_directory = write_color_dataset(tmp_path / "data", images_per_class=12)
    model_directory = tmp_path / "model"
    flags = ["--from", small_siglip, "--out", model_directory, "--target-accuracy", 0.6]
    command("train", data_directory, *flags)
    properties = run_export(model_directory).session.get_modelmeta().custom_metadata_map
    assert json.loads(properties["labels"]) == ["blue", "green", "red"]
    assert 0 < float(properties["min_probability"]) < 1
    create_image().save(tmp_path / "unrelated.png")
    for image_path in (data_directory / "red" / "0.png", tmp_path / "unrelated.png"):
        expected = predict_image(image_path, model_directory)
        actual = predict_image(image_path, export_path)
        assert actual.keys() == expected.keys()
        assert actual["accepted"] == expected["accepted"]
        assert actual["familiarity"] == pytest.approx(expected["familiarity"], abs=1e-3)
        np.testing.assert_allclose(
            get_probabilities(actual), get_probabilities(expected), atol=1e-3
        )


def test_zero_shot_export_requires_classes(run_export, export_path, command, small_siglip):
    _, _, stderr = command("export", "--model", small_siglip, "--out", export_path)
    assert "--classes" in stderr
    session = run_export(small_siglip, "--classes", "cat,dog").session
    assert session.get_outputs()[0].shape == [1, 2]


def test_export_that_exceeds_tolerance_is_not_written(command, export_path, monkeypatch):
    monkeypatch.setattr(exporter, "TOLERANCE", -1)
    _, _, stderr = command("export", "--out", export_path)
    assert "was not written" in stderr
    assert not list(export_path.parent.iterdir())


@pytest.mark.filterwarnings("ignore")
def test_third_party_onnx_file_in_directory_with_ood_detector_is_rejected(command, tmp_path):
    model_directory = shutil.copytree(FIXTURE_DIRECTORY / "format-2", tmp_path / "model")
    network = AutoModelForImageClassification.from_pretrained(model_directory)
    onnx_path = model_directory / "third-party.onnx"
    torch.onnx.export(network, (torch.zeros(1, 3, 32, 32),), onnx_path, dynamo=False)
    status, _, stderr = command("predict", CAT_PATH, "--model", onnx_path)
    assert status == 2
    assert "mixserve export" in stderr
