"""A CPU fake of CUDA graphs that reproduces how a replay overwrites pooled output memory."""

import torch

from app.engine.backends.cuda import capture
from app.engine.backends.cuda.buckets import BucketRunner
from app.engine.backends.cuda.optimization import optimize_for_gpu


def build_graph_runner(model, device, precision="fp32", max_batch=12):
    network = optimize_for_gpu(model.network).copy_to_device(device, precision)
    if device == "cpu":
        return BucketRunner(network, max_batch, EagerGraphs())
    return capture.build_bucket_runner(network, max_batch)


class EagerGraphs:
    def __init__(self):
        self.replayed_batch_sizes = []
        self._static_outputs = []

    def allocate_host_buffer(self, shape, dtype):
        return torch.empty(tuple(shape), dtype=dtype)

    def capture_graph(self, forward):
        outputs = forward()
        self._static_outputs.append(outputs)

        def replay_graph():
            # CUDA graphs share a memory pool, so a replay may overwrite every graph's outputs.
            for graph_outputs in self._static_outputs:
                for tensor in graph_outputs:
                    tensor.fill_(-1)
            for static_output, new_output in zip(outputs, forward(), strict=True):
                static_output.copy_(new_output)
            self.replayed_batch_sizes.append(len(outputs[0]))
            return outputs

        return replay_graph

    def record_event(self):
        return lambda: None
