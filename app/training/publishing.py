"""Replace a directory's model and its `previous` model in one atomic step.

Several files cannot be renamed at once, but one symbolic link can be. Both states are staged in the
scratch directory, each model file becomes a link through `current`, and `current` is switched from
the old state to the new. The links then become files again. No other step is visible to a
reader.
"""

import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from app.atomic_files import atomic_write, remove_with_temporary_files, try_lock
from app.errors import UsageError
from models.ood import OOD_DETECTOR_FILE
from models.training_record import TRAINING_RECORD_FILE

# config.json is last: a directory without it is not a model, so a partial model is never loaded.
MODEL_FILES = (
    "model.safetensors",
    "preprocessor_config.json",
    OOD_DETECTOR_FILE,
    TRAINING_RECORD_FILE,
    "config.json",
)
PREVIOUS_NAME = "previous"
# Relative to the model directory, and to each staged state.
PUBLISHED_PATHS = (*(f"{PREVIOUS_NAME}/{name}" for name in MODEL_FILES), *MODEL_FILES)
# Distinguishes a `previous` directory that mixserve created from one that the user created.
MARKER_NAME = ".kept-by-mixserve"
SCRATCH_NAME = ".mixserve-run"


class ModelPublisher:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self.previous_directory = directory / PREVIOUS_NAME
        # The new state is staged in the scratch directory, and the old state in a subdirectory.
        self.scratch_directory = directory / SCRATCH_NAME
        self._old_state_directory = self.scratch_directory / "old"
        self._current_link = self.scratch_directory / "current"
        self._temporary_path = self.scratch_directory / "passing"
        self._rollback_marker = self.scratch_directory / "rollback"

    @contextmanager
    def lock_directory(self) -> Iterator[None]:
        descriptor = os.open(self._directory, os.O_RDONLY)
        try:
            if not try_lock(descriptor):
                raise UsageError(
                    f"Another run has locked {self._directory}. Wait for it to finish."
                )
            yield
        finally:
            os.close(descriptor)

    def check_previous_directory(self) -> None:
        """Raise `UsageError` if publishing would overwrite the user's files in `previous`."""
        if _has_model(self._directory) and self.previous_directory.exists():
            is_empty = self.previous_directory.is_dir() and not any(
                self.previous_directory.iterdir()
            )
            if not is_empty and not (self.previous_directory / MARKER_NAME).exists():
                raise UsageError(
                    f"{self.previous_directory} was not created by mixserve, but the replaced "
                    "model must be stored there. Move or rename it."
                )

    def publish_model(self, files: Mapping[str, bytes]) -> None:
        """Install the new model, and move any existing one to `previous`."""
        self.check_previous_directory()
        for name, content in files.items():
            with atomic_write(self.scratch_directory / name) as stream:
                stream.write(content)
        self._switch_model()

    def roll_back_model(self) -> None:
        """Swap the model with the one in `previous`, or finish a swap that was interrupted."""
        was_interrupted = self._is_committed() and self._rollback_marker.exists()
        self.finalize_switch()
        if was_interrupted:
            return
        if not (
            (self.previous_directory / MARKER_NAME).exists()
            and (self.previous_directory / "config.json").exists()
        ):
            raise UsageError(
                f"{self.previous_directory} has no model from `train --overwrite`, "
                "so there is nothing to roll back to."
            )
        self.scratch_directory.mkdir(exist_ok=True)
        try:
            self._rollback_marker.touch()
            self._copy_model(self.previous_directory, self.scratch_directory)
            self._switch_model()
        finally:
            self.finalize_switch()
            with suppress(OSError):
                self.scratch_directory.rmdir()

    def has_published(self) -> bool:
        """Return whether a new model is committed, but `finalize_switch` has not finished."""
        return self._is_committed() and not self._rollback_marker.exists()

    def finalize_switch(self) -> None:
        """Finish a committed switch or undo any other, and remove the staged files."""
        if self._current_link.is_file():
            if _has_model(self.scratch_directory / PREVIOUS_NAME):
                self._copy_model(self.scratch_directory / PREVIOUS_NAME, self.previous_directory)
            self._copy_model(self.scratch_directory, self._directory)
        for path in (self._directory / name for name in PUBLISHED_PATHS):
            if path.is_symlink() and f"{SCRATCH_NAME}/current/" in os.readlink(path):
                self._copy_file(path, path)
        for path in (self._current_link, self._temporary_path, self._rollback_marker):
            remove_with_temporary_files(path)
        for state_directory in (self._old_state_directory, self.scratch_directory):
            for name in PUBLISHED_PATHS:
                remove_with_temporary_files(state_directory / name)
        if self.previous_directory.is_dir() and os.listdir(self.previous_directory) == [
            MARKER_NAME
        ]:
            (self.previous_directory / MARKER_NAME).unlink()
            self.previous_directory.rmdir()
        for directory in (
            self._old_state_directory / PREVIOUS_NAME,
            self._old_state_directory,
            self.scratch_directory / PREVIOUS_NAME,
        ):
            with suppress(OSError):
                directory.rmdir()

    def _is_committed(self) -> bool:
        is_switched = self._current_link.is_symlink() and os.readlink(self._current_link) == "."
        return is_switched or self._current_link.is_file()

    def _switch_model(self) -> None:
        """Make the staged model the current one, and move the current one to `previous`."""
        relative_paths: tuple[str, ...] = MODEL_FILES
        if _has_model(self._directory):
            relative_paths = PUBLISHED_PATHS
            self._copy_model(self._directory, self.scratch_directory / PREVIOUS_NAME)
            self._copy_model(self._directory, self._old_state_directory)
            self._copy_model(self.previous_directory, self._old_state_directory / PREVIOUS_NAME)
            self.previous_directory.mkdir(exist_ok=True)
            (self.previous_directory / MARKER_NAME).touch()
        try:
            self._replace_with_symlink(self._current_link, self._old_state_directory.name)
        except OSError:
            # Without symbolic links, a regular file commits the switch, and `finalize_switch`
            # copies the files.
            self._current_link.touch()
            return
        for relative_path in relative_paths:
            path = self._directory / relative_path
            link_target = os.path.relpath(self._current_link / relative_path, path.parent)
            self._replace_with_symlink(path, link_target)
        self._replace_with_symlink(self._current_link, ".")

    def _copy_model(self, source: Path, target: Path) -> None:
        target.mkdir(exist_ok=True)
        (target / MODEL_FILES[-1]).unlink(missing_ok=True)
        for name in MODEL_FILES:
            self._copy_file(source / name, target / name)

    def _copy_file(self, source: Path, target: Path) -> None:
        """Atomically replace `target` with `source`, or remove it if `source` does not exist."""
        if not source.exists():
            target.unlink(missing_ok=True)
            return
        self._temporary_path.unlink(missing_ok=True)
        # Hard-link only within the directory, or overwriting the model would modify another file.
        if source.resolve().is_relative_to(self._directory.resolve()):
            with suppress(OSError):
                self._temporary_path.hardlink_to(source.resolve())
        if not self._temporary_path.exists():
            with source.open("rb") as reader, atomic_write(self._temporary_path) as writer:
                shutil.copyfileobj(reader, writer)
            with suppress(OSError):
                shutil.copymode(source, self._temporary_path)
        self._temporary_path.replace(target)

    def _replace_with_symlink(self, link: Path, target: str) -> None:
        self._temporary_path.unlink(missing_ok=True)
        self._temporary_path.symlink_to(target)
        self._temporary_path.replace(link)


def _has_model(directory: Path) -> bool:
    return any((directory / name).exists() for name in MODEL_FILES)
