"""Decode an upload into the crop that the model receives."""

import numpy as np
import pytest

from app.errors import ServiceError
from app.images.decoding import read_image_header
from app.images.geometry import DecodeOptions
from models.preprocessing import Preprocessing
from testkit.images import encode_image

SQUASH_PREPROCESSING = Preprocessing(size=32)


def decode_image(data, preprocessing, **options):
    return read_image_header(data, DecodeOptions(preprocessing, **options)).decode_crop()


def decode_pixels(data, preprocessing=SQUASH_PREPROCESSING, **options):
    return decode_image(data, preprocessing, **options).pixels.astype(int)


def compute_max_pixel_error(data, reference_image, preprocessing=SQUASH_PREPROCESSING):
    actual = decode_pixels(data, preprocessing)
    expected = decode_pixels(encode_image(reference_image), preprocessing)
    return np.abs(actual - expected).max()


def get_decode_error(data, preprocessing=SQUASH_PREPROCESSING):
    """Assert that decoding `data` raises `ServiceError`, and return the error."""
    with pytest.raises(ServiceError) as exc_info:
        decode_image(data, preprocessing)
    return exc_info.value
