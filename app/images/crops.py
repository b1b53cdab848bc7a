"""Conversion of a decoded image to the oriented sRGB crop that is the model's input."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from app.images import bit_depth, cicp, color, geometry
from app.images.formats.base import DecodedImage, ImageFile
from app.images.orientation import (
    ORIENTATION_TRANSFORMS,
    TRANSPOSED_ORIENTATIONS,
    read_exif_orientation,
)
from app.images.preview import render_preview
from models import cropping
from models.cropping import compute_crop_box
from models.preprocessing import Preprocessing
from models.type_aliases import Box, PixelArray, Size


@dataclass(frozen=True, slots=True)
class Crop:
    pixels: PixelArray
    format: str
    # The size of the original image, after the EXIF orientation is applied.
    size: Size
    box: Box
    # A JPEG of the uncropped, oriented image, if requested.
    preview: bytes | None = None


def create_crop(file: ImageFile, decoded_image: DecodedImage) -> Crop:
    """Flatten, downscale, orient, resize and convert to sRGB, in that order."""
    options = file.options
    preprocessing = options.preprocessing
    size = decoded_image.original_size
    factors = options.compute_downscale_factors(
        decoded_image.image.size, size, file.allows_box_downscale
    )
    flattened = _flatten_and_downscale(decoded_image, factors, preprocessing.white_level)
    scales = (
        decoded_image.downscale_factors[0] * factors[0],
        decoded_image.downscale_factors[1] * factors[1],
    )
    orientation = read_exif_orientation(decoded_image.image)
    if orientation in TRANSPOSED_ORIENTATIONS:
        size = (size[1], size[0])
        scales = (scales[1], scales[0])
    allow_inexact = options.allow_reduced_decode and (
        file.is_lossy or size[0] * size[1] > geometry.MAX_FULL_DECODE_PIXELS
    )
    use_fast_resize = (
        allow_inexact and flattened.width * flattened.height <= geometry.MAX_FAST_RESIZE_PIXELS
    )
    resized = _orient_and_resize(
        flattened, orientation, size, scales, preprocessing, use_fast_resize
    )
    icc_profile = decoded_image.image.info.get("icc_profile")
    srgb_image = color.to_srgb(resized, icc_profile, decoded_image.code_points)
    preview = None
    if options.include_preview:
        preview = render_preview(file, decoded_image, flattened, orientation, size)
    pixels = np.asarray(cropping.pad_crop(srgb_image, preprocessing))
    return Crop(pixels, decoded_image.format, size, compute_crop_box(size, preprocessing), preview)


def create_plain_crop(file: ImageFile, pixels: PixelArray) -> Crop:
    """Resize and crop the result of `file.decode_plain_pixels`."""
    preprocessing = file.options.preprocessing
    size = (pixels.shape[1], pixels.shape[0])
    crop_pixels = cropping.resize_and_crop_array(pixels, preprocessing)
    return Crop(crop_pixels, file.display_name, size, compute_crop_box(size, preprocessing))


def _flatten_and_downscale(
    decoded_image: DecodedImage, factors: Size, white_level: int | None
) -> Image.Image:
    """Convert `decoded_image` to opaque 8-bit pixels, and downscale it by `factors`."""
    image = decoded_image.image
    code_points = decoded_image.code_points
    convert_region = bit_depth.create_region_converter(
        image, decoded_image.sample_format, white_level
    )
    is_flat_8_bit = color.is_flat(image) and not decoded_image.sample_format
    if factors == (1, 1) and (is_flat_8_bit or image.width * image.height <= geometry.STRIP_PIXELS):
        return color.flatten_image(convert_region((0, 0, *image.size)), code_points)
    if is_flat_8_bit:
        flattened = image.reduce(factors)
    else:
        flattened = _downscale_in_strips(image.size, factors, convert_region, code_points)
    image.close()
    return flattened


def _downscale_in_strips(
    size: Size,
    factors: Size,
    convert_region: bit_depth.RegionConverter,
    code_points: cicp.CodePoints | None,
) -> Image.Image:
    output = None
    for region in geometry.split_into_strips(size, factors[1]):
        strip = color.flatten_image(convert_region(region), code_points).reduce(factors)
        output = output or Image.new(strip.mode, (strip.width, -(-size[1] // factors[1])), None)
        output.paste(strip, (0, region[1] // factors[1]))
    assert output
    return output


def _orient_and_resize(
    image: Image.Image,
    orientation: object,
    size: Size,
    scales: Size,
    preprocessing: Preprocessing,
    use_fast_resize: bool,
) -> Image.Image:
    left = top = 0.0
    if orientation in ORIENTATION_TRANSFORMS:
        transpose, flips_x, flips_y = ORIENTATION_TRANSFORMS[orientation]
        image = image.transpose(transpose)
        # The last pixel of a downscaled image covers a partial block. A flip moves it to the start.
        left = image.width - size[0] / scales[0] if flips_x else 0.0
        top = image.height - size[1] / scales[1] if flips_y else 0.0
    extent = (left, top, left + size[0] / scales[0], top + size[1] / scales[1])
    return cropping.resize_and_crop(image, preprocessing, size, extent, use_fast_resize)
