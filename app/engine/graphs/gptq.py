"""Round weights to int8 levels so as to minimize the error in a layer's output, not its weights.

Bias correction absorbs the mean output shift (Nagel et al., arXiv 1906.04721). In layers with a
small fan-in, GPTQ also compensates for each weight's rounding error in the weights that are not
yet rounded (Frantar et al., arXiv 2210.17323).
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from torch.nn import functional

from app.engine.graphs.convolutions import (
    Convolution,
    collect_activations,
    find_convolutions,
    store_weights,
)
from app.engine.runner import Crops
from models.type_aliases import FloatArray

# The levels on either side of zero, as in ONNX Runtime's 7-bit quantization.
WEIGHT_LEVELS = 64
# In weights per output channel. With a larger fan-in, errors average out and GPTQ is slow.
MAX_GPTQ_FAN_IN = 256
# The fraction of the mean variance that is added to the covariance's diagonal, since there are few
# calibration images.
DAMPING = 0.02


@dataclass
class _InputStatistics:
    """The per-channel mean, and the patch covariance summed over the calibration images."""

    mean: Any = 0
    covariance: Any = 0


def round_weights(
    model: onnx.ModelProto, calibration_images: Crops, excluded_nodes: list[str]
) -> None:
    """Round all convolutions except `excluded_nodes`. Weights remain floats for the quantizer."""
    layer_statistics = {
        layer: _InputStatistics()
        for layer in find_convolutions(model.graph)
        if layer.node.name not in excluded_nodes
    }
    input_names = {layer.node.input[0] for layer in layer_statistics}
    for activations in collect_activations(model, input_names, calibration_images):
        for layer, statistics in layer_statistics.items():
            inputs = activations[layer.node.input[0]]
            statistics.mean += inputs.mean(axis=(0, 2, 3)) / len(calibration_images)
            if layer.groups == 1 and layer.weight[0].size <= MAX_GPTQ_FAN_IN:
                covariance = _extract_patches(layer, inputs).cov(correction=0)
                statistics.covariance += covariance.double().numpy()
    for layer, statistics in layer_statistics.items():
        scales = compute_weight_scales(layer)
        levels = (layer.weight / scales).reshape(len(scales), -1)
        if np.ndim(statistics.covariance) and statistics.covariance.any():
            levels = _apply_gptq(levels, statistics.covariance)
        rounded = np.rint(levels).reshape(layer.weight.shape) * scales
        shift = ((rounded - layer.weight) * layer.broadcast_to_weight(statistics.mean)).sum(
            axis=(1, 2, 3)
        )
        layer.weight = rounded
        layer.bias = layer.bias - shift
    store_weights(model.graph, layer_statistics)


def compute_weight_scales(convolution: Convolution) -> FloatArray:
    """Return the quantization scale of every output channel: the weight that one level equals."""
    max_weights = np.abs(convolution.weight).max(axis=(1, 2, 3), keepdims=True)
    return np.asarray(np.maximum(max_weights, 1e-12) / WEIGHT_LEVELS)


def _extract_patches(convolution: Convolution, inputs: FloatArray) -> torch.Tensor:
    """Return the im2col matrix of `inputs`, with one column per output position."""
    attributes = convolution.attributes
    top, left, bottom, right = attributes.get("pads", [0] * 4)
    return functional.unfold(
        functional.pad(torch.from_numpy(inputs), (left, right, top, bottom)),
        convolution.weight.shape[2:],
        attributes.get("dilations", 1),
        stride=attributes.get("strides", 1),
    )[0]


def _apply_gptq(levels: FloatArray, covariance: NDArray[np.float64]) -> FloatArray:
    """Round `[outputs, fan-in]` column by column, propagating the error to the later columns."""
    hessian = covariance + DAMPING * covariance.diagonal().mean() * np.eye(len(covariance))
    cholesky_factor = np.linalg.cholesky(np.linalg.inv(hessian)).T
    # The quantizer derives its scale from every output's largest weight, which must not change.
    max_indices = np.abs(levels).argmax(axis=1)
    adjusted = levels.copy()
    for index, column in enumerate(adjusted.T):
        clipped = column.clip(-WEIGHT_LEVELS, WEIGHT_LEVELS)
        rounded = np.rint(np.where(max_indices == index, levels[:, index], clipped))
        coefficients = cholesky_factor[index, index:] / cholesky_factor[index, index]
        adjusted[:, index:] += np.outer(rounded - column, coefficients)
    return adjusted
