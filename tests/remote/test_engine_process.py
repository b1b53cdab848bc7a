"""Two workers that share an engine process: batching, limits, failures and shutdown."""

import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx
import psutil
import pytest

from testkit.engine_stress import check_engine_soak
from testkit.faulty_mixserve import FATAL_ERROR_COLOR, HANG_COLOR, SLOW_COLOR
from testkit.images import build_solid_png
from testkit.servers import FAULTY_COMMAND, start_server, wait_until

WHITE_PNG = build_solid_png("white")
LIMIT_FLAGS = ["--max-pending-mib", 2, "--max-body-mib", 2, "--upload-timeout", 60]


@contextmanager
def start_remote_server(*flags, **env):
    env |= {"TEST_ENGINE": "remote"}
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("MIXSERVE_THREADS", raising=False)
        with start_server(*flags, program=FAULTY_COMMAND, env=env) as server:
            wait_until(lambda: server.log.count("Serving") == len(server.get_workers()))
            yield server


@pytest.fixture(scope="module")
def server():
    with start_remote_server("--model-timeout", 4, *LIMIT_FLAGS) as server:
        yield server


@pytest.fixture
def pool():
    with ThreadPoolExecutor(8) as pool:
        yield pool


def post_image(server, color="white", padding_bytes=0):
    """Post an image on a new connection, and return the status code and the error code."""
    content = build_solid_png(color) + bytes(padding_bytes)
    response = httpx.post(f"{server.url}/predict", content=content, timeout=90, trust_env=False)
    return response.status_code, response.json().get("code")


def start_blocking_request(server, pool, color):
    initial_count = server.get_metric("mixserve_batch_size_count")
    future = pool.submit(post_image, server, color)
    wait_until(lambda: server.get_metric("mixserve_batch_size_count") > initial_count)
    return future


def find_worker(server, connection):
    """Return the worker that has accepted `connection`, or None."""
    for worker in server.get_workers():
        if connection.getsockname() in (entry.raddr for entry in worker.net_connections()):
            return worker
    return None


@contextmanager
def suspend_process(process):
    process.suspend()
    try:
        wait_until(lambda: process.status() == psutil.STATUS_STOPPED)
        yield
    finally:
        process.resume()


def test_images_from_all_workers_share_a_batch(server, pool):
    connections = []
    for worker in server.get_workers()[:2]:
        with suspend_process(worker):
            connections.append(server.start_upload(len(WHITE_PNG)))
            wait_until(lambda: find_worker(server, connections[-1]))
    slow_future = start_blocking_request(server, pool, SLOW_COLOR)
    initial_count = server.get_metric("mixserve_batch_size_count")
    for connection in connections:
        connection.sendall(WHITE_PNG)
    for connection in connections:
        with connection:
            assert b" 200 " in connection.recv(4096)
    assert slow_future.result() == (200, None)
    assert server.get_metric("mixserve_batch_size_count") == initial_count + 1


def test_memory_limit_spans_workers_and_evicts_stalled_upload_of_another_worker(server):
    with server.start_upload(2_000_000, bytes(1_900_000)) as stalled_upload:
        holder = wait_until(lambda: find_worker(server, stalled_upload))
        wait_until(lambda: post_image(server, padding_bytes=1_000_000)[0] == 429)
        with suspend_process(holder):
            assert post_image(server, padding_bytes=1_000_000) == (429, "overloaded")

        def is_admitted_by_other_worker():
            with suspend_process(holder):
                return post_image(server, padding_bytes=1_000_000) == (200, None)

        wait_until(is_admitted_by_other_worker, 30)
        assert b" 408 " in stalled_upload.recv(4096)


def test_killed_worker_releases_its_reservations_and_spares_the_engine(server):
    [engine] = server.get_engines()
    start_count = server.log.count("Serving")
    with server.start_upload(2_000_000, bytes(1_900_000)) as stalled_upload:
        wait_until(lambda: post_image(server, padding_bytes=1_000_000)[0] == 429)
        find_worker(server, stalled_upload).kill()
        wait_until(lambda: server.log.count("Serving") > start_count)
    assert post_image(server, padding_bytes=1_000_000) == (200, None)
    assert server.get_engines() == [engine]


@pytest.mark.parametrize("fault", ["kill", "fatal error", "hung forward pass"])
def test_failed_engine_gives_503_and_is_restarted_while_the_port_stays_open(server, pool, fault):
    # Close the pooled connections, one of which may belong to a killed worker.
    server.client.headers["Connection"] = "close"
    expected = server.predict_image(WHITE_PNG)
    workers = server.get_workers()
    restart_count = server.get_metric("mixserve_engine_restarts_total")
    color = FATAL_ERROR_COLOR if fault == "fatal error" else HANG_COLOR
    future = start_blocking_request(server, pool, color)
    if fault == "kill":
        server.get_engines()[0].kill()
    assert future.result() == (503, "model_dead")
    wait_until(lambda: server.get("/health").status_code == 503)
    wait_until(lambda: server.get_metric("mixserve_engine_restarts_total") == restart_count + 1)
    wait_until(lambda: all(server.get("/health").status_code == 200 for _ in range(20)))
    wait_until(lambda: server.get_metric("mixserve_model_up") == 1)
    assert server.predict_image(WHITE_PNG) == expected
    assert server.get_workers() == workers


@pytest.mark.slow
def test_unresponsive_engine_is_killed_and_restarted():
    with start_remote_server("--reload-timeout", 15) as server:
        server.get_engines()[0].suspend()
        assert post_image(server) == (503, "model_dead")
        assert "Engine 0 sent no heartbeat" in server.log
        wait_until(lambda: post_image(server) == (200, None))


@pytest.mark.slow
def test_server_exits_if_its_only_engine_cannot_be_restarted(tmp_path):
    with start_remote_server(FAULTY_START=str(tmp_path / "fault")) as server:
        (tmp_path / "fault").touch()
        server.get_engines()[0].kill()
        assert server.process.wait(90) == 2
        assert server.log.count("Engine 0 could not be replaced") == 2


@pytest.mark.slow
@pytest.mark.parametrize("target", ["SIGTERM to all processes", "SIGKILL to the supervisor"])
def test_requests_are_drained_and_no_process_remains(pool, target):
    with start_remote_server() as server:
        processes = server.get_processes()
        [runtime_directory] = {
            Path(connection.laddr).parent
            for connection in processes[0].net_connections("unix")
            if connection.laddr
        }
        future = start_blocking_request(server, pool, SLOW_COLOR)
        is_graceful = target.startswith("SIGTERM")
        for process in processes if is_graceful else processes[:1]:
            process.send_signal(signal.SIGTERM if is_graceful else signal.SIGKILL)
        assert future.result() == (200, None)
        assert server.process.wait(30) == (0 if is_graceful else -signal.SIGKILL)
        assert not psutil.wait_procs(processes[1:], 30)[1]
        assert "Traceback" not in server.log
    assert runtime_directory.parent == Path("/dev/shm")
    assert runtime_directory.exists() != is_graceful
    shutil.rmtree(runtime_directory, ignore_errors=True)


@pytest.mark.slow
def test_responses_belong_to_their_requests_despite_disconnects_reloads_and_kills(small_mixer):
    summary = check_engine_soak(small_mixer, 8000, 3, disruption_interval=500)
    for event in ("disconnects", "reloads", "engine kills", "worker kills"):
        assert f"'{event}'" in summary
