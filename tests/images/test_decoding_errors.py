"""Each decoding error has the status, code and message of its actual cause."""

import random
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile

from app.errors import ServiceError
from app.images import color, errors
from app.images.discovery import find_images
from app.images.formats.jpeg_markers import ScanLayout, read_scan_layout
from testkit.crops import decode_pixels, get_decode_error
from testkit.images import (
    CAT_PATH,
    build_16bit_png,
    build_png,
    build_png_chunk,
    build_tiff,
    create_image,
    encode_image,
)
from testkit.mutations import build_seed_corpus, mutate_bytes

RGB_IMAGE = create_image()
JPEG_ENCODER_OPTIONS = [{}, {"progressive": True}, {"restart_marker_rows": 1}]
TRAILERS = {
    "samsung": b"\0\0\x01\x0a\x0e\0\0\0Image_UTC_Data1700000000000SEFH" + bytes(36) + b"SEFT",
    "video": b"\0\0\0\x18ftypmp42" + random.Random(0).randbytes(50_000),
    "jpeg": encode_image(RGB_IMAGE, "JPEG"),
    "restart": b"\xff\xd3 and more",
    "zeros": bytes(50_000),
}
UNSUPPORTED_IMAGES = [
    ("JPEG XL", b"\xff\x0a\xfa\x7f"),
    ("JPEG XL", b"\0\0\0\x0cJXL \r\n\x87\n"),
    ("JPEG 2000", encode_image(RGB_IMAGE, "JPEG2000")[:64]),
    ("Photoshop", b"8BPS\0\x01"),
    ("Camera raw", b"\0\0\0\x18ftypcrx \0\0\0\x01"),
    ("Camera raw", b"FUJIFILMCCD-RAW 0201"),
    ("Camera raw", build_tiff(np.zeros((1, 1), "u1"), DNGVersion=1)),
    ("Camera raw", build_tiff(np.zeros((1, 1), "u1"), NewSubfileType=1, SubIFDs=8, Make=1)),
]


@pytest.mark.parametrize("retained_fraction", [0.02, 0.5, 0.9, 0.98])
@pytest.mark.parametrize(
    ("image_format", "options"),
    [
        *((name, {}) for name in ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")),
        ("JPEG", {"progressive": True}),
        ("AVIF", {"speed": 10}),
        ("HEIF", {"enc_params": {"preset": "ultrafast"}}),
    ],
)
def test_truncated_file_is_rejected(image_format, options, retained_fraction):
    data = encode_image(Image.open(CAT_PATH), image_format, **options)
    assert get_decode_error(data[: int(len(data) * retained_fraction)]).status == 422


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_jpeg_that_lacks_only_its_eoi_marker_is_decoded(progressive, seed):
    data = encode_image(create_image(300, 200, seed), "JPEG", progressive=progressive)
    assert (decode_pixels(data[:-2]) == decode_pixels(data)).all()
    assert get_decode_error(data[:-1]).status == 422


@pytest.mark.parametrize(
    "data",
    [
        b"%PDF-1.7",
        b"<svg/>",
        b"%!PS-Adobe-3.0 EPSF-3.0\n",
        b"hello",
        encode_image(RGB_IMAGE, "PPM"),
    ],
    ids=["pdf", "svg", "eps", "text", "ppm"],
)
def test_unsupported_format_error_lists_the_supported_formats(data):
    error = get_decode_error(data)
    assert error.status == 415
    assert "JPEG, PNG, WebP" in error.detail


def build_truncated_jpeg(width, height):
    """Return a truncated JPEG whose frame header declares `width` and `height`."""
    data = bytearray(encode_image(RGB_IMAGE, "JPEG")[:-200])
    offset = data.index(b"\xff\xc0") + 5
    data[offset : offset + 4] = height.to_bytes(2) + width.to_bytes(2)
    return bytes(data)


def test_pixel_limits_apply_before_decoding():
    for side in (11_000, 20_000):
        assert get_decode_error(build_png(side, side, 8, 2, zlib.compress(b""))).status == 413
    assert get_decode_error(build_truncated_jpeg(16_000, 16_000)).status == 413
    assert get_decode_error(build_truncated_jpeg(16_320, 12_240)).code == "damaged_image"


def test_tiff_with_oversized_tiles_is_rejected():
    data = build_tiff(np.asarray(RGB_IMAGE), TileWidth=2**15, TileLength=2**15)
    assert get_decode_error(data).status == 413


@pytest.mark.parametrize("trailer_name", TRAILERS)
@pytest.mark.parametrize("options", JPEG_ENCODER_OPTIONS)
def test_jpeg_trailer_is_ignored(trailer_name, options):
    data = encode_image(Image.open(CAT_PATH), "JPEG", **options)
    assert (decode_pixels(data + TRAILERS[trailer_name]) == decode_pixels(data)).all()
    assert (decode_pixels(data[:-2] + TRAILERS[trailer_name]) == decode_pixels(data)).all()


@pytest.mark.parametrize("retained_fraction", [0.3, 0.6, 0.9])
@pytest.mark.parametrize("trailer_name", TRAILERS)
@pytest.mark.parametrize("options", JPEG_ENCODER_OPTIONS)
def test_truncated_jpeg_with_a_trailer_is_rejected(retained_fraction, trailer_name, options):
    data = encode_image(Image.open(CAT_PATH), "JPEG", **options)
    truncated_data = data[: int(len(data) * retained_fraction)]
    assert get_decode_error(truncated_data + TRAILERS[trailer_name]).code == "damaged_image"


def test_progressive_jpeg_truncated_between_scans_is_rejected():
    data = encode_image(RGB_IMAGE, "JPEG", progressive=True)
    assert get_decode_error(data[: data.rindex(b"\xff\xc4")]).code == "damaged_image"


def test_scan_layout_ignores_markers_in_metadata_and_trailers():
    data = encode_image(RGB_IMAGE, "JPEG", progressive=True, comment=TRAILERS["jpeg"])
    expected = ScanLayout(
        end_offset=len(data) - 2, scan_count=10, has_eoi_marker=True, has_all_scans=True
    )
    assert read_scan_layout(data + TRAILERS["video"]) == expected


@pytest.mark.parametrize(
    ("format_name", "data"), UNSUPPORTED_IMAGES, ids=[name for name, _ in UNSUPPORTED_IMAGES]
)
def test_unsupported_image_is_discovered_and_its_error_names_the_format(
    format_name, data, tmp_path
):
    path = tmp_path / "no_extension"
    path.write_bytes(data)
    assert list(find_images(tmp_path)) == [path]
    error = get_decode_error(data)
    assert error.status == 415
    assert error.detail.startswith(format_name)


@pytest.mark.parametrize(
    ("format_name", "data"), [("PDF", b"%PDF-1.7"), ("SVG", b"<?xml?>\n<svg/>")]
)
def test_document_is_not_discovered_and_its_error_names_the_format(format_name, data, tmp_path):
    (tmp_path / f"file.{format_name}").write_bytes(data)
    assert list(find_images(tmp_path)) == []
    assert get_decode_error(data).detail.startswith(format_name)


@pytest.mark.parametrize("image_format", ["JPEG", "PNG"])
@pytest.mark.parametrize(
    ("patch_target", "function_name", "exception_type", "expected_status", "expected_code"),
    [
        (color, "flatten_image", ValueError, 500, "internal_error"),
        (color, "flatten_image", OSError, 500, "internal_error"),
        (color, "flatten_image", MemoryError, 503, "out_of_memory"),
        (ImageFile.ImageFile, "load", MemoryError, 503, "out_of_memory"),
    ],
)
def test_server_errors_are_logged(
    image_format,
    patch_target,
    function_name,
    exception_type,
    expected_status,
    expected_code,
    monkeypatch,
    caplog,
):
    def raise_exception(*_):
        raise exception_type

    # A baseline JPEG would take the fast path, which calls none of these functions.
    data = encode_image(RGB_IMAGE, image_format, progressive=True)
    monkeypatch.setattr(patch_target, function_name, raise_exception)
    monkeypatch.setattr(errors.logger, "handlers", [caplog.handler])
    error = get_decode_error(data)
    assert error.status == expected_status
    assert error.code == expected_code
    assert caplog.records[0].name == "mixserve"
    assert caplog.records[0].exc_info[0] is exception_type


def build_fuzz_corpus():
    """Return the seed corpus, extended with signed, floating-point and 16-bit images."""
    samples = np.asarray(create_image(12, 10), np.uint16)
    return [
        *build_seed_corpus(),
        *(
            build_tiff(samples[..., 0].astype(dtype), MaxSampleValue=255)
            for dtype in ("<i2", ">f4", "i1")
        ),
        build_tiff(samples * 64, deflate=True, MaxSampleValue=[16383] * 3),
        build_16bit_png(samples * 16),
        build_16bit_png(samples * 257, build_png_chunk(b"cICP", bytes([9, 18, 0, 1]))),
    ]


def test_corrupt_input_never_causes_a_server_error():
    generator = random.Random(0)
    corpus = build_fuzz_corpus()
    statuses = set()
    for _ in range(2000):
        try:
            decode_pixels(mutate_bytes(generator.choice(corpus), generator))
        except ServiceError as error:
            statuses.add(error.status)
    assert statuses <= {400, 413, 415, 422}
