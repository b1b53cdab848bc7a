"""An append-only log of the changes to a label table, in JSON Lines, shared by processes."""

import fcntl
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import msgspec

from app.errors import UsageError


class AnnotationRecord(msgspec.Struct, frozen=True, array_like=True):
    """One image's row. `path` is its escaped path, relative to the image directory."""

    path: str
    label: str = ""
    split: str = ""
    note: str = ""


class ImageIdentity(msgspec.Struct, frozen=True, array_like=True):
    """The file metadata and hashes that identify a labelled image after a move or an edit."""

    size: int
    mtime_ns: int
    content_hash: int
    perceptual_hash: bytes


# Keyed by record id, which stays the same when the image moves. None deletes the record.
RecordChanges = dict[str, AnnotationRecord | None]


class JournalEntry(msgspec.Struct, omit_defaults=True):
    revision: str = msgspec.field(default_factory=lambda: secrets.token_hex(6))
    changes: RecordChanges = {}
    identities: dict[str, ImageIdentity] = {}
    # The declared classes in order, and every name ever passed as --classes. None is no change.
    classes: tuple[str, ...] | None = None
    given_classes: tuple[str, ...] | None = None
    # If the entry merges a table that another program saved: the revision in that table's header,
    # the table's edits since that revision, and the paths of the rows that the merge restored.
    base_revision: str | None = None
    edits: RecordChanges = {}
    restored_paths: tuple[str, ...] = ()


class Journal:
    """The log, and the state that results from replaying it."""

    def __init__(self, table_path: Path) -> None:
        target = table_path.resolve()
        self.path = target.with_name(f".{target.name}.journal")
        self._reset_state()

    def _reset_state(self) -> None:
        self.entries: list[JournalEntry] = []
        # In the order in which the images were first labelled.
        self.records: dict[str, AnnotationRecord] = {}
        self.identities: dict[str, ImageIdentity] = {}
        self.classes: tuple[str, ...] = ()
        self.requested_classes: tuple[str, ...] = ()
        self._first_line = b""
        self._offset = 0

    @contextmanager
    def hold_lock(self) -> Iterator[None]:
        """Exclude other writers, and read their new entries. `append_entry` requires this."""
        with self.path.open("a+b", buffering=0) as self._stream:
            fcntl.flock(self._stream, fcntl.LOCK_EX)
            self._read_new_entries(self._stream)
            yield

    def load_entries(self) -> None:
        """Read the log without a lock or write access."""
        with self.path.open("rb") as stream:
            self._read_new_entries(stream)

    def append_entry(self, entry: JournalEntry) -> None:
        """Make `entry` durable and apply it, or raise and change nothing."""
        line = msgspec.json.encode(entry) + b"\n"
        # A killed writer may have left a partial line, which was never acknowledged.
        self._stream.truncate(self._offset)
        try:
            remaining = memoryview(line)
            while remaining:
                remaining = remaining[self._stream.write(remaining) :]
            os.fsync(self._stream.fileno())
        except OSError:
            self._stream.truncate(self._offset)
            raise
        self.apply_entry(entry)
        self._advance_offset(line)

    def apply_entry(self, entry: JournalEntry) -> None:
        """Apply `entry` in memory only."""
        self.entries.append(entry)
        _apply_changes(self.records, entry.changes)
        self.identities |= entry.identities
        if entry.classes is not None:
            self.classes = entry.classes
        if entry.given_classes is not None:
            self.requested_classes = entry.given_classes

    def get_snapshot(self, revision: str | None) -> dict[str, AnnotationRecord] | None:
        """Return the records as of `revision`, or None if the log has no such revision."""
        records: dict[str, AnnotationRecord] = {}
        for entry in self.entries:
            _apply_changes(records, entry.changes)
            if entry.revision == revision:
                return records
        return None

    def _read_new_entries(self, stream: BinaryIO) -> None:
        stream.seek(0)
        if stream.read(len(self._first_line)) != self._first_line:
            # The user has deleted the journal.
            self._reset_state()
        stream.seek(self._offset)
        *lines, _ = stream.read().split(b"\n")
        for line in lines:
            try:
                self.apply_entry(msgspec.json.decode(line, type=JournalEntry))
            except (msgspec.DecodeError, UnicodeError) as error:
                raise UsageError(
                    f"Line {len(self.entries) + 1} of {self.path} is corrupt; move or rename that "
                    "file to continue from the table alone."
                ) from error
            self._advance_offset(line + b"\n")

    def _advance_offset(self, line: bytes) -> None:
        self._first_line = self._first_line or line
        self._offset += len(line)


def create_record_id() -> str:
    return secrets.token_hex(6)


def get_editable_cells(record: AnnotationRecord | None) -> tuple[str, str, str] | None:
    """Return the user-editable cells, which are all except the path."""
    return (record.label, record.split, record.note) if record else None


def _apply_changes(records: dict[str, AnnotationRecord], changes: RecordChanges) -> None:
    for record_id, record in changes.items():
        if record:
            records[record_id] = record
        else:
            records.pop(record_id, None)
