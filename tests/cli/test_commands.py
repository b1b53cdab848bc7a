"""The commands `predict`, `evaluate` and `summary`, and behavior that all commands share."""

import csv
import io
import json
import os
import subprocess
import sys
import termios
import threading

import pytest

from testkit.images import CAT_PATH, create_image, encode_image
from testkit.servers import MIXSERVE_COMMAND, run_cli, start_server

JPEG_BYTES = encode_image(create_image(), "JPEG")


def test_predict_matches_server_response(command, server):
    status, stdout, _ = command("predict", CAT_PATH, "--format", "jsonl", "--include", "heatmap")
    assert status == 0
    assert json.loads(stdout) == {
        "path": str(CAT_PATH),
        **server.predict_image(CAT_PATH.read_bytes(), include="heatmap"),
    }


def test_predict_traverses_directories_and_reports_skipped_files(command, tmp_path):
    (tmp_path / "nested").mkdir()
    (tmp_path / "nested" / "loop").symlink_to(tmp_path)
    for name in ("A.JPG", "nested/no-suffix", "._A.JPG", ".DS_Store", "Thumbs.db"):
        (tmp_path / name).write_bytes(JPEG_BYTES)
    (tmp_path / "notes.txt").write_text("not an image")
    (tmp_path / "truncated.jpg").write_bytes(JPEG_BYTES[:-300])
    missing_path = tmp_path / "missing.png"
    status, stdout, stderr = command("predict", tmp_path, missing_path, "--format", "jsonl")
    paths = [json.loads(line)["path"] for line in stdout.splitlines()]
    assert status == 1
    assert paths == [str(tmp_path / "A.JPG"), str(tmp_path / "nested/no-suffix")]
    assert "truncated.jpg" in stderr
    assert "missing.png" in stderr
    assert stderr.count("Skipped") == 2


def test_predict_escapes_csv_formulas_and_control_characters(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("=1+1.jpg", 'a,"b"\n\x1b[2J.jpg', "caf\udce9.jpg"):
        (tmp_path / name).write_bytes(JPEG_BYTES)
    (tmp_path / "labels.txt").write_text("@SUM(A1)\n" * 10)
    _, csv_text, _ = command(
        "predict", ".", "--format", "csv", "--top-k", 1, "--labels", "labels.txt"
    )
    rows = list(csv.DictReader(io.StringIO(csv_text)))
    assert [row["path"] for row in rows] == ["'=1+1.jpg", 'a,"b"\n\x1b[2J.jpg', "caf\\xe9.jpg"]
    assert rows[0]["label"] == "'@SUM(A1)"
    _, table, _ = command("predict", ".", "--top-k", 1)
    assert "\x1b" not in table
    assert len(table.splitlines()) == 6


def test_evaluate_metrics_match_server_predictions(command, server, tmp_path):
    predictions = server.predict_image(JPEG_BYTES, top_k=10)["predictions"]
    ranking = [prediction["label"] for prediction in predictions]
    for class_name, image_count in ((ranking[0].upper(), 2), (ranking[1], 3), (ranking[9], 5)):
        (tmp_path / class_name).mkdir()
        for index in range(image_count):
            (tmp_path / class_name / f"{index}.jpg").write_bytes(JPEG_BYTES)
    _, stdout, _ = command("evaluate", tmp_path, "--json", "--precision", "int8", "--compare-fp32")
    assert 0 < json.loads(stdout)["against_fp32"]["max_probability_change"] < 0.1
    status, stdout, _ = command("evaluate", tmp_path, "--json")
    report = json.loads(stdout)
    assert status == 0
    assert report["images"] == 10
    assert report["top1"] == 0.2
    assert report["top5"] == 0.5
    assert report["confused"][0] == {"label": ranking[9], "predicted": ranking[0], "images": 5}
    assert {row["label"]: row["top1"] for row in report["classes"]}[ranking[0]] == 1
    _, stdout, _ = command("evaluate", tmp_path)
    assert "top-1 20.00%, top-5 50.00% on 10 images" in stdout


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", "[1, 3, 32, 32]"),
        ("--preset B/16", "Parameters: 59,880,472"),
        ("--patch-size 16", "[1, 768, 14, 14] -> [1, 196, 768]"),
        ("--grid-size 16", "14 px: [1, 3, 224, 224] -> [1, 588, 16, 16] -> [1, 256, 588]"),
        ("--width 512 --depth 1 --token-mlp 256 --channel-mlp 2048", "Parameters: 3,110,316"),
    ],
)
def test_summary_prints_shapes_and_parameter_count(command, flags, expected):
    status, stdout, _ = command("summary", *flags.split())
    assert status == 0
    assert expected in stdout


@pytest.mark.parametrize("subcommand", ["", "serve", "predict", "evaluate", "train", "summary"])
def test_help_does_not_import_torch(subcommand):
    script = "from app.cli.main import main; main()"
    arguments = [sys.executable, "-X", "importtime", "-c", script, *subcommand.split(), "--help"]
    process = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert "usage: mixserve" in process.stdout
    assert " torch" not in process.stderr


@pytest.mark.parametrize("redirections", [">&-", "<&- >&- 2>&-"])
@pytest.mark.slow
def test_serve_runs_with_closed_standard_streams(redirections):
    program = ["sh", "-c", f'exec "$0" "$@" {redirections}', *MIXSERVE_COMMAND]
    with start_server(program=program) as server:
        assert server.predict_image(JPEG_BYTES)["predictions"]


@pytest.mark.parametrize("flags", [["--backend", "torch"], ["--precision", "int8"]])
def test_predict_joins_all_threads(command, flags):
    initial_threads = set(threading.enumerate())
    status, _, _ = command("predict", *[CAT_PATH] * 8, *flags)
    assert status == 0
    assert set(threading.enumerate()) <= initial_threads


def test_bundled_model_logs_class_notice_and_imports_no_model_library():
    stderr = run_cli("predict", CAT_PATH, env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    imported_modules = {line.split()[-1] for line in stderr.splitlines() if "import time" in line}
    assert "only ten classes" in stderr
    assert "torch" in imported_modules
    assert not imported_modules & {"timm", "transformers", "torchvision"}


def test_output_is_utf8_in_any_locale(tmp_path):
    (tmp_path / "labels.txt").write_text("猫\n" * 10)
    process = run_cli(
        "predict", CAT_PATH, "--labels", tmp_path / "labels.txt", env={"PYTHONIOENCODING": "ascii"}
    )
    assert "猫" in process.stdout


@pytest.mark.parametrize(
    ("stdout", "stderr", "has_bar"),
    [("terminal", "terminal", True), ("pipe", "terminal", False), ("terminal", "pipe", False)],
)
def test_progress_bar_requires_terminal_stderr_and_unpiped_stdout(stdout, stderr, has_bar):
    script = (
        "from app.telemetry.progress import Progress\nwith Progress('Working', 2): print('result')"
    )
    controller_fd, terminal_fd = os.openpty()
    termios.tcsetwinsize(terminal_fd, (24, 80))
    streams = {"terminal": terminal_fd, "pipe": subprocess.PIPE}
    process = subprocess.run(
        [sys.executable, "-c", script], stdout=streams[stdout], stderr=streams[stderr], check=True
    )
    sentinel = b"end"
    os.write(terminal_fd, sentinel)
    output = process.stderr or b""
    while not output.endswith(sentinel):
        output += os.read(controller_fd, 2**16)
    os.close(controller_fd)
    os.close(terminal_fd)
    assert (b"Working" in output) == has_bar


def test_serve_ignores_sighup_before_slow_imports():
    script = """
import os, signal, sys
def send_sighup_on_import(event, arguments):
    if event == "import" and arguments[0] == "pydantic":
        os.kill(os.getpid(), signal.SIGHUP)
sys.addaudithook(send_sighup_on_import)
from app.cli.main import main
main()
"""
    arguments = [sys.executable, "-c", script, "serve", "--help"]
    assert b"--reload-timeout" in subprocess.check_output(arguments)
