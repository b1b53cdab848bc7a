import argparse
import json
import logging
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from app.cli.flags import add_flags, read_flags
from app.cli.metrics_report import (
    format_top1_accuracy,
    print_class_metrics,
    print_comparison,
    print_confidence_thresholds,
)
from app.datasets.options import TableOptions
from app.errors import UsageError
from app.settings import ModelSettings
from app.telemetry.progress import escape_unprintable

if TYPE_CHECKING:
    from app.datasets.splits import Split
    from app.evaluation.evaluator import EvaluationResult

logger = logging.getLogger("mixserve")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "data", type=Path, metavar="DATA", help="class directories, splits, or a label table"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument(
        "--against", metavar="MODEL", help="report fixes and regressions relative to this baseline"
    )
    parser.add_argument(
        "--include-training", action="store_true", help="also score the model's training images"
    )
    parser.add_argument(
        "--first-index",
        type=int,
        choices=(0, 1),
        help="the labels are class indices, counted from this number",
    )
    parser.add_argument(
        "--compare-fp32", action="store_true", help="report how far --precision deviates from fp32"
    )
    parser.add_argument(
        "--mistakes", type=Path, metavar="FILE.csv", help="write a row for each misclassification"
    )
    parser.add_argument(
        "--report", type=Path, metavar="FILE.html", help="write a self-contained HTML report"
    )
    parser.add_argument(
        "--training-photos",
        type=Path,
        metavar="DIR",
        help="directory of the training images, for the nearest neighbors in --report",
    )
    parser.add_argument(
        "--unrelated",
        type=Path,
        metavar="DIR",
        help="out-of-distribution (OOD) images; reports the fraction that the model rejects",
    )
    add_flags(parser, TableOptions, "files and label tables")
    add_flags(parser, ModelSettings, "model")
    parser.epilog = "The exit status is 1 if any file was skipped, and 2 if the command failed."


def run_command(arguments: argparse.Namespace) -> int:
    settings = read_flags(arguments, ModelSettings)
    table_options = read_flags(arguments, TableOptions)
    training_directory = arguments.training_photos
    if training_directory and not (arguments.report and training_directory.is_dir()):
        raise UsageError(
            f"--training-photos {escape_unprintable(training_directory)} must be a directory, "
            "and requires --report."
        )

    from app.datasets.layouts import find_adjacent_training_images, load_evaluation_split
    from app.evaluation.report.page import render_page
    from app.evaluation.report.writers import check_output_paths, write_page, write_predictions_csv
    from app.images.discovery import find_images

    check_output_paths(arguments.mistakes, arguments.report)
    split = load_evaluation_split(arguments.data, table_options)
    result, report = _evaluate_split(arguments, split, settings, table_options.multi_label)
    if arguments.json:
        print(json.dumps(report))
    else:
        _print_report(report)
    if arguments.mistakes:
        write_predictions_csv(
            arguments.mistakes, "--mistakes", result.metrics.get_misclassified_images()
        )
    if arguments.report:
        training_paths = (
            find_images(training_directory)
            if training_directory
            else find_adjacent_training_images(arguments.data, split, table_options)
        )
        write_page(arguments.report, render_page(report, result, training_paths))
    return 1 if report["skipped"] or report.get("unrelated", {}).get("skipped") else 0


def _evaluate_split(
    arguments: argparse.Namespace, split: "Split", settings: ModelSettings, is_multi_label: bool
) -> tuple["EvaluationResult", dict[str, Any]]:
    from app.evaluation import evaluator
    from app.pipeline.bulk import open_classifier

    ood_count = arguments.unrelated and evaluator.count_ood_images(arguments.unrelated, split)
    logger.info(f"Scoring {split.format_summary()}")
    has_custom_labels = bool(settings.labels)
    optional_sections = {}
    with ExitStack() as stack:
        all_settings = [settings]
        if arguments.against:
            all_settings.append(settings.copy_for_model(arguments.against))
        classifiers = [
            stack.enter_context(open_classifier(model_settings, [*split.classes]))
            for model_settings in all_settings
        ]
        all_metadata = [classifier.metadata for classifier in classifiers]
        evaluator.check_classes_match(
            split, has_custom_labels, arguments.first_index, *all_metadata
        )
        # Runs before scoring to fail fast, because it raises if the model has no OOD detector.
        if ood_count:
            optional_sections["unrelated"] = evaluator.evaluate_ood_detection(
                classifiers[0], arguments.unrelated, ood_count
            )
        result, *baseline_results = (
            evaluator.evaluate_model(
                classifier,
                split,
                bool(model_settings.labels),
                is_multi_label,
                arguments.include_training,
                arguments.first_index,
            )
            for classifier, model_settings in zip(classifiers, all_settings, strict=True)
        )
        metadata = result.metadata
        model_fields = {
            "model": metadata.name,
            "precision": result.precision,
            "model_version": metadata.version,
        }
        metric_fields = result.metrics.build_report(metadata.confidence_threshold)
        if arguments.compare_fp32:
            optional_sections["against_fp32"] = evaluator.compare_precision(
                classifiers[0], settings, result
            )
    if baseline_results:
        optional_sections["against"] = evaluator.compare_with_baseline(
            result, baseline_results[0], split
        )
    dataset_fields = {
        "folder": str(split.source),
        "split": split.role,
        "skipped": result.skipped_count,
        "training_images": result.training_image_count,
        "training_included": arguments.include_training,
    }
    return result, model_fields | dataset_fields | metric_fields | optional_sections


def _print_report(report: dict[str, Any]) -> None:
    print_class_metrics(report)
    print_confidence_thresholds(report)
    if report["split"]:
        print(f"Scored the {report['split']} split, {escape_unprintable(report['folder'])}")
    top5 = f", top-5 {report['top5']:.2%}" if "top5" in report else ""
    print(
        f"{escape_unprintable(report['model'])} in {report['precision']}: "
        f"top-1 {report['top1']:.2%}{top5} "
        f"on {report['images']:,} images ({report['skipped']} skipped)"
    )
    if training_image_count := report["training_images"]:
        action = "Included, which inflates accuracy" if report["training_included"] else "Excluded"
        print(f"{action}: {training_image_count:,} training images of the model")
    print(f"Top-1: {format_top1_accuracy(report)}")
    print(f"Calibration error: {report['calibration_error']:.3f}")
    if "kept" in report:
        print(f"Accepted as in-distribution: {report['kept']:.2%} of the labelled images")
    if ood_report := report.get("unrelated"):
        print(
            f"Rejected: {ood_report['rejected']:.2%} of {ood_report['images']:,} "
            f"out-of-distribution images ({ood_report['skipped']} skipped)"
        )
    if comparison := report.get("against_fp32"):
        print(
            "Against fp32: {top1_agreement:.2%} of top-1 predictions are the same; an image's "
            "largest probability change is {mean_probability_change:.4f} on average and "
            "{max_probability_change:.4f} at most".format(**comparison)
        )
    if "against" in report:
        print_comparison(report["against"])
