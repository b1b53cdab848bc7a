"""A Mixer's data set, decoded once into a memory-mapped file."""

import hashlib
import logging
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from app.datasets import duplicates
from app.datasets.splits import check_class_sizes
from app.datasets.training_images import EMPTY_IMAGE_SET, NO_UNSEEN_IMAGES_MESSAGE, ImageSet
from app.errors import UsageError
from app.pipeline.bulk import HashingReader, decode_files
from app.telemetry.progress import Progress
from app.training.class_weights import compute_class_balanced_weights
from app.training.data_loading import ImageSignature, TrainingSplits, load_labelled_images
from app.training.mixer.mirroring import find_mirrored_classes
from models.preprocessing import Preprocessing
from models.training_record import TrainingRecord, compute_content_hash
from models.type_aliases import IndexArray, PixelArray

logger = logging.getLogger("mixserve")

VALIDATION_FRACTION = 0.1
MAX_VALIDATION_IMAGES = 2000


@dataclass(frozen=True)
class MixerDataset:
    class_names: list[str]
    pixels: PixelArray
    targets: IndexArray
    paths: list[Path]
    training_indices: IndexArray
    # The images that select the epoch and the threshold. Empty if every class is too small.
    selection_indices: IndexArray
    # The images for the reported score, which influence neither weights nor hyperparameters.
    validation_indices: IndexArray
    # For each image, the index of the first image in its group of near-duplicates.
    groups: IndexArray
    # Changes with any image or label, so that a run is never resumed on different data.
    content_hash: str
    record: TrainingRecord
    # Two classes that are mirror images of each other, if there are any.
    mirrored_classes: tuple[int, int] | None

    def iterate_batches(
        self, indices: IndexArray, batch_size: int, device: torch.device
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the pixels and targets of the images at `indices`, on `device`."""
        for offset in range(0, len(indices), batch_size):
            batch_indices = indices[offset : offset + batch_size]
            pixels = torch.from_numpy(self.pixels[batch_indices]).to(device)
            targets = torch.from_numpy(self.targets[batch_indices]).to(device)
            yield pixels, targets

    def sample_balanced_indices(self, generator: np.random.Generator) -> IndexArray:
        """Return the training indices, class-balanced by systematic resampling."""
        targets = self.targets[self.training_indices]
        # The weights have a mean of 1. Each is the expected number of repeats of its image.
        class_total = Fraction(len(targets), len(np.unique(targets)))
        unit_weights = torch.ones(len(targets), dtype=torch.float64)
        weights = compute_class_balanced_weights(
            torch.from_numpy(targets), unit_weights, class_total
        )
        cumulative_counts = np.floor(weights.numpy().cumsum() + generator.random())
        return np.repeat(
            self.training_indices, np.diff(cumulative_counts, prepend=0).astype(np.int64)
        )


def load_dataset(
    splits: TrainingSplits,
    class_ids: Sequence[str],
    preprocessing: Preprocessing,
    scratch_directory: Path,
    seed: int,
    seen_images: ImageSet = EMPTY_IMAGE_SET,
) -> MixerDataset:
    """Decode the images to a file in `scratch_directory`, and split them.

    `seen_images` trained the initial weights, so they are never scored.
    """
    class_names = list(class_ids)
    digest = hashlib.sha256(repr(class_names).encode())
    with tempfile.TemporaryFile(dir=scratch_directory) as pixel_file:

        def store_crop(crop: PixelArray) -> None:
            pixel_file.write(crop.data)
            digest.update(crop.data)

        images = load_labelled_images(
            splits,
            class_names,
            lambda paths: _decode_images(paths, preprocessing, store_crop),
            order="class",
        )
        pixel_file.flush()
        shape = (len(images.paths), preprocessing.height, preprocessing.width, 3)
        pixels = np.memmap(pixel_file, np.uint8, "r", shape=shape)
    targets = np.asarray(images.targets, np.int64)
    content_hashes = images.content_hashes
    groups = images.find_duplicate_groups()
    is_seen = seen_images.compute_membership_mask(content_hashes, images.thumbnails, groups)
    ranks = _rank_groups(content_hashes, groups, seed)
    _, validation_split = splits
    if validation_split and validation_split.classes:
        is_validation = images.is_validation
        _check_split(targets, class_names, is_validation)
    else:
        class_counts = np.bincount(targets, minlength=len(class_names))
        check_class_sizes(dict(zip(class_names, class_counts, strict=True)))
        is_validation = _select_holdout(targets, ranks, np.ones(len(targets), bool), ~is_seen)
    is_selection = _select_holdout(targets, ranks, ~is_validation, ~is_validation)
    digest.update(targets.tobytes() + is_validation.tobytes() + is_selection.tobytes())
    training_indices = np.flatnonzero(~is_validation & ~is_selection)
    used_indices = np.flatnonzero(~is_validation)
    validation_indices = duplicates.drop_leaked_indices(
        np.flatnonzero(is_validation & ~is_seen), used_indices, groups, targets
    )
    if not len(validation_indices):
        raise UsageError(NO_UNSEEN_IMAGES_MESSAGE)
    used_images = seen_images.union(content_hashes[used_indices], images.thumbnails[used_indices])
    assert used_images.content_hashes is not None
    return MixerDataset(
        class_names,
        pixels,
        targets,
        images.paths,
        training_indices,
        duplicates.deduplicate_indices(np.flatnonzero(is_selection), groups, targets),
        validation_indices,
        groups,
        digest.hexdigest(),
        TrainingRecord(used_images.content_hashes, perceptual_hashes=used_images.perceptual_hashes),
        find_mirrored_classes(images.thumbnails, targets),
    )


def _decode_images(
    paths: list[Path], preprocessing: Preprocessing, store_crop: Callable[[PixelArray], None]
) -> list[ImageSignature | None]:
    """Pass each readable image to `store_crop`, and return the result of an `ImageReader`."""
    content_hashes = HashingReader()
    signatures: list[ImageSignature | None] = [None] * len(paths)
    with (
        Progress("Reading", len(paths)) as progress,
        closing(decode_files(paths, preprocessing, content_hashes.read_file)) as results,
    ):
        for index, result in enumerate(results):
            for path, crop in progress.skip_errors([result]):
                store_crop(crop.pixels)
                thumbnail = duplicates.create_thumbnail(crop.pixels)
                signatures[index] = ImageSignature(content_hashes[path], thumbnail)
    return signatures


def _check_split(
    targets: IndexArray, class_names: list[str], is_validation: NDArray[np.bool_]
) -> None:
    def list_absent_classes(mask: NDArray[np.bool_]) -> list[str]:
        missing_targets = np.setdiff1d(range(len(class_names)), targets[mask])
        return [class_names[target] for target in missing_targets]

    if untrained_classes := list_absent_classes(~is_validation):
        raise UsageError(
            f"Class {untrained_classes[0]} has no readable training image. Add images for it."
        )
    if not is_validation.any():
        raise UsageError("No validation image could be read. The errors are logged above.")
    if unscored_classes := list_absent_classes(is_validation):
        logger.info(
            "Classes with no validation image, so no score: %s, such as %s",
            len(unscored_classes),
            unscored_classes[0],
        )


def _rank_groups(content_hashes: IndexArray, groups: IndexArray, seed: int) -> IndexArray:
    """Order the groups by a seeded hash of their content, and return each image's group's rank.

    Adding images therefore leaves most of a split unchanged.
    """
    keys = np.array([compute_content_hash(f"{seed} {value}".encode()) for value in content_hashes])
    group_keys = keys.copy()
    np.minimum.at(group_keys, groups, keys)
    # Hash again, since the minimum would rank large groups first.
    keys = np.array([compute_content_hash(key.tobytes()) for key in group_keys[groups]])
    return np.unique(keys, return_inverse=True)[1]


def _select_holdout(
    targets: IndexArray,
    ranks: IndexArray,
    is_available: NDArray[np.bool_],
    is_eligible: NDArray[np.bool_],
) -> NDArray[np.bool_]:
    """Return the mask of a stratified holdout set.

    It has the same fraction of each class's available groups, taken from the eligible ones.
    """
    fraction = min(VALIDATION_FRACTION, MAX_VALIDATION_IMAGES / len(np.unique(ranks[is_available])))
    is_holdout = np.zeros(len(targets), bool)
    for target in np.unique(targets):
        is_member = is_available & (targets == target)
        group_count = len(np.unique(ranks[is_member]))
        holdout_count = min(max(1, round(fraction * group_count)), group_count - 1)
        holdout_ranks = np.unique(ranks[is_member & is_eligible])[:holdout_count]
        is_holdout |= is_member & np.isin(ranks, holdout_ranks)
    return is_holdout
