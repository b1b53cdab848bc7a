"""Append nodes and constants to an ONNX graph."""

from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from models.formats.exported import EXPORT_NAME_PREFIX


class GraphBuilder:
    """A call appends one node and returns its output name. Inputs are tensor names or constants."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self._graph = graph
        self.nodes: list[onnx.NodeProto] = []

    def __call__(self, operator: str, *inputs: Any, output: str = "", **attributes: Any) -> str:
        name = f"{EXPORT_NAME_PREFIX}{operator}_{len(self.nodes)}"
        input_names = [
            value if isinstance(value, str) else self.add_constant(value) for value in inputs
        ]
        output = output or name
        self.nodes.append(helper.make_node(operator, input_names, [output], name, **attributes))
        return output

    def add_constant(self, value: Any, name: str = "") -> str:
        name = EXPORT_NAME_PREFIX + (name or f"constant_{len(self._graph.initializer)}")
        self._graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
        return name
