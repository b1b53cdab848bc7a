"""Time and memory estimates for a decode. benchmarks/decoding_cost.py validates the constants."""

from dataclasses import dataclass

from PIL import Image, ImageMode

from app.images import geometry, heap
from models.type_aliases import Size

MAX_DECODE_MEMORY_BYTES = 1200 * 2**20
NANOSECOND = 1e-9
SECONDS_PER_PART = 4e-6


@dataclass(frozen=True, slots=True)
class DecodeCost:
    """The estimated cost of running the codec on an image."""

    # The size of the codec's output.
    decoded_size: Size
    seconds: float
    # The peak memory while the codec runs.
    peak_bytes: float
    # The memory still allocated afterwards, including the decoded image.
    retained_bytes: float
    # Whether the output is opaque grayscale or RGB.
    is_flat: bool
    # Whether the output has more than 8 bits per sample.
    is_high_bit_depth: bool = False
    # The size declared in the file, if the codec downscales.
    original_size: Size | None = None


def estimate_total_cost(
    decode_cost: DecodeCost, factors: Size, crop_side: int
) -> tuple[float, int]:
    """Estimate the seconds and peak bytes to decode, flatten, downscale by `factors` and resize."""
    width, height = decode_cost.decoded_size
    pixel_count = width * height
    downscaled_pixels = (width // factors[0] + 1) * (height // factors[1] + 1)
    strip_pixels = min(pixel_count, max(geometry.STRIP_PIXELS, width * factors[1]))
    flatten_bytes = strip_pixels * (
        44 if decode_cost.is_high_bit_depth else 8 if decode_cost.is_flat else 16
    )
    if decode_cost.is_flat and not decode_cost.is_high_bit_depth and factors == (1, 1):
        flatten_bytes = 0
    # The allocator may not reuse the memory that the codec has freed.
    unreused_bytes = min(
        decode_cost.peak_bytes - decode_cost.retained_bytes, heap.MMAP_THRESHOLD_BYTES
    )
    # Pillow stores a pointer per row, and runs the horizontal resize pass before the vertical one.
    resize_bytes = 32 * height + 64 * max(width, height) + 4 * crop_side * min(height, 16_384)
    # The vectorized resize operates on a copy, which is built in chunks and then concatenated.
    resize_bytes += (
        8 * downscaled_pixels * (downscaled_pixels <= 1.01 * geometry.MAX_FAST_RESIZE_PIXELS)
    )
    post_decode_bytes = (
        max(decode_cost.retained_bytes, 4 * downscaled_pixels)
        + 4 * downscaled_pixels
        + unreused_bytes
        + flatten_bytes
        + resize_bytes
        + 128 * crop_side**2
    )
    nanoseconds_per_pixel = 12 if decode_cost.is_high_bit_depth else 1 if decode_cost.is_flat else 6
    nanoseconds = pixel_count * nanoseconds_per_pixel + downscaled_pixels * 5
    seconds = 0.0005 + decode_cost.seconds + nanoseconds * NANOSECOND
    return seconds, int(2**21 + max(decode_cost.peak_bytes + 16 * height, post_decode_bytes))


def estimate_pixel_bytes(image: Image.Image) -> float:
    mode = ImageMode.getmode(image.mode)
    return image.width * image.height * (4 if len(mode.bands) > 1 else int(mode.typestr[-1]))


def estimate_profile_bytes(image: Image.Image) -> int:
    """Estimate the memory used by the ICC profile, which multiple libraries copy and parse."""
    icc_profile = image.info.get("icc_profile")
    return 4 * len(icc_profile) if isinstance(icc_profile, bytes) else 0
