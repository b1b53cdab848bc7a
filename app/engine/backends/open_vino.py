"""The OpenVINO CPU backend for a torch model's exported graph, in bf16 or fp32."""

import os
import sys
import threading
from collections.abc import Collection
from functools import cache
from typing import Any

import numpy as np

from app.engine.backend_config import BackendConfig
from app.engine.graphs.cache import get_exported_graph
from app.engine.runner import BackendUnavailableError, Crops, PendingOutputs, Runners

ELEMENT_TYPES = {"fp32": "f32", "bf16": "bf16"}


class OpenVinoRunner:
    """Serves `stream_count` concurrent callers, which share weights and `thread_count` threads."""

    is_asynchronous = False

    def __init__(
        self, model: Any, config: BackendConfig, stream_count: int, thread_count: int
    ) -> None:
        self.max_batch = config.cpu_batch_size
        properties = {
            # By default, OpenVINO uses bf16 on any CPU that supports it.
            "INFERENCE_PRECISION_HINT": ELEMENT_TYPES[config.precision],
            "NUM_STREAMS": stream_count,
            "INFERENCE_NUM_THREADS": thread_count,
            # The cores are shared with the decoders and other workers.
            "ENABLE_CPU_PINNING": False,
            "ENABLE_HYPER_THREADING": True,
        }
        self._compiled_model = get_core().compile_model(model, "CPU", properties)
        self._thread_local = threading.local()

    def start_batch(self, crops: Crops, extra_outputs: Collection[str] = ()) -> PendingOutputs:
        if not hasattr(self._thread_local, "request"):
            self._thread_local.request = self._compiled_model.create_infer_request()
        request = self._thread_local.request
        shared_outputs = request.infer(np.array(crops), share_inputs=True, share_outputs=True)
        outputs = {name: shared_outputs[name].copy() for name in ("logits", *extra_outputs)}
        return lambda: outputs


def build_runners(config: BackendConfig) -> Runners:
    core = get_core()
    thread_count = config.options.threads
    is_bf16 = config.precision == "bf16"
    if is_bf16 and "BF16" not in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
        raise BackendUnavailableError("this CPU does not support bf16")
    model = core.read_model(get_exported_graph(config))
    # A static shape is faster.
    model.reshape([1 if config.cpu_batch_size == 1 else -1, *config.network.crop_shape])
    if config.is_tiny_model:
        stream_count = max(1, thread_count // 2)
        return Runners(OpenVinoRunner(model, config, stream_count, stream_count), stream_count)
    throughput_runner = OpenVinoRunner(model, config, thread_count, thread_count)
    latency_runner = throughput_runner
    if thread_count > 1:
        latency_runner = OpenVinoRunner(model, config, 1, thread_count)
    return Runners(latency_runner, thread_count, throughput_runner)


@cache
def get_core() -> Any:
    # Importing OpenVINO's model converter would start its telemetry. Inference requires neither.
    for module_name in ("openvino.tools.ovc", "openvino_telemetry"):
        sys.modules.setdefault(module_name, None)  # type: ignore[arg-type]
    # Its kernels follow oneDNN's ISA limit. Unless OpenVINO has the same limit, bf16 crashes.
    if max_isa := os.getenv("ONEDNN_MAX_CPU_ISA") or os.getenv("DNNL_MAX_CPU_ISA"):
        os.environ.setdefault("OV_CPU_MAX_ISA", max_isa)
    try:
        import openvino
    except ImportError as error:
        raise BackendUnavailableError("OpenVINO is not installed") from error
    return openvino.Core()
