"""Retraining a model: class order, the embedding cache, atomic publication and rollback."""

import itertools
import os
import shutil
import signal
from functools import partial

import numpy as np
import pytest
from safetensors.numpy import load_file

from app.training import backbones
from app.training.publishing import MODEL_FILES, ModelPublisher
from app.training.run_directory import RunDirectory
from models.loading import load_model
from testkit.images import write_color_dataset
from testkit.oracles import read_config

# `train` prints this only after it has published a model.
SERVE_HINT = "Serve it with"


def read_class_names(model_directory):
    return list(read_config(model_directory)["id2label"].values())


@pytest.fixture
def dataset_without_blue(dataset_directory, tmp_path):
    return shutil.copytree(
        dataset_directory, tmp_path / "subset", ignore=shutil.ignore_patterns("blue")
    )


def test_dataset_that_lacks_a_class_of_the_base_model_is_rejected(
    run_train, dataset_directory, dataset_without_blue, model_directory, tmp_path
):
    stdout, _ = run_train(dataset_directory)
    assert SERVE_HINT in stdout
    base_directory = model_directory.rename(tmp_path / "base")
    stdout, stderr = run_train(dataset_without_blue, "--from", base_directory, status=2)
    assert f"lacks these classes of {base_directory}: blue." in stderr
    assert SERVE_HINT not in stdout


@pytest.mark.parametrize("uses_from_flag", [True, False], ids=["from", "overwrite"])
def test_new_class_gets_the_last_index(
    run_train,
    run_predict,
    dataset_directory,
    dataset_without_blue,
    model_directory,
    tmp_path,
    uses_from_flag,
):
    run_train(dataset_without_blue)
    if uses_from_flag:
        base_directory = model_directory.rename(tmp_path / "base")
        run_train(dataset_directory, "--from", base_directory)
    else:
        run_train(dataset_directory, "--overwrite")
    assert read_class_names(model_directory) == ["green", "red", "blue"]
    top_prediction = run_predict(dataset_directory / "blue" / "0.png")["predictions"][0]
    assert top_prediction["label"] == "blue"
    assert top_prediction["index"] == 2


def test_only_cache_misses_are_embedded(
    run_train, dataset_directory, dataset_without_blue, model_directory, tmp_path
):
    flags = ["--cache-dir", tmp_path / "cache", "--overwrite"]
    _, stderr = run_train(dataset_without_blue, *flags)
    assert "Embedded 24 images; 0 were cached" in stderr
    _, stderr = run_train(dataset_directory, *flags, "--from", model_directory)
    assert "Embedded 12 images; 24 were cached" in stderr
    _, stderr = run_train(dataset_directory, *flags)
    assert "Embedded 0 images" in stderr
    _, stderr = run_train(dataset_directory, *flags, "--mean", 0)
    assert "Embedded 36 images" in stderr
    for path in (tmp_path / "cache").iterdir():
        path.write_bytes(path.read_bytes()[:-9])
    _, stderr = run_train(dataset_directory, *flags)
    assert "Embedded 36 images" in stderr


def test_model_directory_contains_no_image_paths(run_train, model_directory, tmp_path):
    directory = write_color_dataset(tmp_path / "private", images_per_class=3)
    (directory / "red" / "0.png").rename(directory / "red" / "secret.png")
    run_train(directory)
    model_bytes = b"".join(path.read_bytes() for path in model_directory.iterdir())
    assert b"secret" not in model_bytes
    assert b"private" not in model_bytes


def read_model_files(directory):
    paths = (directory / name for name in MODEL_FILES)
    return {path.name: path.read_bytes() for path in paths if path.exists()}


def run_until_killed(action, step_count):
    """Run `action` in a child process that gets SIGKILL after `step_count` file operations.

    Return False if `action` finished first.
    """
    if pid := os.fork():
        _, wait_status = os.waitpid(pid, 0)
        return os.WIFSIGNALED(wait_status)
    step_counter = itertools.count()

    def add_kill_point(operation):
        def run_step(*arguments, **options):
            if next(step_counter) == step_count:
                os.kill(os.getpid(), signal.SIGKILL)
            return operation(*arguments, **options)

        return run_step

    try:
        os.replace = add_kill_point(os.replace)
        os.unlink = add_kill_point(os.unlink)
        os.symlink = add_kill_point(os.symlink)
        action()
    finally:
        os._exit(0)


def build_model_files(version, omitted_name):
    return {name: f"{version} {name}".encode() for name in MODEL_FILES if name != omitted_name}


def publish_model(directory, files):
    with RunDirectory(directory, resume=False, overwrite=True) as run_directory:
        run_directory.publish_model(files)


def read_model_versions(directory):
    """Return the files of the current model and of the previous model."""
    return read_model_files(directory), read_model_files(directory / "previous")


def reject_symlink(*_):
    raise PermissionError


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("has_symlinks", [True, False])
@pytest.mark.parametrize("action", ["publish", "rollback"])
@pytest.mark.slow
def test_sigkill_at_any_step_leaves_both_versions_consistent(
    tmp_path, monkeypatch, action, has_symlinks
):
    # Each version omits a different file, so that a switch both adds and removes files.
    first, second, third = map(build_model_files, "123", MODEL_FILES[1:])
    initial_state = (second, first)
    final_state = (third if action == "publish" else first, second)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    if not has_symlinks:
        monkeypatch.setattr(os, "symlink", reject_symlink)
    recovered_states = []
    for step_count in itertools.count():
        directory = tmp_path / str(step_count)
        publish_model(directory, first)
        publish_model(directory, second)
        operations = {
            "publish": partial(publish_model, directory, third),
            "rollback": ModelPublisher(directory).roll_back_model,
        }
        was_killed = run_until_killed(operations[action], step_count)
        state_before_recovery = read_model_versions(directory)
        with RunDirectory(directory, resume=True, overwrite=True) as run_directory:
            recovered_state = read_model_versions(directory)
            if action == "rollback":
                assert not run_directory.is_finished
        recovered_states.append(recovered_state)
        assert recovered_state in (initial_state, final_state)
        if has_symlinks:
            assert recovered_state == state_before_recovery
        paths = [path for path in directory.rglob("*") if path.name != "previous"]
        assert all(path.is_file() for path in paths)
        assert all(path.lstat().st_nlink == 1 for path in paths)
        assert not any(path.is_symlink() for path in paths)
        if not was_killed:
            break
    assert recovered_states.count(initial_state) > 10
    assert recovered_states.count(final_state) > 10


def read_tree(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


def test_rollback_swaps_the_versions_and_a_second_rollback_restores_them(
    run_train, command, dataset_directory, dataset_without_blue, model_directory
):
    run_train(dataset_without_blue)
    _, _, stderr = command("rollback", model_directory)
    assert "nothing to roll back" in stderr
    run_train(dataset_directory, "--overwrite")
    original_tree = read_tree(model_directory)
    current_files, previous_files = read_model_versions(model_directory)
    assert command("rollback", model_directory)[0] == 0
    assert read_model_versions(model_directory) == (previous_files, current_files)
    assert command("rollback", model_directory)[0] == 0
    assert read_tree(model_directory) == original_tree


def test_missed_target_accuracy_preserves_the_existing_model(
    run_train, dataset_directory, model_directory, tmp_path
):
    run_train(dataset_directory, "--target-accuracy", 0.7)
    run_train(dataset_directory, "--overwrite", "--seed", 1)
    original_tree = read_tree(model_directory)
    small_dataset = write_color_dataset(tmp_path / "small", images_per_class=2)
    run_train(small_dataset, "--overwrite", status=1)
    assert read_tree(model_directory) == original_tree
    run_train(small_dataset, "--overwrite", "--target-accuracy", 0)
    assert "min_probability" not in read_config(model_directory)


def test_mixer_run_that_misses_the_target_accuracy_can_be_resumed(
    run_train, dataset_directory, model_directory
):
    flags = ["--width", 16, "--depth", 1, "--epochs", 2]
    _, stderr = run_train(dataset_directory, *flags, "--target-accuracy", 0.9, status=1)
    assert "--resume" in stderr
    assert not read_model_files(model_directory)
    _, stderr = run_train(dataset_directory, *flags, "--resume")
    assert "Resuming after epoch 2" in stderr


def test_overwrite_removes_a_class_only_with_drop_classes(
    run_train, dataset_directory, dataset_without_blue, model_directory, small_dinov2
):
    run_train(dataset_directory)
    original_tree = read_tree(model_directory)
    for flags in ([], ["--from", small_dinov2], ["--from", "scratch"], ["--drop-classes", "red"]):
        _, stderr = run_train(dataset_without_blue, "--overwrite", *flags, status=2)
        assert "--drop-classes" in stderr
        assert read_tree(model_directory) == original_tree
    _, stderr = run_train(dataset_directory, "--overwrite", "--drop-classes", "bleu", status=2)
    assert "bleu" in stderr
    run_train(dataset_without_blue, "--overwrite", "--drop-classes", "blue")
    assert read_class_names(model_directory) == ["green", "red"]


def test_drop_classes_preserves_the_remaining_zero_shot_weights(
    run_train, dataset_directory, model_directory, small_siglip
):
    run_train(dataset_directory, "--from", small_siglip)
    run_train(dataset_directory, "--overwrite", "--drop-classes", "blue")
    # The stored key of the zero-shot weights is "names".
    current_weights = load_file(model_directory / "training.safetensors")["names"]
    previous_weights = load_file(model_directory / "previous" / "training.safetensors")["names"]
    np.testing.assert_array_equal(current_weights, previous_weights[1:])


def test_overwrite_preserves_the_backbone_and_preprocessing(
    run_train, dataset_directory, model_directory, small_resnet
):
    flags = ["--from", small_resnet, "--crop-mode", "center", "--image-size", 64]
    run_train(dataset_directory, *flags)
    _, stderr = run_train(dataset_directory, "--overwrite")
    assert "Keeping the backbone" in stderr
    current_metadata = load_model(str(model_directory)).metadata
    previous_metadata = load_model(str(model_directory / "previous")).metadata
    assert current_metadata.architecture == "test_resnet"
    assert current_metadata.preprocessing == previous_metadata.preprocessing


def test_overwrite_reuses_the_text_encoder_of_the_default_backbone(
    run_train, dataset_without_blue, model_directory, small_siglip, monkeypatch
):
    monkeypatch.setattr(backbones, "DEFAULT_BACKBONE", str(small_siglip))
    run_train(dataset_without_blue, "--crop-mode", "center", "--mean", "0.2,0.3,0.4")
    _, stderr = run_train(dataset_without_blue, "--overwrite", "--classes", "blue")
    assert "Zero-shot only, with no training image" in stderr
    assert "Embedded 0 images" in stderr
    current_metadata = load_model(str(model_directory)).metadata
    previous_metadata = load_model(str(model_directory / "previous")).metadata
    assert current_metadata.preprocessing == previous_metadata.preprocessing


@pytest.mark.parametrize("flags", [["--epochs", 1], ["--head-only"]])
def test_overwrite_preserves_the_training_mode_of_a_mixer(
    run_train, dataset_directory, model_directory, flags
):
    run_train(dataset_directory, "--from", "mixer-cifar10", *flags)
    run_train(dataset_directory, "--overwrite", *([] if "--head-only" in flags else flags))
    current_files, previous_files = read_model_versions(model_directory)
    assert current_files.keys() == previous_files.keys()
    previous_config = read_config(model_directory / "previous")
    assert read_config(model_directory)["model_args"] == previous_config["model_args"]


def test_gpu_and_fp32_embeddings_have_separate_cache_keys(
    run_train, dataset_directory, tmp_path, monkeypatch
):
    flags = ["--cache-dir", tmp_path / "cache", "--overwrite"]
    with monkeypatch.context() as patch:
        patch.setattr("app.training.embeddings.choose_device", lambda _: "cuda:0")
        _, stderr = run_train(dataset_directory, *flags)
        assert "Embedded 36 images" in stderr
    _, stderr = run_train(dataset_directory, *flags)
    assert "Embedded 36 images" in stderr


def test_user_created_previous_directory_is_not_overwritten(
    run_train, dataset_directory, model_directory
):
    run_train(dataset_directory)
    (model_directory / "previous").mkdir()
    (model_directory / "previous" / "config.json").write_text("user data")
    _, stderr = run_train(dataset_directory, "--overwrite", status=2)
    assert "Move or rename it" in stderr
    assert (model_directory / "previous" / "config.json").read_text() == "user data"
