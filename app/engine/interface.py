"""The interface to an engine, which runs a model in this process or in another one."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from app.engine.runner import Outputs
from app.scheduling.wait_estimator import WaitEstimator


@dataclass(frozen=True)
class RuntimeInfo:
    """The selected backend, device and precision."""

    backend: str
    device: str
    precision: str
    # Why faster candidates were rejected. Sent to clients, so it contains no library's message.
    fallback_reason: str | None
    max_batch: int
    # The duration of a forward pass on one image, after warm-up.
    seconds_per_image: float
    # The shape of each output for one image, by name.
    output_shapes: dict[str, tuple[int, ...]]


@dataclass(frozen=True, slots=True)
class EngineError:
    """The error code and message for an image that has no outputs."""

    code: str
    detail: str


@dataclass(frozen=True, slots=True)
class ForwardResult:
    """One image's outputs, and the monotonic start and end times of their forward pass."""

    outputs: Outputs
    start_time: float
    end_time: float


@dataclass(frozen=True, slots=True)
class InferenceJob:
    """One image to run. Jobs are scheduled by fair queueing across owners."""

    owner: Hashable
    pixels: NDArray[np.uint8]
    # The names of the outputs that are required in addition to `logits`.
    extra_outputs: frozenset[str]
    # Called a second time if a forward pass completes after it has timed out.
    on_done: Callable[[ForwardResult | EngineError], None]


class Engine(Protocol):
    """Runs jobs on one model. Every method is thread-safe."""

    # Set while no job can run.
    failure: EngineError | None
    # Counts images that are queued, running, or admitted but not yet queued.
    wait_estimator: WaitEstimator
    runtime: RuntimeInfo

    def put(self, job: InferenceJob) -> None:
        """Enqueue `job`. Fair queueing keeps a large request from blocking a small one."""

    def discard_jobs(self, owner: Hashable) -> object:
        """Discard the jobs of `owner` that have not started."""

    def close(self) -> None:
        """Fail all pending jobs, and release the model."""


SHUTDOWN_ERROR = EngineError(
    "shutting_down", "The service is shutting down; retry on another instance."
)
