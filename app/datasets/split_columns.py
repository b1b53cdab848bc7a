"""Determine each table row's split, from a column or from its image's directory."""

import re
from collections.abc import Mapping
from itertools import takewhile
from pathlib import Path

from app.datasets.label_cells import FALSE_PATTERN, NULL_VALUES, TRUE_PATTERN
from app.datasets.options import TableOptions
from app.datasets.splits import SPLIT_NAME_PATTERN, normalize_name, parse_split_role
from app.datasets.table_layout import LABEL_HEADING_PATTERN, ParsedTable
from app.errors import UsageError

# Vertex AI writes UNASSIGNED for a row with no split.
UNASSIGNED_VALUES = NULL_VALUES | {"UNASSIGNED", "unassigned"}
# fastai's `is_valid`, and its equivalents for the other splits.
BOOLEAN_HEADING_PATTERN = re.compile(r"is ?(train(?:ing)?|val|valid|validation|test)")


def find_split_columns(table: ParsedTable, options: TableOptions) -> list[int]:
    if options.split_column and options.split_column != "none":
        return [table.find_column(options.split_column, "--split-column")]
    label_column = None
    if options.label_column:
        label_column = table.find_column(options.label_column, "--label-column")
    reserved_columns = (table.file_column, label_column)
    candidates = [index for index in range(len(table.header)) if index not in reserved_columns]
    if (
        len(candidates) == 1
        and label_column is None
        and normalize_name(table.header[candidates[0]]) != "split"
    ):
        # The only other column has the labels, unless none of its values could be a class.
        roles = {_parse_unprefixed_role(cell) for cell in table.get_column(candidates[0])}
        return candidates if len(roles) > 1 and None not in roles else []
    return [index for index in candidates if _is_split_column(table, index)]


def read_split_roles(
    table: ParsedTable, paths: Mapping[int, Path], options: TableOptions
) -> dict[int, str | None]:
    """Return the role of each row's split, by row number. They are None if there is no split."""
    if options.split_column == "none":
        return dict.fromkeys(table.rows)
    columns = find_split_columns(table, options)
    if not columns:
        roles = _read_directory_roles(paths)
        return {
            row_number: roles.get(row_number, "training" if roles else None)
            for row_number in table.rows
        }
    return {row_number: _read_row_role(table, row_number, columns) for row_number in table.rows}


def _is_split_column(table: ParsedTable, index: int) -> bool:
    heading = normalize_name(table.header[index])
    if heading == "split":
        return True
    cells = [cell for cell in table.get_column(index) if cell not in UNASSIGNED_VALUES]
    if BOOLEAN_HEADING_PATTERN.fullmatch(heading):
        # Next to is_bus and is_car, is_train is a class.
        prefixed_headings = [
            name for name in map(normalize_name, table.header) if name.startswith("is ")
        ]
        is_class = heading == "is train" and not all(
            map(BOOLEAN_HEADING_PATTERN.fullmatch, prefixed_headings)
        )
        return not is_class and all(
            TRUE_PATTERN.fullmatch(cell) or FALSE_PATTERN.fullmatch(cell) for cell in cells
        )
    # A majority suffices, so that an invalid value is reported and does not disable the splits.
    split_names = {cell for cell in set(cells) if _parse_unprefixed_role(cell)}
    has_split_majority = 2 * sum(cell in split_names for cell in cells) > len(cells)
    return has_split_majority and not LABEL_HEADING_PATTERN.fullmatch(heading)


def _parse_unprefixed_role(name: str) -> str | None:
    """Return the role of an unprefixed split name. `freight_train` is not one."""
    match = SPLIT_NAME_PATTERN.fullmatch(name)
    return match.lastgroup if match and not match["prefix"] else None


def _read_row_role(table: ParsedTable, row_number: int, columns: list[int]) -> str:
    columns_by_role: dict[str | None, int] = {}
    for index in columns:
        cell = table.rows[row_number][index]
        if cell in UNASSIGNED_VALUES:
            continue
        if match := BOOLEAN_HEADING_PATTERN.fullmatch(normalize_name(table.header[index])):
            if TRUE_PATTERN.fullmatch(cell):
                columns_by_role[parse_split_role(match[1])] = index
            elif parse_split_role(match[1]) == "training" and len(columns) == 1:
                columns_by_role["test"] = index
        elif role := parse_split_role(cell):
            columns_by_role[role] = index
        else:
            raise UsageError(
                f"Row {row_number} of {table.path} has the split {cell!r} in the column "
                f"{table.describe_column(index)}; use train, val or test, "
                "or add --split-column none."
            )
    if len(columns_by_role) > 1:
        names = " and ".join(map(table.describe_column, columns_by_role.values()))
        raise UsageError(
            f"In row {row_number} of {table.path}, the columns {names} name different splits; "
            "choose with --split-column."
        )
    return next(iter(columns_by_role), None) or "training"


def _read_directory_roles(paths: Mapping[int, Path]) -> dict[int, str]:
    """Return the role of each image's top directory, if the images span multiple splits."""
    directories = {row_number: path.absolute().parent.parts for row_number, path in paths.items()}
    levels = zip(*set(directories.values()), strict=False)
    depth = len([*takewhile(lambda names: len(set(names)) == 1, levels)])
    roles = {
        row_number: parse_split_role("".join(parts[depth : depth + 1]))
        for row_number, parts in directories.items()
    }
    if len({*roles.values()} - {None}) <= 1:
        return {}
    return {row_number: role for row_number, role in roles.items() if role}
