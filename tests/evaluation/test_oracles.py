"""Comparison of the metrics in app/evaluation with scikit-learn and SciPy, on seeded inputs."""

from itertools import product
from pathlib import Path

import numpy as np
import pytest
from scipy.special import expit, softmax
from scipy.stats import binomtest
from scipy.stats.contingency import crosstab
from sklearn.metrics import (
    accuracy_score,
    average_precision_score,
    balanced_accuracy_score,
    confusion_matrix,
    precision_recall_fscore_support,
    top_k_accuracy_score,
)

from app.evaluation.comparison import compare_models, compute_mcnemar_p_value
from app.evaluation.confusion import MAX_CONFUSED_PAIRS, compute_wilson_interval
from app.evaluation.metrics import MetricsAccumulator, compute_average_precision

IMAGE_COUNT = 200
CLASS_COUNT = 12
CLASS_INDICES = list(range(CLASS_COUNT))
CLASS_NAMES = [f"class{index}" for index in CLASS_INDICES]
# Edge cases in every generated dataset: a class with no image, and one that is never predicted.
ABSENT_CLASS = 3
UNPREDICTED_CLASS = 7
PRESENT_CLASSES = [index for index in CLASS_INDICES if index != ABSENT_CLASS]


@pytest.fixture(params=range(3), ids="seed{}".format)
def generator(request):
    return np.random.default_rng(request.param)


def generate_logits(generator, targets):
    """Return noisy logits that correlate with the multi-hot `targets`."""
    logits = generator.normal(-1, 1, targets.shape) + 1.5 * targets
    logits[:, UNPREDICTED_CLASS] -= 10
    return logits.astype(np.float32)


@pytest.fixture
def single_label_data(generator):
    """True class indices, with imbalanced classes, and logits."""
    class_weights = np.linspace(1, 5, len(PRESENT_CLASSES))
    true_indices = generator.choice(
        PRESENT_CLASSES, IMAGE_COUNT, p=class_weights / class_weights.sum()
    )
    true_indices[: len(PRESENT_CLASSES)] = PRESENT_CLASSES
    return true_indices, generate_logits(generator, np.eye(CLASS_COUNT)[true_indices])


@pytest.fixture(params=[False, True], ids=["distinct_scores", "tied_scores"])
def multi_label_data(generator, request):
    """Multi-hot targets, including images with no label, and logits."""
    targets = generator.random((IMAGE_COUNT, CLASS_COUNT)) < 0.15
    targets[:, ABSENT_CLASS] = False
    logits = generate_logits(generator, targets)
    # Rounding produces ties, including logits of 0, whose score equals the 0.5 threshold.
    return targets, logits.round() if request.param else logits


def accumulate_single_label(true_indices, logits, activation="softmax"):
    metrics = MetricsAccumulator(CLASS_NAMES, activation)
    for true_index, image_logits in zip(true_indices.tolist(), logits, strict=True):
        metrics.add_prediction(Path("image.png"), [true_index], image_logits)
    return metrics


def accumulate_multi_label(targets, logits):
    metrics = MetricsAccumulator(CLASS_NAMES, "sigmoid", is_multi_label=True)
    for image_targets, image_logits in zip(targets, logits, strict=True):
        true_indices = np.flatnonzero(image_targets).tolist()
        metrics.add_prediction(Path("image.png"), true_indices, image_logits)
    return metrics


def get_class_column(report, key):
    return [row[key] for row in report["classes"]]


def assert_class_metrics_match_sklearn(report, recall_key, targets, predictions):
    precisions, recalls, _, image_counts = precision_recall_fscore_support(
        targets, predictions, labels=PRESENT_CLASSES, average=None, zero_division=np.nan
    )
    # The report has None where scikit-learn has NaN.
    expected_precisions = [None if np.isnan(value) else value for value in precisions]
    assert None in expected_precisions
    assert get_class_column(report, "index") == PRESENT_CLASSES
    assert get_class_column(report, "images") == image_counts.tolist()
    assert get_class_column(report, "precision") == pytest.approx(expected_precisions)
    assert get_class_column(report, recall_key) == pytest.approx(recalls)


def assert_average_precisions_match_sklearn(report, targets, logits):
    # The report omits a class with no positive image, whose average precision is undefined.
    targets = targets[:, PRESENT_CLASSES]
    scores = expit(logits[:, PRESENT_CLASSES].astype(np.float64))
    expected = average_precision_score(targets, scores, average=None)
    expected_mean = average_precision_score(targets, scores, average="macro")
    assert get_class_column(report, "average_precision") == pytest.approx(expected)
    assert report["mean_average_precision"] == pytest.approx(expected_mean)


def compute_scipy_wilson_interval(correct_count, total_count):
    return list(binomtest(correct_count, total_count).proportion_ci(0.95, method="wilson"))


@pytest.mark.parametrize("top_k", [1, 5])
def test_top_k_accuracy_matches_sklearn(single_label_data, top_k):
    true_indices, logits = single_label_data
    report = accumulate_single_label(true_indices, logits).build_report()

    def compute_expected_accuracy(mask):
        return top_k_accuracy_score(true_indices[mask], logits[mask], k=top_k, labels=CLASS_INDICES)

    expected = compute_expected_accuracy(np.ones(IMAGE_COUNT, bool))
    expected_by_class = [
        compute_expected_accuracy(true_indices == index) for index in PRESENT_CLASSES
    ]
    assert report[f"top{top_k}"] == pytest.approx(expected)
    assert get_class_column(report, f"top{top_k}") == pytest.approx(expected_by_class)


@pytest.mark.filterwarnings("ignore:y_pred contains classes not in y_true")
def test_balanced_accuracy_matches_sklearn(single_label_data):
    true_indices, logits = single_label_data
    report = accumulate_single_label(true_indices, logits).build_report()
    expected = balanced_accuracy_score(true_indices, logits.argmax(1))
    assert report["balanced_accuracy"] == pytest.approx(expected)


def test_class_precision_and_recall_match_sklearn(single_label_data):
    true_indices, logits = single_label_data
    report = accumulate_single_label(true_indices, logits).build_report()
    # A class's top-1 accuracy is its recall.
    assert_class_metrics_match_sklearn(report, "top1", true_indices, logits.argmax(1))


def test_confusion_counts_match_sklearn(single_label_data):
    true_indices, logits = single_label_data
    metrics = accumulate_single_label(true_indices, logits)
    expected = confusion_matrix(true_indices, logits.argmax(1), labels=CLASS_INDICES)
    actual = np.zeros_like(expected)
    for pair, count in metrics.confusion_matrix.pair_counts.items():
        actual[pair] = count
    np.testing.assert_array_equal(actual, expected)

    np.fill_diagonal(expected, 0)
    largest_counts = sorted(expected.flat, reverse=True)[:MAX_CONFUSED_PAIRS]
    confused_pairs = metrics.build_report()["confused"]
    assert [pair["images"] for pair in confused_pairs] == largest_counts
    for pair in confused_pairs:
        true_index = CLASS_NAMES.index(pair["label"])
        predicted_index = CLASS_NAMES.index(pair["predicted"])
        assert pair["images"] == expected[true_index, predicted_index]


def test_accuracy_at_confidence_threshold_matches_sklearn(single_label_data):
    true_indices, logits = single_label_data
    report = accumulate_single_label(true_indices, logits).build_report(confidence_threshold=0.3)
    is_accepted = softmax(logits, axis=1).max(1) >= 0.3
    expected = accuracy_score(true_indices, logits.argmax(1), sample_weight=is_accepted)
    assert report["cut_off"]["accepted"] == pytest.approx(is_accepted.mean())
    assert report["cut_off"]["accuracy"] == pytest.approx(expected)


def test_single_label_sigmoid_average_precision_matches_sklearn(single_label_data):
    true_indices, logits = single_label_data
    report = accumulate_single_label(true_indices, logits, "sigmoid").build_report()
    assert_average_precisions_match_sklearn(report, np.eye(CLASS_COUNT)[true_indices], logits)


def test_multi_label_precision_and_recall_match_sklearn(multi_label_data):
    targets, logits = multi_label_data
    report = accumulate_multi_label(targets, logits).build_report()
    assert_class_metrics_match_sklearn(report, "recall", targets, expit(logits) >= 0.5)


def test_multi_label_average_precision_matches_sklearn(multi_label_data):
    targets, logits = multi_label_data
    report = accumulate_multi_label(targets, logits).build_report()
    assert_average_precisions_match_sklearn(report, targets, logits)


def test_average_precision_is_unaffected_by_sigmoid_saturation(multi_label_data):
    targets, logits = multi_label_data
    report = accumulate_multi_label(targets, logits + 30).build_report()
    assert_average_precisions_match_sklearn(report, targets, logits)


def test_multi_label_misclassification_count_matches_sklearn_subset_accuracy(multi_label_data):
    targets, logits = multi_label_data
    misclassified = accumulate_multi_label(targets, logits).get_misclassified_images()
    exact_match_count = accuracy_score(targets, expit(logits) >= 0.5, normalize=False)
    assert len(misclassified) == IMAGE_COUNT - exact_match_count


@pytest.mark.parametrize("distinct_score_count", [1, 2, 10, 10**6])
@pytest.mark.parametrize("positive_count", [1, 30, IMAGE_COUNT])
def test_average_precision_with_tied_scores_matches_sklearn(
    generator, positive_count, distinct_score_count
):
    scores = generator.integers(distinct_score_count, size=IMAGE_COUNT) / distinct_score_count
    is_positive = generator.permutation(IMAGE_COUNT) < positive_count
    expected = average_precision_score(is_positive, scores)
    assert compute_average_precision(scores, is_positive) == pytest.approx(expected)


@pytest.mark.parametrize("total_count", [1, 2, 20, 263, 50_000])
def test_wilson_interval_matches_scipy(total_count):
    for correct_count in {0, 1, total_count // 3, total_count - 1, total_count}:
        actual = compute_wilson_interval(correct_count, total_count)
        expected = compute_scipy_wilson_interval(correct_count, total_count)
        assert actual == pytest.approx(expected, rel=1e-9), f"{correct_count=}"


@pytest.mark.parametrize("correct_count", [0, 3, 21, 36])
def test_weighted_wilson_interval_matches_scipy_at_effective_sample_size(correct_count):
    actual = compute_wilson_interval(correct_count, 36, sample_weight=2 / 3)
    expected = compute_scipy_wilson_interval(correct_count * 2 // 3, 24)
    assert actual == pytest.approx(expected, rel=1e-9)


def test_mcnemar_p_value_matches_scipy_binomial_test():
    # Above 1,023 discordant pairs, 2**n overflows a float.
    counts = [*product(range(10), repeat=2), (0, 200), (480, 560), (5200, 5000)]
    counts.remove((0, 0))
    for fix_count, regression_count in counts:
        actual = compute_mcnemar_p_value(fix_count, regression_count)
        expected = binomtest(fix_count, fix_count + regression_count).pvalue
        assert actual == pytest.approx(expected, rel=1e-9, abs=0), (fix_count, regression_count)


def test_model_comparison_matches_scipy_contingency_table(generator):
    is_candidate_correct = generator.random(IMAGE_COUNT) < 0.8
    is_baseline_correct = generator.random(IMAGE_COUNT) < 0.7
    labels = generator.choice(CLASS_NAMES, IMAGE_COUNT)
    columns = (labels.tolist(), is_candidate_correct.tolist(), is_baseline_correct.tolist())
    comparison = compare_models(list(zip(*columns, strict=True)))
    contingency_table = crosstab(is_candidate_correct, is_baseline_correct).count
    fix_count = contingency_table[1, 0]
    regression_count = contingency_table[0, 1]
    expected_p_value = binomtest(fix_count, fix_count + regression_count).pvalue
    assert comparison["fixed"] == fix_count
    assert comparison["broken"] == regression_count
    assert comparison["p_value"] == pytest.approx(expected_p_value, rel=1e-9)
