"""Device selection, and the diagnosis of a GPU that cannot be used."""

import os
import subprocess
import sys

import pytest
import torch

from app.engine import devices
from app.engine.devices import choose_device, get_gpu_error
from models.errors import ModelError

CUDA_13_ARCHITECTURES = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]
# Compute capabilities.
PASCAL = (6, 1)
TURING = (7, 5)
ADA = (8, 9)
# The cause that is reported for a CUDA error that has no specific diagnosis.
GENERIC_CAUSE = "CUDA failed to initialize"


@pytest.fixture
def mock_gpus(monkeypatch, tmp_path):
    """A function that creates device files, and mocks torch's GPUs or its initialization error."""

    def mock_gpus(
        *capabilities,
        files=("dev/nvidia0",),
        init_error=None,
        is_cuda_build=True,
        architectures=CUDA_13_ARCHITECTURES,
    ):
        def initialize_cuda():
            if not capabilities:
                raise RuntimeError(init_error or "Found no NVIDIA driver on your system.")

        for name in files:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).touch()
        monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: is_cuda_build)
        monkeypatch.setattr(torch.cuda, "init", initialize_cuda)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(capabilities))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
        monkeypatch.setattr(torch.cuda, "get_device_capability", capabilities.__getitem__)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: f"GPU {index}")
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: architectures)

    monkeypatch.setattr("app.hardware.FILE_SYSTEM_ROOT", tmp_path)
    monkeypatch.setattr(devices.logger, "propagate", True)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.delenv("NVIDIA_VISIBLE_DEVICES", raising=False)
    devices.find_gpus.cache_clear()
    yield mock_gpus
    devices.find_gpus.cache_clear()


@pytest.mark.parametrize("files", [[], ["dev/nvidiactl"], ["dev/dxg"]])
def test_auto_selects_cpu_without_warning_if_no_nvidia_gpu_is_present(mock_gpus, caplog, files):
    mock_gpus(files=files)
    assert choose_device("auto") == "cpu"
    assert get_gpu_error() is None
    assert not caplog.records
    with pytest.raises(ModelError, match="requires a GPU, but torch detects none"):
        choose_device("cuda")


@pytest.mark.parametrize("value", ["", "-1"])
def test_gpu_hidden_by_cuda_visible_devices_is_not_an_error(mock_gpus, monkeypatch, caplog, value):
    mock_gpus(init_error="No CUDA GPUs are available")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", value)
    assert choose_device("auto") == "cpu"
    assert get_gpu_error() is None
    assert not caplog.records


@pytest.mark.parametrize(("value", "has_gpu"), [("all", True), ("void", False), ("none", False)])
def test_nvidia_visible_devices_indicates_gpu_presence(mock_gpus, monkeypatch, value, has_gpu):
    mock_gpus(files=[])
    monkeypatch.setenv("NVIDIA_VISIBLE_DEVICES", value)
    assert bool(get_gpu_error()) == has_gpu


@pytest.mark.parametrize(
    ("capabilities", "options", "cause"),
    [
        ([], {}, "libcuda was not found"),
        ([], {"files": ["dev/nvidia3"]}, "libcuda was not found"),
        ([], {"files": ["dev/dxg", "usr/lib/wsl/drivers/nv/libcuda.so.1"]}, "libcuda"),
        ([], {"is_cuda_build": False}, "torch build is CPU-only"),
        (
            [],
            {"init_error": "The NVIDIA driver on your system is too old (found"},
            "driver is too old",
        ),
        ([], {"init_error": "No CUDA GPUs are available"}, "check CUDA_VISIBLE_DEVICES"),
        (
            [],
            {"init_error": "Error 802: system not yet initialized (/a/b.cpp)"},
            "Error 802: system",
        ),
        ([], {"init_error": 'ASSERT FAILED at "/a/b.cpp"'}, GENERIC_CAUSE),
        ([PASCAL], {}, r"6\.1\) is too old for this torch build, which requires 7\.5"),
        ([(13, 0)], {}, "build for a newer CUDA"),
    ],
)
def test_unusable_gpu_reports_cause_without_paths(mock_gpus, caplog, capabilities, options, cause):
    mock_gpus(*capabilities, **options)
    assert choose_device("cpu") == "cpu"
    assert not caplog.records
    assert choose_device("auto") == "cpu"
    assert f"Using the CPU. {get_gpu_error()}" in caplog.messages
    assert "/" not in get_gpu_error()
    for requested in ("cuda", "cuda:0"):
        with pytest.raises(ModelError, match=cause) as exc_info:
            choose_device(requested)
        _, reported_cause = str(exc_info.value).split(" requires a GPU, but ")
        assert get_gpu_error().endswith(reported_cause)


@pytest.mark.parametrize(
    ("capability", "architectures"),
    [
        (ADA, CUDA_13_ARCHITECTURES),
        (PASCAL, ["sm_50", "sm_60", "sm_70"]),
        ((13, 0), ["sm_120", "compute_120"]),
        ((9, 0), ["sm_90a"]),
        ((9, 4), ["gfx942"]),
    ],
)
def test_gpu_is_usable_without_exact_architecture_match(mock_gpus, capability, architectures):
    mock_gpus(capability, architectures=architectures)
    assert choose_device("auto") == "cuda:0"
    assert get_gpu_error() is None


def test_gpus_are_assigned_round_robin_unless_index_is_specified(mock_gpus):
    mock_gpus(TURING, ADA)
    assigned_devices = [choose_device("auto", worker_index) for worker_index in range(3)]
    assert assigned_devices == ["cuda:0", "cuda:1", "cuda:0"]
    assert choose_device("cuda:0", 1) == "cuda:0"
    assert choose_device("cuda:1", 0) == "cuda:1"
    with pytest.raises(ModelError, match="cuda:2 does not exist; choose from cuda:0, cuda:1"):
        choose_device("cuda:2")


def test_unsupported_gpus_are_skipped(mock_gpus, caplog):
    mock_gpus(PASCAL, TURING, ADA)
    assigned_devices = [choose_device("cuda", worker_index) for worker_index in range(3)]
    assert assigned_devices == ["cuda:1", "cuda:2", "cuda:1"]
    assert "Skipping cuda:0" in caplog.text
    assert get_gpu_error() is None
    with pytest.raises(ModelError, match="too old"):
        choose_device("cuda:0")


def test_initialization_error_from_unmocked_torch_has_specific_cause():
    # No machine has a GPU with index 99, so initialization fails with or without a driver.
    env = os.environ | {"NVIDIA_VISIBLE_DEVICES": "all", "CUDA_VISIBLE_DEVICES": "99"}
    script = "from app.engine.devices import choose_device; print(choose_device('auto'))"
    process = subprocess.run(
        [sys.executable, "-c", script], env=env, capture_output=True, text=True
    )
    assert process.stdout == "cpu\n"
    assert "Using the CPU. The GPU cannot be used" in process.stderr
    assert GENERIC_CAUSE not in process.stderr
