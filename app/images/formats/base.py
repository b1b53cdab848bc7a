"""The interface that every image format implements."""

import warnings
from abc import ABC, abstractmethod
from dataclasses import dataclass
from io import BytesIO
from typing import IO, ClassVar

from PIL import Image

from app.images.bit_depth import MAX_16_BIT_VALUE, SampleFormat
from app.images.cicp import CodePoints
from app.images.cost import DecodeCost
from app.images.errors import (
    MAX_NON_JPEG_PIXELS,
    MAX_SIDE,
    create_damaged_image_error,
    create_pixel_limit_error,
    translate_codec_errors,
)
from app.images.geometry import DecodeOptions
from models.type_aliases import PixelArray, Size

SIGNATURE_BYTES = 16

Image.init()
# A fallback for `check_size`. Pillow rejects an AVIF at half this value, and other formats at
# twice this value.
Image.MAX_IMAGE_PIXELS = 2 * MAX_NON_JPEG_PIXELS
# Warnings about an upload's malformed metadata are not actionable for the operator.
warnings.filterwarnings("ignore", module=r"PIL\.")


@dataclass(slots=True)
class DecodedImage:
    """A codec's output, with the metadata needed to interpret its pixels."""

    image: Image.Image
    format: str
    # The size declared in the file.
    original_size: Size
    # The factors by which `image` is already downscaled from that size.
    downscale_factors: Size = (1, 1)
    # Set if code points, rather than an ICC profile, define the color space.
    code_points: CodePoints | None = None
    # None if Pillow returns correct 8-bit samples.
    sample_format: SampleFormat | None = None


class ImageFile(ABC):
    """An encoded image in one format.

    A subclass implements `estimate_decode_cost`, and overrides whatever Pillow handles incorrectly.
    """

    # The format's name in error messages.
    display_name: ClassVar[str]
    # The only Pillow plugins that may parse the file. Some other plugins run external programs.
    pillow_plugins: ClassVar[tuple[str, ...]]
    max_pixels: ClassVar[int] = MAX_NON_JPEG_PIXELS
    # Whether even a small image may be box-downscaled, which makes the resize six times as fast.
    allows_box_downscale: ClassVar[bool] = False
    # Whether even a small image may use the vectorized resize, which differs from Pillow's by at
    # most one level.
    is_lossy: ClassVar[bool] = False

    def __init__(self, data: bytes, options: DecodeOptions) -> None:
        self.data = data
        self.options = options

    @classmethod
    def matches_signature(cls, data: bytes) -> bool:
        """Return whether `data` starts with this format's file signature."""
        predicates = (Image.OPEN[name][1] for name in cls.pillow_plugins)
        return any(predicate and predicate(data[:SIGNATURE_BYTES]) for predicate in predicates)

    @abstractmethod
    def estimate_decode_cost(self) -> DecodeCost:
        """Estimate the cost of `decode_image` and enforce the limits, without decoding pixels."""

    def decode_image(self) -> DecodedImage:
        return decode_with_pillow(self.open_image())

    def decode_plain_pixels(self) -> PixelArray | None:
        """Decode an image that needs only a vectorized resize and a crop, without Pillow's copies.

        Return None if it needs any other step, or if the format has no such decoder.
        """
        return None

    def decode_at_scale(self, scale: float) -> Image.Image | None:
        """Decode again, at no less than `scale` times the original size.

        Return None if the format does not support a reduced decode.
        """
        return None

    def open_image(self, stream: IO[bytes] | None = None) -> Image.Image:
        """Parse the header with Pillow, and validate the image size."""
        with translate_codec_errors():
            image = Image.open(stream or BytesIO(self.data), formats=self.pillow_plugins)
        self.check_size(image.size)
        return image

    def check_size(self, size: Size) -> None:
        if size[0] * size[1] > self.max_pixels or max(size) > MAX_SIDE:
            raise create_pixel_limit_error(size)
        if min(size) < 1:
            raise create_damaged_image_error()


def decode_with_pillow(image: Image.Image) -> DecodedImage:
    """Decode the pixels of an image that Pillow has opened."""
    with translate_codec_errors():
        image.load()
    # libheif, for example, scales 10- and 12-bit samples to 16 bits.
    sample_format = (
        SampleFormat(declared_white_level=MAX_16_BIT_VALUE)
        if image.mode.startswith(("I", "F"))
        else None
    )
    return DecodedImage(image, str(image.format), image.size, sample_format=sample_format)
