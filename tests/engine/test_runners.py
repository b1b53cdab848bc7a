"""The optimized runners, the graph cache, and the checks during backend selection."""

import os
import time

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from app import cache
from app.engine.backends.cuda import capture
from app.engine.backends.cuda.buckets import BucketRunner, compute_bucket_sizes
from app.engine.backends.torch_eager import TorchRunner
from app.engine.graphs import export
from app.engine.runner import Fp32FallbackRunner, are_outputs_finite
from app.hardware import count_available_cores
from models.activation import apply_activation
from models.errors import ModelError
from models.loading import load_model
from models.sample_images import generate_probe_images
from testkit.engines import build_onnx_runners, build_runtime
from testkit.graphs import EagerGraphs, build_graph_runner

CROPS = generate_probe_images(32, 32, 16)
EXTRA_OUTPUTS = ("embedding", "feature_map")


@pytest.fixture
def model():
    return load_model("mixer-cifar10")


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def device(request):
    if request.param != "cpu":
        capture.disable_reduced_precision()
    return request.param


def compute_probabilities(outputs):
    return apply_activation(outputs["logits"], "softmax")


def assert_matches_eager_torch(actual, model, crops, extra_outputs=(), tolerance=1e-4):
    expected = TorchRunner(model.network, 99).start_batch(crops, extra_outputs)()
    assert actual.keys() == {"logits", *extra_outputs}
    np.testing.assert_allclose(
        compute_probabilities(actual), compute_probabilities(expected), atol=tolerance
    )
    np.testing.assert_allclose(actual["logits"], expected["logits"], atol=10 * tolerance)
    for name in extra_outputs:
        np.testing.assert_allclose(actual[name], expected[name], atol=100 * tolerance)


def build_onnx_runner(model, cache_directory, thread_count=1, precision="fp32"):
    return build_onnx_runners(model, 4, thread_count, cache_directory, precision).latency_runner


def test_bucket_sizes_grow_geometrically_up_to_max_batch():
    assert compute_bucket_sizes(1) == [1]
    assert compute_bucket_sizes(20) == [1, 2, 3, 4, 6, 8, 12, 16, 20]


def test_batch_uses_smallest_sufficient_bucket(model):
    graph_device = EagerGraphs()
    runner = BucketRunner(model.network, 12, graph_device)
    for batch_size in (1, 5, 9, 4):
        runner.start_batch(CROPS[:batch_size])()
    assert graph_device.replayed_batch_sizes == [1, 6, 12, 4]


def test_overlapping_batches_return_no_padding_or_stale_rows(model, device):
    runner = build_graph_runner(model, device)
    in_flight = []
    for batch_size in (12, 5, 1, 11, 7, 2, 9, 3, 4, 6, 8, 10):
        crops = CROPS[-batch_size:][::-1]
        extra_outputs = EXTRA_OUTPUTS[batch_size % 3 :]
        in_flight.append((runner.start_batch(crops, extra_outputs), crops, extra_outputs))
        if len(in_flight) == 2:
            wait_for_outputs, previous_crops, previous_extra_outputs = in_flight.pop(0)
            actual = wait_for_outputs()
            assert_matches_eager_torch(actual, model, previous_crops, previous_extra_outputs)


def test_fp16_outputs_are_close_to_fp32(model, device):
    outputs = build_graph_runner(model, device, "fp16", 2).start_batch(CROPS[:2], EXTRA_OUTPUTS)()
    assert_matches_eager_torch(outputs, model, CROPS[:2], EXTRA_OUTPUTS, tolerance=1e-2)


def test_fp16_overflow_is_rerun_in_fp32(model, device):
    model.network.module.stem.proj.weight.mul_(1e6)
    fp16_runner = build_graph_runner(model, device, "fp16", 2)
    assert not are_outputs_finite(fp16_runner.start_batch(CROPS[:2])())
    runner = Fp32FallbackRunner(fp16_runner, TorchRunner(model.network.copy_to_device(device), 2))
    assert_matches_eager_torch(runner.start_batch(CROPS[:2])(), model, CROPS[:2])


def test_fp16_forward_pass_keeps_all_tensors_on_gpu(model):
    network = model.network.copy_to_device("cpu", "fp16")
    with FakeTensorMode():
        tensors = {**dict(network.named_parameters()), **dict(network.named_buffers())}
        fake_tensors = {
            name: torch.empty(tensor.shape, dtype=tensor.dtype, device="cuda")
            for name, tensor in tensors.items()
        }
        pixels = torch.empty(2, 32, 32, 3, dtype=torch.uint8, device="cuda")
        outputs = torch.func.functional_call(network, fake_tensors, (pixels,))
    assert {output.device.type for output in outputs} == {"cuda"}
    assert outputs[0].dtype == torch.float32
    assert outputs[2].dtype == torch.float16


def test_int8_is_rejected_on_gpu(model):
    with pytest.raises(ModelError, match="--device cpu"):
        build_runtime(model, "cuda:0", precision="int8")


def test_graph_that_fails_parity_check_falls_back_to_eager_torch(model, monkeypatch, tmp_path):
    perturbed_model = load_model("mixer-cifar10")
    perturbed_model.network.module.head.bias[0] += 0.1
    graph = export.export_network(perturbed_model.network, int8=False)
    monkeypatch.setattr(export, "export_network", lambda *_: graph)
    runtime = build_runtime(model, "cpu", precision="fp32", max_batch=4, cache_dir=tmp_path)
    assert runtime.backend == "torch"
    assert "differs" in runtime.fallback_reason


def test_model_with_non_finite_output_is_rejected_at_startup(model, tmp_path):
    model.network.module.head.bias[0] = float("nan")
    with pytest.raises(ModelError, match="not finite"):
        build_runtime(model, "cpu", max_batch=4, cache_dir=tmp_path)


def test_cached_graph_is_reused_rebuilt_if_corrupt_and_keyed_by_preprocessing(model, tmp_path):
    build_onnx_runner(model, tmp_path)
    [graph_path] = tmp_path.iterdir()
    graph = graph_path.read_bytes()
    original_inode = graph_path.stat().st_ino
    build_onnx_runner(model, tmp_path)
    assert graph_path.stat().st_ino == original_inode

    graph_path.write_bytes(graph[:100_000] + bytes(1000) + graph[101_000:])
    outputs = build_onnx_runner(model, tmp_path).start_batch(CROPS, EXTRA_OUTPUTS)()
    assert_matches_eager_torch(outputs, model, CROPS, EXTRA_OUTPUTS)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [graph]

    zero_mean_model = load_model("mixer-cifar10", overrides={"mean": (0, 0, 0)})
    outputs = build_onnx_runner(zero_mean_model, tmp_path).start_batch(CROPS)()
    assert_matches_eager_torch(outputs, zero_mean_model, CROPS)


def test_cache_evicts_least_recently_used_entry(tmp_path, monkeypatch):
    def access_entry(key):
        # Give every access a distinct modification time.
        time.sleep(0.01)
        return cache.get_or_build_entry(tmp_path, key, lambda: key.encode() * 100, "onnx")

    monkeypatch.setattr(cache, "MAX_CACHE_BYTES", 250)
    unrelated_path = tmp_path / "unrelated.onnx"
    unrelated_path.write_bytes(bytes(1000))
    reused_entry, _, _, newest_entry = map(access_entry, "abac")
    assert set(tmp_path.iterdir()) == {unrelated_path, reused_entry, newest_entry}


def test_int8_is_close_to_fp32_with_unwritable_cache(model, tmp_path):
    (tmp_path / "file").touch()
    runner = build_onnx_runner(model, tmp_path / "file" / "cache", thread_count=2, precision="int8")
    actual = compute_probabilities(runner.start_batch(CROPS[:1])())
    expected = compute_probabilities(TorchRunner(model.network, 1).start_batch(CROPS[:1])())
    assert 1e-5 < np.abs(actual - expected).max() < 0.05
    assert runner.max_batch == 1
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"


@pytest.mark.parametrize(
    ("cgroup_files", "expected_count"),
    [
        ({}, 8),
        ({"cpu.max": "max 100000\n"}, 8),
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu.max": "9900000 100000\n"}, 8),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
    ],
)
def test_core_count_respects_cgroup_quota_and_affinity(
    cgroup_files, expected_count, tmp_path, monkeypatch
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    (tmp_path / "cpu").mkdir()
    for name, content in cgroup_files.items():
        (tmp_path / name).write_text(content)
    assert count_available_cores(tmp_path) == expected_count
