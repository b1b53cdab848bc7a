"""Replay one captured graph per batch size bucket. The CUDA-specific code is in `capture.py`."""

from collections import deque
from collections.abc import Callable, Collection, Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from app.engine.backends.cuda.host_sync import CaptureSafeMode
from app.engine.backends.cuda.memory import set_current_device
from app.engine.runner import Crops, Outputs, PendingOutputs
from models.network import Network

Tensors = tuple[Tensor, ...]
Replay = Callable[[], Tensors]


class GraphDevice(Protocol):
    """A device that executes copies and graph replays in order, asynchronously to the host."""

    def allocate_host_buffer(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor: ...

    def capture_graph(self, forward: Callable[[], Tensors]) -> Replay:
        """Capture `forward`. A later replay of any graph may overwrite a replay's outputs."""
        ...

    def record_event(self) -> Callable[[], None]:
        """Record an event, and return a function that blocks until all earlier work completes."""
        ...


def compute_bucket_sizes(max_batch: int) -> list[int]:
    """Return the batch sizes to capture: 1, 2, 3, 4, 6, 8, ... Padding is under 1/3 of a bucket."""
    sizes = {base << shift for base in (1, 3) for shift in range(max_batch.bit_length())}
    return sorted({size for size in sizes if size < max_batch} | {max_batch})


class BucketRunner:
    is_asynchronous = True

    @torch.inference_mode()
    def __init__(self, network: Network, max_batch: int, graph_device: GraphDevice) -> None:
        self.max_batch = max_batch
        self._graph_device = graph_device
        # A graph stores raw device pointers, so this reference keeps the weights allocated.
        self._network = network
        self._capture_safe_mode = CaptureSafeMode(network.device)
        shape = (max_batch, *network.crop_shape)
        self._static_input = torch.zeros(shape, dtype=torch.uint8, device=network.device)
        # Double buffering: the host fills one buffer while the device may be reading the other.
        self._staging_buffers = deque(
            (graph_device.allocate_host_buffer(shape, torch.uint8), graph_device.record_event())
            for _ in range(2)
        )
        # Largest first, so that the smaller graphs reuse the memory that it has allocated.
        self._replays = {
            size: self._capture_bucket(size) for size in reversed(compute_bucket_sizes(max_batch))
        }

    def _capture_bucket(self, bucket_size: int) -> Replay:
        def forward() -> Tensors:
            with self._capture_safe_mode:
                return tuple(self._network(self._static_input[:bucket_size]))

        return self._graph_device.capture_graph(forward)

    @torch.inference_mode()
    def start_batch(self, crops: Crops, extra_outputs: Collection[str] = ()) -> PendingOutputs:
        set_current_device(self._network.device)
        batch_size = len(crops)
        bucket_size = min(size for size in self._replays if size >= batch_size)
        staging_buffer, wait_until_read = self._staging_buffers[0]
        wait_until_read()
        np.stack(crops, out=staging_buffer[:batch_size].numpy())
        self._static_input[:batch_size].copy_(staging_buffer[:batch_size], non_blocking=True)
        self._staging_buffers[0] = (staging_buffer, self._graph_device.record_event())
        self._staging_buffers.rotate()
        self._static_input[batch_size:bucket_size].zero_()
        padded_outputs = self._replays[bucket_size]()
        unpadded_outputs = [output[:batch_size] for output in padded_outputs]
        device_outputs = self._network.select_outputs(unpadded_outputs, extra_outputs)
        host_outputs = {}
        for name, output in device_outputs.items():
            buffer = self._graph_device.allocate_host_buffer(output.shape, output.dtype)
            host_outputs[name] = buffer.copy_(output, non_blocking=True)
        wait_until_copied = self._graph_device.record_event()

        def wait_for_outputs() -> Outputs:
            wait_until_copied()
            return {name: output.numpy().copy() for name, output in host_outputs.items()}

        return wait_for_outputs
