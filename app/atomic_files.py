"""Atomic file writes: a reader never observes a partially written file."""

import fcntl
import glob
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Write `path` through a temporary file, and remove any that a killed writer left."""
    _remove_stale_temporary_files(path)
    with _create_temporary_file(path) as stream:
        try:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
            os.replace(stream.name, path)
        finally:
            Path(stream.name).unlink(missing_ok=True)


def remove_with_temporary_files(path: Path) -> None:
    """Delete `path` and any temporary file that a killed `atomic_write` left for it."""
    path.unlink(missing_ok=True)
    _remove_stale_temporary_files(path)


def try_lock(descriptor: int) -> bool:
    """Take an exclusive lock without blocking. Return False if another descriptor holds it."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        pass  # some network file systems do not support locks
    return True


def _create_temporary_file(path: Path) -> BinaryIO:
    """Create a locked file beside `path`. The lock distinguishes it from a stale one."""
    while True:
        stream = path.with_name(f".{path.name}.{uuid.uuid4().hex}").open("wb")
        # Another writer may have deleted it as stale before the lock was acquired.
        if try_lock(stream.fileno()) and os.path.exists(stream.name):
            return stream
        stream.close()


def _remove_stale_temporary_files(path: Path) -> None:
    for temporary_path in path.parent.glob(f".{glob.escape(path.name)}.{'[0-9a-f]' * 32}"):
        with suppress(OSError), temporary_path.open("rb") as stream:
            if try_lock(stream.fileno()):
                temporary_path.unlink()
