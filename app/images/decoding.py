"""The image decoding entry point, shared by the server and every command."""

from contextlib import closing
from dataclasses import dataclass

from app.images import cost, heap
from app.images.crops import Crop, create_crop, create_plain_crop
from app.images.errors import create_memory_limit_error, translate_decode_errors
from app.images.format_detection import detect_format
from app.images.formats.base import ImageFile
from app.images.geometry import DecodeOptions

PREVIEW_SECONDS = 0.005
PREVIEW_BYTES = 16 * 2**20
# Freed memory is returned to the OS after a decode whose codec allocates more than this.
MEMORY_RELEASE_THRESHOLD_BYTES = 12 * 2**20


@dataclass(frozen=True, slots=True)
class ImageHeader:
    """An image whose header has been parsed, with the estimated cost of decoding it."""

    file: ImageFile
    # CPU time on one core.
    estimated_seconds: float
    # Peak memory, excluding the encoded image.
    memory_bytes: int
    should_release_memory: bool

    def decode_crop(self) -> Crop:
        """Decode and crop the image. Every failure is raised as a `ServiceError`."""
        try:
            with translate_decode_errors(self.memory_bytes):
                pixels = self.file.decode_plain_pixels()
                if pixels is not None:
                    return create_plain_crop(self.file, pixels)
                decoded_image = self.file.decode_image()
                # An error's traceback would otherwise keep the pixel buffer alive.
                with closing(decoded_image.image):
                    return create_crop(self.file, decoded_image)
        finally:
            if self.should_release_memory:
                heap.release_memory()


def read_image_header(data: bytes, options: DecodeOptions) -> ImageHeader:
    """Detect the format of `data` and estimate its decode cost, without decoding pixels.

    Every failure is raised as a `ServiceError`.
    """
    with translate_decode_errors(2 * len(data)):
        file = detect_format(data)(data, options)
        decode_cost = file.estimate_decode_cost()
        original_size = decode_cost.original_size or decode_cost.decoded_size
        factors = options.compute_downscale_factors(
            decode_cost.decoded_size, original_size, file.allows_box_downscale
        )
        crop_side = max(options.preprocessing.height, options.preprocessing.width)
        seconds, memory_bytes = cost.estimate_total_cost(decode_cost, factors, crop_side)
        if options.include_preview:
            # A heavily downscaled JPEG is decoded a second time for the preview.
            seconds += PREVIEW_SECONDS + decode_cost.seconds / 2
            memory_bytes += PREVIEW_BYTES
        if memory_bytes > cost.MAX_DECODE_MEMORY_BYTES:
            raise create_memory_limit_error(memory_bytes, cost.MAX_DECODE_MEMORY_BYTES)
        should_release_memory = (
            decode_cost.peak_bytes - 2 * len(data) > MEMORY_RELEASE_THRESHOLD_BYTES
        )
        return ImageHeader(file, seconds, memory_bytes, should_release_memory)
