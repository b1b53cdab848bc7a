"""Benchmark mixserve and its peers, the baseline servers. See docs/performance.md.

The servers run one at a time on loopback, with the same weights.
"""

import argparse
import importlib.util
import json
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import torch

from app.hardware import count_available_cores
from app.pipeline.bulk import open_classifier
from app.settings import ModelSettings
from benchmarks import report
from benchmarks.inputs import (
    BENCH_DIRECTORY,
    SIMULATED,
    TEST_IMAGES,
    get_calibration_directory,
    get_model_directory,
    load_test_image,
)
from benchmarks.load import PostRequest, kill_server, run_load_test
from benchmarks.peers.launch import (
    PEER_PACKAGES,
    WORKER_COUNTS_PATH,
    get_worker_counts,
    load_tuned_worker_counts,
    start_peer,
)
from benchmarks.report import (
    HAND_TUNED,
    MIXSERVE,
    MIXSERVE_BF16,
    MIXSERVE_INT8,
    MIXSERVE_ONE_WORKER,
    OPENVINO_SCRIPT,
)
from models.sample_images import generate_probe_images
from testkit import oracles
from testkit.engines import has_bf16
from testkit.servers import SIMULATED_GPU_COMMAND, start_server
from testkit.simulated_gpu import compute_timm_output
from testkit.work_stress import sample_periodically


class ModelConfig(NamedTuple):
    peer_batch_size: int
    load_test_seconds: int


MODELS = {
    "bundled": ModelConfig(16, 10),
    "mixer-b16": ModelConfig(8, 30),
    "resnet50": ModelConfig(8, 30),
    "efficientnet-b0": ModelConfig(8, 30),
    "dinov2-small": ModelConfig(8, 30),
    SIMULATED: ModelConfig(64, 10),
}
# The models that are also measured with an explicit --precision.
EXPLICIT_PRECISION_MODELS = {
    MIXSERVE_BF16: ("mixer-b16", "resnet50", "efficientnet-b0"),
    MIXSERVE_INT8: ("mixer-b16", "resnet50"),
}
PEER_GPU_BATCH_SIZE = 64
BACKEND_TEST_SECONDS = 3
SINGLE_CLIENT_SECONDS = {"web": 1, "phone": 2}
TUNING_SECONDS = 6
# The estimated untimed part of a case: startup, verification and draining the queue.
OVERHEAD_SECONDS = 10
# The limit on the difference from timm in the top-1 probability.
PROBABILITY_TOLERANCE = 0.03
# These servers use bf16 without the precision check, int8, or the smallest JPEG decode.
APPROXIMATE_SERVERS = (MIXSERVE_INT8, MIXSERVE_BF16, HAND_TUNED, OPENVINO_SCRIPT)
APPROXIMATE_PROBABILITY_TOLERANCE = 0.1


def get_device(model, options):
    return SIMULATED if model == SIMULATED else options.device


def list_peers(options, is_cpu):
    peers = []
    for name in options.peers:
        if not is_cpu and name in (HAND_TUNED, OPENVINO_SCRIPT):
            continue
        if importlib.util.find_spec(PEER_PACKAGES[name]):
            peers.append(name)
        else:
            print(f"Skipping {name}, since {PEER_PACKAGES[name]} is not installed.")
    return peers


def generate_cases(model, options):
    """Yield the model, server name and worker count of each case for `model`."""
    is_cpu = get_device(model, options) == "cpu"
    if not options.tune:
        yield model, MIXSERVE, "auto"
        if not is_cpu:
            yield model, MIXSERVE_ONE_WORKER, 1
        for name, supported_models in EXPLICIT_PRECISION_MODELS.items():
            if is_cpu and model in supported_models and (name != MIXSERVE_BF16 or has_bf16()):
                yield model, name, "auto"
    worker_counts = options.workers
    if options.tune or not is_cpu:
        worker_counts = worker_counts or sorted({1, count_available_cores()})
    for name in list_peers(options, is_cpu):
        for worker_count in worker_counts or get_worker_counts(name, model):
            yield model, name, worker_count


def build_settings(model, model_directory, server_name, device, cache_directory):
    settings = {"model": str(model_directory), "device": device, "cache_dir": cache_directory}
    if server_name in EXPLICIT_PRECISION_MODELS:
        settings["precision"] = server_name.split()[-1]
    if server_name == MIXSERVE_INT8 and model == "resnet50":
        settings["calibration"] = get_calibration_directory()
    return settings


def prepare_server(model, server_name, worker_count, settings):
    """Create the server's input files, and return a context manager that starts the server."""
    if server_name in PEER_PACKAGES:
        device = settings["device"]
        batch_size = PEER_GPU_BATCH_SIZE if device == "cuda" else MODELS[model].peer_batch_size
        return start_peer(server_name, Path(settings["model"]), worker_count, batch_size, device)
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in settings.items()]
    flags.append(f"--workers={worker_count}")
    if model == SIMULATED:
        return start_server(*flags, "--device=auto", program=SIMULATED_GPU_COMMAND)
    return start_server(*flags)


def measure_backend_rate(settings):
    """Return the backend's images per second on all cores, without HTTP or decoding."""
    with open_classifier(ModelSettings(**settings)) as classifier:
        runners = classifier.runtime.runners
        preprocessing = classifier.metadata.preprocessing
        runner = runners.throughput_runner or runners.latency_runner
        crops = generate_probe_images(preprocessing.height, preprocessing.width, runner.max_batch)

    def measure_thread_rate(_thread_index):
        runner.start_batch(crops)()
        image_count = 0
        start_time = time.monotonic()
        while (seconds := time.monotonic() - start_time) < BACKEND_TEST_SECONDS:
            runner.start_batch(crops)()
            image_count += len(crops)
        return image_count / seconds

    core_count = count_available_cores()
    with ThreadPoolExecutor(core_count) as pool:
        return sum(pool.map(measure_thread_rate, range(core_count)))


@cache
def compute_reference_probabilities(model_directory, device):
    model = oracles.load_timm_model(model_directory)
    probabilities = {}
    for name in TEST_IMAGES:
        inputs = oracles.build_timm_input(model, load_test_image(name))
        if device == SIMULATED:
            logits = torch.from_numpy(compute_timm_output(inputs.numpy(), model.pretrained_cfg))
        else:
            logits = model(inputs).detach()
        probabilities[name] = logits.softmax(1)[0].numpy()
    return probabilities


def get_load_test_seconds(model, options):
    return options.seconds or (TUNING_SECONDS if options.tune else MODELS[model].load_test_seconds)


def estimate_minutes(cases, options):
    fixed_seconds = OVERHEAD_SECONDS + options.warm_up + sum(SINGLE_CLIENT_SECONDS.values())
    total_seconds = sum(
        fixed_seconds + len(TEST_IMAGES) * get_load_test_seconds(model, options)
        for model, *_ in cases
    )
    return total_seconds / 60


def measure_case(model, server_name, worker_count, options, cache_directory):
    is_mixserve = server_name not in PEER_PACKAGES
    device = get_device(model, options)
    model_directory = get_model_directory(model, options.random_weights or device == "cuda")
    build_request = PostRequest.build_multipart if server_name == "LitServe" else PostRequest
    requests = {name: build_request("/predict", load_test_image(name)) for name in TEST_IMAGES}
    reference_probabilities = compute_reference_probabilities(model_directory, device)
    settings = build_settings(model, model_directory, server_name, device, cache_directory)
    server_context = prepare_server(model, server_name, worker_count, settings)
    start_time = time.monotonic()
    with server_context as server:
        result = {"startup_seconds": time.monotonic() - start_time}
        run_load_test(server, requests["web"], 4, options.warm_up)
        max_error = 0
        # The single-client tests run first, so the longest queue is last and need not be drained.
        for image_name, request in requests.items():
            prediction = request.fetch_top_prediction(server)
            probabilities = reference_probabilities[image_name]
            for expected in (probabilities[prediction["index"]], probabilities.max()):
                max_error = max(max_error, abs(prediction["probability"] - float(expected)))
            seconds = SINGLE_CLIENT_SECONDS[image_name]
            result[image_name] = {"single_client": run_load_test(server, request, 1, seconds)}
        result["probability_error"] = max_error
        with sample_periodically(partial(server.get_memory_mib, "pss"), 4) as pss_samples:
            seconds = get_load_test_seconds(model, options)
            for image_name, request in requests.items():
                load_test = run_load_test(server, request, options.clients, seconds)
                result[image_name]["under_load"] = load_test
        result["peak_memory_mib"] = max(*pss_samples, server.get_memory_mib("pss"))
        if is_mixserve:
            result["backend"] = "{backend}, {precision}".format(**server.get("/model-info").json())
        kill_server(server)
    if is_mixserve and device == "cpu":
        result["backend_rate"] = measure_backend_rate(settings)
    is_approximate = server_name in APPROXIMATE_SERVERS
    tolerance = APPROXIMATE_PROBABILITY_TOLERANCE if is_approximate else PROBABILITY_TOLERANCE
    if max_error > tolerance:
        result["error_message"] = (
            f"its top-1 probability differs from timm's by {max_error:.3f}, "
            f"and the tolerance is {tolerance}"
        )
    return result


def measure_all_cases(options, results_path):
    # Each round measures every server once, so that a change in the host's speed affects all.
    cases = [
        case
        for model in options.models
        for case in [*generate_cases(model, options)] * options.rounds
    ]
    results = []
    start_time = time.monotonic()
    print_progress = partial(print, file=sys.stderr, flush=True)
    print_progress(f"{len(cases)} cases, in about {estimate_minutes(cases, options):.0f} minutes")
    BENCH_DIRECTORY.mkdir(parents=True, exist_ok=True)
    for case_number, (model, server_name, worker_count) in enumerate(cases, 1):
        result = {"model": model, "server": server_name, "workers": worker_count}
        result |= {"clients": options.clients, "device": get_device(model, options)}
        try:
            # The cache directory is empty, so the startup time is that of a cold start.
            with tempfile.TemporaryDirectory() as cache_directory:
                result |= measure_case(model, server_name, worker_count, options, cache_directory)
        except Exception as error:  # One server's failure must not abort the other cases.
            result["error_message"] = f"{type(error).__name__}: {str(error).strip()[-400:]}"
        results.append(result)
        results_path.write_text(json.dumps(results, indent=1))
        rates = [f"{report.get_rate(result, name):.1f}/s" for name in TEST_IMAGES if name in result]
        elapsed_minutes = (time.monotonic() - start_time) / 60
        remaining_minutes = estimate_minutes(cases[case_number:], options)
        print_progress(
            f"[{case_number}/{len(cases)}, {elapsed_minutes:.1f} min elapsed, "
            f"{remaining_minutes:.0f} remaining] {model}, {server_name} ({worker_count}):",
            *rates,
            result.get("error_message", ""),
        )
    return results


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--peers", nargs="*", choices=PEER_PACKAGES, default=list(PEER_PACKAGES))
    parser.add_argument("--workers", nargs="+", type=int, help="the worker counts for each peer")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--seconds", type=int, help="the duration of each load test")
    parser.add_argument("--rounds", type=int, default=1, help="report the median of this many")
    parser.add_argument("--warm-up", type=int, default=2, help="the warm-up duration in seconds")
    parser.add_argument("--random-weights", action="store_true", help="do not download any model")
    parser.add_argument("--tune", action="store_true", help="save each peer's best worker count")
    parser.add_argument("--report-only", action="store_true", help="print the last run's results")
    options = parser.parse_args(arguments)

    results_path = BENCH_DIRECTORY / ("tuning.json" if options.tune else "results.json")
    if options.report_only:
        results = json.loads(results_path.read_text())
    else:
        results = measure_all_cases(options, results_path)
    completed = report.merge_rounds([result for result in results if "startup_seconds" in result])
    if options.tune:
        worker_counts = load_tuned_worker_counts() | report.find_best_worker_counts(completed)
        WORKER_COUNTS_PATH.write_text(json.dumps(worker_counts, indent=1))
        print(WORKER_COUNTS_PATH.read_text())
    elif completed:
        print(report.format_throughput_table(completed), end="\n\n")
        print(report.format_latency_table(completed))
        if importlib.util.find_spec("matplotlib"):
            report.save_chart(completed, BENCH_DIRECTORY / "throughput.png")
    error_messages = [
        f"{result['server']} on {result['model']}: {result['error_message']}"
        for result in results
        if "error_message" in result
    ]
    if error_messages:
        raise SystemExit("\n".join(error_messages))


if __name__ == "__main__":
    main()
