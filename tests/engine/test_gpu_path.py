"""GPU-specific code. This file imports no package that the GPU kit omits."""

import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle
from types import SimpleNamespace
from weakref import WeakSet

import numpy as np
import pytest
import torch

from app.engine.backends.cuda import capture, memory
from app.engine.backends.cuda.host_sync import CaptureSafeMode, HostSyncError
from app.engine.backends.torch_eager import TorchRunner
from app.training.mixer.loop import Trainer
from app.training.mixer.muon import Muon
from app.training.mixer.plan import TrainingPlan
from benchmarks import gpu_budget
from models.loading import load_model
from models.network import Network
from models.sample_images import generate_probe_images
from testkit.engines import build_runtime
from testkit.graphs import EagerGraphs, build_graph_runner
from testkit.servers import REPO_ROOT

CROPS = generate_probe_images(32, 32, 4)
CPU = torch.device("cpu")


@pytest.fixture
def model():
    return load_model("mixer-cifar10")


@pytest.fixture(params=["fake", pytest.param("real", marks=pytest.mark.gpu)])
def build_gpu_runtime(request, monkeypatch):
    """A function that runs backend selection for `cuda:0`, on a real GPU or on a CPU fake."""
    if request.param == "fake":
        original_copy_to_device = Network.copy_to_device

        def copy_to_cpu(network, device, precision="fp32"):
            return original_copy_to_device(network, "cpu", precision)

        monkeypatch.setattr(Network, "copy_to_device", copy_to_cpu)
        monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (2**30, 2**30))
        monkeypatch.setattr(memory, "_measure_peak_bytes", lambda *_: 4000)
        monkeypatch.setattr(capture, "CudaGraphDevice", lambda _: EagerGraphs())
    return lambda model, **options: build_runtime(model, "cuda:0", **{"max_batch": 2, **options})


@torch.inference_mode()
def assert_matches_cpu_logits(outputs, model):
    expected, *_ = model.network(torch.from_numpy(np.stack(CROPS)))
    # The tolerance allows for convolutions in TF32, which is torch's default.
    np.testing.assert_allclose(outputs["logits"], expected.numpy(), atol=0.02)


def test_auto_selects_fp16_only_if_precision_check_passes(model, build_gpu_runtime):
    assert build_gpu_runtime(model).precision == "fp16"
    # LayerNorm removes this offset, but only after fp16 rounding has destroyed the signal.
    model.network.module.stem.proj.bias.add_(2000)
    runtime = build_gpu_runtime(model)
    assert runtime.backend == "cuda-graph"
    assert runtime.precision == "fp32"
    assert "differ from fp32" in runtime.fallback_reason
    assert build_gpu_runtime(model, precision="fp16").precision == "fp16"


@pytest.mark.parametrize("build_gpu_runtime", ["fake"], indirect=True)
@pytest.mark.slow
def test_pretrained_resnet_passes_fp16_precision_check(build_gpu_runtime):
    runtime = build_gpu_runtime(load_model("timm/resnet50.a1_in1k"), max_batch=1)
    assert runtime.precision == "fp16"
    assert runtime.fallback_reason is None


@pytest.mark.parametrize("build_gpu_runtime", ["fake"], indirect=True)
def test_failed_capture_falls_back_to_eager_torch_with_memory_limited_batch_size(
    model, build_gpu_runtime, monkeypatch, caplog
):
    def raise_capture_error(*_):
        raise RuntimeError("capture failed in /secret/path")

    monkeypatch.setattr(EagerGraphs, "capture_graph", raise_capture_error)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (20_000, 2**30))
    runtime = build_gpu_runtime(model, max_batch=None)
    assert runtime.backend == "torch"
    assert runtime.precision == "fp16"
    assert runtime.runner.max_batch == 10
    assert "cuda-graph in fp16 failed" in runtime.fallback_reason
    assert "secret" not in runtime.fallback_reason
    assert "capture failed" in caplog.text


def test_live_graph_devices_have_distinct_capture_streams(monkeypatch):
    stream_pool = cycle(range(capture.TORCH_STREAM_POOL_SIZE))
    monkeypatch.setattr(torch.cuda, "Stream", lambda _: next(stream_pool))
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: None)
    monkeypatch.setattr(capture, "_live_graph_devices", WeakSet())
    live_device = capture.CudaGraphDevice(CPU)
    assert live_device.stream not in [capture.CudaGraphDevice(CPU).stream for _ in range(100)]


def test_timm_model_is_captured(small_resnet, build_gpu_runtime):
    assert build_gpu_runtime(load_model(str(small_resnet))).backend == "cuda-graph"


def test_transformers_model_is_captured(request, build_gpu_runtime):
    if torch.cuda.is_available():
        pytest.importorskip("transformers", "5.27", exc_type=ImportError)
    model_directory = request.getfixturevalue("small_vit")
    assert build_gpu_runtime(load_model(str(model_directory))).backend == "cuda-graph"


def test_host_sync_falls_back_to_eager_torch_and_later_capture_succeeds(model, build_gpu_runtime):
    host_sync_model = load_model("mixer-cifar10")
    stem = host_sync_model.network.module.stem
    stem.register_forward_hook(lambda _, __, output: output if output.any() else -output)
    runtime = build_gpu_runtime(host_sync_model)
    assert runtime.backend == "torch"
    assert "NeedsTheHost" in runtime.fallback_reason
    assert build_gpu_runtime(model).backend == "cuda-graph"


@pytest.mark.parametrize(
    "operation",
    [
        lambda x: x.sum().item(),
        lambda x: int(x[0]),
        lambda x: x[x > 0],
        lambda x: x.nonzero(),
        lambda x: torch.where(x > 0),
        lambda x: torch.equal(x, x),
        lambda x: x.to("meta"),
    ],
)
@torch.inference_mode()
def test_capture_safe_mode_detects_host_sync(operation):
    with pytest.raises(HostSyncError), CaptureSafeMode(CPU):
        operation(torch.ones(3))


@pytest.mark.gpu
def test_capture_succeeds_after_failed_capture(model):
    device = torch.device("cuda:0")
    ones = torch.ones(3, device=device)
    original_stream = torch.cuda.current_stream(device)

    def forward():
        doubled = 2 * ones
        if torch.cuda.is_current_stream_capturing():
            raise ValueError("error during capture")
        return (doubled,)

    with pytest.raises(ValueError, match="error during capture"):
        capture.CudaGraphDevice(device).capture_graph(forward)
    assert torch.cuda.current_stream(device) == original_stream
    assert_matches_cpu_logits(build_graph_runner(model, "cuda:0").start_batch(CROPS)(), model)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs a CUDA device, and a second")
@pytest.mark.parametrize("use_graphs", [False, True])
def test_runner_on_second_gpu_sets_current_device_of_calling_thread(model, use_graphs):
    with torch.cuda.device(1):
        if use_graphs:
            runner = build_graph_runner(model, "cuda:1")
        else:
            runner = TorchRunner(model.network.copy_to_device("cuda:1"), len(CROPS))
    with ThreadPoolExecutor(1) as pool:
        outputs = pool.submit(lambda: runner.start_batch(CROPS)()).result()
        assert pool.submit(torch.cuda.current_device).result() == 1
    assert_matches_cpu_logits(outputs, model)


@pytest.mark.gpu
def test_replay_is_correct_during_concurrent_capture(model):
    runner = build_graph_runner(model, "cuda:0")
    expected = runner.start_batch(CROPS)()["logits"]
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(build_graph_runner, load_model("mixer-cifar10"), "cuda:0")
        while not future.done():
            np.testing.assert_allclose(runner.start_batch(CROPS)()["logits"], expected, atol=1e-4)
    new_runner = future.result()
    np.testing.assert_allclose(new_runner.start_batch(CROPS)()["logits"], expected, atol=1e-3)


@pytest.mark.parametrize(
    ("was_enabled", "is_enabled", "expected_scale"),
    [(False, True, 2**16), (True, False, 1), (True, True, 8)],
)
def test_trainer_resumes_with_or_without_gradient_scaler(
    model, was_enabled, is_enabled, expected_scale
):
    plan = TrainingPlan(1, 4, 0.01, 0, False, False, 0, False)
    original_trainer, resumed_trainer = (
        Trainer(model.network.module, model.network.normalise, SimpleNamespace(), plan)
        for _ in range(2)
    )
    original_trainer._scaler = torch.amp.GradScaler("cpu", init_scale=8, enabled=was_enabled)
    resumed_trainer._scaler = torch.amp.GradScaler("cpu", enabled=is_enabled)
    resumed_trainer.load_state_dict(original_trainer.state_dict())
    assert resumed_trainer._scaler.get_scale() == expected_scale


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float16, 0.02), (torch.bfloat16, 0.1)]
)
def test_batched_muon_step_matches_unbatched_step(device, dtype, tolerance):
    def run_step(half_dtype):
        torch.manual_seed(0)
        matrices = [torch.zeros(shape, device=device) for shape in [(48, 16), (16, 48)] * 2]
        for matrix, gradient_scale in zip(matrices, (1e-7, 1, 1e5, 1e-3), strict=True):
            matrix.grad = gradient_scale * torch.randn_like(matrix)
        Muon(matrices, 0.1, 0, half_dtype).step()
        return matrices

    for actual, expected in zip(run_step(dtype), run_step(None), strict=True):
        assert (actual - expected).norm() < tolerance * expected.norm()


def test_gpu_check_evaluates_fp16_by_top1_agreement_and_mean_difference():
    from benchmarks.gpu_check import check_fp16_parity

    top1_matches = torch.ones(1000, dtype=torch.bool)
    differences = torch.full([1000], 2e-4)
    differences[0] = 0.03
    assert check_fp16_parity(top1_matches, differences)
    assert not check_fp16_parity(top1_matches, differences + 0.003)
    assert not check_fp16_parity(torch.arange(1000) >= 10, differences)


def test_gpu_check_timeouts_match_documentation():
    documentation = (REPO_ROOT / "docs" / "gpu.md").read_text()
    rows = re.findall(r"^\| `(\w+)` \| (\d+) \|", documentation, re.MULTILINE)
    assert {step: int(seconds) for step, seconds in rows} == gpu_budget.STEP_TIMEOUT_SECONDS
    [minutes] = re.findall(r"ends\s+within\s+(\d+)\s+minutes", documentation)
    timeouts = gpu_budget.STEP_TIMEOUT_SECONDS.values()
    max_total_seconds = sum(timeout + gpu_budget.GRACE_PERIOD_SECONDS for timeout in timeouts)
    assert max_total_seconds < 60 * int(minutes)


def test_gpu_check_step_is_terminated_on_timeout(monkeypatch, capsys):
    monkeypatch.setitem(gpu_budget.STEP_TIMEOUT_SECONDS, "tests", 0.1)
    assert not gpu_budget.run_step("tests", ["sleep", "60"])
    assert "timed out" in capsys.readouterr().out


@pytest.mark.slow
def test_gpu_path_runs_without_packages_that_gpu_kit_omits(small_resnet):
    script = f"""
import sys
sys.modules.update(dict.fromkeys(["onnx", "onnxruntime", "transformers", "hf_xet"]))
import app.api.factory, app.processes.worker, app.training.run
from benchmarks.gpu_check import check_buckets, load_model
sys.exit(not check_buckets("timm", load_model({str(small_resnet)!r}), "cpu"))
"""
    process = subprocess.run(
        [sys.executable, "-c", script], cwd=REPO_ROOT, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
