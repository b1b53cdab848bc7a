"""Counters, memory budgets and wait estimates that span workers, and the event loop queue."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from app.scheduling import event_loop_queue
from app.scheduling.batch_future import BatchFuture
from app.scheduling.counters import CounterStore
from app.scheduling.event_loop_queue import EventLoopQueue
from app.scheduling.memory_budget import SharedMemoryBudget
from app.scheduling.wait_estimator import SharedWaitEstimator, WaitEstimator
from testkit.servers import wait_until


@pytest.fixture
def stores(tmp_path):
    """The counters of three workers."""
    return [CounterStore(tmp_path, index, 3) for index in range(3)]


def test_reset_removes_only_the_contribution_of_one_worker(stores):
    counters = [store.open_counter("bytes of owner/name") for store in stores]
    for counter, amount in zip(counters, (1, 20, 300), strict=True):
        counter.add(amount)
    stores[1].reset_counters()
    assert [counter.get_total() for counter in counters] == [301] * 3
    assert [counter.is_above_average() for counter in counters] == [False, False, True]


@pytest.mark.parametrize("units", [1, 4, 100])
def test_shared_estimate_equals_that_of_one_process_for_equal_requests(stores, units):
    estimators = [SharedWaitEstimator(0.5, store, "model") for store in stores]
    reference = WaitEstimator(0.5)
    for owner in range(7):
        for estimator in (estimators[owner % 3], reference):
            estimator.set_pending_units(owner, 10)
            estimator.subtract_units(owner, 2)
            if owner == 4:
                estimator.remove_owner(owner)
    expected = reference.estimate_wait_seconds(units)
    assert [estimator.estimate_wait_seconds(units) for estimator in estimators] == [expected] * 3


def test_memory_budget_is_shared_and_a_large_task_does_not_starve(stores):
    budgets = [SharedMemoryBudget(store.open_counter("memory"), 100) for store in stores]
    running_bytes = []
    peak_bytes = []
    stop_event = threading.Event()

    def hold_memory(byte_count):
        running_bytes.append(byte_count)
        peak_bytes.append(sum(running_bytes))
        time.sleep(0.003)
        running_bytes.remove(byte_count)

    def run_small_tasks(budget):
        while not stop_event.is_set():
            budget.run_task(40, partial(hold_memory, 40))

    with ThreadPoolExecutor(5) as pool:
        results = pool.map(run_small_tasks, budgets[:2] * 2)
        try:
            wait_until(lambda: len(peak_bytes) > 20)
            pool.submit(budgets[2].run_task, 100, partial(hold_memory, 100)).result(30)
        finally:
            stop_event.set()
        list(results)
    assert max(peak_bytes) == 100


def test_event_loop_queue_yields_between_time_slices_and_skips_cancelled_tasks():
    events = []

    def run_task(index):
        events.append(index)
        time.sleep(event_loop_queue.TIME_SLICE_SECONDS)

    async def run_tasks():
        queue = EventLoopQueue(pytest.fail)
        owners = [BatchFuture(1) for _ in range(3)]
        for index, owner in enumerate(owners):
            queue.put(owner, 1, partial(run_task, index))
        owners[1].cancel()
        while 2 not in events:
            await asyncio.sleep(0)
            events.append("loop")

    asyncio.run(run_tasks())
    assert events == [0, "loop", 2, "loop"]


def test_event_loop_queue_passes_tasks_to_threads_after_an_underestimated_one():
    thread_tasks = []

    slow_task = partial(time.sleep, 1.1 * event_loop_queue.MAX_TASK_SECONDS)

    async def run_tasks():
        queue = EventLoopQueue(lambda _, task: thread_tasks.append(task))
        for task in (slow_task, print):
            queue.put(BatchFuture(1), 1, task)
        await asyncio.sleep(0.1)

    asyncio.run(run_tasks())
    assert thread_tasks == [print]
