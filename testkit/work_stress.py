"""Overload scenarios. The tests run them scaled down, and `make robustness` at full scale.

Each scenario asserts the expected outcome and returns a one-line summary of its measurements.
"""

import base64
import math
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import httpx
from PIL import Image

from testkit.images import build_png, create_image, encode_image
from testkit.mutations import FORM_CONTENT_TYPE, build_form_body
from testkit.servers import wait_until

SMALL_JPEG = encode_image(create_image(500, 375), "JPEG")


@contextmanager
def sample_periodically(take_sample, interval):
    """Yield a list to which a thread appends `take_sample()` every `interval` seconds.

    An exception in that thread is re-raised on exit.
    """
    samples = [take_sample()]
    stop_event = threading.Event()

    def collect_samples():
        while not stop_event.wait(interval):
            samples.append(take_sample())

    with ThreadPoolExecutor(1) as pool:
        sampler_future = pool.submit(collect_samples)
        try:
            yield samples
        finally:
            stop_event.set()
    sampler_future.result()


def sample_rss(server):
    return sample_periodically(server.get_memory_mib, 0.01)


def measure_health_latency(server):
    """Return the seconds that `/health` takes on a new connection, as a health probe uses."""
    start_time = time.monotonic()
    with server.open_connection() as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\nHost: test\r\n\r\n")
        assert b" 200 " in connection.recv(4096)
    return time.monotonic() - start_time


def build_blank_png(megapixels):
    size = math.isqrt(int(megapixels * 10**6))
    return build_png(size, size, 8, 2, bytes((3 * size + 1) * size))


def build_blank_webp(megapixels):
    size = math.isqrt(int(megapixels * 10**6))
    return encode_image(Image.new("RGB", (size, size)), "WEBP", lossless=True, method=0)


def build_many_scan_jpeg(scan_count, megapixels):
    """Return a progressive JPEG that repeats its last scan `scan_count` times."""
    size = math.isqrt(int(megapixels * 10**6))
    data = encode_image(Image.new("L", (size, size)), "JPEG", progressive=True)
    last_scan = data[data.rindex(b"\xff\xda") : -2]
    return data[:-2] + last_scan * scan_count + data[-2:]


def start_batch(server, image, image_count):
    """Send a batch request and return its connection. Closing it cancels the request."""
    body = build_form_body(*[('name="files"; filename="a"', image)] * image_count)
    headers = f"Content-Type: {FORM_CONTENT_TYPE}\r\n"
    return server.start_upload(len(body), body, "/predict/batch", headers)


def get_queue_depth(server):
    return server.get_metric("mixserve_queue_depth")


def check_head_of_line_blocking(server, image, image_count, max_latency):
    """Check that a small request does not wait for an earlier batch of large images."""
    with start_batch(server, image, image_count):
        wait_until(lambda: get_queue_depth(server) == image_count)
        latencies = []
        for _ in range(10):
            time.sleep(0.05)
            start_time = time.monotonic()
            server.predict_image(SMALL_JPEG)
            latencies.append(time.monotonic() - start_time)
        assert get_queue_depth(server) == image_count, "the batch finished before the small images"
    wait_until(lambda: get_queue_depth(server) == 0)
    assert max(latencies) < max_latency
    return f"A small image behind {image_count} large images: max latency {max(latencies):.2f} s"


def check_decoding_memory(server, image, client_count, max_growth_mib):
    def post_with_retry(_):
        while True:
            response = server.post("/predict", content=image)
            if response.status_code != 429:
                return response.status_code
            time.sleep(int(response.headers["retry-after"]))

    with sample_rss(server) as rss_samples, ThreadPoolExecutor(client_count) as pool:
        statuses = set(pool.map(post_with_retry, range(client_count)))
    growth_mib = max(rss_samples) - rss_samples[0]
    assert statuses == {200}
    assert growth_mib < max_growth_mib
    return f"{client_count} concurrent large images: all 200, +{growth_mib:.0f} MiB"


def check_disconnected_clients(server, large_image, client_count, upload_mb):
    """Disconnect clients whose uploads wait for a batch that occupies every large-image decoder."""
    upload = large_image + bytes(upload_mb * 10**6)
    with start_batch(server, large_image, 64), sample_rss(server) as rss_samples:
        wait_until(lambda: get_queue_depth(server) == 64)
        time.sleep(1)
        baseline_mib = max(rss_samples)
        for _ in range(client_count):
            with server.start_upload(len(upload), upload):
                wait_until(lambda: get_queue_depth(server) != 64, 30)
            wait_until(lambda: get_queue_depth(server) <= 64)
    growth_mib = max(rss_samples) - baseline_mib
    wait_until(lambda: get_queue_depth(server) == 0)
    assert growth_mib < client_count * upload_mb / 3
    return (
        f"{client_count} clients disconnected after sending {upload_mb} MB each: "
        f"peak +{growth_mib:.0f} MiB"
    )


def check_load_shedding(server, client_count, image_count, max_wait, request_timeout):
    """Send more concurrent work than `max_wait` admits. One rejected client honors Retry-After."""
    files = [("files", SMALL_JPEG)] * image_count
    retry_lock = threading.Lock()
    rejection_times = []

    def post_batch(_):
        """Return the status code and the latency of the first attempt."""
        start_time = time.monotonic()
        response = server.post("/predict/batch", files=files, timeout=request_timeout)
        latency = time.monotonic() - start_time
        if response.status_code == 429:
            rejection_times.append(time.monotonic())
            if retry_lock.acquire(blocking=False):
                retry_batch()
        return response.status_code, latency

    def retry_batch():
        # Requests that are still arriving would use the capacity that Retry-After predicts.
        wait_until(lambda: time.monotonic() - rejection_times[-1] > 1)
        response = server.post("/predict/batch", files=files)
        if response.status_code == 429:
            time.sleep(int(response.headers["retry-after"]) * 1.1)
            assert server.post("/predict/batch", files=files).status_code == 200

    with ThreadPoolExecutor(client_count) as pool:
        outcomes = list(pool.map(post_batch, range(client_count)))
    status_counts = Counter(status for status, _ in outcomes)
    max_latency = max(latency for status, latency in outcomes if status == 200)
    assert status_counts.keys() == {200, 429}
    assert max_latency > max_wait / 2
    return (
        f"{client_count} clients with {image_count} image(s) each: {dict(status_counts)}; "
        f"max latency {max_latency:.1f} s, no timeouts"
    )


def check_large_json(server, body_mib, max_latency):
    """Post pixel arrays as `inputs` and in an ignored field, unclosed arrays, and large base64."""
    pixels = b"[" + b"[1,2,3]," * (body_mib * 2**17) + b"[]]"
    padded_image = SMALL_JPEG + bytes(body_mib * 740_000)
    padded_base64 = base64.encodebytes(padded_image).replace(b"\n", b"\\n")
    expected_statuses = {
        b'{"inputs": %s}' % pixels: 422,
        b'{"other": %s, "inputs": "%s"}' % (pixels, base64.b64encode(SMALL_JPEG)): 200,
        b'{"other": %s' % (b"[" * (body_mib * 2**20)): 422,
        b'{"inputs": "%s"}' % padded_base64: 200,
    }
    with (
        sample_rss(server) as rss_samples,
        sample_periodically(lambda: measure_health_latency(server), 0.02) as latencies,
    ):
        statuses = [server.post("/hf", content=body).status_code for body in expected_statuses]
    growth_mib = max(rss_samples) - rss_samples[0]
    assert statuses == list(expected_statuses.values())
    assert growth_mib < 6 * body_mib
    assert max(latencies) < max_latency
    return (
        f"JSON of {body_mib} MiB: +{growth_mib:.0f} MiB, max /health latency {max(latencies):.2f} s"
    )


def check_paused_chunked_upload(server, max_upload_mib, max_pending_mib):
    """Pause an upload until it is evictable, fill the pending memory, and resume the upload."""
    max_upload_bytes = max_upload_mib * 2**20

    def generate_body():
        yield bytes(max_upload_bytes - 1000)
        with ExitStack() as other_uploads:
            free_bytes = max_pending_mib * 2**20 - max_upload_bytes
            time.sleep(2.2)
            for offset in range(0, free_bytes, max_upload_bytes):
                size = min(max_upload_bytes, free_bytes - offset)
                other_uploads.enter_context(server.start_upload(size, bytes(size - 1)))
            time.sleep(0.3)
            for _ in range(3):
                yield bytes(max_upload_bytes // 4)

    status = None
    with suppress(httpx.TransportError):
        status = server.post("/predict", content=generate_body()).status_code
    assert status in (413, 429)
    return f"A chunked upload that paused and then exceeded {max_upload_mib} MiB: {status}"
