"""The worker's side of the protocol: an `Engine` whose model runs in an engine process."""

import asyncio
import socket
import threading
import time
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from numpy.typing import NDArray

from app.engine.interface import SHUTDOWN_ERROR, EngineError, ForwardResult, InferenceJob
from app.errors import ServiceUnavailableError, UsageError
from app.images import heap
from app.images.pool import DecodePool
from app.pipeline.classifier import Classifier
from app.remote import protocol
from app.scheduling.fair_queue import FairQueue
from app.scheduling.wait_estimator import SharedWaitEstimator, WaitEstimator
from app.serving.service_files import ModelSnapshot
from app.serving.topology import ProcessRole

DISCONNECTED_ERROR = EngineError(
    "model_dead", "The engine process has exited, and is being restarted; retry the request."
)
RECONNECT_INTERVAL_SECONDS = 0.2


@dataclass(frozen=True)
class RemoteLoader:
    """Connects to the models that this worker's engine process has loaded."""

    role: ProcessRole
    # The main thread's event loop, which reads the results.
    loop: asyncio.AbstractEventLoop

    def load_classifier(self, name: str, snapshot: ModelSnapshot, pool: DecodePool) -> Classifier:
        torch.set_num_threads(1)
        engine = RemoteEngine(self.role, name, snapshot.content_hash, self.loop)
        try:
            return Classifier(engine.spec, engine, pool)
        except ServiceUnavailableError as error:
            engine.close()
            raise UsageError(error.detail) from None

    def release_memory(self) -> None:
        # A full garbage collection would copy the pages that are shared with the other workers.
        heap.release_memory()


class RemoteEngine:
    """Reconnects if the engine process is restarted. Until then, `failure` is set."""

    def __init__(
        self, role: ProcessRole, name: str, content_hash: str, loop: asyncio.AbstractEventLoop
    ) -> None:
        """Block until the engine is running. Raise `UsageError` if it lacks `content_hash`."""
        self.failure: EngineError | None = DISCONNECTED_ERROR
        self._address = role.engine_address
        self._content_hash = content_hash
        self._loop = loop
        self._lock = threading.Lock()
        # Jobs that do not have a slot yet.
        self._queue: FairQueue[InferenceJob] = FairQueue()
        self._jobs_by_slot: dict[int, InferenceJob] = {}
        self._free_slots: list[int] = []
        self._slots: dict[str, NDArray[Any]] = {}
        self._channel: socket.socket | None = None
        handshake = self._connect()
        functions: dict[str, Any] = {
            function_name: partial(_call_function, self._address, content_hash, function_name)
            for function_name in handshake.function_names
        }
        self.spec = replace(handshake.spec, **functions)
        self.wait_estimator: WaitEstimator = SharedWaitEstimator(
            handshake.runtime.seconds_per_image, role.counters, f"{self._address} {name}"
        )

    def put(self, job: InferenceJob) -> None:
        with self._lock:
            failure = self.failure
            if not failure:
                self._queue.put(job.owner, 1, job)
        if failure:
            job.on_done(failure)
        elif threading.current_thread() is threading.main_thread():
            # The images of one event loop iteration share a message, and so a wake-up and a batch.
            self._loop.call_soon(self._submit_queued_jobs)
        else:
            self._submit_queued_jobs()

    def discard_jobs(self, owner: Hashable) -> None:
        self.wait_estimator.remove_owner(owner)
        with self._lock:
            self._queue.remove_owner(owner)
            # The slots stay reserved until the engine has answered for them.
            if self._channel and any(job.owner is owner for job in self._jobs_by_slot.values()):
                protocol.send_message(self._channel, protocol.DiscardJobs(id(owner)))

    def close(self) -> None:
        self._fail_pending_jobs(SHUTDOWN_ERROR)

    def _connect(self) -> protocol.Handshake:
        while True:
            # These errors mean that the engine has exited. A connection waits for its replacement.
            with suppress(ConnectionError, EOFError), _connect_socket(self._address) as connection:
                handshake: protocol.Handshake = _send_call(
                    connection, protocol.Call(self._content_hash)
                )
                self._open_channel(connection, handshake)
                return handshake
            time.sleep(RECONNECT_INTERVAL_SECONDS)

    def _open_channel(self, connection: socket.socket, handshake: protocol.Handshake) -> None:
        channel, engine_channel = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with engine_channel, protocol.create_memory_file() as memory_file:
            slots = protocol.map_slots(memory_file.fileno(), handshake.spec, handshake.runtime)
            socket.send_fds(connection, [b"\0"], [memory_file.fileno(), engine_channel.fileno()])
        channel.setblocking(False)
        with self._lock:
            if self.failure is SHUTDOWN_ERROR:
                channel.close()
                return
            self.runtime = handshake.runtime
            self._channel = channel
            self._slots = slots
            # A stack, so that a light load touches the pages of few slots.
            self._free_slots = list(reversed(range(protocol.SLOT_COUNT)))
            self.failure = None
        self._loop.call_soon_threadsafe(
            self._loop.add_reader, channel.fileno(), self._receive_results, channel
        )

    def _reconnect(self) -> None:
        while self.failure is DISCONNECTED_ERROR:
            try:
                self._connect()
            except (UsageError, OSError):
                # An engine that was restarted during a reload may have another version.
                time.sleep(RECONNECT_INTERVAL_SECONDS)
            else:
                return

    def _submit_queued_jobs(self) -> None:
        with self._lock:
            jobs = []
            while self._queue and self._free_slots:
                job = self._queue.pop()
                slot_index = self._free_slots.pop()
                # This reference keeps the owner alive, so no other owner can have its ID.
                self._jobs_by_slot[slot_index] = job
                self._slots["pixels"][slot_index] = job.pixels
                jobs.append(protocol.Job(id(job.owner), slot_index, job.extra_outputs))
            if jobs and self._channel:
                protocol.send_message(self._channel, protocol.SubmitJobs(jobs))

    def _receive_results(self, channel: socket.socket) -> None:
        """Handle all waiting results, then reuse their slots."""
        with suppress(ConnectionError):
            try:
                while data := channel.recv(protocol.MAX_MESSAGE_BYTES):
                    self._finish_job(protocol.decode_result(data))
            except BlockingIOError:
                self._submit_queued_jobs()
                return
        self._handle_disconnect(channel)

    def _handle_disconnect(self, channel: socket.socket) -> None:
        self._loop.remove_reader(channel.fileno())
        if self._fail_pending_jobs(DISCONNECTED_ERROR):
            threading.Thread(target=self._reconnect, name="reconnect", daemon=True).start()
        channel.close()

    def _finish_job(self, result: protocol.JobResult) -> None:
        slot_index = result.slot_index
        outcome: ForwardResult | EngineError
        with self._lock:
            if self.failure:
                return
            job = self._jobs_by_slot.pop(slot_index)
            if result.error:
                outcome = result.error
            else:
                output_names = ("logits", *job.extra_outputs)
                outputs = {name: self._slots[name][slot_index].copy() for name in output_names}
                outcome = ForwardResult(outputs, result.start_time, result.end_time)
                self.wait_estimator.record_duration(1, result.seconds_per_image)
            self._free_slots.append(slot_index)
        self.wait_estimator.subtract_units(job.owner, 1)
        job.on_done(outcome)

    def _fail_pending_jobs(self, failure: EngineError) -> bool:
        """Disconnect, and fail all jobs. Return False if this engine was already closed."""
        with self._lock:
            if self.failure is SHUTDOWN_ERROR:
                return False
            self.failure = failure
            pending_jobs = [*self._jobs_by_slot.values()]
            pending_jobs += [self._queue.pop() for _ in range(len(self._queue))]
            self._jobs_by_slot.clear()
            self._slots = {}
            if self._channel:
                # The event loop then reads EOF, and closes the socket.
                with suppress(OSError):
                    self._channel.shutdown(socket.SHUT_RDWR)
                self._channel = None
        for job in pending_jobs:
            job.on_done(failure)
        return True


def _connect_socket(address: str) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(address)
    return connection


def _send_call(connection: socket.socket, call: protocol.Call) -> Any:
    protocol.send_object(connection, call)
    response = protocol.receive_object(connection)
    if isinstance(response, Exception):
        raise response
    return response


def _call_function(address: str, content_hash: str, function_name: str, argument: object) -> Any:
    try:
        with _connect_socket(address) as connection:
            return _send_call(connection, protocol.Call(content_hash, function_name, argument))
    except (ConnectionError, EOFError, UsageError):
        raise ServiceUnavailableError(DISCONNECTED_ERROR.code, DISCONNECTED_ERROR.detail) from None
