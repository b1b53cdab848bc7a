"""Load a state dict into a module: strip wrapper prefixes, and validate every tensor's shape."""

import re
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import torch
from torch import nn

from models.errors import ModelError
from models.formats.common import create_missing_head_error
from models.formats.tensor_files import StateDict
from models.preprocessing import check_channel_count

# Old checkpoints lack this buffer, and inference does not use it.
OPTIONAL_BUFFER = "num_batches_tracked"
# A prime that is no layer's width, so that the head's tensors can be identified by their shape.
SENTINEL_CLASS_COUNT = 1009
# Tensors with these keys affect the input or output even if they are outside the network's prefix.
AFFECTS_PREDICTION_PATTERN = re.compile(
    r"(?!.*(loss|criterion|metric)).*(mean|std|temperature|scale|bias)\b"
)
EMA_PATTERN = re.compile(r"(?<![a-z])ema(?![a-z])", re.IGNORECASE)


def strip_wrapper_prefix(state_dict: StateDict, expected_keys: Collection[str]) -> StateDict:
    """Return `state_dict` without a wrapper's key prefix, such as `module.` or `model.`."""
    # `DataParallel` may wrap a submodule, as PyTorch's ImageNet example does with VGG's features.
    if not any(".module." in key for key in expected_keys):
        stripped = rename_keys(state_dict, {r"(\.module)+\.": "."})
        if len(stripped) == len(state_dict):
            state_dict = stripped
    prefixes = {""} | {key[: dot.end()] for key in state_dict for dot in re.finditer(r"\.", key)}
    match_counts = {
        prefix: sum(prefix + key in state_dict for key in expected_keys) for prefix in prefixes
    }
    max_count = max(match_counts.values())
    if not max_count:
        return state_dict
    network_prefixes = sorted(prefix for prefix in prefixes if match_counts[prefix] == max_count)
    ema_prefixes = [prefix for prefix in network_prefixes if EMA_PATTERN.search(prefix)]
    candidates = ema_prefixes or network_prefixes
    if len(candidates) > 1:
        raise ModelError(
            f"the checkpoint contains multiple networks, under {' and '.join(candidates[:3])}; "
            "save one of them separately."
        )
    selected_prefix = candidates[0]
    # A loss's class weights may be outside the prefix, but a matrix there is part of the network.
    for key, tensor in state_dict.items():
        is_outside = not key.startswith(tuple(network_prefixes))
        if is_outside and (tensor.ndim > 1 or AFFECTS_PREDICTION_PATTERN.match(key)):
            raise ModelError(
                f"tensor {key} is outside the prefix {selected_prefix}, so the network was "
                "modified or wrapped in custom code; export the model to ONNX."
            )
    return {
        key.removeprefix(selected_prefix): tensor
        for key, tensor in state_dict.items()
        if key.startswith(selected_prefix)
    }


def rename_keys(state_dict: StateDict, substitutions: Mapping[str, str]) -> StateDict:
    """Apply each regular expression substitution, in order, to every key."""
    for pattern, replacement in substitutions.items():
        state_dict = {
            re.sub(pattern, replacement, key): tensor for key, tensor in state_dict.items()
        }
    return state_dict


def load_strict_state_dict(module: nn.Module, state_dict: StateDict, architecture: str) -> None:
    """Load `state_dict` into `module`, rejecting missing keys, extra keys and shape mismatches."""
    module_state = module.state_dict()
    defaults = {
        key: tensor for key, tensor in module_state.items() if key.endswith(OPTIONAL_BUFFER)
    }
    state_dict = defaults | state_dict
    for key in [*module_state, *sorted(state_dict.keys() - module_state.keys())]:
        actual = tuple(state_dict[key].shape) if key in state_dict else None
        expected = tuple(module_state[key].shape) if key in module_state else None
        if actual and expected and len(actual) == 4 and expected == (actual[0], 3, *actual[2:]):
            check_channel_count(actual[1])
        if actual != expected:
            actual_text = "is missing" if actual is None else f"has shape {actual}"
            expected_text = "no such tensor" if expected is None else f"shape {expected}"
            raise ModelError(
                f"tensor {key} {actual_text}, but {architecture} expects {expected_text}; "
                "check the architecture and the image size, or export a custom network to ONNX."
            )
    module.load_state_dict(state_dict, assign=True)


def unwrap_head(
    state_dict: StateDict, head_path: str, expected_keys: Collection[str]
) -> tuple[StateDict, str | None]:
    """Move a linear layer's tensors to `head_path`, if it was saved inside a `Sequential` there.

    Also return the layer's saved path if its index shows that other layers precede it.
    """
    root = re.sub(r"(\.\d+)+$", "", head_path)
    pattern = re.compile(rf"({re.escape(root)}(\.\d+)*)\.(weight|bias)")
    unexpected_keys = (key for key in state_dict if key not in expected_keys)
    saved_paths = {match[1] for key in unexpected_keys if (match := pattern.fullmatch(key))}
    if f"{head_path}.weight" in state_dict or len(saved_paths) != 1:
        return state_dict, None
    saved_path = saved_paths.pop()
    prefix = head_path if saved_path.startswith(f"{head_path}.") else root
    indices = saved_path.removeprefix(prefix).split(".")[1:]
    wrapped_head_path = saved_path if any(map(int, indices)) else None
    state_dict = rename_keys(state_dict, {rf"^{re.escape(saved_path)}\.": f"{head_path}."})
    return state_dict, wrapped_head_path


class BuiltModule(NamedTuple):
    module: nn.Module
    class_count: int
    wrapped_head_path: str | None


def build_module(
    create_module: Callable[[int], nn.Module],
    state_dict: StateDict,
    architecture: str,
    class_count: int | None,
    new_head_class_count: int | None,
    convert_state_dict: Callable[[StateDict, nn.Module], StateDict] = lambda state_dict, _: (
        state_dict
    ),
) -> BuiltModule:
    """Create a module and load `state_dict` into it.

    The class count is `new_head_class_count`, else `class_count`, else inferred from the head.
    `convert_state_dict` is the library's converter for other key layouts, used if the keys differ.
    """
    module = create_module(
        SENTINEL_CLASS_COUNT if new_head_class_count or class_count is None else class_count
    )
    module_state = module.state_dict()
    state_dict = strip_wrapper_prefix(state_dict, module_state)
    if state_dict.keys() != module_state.keys():
        state_dict = convert_state_dict(state_dict, module)
    wrapped_head_path = None
    if new_head_class_count or class_count is None:
        head_keys = [
            key
            for key, tensor in module_state.items()
            if tensor.shape[:1] == (SENTINEL_CLASS_COUNT,)
        ]
        head_path = head_keys[-1].rpartition(".")[0]
        state_dict, wrapped_head_path = unwrap_head(state_dict, head_path, module_state)
        class_count = new_head_class_count or _infer_class_count(
            state_dict, module_state, head_keys, architecture
        )
        module = create_module(class_count)
    if not class_count:
        raise create_missing_head_error()
    if new_head_class_count:
        module_state = module.state_dict()
        state_dict |= {key: 0.02 * torch.randn_like(module_state[key]) for key in head_keys}
    load_strict_state_dict(module, state_dict, architecture)
    return BuiltModule(module, class_count, wrapped_head_path)


def _infer_class_count(
    state_dict: StateDict, module_state: StateDict, head_keys: list[str], architecture: str
) -> int:
    """Return the class count of the head in `state_dict`, or 0 if it has no head."""
    saved_head_keys = [key for key in head_keys if key in state_dict]
    if saved_head_keys:
        return len(state_dict[saved_head_keys[-1]])
    unexpected_keys = sorted(state_dict.keys() - module_state.keys())
    if unexpected_keys:
        raise ModelError(
            f"the checkpoint has {unexpected_keys[0]} and no {head_keys[0]}, so it is not a "
            f"standard {architecture}; check --architecture, or export a custom network to ONNX."
        )
    return 0
