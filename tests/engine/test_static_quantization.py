"""Cross-layer equalization preserves fp32 outputs. It and GPTQ rounding reduce the int8 error."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional

from app.engine.graphs import gptq, static_quantization
from app.engine.graphs.convolutions import find_convolutions
from app.engine.graphs.equalization import equalize_channels
from models.sample_images import generate_probe_images
from testkit.convolutions import ComposedNetwork, run_onnx_graph

*CALIBRATION_IMAGES, CROP = generate_probe_images(16, 16, 5)


def forward_sequential(first, second, last, x):
    return last(second(first(x).relu()).relu())


def forward_residual(first, second, last, x):
    hidden = first(x).relu()
    return last((second(hidden) + hidden).relu())


def forward_pooled(first, second, last, x):
    return last(second(functional.max_pool2d(first(x), 2)))


def forward_shared_weights(first, second, last, x):
    return last(second(second(first(x).relu()).relu()).relu())


def forward_hidden_output(first, second, last, x):
    hidden = first(x).relu()
    return last(second(hidden)), hidden


def forward_gated(first, second, last, x):
    hidden = first(x).relu()
    return last(second(hidden) * hidden.sigmoid())


def forward_clipped(first, second, last, x):
    return last(second(functional.relu6(first(x))))


def forward_constant_offset(first, second, last, x):
    return last(second((first(x) + 1).relu()))


def forward_broadcast(first, second, last, x):
    hidden = first(x).relu()
    return last(second(hidden) + hidden)


def forward_zero_activations(first, second, last, x):
    return last(second(first(0 * x).relu()))


@torch.no_grad()
def build_imbalanced_network(forward_fn=forward_sequential, groups=1, bias=True, second_width=8):
    """Scale half of the first layer's channels by 30. An ungrouped second layer inverts that."""
    torch.manual_seed(0)
    first = nn.Conv2d(3, 8, 3, bias=bias)
    second = nn.Conv2d(8, second_width, 1, groups=groups)
    first.weight[::2] *= 30
    if groups == 1:
        second.weight[:, ::2] /= 30
    return ComposedNetwork(forward_fn, first, second, nn.Conv2d(8, 4, 1))


def export_and_transform(network, transform, *arguments):
    onnx_model = onnx.load_from_string(network.export_onnx(CROP))
    transform(onnx_model, CALIBRATION_IMAGES, *arguments)
    return onnx_model


def compute_mean_error(graph, network):
    [actual] = run_onnx_graph(graph, CROP)
    [expected] = network.compute_reference_outputs(CROP)
    return np.abs(actual - expected).mean()


TOPOLOGIES = {
    "sequential": {},
    "no bias": {"bias": False},
    "grouped": {"groups": 2},
    "depthwise": {"groups": 8},
    "residual": {"forward_fn": forward_residual},
    "pooled": {"forward_fn": forward_pooled},
    "shared weights": {"forward_fn": forward_shared_weights},
    "hidden output": {"forward_fn": forward_hidden_output},
    "gated": {"forward_fn": forward_gated},
    "clipped": {"forward_fn": forward_clipped},
    "constant offset": {"forward_fn": forward_constant_offset},
    "broadcast": {"forward_fn": forward_broadcast, "second_width": 1},
    "zero activations": {"forward_fn": forward_zero_activations, "bias": False},
}


@pytest.mark.parametrize("topology", TOPOLOGIES.values(), ids=TOPOLOGIES)
def test_equalization_preserves_fp32_outputs(topology):
    network = build_imbalanced_network(**topology)
    graph = export_and_transform(network, equalize_channels).SerializeToString()
    actual_outputs = run_onnx_graph(graph, CROP)
    expected_outputs = network.compute_reference_outputs(CROP)
    for actual, expected in zip(actual_outputs, expected_outputs, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_bias_correction_preserves_mean_output_on_calibration_images():
    def forward_padded(first, second, last, x):
        return last(functional.pad(x, (0, 0, 0, 0, 0, 5), value=9.0))

    network = build_imbalanced_network(forward_padded)
    onnx_model = export_and_transform(network, gptq.round_weights, [])
    [layer] = find_convolutions(onnx_model.graph)
    assert np.abs(layer.weight - network.layers[2].weight.detach().numpy()).max() > 1e-3
    graph = onnx_model.SerializeToString()
    errors = [
        run_onnx_graph(graph, image)[0] - network.compute_reference_outputs(image)[0]
        for image in CALIBRATION_IMAGES
    ]
    np.testing.assert_allclose(np.mean(errors, axis=(0, 1, 3, 4)), 0, atol=1e-5)


def test_gptq_reduces_error_and_keeps_weights_on_quantization_levels(monkeypatch):
    torch.manual_seed(0)
    network = ComposedNetwork(lambda stem, x: stem(x), nn.Conv2d(3, 16, (5, 3), (2, 1), (2, 1)))

    def measure_rounding_error():
        onnx_model = export_and_transform(network, gptq.round_weights, [])
        [layer] = find_convolutions(onnx_model.graph)
        levels = 64 * layer.weight / np.abs(layer.weight).max(axis=(1, 2, 3), keepdims=True)
        np.testing.assert_allclose(levels, levels.round(), atol=1e-4)
        return compute_mean_error(onnx_model.SerializeToString(), network)

    gptq_error = measure_rounding_error()
    monkeypatch.setattr(gptq, "MAX_GPTQ_FAN_IN", 0)
    assert gptq_error < 0.8 * measure_rounding_error()


def test_equalization_reduces_int8_error_of_imbalanced_channels(monkeypatch):
    network = build_imbalanced_network()

    def measure_int8_error():
        fp32_graph = network.export_onnx(CROP)
        int8_graph = static_quantization.quantize_convolutions(fp32_graph, CALIBRATION_IMAGES)
        return compute_mean_error(int8_graph, network)

    equalized_error = measure_int8_error()
    monkeypatch.setattr(static_quantization, "equalize_channels", lambda *_: None)
    assert equalized_error < 0.7 * measure_int8_error()
