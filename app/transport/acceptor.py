"""The accept loop, used instead of libuv's.

libuv accepts one connection per event loop iteration, so under load a health probe would wait one
iteration for every client ahead of it. It also silently drops clients when file descriptors are
exhausted.
"""

import asyncio
import logging
import select
import socket
import time
from collections.abc import Callable, Sized

from app.scheduling.counters import SharedCounter
from app.transport.file_descriptors import compute_max_connections

logger = logging.getLogger("mixserve")
ACCEPTS_PER_SECOND = 4000
MAX_BACKLOG_SECONDS = 0.1
DEFER_SECONDS = 0.002
RETRY_SECONDS = 0.1
WARNING_INTERVAL_SECONDS = 60


class Acceptor:
    def __init__(
        self,
        listener: socket.socket,
        protocol_factory: Callable[[], asyncio.Protocol],
        connections: Sized,
        connection_counter: SharedCounter,
    ) -> None:
        self._listener = listener
        self._protocol_factory = protocol_factory
        self._connections = connections
        self._connection_counter = connection_counter
        self._loop = asyncio.get_running_loop()
        self._max_connections = compute_max_connections()
        self._connect_tasks: set[asyncio.Task[None]] = set()
        self._poller = select.poll()
        self._poller.register(listener, select.POLLIN)
        # Since when every accept round has left connections in the listen backlog.
        self._backlog_since: float | None = None
        self._retry_timer: asyncio.TimerHandle | None = None
        self._next_warning_time = 0.0
        listener.setblocking(False)
        self._start_accepting()

    async def close(self) -> None:
        if self._retry_timer:
            self._retry_timer.cancel()
        self._loop.remove_reader(self._listener.fileno())
        self._listener.close()
        await asyncio.gather(*self._connect_tasks)

    def _start_accepting(self) -> None:
        self._loop.add_reader(self._listener.fileno(), self._accept_or_defer)

    def _accept_or_defer(self) -> None:
        """Give workers with fewer connections a head start. A connection stays with its worker."""
        self._publish_connection_count()
        if not self._connection_counter.is_above_average():
            self._accept_connections()
            return
        self._suspend_accepting(DEFER_SECONDS, self._accept_connections)

    def _suspend_accepting(self, seconds: float, on_resume: Callable[[], None]) -> None:
        def resume_accepting() -> None:
            self._start_accepting()
            on_resume()

        self._loop.remove_reader(self._listener.fileno())
        self._retry_timer = self._loop.call_later(seconds, resume_accepting)

    def _count_connections(self) -> int:
        return len(self._connections) + len(self._connect_tasks)

    def _publish_connection_count(self) -> None:
        self._connection_counter.set_local_value(self._count_connections())

    def _accept_connections(self) -> None:
        # Accept one connection per round, so that a burst is distributed across the workers. Drain
        # a backlog that persists.
        backlog_since = self._backlog_since or time.monotonic()
        overdue_seconds = max(0, time.monotonic() - backlog_since - MAX_BACKLOG_SECONDS)
        self._backlog_since = None
        for _ in range(1 + int(overdue_seconds * ACCEPTS_PER_SECOND)):
            if self._count_connections() >= self._max_connections:
                self._pause_accepting(
                    f"the limit on open files allows {self._max_connections} connections"
                )
                return
            try:
                client_socket, _ = self._listener.accept()
            except BlockingIOError:
                return
            except ConnectionError:
                continue
            except OSError as error:
                self._pause_accepting(str(error.strerror))
                return
            task = self._loop.create_task(self._open_connection(client_socket))
            self._connect_tasks.add(task)
            task.add_done_callback(self._connect_tasks.discard)
            self._publish_connection_count()
        if self._poller.poll(0):
            self._backlog_since = backlog_since
            # Without this round, `_backlog_since` goes stale if another worker drains the backlog.
            self._suspend_accepting(0, self._accept_or_defer)

    async def _open_connection(self, client_socket: socket.socket) -> None:
        try:
            await self._loop.connect_accepted_socket(self._protocol_factory, client_socket)
        except OSError:
            client_socket.close()

    def _pause_accepting(self, reason: str) -> None:
        self._suspend_accepting(RETRY_SECONDS, self._accept_or_defer)
        if time.monotonic() >= self._next_warning_time:
            self._next_warning_time = time.monotonic() + WARNING_INTERVAL_SECONDS
            logger.warning("Paused accepting connections (%s); raise `ulimit -Hn`.", reason)
