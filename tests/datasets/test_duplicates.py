"""Near-duplicate detection, and classes that are mirror images of one another."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

from app.datasets.duplicates import create_thumbnail, group_near_duplicates
from app.datasets.nearest_neighbors import find_nearest_neighbors
from app.training.mixer.mirroring import find_mirrored_classes

CONFLICTING_LABELS_MESSAGE = "Conflicting labels"


def load_thumbnails(paths):
    return np.stack(
        [create_thumbnail(np.asarray(Image.open(path).convert("RGB"))) for path in paths]
    )


def get_class_indices(paths):
    return np.unique([path.parent.name for path in paths], return_inverse=True)[1]


@pytest.mark.parametrize("is_renamed", [False, True])
def test_roboflow_augmentations_are_grouped_by_source_image(shared_data, is_renamed):
    paths = sorted((shared_data / "delivered" / "roboflow_augmented").rglob("*.jpg"))
    file_names = [Path(f"{index}.jpg") for index in range(len(paths))] if is_renamed else paths
    groups = group_near_duplicates(file_names, load_thumbnails(paths), get_class_indices(paths))
    source_names = [path.name.partition(".rf.")[0] for path in paths]
    assert len(set(zip(source_names, groups, strict=True))) <= 50
    assert len(set(groups)) >= 46


def test_distinct_images_are_not_near_duplicates(shared_data):
    paths = sorted((shared_data / "trashnet" / "train").rglob("*.jpg"))
    thumbnails = load_thumbnails(paths)
    class_indices = get_class_indices(paths)
    assert len(set(group_near_duplicates(paths, thumbnails, class_indices))) >= 236
    assert find_mirrored_classes(thumbnails, class_indices) is None


def write_arrow_dataset(directory, images_per_class):
    """Write two classes, where each image in `left` is a horizontal flip of one in `right`."""
    generator = np.random.default_rng(0)
    for class_name in ("left", "right"):
        (directory / class_name).mkdir(parents=True)
    for index in range(images_per_class):
        image = Image.fromarray(generator.integers(0, 90, (16, 16, 3), np.uint8))
        vertices = np.array([(2, 2), (2, 13), (13, 8)]) + generator.integers(-2, 3, (3, 2))
        ImageDraw.Draw(image).polygon(vertices.flatten().tolist(), "white")
        image.save(directory / "right" / f"{index}.png")
        image.transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(directory / "left" / f"{index}.png")
    return directory


def test_mixer_disables_horizontal_flips_for_mirrored_classes(run_train, tmp_path):
    data_directory = write_arrow_dataset(tmp_path / "arrows", 60)
    stdout, stderr = run_train(data_directory, "--width", 16, "--depth", 1, "--epochs", 60)
    assert "Disabling horizontal flips" in stderr
    assert CONFLICTING_LABELS_MESSAGE not in stderr
    assert float(stdout.partition("Validation top-1: ")[2].partition("%")[0]) >= 90


def test_linear_probe_does_not_report_mirrored_classes_as_conflicts(run_train, tmp_path):
    _, stderr = run_train(write_arrow_dataset(tmp_path / "arrows", 20))
    assert CONFLICTING_LABELS_MESSAGE not in stderr


def test_duplicate_in_two_classes_is_reported_as_conflict(run_train, tmp_path):
    data_directory = write_arrow_dataset(tmp_path / "arrows", 20)
    image_bytes = (data_directory / "left" / "0.png").read_bytes()
    (data_directory / "right" / "duplicate.png").write_bytes(image_bytes)
    _, stderr = run_train(data_directory)
    assert CONFLICTING_LABELS_MESSAGE in stderr


def test_nearest_neighbor_search_pairs_near_duplicates_among_5000_points():
    generator = torch.Generator().manual_seed(0)
    points = torch.randn(2500, 32, generator=generator).repeat(2, 1)
    points += 0.05 * torch.randn(points.shape, generator=generator)
    expected_indices = (torch.arange(5000) + 2500) % 5000
    _, neighbor_indices = find_nearest_neighbors(points, 1)
    assert torch.equal(neighbor_indices[:, 0], expected_indices)
