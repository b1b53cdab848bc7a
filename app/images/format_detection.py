"""Detection of an image's format from its file signature."""

import base64
import re
from urllib.parse import unquote_to_bytes

from PIL import Image

from app.errors import BadRequestError, UnsupportedMediaTypeError
from app.images import unsupported
from app.images.formats.base import ImageFile
from app.images.formats.bmp import BmpFile
from app.images.formats.gif import GifFile
from app.images.formats.heif import HeifFile
from app.images.formats.jpeg import JpegFile
from app.images.formats.png import PngFile
from app.images.formats.tiff import TiffFile
from app.images.formats.webp import WebPFile

FORMATS: tuple[type[ImageFile], ...] = (
    JpegFile,
    PngFile,
    WebPFile,
    HeifFile,
    GifFile,
    BmpFile,
    TiffFile,
)
# Plain base64, a data URL, or either one as a field of a URL-encoded form.
BASE64_PREFIX_PATTERN = re.compile(rb'(?:(?:.*&)?\w+=)?[\s"]*(?:data:[^,]*,)?([\w+/-]{44})')
# Includes the suffixes of unsupported image formats.
IMAGE_SUFFIXES = unsupported.SUFFIXES | {
    suffix
    for suffix, plugin in Image.registered_extensions().items()
    if any(plugin in file_class.pillow_plugins for file_class in FORMATS)
}


def detect_format(data: bytes) -> type[ImageFile]:
    """Return the `ImageFile` subclass for `data`.

    Raise a `ServiceError` for an unsupported format, naming the format if it is recognized.
    """
    for file_class in FORMATS:
        if file_class.matches_signature(data):
            return file_class
    if not data:
        raise BadRequestError("empty_image", "The image is empty; send the bytes of an image file.")
    if _is_base64_image(data):
        raise UnsupportedMediaTypeError(
            "unsupported_format",
            "The image is base64 text, which is accepted only in a JSON body; send the file's "
            'bytes, or post {"image": "<base64>"} to /predict.',
        )
    format_name = unsupported.detect_format_name(data)
    cause = f"{format_name} is not" if format_name else "This is not an image in"
    *leading_names, last_name = (file_class.display_name for file_class in FORMATS)
    detail = f"{cause} a supported format; send {', '.join(leading_names)} or {last_name}."
    raise UnsupportedMediaTypeError("unsupported_format", detail)


def has_image_signature(data: bytes) -> bool:
    """Return whether `data` starts with the signature of an image format, supported or not."""
    is_supported = any(file_class.matches_signature(data) for file_class in FORMATS)
    return (
        is_supported
        or unsupported.detect_format_name(data, unsupported.IMAGE_SIGNATURES) is not None
    )


def _is_base64_image(data: bytes) -> bool:
    match = BASE64_PREFIX_PATTERN.match(
        unquote_to_bytes(data[: unsupported.SIGNATURE_SEARCH_BYTES])
    )
    return bool(match and has_image_signature(base64.urlsafe_b64decode(match[1])))
