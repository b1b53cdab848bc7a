"""OpenTelemetry tracing through FastAPI's integration. Disabled unless an OTLP endpoint is set."""

import logging
import os
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice, pairwise
from typing import TYPE_CHECKING

from fastapi.telemetry import TelemetryConfig
from starlette.types import Scope

from app.telemetry.stages import STAGES, StageTimes

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider

logger = logging.getLogger("mixserve")

UNTRACED_PATHS = ("/health", "/ping", "/metrics", "/v2/health/live", "/v2/health/ready")
MAX_TRACED_IMAGES = 16
FLUSH_TIMEOUT_SECONDS = 2

_provider: "TracerProvider | None" = None


def configure_tracing() -> TelemetryConfig:
    """Return FastAPI's `telemetry` argument. All keys are set, so FASTAPI_OTEL_* has no effect."""
    global _provider
    _provider = _provider or _create_provider_if_enabled()
    return {
        "tracer_provider": _provider,
        "tracing": _provider is not None,
        "exclude": _is_probe,
        "operation_spans": False,
        "auto_configure": False,
        "metrics": False,
        # FastAPI's log records include exception messages, which can contain request data.
        "logs": False,
    }


def record_stage_spans(
    model_name: str, model_version: str, times_by_image: Iterable[StageTimes | None]
) -> None:
    """Add one span per stage to the current trace, for the first `MAX_TRACED_IMAGES` images.

    `times_by_image` yields None for a failed image, and is consumed only if tracing is enabled.
    """
    if _provider is None:
        return
    tracer = _provider.get_tracer("mixserve")
    clock_offset_ns = time.time_ns() - time.monotonic_ns()
    for index, stage_times in enumerate(islice(times_by_image, MAX_TRACED_IMAGES)):
        if stage_times is None:
            continue
        attributes: dict[str, str | int] = {
            "mixserve.model": model_name,
            "mixserve.model_version": model_version,
            "mixserve.image_index": index,
        }
        timestamps_ns = (round(seconds * 1e9) + clock_offset_ns for seconds in stage_times)
        for stage, (start_ns, end_ns) in zip(STAGES, pairwise(timestamps_ns), strict=True):
            tracer.start_span(stage, attributes=attributes, start_time=start_ns).end(end_ns)


@contextmanager
def flush_spans_on_exit() -> Iterator[None]:
    """Export the buffered spans on exit, because uvicorn skips `atexit` handlers on SIGTERM."""
    try:
        yield
    finally:
        if _provider:
            # The SDK's flush ignores its timeout while it retries an unreachable collector.
            thread = threading.Thread(target=_provider.force_flush, name="span-flush", daemon=True)
            thread.start()
            thread.join(FLUSH_TIMEOUT_SECONDS)


def _create_provider_if_enabled() -> "TracerProvider | None":
    if (
        not _get_otlp_setting("ENDPOINT")
        or os.getenv("OTEL_SDK_DISABLED", "").lower() == "true"
        or os.getenv("OTEL_TRACES_EXPORTER", "").lower() == "none"
    ):
        return None
    protocol = _get_otlp_setting("PROTOCOL")
    if protocol not in ("", "http/protobuf"):
        logger.warning(
            "Tracing is disabled: the OTLP protocol %r is not supported. "
            "Set OTEL_EXPORTER_OTLP_PROTOCOL to http/protobuf.",
            protocol,
        )
        return None
    try:
        from app.telemetry.span_export import create_tracer_provider
    except ImportError:
        logger.warning(
            "Tracing is disabled: an OTLP endpoint is set, but the exporter is missing; "
            "install mixserve[otel]."
        )
        return None
    return create_tracer_provider()


def _get_otlp_setting(name: str) -> str:
    fallback = os.getenv(f"OTEL_EXPORTER_OTLP_{name}", "")
    return os.getenv(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or fallback


def _is_probe(scope: Scope) -> bool:
    path: str = scope["path"].removeprefix(scope.get("root_path", ""))
    return path in UNTRACED_PATHS or (path.startswith("/v2/models/") and path.endswith("/ready"))
