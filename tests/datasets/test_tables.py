"""Label tables in the formats that spreadsheets, data frames and labelling tools write."""

import json

import numpy as np
import pytest
from PIL import Image

from app.datasets.layouts import load_training_splits
from app.datasets.options import TableOptions
from app.errors import UsageError
from testkit.images import build_solid_png
from testkit.oracles import read_config

BASE_CSV = "file,label\n007.png,café\n8.png,café\n9.png,tin can\n10.png,tin can\n"
EXPECTED_LABELS = {
    "007.png": ["café"],
    "8.png": ["café"],
    "9.png": ["tin can"],
    "10.png": ["tin can"],
}
ROWS = [line.split(",") for line in BASE_CSV.splitlines()[1:]]
CSV_VARIANTS = {
    "plain": BASE_CSV,
    "Excel CSV UTF-8": "\ufeff" + BASE_CSV.replace("\n", "\r\n"),
    "CR line endings": BASE_CSV.replace("\n", "\r"),
    "semicolons": BASE_CSV.replace(",", ";"),
    "sep directive": "sep=;\n" + BASE_CSV.replace(",", ";"),
    "tabs": BASE_CSV.replace(",", "\t"),
    "quoted cells": "".join(f'"{name}","{label}"\n' for name, label in [("file", "label"), *ROWS]),
    "padded cells": BASE_CSV.replace(",", " , "),
    "empty cells": BASE_CSV.replace("\n", ",,\n") + ",,,\n\n",
    "title row": "My labels,\n,\n" + BASE_CSV,
    "separator row": BASE_CSV.replace("label\n", "label\n-,-\n").replace("label", "kind"),
    "no header": BASE_CSV.partition("\n")[2],
    "swapped columns": "Class,Image\n" + "".join(f"{label},{name}\n" for name, label in ROWS),
    "data frame index": ",id,kind\n"
    + "".join(f"{index},{name},{label}\n" for index, (name, label) in enumerate(ROWS, 7)),
    "no extension": BASE_CSV.replace(".png", ""),
    "no leading zeros": BASE_CSV.replace(".png", "").replace("007", "7"),
    "subdirectory": "file,label\n" + "".join(f"batch_01/{name},{label}\n" for name, label in ROWS),
    "Windows paths": "file,label\n"
    + "".join(f"C:\\me\\batch_01\\{name},{label}\n" for name, label in ROWS),
    "Unicode NFD": BASE_CSV.replace("8.png,café", "8.png,cafe\u0301"),
    "duplicate row": BASE_CSV + "9.png,tin can\n",
    "one-hot": "filename, café, tin can\n007.png, 1, 0\n8.png, 1, 0\n9.png, 0, 1\n10.png, 0, 1\n",
}


@pytest.fixture
def load_splits(tmp_path):
    """A function that writes a table beside four images and loads the directory's splits."""
    (tmp_path / "batch_01").mkdir()
    for name in EXPECTED_LABELS:
        (tmp_path / "batch_01" / name).write_bytes(build_solid_png("red"))

    def load_splits(content, file_name="labels.csv", **options):
        content_bytes = content.encode() if isinstance(content, str) else content
        (tmp_path / file_name).write_bytes(content_bytes)
        return load_training_splits(tmp_path, options=TableOptions(**options))

    return load_splits


def get_labels_by_name(split):
    return {path.name: labels for path, labels in split.get_labels_by_path().items()}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variants_parse_to_same_labels(load_splits, variant):
    training, _ = load_splits(CSV_VARIANTS[variant])
    assert get_labels_by_name(training) == EXPECTED_LABELS


def test_jsonl_table_is_parsed(load_splits):
    lines = (json.dumps({"file_name": f"batch_01/{name}", "label": label}) for name, label in ROWS)
    training, _ = load_splits("\n".join(lines), "metadata.jsonl")
    assert get_labels_by_name(training) == EXPECTED_LABELS


@pytest.mark.parametrize(
    ("content", "error_pattern"),
    [
        (BASE_CSV.encode("cp1252"), "not UTF-8"),
        (BASE_CSV.encode("utf-16"), "not UTF-8"),
        (BASE_CSV + '8.png,"open', "cannot be read from row 6"),
        (BASE_CSV + "8.png,a,b", "Row 6 .* has 3 cells, but there are 2 columns"),
        ("file,a,b\n8.png,x,y\n9.png,x,y\n10.png,z,z", "--label-column"),
        ("file,label\n8.png,a\n9.png,b\n10.png,a b", "one label or a list"),
        ("file,label,split\n8.png,a,holdout", "the split 'holdout'"),
    ],
)
def test_malformed_or_ambiguous_table_is_rejected_with_cause(load_splits, content, error_pattern):
    with pytest.raises(UsageError, match=error_pattern):
        load_splits(content)


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        ("8.png,a\n8.png,b\n9.png,b", {}),
        ("8.png,a;b\n9.png,b", {}),
        ("8.png,\"['a', 'b']\"\n9.png,['b']", {}),
        ("8.png,a b\n9.png,b", {"label_separator": " "}),
    ],
)
def test_multi_label_notations_are_parsed(load_splits, rows, options):
    training, _ = load_splits(f"file,label\n{rows}", **options)
    assert get_labels_by_name(training) == {"8.png": ["a", "b"], "9.png": ["b"]}


def test_rows_are_assigned_to_splits_and_skipped_rows_are_logged(load_splits, capsys):
    rows = "8.png,a,train\ndeleted.png,a,train\n9.png,b,\n10.png,a,val\n007.png,,train"
    training, validation = load_splits(f"file,label,split\n{rows}")
    assert get_labels_by_name(training) == {"8.png": ["a"], "9.png": ["b"]}
    assert get_labels_by_name(validation) == {"10.png": ["a"]}
    missing_message, unlabeled_message = capsys.readouterr().err.splitlines()
    assert missing_message.startswith("Skipping 1 row")
    assert missing_message.endswith("whose file is missing: deleted.png (row 3)")
    assert unlabeled_message.endswith("with no label: 007.png (row 6)")


def build_label_csv(directory):
    """Return a CSV table of the class directories in `directory`, in reverse path order."""
    paths = sorted(directory.glob("*/*.png"), reverse=True)
    rows = (f"{path.relative_to(directory)},{path.parent.name}\n" for path in paths)
    return "file,label\n" + "".join(rows)


def test_table_and_class_directories_train_identical_models(
    run_train, dataset_directory, model_directory, tmp_path
):
    run_train(dataset_directory)
    table_path = tmp_path / "labels.csv"
    table_path.write_text(build_label_csv(dataset_directory))
    run_train(table_path, "--images", dataset_directory, "--overwrite")
    previous_directory = model_directory / "previous"
    assert read_config(model_directory) == read_config(previous_directory)
    for name in ("model.safetensors", "familiarity.safetensors"):
        assert (model_directory / name).read_bytes() == (previous_directory / name).read_bytes()


def test_rare_second_label_requires_multi_label_flag(run_train, dataset_directory, tmp_path):
    table_path = tmp_path / "labels.csv"
    table_path.write_text(build_label_csv(dataset_directory) + "red/9.png,blue\n")
    _, stderr = run_train(table_path, "--images", dataset_directory, status=2)
    assert "9.png (blue and red; row 2, 38)" in stderr
    stdout, _ = run_train(table_path, "--images", dataset_directory, "--multi-label")
    assert "Mean average precision" in stdout


def test_label_with_too_few_images_is_skipped_and_logged(
    run_train, run_evaluate, dataset_directory, model_directory, tmp_path
):
    table_path = tmp_path / "labels.csv"
    table_path.write_text(build_label_csv(dataset_directory) + "red/9.png,fox\n")
    _, stderr = run_train(table_path, "--images", dataset_directory, "--multi-label")
    assert "under 2 training images: fox" in stderr
    assert len(read_config(model_directory)["id2label"]) == 3
    report, stderr = run_evaluate(table_path, "--images", dataset_directory, "--include-training")
    assert "labels that the model does not have: 'fox'" in stderr
    assert report["images"] == 36


def write_multi_label_dataset(directory, image_count, seed):
    """Write images with one independent label per color channel, set if that channel is bright."""
    directory.mkdir()
    generator = np.random.default_rng(seed)
    rows = ["file,red,green,blue"]
    for index in range(image_count):
        targets = generator.integers(0, 2, 3)
        pixels = generator.integers(0, 100, (16, 16, 3)) + 120 * targets
        Image.fromarray(pixels.astype(np.uint8)).save(directory / f"{index}.png")
        rows.append(f"{index}.png,{','.join(map(str, targets))}")
    (directory / "_classes.csv").write_text("\n".join(rows))
    return directory


def test_multi_label_table_trains_sigmoid_head(
    run_train, run_evaluate, run_predict, model_directory, tmp_path
):
    run_train(write_multi_label_dataset(tmp_path / "data", 60, seed=0))
    assert read_config(model_directory)["problem_type"] == "multi_label_classification"
    evaluation_directory = write_multi_label_dataset(tmp_path / "new", 30, seed=1)
    report, _ = run_evaluate(evaluation_directory, "--report", tmp_path / "r.html")
    assert report["images"] == 30
    assert min(row["average_precision"] for row in report["classes"]) > 0.9
    assert "Mean average precision" in (tmp_path / "r.html").read_text()
    Image.new("RGB", (16, 16), (170, 170, 50)).save(tmp_path / "yellow.png")
    predictions = run_predict(tmp_path / "yellow.png")["predictions"]
    predicted_labels = {
        prediction["label"] for prediction in predictions if prediction["probability"] > 0.5
    }
    assert predicted_labels == {"red", "green"}
