"""Heatmaps of transformer models: their mean, and the correspondence of cells to patch tokens."""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

from testkit.images import CAT_PATH, create_image, write_color_dataset

IMAGE = create_image()


@pytest.fixture
def image_path(tmp_path):
    path = tmp_path / "image.png"
    IMAGE.save(path)
    return path


@pytest.fixture
def predict_heatmap(command):
    def predict_heatmap(model, *flags, image_path=CAT_PATH):
        flags = ["--model", model, "--format", "jsonl", "--include", "heatmap", *flags]
        status, stdout, stderr = command("predict", image_path, *flags)
        assert status == 0, stderr
        return json.loads(stdout)["heatmap"]

    return predict_heatmap


@pytest.fixture
def train_linear_probe(command, tmp_path):
    def train_linear_probe(backbone):
        dataset = write_color_dataset(tmp_path / "data", images_per_class=4)
        output_directory = tmp_path / "model"
        status, _, stderr = command("train", dataset, "--from", backbone, "--out", output_directory)
        assert status == 0, stderr
        return output_directory

    return train_linear_probe


def preprocess_image(model, image):
    processor = transformers.AutoImageProcessor.from_pretrained(model, backend="pil")
    return processor(image, return_tensors="pt")


@torch.no_grad()
def test_dinov2_heatmap_mean_equals_logit(
    predict_heatmap, train_linear_probe, small_dinov2, image_path
):
    model = train_linear_probe(small_dinov2)
    heatmap = predict_heatmap(model, image_path=image_path)
    network = transformers.AutoModelForImageClassification.from_pretrained(model)
    logit = network(**preprocess_image(model, IMAGE)).logits[0, heatmap["index"]]
    assert heatmap["exact"] is True
    assert np.shape(heatmap["values"]) == (4, 4)
    assert np.mean(heatmap["values"]) == pytest.approx(float(logit), abs=1e-3)


def test_contrast_is_gradient_times_input_for_log_odds(
    predict_heatmap, train_linear_probe, small_dinov2, image_path
):
    model = train_linear_probe(small_dinov2)
    heatmap = predict_heatmap(model, image_path=image_path)
    network = transformers.AutoModelForImageClassification.from_pretrained(model)
    tokens = network.dinov2(**preprocess_image(model, IMAGE)).last_hidden_state[0]
    logits = network.classifier(torch.cat([tokens[0], tokens[1:].mean(0)]))
    log_odds = logits.double().softmax(0)[heatmap["index"]].logit()
    [gradient] = torch.autograd.grad(log_odds, tokens)
    expected = 16 * (gradient * tokens).sum(1)[1:].detach().view(4, 4).numpy()
    actual = np.array(heatmap["contrast"])
    assert np.ptp(expected) > 0.1
    np.testing.assert_allclose(actual - actual.mean(), expected - expected.mean(), atol=1e-2)


def test_vit_heatmap_is_inexact_and_has_no_contrast(predict_heatmap, small_vit):
    heatmap = predict_heatmap(small_vit)
    assert "contrast" not in heatmap
    assert heatmap["exact"] is False
    assert np.shape(heatmap["values"]) == (8, 8)


def test_siglip_heatmap_pools_each_token_separately(
    predict_heatmap, train_linear_probe, small_siglip, image_path
):
    model = train_linear_probe(small_siglip)
    heatmap = predict_heatmap(model, image_path=image_path)
    encoder = transformers.AutoModel.from_pretrained(model).requires_grad_(False)
    state_dict = load_file(model / "model.safetensors")
    tokens = encoder(**preprocess_image(model, IMAGE)).last_hidden_state[0]
    token_embeddings = torch.nn.functional.normalize(encoder.head(tokens[:, None]))
    logits = token_embeddings @ state_dict["classifier.weight"].T + state_dict["classifier.bias"]
    expected = logits.softmax(1)[:, heatmap["index"]]
    assert heatmap["exact"] is False
    np.testing.assert_allclose(heatmap["values"], expected.view(4, 4), atol=1e-2)
    assert predict_heatmap(small_siglip, "--classes", "cat,dog")["exact"] is False
