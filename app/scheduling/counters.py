"""Counters whose total spans all workers, through memory-mapped files."""

import fcntl
import hashlib
import mmap
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

CELL_BYTES = 8


class SharedCounter:
    """An integer with one cell per process. Without `path`, it is private to this process.

    A process writes only the cell at `index`, so updates need no inter-process lock, and the
    contribution of a dead process can be reset.
    """

    def __init__(self, path: Path | None = None, index: int = 0, process_count: int = 1) -> None:
        self._path = path
        self._index = index
        self._lock = threading.Lock()
        size = process_count * CELL_BYTES
        buffer: bytearray | mmap.mmap = bytearray(size)
        if path:
            with path.open("a+b") as file:
                file.truncate(size)
                buffer = mmap.mmap(file.fileno(), size)
        self._cells = memoryview(buffer).cast("q")

    def add(self, amount: int) -> None:
        with self._lock:
            self._cells[self._index] += amount

    def get_total(self) -> int:
        return sum(self._cells)

    def set_local_value(self, value: int) -> None:
        self._cells[self._index] = value

    def is_above_average(self) -> bool:
        return self._cells[self._index] * len(self._cells) > sum(self._cells)

    def get_external_total(self) -> int:
        """Return the sum over the other processes."""
        with self._lock:
            return sum(self._cells) - self._cells[self._index]

    @contextmanager
    def hold_file_lock(self) -> Iterator[None]:
        """Exclude other threads and processes. The OS releases the lock if its holder dies."""
        assert self._path
        with self._path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield


@dataclass(frozen=True)
class CounterStore:
    """The counters in `directory`, as seen by process `index`. Without one, they are private."""

    directory: Path | None = None
    index: int = 0
    process_count: int = 1

    def open_counter(self, name: str) -> SharedCounter:
        if not self.directory:
            return SharedCounter()
        path = self.directory / f"{hashlib.sha256(name.encode()).hexdigest()}.counter"
        return _map_counter(path, self.index, self.process_count)

    def reset_counters(self) -> None:
        """Zero this index's cell in every counter, after its process has died."""
        for path in self.directory.glob("*.counter") if self.directory else ():
            SharedCounter(path, self.index, self.process_count).set_local_value(0)


# One instance per file, so that all threads of a process share its lock.
_map_counter = cache(SharedCounter)
