"""Load the backbone for a linear probe, and compute the zero-shot weights of class names."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from app.datasets.splits import get_class_key
from app.pipeline.loading import build_load_options, log_assumed_values
from app.settings import DeviceSettings
from app.training.classes import get_saved_labels
from models.artifacts import ModelArtifacts, read_artifacts
from models.errors import ModelError
from models.labels import Labels
from models.loading import build_model
from models.model import Model
from models.text_encoder import DEFAULT_PROMPT, build_prompts

DEFAULT_BACKBONE = "google/siglip2-base-patch16-224"
SMALL_BACKBONE = "facebook/dinov2-small"


def read_backbone(spec: str | None) -> ModelArtifacts:
    """Read the model that `spec` names, or `DEFAULT_BACKBONE` if it is None."""
    try:
        return read_artifacts(spec or DEFAULT_BACKBONE)
    except ModelError as error:
        if spec:
            raise
        raise ModelError(f"{error} To train without a download, add --from scratch.") from error


def build_model_with_new_head(
    artifacts: ModelArtifacts, class_count: int, settings: DeviceSettings
) -> Model:
    model = build_model(
        artifacts, replace(build_load_options(settings), new_head_class_count=class_count)
    )
    log_assumed_values(model.metadata)
    return model


def disable_center_crop(model: Model, settings: DeviceSettings) -> Model:
    """Return `model` without its center crop, unless `settings` or a previous run set the crop."""
    overrides: dict[str, object] = {}
    if not (settings.crop_mode or settings.crop_pct or model.metadata.training_record):
        overrides = {"crop_mode": "squash", "crop_pct": 1}
    elif settings.crop_mode == "squash" and not settings.crop_pct:
        overrides = {"crop_pct": 1}
    preprocessing = model.metadata.preprocessing.replace(**overrides)
    return replace(model, metadata=replace(model.metadata, preprocessing=preprocessing))


def build_zero_shot_head(
    model: Model, class_names: Sequence[str], prompt: str | None
) -> Tensor | None:
    """Return the zero-shot weights for `class_names`, or None if `model` has no text encoder."""
    prompts = build_prompts(class_names, prompt or DEFAULT_PROMPT)
    return (
        torch.tensor(model.text_encoder.encode_prompts_cached(prompts))
        if model.text_encoder
        else None
    )


def load_stored_zero_shot_weights(
    model: Model, artifacts: ModelArtifacts, labels: Labels
) -> Tensor | None:
    """Return the zero-shot weights that `train` stored with `model`, in the order of `labels`."""
    record = model.metadata.training_record
    previous_labels = get_saved_labels(artifacts.config)
    if not (record and previous_labels and record.zero_shot_weights is not None):
        return None
    stored_weights = torch.tensor(record.zero_shot_weights)
    index_by_key = {get_class_key(name): index for index, name in enumerate(previous_labels.names)}
    index_by_key |= {
        get_class_key(class_id): index for index, class_id in enumerate(previous_labels.ids)
    }
    # A trained model has no text encoder, so a new class gets the mean, which favors no image.
    mean_weight = stored_weights.mean(0)
    indices = (index_by_key.get(get_class_key(class_id)) for class_id in labels.ids)
    return torch.stack(
        [mean_weight if index is None else stored_weights[index] for index in indices]
    )
