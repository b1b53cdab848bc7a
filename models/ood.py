"""k-NN out-of-distribution (OOD) detection: cosine similarity to the nearest training embedding."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from models.type_aliases import FloatArray

OOD_DETECTOR_FILE = "familiarity.safetensors"


@dataclass(frozen=True)
class OodDetector:
    # L2-normalized embeddings of training images.
    reference_embeddings: FloatArray = field(repr=False)
    # The minimum similarity of an in-distribution image.
    threshold: float
    # If set, subtracted from the embeddings before comparison. An unrelated image can lie in any
    # direction from it, so the uncentered cosine must also reach `uncentered_threshold`.
    center: FloatArray | None = field(default=None, repr=False)
    uncentered_threshold: float = -1.0

    @classmethod
    def from_bytes(cls, content: bytes) -> "OodDetector":
        tensors = safetensors.numpy.load(content)
        return cls(
            reference_embeddings=tensors["references"].astype(np.float32),
            threshold=float(tensors["threshold"][0]),
            center=tensors.get("centre"),
            uncentered_threshold=float(tensors["floor"][0]) if "floor" in tensors else -1.0,
        )

    def to_bytes(self) -> bytes:
        # safetensors writes an array's raw buffer, so a transposed array must be made C-contiguous.
        tensors: dict[str, NDArray[np.floating]] = {
            "references": self.reference_embeddings.astype(np.float16, order="C"),
            "threshold": np.array([self.threshold], np.float32),
        }
        if self.center is not None:
            tensors["centre"] = self.center
            tensors["floor"] = np.array([self.uncentered_threshold], np.float32)
        return bytes(safetensors.numpy.save(tensors))

    @cached_property
    def centered_references(self) -> FloatArray:
        """The reference embeddings, centered and renormalized if `center` is set."""
        return (
            self.reference_embeddings
            if self.center is None
            else normalize_embeddings(self.reference_embeddings, self.center)
        )

    @property
    def distance_scale(self) -> float:
        """The cosine distance scale factor that maps `uncentered_threshold` to `threshold`."""
        return (1 - self.threshold) / (1 - self.uncentered_threshold)

    def compute_similarities(self, embedding: FloatArray) -> FloatArray:
        """Return the centered cosine similarity of `embedding` to each reference embedding."""
        return _compute_cosines(
            self.centered_references, normalize_embeddings(embedding, self.center)
        )

    def compute_similarity(self, embedding: FloatArray) -> float:
        """Return the cosine similarity to the nearest reference embedding.

        The result is below `threshold` if the uncentered cosine is below `uncentered_threshold`.
        """
        max_similarity = min(1.0, float(self.compute_similarities(embedding).max()))
        if self.center is None:
            return max_similarity
        uncentered = float(
            _compute_cosines(self.reference_embeddings, normalize_embeddings(embedding)).max()
        )
        return min(max_similarity, 1 - self.distance_scale * (1 - uncentered))


def normalize_embeddings(embeddings: FloatArray, center: FloatArray | None = None) -> FloatArray:
    """L2-normalize `embeddings`. If `center` is set, subtract it and normalize again."""
    norms = np.linalg.norm(embeddings, axis=-1, keepdims=True).clip(1e-12)
    normalized = np.asarray(embeddings / norms)
    return normalized if center is None else normalize_embeddings(normalized - center)


def _compute_cosines(references: FloatArray, query: FloatArray) -> FloatArray:
    # `@` would wake the BLAS thread pool, whose threads then busy-wait.
    return np.asarray(np.einsum("rw,w->r", references, query))
