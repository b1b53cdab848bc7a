"""`train` with a Mixer: training from scratch, resuming, fine-tuning and invalid flags."""

import json
import re
import subprocess

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional

from app.datasets.layouts import load_evaluation_split
from app.training.mixer.augment import apply_cutmix
from app.training.mixer.dataset import load_dataset
from app.training.mixer.muon import orthogonalize_matrix
from app.training.mixer.priors import ConvolutionPrior
from models.preprocessing import Preprocessing
from testkit import oracles
from testkit.images import CAT_PATH, write_color_dataset
from testkit.servers import MIXSERVE_COMMAND, REPO_ROOT, start_server

TINY_MIXER_FLAGS = ["--width", "16", "--depth", "1"]


@pytest.fixture(scope="module")
def dataset_directory(tmp_path_factory):
    """A larger data set than the shared fixture's, with a corrupt image and a hidden file."""
    directory = tmp_path_factory.mktemp("classes") / "data"
    write_color_dataset(directory, images_per_class=60)
    (directory / "red" / "corrupt.png").write_bytes(b"\x89PNG\r\n\x1a\n")
    (directory / ".DS_Store").touch()
    return directory


def parse_validation_accuracy(stdout):
    return float(re.search(r"Validation top-1: ([\d.]+)%", stdout)[1]) / 100


@pytest.mark.slow
def test_killed_run_resumes_to_the_same_weights_and_serves(dataset_directory, command, tmp_path):
    output_directory = tmp_path / "model"
    arguments = ["train", str(dataset_directory), *TINY_MIXER_FLAGS, "--epochs", "30"]
    with subprocess.Popen(
        [*MIXSERVE_COMMAND, *arguments, "--out", output_directory], stderr=subprocess.PIPE
    ) as process:
        next(line for line in process.stderr if b"Epoch 2/" in line)
        process.kill()
    assert not (output_directory / "config.json").exists()
    _, _, stderr = command(*arguments, "--out", output_directory)
    assert "--resume" in stderr
    _, _, stderr = command(*arguments, "--out", output_directory, "--resume", "--seed", 1)
    assert "different options" in stderr

    status, stdout, stderr = command(*arguments, "--out", output_directory, "--resume")
    assert status == 0
    assert "Resuming after epoch" in stderr
    assert "corrupt.png" in stderr
    file_names = sorted(path.name for path in output_directory.iterdir())
    assert file_names == ["config.json", "model.safetensors", "training.safetensors"]
    uninterrupted_directory = tmp_path / "uninterrupted"
    command(*arguments, "--out", uninterrupted_directory)
    torch.testing.assert_close(
        load_file(output_directory / "model.safetensors"),
        load_file(uninterrupted_directory / "model.safetensors"),
    )

    split = load_evaluation_split(dataset_directory)
    dataset = load_dataset(
        (split, None), list(split.classes), Preprocessing(size=16), tmp_path, seed=0
    )
    validation_paths = [dataset.paths[index] for index in dataset.validation_indices]
    with start_server("--model", output_directory) as server:
        results = [server.predict_image(path.read_bytes()) for path in validation_paths]
    is_correct = [
        result["predictions"][0]["label"] == path.parent.name
        for result, path in zip(results, validation_paths, strict=True)
    ]
    assert np.mean(is_correct) == pytest.approx(parse_validation_accuracy(stdout), abs=1e-4)
    assert np.mean(is_correct) > 0.7
    expected = oracles.compute_timm_probabilities(
        oracles.load_timm_model(output_directory), validation_paths[0].read_bytes()
    )
    np.testing.assert_allclose(oracles.get_probabilities(results[0]), expected, atol=1e-3)


def test_replacing_a_model_requires_overwrite(dataset_directory, command, tmp_path):
    (tmp_path / "model.safetensors").write_text("user data")
    (tmp_path / "notes.txt").write_text("user data")
    arguments = ["train", dataset_directory, *TINY_MIXER_FLAGS, "--epochs", 1, "--out", tmp_path]
    for flags in ([], ["--resume"]):
        _, _, stderr = command(*arguments, *flags)
        assert "--overwrite" in stderr
    assert (tmp_path / "model.safetensors").read_text() == "user data"
    status, _, _ = command(*arguments, "--overwrite")
    assert status == 0
    assert (tmp_path / "notes.txt").read_text() == "user data"


@pytest.mark.parametrize("is_head_only", [True, False])
def test_bundled_mixer_is_fine_tuned_to_new_classes(
    dataset_directory, command, tmp_path, is_head_only
):
    flags = ["--head-only"] if is_head_only else ["--epochs", 2]
    status, stdout, _ = command(
        "train", dataset_directory, "--out", tmp_path, "--from", "mixer-cifar10", *flags
    )
    assert status == 0
    assert parse_validation_accuracy(stdout) > 0.7
    config = json.loads((tmp_path / "config.json").read_text())
    assert config["label_names"] == ["blue", "green", "red"]
    trained_state = load_file(tmp_path / "model.safetensors")
    base_state = load_file(REPO_ROOT / "weights" / "model.safetensors")
    assert trained_state["head.weight"].shape[0] == 3
    if is_head_only:
        backbone_keys = [key for key in base_state if not key.startswith("head")]
        assert all(torch.equal(trained_state[key], base_state[key]) for key in backbone_keys)


def test_invalid_arguments_are_rejected_with_their_cause(
    dataset_directory, command, small_vit, tmp_path
):
    invalid_flags = [
        (["--from", small_vit, "--epochs", 3], "cannot apply to a linear probe on small-vit"),
        (["--head-only", "--from", "scratch"], "--from"),
        (["--from", "mixer-cifar10", "--width", 8], "dimensions"),
        (["--image-size", 30, "--patch-size", 4], "30 is not divisible by the patch size 4"),
        (["--epochs", 3], "--epochs cannot apply"),
        (["--no-flip"], "--flip cannot apply"),
        (["--dropout", 0.1], "--dropout require --from scratch"),
        (["--from", "scratch", "--classes", "a,b"], "has no text encoder"),
        (["--from", "scratch", "--suspects", tmp_path / "s.csv"], "requires a linear probe"),
        (["--label-column", "kind"], "--label-column applies only to a label table"),
    ]
    for flags, expected_message in invalid_flags:
        status, _, stderr = command("train", dataset_directory, *flags, "--out", tmp_path)
        assert status == 2
        assert expected_message in stderr
    status, _, stderr = command("train", dataset_directory / "red", "--out", tmp_path)
    assert status == 2
    assert "no subdirectory" in stderr


def test_format_version_1_gives_the_recorded_predictions(command):
    directory = REPO_ROOT / "tests" / "fixtures" / "format-1"
    _, stdout, _ = command("predict", CAT_PATH, "--model", directory, "--format", "jsonl")
    expected = json.loads((directory / "expected.json").read_text())
    predictions = json.loads(stdout)["predictions"]
    actual = {prediction["label"]: prediction["probability"] for prediction in predictions}
    assert actual == pytest.approx(expected, abs=1e-3)


def test_convolution_prior_matches_conv2d():
    kernels = torch.randn(2, 9)
    patches = torch.randn(1, 1, 5, 5)
    expected = functional.conv2d(patches, kernels.view(2, 1, 3, 3), padding=1)
    actual = ConvolutionPrior(5, is_output_layer=False)(kernels) @ patches.flatten()
    torch.testing.assert_close(actual, expected.flatten())


def test_orthogonalize_matrix_moves_singular_values_toward_one():
    torch.manual_seed(0)
    matrix = torch.randn(48, 16) * torch.logspace(0, 1, 16)
    singular_values = torch.linalg.svdvals(orthogonalize_matrix(matrix))
    assert 0.6 < singular_values.min() < singular_values.max() < 1.3


def test_cutmix_weights_targets_by_area():
    targets = torch.arange(64) % 2
    pixels = targets.float().view(-1, 1, 1, 1).expand(-1, 16, 16, 3)
    mixed_pixels, soft_targets = apply_cutmix(pixels, functional.one_hot(targets).float(), 1.0)
    assert not torch.equal(mixed_pixels, pixels)
    torch.testing.assert_close(mixed_pixels.mean(dim=(1, 2, 3)), soft_targets[:, 1])


@pytest.mark.gpu
def test_mixer_trains_on_a_gpu(dataset_directory, command, tmp_path):
    flags = [*TINY_MIXER_FLAGS, "--epochs", 30, "--out", tmp_path, "--device", "cuda"]
    status, stdout, _ = command("train", dataset_directory, *flags)
    assert status == 0
    assert parse_validation_accuracy(stdout) > 0.7
