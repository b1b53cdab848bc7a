"""Decoding of image files that third-party encoders wrote."""

import numpy as np
import pytest
from PIL import Image

from app.errors import ServiceError
from models.preprocessing import Preprocessing
from testkit.crops import decode_image


@pytest.fixture
def formats_directory(shared_data):
    return shared_data / "formats"


def list_image_files(directory, pattern="*"):
    paths = [path for path in sorted(directory.glob(pattern)) if path.is_file()]
    assert paths
    return [path for path in paths if path.suffix != ".txt"]


def decode_file(path, white_level=None):
    return decode_image(path.read_bytes(), Preprocessing(size=32, white_level=white_level))


def compute_mean_difference(first_path, second_path):
    first_pixels = decode_file(first_path).pixels.astype(int)
    return np.abs(first_pixels - decode_file(second_path).pixels).mean()


def get_decode_status(path):
    try:
        decode_file(path)
    except ServiceError as error:
        return error.status
    return 200


def test_pngsuite_files_match_their_references(formats_directory):
    for path in list_image_files(formats_directory / "pngsuite", "*.png"):
        reference = Image.open(path.parent / "reference-bmp" / f"{path.stem}.bmp").convert("RGBA")
        composite = Image.alpha_composite(Image.new("RGBA", reference.size, "white"), reference)
        expected = np.asarray(composite.convert("RGB").resize((32, 32), Image.Resampling.BILINEAR))
        assert np.abs(decode_file(path).pixels.astype(int) - expected).max() <= 2, path.name


def test_invalid_pngsuite_files_are_rejected(formats_directory):
    for path in list_image_files(formats_directory / "pngsuite-invalid"):
        # The only defect in xcsn0g01 is an incorrect IDAT checksum.
        assert get_decode_status(path) in (415, 422) or path.stem == "xcsn0g01", path.name


def test_all_exif_orientations_decode_to_the_same_image(formats_directory):
    paths = list_image_files(formats_directory / "exif-orientation")
    assert len(paths) == 9
    for path in paths:
        assert decode_file(path).size == (1800, 1200)
        assert compute_mean_difference(path, paths[1]) < 2, path.name


def test_heif_files_match_their_references(formats_directory):
    directory = formats_directory / "heif"
    for path in list_image_files(directory, "*128x128.heif"):
        # The gradient in the 16-bit grayscale PNG is reversed, so require a match with only one
        # PNG that has the same channel layout.
        png_paths = list_image_files(directory, f"{path.name.split('_')[0]}_*.png")
        assert min(compute_mean_difference(path, png_path) for png_path in png_paths) < 3, path.name
    assert {get_decode_status(path) for path in list_image_files(directory)} == {200}
    assert decode_file(directory / "arrow.heic").size == (3024, 4032)


def test_multi_image_heif_decodes_its_primary_image(formats_directory):
    import pillow_heif

    path = formats_directory / "heif" / "zPug_3.heic"
    primary_image = pillow_heif.open_heif(path)[1].to_pillow().convert("RGB")
    expected = np.asarray(primary_image.resize((32, 32), Image.Resampling.BILINEAR))
    assert np.abs(decode_file(path).pixels.astype(int) - expected).mean() < 1


def test_avif_files_match_their_reference(formats_directory):
    directory = formats_directory / "avif"
    for path in list_image_files(directory, "fox.*.avif"):
        tolerance = 20 if "monochrome" in path.name else 4
        assert compute_mean_difference(path, directory / "fox.jpg") < tolerance, path
    for path in list_image_files(directory):
        expected_statuses = (200, 422) if path.name.startswith(("plum", "star")) else (200,)
        assert get_decode_status(path) in expected_statuses


def test_color_profiles_of_avif_reference_files_are_applied(formats_directory):
    # The top of these images is red only if the color profile is applied.
    for path in list_image_files(formats_directory / "avif", "red-at-12*"):
        red, green, blue = decode_file(path).pixels[2:6, 15:17].mean(axis=(0, 1))
        assert red > max(green, blue) + 50, path.name


def test_pillow_test_files_are_decoded_or_rejected_as_expected(formats_directory):
    directory = formats_directory / "pillow"
    for path in list_image_files(directory):
        is_rejected = path.name in ("10ct_32bit_128.tiff", "truncated_jpeg.jpg")
        is_rejected |= path.name.startswith("16bit")
        assert get_decode_status(path) == (422 if is_rejected else 200), path.name
    cmyk_path = directory / "pil_sample_cmyk.jpg"
    assert compute_mean_difference(cmyk_path, directory / "pil_sample_rgb.jpg") < 10
    for path in list_image_files(directory, "rot*.avif"):
        assert compute_mean_difference(path, directory / "rot0mir0.avif") < 3, path.name
    for path in list_image_files(directory, "16bit*.tif"):
        # The samples in these files range from 291 to 694.
        assert 72 <= decode_file(path, white_level=1023).pixels.mean() <= 173


@pytest.mark.parametrize(
    ("file_name", "mode", "tolerance"),
    [
        ("hdr_pq.heic", "RGB", 2),
        ("panorama_no_end_marker.jpg", "RGB", 1),
        ("profile_bad_crc.png", "RGB", 0),
        ("white_is_zero_16.tif", "L", 0),
        ("twelve_bits_in_16.tif", "L", 0.1),
    ],
)
def test_bug_report_files_match_their_reference(shared_data, file_name, mode, tolerance):
    reference = Image.open(shared_data / "reports" / "reference.png").convert(mode)
    expected = np.asarray(reference.resize((32, 32), Image.Resampling.BILINEAR).convert("RGB"))
    white_level = 4095 if "twelve" in file_name else None
    pixels = decode_file(shared_data / "reports" / file_name, white_level).pixels
    assert np.abs(pixels.astype(int) - expected).mean() <= tolerance


@pytest.mark.parametrize(
    ("file_name", "expected_message"),
    [
        ("twelve_bits_in_16.tif", "--white-level"),
        ("float_rgb.tif", "32-bit floating-point RGB"),
        ("photo.jxl", "JPEG XL"),
    ],
)
def test_unsupported_bug_report_files_are_rejected_with_their_cause(
    shared_data, file_name, expected_message
):
    with pytest.raises(ServiceError, match=expected_message):
        decode_file(shared_data / "reports" / file_name)
