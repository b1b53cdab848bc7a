"""`train` with splits and imbalanced classes, and the output directory after a failed run."""

import json
import re
import resource
import shutil
from contextlib import contextmanager

import numpy as np
import pytest
from PIL import Image

from app.training.mixer.loop import Trainer
from testkit.images import write_color_dataset
from testkit.servers import REPO_ROOT

TINY_MIXER_FLAGS = ["--width", 16, "--depth", 1, "--epochs", 2]
BASE_MODEL_DIRECTORY = REPO_ROOT / "tests" / "fixtures" / "format-1"


@pytest.fixture(scope="module")
def dataset_directory(tmp_path_factory):
    return write_color_dataset(tmp_path_factory.mktemp("classes") / "data", images_per_class=6)


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "models" / "out"


@pytest.fixture
def train_mixer(command, dataset_directory, output_directory):
    """A function that trains a tiny Mixer and returns (exit status, stdout, stderr)."""
    arguments = ["train", dataset_directory, "--out", output_directory, *TINY_MIXER_FLAGS]
    return lambda *flags: command(*arguments, *flags)


@pytest.fixture
def interrupt_training(train_mixer, monkeypatch):
    """A function that starts a run and raises `KeyboardInterrupt` in its first epoch."""

    def raise_keyboard_interrupt(*_):
        raise KeyboardInterrupt

    def interrupt_training(*flags):
        with monkeypatch.context() as patch:
            patch.setattr(Trainer, "_train_batch", raise_keyboard_interrupt)
            assert train_mixer(*flags)[0] == 130

    return interrupt_training


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def evaluate_model(command, data_path, model_directory):
    flags = ["--model", model_directory, "--json", "--backend", "torch"]
    _, stdout, _ = command("evaluate", data_path, *flags)
    return json.loads(stdout)


def test_train_and_evaluate_use_consistent_splits_and_labels(command, tmp_path, output_directory):
    for split_name, image_count in (("Train", 6), ("valid", 2), ("test", 3)):
        write_color_dataset(tmp_path / "data" / split_name, image_count, seed=image_count)
    (tmp_path / "labels.txt").write_text("sky\nred\nfire\n")
    flags = ["--out", output_directory, *TINY_MIXER_FLAGS, "--labels", tmp_path / "labels.txt"]
    _, _, stderr = command("train", tmp_path / "data", *flags)
    assert "blue (6), green (6), red (6)" in stderr
    assert "15 images to train on, 3 to select the epoch, 6 to validate" in stderr
    config = json.loads((output_directory / "config.json").read_text())
    assert config["label_names"] == ["blue", "green", "red"]
    assert config["mixserve_format"] == 4
    rows = evaluate_model(command, tmp_path / "data", output_directory)["classes"]
    assert [(row["label"], row["images"]) for row in rows] == [("sky", 3), ("red", 3), ("fire", 3)]


def test_val_flag_selects_the_validation_images(train_mixer, tmp_path):
    validation_directory = write_color_dataset(tmp_path / "validation", 4, seed=1)
    shutil.rmtree(validation_directory / "red")
    _, _, stderr = train_mixer("--val", validation_directory)
    assert "15 images to train on, 3 to select the epoch, 8 to validate" in stderr
    assert "no score: 1, such as red" in stderr


@pytest.mark.parametrize(
    "flags", [TINY_MIXER_FLAGS, ["--from", BASE_MODEL_DIRECTORY, "--head-only"]]
)
@pytest.mark.slow
def test_training_learns_a_minority_class(command, tmp_path, output_directory, flags):
    generator = np.random.default_rng(0)
    image_counts = {"train/ok": 1000, "train/defect": 10, "val/ok": 60, "val/defect": 20}
    for subdirectory, image_count in image_counts.items():
        (tmp_path / subdirectory).mkdir(parents=True)
        for index in range(image_count):
            # The classes overlap, so always predicting "ok" maximizes unweighted top-1 accuracy.
            pixels = generator.normal(110, 5, (8, 8, 3))
            pixels[..., 0] += generator.normal(30 * subdirectory.endswith("defect"), 15)
            image = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
            image.save(tmp_path / subdirectory / f"{index}.png")
    _, stdout, _ = command("train", tmp_path, "--out", output_directory, *flags)
    report = evaluate_model(command, tmp_path, output_directory)
    assert min(row["top1"] for row in report["classes"]) >= 0.6
    assert f"per-class recall): {report['balanced_accuracy']:.2%}" in stdout
    assert re.search(r"^defect +20 ", stdout, re.MULTILINE)


def test_cleanup_removes_only_files_that_train_created(train_mixer, output_directory):
    for name in (".training/checkpoint.pt", ".training/config.json", ".mixserve-run/notes"):
        path = output_directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("user data")
    user_files = read_files(output_directory)
    temporary_path = output_directory / ".mixserve-run" / f".checkpoint.pt.{'0' * 32}"
    temporary_path.write_text("partial write of a killed run")
    assert train_mixer("--overwrite")[0] == 0
    final_files = read_files(output_directory)
    assert user_files.items() <= final_files.items()
    new_file_names = {path.name for path in final_files.keys() - user_files}
    assert new_file_names == {"config.json", "model.safetensors", "training.safetensors"}


@pytest.mark.parametrize(
    "flags", [["--head-only", "--from", "scratch"], ["--val", "nonexistent"], ["--lr", 1e30]]
)
def test_failed_run_leaves_no_files_or_directories(train_mixer, tmp_path, flags):
    assert train_mixer(*flags)[0] == 2
    assert not list(tmp_path.iterdir())


@contextmanager
def limit_file_size(max_bytes):
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, hard_limit))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))


@pytest.mark.parametrize("max_file_bytes", [5_000, 20_000], ids=["pixels", "checkpoint"])
def test_full_disk_preserves_the_existing_model(train_mixer, output_directory, max_file_bytes):
    train_mixer()
    original_files = read_files(output_directory)
    with limit_file_size(max_file_bytes):
        status, _, stderr = train_mixer("--overwrite", "--seed", 1)
    assert status == 2
    assert stderr.splitlines()[-1].startswith(f"mixserve: Cannot write to {output_directory}")
    assert read_files(output_directory) == original_files
    assert train_mixer("--overwrite", "--seed", 1, "--resume")[0] == 0


@pytest.mark.parametrize("truncated_size", [0, 10, 20_000])
def test_resume_rejects_a_truncated_checkpoint(
    train_mixer, interrupt_training, output_directory, truncated_size
):
    interrupt_training()
    checkpoint_path = output_directory / ".mixserve-run" / "checkpoint.pt"
    checkpoint_path.write_bytes(checkpoint_path.read_bytes()[:truncated_size])
    status, _, stderr = train_mixer("--resume")
    assert status == 2
    assert re.fullmatch(r"mixserve: .* is corrupt; .*--overwrite.*\n", stderr)
    assert train_mixer("--overwrite")[0] == 0


def test_overwriting_run_resumes_from_its_first_epoch(
    train_mixer, interrupt_training, output_directory
):
    train_mixer()
    interrupt_training("--overwrite", "--seed", 1)
    interrupt_training("--overwrite", "--seed", 2)
    assert train_mixer("--resume", "--seed", 2)[0] == 0
    resumed_weights = (output_directory / "model.safetensors").read_bytes()
    train_mixer("--overwrite", "--seed", 2)
    assert (output_directory / "model.safetensors").read_bytes() == resumed_weights


@pytest.mark.parametrize("flags", [[], ["--overwrite"]])
def test_resume_does_not_replace_a_model_written_after_the_interruption(
    train_mixer, interrupt_training, output_directory, flags
):
    interrupt_training(*flags)
    (output_directory / "model.safetensors").write_text("user data")
    _, _, stderr = train_mixer("--resume")
    assert "already contains a model" in stderr
    assert (output_directory / "model.safetensors").read_text() == "user data"
    assert train_mixer("--resume", "--overwrite")[0] == 0
