"""Dynamic batching: a model thread blocks until one image is queued, then takes up to a full batch.

A backend that runs one image per core has multiple model threads.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from dataclasses import dataclass, field

import numpy as np

from app.engine.interface import (
    SHUTDOWN_ERROR,
    EngineError,
    ForwardResult,
    InferenceJob,
    RuntimeInfo,
)
from app.engine.runner import Outputs, PendingOutputs, Runner, Runners, are_outputs_finite
from app.scheduling.fair_queue import FairQueue
from app.scheduling.wait_estimator import WaitEstimator
from models.errors import is_out_of_memory

logger = logging.getLogger("mixserve")
# A runner copies an output to the host for the whole batch, even if only one job requires it. The
# feature maps of 128 images take 77 MB for Mixer-B/16.
MAX_FEATURE_MAP_BATCH_SIZE = 16


@dataclass(slots=True, eq=False)
class InferenceBatch:
    jobs: list[InferenceJob]
    runner: Runner
    start_time: float = field(default_factory=time.monotonic)


class Batcher:
    """The local `Engine`: runs queued jobs in batches on background threads.

    A forward pass that exceeds `timeout` seconds is a fatal error. `on_batch` is called with the
    size of every batch.
    """

    def __init__(
        self,
        runners: Runners,
        runtime: RuntimeInfo,
        timeout: float,
        on_batch: Callable[[int], None],
    ) -> None:
        # Set once, when the batcher stops. No job can run afterwards.
        self.failure: EngineError | None = None
        self.runtime = runtime
        self.wait_estimator = WaitEstimator(
            runners.thread_count * runtime.seconds_per_image, runners.thread_count
        )
        self._latency_runner = runners.latency_runner
        self._throughput_runner = runners.throughput_runner or runners.latency_runner
        self._thread_count = runners.thread_count
        self._timeout = timeout
        self._on_batch = on_batch
        self._queue: FairQueue[InferenceJob] = FairQueue()
        self._running_batches: deque[InferenceBatch] = deque()
        self._last_end_time = 0.0
        self._condition = threading.Condition()
        self._stop_event = threading.Event()
        self._has_timed_out = False
        self._threads = [
            threading.Thread(target=self._run_model_loop, name="model", daemon=True)
            for _ in range(self._thread_count)
        ]
        self._watchdog = threading.Thread(target=self._run_watchdog, name="watchdog", daemon=True)
        for thread in (*self._threads, self._watchdog):
            thread.start()

    def put(self, job: InferenceJob) -> None:
        with self._condition:
            if not self.failure:
                self._queue.put(job.owner, 1, job)
                self._condition.notify()
                return
        job.on_done(self.failure)

    def discard_jobs(self, owner: Hashable) -> list[InferenceJob]:
        """Remove and return the jobs of `owner` that have not started."""
        self.wait_estimator.remove_owner(owner)
        with self._condition:
            return self._queue.remove_owner(owner)

    def close(self) -> None:
        self._fail_pending_jobs(SHUTDOWN_ERROR)
        # A thread that runs native code or frees a tensor at interpreter exit aborts the process.
        self._watchdog.join()
        for thread in self._threads:
            thread.join(0 if self._has_timed_out else self._timeout)

    def _run_model_loop(self) -> None:
        in_flight: deque[tuple[InferenceBatch, PendingOutputs]] = deque()
        try:
            while not self.failure:
                batch = self._dequeue_batch(block=not in_flight)
                if batch:
                    in_flight.append((batch, self._start_batch(batch)))
                # On a GPU the newest batch stays in flight while the next one is staged.
                max_in_flight = 1 if batch and self._latency_runner.is_asynchronous else 0
                while len(in_flight) > max_in_flight:
                    self._finish_batch(*in_flight.popleft())
                # The jobs reference their requests' results, which an idle thread must not retain.
                del batch
        except BaseException:
            logger.exception("The model thread stopped after a fatal error")
            self._mark_model_dead("a fatal error occurred")

    def _dequeue_batch(self, block: bool) -> InferenceBatch | None:
        with self._condition:
            if block:
                self._condition.wait_for(lambda: self._queue or self.failure)
            if not self._queue:
                return None
            use_all_cores = self._thread_count == 1 or (
                not self._running_batches
                and 2 * self.wait_estimator.get_pending_units() <= self._thread_count
            )
            runner = self._latency_runner if use_all_cores else self._throughput_runner
            batch = InferenceBatch(self._dequeue_jobs(), runner)
            self._running_batches.append(batch)
        return batch

    def _dequeue_jobs(self) -> list[InferenceJob]:
        jobs: list[InferenceJob] = []
        max_batch = self._latency_runner.max_batch
        while self._queue:
            if "feature_map" in self._queue.peek().extra_outputs:
                max_batch = min(max_batch, MAX_FEATURE_MAP_BATCH_SIZE)
            if len(jobs) >= max_batch:
                break
            jobs.append(self._queue.pop())
        return jobs

    def _start_batch(self, batch: InferenceBatch) -> PendingOutputs:
        self._on_batch(len(batch.jobs))
        extra_outputs = {name for job in batch.jobs for name in job.extra_outputs}
        try:
            return batch.runner.start_batch([job.pixels for job in batch.jobs], extra_outputs)
        except Exception as error:
            failed_future: Future[Outputs] = Future()
            failed_future.set_exception(error)
            return failed_future.result

    def _finish_batch(self, batch: InferenceBatch, wait_for_outputs: PendingOutputs) -> None:
        try:
            outputs = wait_for_outputs()
        except Exception:
            logger.exception("The forward pass failed on a batch of size %d", len(batch.jobs))
            self._check_runner_health(batch)
            for job in batch.jobs:
                detail = "The model's forward pass failed on this batch; retry the request."
                job.on_done(EngineError("model_failed", detail))
        else:
            end_time = time.monotonic()
            start_time = batch.start_time
            if self._latency_runner.is_asynchronous:
                # Exclude the time in which this batch overlapped the previous one.
                start_time = max(start_time, self._last_end_time)
            thread_count = 1 if batch.runner is self._throughput_runner else self._thread_count
            self.wait_estimator.record_duration(
                len(batch.jobs), thread_count * (end_time - start_time)
            )
            self._last_end_time = end_time
            for job in batch.jobs:
                self.wait_estimator.subtract_units(job.owner, 1)
            _deliver_outputs(batch, outputs, end_time)
        with self._condition:
            self._running_batches.remove(batch)

    def _check_runner_health(self, batch: InferenceBatch) -> None:
        """Raise if an all-zero image fails too, as it does after any fatal CUDA error."""
        try:
            self._latency_runner.start_batch([np.zeros_like(batch.jobs[0].pixels)])()
        except Exception as error:
            if not is_out_of_memory(error):
                raise

    def _run_watchdog(self) -> None:
        while not self._stop_event.wait(min(1.0, self._timeout / 4)):
            with self._condition:
                batches = self._running_batches
                elapsed_seconds = time.monotonic() - batches[0].start_time if batches else 0
            if elapsed_seconds > self._timeout:
                limit = f"--model-timeout={self._timeout:g}"
                logger.error("A forward pass has run for %.0f s, over %s", elapsed_seconds, limit)
                self._has_timed_out = True
                self._mark_model_dead(f"a forward pass exceeded {limit}")

    def _mark_model_dead(self, cause: str) -> None:
        detail = f"The model cannot run because {cause}; restart the service."
        self._fail_pending_jobs(EngineError("model_dead", detail))

    def _fail_pending_jobs(self, failure: EngineError) -> None:
        """Stop the batcher, and fail all running and queued jobs. Later calls have no effect."""
        with self._condition:
            if self.failure:
                return
            self.failure = failure
            self._stop_event.set()
            pending_jobs = [job for batch in self._running_batches for job in batch.jobs]
            pending_jobs += [self._queue.pop() for _ in range(len(self._queue))]
            self._condition.notify_all()
        for job in pending_jobs:
            job.on_done(failure)


def _deliver_outputs(batch: InferenceBatch, outputs: Outputs, end_time: float) -> None:
    is_batch_finite = are_outputs_finite(outputs)
    for index, job in enumerate(batch.jobs):
        job_outputs = {name: outputs[name][index] for name in ("logits", *job.extra_outputs)}
        if is_batch_finite or are_outputs_finite(job_outputs):
            job.on_done(ForwardResult(job_outputs, batch.start_time, end_time))
        else:
            detail = "The model's output for this image is not finite; check the checkpoint."
            job.on_done(EngineError("non_finite_output", detail))
