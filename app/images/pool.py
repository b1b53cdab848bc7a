"""The decode thread pool of the server and the commands, with fair queueing and a memory limit.

Large images have separate threads, so that they cannot starve small images.
"""

import threading
from collections.abc import Callable, Hashable
from typing import Any, Self

from app.images.cost import MAX_DECODE_MEMORY_BYTES
from app.scheduling.batch_future import BatchFuture
from app.scheduling.counters import CounterStore
from app.scheduling.event_loop_queue import EventLoopQueue
from app.scheduling.wait_estimator import WaitEstimator
from app.scheduling.work_queue import WorkQueue

MAX_EVENT_LOOP_TASK_SECONDS = 0.01
MAX_SMALL_TASK_SECONDS = 0.25
SMALL_QUEUE_MEMORY_BYTES = 200 * 2**20
MAX_SMALL_TASK_BYTES = SMALL_QUEUE_MEMORY_BYTES // 4


class DecodePool:
    def __init__(self, thread_count: int, counters: CounterStore | None = None) -> None:
        """With `counters`, the memory budgets apply to the pools of all workers together."""
        self.thread_count = thread_count
        # Its unit is one estimated second, which it calibrates against measured durations.
        self.wait_estimator = WaitEstimator(1.0, thread_count)
        self._small_queue = WorkQueue("decode", thread_count, SMALL_QUEUE_MEMORY_BYTES, counters)
        self._large_queue = WorkQueue(
            "decode-large", thread_count, MAX_DECODE_MEMORY_BYTES, counters
        )
        self._event_loop_queue = EventLoopQueue(
            lambda owner, task: self.put(owner, MAX_EVENT_LOOP_TASK_SECONDS, 0, task)
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._small_queue.close()
        self._large_queue.close()

    def put(
        self, owner: BatchFuture[Any], seconds: float, memory_bytes: int, task: Callable[[], None]
    ) -> None:
        """Enqueue `task` with its estimated cost. If `task` raises, `owner` fails."""
        is_small = seconds <= MAX_SMALL_TASK_SECONDS and memory_bytes <= MAX_SMALL_TASK_BYTES
        queue = self._small_queue if is_small or not memory_bytes else self._large_queue
        queue.put(owner, seconds, memory_bytes, task)
        # `owner` may have been cancelled just before the task was enqueued.
        if owner.done():
            self.cancel_tasks(owner)

    def put_on_event_loop(
        self, owner: BatchFuture[Any], seconds: float, memory_bytes: int, task: Callable[[], None]
    ) -> None:
        """Like `put`, but run a short `task` on the main thread's event loop, if called on it."""
        is_short = seconds <= MAX_EVENT_LOOP_TASK_SECONDS and memory_bytes <= MAX_SMALL_TASK_BYTES
        if is_short and threading.current_thread() is threading.main_thread():
            self._event_loop_queue.put(owner, seconds, task)
        else:
            self.put(owner, seconds, memory_bytes, task)

    def cancel_tasks(self, owner: Hashable) -> None:
        """Remove the tasks of `owner` that have not started."""
        self._small_queue.cancel_tasks(owner)
        self._large_queue.cancel_tasks(owner)
        self.wait_estimator.remove_owner(owner)
