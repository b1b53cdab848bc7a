"""`train` with a linear probe: the model directory, the metrics and OOD detection."""

import json
import re
import shutil
import subprocess
import time
from io import BytesIO

import numpy as np
import pytest
import timm
import torch
import torchvision
from PIL import Image
from safetensors.torch import load_file

from app.datasets.duplicates import create_thumbnail, group_near_duplicates
from app.training import backbones, ood
from app.training.lda import LinearDiscriminantAnalysis
from app.training.linear_probe import fit_linear_probe
from models.ood import OodDetector, normalize_embeddings
from testkit import oracles
from testkit.images import CAT_PATH, create_image, encode_image, write_color_dataset
from testkit.servers import MIXSERVE_COMMAND, REPO_ROOT, run_cli, start_server

FORMAT_2_DIRECTORY = REPO_ROOT / "tests" / "fixtures" / "format-2"


def parse_scored_image_count(stdout):
    return int(re.search(r"on ([\d,]+) (validation )?images", stdout)[1])


def sample_clusters(class_sizes, noise_std, seed=0, width=16):
    """Return (embeddings, targets), with one Gaussian cluster on a separate axis for each class."""
    generator = np.random.default_rng(seed)
    targets = np.repeat(np.arange(len(class_sizes)), class_sizes)
    noise = noise_std * generator.standard_normal((len(targets), width))
    return torch.from_numpy(np.eye(width)[targets] + noise).float(), targets


def test_default_training_writes_a_probe_that_loads_in_transformers(
    run_train, run_predict, dataset_directory, model_directory, tmp_path
):
    labels_path = tmp_path / "labels.txt"
    labels_path.write_text("sky\ngrass\nrose")
    stdout, _ = run_train(dataset_directory, "--labels", labels_path)
    assert re.search(r"95% interval .* on 36 images, by cross-validation", stdout)
    image_path = dataset_directory / "red" / "0.png"
    result = run_predict(image_path)
    expected = oracles.build_library_classifier(str(model_directory))(image_path.read_bytes())
    np.testing.assert_allclose(oracles.get_probabilities(result), expected, atol=2e-3)
    assert result["predictions"][0]["label"] == "rose"
    assert oracles.read_config(model_directory)["mixserve_format"] == 4


@pytest.mark.parametrize(
    "architecture", ["test_resnet", "test_vit", "deit_tiny_distilled_patch16_224"]
)
def test_probe_on_timm_backbone_loads_in_timm(
    architecture, run_train, run_predict, dataset_directory, model_directory, tmp_path
):
    torch.manual_seed(0)
    overrides = {"depth": 1} if "deit" in architecture else {}
    class_count = 0 if architecture == "test_vit" else 5
    backbone = timm.create_model(architecture, num_classes=class_count, **overrides)
    run_train(dataset_directory, "--from", oracles.save_timm_model(backbone, tmp_path / "base"))
    model = timm.create_model(f"local-dir:{model_directory}", pretrained=True).eval()
    image_path = dataset_directory / "green" / "0.png"
    expected = oracles.compute_timm_probabilities(model, image_path.read_bytes())
    actual = oracles.get_probabilities(run_predict(image_path))
    np.testing.assert_allclose(actual, expected, atol=2e-3)
    assert expected.argmax() == 1


def test_probe_on_torchvision_backbone_loads_in_torchvision(
    run_train, run_predict, dataset_directory, model_directory, tmp_path
):
    backbone_path = tmp_path / "base.pth"
    torch.save(torchvision.models.resnet18().state_dict(), backbone_path)
    flags = ["--from", backbone_path, "--architecture", "torchvision:resnet18", "--image-size", 32]
    run_train(dataset_directory, *flags)
    assert run_predict(dataset_directory / "blue" / "0.png")["predictions"][0]["label"] == "blue"
    state_dict = load_file(model_directory / "model.safetensors")
    assert not torchvision.models.resnet18(num_classes=3).load_state_dict(state_dict).missing_keys


@pytest.mark.slow
def test_server_predict_and_evaluate_report_ood_detection(
    run_train, dataset_directory, model_directory, command, tmp_path
):
    run_train(dataset_directory)
    training_image = (dataset_directory / "red" / "0.png").read_bytes()
    ood_directory = tmp_path / "ood"
    ood_directory.mkdir()
    Image.new("RGB", (32, 32), "white").save(ood_directory / "white.png")
    offline_env = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "empty")}
    with start_server("--model", model_directory, env=offline_env) as server:
        files = [("files", training_image), ("files", (ood_directory / "white.png").read_bytes())]
        inlier, outlier = server.post("/predict/batch", files=files).json()["results"]
        assert server.predict_image(training_image)["familiarity"] == pytest.approx(1, abs=1e-3)
        threshold = server.get("/model-info").json()["familiarity_threshold"]
    assert inlier["familiar"] is True
    assert outlier["familiar"] is False
    assert outlier["familiarity"] < threshold < inlier["familiarity"]

    predict_arguments = ["predict", ood_directory, "--model", model_directory]
    assert "unfamiliar" in command(*predict_arguments)[1]
    csv_lines = command(*predict_arguments, "--format", "csv")[1].splitlines()
    assert csv_lines[0].endswith(",familiar,familiarity")
    assert ",false," in csv_lines[1]
    flags = ["--model", model_directory, "--unrelated", ood_directory, "--include-training"]
    assert "Rejected: 100.0" in command("evaluate", dataset_directory, *flags)[1]


def test_minimum_dataset_is_two_classes_of_two_images(
    run_train, run_predict, tmp_path, monkeypatch
):
    directory = write_color_dataset(tmp_path / "data", images_per_class=2)
    shutil.rmtree(directory / "blue")
    stdout, _ = run_train(directory)
    assert parse_scored_image_count(stdout) == 4
    assert run_predict(directory / "red" / "0.png")["predictions"][0]["probability"] < 0.99

    (directory / "red" / "1.png").unlink()
    monkeypatch.setattr(
        "app.training.run.embed_dataset",
        lambda *_: pytest.fail("embed_dataset ran before the class sizes were checked"),
    )
    _, stderr = run_train(directory, "--overwrite", status=2)
    assert "needs at least 2" in stderr


def test_progress_is_logged_when_stderr_is_redirected(run_train, dataset_directory, monkeypatch):
    def create_thumbnail_slowly(crop):
        time.sleep(0.02)
        return create_thumbnail(crop)

    monkeypatch.setattr("app.telemetry.progress.HEARTBEAT_SECONDS", 0.1)
    monkeypatch.setattr("app.training.embeddings.create_thumbnail", create_thumbnail_slowly)
    # A unique --mean causes a miss in the embedding cache, which all tests share.
    _, stderr = run_train(dataset_directory, "--mean", 0.123)
    pattern = r"^Embedding: [1-9]\d* of 36 images \(00:\d\d elapsed\)$"
    assert re.search(pattern, stderr, re.MULTILINE)


def test_help_lists_image_size_in_the_preprocessing_section():
    sections = run_cli("train", "--help").stdout.split("\n\n")
    [section] = [text for text in sections if "\n  --image-size" in text]
    assert section.startswith("device, preprocessing")


def test_duplicates_are_logged_and_scored_once(run_train, dataset_directory, tmp_path):
    training_directory = shutil.copytree(dataset_directory, tmp_path / "data" / "train")
    red_directory = training_directory / "red"
    shutil.copy(red_directory / "0.png", red_directory / "duplicate.png")
    shutil.copy(red_directory / "1.png", training_directory / "blue" / "mislabeled.png")
    stdout, stderr = run_train(training_directory)
    assert parse_scored_image_count(stdout) == 37
    assert "2 images are near-duplicates" in stderr
    assert re.search(r"Conflicting labels: 1 .*\n.*mislabeled.png = .*1.png", stderr)

    validation_directory = tmp_path / "data" / "val"
    write_color_dataset(validation_directory, images_per_class=10, seed=1)
    shutil.copy(
        training_directory / "green" / "0.png", validation_directory / "green" / "leaked.png"
    )
    stdout, stderr = run_train(tmp_path / "data", "--overwrite")
    assert "near-duplicates of training images: 1 " in stderr
    assert parse_scored_image_count(stdout) == 30


def test_reencoded_image_is_a_near_duplicate_and_edited_image_is_not():
    original = Image.open(CAT_PATH)
    reencoded = Image.open(BytesIO(encode_image(original.resize((300, 200)), "JPEG", quality=70)))
    edited = original.copy()
    edited.paste("black", (100, 100, 125, 125))
    crops = [image.resize((224, 224)) for image in (original, create_image(), reencoded, edited)]
    thumbnails = np.stack([create_thumbnail(np.asarray(crop)) for crop in crops])
    groups = group_near_duplicates([CAT_PATH] * 4, thumbnails, np.zeros(4, int))
    assert groups.tolist() == [0, 1, 0, 3]


def test_duplicates_do_not_inflate_cross_validation_accuracy():
    noise = torch.randn(40, 64, generator=torch.Generator().manual_seed(0)).repeat(5, 1)
    groups = np.tile(np.arange(40), 5)
    targets = groups % 2
    probe = fit_linear_probe(noise, targets, groups, 2, seed=0)
    assert (probe.out_of_fold_logits.argmax(1).numpy() == targets).mean() < 0.75


def test_probe_learns_a_minority_class():
    embeddings, targets = sample_clusters([1000, 10], 0.35)
    probe = fit_linear_probe(embeddings, targets, np.arange(len(targets)), 2, seed=0)
    test_embeddings, test_targets = sample_clusters([500, 500], 0.35, seed=1)
    is_correct = (test_embeddings @ probe.weight.T + probe.bias).argmax(1).numpy() == test_targets
    assert is_correct[:500].mean() > 0.8
    assert is_correct[500:].mean() > 0.8


def test_probabilities_are_calibrated():
    embeddings, targets = sample_clusters([60] * 4, 0.6)
    probe = fit_linear_probe(embeddings, targets, np.arange(len(targets)), 4, seed=0)
    test_embeddings, test_targets = sample_clusters([2000] * 4, 0.6, seed=1)
    confidences, predictions = (test_embeddings @ probe.weight.T + probe.bias).softmax(1).max(1)
    accuracy = (predictions.numpy() == test_targets).mean()
    assert float(confidences.mean()) == pytest.approx(accuracy, abs=0.05)


def test_lda_finds_the_bayes_optimal_boundary_between_gaussian_classes():
    generator = torch.Generator().manual_seed(0)
    mixing_matrix = torch.randn(4, 4, generator=generator)
    targets = np.arange(40_000) % 2
    embeddings = torch.randn(40_000, 4, generator=generator) @ mixing_matrix + torch.eye(4)[targets]
    lda = LinearDiscriminantAnalysis(embeddings, targets, np.arange(40_000), torch.zeros(2, 4))
    empty_fold = targets[:0]
    weight, _ = lda.to_weight_and_bias(lda.fit_folds([empty_fold], 0, penalty=0)[0], 0)
    covariance = mixing_matrix.T @ mixing_matrix
    expected_direction = torch.linalg.solve(covariance, torch.tensor([-1.0, 1, 0, 0]))
    assert torch.cosine_similarity(weight[1] - weight[0], expected_direction, 0) > 0.999


def test_few_shot_probe_discounts_shared_within_class_variance():
    def sample_with_nuisance_factor(images_per_class, seed):
        embeddings, targets = sample_clusters([images_per_class] * 4, 0.15, seed, width=64)
        # A nuisance factor, such as illumination, shifts every embedding along one direction
        # that is not orthogonal to the class means.
        factor = torch.randn(len(embeddings), 1, generator=torch.Generator().manual_seed(seed))
        return embeddings + factor * torch.tensor([2.0, -2, 1, -1, *[0.5] * 60]), targets

    embeddings, targets = sample_with_nuisance_factor(8, seed=0)
    probe = fit_linear_probe(embeddings, targets, np.arange(32), 4, seed=0)
    test_embeddings, test_targets = sample_with_nuisance_factor(500, seed=1)
    assert (probe.compute_logits(test_embeddings).argmax(1).numpy() == test_targets).mean() > 0.9


def test_ood_references_are_bounded_and_include_a_minority_class():
    embeddings, targets = sample_clusters([99_990, 10], 0.05)
    detector, _ = ood.fit_ood_detector(embeddings, targets, np.arange(len(targets)), seed=0)
    assert len(detector.reference_embeddings) == ood.MAX_REFERENCES
    assert (detector.reference_embeddings.argmax(1) == 1).sum() == 10
    test_embeddings, _ = sample_clusters([300], 0.05, seed=1)
    is_inlier = [
        detector.compute_similarity(embedding) >= detector.threshold
        for embedding in test_embeddings.numpy()
    ]
    assert 0.9 < np.mean(is_inlier) < 1


def test_centered_ood_detector_rejects_a_distant_outlier_in_an_inlier_direction():
    embeddings, targets = sample_clusters([30, 30], 0.3)
    embeddings[:, -1] += 4
    detector, reference_indices = ood.fit_ood_detector(
        embeddings, targets, np.arange(60), 0, is_centered=True
    )
    detector = OodDetector.from_bytes(detector.to_bytes())
    inlier = embeddings[0].numpy()
    # From the center, `outlier` has nearly the same direction as `inlier`, but is far more distant.
    outlier = normalize_embeddings(inlier, detector.center)
    assert detector.compute_similarities(outlier).max() > detector.threshold
    assert detector.compute_similarity(inlier) == pytest.approx(1, abs=1e-2)
    assert detector.compute_similarity(outlier) < detector.threshold
    queries = torch.from_numpy(np.stack([inlier, outlier]))
    query_groups = np.array([-1, -1])
    mask = ood.compute_in_distribution_mask(detector, reference_indices, queries, query_groups)
    assert mask.tolist() == [True, False]


@pytest.mark.slow
def test_sigkill_during_training_preserves_the_existing_model(model_directory, tmp_path):
    directory = write_color_dataset(tmp_path / "data", images_per_class=600)
    shutil.copytree(FORMAT_2_DIRECTORY, model_directory)
    flags = ["--out", model_directory, "--from", "mixer-cifar10", "--head-only", "--overwrite"]
    with subprocess.Popen(
        [*MIXSERVE_COMMAND, "train", directory, *flags], stderr=subprocess.PIPE
    ) as process:
        next(line for line in process.stderr if b"Training a linear probe on" in line)
        process.kill()
    for path in FORMAT_2_DIRECTORY.iterdir():
        assert (model_directory / path.name).read_bytes() == path.read_bytes()


def test_unavailable_default_backbone_fails_without_a_fallback(
    run_train, dataset_directory, model_directory, monkeypatch
):
    monkeypatch.setattr(backbones, "DEFAULT_BACKBONE", "./not/here")
    _, stderr = run_train(dataset_directory, status=2)
    assert "add --from scratch" in stderr
    assert not model_directory.exists()


@pytest.mark.parametrize("version", [2, 3, 4])
def test_stored_format_version_gives_the_recorded_predictions(run_predict, version):
    directory = FORMAT_2_DIRECTORY.with_name(f"format-{version}")
    result = run_predict(CAT_PATH, model=directory)
    expected = json.loads((directory / "expected.json").read_text())
    probabilities = {
        prediction["label"]: prediction["probability"] for prediction in result["predictions"]
    }
    assert probabilities == pytest.approx(expected["probabilities"], abs=3e-3)
    assert result["familiarity"] == pytest.approx(expected["familiarity"], abs=3e-3)
    assert result["familiar"] == expected["familiar"]
    assert result.get("accepted") == expected.get("accepted")
