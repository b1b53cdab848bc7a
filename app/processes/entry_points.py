"""The main functions of the supervisor's child processes."""

import asyncio
import signal
import socket
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

import uvloop

from app.engine.devices import find_gpus
from app.errors import UsageError
from app.processes.channel import INITIAL_MESSAGE_ID, SupervisorChannel
from app.processes.engine import run_engine
from app.processes.worker import run_server
from app.remote.client import RemoteLoader
from app.serving.service import Service
from app.serving.topology import ProcessRole
from app.settings import Settings
from app.telemetry.logs import configure_logging, flush_log
from models.errors import ModelError


def run_role(
    settings: Settings, listener: socket.socket, role: ProcessRole, channel: SupervisorChannel
) -> None:
    """Load the models that the supervisor sends, and serve them on `listener`."""
    # The name that `ps -e` and `top` show, on Linux.
    with suppress(OSError):
        Path("/proc/self/comm").write_text(f"mixserve-{role.name.split()[0].lower()}")
    if not role.is_engine:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    configure_logging(settings.log_format)
    received_files = [channel.pipe.recv()[1]]
    loop: asyncio.AbstractEventLoop = uvloop.new_event_loop()
    loader = RemoteLoader(role, loop) if role.uses_remote_engine else None
    try:
        # pop() drops this frame's reference, so the file contents are freed once the models load.
        service = Service(settings, received_files.pop(), role, loader)
    except (ModelError, UsageError) as error:
        channel.pipe.send((INITIAL_MESSAGE_ID, str(error)))
    else:
        (run_engine if role.is_engine else run_server)(service, listener, channel, loop)
    finally:
        # A forked process exits without running `atexit` handlers.
        flush_log()


def send_gpu_count(pipe: Connection) -> None:
    pipe.send(len(find_gpus().usable))
