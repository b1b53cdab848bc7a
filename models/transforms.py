"""Compare a `Preprocessing` with a library's transform by running both on probe images."""

from collections.abc import Callable, Iterable

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from models import cropping
from models.errors import ModelError
from models.normalize import PixelNormalizer
from models.preprocessing import Preprocessing
from models.sample_images import generate_probe_images

# Converts an image to the model's input, of shape `[channels, height, width]`.
Transform = Callable[[Image.Image], Tensor]
# Heights and widths that leave odd margins, which libraries round differently.
PROBE_SHAPES = ((301, 443), (517, 389), (333, 402), (290, 613))
# Mean absolute error in 8-bit levels. Rounding causes up to 0.3, and a one-pixel shift over 1.
MAX_MEAN_ERROR = 0.6
SOLID_COLORS = ((0, 0, 0), (255, 255, 255), (255, 0, 0))


def find_matching_preprocessing(
    transform: Transform,
    candidates: Iterable[Preprocessing],
    transform_name: str,
    channel_count: int = 3,
) -> Preprocessing:
    """Return the first of `candidates` that reproduces `transform`, or raise `ModelError`."""
    images = [Image.fromarray(generate_probe_images(*shape, 1)[0]) for shape in PROBE_SHAPES]
    expected = [transform(image if channel_count == 3 else image.convert("L")) for image in images]
    for candidate in candidates:
        pairs = zip(images, expected, strict=True)
        errors = (_compute_mean_error(*pair, candidate) for pair in pairs)
        if all(error <= MAX_MEAN_ERROR for error in errors):
            return candidate
    raise create_mismatch_error(transform_name)


def is_equivalent(first: Preprocessing, second: Preprocessing, channel_count: int) -> bool:
    """Return whether `first` and `second` produce the same model input, within the tolerance."""
    images = (Image.fromarray(generate_probe_images(*shape, 1)[0]) for shape in PROBE_SHAPES)
    errors = (
        _compute_mean_error(image, _preprocess_image(image, first, channel_count), second)
        for image in images
    )
    return all(error <= MAX_MEAN_ERROR for error in errors)


def create_mismatch_error(transform_name: str) -> ModelError:
    return ModelError(
        f"mixserve cannot reproduce the preprocessing of {transform_name}; "
        "use a model whose preprocessing is a resize, a center crop and a normalization."
    )


def measure_transform(transform: Transform) -> Preprocessing:
    """Measure the size, channel order, mean and std of `transform` on solid-color images."""
    outputs = [transform(Image.new("RGB", PROBE_SHAPES[0], color)) for color in SOLID_COLORS]
    height, width = outputs[0].shape[-2:]
    black, white, red = (output[:, height // 2, width // 2].double() for output in outputs)
    std = 1 / (white - black)
    return Preprocessing(
        size=(height, width),
        mean=tuple(float(f"{value:.6g}") + 0.0 for value in -black * std),
        std=tuple(float(f"{value:.6g}") for value in std),
        channel_order="BGR" if red[0] == black[0] else "RGB",
    )


def _preprocess_image(
    image: Image.Image, preprocessing: Preprocessing, channel_count: int
) -> Tensor:
    crop = cropping.resize_and_crop(image, preprocessing, image.size, (0, 0, *image.size))
    pixels = torch.from_numpy(np.array(cropping.pad_crop(crop, preprocessing)))
    inputs: Tensor = PixelNormalizer(preprocessing, channel_count)(pixels[None])
    return inputs[0]


def _compute_mean_error(
    image: Image.Image, expected: Tensor, preprocessing: Preprocessing
) -> float:
    """Return the mean absolute error in 8-bit levels, or infinity if the shapes differ."""
    actual = _preprocess_image(image, preprocessing, len(expected))
    if actual.shape != expected.shape:
        return float("inf")
    return float(
        ((actual - expected) * PixelNormalizer(preprocessing, len(expected)).std).abs().mean()
    )
