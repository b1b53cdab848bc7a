"""Read and write timm's config.json without importing timm."""

import json
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from safetensors.torch import save
from torch import Tensor

from models.errors import ModelError
from models.formats.checkpoint_metadata import CheckpointMetadata
from models.formats.common import LoadOptions
from models.labels import Labels
from models.preprocessing import Activation, Preprocessing, check_channel_count

# timm's defaults for keys that a config omits.
TIMM_DEFAULTS = {"interpolation": "bicubic", "crop_mode": "center", "crop_pct": 0.875}
PRETRAINED_FIELDS = ("interpolation", "crop_mode", "crop_pct", "mean", "std")


def get_pretrained_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `pretrained_cfg` of `config`, which early timm versions wrote at the top level."""
    return {"white_level": config.get("white_level"), **config.get("pretrained_cfg", config)}


def get_undeclared_fields(config: Mapping[str, Any]) -> frozenset[str]:
    """Return the preprocessing fields that `config` omits, which take timm's defaults."""
    pretrained_config = get_pretrained_config(config)
    keys_by_field = {"size": "input_size"} | {key: key for key in PRETRAINED_FIELDS}
    return frozenset(name for name, key in keys_by_field.items() if not pretrained_config.get(key))


def parse_custom_activation(config: Mapping[str, Any], options: LoadOptions) -> Activation | None:
    """Return the activation that custom keys in a timm config declare.

    Raise `ModelError` if a custom key declares preprocessing that conflicts with `pretrained_cfg`.
    """
    if "pretrained_cfg" not in config:
        return None
    timm_keys = ("pretrained_cfg", "model_args")
    custom_config = {key: value for key, value in config.items() if key not in timm_keys}
    declared = CheckpointMetadata(custom_config, options.get_overridden_fields()).parse_fields()
    activation: Activation | None = declared.pop("activation", None)
    preprocessing = build_timm_preprocessing(get_pretrained_config(config), 3)
    for name in declared.keys() - options.get_overridden_fields():
        if preprocessing.replace(**{name: declared[name]}) != preprocessing:
            raise ModelError(
                f"config.json declares {name}={declared[name]}, but its pretrained_cfg implies "
                f"{getattr(preprocessing, name)}; move the value into pretrained_cfg."
            )
    return activation


def build_timm_preprocessing(
    pretrained_config: Mapping[str, Any],
    channel_count: int,
    size: int | Sequence[int] | None = None,
) -> Preprocessing:
    """Build the preprocessing of a `pretrained_cfg`. `size` overrides a stale `input_size`."""
    check_channel_count(channel_count)
    keys = (*PRETRAINED_FIELDS, "white_level")
    declared = {key: pretrained_config[key] for key in keys if pretrained_config.get(key)}
    size = size or pretrained_config.get("input_size", (3, 224, 224))[1:]
    preprocessing = Preprocessing.model_validate({**TIMM_DEFAULTS, **declared, "size": size})
    if channel_count == 1:
        # Average over the channels, as timm does for a grayscale model adapted from an RGB one.
        mean = fmean(preprocessing.mean)
        std = fmean(preprocessing.std)
        return preprocessing.replace(mean=(mean,), std=(std,))
    return preprocessing


def serialize_timm_model(
    architecture_config: Mapping[str, Any],
    state_dict: Mapping[str, Tensor],
    preprocessing: Preprocessing,
    channel_count: int,
    labels: Labels,
) -> dict[str, bytes]:
    """Return the files of a timm model directory, by filename."""
    class_count = len(labels.ids)
    pretrained_config = {
        **architecture_config.get("pretrained_cfg", {}),
        "num_classes": class_count,
        "input_size": [channel_count, preprocessing.height, preprocessing.width],
        **preprocessing.model_dump(include=set(PRETRAINED_FIELDS)),
    }
    config = {
        **architecture_config,
        "num_classes": class_count,
        "label_names": labels.ids,
        "pretrained_cfg": pretrained_config,
    }
    if labels.names != labels.ids:
        config["label_descriptions"] = dict(zip(labels.ids, labels.names, strict=True))
    if preprocessing.white_level:
        config["white_level"] = preprocessing.white_level
    return {
        "model.safetensors": save(
            {key: tensor.cpu().contiguous().clone() for key, tensor in state_dict.items()}
        ),
        "config.json": (json.dumps(config, indent=2, ensure_ascii=False) + "\n").encode(),
    }
