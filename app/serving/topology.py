"""The number of worker and engine processes, and each process's position among them."""

from dataclasses import dataclass
from pathlib import Path

from app.hardware import count_available_cores, get_memory_limit, is_nvidia_gpu_present
from app.scheduling.counters import CounterStore
from app.serving.service_files import ServiceFiles
from app.settings import MIB, Settings

# An engine needs a small fraction of a core per worker, so it gets a core only on a large host.
CORES_PER_ENGINE_CORE = 8
# Host memory, excluding the weights. An engine's is mostly the CUDA libraries.
WORKER_BYTES = 250 * MIB
ENGINE_BYTES = 1536 * MIB
# The decode and connection buffer budgets, and the pages that all processes share.
SHARED_BYTES = 2048 * MIB


@dataclass(frozen=True)
class Topology:
    # The processes that handle HTTP.
    worker_count: int = 1
    # The processes that own the models, one per GPU. If 0, every worker has its own models.
    engine_count: int = 0


@dataclass(frozen=True)
class ProcessRole:
    """The position of a worker or an engine in `topology`."""

    index: int = 0
    is_engine: bool = False
    topology: Topology = Topology()
    # Holds the sockets and memory-mapped files that the processes of one supervisor share.
    runtime_directory: Path | None = None

    @property
    def name(self) -> str:
        return f"{'Engine' if self.is_engine else 'Worker'} {self.index}"

    @property
    def uses_remote_engine(self) -> bool:
        return bool(self.topology.engine_count) and not self.is_engine

    @property
    def engine_address(self) -> str:
        """The path of this engine's Unix socket, or that of this worker's engine."""
        assert self.runtime_directory
        return str(self.runtime_directory / f"engine-{self.index % self.topology.engine_count}")

    @property
    def counters(self) -> CounterStore:
        """The counters that the workers share. An engine's are private."""
        if self.is_engine:
            return CounterStore()
        return CounterStore(self.runtime_directory, self.index, self.topology.worker_count)


def may_use_gpu(files: ServiceFiles) -> bool:
    """Return whether any model could run on a GPU, without importing torch."""
    devices = {snapshot.settings.device for snapshot in files.models.values()} - {"cpu"}
    return bool(devices - {"auto"}) or (bool(devices) and is_nvidia_gpu_present())


def needs_supervisor(settings: Settings, files: ServiceFiles) -> bool:
    """Return whether there may be more than one process. Counting the GPUs already takes one."""
    return choose_topology(settings, files, int(may_use_gpu(files))) != Topology()


def choose_topology(settings: Settings, files: ServiceFiles, gpu_count: int) -> Topology:
    """Resolve `--workers` for a host with `gpu_count` usable GPUs."""
    devices = {snapshot.settings.device for snapshot in files.models.values()}
    # Models that name their GPUs all run in one engine.
    engine_count = gpu_count if devices & {"auto", "cuda"} else min(gpu_count, 1)
    if settings.workers == 1:
        return Topology()
    if settings.workers != "auto":
        return Topology(settings.workers, min(engine_count, settings.workers))
    if not engine_count:
        return Topology()
    core_count = count_available_cores()
    core_count -= min(engine_count, core_count // CORES_PER_ENGINE_CORE)
    weight_bytes = files.count_weight_bytes()
    # The supervisor keeps one copy of the weights, and an engine has two while it loads them.
    reserved_bytes = SHARED_BYTES + settings.max_pending_mib * MIB + weight_bytes
    reserved_bytes += engine_count * (ENGINE_BYTES + 2 * weight_bytes)
    max_worker_count = (get_memory_limit() - reserved_bytes) // WORKER_BYTES
    worker_count = max(1, min(core_count // (settings.threads or 1), max_worker_count))
    return Topology(worker_count, min(engine_count, worker_count))
