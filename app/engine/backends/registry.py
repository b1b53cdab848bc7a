"""The backend registry. Imports are lazy, since some take seconds or are not installed."""

from dataclasses import dataclass
from importlib import import_module

from app.engine.backend_config import BackendConfig
from app.engine.runner import Runners

# The precision that `/model-info` reports for a user-supplied ONNX file.
SAVED_PRECISION = "as saved"


@dataclass(frozen=True)
class Backend:
    # As reported by `/model-info`.
    name: str
    # Relative to this package. The module defines `build_runners(config) -> Runners`.
    module: str
    devices: tuple[str, ...]
    precisions: tuple[str, ...]
    # Whether it is selected only if a benchmark shows that it is faster than the baseline.
    requires_speedup: bool = False

    def build_runners(self, config: BackendConfig) -> Runners:
        runners: Runners = import_module(f"{__package__}.{self.module}").build_runners(config)
        return runners


Candidate = tuple[Backend, BackendConfig]

# In order of preference.
BACKENDS = (
    Backend("cuda-graph", "cuda.capture", ("cuda",), ("fp16", "bf16", "fp32")),
    Backend("onnxruntime", "onnx_runtime", ("cpu",), ("fp32", "int8")),
    Backend("openvino", "open_vino", ("cpu",), ("bf16", "fp32"), requires_speedup=True),
    Backend("onnxruntime", "onnx_file", ("cpu", "cuda"), (SAVED_PRECISION,)),
    Backend("torch", "torch_eager", ("cpu", "cuda"), ("fp16", "bf16", "fp32")),
)
