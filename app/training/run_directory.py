"""The output directory, which holds an unfinished run's checkpoint and then the model."""

import errno
import hashlib
import json
import logging
import shlex
from contextlib import ExitStack, suppress
from io import BytesIO
from pathlib import Path
from typing import Any, Self

import torch

from app.atomic_files import atomic_write, remove_with_temporary_files
from app.errors import UsageError
from app.training.publishing import MODEL_FILES, ModelPublisher
from models.errors import is_out_of_memory

logger = logging.getLogger("mixserve")

CHECKPOINT_NAME = "checkpoint.pt"
OUT_OF_SPACE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
RESTART_HINT = "restart with --overwrite and without --resume"


class RunDirectory:
    """The output directory during one run. It removes files by name, and only empty directories."""

    def __init__(self, path: Path, resume: bool, overwrite: bool) -> None:
        self.path = path
        self._publisher = ModelPublisher(path)
        self.scratch_directory = self._publisher.scratch_directory
        self._checkpoint_path = self.scratch_directory / CHECKPOINT_NAME
        self._resume = resume
        self._overwrite = overwrite
        # The state of the unfinished run that is being resumed.
        self.saved_state: dict[str, Any] | None = None
        # The config.json of the model that is being replaced. Empty if there is none.
        self.previous_config: dict[str, Any] = {}
        # Whether the resumed run was interrupted after it had published its model.
        self.is_finished = False

    def __enter__(self) -> Self:
        missing_parents = [
            parent for parent in self.scratch_directory.parents if not parent.exists()
        ]
        with ExitStack() as stack:
            self.path.mkdir(parents=True, exist_ok=True)
            stack.enter_context(self._publisher.lock_directory())
            stack.callback(self._clean_up_directories, [self.scratch_directory, *missing_parents])
            self.scratch_directory.mkdir(exist_ok=True)
            was_published = self._finalize_publication()
            self.is_finished = was_published and self._resume
            if not self.is_finished:
                self._load_existing_state()
            self._exit_stack = stack.pop_all()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._exit_stack.close()
        if isinstance(error, OSError) and error.errno in OUT_OF_SPACE_ERRNOS:
            raise UsageError(
                f"Cannot write to {self.path} ({error.strerror}). "
                "Free some disk space, and repeat the command with --resume."
            ) from error

    def _finalize_publication(self) -> bool:
        """Complete or undo a pending publication, and return whether one was completed."""
        was_published = self._publisher.has_published()
        if was_published:
            self.remove_checkpoint()
        self._publisher.finalize_switch()
        return was_published

    def _clean_up_directories(self, created_directories: list[Path]) -> None:
        self._finalize_publication()
        for directory in created_directories:
            with suppress(OSError):
                directory.rmdir()

    def _load_existing_state(self) -> None:
        """Load the checkpoint and config. Raise if the run would discard data without a flag."""
        # Record exactly which files --overwrite covered, so that a resumed run replaces no others.
        self._replaceable_digests = self._compute_model_digests() if self._overwrite else []
        if self._checkpoint_path.exists():
            if self._resume:
                self._load_checkpoint()
            elif not self._overwrite:
                raise UsageError(
                    f"{self.path} contains an unfinished run. Add --resume or --overwrite."
                )
        self._check_overwrite_allowed()
        self._publisher.check_previous_directory()
        with suppress(FileNotFoundError, ValueError, TypeError):
            self.previous_config = dict(json.loads((self.path / "config.json").read_bytes()))

    def save_checkpoint(self, run_state: dict[str, Any]) -> None:
        # Serialize in memory, because torch turns a failed write into an error without the cause.
        buffer = BytesIO()
        torch.save({"run": run_state, "replaceable": self._replaceable_digests}, buffer)
        with atomic_write(self._checkpoint_path) as stream:
            stream.write(buffer.getbuffer())

    def has_checkpoint(self) -> bool:
        return self._checkpoint_path.exists()

    def remove_checkpoint(self) -> None:
        remove_with_temporary_files(self._checkpoint_path)

    def publish_model(self, files: dict[str, bytes]) -> None:
        """Install the model, and keep any existing one for a rollback."""
        self._check_overwrite_allowed()
        is_replacing = bool(self._compute_model_digests())
        self._publisher.publish_model(files)
        self.remove_checkpoint()
        self._finalize_publication()
        if is_replacing:
            logger.info("The replaced model is kept in %s", self._publisher.previous_directory)
            logger.info("To restore it: mixserve rollback %s", shlex.quote(str(self.path)))

    def _load_checkpoint(self) -> None:
        buffer = BytesIO(self._checkpoint_path.read_bytes())
        try:
            checkpoint = torch.load(buffer, "cpu", weights_only=True)
            self.saved_state = checkpoint["run"]
            self._replaceable_digests += checkpoint["replaceable"]
        except Exception as error:  # torch's exception type depends on which bytes are corrupt
            if is_out_of_memory(error):
                raise
            raise UsageError(f"{self._checkpoint_path} is corrupt; {RESTART_HINT}.") from error

    def _check_overwrite_allowed(self) -> None:
        if self._overwrite:
            return
        if not set(self._compute_model_digests()) <= set(self._replaceable_digests):
            raise UsageError(
                f"{self.path} already contains a model. Choose another --out, or add --overwrite."
            )

    def _compute_model_digests(self) -> list[str]:
        digests = []
        for name in MODEL_FILES:
            with suppress(FileNotFoundError), (self.path / name).open("rb") as stream:
                digests.append(hashlib.file_digest(stream, "sha256").hexdigest())
        return digests
