"""Cross-layer equalization of channel ranges, which does not change the fp32 outputs.

An int8 tensor has one scale, which is set by the channel with the largest range. As in SmoothQuant
(Xiao et al., arXiv 2211.10438), the imbalance is split equally between an activation tensor and
the weights that consume it.
"""

from collections.abc import Iterator

import numpy as np
import onnx

from app.engine.graphs.convolutions import (
    Convolution,
    collect_activations,
    find_convolutions,
    get_input_names,
    store_weights,
)
from app.engine.graphs.gptq import compute_weight_scales
from app.engine.runner import Crops
from models.type_aliases import FloatArray

# Scaling a channel of their inputs scales the same channel of their output, and nothing else.
SCALE_EQUIVARIANT_OPERATORS = ("Relu", "Add", "MaxPool")
# The lower bound on a channel's range relative to the largest. It limits the amplification, since
# a channel with a small range on the calibration images may have a larger one on other images.
MIN_RELATIVE_RANGE = 0.1


def equalize_channels(model: onnx.ModelProto, calibration_images: Crops) -> None:
    graph = model.graph
    convolutions = find_convolutions(graph)
    groups = [*_find_equalization_groups(graph, convolutions)]
    # A producer's output is stored in int8 only if it feeds an Add; a Relu is fused with it.
    add_inputs = {name for node in graph.node if node.op_type == "Add" for name in node.input}
    quantized_tensors = [
        {consumer.node.input[0] for consumer in consumers}
        | ({producer.node.output[0] for producer in producers} & add_inputs)
        for producers, consumers in groups
    ]
    channel_ranges: dict[str, FloatArray] = {}
    for activations in collect_activations(
        model, set().union(*quantized_tensors), calibration_images
    ):
        for name, values in activations.items():
            image_ranges = np.abs(values).max(axis=(0, 2, 3))
            channel_ranges[name] = np.maximum(image_ranges, channel_ranges.get(name, 0))
    for (producers, consumers), names in zip(groups, quantized_tensors, strict=True):
        activation_ranges = np.stack([channel_ranges[name] for name in names]).max(axis=0)
        _equalize_group(producers, consumers, activation_ranges)
    store_weights(graph, convolutions)


def _find_equalization_groups(
    graph: onnx.GraphProto, convolutions: list[Convolution]
) -> Iterator[tuple[list[Convolution], list[Convolution]]]:
    """Yield the producers and consumers of every set of tensors that can be rescaled together.

    A set is connected by scale-equivariant operators, and otherwise used only by convolutions.
    """
    connected_tensors: dict[str, frozenset[str]] = {}
    convolution_outputs = {layer.node.output[0] for layer in convolutions}
    fixed_tensors = {value.name for value in (*graph.input, *graph.output, *graph.initializer)}
    for node in graph.node:
        names = [*get_input_names(node), *node.output]
        if node.op_type in SCALE_EQUIVARIANT_OPERATORS:
            merged = frozenset(names).union(*(connected_tensors.get(name, ()) for name in names))
            connected_tensors.update(dict.fromkeys(merged, merged))
        elif node.output[0] not in convolution_outputs:
            fixed_tensors.update(names)
    for tensors in dict.fromkeys(connected_tensors.values()):
        producers = [layer for layer in convolutions if layer.node.output[0] in tensors]
        consumers = [layer for layer in convolutions if layer.node.input[0] in tensors]
        # Unequal channel counts mean that an Add broadcasts.
        channel_counts = {len(producer.bias) for producer in producers}
        if consumers and fixed_tensors.isdisjoint(tensors) and len(channel_counts) == 1:
            yield producers, consumers


def _equalize_group(
    producers: list[Convolution], consumers: list[Convolution], activation_ranges: FloatArray
) -> None:
    """Rescale every channel in place. `activation_ranges` holds its maximum absolute value."""
    weight_ranges = np.stack([_compute_weight_ranges(layer) for layer in consumers]).max(axis=0)
    if not (activation_ranges.any() and weight_ranges.any()):
        return
    activation_ranges = np.maximum(activation_ranges / activation_ranges.max(), MIN_RELATIVE_RANGE)
    weight_ranges = np.maximum(weight_ranges / weight_ranges.max(), MIN_RELATIVE_RANGE)
    scales = np.sqrt(activation_ranges / weight_ranges)
    for producer in producers:
        producer.weight = producer.weight / scales[:, None, None, None]
        producer.bias = producer.bias / scales
    for consumer in consumers:
        consumer.weight = consumer.weight * consumer.broadcast_to_weight(scales)


def _compute_weight_ranges(convolution: Convolution) -> FloatArray:
    """Return the maximum absolute weight per input channel, in quantization levels."""
    levels = np.abs(convolution.weight / compute_weight_scales(convolution)).max(axis=(2, 3))
    return np.asarray(levels.reshape(convolution.groups, -1, levels.shape[1]).max(axis=1).ravel())
