"""Batch norm folding and channels-last weights: less GPU memory traffic, with the same outputs."""

import copy
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from models.network import Network
from models.sample_images import generate_probe_images


@torch.no_grad()
def optimize_for_gpu(network: Network) -> Network:
    """Return a copy with batch norms folded into convolutions, and channels-last weights."""
    pixels = torch.from_numpy(generate_probe_images(*network.crop_shape[:2], 1)[0][None])
    optimized = copy.deepcopy(network)
    if convolutions_by_norm := _find_foldable_norms(optimized, pixels):
        for name, convolution in convolutions_by_norm.items():
            replacement = _fold_batch_norm(optimized.get_submodule(name), convolution)
            optimized.set_submodule(name, replacement)
        # Folding is invalid if a convolution's output has another consumer, or if its weights are
        # rescaled at run time.
        output_pairs = zip(optimized(pixels), network(pixels), strict=True)
        if not all(
            (actual - expected).norm() <= 1e-4 * expected.norm()
            for actual, expected in output_pairs
        ):
            optimized = copy.deepcopy(network)
    for layer in optimized.modules():
        if isinstance(layer, nn.Conv2d):
            # Match the memory format of the images, so that cuDNN transposes neither.
            layer.weight.data = layer.weight.data.contiguous(memory_format=torch.channels_last)
    return optimized


def _find_foldable_norms(network: Network, pixels: Tensor) -> dict[str, nn.Conv2d]:
    """Map the name of every batch norm that directly follows a convolution to that convolution."""
    convolutions_by_norm: dict[str, nn.Conv2d] = {}
    # The most recent convolution and its output.
    last_call: list[Any] = []

    def record_convolution(layer: nn.Conv2d, _: object, output: Tensor) -> None:
        last_call[:] = layer, output

    def record_norm(name: str, _: nn.Module, inputs: tuple[Tensor]) -> None:
        if last_call and last_call[1] is inputs[0]:
            convolutions_by_norm[name] = last_call[0]

    if not any(isinstance(layer, nn.BatchNorm2d) for layer in network.modules()):
        return {}
    with ExitStack() as hooks:
        for name, layer in network.named_modules():
            if isinstance(layer, nn.Conv2d):
                hooks.enter_context(layer.register_forward_hook(record_convolution))
            elif isinstance(layer, nn.BatchNorm2d) and layer.track_running_stats:
                hooks.enter_context(layer.register_forward_pre_hook(partial(record_norm, name)))
        network(pixels)
    return convolutions_by_norm


def _fold_batch_norm(norm: nn.Module, convolution: nn.Conv2d) -> nn.Module:
    """Fold `norm` into `convolution` in place, and return the module that replaces `norm`."""
    assert isinstance(norm, nn.BatchNorm2d)
    assert norm.running_mean is not None and norm.running_var is not None
    statistics = norm.running_mean, norm.running_var, norm.eps
    convolution.weight, convolution.bias = fuse_conv_bn_weights(
        convolution.weight, convolution.bias, *statistics, norm.weight, norm.bias
    )
    # Some of timm's norm layers contain their activation as a child module.
    return nn.Sequential(*norm.children())
