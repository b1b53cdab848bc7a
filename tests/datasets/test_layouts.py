"""Detection of splits and classes from a dataset's directory layout."""

import json
import re
import shutil

import pytest

from app.cli.metrics_report import print_class_metrics
from app.datasets.layouts import load_evaluation_split, load_training_splits
from app.datasets.splits import Split
from app.errors import UsageError
from app.evaluation.confusion import ConfusionMatrix
from testkit.images import CAT_PATH, create_image, encode_image

JPEG_BYTES = encode_image(create_image(), "JPEG")


def create_layout(root, layout):
    """Create a directory with one image for each space-separated entry of `layout`.

    An entry that ends in a slash expands to the class directories `cat` and `dog` inside it.
    """
    for entry in layout.split():
        for name in (f"{entry}cat", f"{entry}dog") if entry.endswith("/") else (entry,):
            (root / name).mkdir(parents=True)
            (root / name / "0.jpg").write_bytes(JPEG_BYTES)
    return root


@pytest.mark.parametrize(
    ("layout", "training_name", "validation_name", "evaluation_name"),
    [
        ("train/ val/", "train", "val", "val"),
        ("train/ valid/ test/", "train", "valid", "test"),
        ("TRAIN/ Validation/", "TRAIN", "Validation", "Validation"),
        ("Training/ Testing/", "Training", "Testing", "Testing"),
        ("training_set/ test_set/", "training_set", "test_set", "test_set"),
        ("train/ val/ test samples", "train", "val", "val"),
        ("train/ val/Cat val/DOG", "train", "val", "val"),
        ("train/train/ test/test/", "train", "test", "test"),
        ("a_train/a_train/ a_test/a_test/ a_pred/a_pred", "a_train", "a_test", "a_test"),
    ],
)
def test_splits_are_detected_by_directory_name(
    tmp_path, layout, training_name, validation_name, evaluation_name
):
    training, validation = load_training_splits(create_layout(tmp_path, layout))
    assert training.source.name == training_name
    assert validation.source.name == validation_name
    assert list(training.classes) == ["cat", "dog"]
    assert list(validation.classes) == ["cat", "dog"]
    assert load_evaluation_split(tmp_path).source.name == evaluation_name


@pytest.mark.parametrize("layout", ["train/", "train/ test"])
def test_training_only_dataset_has_no_validation_or_evaluation_split(tmp_path, layout):
    training, validation = load_training_splits(create_layout(tmp_path, layout))
    assert list(training.classes) == ["cat", "dog"]
    assert validation is None
    with pytest.raises(UsageError, match="no test or validation split"):
        load_evaluation_split(tmp_path)


@pytest.mark.parametrize("layout", ["car train", "car/red train/steam train/diesel"])
def test_train_directory_beside_class_directory_is_a_class(tmp_path, layout):
    training, _ = load_training_splits(create_layout(tmp_path, layout))
    assert list(training.classes) == ["car", "train"]
    assert list(load_evaluation_split(tmp_path).classes) == ["car", "train"]


@pytest.mark.parametrize(
    ("layout", "error_pattern"),
    [
        ("train val", "no class subdirectories"),
        ("train/ val/ valid/", "both the validation split"),
        ("val/ test/", "no training split"),
        ("train/ val/bird", "not a class of"),
    ],
)
def test_ambiguous_layout_is_rejected(tmp_path, layout, error_pattern):
    with pytest.raises(UsageError, match=error_pattern):
        load_training_splits(create_layout(tmp_path, layout))


def test_two_directories_with_train_suffix_are_classes(tmp_path):
    training, _ = load_training_splits(create_layout(tmp_path, "freight_train steam_train"))
    assert list(training.classes) == ["freight_train", "steam_train"]


def test_class_names_that_differ_in_case_are_merged(tmp_path, capsys):
    training, _ = load_training_splits(create_layout(tmp_path, "Glass glass paper"))
    image_counts = {name: len(paths) for name, paths in training.classes.items()}
    assert image_counts == {"glass": 2, "paper": 1}
    assert "Merging 'Glass' and 'glass' into one class" in capsys.readouterr().err


def test_skipped_images_and_empty_classes_are_logged(run_train, dataset_directory, tmp_path):
    data_directory = shutil.copytree(dataset_directory, tmp_path / "data")
    (data_directory / "yellow").mkdir()
    shutil.copy(CAT_PATH, data_directory / "top_level.png")
    _, stderr = run_train(data_directory)
    assert re.search(r"Skipping 1 image.*top_level\.png", stderr)
    assert re.search("Skipping the classes that have no image.*yellow", stderr)


def test_single_class_dataset_is_rejected(run_train, tmp_path):
    create_layout(tmp_path / "data", "train/images valid/images")
    _, stderr = run_train(tmp_path / "data", status=2)
    assert "at least 2 classes, but the data has 1" in stderr


def test_kaggle_nested_and_csv_layouts_are_loaded(shared_data):
    training, validation = load_training_splits(shared_data / "delivered" / "kaggle_nested")
    assert len(training.classes) == 3
    assert validation.source.name == "seg_test"
    training, _ = load_training_splits(shared_data / "delivered" / "kaggle_csv")
    assert training.source.name == "train.csv"
    assert len(training.classes) == 2


def test_explicit_validation_directory_is_excluded_from_training(tmp_path):
    create_layout(tmp_path, "cat dog reserved/")
    validation_directory = tmp_path / "reserved"
    training, validation = load_training_splits(tmp_path, validation_directory)
    assert list(training.classes) == ["cat", "dog"]
    assert list(validation.classes) == ["cat", "dog"]
    with pytest.raises(UsageError, match=r"Every image in .* is a training image"):
        load_training_splits(validation_directory, validation_directory)


def test_evaluate_reports_the_scored_split(command, tmp_path):
    create_layout(tmp_path, "train/ valid/ test/")
    for index in range(3):
        (tmp_path / "test" / "cat" / f"{index}.jpg").write_bytes(CAT_PATH.read_bytes())
    (tmp_path / "test" / "dog" / "0.jpg").write_bytes(CAT_PATH.read_bytes())
    _, stdout, stderr = command("evaluate", tmp_path, "--json", "--backend", "torch")
    report = json.loads(stdout)
    assert report["split"] == "test"
    assert report["top1"] == 0.75
    assert report["balanced_accuracy"] == 0.5
    assert "(the test split): 4 images in 2 classes: cat (3), dog (1)" in stderr


def test_summary_and_class_metrics_are_truncated_for_1000_classes(tmp_path, capsys):
    class_names = [f"c{index}" for index in range(1000)]
    assert "970 more" in Split(tmp_path, dict.fromkeys(class_names, (CAT_PATH,))).format_summary()
    confusion_matrix = ConfusionMatrix(class_names)
    for index in range(1000):
        confusion_matrix.add_prediction(index, [min(index, 998)])
    print_class_metrics(confusion_matrix.build_report())
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) < 60
    assert lines[2].startswith("c999")
