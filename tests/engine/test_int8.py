"""int8 quantization: calibration, accuracy, and the layers that remain in fp32."""

import json

import numpy as np
import onnx
import pytest
import timm
import torch

from app.engine.graphs.export import export_network
from models.loading import load_model
from models.sample_images import generate_probe_images
from testkit.engines import build_onnx_runners
from testkit.images import CAT_PATH
from testkit.oracles import save_timm_model


def test_missing_unused_or_invalid_calibration_is_rejected(command, small_resnet, tmp_path):
    def get_predict_error(*flags):
        _, _, stderr = command("predict", CAT_PATH, "--model", small_resnet, *flags)
        return stderr

    assert "--calibration DIRECTORY" in get_predict_error("--precision", "int8")
    assert "add --precision int8" in get_predict_error("--calibration", CAT_PATH.parent)
    int8_flags = ["--precision", "int8", "--calibration", tmp_path]
    assert "has no images" in get_predict_error(*int8_flags)
    (tmp_path / "truncated.png").write_bytes(CAT_PATH.read_bytes()[:999])
    assert "No image in --calibration can be decoded" in get_predict_error(*int8_flags)


def test_convolutions_are_quantized_and_logits_are_batch_invariant(small_resnet, tmp_path):
    model = load_model(str(small_resnet))
    crops = generate_probe_images(160, 160, 6)
    calibration_images = crops[:2]
    graph = onnx.load_from_string(export_network(model.network, True, calibration_images)).graph
    producer_types = {name: node.op_type for node in graph.node for name in node.output}
    weight_names = [node.input[1] for node in graph.node if node.op_type == "Conv"]
    assert {producer_types.get(name) for name in weight_names} == {"DequantizeLinear"}
    runner = build_onnx_runners(model, 4, 2, tmp_path, "int8", calibration_images).latency_runner
    expected = runner.start_batch([crops[2]])()["logits"]
    for other_crops in (crops[3:], [np.full_like(crops[0], 255)]):
        actual = runner.start_batch([crops[2], *other_crops])()["logits"][:1]
        assert (actual == expected).all()
    assert runner.max_batch == 1


@pytest.mark.slow
def test_pretrained_resnet_in_int8_agrees_with_fp32(command, shared_data, tmp_path):
    class_directories = sorted(path for path in (shared_data / "photos").iterdir() if path.is_dir())
    subsets = {"calibration": class_directories[::16], "evaluation": class_directories[1::10]}
    for subset_name, directories in subsets.items():
        (tmp_path / subset_name).mkdir()
        for directory in directories:
            (tmp_path / subset_name / directory.name).symlink_to(directory)
    flags = ["--model", "timm/resnet18.a1_in1k", "--precision", "int8"]
    flags += ["--calibration", tmp_path / "calibration", "--compare-fp32", "--json"]
    _, stdout, _ = command("evaluate", tmp_path / "evaluation", *flags)
    report = json.loads(stdout)
    assert report["precision"] == "int8"
    assert report["against_fp32"]["top1_agreement"] >= 0.9
    assert report["against_fp32"]["mean_probability_change"] > 0


@pytest.mark.parametrize(
    ("architecture", "block_name"),
    [
        ("test_vit", "blocks.2"),
        ("test_convnext", "stages.2.blocks.0"),
        ("swin_tiny_patch4_window7_224", "layers.1.blocks.1"),
    ],
)
@pytest.mark.slow
def test_layer_with_activation_outliers_remains_in_fp32(architecture, block_name, tmp_path):
    torch.manual_seed(0)
    model_directory = save_timm_model(timm.create_model(architecture, num_classes=3), tmp_path)
    network = load_model(str(model_directory)).network

    def find_fp32_matmuls():
        graph = onnx.load_from_string(export_network(network, int8=True)).graph
        return {node.name for node in graph.node if node.op_type == "MatMul"}

    original_matmuls = find_fp32_matmuls()
    mlp = network.module.get_submodule(block_name).mlp
    mlp.fc1.bias[0] = 1000
    mlp.fc2.weight[:, 0] = 0
    [added_matmul] = find_fp32_matmuls() - original_matmuls
    assert added_matmul.endswith("fc2/MatMul")
