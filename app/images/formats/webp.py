"""WebP."""

from dataclasses import dataclass

from app.images import heap
from app.images.cost import NANOSECOND, DecodeCost
from app.images.errors import check_part_count, create_damaged_image_error
from app.images.formats.base import ImageFile
from models.type_aliases import Size


class WebPFile(ImageFile):
    display_name = "WebP"
    pillow_plugins = ("WEBP",)
    allows_box_downscale = True

    def estimate_decode_cost(self) -> DecodeCost:
        file_bytes = len(self.data)
        header = _read_header(self.data)
        self.check_size(header.size)
        pixel_count = header.size[0] * header.size[1]
        # Two canvases and a copy of one. An animation's canvases stay allocated while Pillow makes
        # another copy.
        peak_bytes = pixel_count * (16 if header.is_animated else 12.2) + 4 * file_bytes
        # Alpha and lossless data use temporary buffers, which the allocator may retain.
        peak_bytes += min(5 * pixel_count, heap.TRIM_THRESHOLD_BYTES)
        retained_bytes = pixel_count * (12 if header.is_animated else 4) + 4 * file_bytes
        seconds = (pixel_count * 18 + file_bytes * 50) * NANOSECOND
        return DecodeCost(header.size, seconds, peak_bytes, retained_bytes, not header.has_alpha)


@dataclass(frozen=True, slots=True)
class _WebPHeader:
    size: Size
    has_alpha: bool
    is_animated: bool


def _read_header(data: bytes) -> _WebPHeader:
    """Parse the header without Pillow, which would copy `data` and allocate the canvases."""

    def read_uint(offset: int, byte_count: int) -> int:
        return int.from_bytes(data[offset : offset + byte_count], "little")

    if len(data) < 26:
        raise create_damaged_image_error()
    position = 12
    part_count = 0
    while position < min(len(data), 8 + read_uint(4, 4)):
        part_count += 1
        check_part_count(part_count)
        # The subchunks of an animation frame follow its 16 bytes of fields.
        length = 16 if data[position : position + 4] == b"ANMF" else read_uint(position + 4, 4)
        position += 8 + length + length % 2
    if data[12:16] == b"VP8X":
        size = (read_uint(24, 3) + 1, read_uint(27, 3) + 1)
        # The alpha flag is only a hint, so assume that alpha is present.
        return _WebPHeader(size, has_alpha=True, is_animated=bool(data[20] & 2))
    if data[12:16] == b"VP8L":
        bits = read_uint(21, 4)
        size = ((bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1)
        return _WebPHeader(size, has_alpha=bool(bits >> 28 & 1), is_animated=False)
    size = (read_uint(26, 2) & 0x3FFF, read_uint(28, 2) & 0x3FFF)
    return _WebPHeader(size, has_alpha=False, is_animated=False)
