"""Find a table's header and its column of image paths, and resolve each row's image."""

import re
from dataclasses import dataclass
from pathlib import Path

from app.datasets.image_paths import EXACT_RULE, ImageIndex, is_image_name
from app.datasets.splits import normalize_name
from app.datasets.table_files import NotALabelTableError, TableRows
from app.errors import UsageError

# The number of rows, sampled at a fixed stride, that determine the column of image paths.
SAMPLE_ROW_COUNT = 500
FILE_HEADING_PATTERN = re.compile(r"((image|img|photo|file) ?)*(name|path|id)?s?")
LABEL_HEADING_PATTERN = re.compile(
    r"(label|class|category|target|tag|choice)( ?name)?s?|classes|categories"
)
# The columns that `mixserve label` writes.
LABEL_TOOL_COLUMNS = ["file", "label", "split", "note"]


@dataclass(frozen=True)
class ParsedTable:
    path: Path
    # Empty where a column has no name.
    header: list[str]
    # The rows under the header, padded to its length.
    rows: TableRows
    file_column: int
    image_index: ImageIndex

    def get_column(self, index: int) -> list[str]:
        return [cells[index] for cells in self.rows.values()]

    def find_column(self, name: str, flag: str) -> int:
        """Return the index of the column whose heading or 1-based position is `name`."""
        headings = [*map(normalize_name, self.header)]
        if normalize_name(name) in headings:
            return headings.index(normalize_name(name))
        if name.isdecimal() and 1 <= int(name) <= len(headings):
            return int(name) - 1
        choices = ", ".join(map(self.describe_column, range(len(headings))))
        raise UsageError(f"{self.path} has no column {name!r}; set {flag} to one of {choices}.")

    def describe_column(self, index: int) -> str:
        return repr(self.header[index]) if self.header[index] else str(index + 1)

    def resolve_images(self) -> dict[int, Path]:
        """Return each row's image by row number, omitting rows whose file is missing."""
        cells = dict(zip(self.rows, self.get_column(self.file_column), strict=True))
        exact_rows = self._find_exact_rows()
        other_cells = dict.fromkeys(
            cell for row_number, cell in cells.items() if row_number not in exact_rows
        )
        resolved = self.image_index.resolve_cells(other_cells, self.path)
        paths: dict[int, Path] = {}
        first_rows: dict[Path, int] = {}
        for row_number, cell in cells.items():
            is_exact = row_number in exact_rows
            matches = (
                self.image_index.match_cell(cell).get(EXACT_RULE) if is_exact else resolved[cell]
            )
            if not matches:
                continue
            if len(matches) > 1:
                raise UsageError(
                    f"Row {row_number} of {self.path} matches both {matches[0]} and "
                    f"{matches[1]}; pass the intended directory as --images, add --exclude, or "
                    "write each full path."
                )
            paths[row_number] = matches[0]
            first_row = first_rows.setdefault(matches[0], row_number)
            is_different_cell = cells[first_row].casefold() != cell.casefold()
            if is_different_cell and EXACT_RULE not in self.image_index.match_cell(cell):
                raise UsageError(
                    f"Rows {first_row} and {row_number} of {self.path} have different paths, but "
                    f"both match {matches[0]}; correct them, or pass their directory as --images."
                )
        return paths

    def _find_exact_rows(self) -> set[int]:
        """Return the rows that `mixserve label` wrote, whose paths are always exact."""
        headings = [*map(normalize_name, self.header)]
        if not set(LABEL_TOOL_COLUMNS) <= set(headings):
            return set()
        return {
            row_number for row_number, cells in self.rows.items() if cells[headings.index("split")]
        }


def build_parsed_table(
    path: Path, rows: TableRows, images: ImageIndex, file_column: str | None
) -> ParsedTable:
    """Interpret the `rows` of a table. Raise `NotALabelTableError` if no column names images."""
    if not rows:
        raise NotALabelTableError(f"{path} is empty; pass a table of files and labels.")
    sample = [*rows.values()][:: 1 + len(rows) // SAMPLE_ROW_COUNT]
    columns = [
        [*dict.fromkeys(cells[index] for cells in sample if index < len(cells))]
        for index in range(max(map(len, sample)))
    ]
    filename_columns = [
        index for index, cells in enumerate(columns) if any(map(is_image_name, cells))
    ]
    # A column of numbers can match numbered files by coincidence, so file names take precedence.
    match_counts = {index: _count_matches(columns[index], images) for index in filename_columns}
    if not any(2 * count >= len(columns[index]) for index, count in match_counts.items()):
        match_counts = {index: _count_matches(cells, images) for index, cells in enumerate(columns)}
    best_column = max(
        reversed(match_counts), key=lambda index: (match_counts[index], index in filename_columns)
    )
    if not (match_counts[best_column] or filename_columns):
        raise _build_no_match_error(path, sample[-1][0], images)
    header, rows = _split_at_header(path, rows, best_column, images)
    table = ParsedTable(path, header, rows, best_column, images)
    if file_column:
        index = table.find_column(file_column, "--file-column")
    elif not match_counts[best_column]:
        raise _build_no_match_error(path, columns[filename_columns[0]][-1], images)
    else:
        index = _choose_file_column(table, match_counts, filename_columns)
    return ParsedTable(path, header, rows, index, images)


def _count_matches(cells: list[str], images: ImageIndex) -> int:
    return sum(1 for cell in cells if images.match_cell(cell))


def _build_no_match_error(path: Path, cell: str, images: ImageIndex) -> NotALabelTableError:
    return NotALabelTableError(
        f"No cell of {path} names an image under {images.root}: {cell[:200]!r}, for example, "
        "matches no file. Pass the image directory as --images."
    )


def _choose_file_column(
    table: ParsedTable, match_counts: dict[int, int], filename_columns: list[int]
) -> int:
    """Choose among the columns that match images. Raise if two of them disagree."""
    candidates = [
        index for index, count in match_counts.items() if 2 * count > max(match_counts.values())
    ]
    candidates = [index for index in candidates if index in filename_columns] or candidates
    # A data frame's unnamed index and numeric labels may both look like the images' numbers.
    candidates = [index for index in candidates if table.header[index]] or candidates
    non_label_columns = [
        index
        for index in candidates
        if not LABEL_HEADING_PATTERN.fullmatch(normalize_name(table.header[index]))
    ]
    candidates = non_label_columns or candidates
    selected = max(candidates, key=match_counts.__getitem__)
    if selected not in filename_columns:
        candidates += [
            index
            for index in filename_columns
            if 2 * sum(map(is_image_name, table.get_column(index))) > len(table.rows)
        ]
    for other in (index for index in candidates if index != selected):
        for row_number, cells in table.rows.items():
            matches = (
                table.image_index.match_cell(cells[index]).values() for index in (selected, other)
            )
            if len({str(next(iter(paths), None)) for paths in matches}) > 1:
                raise UsageError(
                    f"In {table.path}, the columns {table.describe_column(selected)} and "
                    f"{table.describe_column(other)} may both name the images, but row "
                    f"{row_number} has {cells[selected]!r} and {cells[other]!r}; "
                    "choose with --file-column."
                )
    return selected


def _split_at_header(
    path: Path, rows: TableRows, file_column: int, images: ImageIndex
) -> tuple[list[str], TableRows]:
    """Return the header, after any title rows, and the data rows. The header may be blank."""

    def has_image_cell(cells: list[str]) -> bool:
        file_cell = "".join(cells[file_column : file_column + 1])
        return any(map(is_image_name, cells)) or bool(images.match_cell(file_cell))

    first_image_row = next(
        row_number for row_number, cells in rows.items() if has_image_cell(cells)
    )
    candidates = [
        row_number
        for row_number, cells in rows.items()
        if row_number < first_image_row and sum(map(bool, cells)) > 1
    ]
    # Rows of missing images may precede `first_image_row`, so a known heading takes precedence.
    known_header_rows = [
        row_number for row_number in candidates if any(map(_is_known_heading, rows[row_number]))
    ]
    header_row = max(known_header_rows or candidates, default=None)
    first_data_row = first_image_row if header_row is None else header_row + 1
    body = {row_number: cells for row_number, cells in rows.items() if row_number >= first_data_row}
    header = [""] * len(rows[first_image_row]) if header_row is None else rows[header_row]
    return header, pad_rows(path, body, header)


def pad_rows(path: Path, body: TableRows, header: list[str]) -> TableRows:
    """Pad or trim each row to the length of `header`. Raise if that would drop a value."""
    for row_number, cells in body.items():
        if any(cells[len(header) :]):
            raise UsageError(
                f"Row {row_number} of {path} has {len(cells)} cells, but there are "
                f"{len(header)} columns; quote any cell that contains the delimiter."
            )
    return {
        row_number: (cells + [""] * len(header))[: len(header)]
        for row_number, cells in body.items()
    }


def _is_known_heading(cell: str) -> bool:
    name = normalize_name(cell)
    return bool(name) and any(
        pattern.fullmatch(name) for pattern in (FILE_HEADING_PATTERN, LABEL_HEADING_PATTERN)
    )
