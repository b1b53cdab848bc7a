"""Stress scenarios for unbounded requests, large responses and reloads that hang.

Each scenario runs under memory and time limits while `/health` is polled. It asserts the expected
outcome and returns a one-line summary of its measurements.
"""

import base64
import json
import os
import signal
import socket
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from app.transport.file_descriptors import raise_open_file_limit
from testkit.connection_stress import MIB, was_reset
from testkit.images import build_solid_png
from testkit.reloads import trigger_reload
from testkit.servers import REPO_ROOT, start_server, wait_until
from testkit.work_stress import measure_health_latency, sample_periodically

CLASS_COUNT = 21_843
WHITE_PNG = build_solid_png("white")
CHUNKED_HEAD = b"POST /predict HTTP/1.1\r\nHost: test\r\nTransfer-Encoding: chunked\r\n\r\n"
# Each value is (prefix, pattern that repeats after the prefix).
UNBOUNDED_REQUESTS = {
    "trailer lines": (CHUNKED_HEAD + b"0\r\n", b"a: b\r\n"),
    "one trailer": (CHUNKED_HEAD + b"0\r\na: ", b"b"),
    "one chunk extension": (CHUNKED_HEAD + b"1;a=", b"b"),
    "chunk extensions": (CHUNKED_HEAD, b"40;a=%b\r\n%b\r\n" % (b"b" * 1000, bytes(64))),
    "a chunk size": (CHUNKED_HEAD, b"0"),
    "one-byte chunks": (CHUNKED_HEAD, b"1\r\na\r\n"),
    "the URL": (b"GET /health?", b"a&"),
    "header lines": (b"GET /health HTTP/1.1\r\n", b"a: b\r\n"),
    "one header": (b"GET /health HTTP/1.1\r\na: ", b"b"),
    "blank lines": (b"", b"\r\n"),
}


@contextmanager
def assert_within_limits(server, max_growth_mib, max_seconds, max_latency):
    """Assert limits on the block's RSS growth, its duration and the latency of `/health`.

    Yield a list, to which a summary of the measurements is appended on exit.
    """

    summary = []
    start_time = time.monotonic()
    with (
        sample_periodically(server.get_memory_mib, 0.02) as rss_samples,
        sample_periodically(lambda: measure_health_latency(server), 0.02) as latencies,
    ):
        yield summary
    growth_mib = max(rss_samples) - rss_samples[0]
    elapsed = time.monotonic() - start_time
    summary.append(
        f"+{growth_mib:.0f} MiB in {elapsed:.1f} s, max /health latency {max(latencies):.2f} s"
    )
    assert growth_mib < max_growth_mib, f"{summary[0]}; {max_growth_mib=}"
    assert elapsed < max_seconds, f"{summary[0]}; {max_seconds=}"
    assert max(latencies) < max_latency, f"{summary[0]}; {max_latency=}"


def write_many_class_model(directory):
    """Write the bundled model with a head and a label list of ImageNet-21k's size."""
    config = json.loads((REPO_ROOT / "weights/config.json").read_text())
    config["label_names"] = [f"a class with the number {index}" for index in range(CLASS_COUNT)]
    config["num_classes"] = CLASS_COUNT
    config["pretrained_cfg"]["num_classes"] = CLASS_COUNT
    state_dict = load_file(REPO_ROOT / "weights/model.safetensors")
    torch.manual_seed(0)
    head = torch.nn.Linear(state_dict["head.weight"].shape[1], CLASS_COUNT)
    save_file(state_dict | head.state_dict(prefix="head."), Path(directory, "model.safetensors"))
    Path(directory, "config.json").write_text(json.dumps(config))
    return directory


def check_unbounded_requests(server, max_latency):
    def send_request(request):
        """Return `request` if it was sent in full, or None if the server closed the connection."""
        prefix, pattern = request
        block = pattern * (MIB // len(pattern))
        with server.open_connection() as connection, suppress(ConnectionError):
            connection.sendall(prefix)
            for _ in range(60):
                connection.sendall(block)
            return request
        return None

    with (
        assert_within_limits(server, 32, 20 * max_latency, max_latency) as summary,
        ThreadPoolExecutor(8) as pool,
    ):
        assert not any(pool.map(send_request, [*UNBOUNDED_REQUESTS.values()] * 4))
    return (
        f"Unbounded trailers and {len(UNBOUNDED_REQUESTS) - 2} other request parts, "
        f"all connections closed: {summary[0]}"
    )


def check_small_chunk_uploads(server, client_count, upload_mib, max_latency):
    """Upload in chunks of 64 bytes, the smallest size that the server accepts."""
    chunks = b"40\r\n%b\r\n" % bytes(64) * (upload_mib * MIB // 64) + b"0\r\n\r\n"

    def send_upload(_):
        with server.open_connection() as connection:
            connection.sendall(CHUNKED_HEAD + b"%x\r\n%b\r\n" % (len(WHITE_PNG), WHITE_PNG))
            connection.sendall(chunks)
            return int(connection.recv(4096).split()[1])

    max_growth_mib = 32 + 4 * client_count * upload_mib
    with (
        assert_within_limits(server, max_growth_mib, 60 * max_latency, max_latency) as summary,
        ThreadPoolExecutor(client_count) as pool,
    ):
        assert set(pool.map(send_upload, range(client_count))) == {200}
    return f"{client_count} uploads of {upload_mib} MiB in 64-byte chunks: all 200, {summary[0]}"


def check_incomplete_header_memory(server, connection_count, max_latency):
    raise_open_file_limit()
    request_head = b"GET /health HTTP/1.1\r\n" + b"a: %b\r\n" % (b"b" * 1000) * 60
    with (
        assert_within_limits(server, 160, 60 * max_latency, max_latency) as summary,
        ExitStack() as stack,
    ):
        connections = []
        for _ in range(connection_count):
            connections.append(stack.enter_context(server.open_connection()))
            connections[-1].sendall(request_head)
            time.sleep(0.001)
        assert was_reset(connections[0])
        assert not was_reset(connections[-1])
    return f"{connection_count:,} connections with 60 KB of incomplete headers each: {summary[0]}"


def check_large_responses(server, client_count, max_latency):
    """Request every class's score. `server` must serve the model of `write_many_class_model`."""

    def post_batch(image_count):
        return server.post("/predict/batch?top_k=99999", files=[("files", WHITE_PNG)] * image_count)

    def measure_response(image_count):
        """Return the response's score count and size in bytes, retrying after each 429."""
        response = post_batch(image_count)
        while response.status_code == 429:
            time.sleep(int(response.headers["retry-after"]))
            response = post_batch(image_count)
        return response.content.count(b'"probability"'), len(response.content)

    def measure_small_request_latency():
        start_time = time.monotonic()
        server.predict_image(WHITE_PNG)
        return time.monotonic() - start_time

    initial_image_count = server.get_metric("mixserve_batch_size_sum")
    rejection = post_batch(64)
    assert rejection.status_code == 413
    assert rejection.json()["code"] == "reply_too_large"
    assert server.get_metric("mixserve_batch_size_sum") == initial_image_count
    max_images = int(rejection.json()["detail"].split("at most ")[1].split()[0])
    with (
        assert_within_limits(server, 300, 30 * client_count * max_latency, max_latency) as summary,
        sample_periodically(measure_small_request_latency, 0.05) as latencies,
        ThreadPoolExecutor(client_count) as pool,
    ):
        measurements = pool.map(measure_response, [max_images] * client_count)
        score_counts, response_sizes = zip(*measurements, strict=True)
    assert set(score_counts) == {max_images * CLASS_COUNT}
    max_size = max(response_sizes)
    assert max_size <= 64 * MIB
    assert max(latencies) < max_latency
    return (
        f"All {CLASS_COUNT:,} classes: 413 for 64 images; {client_count} clients with "
        f"{max_images} images received {max_size / MIB:.0f} MiB each; max latency of a small "
        f"request {max(latencies):.2f} s; {summary[0]}"
    )


def check_slow_reader_eviction(server, client_count, max_pending_mib, timeout, max_latency):
    """Read just fast enough to avoid `timeout`, until a later client needs the reserved memory."""
    images = [base64.b64encode(WHITE_PNG).decode()] * 64
    tensor = {"name": "image", "datatype": "BYTES", "shape": [64], "data": images}
    body = json.dumps({"inputs": [tensor]}).encode()
    readers = []
    status_counts = Counter()

    def read_chunks():
        for reader in readers:
            with suppress(OSError):
                reader.recv(2**14, socket.MSG_DONTWAIT)

    max_seconds = timeout + 60 * max_latency
    with (
        assert_within_limits(server, max_pending_mib + 64, max_seconds, max_latency) as summary,
        ExitStack() as stack,
        sample_periodically(read_chunks, 0.05),
    ):
        for _ in range(client_count):
            reader = stack.enter_context(server.start_upload(len(body), body, "/v2/models/m/infer"))
            status = int(reader.recv(4096).split()[1])
            status_counts[status] += 1
            reader.setblocking(False)
            if status == 200:
                readers.append(reader)
        assert status_counts.keys() == {200, 429}
        assert server.predict_image(WHITE_PNG)
        time.sleep(timeout)
        assert not any(map(was_reset, readers))
        response = server.post("/v2/models/m/infer", content=body)
        if response.status_code == 429 and len(server.get_workers()) > 1:
            # Another worker evicts its readers within a second of this rejection.
            time.sleep(1.5)
            response = server.post("/v2/models/m/infer", content=body)
        assert response.status_code == 200
        wait_until(lambda: was_reset(readers[0]), 5)
    return (
        f"{client_count} slow readers of /v2 with --max-pending-mib {max_pending_mib} "
        f"{dict(status_counts)}, evicted for a later client: {summary[0]}"
    )


def check_reload_timeout(reload_timeout, max_latency):
    """Block a reload on the key file while each worker is killed, then suspend a worker."""
    with tempfile.TemporaryDirectory() as directory:
        key_path = Path(directory, "keys")
        key_path.write_text("old")
        flags = "--workers", 2, "--api-key-file", key_path, "--reload-timeout", reload_timeout
        with start_server(*flags) as server:
            server.client.headers.update({"Authorization": "Bearer old", "Connection": "close"})
            wait_until(lambda: server.log.count("Serving") == 2)
            max_seconds = 2 * reload_timeout + 60 * max_latency
            with assert_within_limits(server, 200, max_seconds, max_latency) as summary:
                key_path.unlink()
                os.mkfifo(key_path)
                server.process.send_signal(signal.SIGHUP)
                time.sleep(0.5)
                for start_count, worker in enumerate(server.get_workers(), 3):
                    worker.kill()
                    wait_until(lambda: "replacing it" in server.log, reload_timeout / 2)
                    wait_until(lambda count=start_count: server.log.count("Serving") == count)
                wait_until(lambda: "Reading the files exceeded --reload-timeout" in server.log)
                assert server.get_metric("mixserve_last_reload_successful") == 0
                assert server.predict_image(WHITE_PNG)

                key_path.unlink()
                key_path.write_text("new")
                server.get_workers()[0].suspend()
                assert not trigger_reload(server)
                assert "Loading the models exceeded --reload-timeout" in server.log
                assert server.predict_image(WHITE_PNG)
                wait_until(lambda: "sent no heartbeat" in server.log)
                assert trigger_reload(server)
                server.client.headers["Authorization"] = "Bearer new"
                assert all(server.predict_image(WHITE_PNG) for _ in range(10))
            assert server.get_metric("mixserve_reloads_total", outcome="failed") == 2
            assert server.log.count("Serving") == 5
            assert "Traceback" not in server.log
    return (
        "A blocked key file, two killed workers and a suspended one, with --reload-timeout "
        f"{reload_timeout}: all workers replaced, and both reload failures logged; {summary[0]}"
    )
