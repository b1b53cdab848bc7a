"""Color spaces declared by nclx or cICP. Test files use the standards' forward formulas."""

from io import BytesIO

import numpy as np
import pillow_heif
import pytest
from PIL import Image

from testkit import images
from testkit.crops import compute_max_pixel_error, decode_pixels
from testkit.images import build_16bit_png, build_png_chunk, encode_image, insert_png_chunk

# The matrices from linear sRGB, by primaries code point. BT.2020's (9) is from ITU-R BT.2087.
GAMUT_MATRICES = {
    1: np.eye(3),
    9: np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]),
    12: np.linalg.solve(images.DISPLAY_P3_TO_XYZ, images.SRGB_TO_XYZ),
}
SRGB_COLOR = np.array([200, 110, 70])
LINEAR_COLOR = ((SRGB_COLOR / 255 + 0.055) / 1.055) ** 2.4
SOLID_IMAGE = Image.new("RGB", (64, 64), tuple(SRGB_COLOR))


def encode_pq(linear_color):
    power = (linear_color * 203 / 10_000) ** 0.1593017578125
    return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375


def encode_hlg(linear_color):
    display_light = linear_color * 203 / 1000
    scene_light = display_light * (display_light @ [0.2627, 0.6780, 0.0593]) ** (-0.2 / 1.2)
    log_segment = 0.17883277 * np.log(np.maximum(12 * scene_light - 0.28466892, 1e-9)) + 0.55991073
    return np.where(scene_light <= 1 / 12, np.sqrt(3 * scene_light), log_segment)


# By transfer characteristics code point.
TRANSFER_FUNCTIONS = {
    8: lambda linear_color: linear_color,
    13: lambda linear_color: 1.055 * linear_color ** (1 / 2.4) - 0.055,
    16: encode_pq,
    18: encode_hlg,
}


def encode_with_cicp(image_format, linear_color, primaries, transfer, **options):
    """Return a solid image in the color space of the code points `primaries` and `transfer`."""
    signal = TRANSFER_FUNCTIONS[transfer](GAMUT_MATRICES[primaries] @ linear_color)
    image = Image.new("RGB", (64, 64), tuple(np.rint(signal * 255).astype(int)))
    if image_format == "PNG":
        chunk = build_png_chunk(b"cICP", bytes([primaries, transfer, 0, 1]))
        return insert_png_chunk(encode_image(image, **options), chunk)
    if image_format == "HEIF":
        nclx = {"color_primaries": primaries, "transfer_characteristics": transfer}
        return encode_image(
            image, image_format, quality=-1, chroma=444, matrix_coefficients=0, **nclx, **options
        )
    data = encode_image(image, image_format, quality=100, subsampling="4:4:4", speed=10, **options)
    offset = data.index(b"colrnclx") + 8
    return data[:offset] + primaries.to_bytes(2) + transfer.to_bytes(2) + data[offset + 4 :]


@pytest.mark.parametrize("image_format", ["PNG", "HEIF", "AVIF"])
@pytest.mark.parametrize(
    ("primaries", "transfer"), [(1, 13), (1, 8), (12, 13), (9, 13), (9, 16), (12, 16), (9, 18)]
)
def test_color_is_converted_to_srgb(image_format, primaries, transfer):
    # Pillow writes AVIF as 8-bit YUV, and the steep PQ curve amplifies the quantization error.
    tolerance = 6 if (image_format, transfer) == ("AVIF", 16) else 3
    data = encode_with_cicp(image_format, LINEAR_COLOR, primaries, transfer)
    assert compute_max_pixel_error(data, SOLID_IMAGE) <= tolerance


@pytest.mark.parametrize("transfer", [16, 18])
def test_203_nits_maps_to_white_and_highlights_roll_off(transfer):
    reference_white, highlight, peak = (
        decode_pixels(encode_with_cicp("PNG", np.full(3, luminance), 9, transfer)).min()
        for luminance in (1, 1.15, 4.9)
    )
    assert 250 <= reference_white < highlight < peak
    assert peak == 255


def test_tone_mapping_preserves_the_hue_of_a_highlight():
    red, green, blue = decode_pixels(encode_with_cicp("PNG", LINEAR_COLOR * 8, 9, 16))[0, 0]
    assert red == 255
    assert abs(green - 142) <= 4
    assert abs(blue - 92) <= 4


def test_16_bit_narrow_range_png_is_converted():
    samples = np.rint((16 + 219 * encode_pq(GAMUT_MATRICES[9] @ LINEAR_COLOR)) * 256)
    chunk = build_png_chunk(b"cICP", bytes([9, 16, 0, 0]))
    data = build_16bit_png(np.tile(samples, (8, 8, 1)), chunk)
    assert compute_max_pixel_error(data, SOLID_IMAGE) <= 4


@pytest.mark.parametrize(("primaries", "transfer"), [(1, 13), (9, 16)])
def test_cicp_overrides_an_icc_profile(primaries, transfer):
    profile = images.build_display_p3_profile()
    data = encode_with_cicp("PNG", LINEAR_COLOR, primaries, transfer, icc_profile=profile)
    assert compute_max_pixel_error(data, SOLID_IMAGE) <= 3


@pytest.mark.parametrize("image_format", ["HEIF", "AVIF"])
def test_icc_profile_overrides_nclx(image_format):
    profile = images.build_srgb_profile()
    data = encode_with_cicp(image_format, LINEAR_COLOR, 9, 13, icc_profile=profile)
    assert compute_max_pixel_error(data, SOLID_IMAGE) > 20


def test_nclx_applies_only_if_associated_with_the_primary_item():
    data = bytearray(encode_with_cicp("AVIF", LINEAR_COLOR, 9, 13))
    offset = data.index(b"ipma") + 15
    associations = slice(offset, offset + data[offset - 1])
    # The `colr` box has property index 4, and index 0 means no property.
    data[associations] = data[associations].replace(b"\x04", b"\0")
    assert compute_max_pixel_error(bytes(data), SOLID_IMAGE) > 20


@pytest.mark.parametrize("code_points", [(2, 2), (1, 1), (200, 13), (1, 200)])
def test_unspecified_bt709_and_unknown_code_points_leave_pixels_unchanged(code_points):
    chunk = build_png_chunk(b"cICP", bytes([*code_points, 0, 1]))
    data = insert_png_chunk(encode_image(SOLID_IMAGE), chunk)
    assert compute_max_pixel_error(data, SOLID_IMAGE) == 0


@pytest.mark.parametrize("mode", ["RGB;16", "RGBA;16"])
def test_10_bit_hdr_heic_is_converted(mode):
    channel_count = mode.index(";")
    pixel = np.append(encode_pq(GAMUT_MATRICES[9] @ LINEAR_COLOR), 1)[:channel_count]
    samples = np.tile(np.rint(pixel * 65535).astype("<u2"), (66, 70, 1))
    nclx = {"color_primaries": 9, "transfer_characteristics": 16, "matrix_coefficients": 9}
    stream = BytesIO()
    pillow_heif.encode(mode, (70, 66), samples.tobytes(), stream, quality=-1, **nclx)
    assert compute_max_pixel_error(stream.getvalue(), SOLID_IMAGE) <= 3


@pytest.mark.parametrize(("alpha", "lower_bound", "upper_bound"), [(0, 255, 255), (128, 50, 128)])
def test_hdr_alpha_is_composited_on_sdr_white(alpha, lower_bound, upper_bound):
    black_png = encode_image(Image.new("RGBA", (8, 8), (0, 0, 0, alpha)))
    data = insert_png_chunk(black_png, build_png_chunk(b"cICP", bytes([9, 16, 0, 1])))
    assert lower_bound <= decode_pixels(data).min() <= upper_bound
