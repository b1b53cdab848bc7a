"""Trace the torch network to an ONNX graph, so that no architecture is implemented twice."""

import warnings
from io import BytesIO
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from app.engine.runner import Crops
from models.network import Network

# The first opset with Gelu.
OPSET = 20


class _ResizeFoldingMode(TorchFunctionMode):
    """Constant-folds every antialiased resize, which the exporter does not support.

    ViTs resize their position embeddings this way. A resize that depended on the image would fail
    the parity check.
    """

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        output = func(*args, **kwargs)
        if func is functional.interpolate and kwargs.get("antialias"):
            return torch.from_numpy(output.detach().numpy())
        return output


def export_network(network: Network, int8: bool, calibration_images: Crops = ()) -> bytes:
    stream = BytesIO()
    example_input = torch.zeros(1, *network.crop_shape, dtype=torch.uint8)
    # The tracing exporter is several times as fast as the dynamo one, which shortens a cold start.
    with warnings.catch_warnings(action="ignore"), _ResizeFoldingMode():
        torch.onnx.export(
            network,
            (example_input,),
            stream,  # type: ignore[arg-type]
            dynamo=False,
            opset_version=OPSET,
            input_names=["pixels"],
            output_names=network.output_names,
            dynamic_axes={name: {0: "batch"} for name in ("pixels", *network.output_names)},
        )
    graph = stream.getvalue()
    if not int8:
        return graph
    # These modules are slow to import.
    from app.engine.graphs.dynamic_quantization import find_sensitive_layers, quantize_matmuls
    from app.engine.graphs.static_quantization import quantize_convolutions

    if calibration_images:
        graph = quantize_convolutions(graph, calibration_images)
    return quantize_matmuls(graph, find_sensitive_layers(network))
