"""Selective classification: coverage and accuracy at a confidence threshold, and its selection."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from app.evaluation.confusion import compute_wilson_interval

REPORTED_THRESHOLDS = (0.5, 0.7, 0.9, 0.95, 0.99)
# The sample weight of an image that also influenced the model, through cross-validation or epoch
# selection. Such results are correlated, so their confidence interval is widened.
REUSED_SAMPLE_WEIGHT = 2 / 3


class PredictionOutcome(NamedTuple):
    confidence: float
    is_correct: bool
    # None if the model has no out-of-distribution detector.
    is_in_distribution: bool | None


def evaluate_threshold(
    outcomes: Sequence[PredictionOutcome], confidence_threshold: float, sample_weight: float = 1
) -> dict[str, Any]:
    """Return the fraction of `outcomes` that `confidence_threshold` accepts, and their accuracy."""
    is_correct = [
        outcome.is_correct
        for outcome in outcomes
        if outcome.confidence >= confidence_threshold and outcome.is_in_distribution is not False
    ]
    accepted_count = len(is_correct)
    correct_count = sum(is_correct)
    accuracy = interval = None
    if accepted_count:
        accuracy = correct_count / accepted_count
        interval = compute_wilson_interval(correct_count, accepted_count, sample_weight)
    return {
        "min_probability": confidence_threshold,
        "accepted": accepted_count / len(outcomes),
        "accuracy": accuracy,
        "interval": interval,
    }


def select_confidence_threshold(
    outcomes: Sequence[PredictionOutcome], target_accuracy: float
) -> float | None:
    """Return the lowest threshold whose accuracy's Wilson lower bound meets `target_accuracy`."""
    thresholds = (
        threshold
        for threshold, correct_count, accepted_count in _accumulate_by_confidence(outcomes)
        if _is_target_met(correct_count, accepted_count, target_accuracy)
    )
    return min(thresholds, default=None)


def explain_missed_target(outcomes: Sequence[PredictionOutcome], target_accuracy: float) -> str:
    """Explain whether `select_confidence_threshold` failed on sample size or on accuracy."""
    percentage = f"{target_accuracy * 100:g}%"
    image_count = len(outcomes)
    required_count = next(
        count for count in itertools.count(1) if _is_target_met(count, count, target_accuracy)
    )
    accurate_counts = (
        accepted_count
        for _, correct_count, accepted_count in _accumulate_by_confidence(outcomes)
        if correct_count >= target_accuracy * accepted_count
    )
    accurate_count = max(accurate_counts, default=0)
    if image_count < required_count or 2 * accurate_count >= image_count:
        return (
            f"{image_count:,} distinct images are too few to show an accuracy of {percentage}. "
            f"That requires at least {required_count:,} confident predictions with no error, and "
            "more for each error. Add images, or lower --target-accuracy."
        )
    accuracy = sum(outcome.is_correct for outcome in outcomes) / image_count
    return (
        f"The model cannot reach an accuracy of {percentage}: it is correct on {accuracy:.0%} "
        f"of {image_count:,} distinct images, and reaches the target on only its "
        f"{accurate_count:,} most confident predictions. Try another --from, check the labels "
        "with --suspects, or lower --target-accuracy."
    )


def _is_target_met(correct_count: int, accepted_count: int, target_accuracy: float) -> bool:
    lower_bound, _ = compute_wilson_interval(correct_count, accepted_count, REUSED_SAMPLE_WEIGHT)
    return lower_bound >= target_accuracy


def _accumulate_by_confidence(
    outcomes: Sequence[PredictionOutcome],
) -> Iterator[tuple[float, int, int]]:
    """Yield each threshold, descending, with the correct and total counts that it accepts."""
    in_distribution = (outcome for outcome in outcomes if outcome.is_in_distribution is not False)
    ranked = sorted(in_distribution, reverse=True)
    correct_count = accepted_count = 0
    for confidence, tied_outcomes in itertools.groupby(ranked, lambda outcome: outcome.confidence):
        for outcome in tied_outcomes:
            correct_count += outcome.is_correct
            accepted_count += 1
        yield confidence, correct_count, accepted_count
