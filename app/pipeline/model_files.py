"""All files that determine a model's predictions, read once so that workers can receive them."""

from dataclasses import dataclass, field
from pathlib import Path

from app.errors import ServiceError, UsageError
from app.settings import ModelSettings
from models.artifacts import ModelArtifacts, read_artifacts

MAX_CALIBRATION_IMAGES = 64


@dataclass(frozen=True)
class ModelFiles:
    artifacts: ModelArtifacts
    # Encoded images for int8 calibration.
    calibration_images: list[bytes] = field(repr=False)


def read_model_files(settings: ModelSettings) -> ModelFiles:
    if settings.calibration and settings.precision != "int8":
        raise UsageError(
            f"--calibration applies only to int8, but --precision is {settings.precision}; "
            "add --precision int8."
        )
    images = _read_calibration_images(settings.calibration) if settings.calibration else []
    return ModelFiles(read_artifacts(settings.model, settings.labels), images)


def _read_calibration_images(directory: Path) -> list[bytes]:
    """Read images at evenly spaced indices in `directory`, so that all classes are sampled."""
    from app.images.discovery import find_images, read_image  # this module imports torch

    paths = list(find_images(directory)) if directory.is_dir() else []
    if not paths:
        raise UsageError(
            f"--calibration {directory} has no images; pass a directory of representative images."
        )
    sample_count = min(len(paths), MAX_CALIBRATION_IMAGES)
    try:
        return [
            read_image(paths[index * len(paths) // sample_count]) for index in range(sample_count)
        ]
    except ServiceError as error:
        raise UsageError(
            f"An image in --calibration {directory} cannot be read. {error}"
        ) from error
