"""Size limits on every part of a request, and on responses."""

import base64
import http.client
import json
import tomllib
from importlib.metadata import version

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from testkit import bounds_stress as stress
from testkit.bounds_stress import CHUNKED_HEAD, CLASS_COUNT, WHITE_PNG
from testkit.images import CAT_PATH
from testkit.mutations import FORM_CONTENT_TYPE, build_form_body
from testkit.servers import REPO_ROOT, start_server

# High, because parallel tests compete for the CPU. `make robustness` allows 0.5 s.
MAX_LATENCY_SECONDS = 4


@pytest.fixture(scope="module")
def many_class_server(tmp_path_factory):
    model_directory = stress.write_many_class_model(tmp_path_factory.mktemp("many"))
    flags = "--max-pending-mib", 64, "--max-reply-mib", 40, "--upload-timeout", 4
    with start_server("--model", model_directory, *flags) as server:
        yield server


def send_raw_request(server, request):
    """Send the bytes of `request`, and return the response and its decoded JSON body."""
    with server.open_connection() as connection:
        connection.sendall(request)
        response = http.client.HTTPResponse(connection)
        response.begin()
        return response, json.loads(response.read())


def test_connections_with_unbounded_requests_are_closed(server):
    stress.check_unbounded_requests(server, MAX_LATENCY_SECONDS)


def test_small_chunk_uploads_do_not_starve_other_connections(server):
    stress.check_small_chunk_uploads(server, 4, 2, MAX_LATENCY_SECONDS)


def test_buffer_memory_is_limited_across_connections(server):
    stress.check_incomplete_header_memory(server, 1500, MAX_LATENCY_SECONDS)


@pytest.mark.parametrize(
    ("request_bytes", "expected_status", "expected_code"),
    [
        (b"GET /?" + b"a" * 2**14, 414, "url_too_long"),
        (b"GET / HTTP/1.1\r\n" + b"a: b\r\n" * 130 + b"\r\n", 431, "headers_too_large"),
        (b"GET / HTTP/1.1\r\na: " + b"b" * 2**16, 431, "headers_too_large"),
        (CHUNKED_HEAD + b"0\r\na: " + b"b" * 68_000, 413, "too_much_framing"),
        (b"no request\r\n", 400, "bad_request"),
    ],
    ids=["URL", "header count", "header size", "trailer", "malformed"],
)
def test_error_code_identifies_exceeded_limit(
    server, request_bytes, expected_status, expected_code
):
    response, body = send_raw_request(server, request_bytes)
    assert response.status == expected_status
    assert body["code"] == expected_code


def test_requests_within_limits_are_served(server):
    headers = {f"x-{index}": "a" * 500 for index in range(100)}
    assert server.get(f"/health?{'a' * 8000}", headers=headers).status_code == 200
    with CAT_PATH.open("rb") as file:
        # One chunk per line, which is how `requests` sends a file of unknown length.
        chunked_response = server.post("/predict", content=iter(file.readlines()))
    assert chunked_response.json() == server.predict_image(CAT_PATH.read_bytes())


def test_trailers_are_not_treated_as_headers(server):
    chunks = b"".join(b"1;a=b\r\n%c\r\n" % byte for byte in WHITE_PNG)
    _, body = send_raw_request(
        server, CHUNKED_HEAD + chunks + b"0\r\nContent-Encoding: gzip\r\n\r\n"
    )
    assert body == server.predict_image(WHITE_PNG)


def test_multipart_header_parameter_count_is_limited(server):
    body = build_form_body(*[("name=a" + ";" * 4000, b"")] * 2, ("name=file", WHITE_PNG))
    response = server.post("/predict", content=body, headers={"Content-Type": FORM_CONTENT_TYPE})
    assert "4,096 header parameters" in response.json()["detail"]


@pytest.mark.slow
def test_response_size_limit_does_not_apply_to_single_image(tmp_path):
    model_directory = stress.write_many_class_model(tmp_path)
    with start_server("--model", model_directory, "--max-reply-mib", 1) as server:
        predictions = server.predict_image(WHITE_PNG, top_k=99999)["predictions"]
        hf_response = server.post(
            "/hf",
            json={"inputs": base64.b64encode(WHITE_PNG).decode(), "parameters": {"top_k": 99999}},
        )
        batch_response = server.post("/predict/batch?top_k=99999", files=[("files", WHITE_PNG)] * 2)
    assert sorted(prediction["index"] for prediction in predictions) == [*range(CLASS_COUNT)]
    expected_labels = [prediction["label"] for prediction in predictions]
    assert [score["label"] for score in hf_response.json()] == expected_labels
    assert batch_response.json()["code"] == "reply_too_large"


@pytest.mark.slow
def test_large_responses_stay_within_memory_and_latency_limits(many_class_server):
    stress.check_large_responses(many_class_server, 1, MAX_LATENCY_SECONDS)


@pytest.mark.slow
def test_slow_reader_memory_is_limited_by_max_pending_mib(many_class_server):
    stress.check_slow_reader_eviction(many_class_server, 11, 64, 4, MAX_LATENCY_SECONDS)


def test_uvicorn_requirement_excludes_next_minor_version():
    project = tomllib.loads((REPO_ROOT / "pyproject.toml").read_text())["project"]
    requirements = map(Requirement, project["dependencies"])
    [uvicorn] = [requirement for requirement in requirements if requirement.name == "uvicorn"]
    tested_version = Version(version("uvicorn"))
    assert tested_version in uvicorn.specifier
    assert f"{tested_version.major}.{tested_version.minor + 1}" not in uvicorn.specifier
