"""A stateful property test: no event sequence loses or misassigns an acknowledged label."""

import csv
import itertools
import shutil
import tempfile
from pathlib import Path

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

from app.datasets.annotations import table
from app.datasets.annotations.table import LabelTable
from app.labelling.annotation_store import AnnotationStore
from testkit.images import create_image, encode_image

ENCODED_IMAGES = [encode_image(create_image(32, 32, seed)) for seed in range(3)]
IMAGE_INDICES = st.sampled_from(range(len(ENCODED_IMAGES)))
PROCESS_INDICES = st.sampled_from(range(2))
# There are few names, so that an image often moves to another image's former path.
FILE_NAMES = [f"{name}.png" for name in ("a", "b", "c", "inner/a")]


def parse_image_index(label):
    return int(label.split("-")[1])


class LabellingMachine(RuleBasedStateMachine):
    """Each label is unique and names its image, so the oracle needs no paths or merging."""

    def __init__(self):
        super().__init__()
        self.directory = Path(tempfile.mkdtemp())
        self.root = self.directory / "images"
        (self.root / "inner").mkdir(parents=True)
        self.table_path = self.root / "labels.csv"
        self.paths = [self.root / name for name in FILE_NAMES[: len(ENCODED_IMAGES)]]
        for path, content in zip(self.paths, ENCODED_IMAGES, strict=True):
            path.write_bytes(content)
        self.label_numbers = itertools.count()
        self.expected_labels = dict.fromkeys(range(len(ENCODED_IMAGES)))
        # Both are keyed by process index. Each store simulates one process.
        self.stores = {}
        self.undo_stacks = {}
        # The rows of a copy that is open in a spreadsheet.
        self.spreadsheet_rows = None
        self.spreadsheet_labels = set()

    def teardown(self):
        shutil.rmtree(self.directory)

    def create_label(self, image_index):
        return f"image-{image_index}-{next(self.label_numbers)}"

    def is_under_root(self, image_index):
        return self.paths[image_index].is_relative_to(self.root)

    @initialize()
    def create_table(self):
        self.label_image(0, 0)
        self.open_spreadsheet()

    @rule(process_index=PROCESS_INDICES)
    def restart_process(self, process_index):
        self.stores[process_index] = AnnotationStore(LabelTable(self.table_path, self.root), [])
        self.undo_stacks[process_index] = []

    @rule(process_index=PROCESS_INDICES)
    def exit_process(self, process_index):
        self.stores.pop(process_index, None)

    @rule(process_index=PROCESS_INDICES, image_index=IMAGE_INDICES)
    def label_image(self, process_index, image_index):
        if process_index not in self.stores:
            self.restart_process(process_index)
        store = self.stores[process_index]
        undo_stack = self.undo_stacks[process_index]
        path = self.paths[image_index]
        label = self.create_label(image_index)
        if not self.is_under_root(image_index):
            return
        store.add_class(label)
        undo_stack.append(None)
        annotation = store.get_state().annotations.get(path)
        current_labels = annotation.labels if annotation else None
        self.table_before_update = self.table_path.exists() and self.table_path.read_bytes()
        conflicts = store.update_labels({path: (current_labels, (label,), False)})
        if not conflicts:
            undo_stack.append((image_index, self.expected_labels[image_index], label))
            self.expected_labels[image_index] = label

    @rule(
        process_index=PROCESS_INDICES,
        image_index=IMAGE_INDICES,
        written_fraction=st.sampled_from([0, 0.5, 1]),
    )
    def kill_during_update(self, process_index, image_index, written_fraction):
        """Leave the files as SIGKILL would: part of the last journal line, and the old table."""
        previous_label = self.expected_labels[image_index]
        self.label_image(process_index, image_index)
        self.exit_process(process_index)
        if self.expected_labels[image_index] == previous_label:
            return
        journal_path = self.root / ".labels.csv.journal"
        *lines, last_line = journal_path.read_bytes().splitlines(keepends=True)
        written_count = int(written_fraction * len(last_line))
        journal_path.write_bytes(b"".join(lines) + last_line[:written_count])
        self.table_path.write_bytes(self.table_before_update)
        if written_fraction < 1:
            self.expected_labels[image_index] = previous_label

    @rule(process_index=PROCESS_INDICES)
    def undo_last_step(self, process_index):
        if process_index in self.stores and self.undo_stacks[process_index]:
            self.stores[process_index].undo_last_step()
            step = self.undo_stacks[process_index].pop()
            if step:
                image_index, previous_label, label = step
                if self.expected_labels[image_index] == label:
                    self.expected_labels[image_index] = previous_label

    @rule()
    def open_spreadsheet(self):
        self.spreadsheet_rows = [*csv.reader(self.table_path.read_text("utf-8-sig").splitlines())]

    @rule(image_index=IMAGE_INDICES, edit=st.sampled_from(["none", "sort", "relabel", "delete"]))
    def save_spreadsheet(self, image_index, edit):
        header, *rows = self.spreadsheet_rows
        row = next((row for row in rows if parse_image_index(row[1]) == image_index), None)
        if edit == "sort":
            rows.sort()
        elif row and edit == "relabel":
            label = self.create_label(image_index)
            row[1] = label
            self.expected_labels[image_index] = label
            self.spreadsheet_labels.add(label)
        elif row and edit == "delete":
            if row[1] in self.spreadsheet_labels:
                # Otherwise no process may have read the edit that this save overwrites.
                self.restart_process(0)
            rows.remove(row)
            # A deletion applies to the label in the spreadsheet's copy, not to a newer one.
            if self.expected_labels[image_index] == row[1]:
                self.expected_labels[image_index] = None
        self.spreadsheet_rows = [header, *rows]
        with self.table_path.open("w", newline="") as stream:
            csv.writer(stream).writerows(self.spreadsheet_rows)

    @rule(image_index=IMAGE_INDICES, name=st.sampled_from([*FILE_NAMES, None]))
    def move_image(self, image_index, name):
        """Move an image to `name`, swapping it with any image there. None moves it out of root."""
        source_path = self.paths[image_index]
        if name is None:
            target_path = Path(tempfile.mkdtemp(dir=self.directory)) / "outside.png"
        else:
            target_path = self.root / name
        if target_path == source_path:
            return
        temporary_path = source_path.rename(self.directory / "moving")
        if target_path in self.paths:
            self.paths[self.paths.index(target_path)] = target_path.rename(source_path)
        self.paths[image_index] = temporary_path.rename(target_path)

    @invariant()
    def check_labels(self):
        """Read the table as `train` does, which changes no file."""
        label_table = LabelTable(self.table_path, self.root)
        _, *rows = label_table.read_merged_rows().values()
        assert len({row[0] for row in rows}) == len(rows)
        labels_by_path = {self.root / row[0]: row[1] for row in rows}
        indices = [index for index in self.expected_labels if self.is_under_root(index)]
        actual = [labels_by_path.get(self.paths[index]) for index in indices]
        assert actual == [self.expected_labels[index] for index in indices]


def test_no_label_is_lost_or_moved_to_another_image(monkeypatch):
    monkeypatch.setattr(table, "DEBOUNCE_SECONDS", 0)
    hypothesis_settings = settings(
        max_examples=50,
        stateful_step_count=40,
        deadline=None,
        derandomize=True,
        database=None,
    )
    run_state_machine_as_test(LabellingMachine, settings=hypothesis_settings)
