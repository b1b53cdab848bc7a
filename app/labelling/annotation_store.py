"""The user's annotations: the classes, each image's labels, and the undo stack."""

import json
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from msgspec import structs

from app.datasets.annotations.journal import (
    ImageIdentity,
    JournalEntry,
    RecordChanges,
    create_record_id,
    get_editable_cells,
)
from app.datasets.annotations.moves import detect_moved_images, identify_image
from app.datasets.annotations.table import LabelTable
from app.datasets.splits import get_class_key
from app.errors import UsageError
from app.escaping import escape_table_path, unescape_path_cell
from app.labelling.annotation import (
    Annotation,
    ImageLabels,
    format_record,
    parse_records,
    update_annotation,
    validate_class_name,
)
from app.telemetry.progress import format_truncated_list

IDENTIFY_BATCH_SIZE = 64


@dataclass(frozen=True)
class AnnotationState:
    """An immutable snapshot of the annotations. `revision` increases with every change."""

    revision: int
    classes: tuple[str, ...]
    # In the order in which the images were first labelled.
    annotations: Mapping[Path, Annotation]
    # The table rows that the latest merge restored. The next annotation clears this.
    restored_paths: tuple[str, ...] = ()


@dataclass(frozen=True)
class _UndoStep:
    description: str
    records_before: RecordChanges
    records_after: RecordChanges
    classes_before: tuple[str, ...]
    classes_after: tuple[str, ...]


class AnnotationStore:
    """A thread-safe annotation store. A mutating method returns after its change is on disk."""

    def __init__(self, table: LabelTable, declared_classes: Sequence[str]) -> None:
        self.table = table
        self._journal = table.journal
        self._lock = threading.RLock()
        self._get_path = cache(lambda cell: table.root / unescape_path_cell(cell))
        self._state = AnnotationState(0, (), {})
        self._last_entry: JournalEntry | None = None
        self._record_ids: dict[Path, str] = {}
        self._undo_steps: list[_UndoStep] = []
        self._unreadable_ids: set[str] = set()
        class_names = [*map(validate_class_name, declared_classes)]
        with self._open_transaction():
            self._declare_classes(class_names)
            self._follow_moves()

    @property
    def can_undo(self) -> bool:
        return bool(self._undo_steps)

    def get_state(self) -> AnnotationState:
        """Return the current state, including edits by a spreadsheet or another process."""
        with self._open_transaction() as state:
            return state

    def update_labels(
        self, updates: Mapping[Path, tuple[ImageLabels, ImageLabels, bool]]
    ) -> list[Path]:
        """Compare and set labels. `updates` maps a path to (expected, new, is_validation).

        Return the conflicts: images whose labels are not the expected ones. They are unchanged.
        """
        identities = {path: identify_image(path) for path in updates}
        with self._open_transaction():
            if self._has_moved_image(identities):
                self._follow_moves()
            # A relabelled image reuses its deleted record's id, which stale tables refer to.
            deleted_ids = {
                identity.content_hash: record_id
                for record_id, identity in self._journal.identities.items()
                if record_id not in self._journal.records
            }
            state = self._state
            entry = JournalEntry()
            conflicts = []
            for path, (expected_labels, new_labels, is_validation) in updates.items():
                unknown = [name for name in new_labels or () if name not in state.classes]
                if unknown:
                    raise UsageError(f"Class {unknown[0]!r} no longer exists. Select another.")
                previous = state.annotations.get(path)
                if expected_labels != (previous.labels if previous else None):
                    conflicts.append(path)
                    continue
                identity = identities[path]
                record_id = (
                    self._record_ids.get(path)
                    or (identity and deleted_ids.pop(identity.content_hash, None))
                    or create_record_id()
                )
                path_cell = escape_table_path(path.relative_to(self.table.root))
                annotation = update_annotation(previous, new_labels, is_validation)
                entry.changes[record_id] = format_record(path_cell, annotation)
                if identity:
                    entry.identities[record_id] = identity
            if entry.changes:
                self._commit_step(entry, _describe_changes(entry.changes))
            return conflicts

    def add_class(self, name: str) -> None:
        name = validate_class_name(name)
        with self._open_transaction() as state:
            if get_class_key(name) in map(get_class_key, state.classes):
                raise UsageError(f"Class {name!r} already exists.")
            self._commit_step(JournalEntry(classes=(*state.classes, name)), f"adding {name}")

    def rename_class(self, old_name: str, new_name: str) -> None:
        """Rename a class. If a class named `new_name` exists, merge the two."""
        new_name = validate_class_name(new_name)
        with self._open_transaction() as state:
            other_names = tuple(name for name in state.classes if name != old_name)
            matches = [
                name for name in other_names if get_class_key(name) == get_class_key(new_name)
            ]
            if matches:
                new_name = matches[0]
            classes = other_names if matches else _replace_name(state.classes, old_name, new_name)
            entry = JournalEntry(changes=self._replace_label(old_name, new_name), classes=classes)
            self._commit_step(entry, f"renaming {old_name} to {new_name}")

    def delete_class(self, name: str) -> None:
        """Delete a class. Images that have no other class become unlabelled."""
        with self._open_transaction() as state:
            classes = _replace_name(state.classes, name, None)
            entry = JournalEntry(changes=self._replace_label(name, None), classes=classes)
            self._commit_step(entry, f"deleting {name}")

    def undo_last_step(self) -> tuple[str, list[Path]]:
        """Undo the last step, except in rows edited since. Return its description and images."""
        with self._open_transaction():
            if not self._undo_steps:
                return "", []
            step = self._undo_steps[-1]
            records = self._journal.records
            changes: RecordChanges = {}
            for record_id, previous in step.records_before.items():
                current = records.get(record_id)
                # The image may have moved since the step, so keep its current path.
                if current and get_editable_cells(current) == get_editable_cells(
                    step.records_after[record_id]
                ):
                    changes[record_id] = previous and structs.replace(previous, path=current.path)
            # Another process may have added or removed other classes since the step.
            added = {*step.classes_after} - {*step.classes_before}
            removed = {*step.classes_after} - {*self._journal.classes}
            class_names = dict.fromkeys([*step.classes_before, *self._journal.classes])
            classes = tuple(name for name in class_names if name not in added | removed)
            paths = [self._get_path(records[record_id].path) for record_id in changes]
            self._commit_entry(JournalEntry(changes=changes, classes=classes))
            self._undo_steps.pop()
            return step.description, paths if step.classes_before == step.classes_after else []

    def identify_images(self) -> None:
        """Record the identities of a batch of the images that were labelled in a spreadsheet."""
        with self._open_transaction() as state:
            known_ids = self._journal.identities.keys() | self._unreadable_ids
            pending = [
                path for path in state.annotations if self._record_ids[path] not in known_ids
            ]
            paths = {self._record_ids[path]: path for path in pending[:IDENTIFY_BATCH_SIZE]}
        identities = {
            record_id: identity
            for record_id, path in paths.items()
            if (identity := identify_image(path))
        }
        self._unreadable_ids |= paths.keys() - identities.keys()
        if identities:
            with self._open_transaction():
                self._commit_entry(JournalEntry(identities=identities))

    @contextmanager
    def _open_transaction(self) -> Iterator[AnnotationState]:
        """Acquire the thread and file locks, and merge the changes of other writers."""
        with self._lock, self.table.hold_lock():
            before = self._update_state()
            self.table.merge_edits()
            after = self._update_state()
            if after is not before:
                # Remove each class whose last row was removed from the table.
                emptied = _get_used_classes(before) - _get_used_classes(after)
                if emptied:
                    classes = tuple(name for name in self._journal.classes if name not in emptied)
                    self._commit_entry(JournalEntry(classes=classes))
                self._follow_moves()
            yield self._state

    def _declare_classes(self, class_names: Sequence[str]) -> None:
        classes = self._journal.classes
        declared = self._journal.requested_classes
        # Import the legacy class file if the journal has no declared classes yet.
        legacy_path = self.table.path.with_name(f".{self.table.path.name}.classes")
        if legacy_path.exists() and all(
            entry.given_classes is None for entry in self._journal.entries
        ):
            stored = json.loads(legacy_path.read_bytes())
            classes = tuple(stored["classes"])
            declared = tuple(stored["given"])
        # A class that was declared before, and then renamed or deleted, must not be added again.
        new_names = [name for name in class_names if name not in declared]
        classes = tuple(dict.fromkeys([*classes, *new_names]))
        declared = (*declared, *new_names)
        if (classes, declared) != (self._journal.classes, self._journal.requested_classes):
            self._commit_entry(JournalEntry(classes=classes, given_classes=declared))

    def _has_moved_image(self, identities: Mapping[Path, ImageIdentity | None]) -> bool:
        """Return whether a path is recorded with another image, or an image with another path."""
        recorded = self._journal.identities
        content_hashes = {identity.content_hash for identity in recorded.values()}
        for path, identity in identities.items():
            previous = recorded.get(self._record_ids.get(path, ""))
            if previous:
                if previous != identity:
                    return True
            elif identity and identity.content_hash in content_hashes:
                return True
        return False

    def _follow_moves(self) -> None:
        entry = detect_moved_images(self._journal, self.table.root)
        if entry.changes or entry.identities:
            self._commit_entry(entry)

    def _replace_label(self, old_name: str, new_name: str | None) -> RecordChanges:
        if old_name not in self._state.classes:
            raise UsageError(f"Class {old_name!r} no longer exists.")
        changes: RecordChanges = {}
        for path, annotation in self._state.annotations.items():
            if annotation.labels and old_name in annotation.labels:
                record_id = self._record_ids[path]
                labels = _replace_name(annotation.labels, old_name, new_name) or None
                path_cell = self._journal.records[record_id].path
                changes[record_id] = format_record(path_cell, replace(annotation, labels=labels))
        return changes

    def _commit_step(self, entry: JournalEntry, description: str) -> None:
        before = {record_id: self._journal.records.get(record_id) for record_id in entry.changes}
        classes_before = self._journal.classes
        self._commit_entry(entry)
        step = _UndoStep(description, before, entry.changes, classes_before, self._journal.classes)
        self._undo_steps.append(step)

    def _commit_entry(self, entry: JournalEntry) -> None:
        if entry.changes:
            self.table.commit_entry(entry)
        else:
            self._journal.append_entry(entry)
        self._update_state()

    def _update_state(self) -> AnnotationState:
        """Derive the state from the journal. Spellings such as `Glass` and `glass` are merged."""
        last_entry = next(filter(_affects_state, reversed(self._journal.entries)), None)
        if last_entry is self._last_entry:
            return self._state
        records = self._journal.records
        annotations = parse_records(self.table.path, records)
        used = {name for annotation in annotations.values() for name in annotation.labels or ()}
        canonical_names: dict[str, str] = {}
        for name in (*self._journal.classes, *sorted(used)):
            canonical_names.setdefault(get_class_key(name), name)
        aliases = used - {*canonical_names.values()}
        for record_id, annotation in annotations.items():
            if annotation.labels and not aliases.isdisjoint(annotation.labels):
                labels = (canonical_names[get_class_key(name)] for name in annotation.labels)
                annotations[record_id] = replace(annotation, labels=tuple(dict.fromkeys(labels)))
        self._record_ids = {self._get_path(record.path): key for key, record in records.items()}
        row_entries = filter(_affects_rows, reversed(self._journal.entries))
        self._state = AnnotationState(
            self._state.revision + 1,
            tuple(canonical_names.values()),
            {self._get_path(records[key].path): value for key, value in annotations.items()},
            next(row_entries, JournalEntry()).restored_paths,
        )
        self._last_entry = last_entry
        return self._state


def _affects_rows(entry: JournalEntry) -> bool:
    return bool(entry.changes or entry.restored_paths)


def _affects_state(entry: JournalEntry) -> bool:
    return _affects_rows(entry) or entry.classes is not None


def _get_used_classes(state: AnnotationState) -> set[str]:
    return {name for annotation in state.annotations.values() for name in annotation.labels or ()}


def _replace_name(names: Sequence[str], old_name: str, new_name: str | None) -> tuple[str, ...]:
    """Replace `old_name` by `new_name`, or remove it if `new_name` is None."""
    replaced = (new_name if name == old_name else name for name in names)
    return tuple(dict.fromkeys(filter(None, replaced)))


def _describe_changes(changes: RecordChanges) -> str:
    records = [record for record in changes.values() if record]
    display_names = {"": "skipped", "[]": "none of these"}
    labels = dict.fromkeys(display_names.get(record.label, record.label) for record in records)
    path_list = format_truncated_list((record.path for record in records), 2)
    return f"{path_list} as {format_truncated_list(labels, 3)}"
