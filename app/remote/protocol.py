"""The protocol between a worker and an engine process.

A worker connects to the engine's Unix socket, and sends a pickled `Call`. For a `Call` without a
function, it then passes two descriptors: a shared memory file of slots, and a message socket. On
that socket, the engine sends exactly one `JobResult` for each submitted `Job`. A slot belongs to
the engine between the two, and otherwise to the worker.

Slots are never shared between connections. If either process dies, the other unmaps them, so none
can leak or be written by a previous owner.
"""

import ctypes
import mmap
import os
import pickle
import socket
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, BinaryIO

import msgspec
import numpy as np
from numpy.typing import NDArray

from app.engine.interface import EngineError, RuntimeInfo
from app.pipeline.model_spec import ModelSpec

# Per connection. It also bounds the unread messages to what a socket's buffer holds.
SLOT_COUNT = 64
MAX_MESSAGE_BYTES = 4096
MFD_CLOEXEC = 1


@dataclass(frozen=True)
class Call:
    """A call of one of the model's `FUNCTION_FIELDS`, or else a request for its `Handshake`."""

    content_hash: str
    function_name: str | None = None
    argument: object = None


@dataclass(frozen=True)
class Handshake:
    # Its `FUNCTION_FIELDS` are None. Those in `function_names` are available through a `Call`.
    spec: ModelSpec
    function_names: list[str]
    runtime: RuntimeInfo


class Job(msgspec.Struct, array_like=True):
    owner_id: int
    slot_index: int
    extra_outputs: frozenset[str]


class SubmitJobs(msgspec.Struct, array_like=True, tag=0):
    jobs: list[Job]


class DiscardJobs(msgspec.Struct, array_like=True, tag=1):
    owner_id: int


class JobResult(msgspec.Struct, array_like=True):
    """Unless `error` is set, the slot holds the job's outputs."""

    slot_index: int
    error: EngineError | None = None
    # On the monotonic clock, which all processes share.
    start_time: float = 0
    end_time: float = 0
    # The engine's current estimate, for admission control.
    seconds_per_image: float = 0


decode_command = msgspec.msgpack.Decoder(SubmitJobs | DiscardJobs).decode
decode_result = msgspec.msgpack.Decoder(JobResult).decode


def send_object(connection: socket.socket, value: object) -> None:
    connection.sendall(pickle.dumps(value))


def receive_object(connection: socket.socket) -> Any:
    """Read one pickle. Only the owner of the runtime directory can reach the engine's socket."""
    with connection.makefile("rb") as stream:
        try:
            return pickle.load(stream)
        except pickle.UnpicklingError as error:
            raise EOFError from error


def send_message(channel: socket.socket, message: msgspec.Struct) -> None:
    """Send without blocking. On failure, shut `channel` down, which both ends read as EOF."""
    try:
        channel.send(msgspec.msgpack.encode(message), socket.MSG_DONTWAIT)
    except OSError:
        with suppress(OSError):
            channel.shutdown(socket.SHUT_RDWR)


def create_memory_file() -> BinaryIO:
    """Return a memfd. Unlike a file in /dev/shm, it is not subject to a container's --shm-size."""
    # Portable Python builds, such as uv's, do not have `os.memfd_create`.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"mixserve-slots", MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), "memfd_create failed")
    return open(descriptor, "r+b")


def map_slots(descriptor: int, spec: ModelSpec, runtime: RuntimeInfo) -> dict[str, NDArray[Any]]:
    """Size and map a shared memory file. Return `pixels` and each output, indexed by slot.

    The kernel allocates a page when it is first written, so unused outputs take no memory.
    """
    preprocessing = spec.metadata.preprocessing
    fields: list[Any] = [("pixels", np.uint8, (preprocessing.height, preprocessing.width, 3))]
    fields += [(name, np.float32, shape) for name, shape in runtime.output_shapes.items()]
    slot_type = np.dtype(fields, align=True)
    size = SLOT_COUNT * slot_type.itemsize
    os.ftruncate(descriptor, size)
    slots = np.frombuffer(mmap.mmap(descriptor, size), slot_type)
    return {name: slots[name] for name, *_ in fields}
