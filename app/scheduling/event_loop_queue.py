"""A fair queue whose tasks run on the event loop, which saves two thread switches per task."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

from app.scheduling.batch_future import BatchFuture
from app.scheduling.fair_queue import FairQueue
from app.scheduling.work_queue import run_task

# After running tasks for this long, the event loop handles its connections.
TIME_SLICE_SECONDS = 0.02
# A task that takes longer was underestimated. It suspends the use of the queue for this multiple of
# its duration, which limits the fraction of time in which such tasks block the event loop.
MAX_TASK_SECONDS = 0.05
SUSPENSION_FACTOR = 20


class EventLoopQueue:
    """For the event loop thread only. Tasks whose owner is done are skipped."""

    def __init__(self, put_in_thread: Callable[[BatchFuture[Any], Callable[[], None]], None]):
        """While the queue is suspended, its tasks are passed to `put_in_thread`."""
        self._put_in_thread = put_in_thread
        self._queue: FairQueue[tuple[BatchFuture[Any], Callable[[], None]]] = FairQueue()
        self._is_scheduled = False
        self._resume_time = 0.0

    def put(self, owner: BatchFuture[Any], cost: float, task: Callable[[], None]) -> None:
        self._queue.put(owner, cost, (owner, task))
        if not self._is_scheduled:
            self._is_scheduled = True
            asyncio.get_running_loop().call_soon(self._run_tasks)

    def _run_tasks(self) -> None:
        deadline = time.monotonic() + TIME_SLICE_SECONDS
        while self._queue and time.monotonic() < deadline:
            owner, task = self._queue.pop()
            if owner.done():
                continue
            start_time = time.monotonic()
            if start_time < self._resume_time:
                self._put_in_thread(owner, task)
                continue
            run_task(owner, task)
            seconds = time.monotonic() - start_time
            if seconds > MAX_TASK_SECONDS:
                self._resume_time = start_time + SUSPENSION_FACTOR * seconds
        self._is_scheduled = bool(self._queue)
        if self._queue:
            asyncio.get_running_loop().call_soon(self._run_tasks)
