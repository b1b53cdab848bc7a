"""Allocator tuning that returns freed memory to the OS. glibc would retain 64 MiB per thread."""

import ctypes
import mmap
import platform

from PIL import Image

M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
# The values at which glibc's dynamic adjustment of the two thresholds stops. Reusing freed memory
# keeps small images fast.
MMAP_THRESHOLD_BYTES = 32 * 2**20
TRIM_THRESHOLD_BYTES = 2 * MMAP_THRESHOLD_BYTES
# glibc attempts to trim the heap only when a block of 64 KiB or more is freed.
TRIM_TRIGGER_BYTES = 2**17
# For a codec's threads and tables, in addition to the pixels.
CODEC_OVERHEAD_BYTES = 48 * 2**20

_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
if _glibc:
    _glibc.mallopt(M_MMAP_THRESHOLD, MMAP_THRESHOLD_BYTES)
    _glibc.mallopt(M_TRIM_THRESHOLD, TRIM_THRESHOLD_BYTES)
# A large image is then allocated with mmap, and returned to the OS as soon as it is freed.
Image.core.set_block_size(2 * MMAP_THRESHOLD_BYTES)  # type: ignore[attr-defined]


def can_allocate(byte_count: int) -> bool:
    """Return whether the process could allocate `byte_count` more bytes, without touching pages."""
    try:
        mmap.mmap(-1, byte_count + CODEC_OVERHEAD_BYTES, mmap.MAP_PRIVATE).close()
    except (OSError, MemoryError):
        return False
    return True


def release_memory() -> None:
    """Return freed memory to the OS. Call this on the thread that freed the memory."""
    if _glibc:
        _glibc.mallopt(M_TRIM_THRESHOLD, 0)
        bytes(TRIM_TRIGGER_BYTES)
        _glibc.mallopt(M_TRIM_THRESHOLD, TRIM_THRESHOLD_BYTES)
        _glibc.malloc_trim(0)
