"""A label table on disk, which spreadsheets and other processes may write concurrently."""

import csv
import io
import logging
import os
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from app.atomic_files import atomic_write
from app.datasets.annotations.journal import AnnotationRecord, Journal, JournalEntry
from app.datasets.annotations.merge import merge_table
from app.datasets.annotations.moves import detect_moved_images
from app.datasets.image_paths import ImageIndex
from app.datasets.splits import normalize_name
from app.datasets.table_files import TableRows, read_table_file
from app.datasets.table_layout import LABEL_TOOL_COLUMNS, ParsedTable, pad_rows
from app.errors import UsageError
from app.escaping import escape_table_path
from app.telemetry.progress import format_truncated_list

logger = logging.getLogger("mixserve")

# The debounce interval: how long an externally written file must be unchanged before it is read.
DEBOUNCE_SECONDS = 0.3
# The heading of an empty column. A spreadsheet saves it back, which identifies a stale copy.
REVISION_HEADING_PATTERN = re.compile(r"revision ([0-9a-f]{12})")


@dataclass
class _TableLayout:
    """The state outside the journal: user-added columns and rows, row order and delimiter."""

    header: list[str] = field(default_factory=lambda: [*LABEL_TOOL_COLUMNS])
    delimiter: str = ","
    # Keyed by record id, or by row number if the row names no file.
    rows: dict[str | int, list[str]] = field(default_factory=dict)


class _ConcurrentSaveError(Exception):
    """Another program has just saved the table. The next merge includes both changes."""


class LabelTable:
    """The journal is the source of truth, and the table an editable view of it."""

    def __init__(self, path: Path, root: Path) -> None:
        self.path = path
        self.root = root
        self.journal = Journal(path)
        self._layout = _TableLayout()
        # The file's stat signature when it was last read or written. None until then.
        self._stat_signature: tuple[int, ...] | None = None

    @contextmanager
    def hold_lock(self) -> Iterator[None]:
        """Lock the journal, and report a failure to write as a `UsageError`."""
        entries = self.journal.entries
        try:
            with self.journal.hold_lock():
                if self.journal.entries is not entries:
                    # The journal was deleted, so the table must be imported again.
                    self._stat_signature = None
                yield
        except OSError as error:
            raise UsageError(f"{self.path} cannot be written ({error.strerror}).") from error

    def merge_edits(self) -> None:
        """Merge the file into the journal, if another program has written it."""
        signature = _get_stat_signature(self.path)
        if signature == self._stat_signature:
            return
        while self._stat_signature is not None:
            time.sleep(DEBOUNCE_SECONDS)
            previous_signature = signature
            signature = _get_stat_signature(self.path)
            if signature == previous_signature:
                break
        entry = self._merge_file()
        self._stat_signature = signature
        try:
            if entry.restored_paths or entry.edits:
                self.commit_entry(entry)
            elif entry.changes:
                # A table without a revision is not rewritten until the first annotation.
                self.journal.append_entry(entry)
        except OSError:
            self._stat_signature = None
            raise

    def commit_entry(self, entry: JournalEntry) -> None:
        """Append `entry` to the journal, and write the table."""
        text = io.StringIO()
        rows = self._render_rows({**self.journal.records, **entry.changes}, entry.revision)
        csv.writer(text, delimiter=self._layout.delimiter).writerows(rows)
        with suppress(_ConcurrentSaveError):
            # Resolve a symlink, to write its target. Excel needs the byte-order mark to read UTF-8.
            with atomic_write(self.path.resolve()) as stream:
                stream.write(text.getvalue().encode("utf-8-sig"))
                stream.flush()
                self.journal.append_entry(entry)
                written_signature = _get_stat_signature(stream.fileno())
                if _get_stat_signature(self.path) != self._stat_signature:
                    raise _ConcurrentSaveError
            self._stat_signature = written_signature

    def read_merged_rows(self) -> TableRows:
        """Return the rows that `label` would write, without changing any file."""
        self.journal.load_entries()
        entry = self._merge_file()
        self.journal.apply_entry(entry)
        self.journal.apply_entry(detect_moved_images(self.journal, self.root))
        if entry.restored_paths:
            logger.info(describe_restored_rows(self.path, entry.restored_paths))
        return dict(enumerate(self._render_rows(self.journal.records, entry.revision), 1))

    def _render_rows(
        self, records: Mapping[str, AnnotationRecord | None], revision: str
    ) -> Iterator[list[str]]:
        layout = self._layout
        columns = [[*map(normalize_name, layout.header)].index(name) for name in LABEL_TOOL_COLUMNS]
        yield [*layout.header, f"revision {revision}"]
        for key in dict.fromkeys([*layout.rows, *records]):
            cells = [*layout.rows.get(key, [""] * len(layout.header)), ""]
            if isinstance(key, str):
                record = records.get(key)
                if not record:
                    continue
                values = (record.path, record.label, record.split, record.note)
                for index, value in zip(columns, values, strict=True):
                    cells[index] = value
            yield cells

    def _merge_file(self) -> JournalEntry:
        """Read the file into the layout, and return the entry that merges its records."""
        table_file = read_table_file(self.path) if self.path.exists() else None
        if not (table_file and table_file.rows):
            return merge_table(self.journal, {}, None, is_complete=False)[0]
        table = self._parse_table(table_file.rows)
        matches = [REVISION_HEADING_PATTERN.fullmatch(heading) for heading in table.header]
        revision = next((match[1] for match in matches if match), None)
        header = [name for name, match in zip(table.header, matches, strict=True) if not match]
        header += [name for name in LABEL_TOOL_COLUMNS if name not in map(normalize_name, header)]
        columns = [[*map(normalize_name, header)].index(name) for name in LABEL_TOOL_COLUMNS]
        known_paths = {
            record.path
            for entry in self.journal.entries
            for record in entry.changes.values()
            if record
        }
        images = table.resolve_images()
        saved: dict[str, AnnotationRecord] = {}
        rows: dict[str | int, list[str]] = {}
        for row_number, cells in table.rows.items():
            cells = [cell for cell, match in zip(cells, matches, strict=True) if not match]
            cells += [""] * (len(header) - len(cells))
            path, *values = (cells[index] for index in columns)
            if path not in known_paths and row_number in images:
                path = escape_table_path(images[row_number].relative_to(self.root))
            record = AnnotationRecord(path, *values)
            if path and saved.setdefault(path, record) != record:
                raise UsageError(
                    f"Row {row_number} of {self.path} repeats the path {path}; keep one row for "
                    "it, with ; between its labels."
                )
            rows.setdefault(path or row_number, cells)
        entry, ids = merge_table(self.journal, saved, revision, table_file.ends_with_newline)
        rows = {ids[key] if isinstance(key, str) else key: cells for key, cells in rows.items()}
        self._layout = _TableLayout(header, table_file.delimiter or ",", rows)
        return entry

    def _parse_table(self, rows: TableRows) -> ParsedTable:
        images = ImageIndex(self.root, is_explicit=True)
        for row_number, cells in rows.items():
            if {"file", "label"} <= {*map(normalize_name, cells)}:
                data_rows = {key: row for key, row in rows.items() if key > row_number}
                body = pad_rows(self.path, data_rows, cells)
                file_column = [*map(normalize_name, cells)].index("file")
                return ParsedTable(self.path, cells, body, file_column, images)
        raise UsageError(
            f"{self.path} has no header with the columns 'file' and 'label'; correct it, or choose "
            "another --out."
        )


def describe_restored_rows(path: Path, restored_paths: tuple[str, ...]) -> str:
    return (
        f"{path.name} was saved from an older copy, so these rows keep their newer annotations: "
        f"{format_truncated_list(restored_paths, 10)}. "
        f"To change one of them, reopen the table first."
    )


def _get_stat_signature(file: Path | int) -> tuple[int, ...]:
    """Return a value that changes whenever the file is written."""
    try:
        file_stat = os.stat(file)
    except FileNotFoundError:
        return ()
    return file_stat.st_ino, file_stat.st_size, file_stat.st_mtime_ns
