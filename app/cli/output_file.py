"""Write the `predict --out` file with exactly one record per input, across interrupted runs.

The records are the only state, so resuming needs no sidecar file.
"""

import fcntl
import os
from collections.abc import Iterable, Iterator
from functools import lru_cache
from hashlib import blake2b
from pathlib import Path
from typing import NoReturn, Self

from app.cli import output_formats
from app.errors import ServiceError, UsageError
from app.escaping import escape_path_cell
from app.pipeline.results import PredictionOptions, Result
from models.metadata import ModelMetadata


def infer_output_format(path: Path) -> str:
    return "csv" if path.suffix.lower() == ".csv" else "jsonl"


class OutputFile:
    """A resumable results file. `__enter__` locks and reads it; `start_writing` first edits it."""

    def __init__(
        self, path: Path, options: PredictionOptions, resume: bool, overwrite: bool
    ) -> None:
        self.path = path
        self._options = options
        self._resume = resume
        self._overwrite = overwrite
        self._is_csv = infer_output_format(path) == "csv"
        # Paths in the file are relative to its directory, not to a later run's working directory.
        self._base_directory = os.path.dirname(os.path.realpath(path))
        self._working_directory = os.getcwd()
        self._resolve_directory = lru_cache(4096)(os.path.realpath)
        self._completed_hashes: set[int] = set()
        self._model_versions: set[str] = set()
        self._class_counts: set[int] = set()
        self._end_offset = 0
        self.prediction_count = 0
        self.error_count = 0

    def __enter__(self) -> Self:
        self._is_new = not self.path.exists()
        if not self._is_new and not self.path.is_file():
            raise UsageError(f"--out {self.path} is not a regular file; pass the path of one.")
        self._file = self.path.open("a+b", buffering=0)
        try:
            self._acquire_lock()
            if self._resume:
                self._read_existing_records()
            elif not self._overwrite and (not self._is_new or self.path.stat().st_size):
                raise UsageError(
                    f"{self.path} exists; add --resume to continue it or --overwrite to replace it."
                )
        except BaseException:
            self._file.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        with self._file:
            # An empty file from a run that never started would make the next run fail.
            if self._is_new and not os.fstat(self._file.fileno()).st_size:
                self.path.resolve().unlink(missing_ok=True)

    def iter_pending_paths(self, paths: Iterable[Path]) -> Iterator[Path]:
        """Yield each of `paths` that earlier runs did not record, once."""
        seen_hashes = set()
        for path in paths:
            path_hash = self._hash_path(self._working_directory, str(path))
            if path_hash not in self._completed_hashes and path_hash not in seen_hashes:
                seen_hashes.add(path_hash)
                yield path

    def start_writing(self, metadata: ModelMetadata) -> None:
        """Check that this model can resume the file, and truncate any incomplete record."""
        if other_versions := self._model_versions - {metadata.version}:
            self._raise_resume_error(
                f"by model version {min(other_versions)}, not {metadata.version}", "that model"
            )
        expected_count = min(self._options.top_k, len(metadata.labels.names))
        if other_counts := self._class_counts - {expected_count}:
            self._raise_resume_error(f"with --top-k {min(other_counts)}")
        self._metadata = metadata
        self._is_new = False
        self._file.truncate(self._end_offset)
        if self._is_csv and not self._end_offset:
            optional_columns = output_formats.get_optional_columns(metadata)
            self._append_text(output_formats.format_csv_header(optional_columns, is_resumable=True))

    def write_record(self, path: Path, outcome: Result | ServiceError) -> None:
        name = str(path if self._base_directory == self._working_directory else path.absolute())
        if self._is_csv:
            path_cell = escape_path_cell(name)
            text = output_formats.format_csv_rows(
                path_cell, outcome, self._metadata, is_resumable=True
            )
        else:
            text = output_formats.format_json_line(name, outcome, self._metadata)
        self._append_text(text)
        self.error_count += isinstance(outcome, ServiceError)
        self.prediction_count += isinstance(outcome, Result)

    def _append_text(self, text: str) -> None:
        remaining = text.encode()
        try:
            while remaining:
                remaining = remaining[self._file.write(remaining) :]
        except OSError as error:
            raise UsageError(
                f"{self.path} cannot be written: {error.strerror}. "
                "Fix the cause, then continue with --resume."
            ) from error

    def _acquire_lock(self) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The process that held the lock may have unlinked the file.
            is_acquired = os.fstat(self._file.fileno()).st_nlink > 0
        except BlockingIOError:
            is_acquired = False
        if not is_acquired:
            raise UsageError(f"Another run is writing {self.path}; wait for it, or stop it.")

    def _read_existing_records(self) -> None:
        # Reuse the locked descriptor: on NFS, closing another descriptor can release the lock.
        with open(self._file.fileno(), "rb", closefd=False) as file:
            file.seek(0)
            top_k = self._options.top_k
            try:
                self._restore_progress(
                    output_formats.read_csv(file, top_k)
                    if self._is_csv
                    else output_formats.read_jsonl(file)
                )
            except output_formats.PARSE_ERRORS as error:
                raise UsageError(
                    f"{self.path} is not in the format of `predict --out`, so it cannot be "
                    "resumed; choose another --out."
                ) from error

    def _restore_progress(self, records: Iterable[output_formats.OutputRecord]) -> None:
        has_relative_path = False
        has_existing_directory = False
        for record in records:
            self._model_versions.add(record.model_version)
            if not record.is_complete:
                break
            self._completed_hashes.add(self._hash_path(self._base_directory, record.path))
            self._end_offset = record.end_offset
            if not record.class_indices:
                self.error_count += 1
                continue
            self.prediction_count += 1
            self._check_options(record)
            if not has_existing_directory and not os.path.isabs(record.path):
                has_relative_path = True
                directory = os.path.dirname(os.path.join(self._base_directory, record.path))
                has_existing_directory = os.path.lexists(directory)
        if has_relative_path and not has_existing_directory:
            raise UsageError(
                f"The directories that {self.path} names do not exist relative to it; "
                "move the file or the directories back, or choose another --out."
            )

    def _check_options(self, record: output_formats.OutputRecord) -> None:
        class_count = len(record.class_indices)
        top_k = self._options.top_k
        # Fewer than `top_k` classes are valid only if they are all of the model's classes.
        if class_count > top_k or (
            class_count < top_k and max(record.class_indices) >= class_count
        ):
            self._raise_resume_error(f"with --top-k {class_count}")
        self._class_counts.add(class_count)
        if record.include != set(self._options.include):
            parts = ",".join(sorted(record.include))
            self._raise_resume_error(f"with --include {parts}" if parts else "without --include")

    def _raise_resume_error(self, mismatch: str, requirement: str = "the same flags") -> NoReturn:
        raise UsageError(
            f"{self.path} was written {mismatch}; resume with {requirement}, "
            "or choose another --out."
        )

    def _hash_path(self, base_directory: str, path: str) -> int:
        """Hash `path`, resolving symlinks in its directory. A file symlink is a distinct input."""
        directory, name = os.path.split(os.path.join(base_directory, path))
        resolved_path = os.path.join(self._resolve_directory(directory), name)
        # A digest, because a million paths would take several times the memory.
        return int.from_bytes(blake2b(os.fsencode(resolved_path), digest_size=11).digest())
