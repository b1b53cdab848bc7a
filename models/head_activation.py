"""`--head-activation`: the parameterless layer that precedes a head in a `Sequential`."""

from functools import partial

from torch import Tensor, nn
from torch.nn import functional

from models.errors import ModelError
from models.formats.common import LoadedCheckpoint, LoadOptions
from models.network import Network
from models.verification import has_nonnegative_features


def apply_head_activation(
    network: Network, checkpoint: LoadedCheckpoint, options: LoadOptions
) -> dict[str, str]:
    """Insert `options.head_activation` before the head, and return any assumption made instead.

    A state dict does not record parameterless layers. The option is therefore required, unless
    dropout and ReLU produce the same logits.
    """
    if options.head_activation is None:
        head_path = checkpoint.wrapped_head_path
        if not has_nonnegative_features(network, checkpoint.preprocessing):
            raise ModelError(
                f"a parameterless layer precedes {head_path}, and may be dropout or an "
                "activation; add --head-activation none for dropout, or relu, gelu or tanh."
            )
        return {"head": f"dropout or ReLU precedes {head_path}"}
    if options.head_activation != "none":
        if not network.structure.has_linear_head:
            raise ModelError(
                f"--head-activation {options.head_activation} requires a linear head, but the "
                "model does not end in one; remove --head-activation."
            )
        for head in network.get_heads():
            head.register_forward_pre_hook(partial(_activate_input, options.head_activation))
    return {}


def _activate_input(function_name: str, _: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    activated: Tensor = getattr(functional, function_name)(inputs[0])
    return activated
