"""HEIC and AVIF. They use the same container, so a file must be opened to distinguish them."""

from io import BytesIO

import numpy as np
import pillow_heif
from numpy.typing import NDArray
from PIL import AvifImagePlugin, Image

from app.images import cicp
from app.images.cost import (
    NANOSECOND,
    SECONDS_PER_PART,
    DecodeCost,
    estimate_pixel_bytes,
    estimate_profile_bytes,
)
from app.images.errors import translate_codec_errors
from app.images.formats import isobmff
from app.images.formats.base import DecodedImage, ImageFile, decode_with_pillow
from app.images.geometry import split_into_strips
from models.type_aliases import Size

pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)
# `DecodePool` parallelizes across images. With a value of 1, libheif would start a thread per tile.
pillow_heif.options.DECODE_THREADS = 0
AvifImagePlugin.DEFAULT_MAX_THREADS = 1


class HeifFile(ImageFile):
    display_name = "AVIF, HEIC"
    pillow_plugins = ("AVIF", "HEIF")
    allows_box_downscale = True
    is_lossy = True

    def estimate_decode_cost(self) -> DecodeCost:
        file_bytes = len(self.data)
        summary = isobmff.summarize_container(self.data)
        image = self.open_image()
        pixel_count = max(
            image.width * image.height, summary.max_pixel_count, summary.total_pixel_count // 2
        )
        is_high_bit_depth = summary.is_high_bit_depth or image.info.get("bit_depth", 8) > 8
        has_alpha = image.has_transparency_data
        is_animated = getattr(image, "is_animated", False)
        # Bytes per pixel, in the decoder's planes and in its interleaved output.
        plane_bytes = (summary.samples_per_pixel + has_alpha) * (2 if is_high_bit_depth else 1)
        output_bytes = 4 if has_alpha else 3
        if image.format == "AVIF":
            # Film grain, scaling and grids each allocate a second frame besides the decoder's.
            peak_bytes_per_pixel = max(
                2 * plane_bytes + 1 + output_bytes, plane_bytes + 2 * output_bytes, output_bytes + 4
            )
            # The decoder's block data and per-thread buffers.
            peak_bytes_per_pixel += 1.25
            peak_bytes_per_pixel += (plane_bytes + 4) * is_animated
            nanoseconds = pixel_count * (10 + 4 * plane_bytes) + file_bytes * 150
        else:
            peak_bytes_per_pixel = max(
                2 * plane_bytes + 2 + (6 if is_high_bit_depth else 0) + output_bytes,
                output_bytes + 4,
            )
            nanoseconds = pixel_count * (15 + 8 * plane_bytes) + file_bytes * 200
        peak_bytes = (
            pixel_count * peak_bytes_per_pixel
            + 3 * file_bytes
            + estimate_profile_bytes(image)
            + 2**22
        )
        retained_bytes = peak_bytes if is_animated else estimate_pixel_bytes(image) + 2 * file_bytes
        is_16_bit_gray = image.mode.startswith("I")
        seconds = nanoseconds * NANOSECOND + summary.part_count * SECONDS_PER_PART
        return DecodeCost(
            image.size, seconds, peak_bytes, retained_bytes, not has_alpha, is_16_bit_gray
        )

    def decode_image(self) -> DecodedImage:
        image = self.open_image()
        code_points = self._read_code_points(image)
        is_heic = image.format == "HEIF"
        is_hdr = (
            code_points
            and code_points.transfer in cicp.HDR_TRANSFERS
            and image.mode in ("RGB", "RGBA")
        )
        if is_heic and is_hdr and image.info["bit_depth"] > 8:
            hdr_image = _decode_hdr_image(self.data, image.mode)
            decoded_image = DecodedImage(hdr_image, "HEIF", hdr_image.size)
        elif is_heic and image.mode == "RGB" and self._compute_factors(image.size) != (1, 1):
            samples = decode_zero_copy(self.data)
            size = samples.shape[1], samples.shape[0]
            factors = self._compute_factors(size)
            decoded_image = DecodedImage(downscale_samples(samples, factors), "HEIF", size, factors)
            decoded_image.image.info = image.info
        else:
            decoded_image = decode_with_pillow(image)
        decoded_image.code_points = code_points
        return decoded_image

    def _compute_factors(self, size: Size) -> Size:
        return self.options.compute_downscale_factors(size, size, self.allows_box_downscale)

    def _read_code_points(self, image: Image.Image) -> cicp.CodePoints | None:
        """Return the nclx code points, or None if there is an ICC profile: browsers prefer that."""
        if image.info.get("icc_profile"):
            return None
        if image.format == "AVIF":
            return isobmff.read_code_points(self.data)
        nclx = image.info.get("nclx_profile")
        if not nclx:
            return None
        return cicp.parse_code_points(nclx["color_primaries"], nclx["transfer_characteristics"])


def _decode_hdr_image(data: bytes, mode: str) -> Image.Image:
    """Decode at the native bit depth, then round: libheif's 8-bit output is slightly green."""
    with translate_codec_errors():
        file = pillow_heif.open_heif(BytesIO(data), convert_hdr_to_8bit=False)
        samples = np.asarray(file)
    image = Image.new(mode, file.size)
    for _, top, _, bottom in split_into_strips(file.size):
        rounded = (samples[top:bottom] * np.float32(1 / 257) + np.float32(0.5)).astype(np.uint8)
        image.paste(Image.fromarray(rounded), (0, top))
    return image


def decode_zero_copy(data: bytes) -> NDArray[np.uint8]:
    """Decode a HEIC and return a view of libheif's buffer. Pillow would copy it to a larger one."""
    with translate_codec_errors():
        file = pillow_heif.open_heif(BytesIO(data), remove_stride=False)
        image = file[file.primary_index]
        # Accessing `data` decodes the image, which may correct `size`.
        buffer = image.data
        width, height = image.size
        return np.ndarray((height, width, 3), np.uint8, buffer, strides=(image.stride, 3, 1))


def downscale_samples(samples: NDArray[np.uint8], factors: Size) -> Image.Image:
    """Downscale with a box filter, like `Image.reduce`. Rows are summed first, which is faster."""
    height, width, _ = samples.shape
    x_factor, y_factor = factors
    output = Image.new("RGB", (-(-width // x_factor), -(-height // y_factor)), None)
    for _, top, _, bottom in split_into_strips((width, height), y_factor):
        aligned_bottom = bottom - (bottom - top) % y_factor
        for start, end in ((top, aligned_bottom), (aligned_bottom, bottom)):
            block_height = min(y_factor, end - start)
            if not block_height:
                continue
            blocks = samples[start:end].reshape(-1, block_height, width, 3)
            sums = blocks.sum(axis=1, dtype=np.min_scalar_type(256 * block_height))
            # Ties round up in alternate rows only, to avoid a brightness bias.
            sums[0::2] += block_height // 2
            sums[1::2] += (block_height - 1) // 2
            sums //= block_height
            strip = Image.fromarray(sums.astype(np.uint8)).reduce((x_factor, 1))
            output.paste(strip, (0, start // y_factor))
    return output
