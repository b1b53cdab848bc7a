"""Print plain-text tables with aligned columns."""

from collections.abc import Sequence

from app.telemetry.progress import escape_unprintable

TableCell = str | int | float | None


def print_table(header: Sequence[str], rows: Sequence[Sequence[TableCell]]) -> None:
    """Print aligned columns. Numbers align right, and floats are shown as percentages."""
    text_rows = [list(header), *([_format_cell(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*text_rows, strict=True)]
    alignments = ["<" if isinstance(cell, str) else ">" for cell in (rows[0] if rows else header)]
    for row in text_rows:
        cells = zip(row, alignments, widths, strict=True)
        print("  ".join(f"{text:{align}{width}}" for text, align, width in cells).rstrip())


def _format_cell(cell: TableCell) -> str:
    if cell is None or isinstance(cell, str):
        return escape_unprintable(cell or "-")
    return f"{cell:.1%}" if isinstance(cell, float) else f"{cell:,}"
