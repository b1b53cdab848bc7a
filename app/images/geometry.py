"""Downscale factors for large images, and their division into horizontal strips."""

from dataclasses import dataclass

from models.cropping import compute_resized_size
from models.preprocessing import Preprocessing
from models.type_aliases import Size

Region = tuple[int, int, int, int]

STRIP_PIXELS = 1_000_000
# A reduced decode keeps this multiple of the resized resolution. A lower value changes
# predictions (docs/performance.md).
OVERSAMPLING_FACTOR = 2
MIN_DECODED_SIDE = 192
# Up to this size, a reduced decode saves little time, and a lossless image is resized exactly as
# Pillow resizes it.
MAX_FULL_DECODE_PIXELS = 2**20
# The vectorized resize operates on a copy of the image, so memory limits it to this size.
MAX_FAST_RESIZE_PIXELS = 2**22
# Larger images are downscaled one strip at a time, which bounds memory.
LARGE_IMAGE_PIXELS = 32_000_000
LARGE_IMAGE_SIDE = 16_384


@dataclass(frozen=True, slots=True)
class DecodeOptions:
    """The required output of a decode: a model's input crop and, optionally, a preview."""

    preprocessing: Preprocessing
    # Whether to use optimizations that alter pixel values slightly. A large image always uses them.
    allow_reduced_decode: bool = True
    include_preview: bool = False

    def compute_min_decoded_side(self, size: Size) -> int:
        """Return the minimum length to which a decoder may reduce the short side of `size`."""
        return max(
            OVERSAMPLING_FACTOR * min(compute_resized_size(size, self.preprocessing)),
            MIN_DECODED_SIDE,
        )

    def compute_downscale_factors(
        self, decoded_size: Size, original_size: Size, downscale_small_images: bool
    ) -> Size:
        """Return the horizontal and vertical integer factors by which to downscale after decode."""
        pixel_count = decoded_size[0] * decoded_size[1]
        use_fast_path = self.allow_reduced_decode and (
            downscale_small_images or pixel_count > MAX_FAST_RESIZE_PIXELS
        )
        if not (
            use_fast_path
            or pixel_count > LARGE_IMAGE_PIXELS
            or max(decoded_size) > LARGE_IMAGE_SIDE
        ):
            return 1, 1
        if self.preprocessing.crop_mode == "squash":
            width, height = decoded_size
        else:
            width = height = min(decoded_size)
        min_side = 2 * self.compute_min_decoded_side(original_size)
        return max(1, width // min_side), max(1, height // min_side)


def split_into_strips(size: Size, row_multiple: int = 1) -> list[Region]:
    """Split an image into strips small enough to copy, aligned to `row_multiple` rows."""
    width, height = size
    row_count = max(1, STRIP_PIXELS // (width * row_multiple)) * row_multiple
    return [(0, top, width, min(top + row_count, height)) for top in range(0, height, row_count)]
