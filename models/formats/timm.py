"""Load any timm architecture, from a timm model directory or a bare checkpoint."""

import dataclasses
import sys
from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import timm
from timm.data import (
    ImageNetInfo,
    create_transform,
    infer_imagenet_subset,
    resolve_input_data_config,
)
from timm.models import PretrainedCfg
from timm.models._hub import _parse_model_cfg
from torch import nn

from models import transforms
from models.artifacts import ModelArtifacts
from models.errors import ModelError, get_first_line
from models.formats.checkpoint_metadata import CheckpointMetadata, to_builtin
from models.formats.common import (
    DECLARABLE_FIELDS,
    PREPROCESSING_FIELDS,
    LoadedCheckpoint,
    LoadOptions,
    parse_config_labels,
)
from models.formats.state_dicts import build_module
from models.formats.tensor_files import StateDict, read_checkpoint
from models.formats.timm_config import (
    build_timm_preprocessing,
    get_undeclared_fields,
    serialize_timm_model,
)
from models.labels import Labels
from models.preprocessing import Preprocessing

# Prefixes of the arguments of `timm.create_model` itself. Some would make it read other files.
FACTORY_ARGUMENT_PREFIXES = (
    "pretrained",
    "checkpoint",
    "cache_dir",
    "model_",
    "variant",
    "features_only",
)
# The `pretrained_cfg` keys that are copied to a saved model.
PRESERVED_CONFIG_KEYS = ("fixed_input_size", "first_conv", "classifier", "license")


def load_checkpoint(artifacts: ModelArtifacts, options: LoadOptions) -> LoadedCheckpoint:
    config = artifacts.config
    # The public callers of `_parse_model_cfg` reread the file, which may have changed since.
    pretrained_config, name, model_args = _parse_model_cfg(deepcopy(config), {})
    unsafe_keys = [key for key in model_args if key.startswith(FACTORY_ARGUMENT_PREFIXES)]
    if unsafe_keys:
        raise ModelError(
            f"model_args.{unsafe_keys[0]} in config.json is not an architecture argument; "
            "remove it."
        )
    pretrained_config |= {"white_level": config.get("white_level")}
    state_dict = _remove_label_offset(read_checkpoint(artifacts).state_dict, pretrained_config)
    class_count = pretrained_config.get("num_classes")
    checkpoint = _build_network(
        name, pretrained_config, model_args, class_count, state_dict, options
    )
    pooling = getattr(checkpoint.network, "global_pool", None)
    if isinstance(pooling, str) and pooling and config.get("global_pool", pooling) != pooling:
        raise ModelError(
            f"global_pool is {config['global_pool']} in config.json, but timm builds the network "
            f"with {pooling}; set both global_pool and model_args.global_pool to the value used "
            "in training."
        )
    checkpoint = dataclasses.replace(checkpoint, assumed_fields=get_undeclared_fields(config))
    if options.new_head_class_count:
        return checkpoint
    labels = parse_config_labels(config, checkpoint.class_count)
    imagenet_labels = None if labels else _get_imagenet_subset_labels(checkpoint.class_count)
    return dataclasses.replace(checkpoint, labels=labels, imagenet_labels=imagenet_labels)


def load_architecture(
    name: str, state_dict: StateDict, metadata: CheckpointMetadata, options: LoadOptions
) -> LoadedCheckpoint:
    """Load a bare checkpoint. Undeclared values come from timm's pretrained config for `name`."""
    _check_architecture(name)
    try:
        defaults = timm.get_pretrained_cfg(name) or PretrainedCfg()
    except RuntimeError as error:
        raise ModelError(f"timm has no pretrained tag matching {name}; remove the tag.") from error
    saved_kwargs = metadata.get("model_kwargs") or {}
    model_kwargs = {key: to_builtin(value) for key, value in saved_kwargs.items()}
    pretrained_config = defaults.to_dict() | model_kwargs.get("pretrained_cfg_overlay", {})
    # In MAE's script, `global_pool` is a boolean.
    pooling = metadata.get("gp") or metadata.get("global_pool")
    model_args: dict[str, Any] = {
        "global_pool": "avg" if pooling is True else pooling or None,
        "bn_eps": metadata.get("bn_eps"),
    }
    model_args |= {
        key: value
        for key, value in model_kwargs.items()
        if not key.startswith(FACTORY_ARGUMENT_PREFIXES)
    }
    size = (
        options.overrides.get("size")
        or model_args.get("img_size")
        or pretrained_config["input_size"][1:]
    )
    height, width = (size, size) if isinstance(size, int) else size
    has_fixed_size = pretrained_config.get("fixed_input_size")
    if has_fixed_size and (height, width) != tuple(defaults.input_size[1:]):
        model_args.setdefault("img_size", (height, width))
    channel_count = _infer_channel_count(state_dict, pretrained_config.get("first_conv") or ())
    pretrained_config["input_size"] = (channel_count, height, width)
    model_args["in_chans"] = None if channel_count == 3 else channel_count
    untagged_name = name.partition(".")[0]
    checkpoint = _build_network(
        untagged_name, pretrained_config, model_args, None, state_dict, options
    )
    # A tag identifies one preprocessing, and timm's training script uses these same defaults.
    is_preprocessing_known = "." in name or "gp" in metadata
    assumed_fields = (
        DECLARABLE_FIELDS - PREPROCESSING_FIELDS if is_preprocessing_known else DECLARABLE_FIELDS
    )
    return dataclasses.replace(checkpoint, assumed_fields=assumed_fields)


def _infer_channel_count(state_dict: StateDict, first_conv: str | tuple[str, ...]) -> int:
    """Return the input channel count, 1 or 3, from the kernel of the first convolution."""
    layer_name = first_conv if isinstance(first_conv, str) else next(iter(first_conv), "")
    for key, tensor in state_dict.items():
        if tensor.ndim == 4:
            return 1 if key.endswith(f"{layer_name}.weight") and tensor.shape[1] == 1 else 3
    return 3


def _remove_label_offset(state_dict: StateDict, pretrained_config: Mapping[str, Any]) -> StateDict:
    """Remove the leading background class that some heads have, as timm does."""
    heads = pretrained_config.get("classifier") or ()
    head_prefixes = tuple(f"{head}." for head in ([heads] if isinstance(heads, str) else heads))
    offset = pretrained_config.get("label_offset") or 0
    row_count = pretrained_config.get("num_classes", 0) + offset
    return {
        key: value[offset:] if key.startswith(head_prefixes) and len(value) == row_count else value
        for key, value in state_dict.items()
    }


def _convert_state_dict(state_dict: StateDict, module: nn.Module) -> StateDict:
    """Convert a state dict from an older timm or the original implementation, as timm does."""
    # Inception's auxiliary head is used only in training.
    if getattr(module, "AuxLogits", True) is None:
        return {key: value for key, value in state_dict.items() if not key.startswith("AuxLogits.")}
    filter_function = getattr(sys.modules[type(module).__module__], "checkpoint_filter_fn", None)
    return filter_function(state_dict, module) if filter_function else state_dict


def _build_network(
    name: str,
    pretrained_config: Mapping[str, Any],
    model_args: dict[str, Any],
    class_count: int | None,
    state_dict: StateDict,
    options: LoadOptions,
) -> LoadedCheckpoint:
    _check_architecture(name)
    field_names = {field.name for field in dataclasses.fields(PretrainedCfg)}
    config_fields = {key: value for key, value in pretrained_config.items() if key in field_names}

    def create_module(class_count: int) -> nn.Module:
        arguments = {**model_args, "num_classes": class_count}
        try:
            module: nn.Module = timm.create_model(name, pretrained_cfg=config_fields, **arguments)
        except TypeError as error:
            raise ModelError(
                f"the configuration is invalid for {name} ({get_first_line(error)}); correct it."
            ) from error
        return module

    module, class_count, wrapped_head_path = build_module(
        create_module,
        state_dict,
        name,
        class_count,
        options.new_head_class_count,
        _convert_state_dict,
    )
    # timm resolves its transform without the overrides, so that it is an independent reference.
    data_config = resolve_input_data_config(module)
    channel_count = data_config["input_size"][0]
    white_level = pretrained_config.get("white_level")
    declared = build_timm_preprocessing({**data_config, "white_level": white_level}, channel_count)
    transform = create_transform(**data_config)
    transforms.find_matching_preprocessing(transform, [declared], "pretrained_cfg", channel_count)
    preprocessing = declared.replace(**options.overrides)

    def serialize_model(labels: Labels, preprocessing: Preprocessing) -> dict[str, bytes]:
        config = {
            "architecture": name,
            "model_args": {
                key: value
                for key, value in model_args.items()
                if value is not None and key != "num_classes"
            },
            "pretrained_cfg": {
                key: pretrained_config[key]
                for key in PRESERVED_CONFIG_KEYS
                if key in pretrained_config
            },
        }
        return serialize_timm_model(
            config, module.state_dict(), preprocessing, channel_count, labels
        )

    return LoadedCheckpoint(
        module,
        name,
        preprocessing,
        class_count,
        channel_count,
        wrapped_head_path=wrapped_head_path,
        serializer=serialize_model,
    )


def _check_architecture(name: str) -> None:
    if ":" in name or not timm.is_model(name):
        raise ModelError(
            f"timm {timm.__version__} has no architecture {name}; pass a timm model name, "
            "or torchvision:NAME."
        )


def _get_imagenet_subset_labels(class_count: int) -> Labels | None:
    """Return timm's labels for ImageNet-12k or -21k, whose checkpoints declare none."""
    if class_count == 1000:
        return None
    subset = infer_imagenet_subset({"num_classes": class_count})
    if not subset:
        return None
    dataset_info = ImageNetInfo(subset)
    ids = tuple(dataset_info.label_names())
    return Labels(tuple(map(dataset_info.label_name_to_description, ids)), ids)
