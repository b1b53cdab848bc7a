"""Run a model on the bundled sample images to verify what its checkpoint does not declare."""

from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from models import cropping
from models.labels import Labels
from models.network import Network
from models.preprocessing import Preprocessing
from models.sample_images import SAMPLE_DIRECTORY

if TYPE_CHECKING:
    from models.onnx_graph import OnnxGraph

# The ImageNet synsets that are a correct prediction for each sample image.
SAMPLE_SYNSETS = {
    "cat.jpg": {"n02123045", "n02123159", "n02123394", "n02123597", "n02124075"},
    "coffee.jpg": {"n07920052", "n07930864", "n03063599"},
}
# The check is top-1 for ImageNet-1k and top-21 for ImageNet-21k, which has near-synonyms.
CLASSES_PER_RANK = 1000


def recognizes_samples(
    network: "Network | OnnxGraph", preprocessing: Preprocessing, labels: Labels
) -> bool:
    """Return whether `network` classifies every sample correctly under the ImageNet `labels`."""
    logits = _run_samples(network, preprocessing)["logits"]
    top_k = len(labels.ids) // CLASSES_PER_RANK
    rankings = np.argsort(-logits)[:, :top_k]
    return all(
        any(labels.ids[index] in synsets for index in ranking)
        for ranking, synsets in zip(rankings, SAMPLE_SYNSETS.values(), strict=True)
    )


def has_nonnegative_features(network: Network, preprocessing: Preprocessing) -> bool:
    """Return whether the head's input is nonnegative, in which case a ReLU is the identity."""
    embedding = _run_samples(network, preprocessing).get("embedding")
    return embedding is not None and bool(embedding.min() >= 0)


@torch.no_grad()
def _run_samples(
    network: "Network | OnnxGraph", preprocessing: Preprocessing
) -> dict[str, NDArray[np.float32]]:
    crops = [_load_crop(name, preprocessing) for name in SAMPLE_SYNSETS]
    if isinstance(network, Network):
        outputs = network(torch.from_numpy(np.stack(crops)))
        return dict(zip(network.output_names, map(torch.Tensor.numpy, outputs), strict=True))
    from models.onnx_graph import open_session  # torch models on a GPU need no ONNX Runtime

    return network.compute_outputs(open_session(network.content, 1, files=network.files), crops)


def _load_crop(name: str, preprocessing: Preprocessing) -> NDArray[np.uint8]:
    with Image.open(SAMPLE_DIRECTORY / name) as image:
        crop = cropping.resize_and_crop(image, preprocessing, image.size, (0, 0, *image.size))
    return np.asarray(cropping.pad_crop(crop, preprocessing))
