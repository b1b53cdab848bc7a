"""Small convolutional networks as ONNX graphs, with reference outputs from torch."""

import warnings
from io import BytesIO

import torch
from torch import nn

from app.engine.graphs.export import OPSET
from models.onnx_graph import open_session


class ComposedNetwork(nn.Module):
    """A network defined by `forward_fn(*layers, images)`, which returns a tensor or a tuple."""

    def __init__(self, forward_fn, *layers):
        super().__init__()
        self.forward_fn = forward_fn
        self.layers = nn.ModuleList(layers)

    def forward(self, pixels):
        outputs = self.forward_fn(*self.layers, pixels.permute(0, 3, 1, 2).float() / 255 - 0.4)
        return outputs if isinstance(outputs, tuple) else (outputs,)

    @torch.no_grad()
    def compute_reference_outputs(self, crop):
        return [output.numpy() for output in self(torch.tensor(crop[None]))]

    def export_onnx(self, crop):
        output_names = ["logits", "other"][: len(self.compute_reference_outputs(crop))]
        stream = BytesIO()
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                self,
                (torch.tensor(crop[None]),),
                stream,
                dynamo=False,
                opset_version=OPSET,
                input_names=["pixels"],
                output_names=output_names,
                dynamic_axes={name: {0: "batch"} for name in ("pixels", *output_names)},
            )
        return stream.getvalue()


def run_onnx_graph(graph, crop):
    return open_session(graph, 1).run(None, {"pixels": crop[None]})
