"""An allocation failure is not reported as a corrupt file, and does not affect later requests."""

import resource
import subprocess
import sys

import psutil
import pytest
import torch
from PIL import Image

from testkit.images import CAT_PATH, encode_image
from testkit.reloads import WHITE_PNG, trigger_reload, write_model_version
from testkit.servers import REPO_ROOT, start_server

pytestmark = pytest.mark.slow

# Decodes every file under increasing values of RLIMIT_DATA, with one forked process per limit.
# Prints the file name, and the pixel sum or the error code.
LIMITED_DECODE_SCRIPT = """
import os, resource, sys, psutil
from pathlib import Path
from app.errors import ServiceError
from testkit.crops import decode_image
from models.preprocessing import Preprocessing

for path in map(Path, sys.argv[1:]):
    data = path.read_bytes()
    for headroom_mib in (2, 5, 10, 15, 20, 30, 45, 60, 90, 2000):
        if not os.fork():
            used_bytes = psutil.Process().memory_info().data
            resource.setrlimit(resource.RLIMIT_DATA, (used_bytes + headroom_mib * 2**20, -1))
            try:
                outcome = decode_image(data, Preprocessing(size=32)).pixels.sum()
            except ServiceError as error:
                outcome = error.code
            print(path.name, outcome, flush=True)
            os._exit(0)
        os.wait()
"""
ENCODER_OPTIONS = {
    "HEIF": {"quality": 20, "enc_params": {"preset": "ultrafast"}},
    "AVIF": {"speed": 10},
    "WEBP": {"method": 0},
    "JPEG": {"progressive": True, "subsampling": 0},
    "PNG": {"compress_level": 1},
    "TIFF": {"compression": "tiff_lzw", "strip_size": 2**30},
}


def test_decoding_under_memory_limit_is_correct_or_reports_out_of_memory(tmp_path):
    image = Image.open(CAT_PATH).convert("RGB").resize((3000, 2000))
    for image_format, options in ENCODER_OPTIONS.items():
        (tmp_path / image_format).write_bytes(encode_image(image, image_format, **options))
    (tmp_path / "truncated").write_bytes((tmp_path / "JPEG").read_bytes()[:9000])
    command = [sys.executable, "-c", LIMITED_DECODE_SCRIPT, *tmp_path.iterdir()]
    lines = subprocess.check_output(command, cwd=REPO_ROOT, text=True).splitlines()
    for image_format in ENCODER_OPTIONS:
        outcomes = [line.split()[1] for line in lines if line.startswith(image_format)]
        assert outcomes[-1].isdigit()
        assert set(outcomes) == {"out_of_memory", outcomes[-1]}, image_format
    truncated_lines = [line for line in lines if line.startswith("truncated")]
    assert truncated_lines[-1] == "truncated damaged_image"


@pytest.mark.parametrize("headroom_mib", [30, 150])
def test_reload_under_memory_limit_reports_out_of_memory(headroom_mib, tmp_path):
    model_directory = tmp_path / "model"
    write_model_version(REPO_ROOT / "weights", model_directory, "a")
    with start_server("--model", model_directory) as server:
        state_dict = {"a": torch.zeros(5000, 2500), "b": torch.zeros(5000, 2500)}
        (model_directory / "model.safetensors").unlink()
        torch.save(state_dict, model_directory / "pytorch_model.bin")
        process = psutil.Process(server.process.pid)
        assert server.predict_image(WHITE_PNG)
        limit_bytes = process.memory_info().data + headroom_mib * 2**20
        process.rlimit(resource.RLIMIT_DATA, (limit_bytes, -1))
        assert not trigger_reload(server)
        assert "not enough memory" in server.log
        assert "corrupt" not in server.log
        assert "is not valid JSON" not in server.log
        assert server.predict_image(WHITE_PNG)
