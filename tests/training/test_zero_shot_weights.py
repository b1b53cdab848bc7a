"""Linear probes that combine labelled images with the zero-shot weights of the class names."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file
from torch.nn import functional

from app.training.linear_probe import fit_linear_probe
from testkit import oracles
from testkit.images import create_image

CLASS_COUNT = 4
EMBEDDING_WIDTH = 64
# The zero-shot weights that match the embeddings from `sample_embeddings`.
CORRECT_WEIGHTS = 40 * torch.eye(EMBEDDING_WIDTH)[:CLASS_COUNT]


def sample_embeddings(images_per_class, seed, class_count=CLASS_COUNT):
    """Simulate a vision-language model: each class lies along the axis of its text embedding."""
    targets = np.repeat(np.arange(class_count), images_per_class)
    generator = torch.Generator().manual_seed(seed)
    noise = torch.randn(len(targets), EMBEDDING_WIDTH, generator=generator)
    return functional.normalize(torch.eye(EMBEDDING_WIDTH)[targets] + 0.4 * noise), targets


def compute_class_accuracies(zero_shot_weights, trained_class_count=CLASS_COUNT):
    """Fit a probe to 6 images per trained class, and return its test accuracy for every class."""
    embeddings, targets = sample_embeddings(6, seed=0, class_count=trained_class_count)
    groups = np.arange(len(targets))
    probe = fit_linear_probe(embeddings, targets, groups, CLASS_COUNT, 0, zero_shot_weights)
    test_embeddings, test_targets = sample_embeddings(500, seed=1)
    is_correct = probe.compute_logits(test_embeddings).argmax(1).numpy() == test_targets
    return is_correct.reshape(CLASS_COUNT, -1).mean(1)


def test_correct_zero_shot_weights_raise_accuracy_and_incorrect_ones_do_not_change_it():
    baseline_accuracy = compute_class_accuracies(None).mean()
    assert compute_class_accuracies(CORRECT_WEIGHTS).mean() > baseline_accuracy + 0.05
    permuted_weights = CORRECT_WEIGHTS.roll(1, 0)
    assert compute_class_accuracies(permuted_weights).mean() == pytest.approx(baseline_accuracy)
    unrelated_weights = CORRECT_WEIGHTS.roll(10, 1)
    assert compute_class_accuracies(unrelated_weights).mean() == pytest.approx(baseline_accuracy)


def test_class_without_training_images_is_still_predicted():
    accuracies = compute_class_accuracies(CORRECT_WEIGHTS, trained_class_count=CLASS_COUNT - 1)
    assert accuracies.min() > 0.7


def test_class_without_training_images_is_logged_and_saved(
    run_train, dataset_directory, small_siglip, model_directory
):
    _, stderr = run_train(dataset_directory, "--from", small_siglip, "--classes", "glass")
    assert "Zero-shot only, with no training image to evaluate them on: glass" in stderr
    assert "glass" in oracles.read_config(model_directory)["id2label"].values()


def test_model_directory_is_self_contained_and_loads_in_transformers(
    run_train, run_predict, dataset_directory, small_siglip, model_directory, tmp_path
):
    run_train(dataset_directory, "--from", small_siglip)
    image_path = tmp_path / "wide.png"
    create_image(200, 50).save(image_path)
    state_dict = load_file(model_directory / "model.safetensors")
    assert not [name for name in state_dict if "text" in name]

    processor = transformers.AutoImageProcessor.from_pretrained(model_directory, backend="pil")
    image_encoder = transformers.AutoModel.from_pretrained(model_directory).requires_grad_(False)
    inputs = processor(Image.open(image_path), return_tensors="pt")
    embeddings = functional.normalize(image_encoder(**inputs).pooler_output)
    logits = embeddings @ state_dict["classifier.weight"].T + state_dict["classifier.bias"]
    probabilities = oracles.get_probabilities(run_predict(image_path))
    np.testing.assert_allclose(probabilities, logits.softmax(1)[0], atol=2e-3)

    run_train(dataset_directory, "--from", model_directory, "--overwrite")
    retrained_probabilities = oracles.get_probabilities(run_predict(image_path))
    np.testing.assert_allclose(retrained_probabilities, probabilities, atol=2e-3)


def test_linear_probe_disables_center_crop_by_default(
    run_train, run_predict, dataset_directory, tmp_path
):
    image_path = tmp_path / "wide.png"
    create_image(200, 50).save(image_path)
    run_train(dataset_directory)
    assert run_predict(image_path, "--include", "heatmap")["heatmap"]["box"] == [0, 0, 200, 50]
    run_train(dataset_directory, "--overwrite", "--crop-mode", "center")
    assert run_predict(image_path, "--include", "heatmap")["heatmap"]["box"] == [75, 0, 125, 50]
