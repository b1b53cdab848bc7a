"""A three-way merge of a saved table into the journal.

The revision in the table's header gives the merge base. A cell that equals the base, or an edit
that was already merged from that base, is not a new edit, so the journal's value is kept. If the
revision is unknown, every value that a cell has ever had counts as a base.
"""

import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from app.datasets.annotations.journal import (
    AnnotationRecord,
    Journal,
    JournalEntry,
    RecordChanges,
    create_record_id,
    get_editable_cells,
)
from app.datasets.annotations.moves import make_replaced_path

EDITABLE_FIELDS = ("label", "split", "note")


def merge_table(
    journal: Journal, saved: Mapping[str, AnnotationRecord], revision: str | None, is_complete: bool
) -> tuple[JournalEntry, dict[str, str]]:
    """Return the entry that merges the `saved` records, and the record id of each of their paths.

    `is_complete` is False if the file may be truncated, so that absent rows are not deletions.
    """
    base = journal.get_snapshot(revision)
    versions: list[Mapping[str, AnnotationRecord | None]]
    if base is None:
        versions = [entry.changes for entry in journal.entries]
    else:
        versions = [entry.edits for entry in journal.entries if entry.base_revision == revision]
    history_by_id = defaultdict[str, list[AnnotationRecord | None]](list)
    ids_by_path: dict[str, str] = {}
    for version in (*versions, base or {}):
        for record_id, record in version.items():
            history_by_id[record_id].append(record)
    # A path in the table refers to the image that had it when the table was opened.
    for version in (*versions, journal.records) if base is None else (journal.records, *versions):
        ids_by_path |= {record.path: key for key, record in version.items() if record}
    ids_by_path |= {record.path: key for key, record in (base or {}).items()}

    # New rows are ordered by a hash, so that sorting the table affects nothing.
    paths = sorted(saved, key=lambda path: hashlib.sha256(path.encode()).digest())
    ids = {path: ids_by_path.get(path) or create_record_id() for path in paths}
    saved_by_id = {ids[path]: saved[path] for path in paths}
    changes: RecordChanges = {}
    edits: RecordChanges = {}
    restored_paths = []
    current_paths = {record.path for record in journal.records.values()}
    for record_id in {**journal.records, **saved_by_id}:
        current = journal.records.get(record_id)
        edited = saved_by_id.get(record_id)
        base_records = history_by_id[record_id]
        if base is None or record_id not in base or not (edited or is_complete):
            base_records = [None, *base_records]
        merged_record = _merge_record(edited, current, base_records, has_base=base is not None)
        if merged_record and not current and merged_record.path in current_paths:
            # The row was deleted and another image has its path, so its image must be relocated.
            merged_record = replace(
                merged_record,
                path=make_replaced_path(merged_record.path, current_paths.__contains__),
            )
            current_paths.add(merged_record.path)
        if merged_record != current:
            changes[record_id] = merged_record
        if base is not None and edited != base.get(record_id):
            edits[record_id] = edited
        if get_editable_cells(merged_record) != get_editable_cells(edited):
            restored_paths.append((merged_record or saved_by_id[record_id]).path)
    entry = JournalEntry(
        changes=changes, base_revision=revision, edits=edits, restored_paths=tuple(restored_paths)
    )
    return entry, ids


def _merge_record(
    saved: AnnotationRecord | None,
    current: AnnotationRecord | None,
    base_records: Sequence[AnnotationRecord | None],
    has_base: bool,
) -> AnnotationRecord | None:
    """Merge one row. A value of `saved` that is in `base_records` is not a new edit."""
    if saved is None:
        # The user deleted the row. That does not remove a newer annotation.
        base_labels = {record.label for record in base_records if record}
        is_deleted = None not in base_records and current and current.label in base_labels
        return None if is_deleted else current
    if current is None:
        return (
            None
            if has_base and get_editable_cells(saved) in map(get_editable_cells, base_records)
            else saved
        )
    values = {}
    for field in EDITABLE_FIELDS:
        base_values = [getattr(record, field) for record in base_records if record]
        if has_base and None in base_records:
            # An empty cell of a row that the user added overrides nothing.
            base_values.append("")
        is_edit = getattr(saved, field) not in base_values
        values[field] = getattr(saved if is_edit else current, field)
    return AnnotationRecord(current.path, **values)
