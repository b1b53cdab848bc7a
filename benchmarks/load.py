"""Load-test a server with wrk, and measure its memory."""

import bisect
import json
import re
import subprocess
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

import psutil

from testkit.mutations import FORM_CONTENT_TYPE, build_form_body


@dataclass(frozen=True)
class PostRequest:
    path: str
    body: bytes
    content_type: str = "application/octet-stream"
    # Captures the top-1 class in a response. Must be valid as a Lua pattern and as a Python regex.
    pattern: str = '"index": *([0-9]+)'
    extra_headers: dict = field(default_factory=dict)

    @classmethod
    def build_multipart(cls, path, image, image_count=1):
        parts = [('name="file"; filename="image"', image)] * image_count
        return cls(path, build_form_body(*parts), FORM_CONTENT_TYPE)

    @property
    def headers(self):
        return {"Content-Type": self.content_type, **self.extra_headers}

    def send_to(self, server):
        return server.post(self.path, content=self.body, headers=self.headers).raise_for_status()

    def fetch_top_prediction(self, server):
        body = self.send_to(server).json()
        return body.get("results", [body])[0]["predictions"][0]


def run_load_test(server, request, client_count, seconds):
    """Return `rate` (correct responses per second), `p50` and `p99` in ms, and a `failed` count."""
    # This request also waits until the server has drained the queue of an earlier run.
    expected = re.search(request.pattern, request.send_to(server).text)[1]
    with tempfile.NamedTemporaryFile() as body_file:
        body_file.write(request.body)
        body_file.flush()
        thread_count = max(1, client_count // 32)
        command = ["wrk", f"-t{thread_count}", f"-c{client_count}", f"-d{seconds}s", "-T120s"]
        command += ["-s", Path(__file__).with_name("post.lua"), server.url + request.path]
        command += ["--", body_file.name, request.pattern, expected]
        command += chain(*request.headers.items())
        result = json.loads(subprocess.check_output(command).splitlines()[-1])
    completion_times = sorted(result.pop("completion_times"))
    return {"rate": compute_steady_state_rate(completion_times, client_count, seconds), **result}


def compute_steady_state_rate(completion_times, client_count, seconds):
    """Return the rate from the batch that completes response `client_count` to the last response.

    Dividing by `seconds` would penalize a batching server for the batch that wrk interrupts.
    """
    response_count = len(completion_times)
    if response_count < 2 * client_count:
        return response_count / seconds
    warm_up_end_time = completion_times[client_count - 1]
    end_time = completion_times[-1]
    if end_time < warm_up_end_time + 0.5:
        return response_count / seconds
    start_index = bisect.bisect(completion_times, warm_up_end_time + 0.02) - 1
    return (response_count - 1 - start_index) / (end_time - completion_times[start_index])


def kill_server(server):
    """Kill `server`, since a graceful shutdown would process requests of disconnected clients."""
    for process in server.get_processes():
        with suppress(psutil.NoSuchProcess):
            process.kill()
