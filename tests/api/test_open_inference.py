"""The Open Inference Protocol, tested with the Triton client."""

import base64
import json
import struct
import tracemalloc

import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException

from app.api.protocols.tensors import JSON_LENGTH_HEADER, parse_request
from app.errors import ServiceError
from testkit.hub import start_mock_hub
from testkit.images import CAT_PATH, create_image, encode_image
from testkit.servers import REPO_ROOT, start_server

IMAGES = [CAT_PATH.read_bytes(), encode_image(create_image())]
INFER_PATH = "/v2/models/any/infer"
UNKNOWN_VERSION = "0123456789ab"


def build_inputs(images, is_binary=True, trailing_shape=()):
    elements = images if is_binary else [base64.b64encode(image) for image in images]
    array = np.array(elements, dtype=object).reshape(-1, *trailing_shape)
    tensor = triton.InferInput("image", [len(images), *trailing_shape], "BYTES")
    tensor.set_data_from_numpy(array, binary_data=is_binary)
    return [tensor]


def build_message(**input_overrides):
    return {"inputs": [{"name": "image", "datatype": "BYTES", "shape": [1], **input_overrides}]}


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        yield client


@pytest.mark.parametrize("is_binary_input", [True, False])
@pytest.mark.parametrize(
    "binary_by_output",
    [
        {"probabilities": True, "label": True},
        {"probabilities": False, "label": False},
        {"probabilities": False, "label": True},
        {},
    ],
    ids=["binary", "JSON", "mixed", "default"],
)
def test_outputs_match_predict_route(
    server, client, is_binary_input, binary_by_output, batch_tolerance
):
    inputs = build_inputs(IMAGES, is_binary_input)
    outputs = [
        triton.InferRequestedOutput(name, is_binary) for name, is_binary in binary_by_output.items()
    ]
    result = client.infer("any", inputs, outputs=outputs, request_id="é7")
    assert result.get_response()["id"] == "é7"
    expects_json_data = not binary_by_output.get("probabilities", True)
    assert ("data" in result.get_output("probabilities")) == expects_json_data
    rows = zip(IMAGES, result.as_numpy("probabilities"), result.as_numpy("label"), strict=True)
    for image, probabilities, label in rows:
        predictions = server.predict_image(image, top_k=10)["predictions"]
        actual = probabilities[[prediction["index"] for prediction in predictions]]
        expected = [prediction["probability"] for prediction in predictions]
        assert actual == pytest.approx(expected, abs=batch_tolerance)
        expected_label = predictions[0]["label"]
        assert label in (expected_label, expected_label.encode())


def test_health_metadata_and_versioned_routes(server, client):
    version = server.predict_image(IMAGES[0])["model_version"]
    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.is_model_ready("any", "1")
    assert not client.is_model_ready("any", UNKNOWN_VERSION)
    assert client.get_server_metadata()["extensions"] == [
        "binary_tensor_data",
        "model_configuration",
    ]
    metadata = client.get_model_metadata("any")
    assert metadata["versions"] == [version]
    assert metadata["outputs"][0]["shape"] == [-1, 10]
    requested_outputs = [triton.InferRequestedOutput("label")]
    response = client.infer("any", build_inputs(IMAGES), version, requested_outputs).get_response()
    assert [output["name"] for output in response["outputs"]] == ["label"]
    with pytest.raises(InferenceServerException, match=rf"404.*{version}"):
        client.infer("any", build_inputs(IMAGES), UNKNOWN_VERSION)


@pytest.mark.parametrize("is_binary", [True, False])
def test_input_shape_may_have_trailing_dimension_of_one(server, client, is_binary, batch_tolerance):
    flat_result = client.infer("any", build_inputs(IMAGES, is_binary))
    column_result = client.infer("any", build_inputs(IMAGES, is_binary, trailing_shape=(1,)))
    assert column_result.as_numpy("probabilities") == pytest.approx(
        flat_result.as_numpy("probabilities"), abs=batch_tolerance
    )
    nested_message = build_message(shape=[1, 1], data=[[base64.b64encode(IMAGES[0]).decode()]])
    assert server.post(INFER_PATH, json=nested_message).json()["outputs"][1]["data"] == ["cat"]
    two_column_message = build_message(shape=[1, 2], data=["", ""])
    assert server.post(INFER_PATH, json=two_column_message).status_code == 422


@pytest.mark.parametrize("length_prefix", [b"", struct.pack("<I", len(IMAGES[0]))])
def test_raw_binary_request_returns_binary_outputs(server, client, length_prefix):
    body = length_prefix + IMAGES[0]
    response = server.post(INFER_PATH, content=body, headers={JSON_LENGTH_HEADER: "0"})
    header_length = int(response.headers[JSON_LENGTH_HEADER])
    result = client.parse_response_body(response.content, header_length=header_length)
    assert result.as_numpy("label").tolist() == [b"cat"]
    assert "data" not in result.get_output("probabilities")


def test_model_config_uses_triton_schema(client):
    config = client.get_model_config("any")
    assert config["input"] == [{"name": "image", "data_type": "TYPE_STRING", "dims": [-1]}]
    assert config["output"][0] == {
        "name": "probabilities",
        "data_type": "TYPE_FP32",
        "dims": [-1, 10],
    }
    assert config["max_batch_size"] == 0
    assert client.get_model_config("any", "1") == config
    with pytest.raises(InferenceServerException, match="404"):
        client.get_inference_statistics("any")


@pytest.mark.slow
def test_model_name_may_contain_slash(tmp_path):
    with (
        start_mock_hub({"owner/name": REPO_ROOT / "weights"}, tmp_path) as hub_env,
        start_server("--model", "owner/name", env=hub_env) as server,
        triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client,
    ):
        model_name = client.get_model_metadata("any")["name"]
        assert model_name == "owner/name"
        for version in ("", "1"):
            assert client.is_model_ready(model_name, version)
            assert client.get_model_metadata(model_name, version)["name"] == model_name
            assert client.get_model_config(model_name, version)["name"] == model_name
            result = client.infer(model_name, build_inputs(IMAGES), version)
            assert result.as_numpy("label")[0] == b"cat"
        assert server.get("/v2/models/owner%2Fname/ready").status_code == 200


def test_client_exception_has_status_and_error_message(client):
    with pytest.raises(InferenceServerException, match=r"415.*Image 1: "):
        client.infer("any", build_inputs([IMAGES[0], b"text"]))
    with pytest.raises(InferenceServerException, match=r"413.*65 files.*exceeds the limit of 64"):
        client.infer("any", build_inputs([b"x"] * 65))
    top_k_outputs = [triton.InferRequestedOutput("probabilities", class_count=3)]
    with pytest.raises(InferenceServerException, match=r"422.*classification"):
        client.infer("any", build_inputs(IMAGES), outputs=top_k_outputs)


@pytest.mark.parametrize(
    ("binary_data", "declared_size", "json_length_override"),
    [
        (struct.pack("<I", 9) + b"abc", 7, None),
        (struct.pack("<I", 1) + b"abc", 7, None),
        (struct.pack("<I", 3) + b"abc", 8, None),
        (b"ab", 2, None),
        (b"", 0, None),
        (b"", 0, "-1"),
        (b"", 0, "9999"),
    ],
)
def test_invalid_binary_framing_is_rejected(
    server, binary_data, declared_size, json_length_override
):
    message = build_message(parameters={"binary_data_size": declared_size})
    json_header = json.dumps(message).encode()
    headers = {JSON_LENGTH_HEADER: json_length_override or str(len(json_header))}
    response = server.post(INFER_PATH, content=json_header + binary_data, headers=headers)
    assert response.status_code == 400
    assert "framing" in response.json()["error"]


@pytest.mark.parametrize("path", ["/v2/nonexistent", INFER_PATH])
def test_routing_errors_use_protocol_error_schema(server, path):
    assert server.get(path).json().keys() == {"error"}


@pytest.mark.parametrize(
    "build_oversized_message",
    [
        lambda item_count: build_message(data=[0.5] * item_count),
        lambda item_count: build_message(data=["ab"] * item_count),
        lambda item_count: build_message(data=[[]] * item_count),
        lambda item_count: build_message(shape=[1] * item_count),
        lambda item_count: {"inputs": build_message()["inputs"] * (item_count // 10)},
        lambda item_count: build_message() | {"outputs": [{"name": "label"}] * item_count},
    ],
    ids=["float data", "string data", "nested data", "shape", "inputs", "outputs"],
)
def test_oversized_list_is_rejected_before_allocation(build_oversized_message):
    body = json.dumps(build_oversized_message(100_000)).encode()
    tracemalloc.start()
    try:
        with pytest.raises(ServiceError):
            parse_request(body, None, ["probabilities", "label"])
        _, peak_bytes = tracemalloc.get_traced_memory()
        assert peak_bytes < len(body)
    finally:
        tracemalloc.stop()
