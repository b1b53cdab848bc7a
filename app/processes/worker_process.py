"""The supervisor's handle to a worker or an engine process."""

import asyncio
import ctypes
import itertools
import socket
from contextlib import suppress
from queue import SimpleQueue

from app.processes.channel import INITIAL_MESSAGE_ID, Instruction, SupervisorChannel
from app.processes.fork_server import FORK_CONTEXT, start_process
from app.processes.threads import run_in_daemon_thread
from app.serving.service_files import ServiceFiles
from app.serving.topology import ProcessRole
from app.settings import Settings
from models.errors import OUT_OF_MEMORY_MESSAGE


class WorkerProcess:
    """Starts a process and exchanges messages with it. No method blocks, even if it hangs."""

    def __init__(self, settings: Settings, listener: socket.socket, role: ProcessRole) -> None:
        self.role = role
        self.is_serving = False
        self._pipe, child_pipe = FORK_CONTEXT.Pipe()
        self.heartbeat_count = FORK_CONTEXT.RawValue(ctypes.c_uint64)
        with child_pipe:
            channel = SupervisorChannel(child_pipe, self.heartbeat_count)
            self.process = start_process("run_role", settings, listener, role, channel)
        self._message_ids = itertools.count(INITIAL_MESSAGE_ID)
        self._pending_responses: dict[int, asyncio.Future[str | None]] = {}
        self._send_queue: SimpleQueue[tuple[int, Instruction] | None] = SimpleQueue()
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._pipe.fileno(), self._receive_response)
        self._is_closed = False
        run_in_daemon_thread(self._send_messages)

    def send_instruction(self, instruction: Instruction) -> asyncio.Future[str | None]:
        """Send `instruction`. The future resolves to an error message, or to None on success."""
        if isinstance(instruction, ServiceFiles) and self.role.uses_remote_engine:
            instruction = instruction.omit_model_files()
        future = self._loop.create_future()
        message_id = next(self._message_ids)
        self._pending_responses[message_id] = future
        if self._is_closed:
            self.close()
        else:
            self._send_queue.put((message_id, instruction))
        return future

    def stop(self) -> None:
        """Make a worker drain its requests and exit. Kill an engine, which has nothing to save."""
        if self.role.is_engine:
            self.process.kill()
        else:
            self.process.terminate()

    def close(self) -> None:
        """Stop reading from the worker, and fail all pending instructions."""
        if not self._is_closed:
            self._is_closed = True
            self._loop.remove_reader(self._pipe.fileno())
            self._send_queue.put(None)
        for message_id in list(self._pending_responses):
            self._resolve_response(
                message_id,
                f"{self.role.name} exited unexpectedly; check whether it ran out of memory.",
            )

    def _receive_response(self) -> None:
        try:
            self._resolve_response(*self._pipe.recv())
        except (EOFError, OSError):
            self.close()

    def _resolve_response(self, message_id: int, error_message: str | None) -> None:
        future = self._pending_responses.pop(message_id)
        if not future.done():
            future.set_result(error_message)

    def _send_messages(self) -> None:
        """Send the queued messages. Runs in a thread, because sending to a hung worker blocks."""
        with self._pipe:
            while message := self._send_queue.get():
                try:
                    with suppress(OSError):
                        self._pipe.send(message)
                except MemoryError:
                    self._loop.call_soon_threadsafe(
                        self._resolve_response, message[0], OUT_OF_MEMORY_MESSAGE
                    )
                del message
