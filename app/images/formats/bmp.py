"""BMP."""

from app.images import color
from app.images.cost import NANOSECOND, DecodeCost, estimate_pixel_bytes, estimate_profile_bytes
from app.images.formats.base import ImageFile


class BmpFile(ImageFile):
    display_name = "BMP"
    pillow_plugins = ("BMP",)

    def estimate_decode_cost(self) -> DecodeCost:
        image = self.open_image()
        file_bytes = len(self.data)
        pixel_count = image.width * image.height
        retained_bytes = estimate_pixel_bytes(image) + estimate_profile_bytes(image)
        peak_bytes = retained_bytes + 2 * file_bytes
        nanoseconds = 1.5 * estimate_pixel_bytes(image) + file_bytes
        tiles = getattr(image, "tile", [])
        if tiles and tiles[0].codec_name == "bmp_rle":
            # Pillow's RLE decoder is written in Python.
            peak_bytes += 2.2 * pixel_count
            nanoseconds += file_bytes * 400 + pixel_count * (100 if tiles[0].args[1] else 2)
        seconds = nanoseconds * NANOSECOND
        return DecodeCost(image.size, seconds, peak_bytes, retained_bytes, color.is_flat(image))
