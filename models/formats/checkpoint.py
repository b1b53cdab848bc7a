"""Load a weight file or training checkpoint that has no config.json."""

from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from typing import Any

from models.artifacts import ModelArtifacts
from models.errors import OPEN_CLIP_MESSAGE, ModelError
from models.formats import mixer
from models.formats.checkpoint_metadata import CheckpointMetadata
from models.formats.common import (
    DECLARABLE_FIELDS,
    TORCHVISION_PREFIX,
    LoadedCheckpoint,
    LoadOptions,
)
from models.formats.tensor_files import StateDict, read_checkpoint
from models.preprocessing import IMAGENET_MEAN, IMAGENET_STD


def load_checkpoint(artifacts: ModelArtifacts, options: LoadOptions) -> LoadedCheckpoint:
    raw_checkpoint = read_checkpoint(artifacts)
    state_dict = raw_checkpoint.state_dict
    if "logit_scale" in state_dict and any(key.startswith("visual.") for key in state_dict):
        raise ModelError(OPEN_CLIP_MESSAGE)
    # timm writes its arguments to both the checkpoint and args.yaml, and a later run may have
    # overwritten args.yaml.
    has_arguments = {"args", "hyper_parameters"} & raw_checkpoint.metadata.keys()
    sidecar_metadata = {} if has_arguments else artifacts.sidecar_metadata
    metadata = CheckpointMetadata(
        {**raw_checkpoint.metadata, **sidecar_metadata}, options.get_overridden_fields()
    )
    declared = metadata.parse_fields()
    activation = declared.pop("activation", None)
    if artifacts.processor_config:
        from models.formats.image_processor import infer_processor_preprocessing  # slow to import

        preprocessing, assumed_fields = infer_processor_preprocessing(
            artifacts.processor_config, "", 3, options.overrides
        )
        declared |= preprocessing.model_dump(exclude=set(assumed_fields))
    overrides = {**_infer_script_defaults(metadata), **declared, **options.overrides}
    checkpoint = _build_network(state_dict, metadata, replace(options, overrides=overrides))
    labels = metadata.parse_labels(checkpoint.class_count)
    declared_fields = set(declared)
    if activation:
        declared_fields.add("activation")
    if labels:
        declared_fields.add("labels")
    assumed_fields = checkpoint.assumed_fields - declared_fields
    return replace(checkpoint, labels=labels, activation=activation, assumed_fields=assumed_fields)


def _build_network(
    state_dict: StateDict, metadata: CheckpointMetadata, options: LoadOptions
) -> LoadedCheckpoint:
    def load_architecture(name: str) -> LoadedCheckpoint:
        library = "torchvision" if name.startswith(TORCHVISION_PREFIX) else "timm"
        format_module = import_module(f"models.formats.{library}")
        name = name.removeprefix(TORCHVISION_PREFIX)
        checkpoint: LoadedCheckpoint = format_module.load_architecture(
            name, state_dict, metadata, options
        )
        return checkpoint

    declared_name = _get_declared_architecture(metadata)
    if options.architecture:
        # The declared name may add a pretrained tag, which selects that model's preprocessing.
        if declared_name and declared_name.partition(".")[0] == options.architecture:
            return load_architecture(declared_name)
        return load_architecture(options.architecture)
    if declared_name:
        # A Mixer whose dimensions do not match its name can still be built from its tensor shapes.
        is_variant = declared_name.startswith(("gmixer", "convmixer"))
        if is_variant or "mixer" not in declared_name.lower():
            return load_architecture(declared_name)
        with suppress(ModelError):
            return load_architecture(declared_name)
    return replace(
        mixer.load_mixer_state_dict(state_dict, options), assumed_fields=DECLARABLE_FIELDS
    )


def _get_declared_architecture(metadata: CheckpointMetadata) -> str | None:
    """Return the architecture name recorded by the timm or torchvision training script."""
    name = metadata.get("model")
    if not isinstance(name, str):
        return None
    if "val_resize_size" in metadata:
        return TORCHVISION_PREFIX + name
    return name if name == metadata.get("arch") or "gp" in metadata else None


def _infer_script_defaults(metadata: CheckpointMetadata) -> dict[str, Any]:
    """Infer the preprocessing that well-known training scripts apply but do not record."""
    imagenet_defaults = {"mean": IMAGENET_MEAN, "std": IMAGENET_STD, "crop_mode": "center"}
    if "val_resize_size" in metadata:
        return imagenet_defaults
    input_size = metadata.get("input_size")
    if not ("nb_classes" in metadata and isinstance(input_size, int)):
        return {}
    # DeiT's script and its derivatives: MAE, BEiT and ConvNeXt.
    defaults = imagenet_defaults | {"interpolation": "bicubic", "crop_pct": 0.875}
    if metadata.get("imagenet_default_mean_and_std") is False:
        defaults |= {"mean": (0.5,) * 3, "std": (0.5,) * 3}
    if input_size <= 32 or (input_size >= 384 and "crop_pct" in metadata):
        return defaults | {"crop_mode": "squash", "crop_pct": 1.0}
    return defaults | ({"crop_pct": 1.0} if input_size > 224 and "global_pool" in metadata else {})
