"""The record of a model's training data. It contains hashes, but no filenames or pixels."""

import hashlib
from dataclasses import dataclass

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

TRAINING_RECORD_FILE = "training.safetensors"
ContentHashArray = NDArray[np.int64]


def compute_content_hash(content: bytes) -> int:
    """Return the first 64 bits of the SHA-256 of `content`, as a signed integer."""
    return int.from_bytes(hashlib.sha256(content).digest()[:8], signed=True)


@dataclass(frozen=True, repr=False)
class TrainingRecord:
    # One per file that was used for training or for selecting the epoch.
    content_hashes: ContentHashArray
    # One per reference embedding of the `OodDetector`, in the same order.
    reference_content_hashes: ContentHashArray | None = None
    # The head encoded from the class names alone, if the backbone had a text encoder.
    zero_shot_weights: NDArray[np.float32] | None = None
    # One row of packed bytes per distinct image in `content_hashes`.
    perceptual_hashes: NDArray[np.uint8] | None = None
    # The content and perceptual hashes of the images that trained the backbone's weights.
    backbone_content_hashes: ContentHashArray | None = None
    backbone_perceptual_hashes: NDArray[np.uint8] | None = None

    @classmethod
    def from_bytes(cls, content: bytes) -> "TrainingRecord":
        tensors = safetensors.numpy.load(content)
        return cls(
            content_hashes=tensors["photos"],
            reference_content_hashes=tensors.get("references"),
            zero_shot_weights=tensors.get("names"),
            perceptual_hashes=tensors.get("hashes"),
            backbone_content_hashes=tensors.get("backbone_photos"),
            backbone_perceptual_hashes=tensors.get("backbone_hashes"),
        )

    def to_bytes(self) -> bytes:
        # The keys are part of the file format, and are independent of the field names.
        arrays: dict[str, NDArray[np.generic] | None] = {
            "photos": self.content_hashes,
            "references": self.reference_content_hashes,
            "names": self.zero_shot_weights,
            "hashes": self.perceptual_hashes,
            "backbone_photos": self.backbone_content_hashes,
            "backbone_hashes": self.backbone_perceptual_hashes,
        }
        tensors = {key: array for key, array in arrays.items() if array is not None}
        return bytes(safetensors.numpy.save(tensors))
