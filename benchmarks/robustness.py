"""Stress tests of server processes: fuzzing, overload, large images, limits and a soak test."""

import argparse
import asyncio
import json
import os
import statistics
import tempfile
import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import cycle, islice, product
from pathlib import Path

from PIL import Image

from benchmarks.inputs import SIMULATED, get_model_directory, load_test_image, resize_with_noise
from benchmarks.load import PostRequest
from testkit import bounds_stress, connection_stress, work_stress
from testkit.engine_stress import check_engine_soak
from testkit.images import CAT_PATH, build_png, create_image, encode_image
from testkit.mutations import post_mutations
from testkit.reloads import check_repeated_reloads
from testkit.servers import start_server
from testkit.work_stress import measure_health_latency, sample_periodically

VIT_MODEL = "google/vit-base-patch16-224"
MAX_HEALTH_SECONDS = 0.5
# The values of TEST_ENGINE.
ENGINES = ("local", "remote")


async def send_requests(server, client_count, keyed_requests, on_response):
    """Send each `(key, request)` of the iterator, and call `on_response(key, status, body)`.

    This uses raw streams, since an HTTP client library would use more CPU than the server.
    """

    async def run_client():
        writer = None
        for key, request in keyed_requests:
            if not writer:
                reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
            request_head = (
                f"POST {request.path} HTTP/1.1\r\nHost: x\r\n"
                f"Content-Type: {request.content_type}\r\n"
                f"Content-Length: {len(request.body)}\r\n\r\n"
            )
            writer.write(request_head.encode())
            writer.write(request.body)
            await writer.drain()
            response_head = (await reader.readuntil(b"\r\n\r\n")).lower()
            status = int(response_head.split()[1])
            content_length = int(response_head.partition(b"content-length:")[2].split()[0])
            on_response(key, status, await reader.readexactly(content_length))
            if b"connection: close" in response_head:
                writer.close()
                writer = None

    await asyncio.gather(*(run_client() for _ in range(client_count)))


def repeat_request(server, client_count, request, deadline):
    """Send `request` repeatedly until `deadline`, and return the count of each status."""
    status_counts = Counter()

    def generate_requests():
        while time.monotonic() < deadline:
            yield None, request

    def count_status(_key, status, _body):
        status_counts[status] += 1

    asyncio.run(send_requests(server, client_count, generate_requests(), count_status))
    return status_counts


def check_fuzzing(server):
    status_counts = post_mutations(server, 20_000, seed=1)
    print(f"{status_counts.total():,} mutations: {dict(status_counts)}")
    return max(status_counts) < 500


def check_overload(server):
    passed = True
    idle_mib = server.get_memory_mib()
    for client_count, seconds, allowed_statuses in ((64, 5, {200}), (200, 20, {200, 429})):
        request = PostRequest.build_multipart("/predict", load_test_image("phone"))
        deadline = time.monotonic() + seconds
        with (
            sample_periodically(server.get_memory_mib, 0.05) as rss_samples,
            sample_periodically(partial(measure_health_latency, server), 0.1) as health_latencies,
        ):
            status_counts = repeat_request(server, client_count, request, deadline)
        median_latency = statistics.median(health_latencies)
        max_latency = max(health_latencies)
        growth_mib = max(rss_samples) - idle_mib
        print(
            f"{client_count} clients posting 12 MP images: {dict(status_counts)}, "
            f"+{growth_mib:.0f} MiB, /health median {1000 * median_latency:.0f} ms, "
            f"maximum {1000 * max_latency:.0f} ms"
        )
        passed &= status_counts.keys() <= allowed_statuses
        passed &= growth_mib < 1024
        passed &= median_latency < 0.1
        passed &= max_latency < 1
    return passed


def check_large_images(server):
    image_200mp = resize_with_noise(CAT_PATH, (8160, 6120), 4).resize(
        (16_320, 12_240), Image.Resampling.BILINEAR
    )
    # Each upload, and its expected status.
    uploads = {
        "200 MP JPEG": (encode_image(image_200mp, "JPEG", quality=92), 200),
        "200 MP progressive JPEG": (
            encode_image(image_200mp, "JPEG", quality=80, progressive=True),
            200,
        ),
        "200 MP progressive 4:4:4 JPEG": (
            encode_image(image_200mp, "JPEG", quality=70, progressive=True, subsampling=0),
            200,
        ),
        "249 MP progressive CMYK JPEG": (
            encode_image(Image.new("CMYK", (15_780, 15_780)), "JPEG", progressive=True),
            413,
        ),
        "JPEG with 1,000 scans": (work_stress.build_many_scan_jpeg(1000, 60), 413),
        "400 MP PNG": (build_png(20_000, 20_000, 8, 0, bytes(20_001 * 20_000)), 413),
        "119 MP RGBA PNG": (build_png(10_900, 10_900, 8, 6, bytes(43_601 * 10_900)), 200),
    }
    passed = True
    idle_mib = server.get_memory_mib()
    for title, (data, expected_status) in uploads.items():
        start_time = time.monotonic()
        with sample_periodically(server.get_memory_mib, 0.01) as rss_samples:
            status = server.post("/predict", content=data).status_code
        seconds = time.monotonic() - start_time
        growth_mib = max(rss_samples) - idle_mib
        print(
            f"{title}, {len(data) / 1e6:.1f} MB: {status} in {seconds:.2f} s, +{growth_mib:.0f} MiB"
        )
        passed &= status == expected_status
        passed &= seconds < (10 if expected_status == 200 else 1)
        passed &= growth_mib < 1536
    return passed


def build_soak_request(seed):
    """Return a valid or invalid request, whose image format and route depend on `seed`."""
    image_format = ("JPEG", "PNG", "WEBP", "GIF", "BMP")[seed % 5]
    data = encode_image(create_image(40 + seed, 40, seed), image_format)
    requests = [
        PostRequest("/predict", data),
        PostRequest.build_multipart("/predict", data),
        PostRequest("/predict?include=heatmap,embedding", data),
        PostRequest("/predict", data[:-99]),
        PostRequest("/predict", b"text"),
        PostRequest.build_multipart("/predict/batch", data, 2),
    ]
    return requests[seed % len(requests)]


def parse_soak_response(status, body):
    """Return the last result's `image` and top-1 probability, or `status` and 0 for an error."""
    response = json.loads(body)
    result = response.get("results", [response])[-1]
    if status != 200:
        return status, 0
    return result["image"], result["predictions"][0]["probability"]


def check_soak(server, request_count=100_000):
    requests = [build_soak_request(seed) for seed in range(200)]
    expected_responses = {}
    rss_samples = []
    mismatch_count = 0
    response_count = 0

    def record_response(key, status, body):
        expected_responses[key] = parse_soak_response(status, body)

    def verify_response(key, status, body):
        nonlocal mismatch_count, response_count
        image, probability = parse_soak_response(status, body)
        expected_image, expected_probability = expected_responses[key]
        mismatch_count += image != expected_image or abs(probability - expected_probability) > 1e-4
        response_count += 1
        if response_count % (request_count // 10) == 0:
            rss_samples.append(server.get_memory_mib())

    asyncio.run(send_requests(server, 1, enumerate(requests), record_response))
    keyed_requests = islice(cycle(enumerate(requests)), request_count)
    asyncio.run(send_requests(server, 32, keyed_requests, verify_response))
    relative_growth = max(rss_samples) / rss_samples[0] - 1
    print(
        f"{response_count:,} requests: {mismatch_count} incorrect responses, "
        f"{rss_samples[0]:.0f} MiB after the first tenth, then {relative_growth:+.1%}"
    )
    return not mismatch_count and relative_growth < 0.05


def check_fairness(server):
    print(work_stress.check_head_of_line_blocking(server, work_stress.build_blank_png(48), 48, 1))
    print(work_stress.check_head_of_line_blocking(server, work_stress.build_blank_webp(60), 64, 1))
    print(work_stress.check_disconnected_clients(server, work_stress.build_blank_png(110), 40, 30))
    return True


def check_request_bodies(server):
    print(work_stress.check_large_json(server, 60, 1))
    print(work_stress.check_paused_chunked_upload(server, 64, 400))
    return True


def check_decoding_memory(server):
    print(work_stress.check_decoding_memory(server, work_stress.build_blank_webp(31), 16, 1536))
    return True


def check_load_shedding(server):
    print(work_stress.check_load_shedding(server, 220, 1, max_wait=20, request_timeout=30))
    print(work_stress.check_load_shedding(server, 256, 64, max_wait=20, request_timeout=60))
    with ThreadPoolExecutor(64) as pool:
        results = list(pool.map(server.predict_image, [load_test_image("web")] * 64))
    print(f"{len(results)} concurrent clients: all 200")
    return True


def check_connections():
    for run_scenario in connection_stress.FULL_SCALE_SCENARIOS:
        print(run_scenario())
    return True


def check_reloading():
    with tempfile.TemporaryDirectory() as directory:
        source_directory = get_model_directory("resnet50")
        print(check_repeated_reloads(source_directory, Path(directory, "model"), reload_count=20))
    return True


def check_request_limits(server):
    print(bounds_stress.check_unbounded_requests(server, MAX_HEALTH_SECONDS))
    print(bounds_stress.check_small_chunk_uploads(server, 16, 16, MAX_HEALTH_SECONDS))
    print(bounds_stress.check_incomplete_header_memory(server, 5000, MAX_HEALTH_SECONDS))
    return True


def check_response_limits():
    with tempfile.TemporaryDirectory() as directory:
        flags = ["--model", bounds_stress.write_many_class_model(directory)]
        with start_server(*flags) as server:
            print(bounds_stress.check_large_responses(server, 8, MAX_HEALTH_SECONDS))
        with start_server(*flags, "--max-pending-mib", 64) as server:
            print(bounds_stress.check_slow_reader_eviction(server, 11, 64, 10, MAX_HEALTH_SECONDS))
    return True


def check_reload_timeout():
    print(bounds_stress.check_reload_timeout(15, MAX_HEALTH_SECONDS))
    return True


def check_engine_process():
    print(check_engine_soak(get_model_directory(SIMULATED), 200_000, 8, disruption_interval=2500))
    return True


def run_with_server(check, *flags):
    with start_server(*flags) as server:
        return check(server)


# A check fails by returning False or by raising an exception.
CHECKS = {
    "fuzz": partial(run_with_server, check_fuzzing),
    "overload": partial(run_with_server, check_overload),
    "large-images": partial(run_with_server, check_large_images),
    "fairness": partial(run_with_server, check_fairness),
    "request-bodies": partial(run_with_server, check_request_bodies),
    "request-limits": partial(run_with_server, check_request_limits),
    "soak": partial(run_with_server, check_soak),
    "memory": partial(run_with_server, check_decoding_memory, "--threads", 16),
    "load-shedding": partial(run_with_server, check_load_shedding, "--model", VIT_MODEL),
    "connections": check_connections,
    "response-limits": check_response_limits,
    "reloading": check_reloading,
    "reload-timeout": check_reload_timeout,
    "engine-soak": check_engine_process,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CHECKS, default=list(CHECKS))
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=ENGINES)
    options = parser.parse_args()
    failed_checks = []
    for engine, name in product(options.engines, options.only):
        if (engine, name) == ("local", "engine-soak"):
            continue
        print(f"## {name}, {engine} engine", flush=True)
        os.environ["TEST_ENGINE"] = engine
        try:
            assert CHECKS[name]()
        except Exception:
            traceback.print_exc()
            failed_checks.append(f"{name} ({engine} engine)")
    raise SystemExit(f"Failed checks: {', '.join(failed_checks)}" if failed_checks else 0)


if __name__ == "__main__":
    main()
