"""Measure the cost of the engine process on the simulated GPU: CPU time, memory and latency."""

import argparse
import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from subprocess import DEVNULL, run

from app.hardware import count_available_cores
from benchmarks.inputs import SIMULATED, TEST_IMAGES, get_model_directory, load_test_image
from benchmarks.load import PostRequest, run_load_test
from benchmarks.report import DISPLAY_NAMES
from testkit.servers import SIMULATED_GPU_COMMAND, start_server, wait_until

CLIENT_COUNT = 16
PREDICT_FILE_COUNTS = {"web": 4000, "phone": 300}


def start_simulated_server(*flags):
    model_directory = get_model_directory(SIMULATED)
    return start_server("--model", model_directory, *flags, program=SIMULATED_GPU_COMMAND)


def get_cpu_seconds(processes):
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def measure_cpu_time(options):
    with start_simulated_server() as server:
        wait_until(lambda: server.log.count("Serving") == len(server.get_workers()))
        groups = (server.get_workers(), server.get_engines())
        for image_name in TEST_IMAGES:
            request = PostRequest("/predict", load_test_image(image_name))
            run_load_test(server, request, CLIENT_COUNT, 1)
            initial_count = server.get_metric("mixserve_batch_size_sum")
            initial_seconds = list(map(get_cpu_seconds, groups))
            rate = run_load_test(server, request, CLIENT_COUNT, options.seconds)["rate"]
            final_seconds = list(map(get_cpu_seconds, groups))
            image_count = server.get_metric("mixserve_batch_size_sum") - initial_count
            worker_ms, engine_ms = (
                1000 * (final - initial) / image_count
                for initial, final in zip(initial_seconds, final_seconds, strict=True)
            )
            print(
                f"{DISPLAY_NAMES[image_name]}: {rate:.1f} requests per second; CPU time per image: "
                f"worker {worker_ms:.2f} ms, engine {engine_ms:.3f} ms "
                f"(1/{worker_ms / engine_ms:.1f})"
            )


def measure_worker_memory(options):
    """Compare the total proportional set size of 2 and of 8 workers, after a load test."""
    memory_by_count = {}
    for worker_count in (2, 8):
        with start_simulated_server(f"--workers={worker_count}") as server:
            wait_until(lambda count=worker_count: server.log.count("Serving") == count)
            for image_name in TEST_IMAGES:
                request = PostRequest("/predict", load_test_image(image_name))
                run_load_test(server, request, 2 * worker_count, options.seconds // 2)
            memory_by_count[worker_count] = server.get_memory_mib("pss")
    print(f"Each further worker: {(memory_by_count[8] - memory_by_count[2]) / 6:.0f} MiB")


def measure_single_client_latency(options):
    request = PostRequest("/predict", load_test_image("web"))
    flags_by_title = {"local engine": ["--workers=1"], "engine process": []}
    latencies = {title: [] for title in flags_by_title}
    with ExitStack() as stack:
        servers = {
            title: stack.enter_context(start_simulated_server(*flags))
            for title, flags in flags_by_title.items()
        }
        for _ in range(options.seconds):
            for title, server in servers.items():
                latencies[title].append(run_load_test(server, request, 1, 1)["p50"])
    for title, values in latencies.items():
        print(f"Single-client p50, {title}: {statistics.median(values):.2f} ms")


def measure_predict_seconds(image, file_count):
    with tempfile.TemporaryDirectory() as directory:
        first_path = Path(directory, "0.jpg")
        first_path.write_bytes(image)
        for index in range(1, file_count):
            Path(directory, f"{index}.jpg").hardlink_to(first_path)
        command = [*SIMULATED_GPU_COMMAND, "predict", directory, "--format", "jsonl"]
        start_time = time.monotonic()
        run([*command, "--model", get_model_directory(SIMULATED)], stdout=DEVNULL, check=True)
        return time.monotonic() - start_time


def measure_predict_rate(_options):
    startup_seconds = measure_predict_seconds(load_test_image("web"), 1)
    for image_name, file_count in PREDICT_FILE_COUNTS.items():
        seconds = measure_predict_seconds(load_test_image(image_name), file_count)
        print(
            f"predict, {DISPLAY_NAMES[image_name]}: {file_count / (seconds - startup_seconds):.1f} "
            f"images per second, after a startup of {startup_seconds:.1f} s"
        )


MEASUREMENTS = {
    "cpu": measure_cpu_time,
    "memory": measure_worker_memory,
    "latency": measure_single_client_latency,
    "predict": measure_predict_rate,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=MEASUREMENTS, default=list(MEASUREMENTS))
    parser.add_argument("--seconds", type=int, default=10, help="the duration of each load test")
    options = parser.parse_args()
    print(f"Simulated GPU, {count_available_cores()} cores")
    for name in options.only:
        MEASUREMENTS[name](options)


if __name__ == "__main__":
    main()
