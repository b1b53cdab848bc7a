"""Read each image's labels and split from a label table."""

import logging
from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path

from app.datasets.annotations.table import LabelTable
from app.datasets.image_paths import ImageIndex
from app.datasets.label_cells import (
    FALSE_PATTERN,
    NULL_VALUES,
    TRUE_PATTERN,
    RowLabels,
    parse_label_cells,
)
from app.datasets.options import TableOptions
from app.datasets.split_columns import find_split_columns, read_split_roles
from app.datasets.splits import Split, merge_classes, normalize_name
from app.datasets.table_files import NotALabelTableError, read_table_file
from app.datasets.table_layout import LABEL_HEADING_PATTERN, ParsedTable, build_parsed_table
from app.errors import UsageError
from app.images.discovery import is_excluded
from app.telemetry.progress import format_truncated_list

logger = logging.getLogger("mixserve")

TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl")
# These columns identify the output of `predict` or `evaluate`, which is not ground truth.
PREDICTION_COLUMNS = {"probability", "predictions"}
LABEL_STUDIO_COLUMNS = {"annotation_id", "annotator", "created_at", "id", "lead_time", "updated_at"}


def open_table(path: Path, options: TableOptions) -> ParsedTable:
    return _read_table(path, _create_image_index(path.parent, options), options)


def find_label_tables(
    directory: Path, options: TableOptions, suffixes: Collection[str] = TABLE_SUFFIXES
) -> list[ParsedTable]:
    """Return the tables in `directory` that label images."""
    images = _create_image_index(directory, options)
    tables = []
    for path in sorted(directory.iterdir()):
        # Kaggle's sample submission has placeholder labels.
        is_ignored = path.name.startswith((".", "~$")) or "submission" in path.name.lower()
        if path.suffix.lower() not in suffixes or not path.is_file() or is_ignored:
            continue
        if is_excluded(path, directory, options.exclude):
            continue
        try:
            table = _read_table(path, images, options)
        except NotALabelTableError as error:
            logger.info(f"Skipping a file: {error}")
            continue
        if not PREDICTION_COLUMNS & {*table.header} and _find_label_columns(table, options):
            tables.append(table)
        else:
            logger.info(f"Skipping {path}: it is not a label table for these images.")
    return tables


def read_table_splits(table: ParsedTable, options: TableOptions) -> dict[str | None, Split]:
    """Return the table's splits by role. A table without splits has the single role None."""
    samples_by_role = defaultdict[str | None, list[tuple[int, Path, list[str]]]](list)
    missing_by_role = defaultdict[str | None, list[str]](list)
    unlabelled_rows = []
    paths = table.resolve_images()
    roles = read_split_roles(table, paths, options)
    row_labels = dict(zip(table.rows, read_labels(table, options), strict=True))
    if "annotation_id" in table.header:
        _check_annotators_agree(table, paths, row_labels)
    for row_number, labels in row_labels.items():
        description = f"{table.rows[row_number][table.file_column]} (row {row_number})"
        if row_number not in paths:
            missing_by_role[roles[row_number]].append(description)
        elif labels is None:
            unlabelled_rows.append(description)
        elif not is_excluded(paths[row_number], table.image_index.root, options.exclude):
            samples_by_role[roles[row_number]].append((row_number, paths[row_number], labels))
    missing_rows = [row for rows in missing_by_role.values() for row in rows]
    for skipped_rows, reason in (
        (missing_rows, "whose file is missing"),
        (unlabelled_rows, "with no label"),
    ):
        if skipped_rows:
            logger.info(
                f"Skipping {len(skipped_rows):,} row(s) of {table.path} {reason}: "
                f"{format_truncated_list(skipped_rows)}"
            )
    if not samples_by_role:
        hint = "fill in its labels" if paths else "pass the image directory as --images"
        raise UsageError(f"{table.path} labels no image; {hint}.")
    return {
        role: _build_split(table, role, rows, len(missing_by_role[role]))
        for role, rows in samples_by_role.items()
    }


def read_labels(table: ParsedTable, options: TableOptions) -> RowLabels:
    """Return each row's labels, from one label column or from a 0/1 column for each class."""
    columns = _find_label_columns(table, options)
    if len(columns) == 1:
        cells = dict(zip(table.rows, table.get_column(columns[0]), strict=True))
        return parse_label_cells(table.path, cells, options.label_separator)
    _check_indicator_columns(table, columns)
    # Roboflow flags the images of no class in a separate "Unlabeled" column.
    names = {index: table.header[index] for index in columns if table.header[index] != "Unlabeled"}
    return [
        [name for index, name in names.items() if TRUE_PATTERN.fullmatch(row[index])]
        if any(row[index] for index in columns)
        else None
        for row in table.rows.values()
    ]


def _read_table(path: Path, images: ImageIndex, options: TableOptions) -> ParsedTable:
    """Read a table, merged with any newer annotations in the journal of `mixserve label`."""
    label_table = LabelTable(path, images.root)
    has_journal = label_table.journal.path.exists()
    rows = label_table.read_merged_rows() if has_journal else read_table_file(path).rows
    return build_parsed_table(path, rows, images, options.file_column)


def _create_image_index(directory: Path, options: TableOptions) -> ImageIndex:
    if options.images and not options.images.is_dir():
        raise UsageError(f"--images {options.images} is not a directory.")
    return ImageIndex(options.images or directory, options.exclude, bool(options.images))


def _build_split(
    table: ParsedTable,
    role: str | None,
    rows: list[tuple[int, Path, list[str]]],
    missing_file_count: int,
) -> Split:
    row_numbers = defaultdict[Path, list[int]](list)
    for row_number, path, _ in rows:
        row_numbers[path].append(row_number)
    # Sorted by path, so that the row order does not affect the model.
    classes = merge_classes((label, [path]) for _, path, labels in rows for label in labels)
    classes = {name: sorted(paths) for name, paths in classes.items()}
    negative_paths = sorted(row_numbers.keys() - {path for _, path, labels in rows if labels})
    return Split(table.path, classes, role, negative_paths, row_numbers, missing_file_count)


def _find_label_columns(table: ParsedTable, options: TableOptions) -> list[int]:
    """Return the columns with a known label heading, or else those with repeated values."""
    if options.label_column:
        return [table.find_column(options.label_column, "--label-column")]
    reserved_columns = {table.file_column, *find_split_columns(table, options)}
    if "annotation_id" in table.header:
        reserved_columns |= {
            index for index, name in enumerate(table.header) if name in LABEL_STUDIO_COLUMNS
        }
    has_header = any(table.header)
    candidates = [
        index
        for index, name in enumerate(table.header)
        if index not in reserved_columns and bool(name) == has_header
    ]
    named_columns = [
        index
        for index in candidates
        if LABEL_HEADING_PATTERN.fullmatch(normalize_name(table.header[index]))
    ]
    if named_columns:
        return named_columns
    if (
        not has_header
        and len(candidates) == 1
        and all(map(str.isdecimal, table.get_column(candidates[0])))
    ):
        return candidates
    # A column of unique values contains captions or ids.
    return [
        index
        for index in candidates
        if 0 < len({*table.get_column(index)} - NULL_VALUES) < len(table.rows)
    ]


def _check_indicator_columns(table: ParsedTable, columns: list[int]) -> None:
    """Raise unless `columns` have headings and contain only 0 and 1."""
    invalid_cells = [
        (row_number, index)
        for row_number, cells in table.rows.items()
        for index in columns
        if not (TRUE_PATTERN.fullmatch(cells[index]) or FALSE_PATTERN.fullmatch(cells[index]))
    ]
    cell_count = len(columns) * len(table.rows)
    if not (columns and any(table.header)) or 2 * len(invalid_cells) >= cell_count:
        choices = format_truncated_list(
            map(table.describe_column, columns or range(len(table.header)))
        )
        raise UsageError(
            f"{table.path} has neither a single label column nor only 0/1 indicator columns; set "
            f"--label-column to one of {choices}. If the subdirectories are the classes, move the "
            "table out of the dataset."
        )
    if invalid_cells:
        row_number, index = invalid_cells[0]
        raise UsageError(
            f"Row {row_number} of {table.path} has {table.rows[row_number][index]!r} in the "
            f"column {table.describe_column(index)}, where 0 or 1 is expected; correct the cell, "
            "remove the column, or set --label-column if one column has the labels."
        )


def _check_annotators_agree(
    table: ParsedTable, paths: Mapping[int, Path], row_labels: Mapping[int, list[str] | None]
) -> None:
    """Raise if an image's rows differ. Label Studio writes a row per annotation, not per label."""
    first_rows: dict[Path, int] = {}
    for row_number in filter(row_labels.get, paths):
        first_row = first_rows.setdefault(paths[row_number], row_number)
        if set(row_labels[first_row] or ()) != set(row_labels[row_number] or ()):
            raise UsageError(
                f"Rows {first_row} and {row_number} of {table.path} are conflicting annotations "
                f"of {paths[row_number]}; delete one of them."
            )
