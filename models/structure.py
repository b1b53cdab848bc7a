"""Detect a classifier's head, feature map and patch embedding from one hooked forward pass.

Detection is independent of the architecture: every component is identified and verified by its
tensor values.
"""

import math
from collections import OrderedDict
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from models.metadata import PatchShapes

# Only this many of the most recent module outputs are candidates for the feature map.
MAX_RECORDED_CALLS = 48


@dataclass(frozen=True)
class FeatureMap:
    """The layout of a module output that has one feature vector per spatial position."""

    module_name: str
    channels_first: bool
    row_count: int
    column_count: int
    # How the embedding is computed from the feature map.
    pooling: Literal["mean", "class token", "class token and mean", "attention"] = "mean"
    # The number of class and register tokens before the patch tokens.
    prefix_token_count: int = 0

    def reshape_to_grid(self, output: Tensor) -> Tensor:
        """Reshape `output` to `[batch, rows, columns, channels]`."""
        tokens = output.flatten(2).transpose(1, 2) if self.channels_first else output.flatten(1, -2)
        if self.prefix_token_count:
            tokens = tokens[:, self.prefix_token_count :]
        return tokens.reshape(-1, self.row_count, self.column_count, tokens.shape[-1])


@dataclass(frozen=True)
class ModelStructure:
    class_count: int
    # The layers whose input is the embedding. A distilled model has two, and averages them.
    head_names: tuple[str, ...]
    # Whether the logits equal the heads' output.
    has_linear_head: bool
    feature_map: FeatureMap | None
    patch_shapes: PatchShapes | None


def get_logits(output: Any) -> Tensor:
    """Return the logits in a module's output, which transformers wraps in an object."""
    logits: Tensor = output if isinstance(output, Tensor) else output.logits
    return logits


def pool_to_vectors(head: nn.Module, values: Tensor) -> Tensor:
    """Average a head's input or output over any spatial positions, to one vector per image."""
    if values.ndim == 2:
        return values
    if isinstance(head, nn.Conv2d):
        return values.flatten(2).mean(2)
    return values.flatten(1, -2).mean(1)


class StructureInspector:
    """Records a module's forward pass inside a `with` block, for `infer_structure` to analyze."""

    def __init__(self, module: nn.Module, images: Tensor) -> None:
        self._module = module
        self._images = images
        # The input and output of every module's last call, in call order.
        self._calls: OrderedDict[str, tuple[Any, Tensor]] = OrderedDict()
        self.patch_shapes: PatchShapes | None = None
        self._hooks = ExitStack()

    def __enter__(self) -> Self:
        for name, module in self._module.named_modules():
            hook = module.register_forward_hook(partial(self._record_call, name))
            self._hooks.enter_context(hook)
        return self

    def __exit__(self, *_: object) -> None:
        self._hooks.close()

    def infer_structure(self, logits: Tensor) -> ModelStructure:
        class_count = logits.shape[1]
        layers = {name: self._module.get_submodule(name) for name in self._calls}
        candidates = [
            name for name, layer in layers.items() if _get_head_output_size(layer) == class_count
        ]
        for heads in (candidates[-1:], candidates[-2:]):
            outputs = [pool_to_vectors(layers[name], self._calls[name][1]) for name in heads]
            matches_logits = bool(outputs) and _is_close(torch.stack(outputs).mean(0), logits)
            if matches_logits and self._is_linear(heads):
                inputs = [pool_to_vectors(layers[name], self._calls[name][0]) for name in heads]
                embedding = torch.cat(inputs, 1)
                feature_map = self._find_pooled_map(embedding) or self._find_token_map(embedding)
                return ModelStructure(
                    class_count, tuple(heads), True, feature_map, self.patch_shapes
                )
        return ModelStructure(class_count, tuple(candidates[-1:]), False, None, self.patch_shapes)

    def _record_call(
        self, name: str, module: nn.Module, inputs: tuple[Any, ...], output: Any
    ) -> None:
        if not isinstance(output, Tensor):
            return
        first_input = inputs[0] if inputs else None
        self._calls[name] = (first_input, output)
        self._calls.move_to_end(name)
        if len(self._calls) > MAX_RECORDED_CALLS:
            self._calls.popitem(last=False)
        if not self.patch_shapes and _is_patch_embedding(module, first_input, self._images):
            batch_size, width, row_count, column_count = output.shape
            self.patch_shapes = PatchShapes(
                input=list(self._images.shape),
                projected=list(output.shape),
                tokens=[batch_size, row_count * column_count, width],
                patch_size=self._images.shape[-1] // column_count,
            )

    def _is_linear(self, heads: list[str]) -> bool:
        """Return whether no head's recorded output was modified, as by an in-place activation."""
        for name in heads:
            head = self._module.get_submodule(name)
            head_input, output = self._calls[name]
            if not _is_close(head.forward(head_input), output):
                return False
        return True

    def _find_pooled_map(self, embedding: Tensor) -> FeatureMap | None:
        """Find the last output whose global average pooling equals `embedding`."""
        for name, (_, output) in reversed(self._calls.items()):
            for layout in self._list_layouts(name, output, embedding.shape[1]):
                if _is_close(layout.reshape_to_grid(output).mean((1, 2)), embedding):
                    return layout
        return None

    def _find_token_map(self, embedding: Tensor) -> FeatureMap | None:
        """Find the patch tokens of the last output whose class token starts `embedding`."""
        grid_shape = self.patch_shapes.projected[2:] if self.patch_shapes else (1, 1)
        row_count, column_count = grid_shape
        patch_count = row_count * column_count
        for name, (_, output) in reversed(self._calls.items()):
            if output.ndim != 3 or not 1 < patch_count < output.shape[1]:
                continue
            prefix_count = output.shape[1] - patch_count
            class_token = output[:, 0]
            token_and_mean = torch.cat([class_token, output[:, prefix_count:].mean(1)], 1)
            if embedding.shape == class_token.shape and _is_close(class_token, embedding):
                return FeatureMap(name, False, row_count, column_count, "class token", prefix_count)
            if embedding.shape == token_and_mean.shape and _is_close(token_and_mean, embedding):
                return FeatureMap(
                    name, False, row_count, column_count, "class token and mean", prefix_count
                )
        return None

    def _list_layouts(self, name: str, output: Tensor, width: int) -> list[FeatureMap]:
        """Return the interpretations of `output` as a grid of vectors of length `width`."""
        shape = output.shape
        layouts = []
        if len(shape) == 4 and shape[1] == width:
            layouts.append(FeatureMap(name, True, shape[2], shape[3]))
        if len(shape) == 4 and shape[3] == width:
            layouts.append(FeatureMap(name, False, shape[1], shape[2]))
        if len(shape) == 3 and shape[2] == width:
            row_count = round(math.sqrt(shape[1] * self._images.shape[2] / self._images.shape[3]))
            if row_count and shape[1] % row_count == 0:
                layouts.append(FeatureMap(name, False, row_count, shape[1] // row_count))
        return [
            layout
            for layout in layouts
            if layout.row_count * layout.column_count > 1 and shape[0] == 1
        ]


def _get_head_output_size(layer: nn.Module) -> int | None:
    """Return the number of outputs of `layer`, or None if it cannot be a classifier head."""
    if isinstance(layer, nn.Conv2d):
        return layer.out_channels if layer.kernel_size == (1, 1) and layer.groups == 1 else None
    return layer.out_features if isinstance(layer, nn.Linear) else None


def _is_patch_embedding(module: nn.Module, module_input: Any, images: Tensor) -> bool:
    if not (isinstance(module, nn.Conv2d) and isinstance(module_input, Tensor)):
        return False
    return module_input.shape == images.shape and module.kernel_size == module.stride


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    return bool((actual - expected).abs().max() <= 1e-4 * expected.abs().max())
