"""L2-regularized logistic regression, solved by L-BFGS for all cross-validation folds at once."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from app.training.class_weights import compute_class_balanced_weights
from models.type_aliases import IndexArray

MAX_ITERATIONS = 40
# Bounds the number of logits in memory at a time.
MAX_LOGITS_PER_CHUNK = 2**22
# The approximate second derivative of the loss along a direction of unit variance.
CURVATURE = 0.03
# The bias has a weak penalty too: without one, it diverges for a class that a fit has no image of.
BIAS_SCALE = 30.0


def compute_cross_entropy(logits: Tensor, targets: Tensor, label_smoothing: float = 0.0) -> Tensor:
    """Return each image's cross-entropy. For multi-label targets, sum the binary ones."""
    if targets.ndim == 1:
        return functional.cross_entropy(
            logits, targets, reduction="none", label_smoothing=label_smoothing
        )
    smoothed_targets = targets * (1 - label_smoothing) + label_smoothing / 2
    losses = functional.binary_cross_entropy_with_logits(logits, smoothed_targets, reduction="none")
    return losses.sum(1)


class LogisticRegression:
    """Fits a residual that is added to the zero-shot logits times `zero_shot_scale`.

    The coefficients have the shape `[fold, class, feature]`.
    """

    # The L2 penalties to try, in descending order.
    penalties: Sequence[float] = (10.0, 1.0, 1e-1, 1e-2, 1e-3, 1e-4)

    def __init__(
        self,
        embeddings: Tensor,
        targets: NDArray[Any],
        groups: IndexArray,
        zero_shot_weights: Tensor,
    ) -> None:
        self.targets = torch.from_numpy(targets)
        self._zero_shot_weights = zero_shot_weights
        self._mean = embeddings.mean(0)
        centered = embeddings - self._mean
        # In the PCA basis the solver converges in few steps, and few images have few components.
        is_wide = len(centered) < centered.shape[1]
        components = torch.linalg.svd(centered if is_wide else centered.T @ centered, False).Vh
        self._projection = components / centered.square().mean().sqrt().clamp_min(1e-6)
        self._features = functional.pad(centered @ self._projection.T, (0, 1), value=BIAS_SCALE)
        self._variances = self._features.square().mean(0)
        # Unlike softmax, sigmoid is not shift-invariant, so remove the large zero-shot mean.
        self._zero_shot_bias = -zero_shot_weights @ self._mean * (targets.ndim == 2)
        self._zero_shot_logits = embeddings @ zero_shot_weights.T + self._zero_shot_bias
        _, group_indices, group_sizes = np.unique(
            np.column_stack([groups, targets]), axis=0, return_inverse=True, return_counts=True
        )
        # Near-duplicates with the same labels have a total weight of 1.
        self.deduplication_weights = torch.from_numpy(1 / group_sizes[group_indices]).float()

    def compute_sample_weights(self, indices: IndexArray) -> Tensor:
        """Return a weight for every image: 0 outside `indices`, with a sum of 1.

        For single-label targets, the weights are class-balanced.
        """
        sample_weights = torch.zeros(len(self.deduplication_weights))
        sample_weights[indices] = self.deduplication_weights[indices]
        if self.targets.ndim == 1:
            sample_weights = compute_class_balanced_weights(self.targets, sample_weights)
        return sample_weights / sample_weights.sum().clamp_min(1e-9)

    def _compute_fold_weights(self, folds: Sequence[IndexArray]) -> Tensor:
        """Return the sample weights as `[fold, image]`, with each fold's own images at 0."""
        all_indices = np.arange(len(self.targets))
        return torch.stack(
            [self.compute_sample_weights(np.delete(all_indices, fold)) for fold in folds]
        )

    def fit_folds(
        self,
        folds: Sequence[IndexArray],
        zero_shot_scale: float,
        penalty: float,
        warm_start: Tensor | None = None,
    ) -> Tensor:
        """Return the coefficients for each fold, fitted on all images outside that fold."""
        sample_weights = self._compute_fold_weights(folds)
        fold_count = len(folds)
        class_count = len(self._zero_shot_weights)
        logit_mask = torch.zeros(fold_count, class_count, 1)
        if self.targets.ndim == 1 and zero_shot_scale:
            # Mask a class with no image, or the other classes' images would suppress its logit.
            class_totals = torch.zeros(fold_count, class_count)
            class_totals.index_add_(1, self.targets, sample_weights)
            logit_mask[class_totals == 0] = -1e4
        preconditioner = (penalty + CURVATURE * self._variances).rsqrt()
        if warm_start is None:
            parameters = torch.zeros(fold_count, class_count, len(preconditioner))
        else:
            parameters = warm_start / preconditioner
        optimizer = torch.optim.LBFGS(
            [parameters],
            max_iter=MAX_ITERATIONS,
            tolerance_change=1e-5 * fold_count,
            history_size=8,
            line_search_fn="strong_wolfe",
        )
        chunk_size = max(1, MAX_LOGITS_PER_CHUNK // (fold_count * class_count))

        def evaluate_objective() -> float:
            coefficients = parameters * preconditioner
            loss = penalty / 2 * coefficients.square().sum()
            gradient = penalty * coefficients
            for offset in range(0, len(self.targets), chunk_size):
                chunk = slice(offset, offset + chunk_size)
                features = self._features[chunk]
                zero_shot_logits = zero_shot_scale * self._zero_shot_logits[chunk].T
                logits = coefficients @ features.T + zero_shot_logits + logit_mask
                losses, logit_gradients = _compute_losses_and_gradients(logits, self.targets[chunk])
                loss += (losses * sample_weights[:, chunk]).sum()
                gradient += (logit_gradients * sample_weights[:, None, chunk]) @ features
            parameters.grad = gradient * preconditioner
            return float(loss)

        optimizer.step(evaluate_objective)  # type: ignore[no-untyped-call]
        return parameters * preconditioner

    def compute_out_of_fold_logits(
        self, coefficients: Tensor, folds: Sequence[IndexArray], zero_shot_scale: float
    ) -> Tensor:
        """Return the out-of-fold logits, concatenated in the order of `folds`."""
        fold_logits = [
            self._features[fold] @ weight.T + zero_shot_scale * self._zero_shot_logits[fold]
            for weight, fold in zip(coefficients, folds, strict=False)
        ]
        return torch.cat(fold_logits)

    def to_weight_and_bias(
        self, coefficients: Tensor, zero_shot_scale: float
    ) -> tuple[Tensor, Tensor]:
        """Convert one fold's `coefficients` to the weight and bias that apply to an embedding."""
        weight = coefficients[:, :-1] @ self._projection
        bias = BIAS_SCALE * coefficients[:, -1] - weight @ self._mean
        return (
            weight + zero_shot_scale * self._zero_shot_weights,
            bias + zero_shot_scale * self._zero_shot_bias,
        )


def _compute_losses_and_gradients(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return each image's loss, and its gradient with respect to `logits[fold, class, image]`."""
    if targets.ndim == 2:
        multi_hot = targets.T.float()
        losses = (functional.softplus(logits) - logits * multi_hot).sum(1)
        return losses, logits.sigmoid() - multi_hot
    log_probabilities = logits.log_softmax(1)
    target_indices = targets.expand(len(logits), 1, -1)
    losses = -log_probabilities.gather(1, target_indices)[:, 0]
    gradients = log_probabilities.exp()
    gradients.scatter_add_(1, target_indices, -torch.ones(target_indices.shape))
    return losses, gradients
