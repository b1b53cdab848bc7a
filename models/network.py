"""Wrap any torch classifier as a module from uint8 crops to named outputs, for all backends."""

import copy
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from typing import Any, Self

import torch
from torch import Tensor, nn

from models.normalize import PixelNormalizer
from models.structure import ModelStructure, get_logits, pool_to_vectors

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


class Network(nn.Module):
    def __init__(
        self,
        module: nn.Module,
        normalizer: PixelNormalizer,
        structure: ModelStructure,
        crop_size: tuple[int, int],
    ) -> None:
        super().__init__()
        # These two attribute names are in state dict keys and in exported ONNX tensor names.
        self.normalise = normalizer
        self.module = module
        self.structure = structure
        self.crop_shape = (*crop_size, 3)
        self.device = torch.device("cpu")
        self.dtype = torch.float32
        self.output_names = ["logits"]
        if structure.head_names:
            self.output_names.append("embedding")
        if structure.feature_map:
            self.output_names.append("feature_map")
        self.eval()

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        """Run `[batch, height, width, 3]` crops, and return the outputs in `output_names` order."""
        embeddings: list[Tensor] = []
        features: list[Tensor] = []

        def record_embedding(head: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
            head_input = inputs[0].float()
            embeddings.append(pool_to_vectors(head, head_input))
            return head_input

        def record_features(_: nn.Module, __: Any, output: Tensor) -> None:
            features.append(output)

        feature_map = self.structure.feature_map
        with ExitStack() as hooks:
            for head in self.get_heads():
                hooks.enter_context(head.register_forward_pre_hook(record_embedding))
            if feature_map:
                feature_module = self.module.get_submodule(feature_map.module_name)
                hooks.enter_context(feature_module.register_forward_hook(record_features))
            logits = get_logits(self.module(self.normalise(pixels).to(self.dtype)))
        outputs = [logits]
        if embeddings:
            outputs.append(torch.cat(embeddings, 1))
        if feature_map:
            outputs.append(feature_map.reshape_to_grid(features[-1]))
        return tuple(outputs)

    def select_outputs(
        self, outputs: Sequence[Tensor], extra_outputs: Collection[str]
    ) -> dict[str, Tensor]:
        """Return `logits` and `extra_outputs` from the result of `forward`, by name, in fp32."""
        outputs_by_name = dict(zip(self.output_names, outputs, strict=True))
        return {name: outputs_by_name[name].float() for name in ("logits", *extra_outputs)}

    def get_heads(self) -> list[Any]:
        return [self.module.get_submodule(name) for name in self.structure.head_names]

    def get_head_parameters(self) -> tuple[Tensor, Tensor]:
        """Return the weight and bias of the affine map from the embedding to the logits."""
        heads = self.get_heads()
        weight = torch.cat([head.weight.flatten(1) for head in heads], 1)
        biases = (head.bias for head in heads if head.bias is not None)
        return weight / len(heads), sum(biases, torch.zeros(len(weight))) / len(heads)

    def set_head_parameters(self, weight: Tensor, bias: Tensor) -> None:
        """Set the heads' weight and bias: the inverse of `get_head_parameters`."""
        heads = self.get_heads()
        for head, head_weight in zip(heads, weight.chunk(len(heads), dim=1), strict=True):
            head.weight.copy_(len(heads) * head_weight.reshape(head.weight.shape))
            head.bias.copy_(bias)

    def copy_to_device(self, device: str, precision: str = "fp32") -> Self:
        """Return a copy on `device` in `precision`, or `self` for fp32 on the CPU."""
        if (device, precision) == ("cpu", "fp32"):
            return self
        network = copy.deepcopy(self)
        network.device = torch.device(device)
        network.dtype = DTYPES[precision]
        # Entering training mode clears tensors that a module has cached in fp32.
        network.module.train().eval().to(network.dtype)
        # Heads remain in fp32: they are cheap, and their rounding errors go directly to the logits.
        for head, original_head in zip(network.get_heads(), self.get_heads(), strict=True):
            head.float().load_state_dict(original_head.state_dict())
        return network.to(network.device)
