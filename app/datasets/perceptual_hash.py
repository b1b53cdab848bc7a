"""A perceptual hash that identifies a re-encoded or resized image without storing its pixels.

The hash has one bit for each cell of a small YCbCr thumbnail: the parity of the cell's quantized
value. A query image supplies its unquantized values, so the distance to a hash is the change that
would give the image that hash. This is quantization index modulation.
"""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from app.datasets.duplicates import NEIGHBOR_COUNT

PerceptualHashes = NDArray[np.uint8]
LUMA_SIZE = 16
CHROMA_SIZE = 4
# In 8-bit levels.
QUANTIZATION_STEP = 16
# A fixed offset for each cell, so that images of low contrast get distinct hashes too.
DITHER = np.arange(LUMA_SIZE**2 + 2 * CHROMA_SIZE**2) * (5**0.5 - 1) % 2
# In squared levels per cell. Noise of 3 levels gives about 1, and an unrelated image about 10.
MAX_DISTANCE = 1
# A match must be this much nearer than the median neighbor, which excludes fixed-camera frames.
MIN_DISTANCE_RATIO = 8
# Added to a distance, so that rounding noise alone cannot satisfy that ratio.
DISTANCE_FLOOR = 0.01


def compute_perceptual_hashes(thumbnails: NDArray[np.uint8]) -> PerceptualHashes:
    """Return the distinct hashes of `thumbnails`."""
    parities = [_compute_cells(thumbnail).astype(np.uint8) % 2 for thumbnail in thumbnails]
    return np.unique(np.packbits(parities, axis=1), axis=0)


class PerceptualHashIndex:
    def __init__(self, hashes: PerceptualHashes) -> None:
        self._parities = np.unpackbits(hashes, axis=1).astype(np.float32)

    def contains(self, thumbnail: NDArray[np.uint8]) -> bool:
        cells = _compute_cells(thumbnail)
        # The cost of moving each cell into the nearest interval of the other parity.
        costs = (QUANTIZATION_STEP * np.minimum(cells % 1, 1 - cells % 1)) ** 2 / len(cells)
        is_odd = cells % 2 >= 1
        # Not `@`: that would wake BLAS threads, which then busy-wait.
        distances = np.einsum("rc,c->r", self._parities, np.where(is_odd, -costs, costs))
        distances += costs[is_odd].sum()
        if distances.min() > MAX_DISTANCE:
            return False
        min_distance, *neighbor_distances = np.sort(distances)[: NEIGHBOR_COUNT + 1]
        threshold = MIN_DISTANCE_RATIO * (min_distance + DISTANCE_FLOOR)
        return not neighbor_distances or threshold < np.median(neighbor_distances)


def _compute_cells(thumbnail: NDArray[np.uint8]) -> NDArray[np.float32]:
    """Return the thumbnail's dithered cells, in units of `QUANTIZATION_STEP`."""
    planes = Image.fromarray(thumbnail).convert("YCbCr").split()
    cells = [
        np.asarray(plane.convert("F").resize((size, size), Image.Resampling.BOX)).ravel()
        for plane, size in zip(planes, (LUMA_SIZE, CHROMA_SIZE, CHROMA_SIZE), strict=True)
    ]
    return np.asarray(np.concatenate(cells) / QUANTIZATION_STEP + DITHER, np.float32)
