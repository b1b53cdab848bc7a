"""Parses `--config`: a TOML file with one table per model."""

import re
import tomllib
from pathlib import Path

from pydantic import ValidationError

from app.errors import UsageError
from app.settings import RUNTIME_FIELDS, ModelSettings, Settings
from models.errors import get_first_line

# A model name appears in URLs and in metric labels.
MODEL_NAME_PATTERN = re.compile(r"[A-Za-z0-9][\w.-]{0,63}", re.ASCII)
PER_MODEL_FIELDS = ModelSettings.model_fields.keys() - {"threads"}


def read_config(path: Path, settings: Settings) -> dict[str, ModelSettings]:
    """Return the settings of every model by name, in file order."""
    # The container image always sets `model`, so that field does not count as a conflict.
    conflicting_fields = sorted(
        settings.model_fields_set & PER_MODEL_FIELDS - {*RUNTIME_FIELDS, "model"}
    )
    if conflicting_fields:
        key = conflicting_fields[0].replace("_", "-")
        raise UsageError(
            f"--{key} is a per-model setting; move it into that model's table in {path}."
        )
    try:
        document = tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UsageError(f"--config {path} cannot be read ({get_first_line(error)}).") from error
    unknown_keys = sorted(document.keys() - {"models"})
    if unknown_keys:
        raise UsageError(f"{path}: unknown key {unknown_keys[0]!r}; use [models.NAME] tables.")
    tables = document.get("models")
    if not isinstance(tables, dict) or not tables:
        raise UsageError(f"{path} defines no model; add a [models.NAME] table with a `model` key.")
    return {name: _parse_model_table(path, name, table, settings) for name, table in tables.items()}


def _parse_model_table(path: Path, name: str, table: object, settings: Settings) -> ModelSettings:
    location = f"{path}: models.{name}"
    if not MODEL_NAME_PATTERN.fullmatch(name):
        raise UsageError(
            f"{location} is not a valid model name; use at most 64 letters, digits, '.', '_' and "
            "'-', starting with a letter or digit."
        )
    if not isinstance(table, dict):
        raise UsageError(f"{location} is not a table; write it as [models.{name}].")
    key_by_field = {key.replace("-", "_"): key for key in table}
    unknown_fields = sorted(key_by_field.keys() - PER_MODEL_FIELDS)
    if unknown_fields:
        key = key_by_field[unknown_fields[0]]
        raise UsageError(f"{location}.{key} is not a per-model setting.")
    if "model" not in table:
        raise UsageError(f"{location}.model is missing; set it to a value that --model accepts.")
    overrides = {field: table[key] for field, key in key_by_field.items()}
    try:
        model_settings = settings.copy_for_model(**overrides)
    except ValidationError as error:
        first_error = error.errors()[0]
        key = key_by_field[str(first_error["loc"][0])]
        raise UsageError(f"{location}.{key} is not valid: {first_error['msg']}.") from error
    config_directory = path.absolute().parent
    values = {field: getattr(model_settings, field) for field in key_by_field}
    resolved_paths: dict[str, object] = {
        field: config_directory / value.expanduser()
        for field, value in values.items()
        if isinstance(value, Path)
    }
    # Treat `models/x` as a local path even if it is missing, so that it is never downloaded from
    # the Hub account named `models`.
    model_path = Path(model_settings.model).expanduser()
    if model_path.parts and (
        model_settings.model.startswith(".")
        or (config_directory / model_path.parts[0]).exists()
        or model_path.exists()
    ):
        resolved_paths["model"] = str(config_directory / model_path)
    return model_settings.model_copy(update=resolved_paths)
