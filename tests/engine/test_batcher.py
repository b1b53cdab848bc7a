"""Dynamic batching, fair queueing and error handling in `Batcher`, with a fake runner."""

import threading
from concurrent.futures import Future

import numpy as np
import pytest
import torch

from app.engine.batcher import MAX_FEATURE_MAP_BATCH_SIZE, Batcher
from app.engine.interface import InferenceJob, RuntimeInfo
from app.engine.runner import Runners
from testkit.servers import wait_until

NON_FINITE_TRIGGER = 13
RUNTIME = RuntimeInfo("echo", "cpu", "fp32", None, 4, 1, {"logits": (1,)})


class EchoRunner:
    """Blocks until `released` is set, then returns each crop's first pixel as its logit."""

    max_batch = 4
    is_asynchronous = False

    def __init__(self):
        self.events = []
        self.error = None
        self.started = threading.Event()
        self.released = threading.Event()

    def start_batch(self, crops, extra_outputs=()):
        values = np.array([[crop[0, 0, 0]] for crop in crops], np.int64)
        self.events.append(("start", values.ravel().tolist()))
        self.started.set()
        self.released.wait()

        def wait_for_outputs():
            self.events.append(("finish", values.ravel().tolist()))
            if self.error:
                raise self.error
            logits = np.where(values == NON_FINITE_TRIGGER, np.inf, values)
            return dict.fromkeys(["logits", *extra_outputs], logits)

        return wait_for_outputs


@pytest.fixture
def runner():
    return EchoRunner()


@pytest.fixture
def batcher(runner):
    batcher = Batcher(Runners(runner), RUNTIME, 60, lambda batch_size: None)
    yield batcher
    batcher.close()


def submit_jobs(batcher, runner, values, owner=None, keep_blocked=False):
    """Submit one job per value. The first forms its own batch, and the others queue behind it."""
    futures = [Future() for _ in values]
    for value, future in zip(values, futures, strict=True):
        pixels = np.full((1, 1, 3), value, np.uint8)
        batcher.put(InferenceJob(owner or future, pixels, frozenset(), future.set_result))
        runner.started.wait()
    if not keep_blocked:
        runner.released.set()
    return futures


def test_batch_size_grows_with_queue_length(batcher, runner):
    futures = submit_jobs(batcher, runner, range(7))
    assert [future.result(10).outputs["logits"][0] for future in futures] == list(range(7))
    assert [values for _, values in runner.events[::2]] == [[0], [1, 2, 3, 4], [5, 6]]


def test_asynchronous_runner_starts_next_batch_before_awaiting_current_batch(batcher, runner):
    runner.is_asynchronous = True
    submit_jobs(batcher, runner, range(6))[-1].result(10)
    order = [f"{event} {values[0]}" for event, values in runner.events]
    assert order == ["start 0", "start 1", "finish 0", "start 5", "finish 1", "finish 5"]


def test_non_finite_output_fails_only_its_job(batcher, runner):
    _, non_finite_future, finite_future = submit_jobs(batcher, runner, [0, NON_FINITE_TRIGGER, 2])
    assert non_finite_future.result(10).code == "non_finite_output"
    assert finite_future.result(10).outputs["logits"] == [2]


def test_out_of_memory_error_is_not_fatal(batcher, runner):
    runner.error = torch.OutOfMemoryError()
    assert submit_jobs(batcher, runner, [1])[0].result(10).code == "model_failed"
    runner.error = None
    assert submit_jobs(batcher, runner, [2])[0].result(10).outputs["logits"] == [2]


def test_model_thread_exit_fails_all_pending_jobs(batcher, runner):
    runner.error = SystemExit()
    futures = submit_jobs(batcher, runner, range(9))
    assert {future.result(10).code for future in futures} == {"model_dead"}
    assert batcher.failure.code == "model_dead"


@pytest.mark.parametrize(("pending_units", "expected_latency_batch_count"), [(1, 1), (5, 0)])
def test_latency_runner_is_used_only_under_low_load(pending_units, expected_latency_batch_count):
    latency_runner = EchoRunner()
    throughput_runner = EchoRunner()

    def count_started_batches():
        return len(latency_runner.events) + len(throughput_runner.events)

    batcher = Batcher(Runners(latency_runner, 2, throughput_runner), RUNTIME, 60, print)
    batcher.wait_estimator.set_pending_units("other request", pending_units)
    futures = [Future(), Future()]
    for job_count, future in enumerate(futures, 1):
        pixels = np.ones((1, 1, 3), np.uint8)
        batcher.put(InferenceJob(future, pixels, frozenset(), future.set_result))
        wait_until(lambda expected=job_count: count_started_batches() == expected)
    assert len(latency_runner.events) == expected_latency_batch_count
    latency_runner.released.set()
    throughput_runner.released.set()
    assert all(future.result(10).outputs for future in futures)
    batcher.close()


def test_fair_queueing_runs_small_request_before_large_request_completes(batcher, runner):
    large_futures = submit_jobs(batcher, runner, range(12), owner="large", keep_blocked=True)
    submit_jobs(batcher, runner, [99])
    large_futures[-1].result(10)
    _, second_batch = runner.events[2]
    assert 99 in second_batch


def test_batch_with_feature_map_is_limited_in_size(batcher, runner):
    runner.max_batch = 128
    submit_jobs(batcher, runner, [0] * 41, keep_blocked=True)
    pixels = np.ones((1, 1, 3), np.uint8)
    batcher.put(InferenceJob("heat map", pixels, frozenset(["feature_map"]), print))
    submit_jobs(batcher, runner, [0] * 40)[-1].result(10)
    batch_sizes = [len(values) for _, values in runner.events[::2]]
    assert batch_sizes == [1, 40, MAX_FEATURE_MAP_BATCH_SIZE, 41 - MAX_FEATURE_MAP_BATCH_SIZE]
