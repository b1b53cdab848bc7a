import argparse
import logging
from contextlib import ExitStack

from app.cli.flags import add_flags, read_flags
from app.errors import UsageError
from app.processes.fork_server import create_runtime_directory
from app.processes.reloading import ReloadSignal
from app.serving.service_files import read_service_files
from app.serving.topology import needs_supervisor
from app.settings import Settings
from app.telemetry.logs import configure_logging, flush_log
from app.transport.file_descriptors import raise_open_file_limit
from app.transport.listener import bind_socket

logger = logging.getLogger("mixserve")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(
        parser, Settings, "settings (also environment variables: --api-key is MIXSERVE_API_KEY)"
    )


def run_command(arguments: argparse.Namespace) -> int:
    settings = read_flags(arguments, Settings)
    if settings.config and "model" in arguments:
        raise UsageError("--config lists the models, so it conflicts with --model; omit --model.")
    reload_signal = ReloadSignal()
    configure_logging(settings.log_format)
    raise_open_file_limit()
    with bind_socket(settings.host, settings.port) as listener, ExitStack() as stack:
        # Flush the log before `main` prints any final error message.
        stack.callback(flush_log)
        # pop() drops this frame's reference, so that replaced or loaded files can be freed.
        files = [read_service_files(settings)]
        if needs_supervisor(settings, files[0]) and _can_run_supervisor(settings):
            from app.processes.supervisor import Supervisor

            Supervisor(settings, files.pop(), listener, reload_signal).run_workers()
        else:
            from app.processes.worker import run_server
            from app.serving.service import Service

            run_server(Service(settings, files.pop()), listener, reload_signal)
    return 0


def _can_run_supervisor(settings: Settings) -> bool:
    """Return False if `--workers auto` must fall back to one process."""
    try:
        create_runtime_directory()
    except OSError as error:
        if settings.workers != "auto":
            raise
        logger.warning("Using one process, since no temporary directory is writable: %s", error)
        return False
    return True
