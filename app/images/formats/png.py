"""PNG, decoded as browsers do: cICP is applied, and corrupt ancillary chunks are ignored."""

import zlib
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from io import BufferedReader, BytesIO

from PIL import Image, PngImagePlugin

from app.images import cicp, color
from app.images.bit_depth import MAX_16_BIT_VALUE, SampleFormat
from app.images.cost import NANOSECOND, SECONDS_PER_PART, DecodeCost, estimate_pixel_bytes
from app.images.errors import (
    MAX_PNG_METADATA_BYTES,
    check_part_count,
    check_png_metadata_size,
    translate_codec_errors,
)
from app.images.formats.base import DecodedImage, ImageFile, decode_with_pillow

SIGNATURE = b"\x89PNG\r\n\x1a\n"
COLOR_TYPE_GRAY = 0
COLOR_TYPE_RGB = 2
COLOR_TYPE_GRAY_ALPHA = 4
# The ancillary chunks that affect how the first frame is rendered.
REQUIRED_ANCILLARY_CHUNKS = (b"tRNS", b"iCCP", b"cICP", b"eXIf", b"acTL", b"fcTL", b"fdAT")
# The file offsets of IHDR fields.
BIT_DEPTH_OFFSET = 24
COLOR_TYPE_OFFSET = 25
INTERLACE_OFFSET = 28

# Pillow also applies this limit to an ICC profile.
PngImagePlugin.MAX_TEXT_CHUNK = MAX_PNG_METADATA_BYTES


class PngFile(ImageFile):
    display_name = "PNG"
    pillow_plugins = ("PNG",)

    def estimate_decode_cost(self) -> DecodeCost:
        file_bytes = len(self.data)
        header, part_count, metadata_bytes = _extract_header(self.data)
        image = self._open_data(header)
        is_16_bit = header[BIT_DEPTH_OFFSET] == 16
        # A 16-bit multi-channel image is decoded a second time for its low bytes.
        pass_count = 2 if is_16_bit and len(image.getbands()) > 1 else 1
        buffer_count = (
            pass_count
            + (pass_count > 1 and header[COLOR_TYPE_OFFSET] == COLOR_TYPE_GRAY_ALPHA) * 1.25
        )
        # An animation retains the buffers that disposal of the first frame would restore.
        buffer_count += 2 * ("loop" in image.info)
        memory_bytes = (
            estimate_pixel_bytes(image) * buffer_count
            + (pass_count + 1) * file_bytes
            + 4 * metadata_bytes
            + 16 * image.width
        )
        nanoseconds_per_pass = (
            estimate_pixel_bytes(image) * (5 if is_16_bit else 2.5) + file_bytes * 10
        )
        nanoseconds = pass_count * nanoseconds_per_pass + metadata_bytes * 20
        seconds = nanoseconds * NANOSECOND + part_count * SECONDS_PER_PART
        return DecodeCost(
            image.size, seconds, memory_bytes, memory_bytes, color.is_flat(image), is_16_bit
        )

    def decode_image(self) -> DecodedImage:
        data = _strip_unused_chunks(self.data)
        decoded_image = decode_with_pillow(self._open_data(data))
        # cICP takes precedence over an ICC profile.
        decoded_image.code_points = _read_code_points(data)
        if data[BIT_DEPTH_OFFSET] == 16:
            white_level = MAX_16_BIT_VALUE if decoded_image.code_points else None
            decoded_image.sample_format = SampleFormat(
                declared_white_level=white_level, decode_low_bytes=partial(_decode_low_bytes, data)
            )
        return decoded_image

    def _open_data(self, data: bytes) -> Image.Image:
        # With an unwrapped BytesIO, Pillow copies the entire buffer to measure its length.
        image = self.open_image(BufferedReader(BytesIO(data)))
        color_key = _read_color_key(data)
        if color_key is not None:
            image.info["transparency"] = color_key
        return image


def _strip_unused_chunks(data: bytes) -> bytes:
    """Remove unused and corrupt ancillary chunks. Pillow would raise on a corrupt one."""
    required_chunks = [
        chunk for chunk_type, chunk in _iter_chunks(data) if _is_required_chunk(chunk_type, chunk)
    ]
    is_unchanged = len(SIGNATURE) + sum(map(len, required_chunks)) == len(data)
    return data if is_unchanged else b"".join([SIGNATURE, *required_chunks])


def _extract_header(data: bytes) -> tuple[bytes, int, int]:
    """Return the PNG without pixel data or metadata, its part count, and its metadata size."""
    header_chunks: list[bytes | memoryview] = [SIGNATURE]
    part_count = 0
    metadata_bytes = 0
    has_seen_pixels = False
    for chunk_type, chunk in _iter_chunks(data):
        part_count += 1 if has_seen_pixels and chunk_type != b"iCCP" else 10
        check_part_count(part_count)
        if chunk_type in (b"IDAT", b"fdAT"):
            if not has_seen_pixels:
                header_chunks.append(chunk[:12])
            has_seen_pixels = True
        elif _is_required_chunk(chunk_type, chunk):
            sizes = _iter_profile_sizes(chunk[8:-4]) if chunk_type == b"iCCP" else [len(chunk)]
            for size in sizes:
                metadata_bytes += size
                check_png_metadata_size(metadata_bytes)
            if not has_seen_pixels and chunk_type not in (b"iCCP", b"eXIf"):
                header_chunks.append(chunk)
    return b"".join(header_chunks), part_count, metadata_bytes


def _is_required_chunk(chunk_type: bytes, chunk: memoryview) -> bool:
    is_ancillary = chunk_type.isalpha() and chunk_type[:1].islower()
    if not is_ancillary:
        return True
    return (
        chunk_type in REQUIRED_ANCILLARY_CHUNKS
        and zlib.crc32(chunk[4:-4]).to_bytes(4) == chunk[-4:]
    )


def _iter_profile_sizes(payload: memoryview) -> Iterator[int]:
    """Yield sizes that sum to an iCCP chunk's memory use, decompressing at most 1 MiB at a time."""
    yield len(payload)
    decompressor = zlib.decompressobj()
    with suppress(zlib.error):
        for start in range(bytes(payload).find(0) + 2, len(payload), 1024):
            if not decompressor.eof:
                yield len(decompressor.decompress(payload[start : start + 1024]))


def _read_code_points(data: bytes) -> cicp.CodePoints | None:
    payload = _find_header_chunk(data, b"cICP")
    return (
        cicp.parse_code_points(payload[0], payload[1], bool(payload[3]))
        if len(payload) == 4
        else None
    )


def _read_color_key(data: bytes) -> int | tuple[int, ...] | None:
    """Return the transparent color from tRNS, scaled to the range of Pillow's decoded pixels."""
    payload = _find_header_chunk(data, b"tRNS")
    bit_depth = data[BIT_DEPTH_OFFSET]
    if data[COLOR_TYPE_OFFSET] == COLOR_TYPE_GRAY and len(payload) == 2 and 0 < bit_depth <= 16:
        max_value = (1 << bit_depth) - 1
        return (int.from_bytes(payload) & max_value) * max(1, 255 // max_value)
    if data[COLOR_TYPE_OFFSET] == COLOR_TYPE_RGB and len(payload) == 6:
        return tuple(payload[0::2] if bit_depth == 16 else payload[1::2])
    return None


def _decode_low_bytes(data: bytes, image: Image.Image) -> Image.Image:
    """Decode the low bytes of a 16-bit multi-channel PNG. `image` contains the high bytes."""
    compressed = b"".join(
        chunk[8:-4] for chunk_type, chunk in _iter_chunks(data) if chunk_type == b"IDAT"
    )
    is_gray = data[COLOR_TYPE_OFFSET] == COLOR_TYPE_GRAY_ALPHA
    # The samples are big-endian, so unpacking them as little-endian selects the low byte.
    raw_mode = "RGBA" if is_gray else f"{image.mode};16L"
    with translate_codec_errors():
        low_byte_image = Image.frombytes(
            image.mode, image.size, compressed, "zip", raw_mode, data[INTERLACE_OFFSET]
        )
    return low_byte_image.getchannel(1).convert("RGB") if is_gray else low_byte_image


def _iter_chunks(data: bytes) -> Iterator[tuple[bytes, memoryview]]:
    """Yield each chunk's type and its bytes, from the length field through the CRC."""
    view = memoryview(data)
    start = len(SIGNATURE)
    chunk_type = b""
    while start < len(data) and chunk_type != b"IEND":
        end = start + 12 + int.from_bytes(view[start : start + 4])
        chunk_type = data[start + 4 : start + 8]
        yield chunk_type, view[start:end]
        start = end


def _find_header_chunk(data: bytes, expected_type: bytes) -> bytes:
    """Return the payload of the first `expected_type` chunk before IDAT, or empty bytes."""
    for chunk_type, chunk in _iter_chunks(data):
        if chunk_type in (expected_type, b"IDAT"):
            return bytes(chunk[8:-4]) if chunk_type == expected_type else b""
    return b""
