"""Select the base model for `train`: `--from`, the model being replaced, or the default."""

import logging

import torch

from app.settings import DeviceSettings
from app.training import backbones
from app.training.run_directory import RunDirectory
from models.artifacts import ModelArtifacts, read_artifacts
from models.errors import ModelError
from models.formats.common import LoadOptions
from models.formats.tensor_files import read_checkpoint
from models.loading import build_model

logger = logging.getLogger("mixserve")


def read_base_model(
    spec: str | None, run_directory: RunDirectory, settings: DeviceSettings
) -> tuple[ModelArtifacts, DeviceSettings]:
    """Return the base model, and `settings` with any preprocessing that it inherits."""
    if spec:
        return backbones.read_backbone(spec), settings
    if not run_directory.previous_config:
        logger.info(
            "Starting from %s; --from %s is smaller and faster",
            backbones.DEFAULT_BACKBONE,
            backbones.SMALL_BACKBONE,
        )
        return backbones.read_backbone(None), settings
    logger.info(
        "Keeping the backbone and preprocessing of %s; --from selects another", run_directory.path
    )
    previous_artifacts = read_artifacts(str(run_directory.path))
    default_artifacts = _find_default_backbone(previous_artifacts)
    if not default_artifacts:
        return previous_artifacts, settings
    preprocessing = build_model(previous_artifacts, LoadOptions()).metadata.preprocessing
    inherited = preprocessing.model_dump(include=set(DeviceSettings.model_fields))
    if settings.crop_mode:
        del inherited["crop_pct"]
    overrides = {name: value for name, value in inherited.items() if not getattr(settings, name)}
    return default_artifacts, settings.model_copy(update=overrides)


def _find_default_backbone(previous_artifacts: ModelArtifacts) -> ModelArtifacts | None:
    """Return the default backbone if `previous_artifacts` has the same image encoder.

    A model directory has no text encoder, which a new class's zero-shot weights require.
    """
    if previous_artifacts.config.get("model_type") != "siglip_vision_model":
        return None
    try:
        default_artifacts = backbones.read_backbone(None)
    except ModelError:
        return None
    expected_state = {
        key.removeprefix("vision_model."): tensor
        for key, tensor in read_checkpoint(default_artifacts).state_dict.items()
    }
    for key, tensor in read_checkpoint(previous_artifacts).state_dict.items():
        name = key.removeprefix("vision_model.")
        is_equal = name in expected_state and torch.equal(expected_state[name], tensor)
        if not (is_equal or name.startswith("classifier.")):
            return None
    return default_artifacts
