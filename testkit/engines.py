"""Build runners in this process, as the service does."""

import os
from pathlib import Path

from app.engine.backend_config import BackendConfig, EngineOptions
from app.engine.selection import choose_runtime
from app.hardware import get_cpu_identifier


def build_runtime(model, device="cpu", cache_dir=None, **options):
    cache_dir = cache_dir or Path(os.getenv("MIXSERVE_CACHE_DIR", "build/cache"))
    return choose_runtime(model, EngineOptions(device, cache_dir, **{"threads": 2, **options}))


def build_onnx_runners(model, max_batch, thread_count, cache_dir, precision="fp32", samples=()):
    """Build ONNX Runtime runners without the precision check, so that a test can verify them."""
    from app.engine.backends import onnx_runtime  # The GPU kit has no ONNX Runtime.

    options = EngineOptions("cpu", cache_dir, threads=thread_count, calibration_images=samples)
    config = BackendConfig(model, options, precision, max_batch, lambda: model.network)
    return onnx_runtime.build_runners(config)


def has_bf16():
    return any(flag in get_cpu_identifier() for flag in ("avx512_bf16", "amx_bf16"))


def mock_time_ratios(monkeypatch, time_ratios):
    """Mock each backend's time relative to the baseline. Keys have the form "open_vino bf16"."""
    from app.engine import timing

    def get_time_ratio(candidate, *_):
        backend, config = candidate
        return time_ratios.get(f"{backend.module} {config.precision}", 99)

    monkeypatch.setattr(timing, "_measure_time_ratio", get_time_ratio)
