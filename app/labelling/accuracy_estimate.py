"""Estimate the linear probe's accuracy on the randomly sampled validation images."""

from dataclasses import dataclass

import numpy as np

from app.datasets.duplicates import deduplicate_indices, group_near_duplicates
from app.evaluation.confusion import compute_wilson_interval
from app.labelling.active_learning import LearnerSnapshot
from app.labelling.image_pool import ImagePool
from app.training.linear_probe import compute_label_set_ids


@dataclass(frozen=True)
class AccuracyEstimate:
    """Top-1 accuracy and its 95% Wilson interval. The page reads these fields by name."""

    image_count: int
    accuracy: float
    confidence_interval: list[float]


def estimate_accuracy(pool: ImagePool, snapshot: LearnerSnapshot) -> AccuracyEstimate | None:
    """Score the validation images that are not near-duplicates of another labelled image."""
    indices, targets, is_validation = snapshot.labelled
    if not (snapshot.probe and is_validation.any()):
        return None
    paths = [pool.paths[index] for index in indices]
    label_set_ids = compute_label_set_ids(targets)
    groups = group_near_duplicates(
        paths, pool.thumbnails[indices], label_set_ids, pool.embeddings[indices]
    )
    has_training_duplicate = np.isin(groups, groups[~is_validation])
    scored_indices = deduplicate_indices(
        np.flatnonzero(~has_training_duplicate), groups, label_set_ids
    )
    image_count = len(scored_indices)
    if not image_count:
        return None
    predictions = (
        snapshot.probe.compute_logits(pool.embeddings[indices[scored_indices]]).argmax(1).numpy()
    )
    if snapshot.is_multi_label:
        correct_count = int(targets[scored_indices, predictions].sum())
    else:
        correct_count = int((targets[scored_indices] == predictions).sum())
    confidence_interval = compute_wilson_interval(correct_count, image_count)
    return AccuracyEstimate(image_count, correct_count / image_count, confidence_interval)
