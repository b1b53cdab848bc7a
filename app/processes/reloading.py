"""Reloading on SIGHUP as a two-phase commit: workers switch only if all of them have loaded.

The supervisor is the coordinator and the workers are the participants. A single worker is its own
coordinator.
"""

import asyncio
import logging
import signal
from typing import TYPE_CHECKING, Protocol

from app.errors import UsageError
from app.processes.threads import run_in_daemon_thread
from app.serving.service_files import ServiceFiles, read_service_files
from app.settings import Settings
from models.errors import OUT_OF_MEMORY_MESSAGE, ModelError, get_first_line, is_out_of_memory

if TYPE_CHECKING:
    from app.serving.service import LoadedModels, Service
    from app.telemetry.supervisor_metrics import SupervisorMetrics

logger = logging.getLogger("mixserve")
POLL_INTERVAL_SECONDS = 0.1
# How long to wait for workers to free the prepared models before reporting a failed reload.
ABORT_TIMEOUT_SECONDS = 2


class ReloadSignal:
    """Handles SIGHUP, which would otherwise terminate the process, by setting a pending flag."""

    def __init__(self) -> None:
        self._is_pending = False
        signal.signal(signal.SIGHUP, self._handle_signal)

    def _handle_signal(self, *_: object) -> None:
        self._is_pending = True

    async def wait_for_signal(self) -> None:
        """Wait until a SIGHUP is pending, then clear the flag."""
        while not self._is_pending:
            await asyncio.sleep(POLL_INTERVAL_SECONDS)
        self._is_pending = False


class ReloadParticipant(Protocol):
    async def prepare_reload(self, files: ServiceFiles) -> None:
        """Load the models that changed, without serving them. Raise on failure."""

    async def commit_or_abort(self, should_commit: bool) -> None:
        """Serve the prepared models if `should_commit` is true, otherwise discard them."""


async def coordinate_reloads(
    settings: Settings,
    reload_signal: ReloadSignal,
    participant: ReloadParticipant,
    metrics: "SupervisorMetrics",
) -> None:
    """Run one reload per SIGHUP, until cancelled."""
    while True:
        await reload_signal.wait_for_signal()
        error_message = await _run_prepare_phase(settings, participant)
        commit_task = asyncio.create_task(participant.commit_or_abort(not error_message))
        timeout = ABORT_TIMEOUT_SECONDS if error_message else settings.reload_timeout
        done, _ = await asyncio.wait([commit_task], timeout=timeout)
        is_complete = bool(done) and not commit_task.exception()
        metrics.record_reload(is_complete and not error_message)
        if error_message:
            logger.error("The reload failed, and nothing has changed: %s", error_message)
        elif not is_complete:
            logger.error(
                "The reload failed: not every worker committed within --reload-timeout (%g s).",
                timeout,
                exc_info=commit_task.exception() if done else None,
            )
        else:
            logger.info("Reloaded")


async def _run_prepare_phase(settings: Settings, participant: ReloadParticipant) -> str | None:
    """Read the files and load them in every worker. Return an error message, or None on success."""
    step = "Reading the files"
    try:
        async with asyncio.timeout(settings.reload_timeout) as deadline:
            files = await run_in_daemon_thread(read_service_files, settings)
            step = "Loading the models"
            await participant.prepare_reload(files)
    except Exception as error:
        if deadline.expired():
            return f"{step} exceeded --reload-timeout ({settings.reload_timeout:g} s)."
        return format_reload_error(error)
    return None


class WorkerReloader:
    """The reload participant that runs in a worker."""

    def __init__(self, service: "Service") -> None:
        self._service = service
        # A thread cannot be cancelled, so this future can outlive an aborted reload.
        self._load_future: asyncio.Future[LoadedModels] | None = None
        self._finish_task: asyncio.Task[None] | None = None

    async def prepare_reload(self, files: ServiceFiles) -> None:
        if self._finish_task and not self._finish_task.done():
            # Every concurrent reload would hold another copy of the models in memory.
            raise UsageError("An earlier reload is still running; retry later, or restart.")
        self._load_future = run_in_daemon_thread(self._service.prepare_models, files)
        await asyncio.shield(self._load_future)

    async def commit_or_abort(self, should_commit: bool) -> None:
        load_future = self._load_future
        if load_future:
            self._load_future = None
            self._finish_task = asyncio.create_task(self._finish_reload(load_future, should_commit))
            await asyncio.shield(self._finish_task)

    async def wait_until_idle(self, timeout: float) -> None:
        """Wait for the reload thread, which would abort the process if still running at exit."""
        pending_future = self._load_future or self._finish_task
        if pending_future:
            await asyncio.wait([pending_future], timeout=timeout)

    async def _finish_reload(
        self, load_future: "asyncio.Future[LoadedModels]", should_commit: bool
    ) -> None:
        await asyncio.wait([load_future])
        if load_future.exception():
            return
        service = self._service
        previous_versions = {
            name: classifier.metadata.version
            for name, classifier in service.registry.get_classifiers().items()
        }
        await run_in_daemon_thread(
            service.commit_models if should_commit else service.discard_models, load_future.result()
        )
        for name, classifier in service.registry.get_classifiers().items():
            version = classifier.metadata.version
            if previous_versions.get(name) != version:
                logger.info("Now running %s, version %s", classifier.describe_model(), version)


def format_reload_error(error: Exception) -> str:
    """Return a one-line message for a reload failure. Log the traceback if it is unexpected."""
    if isinstance(error, ModelError | UsageError):
        return str(error)
    if is_out_of_memory(error):
        return OUT_OF_MEMORY_MESSAGE
    logger.error("Unexpected error during reload", exc_info=error)
    return f"{type(error).__name__}: {get_first_line(error)}"
