"""The vectorized resize: parity with torchvision, and single-threaded execution."""

from concurrent.futures import ThreadPoolExecutor
from io import BytesIO

import numpy as np
import psutil
import pytest
from PIL import Image
from torchvision.transforms import functional

from models.preprocessing import Preprocessing
from testkit.crops import decode_image
from testkit.images import CAT_PATH, create_image, encode_image

CENTER_CROP = Preprocessing(size=224, crop_mode="center", crop_pct=0.875, interpolation="bicubic")


@pytest.mark.parametrize("image_size", [(500, 375), (333, 700), (1024, 1024), (20, 31)])
@pytest.mark.parametrize("crop_size", [32, 224])
def test_small_jpeg_is_decoded_at_full_resolution_and_matches_torchvision(image_size, crop_size):
    data = encode_image(Image.open(CAT_PATH).resize(image_size), "JPEG")
    interpolation = functional.InterpolationMode.BICUBIC
    resized = functional.resize(Image.open(BytesIO(data)), int(crop_size / 0.875), interpolation)
    expected = np.asarray(functional.center_crop(resized, crop_size), int)
    actual = decode_image(data, CENTER_CROP.replace(size=crop_size)).pixels
    assert np.abs(actual - expected).max() <= 2


def test_resizing_starts_no_threads():
    def count_started_threads():
        initial_thread_count = psutil.Process().num_threads()
        decode_image(encode_image(create_image(1000, 1000), "JPEG"), CENTER_CROP)
        return psutil.Process().num_threads() - initial_thread_count

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(count_started_threads).result() <= 0
