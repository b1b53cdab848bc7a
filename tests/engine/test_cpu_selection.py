"""Default backend and precision selection on a CPU, and the OpenVINO backend's outputs."""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from app.engine.backends.onnx_runtime import OnnxRunner
from app.engine.backends.torch_eager import TorchRunner
from app.engine.graphs import export
from app.engine.runner import run_in_batches
from models.errors import ModelError
from models.loading import load_model
from models.sample_images import generate_probe_images
from testkit import oracles
from testkit.engines import build_runtime, has_bf16, mock_time_ratios
from testkit.images import CAT_PATH
from testkit.servers import REPO_ROOT, run_cli, start_server

EXTRA_OUTPUTS = ("embedding", "feature_map")
AUTO_BACKEND_ENV = {"MIXSERVE_BACKEND": "auto"}
# Matches a logged malfunction. A failed precision check is an ordinary result of selection.
FAILURE_PATTERN = re.compile(r"failed(?! the precision check)")


@pytest.fixture
def model(small_mixer):
    return load_model(str(small_mixer))


@pytest.mark.parametrize(
    ("time_ratio", "expected_backend"), [(0.7, "openvino"), (0.99, "onnxruntime")]
)
def test_fp32_selects_openvino_only_if_faster(
    model, tmp_path, monkeypatch, time_ratio, expected_backend
):
    mock_time_ratios(monkeypatch, {"open_vino fp32": time_ratio})
    runtime = build_runtime(model, precision="fp32", cache_dir=tmp_path)
    assert runtime.backend == expected_backend
    assert runtime.fallback_reason is None


def test_bf16_without_speedup_is_rejected(model, tmp_path, monkeypatch):
    mock_time_ratios(monkeypatch, {"open_vino bf16": 1})
    runtime = build_runtime(model, cache_dir=tmp_path)
    assert runtime.precision == "fp32"
    assert ("little or no speedup" in (runtime.fallback_reason or "")) == has_bf16()


def test_timings_are_cached_per_cpu_type(model, tmp_path, monkeypatch):
    def select_backend(time_ratio):
        mock_time_ratios(monkeypatch, {"open_vino fp32": time_ratio})
        return build_runtime(model, precision="fp32", cache_dir=tmp_path).backend

    assert select_backend(0.5) == "openvino"
    assert select_backend(2) == "openvino"
    monkeypatch.setattr("app.engine.timing.get_cpu_identifier", lambda: "other CPU")
    assert select_backend(2) == "onnxruntime"


def test_benchmark_detects_slow_backend(model, tmp_path, monkeypatch):
    original_start_batch = OnnxRunner.start_batch

    def repeat_batch(runner, crops, extra_outputs=()):
        return [original_start_batch(runner, crops, extra_outputs) for _ in range(30)][-1]

    monkeypatch.setattr(OnnxRunner, "start_batch", repeat_batch)
    assert build_runtime(model, precision="fp32", cache_dir=tmp_path).backend == "openvino"


def test_model_is_exported_once_with_unwritable_cache(model, tmp_path, monkeypatch):
    # A second export exhausts the iterator, and raises.
    graphs = iter([export.export_network(model.network, int8=False)])
    monkeypatch.setattr(export, "export_network", lambda *_: next(graphs))
    mock_time_ratios(monkeypatch, {"open_vino fp32": 0.5})
    (tmp_path / "file").touch()
    runtime = build_runtime(model, precision="fp32", cache_dir=tmp_path / "file" / "cache")
    assert runtime.backend == "openvino"


@pytest.mark.parametrize("model_fixture", ["small_mixer", "small_resnet"])
def test_openvino_runners_are_thread_safe(model_fixture, request):
    model = load_model(str(request.getfixturevalue(model_fixture)))
    crops = generate_probe_images(*model.network.crop_shape[:2], 12)
    expected_outputs = run_in_batches(TorchRunner(model.network, 4), crops, EXTRA_OUTPUTS)
    runners = build_runtime(model, backend="openvino", precision="fp32", threads=4).runners
    for runner in runners.get_distinct_runners():
        with ThreadPoolExecutor(4) as pool:
            futures = [pool.submit(runner.start_batch, [crop], EXTRA_OUTPUTS) for crop in crops]
        pending_outputs = [future.result() for future in futures]
        for name, expected in expected_outputs.items():
            actual = np.concatenate([get_outputs()[name] for get_outputs in pending_outputs])
            np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_bundled_model_defaults_to_fp32_and_reports_fallback_reason(tmp_path):
    with start_server("--cache-dir", tmp_path, env=AUTO_BACKEND_ENV) as server:
        model_info = server.get("/model-info").json()
        assert server.predict_image(CAT_PATH.read_bytes())["predictions"][0]["label"] == "cat"
        assert not FAILURE_PATTERN.search(server.log)
    assert model_info["precision"] == "fp32"
    assert ("bf16" in (model_info["fallback_reason"] or "")) == has_bf16()


@pytest.mark.slow
def test_explicit_bf16_uses_openvino_if_cpu_supports_bf16(small_mixer):
    image_bytes = CAT_PATH.read_bytes()
    flags = ["--model", small_mixer, "--precision", "bf16"]
    with start_server(*flags, env=AUTO_BACKEND_ENV) as server:
        model_info = server.get("/model-info").json()
        result = server.predict_image(image_bytes)
    assert model_info["precision"] == "bf16"
    assert model_info["backend"] == ("openvino" if has_bf16() else "torch")
    expected = oracles.compute_timm_probabilities(oracles.create_small_timm_mixer(), image_bytes)
    for prediction in result["predictions"]:
        assert prediction["probability"] == pytest.approx(expected[prediction["index"]], abs=0.03)


@pytest.mark.parametrize(
    ("model_name", "passes_check"),
    [("google/vit-base-patch16-224", True), ("timm/resnet50.a1_in1k", False)],
)
@pytest.mark.slow
def test_auto_selects_bf16_only_if_precision_check_passes(model_name, passes_check, monkeypatch):
    mock_time_ratios(monkeypatch, {"open_vino bf16": 0.5})
    runtime = build_runtime(load_model(model_name), threads=2)
    assert runtime.precision == ("bf16" if passes_check and has_bf16() else "fp32")
    reports_failure = "bf16 failed the precision check" in (runtime.fallback_reason or "")
    assert reports_failure == (has_bf16() and not passes_check)


@pytest.mark.slow
def test_openvino_sends_no_telemetry_and_writes_no_files(tmp_path):
    script = """
import sys
def print_audit_event(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "subprocess.Popen", "os.fork"):
        print(event, arguments)
from models.loading import load_model
from testkit.engines import build_runtime
model = load_model("mixer-cifar10")
build_runtime(model, backend="onnxruntime")
sys.addaudithook(print_audit_event)
print(build_runtime(model, backend="openvino", precision="fp32").backend)
print([name for name, module in sys.modules.items() if module and "openvino_telemetry" in name])
"""
    # OpenVINO disables its telemetry if any of these is set, which would mask a regression.
    ci_variables = ("CI", "TF_BUILD", "JENKINS_URL")
    env = {name: value for name, value in os.environ.items() if name not in ci_variables}
    env["HOME"] = str(tmp_path)
    process = subprocess.run(
        [sys.executable, "-c", script], cwd=REPO_ROOT, env=env, capture_output=True, text=True
    )
    assert process.stdout.splitlines() == ["openvino", "[]"], process.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_onnx_runtime_is_selected_if_openvino_is_not_installed(tmp_path):
    (tmp_path / "openvino.py").write_text("raise ImportError")
    env = AUTO_BACKEND_ENV | {
        "PYTHONPATH": str(tmp_path),
        "MIXSERVE_CACHE_DIR": str(tmp_path / "cache"),
    }
    with start_server(env=env) as server:
        model_info = server.get("/model-info").json()
        assert server.predict_image(CAT_PATH.read_bytes())["predictions"][0]["label"] == "cat"
    assert model_info["backend"] == "onnxruntime"
    assert model_info["precision"] == "fp32"
    assert model_info["fallback_reason"] is None
    assert "not installed" in run_cli("predict", CAT_PATH, "--backend", "openvino", env=env).stderr


@pytest.mark.slow
def test_avx2_isa_limit_selects_fp32(tmp_path):
    env = AUTO_BACKEND_ENV | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    with start_server("--cache-dir", tmp_path, env=env) as server:
        model_info = server.get("/model-info").json()
    assert model_info["precision"] == "fp32"
    assert model_info["fallback_reason"] is None


def test_precision_unsupported_by_backend_is_rejected(model):
    with pytest.raises(ModelError, match="--backend openvino does not support --precision int8"):
        build_runtime(model, backend="openvino", precision="int8")
