"""Fair queueing, wait estimation and the work queue's memory budget."""

import threading

import pytest

from app.scheduling.fair_queue import FairQueue
from app.scheduling.wait_estimator import WaitEstimator
from app.scheduling.work_queue import WorkQueue


def test_fair_queue_interleaves_owners_by_cost():
    queue = FairQueue()
    for owner, cost, item_count in (("a", 2, 3), ("b", 1, 4), ("c", 1, 2)):
        for _ in range(item_count):
            queue.put(owner, cost, owner)
    queue.remove_owner("c")
    assert "".join(queue.pop() for _ in range(len(queue))) == "babbaba"


def test_remove_owner_compares_by_equality_and_returns_its_items():
    queue = FairQueue()
    for owner_id, item in ((1000, "a"), (1001, "b"), (1000, "c")):
        queue.put(("worker", owner_id), 1, item)
    assert sorted(queue.remove_owner(("worker", int("1000")))) == ["a", "c"]
    assert [queue.pop() for _ in range(len(queue))] == ["b"]


def test_low_cost_items_do_not_starve_high_cost_item():
    queue = FairQueue()
    dequeued_items = []
    queue.put("high-cost", 10, "high-cost")
    for owner in range(30):
        queue.put(owner, 1, owner)
        dequeued_items.append(queue.pop())
    assert 5 < dequeued_items.index("high-cost") < 25


def test_wait_estimate_assumes_fair_queueing_and_tracks_measured_throughput():
    estimator = WaitEstimator(seconds_per_unit=0.5, thread_count=2)
    estimator.set_pending_units("large", 100)
    estimator.set_pending_units("small", 2)
    assert estimator.estimate_wait_seconds(4) == (4 + 2) * 0.5 / 2
    estimator.subtract_units("large", 50)
    estimator.remove_owner("small")
    assert estimator.estimate_wait_seconds() == 50 * 0.5 / 2
    for _ in range(100):
        estimator.record_duration(1, 2.0)
    assert estimator.estimate_wait_seconds() == pytest.approx(50 * 2.0 / 2, rel=0.01)


def test_work_queue_limits_concurrency_to_memory_budget():
    queue = WorkQueue("test", thread_count=8, memory_budget=100)
    task_started = threading.Semaphore(0)
    tasks_unblocked = threading.Event()

    def run_blocking_task():
        task_started.release()
        tasks_unblocked.wait()

    # Two tasks of 40 bytes fit in the budget of 100.
    for owner in range(4):
        queue.put(owner, 1, 40, run_blocking_task)
    assert task_started.acquire(timeout=10)
    assert task_started.acquire(timeout=10)
    assert not task_started.acquire(timeout=0.1)
    tasks_unblocked.set()
    assert task_started.acquire(timeout=10)
    assert task_started.acquire(timeout=10)
    queue.close()
