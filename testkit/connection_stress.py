"""Stress scenarios for slow clients and blocked log readers, each with a dedicated server process.

Each scenario asserts the expected outcome and returns a one-line summary of its measurements.
"""

import asyncio
import json
import os
import re
import select
import signal
import socket
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from app.processes.deadline import KILL_GRACE_SECONDS
from app.transport.file_descriptors import raise_open_file_limit
from testkit.faulty_mixserve import HANG_COLOR
from testkit.images import build_solid_png, create_image, encode_image
from testkit.servers import FAULTY_COMMAND, get_server_command, start_server, wait_until

MIB = 2**20
LARGE_RESPONSE_PATH = "/openapi.json"
ACCEPT_PAUSED_MESSAGE = "Paused accepting connections"


def build_get_request(path="/health", request_id="-"):
    return f"GET {path} HTTP/1.1\r\nHost: test\r\nX-Request-ID: {request_id}\r\n\r\n".encode()


def wrap_in_shell(setup_command, program=None):
    """Return a command that runs `setup_command` in a shell and then execs `program`."""
    return ["sh", "-c", f'{setup_command}; exec "$@"', "sh", *(program or get_server_command())]


def was_reset(connection):
    poller = select.poll()
    poller.register(connection, select.POLLHUP)
    return bool(poller.poll(0))


def send_pipelined_requests(server, request_count, path="/health"):
    """Pipeline GET requests on one connection, and return their indices in response order."""
    requests = b"".join(build_get_request(path, f"n{index}") for index in range(request_count))
    received = bytearray()
    with server.open_connection() as connection, ThreadPoolExecutor(1) as pool:
        pool.submit(connection.sendall, requests)
        while f"id: n{request_count - 1}\r\n".encode() not in received[-MIB:]:
            data = connection.recv(2**16)
            assert data, f"the server closed the connection before response {request_count}"
            received += data
    return [int(index) for index in re.findall(rb"x-request-id: n(\d+)", received)]


@contextmanager
def start_server_with_log_pipe(*flags, program=None):
    """Yield a server whose stderr is a FIFO, and the unread, non-blocking read end of the FIFO."""
    with tempfile.TemporaryDirectory() as directory:
        fifo_path = f"{directory}/log"
        os.mkfifo(fifo_path)
        with (
            open(os.open(fifo_path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as pipe,
            start_server(*flags, program=wrap_in_shell(f"exec 2>{fifo_path}", program)) as server,
        ):
            yield server, pipe


def check_close_with_unsent_responses(server, timeout):
    """Check that the server releases a connection that it closed with a non-empty write buffer.

    Only some totals of response bytes leave data in the buffer, so a range of totals is covered.
    """
    response_size = len(server.get(LARGE_RESPONSE_PATH).content)
    request = build_get_request(LARGE_RESPONSE_PATH)
    closing_request = request.replace(b"Host:", b"Connection: close\r\nHost:")
    with ExitStack() as stack:
        client_ports = set()
        for total_bytes in range(2**17, 2**19, 2**15):
            connection = stack.enter_context(server.open_connection())
            connection.sendall(request * (total_bytes // response_size) + closing_request)
            connection.recv(1)
            client_ports.add(connection.getsockname()[1])

        def are_all_closed():
            addresses = (
                entry.raddr
                for process in server.get_processes()
                for entry in process.net_connections()
            )
            return not any(address and address.port in client_ports for address in addresses)

        wait_until(are_all_closed, timeout + 30)


def check_slow_readers(request_count, timeout):
    with start_server("--upload-timeout", timeout) as server:
        warmup_count = request_count // 100
        assert send_pipelined_requests(server, warmup_count) == list(range(warmup_count))
        server.get(LARGE_RESPONSE_PATH)
        initial_rss = server.get_memory_mib()
        peak_rss = initial_rss
        with server.open_connection() as non_reader, server.open_connection() as slow_reader:
            start_time = time.monotonic()
            for connection in (non_reader, slow_reader):
                connection.settimeout(0.3)
                with suppress(TimeoutError, ConnectionError):
                    connection.sendall(build_get_request(LARGE_RESPONSE_PATH) * request_count)

            def are_both_reset():
                nonlocal peak_rss
                peak_rss = max(peak_rss, server.get_memory_mib())
                with suppress(OSError):
                    slow_reader.recv(64)
                return was_reset(non_reader) and was_reset(slow_reader)

            wait_until(are_both_reset, timeout + 30)
            elapsed = time.monotonic() - start_time
        check_close_with_unsent_responses(server, timeout)
        assert peak_rss - initial_rss < 20
        assert server.is_responding("/health")
        assert "Traceback" not in server.log
    growth_mib = peak_rss - initial_rss
    return (
        f"{request_count} pipelined GETs with unread responses: +{growth_mib:.1f} MiB, "
        f"reset after {elapsed:.1f} s"
    )


def check_shutdown_timeout(timeout, worker_count):
    """Check that shutdown completes while connections, the model and the log are blocked.

    The connections are a slow upload, a client that reads nothing, a rejected upload in lingering
    close, and a request on which the model hangs.
    """
    flags = "--shutdown-timeout", timeout, "--workers", worker_count, "--upload-timeout", 300
    with (
        start_server_with_log_pipe(*flags, program=FAULTY_COMMAND) as (server, pipe),
        ExitStack() as stack,
    ):
        hang_image = build_solid_png(HANG_COLOR)
        stack.enter_context(server.start_upload(len(hang_image), hang_image))
        wait_until(lambda: server.get_metric("mixserve_batch_size_count"))
        slow_upload = stack.enter_context(server.start_upload(30 * MIB))
        rejected_upload = stack.enter_context(server.start_upload(3000 * MIB))
        non_reader = stack.enter_context(server.open_connection())
        non_reader.sendall(build_get_request(LARGE_RESPONSE_PATH) * 500)
        if worker_count > 1:
            send_pipelined_requests(server, 500, "/" + "x" * 190)
        server_processes = [server.get_processes()[0], *server.get_workers()]
        assert b" 413 " in rejected_upload.recv(4096)
        start_time = time.monotonic()
        server.process.terminate()

        def has_exited():
            for connection in (slow_upload, rejected_upload):
                with suppress(OSError):
                    connection.send(bytes(400))
            return server.process.poll() is not None

        wait_until(has_exited, timeout + KILL_GRACE_SECONDS + 10)
        elapsed = time.monotonic() - start_time
        log = pipe.read().decode()
        assert elapsed >= timeout
        assert not any(process.is_running() for process in server_processes)
        assert "Traceback" not in log
        if worker_count == 1:
            assert "Resetting 4 connection(s) after --shutdown-timeout" in log
    return f"{worker_count} worker(s), --shutdown-timeout {timeout}: exited after {elapsed:.1f} s"


def check_blocked_log(request_count):
    with start_server_with_log_pipe("--log-format", "json", "--workers", 1) as (server, pipe):
        initial_rss = server.get_memory_mib()
        response_indices = send_pipelined_requests(server, request_count, "/" + "%01" * 190)
        assert len(response_indices) == request_count
        growth_mib = server.get_memory_mib() - initial_rss
        assert server.get_metric("mixserve_log_lines_dropped_total") > 0
        assert growth_mib < 30
        os.set_blocking(pipe.fileno(), True)
        with ThreadPoolExecutor(1) as pool:
            log_future = pool.submit(pipe.read)
            try:
                time.sleep(0.5)
                dropped_count = server.get_metric("mixserve_log_lines_dropped_total")
                server.get("/health", headers={"X-Request-ID": "last"})
            finally:
                server.process.terminate()
            entries = [json.loads(line) for line in log_future.result(60).splitlines()]
        assert server.process.wait(30) == -signal.SIGTERM
    logged_count = sum(entry.get("status") == 404 for entry in entries)
    assert sum(entry.get("dropped", 0) for entry in entries) == dropped_count
    # The log line of the first /metrics request may be dropped too.
    assert logged_count + dropped_count - request_count in (0, 1)
    assert entries[-1]["request_id"] == "last"
    return (
        f"{request_count} requests with the log blocked: {dropped_count:.0f} lines dropped, "
        f"+{growth_mib:.1f} MiB"
    )


def check_file_descriptor_exhaustion(soft_limit, hard_limit):
    raise_open_file_limit()
    program = wrap_in_shell(f"ulimit -Sn {soft_limit}; ulimit -Hn {hard_limit}")
    with start_server("--workers", 1, program=program) as server:
        with ExitStack() as stack:
            for _ in range(soft_limit + 10):
                last_connection = stack.enter_context(server.open_connection())
            last_connection.sendall(build_get_request())
            assert b" 200 " in last_connection.recv(4096)
            assert ACCEPT_PAUSED_MESSAGE not in server.log
            for _ in range(hard_limit - soft_limit):
                stack.enter_context(server.open_connection())
            wait_until(lambda: ACCEPT_PAUSED_MESSAGE in server.log)
            queued_connection = server.open_connection()
            queued_connection.sendall(build_get_request())
            time.sleep(0.3)
            assert server.predict_image(build_solid_png("white"))
        with queued_connection:
            assert b" 200 " in queued_connection.recv(4096)
        assert server.log.count(ACCEPT_PAUSED_MESSAGE) == 1
        [max_connections] = re.findall(r"allows (\d+)", server.log)
    return (
        f"File descriptor limits of {soft_limit} (soft) and {hard_limit} (hard): "
        f"{max_connections} connections, one warning, recovered"
    )


def check_health_during_burst(client_count, image_size, max_latency):
    body = encode_image(create_image(400, 300).resize(image_size), "JPEG", quality=92)
    body += bytes(max(0, image_size[0] * image_size[1] // 3 - len(body)))
    head = f"POST /predict HTTP/1.1\r\nHost: test\r\nContent-Length: {len(body)}\r\n\r\n".encode()

    async def send_request(port, *parts):
        loop = asyncio.get_running_loop()
        with socket.socket() as connection:
            connection.setblocking(False)
            await loop.sock_connect(connection, ("127.0.0.1", port))
            for part in parts:
                await loop.sock_sendall(connection, part)
            return int((await loop.sock_recv(connection, 4096)).split()[1])

    async def send_burst(port):
        return await asyncio.gather(*(send_request(port, head, body) for _ in range(client_count)))

    with start_server() as server, ThreadPoolExecutor(1) as pool:
        burst_future = pool.submit(asyncio.run, send_burst(server.port))
        latencies = []
        while not latencies or not burst_future.done():
            start_time = time.monotonic()
            with server.open_connection() as probe:
                probe.sendall(build_get_request())
                assert b" 200 " in probe.recv(4096)
            latencies.append(time.monotonic() - start_time)
            time.sleep(0.02)
        status_counts = Counter(burst_future.result())
    assert 200 in status_counts
    assert status_counts.keys() <= {200, 429}, status_counts
    assert max(latencies) < max_latency, f"/health took {max(latencies):.2f} s; {max_latency=}"
    return (
        f"{client_count} concurrent uploads {dict(status_counts)}: "
        f"max /health latency {max(latencies):.2f} s"
    )


FULL_SCALE_SCENARIOS = [
    partial(check_slow_readers, 500_000, 10),
    partial(check_shutdown_timeout, 45, 1),
    partial(check_shutdown_timeout, 45, 2),
    partial(check_blocked_log, 20_000),
    partial(check_file_descriptor_exhaustion, 1024, 4096),
    partial(check_health_during_burst, 200, (4000, 3000), 1),
]
