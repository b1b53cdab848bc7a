"""Exports spans over OTLP/HTTP, without client-supplied data. Requires the `otel` extra."""

from collections.abc import Sequence

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExportResult

# An allowlist. FastAPI also records the query and the path, to which `curl -T` appends a filename.
EXPORTED_ATTRIBUTES = (
    "error.type",
    "http.request.method",
    "http.response.status_code",
    "http.route",
    "network.protocol.version",
    "url.scheme",
)


class RedactingSpanExporter(OTLPSpanExporter):
    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        return super().export([_redact_span(span) for span in spans])


def create_tracer_provider() -> TracerProvider:
    resource = Resource.create({"service.name": "mixserve"}).merge(OTELResourceDetector().detect())
    # The provider's atexit shutdown would block on an unreachable collector.
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(RedactingSpanExporter()))
    return provider


def _redact_span(span: ReadableSpan) -> ReadableSpan:
    return ReadableSpan(
        name=span.name,
        context=span.context,
        parent=span.parent,
        resource=span.resource,
        attributes={
            name: value
            for name, value in (span.attributes or {}).items()
            if name in EXPORTED_ATTRIBUTES or name.startswith("mixserve.")
        },
        kind=span.kind,
        status=span.status,
        start_time=span.start_time,
        end_time=span.end_time,
        instrumentation_scope=span.instrumentation_scope,
    )
