"""Load any model that `AutoModelForImageClassification` supports, without running remote code."""

import inspect
import json
import re
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from models.artifacts import ModelArtifacts
from models.errors import ModelError
from models.formats.adapter import get_replacement_tensors
from models.formats.common import (
    LoadedCheckpoint,
    LoadOptions,
    create_missing_head_error,
    parse_config_labels,
)
from models.formats.image_processor import build_processor_config, infer_processor_preprocessing
from models.formats.tensor_files import StateDict, read_checkpoint
from models.labels import Labels
from models.preprocessing import Preprocessing

# Load failures are reported as a one-line `ModelError` instead.
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
# Tensors that a classifier's checkpoint may contain but that inference does not use.
UNUSED_KEY_PATTERN = re.compile(
    r"pooler\.|mask_token|position_ids|position_index|num_batches_tracked"
)


def load_checkpoint(artifacts: ModelArtifacts, options: LoadOptions) -> LoadedCheckpoint:
    model_type = artifacts.config["model_type"]
    config, network_class = _resolve_classifier(artifacts.config)
    state_dict = read_checkpoint(artifacts).state_dict
    label_config = artifacts.config
    if artifacts.adapter:
        # An adapter usually includes a head, whose classes differ from the base model's.
        adapter_tensors = get_replacement_tensors(artifacts.adapter)
        head = {key: tensor for key, tensor in adapter_tensors.items() if "classifier" in key}
        state_dict |= head
        if head:
            class_count = len([*head.values()][-1])
            if class_count != config.num_labels:
                config.num_labels = class_count
                label_config = {}
    if options.new_head_class_count:
        config.num_labels = options.new_head_class_count
        config.problem_type = None

    module, uninitialized_keys, loading_info = load_from_state_dict(
        network_class, config, state_dict
    )
    head_keys = [key for key in uninitialized_keys if "classifier" in key or "head" in key]
    # Some classifiers add a normalization layer before the head.
    is_head_only = head_keys and all(
        key in head_keys or "norm" in key for key in uninitialized_keys
    )
    has_missing_keys = set(uninitialized_keys) & set(loading_info["missing_keys"])
    if is_head_only and has_missing_keys and not options.new_head_class_count:
        raise create_missing_head_error()
    if uninitialized_keys and not (is_head_only and options.new_head_class_count):
        raise ModelError(
            f"tensor {uninitialized_keys[0]} is missing, or its shape does not match config.json; "
            "save the model again with save_pretrained."
        )
    unexpected_keys = sorted(
        key for key in loading_info["unexpected_keys"] if not UNUSED_KEY_PATTERN.search(key)
    )
    if unexpected_keys and not options.new_head_class_count:
        raise ModelError(
            f"tensor {unexpected_keys[0]} is not part of {network_class.__name__}; "
            "export a custom network to ONNX."
        )

    channel_count = getattr(config, "num_channels", 3)
    overrides = {"white_level": artifacts.config.get("white_level"), **options.overrides}
    preprocessing, assumed_fields = infer_processor_preprocessing(
        artifacts.processor_config, model_type, channel_count, overrides
    )
    assumptions = _enable_position_interpolation(module, preprocessing, channel_count)
    id2label = {str(index): name for index, name in config.id2label.items()}
    labels = parse_config_labels({**label_config, "id2label": id2label}, config.num_labels)
    return LoadedCheckpoint(
        module,
        model_type,
        preprocessing,
        config.num_labels,
        channel_count,
        labels,
        assumed_fields,
        assumptions,
        serializer=partial(serialize_transformers_model, module, artifacts.processor_config),
    )


def load_from_state_dict(
    network_class: Any, config: Any, state_dict: StateDict
) -> tuple[Any, list[str], Any]:
    """Return the network, the keys of its randomly initialized tensors, and the loading info."""
    module, loading_info = network_class.from_pretrained(
        None,
        config=config,
        state_dict=state_dict,
        dtype=torch.float32,
        output_loading_info=True,
        # Kernels are remote code from the Hub.
        use_kernels=False,
        # Report shape mismatches in `loading_info`, instead of raising with a long table.
        ignore_mismatched_sizes=True,
    )
    missing_keys = [key for key in loading_info["missing_keys"] if "num_batches_tracked" not in key]
    mismatched_keys = [key for key, *_ in loading_info["mismatched_keys"]]
    return module, sorted(missing_keys) + sorted(mismatched_keys), loading_info


def _enable_position_interpolation(
    module: Any, preprocessing: Preprocessing, channel_count: int
) -> dict[str, str]:
    """Interpolate the position embeddings of a ViT that was fine-tuned at another resolution.

    Return the assumption made, if any.
    """
    vision_config = getattr(module.config, "vision_config", module.config)
    native_size = getattr(vision_config, "image_size", preprocessing.size)
    if native_size == preprocessing.size:
        return {}
    try:
        with torch.no_grad():
            module(torch.zeros(1, channel_count, preprocessing.height, preprocessing.width))
    except (ValueError, RuntimeError):
        if {"interpolate_pos_encoding", "kwargs"} & {*inspect.signature(module.forward).parameters}:
            module.register_forward_pre_hook(_add_interpolation_argument, with_kwargs=True)
            return {
                "interpolate_pos_encoding": f"on, since the network is made for {native_size} px"
            }
    return {}


def _add_interpolation_argument(
    _: Any, inputs: Any, kwargs: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    return inputs, {**kwargs, "interpolate_pos_encoding": True}


def serialize_transformers_model(
    module: Any, processor_config: dict[str, Any], labels: Labels, preprocessing: Preprocessing
) -> dict[str, bytes]:
    """Return the files of a transformers model directory, by filename."""
    processor_config = build_processor_config(preprocessing, processor_config, module.config)
    module.config.id2label = dict(enumerate(labels.names))
    module.config.label2id = {name: index for index, name in enumerate(labels.names)}
    module.config.label_ids = list(labels.ids)
    with tempfile.TemporaryDirectory() as directory:
        module.save_pretrained(directory, max_shard_size="1000GB")
        filenames = ("config.json", "model.safetensors")
        files = {name: Path(directory, name).read_bytes() for name in filenames}
    return files | {"preprocessor_config.json": json.dumps(processor_config, indent=2).encode()}


def _resolve_classifier(config_dict: dict[str, Any]) -> tuple[Any, Any]:
    """Return the config object and the classifier class for a parsed config.json."""
    model_type = config_dict["model_type"]
    classifiers = transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING
    is_known_type = model_type in transformers.CONFIG_MAPPING
    has_remote_classifier = "AutoModelForImageClassification" in config_dict.get("auto_map", {})
    if has_remote_classifier or (not is_known_type and "auto_map" in config_dict):
        raise ModelError(
            "auto_map in config.json requires remote code, which is never run; "
            "export the model to ONNX."
        )
    if not is_known_type or transformers.CONFIG_MAPPING[model_type] not in classifiers:
        raise ModelError(
            f"transformers {transformers.__version__} has no image classifier of type "
            f"{model_type}; pass a model that AutoModelForImageClassification loads."
        )
    config = parse_transformers_config(config_dict)
    candidates = classifiers[type(config)]
    candidates = candidates if isinstance(candidates, tuple) else (candidates,)
    architectures = config_dict.get("architectures") or ()
    declared = [candidate for candidate in candidates if candidate.__name__ in architectures]
    return config, (declared or candidates)[0]


def parse_transformers_config(config_dict: dict[str, Any]) -> Any:
    """Return the config object for a parsed config.json whose `model_type` transformers has."""
    if config_dict.get("quantization_config"):
        raise ModelError(
            "quantization_config in config.json requires another library's kernels; save the "
            "model unquantized, and serve it with --precision int8."
        )

    def remove_kernel_keys(node: Any) -> Any:
        """Remove the keys that can name a Hub kernel, which would be downloaded and executed."""
        if not isinstance(node, dict):
            return node
        return {
            key: remove_kernel_keys(value)
            for key, value in node.items()
            if "_implementation" not in key
        }

    config_class = transformers.CONFIG_MAPPING[config_dict["model_type"]]
    return config_class.from_dict(remove_kernel_keys(config_dict))
