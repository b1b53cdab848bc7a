"""The confusion matrix and accuracy metrics for single-label classification."""

import math
from collections import Counter
from collections.abc import Sequence
from fractions import Fraction
from statistics import NormalDist
from typing import Any

from app.errors import UsageError

MAX_CONFUSED_PAIRS = 10


def compute_wilson_interval(
    correct_count: float, total_count: float, sample_weight: float = 1
) -> list[float]:
    """Return the 95% Wilson score interval of the proportion `correct_count / total_count`.

    Each image counts as `sample_weight` independent samples.
    """
    successes = correct_count * sample_weight
    trials = total_count * sample_weight
    z = NormalDist().inv_cdf(0.975)
    center = (successes + z**2 / 2) / (trials + z**2)
    margin = z * math.sqrt(successes * (trials - successes) / trials + z**2 / 4) / (trials + z**2)
    # Rounding error must not exclude a proportion of 0 or 1 from its interval.
    return [center - margin if successes else 0.0, center + margin if successes < trials else 1.0]


class ConfusionMatrix:
    def __init__(self, class_names: Sequence[str]) -> None:
        self.class_names = class_names
        # Image counts by (true class, predicted class).
        self.pair_counts = Counter[tuple[int, int]]()
        # Image counts by true class.
        self.class_counts = Counter[int]()
        self._prediction_counts = Counter[int]()
        self._top5_correct_counts = Counter[int]()

    def add_prediction(self, true_index: int, ranking: Sequence[int]) -> None:
        self.class_counts[true_index] += 1
        self.pair_counts[true_index, ranking[0]] += 1
        self._prediction_counts[ranking[0]] += 1
        self._top5_correct_counts[true_index] += true_index in ranking[:5]

    def build_report(self) -> dict[str, Any]:
        image_count = self.class_counts.total()
        if not image_count:
            raise UsageError("No image could be read; see the errors logged above.")
        confused_pairs = [
            (pair, count) for pair, count in self.pair_counts.most_common() if pair[0] != pair[1]
        ]
        # Exact arithmetic, so that equal balanced accuracies compare as equal.
        recalls = [
            Fraction(self.pair_counts[index, index], count)
            for index, count in self.class_counts.items()
        ]
        correct_count = sum(self.pair_counts[index, index] for index in self.class_counts)
        precisions = {
            index: self.pair_counts[index, index] / count
            for index, count in self._prediction_counts.items()
        }
        return {
            "images": image_count,
            "top1": correct_count / image_count,
            "majority_baseline": max(self.class_counts.values()) / image_count,
            "top5": self._top5_correct_counts.total() / image_count,
            "balanced_accuracy": float(sum(recalls) / len(recalls)),
            "classes": [
                {
                    "label": self.class_names[index],
                    "index": index,
                    "images": count,
                    "top1": self.pair_counts[index, index] / count,
                    "top5": self._top5_correct_counts[index] / count,
                    "precision": precisions.get(index),
                }
                for index, count in sorted(self.class_counts.items())
            ],
            "confused": [
                {
                    "label": self.class_names[true_index],
                    "predicted": self.class_names[predicted_index],
                    "images": count,
                }
                for (true_index, predicted_index), count in confused_pairs[:MAX_CONFUSED_PAIRS]
            ],
        }
