"""Keep library output out of a command's stdout."""

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout

STDOUT_DESCRIPTOR = 1


@contextmanager
def suppress_stdout() -> Iterator[None]:
    """Discard everything that Python or native code writes to stdout within the block."""
    sys.stdout.flush()
    saved_descriptor = os.dup(STDOUT_DESCRIPTOR)
    with open(os.devnull, "w") as devnull, redirect_stdout(devnull):
        os.dup2(devnull.fileno(), STDOUT_DESCRIPTOR)
        try:
            yield
        finally:
            ctypes.CDLL(None).fflush(None)
            os.dup2(saved_descriptor, STDOUT_DESCRIPTOR)
            os.close(saved_descriptor)
