"""Creates a running classifier from settings: builds the model, and selects device and backend."""

import gc
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from app.cache import get_or_build_entry, read_entry
from app.engine.backend_config import EngineOptions
from app.engine.batcher import Batcher
from app.engine.devices import choose_device, get_gpu_error
from app.engine.runner import Crops
from app.engine.selection import choose_runtime, release_device_memory
from app.errors import ServiceError, UsageError
from app.images import heap
from app.images.decoding import read_image_header
from app.images.geometry import DecodeOptions
from app.images.pool import DecodePool
from app.pipeline.classifier import Classifier
from app.pipeline.model_files import ModelFiles, read_model_files
from app.pipeline.model_spec import build_model_spec
from app.settings import DeviceSettings, ModelSettings
from models.artifacts import BUNDLED_MODEL
from models.formats.common import LoadOptions
from models.loading import build_model
from models.metadata import ModelMetadata
from models.model import Model

logger = logging.getLogger("mixserve")
BUNDLED_MODEL_NOTICE = (
    "The bundled model has only ten classes (%s), and assigns one of them to any image. "
    "For ImageNet's 1,000, add --model timm/resnet50.a1_in1k; for custom classes, see "
    "`mixserve train`."
)
ASSUMED_VALUES_WARNING = (
    "The checkpoint metadata of %s is incomplete, so these values are assumed: %s. "
    "Check them against its training configuration."
)


def load_classifier(
    settings: ModelSettings,
    pool: DecodePool,
    files: ModelFiles | None = None,
    worker_index: int = 0,
    on_batch: Callable[[int], None] = lambda batch_size: None,
    default_classes: Sequence[str] = (),
) -> Classifier:
    """Build the model that `settings` specifies, log any notices about it, and start it."""
    # Fail on an unavailable device before downloading the model.
    if settings.device not in ("auto", "cpu"):
        choose_device(settings.device)
    files = files or read_model_files(settings)
    model = build_model_from_files(settings, files, default_classes)
    decode_options = choose_decode_options(model.metadata, settings.exact_decoding)
    calibration_crops = _decode_calibration_images(files.calibration_images, decode_options)
    del files
    if settings.model == BUNDLED_MODEL and not settings.labels:
        logger.info(BUNDLED_MODEL_NOTICE, ", ".join(model.metadata.labels.names))
    return start_classifier(model, settings, pool, worker_index, on_batch, calibration_crops)


def build_model_from_files(
    settings: ModelSettings, files: ModelFiles, default_classes: Sequence[str] = ()
) -> Model:
    """Build a model. A zero-shot model uses `default_classes` if `settings` has no classes."""
    options = replace(
        build_load_options(settings),
        activation=settings.activation,
        head_activation=settings.head_activation,
        confidence_threshold=settings.min_probability,
        default_classes=tuple(default_classes),
    )
    model = build_model(files.artifacts, options)
    log_assumed_values(model.metadata)
    return model


def build_load_options(settings: DeviceSettings) -> LoadOptions:
    """Return the architecture, preprocessing and class options that `settings` specifies."""

    def get_or_compute(key: str, compute: Callable[[], bytes]) -> bytes:
        return read_entry(get_or_build_entry(settings.cache_dir, key, compute, "safetensors"))

    return LoadOptions(
        settings.architecture,
        settings.get_preprocessing_overrides(),
        classes=settings.classes,
        prompt=settings.prompt,
        cache_lookup=get_or_compute,
    )


def log_assumed_values(metadata: ModelMetadata) -> None:
    if metadata.assumptions:
        assumptions = (
            f"{name} {value}" if name.startswith("--") else f"({name}: {value})"
            for name, value in metadata.assumptions.items()
        )
        logger.warning(ASSUMED_VALUES_WARNING, metadata.name, " ".join(assumptions))


def start_classifier(
    model: Model,
    settings: ModelSettings,
    pool: DecodePool,
    worker_index: int = 0,
    on_batch: Callable[[int], None] = lambda batch_size: None,
    calibration_crops: Crops = (),
) -> Classifier:
    """Start `model`. `calibration_crops` are for int8, and `on_batch` receives every batch size."""
    thread_count = settings.threads or pool.thread_count
    torch.set_num_threads(thread_count)
    options = EngineOptions(
        device=choose_device(settings.device, worker_index),
        allow_cpu_fallback=settings.device == "auto",
        precision=settings.precision,
        backend=settings.backend,
        max_batch=settings.max_batch,
        threads=thread_count,
        cache_dir=settings.cache_dir,
        calibration_images=calibration_crops,
    )
    runtime = choose_runtime(model, options)
    gpu_error = get_gpu_error() if settings.device == "auto" else None
    if gpu_error:
        reasons = filter(None, [gpu_error, runtime.fallback_reason])
        runtime = replace(runtime, fallback_reason=" ".join(reasons))
    batcher = Batcher(runtime.runners, runtime, settings.model_timeout, on_batch)
    decode_options = choose_decode_options(model.metadata, settings.exact_decoding)
    return Classifier(build_model_spec(model, decode_options), batcher, pool)


def choose_decode_options(metadata: ModelMetadata, exact_decoding: bool = False) -> DecodeOptions:
    # A difference of one intensity level in a few pixels can change a CLIP or SigLIP score by 0.05.
    return DecodeOptions(
        metadata.preprocessing,
        allow_reduced_decode=not (exact_decoding or metadata.is_image_encoder),
    )


def free_closed_models() -> None:
    """Return the memory of closed classifiers to the operating system."""
    # gc.freeze() at startup included the initial models, and loading creates reference cycles.
    gc.unfreeze()
    release_device_memory()
    gc.freeze()
    heap.release_memory()


def _decode_calibration_images(images: Sequence[bytes], decode_options: DecodeOptions) -> Crops:
    """Decode `images`, skipping invalid ones. Raise `UsageError` if all are invalid."""
    crops = []
    first_error_message = ""
    for data in images:
        try:
            crops.append(read_image_header(data, decode_options).decode_crop().pixels)
        except ServiceError as error:
            first_error_message = first_error_message or error.detail
    if images and not crops:
        raise UsageError(
            f"No image in --calibration can be decoded ({len(images)} tried). {first_error_message}"
        )
    return crops
