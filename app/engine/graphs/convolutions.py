"""Read and rewrite the convolution weights of an exported graph as NumPy arrays."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper

from app.engine.runner import Crops, Outputs
from models.onnx_graph import open_session
from models.type_aliases import FloatArray


@dataclass(eq=False)
class Convolution:
    node: onnx.NodeProto
    # `[output channels, input channels per group, height, width]`.
    weight: FloatArray
    bias: FloatArray
    attributes: dict[str, Any]

    @property
    def groups(self) -> int:
        return int(self.attributes.get("group", 1))

    def broadcast_to_weight(self, channel_values: FloatArray) -> FloatArray:
        """Expand one value per input channel to a shape that broadcasts against `weight`."""
        outputs_per_group = len(self.weight) // self.groups
        return channel_values.reshape(self.groups, -1, 1, 1).repeat(outputs_per_group, axis=0)


def find_convolutions(graph: onnx.GraphProto) -> list[Convolution]:
    """Return the 2D convolutions whose weights are constant."""
    initializers = {tensor.name: tensor for tensor in graph.initializer}
    convolutions = []
    for node in graph.node:
        # The exporter deduplicates equal tensors with Identity nodes.
        if node.op_type == "Identity" and node.input[0] in initializers:
            initializers[node.output[0]] = initializers[node.input[0]]
        if node.op_type != "Conv" or not all(name in initializers for name in node.input[1:]):
            continue
        weight, *biases = (numpy_helper.to_array(initializers[name]) for name in node.input[1:])
        if weight.ndim == 4:
            attributes = {
                attribute.name: helper.get_attribute_value(attribute)
                for attribute in node.attribute
            }
            bias = biases[0] if biases else np.zeros(len(weight), np.float32)
            convolutions.append(Convolution(node, weight, bias, attributes))
    return convolutions


def store_weights(graph: onnx.GraphProto, convolutions: Iterable[Convolution]) -> None:
    """Write weights and biases as new initializers, since other nodes may share the old ones."""
    updates = [(layer.node, {"weight": layer.weight, "bias": layer.bias}) for layer in convolutions]
    for node, _ in updates:
        del node.input[1:]
    remove_unused_nodes(graph)
    for node, parameters in updates:
        for parameter_name, values in parameters.items():
            tensor_name = f"{node.output[0]}.{parameter_name}"
            node.input.append(tensor_name)
            graph.initializer.append(numpy_helper.from_array(values, tensor_name))


def collect_activations(
    model: onnx.ModelProto, tensor_names: set[str], images: Crops
) -> Iterator[Outputs]:
    """Run `model` on every image, and yield the values of the tensors in `tensor_names`."""
    names = sorted(tensor_names)
    output_count = len(model.graph.output)
    model.graph.output.extend(map(helper.make_empty_tensor_value_info, names))
    session = open_session(model.SerializeToString(), torch.get_num_threads())
    del model.graph.output[output_count:]
    for image in images if names else ():
        yield dict(zip(names, session.run(names, {"pixels": image[None]}), strict=True))


def remove_unused_nodes(graph: onnx.GraphProto) -> None:
    """Remove the nodes and initializers that no output depends on."""
    required_names = {output.name for output in graph.output}
    for index in reversed(range(len(graph.node))):
        if required_names.isdisjoint(graph.node[index].output):
            del graph.node[index]
        else:
            required_names.update(get_input_names(graph.node[index]))
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in required_names:
            del graph.initializer[index]


def get_input_names(node: onnx.NodeProto) -> list[str]:
    """Return the input names of `node` and of its subgraphs, such as the branches of an `If`."""
    subgraph_inputs = [
        name
        for attribute in node.attribute
        for child in attribute.g.node
        for name in get_input_names(child)
    ]
    return [*node.input, *subgraph_inputs]
