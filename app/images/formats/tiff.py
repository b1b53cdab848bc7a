"""TIFF. Its tags determine how samples are scaled, and whether the variant is supported."""

import struct
from contextlib import suppress
from io import BytesIO

from PIL import Image, TiffImagePlugin
from PIL.ExifTags import Base as Tag

from app.errors import UnprocessableContentError, UnsupportedMediaTypeError
from app.images import color, unsupported
from app.images.bit_depth import MAX_16_BIT_VALUE, SampleFormat
from app.images.cost import (
    NANOSECOND,
    SECONDS_PER_PART,
    DecodeCost,
    estimate_pixel_bytes,
    estimate_profile_bytes,
)
from app.images.errors import (
    MAX_NON_JPEG_PIXELS,
    MAX_PARTS,
    check_part_count,
    create_pixel_limit_error,
    translate_codec_errors,
)
from app.images.formats.base import DecodedImage, ImageFile

# The integer values of each tag in `PARSED_TAGS`.
TagValues = dict[int, tuple[int, ...]]

PARSED_TAGS = (
    *(Tag.NewSubfileType, Tag.SubIFDs, Tag.DNGVersion, Tag.Make),
    *(Tag.ImageWidth, Tag.ImageLength, Tag.TileWidth, Tag.TileLength),
    *(Tag.StripOffsets, Tag.TileOffsets, Tag.Compression, Tag.PlanarConfiguration),
    *(Tag.BitsPerSample, Tag.SampleFormat, Tag.SamplesPerPixel, Tag.MaxSampleValue),
    *(Tag.PhotometricInterpretation, Tag.RowsPerStrip, Tag.Orientation),
)
PHOTOMETRIC_WHITE_IS_ZERO = 0
PHOTOMETRIC_YCBCR = 6
SAMPLE_FORMAT_SIGNED = 2
SAMPLE_FORMAT_FLOAT = 3
# JPEG, LZMA, Zstandard and WebP, whose decoders may buffer an internal copy of a strip.
BUFFERING_COMPRESSIONS = (6, 7, 34925, 50000, 50001)
BYTE_TYPES = (1, 2, 7)
RATIONAL_TYPES = (5, 10)
# Each photometric interpretation's name, and its channel count without alpha.
COLOR_SPACES = {
    PHOTOMETRIC_WHITE_IS_ZERO: ("WhiteIsZero grayscale", 1),
    1: ("grayscale", 1),
    2: ("RGB", 3),
    3: ("palette", 1),
    5: ("CMYK", 4),
    6: ("YCbCr", 3),
    **dict.fromkeys((8, 9, 10), ("Lab", 3)),
    32845: ("LogLuv", 3),
}


class TiffFile(ImageFile):
    display_name = "TIFF"
    pillow_plugins = ("TIFF",)

    def estimate_decode_cost(self) -> DecodeCost:
        file_bytes = len(self.data)
        part_count = count_parts(self.data)
        check_part_count(part_count)
        tags = _read_first_ifd(self.data)
        _check_variant(self.data, tags)
        try:
            image = self.open_image()
        except UnprocessableContentError as error:
            variant_error = _diagnose_open_failure(tags)
            if variant_error:
                raise variant_error from error
            raise
        image_bytes = estimate_pixel_bytes(image)
        bit_depth = _get_tag_value(tags, Tag.BitsPerSample)
        retained_bytes = (
            image_bytes + estimate_profile_bytes(image) + 400 * len(getattr(image, "tile", []))
        )
        peak_bytes = retained_bytes + 2 * file_bytes
        nanoseconds = image_bytes * 1.5 + file_bytes
        block_pixels, block_count = _compute_block_layout(tags)
        # A strip is decompressed in full. YCbCr is also expanded to RGBA, and JPEG may be
        # progressive.
        compression = _get_tag_value(tags, Tag.Compression)
        is_compressed = compression != 1
        bytes_per_pixel = _get_tag_value(tags, Tag.SamplesPerPixel) * bit_depth / 8
        bytes_per_pixel *= 3 if compression in BUFFERING_COMPRESSIONS else 1
        bytes_per_pixel += 4 * (
            _get_tag_value(tags, Tag.PhotometricInterpretation) == PHOTOMETRIC_YCBCR
        )
        peak_bytes += block_pixels * bytes_per_pixel * is_compressed
        if _get_tag_value(tags, Tag.Orientation) != 1 or "xmp" in image.info:
            peak_bytes = max(peak_bytes, retained_bytes + image_bytes + 2 * file_bytes)
        decoded_bytes = block_pixels * block_count * bytes_per_pixel
        nanoseconds += decoded_bytes * (4 if is_compressed else 0.5) + block_count * 20_000
        nanoseconds += file_bytes * 10 * is_compressed
        needs_scaling = (
            bit_depth > 8 or _get_tag_value(tags, Tag.SampleFormat) == SAMPLE_FORMAT_SIGNED
        )
        seconds = nanoseconds * NANOSECOND + part_count * SECONDS_PER_PART
        return DecodeCost(
            image.size, seconds, peak_bytes, retained_bytes, color.is_flat(image), needs_scaling
        )

    def decode_image(self) -> DecodedImage:
        decoded_image = super().decode_image()
        sample_format = _get_sample_format(_read_first_ifd(self.data), decoded_image.image)
        decoded_image.sample_format = sample_format or decoded_image.sample_format
        return decoded_image


def _get_sample_format(tags: TagValues, image: Image.Image) -> SampleFormat | None:
    """Return the declared format of samples that are signed or wider than 8 bits, else None."""
    bit_depth = _get_tag_value(tags, Tag.BitsPerSample)
    is_signed = _get_tag_value(tags, Tag.SampleFormat) == SAMPLE_FORMAT_SIGNED
    if bit_depth <= 8 and not (is_signed and image.mode == "L"):
        return None
    is_inverted = _get_tag_value(tags, Tag.PhotometricInterpretation) == PHOTOMETRIC_WHITE_IS_ZERO
    if image.mode == "F":
        return SampleFormat(max_value=1, is_inverted=is_inverted)
    max_value = min((1 << min(bit_depth, 32) - is_signed) - 1, MAX_16_BIT_VALUE)
    # Encoders set MaxSampleValue to the type's maximum by default, so that value is uninformative.
    declared_max = _get_tag_value(tags, Tag.MaxSampleValue, 0)
    white_level = None
    if 0 < declared_max < max_value:
        white_level = declared_max
    elif bit_depth < 16:
        white_level = max_value
    return SampleFormat(max_value, white_level, is_signed, is_inverted)


def count_parts(data: bytes) -> int:
    """Return a weighted count of the first IFD's tags and values, which Pillow parses in Python."""
    if not data.startswith(tuple(TiffImagePlugin.PREFIXES)):
        return 0
    byte_order = "<" if data[:2] == b"II" else ">"
    is_bigtiff = 43 in data[2:4]
    offset_format = byte_order + ("8xQ" if is_bigtiff else "4xI")
    count_format = byte_order + ("Q" if is_bigtiff else "H")
    entry_format = byte_order + ("HHQ8x" if is_bigtiff else "HHI4x")
    part_count = 0
    with suppress(struct.error, OverflowError):
        (ifd_offset,) = struct.unpack_from(offset_format, data)
        (entry_count,) = struct.unpack_from(count_format, data, ifd_offset)
        entries_offset = ifd_offset + struct.calcsize(count_format)
        entry_size = struct.calcsize(entry_format)
        for index in range(min(entry_count, MAX_PARTS)):
            entry_offset = entries_offset + index * entry_size
            tag, field_type, value_count = struct.unpack_from(entry_format, data, entry_offset)
            part_count += 10
            is_unparsed = field_type in BYTE_TYPES and tag not in (*PARSED_TAGS, Tag.ColorMap)
            # Pillow skips a tag whose values cannot fit in the file.
            if not is_unparsed and value_count <= len(data):
                part_count += value_count * 4 if field_type in RATIONAL_TYPES else value_count // 2
            if part_count > MAX_PARTS:
                break
    return part_count


def _compute_block_layout(tags: TagValues) -> tuple[int, int]:
    """Return the pixel count of one strip or tile, and the number of them that are decoded."""
    width = _get_tag_value(tags, Tag.ImageWidth)
    height = _get_tag_value(tags, Tag.ImageLength)
    block_width = _get_tag_value(tags, Tag.TileWidth, 0) or width
    rows_per_strip = min(_get_tag_value(tags, Tag.RowsPerStrip, 0) or height, height)
    block_height = _get_tag_value(tags, Tag.TileLength, 0) or rows_per_strip
    declared_count = len(tags.get(Tag.StripOffsets, ())) + len(tags.get(Tag.TileOffsets, ()))
    required_count = -(-width // block_width) * -(-height // block_height)
    return block_width * block_height, max(declared_count, required_count)


def _read_first_ifd(data: bytes) -> TagValues:
    """Return the `PARSED_TAGS` of the first image file directory, or {} if it is unreadable."""
    raw_values = {}
    with suppress(UnprocessableContentError), translate_codec_errors():
        # The header has 16 bytes in BigTIFF, and 8 otherwise.
        ifd = TiffImagePlugin.ImageFileDirectory_v2(data[: 16 if 43 in data[2:4] else 8])
        stream = BytesIO(data)
        stream.seek(ifd.next)
        ifd.load(stream)
        raw_values = {tag: ifd[tag] for tag in PARSED_TAGS if tag in ifd}
    return {tag: _extract_integers(value) for tag, value in raw_values.items()}


def _get_tag_value(tags: TagValues, tag: int, default: int = 1) -> int:
    """Return the maximum of the values of `tag`, or `default` if it has none."""
    return max(tags.get(tag, ()), default=default)


def _check_variant(data: bytes, tags: TagValues) -> None:
    """Reject a file that Pillow would open, but decode incorrectly or at an excessive cost."""
    if not tags:
        return
    # In a camera raw file, the first image is a thumbnail and the sensor data is in a SubIFD.
    is_thumbnail = _get_tag_value(tags, Tag.NewSubfileType, 0) == 1
    is_raw_thumbnail = is_thumbnail and {Tag.SubIFDs, Tag.Make} <= set(tags)
    if (
        is_raw_thumbnail
        or Tag.DNGVersion in tags
        or unsupported.detect_format_name(data) == unsupported.CAMERA_RAW
    ):
        raise UnsupportedMediaTypeError(
            "unsupported_format", "Camera raw is not a supported format; export it as JPEG."
        )
    tile_pixels = _get_tag_value(tags, Tag.TileWidth) * _get_tag_value(tags, Tag.TileLength)
    if tile_pixels > MAX_NON_JPEG_PIXELS:
        raise create_pixel_limit_error()
    # Pillow reads the samples of an uncompressed plane as 8-bit values.
    if (
        _get_tag_value(tags, Tag.PlanarConfiguration) == 2
        and _get_tag_value(tags, Tag.SamplesPerPixel) > 1
        and _get_tag_value(tags, Tag.BitsPerSample) > 8
        and _get_tag_value(tags, Tag.Compression) == 1
    ):
        raise _create_variant_error(f"{_describe_samples(tags)} in separate uncompressed planes")


def _diagnose_open_failure(tags: TagValues) -> UnsupportedMediaTypeError | None:
    """Return an error that names the unsupported variant, or None if `tags` describe no image."""
    width = _get_tag_value(tags, Tag.ImageWidth, 0)
    height = _get_tag_value(tags, Tag.ImageLength, 0)
    has_pixel_data = tags.get(Tag.StripOffsets) or tags.get(Tag.TileOffsets)
    if not (width > 0 and height > 0 and has_pixel_data):
        return None
    compression = _get_tag_value(tags, Tag.Compression)
    if compression not in TiffImagePlugin.COMPRESSION_INFO:
        return _create_variant_error(f"compression scheme {compression}")
    return _create_variant_error(_describe_samples(tags))


def _describe_samples(tags: TagValues) -> str:
    type_prefixes = {SAMPLE_FORMAT_SIGNED: "signed ", SAMPLE_FORMAT_FLOAT: "floating-point "}
    type_prefix = type_prefixes.get(_get_tag_value(tags, Tag.SampleFormat), "")
    channel_count = _get_tag_value(tags, Tag.SamplesPerPixel)
    photometric = _get_tag_value(tags, Tag.PhotometricInterpretation)
    color_space, color_channel_count = COLOR_SPACES.get(photometric, ("samples", channel_count))
    suffix = ""
    if channel_count == color_channel_count + 1:
        suffix = " with alpha"
    elif channel_count != color_channel_count:
        suffix = f" in {channel_count} channels"
    return f"{_get_tag_value(tags, Tag.BitsPerSample)}-bit {type_prefix}{color_space}{suffix}"


def _create_variant_error(variant: str) -> UnsupportedMediaTypeError:
    return UnsupportedMediaTypeError(
        "unsupported_format",
        f"This TIFF uses {variant}, which is not supported; export it as an 8- or 16-bit PNG.",
    )


def _extract_integers(tag_value: object) -> tuple[int, ...]:
    values = tag_value if isinstance(tag_value, tuple) else (tag_value,)
    return tuple(value for value in values if isinstance(value, int))
