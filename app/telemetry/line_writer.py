"""Non-blocking, line-oriented output to a file descriptor."""

import fcntl
import os
import select
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress

MAX_BUFFERED_BYTES = 2**20
BATCH_INTERVAL_SECONDS = 0.1
WRITE_TIMEOUT_SECONDS = 1.0


class LineWriter:
    """Writes complete lines in batches on a background thread.

    Lines are dropped if the buffer is full or the write fails. `on_drop` receives their count, on
    any thread, and `format_drop_notice` formats the line that is written instead of them.
    `before_batch` runs on the writer thread, so it can block.
    """

    def __init__(
        self,
        descriptor: int,
        on_drop: Callable[[int], None],
        format_drop_notice: Callable[[int], str] | None = None,
        before_batch: Callable[[], None] = lambda: None,
    ) -> None:
        self._descriptor = descriptor
        self._on_drop = on_drop
        self._format_drop_notice = format_drop_notice
        self._before_batch = before_batch
        self._lock = threading.RLock()
        self._lines: list[bytes] = []
        self._buffered_bytes = 0
        self._dropped_count = 0
        self._is_closed = False
        # Prepended to the next write, to terminate a partial line left by a failed write.
        self._pending_newline = b""
        # When the write in progress started or last made progress.
        self._write_start_time: float | None = None
        self._work_event = threading.Event()
        self._flush_event = threading.Event()
        self._idle_event = threading.Event()
        self._idle_event.set()
        self._thread = threading.Thread(target=self._write_batches, name="line-writer", daemon=True)
        self._thread.start()

    def write(self, line: str, flush: bool = False) -> None:
        """Queue `line` with a newline. With `flush`, the writer skips the batching delay."""
        data = f"{line}\n".encode(errors="backslashreplace")
        with self._lock:
            if self._is_closed or self._buffered_bytes + len(data) > MAX_BUFFERED_BYTES:
                self._record_dropped_lines(1)
                return
            if not self._lines:
                self._idle_event.clear()
                self._work_event.set()
            self._lines.append(data)
            self._buffered_bytes += len(data)
            if flush or self._buffered_bytes > MAX_BUFFERED_BYTES // 4:
                self._flush_event.set()

    def flush(self) -> bool:
        """Wait until all lines are written. Return False if a write has stalled."""
        self._flush_event.set()
        while not self._idle_event.wait(0.01):
            start_time = self._write_start_time
            if start_time and time.monotonic() - start_time > WRITE_TIMEOUT_SECONDS:
                return False
        return True

    def close(self) -> None:
        """Flush, and join the thread unless a write has stalled. The descriptor stays open."""
        with self._lock:
            self._is_closed = True
            self._work_event.set()
        if self.flush():
            self._thread.join()

    def _record_dropped_lines(self, line_count: int) -> None:
        with self._lock:
            self._dropped_count += line_count
            self._on_drop(line_count)

    def _write_batches(self) -> None:
        is_closed = False
        while not is_closed:
            self._work_event.wait()
            self._flush_event.wait(BATCH_INTERVAL_SECONDS)
            with self._lock:
                lines = self._lines
                dropped_count = self._dropped_count
                is_closed = self._is_closed
                self._lines = []
                self._buffered_bytes = 0
                self._dropped_count = 0
                self._work_event.clear()
                self._flush_event.clear()
            if lines:
                self._write_start_time = time.monotonic()
                self._before_batch()
            for group in _group_lines(lines):
                if not self._write_bytes(b"".join(group)):
                    self._record_dropped_lines(len(group))
            if dropped_count and self._format_drop_notice:
                notice = self._format_drop_notice(dropped_count)
                if not self._write_bytes(f"{notice}\n".encode()):
                    with self._lock:
                        self._dropped_count += dropped_count
            with self._lock:
                if not self._lines:
                    self._idle_event.set()

    def _write_bytes(self, data: bytes) -> bool:
        """Write all of `data`, and return whether that succeeded."""
        self._write_start_time = time.monotonic()
        # A long line takes multiple writes, which must not interleave with another process's.
        self._set_file_lock(fcntl.LOCK_EX)
        data = self._pending_newline + data
        written_bytes = 0
        try:
            while written_bytes < len(data):
                try:
                    written_bytes += os.write(self._descriptor, data[written_bytes:])
                except BlockingIOError:
                    time.sleep(0.01)
                else:
                    self._write_start_time = time.monotonic()
            self._pending_newline = b""
        except OSError:
            if written_bytes:
                self._truncate_partial_write(written_bytes)
            return False
        finally:
            self._set_file_lock(fcntl.LOCK_UN)
            self._write_start_time = None
        return True

    def _truncate_partial_write(self, byte_count: int) -> None:
        """Remove the last `byte_count` bytes, which were written before the disk became full."""
        try:
            os.ftruncate(self._descriptor, os.lseek(self._descriptor, -byte_count, os.SEEK_CUR))
        except OSError:
            self._pending_newline = b"\n"

    def _set_file_lock(self, operation: int) -> None:
        with suppress(OSError):
            fcntl.lockf(self._descriptor, operation)


def _group_lines(lines: list[bytes]) -> Iterator[list[bytes]]:
    """Split `lines` into groups that fit in `PIPE_BUF`, the limit for an atomic pipe write."""
    group: list[bytes] = []
    group_bytes = 0
    for line in lines:
        if group and group_bytes + len(line) > select.PIPE_BUF:
            yield group
            group = []
            group_bytes = 0
        group.append(line)
        group_bytes += len(line)
    if group:
        yield group
