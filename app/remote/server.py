"""The engine's side of the protocol, with one thread per connection."""

import logging
import os
import socket
import threading
import time
from contextlib import suppress
from dataclasses import fields, replace
from functools import partial
from typing import Any

from numpy.typing import NDArray

from app.engine.batcher import Batcher
from app.engine.interface import EngineError, ForwardResult, InferenceJob, RuntimeInfo
from app.errors import UsageError
from app.pipeline.classifier import Classifier
from app.pipeline.model_spec import FUNCTION_FIELDS
from app.remote import protocol
from app.serving.registry import ModelRegistry
from models.errors import ModelError

logger = logging.getLogger("mixserve")
DISCARDED_ERROR = EngineError("client_gone", "The request was cancelled.")
ACCEPT_RETRY_SECONDS = 0.1


class EngineServer:
    """Serves the models of `registry` to workers. A model stays loaded while it has connections."""

    def __init__(self, registry: ModelRegistry, listener: socket.socket) -> None:
        self._registry = registry
        self._listener = listener
        self.connections: set[socket.socket] = set()
        # A tokenizer is not thread-safe, and concurrent calls would only compete for the cores.
        self._function_locks = {name: threading.Lock() for name in FUNCTION_FIELDS}
        threading.Thread(target=self._accept_connections, name="accept", daemon=True).start()

    def _accept_connections(self) -> None:
        while True:
            try:
                connection, _ = self._listener.accept()
                self.connections.add(connection)
                threading.Thread(
                    target=self._serve_connection, args=[connection], name="worker", daemon=True
                ).start()
            except OSError as error:
                logger.error("The engine cannot accept a worker's connection: %s", error)
                time.sleep(ACCEPT_RETRY_SECONDS)

    def _serve_connection(self, connection: socket.socket) -> None:
        try:
            # These errors mean that the worker has exited.
            with connection, suppress(ConnectionError, EOFError):
                call = protocol.receive_object(connection)
                try:
                    self._handle_call(connection, call)
                except (ModelError, UsageError) as error:
                    protocol.send_object(connection, error)
        finally:
            self.connections.remove(connection)

    def _handle_call(self, connection: socket.socket, call: protocol.Call) -> None:
        with self._registry.acquire_classifier(content_hash=call.content_hash) as classifier:
            if call.function_name:
                with self._function_locks[call.function_name]:
                    value = getattr(classifier.spec, call.function_name)(call.argument)
                protocol.send_object(connection, value)
                return
            protocol.send_object(connection, _build_handshake(classifier))
            _, descriptors, _, _ = socket.recv_fds(connection, 1, 2)
            if not descriptors:
                raise EOFError
            memory_descriptor, channel_descriptor = descriptors
            with socket.socket(fileno=channel_descriptor) as channel:
                slots = protocol.map_slots(memory_descriptor, classifier.spec, classifier.runtime)
                os.close(memory_descriptor)
                assert isinstance(classifier.engine, Batcher)
                _JobChannel(channel, slots, classifier.engine).serve_commands()


def _build_handshake(classifier: Classifier) -> protocol.Handshake:
    spec = classifier.spec
    omitted_functions: dict[str, Any] = {
        name: None for name in FUNCTION_FIELDS if getattr(spec, name)
    }
    runtime = RuntimeInfo(
        **{field.name: getattr(classifier.runtime, field.name) for field in fields(RuntimeInfo)}
    )
    return protocol.Handshake(replace(spec, **omitted_functions), [*omitted_functions], runtime)


class _JobChannel:
    """Passes one worker's jobs to `batcher`, and returns their results."""

    def __init__(
        self, channel: socket.socket, slots: dict[str, NDArray[Any]], batcher: Batcher
    ) -> None:
        self._channel = channel
        self._slots = slots
        self._batcher = batcher
        # The owner of the job in each slot that belongs to the engine.
        self._owners: dict[int, tuple[object, int]] = {}
        # Prevents a send from racing with the close, after which the descriptor can be reused.
        self._lock = threading.Lock()

    def serve_commands(self) -> None:
        """Return when the worker disconnects."""
        try:
            while data := self._channel.recv(protocol.MAX_MESSAGE_BYTES):
                command = protocol.decode_command(data)
                if isinstance(command, protocol.SubmitJobs):
                    for submitted_job in command.jobs:
                        self._submit_job(submitted_job)
                else:
                    for job in self._batcher.discard_jobs((self, command.owner_id)):
                        job.on_done(DISCARDED_ERROR)
        finally:
            with self._lock:
                owners = set(self._owners.values())
                self._owners.clear()
            for owner in owners:
                self._batcher.discard_jobs(owner)

    def _submit_job(self, job: protocol.Job) -> None:
        owner = (self, job.owner_id)
        self._owners[job.slot_index] = owner
        pixels = self._slots["pixels"][job.slot_index]
        on_done = partial(self._send_result, owner, job.slot_index)
        self._batcher.put(InferenceJob(owner, pixels, job.extra_outputs, on_done))

    def _send_result(
        self, owner: object, slot_index: int, outcome: ForwardResult | EngineError
    ) -> None:
        with self._lock:
            # A job that has timed out may complete later, when its slot belongs to another job.
            # Every job has a distinct `owner` tuple, so identity tells the two apart.
            if self._owners.get(slot_index) is not owner:
                return
            del self._owners[slot_index]
            if isinstance(outcome, EngineError):
                result = protocol.JobResult(slot_index, outcome)
            else:
                for name, values in outcome.outputs.items():
                    self._slots[name][slot_index] = values
                seconds_per_image = self._batcher.wait_estimator.get_seconds_per_unit()
                result = protocol.JobResult(
                    slot_index, None, outcome.start_time, outcome.end_time, seconds_per_image
                )
            protocol.send_message(self._channel, result)
