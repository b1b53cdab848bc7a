"""Train a linear probe on a frozen backbone's embeddings of labelled images."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from app.datasets import duplicates
from app.datasets.perceptual_hash import compute_perceptual_hashes
from app.datasets.splits import check_class_sizes
from app.datasets.training_images import (
    EMPTY_IMAGE_SET,
    NO_UNSEEN_IMAGES_MESSAGE,
    ImageSet,
    get_backbone_images,
)
from app.errors import UsageError
from app.evaluation.metrics import MetricsAccumulator
from app.settings import DeviceSettings
from app.telemetry.progress import Progress, format_truncated_list
from app.training.data_loading import (
    ImageSignature,
    LabelledImages,
    TrainingSplits,
    load_labelled_images,
)
from app.training.embeddings import Embedder
from app.training.linear_probe import LinearProbe, Targets, compute_label_set_ids, fit_linear_probe
from app.training.ood import compute_in_distribution_mask, fit_ood_detector
from app.training.result import TrainingResult
from models.labels import Labels
from models.model import Model
from models.network import Network
from models.ood import OOD_DETECTOR_FILE, OodDetector
from models.training_record import TrainingRecord
from models.type_aliases import IndexArray

logger = logging.getLogger("mixserve")

# Up to this many elements in the embeddings, a solver step is too short to parallelize.
MAX_SINGLE_THREAD_ELEMENTS = 5_000_000


@dataclass(frozen=True)
class EmbeddedDataset(LabelledImages):
    """The readable images and their embeddings."""

    embeddings: Tensor

    def select_subset(self, indices: IndexArray) -> Self:
        arrays = {name: value[indices] for name, value in vars(self).items() if name != "paths"}
        return replace(self, paths=[self.paths[index] for index in indices], **arrays)


@dataclass(frozen=True)
class ProbeFitResult:
    probe: LinearProbe
    ood_detector: OodDetector
    record: TrainingRecord
    # From the out-of-fold predictions for the training images.
    out_of_fold_metrics: MetricsAccumulator
    # None if there is no validation image to score.
    validation_metrics: MetricsAccumulator | None


def train_linear_probe(
    model: Model,
    dataset: EmbeddedDataset,
    labels: Labels,
    zero_shot_weights: Tensor | None,
    seed: int,
) -> TrainingResult:
    """Fit a linear probe to `dataset`, and install it as the head of `model`."""
    network = model.network
    metadata = model.metadata
    assert isinstance(network, Network) and model.serializer
    if metadata.training_record:
        _log_missing_images(metadata.training_record, dataset, metadata.name)
    with limit_torch_threads(dataset.embeddings):
        fit = fit_and_score_probe(
            dataset,
            labels.names,
            seed,
            zero_shot_weights,
            metadata.is_image_encoder,
            get_backbone_images(metadata),
        )
    network.set_head_parameters(fit.probe.weight, fit.probe.bias)
    files = model.serializer(labels, metadata.preprocessing)
    files[OOD_DETECTOR_FILE] = fit.ood_detector.to_bytes()
    config: dict[str, object] = {"familiarity": OOD_DETECTOR_FILE}
    if white_level := metadata.preprocessing.white_level:
        config["white_level"] = white_level
    if dataset.targets.ndim == 2:
        config["problem_type"] = "multi_label_classification"
    return TrainingResult(
        files, config, fit.record, fit.out_of_fold_metrics, fit.validation_metrics
    )


@contextmanager
def limit_torch_threads(embeddings: Tensor) -> Iterator[None]:
    """Use one torch thread if `embeddings` is small: on a busy machine, threads spin-wait."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(thread_count if embeddings.numel() > MAX_SINGLE_THREAD_ELEMENTS else 1)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)


def embed_dataset(
    model: Model,
    splits: TrainingSplits,
    class_ids: Sequence[str],
    is_multi_label: bool,
    settings: DeviceSettings,
) -> EmbeddedDataset:
    """Embed every readable image of `splits`. `class_ids` defines the class indices."""
    embeddings: list[NDArray[np.float32]] = []

    def embed_images(paths: list[Path]) -> list[ImageSignature | None]:
        unique_paths = [*dict.fromkeys(paths)]
        with (
            Embedder(model, settings) as embedder,
            Progress("Embedding", len(unique_paths)) as progress,
        ):
            image_by_path = dict(progress.skip_errors(embedder.embed_files(unique_paths)))
        miss_count = embedder.cache_miss_count
        hit_count = len(unique_paths) - miss_count
        logger.info(f"Embedded {miss_count:,} images; {hit_count:,} were cached")
        results = [image_by_path.get(path) for path in paths]
        embeddings.extend(image.embedding for image in results if image)
        return [
            ImageSignature(image.content_hash, image.thumbnail) if image else None
            for image in results
        ]

    images = load_labelled_images(
        splits, class_ids, embed_images, order="path", is_multi_label=is_multi_label
    )
    return EmbeddedDataset(**vars(images), embeddings=torch.from_numpy(np.array(embeddings)))


def fit_and_score_probe(
    dataset: EmbeddedDataset,
    class_names: Sequence[str],
    seed: int,
    zero_shot_weights: Tensor | None = None,
    is_centered: bool = False,
    backbone_images: ImageSet = EMPTY_IMAGE_SET,
) -> ProbeFitResult:
    """Fit a linear probe and an OOD detector, and score both out of fold and on validation images.

    `is_centered` is passed to `fit_ood_detector`. `backbone_images` are never scored.
    """
    embeddings = dataset.embeddings
    targets = dataset.targets
    is_multi_label = targets.ndim == 2
    label_set_ids = compute_label_set_ids(targets)
    training_indices = np.flatnonzero(~dataset.is_validation)
    training_targets = targets[training_indices]
    _check_class_counts(training_targets, class_names, zero_shot_weights is not None)
    groups = dataset.find_duplicate_groups(embeddings)
    training_groups = groups[training_indices]
    if len(np.unique(training_groups)) < 2:
        raise UsageError(
            f"All {len(training_indices):,} training images are near-duplicates of one image. "
            "Add distinct images for each class."
        )

    training_embeddings = embeddings[training_indices]
    probe = fit_linear_probe(
        training_embeddings,
        training_targets,
        training_groups,
        len(class_names),
        seed,
        zero_shot_weights,
    )
    if zero_shot_weights is not None:
        if probe.uses_zero_shot_weights:
            logger.info("Using the zero-shot weights of the class names, which improve the fit")
        else:
            logger.info("Not using the zero-shot weights of the class names: no improvement")
    ood_detector, reference_indices = fit_ood_detector(
        training_embeddings, label_set_ids[training_indices], training_groups, seed, is_centered
    )
    logits = probe.compute_logits(embeddings)
    logits[training_indices] = probe.out_of_fold_logits
    is_inlier = compute_in_distribution_mask(
        ood_detector, training_groups[reference_indices], embeddings, groups
    )

    def compute_metrics(indices: IndexArray) -> MetricsAccumulator:
        metrics = MetricsAccumulator(
            class_names, "sigmoid" if is_multi_label else "softmax", is_multi_label
        )
        for index in indices:
            target = targets[index]
            ground_truth = np.flatnonzero(target).tolist() if is_multi_label else [int(target)]
            path = dataset.paths[index]
            metrics.add_prediction(
                path, ground_truth, logits[index].numpy(), bool(is_inlier[index])
            )
        return metrics

    is_seen = backbone_images.compute_membership_mask(
        dataset.content_hashes, dataset.thumbnails, groups
    )
    if is_seen.any():
        logger.info(f"Not scored, since they trained the backbone: {is_seen.sum():,} images")
    validation_indices = duplicates.drop_leaked_indices(
        np.flatnonzero(dataset.is_validation & ~is_seen), training_indices, groups, label_set_ids
    )
    out_of_fold_indices = duplicates.deduplicate_indices(
        training_indices[~is_seen[training_indices]], groups, label_set_ids
    )
    if not (len(validation_indices) or len(out_of_fold_indices)):
        raise UsageError(NO_UNSEEN_IMAGES_MESSAGE)
    content_hashes = dataset.content_hashes[training_indices]
    record = TrainingRecord(
        content_hashes=np.unique(content_hashes),
        reference_content_hashes=content_hashes[reference_indices],
        zero_shot_weights=None if zero_shot_weights is None else zero_shot_weights.numpy(),
        perceptual_hashes=compute_perceptual_hashes(dataset.thumbnails[training_indices]),
        backbone_content_hashes=backbone_images.content_hashes,
        backbone_perceptual_hashes=backbone_images.perceptual_hashes,
    )
    validation_metrics = compute_metrics(validation_indices) if len(validation_indices) else None
    out_of_fold_metrics = compute_metrics(out_of_fold_indices)
    return ProbeFitResult(probe, ood_detector, record, out_of_fold_metrics, validation_metrics)


def _check_class_counts(
    targets: Targets, class_names: Sequence[str], has_zero_shot_weights: bool
) -> None:
    is_multi_label = targets.ndim == 2
    counts = targets.sum(0) if is_multi_label else np.bincount(targets, minlength=len(class_names))
    if not has_zero_shot_weights:
        check_class_sizes(dict(zip(class_names, counts, strict=True)))
        return
    empty_classes = [name for name, count in zip(class_names, counts, strict=True) if not count]
    if not empty_classes:
        return
    if is_multi_label:
        raise UsageError(
            f"Class {empty_classes[0]} has no readable training image. Add images for it."
        )
    logger.info(
        "Zero-shot only, with no training image to evaluate them on: %s",
        format_truncated_list(empty_classes),
    )


def _log_missing_images(record: TrainingRecord, dataset: EmbeddedDataset, model_name: str) -> None:
    missing_count = int((~np.isin(record.content_hashes, dataset.content_hashes)).sum())
    if missing_count:
        previous_count = len(record.content_hashes)
        logger.info(
            f"{missing_count:,} of the {previous_count:,} training images of {model_name} are "
            "not in this data set. The linear probe is trained only on this data set, so add them "
            "if their labels are still valid."
        )
