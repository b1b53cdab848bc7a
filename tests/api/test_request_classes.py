"""Zero-shot classification with per-request classes, on a model served without --classes."""

import csv
import json

import numpy as np
import pytest
from huggingface_hub import InferenceClient
from playwright.sync_api import expect

from app.errors import OverloadedError
from app.pipeline import request_classes
from app.pipeline.request_classes import ClassEncoder
from models.loading import load_model
from testkit import pages
from testkit.backbones import build_zero_shot_scorer
from testkit.images import create_image, encode_image
from testkit.oracles import get_probabilities
from testkit.servers import start_server

browser = pages.browser
page = pages.page

IMAGE = encode_image(create_image())
CLASS_NAMES = ["glass", "wet cardboard", "cat"]
PROMPT_TEMPLATE = "a picture of {}"


@pytest.fixture(scope="module")
def zero_shot_server(small_siglip):
    with start_server("--model", small_siglip, "--min-probability", 0.999) as server:
        yield server


@pytest.fixture(scope="module")
def expected_probabilities(small_siglip):
    prompts = [PROMPT_TEMPLATE.format(class_name) for class_name in CLASS_NAMES]
    return build_zero_shot_scorer(small_siglip, prompts)(IMAGE).softmax(0).numpy()


@pytest.mark.parametrize(
    "classes", [CLASS_NAMES, json.dumps(CLASS_NAMES)], ids=["repeated", "JSON"]
)
@pytest.mark.parametrize("location", ["params", "data"], ids=["query", "form"])
def test_predict_route_matches_transformers(
    zero_shot_server, expected_probabilities, classes, location
):
    request_options = {location: {"classes": classes, "prompt": PROMPT_TEMPLATE}}
    result = zero_shot_server.post("/predict", files={"file": IMAGE}, **request_options).json()
    np.testing.assert_allclose(get_probabilities(result), expected_probabilities, atol=1e-4)
    assert result["predictions"][0]["label"] == CLASS_NAMES[expected_probabilities.argmax()]


def test_inference_client_matches_transformers(zero_shot_server, expected_probabilities):
    client = InferenceClient(model=f"{zero_shot_server.url}/hf")
    predictions = client.zero_shot_image_classification(
        IMAGE, CLASS_NAMES, hypothesis_template=PROMPT_TEMPLATE
    )
    actual = {prediction.label: prediction.score for prediction in predictions}
    expected = dict(zip(CLASS_NAMES, expected_probabilities.tolist(), strict=True))
    assert actual == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("query", "expected_code"),
    [
        ({}, "no_classes"),
        ({"classes": "cat,dog"}, "bad_query"),
        ({"classes": ["cat", "cat"]}, "bad_query"),
        ({"classes": list(range(101))}, "bad_query"),
        ({"classes": ["cat", "x" * 201]}, "bad_query"),
        ({"classes": ["cat", "dog " * 20]}, "bad_query"),
        ({"classes": CLASS_NAMES, "prompt": "no placeholder"}, "bad_query"),
    ],
)
def test_invalid_classes_or_prompt_are_rejected(zero_shot_server, query, expected_code):
    response = zero_shot_server.post("/predict", content=IMAGE, params=query)
    assert response.status_code == 422
    assert response.json()["code"] == expected_code


def test_model_with_fixed_classes_rejects_request_classes(server):
    response = server.post("/predict", content=IMAGE, params={"classes": CLASS_NAMES})
    assert response.status_code == 422


def test_request_classes_are_excluded_from_metrics(zero_shot_server):
    zero_shot_server.predict_image(IMAGE, classes=["secret one", "secret two"])
    assert "secret" not in zero_shot_server.get("/metrics").text


def test_prompt_cache_is_bounded_and_bypasses_admission_control(small_siglip, monkeypatch):
    monkeypatch.setattr(request_classes, "MAX_CACHED_PROMPTS", 2)
    text_encoder = load_model(str(small_siglip)).text_encoder
    encoder = ClassEncoder(text_encoder.encode_prompts, text_encoder.logit_bias, "{}")
    encoder.submit(["red", "green", "blue"], None, max_wait=10).result()
    # Every wait estimate exceeds a negative `max_wait`, so only cached prompts are admitted.
    assert len(encoder.submit(["green", "blue"], None, max_wait=-1).result()) == 2
    with pytest.raises(OverloadedError):
        encoder.submit(["red"], None, max_wait=-1)
    encoder.close()


def test_page_requires_classes_before_classifying(page, zero_shot_server):
    page.goto(zero_shot_server.url)
    pages.upload_files(page, {"image.png": IMAGE})
    expect(page.locator(".prediction-status")).to_contain_text("Enter at least two classes")
    page.fill("#classes", "glass, wet cardboard,cat,")
    page.keyboard.press("Enter")
    predictions = zero_shot_server.predict_image(IMAGE, classes=CLASS_NAMES)["predictions"]
    expect(page.locator(".label")).to_have_text([prediction["label"] for prediction in predictions])
    expect(page.locator(".prediction-status")).to_contain_text("Not accepted")
    expect(page.locator("figcaption p")).to_contain_text("only ranks")


def download_classes_by_path(page):
    """Return the CSV's `classes` cell by path. Assert that it contains the row's `label`."""
    rows = list(csv.DictReader(pages.download_csv(page)[1:].splitlines()))
    assert all(row["label"] in row["classes"].split(", ") for row in rows)
    return {row["path"]: row["classes"] for row in rows}


@pytest.mark.parametrize("button_name", ["Retry failed", "Resume", "Continue with"])
def test_retried_request_uses_current_classes_input(page, zero_shot_server, button_name):
    if button_name == "Continue with":
        # The page first lists another model, which no longer exists when the images are sent.
        model_info = zero_shot_server.get("/model-info").json() | {"name": "removed"}
        page.route("**/models", lambda route: route.fulfill(json={"models": [model_info]}), times=1)
        page.route("**/model-info?model=removed", lambda route: route.fulfill(json=model_info))
        page.route(
            "**/predict?model=removed*",
            lambda route: route.fulfill(status=404, json={"code": "unknown_model", "detail": ""}),
        )
    if button_name == "Resume":
        # Leave both requests pending, so that they can be cancelled.
        page.route("**/predict?*", lambda _: None, times=2)
    page.goto(zero_shot_server.url)
    page.fill("#classes", "" if button_name == "Retry failed" else "old, older")
    pages.upload_files(page, pages.create_image_files(2))
    if button_name == "Resume":
        expect(page.locator("#counts")).to_have_text("0 of 2")
        page.click("#cancel")
    button = page.get_by_role("button", name=button_name)
    expect(button).to_be_visible()
    page.fill("#classes", "cat, dog")
    button.click()
    pages.wait_until_done(page, "2 classified")
    assert download_classes_by_path(page) == {"0.png": "cat, dog", "1.png": "cat, dog"}


@pytest.mark.parametrize(
    ("classes_text", "expected_message"),
    [("a; b; c", "not semicolons"), ("a, " + "x" * 201, "200 characters")],
    ids=["semicolons", "name too long"],
)
def test_invalid_classes_input_preserves_results(
    page, zero_shot_server, classes_text, expected_message
):
    page.goto(zero_shot_server.url)
    page.fill("#classes", "cat, dog")
    pages.upload_files(page, pages.create_image_files(6))
    pages.wait_until_done(page, "6 classified")
    original_csv = pages.download_csv(page)
    page.fill("#classes", classes_text)
    page.keyboard.press("Enter")
    expect(page.locator("#classes-error")).to_contain_text(expected_message)
    pages.wait_until_done(page, "6 classified")
    assert pages.download_csv(page) == original_csv


def test_results_identify_their_class_list(page, zero_shot_server):
    classes_by_path = {"a.png": "cat, dog", "b.png": "cat, owl"}
    page.goto(zero_shot_server.url)
    for image_count, (path, classes) in enumerate(classes_by_path.items(), 1):
        page.fill("#classes", classes)
        pages.upload_files(page, {path: IMAGE})
        pages.wait_until_done(page, f"{image_count} classified")
    expect(page.locator(".model-tag")).to_have_text(["list 1: cat, dog", "list 2: cat, owl"])
    assert download_classes_by_path(page) == classes_by_path
