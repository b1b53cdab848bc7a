"""Parse a CSV, TSV, JSONL, FiftyOne JSON or text file into rows of cells."""

import csv
import io
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from app.errors import UsageError
from app.images.format_detection import IMAGE_SUFFIXES

# The cells of each nonempty row, by the row number that a spreadsheet or an editor shows.
TableRows = dict[int, list[str]]

DELIMITERS = (",", ";", "\t", "|")
SAMPLE_CHARACTERS = 2**16
IMAGE_SUFFIX_PATTERN = f"(?i:{'|'.join(map(re.escape, sorted(IMAGE_SUFFIXES)))})"
# `path label`. The path may contain spaces if it ends in an image suffix.
TEXT_LINE_PATTERN = re.compile(rf"(.*?{IMAGE_SUFFIX_PATTERN}|\S*)(?:\s+(.*))?")
WORKBOOK_SUFFIXES = (".xlsx", ".xls", ".ods", ".numbers")
ARCHIVE_SUFFIXES = (".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".7z", ".rar")


class NotALabelTableError(UsageError):
    """A readable file does not label the images. A directory may contain such files."""


@dataclass(frozen=True)
class TableFile:
    rows: TableRows
    # None unless the file is delimited text.
    delimiter: str | None
    ends_with_newline: bool


def read_table_file(path: Path) -> TableFile:
    """Decode and parse `path`, and strip each cell."""
    suffix = path.suffix.lower()
    if suffix in WORKBOOK_SUFFIXES:
        raise UsageError(f"{path} is a workbook; save it as CSV UTF-8, and pass that file.")
    if suffix in ARCHIVE_SUFFIXES:
        raise UsageError(f"{path} is a {suffix} archive; extract it, and pass the directory.")
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeError as error:
        raise UsageError(
            f"{path} is not UTF-8; save it as UTF-8 (in Excel, as CSV UTF-8), or move it out of "
            "the dataset if it contains no labels."
        ) from error
    delimiter = None
    if suffix == ".json":
        rows = _parse_fiftyone_json(path, text)
    elif suffix in (".jsonl", ".ndjson"):
        rows = _parse_json_lines(path, text)
    else:
        delimiter = _detect_delimiter(text[:SAMPLE_CHARACTERS], allow_spaces=suffix == ".txt")
        rows = dict(enumerate(_parse_delimited_text(path, text, delimiter), 1))
    rows = {row_number: [cell.strip() for cell in cells] for row_number, cells in rows.items()}
    rows = {row_number: cells for row_number, cells in rows.items() if any(cells)}
    return TableFile(rows, delimiter, text.endswith("\n"))


def _parse_delimited_text(path: Path, text: str, delimiter: str | None) -> Iterator[list[str]]:
    if delimiter is None:
        matches = (TEXT_LINE_PATTERN.fullmatch(line.strip()) for line in io.StringIO(text))
        yield from (list(match.groups("")) if match else [] for match in matches)
        return
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    row_count = 0
    try:
        for cells in reader:
            row_count += 1
            yield cells
    except csv.Error as error:
        raise UsageError(
            f"{path} cannot be read from row {row_count + 1} ({error}); correct that row."
        ) from error


def _detect_delimiter(sample: str, allow_spaces: bool) -> str | None:
    """Return the delimiter that follows the file names, or else the one on the most lines.

    None means that spaces separate a path from its label.
    """
    lines = re.sub(r'"[^"]*"', "", sample).splitlines()

    def count_occurrences(delimiter: str) -> tuple[int, int]:
        after_file_names = re.findall(rf'{IMAGE_SUFFIX_PATTERN}"? *{re.escape(delimiter)}', sample)
        return len(after_file_names), sum(delimiter in line for line in lines)

    delimiter = max(DELIMITERS, key=count_occurrences)
    file_name_count, line_count = count_occurrences(delimiter)
    if not file_name_count and re.search(rf"(?m)^[^,;\t|]*{IMAGE_SUFFIX_PATTERN} +\S", sample):
        return None
    return None if allow_spaces and not line_count else delimiter


def _parse_json_lines(path: Path, text: str) -> TableRows:
    """Parse JSON Lines. Row 0 is the header, which has every key of every record."""
    header: list[str] = []
    rows = {0: header}
    for row_number, line in enumerate(io.StringIO(text), 1):
        try:
            record = json.loads(line.strip() or "{}")
        except ValueError:
            record = None
        if not isinstance(record, dict):
            raise UsageError(
                f"Line {row_number} of {path} is not a JSON object; correct that line."
            )
        header += [key for key in record if key not in header]
        rows[row_number] = [_format_cell(record.get(key)) for key in header]
    return rows


def _parse_fiftyone_json(path: Path, text: str) -> TableRows:
    """Parse `{"classes": [...], "labels": {name: label}}`. A label may be a class index."""

    def get_label(target: object) -> object:
        if isinstance(target, list):
            return [get_label(item) for item in target]
        label = target["label"] if isinstance(target, dict) else target
        return classes[label] if classes and isinstance(label, int) else label

    try:
        document = json.loads(text)
        classes = document.get("classes")
        targets = document["labels"]
        rows = [[name, _format_cell(get_label(target))] for name, target in targets.items()]
    except (ValueError, LookupError, AttributeError) as error:
        raise NotALabelTableError(
            f"{path} is not FiftyOne's labels.json, the only supported JSON format; export the "
            "labels as CSV or JSONL."
        ) from error
    return dict(enumerate([["file", "label"], *rows]))


def _format_cell(value: object) -> str:
    if isinstance(value, str):
        return value
    return "" if value is None else json.dumps(value)
