"""The `evaluate` command's logic: scoring a model on labelled images outside its training set."""

import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from app.datasets.splits import Split, detect_multi_label
from app.datasets.training_images import TrainingImageIndex
from app.errors import UsageError
from app.evaluation.class_matching import match_classes
from app.evaluation.comparison import PrecisionComparison, compare_models
from app.evaluation.metrics import MetricsAccumulator
from app.images.discovery import find_images
from app.pipeline.bulk import HashingReader, classify_files, infer_files, open_classifier
from app.pipeline.classifier import Classifier, ImageOutputs
from app.pipeline.results import PredictionOptions
from app.settings import ModelSettings
from app.telemetry.progress import Progress, escape_unprintable, format_truncated_list
from models.activation import apply_activation
from models.metadata import ModelMetadata
from models.type_aliases import FloatArray

logger = logging.getLogger("mixserve")

FIRST_INDEX_HINT = "add --first-index 1, or --first-index 0."


@dataclass
class EvaluationResult:
    """The result of evaluating one model on a split."""

    metadata: ModelMetadata
    precision: str
    metrics: MetricsAccumulator
    # The classes of the split that the model does not have.
    missing_classes: list[str]
    skipped_count: int = 0
    training_image_count: int = 0
    # The embeddings of misclassified images, if the model can look up the nearest training image.
    embeddings: dict[Path, FloatArray] = field(default_factory=dict)


def evaluate_model(
    classifier: Classifier,
    split: Split,
    has_custom_labels: bool,
    force_multi_label: bool,
    include_training: bool,
    first_index: int | None,
) -> EvaluationResult:
    """Evaluate on the images whose classes the model has. `force_multi_label` is --multi-label."""
    metadata = classifier.metadata
    has_multi_label_data = bool(split.negative_paths) or any(
        len(names) > 1 for names in split.get_labels_by_path().values()
    )
    is_multi_label = detect_multi_label(
        [split], force_multi_label or (has_multi_label_data and metadata.activation == "sigmoid")
    )
    class_indices = match_classes(split.classes, metadata.labels, has_custom_labels, first_index)
    targets = {
        path: [class_indices[name] for name in names if name in class_indices]
        for path, names in split.get_labels_by_path(is_multi_label).items()
        if is_multi_label or names[0] in class_indices
    }
    metrics = MetricsAccumulator(metadata.labels.names, metadata.activation, is_multi_label)
    missing_classes = [name for name in split.classes if name not in class_indices]
    evaluation = EvaluationResult(metadata, classifier.runtime.precision, metrics, missing_classes)
    training_set = TrainingImageIndex(metadata)
    content_hashes = HashingReader()
    options = PredictionOptions(top_k=1)
    # The number of additional correct predictions if the labels are 1-based, not 0-based, indices.
    one_based_gain = 0
    with Progress("Evaluating", len(targets)) as progress:
        outcomes = infer_files(classifier, targets, options, content_hashes.read_file)
        for path, image in progress.skip_errors(outcomes):
            result = classifier.build_result(image, options)
            top_index = result.predictions[0].index
            one_based_gain += (top_index + 1 in targets[path]) - (top_index in targets[path])
            is_training_image = training_set.contains(
                content_hashes[path], image.crop.pixels, result.familiarity
            )
            evaluation.training_image_count += is_training_image
            if include_training or not is_training_image:
                metrics.add_prediction(
                    path, targets[path], image.outputs["logits"], result.familiar
                )
                if metadata.ood_detector and metrics.evaluated_images[-1].is_misclassified:
                    evaluation.embeddings[path] = image.outputs["embedding"].copy()
    are_positive_indices = all(
        name.isdecimal() and int(name) == index > 0 for name, index in class_indices.items()
    )
    if first_index is None and are_positive_indices and one_based_gain > 0:
        raise UsageError(
            f"The labels in {split.source} may be 0-based or 1-based class indices, and "
            f"{one_based_gain:,} more predictions are correct if 1-based; {FIRST_INDEX_HINT}"
        )
    evaluation.skipped_count = progress.skipped_count + split.missing_file_count
    overlap_count = evaluation.training_image_count
    if overlap_count and not metrics.outcomes:
        raise UsageError(
            f"{metadata.name} was trained on all {overlap_count:,} of these images, so they cannot "
            "measure generalization; pass other images, or add --include-training."
        )
    if overlap_count:
        action = "Including (--include-training)" if include_training else "Excluding"
        logger.info(f"{action} {overlap_count:,} images that {metadata.name} was trained on")
    return evaluation


def check_classes_match(
    split: Split, has_custom_labels: bool, first_index: int | None, *models: ModelMetadata
) -> None:
    """Raise `UsageError` if a model is not a classifier, or if no model has a class of `split`."""
    for metadata in models:
        if metadata.activation == "none" or len(metadata.labels.names) == 1:
            raise UsageError(
                f"{metadata.name} outputs values and does not select among classes, so its "
                "accuracy is undefined; use `mixserve predict`."
            )
    matched_names = {
        name
        for metadata in models
        for name in match_classes(split.classes, metadata.labels, has_custom_labels, first_index)
    }
    unmatched_names = [repr(name) for name in split.classes if name not in matched_names]
    numeric_labels = [int(name) if name.isdecimal() else 0 for name in split.classes]
    if (
        unmatched_names
        and first_index is None
        and 0 < min(numeric_labels) <= max(numeric_labels) <= len(models[0].labels.names)
    ):
        raise UsageError(
            f"The labels in {split.source} are integers from {min(numeric_labels)} to "
            f"{max(numeric_labels)}, which may be 1-based class indices; {FIRST_INDEX_HINT}"
        )
    if not unmatched_names:
        return
    name_list = format_truncated_list(unmatched_names)
    # With a sigmoid, each label is scored independently, so missing labels do not affect the rest.
    if matched_names and all(metadata.activation == "sigmoid" for metadata in models):
        logger.info("Skipping labels that the model does not have: %s", name_list)
        return
    example_label = models[0].labels.names[0]
    raise UsageError(
        f"{name_list} matches no label of the model; rename it to a label (such as "
        f"{example_label!r}), an ImageNet synset id or a 0-based class index, or pass --labels."
    )


def compare_with_baseline(
    candidate: EvaluationResult, baseline: EvaluationResult, split: Split
) -> dict[str, Any]:
    """Compare `candidate` with `baseline` on the images that both scored and have classes for."""
    is_baseline_correct = {
        image.path: not image.is_misclassified for image in baseline.metrics.evaluated_images
    }
    missing_classes = {*candidate.missing_classes, *baseline.missing_classes}
    labels = split.get_labels_by_path(include_negatives=True)
    outcomes = [
        (image.true_label, not image.is_misclassified, is_baseline_correct[image.path])
        for image in candidate.metrics.evaluated_images
        if image.path in is_baseline_correct and missing_classes.isdisjoint(labels[image.path])
    ]
    if not outcomes:
        raise UsageError(
            "--against has no images to compare: every image is a training image of one of the "
            "models, or belongs to a class that one of them does not have."
        )
    baseline_fields = {"model": baseline.metadata.name, "model_version": baseline.metadata.version}
    class_changes = {
        "classes_gained": baseline.missing_classes,
        "classes_lost": candidate.missing_classes,
    }
    return baseline_fields | compare_models(outcomes) | class_changes


def compare_precision(
    classifier: Classifier, settings: ModelSettings, evaluation: EvaluationResult
) -> dict[str, float]:
    """Measure the deviation from the fp32 probabilities on the images of `evaluation`."""
    paths = [image.path for image in evaluation.metrics.evaluated_images]
    comparison = PrecisionComparison()

    def iter_probabilities(source: Classifier) -> Iterator[FloatArray]:
        for _, outcome in infer_files(source, paths, PredictionOptions()):
            if not isinstance(outcome, ImageOutputs):
                raise outcome
            yield apply_activation(outcome.outputs["logits"], source.metadata.activation)

    fp32_settings = settings.model_copy(update={"precision": "fp32", "calibration": None})
    with (
        open_classifier(fp32_settings, classifier.metadata.labels.names) as reference,
        Progress("Comparing", len(paths)) as progress,
    ):
        for actual, expected in zip(
            iter_probabilities(classifier), iter_probabilities(reference), strict=True
        ):
            comparison.add_probabilities(actual, expected)
            progress.increment_count()
    return comparison.build_report()


def count_ood_images(directory: Path, split: Split) -> int:
    """Count the images in the --unrelated directory, which must be disjoint from `split`."""
    paths = {path.resolve() for path in find_images(directory)} if directory.is_dir() else set()
    if not paths:
        raise UsageError(
            f"--unrelated must be a directory that contains images, "
            f"but {escape_unprintable(directory)} "
            "is not."
        )
    if any(path.resolve() in paths for path in split.get_labels_by_path()):
        raise UsageError(
            f"--unrelated {escape_unprintable(directory)} overlaps the images being evaluated; "
            "move the unrelated images to a separate directory."
        )
    return len(paths)


def evaluate_ood_detection(
    classifier: Classifier, directory: Path, image_count: int
) -> dict[str, Any]:
    """Report the fraction of the images in `directory` that are detected as out-of-distribution."""
    if classifier.metadata.ood_detector is None:
        model_name = escape_unprintable(classifier.metadata.name)
        raise UsageError(
            f"--unrelated requires out-of-distribution detection, but {model_name} has no "
            "detector; remove --unrelated, or use a linear probe from `mixserve train`."
        )
    with Progress("Unrelated images", image_count) as progress:
        results = classify_files(classifier, find_images(directory), PredictionOptions(top_k=1))
        in_distribution_counts = Counter(
            result.familiar for _, result in progress.skip_errors(results)
        )
    scored_count = in_distribution_counts.total()
    if not scored_count:
        raise UsageError(
            f"No image in --unrelated {escape_unprintable(directory)} could be read; "
            "see the errors logged above."
        )
    return {
        "images": scored_count,
        "skipped": progress.skipped_count,
        "rejected": in_distribution_counts[False] / scored_count,
    }
