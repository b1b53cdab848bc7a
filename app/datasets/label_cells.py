"""Parse the cells of a table's label column into lists of labels."""

import ast
import json
import re
from contextlib import suppress
from pathlib import Path

from app.errors import UsageError
from app.escaping import unescape_csv_formula

# What spreadsheets, R, pandas and databases write where there is no value.
NULL_VALUES = {"", "NA", "N/A", "#N/A", "NaN", "nan", "NULL", "null"}
TRUE_PATTERN = re.compile(r"1([.,]0+)?|true|yes", re.IGNORECASE)
FALSE_PATTERN = re.compile(r"0([.,]0+)?|false|no|", re.IGNORECASE)
INTEGRAL_FLOAT_PATTERN = re.compile(r"(-?\d+)[.,]0+")
SEPARATOR_PATTERN = re.compile("[;|]")
CONTROL_CHARACTER_PATTERN = re.compile(r"[\x00-\x08\x0e-\x1f]")
# These may separate labels, or be part of one.
AMBIGUOUS_SEPARATORS = (",", " ")
LITERAL_PATTERN = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|-?\d++(?:\.\d*+)?"""
# A list, tuple or set as Python writes it, or an array as NumPy does, without commas.
SEQUENCE_PATTERN = re.compile(rf"[\[({{]\s*(?:(?:{LITERAL_PATTERN})[\s,]*)+[\])}}]")
# Any other serialized structure, which must not be parsed as a class name.
STRUCTURE_PATTERN = re.compile(r"""\[.*[,'"].*\]|\{.*[,:].*\}|(?:c|array)\(.*\)""", re.DOTALL)
# Each row's labels. None means unlabelled, and an empty list that no class applies.
RowLabels = list[list[str] | None]


def parse_label_cells(path: Path, cells: dict[int, str], separator: str | None) -> RowLabels:
    """Split each cell of `cells`, which are keyed by row number, into its labels."""
    for row_number, cell in cells.items():
        if CONTROL_CHARACTER_PATTERN.search(cell):
            raise UsageError(
                f"Row {row_number} of {path} has a control character in {cell[:80]!r}."
            )
    unique_cells = dict.fromkeys(cells.values())
    items_by_cell = {cell: _parse_list(cell) for cell in unique_cells if cell not in NULL_VALUES}
    plain_cells = [cell for cell, items in items_by_cell.items() if items is None]
    if not separator:
        for cell in filter(STRUCTURE_PATTERN.fullmatch, plain_cells):
            row_number = next(row_number for row_number in cells if cells[row_number] == cell)
            raise UsageError(
                f"Row {row_number} of {path} has the label {cell[:80]!r}, which is not a list of "
                "names; write multiple labels as a;b, or add --label-separator none to keep it."
            )
        plain_labels = [
            part.strip() for cell in plain_cells for part in SEPARATOR_PATTERN.split(cell)
        ]
        _check_labels_unambiguous(path, plain_labels)
    for cell in plain_cells:
        parts = cell.split(separator) if separator else SEPARATOR_PATTERN.split(cell)
        items_by_cell[cell] = [cell] if separator == "none" else parts
    labels = {
        cell: [*filter(None, map(_normalize_label, items or ()))]
        for cell, items in items_by_cell.items()
    }
    return [labels.get(cell) for cell in cells.values()]


def is_plain_label(name: str) -> bool:
    """Return whether a cell that contains `name` is parsed as exactly that label."""
    is_list = (
        SEPARATOR_PATTERN.search(name)
        or STRUCTURE_PATTERN.fullmatch(name)
        or _parse_list(name) is not None
    )
    return name not in NULL_VALUES and not is_list and _normalize_label(name) == name


def _parse_list(cell: str) -> list[str] | None:
    """Parse a list in JSON, Python or NumPy syntax, or Label Studio's `{"choices": [...]}`."""
    with suppress(ValueError, RecursionError):
        value = json.loads(cell)
        items = value["choices"] if isinstance(value, dict) and [*value] == ["choices"] else value
        if isinstance(items, list) and all(isinstance(item, str | int | float) for item in items):
            return [str(item) for item in items]
    with suppress(ValueError, SyntaxError):
        if SEQUENCE_PATTERN.fullmatch(cell) and not re.fullmatch(r"\(\d+\)", cell):
            return [str(ast.literal_eval(item)) for item in re.findall(LITERAL_PATTERN, cell)]
    return None


def _normalize_label(label: str) -> str:
    label = unescape_csv_formula(" ".join(label.split()))
    match = INTEGRAL_FLOAT_PATTERN.fullmatch(label)
    return match[1] if match else label


def _check_labels_unambiguous(path: Path, labels: list[str]) -> None:
    """Reject labels that look like lists: they outnumber their words, or one is made of others."""
    unique_labels = set(labels)
    for separator in AMBIGUOUS_SEPARATORS:
        parts_by_label = {
            label: {part.strip() for part in label.split(separator)} for label in labels
        }
        is_combined = len(set().union(*parts_by_label.values())) < len(unique_labels)
        for label, parts in parts_by_label.items():
            if len(parts) > 1 and (is_combined or parts <= unique_labels):
                raise UsageError(
                    f"In {path}, {label!r} may be one label or a list; add "
                    f"--label-separator '{separator}' to split it, or --label-separator none."
                )
