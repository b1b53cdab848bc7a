"""CSV and HTML report writers. They overwrite only earlier output of the same type."""

import codecs
import csv
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path

from app.atomic_files import atomic_write
from app.errors import UsageError
from app.escaping import escape_csv_formula, format_path
from app.evaluation.metrics import EvaluatedImage
from app.telemetry.progress import escape_unprintable

# The prefixes that identify earlier output. They must match the files of every release.
CSV_HEADER = b"path,truth,label,probability\r\n"
HTML_REPORT_PREFIX = b'<!doctype html>\n<html lang="en" data-generator="mixserve evaluate">\n'


def check_output_paths(csv_path: Path | None, report_path: Path | None) -> None:
    """Validate the paths of --mistakes and --report, so that an error precedes the evaluation."""
    if csv_path and report_path and os.path.realpath(csv_path) == os.path.realpath(report_path):
        raise UsageError(
            f"--mistakes and --report name the same file, {escape_unprintable(report_path)}; "
            "pass two different paths."
        )
    for path, flag in ((csv_path, "--mistakes"), (report_path, "--report")):
        if path:
            resolve_output_path(path, flag)


def write_predictions_csv(path: Path, flag: str, images: Iterable[EvaluatedImage]) -> None:
    with atomic_write(resolve_output_path(path, flag)) as stream:
        stream.write(CSV_HEADER)
        writer = csv.writer(codecs.getwriter("utf-8")(stream, "backslashreplace"))
        for image in images:
            text_cells = (format_path(image.path), image.true_label, image.predicted_label)
            writer.writerow([*map(escape_csv_formula, text_cells), image.probability])


def write_page(path: Path, html: str) -> None:
    with atomic_write(resolve_output_path(path, "--report")) as stream:
        stream.write(html.encode())


def resolve_output_path(path: Path, flag: str) -> Path:
    """Return the resolved `path`. Raise `UsageError` if it cannot or must not be written."""
    expected_prefix = HTML_REPORT_PREFIX if flag == "--report" else CSV_HEADER
    display_path = escape_unprintable(path)
    resolved_path = Path(os.path.realpath(path))
    try:
        if not resolved_path.parent.is_dir():
            raise UsageError(
                f"The parent directory of {flag} {display_path} does not exist; create it first."
            )
        if path.exists() and not _has_prefix(path, expected_prefix):
            raise UsageError(
                f"{display_path} exists and is not an earlier output of {flag}; "
                "remove it or pass another path."
            )
        if path.exists() and not os.access(path, os.W_OK):
            raise UsageError(f"{display_path} is read-only; pass another path to {flag}.")
        # Test with a name of the same length as that of `atomic_write`'s temporary file.
        name_prefix = f".{resolved_path.name}.{'0' * 24}"
        tempfile.NamedTemporaryFile(dir=resolved_path.parent, prefix=name_prefix).close()
    except OSError as error:
        raise UsageError(
            f"{display_path} cannot be written ({error.strerror}); pass another path to {flag}."
        ) from error
    return resolved_path


def _has_prefix(path: Path, prefix: bytes) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as stream:
        return stream.read(len(prefix)) == prefix
