"""Profile one forward pass for every layer's output shape, parameter count and multiply-adds."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from models.metadata import LayerProfile
from models.structure import get_logits


class _FlopCounter(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Accumulates FLOPs with the formulas of torch's FLOP counter."""

    flops = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # `FlopCounterMode` itself imports the compiler, which would add a second to every start.
        return False

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        if formula := flop_registry.get(func.overloadpacket):
            self.flops += formula(*args, **(kwargs or {}), out_val=output)
        return output


@torch.no_grad()
def profile_layers(module: nn.Module, images: Tensor) -> tuple[list[LayerProfile], Tensor]:
    """Run `module`, and return its layers that have parameters or FLOPs, and its logits."""
    layers: list[LayerProfile] = []
    counted_parameters: set[Tensor] = set()
    counter = _FlopCounter()  # type: ignore[no-untyped-call]
    # For every module on the call stack, its FLOPs excluding those of its children.
    flop_stack = [0]

    def flush_flops() -> None:
        flop_stack[-1] += counter.flops
        counter.flops = 0

    def enter_layer(*_: object) -> None:
        flush_flops()
        flop_stack.append(0)

    def exit_layer(name: str, layer: nn.Module, _: object, output: Any) -> None:
        flush_flops()
        new_parameters = {
            parameter for parameter in layer.parameters() if parameter not in counted_parameters
        }
        counted_parameters.update(new_parameters)
        flops = flop_stack.pop()
        if flops or new_parameters:
            parameter_count = sum(parameter.numel() for parameter in new_parameters)
            output_shape = _get_output_shape(output)
            layers.append(
                LayerProfile(name or "(model)", output_shape, parameter_count, flops // 2)
            )

    with ExitStack() as hooks:
        for name, layer in module.named_modules():
            hooks.enter_context(layer.register_forward_pre_hook(enter_layer))
            hooks.enter_context(layer.register_forward_hook(partial(exit_layer, name)))
        # The CPU's fused attention kernel has no FLOP formula.
        with sdpa_kernel(SDPBackend.MATH), counter:
            return layers, get_logits(module(images))


def _get_output_shape(output: Any) -> list[int]:
    """Return the shape of the first tensor in `output`, which may be nested in containers."""
    while output is not None and not isinstance(output, Tensor):
        values = output.values() if isinstance(output, dict) else output
        output = next(iter(values), None) if isinstance(output, dict | tuple | list) else None
    return [] if output is None else list(output.shape)
