"""Confidence threshold selection, its use in predictions and sorting, and label error ranking."""

import csv
import re
import shutil

import numpy as np
import pytest
from PIL import Image

from app.evaluation.confusion import compute_wilson_interval
from app.evaluation.thresholds import PredictionOutcome, select_confidence_threshold
from testkit.images import CAT_PATH, write_color_dataset
from testkit.oracles import read_config


def test_selected_threshold_meets_target_accuracy_on_unseen_predictions():
    generator = np.random.default_rng(0)
    is_target_met = []
    for _ in range(100):
        outcomes = [
            PredictionOutcome(confidence, generator.random() < confidence, True)
            for confidence in generator.beta(4, 0.3, 300)
        ]
        unseen_confidences = generator.beta(4, 0.3, 10_000)
        if threshold := select_confidence_threshold(outcomes, 0.95):
            # A calibrated model's expected accuracy equals its mean confidence.
            accuracy = unseen_confidences[unseen_confidences >= threshold].mean()
            is_target_met.append(accuracy >= 0.95)
    assert len(is_target_met) >= 90
    assert np.mean(is_target_met) >= 0.95


def test_no_model_is_written_if_sample_is_too_small_for_target(
    run_train, dataset_directory, model_directory
):
    stdout, stderr = run_train(dataset_directory, "--target-accuracy", 0.95, status=1)
    assert "36 distinct images are too few" in stderr
    assert "at least 110" in stderr
    assert "Validation top-1" in stdout
    assert not model_directory.exists()


def test_inaccurate_model_reports_missed_target_and_majority_baseline(run_train, tmp_path):
    generator = np.random.default_rng(0)
    data_directory = tmp_path / "noise"
    for class_name, image_count in (("ok", 105), ("defect", 45)):
        (data_directory / class_name).mkdir(parents=True)
        for index in range(image_count):
            image = Image.fromarray(generator.integers(0, 256, (16, 16, 3), np.uint8))
            image.save(data_directory / class_name / f"{index}.png")
    stdout, stderr = run_train(data_directory, "--target-accuracy", 0.95, status=1)
    assert "Majority-class baseline: 70.00%" in stdout
    assert "The model cannot reach an accuracy of 95%" in stderr


def test_top1_and_threshold_intervals_use_same_sample_weight(run_train, dataset_directory):
    stdout, _ = run_train(dataset_directory, "--target-accuracy", 0.7)
    accuracy_pattern = r"(?P<accuracy>[\d.]+)% \(95% interval (?P<lower_bound>[\d.]+)%"
    top1_match = re.search(f"top-1: {accuracy_pattern}", stdout)
    threshold_match = re.search(f"with an accuracy of {accuracy_pattern}", stdout)
    accepted_count = round(36 * float(re.search(r"accepts ([\d.]+)%", stdout)[1]) / 100)
    for match, image_count in ((top1_match, 36), (threshold_match, accepted_count)):
        effective_count = image_count * 2 / 3
        correct_count = float(match["accuracy"]) / 100 * effective_count
        lower_bound, _ = compute_wilson_interval(correct_count, effective_count)
        assert float(match["lower_bound"]) == pytest.approx(100 * lower_bound, abs=0.06)
    assert float(threshold_match["lower_bound"]) >= 70


def test_stored_threshold_applies_to_predict_evaluate_and_retraining(
    run_train, run_predict, run_evaluate, dataset_directory, model_directory, tmp_path
):
    stdout, _ = run_train(dataset_directory, "--target-accuracy", 0.7)
    assert "The model's confidence threshold" in stdout
    threshold = read_config(model_directory)["min_probability"]
    training_image_path = dataset_directory / "red" / "0.png"
    ood_image_path = tmp_path / "white.png"
    Image.new("RGB", (32, 32), "white").save(ood_image_path)
    assert run_predict(training_image_path)["accepted"] is True
    assert run_predict(training_image_path, "--min-probability", 1)["accepted"] is False
    assert run_predict(ood_image_path, "--min-probability", 0.01)["accepted"] is False
    report, _ = run_evaluate(write_color_dataset(tmp_path / "new", images_per_class=5, seed=1))
    assert report["cut_off"]["min_probability"] == threshold
    _, stderr = run_train(dataset_directory, "--overwrite")
    assert "Keeping the previous model's --target-accuracy 0.7" in stderr


def test_sort_into_creates_symlinks_without_moving_inputs(
    run_train, command, dataset_directory, model_directory, tmp_path
):
    run_train(dataset_directory, "--target-accuracy", 0.7)
    input_directory = tmp_path / "input"
    output_directory = tmp_path / "sorted"
    for class_name in ("red", "blue"):
        (input_directory / class_name).mkdir(parents=True)
        shutil.copy(dataset_directory / class_name / "0.png", input_directory / class_name)
    Image.new("RGB", (32, 32), "white").save(input_directory / "white.png")

    def sort_images(*flags):
        """Run `predict --sort-into`, and return the target of each symlink."""
        flags = ["--model", model_directory, "--backend", "torch", *flags]
        status, _, _ = command("predict", input_directory, "--sort-into", output_directory, *flags)
        assert status == 0
        return {
            str(path.relative_to(output_directory)): path.readlink()
            for path in output_directory.glob("*/*.png")
        }

    assert sort_images() == {
        "red/0.png": input_directory / "red" / "0.png",
        "blue/0.png": input_directory / "blue" / "0.png",
        "review/white.png": input_directory / "white.png",
    }
    assert sort_images("--min-probability", 1).keys() == {
        "review/0.png",
        "review/0 (2).png",
        "review/white.png",
    }
    assert len(list(input_directory.rglob("*.png"))) == 3
    _, _, stderr = command("predict", input_directory, "--sort-into", dataset_directory)
    assert "neither an empty directory nor the output of an earlier run" in stderr


def test_multi_label_sorting_links_every_class_above_threshold(command, tmp_path):
    flags = ["--activation", "sigmoid", "--min-probability", 0.001, "--backend", "torch"]
    for top_k in (5, 1):
        _, stdout, _ = command(
            "predict", CAT_PATH, *flags, "--top-k", top_k, "--sort-into", tmp_path
        )
        assert stdout.count("%") == top_k
        assert len(list(tmp_path.glob(f"*/{CAT_PATH.name}"))) == 10


def test_mislabeled_image_ranks_first_among_label_errors(run_train, dataset_directory, tmp_path):
    data_directory = shutil.copytree(dataset_directory, tmp_path / "data")
    mislabeled_path = data_directory / "blue" / "mislabeled.png"
    (data_directory / "red" / "0.png").rename(mislabeled_path)
    csv_path = tmp_path / "label_errors.csv"
    run_train(data_directory, "--suspects", csv_path)
    with csv_path.open() as stream:
        first_row = next(csv.DictReader(stream))
    assert float(first_row.pop("probability")) == pytest.approx(1, abs=0.5)
    assert first_row == {"path": str(mislabeled_path), "truth": "blue", "label": "red"}
