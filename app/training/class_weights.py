"""Class-balanced sample weights (inverse class frequency)."""

from fractions import Fraction

import torch
from torch import Tensor


def compute_class_balanced_weights(
    targets: Tensor, sample_weights: Tensor, class_total: Fraction | int = 1
) -> Tensor:
    """Rescale `sample_weights` so that those of each class sum to `class_total`.

    A class whose weights are all 0 keeps them. `class_total` is rational, so that integer weights
    are rounded only once.
    """
    class_sums = torch.bincount(targets, sample_weights)[targets].clamp_min(1e-9)
    return class_total.numerator * sample_weights / (class_total.denominator * class_sums)
