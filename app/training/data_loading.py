"""Load the labelled images of a data set's splits, for a linear probe or for a Mixer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from app.datasets import duplicates
from app.datasets.splits import Split
from app.errors import UsageError
from app.training.linear_probe import Targets, compute_label_set_ids
from models.type_aliases import IndexArray, PixelArray

# The training split, and the validation split if there is one.
TrainingSplits = tuple[Split, Split | None]
# The order within a split: by path, or by class index and then as the split lists the images.
ImageOrder = Literal["path", "class"]


class ImageSignature(NamedTuple):
    """The data that identifies an image's exact copies and near-duplicates."""

    content_hash: int
    thumbnail: PixelArray


# Returns one item for each path, in order: None if the file is unreadable. It stores its own output
# (an embedding or a crop) for each readable path, so that the output aligns with `LabelledImages`.
ImageReader = Callable[[list[Path]], Sequence[ImageSignature | None]]


class _Sample(NamedTuple):
    path: Path
    class_indices: list[int]
    is_validation: bool


@dataclass(frozen=True)
class LabelledImages:
    """The readable images of both splits, as parallel arrays. Training images come first."""

    paths: list[Path]
    content_hashes: NDArray[np.int64]
    thumbnails: PixelArray
    targets: Targets
    is_validation: NDArray[np.bool_]

    def find_duplicate_groups(self, embeddings: Tensor | None = None) -> IndexArray:
        """Log the near-duplicates, and return the index of the first image in each image's group.

        More near-duplicates are detected with `embeddings` than from the thumbnails alone.
        """
        label_set_ids = compute_label_set_ids(self.targets)
        groups = duplicates.group_near_duplicates(
            self.paths, self.thumbnails, label_set_ids, embeddings
        )
        duplicates.log_near_duplicates(groups, label_set_ids, self.paths)
        return groups


def load_labelled_images(
    splits: TrainingSplits,
    class_ids: Sequence[str],
    read_images: ImageReader,
    *,
    order: ImageOrder,
    is_multi_label: bool = False,
) -> LabelledImages:
    """Read the images of `splits` with `read_images`, and drop the unreadable ones.

    A target is an index into `class_ids`, or a multi-hot row if `is_multi_label`.
    """
    listed_samples = _list_samples(splits, class_ids, order, is_multi_label)
    results = read_images([sample.path for sample in listed_samples])
    samples = [sample for sample, result in zip(listed_samples, results, strict=True) if result]
    signatures = [result for result in results if result]
    if not samples:
        raise UsageError(
            f"No image could be read, of {len(listed_samples):,} files. "
            "The errors are logged above."
        )
    if is_multi_label:
        all_classes = range(len(class_ids))
        targets = np.array([np.isin(all_classes, sample.class_indices) for sample in samples])
    else:
        targets = np.array([sample.class_indices[0] for sample in samples])
    return LabelledImages(
        [sample.path for sample in samples],
        np.array([signature.content_hash for signature in signatures]),
        np.stack([signature.thumbnail for signature in signatures]),
        targets,
        np.array([sample.is_validation for sample in samples]),
    )


def _list_samples(
    splits: TrainingSplits, class_ids: Sequence[str], order: ImageOrder, is_multi_label: bool
) -> list[_Sample]:
    index_by_id = {class_id: index for index, class_id in enumerate(class_ids)}
    samples: list[_Sample] = []
    for split, is_validation in zip(splits, (False, True), strict=True):
        if split is None:
            continue
        split_samples = [
            _Sample(path, [index_by_id[class_id] for class_id in image_classes], is_validation)
            for path, image_classes in split.get_labels_by_path(is_multi_label).items()
        ]
        if order == "path":
            samples += sorted(split_samples, key=lambda sample: sample.path)
        else:
            samples += sorted(split_samples, key=lambda sample: sample.class_indices)
    return samples
