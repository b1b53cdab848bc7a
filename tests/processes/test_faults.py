"""Server processes under overload, stalled uploads, model failures and signals."""

import signal
import socket
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import httpx
import pytest

from testkit.faulty_mixserve import ERROR_COLOR, FATAL_ERROR_COLOR, HANG_COLOR, SLOW_COLOR
from testkit.images import build_solid_png
from testkit.servers import FAULTY_COMMAND, start_server, wait_until

pytestmark = pytest.mark.slow

WHITE_PNG = build_solid_png("white")
LOW_LIMIT_FLAGS = "--max-pending-requests 4 --max-pending-mib 2 --max-body-mib 2 --upload-timeout 5"


@pytest.fixture(scope="module")
def limited_server():
    with start_server(*LOW_LIMIT_FLAGS.split(), program=FAULTY_COMMAND) as server:
        yield server


@pytest.fixture
def pool():
    with ThreadPoolExecutor(16) as pool:
        yield pool


def post_image(server, color="white"):
    """Post a solid image of `color`, and return the status code and the error code."""
    response = server.post("/predict", content=build_solid_png(color))
    assert "secret" not in response.text
    return response.status_code, response.json().get("code")


def start_blocking_request(server, pool, color=SLOW_COLOR):
    """Post an image of `color` in `pool`, and return its future once inference has started."""
    initial_batch_count = server.get_metric("mixserve_batch_size_count")
    future = pool.submit(post_image, server, color)
    wait_until(lambda: server.get_metric("mixserve_batch_size_count") > initial_batch_count)
    return future


def test_model_error_fails_only_its_batch(limited_server):
    assert post_image(limited_server, ERROR_COLOR) == (503, "model_failed")
    assert post_image(limited_server) == (200, None)
    assert limited_server.get("/health").status_code == 200


def test_exceeding_max_pending_requests_returns_429(limited_server, pool):
    futures = [start_blocking_request(limited_server, pool)]
    futures += [pool.submit(post_image, limited_server, SLOW_COLOR) for _ in range(3)]
    wait_until(lambda: limited_server.get_metric("mixserve_queue_depth") == 4)
    with pytest.raises(urllib.error.HTTPError) as exc_info:
        urllib.request.urlopen(f"{limited_server.url}/predict", bytes(2_000_000))
    assert exc_info.value.code == 429
    assert exc_info.value.headers["Retry-After"] == "1"
    assert limited_server.get("/health").status_code == 200
    assert {future.result() for future in futures} == {(200, None)}


def test_exceeding_max_pending_mib_returns_429_until_stalled_upload_is_evicted(limited_server):
    padded_image = WHITE_PNG + bytes(1_000_000)
    with limited_server.start_upload(2_000_000, bytes(1_900_000)) as stalled_upload:
        time.sleep(0.3)
        assert limited_server.post("/predict", content=padded_image).status_code == 429
        wait_until(lambda: limited_server.post("/predict", content=padded_image).status_code == 200)
        assert b" 408 " in stalled_upload.recv(4096)


def test_stalled_and_slow_uploads_time_out_without_blocking_other_requests(limited_server):
    def get_timeout_count():
        return limited_server.get_metric("mixserve_refusals_total", code="upload_stalled")

    with ExitStack() as stack:
        uploads = [
            stack.enter_context(limited_server.start_upload(2_000_000, b"x")) for _ in range(50)
        ]
        assert post_image(limited_server) == (200, None)
        initial_timeout_count = get_timeout_count()

        def send_byte_and_check_timeouts():
            with suppress(OSError):
                uploads[0].send(b"x")
            return get_timeout_count() == initial_timeout_count + 50

        wait_until(send_byte_and_check_timeouts, 30)
        assert all(b" 408 " in connection.recv(4096) for connection in uploads[1:])


def test_incomplete_headers_time_out_and_oversized_headers_return_431(limited_server):
    for header_value in (b"", b"x" * 2**21):
        connection = socket.create_connection(("127.0.0.1", limited_server.port), timeout=30)
        with connection, suppress(ConnectionError):
            connection.sendall(b"POST /predict HTTP/1.1\r\nX-Filler: " + header_value)
            assert connection.recv(4096)[9:12] == (b"431" if header_value else b"")
        assert post_image(limited_server) == (200, None)


def test_queued_work_is_cancelled_when_client_disconnects(limited_server, pool):
    initial_image_count = limited_server.get_metric("mixserve_batch_size_sum")
    slow_future = start_blocking_request(limited_server, pool)
    with limited_server.start_upload(len(WHITE_PNG), WHITE_PNG):
        wait_until(lambda: limited_server.get_metric("mixserve_queue_depth") == 2)
    assert slow_future.result() == (200, None)
    assert post_image(limited_server) == (200, None)
    assert limited_server.get_metric("mixserve_batch_size_sum") == initial_image_count + 2
    assert limited_server.get_metric("mixserve_requests_total", status="499") == 1


def test_fatal_model_error_exits_with_status_1():
    with start_server("--workers", 1, program=FAULTY_COMMAND) as server:
        assert post_image(server, FATAL_ERROR_COLOR) == (503, "model_dead")
        assert server.process.wait(30) == 1
        assert "All models have failed" in server.log


def test_hung_forward_pass_exits_with_status_1(pool):
    with start_server("--workers", 1, "--model-timeout", 2, program=FAULTY_COMMAND) as server:
        hung_future = start_blocking_request(server, pool, HANG_COLOR)
        assert post_image(server) == (503, "model_dead")
        assert hung_future.result() == (503, "model_dead")
        assert server.process.wait(30) == 1


@pytest.mark.parametrize("worker_count", [1, 2])
def test_sigterm_drains_accepted_requests(worker_count, pool):
    with (
        start_server("--workers", worker_count, program=FAULTY_COMMAND) as server,
        server.start_upload(len(WHITE_PNG), WHITE_PNG[:10]) as partial_upload,
    ):
        slow_future = start_blocking_request(server, pool)
        server.process.terminate()

        def is_connection_refused():
            try:
                httpx.get(f"{server.url}/health", timeout=1)
            except httpx.TransportError as error:
                return isinstance(error, httpx.ConnectError)

        wait_until(is_connection_refused)
        partial_upload.sendall(WHITE_PNG[10:])
        assert b" 200 " in partial_upload.recv(4096)
        assert slow_future.result() == (200, None)
        assert server.process.wait(30) in (0, -signal.SIGTERM)
        assert "Traceback" not in server.log


def test_sigint_exits_with_status_130_and_writes_only_log_lines():
    with start_server("--workers", 1) as server:
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(30) == 130
        assert all(" INFO " in line for line in server.log.splitlines()), server.log


@pytest.mark.local_engine
def test_metrics_are_aggregated_and_failed_workers_are_replaced():
    with start_server("--workers", 2, program=FAULTY_COMMAND) as server:
        server.client.headers["Connection"] = "close"
        # Closes the pooled keep-alive connection, which is bound to one worker.
        server.get("/health")
        wait_until(lambda: server.log.count("Serving") == 2)
        workers = server.get_workers()
        for worker in workers:
            worker.suspend()
            wait_until(lambda worker=worker: worker.status() == "stopped")
            assert post_image(server) == (200, None)
            worker.resume()
        assert server.get_metric("mixserve_batch_size_sum") == 2

        workers[0].kill()
        wait_until(lambda: server.log.count("Serving") == 3)
        assert post_image(server, FATAL_ERROR_COLOR) == (503, "model_dead")
        wait_until(lambda: server.log.count("Serving") == 4)
        assert {post_image(server) for _ in range(8)} == {(200, None)}
        assert server.get_metric("mixserve_batch_size_sum") == 11
