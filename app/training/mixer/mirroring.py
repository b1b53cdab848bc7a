"""Detect classes that are mirror images, which random horizontal flips would make identical."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from models.type_aliases import IndexArray

MAX_IMAGES_PER_CLASS = 200
ORIENTATION_BINS = 8
# Two classes differ if the squared distance of their means exceeds this multiple of the value that
# sampling noise alone would give.
MIN_SEPARATION_RATIO = 6
# They are mirror images if flipping one leaves less than this fraction of that squared distance.
MAX_FLIPPED_DISTANCE_RATIO = 0.4


def find_mirrored_classes(
    thumbnails: NDArray[np.uint8], targets: IndexArray
) -> tuple[int, int] | None:
    """Return two classes that differ mainly by a horizontal flip, or None if there are none."""
    classes = np.unique(targets).tolist()
    samples = (
        thumbnails[np.flatnonzero(targets == target)[:MAX_IMAGES_PER_CLASS]] for target in classes
    )
    grayscale_by_class = [torch.from_numpy(images).float().mean(3)[:, None] for images in samples]
    counts = torch.tensor([len(images) for images in grayscale_by_class])
    for compute_features in (_compute_luminance_map, _compute_orientation_histogram):
        features_by_class = [compute_features(images) for images in grayscale_by_class]
        means = torch.stack([features.mean(0) for features in features_by_class])
        flipped_means = torch.stack(
            [compute_features(images.flip(3)).mean(0) for images in grayscale_by_class]
        )
        scatter = sum(
            (features - features.mean(0)).square().sum() for features in features_by_class
        )
        pooled_variance = scatter / max(1, int((counts - 1).sum()))
        sampling_noise = pooled_variance * (1 / counts + 1 / counts[:, None])
        distances = torch.cdist(means, means).square() - sampling_noise
        flipped_distances = torch.cdist(means, flipped_means).square() - sampling_noise
        is_distinct = distances > (MIN_SEPARATION_RATIO - 1) * sampling_noise
        is_mirrored = is_distinct & (flipped_distances < MAX_FLIPPED_DISTANCE_RATIO * distances)
        for first, second in is_mirrored.fill_diagonal_(False).nonzero().tolist():
            return classes[first], classes[second]
    return None


def _compute_luminance_map(grayscale_images: Tensor) -> Tensor:
    """Return each image downsampled, centered and L2-normalized."""
    downsampled = functional.avg_pool2d(grayscale_images, 4).flatten(1)
    return functional.normalize(downsampled - downsampled.mean(1, keepdim=True))


def _compute_orientation_histogram(grayscale_images: Tensor) -> Tensor:
    """Return each image's global histogram of oriented gradients, L2-normalized."""
    gradient_y, gradient_x = torch.gradient(grayscale_images, dim=(2, 3))
    bin_angles = torch.arange(ORIENTATION_BINS).view(1, -1, 1, 1) * 2 * math.pi / ORIENTATION_BINS
    bin_weights = (torch.atan2(gradient_y, gradient_x) - bin_angles).cos().clamp_min(0) ** 8
    energy = gradient_y.square() + gradient_x.square()
    return functional.normalize((bin_weights * energy).sum((2, 3)))
