"""A loaded model: its metadata, network and serializer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from models.labels import Labels
from models.metadata import ModelMetadata
from models.preprocessing import Preprocessing

if TYPE_CHECKING:
    from models.network import Network
    from models.onnx_graph import OnnxGraph
    from models.text_encoder import TextEncoder

# Serializes the network's current weights, with the labels and preprocessing passed to it, as the
# files of a model directory.
ModelSerializer = Callable[[Labels, Preprocessing], dict[str, bytes]]


@dataclass(frozen=True)
class Model:
    metadata: ModelMetadata
    network: "Network | OnnxGraph"
    serializer: ModelSerializer | None
    # Set for a vision-language model.
    text_encoder: "TextEncoder | None" = None
