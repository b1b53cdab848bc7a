"""Paired comparison of predictions on the same images, between two precisions or two models."""

import math
from collections import Counter
from typing import Any

import numpy as np

from models.type_aliases import FloatArray


class PrecisionComparison:
    """Accumulates the deviation of one precision's probabilities from the fp32 reference."""

    def __init__(self) -> None:
        self._agreement_count = 0
        self._max_differences: list[float] = []

    def add_probabilities(self, actual: FloatArray, expected: FloatArray) -> None:
        self._agreement_count += int(actual.argmax() == expected.argmax())
        self._max_differences.append(float(np.abs(actual - expected).max()))

    def build_report(self) -> dict[str, float]:
        image_count = len(self._max_differences)
        return {
            "top1_agreement": self._agreement_count / image_count,
            "mean_probability_change": sum(self._max_differences) / image_count,
            "max_probability_change": max(self._max_differences),
        }


def compare_models(outcomes: list[tuple[str, bool, bool]]) -> dict[str, Any]:
    """Count the fixes and regressions of a candidate model relative to a baseline.

    `outcomes` has one tuple per image: (true label, candidate is correct, baseline is correct).
    """
    fixes = Counter(label for label, candidate, baseline in outcomes if candidate and not baseline)
    regressions = Counter(
        label for label, candidate, baseline in outcomes if baseline and not candidate
    )
    return {
        "images": len(outcomes),
        "right": sum(candidate for _, candidate, _ in outcomes),
        "right_before": sum(baseline for _, _, baseline in outcomes),
        "fixed": fixes.total(),
        "broken": regressions.total(),
        "p_value": compute_mcnemar_p_value(fixes.total(), regressions.total()),
        "classes": [
            {"label": label, "fixed": fixes[label], "broken": regressions[label]}
            for label in sorted(fixes | regressions)
        ],
    }


def compute_mcnemar_p_value(fix_count: int, regression_count: int) -> float:
    """Return the two-sided p-value of McNemar's exact test for equal accuracy."""
    discordant_count = fix_count + regression_count
    log_binomials = (
        math.lgamma(discordant_count + 1)
        - math.lgamma(count + 1)
        - math.lgamma(discordant_count - count + 1)
        for count in range(min(fix_count, regression_count) + 1)
    )
    tail_probability = sum(
        math.exp(log_binomial - discordant_count * math.log(2)) for log_binomial in log_binomials
    )
    return min(1.0, 2 * tail_probability)
