"""The cores, memory and GPUs that are available to this process. It does not import torch."""

import math
import os
import platform
import re
from contextlib import suppress
from pathlib import Path

FILE_SYSTEM_ROOT = Path("/")
CGROUP_ROOT = Path("/sys/fs/cgroup")
# Under WSL every vendor's GPU is /dev/dxg, so NVIDIA is detected there by its driver library.
NVIDIA_FILE_PATTERNS = ("dev/nvidia[0-9]*", "dev/nvgpu", "usr/lib/wsl/drivers/*/libcuda.so*")


def count_available_cores(cgroup_root: Path = CGROUP_ROOT) -> int:
    """Return the number of cores in the CPU affinity mask, capped by the cgroup's CPU quota."""
    has_affinity = hasattr(os, "sched_getaffinity")
    core_count = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    # cgroup v2, then cgroup v1.
    for file_names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            content = " ".join((cgroup_root / name).read_text() for name in file_names)
        except OSError:
            continue
        quota, period = content.split()
        if quota not in ("max", "-1"):
            return min(core_count, math.ceil(int(quota) / int(period)))
    return core_count


def get_memory_limit(cgroup_root: Path = CGROUP_ROOT) -> int:
    """Return the physical memory in bytes, capped by the cgroup's memory limit."""
    physical_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    # cgroup v2, whose value may be "max", then cgroup v1.
    for file_name in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            return min(physical_bytes, int((cgroup_root / file_name).read_text()))
    return physical_bytes


def is_nvidia_gpu_present() -> bool:
    """Return whether an NVIDIA GPU is exposed to this process and not deliberately hidden."""
    if os.getenv("CUDA_VISIBLE_DEVICES", "0").strip().lower() in ("", "-1", "none", "nodevfiles"):
        return False
    if os.getenv("NVIDIA_VISIBLE_DEVICES", "") not in ("", "none", "void"):
        return True
    return any(any(FILE_SYSTEM_ROOT.glob(pattern)) for pattern in NVIDIA_FILE_PATTERNS)


def get_cpu_identifier() -> str:
    """Return the CPU model and feature flags, or the architecture without /proc/cpuinfo."""
    with suppress(OSError):
        first_cpu = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
        return repr(re.findall(r"^(?:model|flags|Features|CPU part).*", first_cpu, re.MULTILINE))
    return platform.machine()
