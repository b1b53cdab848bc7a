"""GIF. Only the first frame is decoded."""

from io import BytesIO

from app.images import color
from app.images.cost import NANOSECOND, SECONDS_PER_PART, DecodeCost, estimate_pixel_bytes
from app.images.errors import check_part_count
from app.images.formats.base import ImageFile


class GifFile(ImageFile):
    display_name = "GIF"
    pillow_plugins = ("GIF",)

    def estimate_decode_cost(self) -> DecodeCost:
        stream = _ReadCountingStream(self.data)
        image = self.open_image(stream)
        pixel_count = image.width * image.height
        nanoseconds = 1.5 * estimate_pixel_bytes(image) + 3 * pixel_count + 16 * len(self.data)
        seconds = nanoseconds * NANOSECOND + stream.read_count // 2 * SECONDS_PER_PART
        # The frame, and the buffer that its disposal method would restore.
        memory_bytes = 2 * estimate_pixel_bytes(image)
        return DecodeCost(image.size, seconds, memory_bytes, memory_bytes, color.is_flat(image))


class _ReadCountingStream(BytesIO):
    """A stream that counts and limits reads, since Pillow parses GIF blocks in Python."""

    read_count = 0

    def read(self, size: int | None = -1, /) -> bytes:
        self.read_count += 1
        check_part_count(self.read_count // 2)
        return super().read(size)
