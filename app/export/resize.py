"""The resize, crop and padding of `models.cropping`, as ONNX nodes.

OpenVINO ignores the `antialias` attribute of Resize, so each axis is resampled by a matrix product
whose weights the graph computes from the input size. Sizes and coordinates are integers, which stay
exact in a runtime that lowers float precision. There are no BOOL tensors, which some reject.
"""

import math

import numpy as np
from onnx import TensorProto

from app.export.builder import GraphBuilder
from models.errors import ModelError
from models.preprocessing import Preprocessing

FILTERS = ("nearest", "bilinear", "bicubic")
# Keys' cubic kernel with a = -0.5 on [0, 1] and on [1, 2], highest power first.
CUBIC_COEFFICIENTS = ((1.5, -2.5, 0, 1), (-0.5, 2.5, -4, 2))


def add_preprocessing(node: GraphBuilder, preprocessing: Preprocessing) -> None:
    """Add the nodes that compute the uint8 crop `pixels` from the uint8 input `image`."""
    if preprocessing.interpolation not in FILTERS:
        raise ModelError(
            f"An export supports the filters {', '.join(FILTERS)}, but the model uses "
            f"{preprocessing.interpolation}; add --interpolation bicubic, which is similar."
        )
    height, width = (node("Gather", node("Shape", "image"), axis) for axis in (1, 2))
    resized_height, resized_width = _compute_resized_size(node, height, width, preprocessing)
    rows = _compute_crop_indices(node, resized_height, preprocessing.height, preprocessing)
    columns = _compute_crop_indices(node, resized_width, preprocessing.width, preprocessing)
    vertical = _compute_weights(node, height, resized_height, rows, preprocessing)
    horizontal = _compute_weights(node, width, resized_width, columns, preprocessing)
    horizontal = node("Transpose", horizontal, perm=[1, 0])

    # Pillow rounds to uint8 after each axis, so the order matters. It starts with the height if
    # that shrinks by over twice as many pixels as the width. Both orders are computed, since a
    # branch would need a BOOL tensor.
    image = _to_float(node, node("Transpose", "image", perm=[0, 3, 1, 2]))
    width_first = _resample_axis(node, vertical, _resample_axis(node, image, horizontal))
    height_first = _resample_axis(node, _resample_axis(node, vertical, image), horizontal)
    limit = node("Max", node("Mul", node("Sub", width, resized_width), 2), 0)
    excess = node("Sub", node("Sub", height, resized_height), limit)
    crop = _select_by_mask(node, _is_positive(node, excess), height_first, width_first)

    mean = (preprocessing.mean * 3)[:3] if preprocessing.crop_mode == "border" else (0, 0, 0)
    fill = node.add_constant(np.round(255 * np.array(mean)).astype(np.float32).reshape(3, 1, 1))
    column_mask = node("Transpose", _is_in_range(node, columns, resized_width), perm=[1, 0])
    mask = node("Mul", _is_in_range(node, rows, resized_height), column_mask)
    crop = node("Transpose", _select_by_mask(node, mask, crop, fill), perm=[0, 2, 3, 1])
    node("Cast", crop, to=TensorProto.UINT8, output="pixels")


def _compute_resized_size(
    node: GraphBuilder, height: str, width: str, preprocessing: Preprocessing
) -> tuple[str, str]:
    """Compute the height and width before the crop, as `models.cropping` does."""
    target_height = math.floor(preprocessing.height / preprocessing.crop_pct)
    target_width = math.floor(preprocessing.width / preprocessing.crop_pct)
    if preprocessing.crop_mode == "squash":
        return node.add_constant(target_height), node.add_constant(target_width)
    truncates = preprocessing.crop_mode == "center" and target_height == target_width

    def compute_side(side: str, target: int, other_side: str, other_target: int) -> str:
        product = node("Mul", side, other_target)
        if truncates:
            scaled = node("Div", product, other_side)
        else:
            scaled = _divide_rounded(node, product, other_side)
        bounded = node("Min" if preprocessing.crop_mode == "border" else "Max", scaled, target)
        return node("Max", bounded, 1)

    return (
        compute_side(height, target_height, width, target_width),
        compute_side(width, target_width, height, target_height),
    )


def _compute_crop_indices(
    node: GraphBuilder, resized_length: str, crop_length: int, preprocessing: Preprocessing
) -> str:
    """Compute the `[crop_length, 1]` indices into the resized axis. Padding is out of range."""
    surplus = node("Max", node("Sub", resized_length, crop_length), 0)
    padding = node("Max", node("Sub", crop_length, resized_length), 0)
    if preprocessing.crop_rounding == "down":
        margin = node("Div", surplus, 2)
    else:
        margin = _divide_rounded(node, surplus, node.add_constant(2))
    start = node("Sub", margin, node("Div", padding, 2))
    return node("Add", np.arange(crop_length)[:, None], start)


def _compute_weights(
    node: GraphBuilder, length: str, resized_length: str, indices: str, preprocessing: Preprocessing
) -> str:
    """Compute the `[len(indices), length]` weights of Pillow's filter along one axis."""
    # Pixel centers, in units of 1 / (2 * resized_length) of an input pixel.
    odd_numbers = node("Range", 1, node("Mul", length, 2), 2)
    input_centers = node("Mul", odd_numbers, resized_length)
    output_centers = node("Mul", node("Add", node("Mul", indices, 2), 1), length)
    offsets = node("Sub", input_centers, output_centers)
    if preprocessing.interpolation == "nearest":
        shifted = node("Sub", resized_length, offsets)
        return _is_in_range(node, shifted, node("Mul", resized_length, 2))
    # Antialiasing widens the kernel by the factor of the reduction.
    kernel_unit = node("Mul", node("Max", length, resized_length), 2)
    offsets = node("Min", node("Abs", offsets), node("Mul", kernel_unit, 2))
    distances = node("Div", _to_float(node, offsets), _to_float(node, kernel_unit))
    inner = node("Min", distances, np.float32(1))
    if preprocessing.interpolation == "bilinear":
        weights = node("Sub", np.float32(1), inner)
    else:
        # Each polynomial is 0 where its argument is clamped.
        outer = node("Max", distances, np.float32(1))
        inner_weights = _evaluate_polynomial(node, inner, CUBIC_COEFFICIENTS[0])
        outer_weights = _evaluate_polynomial(node, outer, CUBIC_COEFFICIENTS[1])
        weights = node("Add", inner_weights, outer_weights)
    # The lower bound affects only padding, whose weights may sum to 0.
    totals = node("Max", node("ReduceSum", weights, [1]), np.float32(0.01))
    return node("Div", weights, totals)


def _evaluate_polynomial(node: GraphBuilder, argument: str, coefficients: tuple[float, ...]) -> str:
    value = node.add_constant(np.float32(coefficients[0]))
    for coefficient in coefficients[1:]:
        value = node("Add", node("Mul", value, argument), np.float32(coefficient))
    return value


def _resample_axis(node: GraphBuilder, left: str, right: str) -> str:
    """Multiply two matrices, and round the product to the values of uint8."""
    rounded = node("Floor", node("Add", node("MatMul", left, right), np.float32(0.5)))
    return node("Clip", rounded, np.float32(0), np.float32(255))


def _divide_rounded(node: GraphBuilder, dividend: str, divisor: str) -> str:
    """Divide nonnegative integers, rounding half to even as Python's `round` does."""
    parity = node("Mod", node("Div", dividend, divisor), 2)
    # With an even quotient, subtracting 1 from the numerator moves only an exact half down.
    numerator = node("Add", node("Add", node("Mul", dividend, 2), divisor), node("Sub", parity, 1))
    return node("Div", numerator, node("Mul", divisor, 2))


def _is_positive(node: GraphBuilder, integers: str) -> str:
    return _to_float(node, node("Min", node("Max", integers, 0), 1))


def _is_in_range(node: GraphBuilder, indices: str, length: str) -> str:
    return _is_positive(node, node("Min", node("Add", indices, 1), node("Sub", length, indices)))


def _select_by_mask(node: GraphBuilder, mask: str, if_one: str, if_zero: str) -> str:
    return node("Add", if_zero, node("Mul", mask, node("Sub", if_one, if_zero)))


def _to_float(node: GraphBuilder, values: str) -> str:
    return node("Cast", values, to=TensorProto.FLOAT)
