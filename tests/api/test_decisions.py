"""Every wire format reports the decision fields `accepted` and `familiar`."""

import base64

import numpy as np
import pytest
import tritonclient.http as triton
from PIL import Image
from tritonclient.utils import InferenceServerException

from testkit.images import build_solid_png, encode_image
from testkit.servers import REPO_ROOT, start_server

MODEL_DIRECTORY = REPO_ROOT / "tests" / "fixtures" / "format-2"
ALLOWED_ORIGIN = "https://example.com"
# The model was trained on tinted noise, so a solid color is out of distribution.
NOISE = np.random.default_rng(0).integers(0, 150, (16, 16, 3), np.uint8)
IN_DISTRIBUTION_IMAGE = encode_image(Image.fromarray(NOISE + np.uint8([70, 0, 0])))
OOD_IMAGE = build_solid_png("white")
IMAGES = [IN_DISTRIBUTION_IMAGE, OOD_IMAGE]


@pytest.fixture(scope="module")
def threshold_server():
    flags = ["--model", MODEL_DIRECTORY, "--min-probability", 0.5, "--cors-origins", ALLOWED_ORIGIN]
    with start_server(*flags) as server:
        yield server


def run_inference(server, outputs=None):
    tensor = triton.InferInput("image", [len(IMAGES)], "BYTES")
    tensor.set_data_from_numpy(np.array(IMAGES, dtype=object))
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        return client.infer("any", [tensor], outputs=outputs)


@pytest.mark.parametrize("path", ["/hf", "/predictions/any"])
@pytest.mark.parametrize(
    ("image", "expected"),
    [(IN_DISTRIBUTION_IMAGE, "true"), (OOD_IMAGE, "false")],
    ids=["in distribution", "out of distribution"],
)
def test_response_headers_report_decisions(threshold_server, path, image, expected):
    response = threshold_server.post(path, content=image, headers={"Origin": ALLOWED_ORIGIN})
    assert response.headers["X-Mixserve-Accepted"] == expected
    assert response.headers["X-Mixserve-Familiar"] == expected
    assert "X-Mixserve-Accepted" in response.headers["Access-Control-Expose-Headers"]


@pytest.mark.slow
def test_function_to_apply_does_not_change_accepted():
    inputs = base64.b64encode(IN_DISTRIBUTION_IMAGE).decode()
    with start_server("--model", MODEL_DIRECTORY, "--min-probability", 1) as server:
        assert not server.predict_image(IN_DISTRIBUTION_IMAGE)["accepted"]
        body = {"inputs": inputs, "parameters": {"function_to_apply": "none"}}
        response = server.post("/hf", json=body)
    assert response.json()[0]["score"] > 1
    assert response.headers["X-Mixserve-Accepted"] == "false"


@pytest.mark.parametrize("is_binary", [None, True, False], ids=["default", "binary", "JSON"])
def test_open_inference_outputs_report_decisions(threshold_server, is_binary, batch_tolerance):
    outputs = None
    if is_binary is not None:
        output_names = ("accepted", "familiar", "familiarity")
        outputs = [triton.InferRequestedOutput(name, is_binary) for name in output_names]
    result = run_inference(threshold_server, outputs)
    expected = [threshold_server.predict_image(image)["familiarity"] for image in IMAGES]
    assert result.as_numpy("accepted").tolist() == [True, False]
    assert result.as_numpy("familiar").tolist() == [True, False]
    assert result.as_numpy("familiarity") == pytest.approx(expected, abs=batch_tolerance)
    metadata = threshold_server.get("/v2/models/any").json()
    assert {"name": "accepted", "datatype": "BOOL", "shape": [-1]} in metadata["outputs"]


def test_model_without_confidence_threshold_omits_accepted(server):
    assert "X-Mixserve-Accepted" not in server.post("/hf", content=IN_DISTRIBUTION_IMAGE).headers
    assert run_inference(server).as_numpy("accepted") is None
    with pytest.raises(InferenceServerException, match="no output accepted"):
        run_inference(server, [triton.InferRequestedOutput("accepted")])
