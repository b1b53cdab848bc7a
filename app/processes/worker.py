"""A worker: the process that runs uvicorn on the loaded models."""

import asyncio
import atexit
import gc
import logging
import socket
import sys
import time
from functools import partial
from multiprocessing.connection import Connection
from types import FrameType
from typing import cast

import uvicorn
import uvloop

from app.api.factory import create_app
from app.errors import ServiceError
from app.processes.channel import INITIAL_MESSAGE_ID, SupervisorChannel
from app.processes.deadline import exit_with_failure, schedule_forced_exit
from app.processes.instructions import follow_instructions
from app.processes.reloading import ReloadSignal, WorkerReloader, coordinate_reloads
from app.serving.service import Service
from app.transport.acceptor import Acceptor
from app.transport.buffers import BufferLimiter
from app.transport.flow_control import ReadScheduler
from app.transport.listener import format_listener_url
from app.transport.protocol import BoundedProtocol

logger = logging.getLogger("mixserve")
LISTEN_BACKLOG = 2048
# Longer than the idle timeout of load balancers, so that they close an idle connection first.
KEEP_ALIVE_SECONDS = 75
# How long a thread that builds a large response can hold the GIL while other threads wait.
GIL_SWITCH_INTERVAL_SECONDS = 0.001


class WorkerServer(uvicorn.Server):
    """A uvicorn server with reloads and a shutdown deadline.

    If it runs the models itself, a supervised worker exits when any of them has failed, and a
    single worker when all have.
    """

    def __init__(
        self,
        config: uvicorn.Config,
        service: Service,
        reload_source: SupervisorChannel | ReloadSignal,
    ):
        super().__init__(config)
        self._service = service
        self._reload_source = reload_source
        self._reloader = WorkerReloader(service)
        self._connections = cast(set[BoundedProtocol], self.server_state.connections)
        self._shutdown_deadline: float | None = None
        self.has_failed = False

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])
        service = self._service
        protocol_factory = partial(
            BoundedProtocol,
            timeout=service.settings.upload_timeout,
            read_scheduler=ReadScheduler(),
            buffer_limiter=BufferLimiter(service.limit_sharer_count),
            config=self.config,
            server_state=self.server_state,
            app_state=self.lifespan.state,
        )
        connection_counter = service.role.counters.open_counter("connections")
        self._acceptors = [
            Acceptor(listener, protocol_factory, self._connections, connection_counter)
            for listener in sockets or []
        ]
        self._monitor_task = asyncio.create_task(self._monitor_connections())
        reload_source = self._reload_source
        self._reload_task = asyncio.create_task(
            self._follow_supervisor(reload_source.pipe)
            if isinstance(reload_source, SupervisorChannel)
            else coordinate_reloads(
                service.settings, reload_source, self._reloader, service.metrics.reloads
            )
        )

    async def _monitor_connections(self) -> None:
        """Once per second, send a heartbeat, publish the models' health and drop slow clients."""
        while True:
            await asyncio.sleep(1)
            if isinstance(self._reload_source, SupervisorChannel):
                self._reload_source.heartbeat_count.value += 1
            self._service.update_model_metrics()
            self._service.admission.evict_for_other_workers()
            for connection in list(self._connections):
                connection.reset_if_slow_reader()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        super().handle_exit(sig, frame)
        self._ensure_shutdown_deadline()

    def _ensure_shutdown_deadline(self) -> float:
        """Return the shutdown deadline. The first call sets it and schedules a forced exit."""
        if self._shutdown_deadline is None:
            timeout = self._service.settings.shutdown_timeout
            self._shutdown_deadline = time.monotonic() + timeout
            schedule_forced_exit(timeout)
        return self._shutdown_deadline

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        remaining_seconds = self._ensure_shutdown_deadline() - time.monotonic()
        asyncio.get_running_loop().call_later(remaining_seconds, self._reset_connections)
        for acceptor in self._acceptors:
            await acceptor.close()
        self._reload_task.cancel()
        await self._reloader.wait_until_idle(remaining_seconds)
        await super().shutdown()
        self._monitor_task.cancel()

    def _reset_connections(self) -> None:
        """End all requests by resetting their connections. Cancelling them would log tracebacks."""
        if self._connections:
            logger.warning(
                "Resetting %d connection(s) after --shutdown-timeout (%g s).",
                len(self._connections),
                self._service.settings.shutdown_timeout,
            )
        for connection in list(self._connections):
            connection.reset_connection()

    async def on_tick(self, counter: int) -> bool:
        if self._service.role.uses_remote_engine:
            # The supervisor restarts the engine, while this worker answers with 503.
            return await super().on_tick(counter)
        if isinstance(self._reload_source, SupervisorChannel):
            try:
                # A worker with a failed model would keep accepting its fraction of the connections.
                self._service.check_health()
            except ServiceError:
                return True
        elif not self._service.has_live_model():
            logger.error(
                "All models have failed; exiting with status 1 so that the service is restarted."
            )
            self.has_failed = True
            return True
        return await super().on_tick(counter)

    async def _follow_supervisor(self, pipe: Connection) -> None:
        await follow_instructions(pipe, self._reloader)
        self.should_exit = True


def run_server(
    service: Service,
    listener: socket.socket,
    reload_source: SupervisorChannel | ReloadSignal,
    loop: asyncio.AbstractEventLoop | None = None,
) -> None:
    """Serve until shutdown. `reload_source` is the supervisor, or this process's SIGHUP handler."""
    settings = service.settings
    config = uvicorn.Config(
        create_app(settings, service),
        lifespan="on",
        ws="none",
        log_config=None,
        access_log=False,
        server_header=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
    )
    config.load()
    # A full garbage collection would otherwise traverse all of torch's objects and stall requests.
    gc.collect()
    gc.freeze()
    # At exit, triton reports its frozen objects as memory leaks.
    atexit.register(gc.unfreeze)
    sys.setswitchinterval(GIL_SWITCH_INTERVAL_SECONDS)
    listener.listen(LISTEN_BACKLOG)
    logger.info("Serving %s at %s", service.describe_models(), format_listener_url(listener))
    if isinstance(reload_source, SupervisorChannel):
        reload_source.pipe.send((INITIAL_MESSAGE_ID, None))
    server = WorkerServer(config, service, reload_source)
    with asyncio.Runner(loop_factory=lambda: loop or uvloop.new_event_loop()) as runner:
        runner.run(server.serve([listener]))
    if server.has_failed:
        exit_with_failure()
