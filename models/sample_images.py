"""Deterministic images for tracing and verifying a model at load time."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

SAMPLE_DIRECTORY = Path(__file__).with_name("samples")


def generate_probe_images(height: int, width: int, count: int) -> list[NDArray[np.uint8]]:
    """Generate deterministic RGB arrays with low-frequency structure and high-frequency noise."""
    generator = np.random.default_rng(0)
    images = []
    for _ in range(count):
        coarse = Image.fromarray(generator.integers(0, 230, (5, 5, 3), np.uint8))
        smooth = np.asarray(coarse.resize((width, height), Image.Resampling.BILINEAR))
        images.append(smooth + generator.integers(0, 26, smooth.shape, np.uint8))
    return images
