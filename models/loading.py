"""Build a `Model` from its artifacts: detect the format, and load the checkpoint."""

import json
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import nn

from models.artifacts import (
    ModelArtifacts,
    is_timm_config,
    is_vision_language_config,
    read_artifacts,
)
from models.assembly import assemble_model
from models.errors import ModelError, translate_load_errors
from models.formats.adapter import merge_adapter
from models.formats.common import TORCHVISION_PREFIX, LoadedCheckpoint, LoadOptions
from models.formats.mixer import is_standard_mixer
from models.formats.timm_config import parse_custom_activation
from models.labels import (
    build_numbered_labels,
)
from models.metadata import IMAGE_ENCODER_TYPES
from models.model import Model
from models.output_redirection import suppress_stdout

LATEST_FORMAT_VERSION = 4


def load_model(spec: str, label_file: Path | None = None, **options: Any) -> Model:
    """Read and build the model that a `--model` value names. `options` are `LoadOptions` fields."""
    return build_model(read_artifacts(spec, label_file), LoadOptions(**options))


def build_model(artifacts: ModelArtifacts, options: LoadOptions) -> Model:
    options = replace(options, has_label_file=bool(artifacts.label_file))
    with translate_load_errors(artifacts.spec), suppress_stdout():
        format_version = artifacts.config.get("mixserve_format", LATEST_FORMAT_VERSION)
        if format_version > LATEST_FORMAT_VERSION:
            raise ModelError(
                f"config.json has mixserve_format={format_version}, but this version supports "
                f"up to {LATEST_FORMAT_VERSION}; upgrade mixserve."
            )
        if artifacts.adapter and options.new_head_class_count:
            artifacts = _build_merged_artifacts(artifacts, options)
        if artifacts.is_onnx:
            from models.formats.exported import extract_export_metadata  # slow to import

            artifacts = extract_export_metadata(artifacts)
        checkpoint = _load_checkpoint(artifacts, options)
        if (options.classes or options.prompt) and not checkpoint.text_encoder:
            raise ModelError(
                "--classes and --prompt require a zero-shot model (CLIP or SigLIP), but "
                f"{checkpoint.architecture} has no text encoder; "
                "use --labels to rename its classes."
            )
        if options.new_head_class_count:
            checkpoint = replace(checkpoint, labels=None, activation="softmax")
        return assemble_model(artifacts, options, checkpoint)


def _load_checkpoint(artifacts: ModelArtifacts, options: LoadOptions) -> LoadedCheckpoint:
    # Import only the required format: timm and transformers each take seconds to import.
    format_module = import_module(f"models.formats.{_detect_format(artifacts, options)}")
    # Seed the initialization of an untrained head, since its model version is deterministic.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        checkpoint: LoadedCheckpoint = format_module.load_checkpoint(artifacts, options)
        if artifacts.adapter and isinstance(checkpoint.network, nn.Module):
            merge_adapter(checkpoint.network, artifacts.adapter)
    if is_timm_config(artifacts.config):
        activation = parse_custom_activation(artifacts.config, options)
        return replace(checkpoint, activation=checkpoint.activation or activation)
    return checkpoint


def _build_merged_artifacts(artifacts: ModelArtifacts, options: LoadOptions) -> ModelArtifacts:
    """Return the artifacts that saving the model after merging its adapter would produce."""
    checkpoint = _load_checkpoint(artifacts, replace(options, new_head_class_count=None))
    assert checkpoint.serializer
    files = checkpoint.serializer(
        build_numbered_labels(checkpoint.class_count), checkpoint.preprocessing
    )
    weight_files = {"model.safetensors": files["model.safetensors"]}
    config = json.loads(files["config.json"])
    return replace(artifacts, weight_files=weight_files, config=config, adapter=None)


def _detect_format(artifacts: ModelArtifacts, options: LoadOptions) -> str:
    """Return the name of the module in `models.formats` that loads `artifacts`."""
    config = artifacts.config
    if artifacts.is_onnx:
        if options.new_head_class_count:
            raise ModelError("an ONNX file has no embedding to train on; pass a torch model.")
        if options.head_activation:
            raise ModelError("an ONNX graph includes every layer; remove --head-activation.")
        return "exported" if "mixserve_export" in config else "onnx"
    if not config:
        return "checkpoint"
    declared_architecture = (
        config["architecture"]
        if is_timm_config(config)
        else f"transformers' {config['model_type']}"
    )
    if options.architecture and options.architecture.partition(".")[0] != declared_architecture:
        raise ModelError(
            f"--architecture is {options.architecture}, but config.json declares "
            f"{declared_architecture}; remove --architecture, or move the weight file to "
            "another directory."
        )
    if not is_timm_config(config):
        is_zero_shot = is_vision_language_config(config) and not artifacts.adapter
        if is_zero_shot or config["model_type"] in IMAGE_ENCODER_TYPES:
            return "vision_language"
        return "transformers"
    if declared_architecture.startswith(TORCHVISION_PREFIX):
        return "torchvision"
    return "mixer" if is_standard_mixer(config) else "timm"
