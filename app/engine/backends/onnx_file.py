"""The backend for a user-supplied ONNX file, which runs unmodified."""

from collections.abc import Collection

from app.engine.backend_config import BackendConfig
from app.engine.runner import BackendUnavailableError, Crops, PendingOutputs, Runners
from models.onnx_graph import CUDA_PROVIDER, OnnxGraph, onnxruntime, open_session

NO_CUDA_MESSAGE = "ONNX Runtime has no working CUDA provider; replace it with onnxruntime-gpu[cuda]"


class OnnxFileRunner:
    is_asynchronous = False

    def __init__(self, graph: OnnxGraph, max_batch: int, thread_count: int, device: str) -> None:
        self.max_batch = (
            graph.fixed_batch_size
            if graph.fixed_batch_size and graph.fixed_batch_size > 1
            else max_batch
        )
        if device != "cpu" and CUDA_PROVIDER not in onnxruntime.get_available_providers():
            raise BackendUnavailableError(NO_CUDA_MESSAGE)
        self._session = open_session(graph.content, thread_count, device, graph.files)
        # ONNX Runtime silently skips a provider that fails to initialize.
        if device != "cpu" and CUDA_PROVIDER not in self._session.get_providers():
            raise BackendUnavailableError(NO_CUDA_MESSAGE)
        self._graph = graph

    def start_batch(self, crops: Crops, extra_outputs: Collection[str] = ()) -> PendingOutputs:
        outputs = self._graph.compute_outputs(self._session, crops)
        return lambda: outputs


def build_runners(config: BackendConfig) -> Runners:
    graph = config.model.network
    options = config.options
    assert isinstance(graph, OnnxGraph)
    return Runners(OnnxFileRunner(graph, config.max_batch, options.threads, options.device))
