"""Print a model's metrics, for both `train` and `evaluate`."""

from typing import Any

from app.cli.text_tables import print_table
from app.telemetry.progress import escape_unprintable, format_truncated_list

MAX_PRINTED_CLASSES = 50


def format_top1_accuracy(report: dict[str, Any]) -> str:
    """Format the top-1 accuracy in `report`, with its 95% confidence interval."""
    low, high = report["interval"]
    return f"{report['top1']:.2%} (95% interval {low:.1%} to {high:.1%})"


def print_class_metrics(report: dict[str, Any]) -> None:
    """Print the per-class metrics and the most frequently confused pairs of classes."""
    columns = {"label": "Class", "images": "Images"}
    if "mean_average_precision" in report:
        columns["average_precision"] = "Average precision"
    if report.get("multi_label"):
        columns |= {"precision": "Precision", "recall": "Recall"}
    else:
        columns |= {"top1": "Recall", "top5": "Top-5"}
    classes = report["classes"]
    if len(classes) > MAX_PRINTED_CLASSES:
        print(f"The lowest-scoring {MAX_PRINTED_CLASSES} of {len(classes):,} classes:")
        sort_column = [*columns][2]
        classes = sorted(classes, key=lambda row: row[sort_column])[:MAX_PRINTED_CLASSES]
    print_table([*columns.values()], [[row[column] for column in columns] for row in classes])
    if report.get("confused"):
        print()
        confusion_rows = [[*row.values()] for row in report["confused"]]
        print_table(["Class", "Predicted as", "Images"], confusion_rows)
    print()
    if "balanced_accuracy" in report:
        print(f"Balanced accuracy (mean per-class recall): {report['balanced_accuracy']:.2%}")
        print(f"Majority-class baseline: {report['majority_baseline']:.2%}")
    if "mean_average_precision" in report:
        print(f"Mean average precision: {report['mean_average_precision']:.2%}")


def print_confidence_thresholds(report: dict[str, Any]) -> None:
    """Print the coverage and the selective accuracy at each confidence threshold."""
    rows = [
        [f"{row['min_probability']:g}", row["accepted"], row["accuracy"]]
        for row in report["cut_offs"]
    ]
    print()
    print_table(["Confidence threshold", "Accepted", "Accuracy if accepted"], rows)
    print()
    if operating_point := report.get("cut_off"):
        accuracy_text = ""
        if operating_point["interval"]:
            accuracy = format_top1_accuracy(
                {**operating_point, "top1": operating_point["accuracy"]}
            )
            accuracy_text = f", with an accuracy of {accuracy} on those"
        threshold = operating_point["min_probability"]
        coverage = operating_point["accepted"]
        print(
            f"The model's confidence threshold, {threshold:.3f}, "
            f"accepts {coverage:.1%}{accuracy_text}"
        )


def print_comparison(comparison: dict[str, Any]) -> None:
    """Print the fixes and regressions relative to a baseline model, with McNemar's p-value."""
    baseline_name = escape_unprintable(comparison["model"])
    image_count = comparison["images"]
    print(
        f"\nAgainst {baseline_name}, on {image_count:,} images: {comparison['fixed']:,} fixed and "
        f"{comparison['broken']:,} regressed, accuracy from "
        f"{comparison['right_before'] / image_count:.2%} to {comparison['right'] / image_count:.2%}"
    )
    p_value = comparison["p_value"]
    significance = "statistically significant" if p_value < 0.05 else "not significant"
    print(f"The difference is {significance} (McNemar's test, p = {p_value:.2g})")
    for key, model_name in (("classes_gained", baseline_name), ("classes_lost", "this model")):
        if comparison[key]:
            print(
                f"Not compared, since {model_name} lacks them: "
                f"{format_truncated_list(comparison[key])}"
            )
    changed_classes = sorted(comparison["classes"], key=lambda row: -row["fixed"] - row["broken"])
    if changed_classes:
        rows = [[*row.values()] for row in changed_classes[:MAX_PRINTED_CLASSES]]
        print_table(["Class", "Fixed", "Regressed"], rows)
