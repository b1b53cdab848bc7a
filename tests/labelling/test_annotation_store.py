"""The annotation store's label table: how `train` reads it, and how external edits are merged."""

import csv
import errno
import os
import shutil
import subprocess

import pytest

from app.datasets.annotations import table
from app.datasets.annotations.table import LabelTable
from app.datasets.layouts import load_training_splits
from app.datasets.options import TableOptions
from app.errors import UsageError
from app.labelling.annotation import Annotation
from app.labelling.annotation_store import AnnotationStore
from testkit.images import create_image, encode_image
from testkit.servers import REPO_ROOT

FILE_NAMES = ["a.png", "b.png", "c.png", "=deep/d, é.png", os.fsdecode(b"\xff.png")]


@pytest.fixture
def image_paths(tmp_path, monkeypatch):
    monkeypatch.setattr(table, "DEBOUNCE_SECONDS", 0)
    (tmp_path / "=deep").mkdir()
    for seed, name in enumerate(FILE_NAMES):
        (tmp_path / name).write_bytes(encode_image(create_image(seed=seed)))
    return [tmp_path / name for name in FILE_NAMES]


@pytest.fixture
def table_path(tmp_path):
    return tmp_path / "labels.csv"


@pytest.fixture
def open_store(image_paths, table_path):
    """A function that opens a new store on the table, as a new `mixserve label` process does."""
    return lambda classes=("cat", "dog"): AnnotationStore(
        LabelTable(table_path, table_path.parent), classes
    )


def set_labels(store, path, *labels, expected_labels=None, is_validation=False):
    """Label one image, and return the list of conflicts."""
    return store.update_labels({path: (expected_labels, labels, is_validation)})


def get_labels_by_name(store):
    annotations = store.get_state().annotations
    return {
        path.name: annotation.labels for path, annotation in annotations.items() if path.exists()
    }


def read_rows(table_path, delimiter=","):
    """Return the rows without the revision column."""
    rows = csv.reader(table_path.read_text("utf-8-sig").splitlines(), delimiter=delimiter)
    return [row[:-1] for row in rows]


def test_train_and_a_new_store_read_every_annotation_type(open_store, image_paths, table_path):
    store = open_store(["cat", "=wet, dog"])
    set_labels(store, image_paths[0], "cat", is_validation=True)
    set_labels(store, image_paths[1])
    store.update_labels({image_paths[2]: (None, None, False)})
    set_labels(store, image_paths[3], "=wet, dog")
    set_labels(store, image_paths[4], "cat", "=wet, dog")
    assert read_rows(table_path)[1:5] == [
        ["a.png", "cat", "val", ""],
        ["b.png", "[]", "train", "none of these"],
        ["c.png", "", "train", "skipped"],
        ["'=deep/d, é.png", "'=wet, dog", "train", ""],
    ]
    options = TableOptions(label_separator=";")
    training, validation = load_training_splits(table_path, options=options)
    assert training.classes == {"=wet, dog": image_paths[3:], "cat": image_paths[4:]}
    assert training.negative_paths == [image_paths[1]]
    assert validation.get_labels_by_path() == {image_paths[0]: ["cat"]}
    assert open_store([]).get_state().annotations == store.get_state().annotations


def test_external_edit_and_its_extra_columns_are_preserved(open_store, image_paths, table_path):
    store = open_store()
    set_labels(store, image_paths[0], "cat")
    table_path.write_text("Label;File;extra\nDog;a.png;blurred\nfox;b.png;\ncat;missing.png;x\n")
    assert get_labels_by_name(store) == {"a.png": ("dog",), "b.png": ("fox",)}
    assert store.get_state().classes == ("cat", "dog", "fox")
    set_labels(store, image_paths[2], "fox")
    assert read_rows(table_path, ";") == [
        ["Label", "File", "extra", "split", "note"],
        ["Dog", "a.png", "blurred", "", ""],
        ["fox", "b.png", "", "", ""],
        ["cat", "missing.png", "x", "", ""],
        ["fox", "c.png", "", "train", ""],
    ]


def test_stale_save_preserves_newer_annotations(open_store, image_paths, table_path):
    store = open_store()
    set_labels(store, image_paths[0], "cat")
    set_labels(store, image_paths[1], "cat")
    stale_copy = table_path.read_bytes()
    set_labels(store, image_paths[2], "dog")
    set_labels(store, image_paths[1], "dog", expected_labels=("cat",))
    table_path.write_bytes(stale_copy.replace(b"a.png,cat", b"a.png,fox"))
    assert get_labels_by_name(store) == {"a.png": ("fox",), "b.png": ("dog",), "c.png": ("dog",)}
    assert get_labels_by_name(open_store()) == get_labels_by_name(store)


@pytest.mark.parametrize("has_exited", [False, True])
def test_stale_save_after_undo_preserves_newer_annotations(
    open_store, image_paths, table_path, has_exited
):
    store = open_store()
    set_labels(store, image_paths[0], "cat")
    stale_copy = table_path.read_bytes()
    set_labels(store, image_paths[1], "dog")
    set_labels(store, image_paths[2], "dog")
    store.undo_last_step()
    table_path.write_bytes(stale_copy.replace(b"a.png,cat", b"a.png,fox"))
    if has_exited:
        training, _ = load_training_splits(table_path)
        assert training.classes == {"dog": [image_paths[1]], "fox": [image_paths[0]]}
        store = open_store()
    assert get_labels_by_name(store) == {"a.png": ("fox",), "b.png": ("dog",)}
    assert store.get_state().restored_paths == ("b.png",)


@pytest.mark.slow
def test_stale_save_by_libreoffice_is_merged(open_store, image_paths, table_path, tmp_path_factory):
    executable_path = shutil.which("soffice")
    if not executable_path:
        pytest.skip("LibreOffice is not on PATH")
    store = open_store(["cat", "=wet, dog"])
    office_directory = tmp_path_factory.mktemp("office")
    stale_path = office_directory / table_path.name
    set_labels(store, image_paths[0], "cat")
    set_labels(store, image_paths[1], "cat")
    set_labels(store, image_paths[3], "=wet, dog")
    stale_path.write_bytes(table_path.read_bytes().replace(b"a.png,cat", b"a.png,fox"))
    set_labels(store, image_paths[2], "cat")
    set_labels(store, image_paths[1], "=wet, dog", expected_labels=("cat",))
    # The filter options are the delimiter, the quote character and UTF-8.
    command = [executable_path, "--headless", f"-env:UserInstallation={office_directory.as_uri()}"]
    command += ["--infilter=CSV:44,34,76", "--convert-to"]
    command += ["csv:Text - txt - csv (StarCalc):59,34,76", "--outdir", table_path.parent]
    subprocess.run([*command, stale_path], check=True, timeout=120)
    first_column = [row[0] for row in read_rows(table_path, ";")]
    assert first_column == ["file", "a.png", "b.png", "'=deep/d, é.png"]
    assert get_labels_by_name(store) == {
        "a.png": ("fox",),
        "b.png": ("=wet, dog",),
        "c.png": ("cat",),
        "d, é.png": ("=wet, dog",),
    }
    assert ["c.png", "cat", "train", ""] in read_rows(table_path, ";")


def test_table_from_release_cb7b63b_opens_unchanged(open_store, image_paths, table_path):
    shutil.copytree(REPO_ROOT / "tests/fixtures/table-1", table_path.parent, dirs_exist_ok=True)
    original_content = table_path.read_bytes()
    store = open_store(["dog", "cat", "unused"])
    store.identify_images()
    assert store.get_state().classes == ("=wet, dog", "cat", "unused")
    assert store.get_state().annotations == {
        image_paths[0]: Annotation(("cat",), is_validation=True),
        image_paths[1]: Annotation((), note="none of these"),
        image_paths[2]: Annotation(None, note="skipped"),
        image_paths[3]: Annotation(("=wet, dog",)),
        image_paths[4]: Annotation(("cat", "=wet, dog")),
    }
    assert table_path.read_bytes() == original_content


def test_deleted_last_row_is_not_restored(open_store, image_paths, table_path):
    store = open_store()
    set_labels(store, image_paths[0], "cat")
    set_labels(store, image_paths[1], "cat")
    table_path.write_bytes(b"".join(table_path.read_bytes().splitlines(keepends=True)[:-1]))
    assert get_labels_by_name(store) == {"a.png": ("cat",)}
    assert get_labels_by_name(open_store()) == {"a.png": ("cat",)}
    assert not store.get_state().restored_paths


def test_image_moved_out_and_back_keeps_one_row(
    open_store, image_paths, table_path, tmp_path_factory
):
    store = open_store()
    set_labels(store, image_paths[0], "cat")
    outside_path = shutil.move(image_paths[0], tmp_path_factory.mktemp("outside"))
    for _ in range(2):
        table_path.write_bytes(table_path.read_bytes())
        assert get_labels_by_name(store) == {}
    shutil.move(outside_path, image_paths[0])
    set_labels(open_store(), image_paths[1], "dog")
    assert [row[:2] for row in read_rows(table_path)[1:]] == [["a.png", "cat"], ["b.png", "dog"]]


def test_label_is_kept_for_an_edited_image_and_dropped_for_a_replaced_one(open_store, image_paths):
    store = open_store()
    set_labels(store, image_paths[0], "cat")
    set_labels(store, image_paths[1], "dog")
    image_paths[0].write_bytes(encode_image(create_image(seed=0).rotate(90, expand=True), "JPEG"))
    image_paths[1].write_bytes(encode_image(create_image(seed=9)))
    assert get_labels_by_name(open_store()) == {"a.png": ("cat",)}


@pytest.mark.parametrize("name", [" a.png", "a.png ", "a\rb.png", "a\nb.png", "\ta.png", "'a.png"])
def test_unusual_file_name_round_trips_through_the_table(open_store, image_paths, table_path, name):
    path = image_paths[0].rename(image_paths[0].with_name(name))
    set_labels(open_store(), path, "cat")
    table_path.with_name(".labels.csv.journal").unlink()
    assert get_labels_by_name(open_store()) == {name: ("cat",)}


def test_classes_added_by_two_stores_are_merged(open_store):
    first_store = open_store()
    second_store = open_store()
    first_store.add_class("fox")
    second_store.add_class("owl")
    expected = ("cat", "dog", "fox", "owl")
    assert first_store.get_state().classes == expected
    assert open_store().get_state().classes == expected


@pytest.mark.parametrize("has_exited", [False, True])
def test_class_is_removed_with_its_last_row(open_store, image_paths, table_path, has_exited):
    store = open_store()
    set_labels(store, image_paths[0], "cat")
    table_path.write_bytes(table_path.read_bytes().replace(b",cat", b",kitten"))
    if has_exited:
        store = open_store()
    assert store.get_state().classes == ("dog", "kitten")


def test_externally_cleared_label_is_not_restored(open_store, image_paths, table_path):
    store = open_store()
    set_labels(store, image_paths[0], "cat")
    set_labels(store, image_paths[1], "dog")
    table_path.write_bytes(table_path.read_bytes().replace(b"b.png,dog", b"b.png,"))
    assert get_labels_by_name(store) == {"a.png": ("cat",)}


@pytest.mark.parametrize(
    "content", [b'file,label\na.png,"cat', b"file,label\na.png,caf\xe9", b"other,header\nvalue,s"]
)
def test_unparsable_table_is_not_overwritten(open_store, image_paths, table_path, content):
    store = open_store()
    table_path.write_bytes(content)
    with pytest.raises(UsageError, match=r"labels\.csv"):
        set_labels(store, image_paths[1], "cat")
    assert table_path.read_bytes() == content


def test_update_with_stale_expected_labels_is_a_conflict(open_store, image_paths):
    store = open_store()
    set_labels(store, image_paths[0], "cat")
    conflicts = set_labels(store, image_paths[0], "dog")
    assert conflicts == [image_paths[0]]
    assert get_labels_by_name(store) == {"a.png": ("cat",)}


def test_failed_write_leaves_the_state_unchanged(open_store, image_paths, monkeypatch):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    store = open_store()
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(UsageError, match="No space"):
        set_labels(store, image_paths[0], "cat")
    assert not get_labels_by_name(store)
    assert not store.can_undo


def test_classes_are_added_renamed_merged_and_restored_by_undo(open_store, image_paths):
    store = open_store()
    set_labels(store, image_paths[0], "cat")
    set_labels(store, image_paths[1], "dog", "cat")
    store.add_class("fox")
    store.rename_class("cat", "kitten")
    assert open_store().get_state().classes == ("kitten", "dog", "fox")
    store.rename_class("dog", "Kitten")
    assert get_labels_by_name(store) == {"a.png": ("kitten",), "b.png": ("kitten",)}
    assert store.undo_last_step() == ("renaming dog to kitten", [])
    assert get_labels_by_name(store)["b.png"] == ("dog", "kitten")
    store.undo_last_step()
    store.undo_last_step()
    assert store.undo_last_step() == ("b.png as dog; cat", [image_paths[1]])
    assert get_labels_by_name(open_store()) == {"a.png": ("cat",)}
    assert open_store().get_state().classes == ("cat", "dog")


@pytest.mark.parametrize("name", ["", "a;b", "a|b", "NA", "[]", "1.0", "x" * 101, "Cat"])
def test_invalid_or_duplicate_class_name_is_rejected(open_store, name):
    with pytest.raises(UsageError):
        open_store().add_class(name)
