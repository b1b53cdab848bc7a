"""The Hugging Face and TorchServe wire formats, tested with `InferenceClient` and curl."""

import json
import subprocess

import numpy as np
import pytest
import torch
from huggingface_hub import InferenceClient
from huggingface_hub.errors import HfHubHTTPError

from testkit import oracles
from testkit.images import CAT_PATH
from testkit.servers import REPO_ROOT

TOKEN = "hf_not_a_real_token"


@pytest.fixture
def client(server):
    return InferenceClient(model=f"{server.url}/hf", token=TOKEN)


@pytest.fixture
def expected_scores(server):
    """The probabilities from /predict by label, in descending order."""
    predictions = server.predict_image(CAT_PATH.read_bytes())["predictions"]
    return {prediction["label"]: prediction["probability"] for prediction in predictions}


def test_inference_client_matches_predict_route(client, expected_scores, server):
    for image in (CAT_PATH, CAT_PATH.read_bytes()):
        predictions = client.image_classification(image)
        assert {prediction.label: prediction.score for prediction in predictions} == expected_scores
    predictions = client.image_classification(CAT_PATH, top_k=2)
    assert [prediction.label for prediction in predictions] == list(expected_scores)[:2]
    assert TOKEN not in server.log


@pytest.mark.parametrize(
    ("function_name", "apply_activation"), [("none", torch.clone), ("sigmoid", torch.sigmoid)]
)
def test_function_to_apply_selects_activation(
    client, function_name, apply_activation, batch_tolerance
):
    model = oracles.load_timm_model(REPO_ROOT / "weights")
    logits = model(oracles.build_timm_input(model, CAT_PATH.read_bytes()))[0].detach()
    expected = apply_activation(logits).topk(3).values
    predictions = client.image_classification(CAT_PATH, function_to_apply=function_name, top_k=3)
    actual = [prediction.score for prediction in predictions]
    np.testing.assert_allclose(actual, expected, atol=max(1e-3, batch_tolerance))


def test_hugging_face_route_rejects_invalid_inputs(client, server):
    with pytest.raises(HfHubHTTPError, match="not an image"):
        client.image_classification(b"text")
    url_response = server.post("/hf", json={"inputs": f"{server.url}/never-fetched"})
    assert url_response.status_code == 400
    assert url_response.json().keys() == {"error"}
    assert server.post("/hf", json={"inputs": "", "parameters": {"top_k": 0}}).status_code == 422
    assert "never-fetched" not in server.log


@pytest.mark.parametrize(
    ("model_path", "curl_arguments"),
    [
        ("densenet161", ["-T", CAT_PATH]),
        ("any/1.0", ["-X", "POST", "-T", CAT_PATH]),
        ("any", ["-F", f"data=@{CAT_PATH}"]),
        ("any", ["-F", f"body=<{CAT_PATH}"]),
    ],
)
def test_torchserve_route_matches_predict_route(
    server, expected_scores, model_path, curl_arguments
):
    command = ["curl", "-s", f"{server.url}/predictions/{model_path}", *curl_arguments]
    actual_scores = json.loads(subprocess.check_output(command))
    assert list(actual_scores.items()) == list(expected_scores.items())


def test_ping_and_errors_use_torchserve_schemas(server):
    assert server.get("/ping").json() == {"status": "Healthy"}
    error = server.post("/predictions/any", content=b"text").json()
    assert error.keys() == {"code", "type", "message"}
    assert error["code"] == 415
