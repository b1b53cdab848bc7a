"""The ONNX Runtime CPU backend for a torch model's exported graph."""

from collections.abc import Collection

import numpy as np
from torch import nn

from app.cache import CacheEntry
from app.engine.backend_config import BackendConfig
from app.engine.graphs.cache import get_exported_graph
from app.engine.runner import Crops, PendingOutputs, Runners
from models.errors import ModelError
from models.onnx_graph import open_session


class OnnxRunner:
    is_asynchronous = False

    def __init__(self, graph: CacheEntry, max_batch: int, thread_count: int) -> None:
        self.max_batch = max_batch
        self._session = open_session(graph, thread_count)

    def start_batch(self, crops: Crops, extra_outputs: Collection[str] = ()) -> PendingOutputs:
        output_names = ["logits", *extra_outputs]
        values = self._session.run(output_names, {"pixels": np.array(crops)})
        return lambda: dict(zip(output_names, values, strict=True))


def build_runners(config: BackendConfig) -> Runners:
    metadata = config.model.metadata
    if (
        config.precision == "int8"
        and not config.options.calibration_images
        and _is_convolutional(config)
    ):
        raise ModelError(
            "--precision int8 requires calibration images for the convolutional model "
            f"{metadata.name}; pass a few dozen representative ones with --calibration DIRECTORY."
        )
    graph = get_exported_graph(config)
    thread_count = config.options.threads
    # Dynamic quantization uses one input scale per call, so one image would affect another's
    # prediction.
    max_batch = 1 if config.precision == "int8" else config.cpu_batch_size
    throughput_runner = OnnxRunner(graph, max_batch, 1)
    if config.is_tiny_model:
        return Runners(throughput_runner, max(1, thread_count // 2))
    latency_runner = throughput_runner
    if thread_count > 1:
        latency_runner = OnnxRunner(graph, max_batch, thread_count)
    return Runners(latency_runner, thread_count, throughput_runner)


def _is_convolutional(config: BackendConfig) -> bool:
    """Return whether convolutions account for over half of the model's multiply-adds."""
    metadata = config.model.metadata
    modules = dict(config.network.module.named_modules())
    convolution_multiply_adds = sum(
        layer.multiply_adds
        for layer in metadata.layers
        if isinstance(modules.get(layer.name), nn.Conv2d)
    )
    return 2 * convolution_multiply_adds > metadata.multiply_adds
