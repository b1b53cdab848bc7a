"""Label tables exported by other tools, and tables that can be parsed in more than one way."""

import csv
import io
import json
import shutil
import zipfile

import pytest

from app.datasets.annotations.table import LabelTable
from app.datasets.layouts import load_evaluation_split, load_training_splits
from app.datasets.options import TableOptions
from app.errors import UsageError
from app.labelling.annotation_store import AnnotationStore
from models.labels import LabelFile
from models.text_encoder import build_prompts
from testkit.images import CAT_PATH, build_solid_png

# The file stems differ from the row numbers, so parsing a row number as a stem changes the labels.
EXPECTED_LABELS = {"1.png": ["cat"], "10.png": ["cat"], "2.png": ["dog"], "3.png": ["dog"]}
ROWS = [(name, label) for name, [label] in EXPECTED_LABELS.items()]


def write_images(directory, names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(build_solid_png("red"))


def load_table_splits(path, content, **options):
    """Write `content` to `path`, and load its training and validation splits."""
    path.write_bytes(content.encode())
    return load_training_splits(path, options=TableOptions(**options))


def get_labels_by_name(split):
    return {path.name: labels for path, labels in split.get_labels_by_path().items()}


def format_csv(rows, **options):
    stream = io.StringIO()
    csv.writer(stream, **options).writerows(rows)
    return stream.getvalue()


def build_label_studio_rows(path_template):
    header = ["annotation_id", "annotator", "animal", "id", "image", "lead_time"]
    rows = [
        [row_id, 1, label, row_id, path_template.format(name), row_id / 2]
        for row_id, (name, label) in enumerate(ROWS, 1)
    ]
    return [header, *rows]


EXPORTED_ROWS = {
    "Label Studio uploads": build_label_studio_rows("/data/upload/1/3bab6c39-{}"),
    "Label Studio local files": build_label_studio_rows("/data/local-files/?d=set/my%20images/{}"),
    "Vertex AI": [["TRAIN", f"gs://bucket/my images/{name}", label] for name, label in ROWS],
    "NumPy lists": [["file_name", "labels"], *([name, f"['{label}']"] for name, label in ROWS)],
}
DIALECT_SERIALIZERS = {
    "plain": lambda rows: format_csv(rows, lineterminator="\n"),
    "Excel": lambda rows: "\ufeff" + format_csv(rows),
    "semicolons": lambda rows: format_csv(rows, delimiter=";"),
    "quoted tabs": lambda rows: format_csv(rows, delimiter="\t", quoting=csv.QUOTE_ALL),
    "empty cells": lambda rows: format_csv([*([*row, "", ""] for row in rows), [""] * 3]),
}


@pytest.fixture
def table_path(tmp_path):
    """The path for a table, beside a directory with the images of `ROWS` and one other image."""
    write_images(tmp_path / "my images", [*EXPECTED_LABELS, "4.png"])
    return tmp_path / "labels.csv"


@pytest.mark.parametrize("dialect", DIALECT_SERIALIZERS)
@pytest.mark.parametrize("export_format", EXPORTED_ROWS)
def test_export_is_parsed_in_every_csv_dialect(table_path, export_format, dialect):
    content = DIALECT_SERIALIZERS[dialect](EXPORTED_ROWS[export_format])
    training, _ = load_table_splits(table_path, content)
    assert get_labels_by_name(training) == EXPECTED_LABELS


@pytest.mark.parametrize(
    ("file_name", "content"),
    [
        ("val.txt", "".join(f"my images/{name} {label}\r\n" for name, label in ROWS)),
        ("val.txt", "".join(f"{name[:-4]}  {label}\n" for name, label in ROWS)),
        ("labels.json", '{"classes": ["cat", "dog"], "labels": {"1": 0, "10": 0, "2": 1, "3": 1}}'),
        ("labels.json", json.dumps({"labels": {name: {"label": label} for name, label in ROWS}})),
    ],
)
def test_text_lists_and_fiftyone_json_are_parsed(table_path, file_name, content):
    training, _ = load_table_splits(table_path.with_name(file_name), content)
    assert get_labels_by_name(training) == EXPECTED_LABELS
    assert get_labels_by_name(load_evaluation_split(table_path.parent)) == EXPECTED_LABELS


@pytest.mark.parametrize(
    "cell",
    [
        "['a' 'b']",
        "['a'\n 'b']",
        '{"choices": ["a", "b"]}',
        "('a', 'b')",
        "{'a', 'b'}",
        '["a","b"]',
    ],
)
def test_collection_literal_is_parsed_as_multiple_labels(table_path, cell):
    content = format_csv([["file", "label"], ["1.png", cell], ["2.png", "b"]])
    training, _ = load_table_splits(table_path, content)
    assert get_labels_by_name(training) == {"1.png": ["a", "b"], "2.png": ["b"]}


@pytest.mark.parametrize(
    ("file_name", "content", "error_pattern"),
    [
        ("a.csv", "", "is empty"),
        ("a.csv", "TRAIN,1.png\nTRAIN,2.png\nTEST,3.png", "neither a single label column"),
        ("a.csv", "file,label\n1.png,a\0", "Row 2 .* control character"),
        ("a.csv", "x/y.png,cat\nx/z.png,dog", "'x/z.png', for example, matches no file"),
        ("a.txt", "x/y.png 7\nx/z.png 8", "'x/z.png', for example, matches no file"),
        ("a.json", '[{"id": 1}]', "FiftyOne"),
        ("a.jsonl", 'invalid\n{"file": "1.png", "label": "a"}', "Line 1 .* not a JSON object"),
        ("a.csv", "id,image,label\n1,a.jpg,x\n2,b.jpg,y", "'id' and 'image' .* --file-column"),
        ("a.csv", "n,id,label\n1,10,x\n2,1,x\n3,2,y\n4,99,y", "'n' and 'id' .* --file-column"),
        ("a.csv", "file,a,b\n1.png,1,0\n2.png,0,x\n3.png,0,0", "Row 3 .* 'x' in the column 'b'"),
        ("a.csv", 'file,label\n1.png,"[a, b]"\n2.png,b', "Row 2 .* not a list"),
        ("a.csv", "file,label\n/x/a/my images/1.png,a\n/x/b/my images/1.png,b", "Rows 2 and 3"),
        ("a.csv", "annotation_id,image,choice\n7,1.png,a\n8,1.png,b", "conflicting annotations"),
        ("a.csv", "file,label,use\n1.png,a,train\n2.png,b,test\n3.png,b,tset", "Row 4 .* 'tset'"),
        ("a.csv", "file,label,a,b\n1.png,x,train,test", "--split-column"),
    ],
)
def test_invalid_table_error_names_the_cause(table_path, file_name, content, error_pattern):
    with pytest.raises(UsageError, match=error_pattern):
        load_table_splits(table_path.with_name(file_name), content)


def test_zip_archive_is_rejected_with_extraction_hint(tmp_path):
    zipfile.ZipFile(tmp_path / "data.zip", "w").close()
    with pytest.raises(UsageError, match="zip archive; extract it"):
        load_training_splits(tmp_path / "data.zip")


@pytest.mark.parametrize(
    ("directory", "prefix"), [("", ""), ("images", ""), ("", "C:\\camera\\"), ("day1", "day1/")]
)
def test_row_of_deleted_image_does_not_match_file_in_other_directory(tmp_path, directory, prefix):
    write_images(tmp_path / directory, ["IMG_1.png", "IMG_2.png"])
    write_images(tmp_path, ["day2/IMG_0.png"])
    content = "file,label\n" + "".join(f"{prefix}IMG_{index}.png,a\n" for index in range(3))
    training, _ = load_table_splits(tmp_path / "labels.csv", content)
    assert get_labels_by_name(training).keys() == {"IMG_1.png", "IMG_2.png"}
    assert training.missing_file_count == 1


def test_rows_written_by_label_command_match_only_exact_paths(tmp_path):
    write_images(tmp_path, ["day2/IMG_0.png"])
    with pytest.raises(UsageError, match="labels no image"):
        load_table_splits(tmp_path / "labels.csv", "file,label,split,note\nIMG_0.png,a,train,\n")
    store = AnnotationStore(LabelTable(tmp_path / "labels.csv", tmp_path), [])
    assert [*store.get_state().annotations] == [tmp_path / "IMG_0.png"]


def test_basenames_resolve_across_directories_unless_ambiguous(tmp_path):
    write_images(tmp_path, ["a/1.png", "a/10.png", "b/2.png", "b/3.png"])
    content = format_csv([["file", "label"], *ROWS])
    training, _ = load_table_splits(tmp_path / "labels.csv", content)
    assert get_labels_by_name(training) == EXPECTED_LABELS
    write_images(tmp_path, ["1.png"])
    with pytest.raises(UsageError, match="--images"):
        load_table_splits(tmp_path / "labels.csv", content)


@pytest.mark.parametrize(
    ("column_name", "training_value", "validation_value"),
    [
        ("data set", "train", "valid"),
        ("anything", "Training", "TEST"),
        ("is_valid", "False", "True"),
        ("is_training", "1", "0"),
    ],
)
def test_split_column_is_detected_unless_disabled(
    table_path, column_name, training_value, validation_value
):
    split_values = [training_value, validation_value] * 2
    rows = [[*row, value] for row, value in zip(ROWS, split_values, strict=True)]
    content = format_csv([["file", "kind", column_name], *rows])
    training, validation = load_table_splits(table_path, content)
    assert [*get_labels_by_name(training)] == ["1.png", "2.png"]
    assert [*get_labels_by_name(validation)] == ["10.png", "3.png"]
    _, validation = load_table_splits(table_path, content, split_column="none")
    assert validation is None


def test_splits_are_inferred_from_image_directories(tmp_path):
    write_images(tmp_path / "data", ["train/1.png", "test/10.png", "train/2.png", "test/3.png"])
    content = format_csv([["file", "label"], *ROWS])
    training, validation = load_table_splits(tmp_path / "labels.csv", content)
    assert [*get_labels_by_name(training)] == ["1.png", "2.png"]
    assert [*get_labels_by_name(validation)] == ["10.png", "3.png"]


def test_label_column_with_class_named_train_is_not_a_split_column(table_path):
    training, _ = load_table_splits(table_path, "file,vehicle\n1.png,train\n2.png,train\n3.png,bus")
    assert [*training.classes] == ["bus", "train"]


def test_cvat_no_label_directory_is_skipped(tmp_path, capsys):
    write_images(tmp_path, ["cat/1.png", "dog/2.png", "no_label/3.png"])
    training, _ = load_training_splits(tmp_path)
    assert [*training.classes] == ["cat", "dog"]
    assert "1 images are unlabelled" in capsys.readouterr().err


@pytest.mark.parametrize("labels", [("4", "4"), ("4", "10")])
def test_one_based_labels_require_first_index_flag(command, tmp_path, labels):
    for index in range(2):
        shutil.copy(CAT_PATH, tmp_path / f"{index}.png")
    (tmp_path / "val.txt").write_text(f"0.png {labels[0]}\n1.png {labels[1]}")
    arguments = ["evaluate", tmp_path / "val.txt", "--json", "--backend", "torch"]
    status, _, stderr = command(*arguments)
    assert status == 2
    assert "--first-index 1" in stderr
    _, stdout, _ = command(*arguments, "--first-index", 1)
    assert json.loads(stdout)["top1"] == labels.count("4") / 2


@pytest.mark.parametrize(
    "content", ["1 001.cat\n2 002.dog", "001.cat\n002.dog", "cat 0\ndog 1", "dog,2\ncat,1"]
)
def test_label_file_indices_are_stripped_from_names(tmp_path, content):
    assert LabelFile(tmp_path, content).parse_labels(2).names == ("cat", "dog")


def test_prompts_strip_ordinals_but_keep_quantities():
    assert build_prompts(["004.House_Finch", "017.Cardinal"], "{}") == ["House Finch", "Cardinal"]
    assert build_prompts(["1 person", "2_people"], "{}") == ["1 person", "2 people"]


def test_numeric_class_ids_require_unambiguous_label_file(run_train, model_directory, tmp_path):
    data_directory = tmp_path / "data"
    label_path = tmp_path / "names"
    write_images(data_directory, ["2/0.png", "2/1.png", "10/0.png", "10/1.png"])
    shutil.copy(CAT_PATH, data_directory / "2" / "cat.png")
    label_path.write_text("two\nten")
    _, stderr = run_train(data_directory, "--labels", label_path, status=2)
    assert "JSON list of pairs" in stderr
    label_path.write_text('[["2", "two"], ["10", "ten"]]')
    run_train(data_directory, "--labels", label_path)
    config = json.loads((model_directory / "config.json").read_text())
    names_by_id = dict(zip(config["label_ids"], config["label2id"], strict=True))
    assert names_by_id == {"2": "two", "10": "ten"}
