"""The runner interface that every backend implements."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from models.type_aliases import FloatArray

Crops = Sequence[NDArray[np.uint8]]
# By name: `logits`, and any requested extra outputs. For a batch, arrays have one row per image.
Outputs = dict[str, FloatArray]
PendingOutputs = Callable[[], Outputs]


class BackendUnavailableError(Exception):
    """A backend cannot serve the model. The message has no library text, so it is client-safe."""


class Runner(Protocol):
    max_batch: int
    # Whether `start_batch` returns before the device finishes. If so, two batches may be in flight.
    is_asynchronous: bool

    def start_batch(self, crops: Crops, extra_outputs: Collection[str] = ()) -> PendingOutputs:
        """Start a forward pass, and return a function that blocks until it has the outputs."""
        ...


@dataclass(frozen=True)
class Runners:
    """The runners that a backend builds.

    `latency_runner` uses all cores for one batch. Under load, one batch per core has a higher
    throughput, so `thread_count` threads then call `throughput_runner` concurrently.
    """

    latency_runner: Runner
    thread_count: int = 1
    throughput_runner: Runner | None = None

    def get_distinct_runners(self) -> list[Runner]:
        return [*dict.fromkeys(filter(None, [self.latency_runner, self.throughput_runner]))]


class Fp32FallbackRunner:
    """Wraps a half-precision runner, and reruns in fp32 any batch that overflows."""

    def __init__(self, half_runner: Runner, fp32_runner: Runner) -> None:
        self._half_runner = half_runner
        self._fp32_runner = fp32_runner
        self.max_batch = half_runner.max_batch
        self.is_asynchronous = half_runner.is_asynchronous

    def start_batch(self, crops: Crops, extra_outputs: Collection[str] = ()) -> PendingOutputs:
        wait_for_half_outputs = self._half_runner.start_batch(crops, extra_outputs)

        def wait_for_outputs() -> Outputs:
            outputs = wait_for_half_outputs()
            if are_outputs_finite(outputs):
                return outputs
            return run_in_batches(self._fp32_runner, crops, extra_outputs)

        return wait_for_outputs


def are_outputs_finite(outputs: Outputs) -> bool:
    return all(np.isfinite(values).all() for values in outputs.values())


def run_in_batches(runner: Runner, crops: Crops, extra_outputs: Collection[str] = ()) -> Outputs:
    """Run `crops` in batches of at most `runner.max_batch`, and concatenate the outputs."""
    batch_size = runner.max_batch
    batches = [
        runner.start_batch(crops[offset : offset + batch_size], extra_outputs)()
        for offset in range(0, len(crops), batch_size)
    ]
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
