"""The eager torch backend: the parity reference and the fallback for the optimized backends."""

from collections.abc import Collection

import numpy as np
import torch

from app.engine.backend_config import BackendConfig
from app.engine.backends.cuda.memory import compute_max_batch_size, set_current_device
from app.engine.backends.cuda.optimization import optimize_for_gpu
from app.engine.runner import Crops, PendingOutputs, Runners
from models.network import Network


class TorchRunner:
    is_asynchronous = False

    def __init__(self, network: Network, max_batch: int) -> None:
        self._network = network
        self.max_batch = max_batch

    @torch.inference_mode()
    def start_batch(self, crops: Crops, extra_outputs: Collection[str] = ()) -> PendingOutputs:
        set_current_device(self._network.device)
        pixels = torch.from_numpy(np.stack(crops)).to(self._network.device)
        tensors = self._network.select_outputs(self._network(pixels), extra_outputs)
        outputs = {name: tensor.cpu().numpy() for name, tensor in tensors.items()}
        return lambda: outputs


def build_runners(config: BackendConfig) -> Runners:
    device = config.options.device
    precision = config.precision
    if device == "cpu":
        return Runners(
            TorchRunner(config.network.copy_to_device(device, precision), config.max_batch)
        )
    if precision == "fp32":
        network = config.get_reference_network()
    else:
        network = optimize_for_gpu(config.network).copy_to_device(device, precision)
    return Runners(TorchRunner(network, compute_max_batch_size(network, config.max_batch)))
