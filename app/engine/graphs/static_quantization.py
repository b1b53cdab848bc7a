"""Static int8 quantization of convolutions: activation scales come from calibration images."""

from functools import partial
from typing import Any

import onnx
from onnxruntime import quantization

from app.engine.graphs.dynamic_quantization import run_quantizer
from app.engine.graphs.equalization import equalize_channels
from app.engine.graphs.gptq import round_weights
from app.engine.runner import Crops

# Operators between convolutions are quantized too, or the conversions would cancel the speedup.
QUANTIZED_OPERATORS = ["Conv", "Add", "Relu", "Clip", "MaxPool"]


class _CalibrationReader(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, crops: Crops) -> None:
        self._crops = iter(crops)

    def get_next(self) -> dict[str, Any] | None:
        crop = next(self._crops, None)
        return None if crop is None else {"pixels": crop[None]}


def quantize_convolutions(graph: bytes, calibration_images: Crops) -> bytes:
    model = onnx.load_from_string(graph)
    equalize_channels(model, calibration_images)
    excluded_nodes = _find_excluded_nodes(model.graph)
    round_weights(model, calibration_images, excluded_nodes)
    quantizer = partial(
        quantization.quantize_static,
        calibration_data_reader=_CalibrationReader(calibration_images),
        op_types_to_quantize=QUANTIZED_OPERATORS,
        nodes_to_exclude=excluded_nodes,
        activation_type=quantization.QuantType.QUInt8,
    )
    return run_quantizer(quantizer, model)


def _find_excluded_nodes(graph: onnx.GraphProto) -> list[str]:
    """Return the nodes to keep in fp32: Add with no Conv input, and Conv after pooling (a head)."""
    producer_types = {name: node.op_type for node in graph.node for name in node.output}

    def has_input_from(node: onnx.NodeProto, *operator_types: str) -> bool:
        return any(producer_types.get(name) in operator_types for name in node.input)

    return [
        node.name
        for node in graph.node
        if (node.op_type == "Add" and not has_input_from(node, "Conv"))
        or (node.op_type == "Conv" and has_input_from(node, "GlobalAveragePool", "ReduceMean"))
    ]
