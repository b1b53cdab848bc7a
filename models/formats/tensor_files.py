"""Read the tensors in a weight file or training checkpoint, without executing pickled code."""

import argparse
import pathlib
import pickle
import re
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from io import BytesIO
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from models.artifacts import ModelArtifacts
from models.errors import ModelError, get_first_line
from models.file_access import is_safetensors

StateDict = dict[str, Tensor]
# The keys that may hold the state dict, in priority order. As in timm, EMA weights come first.
STATE_DICT_KEYS = ("state_dict_ema", "model_ema", "state_dict", "model_state_dict", "model", "net")
SEPARATE_HEAD_PATTERN = re.compile(r"(\w+_)?(head|classifier|fc|linear|probe)(_state(_dict)?)?")
# Archives from before torch 2.8 have the second record.
PT2_RECORDS = ("/archive_format", "serialized_exported_program.json")
# The error message for each magic prefix.
UNSUPPORTED_FILE_TYPES = {
    b"version https://git-lfs": "a Git LFS pointer, not the weights; run `git lfs pull`",
    b"\x89HDF": "a Keras model; export it to ONNX",
    b"<": "HTML or XML, not the weights; download them again",
}


@dataclass(frozen=True)
class RawCheckpoint:
    state_dict: StateDict
    # The checkpoint's other entries, such as timm's `arch` and `args`.
    metadata: Mapping[str, Any] = field(default_factory=dict)


def read_checkpoint(artifacts: ModelArtifacts) -> RawCheckpoint:
    """Read the tensors of all shards, converting floating-point tensors to fp32."""
    shards = [
        read_tensor_file(filename, content) for filename, content in artifacts.weight_files.items()
    ]
    state_dict = {
        key.replace("_orig_mod.", ""): tensor.float() if tensor.is_floating_point() else tensor
        for shard in shards
        for key, tensor in shard.state_dict.items()
    }
    return RawCheckpoint(state_dict, shards[0].metadata)


def read_tensor_file(filename: str, content: bytes) -> RawCheckpoint:
    for magic_prefix, message in UNSUPPORTED_FILE_TYPES.items():
        if content.startswith(magic_prefix) and not is_safetensors(content):
            raise ModelError(f"{filename} is {message}.")
    if content.startswith(b"PK") and _is_pt2_archive(content):
        raise ModelError(
            f"{filename} is a torch.export archive (.pt2), whose loader can run pickled code; if "
            "you trust it, save torch.export.load(path).state_dict with torch.save and add "
            "--architecture, or export the model to ONNX."
        )
    try:
        if is_safetensors(content):
            return RawCheckpoint(safetensors.torch.load(content))
        # torch warns before it rejects a file, which would duplicate the `ModelError`.
        with (
            torch.serialization.safe_globals(_get_safe_globals()),
            warnings.catch_warnings(action="ignore"),
        ):
            saved = torch.load(BytesIO(content), map_location="cpu", weights_only=True)
    except Exception as error:  # the exception type depends on which part of the file is corrupt
        raise ModelError(f"{filename} {_describe_load_error(error)}.") from error
    state_dict = _find_state_dict(saved, filename) if isinstance(saved, Mapping) else None
    if not state_dict:
        raise ModelError(f"{filename} contains no state dict; save model.state_dict() in it.")
    for key, value in saved.items():
        if (
            isinstance(value, Mapping)
            and SEPARATE_HEAD_PATTERN.fullmatch(str(key))
            and _has_matrix(value)
        ):
            raise ModelError(
                f"{filename} stores {key} separately from the backbone; save a single state dict."
            )
    metadata = {
        key: value
        for key, value in saved.items()
        if not _has_matrix(value) and state_dict.get(key) is None
    }
    return RawCheckpoint(state_dict, metadata)


def _is_pt2_archive(content: bytes) -> bool:
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(BytesIO(content)) as archive:
        return any(name.endswith(PT2_RECORDS) for name in archive.namelist())
    return False


def _has_matrix(value: object) -> bool:
    """Return whether `value` maps a key to a matrix, which a state dict does and a config not."""
    items = value.values() if isinstance(value, Mapping) else ()
    return any(isinstance(item, Tensor) and item.squeeze().ndim > 1 for item in items)


def _describe_load_error(error: Exception) -> str:
    """Return the cause and a hint, as a predicate that follows the filename."""
    message = str(error)
    match = re.search(r"GLOBAL ([\w.]+)", message)
    if isinstance(error, pickle.UnpicklingError) and match:
        hint = "save only the weights, with torch.save(model.state_dict(), path)"
        if match[1].startswith("ultralytics"):
            hint = "export it with `yolo export format=onnx`"
        return f"contains pickled code ({match[1]}), which is never run; {hint}"
    if "TorchScript" in message:
        return (
            "is TorchScript, whose code is never run; save its state_dict(), or export it to ONNX"
        )
    if "not in the zipfile format" in message:
        return (
            "is not in the zip format that torch.save has written since torch 1.6, and no other "
            "can be read safely; if you trust it, load it and save its state_dict() again"
        )
    if f"Unsupported operand {pickle.FRAME[0]}" in message:
        return "uses a pickle protocol that torch cannot read safely; use torch.save's default"
    if isinstance(error, pickle.UnpicklingError):
        return "is not a torch.save or safetensors file; download or save it again"
    if isinstance(error, KeyError | NotImplementedError):
        return f"contains an unsupported tensor type ({get_first_line(error)}); save it in fp32"
    return f"is corrupt or unreadable ({get_first_line(error)}); download or save it again"


def _find_state_dict(
    saved: Mapping[Any, Any], filename: str, is_top_level: bool = True
) -> StateDict | None:
    """Search `saved` recursively for the model's state dict."""
    tensors = [value for value in saved.values() if isinstance(value, Tensor)]
    matrix_count = sum(tensor.ndim > 1 for tensor in tensors)
    # A shard may contain a single layer.
    if matrix_count > 1 or (is_top_level and tensors and len(tensors) == len(saved)):
        return {str(key): value for key, value in saved.items() if isinstance(value, Tensor)}
    candidates = {
        key: state_dict
        for key, value in saved.items()
        if isinstance(value, Mapping)
        and (state_dict := _find_state_dict(value, filename, is_top_level=False))
        # An optimizer's state has integer keys.
        if isinstance(key, str) and "optim" not in key.lower()
    }
    preferred_keys = [key for key in STATE_DICT_KEYS if key in candidates]
    if len(candidates) > 1 and not preferred_keys:
        raise ModelError(
            f"{filename} contains state dicts under {' and '.join(candidates)}; "
            "save the one to serve separately."
        )
    return candidates[(preferred_keys or list(candidates))[0]] if candidates else None


def _get_safe_globals() -> list[Any]:
    """Return the types that training loops save with the weights and that are safe to unpickle."""
    scalar_constructor = np.float64().__reduce__()[0]
    array_constructor = np.empty(0).__reduce__()[0]
    constructors = {"scalar": scalar_constructor, "_reconstruct": array_constructor}
    numpy_constructors = [
        (constructor, f"numpy.{package}.multiarray.{name}")
        for name, constructor in constructors.items()
        for package in ("core", "_core")
    ]
    dtype_classes = {type(np.dtype(code)) for code in "?bhilqBHILQefdU"}
    path_classes = [(pathlib.PurePath, f"pathlib.{flavor}Path") for flavor in ("Posix", "Windows")]
    containers = [argparse.Namespace, defaultdict, dict, list, int, float, np.ndarray, np.dtype]
    return [*numpy_constructors, *dtype_classes, *path_classes, *containers]
