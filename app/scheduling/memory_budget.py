"""A memory limit that the decode threads of all workers share."""

import time
from collections.abc import Callable

from app.scheduling.counters import SharedCounter

POLL_INTERVAL_SECONDS = 0.005


class SharedMemoryBudget:
    def __init__(self, counter: SharedCounter, max_bytes: int) -> None:
        self._counter = counter
        self._max_bytes = max_bytes

    def run_task(self, byte_count: int, task: Callable[[], None]) -> None:
        """Block until `byte_count` bytes are available, and hold them while `task` runs."""
        self._counter.add(byte_count)
        if self._counter.get_total() > self._max_bytes:
            self._counter.add(-byte_count)
            self._wait_and_reserve(byte_count)
        try:
            task()
        finally:
            self._counter.add(-byte_count)

    def _wait_and_reserve(self, byte_count: int) -> None:
        # One waiter at a time adds its bytes to the total. Later tasks then exceed the limit and
        # queue for the lock, so a large task cannot starve.
        with self._counter.hold_file_lock():
            self._counter.add(byte_count)
            while self._counter.get_total() > self._max_bytes:
                time.sleep(POLL_INTERVAL_SECONDS)
