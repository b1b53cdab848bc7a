"""Reading of oversized files, pipes and devices, and the decoder thread pool."""

import os
import subprocess
import threading
import tracemalloc
from pathlib import Path

import pytest

from app.hardware import count_available_cores
from app.images import discovery
from app.images.discovery import find_images
from app.pipeline.bulk import decode_files
from models.preprocessing import Preprocessing
from testkit.images import CAT_PATH, create_image, encode_image

JPEG_BYTES = encode_image(create_image(), "JPEG")
PREPROCESSING = Preprocessing(size=8)


def get_decode_status(path):
    """Decode `path`, and return its error code or "decoded"."""
    [(_, result)] = decode_files([path], PREPROCESSING)
    return getattr(result, "code", "decoded")


@pytest.mark.parametrize(
    ("prefix", "expected_status"),
    [(b"", "unsupported_format"), (JPEG_BYTES, "file_too_large")],
    ids=["zeros", "jpeg"],
)
def test_oversized_file_is_rejected_without_being_read(tmp_path, prefix, expected_status):
    path = tmp_path / "oversized.jpg"
    path.write_bytes(prefix)
    os.truncate(path, 2**31)
    tracemalloc.start()
    actual_status = get_decode_status(path)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert actual_status == expected_status
    assert peak_bytes < 2**23


def test_pipes_and_devices_do_not_block(tmp_path):
    os.mkfifo(tmp_path / "pipe.jpg")
    (tmp_path / "zero.jpg").symlink_to("/dev/zero")
    (tmp_path / "dangling.jpg").symlink_to("nonexistent")
    assert list(find_images(tmp_path)) == [tmp_path / "dangling.jpg"]
    assert get_decode_status(tmp_path / "pipe.jpg") == "unreadable_file"
    assert get_decode_status(tmp_path / "zero.jpg") == "unsupported_format"


@pytest.mark.parametrize(
    ("max_file_bytes", "expected_status"), [(2**30, "decoded"), (1000, "file_too_large")]
)
def test_explicit_pipe_path_waits_for_slow_writer(monkeypatch, max_file_bytes, expected_status):
    monkeypatch.setattr(discovery, "MAX_FILE_BYTES", max_file_bytes)
    writer_command = ["sh", "-c", 'sleep 0.2; cat "$0"', CAT_PATH]
    with subprocess.Popen(writer_command, stdout=subprocess.PIPE) as writer:
        [path] = find_images(Path(f"/dev/fd/{writer.stdout.fileno()}"))
        assert get_decode_status(path) == expected_status


def test_decoder_threads_are_bounded_and_joined():
    initial_threads = set(threading.enumerate())
    results = decode_files([CAT_PATH] * 200, PREPROCESSING)
    next(results)
    assert len(set(threading.enumerate()) - initial_threads) == 2 * count_available_cores()
    del results
    assert set(threading.enumerate()) <= initial_threads
