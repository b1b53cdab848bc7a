"""Flow control: read scheduling across connections, and detection of slow readers."""

import asyncio
import time
from collections import deque
from collections.abc import Callable

from uvicorn.protocols.http.flow_control import FlowControl

MAX_READS_PER_ITERATION = 8
MIN_READ_BYTES_PER_SECOND = 16 * 1024


class ReadScheduler:
    """Limits how many uploads resume reading per event loop iteration, to bound loop latency."""

    def __init__(self) -> None:
        self._pending_reads: deque[Callable[[], None]] = deque()
        # Reads started in the current iteration.
        self._read_count = 0

    def schedule_read(self, read: Callable[[], None]) -> None:
        """Call `read` now, or in a later iteration if this one has reached its limit."""
        if self._read_count >= MAX_READS_PER_ITERATION:
            self._pending_reads.append(read)
            return
        if not self._read_count:
            asyncio.get_running_loop().call_soon(self._start_iteration)
        self._read_count += 1
        read()

    def _start_iteration(self) -> None:
        self._read_count = 0
        while self._pending_reads and self._read_count < MAX_READS_PER_ITERATION:
            self.schedule_read(self._pending_reads.popleft())


class ScheduledFlowControl(FlowControl):
    """Applies backpressure: reading stays paused while `has_unprocessed_data` returns True."""

    def __init__(
        self,
        transport: asyncio.Transport,
        read_scheduler: ReadScheduler,
        has_unprocessed_data: Callable[[], bool],
    ) -> None:
        super().__init__(transport)
        self._read_scheduler = read_scheduler
        self._has_unprocessed_data = has_unprocessed_data
        self._is_read_scheduled = False
        # The window over which the client's read rate is measured: its start, and the bytes sent.
        self._window_start = 0.0
        self._sent_bytes = 0
        # The size of the write buffer at the previous check.
        self._unsent_bytes = 0

    def resume_reading(self) -> None:
        if self.read_paused and not self._is_read_scheduled and not self._has_unprocessed_data():
            self._is_read_scheduled = True
            self._read_scheduler.schedule_read(self._run_scheduled_read)

    def _run_scheduled_read(self) -> None:
        self._is_read_scheduled = False
        if not self._has_unprocessed_data() and not self._transport.is_closing():
            super().resume_reading()

    def resume_writing(self) -> None:
        self._unsent_bytes = 0
        super().resume_writing()

    def is_client_too_slow(self, timeout: float) -> bool:
        """Return whether the client read below `MIN_READ_BYTES_PER_SECOND` for `timeout` seconds.

        Call this about once per second.
        """
        previous_unsent_bytes = self._unsent_bytes
        self._unsent_bytes = self._transport.get_write_buffer_size()
        if not self._unsent_bytes:
            return False
        self._sent_bytes += max(0, previous_unsent_bytes - self._unsent_bytes)
        if not previous_unsent_bytes or self._sent_bytes >= MIN_READ_BYTES_PER_SECOND * timeout:
            self._window_start = time.monotonic()
            self._sent_bytes = 0
        return time.monotonic() - self._window_start >= timeout
