"""Pool-based active learning: fit a linear probe, and select the most informative images."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from app.labelling.annotation_store import AnnotationState
from app.labelling.image_pool import ImagePool
from app.training.linear_probe import LinearProbe, Targets, fit_linear_probe
from app.training.probe_training import limit_torch_threads
from models.preprocessing import Activation
from models.type_aliases import IndexArray

# The number of training images that a round queries.
QUERIES_PER_ROUND = 13
# A round adds this many random validation images until TARGET_VALIDATION_COUNT are labelled.
VALIDATION_IMAGES_PER_ROUND = 3
TARGET_VALIDATION_COUNT = 200
# Queries are selected from this many images with the smallest margins.
MAX_CANDIDATES = 400
# Cross-validation requires at least this many labels.
MIN_TRAINING_LABELS = 4
# A label is a probable label error if its out-of-fold probability is below this.
LABEL_ERROR_THRESHOLD = 0.03
MAX_REVIEWS_PER_ROUND = 2


class LabelledSet(NamedTuple):
    """The embedded images that have at least one class, in annotation order."""

    indices: IndexArray
    targets: Targets
    is_validation: NDArray[np.bool_]


@dataclass(frozen=True)
class LearnerSnapshot:
    """One revision of the annotations, and the linear probe fitted to it."""

    state: AnnotationState
    labelled: LabelledSet
    # None unless the backbone has a text encoder.
    zero_shot_weights: Tensor | None
    # None while there are neither enough labels nor zero-shot weights.
    probe: LinearProbe | None

    @property
    def is_multi_label(self) -> bool:
        return self.labelled.targets.ndim == 2

    @property
    def activation(self) -> Activation:
        return "sigmoid" if self.is_multi_label else "softmax"

    def compute_out_of_fold_logits(self, pool: ImagePool, indices: IndexArray) -> Tensor:
        """Return the logits at `indices`, each from a probe not fitted to that image's label."""
        assert self.probe
        logits = self.probe.compute_logits(pool.embeddings)
        if len(self.probe.out_of_fold_logits):
            training_indices = self.labelled.indices[~self.labelled.is_validation]
            logits[training_indices] = self.probe.out_of_fold_logits
        return logits[indices]


def build_snapshot(
    pool: ImagePool, state: AnnotationState, zero_shot_weights: Tensor | None
) -> LearnerSnapshot:
    labelled = _build_labelled_set(pool, state)
    training_indices = np.flatnonzero(~labelled.is_validation)
    probe = fit_probe_on_subset(
        pool, labelled, training_indices, len(state.classes), zero_shot_weights
    )
    return LearnerSnapshot(state, labelled, zero_shot_weights, probe)


def _build_labelled_set(pool: ImagePool, state: AnnotationState) -> LabelledSet:
    index_by_class = {name: index for index, name in enumerate(state.classes)}
    image_indices: list[int] = []
    label_lists: list[list[int]] = []
    is_validation: list[bool] = []
    for path, annotation in state.annotations.items():
        image_index = pool.index_by_path.get(path)
        if annotation.labels and image_index is not None and pool.is_embedded[image_index]:
            image_indices.append(image_index)
            label_lists.append([index_by_class[name] for name in annotation.labels])
            is_validation.append(annotation.is_validation)
    targets: Targets = np.array([labels[0] for labels in label_lists], np.int64)
    if any(len(labels) > 1 for labels in label_lists):
        targets = np.array([np.isin(range(len(index_by_class)), labels) for labels in label_lists])
    return LabelledSet(np.array(image_indices, np.int64), targets, np.array(is_validation, bool))


def fit_probe_on_subset(
    pool: ImagePool,
    labelled: LabelledSet,
    subset_indices: IndexArray,
    class_count: int,
    zero_shot_weights: Tensor | None,
) -> LinearProbe | None:
    """Fit a linear probe to the entries of `labelled` at `subset_indices`.

    With too few labels, return the zero-shot classifier, or None without `zero_shot_weights`.
    """
    targets = labelled.targets[subset_indices]
    if len(subset_indices) < MIN_TRAINING_LABELS or len(np.unique(targets, axis=0)) < 2:
        if zero_shot_weights is None:
            return None
        return LinearProbe(zero_shot_weights, torch.zeros(class_count), torch.empty(0), True)
    embeddings = pool.embeddings[labelled.indices[subset_indices]]
    groups = np.arange(len(subset_indices))
    with limit_torch_threads(embeddings):
        return fit_linear_probe(embeddings, targets, groups, class_count, 0, zero_shot_weights)


def select_round_images(pool: ImagePool, snapshot: LearnerSnapshot) -> list[int]:
    """Return the pool indices to label next: the queries, then random validation images."""
    is_unannotated = pool.is_embedded.copy()
    is_unannotated[pool.get_indices(snapshot.state.annotations)] = False
    validation_indices = np.flatnonzero(is_unannotated & pool.is_validation)
    training_indices = np.flatnonzero(is_unannotated & ~pool.is_validation)
    query_indices = _select_queries(pool, snapshot, training_indices)
    if not query_indices:
        validation_count = QUERIES_PER_ROUND + VALIDATION_IMAGES_PER_ROUND
    elif snapshot.labelled.is_validation.sum() >= TARGET_VALIDATION_COUNT:
        validation_count = 0
    else:
        validation_count = VALIDATION_IMAGES_PER_ROUND
    return [*query_indices, *validation_indices[:validation_count].tolist()]


def _select_queries(pool: ImagePool, snapshot: LearnerSnapshot, indices: IndexArray) -> list[int]:
    """Select from `indices` by margin sampling, then by greedy weighted facility location.

    Each query represents many uncertain images that no labelled image covers yet. Margin sampling
    alone often selects redundant images or outliers, which are uninformative in early rounds.
    """
    if len(indices) <= QUERIES_PER_ROUND:
        return list(indices.tolist())
    training_indices = snapshot.labelled.indices[~snapshot.labelled.is_validation]
    weights = torch.ones(min(len(indices), MAX_CANDIDATES))
    if snapshot.probe and len(training_indices) and len(snapshot.state.classes) > 1:
        logits = snapshot.compute_out_of_fold_logits(pool, indices)
        margins = (
            logits.abs().amin(1) if snapshot.is_multi_label else -logits.topk(2).values.diff()[:, 0]
        )
        # Images of no class have small margins too, but are uninformative.
        margins[predict_no_class(pool, snapshot, indices)] = torch.inf
        indices = indices[margins.argsort(stable=True).numpy()]
        weights = torch.linspace(1, 0, len(weights))
    indices = indices[:MAX_CANDIDATES]
    center = functional.normalize(pool.embeddings[indices]).mean(0)
    similarities = compute_similarities(pool, indices, indices, center)
    coverage = torch.zeros(len(indices))
    if len(training_indices):
        coverage = (
            compute_similarities(pool, indices, training_indices, center).amax(1).clamp_min(0)
        )
    selected: list[int] = []
    while len(selected) < QUERIES_PER_ROUND:
        gains = (similarities - coverage).clamp_min(0) @ weights
        gains[selected] = -1
        selected.append(int(gains.argmax()))
        coverage = coverage.maximum(similarities[selected[-1]])
    return list(indices[selected].tolist())


def predict_no_class(pool: ImagePool, snapshot: LearnerSnapshot, indices: IndexArray) -> Tensor:
    """Return a mask of the images whose nearest labelled neighbor is labelled "none of these"."""
    annotations = snapshot.state.annotations
    no_class_paths = [path for path, annotation in annotations.items() if annotation.labels == ()]
    no_class_indices = [
        index for index in pool.get_indices(no_class_paths) if pool.is_embedded[index]
    ]
    if not no_class_indices or len(snapshot.labelled.indices) < QUERIES_PER_ROUND:
        return torch.zeros(len(indices), dtype=torch.bool)
    no_class_similarity = compute_similarities(pool, indices, no_class_indices).amax(1)
    class_similarity = compute_similarities(pool, indices, snapshot.labelled.indices).amax(1)
    return no_class_similarity > class_similarity


def compute_similarities(
    pool: ImagePool,
    row_indices: IndexArray | list[int],
    column_indices: IndexArray | list[int],
    center: Tensor | float = 0,
) -> Tensor:
    """Return the cosine similarity matrix of the normalized embeddings, less `center`."""
    row_vectors, column_vectors = (
        functional.normalize(functional.normalize(pool.embeddings[indices]) - center)
        for indices in (row_indices, column_indices)
    )
    return row_vectors @ column_vectors.T


def select_labels_to_review(pool: ImagePool, snapshot: LearnerSnapshot) -> list[int]:
    """Return the pool indices of the most probable label errors that are not yet reviewed."""
    indices, targets, _ = snapshot.labelled
    if not snapshot.probe or not len(snapshot.probe.out_of_fold_logits):
        return []
    logits = snapshot.compute_out_of_fold_logits(pool, indices)
    target_tensor = torch.from_numpy(targets)
    if snapshot.is_multi_label:
        label_probabilities = torch.where(target_tensor, logits, -logits).amin(1).sigmoid()
    else:
        label_probabilities = logits.softmax(1).gather(1, target_tensor[:, None])[:, 0]
    # Exclude the latest round, which the user has only just labelled.
    round_size = QUERIES_PER_ROUND + VALIDATION_IMAGES_PER_ROUND
    error_indices = [
        int(indices[label_index])
        for label_index in label_probabilities[:-round_size].argsort()
        if label_probabilities[label_index] < LABEL_ERROR_THRESHOLD
    ]
    unreviewed_indices = [
        index for index in error_indices if not snapshot.state.annotations[pool.paths[index]].note
    ]
    return unreviewed_indices[:MAX_REVIEWS_PER_ROUND]
