"""Batch norm folding, channels-last weights and host tensor caching, tested without a GPU."""

import pytest
import timm
import torch
import transformers
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from app.engine.backends.cuda.host_sync import CaptureSafeMode
from app.engine.backends.cuda.optimization import optimize_for_gpu
from models.loading import load_model
from models.sample_images import generate_probe_images
from testkit.oracles import save_timm_model

# Simulates a GPU, since a host tensor must be copied to this device too.
META = torch.device("meta")


def build_timm_network(architecture, directory):
    torch.manual_seed(0)
    module = timm.create_model(architecture, num_classes=3)
    for norm in (layer for layer in module.modules() if isinstance(layer, nn.BatchNorm2d)):
        for values in (norm.weight.data, norm.bias.data, norm.running_mean, norm.running_var):
            values.uniform_(0.5, 1.5)
    return load_model(str(save_timm_model(module, directory))).network


@torch.no_grad()
def assert_same_outputs(optimized, network):
    pixels = torch.from_numpy(generate_probe_images(*network.crop_shape[:2], 2)[1][None])
    for actual, expected in zip(optimized(pixels), network(pixels), strict=True):
        tolerance = 1e-4 * expected.abs().max().item()
        torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("architecture", ["test_resnet", "test_efficientnet", "test_byobnet"])
def test_batch_norms_are_folded_and_weights_are_channels_last(architecture, tmp_path):
    network = build_timm_network(architecture, tmp_path)
    optimized = optimize_for_gpu(network)
    assert_same_outputs(optimized, network)
    layers = list(optimized.copy_to_device("cpu", "fp16").modules())
    assert not any(isinstance(layer, nn.BatchNorm2d) for layer in layers)
    weights = [layer.weight for layer in layers if isinstance(layer, nn.Conv2d)]
    assert all(weight.is_contiguous(memory_format=torch.channels_last) for weight in weights)


def test_batch_norm_is_not_folded_if_convolution_has_another_consumer(tmp_path):
    network = build_timm_network("test_resnet", tmp_path)
    network.module.bn1.register_forward_hook(lambda _, inputs, output: output + inputs[0])
    assert_same_outputs(optimize_for_gpu(network), network)


def find_tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class HostCopyCounter(TorchDispatchMode):
    """Counts the operations that copy a non-scalar host tensor to the device."""

    copy_count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        output = func(*args, **(kwargs or {}))
        has_host_input = any(tensor.is_cpu and tensor.ndim for tensor in find_tensors(args))
        has_device_output = any(tensor.is_meta for tensor in find_tensors(output))
        self.copy_count += has_host_input and has_device_output
        return output


def build_relative_position_model(model_type):
    options = {"num_hidden_layers": 1, "use_relative_position_bias": True}
    config = transformers.AutoConfig.for_model(model_type, **options)
    return transformers.AutoModelForImageClassification.from_config(config)


@pytest.mark.parametrize(
    "build_module",
    [
        lambda: build_relative_position_model("beit"),
        lambda: build_relative_position_model("data2vec-vision"),
        lambda: timm.create_model("edgenext_xx_small"),
        lambda: timm.create_model("vit_small_patch16_dinov3", depth=1),
    ],
    ids=["BEiT", "data2vec", "EdgeNeXt", "DINOv3"],
)
@torch.inference_mode()
def test_capture_safe_mode_copies_host_tensors_only_in_first_pass(build_module):
    module = build_module().eval().to(META)
    pixels = torch.zeros(1, 3, 224, 224, device=META)
    capture_safe_mode = CaptureSafeMode(META)

    def count_host_copies():
        with HostCopyCounter() as counter, capture_safe_mode:
            module(pixels)
        return counter.copy_count

    assert count_host_copies() > 0
    assert count_host_copies() == 0
