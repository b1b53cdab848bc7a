"""Run `train`: fit a linear probe, fine-tune a Mixer, or train a Mixer from scratch."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from app.datasets.layouts import drop_empty_classes, load_training_splits
from app.datasets.options import TableOptions
from app.datasets.splits import (
    Split,
    check_class_sizes,
    detect_multi_label,
    drop_classes,
    drop_rare_classes,
    get_flag_class_key,
    merge_classes,
)
from app.engine.devices import choose_device
from app.errors import UsageError
from app.evaluation.report.writers import resolve_output_path, write_predictions_csv
from app.evaluation.thresholds import explain_missed_target, select_confidence_threshold
from app.settings import DeviceSettings
from app.telemetry.progress import format_truncated_list
from app.training import backbones
from app.training.base_model import read_base_model
from app.training.classes import (
    check_no_missing_classes,
    choose_labels,
    find_missing_classes,
    get_saved_labels,
)
from app.training.mixer.dimensions import MixerDimensions
from app.training.mixer.run import train_mixer
from app.training.options import FROM_SCRATCH, TrainingOptions
from app.training.probe_training import embed_dataset, train_linear_probe
from app.training.result import TrainingResult
from app.training.run_directory import RunDirectory
from models.artifacts import BUNDLED_MODEL, ModelArtifacts, is_vision_language_config
from models.formats.mixer import MIXER_ARCHITECTURE as MIXER
from models.labels import Labels
from models.model import Model

logger = logging.getLogger("mixserve")


@dataclass(frozen=True)
class TrainingJob:
    """The arguments of one training run."""

    data_path: Path
    validation_path: Path | None
    table_options: TableOptions
    options: TrainingOptions
    dimensions: MixerDimensions
    settings: DeviceSettings


def train_model(job: TrainingJob, run_directory: RunDirectory) -> dict[str, Any]:
    """Train a model and return its report. Publish it unless the report has `missed_target`."""
    options = job.options
    settings = job.settings
    is_from_scratch = _check_flags(job, run_directory)
    training, validation = load_training_splits(
        job.data_path, job.validation_path, job.table_options, run_directory.path
    )
    data_classes = [*training.classes]
    training = drop_classes(training, options.drop_classes)
    validation = validation and drop_classes(validation, options.drop_classes)
    is_multi_label = detect_multi_label([training, validation], job.table_options.multi_label)
    artifacts = None
    if not is_from_scratch:
        artifacts, settings = read_base_model(options.base_model, run_directory, settings)
    flag_classes = [(name, list[Path]()) for name in settings.classes]
    training = replace(training, classes=merge_classes([*training.classes.items(), *flag_classes]))
    if is_multi_label:
        training, validation = drop_rare_classes(training, validation)
    elif not (artifacts and is_vision_language_config(artifacts.config)):
        training = _drop_zero_shot_classes(training, validation)
    logger.info("Training on %s", training.format_summary())
    if validation:
        logger.info("Validating on %s", validation.format_summary())
    splits = training, validation
    labels, target_accuracy = _resolve_labels_and_target(
        training, data_classes, artifacts, run_directory, job
    )
    model = (
        backbones.build_model_with_new_head(artifacts, len(labels.ids), settings)
        if artifacts
        else None
    )
    # Without --from, a linear probe on a Mixer is retrained as a linear probe.
    is_updating_probe = not options.base_model and "familiarity" in run_directory.previous_config
    is_head_only = options.head_only or is_updating_probe
    if artifacts and model and (model.metadata.architecture != MIXER or is_head_only):
        model_name = model.metadata.name
        _reject_mixer_flags(options, model_name)
        logger.info("Training a linear probe on %s", model_name)
        model, zero_shot_weights = _prepare_backbone(model, artifacts, labels, settings)
        # The file contents use as much memory as the network itself.
        del artifacts
        dataset = embed_dataset(model, splits, labels.ids, is_multi_label, settings)
        result = train_linear_probe(model, dataset, labels, zero_shot_weights, options.seed)
    else:
        if is_multi_label or options.suspects:
            feature = "--suspects" if options.suspects else "Multi-label training"
            raise UsageError(
                f"{feature} requires a linear probe. Add --head-only, or choose another --from."
            )
        options = options.model_copy(update={"base_model": artifacts and artifacts.spec})
        result = train_mixer(
            model, splits, labels, run_directory, options, job.dimensions, settings
        )
    return _publish_result(result, target_accuracy, run_directory, options.suspects)


def _publish_result(
    result: TrainingResult,
    target_accuracy: float | None,
    run_directory: RunDirectory,
    label_errors_path: Path | None,
) -> dict[str, Any]:
    """Return the report. Publish the model last, so that a failed run replaces no model."""
    predictions = result.selection_metrics.outcomes
    confidence_threshold = (
        select_confidence_threshold(predictions, target_accuracy) if target_accuracy else None
    )
    report = result.build_report(confidence_threshold)
    if label_errors_path:
        write_predictions_csv(label_errors_path, "--suspects", result.rank_label_errors())
    if target_accuracy and confidence_threshold is None:
        return report | {"missed_target": explain_missed_target(predictions, target_accuracy)}
    run_directory.publish_model(result.build_model_files(target_accuracy, confidence_threshold))
    return report


def _check_flags(job: TrainingJob, run_directory: RunDirectory) -> bool:
    """Reject incompatible flags, and return whether they select a Mixer from scratch."""
    options = job.options
    settings = job.settings
    choose_device(settings.device)
    if settings.precision != "auto":
        raise UsageError(
            f"--precision {settings.precision} does not apply to training, which uses fp32 on a "
            "CPU and mixed precision on a GPU. Use --precision auto."
        )
    if options.suspects:
        resolve_output_path(options.suspects, "--suspects")
    # These two do not imply a Mixer: every model has an image size, and dropout is a regularizer.
    dimensions = job.dimensions.model_copy(update={"image_size": None, "dropout": None})
    if options.base_model == FROM_SCRATCH or (
        dimensions.has_overrides() and not options.base_model
    ):
        if options.head_only or settings.architecture:
            raise UsageError(
                "--head-only and --architecture require a base model. Add --from MODEL."
            )
        if settings.classes or settings.prompt:
            raise UsageError(
                "--classes and --prompt require a zero-shot model, but a Mixer has no text "
                "encoder. Omit them."
            )
        logger.info("Training a Mixer from scratch")
        return True
    if dimensions.has_overrides() or job.dimensions.dropout is not None:
        raise UsageError("Mixer dimensions and --dropout require --from scratch. Omit them.")
    if not (options.base_model or run_directory.previous_config):
        _reject_mixer_flags(options, "the default backbone")
    return False


def _reject_mixer_flags(options: TrainingOptions, model_name: str) -> None:
    if flags := options.get_mixer_flags():
        raise UsageError(
            f"{' and '.join(flags)} cannot apply to a linear probe on {model_name}. Omit "
            f"{'it' if len(flags) == 1 else 'them'}, or train a Mixer with "
            f"--from {FROM_SCRATCH}, which requires thousands of images."
        )


def _drop_zero_shot_classes(training: Split, validation: Split | None) -> Split:
    """Drop the classes with no training image, for a model that has no text encoder."""
    training = drop_empty_classes(training)
    if not validation:
        check_class_sizes({name: len(paths) for name, paths in training.classes.items()})
    elif untrained_classes := sorted(validation.classes.keys() - training.classes):
        raise UsageError(
            f"Class {untrained_classes[0]} has only validation images. Add training images for it."
        )
    return training


def _resolve_labels_and_target(
    training: Split,
    data_classes: list[str],
    artifacts: ModelArtifacts | None,
    run_directory: RunDirectory,
    job: TrainingJob,
) -> tuple[Labels, float | None]:
    """Return the labels and the target accuracy, inheriting from the --from and --out models."""
    class_ids = list(training.classes)
    dropped_classes = job.options.drop_classes
    configs = {str(run_directory.path): run_directory.previous_config}
    if artifacts and artifacts.spec != BUNDLED_MODEL:
        base_labels = get_saved_labels(artifacts.config)
        if base_labels:
            is_related = len(find_missing_classes(class_ids, base_labels)) < len(base_labels.ids)
            # A Mixer's layers transfer to an unrelated task, but a linear probe does not.
            if is_related or artifacts.ood_detector_bytes:
                configs = {artifacts.spec: artifacts.config} | configs
    labels_by_model = {
        model_name: previous_labels
        for model_name, config in configs.items()
        if (previous_labels := get_saved_labels(config))
    }
    known_classes = [*data_classes]
    for model_labels in labels_by_model.values():
        known_classes += model_labels.names + model_labels.ids
    unknown_classes = [
        name
        for name in dropped_classes
        if get_flag_class_key(name) not in map(get_flag_class_key, known_classes)
    ]
    if unknown_classes:
        raise UsageError(
            f"--drop-classes lists {format_truncated_list(unknown_classes)}, "
            "which is not a known class of the data or of a previous model."
        )
    for model_name, model_labels in labels_by_model.items():
        check_no_missing_classes([*class_ids, *dropped_classes], model_labels, model_name)
    inherited_labels = next(iter(labels_by_model.values()), None)
    labels = choose_labels(class_ids, job.settings.labels, inherited_labels)
    target_accuracy = job.options.target_accuracy
    if target_accuracy is None:
        previous_targets = (config.get("target_accuracy") for config in configs.values())
        target_accuracy = next(filter(None, previous_targets), None)
        if target_accuracy:
            logger.info("Keeping the previous model's --target-accuracy %s", target_accuracy)
    return labels, target_accuracy


def _prepare_backbone(
    model: Model, artifacts: ModelArtifacts, labels: Labels, settings: DeviceSettings
) -> tuple[Model, Tensor | None]:
    """Return `model` without its center crop and text encoder, and any zero-shot weights."""
    zero_shot_weights = backbones.build_zero_shot_head(model, labels.names, settings.prompt)
    if zero_shot_weights is None:
        zero_shot_weights = backbones.load_stored_zero_shot_weights(model, artifacts, labels)
    uncropped_model = backbones.disable_center_crop(model, settings)
    return replace(uncropped_model, text_encoder=None), zero_shot_weights
