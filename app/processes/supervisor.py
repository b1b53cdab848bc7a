"""The supervisor: starts workers and engines, restarts any that fails, and coordinates reloads.

Each of these runs as a separate asyncio task, so that none blocks another.
"""

import asyncio
import logging
import os
import signal
import socket
import time
from typing import TYPE_CHECKING

from app.errors import UsageError
from app.processes import fork_server
from app.processes.deadline import KILL_GRACE_SECONDS
from app.processes.reloading import POLL_INTERVAL_SECONDS, ReloadSignal, coordinate_reloads
from app.processes.worker_process import WorkerProcess
from app.serving.service_files import ServiceFiles
from app.serving.topology import ProcessRole, choose_topology
from app.settings import Settings

if TYPE_CHECKING:
    from app.telemetry.supervisor_metrics import SupervisorMetrics

logger = logging.getLogger("mixserve")
RETRY_SECONDS = 5
# The supervisor exits once the last engine has failed to restart this many times in a row.
MAX_ENGINE_START_FAILURES = 3
HEARTBEAT_TIMEOUT_SECONDS = 60
# After SIGKILL, a process outlives this timeout only if it is blocked in the kernel.
KILL_TIMEOUT_SECONDS = 1


class Supervisor:
    def __init__(
        self,
        settings: Settings,
        files: ServiceFiles,
        listener: socket.socket,
        reload_signal: ReloadSignal,
    ) -> None:
        self._settings = settings
        self._reload_signal = reload_signal
        self._listener = listener
        # Every process receives this snapshot, even if the files on disk have changed since.
        self._files = files
        self._workers: dict[ProcessRole, WorkerProcess] = {}
        # During a reload: the files that await commit, and the processes that received them.
        self._pending_files = self._files
        self._participants: list[WorkerProcess] = []

    def run_workers(self) -> None:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        directory = fork_server.create_runtime_directory()
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = str(directory)
        gpu_count = fork_server.count_gpus(self._files)
        topology = choose_topology(self._settings, self._files, gpu_count)
        listeners = {}
        for index in range(topology.engine_count):
            role = ProcessRole(index, True, topology, directory)
            # The socket outlives an engine, so a worker's connection waits for its replacement.
            listeners[role] = socket.create_server(role.engine_address, family=socket.AF_UNIX)
        for index in range(topology.worker_count):
            listeners[ProcessRole(index, False, topology, directory)] = self._listener
        asyncio.run(self._supervise_workers(listeners))

    async def _supervise_workers(self, listeners: dict[ProcessRole, socket.socket]) -> None:
        # prometheus_client reads PROMETHEUS_MULTIPROC_DIR at import time.
        from app.telemetry.supervisor_metrics import SupervisorMetrics

        metrics = SupervisorMetrics()
        stop_event = asyncio.Event()
        for signal_number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(signal_number, stop_event.set)
        coroutines = [self._run_worker_loop(*item, metrics) for item in listeners.items()]
        coroutines.append(coordinate_reloads(self._settings, self._reload_signal, self, metrics))
        tasks = [asyncio.create_task(coroutine) for coroutine in (*coroutines, stop_event.wait())]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            await asyncio.gather(*done)
        finally:
            for task in tasks:
                task.cancel()
            self._listener.close()
            self._stop_processes(
                self._get_processes(is_engine=False), self._settings.shutdown_timeout
            )
            # The engines run until their workers have drained.
            self._stop_processes(self._get_processes(is_engine=True), 0)

    async def prepare_reload(self, files: ServiceFiles) -> None:
        """Wait until no process is starting, then load `files` in the engines and the workers."""
        while not all(worker.is_serving for worker in self._workers.values()):
            await asyncio.sleep(POLL_INTERVAL_SECONDS)
        self._pending_files = files
        for group in (self._get_processes(is_engine=True), self._get_processes(is_engine=False)):
            self._participants += group
            error_messages = await asyncio.gather(
                *(worker.send_instruction(files) for worker in group)
            )
            for error_message in error_messages:
                if error_message:
                    raise UsageError(error_message)

    async def commit_or_abort(self, should_commit: bool) -> None:
        participants = self._participants
        self._participants = []
        if should_commit:
            self._files = self._pending_files
            # A process that started after the prepare phase has the old models and API keys.
            for worker in {*self._workers.values()} - {*participants}:
                worker.stop()
        self._pending_files = self._files
        await asyncio.gather(*(worker.send_instruction(should_commit) for worker in participants))

    def _get_processes(self, is_engine: bool) -> list[WorkerProcess]:
        return [worker for role, worker in self._workers.items() if role.is_engine == is_engine]

    async def _run_worker_loop(
        self, role: ProcessRole, listener: socket.socket, metrics: "SupervisorMetrics"
    ) -> None:
        """Start the process for `role`, and restart it whenever it exits.

        Raise `UsageError` if it fails to start and has never served, or none of its kind serves.
        """
        has_served = False
        failure_count = 0
        while True:
            files = self._files
            worker = WorkerProcess(self._settings, listener, role)
            self._workers[role] = worker
            error_message = await self._initialize_worker(worker)
            is_outdated = files is not self._files
            del files
            failure_count = failure_count + 1 if error_message else 0
            if not error_message:
                has_served = True
                worker.is_serving = True
                await self._monitor_worker(worker)
            await self._remove_worker(worker)
            can_retry = any(other.is_serving for other in self._get_processes(role.is_engine))
            if role.is_engine:
                metrics.engine_restarts.inc()
                can_retry |= failure_count < MAX_ENGINE_START_FAILURES
            if not error_message or is_outdated:
                exit_status = worker.process.exitcode
                logger.error("%s exited with status %s; replacing it", role.name, exit_status)
            elif has_served and can_retry:
                logger.error(
                    "%s could not be replaced; retrying in %d s: %s",
                    role.name,
                    RETRY_SECONDS,
                    error_message,
                )
                await asyncio.sleep(RETRY_SECONDS)
            else:
                raise UsageError(error_message)

    async def _initialize_worker(self, worker: WorkerProcess) -> str | None:
        """Load the models in a new process. Return an error message, or None once it serves."""
        timeout = self._settings.reload_timeout
        try:
            return await asyncio.wait_for(worker.send_instruction(self._files), timeout)
        except TimeoutError:
            return f"{worker.role.name} did not start within --reload-timeout ({timeout:g} s)."

    async def _monitor_worker(self, worker: WorkerProcess) -> None:
        """Return once the worker has exited or its heartbeat has timed out."""
        timeout = min(HEARTBEAT_TIMEOUT_SECONDS, self._settings.reload_timeout + RETRY_SECONDS)
        heartbeat_count = 0
        # Summed from poll intervals, not read from a clock, to exclude a paused container's time.
        stalled_seconds = 0.0
        while worker.process.is_alive():
            await asyncio.sleep(POLL_INTERVAL_SECONDS)
            is_stalled = worker.heartbeat_count.value == heartbeat_count
            stalled_seconds = stalled_seconds + POLL_INTERVAL_SECONDS if is_stalled else 0
            heartbeat_count = worker.heartbeat_count.value
            if stalled_seconds > timeout:
                logger.error(
                    "%s sent no heartbeat for %.0f s; killing it", worker.role.name, stalled_seconds
                )
                return

    async def _remove_worker(self, worker: WorkerProcess) -> None:
        from prometheus_client.multiprocess import mark_process_dead

        worker.is_serving = False
        worker.process.kill()
        worker.close()
        deadline = time.monotonic() + KILL_TIMEOUT_SECONDS
        while worker.process.is_alive() and time.monotonic() < deadline:
            await asyncio.sleep(POLL_INTERVAL_SECONDS / 10)
        del self._workers[worker.role]
        worker.role.counters.reset_counters()
        mark_process_dead(worker.process.pid)  # type: ignore[no-untyped-call]

    def _stop_processes(self, workers: list[WorkerProcess], timeout: float) -> None:
        for worker in workers:
            worker.stop()
        deadline = time.monotonic() + timeout + KILL_GRACE_SECONDS
        for worker in workers:
            worker.process.join(max(0, deadline - time.monotonic()))
            if worker.process.is_alive():
                logger.error(
                    "%s did not stop after --shutdown-timeout (%g s); killing it",
                    worker.role.name,
                    timeout,
                )
                worker.process.kill()
                worker.process.join(KILL_TIMEOUT_SECONDS)
