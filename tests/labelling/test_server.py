"""`mixserve label` as a process: access control, active learning and shutdown."""

import re
import shlex

import httpx
import psutil
import pytest

from testkit.labelling import get_true_labels, start_labelling_server
from testkit.servers import wait_until

pytestmark = pytest.mark.slow

CLASSES = "red,green,blue"


def get_wrong_labels(image):
    return ["green" if get_true_labels(image) == ["red"] else "red"]


def read_image_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*.png")}


@pytest.fixture(scope="module")
def idle_server(create_image_directory, small_siglip, tmp_path_factory):
    """A server with no annotations, whose stub browser only records the URL that it receives."""
    directory = create_image_directory(6)
    (directory / "secret.txt").write_text("private")
    (directory / "broken.png").write_text("private")
    browser_path = tmp_path_factory.mktemp("browser") / "browser"
    browser_path.write_text('#!/bin/sh\necho "$1" > "$0.url"')
    browser_path.chmod(0o755)
    with start_labelling_server(
        directory, "--from", small_siglip, "--classes", CLASSES, browser=browser_path
    ) as server:
        server.wait_for_embeddings()
        server.directory = directory
        server.browser_url = browser_path.with_suffix(".url").read_text().strip()
        yield server


def test_requests_require_the_url_token_and_a_local_host_header(idle_server):
    connections = psutil.Process(idle_server.process.pid).net_connections()
    [listener] = [connection for connection in connections if not connection.raddr]
    assert listener.laddr.ip == "127.0.0.1"
    origin = f"http://127.0.0.1:{listener.laddr.port}"
    for path in ("/", "/status", "/wrong/status", "//status", "/docs", "/openapi.json"):
        assert idle_server.client.get(origin + path).status_code == 404
    assert idle_server.client.get("status", headers={"Host": "other.test"}).status_code == 404
    assert idle_server.client.get("").headers["Referrer-Policy"] == "no-referrer"


def test_browser_receives_a_single_use_url(idle_server):
    token = idle_server.page_url.split("/")[3]
    assert token not in idle_server.browser_url
    first_response = httpx.get(idle_server.browser_url, trust_env=False)
    assert first_response.headers["Location"] == idle_server.page_url
    assert httpx.get(idle_server.browser_url, trust_env=False).status_code == 404


def test_only_the_images_in_the_directory_are_served(idle_server):
    responses = [idle_server.client.get(f"images/{index}.jpg") for index in range(-1, 20)]
    assert sorted(response.status_code for response in responses) == [200] * 18 + [404] * 2 + [409]
    assert not any(b"private" in response.content for response in responses)
    assert idle_server.client.get("secret.txt").status_code == 404
    assert idle_server.get("status")["unreadable_count"] == 1


def test_predicted_labels_are_not_saved(idle_server):
    assert all(image["predicted_labels"] for image in idle_server.wait_for_next_round())
    assert not (idle_server.directory / "labels.csv").exists()


def test_labelling_resumes_after_sigkill_and_the_printed_command_trains_a_model(
    create_image_directory, small_siglip, command, tmp_path, monkeypatch
):
    directory = create_image_directory(40)
    flags = ["--from", small_siglip, "--classes", CLASSES]
    original_files = read_image_files(directory)
    with start_labelling_server(directory, *flags) as server:
        mislabelled_image, *other_images = server.wait_for_next_round()
        server.label_images([mislabelled_image], get_wrong_labels)
        server.label_images(other_images, get_true_labels)
        server.process.kill()
    with start_labelling_server(directory, *flags) as server:
        assert server.get("status")["labelled_count"] == 1 + len(other_images)
        server.wait_for_embeddings()
        reviews = []
        for _ in range(4):
            images = server.wait_for_next_round()
            server.label_images(images, get_true_labels)
            reviews += [
                (image["path"], image["predicted_labels"]) for image in images if image["labels"]
            ]
        assert reviews.count((mislabelled_image["path"], get_true_labels(mislabelled_image))) == 1
        images = server.wait_for_next_round()
        assert all(image["predicted_labels"] == get_true_labels(image) for image in images)
        validation_count = (directory / "labels.csv").read_text().count(",val,")
        wait_until(
            lambda: (server.get("status")["estimate"] or {}).get("image_count") == validation_count
        )
        assert server.get("status")["estimate"]["accuracy"] > 0.9
        assert server.get("status")["trend"]["changed_fraction"] < 0.1
        assert server.stop_process() == 0
        train_arguments, serve_arguments = re.findall(r"^mixserve (.*)", server.log, re.MULTILINE)
    assert read_image_files(directory) == original_files
    monkeypatch.chdir(tmp_path)
    exit_status, stdout, stderr = command(*shlex.split(train_arguments))
    assert exit_status == 0, stderr
    assert "Embedded 0 images" in stderr
    assert f"on {validation_count} validation images" in stdout
    assert serve_arguments in stdout


def test_backbone_without_text_encoder_predicts_only_after_the_first_round(
    create_image_directory, small_dinov2, tmp_path
):
    flags = ["--from", small_dinov2, "--out", tmp_path / "custom.csv", "--classes", CLASSES]
    with start_labelling_server(create_image_directory(15), *flags) as server:
        server.wait_for_embeddings()
        assert {image["predicted_labels"] for image in server.wait_for_next_round()} == {None}
        server.label_images(server.wait_for_next_round(), get_true_labels)
        assert all(image["predicted_labels"] for image in server.wait_for_next_round())
        assert "--images" in server.get("status")["commands"][0]


def test_invalid_directory_or_table_path_is_rejected(command, tmp_path):
    for arguments, expected_message in (
        ([tmp_path / "missing"], "is not a directory"),
        ([tmp_path], "contains no images"),
        ([tmp_path, "--out", tmp_path / "labels.xlsx"], "--out must be a .csv file"),
    ):
        exit_status, _, stderr = command("label", *arguments, "--no-browser")
        assert exit_status == 2
        assert expected_message in stderr
