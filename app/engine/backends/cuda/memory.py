"""Compute the maximum batch size from a GPU's free memory."""

import statistics
import threading

import torch
from torch import Tensor

from models.network import Network

PROFILING_BATCH_SIZE = 4
# torch allows one capture at a time per process, and no `empty_cache` during a capture.
CAPTURE_LOCK = threading.RLock()


def set_current_device(device: torch.device) -> None:
    """Set this thread's GPU. A thread defaults to GPU 0, and would allocate memory there too."""
    if device.type == "cuda":
        torch.cuda.set_device(device)


@torch.inference_mode()
def compute_max_batch_size(network: Network, requested_batch_size: int) -> int:
    """Return the largest batch size up to the requested one that fits in half of the free memory.

    The other half is reserved for fp32 reruns and other workers. The result is at least 1.
    """
    device = network.device
    set_current_device(device)
    with CAPTURE_LOCK:
        pixels = torch.zeros(
            PROFILING_BATCH_SIZE, *network.crop_shape, dtype=torch.uint8, device=device
        )
        # The first pass also allocates workspaces, and any pass may overlap another model's batch.
        peak_bytes = statistics.median_low(_measure_peak_bytes(network, pixels) for _ in range(5))
        torch.cuda.empty_cache()
        free_bytes, _ = torch.cuda.mem_get_info(device)
    bytes_per_image = max(peak_bytes // PROFILING_BATCH_SIZE, 1)
    return max(1, min(requested_batch_size, free_bytes // 2 // bytes_per_image))


def _measure_peak_bytes(network: Network, pixels: Tensor) -> int:
    torch.cuda.reset_peak_memory_stats(network.device)
    initial_bytes = torch.cuda.memory_allocated(network.device)
    network(pixels)
    return torch.cuda.max_memory_allocated(network.device) - initial_bytes
