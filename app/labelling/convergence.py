"""The stopping criterion for active learning: stabilizing predictions."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from app.labelling.active_learning import (
    QUERIES_PER_ROUND,
    LearnerSnapshot,
    fit_probe_on_subset,
    predict_no_class,
)
from app.labelling.image_pool import ImagePool
from app.training.linear_probe import LinearProbe

# The accuracy gain from new labels is bounded by the fraction of predictions that they change.
CONVERGENCE_THRESHOLD = 0.02
# The ratio of successive checkpoints' label counts. Two checkpoints back has a third fewer labels.
CHECKPOINT_RATIO = 1.22


@dataclass(frozen=True)
class ConvergenceTrend:
    """The difference between two checkpoints. The page reads these fields by name."""

    added_label_count: int
    changed_fraction: float
    is_converged: bool


class ConvergenceTracker:
    """Compares linear probes fitted at fixed counts of training labels, in annotation order.

    The first converged checkpoint is final, so that later labels cannot reverse the result.
    """

    def __init__(self, pool: ImagePool) -> None:
        self._pool = pool
        # Keyed by the classes and the labels that the probe was fitted to.
        self._probe_cache: dict[object, LinearProbe | None] = {}
        # The cache key, label count and trend of the first converged checkpoint.
        self._converged_checkpoint: tuple[object, int, ConvergenceTrend] | None = None

    def compute_trend(self, snapshot: LearnerSnapshot) -> ConvergenceTrend | None:
        training_count = int((~snapshot.labelled.is_validation).sum())
        label_counts = [*_generate_checkpoints(training_count)]
        keys = {count: self._get_cache_key(snapshot, count) for count in label_counts}
        if self._converged_checkpoint:
            converged_key, converged_count, converged_trend = self._converged_checkpoint
            if keys.get(converged_count) == converged_key:
                return converged_trend
        self._probe_cache = {
            key: probe for key, probe in self._probe_cache.items() if key in keys.values()
        }
        embeddings = self._pool.embeddings[self._get_stop_set_indices(snapshot)]
        trend = None
        for earlier_count, later_count in zip(label_counts, label_counts[2:], strict=False):
            earlier_probe = self._fit_probe(snapshot, earlier_count, keys[earlier_count])
            later_probe = self._fit_probe(snapshot, later_count, keys[later_count])
            if not (earlier_probe and later_probe):
                continue
            earlier_predictions = earlier_probe.compute_logits(embeddings).argmax(1)
            later_predictions = later_probe.compute_logits(embeddings).argmax(1)
            changed_fraction = float((earlier_predictions != later_predictions).float().mean())
            is_converged = changed_fraction < CONVERGENCE_THRESHOLD
            trend = ConvergenceTrend(later_count - earlier_count, changed_fraction, is_converged)
            if is_converged:
                self._converged_checkpoint = keys[later_count], later_count, trend
                break
        return trend

    def _get_cache_key(self, snapshot: LearnerSnapshot, label_count: int) -> object:
        indices, targets, is_validation = snapshot.labelled
        training_indices = indices[~is_validation][:label_count]
        training_targets = targets[~is_validation][:label_count]
        return snapshot.state.classes, training_indices.tobytes(), training_targets.tobytes()

    def _fit_probe(
        self, snapshot: LearnerSnapshot, label_count: int, cache_key: object
    ) -> LinearProbe | None:
        if cache_key not in self._probe_cache:
            subset_indices = np.flatnonzero(~snapshot.labelled.is_validation)[:label_count]
            class_count = len(snapshot.state.classes)
            self._probe_cache[cache_key] = fit_probe_on_subset(
                self._pool,
                snapshot.labelled,
                subset_indices,
                class_count,
                snapshot.zero_shot_weights,
            )
        return self._probe_cache[cache_key]

    def _get_stop_set_indices(self, snapshot: LearnerSnapshot) -> list[int]:
        """Return the labelled images, and the unannotated ones predicted to have a class."""
        pool = self._pool
        is_unannotated = pool.is_embedded.copy()
        is_unannotated[pool.get_indices(snapshot.state.annotations)] = False
        unannotated_indices = np.flatnonzero(is_unannotated)
        has_class = ~predict_no_class(pool, snapshot, unannotated_indices).numpy()
        return [*snapshot.labelled.indices.tolist(), *unannotated_indices[has_class].tolist()]


def _generate_checkpoints(max_label_count: int) -> Iterator[int]:
    label_count = 2 * QUERIES_PER_ROUND
    while label_count <= max_label_count:
        yield label_count
        label_count = round(label_count * CHECKPOINT_RATIO)
