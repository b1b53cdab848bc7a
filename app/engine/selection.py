"""Backend selection: build, check and time the candidates in order, and use the first to pass."""

import gc
import logging
import math
import time
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import torch

from app.engine import parity
from app.engine.backend_config import BackendConfig, EngineOptions
from app.engine.backends.cuda import capture, memory
from app.engine.backends.cuda.host_sync import HostSyncError
from app.engine.backends.registry import BACKENDS, SAVED_PRECISION, Backend, Candidate
from app.engine.backends.torch_eager import TorchRunner
from app.engine.interface import RuntimeInfo
from app.engine.runner import (
    BackendUnavailableError,
    Fp32FallbackRunner,
    Runner,
    Runners,
    run_in_batches,
)
from models.errors import OUT_OF_MEMORY_MESSAGE, ModelError, get_first_line, is_out_of_memory
from models.model import Model
from models.network import Network
from models.output_redirection import suppress_stdout
from models.sample_images import generate_probe_images

logger = logging.getLogger("mixserve")
HALF_PRECISIONS = ("fp16", "bf16")
DEFAULT_GPU_BATCH_SIZE = 128
PROBE_IMAGE_COUNT = 2
# A candidate replaces the baseline only if its time is below this fraction of the baseline's.
MAX_TIME_RATIO = 0.97
# A tiny model requires a larger speedup: under load, OpenVINO's calls wait longer for the GIL.
MAX_TINY_MODEL_TIME_RATIO = 0.8
# The documented text by which `fallback_reason` in `/model-info` reports a `HostSyncError`.
HOST_SYNC_FALLBACK_CAUSE = "NeedsTheHost"


@dataclass(frozen=True)
class Runtime(RuntimeInfo):
    """The selected backend, with its runners."""

    runners: Runners

    @property
    def runner(self) -> Runner:
        return self.runners.latency_runner


@suppress_stdout()
def choose_runtime(model: Model, options: EngineOptions) -> Runtime:
    """Return the first candidate that builds and passes its checks, or raise `ModelError`."""
    candidates, fallback_reasons = _rank_by_speed(_list_candidates(model, options))
    error_message = ""
    hint = ""
    for backend, config in candidates:
        device = config.options.device
        candidate_name = f"{backend.name} in {config.precision}"
        try:
            runtime = _build_checked_runtime(backend, config)
        except ModelError:
            raise
        except parity.PrecisionError as error:
            fallback_reasons.append(f"{config.precision} failed the precision check ({error})")
            logger.info("Using fp32, since %s", fallback_reasons[-1])
        except Exception as error:
            fallback_reasons.append(f"{candidate_name} failed ({_get_client_safe_cause(error)})")
            error_message = f"{candidate_name} failed ({get_first_line(error)})"
            if is_out_of_memory(error):
                hint = OUT_OF_MEMORY_MESSAGE
            else:
                hint = "check the checkpoint, or try another --precision or --device."
        else:
            if error_message:
                logger.warning("Using %s on %s, since %s", candidate_name, device, error_message)
            return replace(runtime, fallback_reason="; ".join(fallback_reasons) or None)
        release_device_memory()
    model_name = model.metadata.name
    raise ModelError(f"Model {model_name} cannot run on {options.device}: {error_message}; {hint}")


def _get_client_safe_cause(error: Exception) -> str:
    if isinstance(error, BackendUnavailableError):
        return str(error)
    if isinstance(error, HostSyncError):
        return HOST_SYNC_FALLBACK_CAUSE
    return type(error).__name__


def _list_candidates(model: Model, options: EngineOptions) -> list[Candidate]:
    """Return the candidates that `options` allow, in `BACKENDS` order. Raise if there are none."""

    @cache
    def get_reference_network() -> Network:
        assert isinstance(model.network, Network)
        return model.network.copy_to_device(options.device)

    options_per_device = [options]
    precisions = [options.precision]
    if not isinstance(model.network, Network):
        is_saved_precision = options.precision in ("auto", "fp32")
        if not is_saved_precision or options.backend not in ("auto", "onnxruntime"):
            raise ModelError(
                "An ONNX file runs on ONNX Runtime in the precision that it was saved in, but got "
                f"--backend {options.backend} and --precision {options.precision}; omit both flags."
            )
        precisions = [SAVED_PRECISION]
        if options.allow_cpu_fallback and options.device != "cpu":
            options_per_device.append(replace(options, device="cpu"))
    elif options.precision == "auto":
        precisions = ["bf16" if options.device == "cpu" else "fp16", "fp32"]
    exported_graphs: dict[str, Path | bytes] = {}

    def create_config(device_options: EngineOptions, precision: str) -> BackendConfig:
        max_batch = _choose_max_batch_size(model, device_options)
        return BackendConfig(
            model, device_options, precision, max_batch, get_reference_network, exported_graphs
        )

    candidates = [
        (backend, create_config(device_options, precision))
        for backend in BACKENDS
        for device_options in options_per_device
        for precision in precisions
        if options.backend in ("auto", backend.name)
        and device_options.device.partition(":")[0] in backend.devices
        and precision in backend.precisions
        # On a CPU, speed is the only reason for half precision, so it must be benchmarked.
        and (backend.requires_speedup or (precision, options.precision) != ("bf16", "auto"))
    ]
    if not candidates:
        raise ModelError(
            f"--backend {options.backend} does not support --precision {options.precision} on "
            f"{options.device}; omit one of those flags. "
            "int8 requires --device cpu and ONNX Runtime."
        )
    return candidates


def _rank_by_speed(candidates: list[Candidate]) -> tuple[list[Candidate], list[str]]:
    """Benchmark the candidates that require a speedup against the baseline, the first in fp32.

    Move the faster ones to the front, and drop the others. Return the ranked candidates, and a
    fallback reason if the benchmark rejected half precision.
    """
    by_name = {
        f"{backend.module} in {config.precision}": (backend, config)
        for backend, config in candidates
    }
    fp32_names = (name for name, (_, config) in by_name.items() if config.precision == "fp32")
    baseline_name = next(fp32_names, "")
    benchmarked = {
        name: (backend, config)
        for name, (backend, config) in by_name.items()
        if backend.requires_speedup and name != baseline_name
    }
    if not (baseline_name and benchmarked):
        return candidates, []
    # Imported lazily, since the GPU path must not require ONNX Runtime.
    from app.engine.timing import measure_time_ratios

    time_ratios = measure_time_ratios(by_name[baseline_name], benchmarked)
    _, baseline_config = by_name[baseline_name]
    max_ratio = MAX_TINY_MODEL_TIME_RATIO if baseline_config.is_tiny_model else MAX_TIME_RATIO
    faster_names = [name for name in benchmarked if time_ratios[name] < max_ratio]
    faster_names.sort(key=time_ratios.__getitem__)
    other_names = [name for name in by_name if name not in benchmarked]
    ranked = [by_name[name] for name in (*faster_names, *other_names)]
    supports_half = any(
        config.precision in HALF_PRECISIONS and time_ratios[name] < math.inf
        for name, (_, config) in benchmarked.items()
    )
    _, best_config = ranked[0]
    if supports_half and best_config.precision not in HALF_PRECISIONS:
        return ranked, ["bf16 gives this model little or no speedup"]
    return ranked, []


def release_device_memory() -> None:
    """Free the memory of runners that are no longer referenced."""
    gc.collect()
    with memory.CAPTURE_LOCK:
        torch.cuda.empty_cache()


def _choose_max_batch_size(model: Model, options: EngineOptions) -> int:
    """Return `options.max_batch` if it is set, and otherwise a default for the device."""
    if options.max_batch:
        return options.max_batch
    multiply_adds = model.metadata.multiply_adds
    if options.device == "cpu":
        # On a CPU, batching helps only by amortizing the overhead per call.
        return max(4, min(32, 10**9 // (multiply_adds or 10**9)))
    return DEFAULT_GPU_BATCH_SIZE if multiply_adds else 32


def _build_checked_runtime(backend: Backend, config: BackendConfig) -> Runtime:
    """Build and time the runners of `backend`. Raise if they fail a parity check."""
    metadata = config.model.metadata
    options = config.options
    precision = config.precision
    crop_size = (metadata.preprocessing.height, metadata.preprocessing.width)
    extra_outputs = metadata.output_names[1:]
    # An explicit --precision is used regardless of its numerical error.
    needs_precision_check = precision in HALF_PRECISIONS and options.precision == "auto"
    if needs_precision_check:
        images = parity.load_natural_images(*crop_size)
    else:
        images = generate_probe_images(*crop_size, PROBE_IMAGE_COUNT)

    def create_reference_runner() -> Runner:
        return TorchRunner(config.get_reference_network(), PROBE_IMAGE_COUNT)

    if precision != SAVED_PRECISION and options.device != "cpu":
        _prepare_gpu(config)
    runners = backend.build_runners(config)
    expected = {}
    if needs_precision_check or precision == "fp32":
        expected = run_in_batches(create_reference_runner(), images, extra_outputs)
    for runner in runners.get_distinct_runners()[::-1]:
        actual = run_in_batches(runner, images, extra_outputs)
        parity.check_finite_outputs(actual)
        if expected:
            check_parity = (
                parity.check_half_precision if needs_precision_check else parity.check_fp32_parity
            )
            check_parity(actual, expected, metadata.activation)
    if options.calibration_images:
        parity.check_int8_parity(
            runners.latency_runner, create_reference_runner(), options.calibration_images
        )
    start_time = time.perf_counter()
    runners.latency_runner.start_batch(images[:1])()
    seconds_per_image = time.perf_counter() - start_time
    # bf16 has the exponent range of fp32, so it needs no fallback for overflow.
    if precision == "fp16":
        runners = Runners(Fp32FallbackRunner(runners.latency_runner, create_reference_runner()))
    return Runtime(
        backend=backend.name,
        device=options.device,
        precision=precision,
        fallback_reason=None,
        max_batch=runners.latency_runner.max_batch,
        seconds_per_image=seconds_per_image,
        output_shapes={name: values.shape[1:] for name, values in actual.items()},
        runners=runners,
    )


def _prepare_gpu(config: BackendConfig) -> None:
    device = config.options.device
    torch.cuda.set_device(device)
    capture.disable_reduced_precision()
    if config.precision == "bf16" and not torch.cuda.is_bf16_supported(False):
        raise ModelError(f"{device} does not support bf16; use --precision fp16 or auto.")
    # Allocate the reference network first, so that the batch size fits the remaining memory.
    config.get_reference_network()
