"""A `mixserve label` subprocess, and an HTTP client for it."""

import os
import re
import signal
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import httpx

from testkit.servers import MIXSERVE_COMMAND, wait_until


class LabellingProcess:
    def __init__(self, process, log_path):
        self.process = process
        self._log_path = log_path
        self.page_url = wait_until(self._find_printed_url)[0]
        self.client = httpx.Client(base_url=self.page_url, timeout=120, trust_env=False)

    @property
    def log(self):
        return self._log_path.read_text(errors="replace")

    def _find_printed_url(self):
        assert self.process.poll() is None, self.log
        return re.search(r"http://\S+(?=\n)", self.log)

    def get(self, path):
        return self.client.get(path).raise_for_status().json()

    def post(self, path, body):
        return self.client.post(path, json=body).raise_for_status().json()

    def wait_for_embeddings(self, timeout=90):
        wait_until(lambda: not self.get("status")["pending_count"], timeout)

    def wait_for_next_round(self):
        """Return the images of the next round, which may be an empty list."""

        def get_ready_round():
            round_data = self.get("round")
            return round_data if round_data["images"] is not None else None

        return wait_until(get_ready_round)["images"]

    def label_images(self, images, get_labels):
        annotations = [
            {"id": image["id"], "expected_labels": image["labels"], "labels": get_labels(image)}
            for image in images
        ]
        return self.post("labels", annotations)

    def stop_process(self):
        """Send SIGINT, as Ctrl+C does, and return the exit status."""
        self.process.send_signal(signal.SIGINT)
        return self.process.wait(30)


def get_true_labels(image):
    """Return the ground truth of an image from `write_color_dataset`: its directory's name."""
    return [image["path"].partition("/")[0]]


@contextmanager
def start_labelling_server(directory, *flags, browser=None):
    """Yield a `LabellingProcess`. `browser` is the program with which it opens its URL."""
    command = [*MIXSERVE_COMMAND, "label", directory, *flags]
    if not browser:
        command.append("--no-browser")
    environment = os.environ | {"BROWSER": str(browser)}
    with (
        tempfile.NamedTemporaryFile() as log_file,
        subprocess.Popen(
            list(map(str, command)), stdout=log_file, stderr=log_file, env=environment
        ) as process,
    ):
        try:
            yield LabellingProcess(process, Path(log_file.name))
        finally:
            process.kill()
