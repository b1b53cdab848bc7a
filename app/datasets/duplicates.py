"""Group near-duplicate images, which would otherwise leak from training into validation.

Every threshold is relative to an image's neighbors in the same class, and no search stops early.
Blank images, exact duplicates and other classes therefore do not affect a group.
"""

import hashlib
import logging
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.nn import functional

from app.datasets.alignment import compute_aligned_correlation
from app.datasets.nearest_neighbors import find_nearest_neighbors
from models.type_aliases import IndexArray

logger = logging.getLogger("mixserve")

IndexPairs = Iterator[Sequence[int]]
THUMBNAIL_SIZE = 32
NEIGHBOR_COUNT = 16
CHUNK_SIZE = 256
# Roboflow names each augmented version of an image with the source name and a random suffix.
ROBOFLOW_NAME_PATTERN = re.compile(r"(.+)\.rf\.[0-9a-zA-Z]{16,}\.\w+")
# Roboflow's limit. If more files have one source name, they are different images.
MAX_ROBOFLOW_VERSIONS = 50
# The mean and maximum error, in 8-bit levels, of re-encoding or resizing on a 16 px thumbnail.
MAX_MEAN_PIXEL_ERROR = 1.5
MAX_PIXEL_ERROR = 10
# Below this fraction of the class's median squared distance, a pair is a cropped or edited image.
MAX_EMBEDDING_DISTANCE_RATIO = 0.08
# The maximum distance to a near-duplicate, as a fraction of the distance to the median neighbor.
MAX_PIXEL_DISTANCE_RATIO = 0.5
# The minimum correlation between two augmented versions of an image after affine registration.
MIN_ALIGNED_CORRELATION = 0.95
MIN_CLASS_SIZE = 5
# An image is aligned with the neighbors within this fraction of the last neighbor's distance.
COLOR_CANDIDATE_RATIO = 0.7
EMBEDDING_CANDIDATE_RATIO = 0.8
# A thumbnail is blank if every channel spans at most this many levels.
MAX_BLANK_RANGE = 2
MAX_LOGGED_PAIRS = 5


def create_thumbnail(crop: NDArray[np.uint8]) -> NDArray[np.uint8]:
    resized = Image.fromarray(crop).resize((THUMBNAIL_SIZE, THUMBNAIL_SIZE), Image.Resampling.BOX)
    return np.asarray(resized)


class _DisjointSets:
    """Union-find over indices. The root of a set is its lowest index."""

    def __init__(self, count: int) -> None:
        self._parents = list(range(count))

    def find_root(self, index: int) -> int:
        parents = self._parents
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    def merge_pairs(self, pairs: IndexPairs) -> None:
        for pair in pairs:
            low, high = sorted(map(self.find_root, pair))
            self._parents[high] = low


def group_near_duplicates(
    paths: Sequence[Path],
    thumbnails: NDArray[np.uint8],
    targets: IndexArray,
    embeddings: Tensor | None = None,
) -> IndexArray:
    """Return each image's group id, which is the lowest index among its near-duplicates.

    Passing `embeddings` detects more near-duplicates than `thumbnails` alone.
    """
    groups = _DisjointSets(len(targets))
    groups.merge_pairs(_find_roboflow_pairs(paths, targets))
    digests = np.array([hashlib.sha256(image.tobytes()).digest() for image in thumbnails])
    _, first_indices, content_ids = np.unique(digests, return_index=True, return_inverse=True)
    groups.merge_pairs(enumerate(first_indices[content_ids].tolist()))

    # One index per content and class, ordered by content so that file names have no effect.
    indices = np.unique(np.stack([content_ids, targets], 1), axis=0, return_index=True)[1]
    indices = indices[np.ptp(thumbnails, axis=(1, 2)).max(1)[indices] > MAX_BLANK_RANGE]
    if len(indices) > 1:
        pixels = torch.from_numpy(thumbnails[indices]).permute(0, 3, 1, 2)
        points = None if embeddings is None else functional.normalize(embeddings[indices])
        pairs = _find_near_duplicates(pixels, targets[indices], points)
        groups.merge_pairs(indices[pair].tolist() for pair in pairs)
    return np.array([groups.find_root(index) for index in range(len(targets))])


def deduplicate_indices(indices: IndexArray, groups: IndexArray, targets: IndexArray) -> IndexArray:
    """Return `indices` without the near-duplicates of an earlier image of the same class."""
    keys = np.stack([groups[indices], targets[indices]], axis=1)
    return indices[np.sort(np.unique(keys, axis=0, return_index=True)[1])]


def drop_leaked_indices(
    validation_indices: IndexArray,
    training_indices: IndexArray,
    groups: IndexArray,
    targets: IndexArray,
) -> IndexArray:
    """Return the deduplicated `validation_indices` with no near-duplicate in `training_indices`."""
    is_leaked = np.isin(groups[validation_indices], groups[training_indices])
    if leaked_count := int(is_leaked.sum()):
        logger.info(
            f"Not scored, as near-duplicates of training images: {leaked_count:,} validation images"
        )
    return deduplicate_indices(validation_indices[~is_leaked], groups, targets)


def log_near_duplicates(groups: IndexArray, targets: IndexArray, paths: Sequence[Path]) -> None:
    indices_by_group = defaultdict[int, list[int]](list)
    for index, group in enumerate(groups.tolist()):
        indices_by_group[group].append(index)
    duplicate_groups = [indices for indices in indices_by_group.values() if len(indices) > 1]
    if not duplicate_groups:
        return
    conflicting_groups = [indices for indices in duplicate_groups if len(set(targets[indices])) > 1]
    consistent_groups = [indices for indices in duplicate_groups if len(set(targets[indices])) == 1]
    duplicate_count = len(groups) - len(indices_by_group)
    logger.info(
        f"Duplicates: {duplicate_count:,} images are near-duplicates of others, and count once"
    )
    for indices in consistent_groups[:MAX_LOGGED_PAIRS]:
        logger.info(f"  {paths[indices[0]]} = {paths[indices[1]]}")
    if conflicting_groups:
        logger.info(
            f"Conflicting labels: {len(conflicting_groups):,} images are in more than one class; "
            "keep each in one"
        )
    for indices in conflicting_groups[: 4 * MAX_LOGGED_PAIRS]:
        other_index = next(index for index in indices if targets[index] != targets[indices[0]])
        logger.info(f"  {paths[indices[0]]} = {paths[other_index]}")


def _find_roboflow_pairs(paths: Sequence[Path], targets: IndexArray) -> IndexPairs:
    """Pair Roboflow's versions of an image. One source name in two classes is two images."""
    versions = defaultdict[tuple[str, int], list[int]](list)
    for index, path in enumerate(paths):
        if match := ROBOFLOW_NAME_PATTERN.fullmatch(path.name):
            versions[match[1], targets[index]].append(index)
    for indices in versions.values():
        yield from (
            (indices[0], index) for index in indices if len(indices) <= MAX_ROBOFLOW_VERSIONS
        )


def _find_near_duplicates(
    pixels: Tensor, targets: IndexArray, embeddings: Tensor | None
) -> IndexPairs:
    thumbnails = _downsample_images(pixels, 16)
    coarse_features = _downsample_images(pixels, 4).flatten(1).float()
    points = coarse_features if embeddings is None else embeddings
    # The distance between each thumbnail and its median neighbor. Infinite in a small class.
    median_distances = torch.full((len(targets),), torch.inf)
    for indices in _split_by_class(targets):
        distances, neighbors = find_nearest_neighbors(points[indices], NEIGHBOR_COUNT)
        pixel_distances, is_duplicate = _compare_thumbnails(thumbnails[indices], neighbors)
        median_distances[indices] = pixel_distances.quantile(0.5, dim=1)
        if embeddings is not None:
            is_duplicate |= _is_near_in_embedding(points[indices], distances, neighbors)
        # If all images are similar, as from a fixed camera, a small distance is not evidence.
        is_duplicate &= (
            pixel_distances <= MAX_PIXEL_DISTANCE_RATIO * median_distances[indices, None]
        )
        yield from indices[_select_pairs(neighbors, is_duplicate)].tolist()
        color_features = _compute_color_features(pixels[indices])
        color_distances, color_neighbors = find_nearest_neighbors(color_features, NEIGHBOR_COUNT)
        candidates = [_select_candidates(color_distances, color_neighbors, COLOR_CANDIDATE_RATIO)]
        if embeddings is not None:
            candidates.append(_select_candidates(distances, neighbors, EMBEDDING_CANDIDATE_RATIO))
        for pairs in _find_aligned_pairs(pixels[indices], torch.cat(candidates)):
            yield from indices[pairs].tolist()

    # Re-encoded duplicates across classes, and within classes below `MIN_CLASS_SIZE`.
    neighbors = find_nearest_neighbors(coarse_features, NEIGHBOR_COUNT)[1]
    pixel_distances, is_duplicate = _compare_thumbnails(thumbnails, neighbors)
    is_small_class = median_distances.isinf()
    median_distances[is_small_class] = pixel_distances.quantile(0.5, dim=1)[is_small_class]
    limits = median_distances[:, None].minimum(median_distances[neighbors])
    classes = torch.from_numpy(targets)
    is_duplicate &= (classes[:, None] != classes[neighbors]) | is_small_class[:, None]
    is_duplicate &= pixel_distances <= MAX_PIXEL_DISTANCE_RATIO * limits
    yield from _select_pairs(neighbors, is_duplicate).tolist()


def _compare_thumbnails(thumbnails: Tensor, neighbors: Tensor) -> tuple[Tensor, Tensor]:
    """Return the distance to each neighbor, and whether re-encoding alone can explain it."""
    distances = []
    is_reencoded = []
    for images, indices in zip(
        torch.split(thumbnails, CHUNK_SIZE), torch.split(neighbors, CHUNK_SIZE), strict=True
    ):
        errors = (images[:, None].short() - thumbnails[indices]).abs().flatten(2).float()
        distances.append(errors.norm(dim=2))
        is_reencoded.append(
            (errors.mean(2) <= MAX_MEAN_PIXEL_ERROR) & (errors.amax(2) <= MAX_PIXEL_ERROR)
        )
    return torch.cat(distances), torch.cat(is_reencoded)


def _is_near_in_embedding(points: Tensor, distances: Tensor, neighbors: Tensor) -> Tensor:
    """Return which neighbors are far nearer than both the class median and the last neighbor."""
    sample = points[:: math.ceil(len(points) / CHUNK_SIZE)]
    medians = torch.cdist(points, sample).square().median(dim=1).values
    squared_distances = distances.square()
    limits = medians[:, None].minimum(medians[neighbors]).minimum(squared_distances[:, -1:])
    return squared_distances < MAX_EMBEDDING_DISTANCE_RATIO * limits


def _select_pairs(neighbors: Tensor, mask: Tensor) -> Tensor:
    return torch.stack([mask.nonzero()[:, 0], neighbors[mask]], 1)


def _select_candidates(distances: Tensor, neighbors: Tensor, ratio: float) -> Tensor:
    """Return `(image, neighbor, last neighbor)` for each neighbor that passes the ratio test."""
    pairs = _select_pairs(neighbors, distances < ratio * distances[:, -1:])
    return torch.cat([pairs, neighbors[pairs[:, 0], -1:]], 1)


def _find_aligned_pairs(pixels: Tensor, candidates: Tensor) -> Iterator[Tensor]:
    """Pair the images of one class that are one image rotated, flipped, cropped or edited.

    This applies only within a class, because a flipped arrow can be a different class.
    """

    def compute_errors(fixed_indices: Tensor, moving_indices: Tensor) -> Tensor:
        fixed = pixels[fixed_indices].float().mean(1, keepdim=True)
        moving = pixels[moving_indices].float().mean(1, keepdim=True)
        return 1 - compute_aligned_correlation(fixed, moving)

    # Aligning a pair takes over a millisecond, so each unordered pair is tried once.
    unique_indices = np.unique(np.sort(candidates[:, :2].numpy()), axis=0, return_index=True)[1]
    for start in range(0, len(unique_indices), CHUNK_SIZE):
        chunk = candidates[unique_indices[start : start + CHUNK_SIZE]]
        errors = compute_errors(chunk[:, 0], chunk[:, 1])
        is_aligned = errors < 1 - MIN_ALIGNED_CORRELATION
        if is_aligned.any():
            # Simple shapes all align, so a duplicate must align far better than the last neighbor.
            chunk = chunk[is_aligned]
            baseline_errors = compute_errors(chunk[:, 0], chunk[:, 2])
            yield chunk[errors[is_aligned] < MAX_PIXEL_DISTANCE_RATIO**2 * baseline_errors, :2]


def _split_by_class(targets: IndexArray) -> Iterator[Tensor]:
    """Return the indices of each class that is large enough to estimate a median distance."""
    classes = np.split(np.argsort(targets, kind="stable"), np.bincount(targets).cumsum())
    return (torch.from_numpy(indices) for indices in classes if len(indices) >= MIN_CLASS_SIZE)


def _downsample_images(pixels: Tensor, size: int) -> Tensor:
    chunks = (
        functional.adaptive_avg_pool2d(chunk.float(), size)
        for chunk in torch.split(pixels, CHUNK_SIZE)
    )
    return torch.cat([chunk.round().byte() for chunk in chunks])


def _compute_color_features(pixels: Tensor) -> Tensor:
    """Return log-color quantiles of the center, nearly invariant to rotation and brightness."""
    features = []
    for chunk in torch.split(pixels[:, :, 4:-4, 4:-4], CHUNK_SIZE):
        log_pixels = (chunk.flatten(2) + 8.0).log()
        gray = log_pixels.mean(1, keepdim=True)
        values = torch.cat([gray - gray.mean(2, keepdim=True), 4 * (log_pixels - gray)], 1)
        features.append(values.sort().values[:, :, 18::36].flatten(1))
    return torch.cat(features)
