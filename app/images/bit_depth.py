"""Conversion of high-bit-depth samples to 8 bits, including detection of the white level."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from app.errors import UnprocessableContentError
from app.images.geometry import Region, split_into_strips

SampleArray = NDArray[np.integer | np.floating]
# Returns a region of a decoded image with 8 bits per sample.
RegionConverter = Callable[[Region], Image.Image]

MAX_16_BIT_VALUE = 65_535
# An image with no sample above this value is either unscaled sensor data or nearly black.
MAX_12_BIT_VALUE = 4_095
# At this white level or above, the high bytes alone have enough distinct levels.
MAX_14_BIT_VALUE = 16_383


@dataclass(frozen=True, slots=True)
class SampleFormat:
    """The range and interpretation of an image's samples, as declared in the file."""

    # The maximum value of the sample type.
    max_value: int = MAX_16_BIT_VALUE
    # The white level, if the file declares one.
    declared_white_level: int | None = None
    is_signed: bool = False
    is_inverted: bool = False
    # Pillow keeps only the high bytes of a multi-channel image. This function decodes the low
    # bytes, if the format supports that.
    decode_low_bytes: Callable[[Image.Image], Image.Image] | None = None


def create_region_converter(
    image: Image.Image, sample_format: SampleFormat | None, white_level: int | None
) -> RegionConverter:
    """Return a function that converts a region of `image` to 8 bits per sample.

    Raise a `ServiceError` if the white level is ambiguous.
    """
    if sample_format and len(image.getbands()) == 1:
        return _create_grayscale_converter(image, sample_format, white_level)
    if sample_format:
        color_converter = _create_color_converter(image, sample_format, white_level)
        if color_converter:
            return color_converter
    return lambda region: image if region == (0, 0, *image.size) else image.crop(region)


def _resolve_white_level(
    min_sample: float, max_sample: float, sample_format: SampleFormat, configured_level: int | None
) -> int:
    """Return the sample value that maps to 255. `configured_level` is `--white-level`."""
    if (
        min_sample >= 0
        and sample_format.declared_white_level
        and max_sample <= sample_format.declared_white_level
    ):
        return sample_format.declared_white_level
    if min_sample >= 0 and max_sample <= sample_format.max_value == 1:
        return 1
    white_level = configured_level or sample_format.max_value
    # The negated form also rejects NaN.
    if not (min_sample >= 0 and max_sample <= white_level):
        hint = "export it with 8 bits per channel"
        if min_sample >= 0:
            hint += ", or set --white-level to the sample value of white"
        raise _create_ambiguous_range_error(
            f"The image has samples outside 0 to {white_level}", hint
        )
    if not configured_level and 0 < max_sample <= MAX_12_BIT_VALUE:
        raise _create_ambiguous_range_error(
            f"The image has a bit depth of 16 or more but no sample above {MAX_12_BIT_VALUE}",
            "set --white-level to the sample value of white (4095 for 12 bits, 65535 for 16), "
            "or export it with 8 bits per channel",
        )
    return white_level


def _create_grayscale_converter(
    image: Image.Image, sample_format: SampleFormat, configured_level: int | None
) -> RegionConverter:
    def read_samples(region: Region) -> SampleArray:
        samples = np.asarray(image.crop(region))
        return samples.view(np.int8) if sample_format.is_signed and image.mode == "L" else samples

    min_sample, max_sample = _compute_sample_range(image, read_samples)
    white_level = _resolve_white_level(min_sample, max_sample, sample_format, configured_level)

    def convert_region(region: Region) -> Image.Image:
        samples = read_samples(region)
        pixels = _scale_to_uint8(samples, white_level)
        if sample_format.is_inverted:
            pixels = 255 - pixels
        color_key = image.info.get("transparency")
        if color_key is not None:
            pixels[samples == color_key] = 255
        return Image.fromarray(pixels)

    return convert_region


def _create_color_converter(
    image: Image.Image, sample_format: SampleFormat, configured_level: int | None
) -> RegionConverter | None:
    """Return the converter for a multi-channel image, or None if its high bytes need no scaling."""
    channel_count = len(image.mode.removesuffix("A"))
    _, max_high_byte = _compute_sample_range(
        image, lambda region: np.asarray(image.crop(region))[..., :channel_count]
    )
    # A lower bound on the maximum sample, which may be positive even if every high byte is 0.
    lower_bound = max(max_high_byte * 256, 1)
    low_byte_image = None
    if (
        not sample_format.decode_low_bytes
        or lower_bound > MAX_12_BIT_VALUE
        or sample_format.declared_white_level
    ):
        white_level = _resolve_white_level(0, lower_bound, sample_format, configured_level)
        if white_level == sample_format.max_value:
            return None
        if not sample_format.decode_low_bytes and (
            white_level < MAX_14_BIT_VALUE or image.mode == "CMYK"
        ):
            raise UnprocessableContentError(
                "unsupported_range",
                f"This 16-bit {image.mode} color TIFF cannot be scaled accurately to a white level "
                f"of {white_level}; export it with 8 bits per channel, or as a PNG to use "
                "--white-level.",
            )

    def read_samples(region: Region) -> SampleArray:
        high_bits = np.asarray(image.crop(region), np.uint16)[..., :3] << 8
        samples: SampleArray
        if low_byte_image:
            samples = high_bits | np.asarray(low_byte_image.crop(region))[..., :3]
        else:
            samples = np.minimum(high_bits + 128, white_level)
        return samples

    if sample_format.decode_low_bytes:
        low_byte_image = sample_format.decode_low_bytes(image)
        min_sample, max_sample = _compute_sample_range(image, read_samples)
        white_level = _resolve_white_level(min_sample, max_sample, sample_format, configured_level)

    def convert_region(region: Region) -> Image.Image:
        converted = Image.fromarray(_scale_to_uint8(read_samples(region), white_level))
        if image.has_transparency_data:
            converted.putalpha(image.crop(region).convert("RGBA").getchannel("A"))
        return converted

    return convert_region


def _compute_sample_range(
    image: Image.Image, read_samples: Callable[[Region], SampleArray]
) -> tuple[float, float]:
    """Return the minimum and maximum sample. Both are NaN if any sample is NaN."""
    strip_samples = map(read_samples, split_into_strips(image.size))
    strip_ranges = np.array([(samples.min(), samples.max()) for samples in strip_samples])
    return float(strip_ranges.min()), float(strip_ranges.max())


def _scale_to_uint8(samples: SampleArray, white_level: int) -> NDArray[np.uint8]:
    return (samples * np.float32(255 / white_level) + np.float32(0.5)).astype(np.uint8)


def _create_ambiguous_range_error(cause: str, hint: str) -> UnprocessableContentError:
    return UnprocessableContentError(
        "unsupported_range", f"{cause}, so its white level is ambiguous; {hint}."
    )
