"""Run servers and CLI commands as subprocesses."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

REPO_ROOT = Path(__file__).parents[1]
MIXSERVE_COMMAND = [str(Path(sys.executable).with_name("mixserve"))]
FAULTY_COMMAND = [sys.executable, str(Path(__file__).with_name("faulty_mixserve.py"))]
REMOTE_COMMAND = [sys.executable, str(Path(__file__).with_name("remote_mixserve.py"))]
SIMULATED_GPU_COMMAND = [sys.executable, str(Path(__file__).with_name("simulated_gpu.py"))]


def get_server_command():
    """With `TEST_ENGINE=remote`, every server without `--workers 1` has an engine process."""
    return REMOTE_COMMAND if os.getenv("TEST_ENGINE") == "remote" else MIXSERVE_COMMAND


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, timeout=90):
    """Poll `condition` for up to `timeout` seconds, and return its first truthy result."""
    deadline = time.monotonic() + timeout
    while True:
        result = condition()
        if result:
            return result
        assert time.monotonic() < deadline, f"the condition was not met within {timeout} s"
        time.sleep(0.05)


def run_cli(*arguments, env=None, **options):
    command = [*MIXSERVE_COMMAND, *map(str, arguments)]
    environment = {**os.environ, **(env or {})}
    return subprocess.run(command, capture_output=True, text=True, env=environment, **options)


class ServerProcess:
    def __init__(self, process, port, log_path):
        self.process = process
        self.port = port
        self._log_path = log_path
        self.url = f"http://127.0.0.1:{port}"
        limits = httpx.Limits(max_connections=None)
        self.client = httpx.Client(base_url=self.url, timeout=120, limits=limits, trust_env=False)
        self.get = self.client.get
        self.post = self.client.post

    @property
    def log(self):
        return self._log_path.read_text(errors="replace")

    def predict_image(self, data, **query):
        response = self.post("/predict", content=data, params=query)
        assert response.status_code == 200, response.text
        return response.json()

    def get_metric(self, name, **labels):
        """Return the sum of the samples named `name` whose labels include `labels`."""
        families = text_string_to_metric_families(self.get("/metrics").text)
        return sum(
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )

    def open_connection(self):
        return socket.create_connection(("127.0.0.1", self.port), timeout=60)

    def start_upload(self, content_length, body_prefix=b"", path="/predict", headers=""):
        """Send the head of a POST request and `body_prefix`, and return the open socket."""
        connection = self.open_connection()
        request_head = (
            f"POST {path} HTTP/1.1\r\nHost: test\r\n{headers}"
            f"Content-Length: {content_length}\r\n\r\n"
        )
        connection.sendall(request_head.encode() + body_prefix)
        return connection

    def get_processes(self):
        """Return the server's process followed by its descendants, or [] if it has exited."""
        with suppress(psutil.NoSuchProcess):
            parent = psutil.Process(self.process.pid)
            return [parent, *parent.children(recursive=True)]
        return []

    def get_workers(self):
        return self._find_processes("mixserve-worker")

    def get_engines(self):
        return self._find_processes("mixserve-engine")

    def _find_processes(self, name):
        processes = []
        for process in self.get_processes():
            with suppress(psutil.NoSuchProcess):
                if process.name() == name and process.status() != psutil.STATUS_ZOMBIE:
                    processes.append(process)
        return processes

    def get_memory_mib(self, field="rss"):
        """Return the total `field` of all processes. "pss" counts shared pages only once."""
        total_bytes = 0
        for process in self.get_processes():
            with suppress(psutil.NoSuchProcess):
                memory = process.memory_info() if field == "rss" else process.memory_full_info()
                total_bytes += getattr(memory, field)
        return total_bytes / 2**20

    def is_responding(self, path):
        """Return whether `GET path` gives status 200. Fail if the process has exited."""
        assert self.process.poll() is None, self.log
        with suppress(httpx.TransportError):
            return self.get(path).status_code == 200
        return False


@contextmanager
def start_server_process(
    command, port, env=None, cwd=None, ready_path="/health", startup_timeout=180
):
    """Run `command`, and yield a `ServerProcess` once `GET ready_path` gives status 200."""
    with tempfile.NamedTemporaryFile() as log_file:
        environment = {**os.environ, **(env or {})}
        process = subprocess.Popen(
            list(map(str, command)), stdout=log_file, stderr=log_file, env=environment, cwd=cwd
        )
        server = ServerProcess(process, port, Path(log_file.name))
        try:
            wait_until(lambda: server.is_responding(ready_path), startup_timeout)
            yield server
        finally:
            server.client.close()
            process_tree = server.get_processes()
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(10)
            for tree_process in process_tree:
                with suppress(psutil.NoSuchProcess):
                    tree_process.kill()
            process.wait()


def start_server(*flags, program=None, **options):
    """Return a context manager that runs `mixserve serve` with `flags` on a free port."""
    port = find_free_port()
    command = [*(program or get_server_command()), "serve", "--port", port, *flags]
    return start_server_process(command, port, **options)
