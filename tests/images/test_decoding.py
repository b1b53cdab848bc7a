"""Decoding matches a browser's rendering: orientation, transparency, color and frame selection."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps, PngImagePlugin
from torchvision.transforms import functional

from app.images import geometry
from models.preprocessing import Preprocessing
from testkit import images
from testkit.crops import SQUASH_PREPROCESSING, compute_max_pixel_error, decode_image, decode_pixels
from testkit.images import (
    CAT_PATH,
    build_orientation_exif,
    build_png,
    build_png_chunk,
    create_image,
    encode_image,
    insert_png_chunk,
)

CENTER_CROP = Preprocessing(size=32, crop_mode="center", crop_pct=0.875, interpolation="bicubic")
RGB_IMAGE = create_image()


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.integers(1, 300), st.integers(1, 300))
def test_center_crop_matches_torchvision(width, height):
    image = create_image(width, height)
    resized = functional.resize(image, 36, functional.InterpolationMode.BICUBIC)
    expected = np.asarray(functional.center_crop(resized, 32))
    # The horizontal and the vertical resampling pass can each add a rounding error of 1.
    assert np.abs(decode_pixels(encode_image(image), CENTER_CROP) - expected).max() <= 2


def apply_inverse_orientation(upright_image, orientation):
    """Return the image that `exif_transpose` with `orientation` maps to `upright_image`."""
    image = upright_image.copy()
    image.info["exif"] = build_orientation_exif({6: 8, 8: 6}.get(orientation, orientation))
    return Image.fromarray(np.asarray(ImageOps.exif_transpose(image)))


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(
    ("image_format", "options", "tolerance"),
    [
        ("PNG", {}, 0),
        ("TIFF", {}, 0),
        ("TIFF", {"compression": "tiff_lzw"}, 0),
        ("WEBP", {"lossless": True}, 0),
        ("JPEG", {"quality": 98, "subsampling": 0}, 4),
        ("AVIF", {"quality": 95, "subsampling": "4:4:4", "speed": 10}, 8),
        ("HEIF", {"quality": 95, "chroma": 444}, 8),
    ],
)
def test_exif_orientation_is_applied(orientation, image_format, options, tolerance):
    image = apply_inverse_orientation(RGB_IMAGE, orientation)
    data = encode_image(image, image_format, exif=build_orientation_exif(orientation), **options)
    assert compute_max_pixel_error(data, RGB_IMAGE, CENTER_CROP) <= tolerance
    assert decode_image(data, CENTER_CROP).size == RGB_IMAGE.size


@pytest.mark.parametrize("orientation", range(1, 9))
def test_reduced_decoding_preserves_geometry(orientation):
    image = apply_inverse_orientation(Image.open(CAT_PATH).resize((2001, 1603)), orientation)
    data = encode_image(image, "JPEG", exif=build_orientation_exif(orientation), quality=95)
    expected = decode_pixels(data, CENTER_CROP, allow_reduced_decode=False)
    assert 0 < np.abs(decode_pixels(data, CENTER_CROP) - expected).mean() < 0.6
    assert decode_image(data, CENTER_CROP).size == (2001, 1603)


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize(
    "exif",
    [
        b"Exif\0\0junk",
        b"Exif\0\0II*\0\xff\xff\xff\x7f",
        build_orientation_exif(6)[:18],
        build_orientation_exif(99),
    ],
)
def test_malformed_exif_is_ignored(image_format, exif):
    actual = decode_pixels(encode_image(RGB_IMAGE, image_format, exif=exif))
    expected = decode_pixels(encode_image(RGB_IMAGE, image_format))
    assert (actual == expected).all()


@pytest.mark.parametrize(
    ("image_format", "mode"), [("PNG", "RGBA"), ("PNG", "LA"), ("TIFF", "RGBA")]
)
def test_alpha_is_composited_on_white(image_format, mode):
    image = RGB_IMAGE.convert(mode)
    image.putalpha(create_image(seed=1).convert("L"))
    expected = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    assert compute_max_pixel_error(encode_image(image, image_format), expected.convert("RGB")) <= 1


@pytest.mark.parametrize(
    "data",
    [
        encode_image(Image.new("RGB", (8, 8), "red").quantize(), "GIF", transparency=0),
        encode_image(Image.new("RGB", (8, 8), "red").quantize(), transparency=0),
        encode_image(Image.new("RGB", (8, 8), "red"), transparency=(255, 0, 0)),
        build_png(8, 1, 1, 0, b"\0\0", build_png_chunk(b"tRNS", b"\0\0")),
        build_png(4, 1, 2, 0, b"\0\x55", build_png_chunk(b"tRNS", b"\0\x01")),
        build_png(2, 1, 4, 0, b"\0\x55", build_png_chunk(b"tRNS", b"\0\x05")),
        build_png(1, 1, 16, 0, b"\0\x12\x34", build_png_chunk(b"tRNS", b"\x12\x34")),
        build_png(1, 1, 16, 2, b"\0" + b"\x12\x34" * 3, build_png_chunk(b"tRNS", b"\x12\x34" * 3)),
    ],
    ids=["gif", "palette", "rgb", "gray1", "gray2", "gray4", "gray16", "rgb16"],
)
def test_color_key_transparency_decodes_as_white(data):
    assert decode_pixels(data).min() == 255


@pytest.mark.parametrize("mode", ["P", "1"])
def test_palette_and_bilevel_images_are_resampled_as_rgb(mode):
    image = RGB_IMAGE.convert(mode)
    assert compute_max_pixel_error(encode_image(image), image.convert("RGB")) == 0


@pytest.mark.parametrize("mode", ["L", "CMYK"])
def test_grayscale_and_cmyk_jpegs_are_converted_to_rgb(mode):
    image = RGB_IMAGE.convert(mode)
    data = encode_image(image, "JPEG", quality=98)
    assert compute_max_pixel_error(data, image.convert("RGB")) <= 3


@pytest.mark.parametrize("image_format", ["PNG", "JPEG", "WEBP", "TIFF", "AVIF", "HEIF"])
def test_display_p3_is_converted_to_srgb(image_format):
    p3_color = np.array([200, 110, 70])
    xyz_color = images.DISPLAY_P3_TO_XYZ @ ((p3_color / 255 + 0.055) / 1.055) ** 2.4
    linear_color = np.linalg.solve(images.SRGB_TO_XYZ, xyz_color)
    expected = 255 * (1.055 * linear_color ** (1 / 2.4) - 0.055)
    image = Image.new("RGB", (64, 64), tuple(p3_color))
    profile = images.build_display_p3_profile()
    data = encode_image(image, image_format, icc_profile=profile, quality=95)
    assert np.abs(expected - p3_color).max() > 10
    assert np.abs(decode_pixels(data) - expected).max() <= 3


def test_cmyk_profile_is_applied():
    cyan_image = Image.new("CMYK", (8, 8), (255, 0, 0, 0))
    data = encode_image(cyan_image, "JPEG", icc_profile=images.build_gray_ink_profile())
    assert np.abs(decode_pixels(data) - 119).max() <= 3


@pytest.mark.parametrize(
    "profile",
    [b"junk", images.build_gray_ink_profile(), images.build_srgb_profile()],
    ids=["malformed", "cmyk", "srgb"],
)
def test_invalid_and_srgb_profiles_leave_pixels_unchanged(profile):
    assert compute_max_pixel_error(encode_image(RGB_IMAGE, icc_profile=profile), RGB_IMAGE) == 0


def test_png_with_large_metadata_chunks_is_decoded():
    png_info = PngImagePlugin.PngInfo()
    png_info.add_text("workflow", "x" * 5_000_000, zip=True)
    data = encode_image(RGB_IMAGE, pnginfo=png_info, icc_profile=bytes(3_000_000))
    assert compute_max_pixel_error(data, RGB_IMAGE) == 0


@pytest.mark.parametrize("image_format", ["MPO", "GIF", "WEBP", "PNG", "TIFF", "AVIF"])
def test_multi_frame_file_decodes_its_first_frame(image_format):
    first_frame = Image.new("RGB", (64, 64), "red")
    second_frame = Image.new("RGB", (64, 64), "blue")
    data = encode_image(first_frame, image_format, save_all=True, append_images=[second_frame])
    assert compute_max_pixel_error(data, first_frame) <= 3
    assert decode_image(data, SQUASH_PREPROCESSING).format == image_format.replace("MPO", "JPEG")


@pytest.mark.parametrize("size", [(1, 1), (1, 30_000), (30_000, 1), (3, 900_000)])
@pytest.mark.parametrize("preprocessing", [SQUASH_PREPROCESSING, CENTER_CROP])
def test_extreme_dimensions_are_decoded(size, preprocessing):
    color = (9, 99, 199)
    data = encode_image(Image.new("RGB", size, color))
    assert (decode_pixels(data, preprocessing) == color).all()


def test_downscaling_in_strips_matches_a_single_pass(monkeypatch):
    image = create_image(1203, 811).convert("RGBA")
    image.putalpha(create_image(1203, 811, seed=1).convert("L"))
    data = encode_image(image, exif=build_orientation_exif(7), compress_level=1)
    expected = decode_pixels(data, CENTER_CROP)
    monkeypatch.setattr(geometry, "LARGE_IMAGE_PIXELS", 0)
    monkeypatch.setattr(geometry, "STRIP_PIXELS", 100_000)
    assert np.abs(decode_pixels(data, CENTER_CROP) - expected).max() <= 1


def test_center_crop_of_a_panorama_preserves_detail():
    striped_image = Image.fromarray(np.tile(np.repeat(np.uint8([0, 255]), 20), (600, 500)))
    resized = functional.resize(striped_image, 36, functional.InterpolationMode.BICUBIC)
    expected = np.asarray(functional.center_crop(resized, 32))[..., None]
    assert np.abs(decode_pixels(encode_image(striped_image), CENTER_CROP) - expected).max() <= 3


def test_reduced_decoding_of_a_large_webp_matches_full_decoding():
    data = encode_image(Image.open(CAT_PATH).resize((1601, 1203)), "WEBP", method=0)
    expected = decode_pixels(data, allow_reduced_decode=False)
    assert 0 < np.abs(decode_pixels(data) - expected).max() <= 1


@pytest.mark.parametrize("chunk_type", [b"iCCP", b"tEXt", b"pHYs", b"cICP", b"tRNS", b"prVt"])
def test_png_chunk_with_an_invalid_checksum_is_ignored(chunk_type):
    chunk = build_png_chunk(chunk_type, bytes([9, 16, 0, 1]))[:-4] + b"junk"
    data = insert_png_chunk(encode_image(RGB_IMAGE), chunk)
    assert compute_max_pixel_error(data, RGB_IMAGE) == 0


def test_png_profile_is_applied_despite_a_malformed_chunk():
    data = encode_image(RGB_IMAGE, icc_profile=images.build_display_p3_profile())
    malformed_data = insert_png_chunk(data, build_png_chunk(b"pHYs", b"short"))
    assert (decode_pixels(malformed_data) == decode_pixels(data)).all()


def test_png_gamma_is_ignored():
    gamma_chunk = build_png_chunk(b"gAMA", (100_000).to_bytes(4))
    data = insert_png_chunk(encode_image(RGB_IMAGE), gamma_chunk)
    assert compute_max_pixel_error(data, RGB_IMAGE) == 0


def test_avif_above_half_the_pixel_limit_is_decoded():
    data = encode_image(Image.new("L", (8000, 8000), 99), "AVIF", speed=10)
    assert np.abs(decode_pixels(data) - 99).max() <= 1
