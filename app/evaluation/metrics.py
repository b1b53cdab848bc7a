"""Accumulation of predictions on labelled images into aggregate metrics and per-image records."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from app.errors import UsageError
from app.evaluation import thresholds
from app.evaluation.confusion import ConfusionMatrix, compute_wilson_interval
from app.evaluation.thresholds import PredictionOutcome
from app.pipeline.postprocessing import get_top_k_indices
from models.activation import apply_activation
from models.preprocessing import Activation
from models.type_aliases import FloatArray

CALIBRATION_BIN_COUNT = 10
# In multi-label classification, a label is predicted if its score is at least this value.
MULTI_LABEL_THRESHOLD = 0.5


class EvaluatedImage(NamedTuple):
    """One image's ground truth and prediction. Multiple labels are joined by semicolons."""

    path: Path
    true_label: str
    predicted_label: str
    probability: float
    is_misclassified: bool
    # For multi-label data, the minimum over all labels of the probability of the true value.
    true_label_probability: float


@dataclass(slots=True)
class CalibrationBin:
    """The predictions in one confidence interval of the reliability diagram."""

    image_count: int = 0
    correct_count: int = 0
    total_confidence: float = 0.0


class MetricsAccumulator:
    def __init__(
        self,
        class_names: Sequence[str],
        activation: Activation = "softmax",
        is_multi_label: bool = False,
    ) -> None:
        self.class_names = class_names
        self._activation = activation
        self.is_multi_label = is_multi_label
        self.confusion_matrix = ConfusionMatrix(class_names)
        self.calibration_bins = [CalibrationBin() for _ in range(CALIBRATION_BIN_COUNT)]
        self.outcomes: list[PredictionOutcome] = []
        self.evaluated_images: list[EvaluatedImage] = []
        # Each image's logits and multi-hot targets, if average precision is reported.
        self._logits_and_targets: list[tuple[FloatArray, NDArray[np.bool_]]] = []

    def add_prediction(
        self,
        path: Path,
        true_indices: Sequence[int],
        logits: FloatArray,
        is_in_distribution: bool | None = None,
    ) -> None:
        ranking = get_top_k_indices(logits, 5)
        scores = apply_activation(logits, self._activation)
        outcome = PredictionOutcome(
            float(scores[ranking[0]]), ranking[0] in true_indices, is_in_distribution
        )
        self.outcomes.append(outcome)
        calibration_bin = self.calibration_bins[
            min(int(outcome.confidence * CALIBRATION_BIN_COUNT), CALIBRATION_BIN_COUNT - 1)
        ]
        calibration_bin.image_count += 1
        calibration_bin.correct_count += outcome.is_correct
        calibration_bin.total_confidence += outcome.confidence
        if self.is_multi_label or self._activation == "sigmoid":
            targets = np.isin(np.arange(len(scores)), true_indices)
            self._logits_and_targets.append((logits, targets))
        if self.is_multi_label:
            predicted_indices = np.flatnonzero(scores >= MULTI_LABEL_THRESHOLD).tolist()
            true_label_probability = float(np.where(targets, scores, 1 - scores).min())
            is_misclassified = set(predicted_indices) != set(true_indices)
            probability = 1 - true_label_probability if is_misclassified else true_label_probability
        else:
            self.confusion_matrix.add_prediction(true_indices[0], ranking)
            predicted_indices = ranking[:1]
            true_label_probability = float(scores[true_indices[0]])
            is_misclassified = not outcome.is_correct
            probability = outcome.confidence
        self.evaluated_images.append(
            EvaluatedImage(
                path,
                self._join_labels(true_indices),
                self._join_labels(predicted_indices),
                probability,
                is_misclassified,
                true_label_probability,
            )
        )

    def get_misclassified_images(self) -> list[EvaluatedImage]:
        """Return the misclassified images, in descending order of confidence."""
        misclassified = (image for image in self.evaluated_images if image.is_misclassified)
        return sorted(misclassified, key=lambda image: image.probability, reverse=True)

    def build_report(
        self, confidence_threshold: float | None = None, sample_weight: float = 1
    ) -> dict[str, Any]:
        image_count = len(self.outcomes)
        if not image_count:
            raise UsageError("No image could be read; see the errors logged above.")
        correct_count = sum(outcome.is_correct for outcome in self.outcomes)
        report: dict[str, Any] = {"images": image_count, "top1": correct_count / image_count}
        report["interval"] = compute_wilson_interval(correct_count, image_count, sample_weight)
        report["multi_label"] = self.is_multi_label
        if not self.is_multi_label:
            report |= self.confusion_matrix.build_report()
        if self._logits_and_targets:
            report |= self._build_average_precision_report(report.get("classes"))
        # Expected calibration error (ECE).
        total_gap = sum(
            abs(calibration_bin.correct_count - calibration_bin.total_confidence)
            for calibration_bin in self.calibration_bins
        )
        report["calibration_error"] = total_gap / image_count
        in_distribution_counts = Counter(outcome.is_in_distribution for outcome in self.outcomes)
        if in_distribution_counts[None] < image_count:
            report["kept"] = in_distribution_counts[True] / image_count
        report["cut_offs"] = [
            thresholds.evaluate_threshold(self.outcomes, threshold, sample_weight)
            for threshold in thresholds.REPORTED_THRESHOLDS
        ]
        if confidence_threshold is not None:
            report["cut_off"] = thresholds.evaluate_threshold(
                self.outcomes, confidence_threshold, sample_weight
            )
        return report

    def _join_labels(self, class_indices: Sequence[int]) -> str:
        return "; ".join(self.class_names[index] for index in sorted(class_indices))

    def _build_average_precision_report(self, single_label_rows: Any) -> dict[str, Any]:
        """Add average precision to `single_label_rows` or, without them, to one-vs-rest rows."""
        logits, targets = (
            np.stack(arrays).T for arrays in zip(*self._logits_and_targets, strict=True)
        )
        scores = apply_activation(logits.T, self._activation).T
        # A saturated sigmoid produces ties that its logits do not have.
        ranking_scores = logits if self._activation == "sigmoid" else scores
        rows: list[dict[str, Any]] = []
        for index in np.flatnonzero(targets.any(1)).tolist():
            is_predicted = scores[index] >= MULTI_LABEL_THRESHOLD
            is_positive = targets[index]
            row = {
                "label": self.class_names[index],
                "index": index,
                "images": int(is_positive.sum()),
            }
            row["precision"] = (
                float(is_positive[is_predicted].mean()) if is_predicted.any() else None
            )
            row["recall"] = float(is_predicted[is_positive].mean())
            row = single_label_rows[len(rows)] if single_label_rows else row
            average_precision = compute_average_precision(ranking_scores[index], is_positive)
            rows.append(row | {"average_precision": average_precision})
        mean_average_precision = float(np.mean([row["average_precision"] for row in rows]))
        return {"classes": rows, "mean_average_precision": mean_average_precision}


def compute_average_precision(scores: FloatArray, is_positive: NDArray[np.bool_]) -> float:
    """Return the mean, over the positive images, of the precision at each one's score."""
    positive_scores = np.sort(scores[is_positive])
    true_positive_counts = len(positive_scores) - np.searchsorted(positive_scores, positive_scores)
    predicted_counts = len(scores) - np.searchsorted(np.sort(scores), positive_scores)
    return float((true_positive_counts / predicted_counts).mean())
