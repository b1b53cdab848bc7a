"""Neither a client nor a blocked log reader can stall the server or its shutdown."""

import os
import subprocess
import sys
import threading

import pytest

from app.telemetry.line_writer import LineWriter
from app.telemetry.prediction_log import PredictionLog
from testkit import connection_stress as stress


@pytest.mark.slow
def test_pipelining_is_bounded_and_slow_readers_are_reset():
    stress.check_slow_readers(50_000, 1)


@pytest.mark.parametrize("worker_count", [1, 2])
@pytest.mark.slow
def test_shutdown_timeout_is_enforced(worker_count):
    stress.check_shutdown_timeout(0.5, worker_count)


@pytest.mark.slow
def test_blocked_log_drops_and_counts_lines():
    stress.check_blocked_log(2000)


@pytest.mark.slow
def test_accept_resumes_after_file_descriptor_exhaustion():
    stress.check_file_descriptor_exhaustion(100, 300)


@pytest.mark.slow
def test_health_probes_succeed_during_request_burst():
    stress.check_health_during_burst(40, (1200, 900), 30)


def test_line_writer_close_flushes_lines_and_joins_thread(tmp_path):
    lines = [f"é{index}" * index for index in range(1, 500)]
    initial_threads = set(threading.enumerate())
    with open(tmp_path / "lines", "wb") as file:
        writer = LineWriter(file.fileno(), pytest.fail)
        for line in lines:
            writer.write(line)
        writer.close()
    assert (tmp_path / "lines").read_text("utf-8").splitlines() == lines
    assert set(threading.enumerate()) <= initial_threads


def test_line_writer_counts_lines_dropped_on_broken_pipe():
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    drop_counts = []
    writer = LineWriter(write_descriptor, drop_counts.append)
    writer.write("one")
    writer.write("two")
    writer.close()
    os.close(write_descriptor)
    assert sum(drop_counts) == 2


def test_long_lines_from_concurrent_processes_are_not_interleaved():
    script = """
import sys
from app.telemetry.line_writer import LineWriter
writer = LineWriter(1, sys.exit)
for _ in range(8):
    writer.write(sys.argv[1] * 100_000)
writer.close()
"""
    command = ["sh", "-c", '"$@" a & "$@" b; wait', "sh", sys.executable, "-c", script]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert sorted(lines) == ["a" * 100_000] * 8 + ["b" * 100_000] * 8


def test_line_writer_truncates_partial_line_when_disk_is_full(tmp_path):
    script = """
import os, resource, sys
from app.telemetry.line_writer import LineWriter
writer = LineWriter(os.open(sys.argv[1], os.O_WRONLY | os.O_APPEND | os.O_CREAT), print)
for size_limit, line in ((10, "first"), (10, "too long"), (-1, "last")):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size_limit, -1))
    writer.write(line)
    writer.flush()
"""
    drop_output = subprocess.check_output([sys.executable, "-c", script, tmp_path / "log"])
    assert (tmp_path / "log").read_text() == "first\nlast\n"
    assert drop_output == b"1\n"


def test_prediction_log_terminates_partial_last_line_on_open(tmp_path):
    path = tmp_path / "log"
    path.write_text('{"time": "20')
    for _ in range(2):
        PredictionLog(path, pytest.fail).close()
    assert path.read_text() == '{"time": "20\n'
