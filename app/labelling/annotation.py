"""Convert between the label table's cells and an image's annotation."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from app.datasets.annotations.journal import AnnotationRecord
from app.datasets.label_cells import is_plain_label, parse_label_cells
from app.datasets.splits import parse_split_role
from app.errors import UsageError
from app.escaping import escape_csv_formula

# None means that the image was skipped, and an empty tuple that no class applies.
ImageLabels = tuple[str, ...] | None
# Values of the table's `note` column.
SKIPPED_NOTE = "skipped"
NO_CLASS_NOTE = "none of these"
REVIEWED_NOTE = "checked"
MAX_NAME_LENGTH = 100


@dataclass(frozen=True, slots=True)
class Annotation:
    """One image's labels, split and note."""

    labels: ImageLabels
    is_validation: bool = False
    note: str = ""


def parse_records(
    table_path: Path, records: Mapping[str, AnnotationRecord]
) -> dict[str, Annotation]:
    """Return the annotation in each record that has one, keyed by record id."""
    cells = {row_number: record.label for row_number, record in enumerate(records.values(), 2)}
    # Only a semicolon separates labels, so that a class name may contain a comma or a space.
    row_labels = parse_label_cells(table_path, cells, ";")
    annotations = {}
    for (record_id, record), labels in zip(records.items(), row_labels, strict=True):
        if labels is not None or record.note == SKIPPED_NOTE:
            is_validation = parse_split_role(record.split) in ("validation", "test")
            annotations[record_id] = Annotation(
                None if labels is None else tuple(labels), is_validation, record.note
            )
    return annotations


def format_record(path_cell: str, annotation: Annotation) -> AnnotationRecord:
    # `train` reads "[]" as an image of no class, and an empty cell as an unlabelled image.
    labels = annotation.labels
    label_cell = "" if labels is None else escape_csv_formula("; ".join(labels)) or "[]"
    split = "val" if annotation.is_validation else "train"
    return AnnotationRecord(path_cell, label_cell, split, annotation.note)


def update_annotation(
    previous: Annotation | None, new_labels: ImageLabels, is_validation: bool
) -> Annotation:
    """Return `previous` updated with `new_labels`. A labelled image keeps a user-written note."""
    if not (previous and previous.labels is not None):
        note = SKIPPED_NOTE if new_labels is None else "" if new_labels else NO_CLASS_NOTE
        return Annotation(new_labels, is_validation, note)
    user_note = (
        "" if previous.note in (SKIPPED_NOTE, NO_CLASS_NOTE, REVIEWED_NOTE) else previous.note
    )
    # Skipping an image under review leaves its labels unchanged.
    labels = previous.labels if new_labels is None else new_labels
    return Annotation(
        labels, previous.is_validation, user_note or (REVIEWED_NOTE if labels else NO_CLASS_NOTE)
    )


def validate_class_name(name: str) -> str:
    """Return `name` with its whitespace normalized, or raise if a table cannot store it."""
    name = " ".join(name.split())
    if not (len(name) <= MAX_NAME_LENGTH and name.isprintable() and is_plain_label(name)):
        raise UsageError(
            f"Invalid class name {name[:MAX_NAME_LENGTH]!r}. A name must have 1 to "
            f"{MAX_NAME_LENGTH} printable characters, contain no ; or |, and not be a "
            "missing-value marker such as NA."
        )
    return name
