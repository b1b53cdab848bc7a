"""A soak test of the engine process on the simulated GPU, with disconnects, reloads and kills."""

import asyncio
import json
import random
import signal
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from app.remote.protocol import SLOT_COUNT
from testkit.images import build_png
from testkit.mutations import FORM_CONTENT_TYPE, build_form_body
from testkit.reloads import write_model_version
from testkit.servers import SIMULATED_GPU_COMMAND, start_server, wait_until
from testkit.simulated_gpu import MAX_LOGIT

CLIENT_COUNT = 32
DISCONNECT_PROBABILITY = 0.03
# The last requests run without kills or reloads, which would hide a leak by replacing its process.
DISRUPTED_FRACTION = 0.75
MAX_MEMORY_GROWTH = 0.05


def get_color(image_id):
    """Return a distinct color for each ID below 2**24. Consecutive IDs differ in every channel."""
    return list((image_id * 0x3779B1 % 2**24).to_bytes(3))


def build_request(image_ids, include):
    images = (build_png(1, 1, 8, 2, bytes([0, *get_color(index)])) for index in image_ids)
    body = build_form_body(*[('name="files"; filename="a"', image) for image in images])
    path = "/predict" if len(image_ids) == 1 else "/predict/batch"
    head = (
        f"POST {path}?top_k=1&include={include} HTTP/1.1\r\nHost: test\r\n"
        f"Content-Type: {FORM_CONTENT_TYPE}\r\nContent-Length: {len(body)}\r\n\r\n"
    )
    return head.encode() + body


def is_result_for_image(result, image_id):
    """The simulated GPU copies an image's color to its embedding and to its logits."""
    color = get_color(image_id)
    actual_color = [round(value * 255 / MAX_LOGIT) for value in result["embedding"][:3]]
    return actual_color == color and result["predictions"][0]["index"] == color.index(max(color))


class Soak:
    def __init__(self, server, request_count, write_version):
        self._server = server
        self._request_count = request_count
        self._write_version = write_version
        self._generator = random.Random(0)
        self._next_image_id = 0
        self.counts = Counter()
        # The total proportional set size, after each twentieth of the requests.
        self.memory_samples = []

    async def run_clients(self, disruption_interval):
        clients = (self._run_client() for _ in range(CLIENT_COUNT))
        await asyncio.gather(self._disrupt_server(disruption_interval), *clients)

    def _get_progress(self):
        return self.counts["correct"] / self._request_count

    async def _disrupt_server(self, interval):
        """Every `interval` correct responses on average, reload or kill a process."""
        server = self._server
        actions = ["reloads", "engine kills", "worker kills"]
        while True:
            self._generator.shuffle(actions)
            for action in actions:
                next_count = self.counts["correct"] + self._generator.uniform(0, 2 * interval)
                while self.counts["correct"] < min(next_count, self._request_count):
                    await asyncio.sleep(0.01)
                if self._get_progress() >= DISRUPTED_FRACTION:
                    return
                self.counts[action] += 1
                if action == "reloads":
                    self._write_version("ab"[self.counts[action] % 2])
                    server.process.send_signal(signal.SIGHUP)
                    continue
                processes = server.get_engines() if "engine" in action else server.get_workers()
                with suppress(IndexError, psutil.NoSuchProcess):
                    self._generator.choice(processes).kill()

    async def _run_client(self):
        while self._get_progress() < 1:
            reader, writer = await asyncio.open_connection("127.0.0.1", self._server.port)
            try:
                while self._get_progress() < 1 and await self._send_request(reader, writer):
                    pass
            except (ConnectionError, asyncio.IncompleteReadError):
                self.counts["lost connections"] += 1
            writer.close()

    async def _send_request(self, reader, writer):
        """Return whether the connection can be reused."""
        generator = self._generator
        should_disconnect = generator.random() < DISCONNECT_PROBABILITY
        image_count = generator.choice([1, 16] if should_disconnect else [1] * 49 + [4])
        image_ids = range(self._next_image_id, self._next_image_id + image_count)
        self._next_image_id += image_count
        include = generator.choice(["embedding"] * 49 + ["embedding,heatmap"])
        writer.write(build_request(image_ids, include))
        if should_disconnect:
            await asyncio.sleep(generator.uniform(0, 0.1))
            self.counts["disconnects"] += 1
            return False
        head = (await reader.readuntil(b"\r\n\r\n")).lower()
        content_length = int(head.partition(b"content-length:")[2].split()[0])
        body = json.loads(await reader.readexactly(content_length))
        status = int(head.split()[1])
        results = body.get("results", [body])
        if status == 503 or any(result.get("error") for result in results):
            self.counts["unavailable"] += 1
            await asyncio.sleep(0.1)
        elif status == 200 and all(map(is_result_for_image, results, image_ids)):
            self.counts["correct"] += 1
            if not self.counts["correct"] % (self._request_count // 20):
                self.memory_samples.append(self._server.get_memory_mib("pss"))
        else:
            self.counts["incorrect"] += 1
        return b"connection: close" not in head


def count_slot_mappings(process):
    return Path(f"/proc/{process.pid}/maps").read_text().count("memfd:mixserve-slots")


def assert_no_leaked_slots(server, worker_count):
    """Assert that each worker has one model whose slots are all free, and the engine no others."""
    wait_until(lambda: not server.get_metric("mixserve_queue_depth"))
    [engine] = server.get_engines()
    wait_until(lambda: count_slot_mappings(engine) == worker_count, 10)
    for worker in server.get_workers():
        assert count_slot_mappings(worker) == 1
        worker.send_signal(signal.SIGUSR1)
    wait_until(lambda: server.log.count("Free slots") == worker_count)
    assert server.log.count(f"Free slots: [{SLOT_COUNT}]") == worker_count


def check_engine_soak(source_directory, request_count, worker_count, disruption_interval):
    """`source_directory` must hold a model whose input is 224 x 224."""
    with tempfile.TemporaryDirectory() as directory:
        model_link = Path(directory, "model")

        def write_version(label_prefix):
            """Replace the model atomically, since an earlier reload may be reading it."""
            Path(directory, "next").symlink_to(label_prefix)
            Path(directory, "next").replace(model_link)

        for label_prefix in "ab":
            write_model_version(source_directory, Path(directory, label_prefix), label_prefix)
        write_version("a")
        flags = ["--model", model_link, f"--workers={worker_count}", "--no-access-log"]
        with start_server(*flags, program=SIMULATED_GPU_COMMAND) as server:
            wait_until(lambda: server.log.count("Serving") == worker_count)
            soak = Soak(server, request_count, write_version)
            asyncio.run(soak.run_clients(disruption_interval))
            assert not soak.counts["incorrect"], soak.counts
            wait_until(lambda: len(server.get_workers()) == worker_count)
            assert_no_leaked_slots(server, worker_count)
            assert "Traceback" not in server.log, server.log
            reload_count = server.log.count("INFO Reloaded")
    samples = soak.memory_samples
    growth = samples[-1] / max(samples[1:4]) - 1
    summary = (
        f"{worker_count} workers: {dict(soak.counts)}, {reload_count} reloads succeeded, no leaked "
        f"slot; MiB after each twentieth: {[round(sample) for sample in samples]}"
    )
    assert growth < MAX_MEMORY_GROWTH, summary
    return summary
