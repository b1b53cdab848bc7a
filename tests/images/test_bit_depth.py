"""Samples of more than 8 bits are scaled correctly, or rejected if their range is ambiguous."""

import numpy as np
import pytest
from PIL import Image

from app.images import geometry
from models.preprocessing import Preprocessing
from testkit.crops import compute_max_pixel_error, decode_pixels, get_decode_error
from testkit.images import build_16bit_png, build_tiff, create_image, encode_image

RGB_IMAGE = create_image()
GRAY_IMAGE = RGB_IMAGE.convert("L")


def scale_samples(image, white_level, dtype="<u2"):
    """Return the samples of the 8-bit `image`, scaled so that 255 maps to `white_level`."""
    return np.rint(np.asarray(image) / 255 * white_level).astype(dtype)


def build_preprocessing(white_level):
    return Preprocessing(size=32, white_level=white_level)


def add_opaque_alpha(samples):
    return np.dstack([samples, np.full(samples.shape[:2], 65535, samples.dtype)])


@pytest.mark.parametrize("encode_samples", [build_16bit_png, build_tiff])
@pytest.mark.parametrize("dtype", ["<u2", ">u2"])
@pytest.mark.parametrize("image", [GRAY_IMAGE, RGB_IMAGE])
def test_full_range_16_bit_samples_are_scaled_exactly(encode_samples, dtype, image):
    assert compute_max_pixel_error(encode_samples(scale_samples(image, 65535, dtype)), image) == 0


@pytest.mark.parametrize("white_level", [None, 4095])
def test_10_bit_grayscale_heic_ignores_the_white_level(white_level):
    data = encode_image(Image.fromarray(scale_samples(GRAY_IMAGE, 65535)), "HEIF", quality=-1)
    assert compute_max_pixel_error(data, GRAY_IMAGE, build_preprocessing(white_level)) <= 2


def test_dark_10_bit_heic_is_not_ambiguous():
    data = encode_image(Image.fromarray(scale_samples(GRAY_IMAGE, 4095)), "HEIF", quality=-1)
    assert 0 < decode_pixels(data).max() <= 16


@pytest.mark.parametrize("deflate", [False, True])
@pytest.mark.parametrize(("max_value", "dtype"), [(255, "u1"), (65535, "<u2"), (65535, ">u2")])
def test_white_is_zero_integer_tiff_is_inverted(deflate, max_value, dtype):
    samples = (max_value - scale_samples(GRAY_IMAGE, max_value)).astype(dtype)
    data = build_tiff(samples, deflate, PhotometricInterpretation=0)
    assert compute_max_pixel_error(data, GRAY_IMAGE) == 0


def test_white_is_zero_float_tiff_is_inverted():
    samples = 1 - np.asarray(GRAY_IMAGE, np.float32) / 255
    data = build_tiff(samples, PhotometricInterpretation=0)
    assert compute_max_pixel_error(data, GRAY_IMAGE) == 0


@pytest.mark.parametrize("deflate", [False, True])
@pytest.mark.parametrize(("max_value", "dtype"), [(127, "i1"), (32767, "<i2"), (32767, ">i2")])
def test_signed_samples_are_scaled_unless_negative(deflate, max_value, dtype):
    samples = scale_samples(GRAY_IMAGE, max_value, dtype)
    assert compute_max_pixel_error(build_tiff(samples, deflate), GRAY_IMAGE) <= 1
    samples[0, 0] = -1
    assert get_decode_error(build_tiff(samples, deflate)).code == "unsupported_range"


@pytest.mark.parametrize("dtype", ["<f4", ">f4"])
@pytest.mark.parametrize("deflate", [False, True])
def test_float_tiff_requires_the_unit_range_or_a_white_level(dtype, deflate):
    def encode_samples(samples):
        return build_tiff(samples.astype(dtype), deflate)

    samples = np.asarray(GRAY_IMAGE, np.float32)
    unit_range_data = encode_samples(samples / 255)
    assert compute_max_pixel_error(unit_range_data, GRAY_IMAGE) == 0
    assert compute_max_pixel_error(unit_range_data, GRAY_IMAGE, build_preprocessing(4095)) == 0
    byte_range_data = encode_samples(samples)
    assert compute_max_pixel_error(byte_range_data, GRAY_IMAGE, build_preprocessing(255)) == 0
    for invalid_samples in (samples, samples / 255 - 0.5, samples * np.nan):
        assert "outside 0 to 1," in get_decode_error(encode_samples(invalid_samples)).detail


@pytest.mark.parametrize("white_level", [255, 1023, 4095])
@pytest.mark.parametrize("encode_samples", [build_16bit_png, build_tiff])
@pytest.mark.parametrize("image", [GRAY_IMAGE, RGB_IMAGE])
def test_16_bit_file_with_at_most_12_significant_bits_requires_a_white_level(
    white_level, encode_samples, image
):
    error = get_decode_error(encode_samples(scale_samples(image, white_level)))
    assert error.status == 422
    assert error.code == "unsupported_range"
    assert "--white-level" in error.detail


@pytest.mark.parametrize("white_level", [255, 1023, 4095, 16383])
@pytest.mark.parametrize(
    ("encode_samples", "image"),
    [
        (build_tiff, GRAY_IMAGE),
        (build_16bit_png, GRAY_IMAGE),
        (build_16bit_png, RGB_IMAGE),
        (lambda samples: build_16bit_png(add_opaque_alpha(samples)), GRAY_IMAGE),
        (lambda samples: build_16bit_png(add_opaque_alpha(samples)), RGB_IMAGE),
    ],
)
def test_samples_are_scaled_by_the_white_level(white_level, encode_samples, image):
    data = encode_samples(scale_samples(image, white_level))
    assert compute_max_pixel_error(data, image, build_preprocessing(white_level)) == 0


@pytest.mark.parametrize("white_level", [None, 4095, 65535])
def test_max_sample_value_overrides_the_white_level(white_level):
    data = build_tiff(scale_samples(GRAY_IMAGE, 1023), MaxSampleValue=1023)
    assert compute_max_pixel_error(data, GRAY_IMAGE, build_preprocessing(white_level)) == 0


@pytest.mark.parametrize("declared_maximum", [0, 255, 65535])
def test_uninformative_or_incorrect_max_sample_value_is_ignored(declared_maximum):
    data = build_tiff(scale_samples(GRAY_IMAGE, 4095), MaxSampleValue=declared_maximum)
    assert get_decode_error(data).code == "unsupported_range"
    assert compute_max_pixel_error(data, GRAY_IMAGE, build_preprocessing(4095)) == 0


def test_color_tiff_is_scaled_only_with_at_least_14_significant_bits():
    data_14_bit = build_tiff(scale_samples(RGB_IMAGE, 16383), MaxSampleValue=[16383] * 3)
    assert compute_max_pixel_error(data_14_bit, RGB_IMAGE) <= 2
    data_12_bit = build_tiff(scale_samples(RGB_IMAGE, 4095))
    assert "color TIFF" in get_decode_error(data_12_bit, build_preprocessing(4095)).detail


@pytest.mark.parametrize("encode_samples", [build_16bit_png, build_tiff])
@pytest.mark.parametrize("image", [GRAY_IMAGE, RGB_IMAGE])
def test_samples_above_the_white_level_are_rejected(encode_samples, image):
    data = encode_samples(scale_samples(image, 65535))
    assert "outside 0 to 4095" in get_decode_error(data, build_preprocessing(4095)).detail


@pytest.mark.parametrize("encode_samples", [build_16bit_png, build_tiff])
@pytest.mark.parametrize("image", [GRAY_IMAGE, RGB_IMAGE])
def test_dark_image_is_accepted_with_an_explicit_white_level(encode_samples, image):
    data = encode_samples(scale_samples(image, 4095))
    assert 0 < decode_pixels(data, build_preprocessing(65535)).max() <= 16


@pytest.mark.parametrize(
    ("encode_samples", "image"),
    [(build_tiff, GRAY_IMAGE), (build_16bit_png, GRAY_IMAGE), (build_16bit_png, RGB_IMAGE)],
)
def test_black_image_is_not_ambiguous(encode_samples, image):
    assert decode_pixels(encode_samples(scale_samples(image, 0))).max() == 0


def test_8_bit_image_ignores_the_white_level():
    data = encode_image(GRAY_IMAGE)
    assert (decode_pixels(data, build_preprocessing(100)) == decode_pixels(data)).all()


def test_sample_range_is_computed_over_all_strips(monkeypatch):
    samples = scale_samples(create_image(800, 800).convert("L"), 65535)
    samples[:400] >>= 8
    expected = decode_pixels(build_tiff(samples))
    monkeypatch.setattr(geometry, "LARGE_IMAGE_PIXELS", 0)
    monkeypatch.setattr(geometry, "STRIP_PIXELS", 50_000)
    assert np.abs(decode_pixels(build_tiff(samples)) - expected).max() <= 1


def test_compressed_planar_tiff_is_decoded():
    data = build_tiff(scale_samples(RGB_IMAGE, 65535), deflate=True, planar=True)
    assert compute_max_pixel_error(data, RGB_IMAGE) == 0


@pytest.mark.parametrize(
    ("data", "variant"),
    [
        (build_tiff(scale_samples(RGB_IMAGE, 1, "<f4")), "32-bit floating-point RGB"),
        (build_tiff(scale_samples(GRAY_IMAGE, 1, "<f8")), "64-bit floating-point grayscale"),
        (
            build_tiff(add_opaque_alpha(scale_samples(GRAY_IMAGE, 65535))),
            "16-bit grayscale with alpha",
        ),
        (build_tiff(scale_samples(RGB_IMAGE, 9), BitsPerSample=[10] * 3), "10-bit RGB"),
        (build_tiff(scale_samples(RGB_IMAGE, 9), BitsPerSample=[14] * 3), "14-bit RGB"),
        (build_tiff(scale_samples(RGB_IMAGE, 32767, "<i2")), "16-bit signed RGB"),
        (build_tiff(scale_samples(RGB_IMAGE, 65535), planar=True), "16-bit RGB in separate"),
        (build_tiff(np.asarray(RGB_IMAGE), Compression=34712), "compression scheme 34712"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_error_names_the_unsupported_tiff_variant(data, variant):
    error = get_decode_error(data)
    assert error.status == 415
    assert error.code == "unsupported_format"
    assert variant in error.detail
