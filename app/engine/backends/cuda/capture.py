"""The CUDA-specific parts of `BucketRunner`: pinned memory, graph capture and events."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from weakref import WeakSet

import torch
from torch import Tensor

from app.engine.backend_config import BackendConfig
from app.engine.backends.cuda.buckets import BucketRunner, Replay, Tensors
from app.engine.backends.cuda.memory import CAPTURE_LOCK, compute_max_batch_size
from app.engine.backends.cuda.optimization import optimize_for_gpu
from app.engine.runner import BackendUnavailableError, Runners
from models.network import Network

WARM_UP_PASSES = 3
TORCH_STREAM_POOL_SIZE = 32


def disable_reduced_precision() -> None:
    """Disable TF32 in convolutions, and half-precision accumulation in matrix products."""
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False


class CudaGraphDevice:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._memory_pool = torch.cuda.graph_pool_handle()
        # Graphs reuse a shared pool's memory effectively only if they are captured on one stream.
        self.stream = _find_unused_stream(device)
        _live_graph_devices.add(self)

    def allocate_host_buffer(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        # torch caches pinned blocks, and reuses one only after its pending copies have completed.
        return torch.empty(tuple(shape), dtype=dtype, pin_memory=True)

    def capture_graph(self, forward: Callable[[], Tensors]) -> Replay:
        graph = torch.cuda.CUDAGraph()
        serving_stream = torch.cuda.current_stream(self._device)
        self.stream.wait_stream(serving_stream)
        # torch.cuda.graph would synchronize the device, and not restore the stream after a failure.
        with torch.cuda.stream(self.stream):
            for _ in range(WARM_UP_PASSES):
                forward()
            self.stream.synchronize()
            # A capture cannot reclaim the blocks that warm-up left in the caching allocator.
            torch.cuda.empty_cache()
            # In the default mode, an allocation or synchronization in another thread is an error.
            graph.capture_begin(self._memory_pool, capture_error_mode="thread_local")
            try:
                outputs = forward()
            finally:
                self._end_capture(graph)

        def replay_graph() -> Tensors:
            graph.replay()
            return outputs

        return replay_graph

    def _end_capture(self, graph: torch.cuda.CUDAGraph) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            # Otherwise the allocator may remain in capture mode.
            with suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(self._device.index, self._memory_pool)
            raise

    def record_event(self) -> Callable[[], None]:
        # A blocking event sleeps; the default would busy-wait on a core that decoding needs.
        event = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
        event.record(torch.cuda.current_stream(self._device))
        return event.synchronize


_live_graph_devices: WeakSet[CudaGraphDevice] = WeakSet()


def build_runners(config: BackendConfig) -> Runners:
    network = optimize_for_gpu(config.network).copy_to_device(
        config.options.device, config.precision
    )
    return Runners(build_bucket_runner(network, config.max_batch))


@torch.inference_mode()
def build_bucket_runner(network: Network, requested_batch_size: int) -> BucketRunner:
    """Capture `network` for every bucket up to `requested_batch_size` that fits in memory."""
    with CAPTURE_LOCK:
        max_batch = compute_max_batch_size(network, requested_batch_size)
        return BucketRunner(network, max_batch, CudaGraphDevice(network.device))


def _find_unused_stream(device: torch.device) -> torch.cuda.Stream:
    """Return a stream on which no live graph was captured.

    torch allocates streams round-robin from a small pool. Freeing a graph frees its stream's cuBLAS
    workspace, even if another model's graphs still use it (pytorch/pytorch#193402).
    """
    used_streams = {graph_device.stream for graph_device in _live_graph_devices}
    for _ in range(TORCH_STREAM_POOL_SIZE):
        stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        if stream not in used_streams:
            return stream
    raise BackendUnavailableError(
        f"all {TORCH_STREAM_POOL_SIZE} CUDA streams are in use by other models"
    )
