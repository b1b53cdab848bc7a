"""The traces that a server process exports to a loopback OTLP/HTTP receiver."""

import socket
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from app.telemetry import tracing
from testkit.servers import REPO_ROOT, start_server

pytestmark = pytest.mark.slow

MODEL_DIRECTORY = REPO_ROOT / "tests/fixtures/format-2"
IMAGE = (REPO_ROOT / "docs/chelsea.png").read_bytes()
SINGLE_TRACE_ID = "a1" * 16
BATCH_TRACE_ID = "b2" * 16
PARENT_SPAN_ID = "c3" * 8


def build_trace_headers(trace_id):
    return {"traceparent": f"00-{trace_id}-{PARENT_SPAN_ID}-01"}


@pytest.fixture(scope="module")
def export_requests():
    """The (path, body) of every export. With a 10-minute batch delay, only shutdown flushes."""
    requests = []

    class ExportHandler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            requests.append((self.path, body))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), ExportHandler) as receiver:
        threading.Thread(target=receiver.serve_forever, daemon=True).start()
        env = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{receiver.server_port}",
            "OTEL_BSP_SCHEDULE_DELAY": "600000",
            "FASTAPI_OTEL_AUTO_CONFIGURE": "true",
            "MIXSERVE_API_KEY": "secret-key",
        }
        with start_server("--model", MODEL_DIRECTORY, env=env) as server:
            server.client.headers["authorization"] = "Bearer secret-key"
            server.post("/predict", content=IMAGE, headers=build_trace_headers(SINGLE_TRACE_ID))
            files = [("files", ("secret.png", IMAGE))] * (tracing.MAX_TRACED_IMAGES + 2)
            server.post("/predict/batch", files=files, headers=build_trace_headers(BATCH_TRACE_ID))
            server.post("/predict?top_k=secret", content=IMAGE)
            server.client.put("/predictions/model/secret.png", content=IMAGE)
            server.get("/metrics")
            server.get("/ping")
        receiver.shutdown()
    return requests


@pytest.fixture(scope="module")
def spans(export_requests):
    return [
        span
        for _, body in export_requests
        for resource in ExportTraceServiceRequest.FromString(body).resource_spans
        for scope in resource.scope_spans
        for span in scope.spans
    ]


def test_request_span_continues_caller_trace_and_contains_stage_spans(spans):
    *stage_spans, request_span = (span for span in spans if span.trace_id.hex() == SINGLE_TRACE_ID)
    assert request_span.name == "POST /predict"
    assert request_span.parent_span_id.hex() == PARENT_SPAN_ID
    assert [span.name for span in stage_spans] == ["decode", "queue", "model"]
    assert {span.parent_span_id for span in stage_spans} == {request_span.span_id}
    assert request_span.start_time_unix_nano < stage_spans[0].start_time_unix_nano
    assert stage_spans[-1].end_time_unix_nano < request_span.end_time_unix_nano


def test_batch_span_count_is_bounded(spans):
    span_count = sum(span.trace_id.hex() == BATCH_TRACE_ID for span in spans)
    assert span_count == 1 + 3 * tracing.MAX_TRACED_IMAGES


def test_health_probes_and_metrics_scrapes_are_not_traced(spans):
    assert not [span.name for span in spans if span.name.startswith("GET")]


def test_exported_spans_omit_query_api_key_and_filename(export_requests):
    assert {path for path, _ in export_requests} == {"/v1/traces"}
    assert b"secret" not in b"".join(body for _, body in export_requests)


def test_unresponsive_collector_blocks_neither_requests_nor_shutdown():
    with socket.create_server(("127.0.0.1", 0)) as collector_socket:
        env = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector_socket.getsockname()[1]}",
            "OTEL_EXPORTER_OTLP_TIMEOUT": "600",
            "OTEL_BSP_SCHEDULE_DELAY": "1",
        }
        with start_server("--model", MODEL_DIRECTORY, env=env) as server:
            server.predict_image(IMAGE)
            collector_socket.settimeout(30)
            export_connection, _ = collector_socket.accept()
            with export_connection:
                assert server.predict_image(IMAGE)["predictions"]
                server.process.terminate()
                assert server.process.wait(30) in (0, -15)


def test_tracing_is_disabled_without_endpoint(monkeypatch):
    monkeypatch.delenv("OTEL_EXPORTER_OTLP_ENDPOINT", raising=False)
    assert not tracing.configure_tracing()["tracing"]


def test_missing_otel_extra_disables_tracing_and_logs_one_message(monkeypatch, caplog):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", "http://collector.invalid")
    monkeypatch.setitem(sys.modules, "app.telemetry.span_export", None)
    assert not tracing.configure_tracing()["tracing"]
    [message] = caplog.messages
    assert "mixserve[otel]" in message
