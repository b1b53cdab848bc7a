"""`predict --out` and `--resume`."""

import csv
import fcntl
import io
import json
import random
import resource
import signal
import subprocess
import time
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

import pytest

from app.errors import ServiceUnavailableError
from app.pipeline import bulk
from app.settings import ModelSettings
from testkit.images import create_image, encode_image
from testkit.servers import MIXSERVE_COMMAND

JPEG_BYTES = encode_image(create_image(), "JPEG")
# These names require escaping, or equal the escaped form of another.
FILE_NAMES = ["=1.jpg", "'=1.jpg", 'a,"b"\r\n.jpg', "caf\udce9.jpg", "caf\\xe9.jpg", "é.jpg"]
JSONL_PATH = Path("results.jsonl")
CSV_PATH = Path("results.csv")
parametrize_formats = pytest.mark.parametrize("output_path", [JSONL_PATH, CSV_PATH], ids=str)


class CommandResult(NamedTuple):
    status: int
    stdout: str
    stderr: str


class OutputRow(NamedTuple):
    path: str
    # None in JSONL, which has one row per image.
    rank: str | None
    has_error: bool


@pytest.fixture(scope="module")
def classifier():
    with bulk.open_classifier(ModelSettings(backend="torch")) as classifier:
        yield classifier


@pytest.fixture
def predict_files(command, classifier, tmp_path, monkeypatch):
    """A function that runs `predict` with a preloaded model.

    The working directory contains `FILE_NAMES` and one truncated image.
    """
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(bulk, "open_classifier", lambda _: nullcontext(classifier))
    for name in FILE_NAMES:
        Path(name).write_bytes(JPEG_BYTES)
    Path("broken.jpg").write_bytes(JPEG_BYTES[:-300])
    return lambda *arguments: CommandResult(*command("predict", "--top-k", 2, *arguments))


def read_rows(output_path):
    stream = io.StringIO(output_path.read_bytes().decode(), newline="")
    is_csv = output_path.suffix == ".csv"
    rows = csv.DictReader(stream, strict=True) if is_csv else map(json.loads, stream)
    return [OutputRow(row["path"], row.get("rank"), bool(row.get("error"))) for row in rows]


@parametrize_formats
def test_resume_completes_file_truncated_at_any_offset(predict_files, output_path):
    predict_files(".", "--out", output_path)
    content = output_path.read_bytes()
    expected = read_rows(output_path)
    assert len({row.path for row in expected}) == 7
    assert [row.path for row in expected if row.has_error] == ["broken.jpg"]
    newline_offsets = [offset for offset, byte in enumerate(content) if byte == ord("\n")]
    line_start_offsets = [offset + 1 for offset in newline_offsets]
    random_offsets = random.Random(0).sample(range(len(content)), 15)
    for offset in {0, 1, *newline_offsets, *line_start_offsets, *random_offsets}:
        output_path.write_bytes(content[:offset])
        assert predict_files(".", "--out", output_path, "--resume").status == 1, offset
        assert read_rows(output_path) == expected, offset


@parametrize_formats
def test_resume_deduplicates_equivalent_paths_and_appends_new_files(
    predict_files, output_path, tmp_path, monkeypatch
):
    predict_files(".", "é.jpg", tmp_path, "--out", output_path, "--resume")
    initial_row_count = len(read_rows(output_path))
    assert initial_row_count == (13 if output_path.suffix == ".csv" else 7)
    Path("é.jpg").rename("new.jpg")
    Path("subdirectory").mkdir()
    Path("subdirectory/link").symlink_to(tmp_path)
    monkeypatch.chdir("subdirectory")
    predict_files("link", "..", "--out", ".." / output_path, "--resume")
    added_rows = read_rows(tmp_path / output_path)[initial_row_count:]
    assert {row.path for row in added_rows} == {str(tmp_path / "subdirectory/link/new.jpg")}


@parametrize_formats
@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("", "exists"),
        ("--resume --top-k 1", "--top-k 2"),
        ("--resume --top-k 3", "--top-k 2"),
        ("--resume --include embedding", "--include"),
        ("--overwrite --format table", "suffix"),
    ],
)
def test_conflicting_flags_are_rejected_before_model_loads(
    predict_files, output_path, flags, cause, monkeypatch
):
    predict_files(".", "--out", output_path)
    original_content = output_path.read_bytes()
    monkeypatch.setattr(bulk, "open_classifier", None)
    assert cause in predict_files(".", "--out", output_path, *flags.split()).stderr
    assert output_path.read_bytes() == original_content


@parametrize_formats
def test_resume_rejects_different_model_version(predict_files, output_path, classifier):
    predict_files(".", "--out", output_path)
    version = classifier.metadata.version.encode()
    output_path.write_bytes(output_path.read_bytes().replace(version, b"0" * 12))
    assert "version 000000000000" in predict_files(".", "--out", output_path, "--resume").stderr


@parametrize_formats
@pytest.mark.parametrize(
    "content", [b"notes", b"path,size\n", b'{"path": "a"}', JPEG_BYTES], ids=len
)
def test_unrecognized_file_is_replaced_only_with_overwrite(predict_files, output_path, content):
    output_path.write_bytes(content)
    assert predict_files("é.jpg", "--out", output_path, "--resume").status == 2
    assert output_path.read_bytes() == content
    assert predict_files("é.jpg", "--out", output_path, "--overwrite").status == 0
    assert read_rows(output_path)[0].path == "é.jpg"


def test_locked_output_file_is_rejected(predict_files):
    with CSV_PATH.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        assert "Another run" in predict_files(".", "--out", CSV_PATH, "--overwrite").stderr


def test_failure_before_first_write_leaves_no_output_file(predict_files):
    Path("empty").mkdir()
    assert predict_files("empty", "--out", CSV_PATH).status == 2
    assert not CSV_PATH.exists()


def test_paths_are_read_from_stdin(predict_files, monkeypatch):
    stdin_bytes = b"\xef\xbb\xbf=1.jpg\r\n\r\ncaf\xe9.jpg\n=1.jpg"
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(stdin_bytes)))
    assert predict_files("-", "--out", JSONL_PATH).status == 0
    assert [row.path for row in read_rows(JSONL_PATH)] == ["=1.jpg", "caf\udce9.jpg"]


def test_resume_retries_file_that_failed_with_system_error(predict_files, monkeypatch):
    outcomes = [(Path("é.jpg"), ServiceUnavailableError("out_of_memory", "Out of memory."))]
    with monkeypatch.context() as patch:
        patch.setattr(bulk, "infer_files", lambda *_: outcomes)
        assert predict_files("é.jpg", "--out", JSONL_PATH).status == 2
    assert predict_files("é.jpg", "--out", JSONL_PATH, "--resume").status == 0
    assert read_rows(JSONL_PATH) == [OutputRow("é.jpg", rank=None, has_error=False)]


def test_write_error_is_reported_in_one_line_and_is_resumable(predict_files):
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500, hard_limit))
    try:
        stderr = predict_files(".", "--out", JSONL_PATH).stderr
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
    assert stderr.splitlines()[-1].startswith(f"mixserve: {JSONL_PATH} cannot be written")
    predict_files(".", "--out", JSONL_PATH, "--resume")
    assert len(read_rows(JSONL_PATH)) == 7


@pytest.mark.slow
def test_resume_completes_file_after_sigkill(predict_files):
    Path("images").mkdir()
    image_paths = [f"images/{index:03}.jpg" for index in range(400)]
    for path in image_paths:
        Path(path).write_bytes(JPEG_BYTES)
    arguments = ["predict", "images", "--out", JSONL_PATH, "--top-k", "2", "--backend", "torch"]
    with subprocess.Popen([*MIXSERVE_COMMAND, *arguments]) as process:
        while process.poll() is None and not (JSONL_PATH.exists() and JSONL_PATH.stat().st_size):
            time.sleep(0.002)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert predict_files("images", "--out", JSONL_PATH, "--resume").status == 0
    assert [row.path for row in read_rows(JSONL_PATH)] == image_paths


def test_resume_rejects_moved_file_whose_relative_paths_do_not_resolve(predict_files):
    Path("images").mkdir()
    Path("é.jpg").rename("images/a.jpg")
    predict_files("images", "--out", CSV_PATH)
    moved_path = CSV_PATH.rename("images" / CSV_PATH)
    stderr = predict_files("images", "--out", moved_path, "--resume").stderr
    assert "do not exist relative to it" in stderr
