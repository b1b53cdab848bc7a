"""Escaping of file names and labels for CSV files and reports."""

import os
import re
from pathlib import Path

FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r", "\n")
HEX_ESCAPE_PATTERN = re.compile(rb"\\x([0-9a-f]{2})")


def escape_csv_formula(cell: str) -> str:
    """Prevent CSV injection: prefix an apostrophe if a spreadsheet would evaluate `cell`."""
    return f"'{cell}" if cell.lstrip(" ").startswith(FORMULA_PREFIXES) else cell


def unescape_csv_formula(cell: str) -> str:
    """Invert `escape_csv_formula`."""
    return cell[1:] if escape_csv_formula(cell[1:]) == cell else cell


def format_path(path: Path) -> str:
    """Return `path` as a string, with backslash escapes for bytes that are not valid UTF-8."""
    return os.fsencode(path).decode(errors="backslashreplace")


def escape_path_cell(path: str) -> str:
    """Escape `path` for a CSV cell reversibly. `unescape_path_cell` is the inverse."""
    if path.startswith("'"):
        path = f"./{path}"
    escaped = HEX_ESCAPE_PATTERN.sub(rb"\\x5cx\1", os.fsencode(path))
    return escape_csv_formula(escaped.decode(errors="backslashreplace"))


def escape_table_path(path: Path) -> str:
    """Apply `escape_path_cell`, and escape the characters that a table reader strips or alters."""

    def escape_match(match: re.Match[str]) -> str:
        return "".join(f"\\x{byte:02x}" for byte in match[0].encode())

    return re.sub(r"^\s|\s$|[\x00-\x1f]", escape_match, escape_path_cell(str(path)))


def unescape_path_cell(cell: str) -> str:
    escaped = cell.removeprefix("'").encode()
    return os.fsdecode(HEX_ESCAPE_PATTERN.sub(lambda match: bytes([int(match[1], 16)]), escaped))
