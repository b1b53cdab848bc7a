"""The configuration from which a backend builds its runners."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from app.engine.runner import Crops
from models.model import Model
from models.network import Network

# The amount of computation that amortizes the overhead of one call into a runtime.
MIN_MULTIPLY_ADDS_PER_CALL = 3 * 10**8


@dataclass(frozen=True)
class EngineOptions:
    """The user's settings for running a model."""

    # `cpu` or `cuda:N`.
    device: str
    cache_dir: Path
    # Whether to fall back to the CPU if the model cannot run on `device`.
    allow_cpu_fallback: bool = True
    precision: str = "auto"
    # The name of the only backend to try, or `auto`.
    backend: str = "auto"
    max_batch: int | None = None
    threads: int = 1
    # Representative images for int8 calibration.
    calibration_images: Crops = ()


@dataclass(frozen=True)
class BackendConfig:
    model: Model
    options: EngineOptions
    precision: str
    max_batch: int
    # Returns the fp32 network on the device. Memoized, so the weights are copied only once.
    get_reference_network: Callable[[], Network]
    # By cache key. Shared by all candidates, so an unwritable cache causes no repeated export.
    exported_graphs: dict[str, Path | bytes] = field(default_factory=dict)

    @property
    def efficient_batch_size(self) -> int:
        """The batch size that amortizes the overhead of a call into a runtime."""
        multiply_adds = max(self.model.metadata.multiply_adds, 1)
        return max(1, MIN_MULTIPLY_ADDS_PER_CALL // multiply_adds)

    @property
    def cpu_batch_size(self) -> int:
        return min(self.max_batch, self.efficient_batch_size)

    @property
    def is_tiny_model(self) -> bool:
        """Whether the model is too small to benefit from intra-op parallelism.

        Decoding then needs half of the cores.
        """
        return self.efficient_batch_size > 1

    @property
    def network(self) -> Network:
        assert isinstance(self.model.network, Network)
        return self.model.network
