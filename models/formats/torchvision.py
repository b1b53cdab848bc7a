"""Load the state dict of a torchvision classifier."""

from dataclasses import replace
from typing import Any

import torchvision
from torch import nn

from models import transforms
from models.artifacts import ModelArtifacts
from models.errors import ModelError
from models.formats.checkpoint_metadata import CheckpointMetadata
from models.formats.common import (
    DECLARABLE_FIELDS,
    TORCHVISION_PREFIX,
    LoadedCheckpoint,
    LoadOptions,
    parse_config_labels,
)
from models.formats.state_dicts import build_module
from models.formats.tensor_files import StateDict, read_checkpoint
from models.formats.timm_config import (
    build_timm_preprocessing,
    get_pretrained_config,
    serialize_timm_model,
)
from models.labels import Labels
from models.preprocessing import Preprocessing, compute_crop_pct

# Their pretrained weights, and models fine-tuned from them, require `transform_input=True`.
INCEPTION_ARCHITECTURES = ("googlenet", "inception_v3")


def load_checkpoint(artifacts: ModelArtifacts, options: LoadOptions) -> LoadedCheckpoint:
    """Load a directory that `train` wrote: a state dict, and a config.json in timm's format."""
    name = artifacts.config["architecture"].removeprefix(TORCHVISION_PREFIX)
    preprocessing = build_timm_preprocessing(get_pretrained_config(artifacts.config), 3)
    checkpoint = _build_network(name, read_checkpoint(artifacts).state_dict, preprocessing, options)
    labels = (
        None
        if options.new_head_class_count
        else parse_config_labels(artifacts.config, checkpoint.class_count)
    )
    return replace(checkpoint, labels=labels)


def load_architecture(
    name: str, state_dict: StateDict, metadata: CheckpointMetadata, options: LoadOptions
) -> LoadedCheckpoint:
    if name not in torchvision.models.list_models(torchvision.models):
        raise ModelError(f"torchvision has no classifier {name}; pass a name such as resnet50.")
    # torchvision's training script records whether it started from pretrained weights.
    is_from_script = "val_resize_size" in metadata
    is_pretrained = not is_from_script or bool(
        metadata.get("weights") or metadata.get("pretrained")
    )
    if not is_pretrained and name in INCEPTION_ARCHITECTURES and options.new_head_class_count:
        raise ModelError(
            f"a {name} that was trained from scratch is not supported as a backbone; "
            "choose another model."
        )
    preprocessing = _get_default_preprocessing(name)
    checkpoint = _build_network(name, state_dict, preprocessing, options, is_pretrained)
    assumptions = {}
    if name in INCEPTION_ARCHITECTURES and not is_from_script:
        assumptions["transform_input"] = "on, as in torchvision's published weights"
    return replace(checkpoint, assumed_fields=DECLARABLE_FIELDS, other_assumptions=assumptions)


def _build_network(
    name: str,
    state_dict: StateDict,
    preprocessing: Preprocessing,
    options: LoadOptions,
    is_pretrained: bool = True,
) -> LoadedCheckpoint:
    architecture = TORCHVISION_PREFIX + name
    preprocessing = preprocessing.replace(**options.overrides)
    arguments: dict[str, Any] = {}
    if name in INCEPTION_ARCHITECTURES:
        # The auxiliary heads are used only in training.
        state_dict = {key: value for key, value in state_dict.items() if "aux" not in key.lower()}
        arguments = {"aux_logits": False, "transform_input": is_pretrained, "init_weights": False}
    elif name.startswith("vit_"):
        arguments = {"image_size": preprocessing.height}

    def create_module(class_count: int) -> nn.Module:
        module: nn.Module = torchvision.models.get_model(name, num_classes=class_count, **arguments)
        return module

    def serialize_model(labels: Labels, preprocessing: Preprocessing) -> dict[str, bytes]:
        config = {"architecture": architecture}
        return serialize_timm_model(config, module.state_dict(), preprocessing, 3, labels)

    module, class_count, wrapped_head_path = build_module(
        create_module, state_dict, architecture, None, options.new_head_class_count
    )
    return LoadedCheckpoint(
        module,
        architecture,
        preprocessing,
        class_count,
        wrapped_head_path=wrapped_head_path,
        serializer=serialize_model,
    )


def _get_default_preprocessing(name: str) -> Preprocessing:
    """Return the preprocessing of the architecture's default weights."""
    transform = torchvision.models.get_model_weights(name)["DEFAULT"].transforms()
    [crop_side] = transform.crop_size
    [resized_side] = transform.resize_size
    preprocessing = Preprocessing(
        size=crop_side,
        interpolation=transform.interpolation.value,
        crop_mode="center",
        crop_pct=compute_crop_pct(crop_side, resized_side),
        mean=transform.mean,
        std=transform.std,
    )
    return transforms.find_matching_preprocessing(
        transform, [preprocessing], "torchvision's transform"
    )
