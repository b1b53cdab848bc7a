"""Settings. Every field is both a command-line flag and a `MIXSERVE_*` environment variable."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PositiveInt, SecretStr
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from models.preprocessing import Activation, CropMode, HeadActivation, Interpolation, Preprocessing

MIB = 2**20
# Runtime settings, which every model inherits. The other fields are specific to one model.
RUNTIME_FIELDS = ("device", "backend", "max_batch", "model_timeout", "cache_dir", "threads")
Precision = Literal["auto", "fp32", "fp16", "bf16", "int8"]
CommaSeparated = BeforeValidator(
    lambda value: value.replace(",", " ").split() if isinstance(value, str) else value
)
ScalarToList = BeforeValidator(lambda value: [value] if isinstance(value, int | float) else value)
FloatTuple = Annotated[tuple[float, ...] | None, NoDecode, CommaSeparated, ScalarToList]
HeightByWidth = BeforeValidator(
    lambda value: (str(value).lower().split("x") * 2)[:2] if isinstance(value, str | int) else value
)


def _get_default_cache_directory() -> Path:
    return Path(os.getenv("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "mixserve")


def _parse_class_names(value: object) -> object:
    """Split a string at commas, drop empty names, and reject case-insensitive duplicates."""
    if not isinstance(value, str | list | tuple):
        return value
    items = value.split(",") if isinstance(value, str) else value
    names = [name for item in items if (name := str(item).strip())]
    seen_names: set[str] = set()
    for name in names:
        if name.casefold() in seen_names:
            raise ValueError(f"class {name!r} is listed more than once")
        seen_names.add(name.casefold())
    return names


def _parse_worker_count(value: object) -> object:
    if value != "auto" and not (str(value).isdecimal() and int(str(value)) > 0):
        raise ValueError("expected auto or a positive integer")
    return value


WorkerCount = Annotated[int | Literal["auto"], BeforeValidator(_parse_worker_count)]
ClassNames = Annotated[tuple[str, ...], NoDecode, BeforeValidator(_parse_class_names)]


class DeviceSettings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="MIXSERVE_", use_attribute_docstrings=True, hide_input_in_errors=True
    )

    device: str = Field("auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$")
    """auto, cpu, cuda or cuda:N"""
    labels: Path | None = None
    """file of class names: one per line, a JSON list, or a JSON map between indices and names"""
    architecture: str | None = None
    """architecture of a weights file without config.json: a timm name, or torchvision:NAME"""
    image_size: Annotated[tuple[PositiveInt, PositiveInt] | None, NoDecode, HeightByWidth] = None
    """the model's input size, as N or HxW; by default, the checkpoint's"""
    precision: Precision = "auto"
    """auto selects bf16 on a CPU and fp16 on a GPU if the precision check passes, else fp32"""
    mean: FloatTuple = None
    """override the checkpoint's per-channel normalization mean, as 0.5,0.5,0.5"""
    std: FloatTuple = None
    """override the checkpoint's per-channel normalization standard deviation"""
    interpolation: Interpolation | None = None
    """override the checkpoint's resize filter"""
    crop_mode: CropMode | None = None
    """override the checkpoint's crop mode"""
    crop_pct: float | None = Field(None, gt=0, le=1)
    """override the checkpoint's crop size, as a fraction of the resized image"""
    white_level: int | None = Field(None, gt=0)
    """sample value that maps to white in images with more than 8 bits per sample, such as 4095"""
    classes: ClassNames = ()
    """comma-separated class names for zero-shot classification with a CLIP or SigLIP model"""
    prompt: str | None = Field(None, pattern=r"\{\}")
    """zero-shot prompt template, with {} for the class name; by default, 'a photo of {}'"""
    cache_dir: Path = Field(default_factory=_get_default_cache_directory)
    """cache directory for optimized models and embeddings; by default, ~/.cache/mixserve"""

    def get_preprocessing_overrides(self) -> dict[str, object]:
        overrides = self.model_dump(include=set(Preprocessing.model_fields), exclude_none=True)
        if "channel_order" in overrides:
            overrides["channel_order"] = overrides["channel_order"].upper()
        return overrides | ({"size": self.image_size} if self.image_size else {})


class ModelSettings(DeviceSettings):
    model: str = "mixer-cifar10"
    """mixer-cifar10, a Hub owner/name[@revision], a directory, a checkpoint or x.onnx"""
    activation: Activation | None = None
    """override the checkpoint's activation: softmax for single-label, sigmoid for multi-label"""
    head_activation: HeadActivation | None = None
    """parameter-free layer before a classifier head that was saved inside a Sequential"""
    channel_order: Literal["rgb", "bgr"] | None = None
    """channel order of the model's input, and of --mean and --std"""
    backend: Literal["auto", "onnxruntime", "openvino", "torch"] = "auto"
    """auto selects the faster of ONNX Runtime and OpenVINO on a CPU, and CUDA graphs on a GPU"""
    calibration: Path | None = None
    """directory of calibration images, which --precision int8 requires for a convolutional model"""
    max_batch: int | None = Field(None, ge=1)
    """maximum batch size of a forward pass; by default, chosen from the model and device"""
    threads: int | None = Field(None, ge=1)
    """cores per worker; by default, the CPU quota and affinity mask divided among the workers"""
    model_timeout: float = Field(120, gt=0)
    """timeout in seconds after which a forward pass is considered hung"""
    exact_decoding: bool = False
    """decode and resize exactly as Pillow does, which is several times slower on a large JPEG"""
    min_probability: float | None = Field(None, ge=0, le=1)
    """confidence threshold: minimum top probability for `accepted`; overrides the model's value"""

    def copy_for_model(self, model: str, **overrides: Any) -> "ModelSettings":
        """Return settings for `model`: these `RUNTIME_FIELDS`, defaults, then `overrides`."""
        # Pass every field, so that none is read from the environment.
        values = {key: field.default for key, field in ModelSettings.model_fields.items()}
        values |= {key: getattr(self, key) for key in RUNTIME_FIELDS}
        values |= overrides | {"model": model}
        return ModelSettings(**values)


class Settings(ModelSettings):
    host: str = "127.0.0.1"
    """address to listen on"""
    port: int = Field(8000, ge=0, le=65535)
    """port to listen on"""
    workers: WorkerCount = "auto"
    """processes that handle HTTP; auto is about one per core with a GPU, and 1 on a CPU"""
    # Reject an empty key: it usually means an unset variable, and would disable authentication.
    api_key: SecretStr | None = Field(None, min_length=1)
    """require this Bearer token"""
    api_key_file: Path | None = None
    """require one of the Bearer tokens in this file, one per line; reloaded on SIGHUP"""
    config: Path | None = None
    """TOML file for serving multiple models, with one table per model; reloaded on SIGHUP"""
    prediction_log: Path | None = None
    """append one JSON line per image to this file, which may be rotated"""
    root_path: str = Field("", pattern=r"^(/[\w.~-]+)*/?$")
    """URL path prefix under which a reverse proxy exposes the service, such as /vision"""
    cors_origins: Annotated[tuple[str, ...], NoDecode, CommaSeparated] = ()
    """comma-separated origins that may make cross-origin (CORS) requests"""
    max_body_mib: int = Field(64, ge=1)
    """maximum request body size in MiB"""
    max_reply_mib: int = Field(64, ge=1)
    """maximum response size in MiB for a request with multiple images"""
    max_pending_requests: int = Field(256, ge=1)
    """maximum pending requests, per worker if --workers is a number; further requests get 429"""
    max_pending_mib: int = Field(400, ge=1)
    """maximum MiB of pending uploads and responses, per worker if --workers is a number"""
    upload_timeout: float = Field(10, gt=0)
    """timeout in seconds for a client that stops sending its upload or reading its response"""
    max_wait: float = Field(20, gt=0)
    """maximum estimated queueing delay in seconds; a request that exceeds it gets 429"""
    shutdown_timeout: float = Field(45, gt=0)
    """timeout in seconds after SIGTERM at which unfinished requests are aborted"""
    reload_timeout: float = Field(600, gt=0)
    """timeout in seconds for a reload, and for the startup of a supervised worker or engine"""
    log_format: Literal["text", "json"] = "text"
    """format of the log on stderr"""
    access_log: bool = True
    """log one line per request"""
