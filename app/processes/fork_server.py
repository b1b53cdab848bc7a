"""Starts child processes from a fork server, so that the supervisor never imports torch."""

import multiprocessing
import multiprocessing.util
import os
import signal
import tempfile
from importlib import import_module
from multiprocessing.process import BaseProcess
from pathlib import Path

from app.serving.service_files import ServiceFiles
from app.serving.topology import may_use_gpu

FORK_CONTEXT = multiprocessing.get_context("forkserver")
FORK_CONTEXT.set_forkserver_preload(["app.processes.preload"])


def create_runtime_directory() -> Path:
    """Return the private directory of the fork server's socket, which is removed at exit.

    Raise `OSError` if neither /dev/shm nor a temporary directory is writable.
    """
    # A container with a read-only file system still has a writable /dev/shm.
    if os.access("/dev/shm", os.W_OK):
        tempfile.tempdir = "/dev/shm"
    try:
        return Path(multiprocessing.util.get_temp_dir())
    finally:
        tempfile.tempdir = None


def start_process(entry_point_name: str, *arguments: object) -> BaseProcess:
    """Call a function of `entry_points.py` in a new process. The first call imports that module."""
    process = FORK_CONTEXT.Process(target=_call_entry_point, args=(entry_point_name, *arguments))
    # The fork server and its children inherit the signal mask, so a SIGHUP to all processes cannot
    # terminate them.
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
    try:
        process.start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
    return process


def count_gpus(files: ServiceFiles) -> int:
    """Return the number of GPUs that `files` can use, or 0 if CUDA crashes while counting them."""
    if not may_use_gpu(files):
        return 0
    reader, writer = FORK_CONTEXT.Pipe(duplex=False)
    with reader:
        with writer:
            start_process("send_gpu_count", writer)
        try:
            return int(reader.recv())
        except EOFError:
            return 0


def _call_entry_point(name: str, *arguments: object) -> None:
    getattr(import_module("app.processes.entry_points"), name)(*arguments)
