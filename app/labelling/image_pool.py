"""The pool of images to label, and their incrementally computed embeddings."""

import hashlib
import logging
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
import torch

from app.datasets.duplicates import THUMBNAIL_SIZE
from app.errors import ServiceError, UsageError
from app.images.discovery import find_included_images
from app.training.embeddings import Embedder

logger = logging.getLogger("mixserve")

# An image is in the validation split if the hash of its path is a multiple of this.
VALIDATION_MODULUS = 5
# This many images are embedded before an optimized backend is built, which is slow.
INITIAL_IMAGE_COUNT = 32


class ImagePool:
    """The images in a directory, identified by index, in a deterministic pseudorandom order."""

    def __init__(self, directory: Path, exclude: Sequence[str] = ()) -> None:
        path_hashes = {
            path: _hash_path(path.relative_to(directory))
            for path in find_included_images(directory, exclude)
        }
        if not path_hashes:
            raise UsageError(f"{directory} contains no images. Pass a directory of images.")
        self.directory = directory
        self.paths = sorted(path_hashes, key=path_hashes.__getitem__)
        self.index_by_path = {path: index for index, path in enumerate(self.paths)}
        # Assigned before labelling: a sample of the still unlabelled images lacks hard examples.
        self.is_validation = np.array(
            [path_hashes[path] % VALIDATION_MODULUS == 0 for path in self.paths]
        )
        image_count = len(self.paths)
        self.is_embedded = np.zeros(image_count, bool)
        self.unreadable_count = 0
        self.embeddings = torch.empty(image_count, 0)
        self.thumbnails = np.zeros((image_count, THUMBNAIL_SIZE, THUMBNAIL_SIZE, 3), np.uint8)

    def get_indices(self, paths: Iterable[Path]) -> list[int]:
        """Return the index of each of `paths` that is in the pool."""
        return [self.index_by_path[path] for path in paths if path in self.index_by_path]

    def embed_images(
        self, embedder: Embedder, priority_paths: list[Path], should_continue: Callable[[], bool]
    ) -> None:
        """Embed every image, `priority_paths` first, until `should_continue` returns False."""
        paths = [
            *dict.fromkeys([*filter(self.index_by_path.__contains__, priority_paths), *self.paths])
        ]
        for batch in (paths[:INITIAL_IMAGE_COUNT], paths[INITIAL_IMAGE_COUNT:]):
            for path, result in embedder.embed_files(batch):
                if isinstance(result, ServiceError):
                    self.unreadable_count += 1
                    logger.info(f"Skipped {path}: {result.detail}")
                else:
                    if not self.embeddings.shape[1]:
                        self.embeddings = torch.zeros(len(paths), len(result.embedding))
                    index = self.index_by_path[path]
                    self.embeddings.numpy()[index] = result.embedding
                    self.thumbnails[index] = result.thumbnail
                    self.is_embedded[index] = True
                if not should_continue():
                    return

    @property
    def pending_count(self) -> int:
        return len(self.paths) - int(self.is_embedded.sum()) - self.unreadable_count


def _hash_path(relative_path: Path) -> int:
    return int.from_bytes(hashlib.sha256(os.fsencode(relative_path)).digest()[:8])
