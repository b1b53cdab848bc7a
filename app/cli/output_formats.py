"""Serialize the results of `predict`, and parse them from an output file to resume it."""

import csv
import io
import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import BinaryIO, get_args

from app.errors import ServiceError
from app.escaping import escape_csv_formula, unescape_path_cell
from app.pipeline.results import Include, Result
from app.telemetry.progress import escape_unprintable
from models.metadata import ModelMetadata

INCLUDE_FIELDS = frozenset(get_args(Include))
# These CSV columns are also the names of `Result` fields.
OOD_COLUMNS = ["familiar", "familiarity"]
THRESHOLD_COLUMNS = ["accepted"]
JSON_RECORD_PREFIX = b'{"path": "'
# Bounds the memory used to read another program's file that has no line breaks.
MAX_LINE_BYTES = 2**26


def format_table_entry(path: str, result: Result, metadata: ModelMetadata) -> str:
    format_spec = "8.4g" if metadata.activation == "none" else "7.2%"
    rows = (
        f"  {prediction.probability:{format_spec}}  {escape_unprintable(prediction.label)}\n"
        for prediction in result.predictions
    )
    suffix = ""
    if result.familiar is False:
        suffix = "  (unfamiliar: probably none of these)"
    elif result.accepted is False:
        suffix = "  (not accepted: below the confidence threshold)"
    return f"{escape_unprintable(path)}{suffix}\n{''.join(rows)}"


def format_json_line(path: str, outcome: Result | ServiceError, metadata: ModelMetadata) -> str:
    if isinstance(outcome, ServiceError):
        fields = {"error": outcome.detail, "model_version": metadata.version}
    else:
        fields = outcome.model_dump(exclude_none=True)
    return json.dumps({"path": path, **fields}) + "\n"


def get_optional_columns(metadata: ModelMetadata) -> list[str]:
    """Return the columns for the model's OOD detector and confidence threshold, if it has them."""
    has_threshold = metadata.confidence_threshold is not None
    return OOD_COLUMNS * bool(metadata.ood_detector) + THRESHOLD_COLUMNS * has_threshold


def format_csv_header(optional_columns: list[str], is_resumable: bool = False) -> str:
    extra_columns = optional_columns + ["model_version", "error"] * is_resumable
    return _format_csv([["path", "rank", "label", "index", "probability", *extra_columns]])


def format_csv_rows(
    path_cell: str,
    outcome: Result | ServiceError,
    metadata: ModelMetadata,
    is_resumable: bool = False,
) -> str:
    if isinstance(outcome, ServiceError):
        empty_cells = [""] * (4 + len(get_optional_columns(metadata)))
        error_cell = escape_csv_formula(escape_unprintable(outcome.detail))
        return _format_csv([[path_cell, *empty_cells, metadata.version, error_cell]])
    extra_cells = [json.dumps(getattr(outcome, name)) for name in get_optional_columns(metadata)]
    extra_cells += [metadata.version, ""] * is_resumable
    return _format_csv(
        [
            path_cell,
            rank,
            escape_csv_formula(prediction.label),
            prediction.index,
            prediction.probability,
            *extra_cells,
        ]
        for rank, prediction in enumerate(outcome.predictions, 1)
    )


def _format_csv(rows: Iterable[Iterable[object]]) -> str:
    buffer = io.StringIO()
    csv.writer(buffer).writerows(rows)
    return buffer.getvalue()


@dataclass(slots=True)
class OutputRecord:
    """The entry for one input in an output file."""

    path: str
    model_version: str
    # The byte offset just past the record.
    end_offset: int
    # Empty for an error.
    class_indices: list[int] = field(default_factory=list)
    include: frozenset[str] = frozenset()
    # False if the writer may have been killed before it wrote all of the record's rows.
    is_complete: bool = True


# The exceptions that the readers raise on a file that `predict` did not write.
PARSE_ERRORS = (ValueError, LookupError, TypeError, RecursionError, csv.Error)


def read_jsonl(file: BinaryIO) -> Iterator[OutputRecord]:
    end_offset = 0
    for line in _read_lines(file):
        if not JSON_RECORD_PREFIX.startswith(line[: len(JSON_RECORD_PREFIX)]):
            raise ValueError(f"The line at byte {end_offset} does not start with a path key.")
        end_offset += len(line)
        if line.endswith(b"\n"):
            yield _parse_json_record(line, end_offset)
        else:
            # A truncated record is ignored, but complete JSON from another program raises.
            with suppress(json.JSONDecodeError):
                _parse_json_record(line, end_offset)


def _parse_json_record(line: bytes, end_offset: int) -> OutputRecord:
    row = json.loads(line.decode())
    predictions = [] if "error" in row else row["predictions"]
    class_indices = [int(prediction["index"]) for prediction in predictions]
    include = INCLUDE_FIELDS.intersection(row)
    return OutputRecord(row["path"], str(row["model_version"]), end_offset, class_indices, include)


def read_csv(file: BinaryIO, top_k: int) -> Iterator[OutputRecord]:
    record = None
    expected_class_count = top_k
    for row, end_offset in _read_complete_csv_rows(file):
        path_cell, rank, _, class_index, *_, model_version, error = row
        if error or rank == "1":
            if record:
                expected_class_count = len(record.class_indices) or expected_class_count
                yield record
            record = OutputRecord(unescape_path_cell(path_cell), model_version, end_offset)
        if not record or rank != ("" if error else str(len(record.class_indices) + 1)):
            raise ValueError(f"The row that ends at byte {end_offset} has an unexpected rank.")
        record.end_offset = end_offset
        record.class_indices += [] if error else [int(class_index)]
    if record:
        record.is_complete = not 0 < len(record.class_indices) < expected_class_count
        yield record


def _read_complete_csv_rows(file: BinaryIO) -> Iterator[tuple[list[str], int]]:
    """Yield each complete row after the header, and the byte offset just past it."""
    header = next(_read_lines(file), b"")
    column_sets = (list[str](), OOD_COLUMNS, THRESHOLD_COLUMNS, OOD_COLUMNS + THRESHOLD_COLUMNS)
    valid_headers = (format_csv_header(columns, is_resumable=True) for columns in column_sets)
    if not any(valid_header.encode().startswith(header) for valid_header in valid_headers):
        raise ValueError("The CSV header does not have the columns of `predict --out`.")
    end_offset = len(header)
    column_count = header.count(b",") + 1
    is_exhausted = False

    def decode_complete_lines() -> Iterator[str]:
        nonlocal end_offset, is_exhausted
        for line in _read_lines(file):
            if line.endswith(b"\n"):
                end_offset += len(line)
                yield line.decode()
        is_exhausted = True

    for row in csv.reader(decode_complete_lines()):
        # The file ended inside a quoted cell, after a line break in a path or a label.
        if is_exhausted:
            return
        if len(row) != column_count:
            raise ValueError(f"A row has {len(row)} cells, but {column_count} are expected.")
        yield row, end_offset


def _read_lines(file: BinaryIO) -> Iterator[bytes]:
    while line := file.readline(MAX_LINE_BYTES):
        if len(line) == MAX_LINE_BYTES:
            raise ValueError(f"A line reaches the limit of {MAX_LINE_BYTES} bytes.")
        yield line
