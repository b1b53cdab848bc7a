"""JPEG, with DCT-scaled decoding and repair of a missing end-of-image (EOI) marker."""

import math
import zlib
from contextlib import suppress
from io import BytesIO

import simplejpeg
from PIL import Image

from app.errors import UnprocessableContentError
from app.images import geometry
from app.images.cost import (
    NANOSECOND,
    SECONDS_PER_PART,
    DecodeCost,
    estimate_pixel_bytes,
    estimate_profile_bytes,
)
from app.images.errors import (
    MAX_JPEG_PIXELS,
    create_damaged_image_error,
    translate_codec_errors,
)
from app.images.formats.base import DecodedImage, ImageFile, decode_with_pillow
from app.images.formats.jpeg_markers import ScanLayout, read_header, read_scan_layout
from app.images.plain_images import is_plain_image
from models.type_aliases import PixelArray, Size

EOI_MARKER = b"\xff\xd9"
# The decoder reads this many bytes beyond the bits that it consumes.
READ_AHEAD_BYTES = 8
CHECKSUM_DECODE_SIDE = 2048
# A queued JPEG keeps its opened Pillow image, unless its header is larger than this.
MAX_CACHED_HEADER_BYTES = 2**18
# An opened image, its original size, and the factor by which the decoder will downscale it.
OpenedJpeg = tuple[Image.Image, Size, int]


class JpegFile(ImageFile):
    display_name = "JPEG"
    pillow_plugins = ("JPEG",)
    max_pixels = MAX_JPEG_PIXELS
    is_lossy = True

    def estimate_decode_cost(self) -> DecodeCost:
        header = read_header(self.data)
        file_bytes = len(self.data)
        opened = self._open_reduced_image(self.data)
        image, original_size, _ = opened
        width, height = original_size
        self._opened = opened if header.length <= MAX_CACHED_HEADER_BYTES else None
        self._layout = layout = read_scan_layout(self.data) if header.is_multi_scan else None
        max_x_factor = max((x_factor for x_factor, _ in header.sampling_factors), default=1) or 1
        max_y_factor = max((y_factor for _, y_factor in header.sampling_factors), default=1) or 1
        mcu_count = -(-width // (8 * max_x_factor)) * -(-height // (8 * max_y_factor))
        blocks_per_mcu = sum(x_factor * y_factor for x_factor, y_factor in header.sampling_factors)
        sample_count = 64 * mcu_count * blocks_per_mcu
        image_bytes = estimate_pixel_bytes(image)
        retained_bytes = image_bytes + estimate_profile_bytes(image) + 3 * header.length
        peak_bytes = retained_bytes + 256 * width
        nanoseconds_per_byte = 120 if header.is_arithmetic_coded else 8
        nanoseconds = sample_count * 0.6 + image_bytes * 0.8 + file_bytes * nanoseconds_per_byte
        if layout:
            # The decoder buffers every DCT coefficient, regardless of the output size.
            peak_bytes += 2 * sample_count
            nanoseconds_per_sample = 1 + layout.scan_count * (
                3 if header.is_arithmetic_coded else 0.25
            )
            nanoseconds += sample_count * nanoseconds_per_sample + file_bytes * 15
            if not layout.has_eoi_marker:
                # Two more decodes, from copies, test whether the last scan is complete.
                scale = max(
                    factor
                    for factor in (1, 2, 4, 8)
                    if factor == 1 or factor * CHECKSUM_DECODE_SIDE <= min(original_size)
                )
                peak_bytes += (
                    2 * file_bytes + 4 * width * height / scale**2 + 12 * geometry.STRIP_PIXELS
                )
                nanoseconds *= 3
        else:
            # The data is copied if its end has to be repaired.
            peak_bytes += 2 * file_bytes
            retained_bytes += file_bytes
        seconds = nanoseconds * NANOSECOND + header.part_count * SECONDS_PER_PART
        is_flat = image.mode != "CMYK"
        return DecodeCost(
            image.size, seconds, peak_bytes, retained_bytes, is_flat, original_size=original_size
        )

    def decode_image(self) -> DecodedImage:
        data = self.data
        layout = self._layout
        if not layout:
            # A final EOI marker almost always belongs to the image, so skip the marker search.
            ends_with_eoi = data.endswith(EOI_MARKER)
            if ends_with_eoi:
                with suppress(UnprocessableContentError):
                    return self._decode_data(data)
            layout = read_scan_layout(data)
            if layout.has_eoi_marker and ends_with_eoi:
                raise create_damaged_image_error()
        if not layout.has_eoi_marker:
            self.data = self._repair_missing_eoi(layout)
            self._opened = None
        return self._decode_data(self.data)

    def decode_plain_pixels(self) -> PixelArray | None:
        if not self._opened or self._layout or not self.data.endswith(EOI_MARKER):
            return None
        image, size, _ = self._opened
        if not is_plain_image(image, size, self.options):
            return None
        # Any libjpeg warning is an error here. Pillow then decides whether the file is usable.
        with suppress(ValueError):
            pixels: PixelArray = simplejpeg.decode_jpeg(self.data, strict=True)
            return pixels if pixels.shape[1::-1] == size else None
        return None

    def decode_at_scale(self, scale: float) -> Image.Image:
        with translate_codec_errors(), self._open_data(self.data) as image:
            image.draft(None, (math.ceil(image.width * scale), math.ceil(image.height * scale)))
            return image.copy()

    def _open_data(self, data: bytes) -> Image.Image:
        image = self.open_image(BytesIO(data))
        # A single decoder call avoids copies of `data`, and releases the GIL only once.
        image.decodermaxblock = len(data)  # type: ignore[attr-defined]
        return image

    def _open_reduced_image(self, data: bytes) -> OpenedJpeg:
        image = self._open_data(data)
        size = image.size
        draft = None
        max_full_pixels = (
            geometry.MAX_FULL_DECODE_PIXELS
            if self.options.allow_reduced_decode
            else geometry.LARGE_IMAGE_PIXELS
        )
        if size[0] * size[1] > max_full_pixels:
            with translate_codec_errors():
                min_side = self.options.compute_min_decoded_side(size)
                draft = image.draft(None, (min_side, min_side))
        return image, size, round(size[0] / draft[1][2]) if draft else 1

    def _decode_data(self, data: bytes) -> DecodedImage:
        opened = self._opened
        self._opened = None
        image, size, scale = opened or self._open_reduced_image(data)
        # Pillow reports a JPEG that embeds a second image as MPO, but users know it as a JPEG.
        return DecodedImage(decode_with_pillow(image).image, "JPEG", size, (scale, scale))

    def _repair_missing_eoi(self, layout: ScanLayout) -> bytes:
        """Return decodable data for a file with no EOI marker. Raise if pixel data is truncated.

        Appending the marker unconditionally would make the decoder fill missing pixels with gray.
        """
        data = self.data
        image_data = data[: layout.end_offset]
        # A file that ends in 0xFF is truncated inside either a marker or a stuffed byte, and the
        # two cases are indistinguishable.
        if not layout.has_all_scans or (layout.end_offset == len(data) and data.endswith(b"\xff")):
            raise create_damaged_image_error()
        # An incomplete download may be padded with zeros, which would decode as pixel data.
        image_data = image_data[: len(image_data.rstrip(b"\0")) + READ_AHEAD_BYTES].rstrip(b"\xff")
        if layout.scan_count == 1:
            return image_data + bytes(READ_AHEAD_BYTES)
        # A multi-scan image needs the marker. If its last scan is complete, the decoded pixels do
        # not depend on the padding.
        checksum = self._compute_pixel_checksum(image_data, b"\x00")
        if checksum != self._compute_pixel_checksum(image_data, b"\xa5"):
            raise create_damaged_image_error()
        return image_data + EOI_MARKER

    def _compute_pixel_checksum(self, image_data: bytes, padding_byte: bytes) -> int:
        image = self._open_data(image_data + (padding_byte * 64 + EOI_MARKER))
        with translate_codec_errors():
            image.draft(None, (CHECKSUM_DECODE_SIDE, CHECKSUM_DECODE_SIDE))
            image.load()
        checksum = 0
        for region in geometry.split_into_strips(image.size):
            checksum = zlib.crc32(image.crop(region).tobytes(), checksum)
        return checksum
