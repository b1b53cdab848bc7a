"""The metadata of a loaded model."""

from dataclasses import dataclass

from models.labels import Labels
from models.ood import OodDetector
from models.preprocessing import Activation, Preprocessing
from models.training_record import TrainingRecord

# The `model_type` of a vision-language model's image encoder, saved without its text encoder.
IMAGE_ENCODER_TYPES = ("clip_vision_model", "siglip_vision_model")


@dataclass(frozen=True)
class LayerProfile:
    """One layer's summary. The field names are JSON fields of `/model-info`."""

    name: str
    output_shape: list[int]
    parameters: int
    multiply_adds: int


@dataclass(frozen=True)
class PatchShapes:
    """The shapes in a patch embedding. The field names are keys in exported ONNX metadata."""

    input: list[int]
    projected: list[int]
    tokens: list[int]
    patch_size: int


@dataclass(frozen=True)
class ModelMetadata:
    """A model's metadata. It holds no reference to the weights, which the runner owns."""

    name: str
    architecture: str
    preprocessing: Preprocessing
    labels: Labels
    activation: Activation
    # The checksum of the weights.
    sha256: str
    # A hash of the weights and every other input that affects a prediction.
    version: str
    # `logits`, and optionally `embedding` and `feature_map`.
    output_names: tuple[str, ...]
    parameter_count: int
    # Empty for an ONNX file.
    layers: list[LayerProfile]
    patch_shapes: PatchShapes | None
    # Values that neither the model's files nor the user declare, keyed by flag if there is one.
    assumptions: dict[str, str]
    ood_detector: OodDetector | None
    # The confidence threshold: the minimum top-1 probability of an accepted prediction.
    confidence_threshold: float | None = None
    # Set for a model that `train` wrote.
    training_record: TrainingRecord | None = None
    # The prompt template if each request supplies its classes, in which case `labels` is empty.
    prompt: str | None = None

    @property
    def takes_classes(self) -> bool:
        return self.prompt is not None

    @property
    def is_image_encoder(self) -> bool:
        """Whether the model is the image encoder of a vision-language model."""
        return self.architecture in IMAGE_ENCODER_TYPES

    @property
    def multiply_adds(self) -> int:
        return sum(layer.multiply_adds for layer in self.layers)
