"""The shutdown deadline: forces the process to exit even if a hung thread would keep it alive."""

import faulthandler
import logging
import os
import threading

from app.telemetry.logs import flush_log

logger = logging.getLogger("mixserve")
# The escalation steps, in seconds after `shutdown_timeout`. First, exit without joining threads.
THREAD_GRACE_SECONDS = 1.5
# Then exit without flushing the log.
LOG_GRACE_SECONDS = 3
# Finally, the supervisor kills the worker.
KILL_GRACE_SECONDS = 4


def schedule_forced_exit(timeout: float) -> None:
    timer = threading.Timer(timeout + THREAD_GRACE_SECONDS, _force_exit)
    timer.daemon = True
    timer.start()
    # faulthandler's watchdog needs no GIL and, unlike SIGALRM, also ends PID 1 in a container.
    null_descriptor = os.open(os.devnull, os.O_WRONLY)
    faulthandler.dump_traceback_later(timeout + LOG_GRACE_SECONDS, exit=True, file=null_descriptor)


def exit_with_failure() -> None:
    """Exit with status 1, skipping the finalization that a hung native thread could block."""
    flush_log()
    os._exit(1)


def _force_exit() -> None:
    logger.error("Forcing exit: work is still running after --shutdown-timeout.")
    exit_with_failure()
