"""Compare zero-shot classification by vision-language models with transformers."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

from models.text_encoder import TextEncoder
from testkit.backbones import build_zero_shot_scorer, save_small_vision_language_model
from testkit.images import CAT_PATH, create_image, encode_image
from testkit.loading import compute_scores
from testkit.oracles import get_probabilities

CLASSES = ("glass", "paper", "Wet_cardboard")
PROMPTS = ["a photo of glass", "a photo of paper", "a photo of wet cardboard"]
IMAGES = [create_image(seed=seed) for seed in range(3)]


@pytest.mark.parametrize("family", ["Siglip", "CLIP"])
@pytest.mark.parametrize("activation", [None, "sigmoid"])
def test_scores_match_transformers(family, activation, tmp_path):
    directory = save_small_vision_language_model(tmp_path, family)
    actual, metadata = compute_scores(IMAGES, directory, classes=CLASSES, activation=activation)
    compute_logits = build_zero_shot_scorer(directory, PROMPTS)
    logits = torch.stack([compute_logits(encode_image(image)) for image in IMAGES])
    expected = logits.sigmoid() if activation else logits.softmax(1)
    assert float(expected.std(1).min()) > 0.002
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    assert metadata.labels.names == CLASSES


def test_prompt_changes_scores_and_model_version(small_siglip):
    classes = ("cat", "dog")
    _, default_metadata = compute_scores(IMAGES, small_siglip, classes=classes)
    actual, metadata = compute_scores(IMAGES, small_siglip, classes=classes, prompt="{} picture")
    compute_logits = build_zero_shot_scorer(small_siglip, ["cat picture", "dog picture"])
    expected = compute_logits(encode_image(IMAGES[0])).softmax(0)
    np.testing.assert_allclose(actual[0], expected, atol=1e-4)
    assert metadata.version != default_metadata.version


def test_warm_start_skips_text_encoder(small_siglip, command, monkeypatch, tmp_path):
    label_file = tmp_path / "classes.txt"
    label_file.write_text("cat\nrose")
    arguments = ["predict", CAT_PATH, "--model", small_siglip, "--format", "jsonl"]
    _, cold_stdout, _ = command(*arguments, "--classes", "cat,rose")
    monkeypatch.delattr(TextEncoder, "encode_prompts")
    _, warm_stdout, _ = command(*arguments, "--labels", label_file)
    assert json.loads(warm_stdout) == json.loads(cold_stdout)


def test_invalid_classes_and_prompts_are_rejected(small_siglip, command):
    for flags, expected_message in (
        (["--model", small_siglip], "needs classes"),
        (["--model", small_siglip, "--classes", "cat,cat"], "--classes"),
        (["--model", small_siglip, "--classes", "cat,dog", "--prompt", "a photo"], "--prompt"),
        (["--model", small_siglip, "--classes", "cat," + "dog " * 20], "shorten the class"),
        (["--classes", "cat,dog"], "--classes"),
    ):
        status, _, stderr = command("predict", CAT_PATH, *flags)
        assert status == 2
        assert expected_message in stderr


def test_large_jpeg_resize_matches_transformers(small_siglip, command, tmp_path):
    image_path = tmp_path / "large.jpg"
    Image.open(CAT_PATH).convert("RGB").resize((2000, 1500)).save(image_path)
    flags = ["--model", small_siglip, "--classes", ",".join(CLASSES), "--format", "jsonl"]
    _, stdout, _ = command("predict", image_path, *flags)
    compute_logits = build_zero_shot_scorer(small_siglip, PROMPTS)
    expected = compute_logits(image_path.read_bytes()).softmax(0)
    np.testing.assert_allclose(get_probabilities(json.loads(stdout)), expected, atol=1e-5)
