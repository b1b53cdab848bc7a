"""The HTTP routes, on a server process with default settings."""

import gzip
import hashlib
import http.client
import json
import socket
import subprocess
import time
import urllib.error
import urllib.request
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from testkit.images import CAT_PATH, create_image, encode_image
from testkit.mutations import FORM_CONTENT_TYPE, build_form_body
from testkit.servers import REPO_ROOT, wait_until

IMAGE = encode_image(create_image(), "JPEG")


def post_form(server, *parts, path="/predict"):
    return server.post(
        path, content=build_form_body(*parts), headers={"Content-Type": FORM_CONTENT_TYPE}
    )


def assert_error(response, expected_status, expected_code):
    assert response.status_code == expected_status
    assert response.json().keys() == {"detail", "code"}
    assert response.json()["code"] == expected_code


def test_default_response_omits_optional_fields(server):
    result = server.predict_image(IMAGE)
    assert result.keys() == {"model", "model_version", "predictions", "image"}
    assert result["image"] == {"format": "JPEG", "width": 96, "height": 64}
    probabilities = [prediction["probability"] for prediction in result["predictions"]]
    assert len(probabilities) == 5
    assert probabilities == sorted(probabilities, reverse=True)


@pytest.mark.parametrize(
    "query",
    [
        "include=patch_shapes,embedding",
        "include=embedding&include=patch_shapes",
        "include%5B%5D=embedding&include[]=patch_shapes",
        "include[0]=embedding&include[1]=patch_shapes",
    ],
)
def test_include_accepts_all_array_syntaxes(server, query):
    result = server.post(f"/predict?{query}", content=IMAGE).json()
    embedding_size = len(result["embedding"])
    assert "heatmap" not in result
    assert result["patch_shapes"] == {
        "input": [1, 3, 32, 32],
        "projected": [1, embedding_size, 8, 8],
        "tokens": [1, 64, embedding_size],
        "patch_size": 4,
    }


def test_top_k_is_clamped_to_class_count(server):
    predictions = server.predict_image(IMAGE, top_k=10**30)["predictions"]
    assert sorted(prediction["index"] for prediction in predictions) == list(range(10))


@pytest.mark.parametrize("query", ["top_k=0", "top_k=x", "top_k=1&top_k=2", "include=<b>"])
def test_invalid_query_is_rejected(server, query):
    assert_error(server.post(f"/predict?{query}", content=IMAGE), 422, "bad_query")


@pytest.mark.parametrize(
    "disposition",
    ['name="file"; filename="a.txt"', 'name="image"; filename="猫.jpg"', 'name="x"', "name=data"],
)
def test_image_part_accepts_any_field_name_and_filename(server, disposition):
    response = post_form(server, ('name="car"', b"BMW"), (disposition, IMAGE))
    assert response.json() == server.predict_image(IMAGE)


def test_top_k_is_accepted_as_form_field(server):
    response = server.post("/predict", files={"file": IMAGE}, data={"top_k": "2"})
    assert len(response.json()["predictions"]) == 2


@pytest.mark.parametrize("path", ["/predict", "/predict/batch", "/hf", "/predictions/any"])
def test_unknown_option_error_names_the_option(server, path):
    query_response = server.post(f"{path}?topk=1", content=IMAGE)
    form_response = post_form(server, ('name="topK"', b"1"), ("name=file", IMAGE), path=path)
    assert query_response.status_code == 422
    assert form_response.status_code == 422
    assert "'topk'" in query_response.text
    assert "'topK'" in form_response.text


@pytest.mark.parametrize("path", ["/predict", "/predict/batch", "/predictions/any"])
@pytest.mark.parametrize(
    "request_options",
    [
        {"content": gzip.compress(IMAGE)},
        {"content": zlib.compress(IMAGE), "headers": {"Content-Encoding": "deflate"}},
        {"files": {"file": IMAGE}, "headers": {"Content-Encoding": "gzip"}},
    ],
    ids=["gzip signature", "deflate header", "gzip header on multipart"],
)
def test_compressed_body_error_names_the_cause(server, path, request_options):
    response = server.post(path, **request_options)
    assert response.status_code == 415
    assert "compressed" in response.text


@pytest.mark.parametrize("path", ["/predict/batch", "/predictions/any"])
@pytest.mark.parametrize("body", [{"url": "cat.jpg"}, [[1, 2, 3]]])
def test_json_body_is_rejected_on_routes_without_json_support(server, path, body):
    response = server.post(path, json=body)
    assert response.status_code == 415
    assert "does not accept JSON" in response.text


def test_dotnet_encoded_filenames_are_decoded(server, shared_data):
    disposition = "name=files; filename=\"=?utf-8?B?w6kuanBn?=\"; filename*=UTF-8''%C3%A9.jpg"
    response = post_form(server, (disposition, IMAGE), path="/predict/batch")
    assert response.json()["results"][0]["filename"] == "é.jpg"
    response = server.post(
        "/predict/batch",
        content=(shared_data / "reports" / "dotnet.form").read_bytes(),
        headers={"Content-Type": 'multipart/form-data; boundary="b"'},
    )
    assert response.json()["results"][0]["filename"] == "猫.png"


@pytest.mark.parametrize("upgrade_header", ["upgrade: h2c", "UPGRADE:H2C", "Upgrade: websocket"])
@pytest.mark.parametrize("split_offset", [0, 60])
def test_upgrade_header_is_ignored_and_body_is_preserved(server, upgrade_header, split_offset):
    request_head = (
        f"POST /predict HTTP/1.1\r\nhost: test\r\nconnection: Upgrade\r\n{upgrade_header}\r\n"
        f"content-length: {len(IMAGE)}\r\n\r\n"
    )
    request = request_head.encode() + IMAGE
    with socket.create_connection(("127.0.0.1", server.port), timeout=30) as connection:
        for _ in range(2):
            connection.sendall(request[:split_offset])
            time.sleep(0.02)
            connection.sendall(request[split_offset:])
            response = http.client.HTTPResponse(connection)
            response.begin()
            assert json.loads(response.read()) == server.predict_image(IMAGE)


def test_curl_uploads_succeed_or_suggest_data_binary(server, tmp_path):
    def run_curl(*arguments):
        command = ["curl", "-s", *arguments, f"{server.url}/predict"]
        return subprocess.check_output(command, text=True)

    jpeg_path = tmp_path / "a.jpg"
    jpeg_path.write_bytes(IMAGE)
    for path in (jpeg_path, CAT_PATH):
        form_output = run_curl("-F", f"file=@{path}")
        assert '"predictions"' in form_output
        assert run_curl("--data-binary", f"@{path}") == form_output
        assert '"predictions"' in run_curl("--http2", "-F", f"file=@{path}")
        assert "--data-binary" in run_curl("-d", f"@{path}")


def test_invalid_requests_return_specific_error_codes(server):
    assert_error(server.post("/predict"), 400, "no_image")
    assert_error(post_form(server, ('name="note"', b"hi")), 400, "no_image")
    assert_error(post_form(server, ('name="file"; filename=""', b"")), 400, "empty_image")
    assert_error(post_form(server, ('name="file"', b"secret")), 415, "unsupported_format")
    assert_error(server.post("/predict", content=IMAGE[:-300]), 422, "damaged_image")
    assert_error(server.get("/predict"), 405, "method_not_allowed")
    assert_error(server.get("/nonexistent"), 404, "not_found")


def test_multiple_files_error_suggests_batch_route(server):
    response = server.post("/predict", files=[("file", IMAGE), ("file", IMAGE)])
    assert response.status_code == 400
    assert "/predict/batch" in response.text


@pytest.mark.parametrize(
    ("content_type", "body"),
    [
        ("multipart/form-data", IMAGE),
        (FORM_CONTENT_TYPE, IMAGE),
        (FORM_CONTENT_TYPE, build_form_body(("name=file", IMAGE))[:-9]),
    ],
    ids=["no boundary", "not multipart", "truncated"],
)
def test_malformed_multipart_is_rejected(server, content_type, body):
    response = server.post("/predict", content=body, headers={"Content-Type": content_type})
    assert_error(response, 400, "broken_multipart")


def test_invalid_file_does_not_fail_other_files_in_batch(server):
    uploads = {"猫 <b>'x'.jpg": IMAGE, "notes.txt": b"text", "cat.png": CAT_PATH.read_bytes()}
    files = [("files", upload) for upload in uploads.items()]
    results = server.post("/predict/batch?top_k=1", files=files).json()["results"]
    assert [result["filename"] for result in results] == list(uploads)
    assert results[1] == {
        "filename": "notes.txt",
        "error": server.post("/predict", content=b"text").json(),
    }
    assert results[0]["image"]["width"] == 96
    assert results[2]["image"]["width"] == 451


def test_batch_is_limited_to_64_files(server):
    response = server.post("/predict/batch", files=[("files", IMAGE)] * 64)
    assert len(response.json()["results"]) == 64
    for file_count in (65, 300):
        response = server.post("/predict/batch", files=[("files", IMAGE)] * file_count)
        assert_error(response, 413, "too_many_files")


def test_client_that_sends_entire_body_before_reading_receives_413(server):
    with pytest.raises(urllib.error.HTTPError) as error_info:
        urllib.request.urlopen(f"{server.url}/predict", bytes(70 * 2**20))
    assert error_info.value.code == 413
    assert b"body_too_large" in error_info.value.read()


def test_oversized_content_length_is_rejected_before_body_is_sent(server):
    with server.start_upload(2**40) as connection:
        assert b" 413 " in connection.recv(4096)


def test_oversized_chunked_body_is_rejected(server):
    response = server.post("/predict", content=(bytes(2**20) for _ in range(66)))
    assert_error(response, 413, "body_too_large")


def test_concurrent_results_match_sequential_results(server, batch_tolerance):
    client_count = 64
    images = [encode_image(create_image(seed=seed)) for seed in range(client_count)]

    def request_outputs(index):
        include = "embedding" if index % 2 else ""
        result = server.predict_image(images[index], top_k=1, include=include)
        return [result["predictions"][0]["probability"], *result.get("embedding", ())]

    indices = list(range(client_count))
    sequential_outputs = [request_outputs(index) for index in indices]
    with ThreadPoolExecutor(client_count) as pool:
        concurrent_outputs = pool.map(request_outputs, indices * 3)
        for actual, expected in zip(concurrent_outputs, sequential_outputs * 3, strict=True):
            assert actual == pytest.approx(expected, abs=10 * batch_tolerance)


def test_health_model_info_and_log_describe_the_model(server, server_device):
    backend = "onnxruntime" if server_device == "cpu" else "cuda-graph"
    precision = "fp32" if server_device == "cpu" else "fp16"
    assert server.get("/health").json() == {
        "status": "ok",
        "model": "mixer-cifar10",
        "device": server_device,
    }
    response = server.get("/model-info")
    model_info = response.json()
    weights = (REPO_ROOT / "weights" / "model.safetensors").read_bytes()
    assert model_info["sha256"] == hashlib.sha256(weights).hexdigest()
    assert model_info["num_classes"] == 10
    assert model_info["labels"][3] == "cat"
    assert model_info["precision"] == precision
    assert model_info["layers"][-1]["output_shape"] == [1, 10]
    assert model_info["limits"]["max_body_bytes"] == 64 * 2**20
    assert str(REPO_ROOT) not in response.text
    runtime = f"{server_device} ({backend}, {precision})"
    assert f"mixer-cifar10 (10 classes) on {runtime} at {server.url}" in server.log


def test_metrics_count_requests_by_route_template(server):
    counters = [
        ("mixserve_requests_total", {"route": "/predict", "status": "200"}),
        ("mixserve_refusals_total", {"code": "unsupported_format"}),
        ("mixserve_batch_size_sum", {}),
        ("mixserve_stage_seconds_count", {"stage": "decode"}),
        ("mixserve_stage_seconds_count", {"stage": "queue"}),
        ("mixserve_stage_seconds_count", {"stage": "model"}),
    ]

    def read_counters():
        return [server.get_metric(name, **labels) for name, labels in counters]

    initial_values = read_counters()
    server.predict_image(IMAGE)
    server.post("/predict", content=b"text")
    server.post("/predictions/arbitrary-name")
    assert read_counters() == [value + 1 for value in initial_values]
    assert server.get_metric("mixserve_requests_total", route="/predictions/{name}", status="400")
    assert "arbitrary-name" not in server.get("/metrics").text


def test_access_log_has_request_id_and_escapes_newline_in_path(server):
    request_id = server.get("/a%0Aforged").headers["x-request-id"]
    wait_until(lambda: f"id={request_id}" in server.log)
    assert "\nforged" not in server.log


def test_client_request_id_is_echoed_only_if_valid(server):
    assert server.get("/health", headers={"X-Request-ID": "a-1"}).headers["x-request-id"] == "a-1"
    assert server.get("/health", headers={"X-Request-ID": "a b"}).headers["x-request-id"] != "a b"


def test_cors_is_disabled_by_default(server):
    response = server.get("/health", headers={"Origin": "https://example.com"})
    assert "access-control-allow-origin" not in response.headers
