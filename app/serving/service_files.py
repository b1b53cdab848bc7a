"""Reads model files and API keys at startup and on SIGHUP, as one snapshot for all workers."""

import hashlib
from dataclasses import dataclass, field, replace
from pathlib import Path

from app.errors import UsageError
from app.pipeline.model_files import ModelFiles, read_model_files
from app.serving.config import read_config
from app.settings import ModelSettings, Settings
from models.errors import ModelError, get_first_line


@dataclass(frozen=True)
class ModelSnapshot:
    """A model's settings and files, read but not yet loaded."""

    settings: ModelSettings
    # A hash of the settings and files, so that a reload can skip an unchanged model.
    content_hash: str
    # None in a worker that uses an engine process, which finds the model by `content_hash`.
    files: ModelFiles | None


def _create_snapshot(settings: ModelSettings, files: ModelFiles) -> ModelSnapshot:
    artifacts = files.artifacts
    model_settings = settings.model_dump(include=set(ModelSettings.model_fields))
    digest = hashlib.sha256(repr((model_settings, artifacts)).encode())
    auxiliary_files = (
        artifacts.ood_detector_bytes or b"",
        *artifacts.tokenizer_files.values(),
        *files.calibration_images,
    )
    for content in (artifacts.sha256.encode(), *auxiliary_files):
        digest.update(content)
    return ModelSnapshot(settings, digest.hexdigest(), files)


@dataclass(frozen=True)
class ServiceFiles:
    # By model name. The first is the default model.
    models: dict[str, ModelSnapshot]
    # Digests have a fixed length, so comparing them does not leak the length of a key.
    key_digests: tuple[bytes, ...] = field(repr=False)

    def omit_model_files(self) -> "ServiceFiles":
        models = {name: replace(snapshot, files=None) for name, snapshot in self.models.items()}
        return replace(self, models=models)

    def count_weight_bytes(self) -> int:
        return sum(
            len(content)
            for snapshot in self.models.values()
            if snapshot.files
            for content in snapshot.files.artifacts.weight_files.values()
        )


def read_service_files(settings: Settings) -> ServiceFiles:
    api_keys = [settings.api_key.get_secret_value()] if settings.api_key else []
    api_keys += _read_api_keys(settings.api_key_file) if settings.api_key_file else []
    key_digests = tuple(hashlib.sha256(key.encode()).digest() for key in api_keys)
    if not settings.config:
        files = read_model_files(settings)
        return ServiceFiles({files.artifacts.name: _create_snapshot(settings, files)}, key_digests)
    snapshots = {}
    for name, model_settings in read_config(settings.config, settings).items():
        try:
            files = read_model_files(model_settings)
        except (ModelError, UsageError) as error:
            raise UsageError(f"{settings.config}: models.{name}: {error}") from error
        artifacts = replace(files.artifacts, name=name)
        snapshots[name] = _create_snapshot(
            model_settings, ModelFiles(artifacts, files.calibration_images)
        )
    return ServiceFiles(snapshots, key_digests)


def _read_api_keys(path: Path) -> list[str]:
    """Read one API key per line. Skip comment lines, which would be guessable keys."""
    encoding_message = f"--api-key-file {path} is not UTF-8; save it with UTF-8 encoding."
    try:
        lines = [line.strip() for line in path.read_text("utf-8-sig").splitlines()]
    except OSError as error:
        raise UsageError(
            f"--api-key-file {path} cannot be read ({get_first_line(error)})."
        ) from error
    except UnicodeError as error:
        raise UsageError(encoding_message) from error
    api_keys = [line for line in lines if line and not line.startswith("#")]
    if not api_keys:
        raise UsageError(f"--api-key-file {path} contains no key; write one key per line.")
    if any("\0" in key for key in api_keys):
        raise UsageError(encoding_message)
    return api_keys
