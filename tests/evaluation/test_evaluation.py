"""The metrics, misclassification CSV and HTML report of `evaluate`."""

import csv
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from app.cli.metrics_report import format_top1_accuracy
from app.evaluation.comparison import compute_mcnemar_p_value
from app.evaluation.confusion import ConfusionMatrix, compute_wilson_interval
from app.evaluation.evaluator import EvaluationResult
from app.evaluation.metrics import MetricsAccumulator
from app.evaluation.report.page import render_page
from app.evaluation.report.writers import write_page, write_predictions_csv
from models.loading import load_model
from testkit.images import (
    CAT_PATH,
    build_orientation_exif,
    create_image,
    encode_image,
    write_color_dataset,
)
from testkit.pages import XSS_MARKUP, browser  # noqa: F401
from testkit.servers import REPO_ROOT

COLOR_MODEL_DIRECTORY = REPO_ROOT / "tests" / "fixtures" / "format-2"
REPORT_METADATA = {
    "model": XSS_MARKUP,
    "model_version": "0",
    "precision": "fp32",
    "folder": "f",
    "skipped": 0,
    "training_images": 0,
}
PHONE_VIEWPORT = {"width": 375, "height": 700}


def build_logits(class_index, probability=0.9, class_count=2):
    """Return logits whose softmax is `probability` at `class_index`, and uniform elsewhere."""
    other_probability = max(1e-12, (1 - probability) / (class_count - 1))
    probabilities = np.full(class_count, other_probability, np.float32)
    probabilities[class_index] = probability
    return np.log(probabilities)


@pytest.mark.parametrize(
    ("correct_count", "total_count", "expected"),
    # The examples in Newcombe (1998), "Two-sided confidence intervals for the single proportion".
    [(81, 263, [0.2553, 0.3662]), (0, 20, [0, 0.1611]), (1, 29, [0.0061, 0.1718])],
)
def test_wilson_interval_matches_published_examples(correct_count, total_count, expected):
    assert compute_wilson_interval(correct_count, total_count) == pytest.approx(expected, abs=1e-4)


def test_report_has_class_precision_and_formats_top1_with_interval():
    confusion_matrix = ConfusionMatrix("ab")
    for true_index in (0, 0, 0, 1):
        confusion_matrix.add_prediction(true_index, [0, 1])
    report = confusion_matrix.build_report()
    assert [row["precision"] for row in report["classes"]] == [0.75, None]
    report["interval"] = compute_wilson_interval(3, 4)
    assert format_top1_accuracy(report) == "75.00% (95% interval 30.1% to 95.4%)"


def test_report_has_calibration_error_and_in_distribution_fraction():
    metrics = MetricsAccumulator("ab")
    for predicted_index, probability in ((0, 1.0), (1, 0.95), (0, 0.55), (0, 0.65)):
        logits = build_logits(predicted_index, probability)
        metrics.add_prediction(CAT_PATH, [0], logits, is_in_distribution=probability != 0.65)
    report = metrics.build_report()
    assert report["calibration_error"] == pytest.approx((0.95 + 0.45 + 0.35) / 4)
    assert report["kept"] == 0.75


def test_mcnemar_p_value_is_one_without_discordant_pairs():
    # SciPy's binomtest requires at least one trial, so test_oracles.py cannot cover this case.
    assert compute_mcnemar_p_value(0, 0) == pytest.approx(1)


def test_evaluate_reports_rejected_fraction_of_ood_images(command, tmp_path):
    data_directory = write_color_dataset(tmp_path / "data", images_per_class=1)
    ood_directory = tmp_path / "ood"
    ood_directory.mkdir()
    shutil.copy(CAT_PATH, ood_directory)
    for color in ("white", "black", "yellow", "cyan"):
        Image.new("RGB", (32, 32), color).save(ood_directory / f"{color}.png")
    model_flags = ["--model", COLOR_MODEL_DIRECTORY, "--backend", "torch"]
    _, stdout, _ = command("predict", ood_directory, *model_flags, "--format", "jsonl")
    rejected_count = sum(not json.loads(line)["familiar"] for line in stdout.splitlines())
    assert 0 < rejected_count < 5
    (ood_directory / "truncated.png").write_bytes(CAT_PATH.read_bytes()[:1000])
    status, stdout, stderr = command(
        "evaluate", data_directory, *model_flags, "--unrelated", ood_directory, "--json"
    )
    assert status == 1
    assert "truncated.png" in stderr
    expected = {"images": 5, "skipped": 1, "rejected": rejected_count / 5}
    assert json.loads(stdout)["unrelated"] == expected


def test_misclassification_csv_escapes_formulas_and_undecodable_paths(tmp_path):
    metrics = MetricsAccumulator(["=1+1", 'two\n"lines"'])
    metrics.add_prediction(Path("a.png"), [1], build_logits(0, 0.6))
    metrics.add_prediction(Path(os.fsdecode(b"@\xff.png")), [0], build_logits(1, 0.8))
    write_predictions_csv(tmp_path / "m.csv", "--mistakes", metrics.get_misclassified_images())
    with (tmp_path / "m.csv").open(newline="", encoding="utf-8") as stream:
        header, *rows = csv.reader(stream)
    assert header == ["path", "truth", "label", "probability"]
    assert [[*row[:3], float(row[3])] for row in rows] == [
        ["'@\\xff.png", "'=1+1", 'two\n"lines"', pytest.approx(0.8)],
        ["a.png", 'two\n"lines"', "'=1+1", pytest.approx(0.6)],
    ]


@pytest.fixture
def image_directory(tmp_path, monkeypatch):
    """The relative path of a two-class dataset, in a temporary working directory."""
    monkeypatch.chdir(tmp_path)
    for name in ("images/cat/a.png", "images/ship/b.png", "other/nested/c.png"):
        Path(name).parent.mkdir(parents=True)
        Path(name).write_bytes(CAT_PATH.read_bytes())
    Path("empty").mkdir()
    Path("notes").write_text("user content")
    return "images"


def test_output_flag_overwrites_only_its_earlier_output(command, image_directory):
    flags = ["--backend", "torch", "--json", "--mistakes", "m.csv", "--report", "r.html"]
    for _ in range(2):
        status, stdout, _ = command("evaluate", image_directory, *flags)
        assert status == 0
    assert "kept" not in json.loads(stdout)
    assert Path("m.csv").read_text().splitlines()[1].startswith("images/ship/b.png,ship,cat,0.")
    assert Path("r.html").read_text().count("data:image/jpeg") == 2
    status, _, _ = command("evaluate", image_directory, "--report", "m.csv")
    assert status == 2


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        ("--report missing/r.html", "does not exist"),
        ("--report notes", "not an earlier output"),
        ("--mistakes notes", "not an earlier output"),
        ("--mistakes empty", "not an earlier output"),
        (f"--mistakes {'x' * 240}", "cannot be written"),
        ("--mistakes a --report a", "the same file"),
        ("--unrelated empty", "must be a directory that contains images"),
        ("--unrelated missing", "must be a directory that contains images"),
        ("--unrelated images/cat", "overlaps"),
        ("--unrelated other --backend torch", "requires out-of-distribution detection"),
    ],
)
def test_invalid_flags_are_rejected_before_evaluation(
    command, image_directory, flags, expected_message, monkeypatch
):
    monkeypatch.setattr(
        "app.evaluation.evaluator.evaluate_model",
        lambda *_: pytest.fail(f"evaluate_model was called despite the invalid flags {flags!r}"),
    )
    status, _, stderr = command("evaluate", image_directory, *flags.split())
    assert status == 2
    assert expected_message in stderr.splitlines()[-1]
    assert Path("notes").read_text() == "user content"


def test_html_report_states_displayed_and_total_counts_of_confused_pair(command, tmp_path):
    (tmp_path / "data" / "ship").mkdir(parents=True)
    for index in range(11):
        shutil.copy(CAT_PATH, tmp_path / "data" / "ship" / f"{index}.png")
    command("evaluate", tmp_path / "data", "--backend", "torch", "--report", tmp_path / "r.html")
    html = (tmp_path / "r.html").read_text()
    assert "ship and cat: 6 of 11 misclassifications" in html
    assert "--mistakes FILE.csv</code> lists all 11" in html


def test_html_report_with_1000_classes_is_compact_and_escaped(browser, tmp_path):  # noqa: F811
    image_path = tmp_path / os.fsdecode(b"<i>\xff\n.jpg")
    image_path.write_bytes(
        encode_image(create_image(96, 48), "JPEG", exif=build_orientation_exif(6))
    )
    metrics = MetricsAccumulator([f'">{XSS_MARKUP}{index}' for index in range(1000)])
    metrics.add_prediction(image_path, [999], build_logits(998, 0.99, 1000))
    for index in range(1000):
        logits = build_logits(index - index % 2, 0.9, 1000)
        metrics.add_prediction(tmp_path / "deleted.png", [index], logits)
    evaluation = EvaluationResult(load_model("mixer-cifar10").metadata, "fp32", metrics, [])
    report_path = tmp_path / "r.html"
    write_page(report_path, render_page(REPORT_METADATA | metrics.build_report(), evaluation, []))
    page = browser.new_page(viewport=PHONE_VIEWPORT)
    requested_urls = []
    page.on("request", lambda request: requested_urls.append(request.url))
    page.goto(report_path.as_uri())
    assert report_path.stat().st_size < 300_000
    assert requested_urls == [report_path.as_uri()]
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE_VIEWPORT["width"]
    assert page.locator("script, [onerror]").count() == 0
    assert page.locator(".classes tr:has(td[style])").count() == 1000
    assert page.locator(".matrix tbody tr").count() == 20
    assert page.locator(".matrix tbody td").all_inner_texts()[:2] == ["", "2"]
    assert page.locator("figure b").first.inner_text() == f'">{XSS_MARKUP}999'
    assert page.locator("figure small").first.inner_text().endswith("<i>\\xff\\n.jpg")
    thumbnail = page.locator("img").first
    assert thumbnail.evaluate("image => [image.naturalWidth, image.naturalHeight]") == [112, 224]


def test_evaluate_excludes_training_images_by_default(
    run_train, run_evaluate, dataset_directory, tmp_path
):
    run_train(dataset_directory)
    _, stderr = run_evaluate(dataset_directory, status=2)
    assert "was trained on all 36" in stderr
    mixed_directory = write_color_dataset(tmp_path / "mixed", images_per_class=4, seed=1)
    shutil.copy(dataset_directory / "red" / "0.png", mixed_directory / "red" / "renamed.png")
    Image.open(dataset_directory / "red" / "1.png").save(mixed_directory / "red" / "re encoded.bmp")
    report, stderr = run_evaluate(mixed_directory)
    assert report["images"] == 12
    assert report["training_images"] == 2
    assert "Excluding 2 images" in stderr
    report, _ = run_evaluate(mixed_directory, "--include-training")
    assert report["images"] == 14


def test_comparison_excludes_class_missing_from_baseline(
    run_train, run_evaluate, dataset_directory, model_directory, tmp_path
):
    baseline_data_directory = shutil.copytree(
        dataset_directory, tmp_path / "baseline", ignore=shutil.ignore_patterns("blue")
    )
    for old_name, new_name in (("red", "swap"), ("green", "red"), ("swap", "green")):
        (baseline_data_directory / old_name).rename(baseline_data_directory / new_name)
    run_train(baseline_data_directory)
    run_train(dataset_directory, "--overwrite")
    evaluation_directory = write_color_dataset(tmp_path / "new", images_per_class=10, seed=1)
    report, _ = run_evaluate(evaluation_directory, "--against", model_directory / "previous")
    comparison = report["against"]
    assert comparison["images"] == 20
    assert comparison["classes_gained"] == ["blue"]
    assert comparison["fixed"] >= 15
    assert comparison["broken"] <= 1
    assert comparison["p_value"] < 0.01


def test_html_report_shows_nearest_training_image_beside_misclassification(
    browser,  # noqa: F811
    run_train,
    run_evaluate,
    tmp_path,
):
    long_name = "corrugated cardboard, wet or torn"
    training_directory = tmp_path / "data" / "train"
    validation_directory = tmp_path / "data" / "val"
    for directory, images_per_class in ((training_directory, 12), (validation_directory, 4)):
        write_color_dataset(directory, images_per_class, seed=images_per_class)
        (directory / "red").rename(directory / long_name)
    run_train(training_directory)
    mislabeled_path = validation_directory / "blue" / "mislabeled.png"
    (validation_directory / long_name / "0.png").rename(mislabeled_path)
    run_evaluate(validation_directory, "--report", tmp_path / "r.html")
    page = browser.new_page(viewport=PHONE_VIEWPORT)
    page.goto((tmp_path / "r.html").as_uri())
    assert page.locator("h3").first.inner_text() == f"blue and {long_name}: 1 misclassification"
    image_caption, neighbor_caption = page.locator(".with-neighbors small").all_inner_texts()[:2]
    assert image_caption.endswith("mislabeled.png")
    assert f"train/{long_name}/" in neighbor_caption
    overflow_script = (
        "cell => cell.scrollWidth > cell.clientWidth || cell.scrollHeight > cell.clientHeight"
    )
    assert not any(cell.evaluate(overflow_script) for cell in page.locator("th, th span").all())
