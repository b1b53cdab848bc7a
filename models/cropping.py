"""Resize, crop and pad an image to a model's input size."""

import math
import warnings

import numpy as np
import torch
from PIL import Image
from torch.nn import functional

from models.preprocessing import Preprocessing
from models.type_aliases import Box, PixelArray, Size

Window = tuple[int, int, int, int]
VECTORIZED_INTERPOLATIONS = ("bilinear", "bicubic")
# The resize kernel only reads its input.
warnings.filterwarnings("ignore", "The given NumPy array is not writable", module=__name__)


def compute_resized_size(size: Size, preprocessing: Preprocessing) -> Size:
    """Return the size to which the checkpoint's transform resizes an image before cropping."""
    width, height = size
    target_width = math.floor(preprocessing.width / preprocessing.crop_pct)
    target_height = math.floor(preprocessing.height / preprocessing.crop_pct)
    if preprocessing.crop_mode == "squash":
        return target_width, target_height
    if preprocessing.crop_mode == "center" and target_width == target_height:
        short_side = min(size)
        return int(target_width * width / short_side), int(target_height * height / short_side)
    ratios = (width / target_width, height / target_height)
    ratio = max(ratios) if preprocessing.crop_mode == "border" else min(ratios)
    return max(1, round(width / ratio)), max(1, round(height / ratio))


def compute_crop_box(size: Size, preprocessing: Preprocessing) -> Box:
    """Return the crop in source image coordinates. With padding, it extends past the edges."""
    resized = compute_resized_size(size, preprocessing)
    left, top, right, bottom = _compute_crop_window(resized, preprocessing)
    width, height = size
    resized_width, resized_height = resized
    return (
        left * width / resized_width,
        top * height / resized_height,
        right * width / resized_width,
        bottom * height / resized_height,
    )


def resize_and_crop(
    image: Image.Image,
    preprocessing: Preprocessing,
    size: Size,
    extent: Box,
    allow_inexact: bool = False,
) -> Image.Image:
    """Resize and crop `image`. Pass the result to `pad_crop` to get the model's input size.

    `image` may be a downscaled version of a source image of `size`, which occupies `extent` in it.
    `allow_inexact` enables torch's vectorized kernel, which may differ from Pillow by one level.
    """
    resized = compute_resized_size(size, preprocessing)
    resized_width, resized_height = resized
    window = _compute_visible_window(resized, preprocessing)
    left, top, right, bottom = window
    crop_size = (right - left, bottom - top)
    can_resize_fully = extent == (0, 0, *image.size) and _is_full_resize_cheap(resized, window)
    interpolation = preprocessing.interpolation
    if (
        allow_inexact
        and can_resize_fully
        and image.mode == "RGB"
        and interpolation in VECTORIZED_INTERPOLATIONS
    ):
        # Pillow and the kernel both use four bytes per pixel, so neither has to repack the data.
        padded = np.frombuffer(image.tobytes("raw", "RGBX"), np.uint8).reshape(image.height, -1, 4)
        pixels = _resize_vectorized(padded, resized, interpolation)[top:bottom, left:right]
        return Image.frombytes("RGB", crop_size, pixels.tobytes(), "raw", "RGBX")
    resample = Image.Resampling[interpolation.upper()]
    if can_resize_fully and not allow_inexact:
        # Pillow rounds differently when `resize` is passed a box.
        return image.resize(resized, resample).crop((left, top, right, bottom))
    extent_width = extent[2] - extent[0]
    extent_height = extent[3] - extent[1]
    return image.resize(
        crop_size,
        resample,
        (
            extent[0] + left * extent_width / resized_width,
            extent[1] + top * extent_height / resized_height,
            min(extent[0] + right * extent_width / resized_width, image.width),
            min(extent[1] + bottom * extent_height / resized_height, image.height),
        ),
    )


def can_crop_array(size: Size, preprocessing: Preprocessing) -> bool:
    """Return whether `resize_and_crop_array` supports an image of `size`. It does not pad."""
    resized = compute_resized_size(size, preprocessing)
    window = _compute_visible_window(resized, preprocessing)
    return (
        preprocessing.interpolation in VECTORIZED_INTERPOLATIONS
        and window == _compute_crop_window(resized, preprocessing)
        and _is_full_resize_cheap(resized, window)
    )


def resize_and_crop_array(pixels: PixelArray, preprocessing: Preprocessing) -> PixelArray:
    """Return the pixels of `resize_and_crop` with `allow_inexact`, without a Pillow image."""
    height, width, _ = pixels.shape
    resized = compute_resized_size((width, height), preprocessing)
    left, top, right, bottom = _compute_crop_window(resized, preprocessing)
    resized_pixels = _resize_vectorized(pixels, resized, preprocessing.interpolation)
    return resized_pixels[top:bottom, left:right].copy()


def _is_full_resize_cheap(resized: Size, window: Window) -> bool:
    """Return whether resizing the full image costs at most three times as much as the crop."""
    left, top, right, bottom = window
    return resized[0] * resized[1] <= 3 * (right - left) * (bottom - top)


def _resize_vectorized(pixels: PixelArray, size: Size, interpolation: str) -> PixelArray:
    """Resize with torch's channels-last uint8 kernel, which uses AVX2 on the calling thread."""
    # Transpose in numpy, because every torch call releases the GIL and must reacquire it.
    inputs = torch.from_numpy(pixels.reshape(1, *pixels.shape).transpose(0, 3, 1, 2))
    resized = functional.interpolate(inputs, size[::-1], mode=interpolation, antialias=True)
    return np.asarray(resized.numpy()[0].transpose(1, 2, 0))


def pad_crop(image: Image.Image, preprocessing: Preprocessing) -> Image.Image:
    """Pad an RGB crop on all sides to the input size, as timm and torchvision do."""
    size = (preprocessing.width, preprocessing.height)
    if image.size == size:
        return image
    mean = (preprocessing.mean * 3)[:3] if preprocessing.crop_mode == "border" else (0, 0, 0)
    padded = Image.new("RGB", size, tuple(round(255 * value) for value in mean))
    padded.paste(image, ((size[0] - image.width) // 2, (size[1] - image.height) // 2))
    return padded


def _compute_visible_window(resized: Size, preprocessing: Preprocessing) -> Window:
    """Return the part of the crop window that is inside the resized image."""
    left, top, right, bottom = _compute_crop_window(resized, preprocessing)
    return max(left, 0), max(top, 0), min(right, resized[0]), min(bottom, resized[1])


def _compute_crop_window(resized: Size, preprocessing: Preprocessing) -> Window:
    """Return the crop in the coordinates of the resized image."""

    def compute_offset(margin: int) -> int:
        if margin < 0:
            return -(-margin // 2)
        return margin // 2 if preprocessing.crop_rounding == "down" else round(margin / 2)

    left = compute_offset(resized[0] - preprocessing.width)
    top = compute_offset(resized[1] - preprocessing.height)
    return left, top, left + preprocessing.width, top + preprocessing.height
