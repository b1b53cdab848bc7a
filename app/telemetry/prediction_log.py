"""`--prediction-log`: one JSON line per classified image. Image data is never logged."""

import fcntl
import json
import logging
import os
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from app.errors import UsageError
from app.telemetry.line_writer import LineWriter

logger = logging.getLogger("mixserve")


class PredictionLog:
    """Appends predictions to a file, and reopens the path after log rotation or deletion."""

    def __init__(self, path: Path, on_drop: Callable[[int], None]) -> None:
        self._path = path
        self._has_logged_error = False
        try:
            self._descriptor = _open_log_file(path)
        except OSError as error:
            detail = f"--prediction-log {path} cannot be written ({error.strerror})."
            raise UsageError(detail) from error
        self._writer = LineWriter(self._descriptor, on_drop, before_batch=self._reopen_if_rotated)

    def write(self, request_id: str, sha256: str, fields: dict[str, object]) -> None:
        """Queue one line with a timestamp, `request_id`, the image's `sha256` and `fields`."""
        timestamp = datetime.now(UTC).isoformat(timespec="milliseconds")
        entry = {"time": timestamp, "request_id": request_id, "sha256": sha256}
        self._writer.write(json.dumps(entry | fields))

    def close(self) -> None:
        self._writer.close()
        # A stalled write is still using the descriptor.
        if self._writer.flush():
            os.close(self._descriptor)

    def _reopen_if_rotated(self) -> None:
        with suppress(OSError):
            if os.path.samestat(self._path.stat(), os.fstat(self._descriptor)):
                return
        try:
            new_descriptor = _open_log_file(self._path)
        except OSError as error:
            if not self._has_logged_error:
                logger.error("Cannot reopen --prediction-log; still using the old file: %s", error)
            self._has_logged_error = True
        else:
            os.dup2(new_descriptor, self._descriptor, inheritable=False)
            os.close(new_descriptor)
            self._has_logged_error = False


def _open_log_file(path: Path) -> int:
    """Open `path` for appending, and terminate a partial last line left by a crash."""
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, 0o640)
    if os.fstat(descriptor).st_size:
        with suppress(OSError), path.open("r+b", buffering=0) as file:
            # Fails while another worker is writing a line. Closing the file releases the lock.
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            file.seek(-1, os.SEEK_END)
            if file.read(1) != b"\n":
                os.write(descriptor, b"\n")
    return descriptor
