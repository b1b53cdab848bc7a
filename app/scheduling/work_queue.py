"""A thread pool that runs tasks from a fair queue, within a memory budget."""

import threading
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

from app.errors import ServiceError
from app.scheduling.batch_future import BatchFuture
from app.scheduling.counters import CounterStore
from app.scheduling.fair_queue import FairQueue
from app.scheduling.memory_budget import SharedMemoryBudget


class WorkQueue:
    def __init__(
        self, name: str, thread_count: int, memory_budget: int, counters: CounterStore | None = None
    ) -> None:
        """With `counters`, every worker's queue called `name` shares `memory_budget`."""
        self._shared_budget = None
        if counters and counters.directory:
            counter = counters.open_counter(f"memory of {name}")
            self._shared_budget = SharedMemoryBudget(counter, memory_budget)
        self._free_memory = memory_budget
        self._queue: FairQueue[tuple[int, BatchFuture[Any], Callable[[], None]]] = FairQueue()
        self._condition = threading.Condition()
        self._is_closed = False
        self._threads = {
            threading.Thread(target=self._run_tasks, name=name, daemon=True)
            for _ in range(thread_count)
        }
        for thread in self._threads:
            thread.start()

    def put(
        self, owner: BatchFuture[Any], cost: float, memory_bytes: int, task: Callable[[], None]
    ) -> None:
        """Enqueue `task`. If it raises, the exception is set on `owner`.

        `memory_bytes` must not exceed `memory_budget`.
        """
        if self._shared_budget and memory_bytes:
            task = partial(self._shared_budget.run_task, memory_bytes, task)
        with self._condition:
            self._queue.put(owner, cost, (memory_bytes, owner, task))
            # A pool thread checks the queue after its current task, so it need not notify.
            if threading.current_thread() not in self._threads:
                self._condition.notify()

    def map[T](self, task: Callable[[int], T], item_count: int, cost: float) -> BatchFuture[T]:
        """Enqueue `task(index)` for every index. Cancelling the future drops the queued tasks."""
        future: BatchFuture[T] = BatchFuture(item_count)
        future.add_done_callback(self.cancel_tasks)

        def compute_item(index: int) -> None:
            future.set_item(index, task(index))

        for index in range(item_count):
            self.put(future, cost, 0, partial(compute_item, index))
        return future

    def cancel_tasks(self, owner: Hashable) -> None:
        """Remove the tasks of `owner` that have not started."""
        with self._condition:
            self._queue.remove_owner(owner)
            self._notify_if_runnable()

    def close(self) -> None:
        """Wait for the running tasks, and discard the queued ones."""
        with self._condition:
            self._is_closed = True
            self._condition.notify_all()
        for thread in self._threads:
            thread.join()

    def _has_runnable_task(self) -> bool:
        return bool(self._queue) and self._queue.peek()[0] <= self._free_memory

    def _notify_if_runnable(self) -> None:
        if self._has_runnable_task():
            self._condition.notify()

    def _run_tasks(self) -> None:
        memory_bytes = 0
        while True:
            with self._condition:
                self._free_memory += memory_bytes
                self._condition.wait_for(lambda: self._is_closed or self._has_runnable_task())
                if self._is_closed:
                    return
                memory_bytes, owner, task = self._queue.pop()
                self._free_memory -= memory_bytes
                self._notify_if_runnable()
            run_task(owner, task)
            # Both reference an upload, which must not stay in memory while this thread is idle.
            del owner, task


def run_task(owner: BatchFuture[Any], task: Callable[[], None]) -> None:
    """Call `task`. If it raises, set the exception on `owner`."""
    try:
        task()
    except Exception as error:
        owner.try_set_exception(
            error.clear_traceback() if isinstance(error, ServiceError) else error
        )
