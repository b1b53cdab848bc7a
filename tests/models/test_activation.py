"""Compare multi-label, single-logit and regression checkpoints with transformers' pipeline."""

import json

import numpy as np
import pytest
from transformers import pipeline

from app.pipeline.postprocessing import get_top_k_indices
from models.activation import apply_activation
from testkit.images import CAT_PATH, write_color_dataset
from testkit.oracles import save_small_vit
from testkit.servers import start_server


def get_scores_by_label(result):
    return {prediction["label"]: prediction["probability"] for prediction in result["predictions"]}


def compute_pipeline_scores(model_directory, **options):
    classifier = pipeline("image-classification", str(model_directory), device="cpu")
    predictions = classifier(str(CAT_PATH), **options)
    scores = {prediction["label"]: prediction["score"] for prediction in predictions}
    return pytest.approx(scores, abs=5e-3)


@pytest.mark.parametrize(
    ("config", "flags", "pipeline_options"),
    [
        ({"num_labels": 3, "problem_type": "multi_label_classification"}, [], {}),
        ({"num_labels": 1}, [], {}),
        ({"num_labels": 1, "problem_type": "regression"}, [], {}),
        ({"num_labels": 3}, ["--activation", "sigmoid"], {"function_to_apply": "sigmoid"}),
    ],
)
def test_predict_matches_transformers_pipeline(config, flags, pipeline_options, command, tmp_path):
    save_small_vit(tmp_path, **config)
    _, stdout, _ = command("predict", CAT_PATH, "--model", tmp_path, "--format", "jsonl", *flags)
    expected = compute_pipeline_scores(tmp_path, **pipeline_options)
    assert get_scores_by_label(json.loads(stdout)) == expected


@pytest.mark.slow
def test_every_route_returns_sigmoid_scores_for_multi_label_model(shared_data):
    model_directory = shared_data / "reports" / "vit_multi_label"
    image = CAT_PATH.read_bytes()
    expected = compute_pipeline_scores(model_directory)
    with start_server("--model", model_directory) as server:
        assert server.get("/model-info").json()["activation"] == "sigmoid"
        assert get_scores_by_label(server.predict_image(image)) == expected
        batch = server.post("/predict/batch", content=image).json()
        assert get_scores_by_label(batch["results"][0]) == expected
        assert server.post("/predictions/any", content=image).json() == expected
        hf_predictions = server.post("/hf", content=image).json()
        assert {entry["label"]: entry["score"] for entry in hf_predictions} == expected


def test_regression_output_is_not_treated_as_probability(command, tmp_path):
    model = save_small_vit(tmp_path / "model", num_labels=1, problem_type="regression")
    _, stdout, _ = command("predict", CAT_PATH, "--model", model)
    assert "LABEL_0" in stdout
    assert "%" not in stdout
    dataset = write_color_dataset(tmp_path / "data", 1)
    _, _, stderr = command("evaluate", dataset, "--model", model)
    assert "accuracy is undefined" in stderr
    _, _, stderr = command("predict", CAT_PATH, "--model", model, "--activation", "softmax")
    assert "softmax of a single output is always 1" in stderr


def test_saturated_scores_are_ranked_by_logit():
    logits = np.float32([-300, 40, -200, 400, 40])
    assert apply_activation(logits, "sigmoid").tolist() == [0, 1, 0, 1, 1]
    assert get_top_k_indices(logits, 9) == [3, 1, 4, 2, 0]
    assert get_top_k_indices(logits, 2) == [3, 1]
