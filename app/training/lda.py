"""Linear discriminant analysis (LDA), which outperforms logistic regression with few images."""

from collections.abc import Sequence

import torch
from torch import Tensor

from app.training.logistic_regression import BIAS_SCALE, LogisticRegression
from models.type_aliases import IndexArray

# The mean standard deviation of an image's logits, before the zero-shot logits are added.
TARGET_LOGIT_STD = 3.0


class LinearDiscriminantAnalysis(LogisticRegression):
    """Shrinkage LDA: compares an image with each class mean under the within-class covariance.

    It requires single-label targets, and images of every class in every fit.
    """

    # Shrinkage: this multiple of the mean variance is added to the covariance's diagonal, since
    # few images span few directions.
    penalties = (3.0,)

    def fit_folds(
        self,
        folds: Sequence[IndexArray],
        zero_shot_scale: float,
        penalty: float,
        warm_start: Tensor | None = None,
    ) -> Tensor:
        fold_weights = self._compute_fold_weights(folds)
        return torch.stack(
            [self._fit_fold(weights, zero_shot_scale, penalty) for weights in fold_weights]
        )

    def _fit_fold(self, sample_weights: Tensor, zero_shot_scale: float, penalty: float) -> Tensor:
        features = self._features[:, :-1]
        class_totals = torch.bincount(self.targets, sample_weights)
        weights_in_class = sample_weights / class_totals[self.targets]
        class_means = torch.zeros(len(class_totals), features.shape[1])
        class_means.index_add_(0, self.targets, features * weights_in_class[:, None])
        residuals = features - class_means[self.targets]
        scatter = residuals.T * sample_weights @ residuals
        shrinkage = penalty * scatter.trace().clamp_min(1e-3) / self._projection.shape[1]
        covariance = scatter + shrinkage * torch.eye(len(scatter))
        center = class_means.mean(0)
        weight = torch.linalg.solve(covariance, (class_means - center).T).T
        bias = -((class_means + center) * weight).sum(1) / 2
        logit_std = sample_weights @ (features @ weight.T + bias).std(1)
        scale = TARGET_LOGIT_STD / logit_std.clamp_min(1e-9)
        # Subtract the mean zero-shot logits: a class bias common to all images is uninformative.
        bias = scale * bias - zero_shot_scale * sample_weights @ self._zero_shot_logits
        return torch.cat([scale * weight, bias[:, None] / BIAS_SCALE], 1)
