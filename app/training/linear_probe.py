"""Fit a linear probe to embeddings. Cross-validation selects its hyperparameters and scores it."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from app.telemetry.progress import Progress
from app.training.lda import LinearDiscriminantAnalysis
from app.training.logistic_regression import LogisticRegression, compute_cross_entropy
from models.type_aliases import IndexArray

# With few images, a fit on 4/5 of them is markedly worse than the final fit, so use more folds.
MIN_FOLDS = 5
MAX_FOLDS = 20
# Between those limits, the fold count times the image count is at most this.
FOLD_IMAGE_BUDGET = 5000
# LDA is the preferred estimator if every class's number of distinct images is in this range.
FEW_SHOT_RANGE = range(5, 51)
# The candidate multipliers of the zero-shot logits, the preferred one first.
ZERO_SHOT_SCALES = (0.5, 0.25, 0.0)
# With few images the losses are noisy, so a non-preferred zero-shot scale or estimator must have a
# loss that is lower by these factors.
SCALE_LOSS_FACTOR = 1.15
ESTIMATOR_LOSS_FACTOR = 1.5
# Zero-shot weights are used only if they exceed chance by this many standard errors.
MIN_ZERO_SHOT_Z_SCORE = 3
# A class with no image gets this fraction of the mean logit gain that fitting gives the others.
EMPTY_CLASS_GAIN_FRACTION = 0.6
# The search grid for temperature scaling.
TEMPERATURES = torch.logspace(-1.5, 1, 51)
# This many out-of-fold images suffice to select the hyperparameters.
SELECTION_IMAGE_COUNT = 2000
# Each image's class index or, for multi-label data, its multi-hot row.
Targets = IndexArray | NDArray[np.bool_]


@dataclass(frozen=True)
class LinearProbe:
    """A fitted linear layer, with temperature scaling folded into its weight and bias."""

    weight: Tensor
    bias: Tensor
    # Each image's logits from a fit that excluded it and its near-duplicates.
    out_of_fold_logits: Tensor
    uses_zero_shot_weights: bool

    def compute_logits(self, embeddings: Tensor) -> Tensor:
        return embeddings @ self.weight.T + self.bias


@dataclass(frozen=True)
class _Candidate:
    loss: float
    estimator: LogisticRegression
    zero_shot_scale: float
    penalty: float
    temperature: float

    def compute_adjusted_loss(
        self, preferred_estimator: LogisticRegression, preferred_scale: float
    ) -> float:
        """Return the loss, multiplied by a factor for each non-preferred hyperparameter."""
        loss = self.loss * (1 if self.estimator is preferred_estimator else ESTIMATOR_LOSS_FACTOR)
        return loss * (1 if self.zero_shot_scale == preferred_scale else SCALE_LOSS_FACTOR)


def fit_linear_probe(
    embeddings: Tensor,
    targets: Targets,
    groups: IndexArray,
    class_count: int,
    seed: int,
    zero_shot_weights: Tensor | None = None,
) -> LinearProbe:
    """Fit a linear probe in which each group of near-duplicates has the weight of one image.

    With `zero_shot_weights`, the probe is fitted as a residual on the zero-shot logits.
    """
    if zero_shot_weights is None:
        zero_shot_scales: tuple[float, ...] = (0.0,)
        zero_shot_weights = torch.zeros(class_count, embeddings.shape[1])
    else:
        zero_shot_scales = _select_zero_shot_scales(embeddings @ zero_shot_weights.T, targets)
    estimator_types = [LogisticRegression]
    if _is_few_shot(targets, groups, class_count):
        estimator_types.insert(0, LinearDiscriminantAnalysis)
    estimators = [
        estimator_type(embeddings, targets, groups, zero_shot_weights)
        for estimator_type in estimator_types
    ]
    folds = _split_into_folds(compute_label_set_ids(targets), groups, seed)
    selection_folds = folds[: math.ceil(len(folds) * SELECTION_IMAGE_COUNT / len(targets))]
    # The first combination is the preferred one.
    grid = [*itertools.product(estimators, zero_shot_scales)]
    with Progress(
        "Fitting the linear probe", len(grid) + 1, unit="round", delay_display=True
    ) as progress:
        candidates: list[_Candidate] = []
        for estimator, zero_shot_scale in grid:
            candidates += _search_penalties(estimator, selection_folds, zero_shot_scale)
            progress.increment_count()
        best = min(candidates, key=lambda candidate: candidate.compute_adjusted_loss(*grid[0]))
        estimator = best.estimator
        zero_shot_scale = best.zero_shot_scale
        # The appended empty fold excludes no image, so its fit is the final probe.
        coefficients = estimator.fit_folds([*folds, groups[:0]], zero_shot_scale, best.penalty)
        progress.increment_count()
    logits = torch.zeros(len(targets), class_count)
    logits[np.concatenate(folds)] = estimator.compute_out_of_fold_logits(
        coefficients, folds, zero_shot_scale
    )
    weight, bias = estimator.to_weight_and_bias(coefficients[-1], zero_shot_scale)
    if targets.ndim == 1 and zero_shot_scale:
        # Fitting raises the top logit of the classes that have images. Compensate the others.
        has_images = torch.bincount(estimator.targets, minlength=class_count) > 0
        top_zero_shot_logits = (embeddings @ zero_shot_weights[has_images].T).amax(1)
        gains = logits[:, has_images].amax(1) - zero_shot_scale * top_zero_shot_logits
        bias_offset = EMPTY_CLASS_GAIN_FRACTION * gains.mean() * ~has_images
        bias = bias + bias_offset
        logits = logits + bias_offset
    temperature = best.temperature
    return LinearProbe(
        weight / temperature, bias / temperature, logits / temperature, zero_shot_scale > 0
    )


def compute_label_set_ids(targets: Targets) -> IndexArray:
    """Return an id for each image's set of labels (label powerset encoding)."""
    return np.unique(targets, axis=0, return_inverse=True)[1]


def _is_few_shot(targets: Targets, groups: IndexArray, class_count: int) -> bool:
    if targets.ndim == 2:
        return False
    group_counts = (len(np.unique(groups[targets == target])) for target in range(class_count))
    return all(count in FEW_SHOT_RANGE for count in group_counts)


def _select_zero_shot_scales(zero_shot_logits: Tensor, targets: Targets) -> tuple[float, ...]:
    """Return the values of `zero_shot_scale` to cross-validate."""
    class_count = zero_shot_logits.shape[1]
    if targets.ndim == 2:
        return ZERO_SHOT_SCALES
    # A class with no image depends entirely on its zero-shot weights.
    if len(np.unique(targets)) < class_count:
        return ZERO_SHOT_SCALES[:1]
    # With few images, cross-validation sometimes selects uninformative class names by chance, so
    # first apply a z-test to the double-centered logits of the true classes.
    centered_logits = zero_shot_logits - zero_shot_logits.mean(0)
    centered_logits -= centered_logits.mean(1, keepdim=True)
    mean_gain = centered_logits[torch.arange(len(targets)), torch.from_numpy(targets)].mean()
    standard_error = centered_logits.std() / math.sqrt(len(targets))
    return ZERO_SHOT_SCALES if mean_gain > MIN_ZERO_SHOT_Z_SCORE * standard_error else (0.0,)


def _split_into_folds(label_set_ids: IndexArray, groups: IndexArray, seed: int) -> list[IndexArray]:
    """Return the indices of each fold of a stratified group k-fold split."""
    first_indices = np.unique(groups, return_index=True)[1]
    first_indices = np.random.default_rng(seed).permutation(first_indices)
    sorted_groups = groups[first_indices[np.argsort(label_set_ids[first_indices], kind="stable")]]
    fold_count = min(max(FOLD_IMAGE_BUDGET // len(label_set_ids), MIN_FOLDS), MAX_FOLDS)
    folds = (
        np.flatnonzero(np.isin(groups, sorted_groups[fold_index::fold_count]))
        for fold_index in range(fold_count)
    )
    return [fold for fold in folds if len(fold)]


def _search_penalties(
    estimator: LogisticRegression, folds: list[IndexArray], zero_shot_scale: float
) -> Iterator[_Candidate]:
    """Yield a candidate for each penalty, until the out-of-fold loss stops decreasing."""
    indices = np.concatenate(folds)
    targets = estimator.targets[indices]
    sample_weights = estimator.compute_sample_weights(indices)[indices]
    distinct_count = float(estimator.deduplication_weights[indices].sum())
    min_loss = math.inf
    coefficients = None
    for penalty in estimator.penalties:
        coefficients = estimator.fit_folds(folds, zero_shot_scale, penalty, coefficients)
        logits = estimator.compute_out_of_fold_logits(coefficients, folds, zero_shot_scale)
        predictions = logits > 0 if targets.ndim == 2 else logits.argmax(1)
        # If every out-of-fold prediction is correct, cross-entropy is minimized as the temperature
        # approaches 0. Label smoothing of 1 / (n + 2) keeps the optimum positive.
        label_smoothing = 1 / (distinct_count + 2) if (predictions == targets).all() else 0.0
        losses = torch.stack(
            [
                compute_cross_entropy(logits / temperature, targets, label_smoothing)
                @ sample_weights
                for temperature in TEMPERATURES
            ]
        )
        if losses.min() >= min_loss:
            return
        min_loss = float(losses.min())
        best_temperature = float(TEMPERATURES[losses.argmin()])
        yield _Candidate(min_loss, estimator, zero_shot_scale, penalty, best_temperature)
