"""The file descriptor limit (RLIMIT_NOFILE), which also limits the number of connections."""

import os
import resource
from contextlib import suppress

# Reserved for the files that the server itself opens.
RESERVED_DESCRIPTOR_COUNT = 32


def raise_open_file_limit() -> None:
    """Raise the soft limit on open files to the hard limit, where the OS allows it."""
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    # macOS reports an infinite hard limit, but rejects that value as the soft limit.
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def compute_max_connections() -> int:
    soft_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return max(1, soft_limit - len(os.listdir("/dev/fd")) - RESERVED_DESCRIPTOR_COUNT)
