"""Data leakage: no reported metric depends on an image that the model was trained on."""

import csv
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageEnhance

from app.datasets.duplicates import create_thumbnail, group_near_duplicates
from app.datasets.perceptual_hash import PerceptualHashIndex, compute_perceptual_hashes
from testkit.images import create_image, write_color_dataset

TINY_MIXER_FLAGS = ["--width", 16, "--depth", 1, "--epochs", 3]


def parse_scored_count(stdout):
    return int(re.search(r"Validation top-1: .* on (\d+) ", stdout)[1])


def test_test_split_does_not_affect_epoch_selection(
    run_train, run_evaluate, model_directory, tmp_path
):
    data_directory = tmp_path / "data"
    test_directory = data_directory / "test"
    write_color_dataset(data_directory / "train", images_per_class=20)
    write_color_dataset(test_directory, images_per_class=5, seed=1)
    run_train(data_directory, *TINY_MIXER_FLAGS)
    report, _ = run_evaluate(data_directory)
    assert report["images"] == 15
    expected_weights = (model_directory / "model.safetensors").read_bytes()
    for old_name, new_name in (("red", "swap"), ("blue", "red"), ("swap", "blue")):
        (test_directory / old_name).rename(test_directory / new_name)
    run_train(data_directory, *TINY_MIXER_FLAGS, "--overwrite")
    assert (model_directory / "model.safetensors").read_bytes() == expected_weights


def test_evaluate_scores_only_validation_images_of_mixer(run_train, run_evaluate, tmp_path):
    data_directory = write_color_dataset(tmp_path / "data", images_per_class=20)
    stdout, _ = run_train(data_directory, *TINY_MIXER_FLAGS)
    report, _ = run_evaluate(data_directory)
    assert parse_scored_count(stdout) == 6
    assert report["images"] == 6
    assert f"top-1: {report['top1']:.2%}" in stdout


@pytest.mark.parametrize("flags", [["--epochs", 1, "--seed", 1], ["--head-only"]])
def test_training_images_of_base_model_are_not_scored(run_train, model_directory, tmp_path, flags):
    data_directory = write_color_dataset(tmp_path / "data", images_per_class=20)
    run_train(data_directory, *TINY_MIXER_FLAGS)
    stdout, _ = run_train(data_directory, "--from", model_directory, "--overwrite", *flags)
    assert parse_scored_count(stdout) == 6
    stdout, _ = run_train(data_directory, "--overwrite", *flags)
    assert parse_scored_count(stdout) == 6


def write_jpeg_dataset(directory, seeds):
    """Write one image per seed: even seeds in class `a`, and odd seeds in class `b`."""
    for seed in seeds:
        class_directory = directory / "ab"[seed % 2]
        class_directory.mkdir(parents=True, exist_ok=True)
        create_image(192, 128, seed).save(class_directory / f"{seed}.jpg", quality=95)
    return directory


@pytest.mark.parametrize("flags", [[], TINY_MIXER_FLAGS], ids=["linear_probe", "mixer"])
def test_evaluate_excludes_recompressed_training_images(run_train, run_evaluate, tmp_path, flags):
    training_directory = write_jpeg_dataset(tmp_path / "data", range(20))
    validation_directory = write_jpeg_dataset(tmp_path / "new", range(20, 26))
    run_train(training_directory, "--val", validation_directory, *flags)
    for index, path in enumerate(training_directory.glob("*/*.jpg")):
        image = Image.open(path).reduce(1 + index % 2)
        image.save(validation_directory / path.relative_to(training_directory), quality=40)
    report, _ = run_evaluate(validation_directory)
    assert report["training_images"] == 20
    assert report["images"] == 6


def test_fixed_camera_frames_are_not_near_duplicates():
    generator = np.random.default_rng(0)
    frames = np.asarray(create_image(32, 32)) + generator.normal(0, 2, (60, 32, 32, 3))
    frames = frames.clip(0, 255).astype(np.uint8)
    hash_index = PerceptualHashIndex(compute_perceptual_hashes(frames[:40]))
    assert not any(map(hash_index.contains, frames[40:]))


def generate_augmented_images():
    """Return images and targets: 3 classes of 12 objects, each at 3 angles and brightnesses."""
    images = []
    for seed in range(36):
        pixels = np.random.default_rng(seed).integers(20, 200, (7, 7, 3), np.uint8)
        image = Image.fromarray(pixels).resize((96, 96), Image.Resampling.BICUBIC)
        for angle, brightness in ((0, 1), (90, 0.8), (4, 1.15)):
            images.append(ImageEnhance.Brightness(image.rotate(angle)).enhance(brightness))
    return images, np.arange(len(images)) // 36


def draw_circles(image_count):
    generator = np.random.default_rng(0)
    images = []
    for _ in range(image_count):
        image = Image.new("RGB", (64, 64), "white")
        left, top, diameter = generator.integers(8, 28, 3).tolist()
        ImageDraw.Draw(image).ellipse((left, top, left + diameter, top + diameter), "black")
        images.append(image)
    return images


def find_duplicate_groups(images, targets, has_embeddings):
    thumbnails = np.stack([create_thumbnail(np.asarray(image.convert("RGB"))) for image in images])
    embeddings = torch.tensor(thumbnails[:, ::4, ::4]).flatten(1) + 1.0 if has_embeddings else None
    paths = [Path(f"{index}.png") for index in range(len(images))]
    return group_near_duplicates(paths, thumbnails, np.array(targets), embeddings)


def assert_groups_invariant_to_added_images(images, targets, has_embeddings):
    """Add blank images, exact duplicates and a class of circles, and compare the partitions."""
    expected = find_duplicate_groups(images, targets, has_embeddings)
    assert len(set(expected)) < len(images) / 2
    added_images = [*[Image.new("RGB", (64, 64))] * 30, *images[::5] * 3, *draw_circles(40)]
    added_targets = [*[0, 1] * 15, *[*targets[::5]] * 3, *[max(targets) + 1] * 40]
    groups = find_duplicate_groups(
        [*added_images, *images], [*added_targets, *targets], has_embeddings
    )
    actual = groups[len(added_images) :]
    np.testing.assert_array_equal(actual[:, None] == actual, expected[:, None] == expected)


@pytest.mark.parametrize("has_embeddings", [True, False])
def test_synthetic_duplicate_groups_are_invariant_to_added_images(has_embeddings):
    images, targets = generate_augmented_images()
    assert_groups_invariant_to_added_images(images, targets, has_embeddings)


@pytest.mark.slow
@pytest.mark.parametrize("has_embeddings", [True, False])
def test_tile_duplicate_groups_are_invariant_to_added_images(shared_data, has_embeddings):
    with (shared_data / "tiles" / "labels.csv").open() as stream:
        rows = list(csv.DictReader(stream))
    images = [Image.open(shared_data / "tiles" / row["file"]).convert("RGB") for row in rows]
    targets = np.unique([row["label"] for row in rows], return_inverse=True)[1]
    assert_groups_invariant_to_added_images(images, targets, has_embeddings)


@pytest.mark.parametrize(
    ("mask_template", "exclude_pattern"),
    [("{}.png", "*.png"), ("{}_mask.png", "*_mask.*"), ("masks/{}.png", "masks")],
)
def test_masks_are_rejected_unless_excluded(
    run_train, run_evaluate, command, tmp_path, mask_template, exclude_pattern
):
    data_directory = write_jpeg_dataset(tmp_path / "data", range(8))
    for path in [*data_directory.glob("*/*.jpg")]:
        mask_path = path.parent / mask_template.format(path.stem)
        mask_path.parent.mkdir(exist_ok=True)
        Image.new("L", (192, 128)).save(mask_path)
    _, stderr = run_train(data_directory, status=2)
    assert str(data_directory / "a" / "0.jpg") in stderr
    assert str(data_directory / "a" / mask_template.format(0)) in stderr
    assert "--exclude" in stderr
    flags = ["--exclude", exclude_pattern, "--exclude", "0.jpg"]
    stdout, _ = run_train(data_directory, *flags)
    assert parse_scored_count(stdout) == 7
    report, _ = run_evaluate(data_directory, "--include-training", *flags)
    assert report["images"] == 7
    _, stdout, _ = command(
        "predict", data_directory, "--format", "jsonl", "--backend", "torch", *flags
    )
    assert len(stdout.splitlines()) == 7


def test_single_pair_with_same_stem_is_not_treated_as_mask(run_train, tmp_path):
    data_directory = write_jpeg_dataset(tmp_path / "data", range(8))
    shutil.copy(data_directory / "a" / "2.jpg", data_directory / "a" / "0.png")
    stdout, _ = run_train(data_directory)
    assert parse_scored_count(stdout) == 8
