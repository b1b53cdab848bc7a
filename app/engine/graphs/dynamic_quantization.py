"""Dynamic int8 quantization of matrix products: input scales are computed at run time."""

import logging
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import torch
from onnxruntime import quantization
from torch import Tensor, nn

from models.network import Network
from models.sample_images import generate_probe_images

# In ViT-B/16 a typical layer has a relative error of about 0.01, and three layers 0.09 to 0.2.
MAX_RELATIVE_ERROR = 0.06


@torch.no_grad()
def find_sensitive_layers(network: Network) -> list[nn.Linear]:
    """Return the layers whose input outliers leave few of the 255 steps for the other values."""
    layers = []

    def measure_error(layer: nn.Linear, inputs: tuple[Tensor], output: Tensor) -> None:
        [activations] = inputs
        scale = (activations.max() - activations.min()) / 255
        error = ((activations / scale).round() * scale - activations) @ layer.weight.T
        if (error.norm(dim=-1) / output.norm(dim=-1)).median() > MAX_RELATIVE_ERROR:
            layers.append(layer)

    with ExitStack() as hooks:
        for layer in network.module.modules():
            if isinstance(layer, nn.Linear):
                hooks.enter_context(layer.register_forward_hook(measure_error))
        network(torch.from_numpy(np.stack(generate_probe_images(*network.crop_shape[:2], 1))))
    return layers


def quantize_matmuls(graph: bytes, excluded_layers: list[nn.Linear]) -> bytes:
    """Quantize the weights of MatMul nodes to int8, except those of `excluded_layers`.

    The stem (a Conv) and the head (a Gemm) also remain in fp32.
    """
    model = onnx.load_from_string(graph)
    # Match by value, since the exporter's node names depend on how the modules are nested.
    excluded_weights = {layer.weight.T.numpy().tobytes() for layer in excluded_layers}
    weight_names = {
        tensor.name for tensor in model.graph.initializer if tensor.raw_data not in excluded_weights
    }
    node_names = [
        node.name
        for node in model.graph.node
        if node.op_type == "MatMul" and node.input[1] in weight_names
    ]
    if not node_names:
        return graph
    quantizer = partial(
        quantization.quantize_dynamic, op_types_to_quantize=["MatMul"], nodes_to_quantize=node_names
    )
    return run_quantizer(quantizer, model)


def run_quantizer(quantizer: Callable[..., None], model: onnx.ModelProto) -> bytes:
    """Run an ONNX Runtime quantizer, which writes to a file, and suppress its root logger hints."""

    def reject_record(_: logging.LogRecord) -> bool:
        return False

    logging.root.addFilter(reject_record)
    try:
        with tempfile.TemporaryDirectory() as directory:
            output_path = Path(directory, "int8.onnx")
            # 7-bit weights: with 8 bits, sums of product pairs saturate on CPUs without VNNI.
            quantizer(model, output_path, per_channel=True, reduce_range=True)
            return output_path.read_bytes()
    finally:
        logging.root.removeFilter(reject_record)
