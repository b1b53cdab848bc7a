"""`include=preview`, which returns the decoded image as a JPEG data URL."""

import base64
from io import BytesIO

import numpy as np
import pytest
from PIL import Image

from testkit.images import CAT_PATH, build_orientation_exif, encode_image


@pytest.mark.parametrize(
    ("image_format", "size", "min_width", "max_width"),
    [
        ("JPEG", (451, 300), 451, 451),
        ("JPEG", (2400, 1600), 480, 768),
        ("WEBP", (1500, 1000), 480, 768),
        ("HEIF", (300, 200), 300, 300),
        ("TIFF", (1500, 1000), 768, 768),
        ("PNG", (3000, 2), 768, 768),
    ],
)
def test_preview_is_uncropped_and_oriented_and_does_not_affect_predictions(
    server, image_format, size, min_width, max_width
):
    upright_image = Image.open(CAT_PATH).resize(size)
    rotated_image = upright_image.transpose(Image.Transpose.ROTATE_90)
    data = encode_image(rotated_image, image_format, exif=build_orientation_exif(6))
    result = server.predict_image(data, include="preview")
    url_prefix, _, payload = result.pop("preview").partition(",")
    preview = Image.open(BytesIO(base64.b64decode(payload)))
    assert result == server.predict_image(data)
    assert url_prefix == "data:image/jpeg;base64"
    assert preview.format == "JPEG"
    assert min_width <= preview.width <= max_width
    assert preview.height == pytest.approx(preview.width * size[1] / size[0], abs=1)
    expected = np.asarray(upright_image.resize(preview.size))
    assert np.abs(np.asarray(preview, int) - expected).mean() < 5
