"""Resolve `--device` to a torch device name, and diagnose a GPU that cannot be used."""

import logging
import re
import warnings
from dataclasses import dataclass, field
from functools import cache

import torch

from app.hardware import is_nvidia_gpu_present
from models.errors import ModelError

logger = logging.getLogger("mixserve")


@dataclass(frozen=True)
class GpuInventory:
    """The visible GPUs, by index."""

    usable: list[int] = field(default_factory=list)
    # For every GPU that this torch build does not support, the reason.
    unsupported: dict[int, str] = field(default_factory=dict)
    # Set if a GPU is present but none is usable.
    error_message: str | None = None


def choose_device(requested: str, worker_index: int = 0) -> str:
    """Return `cpu` or `cuda:N`. Without an index in `requested`, assign GPUs round-robin."""
    if requested == "cpu":
        return "cpu"
    gpus = find_gpus()
    if not gpus.usable:
        if requested != "auto":
            cause = gpus.error_message or (
                "torch detects none; check the NVIDIA driver, CUDA_VISIBLE_DEVICES and "
                "`docker run --gpus all`, or use --device cpu."
            )
            raise ModelError(f"--device {requested} requires a GPU, but {cause}")
        if error_message := get_gpu_error():
            logger.warning("Using the CPU. %s", error_message)
        return "cpu"
    if requested_index := requested.partition(":")[2]:
        return _resolve_gpu_index(gpus, int(requested_index))
    for index, cause in gpus.unsupported.items():
        logger.warning("Skipping cuda:%d, because %s", index, cause)
    return f"cuda:{gpus.usable[worker_index % len(gpus.usable)]}"


def get_gpu_error() -> str | None:
    """Return a client-safe error message if an NVIDIA GPU is present but none is usable."""
    cause = find_gpus().error_message
    return cause and f"The GPU cannot be used, because {cause}"


@cache
def find_gpus() -> GpuInventory:
    """Enumerate the GPUs once per process, as CUDA does, without allocating device memory."""
    # torch reports the same errors as multi-line warnings.
    with warnings.catch_warnings(action="ignore"):
        if not (torch.cuda.is_available() or is_nvidia_gpu_present()):
            return GpuInventory()
        if not torch.backends.cuda.is_built():  # type: ignore[no-untyped-call]
            return GpuInventory(error_message="this torch build is CPU-only; install a CUDA build.")
        try:
            # Unlike is_available(), this raises an exception that states the cause.
            torch.cuda.init()  # type: ignore[no-untyped-call]
            causes = [_get_unsupported_reason(index) for index in range(torch.cuda.device_count())]
        except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
            return GpuInventory(error_message=_describe_cuda_error(str(error)))
    usable = [index for index, cause in enumerate(causes) if not cause]
    unsupported = {index: cause for index, cause in enumerate(causes) if cause}
    return GpuInventory(usable, unsupported, None if usable else unsupported.get(0))


def _resolve_gpu_index(gpus: GpuInventory, index: int) -> str:
    if index in gpus.unsupported:
        cause = gpus.unsupported[index]
        raise ModelError(f"--device cuda:{index} cannot be used, because {cause}")
    if index not in gpus.usable:
        device_names = ", ".join(f"cuda:{usable_index}" for usable_index in gpus.usable)
        raise ModelError(f"--device cuda:{index} does not exist; choose from {device_names}.")
    return f"cuda:{index}"


def _describe_cuda_error(message: str) -> str:
    """Translate torch's `message`, which may contain paths, into a client-safe one."""
    if "driver on your system is too old" in message:
        return (
            f"the NVIDIA driver is too old for this torch build's CUDA {torch.version.cuda}; "
            "update the driver, or install a torch build for an older CUDA version."
        )
    if "no NVIDIA driver" in message:
        return (
            "the NVIDIA driver's libcuda was not found; install the driver, add its directory to "
            "LD_LIBRARY_PATH, or start the container with `--gpus all`."
        )
    if "No CUDA GPUs" in message:
        return "the NVIDIA driver reports no GPU; check CUDA_VISIBLE_DEVICES and `nvidia-smi`."
    match = re.search(r"Error \d+: [\w ]*\w", message)
    error_code = f" ({match[0]})" if match else ""
    return (
        f"CUDA failed to initialize{error_code}; "
        "check `nvidia-smi`, and restart the machine if the driver was updated."
    )


def _get_unsupported_reason(index: int) -> str | None:
    """Return why this torch build has no kernels for GPU `index`, or None if it has them."""
    major, minor = torch.cuda.get_device_capability(index)
    capability = 10 * major + minor
    matches = re.findall(r"(sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))
    targets = [(kind, int(version)) for kind, version in matches]
    # A binary (sm) runs on later GPUs of the same major version, and PTX (compute) on all later.
    if not targets or any(
        version <= capability and (kind == "compute" or version // 10 == major)
        for kind, version in targets
    ):
        return None
    gpu_name = f"the {torch.cuda.get_device_name(index)} (compute capability {major}.{minor})"
    min_capability = min(version for _, version in targets)
    if capability < min_capability:
        return (
            f"{gpu_name} is too old for this torch build, which requires {min_capability / 10} "
            "or later; install a torch build for an older CUDA version."
        )
    return (
        f"this torch build has no kernels for {gpu_name}; "
        "install a torch build for a newer CUDA version."
    )
