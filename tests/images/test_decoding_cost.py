"""The memory estimate of `read_image_header`, and the limits that it enforces before decoding."""

import random
import struct
import tracemalloc
import zlib

import numpy as np
import pytest

from app.errors import ServiceError
from app.images import cost, errors
from app.images.decoding import read_image_header
from app.images.formats import isobmff
from app.images.geometry import DecodeOptions
from benchmarks.decoding_cost import build_variant_encoders, measure_decoding
from models.preprocessing import Preprocessing
from testkit.crops import decode_pixels
from testkit.images import build_png_chunk, build_tiff, create_image, encode_image, insert_png_chunk

DECODE_OPTIONS = DecodeOptions(Preprocessing(size=224))
RGB_IMAGE = create_image()
JPEG = encode_image(RGB_IMAGE, "JPEG")
PNG = encode_image(RGB_IMAGE, "PNG")
WEBP = encode_image(RGB_IMAGE, "WEBP")
AVIF = encode_image(RGB_IMAGE, "AVIF")
PROGRESSIVE_JPEG = encode_image(RGB_IMAGE, "JPEG", progressive=True)
LAST_SCAN = PROGRESSIVE_JPEG[PROGRESSIVE_JPEG.rindex(b"\xff\xda") : -2]
EOI_MARKER = b"\xff\xd9"
EXCESSIVE_PART_COUNT = 4 * errors.MAX_PARTS


def build_riff_container(body):
    return b"RIFF" + struct.pack("<I", len(body)) + body


FILES_WITH_TOO_MANY_PARTS = {
    "jpeg segments": JPEG[:2] + b"\xff\xfe\0\2" * EXCESSIVE_PART_COUNT + JPEG[2:],
    "jpeg fill bytes": JPEG[:2] + b"\xff" * EXCESSIVE_PART_COUNT + JPEG[2:],
    "jpeg segments after scans": (
        PROGRESSIVE_JPEG[:-2] + b"\xff\xfe\0\2" * EXCESSIVE_PART_COUNT + EOI_MARKER
    ),
    "png": insert_png_chunk(PNG, build_png_chunk(b"teXt", b"") * EXCESSIVE_PART_COUNT),
    "gif": b"GIF89a\1\0\1\0\0\0\0" + b"!\xfe\1a\0" * EXCESSIVE_PART_COUNT,
    "webp": build_riff_container(WEBP[8:] + b"JUNK\0\0\0\0" * EXCESSIVE_PART_COUNT),
    "avif": AVIF + b"\0\0\0\x08free" * EXCESSIVE_PART_COUNT,
    "tiff": build_tiff(np.zeros((1, 1), "u1"), StripOffsets=[8] * EXCESSIVE_PART_COUNT),
}


def get_header_error(data):
    """Assert that reading the header raises `ServiceError`, and return its (status, code)."""
    with pytest.raises(ServiceError) as exc_info:
        read_image_header(data, DECODE_OPTIONS)
    return exc_info.value.status, exc_info.value.code


def build_jpeg_with_declared_size(width, height, mode="RGB", **options):
    """Return a small JPEG whose frame header declares `width` and `height`."""
    data = bytearray(encode_image(RGB_IMAGE.convert(mode), "JPEG", **options))
    offset = data.index(b"\xff\xc2" if options.get("progressive") else b"\xff\xc0") + 5
    data[offset : offset + 4] = struct.pack(">HH", height, width)
    return bytes(data)


@pytest.fixture(scope="module")
def variant_encoders():
    return build_variant_encoders(4)


@pytest.mark.parametrize(
    "variant",
    ["jpeg progressive 444", "png 12-bit color", "webp", "tiff one strip", "avif understated"],
)
@pytest.mark.slow
def test_memory_estimate_bounds_the_measured_peak(variant, variant_encoders):
    measurement = measure_decoding(variant_encoders[variant]())
    assert measurement["outcome"] == "decoded"
    assert measurement["peak_bytes"] <= measurement["estimated_bytes"]


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("subsampling", ["4:2:0", "4:4:4"])
def test_200_megapixel_jpeg_is_within_the_memory_limit(progressive, subsampling):
    data = build_jpeg_with_declared_size(
        16_320, 12_240, progressive=progressive, subsampling=subsampling
    )
    header = read_image_header(data + bytes(60 * 2**20), DECODE_OPTIONS)
    assert header.memory_bytes <= cost.MAX_DECODE_MEMORY_BYTES


def test_249_megapixel_progressive_cmyk_jpeg_exceeds_the_memory_limit():
    data = build_jpeg_with_declared_size(15_800, 15_800, "CMYK", progressive=True)
    assert get_header_error(data) == (413, "too_many_pixels")


def test_scan_limit_counts_scans_after_the_image_is_complete():
    # PROGRESSIVE_JPEG has 10 scans, and MAX_SCANS is 100.
    data_above_limit = PROGRESSIVE_JPEG[:-2] + LAST_SCAN * 91 + EOI_MARKER
    assert get_header_error(data_above_limit) == (413, "too_many_scans")
    data_at_limit = PROGRESSIVE_JPEG[:-2] + LAST_SCAN * 90 + EOI_MARKER
    assert (decode_pixels(data_at_limit) == decode_pixels(PROGRESSIVE_JPEG)).all()


def test_scan_limit_ignores_scan_markers_in_a_trailer():
    video = b"\0\0\0\x18ftypmp42" + LAST_SCAN * 200 + random.Random(0).randbytes(100_000)
    assert (decode_pixels(PROGRESSIVE_JPEG + video) == decode_pixels(PROGRESSIVE_JPEG)).all()


@pytest.mark.parametrize("variant", FILES_WITH_TOO_MANY_PARTS)
def test_file_above_the_part_limit_is_rejected(variant):
    assert get_header_error(FILES_WITH_TOO_MANY_PARTS[variant]) == (413, "too_many_parts")


def build_png_with_profile(profile_size):
    chunk = build_png_chunk(b"iCCP", b"name\0\0" + zlib.compress(bytes(profile_size)))
    return insert_png_chunk(PNG, chunk)


def test_profile_that_decompresses_above_the_metadata_limit_is_rejected():
    data = build_png_with_profile(errors.MAX_PNG_METADATA_BYTES + 1)
    assert get_header_error(data) == (413, "too_much_metadata")


def test_profile_size_is_estimated_without_buffering_the_profile():
    data = build_png_with_profile(8 * 2**20)
    tracemalloc.start()
    header = read_image_header(data, DECODE_OPTIONS)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 4 * 2**20
    assert header.memory_bytes > 16 * 2**20


@pytest.mark.parametrize("frames", [[], [create_image(512, 256, 1)]])
@pytest.mark.parametrize(("subsampling", "samples_per_pixel"), [("4:2:0", 1.5), ("4:4:4", 3)])
def test_avif_coded_size_overrides_the_declared_size(frames, subsampling, samples_per_pixel):
    options = {"save_all": True, "append_images": frames, "subsampling": subsampling, "speed": 10}
    data = encode_image(create_image(512, 256), "AVIF", **options)
    offset = data.index(b"ispe") + 8
    understated_data = data[:offset] + struct.pack(">II", 8, 8) + data[offset + 8 :]
    summary = isobmff.summarize_container(understated_data)
    assert summary.max_pixel_count == 512 * 256
    assert summary.samples_per_pixel == samples_per_pixel
    assert summary.is_high_bit_depth is False


def test_decoder_threads_release_their_memory():
    data = encode_image(create_image(2600, 2600), "WEBP", method=0)
    measurement = measure_decoding(data, thread_count=8)
    assert measurement["retained_bytes"] < measurement["peak_bytes"] / 2
