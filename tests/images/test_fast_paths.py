"""The optimized decoding paths match the reference implementations."""

import random
from io import BytesIO
from unittest import mock

import numpy as np
import pillow_heif
import pytest
from PIL import Image

from app.errors import ServiceError
from app.images import decoding, geometry
from app.images.formats import heif
from app.images.formats.jpeg import JpegFile
from models.preprocessing import Preprocessing
from testkit.crops import decode_image, decode_pixels
from testkit.images import (
    CAT_PATH,
    build_display_p3_profile,
    build_orientation_exif,
    build_srgb_profile,
    create_image,
    encode_image,
)
from testkit.mutations import mutate_bytes


@pytest.mark.parametrize("factors", [(1, 2), (2, 2), (3, 3), (7, 4), (2, 1), (5, 300)])
def test_downscale_samples_matches_pillow_reduce(factors, monkeypatch):
    monkeypatch.setattr(geometry, "STRIP_PIXELS", 5000)
    samples = np.random.default_rng(0).integers(0, 256, (611, 103, 3), np.uint8)
    samples[:300, :20] = 255
    expected = np.asarray(Image.fromarray(samples).reduce(factors), int)
    assert np.abs(np.asarray(heif.downscale_samples(samples, factors)) - expected).max() <= 1


def test_zero_copy_heic_decoding_matches_the_pillow_plugin():
    data = encode_image(create_image(101, 67), "HEIF", exif=build_orientation_exif(6))
    assert np.array_equal(heif.decode_zero_copy(data), Image.open(BytesIO(data)))


def test_zero_copy_heic_decoding_returns_the_primary_image():
    heif_file = pillow_heif.from_pillow(create_image(64, 64))
    heif_file.add_from_pillow(create_image(96, 80))
    stream = BytesIO()
    heif_file.save(stream, primary_index=1)
    assert heif.decode_zero_copy(stream.getvalue()).shape == (80, 96, 3)


def test_reduced_decoding_of_a_large_heic_matches_full_decoding():
    image = Image.open(CAT_PATH).resize((1601, 1203))
    data = encode_image(
        image, "HEIF", exif=build_orientation_exif(6), enc_params={"preset": "ultrafast"}
    )
    expected = decode_pixels(data, allow_reduced_decode=False)
    assert 0 < np.abs(decode_pixels(data) - expected).max() <= 1


@pytest.mark.parametrize("image_format", ["PNG", "BMP", "TIFF"])
@pytest.mark.parametrize("crop_size", [32, 224])
def test_downscaling_a_large_lossless_image_matches_a_bicubic_resize(image_format, crop_size):
    image = Image.open(CAT_PATH).resize((2601, 1903))
    # One-pixel lines, as in a screenshot, are the worst case for box-filter downscaling.
    for x in range(0, 1300, 7):
        image.paste("white", (x, 0, x + 1, 900))
    expected = np.asarray(image.resize((crop_size, crop_size), Image.Resampling.BICUBIC))
    preprocessing = Preprocessing(
        size=crop_size, interpolation="bicubic", crop_mode="squash", crop_pct=1
    )
    actual = decode_pixels(encode_image(image, image_format), preprocessing)
    absolute_errors = np.abs(actual - expected)
    assert 0 < absolute_errors.mean() < 0.5
    assert absolute_errors.max() <= 4


def decode_or_get_error_code(data, preprocessing):
    try:
        crop = decode_image(data, preprocessing)
    except ServiceError as error:
        return error.code
    return crop.pixels.tobytes(), crop.pixels.shape, crop.format, crop.size, crop.box


def test_plain_jpeg_path_matches_pillow_path_on_valid_and_corrupt_files(monkeypatch):
    generator = random.Random(0)
    encoder_options = [
        *({"subsampling": subsampling} for subsampling in ("4:4:4", "4:2:2", "4:2:0")),
        {"keep_rgb": True},
        {"restart_marker_rows": 1},
        {"exif": build_orientation_exif(1), "icc_profile": build_srgb_profile()},
        {"exif": build_orientation_exif(3)},
        {"icc_profile": build_display_p3_profile()},
    ]
    cat_image = Image.open(CAT_PATH)
    cases = []
    for index in range(800):
        image = cat_image.resize((generator.randint(1, 200), generator.randint(1, 200)))
        data = encode_image(image, "JPEG", **generator.choice(encoder_options))
        preprocessing = Preprocessing(
            size=generator.choice([32, (24, 40), 96]),
            crop_mode=generator.choice(["center", "squash", "border"]),
            crop_pct=generator.choice([0.875, 1, 1, 1.2]),
            interpolation=generator.choice(["bicubic", "bilinear", "bicubic", "nearest"]),
        )
        cases.append((mutate_bytes(data, generator) if index % 2 else data, preprocessing))
    with mock.patch.object(decoding, "create_plain_crop", wraps=decoding.create_plain_crop) as spy:
        actual = [decode_or_get_error_code(*case) for case in cases]
    monkeypatch.setattr(JpegFile, "decode_plain_pixels", lambda _: None)
    expected = [decode_or_get_error_code(*case) for case in cases]
    assert spy.call_count > 100
    assert [index for index in range(len(cases)) if actual[index] != expected[index]] == []
