"""Run the commands in docs/walkthrough.md verbatim, with a small backbone and real servers."""

import json
import re
import shlex
import shutil
import signal
import subprocess
from contextlib import ExitStack

import pytest

from app.training import backbones
from testkit.images import write_color_dataset
from testkit.labelling import get_true_labels, start_labelling_server
from testkit.servers import REPO_ROOT, start_server, wait_until

CLASS_BY_COLOR = {"red": "cat", "green": "frog", "blue": "ship"}


def get_walkthrough_labels(image):
    return [CLASS_BY_COLOR[color] for color in get_true_labels(image)]


def label_three_rounds(*arguments):
    with start_labelling_server(*arguments) as server:
        server.wait_for_embeddings()
        for _ in range(3):
            server.label_images(server.wait_for_next_round(), get_walkthrough_labels)


def get_model_version(server):
    return server.get("/model-info").json()["version"]


def wait_for_new_version(server, previous_version):
    wait_until(lambda: get_model_version(server) != previous_version)
    return get_model_version(server)


@pytest.mark.slow
def test_walkthrough_trains_updates_and_rolls_back_a_model(
    command, small_siglip, tmp_path, monkeypatch
):
    markdown = (REPO_ROOT / "docs" / "walkthrough.md").read_text()
    script = "".join(re.findall(r"^```sh\n(.*?)^```", markdown, re.MULTILINE | re.DOTALL))
    script = script.replace(backbones.DEFAULT_BACKBONE, str(small_siglip))
    monkeypatch.setattr(backbones, "DEFAULT_BACKBONE", str(small_siglip))
    monkeypatch.chdir(tmp_path)
    shutil.copytree(REPO_ROOT / "docs", "docs")
    # The walkthrough's commands name this directory.
    write_color_dataset(tmp_path / "photos", images_per_class=40)
    outputs = []
    versions = []
    with ExitStack() as stack:
        for line in script.splitlines():
            match shlex.split(line):
                case ["mixserve", "label", *arguments]:
                    label_three_rounds(*arguments, "--from", small_siglip)
                case ["mixserve", "serve", *flags]:
                    server = stack.enter_context(start_server(*flags))
                    versions.append(get_model_version(server))
                case ["mixserve", *arguments]:
                    exit_status, stdout, stderr = command(*arguments)
                    assert exit_status == 0, stderr
                    outputs.append(stdout)
                case ["kill", "-HUP", "PID"]:
                    server.process.send_signal(signal.SIGHUP)
                    versions.append(wait_for_new_version(server, versions[-1]))
                case ["curl", *_]:
                    address = server.url.removeprefix("http://")
                    curl_command = shlex.split(line.replace("localhost:8000", address))
                    assert "accepted" in json.loads(subprocess.check_output(curl_command))
                case _:
                    subprocess.run(line, shell=True, check=True)
    assert "Against previous, on" in outputs[-2]
    initial_version, updated_version, rolled_back_version = versions
    assert updated_version != initial_version
    assert rolled_back_version == initial_version
