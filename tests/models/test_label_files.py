"""Parse label files, and match a dataset's class names to a model's labels."""

import json

import pytest

from app.errors import UsageError
from app.evaluation.class_matching import match_classes
from models.errors import ModelError
from models.labels import LabelFile, Labels, load_imagenet_labels
from testkit.images import CAT_PATH


@pytest.mark.parametrize(
    "content",
    [
        "猫\ncafé, bar\n42\n",
        "\ufeff猫\r\ncafé, bar \r\n42\r\n\r\n\r\n",
        "猫\rcafé, bar\r42",
        '\ufeff["猫", "café, bar", 42]',
        '{"2": "42", "0": "猫", "1": "café, bar"}',
        '{"42": 2, "猫": 0, "café, bar": 1}',
        '{"0": ["a", "猫"], "1": ["b", "café, bar"], "2": ["c", "42"]}',
        "0 猫\n1 café, bar\n2 42",
        "1 猫\n2 café, bar\n3 42",
        "1. 猫\r\n2. café, bar\r\n3. 42",
        "2: 42\n0: 猫\n1: café, bar",
        "n00000007 猫\nn00000001 café, bar\nn00000002\t42",
    ],
)
def test_common_label_file_format_is_parsed(content, tmp_path):
    path = tmp_path / "labels"
    path.write_bytes(content.encode())
    assert LabelFile.from_path(path).parse_labels(3).names == ("猫", "café, bar", "42")


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (b"a\nb", "2 labels but the model has 3"),
        (b"", "0 labels"),
        (b"a\n\nc", "no valid name for class 1"),
        (b'{"1": "a", "2": "b", "3": "c"}', "from 0 to 2"),
        (b'[\n"a",\n]', "not valid JSON"),
        ("a\nb\nc".encode("utf-16"), "UTF-8"),
    ],
)
def test_invalid_label_file_is_rejected(content, expected_message, tmp_path):
    path = tmp_path / "labels"
    path.write_bytes(content)
    with pytest.raises(ModelError, match=expected_message):
        LabelFile.from_path(path).parse_labels(3)


@pytest.mark.parametrize(
    "names",
    [("0 stars", "1 star", "2 stars"), ("1 star", "2 stars", "3 stars"), ("1 a", "2 b", "5 c")],
)
def test_numbers_that_are_not_indices_are_kept_in_names(names, tmp_path):
    assert LabelFile(tmp_path, "\n".join(names)).parse_labels(3).names == names


def test_indices_are_stripped_despite_duplicate_name(tmp_path):
    labels = LabelFile(tmp_path, "0,crane\n1,crane\n2,heron").parse_labels(3)
    assert labels.names == ("crane", "crane", "heron")


def test_class_to_idx_with_numeric_names_keeps_lexicographic_order(tmp_path):
    names = sorted(map(str, range(11)))
    text = json.dumps({name: index for index, name in enumerate(names)})
    assert LabelFile(tmp_path, text).parse_labels(11).names == tuple(names)


@pytest.mark.parametrize("line_template", ["{} {}", "{}"])
def test_synset_ids_follow_file_order(line_template, tmp_path):
    imagenet = load_imagenet_labels()
    lines = [line_template.format(*row) for row in zip(imagenet.ids, imagenet.names, strict=True)]
    labels = LabelFile(tmp_path, "\n".join(reversed(lines))).parse_labels(1000)
    assert match_classes(["n01440764"], labels, has_custom_labels=True) == {"n01440764": 999}


def test_classes_match_by_name_or_synset():
    expected = {"n02123045": 281, "Tabby_Cat": 281, "tiger cat": 282, "n03126707": 517}
    assert match_classes(expected.keys(), load_imagenet_labels()) == expected
    assert match_classes(["cafe\u0301"], Labels(("x", "café"), ("x", "café"))) == {"cafe\u0301": 1}


def test_classes_match_by_index():
    assert match_classes(["0", "10", "002"], load_imagenet_labels()) == {"0": 0, "10": 10, "002": 2}


def test_numeric_labels_take_precedence_over_indices():
    labels = Labels(("0", "10", "2"), ("a", "b", "c"))
    assert match_classes(["0", "2", "10"], labels) == {"0": 0, "10": 1, "2": 2}


@pytest.mark.parametrize("class_names", [["1", "2"], ["0", "1000"]])
def test_possibly_one_based_or_out_of_range_indices_do_not_match(class_names):
    assert not match_classes(class_names, load_imagenet_labels())


def test_ambiguous_class_name_error_lists_synset_ids():
    with pytest.raises(UsageError, match="n02012849"):
        match_classes(["crane"], load_imagenet_labels())


def test_evaluate_accepts_directories_named_by_class_index(command, tmp_path):
    for class_name in ("0", "3"):
        (tmp_path / class_name).mkdir()
        (tmp_path / class_name / CAT_PATH.name).write_bytes(CAT_PATH.read_bytes())
    status, stdout, stderr = command("evaluate", tmp_path, "--backend", "torch", "--json")
    assert status == 0, stderr
    accuracy_by_label = {row["label"]: row["top1"] for row in json.loads(stdout)["classes"]}
    assert accuracy_by_label == {"airplane": 0, "cat": 1}
