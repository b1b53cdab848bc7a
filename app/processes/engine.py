"""An engine process: owns the models of one GPU, and batches the images of all its workers."""

import asyncio
import gc
import logging
import socket
import sys
import time

from app.errors import ServiceError
from app.processes.channel import INITIAL_MESSAGE_ID, SupervisorChannel
from app.processes.deadline import KILL_GRACE_SECONDS, exit_with_failure
from app.processes.instructions import follow_instructions
from app.processes.reloading import POLL_INTERVAL_SECONDS, WorkerReloader
from app.processes.worker import GIL_SWITCH_INTERVAL_SECONDS
from app.remote.server import EngineServer
from app.serving.service import Service

logger = logging.getLogger("mixserve")


def run_engine(
    service: Service,
    listener: socket.socket,
    channel: SupervisorChannel,
    loop: asyncio.AbstractEventLoop,
) -> None:
    """Serve workers until a model fails or the supervisor exits. Otherwise, it kills the engine."""
    gc.collect()
    gc.freeze()
    sys.setswitchinterval(GIL_SWITCH_INTERVAL_SECONDS)
    server = EngineServer(service.registry, listener)
    logger.info("%s is running %s", service.role.name, service.describe_models())
    channel.pipe.send((INITIAL_MESSAGE_ID, None))
    try:
        loop.run_until_complete(_monitor_models(service, channel))
    except ServiceError:
        logger.error("%s is exiting, because a model has failed", service.role.name)
    else:
        # The workers are draining their requests.
        deadline = time.monotonic() + service.settings.shutdown_timeout + KILL_GRACE_SECONDS
        while server.connections and time.monotonic() < deadline:
            time.sleep(POLL_INTERVAL_SECONDS)
    exit_with_failure()


async def _monitor_models(service: Service, channel: SupervisorChannel) -> None:
    """Send heartbeats until the supervisor exits. Raise `ServiceError` if a model fails."""
    task = asyncio.create_task(follow_instructions(channel.pipe, WorkerReloader(service)))
    while not task.done():
        service.check_health()
        channel.heartbeat_count.value += 1
        await asyncio.sleep(POLL_INTERVAL_SECONDS)
