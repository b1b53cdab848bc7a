"""Detect a model's training images from stored hashes, without file names or pixels."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from app.datasets.duplicates import create_thumbnail
from app.datasets.nearest_neighbors import find_nearest_neighbors
from app.datasets.perceptual_hash import (
    PerceptualHashes,
    PerceptualHashIndex,
    compute_perceptual_hashes,
)
from app.pipeline.bulk import HashingReader
from models.metadata import ModelMetadata
from models.type_aliases import FloatArray, IndexArray, PixelArray

# The maximum cosine distance from a re-encoded image to its original, as a fraction of the median
# distance from a training image to its nearest neighbor.
MAX_DUPLICATE_DISTANCE_RATIO = 0.2
NO_UNSEEN_IMAGES_MESSAGE = (
    "Every image that could be scored is a training image of this model or of its base model, "
    "or a near-duplicate of one; add other images, or pass them as --val."
)


@dataclass(frozen=True)
class ImageSet:
    """A set of images identified by content hash and, since format 4, by perceptual hash."""

    content_hashes: NDArray[np.int64] | None = None
    perceptual_hashes: PerceptualHashes | None = None

    def contains(self, content_hash: int, thumbnail: PixelArray) -> bool:
        if content_hash in self._content_hash_set:
            return True
        return self._hash_index is not None and self._hash_index.contains(thumbnail)

    def compute_membership_mask(
        self, content_hashes: NDArray[np.int64], thumbnails: PixelArray, groups: IndexArray
    ) -> NDArray[np.bool_]:
        """Return, for each image, whether it or one of its near-duplicates is in the set."""
        is_member = [*map(self.contains, content_hashes.tolist(), thumbnails)]
        return np.isin(groups, groups[is_member])

    def union(self, content_hashes: NDArray[np.int64], thumbnails: PixelArray) -> "ImageSet":
        """Return the union of this set and the images with `content_hashes` and `thumbnails`."""
        perceptual_hashes = compute_perceptual_hashes(thumbnails)
        if self.content_hashes is not None:
            content_hashes = np.concatenate([self.content_hashes, content_hashes])
        if self.perceptual_hashes is not None:
            perceptual_hashes = np.unique(
                np.concatenate([self.perceptual_hashes, perceptual_hashes]), axis=0
            )
        return ImageSet(np.unique(content_hashes), perceptual_hashes)

    @cached_property
    def _content_hash_set(self) -> set[int]:
        return set() if self.content_hashes is None else set(self.content_hashes.tolist())

    @cached_property
    def _hash_index(self) -> PerceptualHashIndex | None:
        return (
            None if self.perceptual_hashes is None else PerceptualHashIndex(self.perceptual_hashes)
        )


EMPTY_IMAGE_SET = ImageSet()


def get_backbone_images(metadata: ModelMetadata) -> ImageSet:
    """Return the images on which `train` updated the backbone's weights."""
    record = metadata.training_record
    if not record:
        return EMPTY_IMAGE_SET
    # Only a linear probe has OOD references. Without them, every layer was trained.
    if record.reference_content_hashes is not None:
        return ImageSet(record.backbone_content_hashes, record.backbone_perceptual_hashes)
    return ImageSet(record.content_hashes, record.perceptual_hashes)


class TrainingImageIndex:
    """The training images of a model, searchable by hash and by embedding similarity."""

    def __init__(self, metadata: ModelMetadata) -> None:
        self._metadata = metadata
        record = metadata.training_record
        self._image_sets = []
        if record:
            self._image_sets.append(ImageSet(record.content_hashes, record.perceptual_hashes))
            self._image_sets.append(
                ImageSet(record.backbone_content_hashes, record.backbone_perceptual_hashes)
            )
        self._similarity_threshold = np.inf
        if metadata.ood_detector and len(metadata.ood_detector.reference_embeddings) > 1:
            distances, _ = find_nearest_neighbors(
                torch.tensor(metadata.ood_detector.centered_references), 1
            )
            # For unit vectors, half the squared Euclidean distance is the cosine distance.
            median, first_percentile = np.quantile(distances.numpy() ** 2 / 2, [0.5, 0.01])
            # If distinct training images are within the threshold, similarity is not evidence.
            if first_percentile > MAX_DUPLICATE_DISTANCE_RATIO * median:
                self._similarity_threshold = float(1 - MAX_DUPLICATE_DISTANCE_RATIO * median)

    def contains(self, content_hash: int, crop: PixelArray, similarity: float | None) -> bool:
        """Return whether an image matches by content hash, perceptual hash or k-NN similarity."""
        pixels = create_thumbnail(crop)
        is_recorded = any(images.contains(content_hash, pixels) for images in self._image_sets)
        return is_recorded or (similarity or 0) >= self._similarity_threshold

    def find_nearest_images(
        self, embeddings: Mapping[Path, FloatArray], candidate_paths: Iterable[Path]
    ) -> dict[Path, Path]:
        """Map each key of `embeddings` to the nearest training image in `candidate_paths`."""
        ood_detector = self._metadata.ood_detector
        record = self._metadata.training_record
        if not (
            embeddings and ood_detector and record and record.reference_content_hashes is not None
        ):
            return {}
        paths_by_hash = {HashingReader().hash_file(path): path for path in candidate_paths}
        reference_paths = [
            paths_by_hash.get(content_hash)
            for content_hash in record.reference_content_hashes.tolist()
        ]
        indices = [index for index, path in enumerate(reference_paths) if path]
        available_paths = [*filter(None, reference_paths)]
        if not available_paths:
            return {}
        return {
            path: available_paths[ood_detector.compute_similarities(embedding)[indices].argmax()]
            for path, embedding in embeddings.items()
        }
