"""The steps of `make gpu-check`. Incorrect results fail a step; a missed speed target does not."""

import argparse
import importlib.util
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch

from app.engine.backend_config import EngineOptions
from app.engine.backends.cuda import capture
from app.engine.backends.cuda.buckets import compute_bucket_sizes
from app.engine.backends.torch_eager import TorchRunner
from app.engine.parity import FP32_TOLERANCE
from app.engine.selection import DEFAULT_GPU_BATCH_SIZE, choose_runtime
from app.hardware import count_available_cores
from app.images.discovery import find_images
from app.pipeline.bulk import decode_files
from app.settings import ModelSettings
from benchmarks import side_by_side
from benchmarks.gpu_kit import KIT_DIRECTORY, STEPS
from benchmarks.inputs import get_model_directory
from models.loading import load_model
from models.sample_images import generate_probe_images
from testkit import oracles
from testkit.graphs import build_graph_runner
from testkit.servers import run_cli

MIN_TOP1_AGREEMENT = 0.995
MAX_MEAN_PROBABILITY_CHANGE = 0.002
WARM_UP_CALL_COUNT = 3
HTTP_TESTS = [
    "tests/api/test_api.py",
    "tests/api/test_access_control.py",
    "tests/api/test_open_inference.py",
    "tests/api/test_other_clients.py",
    "tests/api/test_base64.py",
    "tests/api/test_decisions.py",
    "tests/remote",
    "tests/transport",
    "tests/processes",
    "tests/serving",
    "tests/telemetry/test_monitoring.py",
]
GPU_TESTS = ["tests/engine/test_gpu_path.py", "tests/training/test_training.py"]
# Has tests marked `gpu` too, but imports onnx and onnxruntime.
ONNX_GPU_TESTS = "tests/engine/test_runners.py"
TABLE_HEADER = "| Metric | Result | Target |\n|---|---|---|"


def print_row(metric, result, target, passed=True):
    print(f"| {metric} | {result}{'' if passed else ' **FAILED**'} | {target} |")


@contextmanager
def unpack_cifar10():
    with tempfile.TemporaryDirectory() as temporary_directory:
        image_directory = Path(temporary_directory, "images")
        shutil.unpack_archive(KIT_DIRECTORY / "cifar10-test.tar.gz", image_directory)
        yield image_directory


def compute_probabilities(runner, batches):
    logits = np.concatenate([runner.start_batch(batch)()["logits"] for batch in batches])
    return torch.from_numpy(logits).softmax(dim=1)


def compare_with_fp32(model, runner, device, batches):
    """Return, per image, whether top-1 matches eager fp32, and the largest probability change."""
    reference_runner = TorchRunner(model.network.copy_to_device(device), runner.max_batch)
    actual = compute_probabilities(runner, batches)
    expected = compute_probabilities(reference_runner, batches)
    return actual.argmax(dim=1) == expected.argmax(dim=1), (actual - expected).abs().amax(dim=1)


def check_fp16_parity(is_top1_equal, probability_changes):
    """Check the mean change, not the maximum: over thousands of images, any GPU has outliers."""
    title = f"fp16 on {len(is_top1_equal):,} CIFAR-10 images"
    agreement = float(is_top1_equal.float().mean())
    agreement_passed = agreement >= MIN_TOP1_AGREEMENT
    target = f"at least {MIN_TOP1_AGREEMENT:.1%}"
    print_row(f"{title}: top-1 agreement", f"{agreement:.2%}", target, agreement_passed)
    mean_change = float(probability_changes.mean())
    change_passed = mean_change <= MAX_MEAN_PROBABILITY_CHANGE
    target = f"at most {MAX_MEAN_PROBABILITY_CHANGE}"
    print_row(f"{title}: mean probability change", f"{mean_change:.5f}", target, change_passed)
    return agreement_passed and change_passed


def check_buckets(name, model, device):
    """Run each bucket full, then padded. In fp32, so that rounding cannot mask an incorrect row."""
    runner = build_graph_runner(model, device, "fp32", 4 if device == "cpu" else 32)
    crops = generate_probe_images(*model.network.crop_shape[:2], 2 * runner.max_batch)
    batch_sizes = [
        batch_size
        for bucket_size in compute_bucket_sizes(runner.max_batch)[::-1]
        for batch_size in (bucket_size, bucket_size - 1)
        if batch_size
    ]
    batches = [crops[index % 2 :: 2][:batch_size] for index, batch_size in enumerate(batch_sizes)]
    _, probability_changes = compare_with_fp32(model, runner, device, batches)
    max_change = float(probability_changes.max())
    passed = max_change <= FP32_TOLERANCE
    metric = f"{name}: maximum probability change of the fp32 graphs"
    print_row(metric, f"{max_change:.5f}", f"at most {FP32_TOLERANCE}", passed)
    return passed


def check_default_backend(name, model, device):
    runtime = choose_runtime(model, EngineOptions(device, ModelSettings().cache_dir, max_batch=8))
    actual = f"{runtime.backend} in {runtime.precision}"
    expected = "cuda-graph in fp16"
    passed = actual == expected
    result = f"{actual}. {runtime.fallback_reason or ''}"
    print_row(f"{name}: default backend", result, expected, passed)
    return passed


def run_gpu_tests(device):
    paths = list(GPU_TESTS)
    if all(map(importlib.util.find_spec, ("onnx", "onnxruntime"))):
        paths.append(ONNX_GPU_TESTS)
    else:
        print(f"Skipping {ONNX_GPU_TESTS}, which requires onnx and onnxruntime.")
    return not subprocess.run([sys.executable, "-m", "pytest", "-qm", "gpu", *paths]).returncode


def run_http_tests(device):
    """Run the HTTP tests, whose servers select the GPU. The kit has no browser or proxy."""
    command = [sys.executable, "-m", "pytest", "-q", "-p", "xdist.plugin", "--dist", "loadfile"]
    command += ["--numprocesses", str(max(1, count_available_cores() // 2)), "--durations", "8"]
    return not subprocess.run([*command, "-m", "not local_engine", *HTTP_TESTS]).returncode


def check_precision(device):
    print(TABLE_HEADER)
    is_dry_run = device == "cpu"
    model = load_model("mixer-cifar10")
    with unpack_cifar10() as image_directory:
        paths = list(find_images(image_directory))[:: 100 if is_dry_run else 1]
        crops = [crop.pixels for _, crop in decode_files(paths, model.metadata.preprocessing)]
    runner = build_graph_runner(model, device, "fp16", 4 if is_dry_run else DEFAULT_GPU_BATCH_SIZE)
    batch_size = runner.max_batch
    batches = [crops[offset : offset + batch_size] for offset in range(0, len(crops), batch_size)]
    passed = check_fp16_parity(*compare_with_fp32(model, runner, device, batches))
    for name in ["bundled"] if is_dry_run else ["mixer-b16", "resnet50"]:
        model = load_model(str(get_model_directory(name)))
        passed &= check_buckets(name, model, device)
        passed &= is_dry_run or check_default_backend(name, model, device)
    return passed


def measure_median_seconds(function, repeat_count):
    durations = []
    for _ in range(WARM_UP_CALL_COUNT + repeat_count):
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
    return statistics.median(durations[WARM_UP_CALL_COUNT:])


@torch.inference_mode()
def compare_speed_with_timm(model_directory, runner, image_size, device, repeat_count):
    """The time of `runner` includes the host-to-device copy. timm's input is on `device`."""
    timm_model = oracles.load_timm_model(model_directory).to(device, torch.float16)
    crops = generate_probe_images(image_size, image_size, runner.max_batch)
    batch_size = len(crops)
    images = torch.randn(batch_size, 3, image_size, image_size, device=device, dtype=torch.float16)
    latency = measure_median_seconds(lambda: runner.start_batch(crops[:1])(), repeat_count)
    timm_latency = measure_median_seconds(lambda: timm_model(images[:1]).cpu(), repeat_count)
    target = f"a third of eager timm's {1e3 * timm_latency:.2f} ms"
    print_row("Latency at batch size 1", f"{1e3 * latency:.2f} ms", target)

    pending_outputs = [runner.start_batch(crops)]

    def run_pipelined_batch():
        pending_outputs.append(runner.start_batch(crops))
        pending_outputs.pop(0)()

    rate = batch_size / measure_median_seconds(run_pipelined_batch, repeat_count)
    pending_outputs.pop()()
    compiled = torch.compile(timm_model, backend="eager" if device == "cpu" else "inductor")
    timm_rate = batch_size / measure_median_seconds(lambda: compiled(images).cpu(), repeat_count)
    target = f"compiled timm's {timm_rate:.0f}"
    print_row(f"Images per second at batch size {batch_size}", f"{rate:.0f}", target)


def measure_speed(device):
    print(TABLE_HEADER)
    is_dry_run = device == "cpu"
    model_directory = get_model_directory("bundled" if is_dry_run else "mixer-b16")
    model = load_model(str(model_directory))
    runner = build_graph_runner(model, device, "fp16", 4 if is_dry_run else DEFAULT_GPU_BATCH_SIZE)
    image_size = model.network.crop_shape[0]
    repeat_count = 2 if is_dry_run else 30
    compare_speed_with_timm(model_directory, runner, image_size, device, repeat_count)
    return True


def check_training(device):
    """Chance accuracy is 10%. ResNet-50 has random weights, so its run only has to complete."""
    is_dry_run = device == "cpu"
    mixer_flags = ["--from", "scratch", "--width", 32, "--depth", 2]
    mixer_flags += ["--epochs", 1 if is_dry_run else 10, "--no-compile"]
    # Each run's flags, and its minimum top-1 accuracy in percent.
    runs = {
        "MLP-Mixer from scratch": (mixer_flags, 0 if is_dry_run else 20),
        "Linear probe on the bundled model": (["--from", "mixer-cifar10", "--head-only"], 70),
    }
    if not is_dry_run:
        runs["Linear probe on ResNet-50"] = (["--from", get_model_directory("resnet50")], 0)
    print(TABLE_HEADER)
    all_passed = True
    with unpack_cifar10() as image_directory:
        for index, path in enumerate(list(find_images(image_directory))):
            if is_dry_run and index % 10:
                path.unlink()
        for index, (title, (flags, min_accuracy)) in enumerate(runs.items()):
            output_directory = image_directory.with_name(f"model-{index}")
            start_time = time.monotonic()
            process = run_cli(
                "train", image_directory, *flags, "--device", device, "--out", output_directory
            )
            if process.returncode:
                print(process.stderr)
                all_passed = False
                continue
            accuracy = float(re.search(r"Validation top-1: ([\d.]+)%", process.stdout)[1])
            result = f"{accuracy}% in {time.monotonic() - start_time:.0f} s"
            passed = accuracy >= min_accuracy
            print_row(title, result, f"at least {min_accuracy}%", passed)
            all_passed &= passed
    return all_passed


def measure_serving(device):
    if device == "cpu":
        flags = "--models bundled --workers 1 --seconds 1"
    else:
        # The peers get only one worker count, since server startup dominates the step's duration.
        worker_count = max(1, min(8, count_available_cores() // 2))
        flags = (
            f"--models mixer-b16 --device cuda --workers {worker_count} --clients 64 --seconds 4"
        )
    side_by_side.main(flags.split())
    print("\nGPU targets: 2x the best baseline on the 100 KB image, and 4x on the 12 MP image.")
    return True


# Each function takes the device, and returns whether its step passed.
STEP_FUNCTIONS = {
    "tests": run_gpu_tests,
    "http": run_http_tests,
    "precision": check_precision,
    "speed": measure_speed,
    "training": check_training,
    "serving": measure_serving,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=STEPS)
    parser.add_argument("--dry-run", action="store_true")
    options = parser.parse_args()
    if options.dry_run:
        print("Dry run on the CPU: these are not GPU measurements.")
    elif torch.cuda.is_available():
        print(torch.cuda.get_device_name())
    else:
        sys.exit("torch detects no GPU. `make gpu-check ARGS=--dry-run` runs the steps on the CPU.")
    capture.disable_reduced_precision()
    sys.exit(not STEP_FUNCTIONS[options.step]("cpu" if options.dry_run else "cuda:0"))


if __name__ == "__main__":
    main()
