"""`predict --sort-into`: a directory for each class, with a symlink to each of its images."""

import itertools
import os
import re
from collections import defaultdict
from pathlib import Path

from app.errors import UsageError
from app.images.discovery import REVIEW_MARKER_NAME
from app.pipeline.results import Result
from models.activation import apply_activation
from models.metadata import ModelMetadata
from models.type_aliases import FloatArray

REVIEW_DIRECTORY_NAME = "review"
# Identifies a directory that contains only these symlinks, which a later run may therefore move.
SORTED_MARKER_FILE = ".mixserve-sorted"
UNSAFE_NAME_PATTERN = re.compile(r'[\x00-\x1f/\\:*?"<>|]|^[. ]|[. ]$')
MAX_NAME_BYTES = 200


class ImageSorter:
    """Symlink images into class directories. Sorting an image again moves only its symlinks."""

    def __init__(self, output_directory: Path) -> None:
        has_marker = (output_directory / SORTED_MARKER_FILE).exists()
        is_unmanaged = output_directory.exists() and not has_marker
        if is_unmanaged and (output_directory.is_file() or any(output_directory.iterdir())):
            raise UsageError(
                f"--sort-into {output_directory} is neither an empty directory nor the output of "
                "an earlier run; pass a new directory."
            )
        self.output_directory = output_directory
        self._resolved_directory = output_directory.resolve()
        self._links_by_target = defaultdict[Path, list[Path]](list)
        for link in filter(Path.is_symlink, output_directory.glob("*/*")):
            self._links_by_target[link.readlink()].append(link)
        self.linked_count = 0
        self.review_count = 0

    def contains_path(self, path: Path) -> bool:
        return path.parent.resolve().is_relative_to(self._resolved_directory)

    def prepare_directory(self, metadata: ModelMetadata) -> None:
        if metadata.activation == "none":
            raise UsageError(
                f"--sort-into requires a classifier, but {metadata.name} outputs raw values, "
                "not classes; omit --sort-into."
            )
        # A multi-label model links an image into every class whose score reaches the threshold.
        is_multi_label = metadata.activation == "sigmoid"
        self._multi_label_threshold = (
            (metadata.confidence_threshold or 0.5) if is_multi_label else None
        )
        self._directory_names = []
        used_names = {REVIEW_DIRECTORY_NAME}
        for index, label in enumerate(metadata.labels.names):
            name = UNSAFE_NAME_PATTERN.sub(
                "_", label.encode()[:MAX_NAME_BYTES].decode(errors="ignore")
            )
            while name.casefold() in used_names:
                name = f"{name} ({index})"
            used_names.add(name.casefold())
            self._directory_names.append(name)
        self.output_directory.mkdir(parents=True, exist_ok=True)
        (self.output_directory / SORTED_MARKER_FILE).touch()

    def link_image(self, path: Path, result: Result, logits: FloatArray) -> None:
        class_indices = [result.predictions[0].index]
        threshold = self._multi_label_threshold
        if threshold is not None:
            # From the logits, because `result` is truncated to --top-k.
            scores = apply_activation(logits, "sigmoid").tolist()
            class_indices = [index for index, score in enumerate(scores) if score >= threshold]
        is_accepted = bool(class_indices) and False not in (result.accepted, result.familiar)
        target = path.resolve()
        for link in self._links_by_target.pop(target, ()):
            link.unlink(missing_ok=True)
        names = (
            [self._directory_names[index] for index in class_indices]
            if is_accepted
            else [REVIEW_DIRECTORY_NAME]
        )
        for name in names:
            directory = self.output_directory / name
            directory.mkdir(exist_ok=True)
            if not is_accepted:
                (directory / REVIEW_MARKER_NAME).touch()
            link = self._find_unused_path(directory, target)
            link.symlink_to(target)
            self._links_by_target[target].append(link)
        self.linked_count += 1
        self.review_count += not is_accepted

    @staticmethod
    def _find_unused_path(directory: Path, image_path: Path) -> Path:
        """Return a path in `directory` with the image's name, numbered if that name is in use."""
        stem = image_path.stem[: MAX_NAME_BYTES // 4]
        numbered_names = (f"{stem} ({number}){image_path.suffix}" for number in itertools.count(2))
        names = itertools.chain([image_path.name], numbered_names)
        return next(directory / name for name in names if not os.path.lexists(directory / name))
