"""Image limits, and the errors for an invalid image, memory exhaustion or an internal bug."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from PIL import Image

from app.errors import (
    ContentTooLargeError,
    InternalServerError,
    ServiceError,
    ServiceUnavailableError,
    UnprocessableContentError,
)
from app.images import heap
from models.errors import is_out_of_memory
from models.type_aliases import Size

MAX_JPEG_PIXELS = 250_000_000
MAX_NON_JPEG_PIXELS = 120_000_000
MAX_SIDE = 1_000_000
MAX_SCANS = 100
# A part is a chunk, segment, block, box, tag or strip. Each is weighted by its parsing cost.
MAX_PARTS = 50_000
MAX_PNG_METADATA_BYTES = 16 * 2**20
# Approximately the maximum memory that all concurrent decodes can hold.
MAX_CONCURRENT_DECODE_BYTES = 1400 * 2**20

logger = logging.getLogger("mixserve")
# The cumulative memory estimate of all finished steps. Memory that is free now may have been held
# by one of them when an allocation failed.
_total_freed_bytes = 0


@contextmanager
def translate_codec_errors() -> Iterator[None]:
    """Translate a codec's exceptions to `ServiceError`.

    Wrap only codec calls, or a bug would be reported as a damaged image.
    """
    try:
        yield
    except (MemoryError, ContentTooLargeError):
        raise
    except Image.DecompressionBombError as error:
        raise create_pixel_limit_error() from error
    except Exception as error:
        raise create_damaged_image_error() from error


@contextmanager
def translate_decode_errors(memory_bytes: int) -> Iterator[None]:
    """Translate any exception from a step that needs `memory_bytes` to the right `ServiceError`.

    An exception of any other type is not caused by the image, so it is logged for the operator.
    """
    global _total_freed_bytes
    initial_freed_bytes = _total_freed_bytes
    try:
        yield
    except ServiceError as error:
        # Codecs report an allocation failure and a corrupt file identically, so test whether the
        # memory can be allocated.
        cause = error.__cause__ if isinstance(error.__cause__, ServiceError) else error
        freed_bytes = min(_total_freed_bytes - initial_freed_bytes, MAX_CONCURRENT_DECODE_BYTES)
        if cause.code == "damaged_image" and not heap.can_allocate(memory_bytes + freed_bytes):
            raise create_out_of_memory_error() from error
        raise
    except Exception as error:
        if is_out_of_memory(error) or not heap.can_allocate(0):
            raise create_out_of_memory_error() from error
        logger.exception("Image decoding failed because of a bug in mixserve")
        raise InternalServerError(
            "internal_error",
            "Image decoding failed because of a bug in mixserve; report it with the log.",
        ) from error
    finally:
        _total_freed_bytes += memory_bytes


def create_out_of_memory_error() -> ServiceUnavailableError:
    """Log the exception being handled, and return the error for the client."""
    logger.exception("Out of memory while loading an image; free memory or raise the memory limit.")
    return ServiceUnavailableError(
        "out_of_memory",
        "There was not enough memory to decode the image; retry, or downscale it.",
    )


def create_damaged_image_error() -> UnprocessableContentError:
    return UnprocessableContentError(
        "damaged_image",
        "The image is truncated, corrupt or in an unsupported variant of its format; "
        "export it again and send the complete file.",
    )


def create_pixel_limit_error(size: Size | None = None) -> ContentTooLargeError:
    subject = f"The image size {size[0]}x{size[1]}" if size else "The image"
    jpeg_megapixels = MAX_JPEG_PIXELS // 10**6
    other_megapixels = MAX_NON_JPEG_PIXELS // 10**6
    return ContentTooLargeError(
        "too_many_pixels",
        f"{subject} exceeds the limit of {jpeg_megapixels} megapixels for JPEG, "
        f"{other_megapixels} for other formats or {MAX_SIDE:,} pixels per side; "
        "downscale it.",
    )


def create_memory_limit_error(required_bytes: int, max_bytes: int) -> ContentTooLargeError:
    return ContentTooLargeError(
        "too_many_pixels",
        f"Decoding the image would require {required_bytes // 2**20:,} MiB of memory, which "
        f"exceeds the limit of {max_bytes // 2**20:,} MiB; downscale it, or save it as a baseline "
        "(non-progressive) JPEG.",
    )


def check_scan_count(scan_count: int) -> None:
    if scan_count > MAX_SCANS:
        raise ContentTooLargeError(
            "too_many_scans", f"The JPEG exceeds the limit of {MAX_SCANS} scans; export it again."
        )


def check_part_count(part_count: int) -> None:
    if part_count > MAX_PARTS:
        raise ContentTooLargeError(
            "too_many_parts",
            f"The file exceeds the limit of {MAX_PARTS:,} chunks, segments, tags or other parts; "
            "export it again without its metadata.",
        )


def check_png_metadata_size(metadata_bytes: int) -> None:
    if metadata_bytes > MAX_PNG_METADATA_BYTES:
        raise ContentTooLargeError(
            "too_much_metadata",
            "The PNG's ICC profile and EXIF data exceed the limit of "
            f"{MAX_PNG_METADATA_BYTES // 2**20} MiB; export it again in sRGB, "
            f"without its metadata.",
        )
