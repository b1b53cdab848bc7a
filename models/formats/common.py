"""The input and result types of the checkpoint formats, and helpers that they share."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from torch import nn

from models.errors import ModelError
from models.labels import PLACEHOLDER_PATTERN, Labels, parse_checkpoint_labels
from models.metadata import PatchShapes
from models.model import ModelSerializer
from models.preprocessing import Activation, HeadActivation, Preprocessing
from models.text_encoder import CacheLookup, TextEncoder

if TYPE_CHECKING:
    from models.onnx_graph import OnnxGraph

TORCHVISION_PREFIX = "torchvision:"
RESIZE_FIELDS = frozenset({"interpolation", "crop_mode", "crop_pct"})
PREPROCESSING_FIELDS = RESIZE_FIELDS | {"size", "mean", "std", "channel_order"}
# The fields that a checkpoint or a flag can declare.
DECLARABLE_FIELDS = PREPROCESSING_FIELDS | {"activation", "labels"}


@dataclass(frozen=True)
class LoadOptions:
    """The user's options for loading a model. They take precedence over the model's files."""

    architecture: str | None = None
    # Fields of `Preprocessing`.
    overrides: Mapping[str, Any] = field(default_factory=dict)
    activation: Activation | None = None
    head_activation: HeadActivation | None = None
    # If set, replace any head with an untrained one for this many classes.
    new_head_class_count: int | None = None
    # Whether the user passed --labels.
    has_label_file: bool = False
    confidence_threshold: float | None = None
    # For zero-shot classification: the classes, a fallback if there are none, and the template.
    classes: tuple[str, ...] = ()
    default_classes: tuple[str, ...] = ()
    prompt: str | None = None
    cache_lookup: CacheLookup = field(default=lambda _, compute: compute())

    def get_overridden_fields(self) -> set[str]:
        """Return the `DECLARABLE_FIELDS` that the user set, so the checkpoint need not."""
        output_fields = {"activation": self.activation, "labels": self.has_label_file}
        overridden = (
            name for name, value in output_fields.items() if value or self.new_head_class_count
        )
        return {*self.overrides, *overridden}


@dataclass(frozen=True)
class LoadedCheckpoint:
    network: "nn.Module | OnnxGraph"
    architecture: str
    preprocessing: Preprocessing
    class_count: int
    channel_count: int = 3
    labels: Labels | None = None
    # The `DECLARABLE_FIELDS` whose values are assumed, and a description of each other assumption.
    # All are reported to the user.
    assumed_fields: frozenset[str] = frozenset()
    other_assumptions: Mapping[str, str] = field(default_factory=dict)
    # None to infer the activation from config.json.
    activation: Activation | None = None
    # Set only for an ONNX file.
    parameter_count: int = 0
    patch_shapes: PatchShapes | None = None
    serializer: ModelSerializer | None = None
    text_encoder: TextEncoder | None = None
    # Whether each request supplies its classes. The head is then a placeholder.
    takes_classes: bool = False
    # The ImageNet subset with `class_count` classes. Used if `labels` is None and the network
    # classifies the sample images correctly.
    imagenet_labels: Labels | None = None
    # The module path of a linear head that follows parameterless layers inside a `Sequential`.
    wrapped_head_path: str | None = None


def parse_config_labels(config: Mapping[str, Any], class_count: int) -> Labels | None:
    """Return the labels declared in a timm or transformers config.json."""
    declared = {**config.get("pretrained_cfg", {}), **config}
    names = declared.get("id2label") or declared.get("label_names") or declared.get("labels")
    label2id = declared.get("label2id")
    if label2id and all(map(PLACEHOLDER_PATTERN.fullmatch, map(str, _get_values(names)))):
        names = label2id if len(label2id) == class_count else names
    descriptions = declared.get("label_descriptions") or {}
    if not names:
        return None
    labels = parse_checkpoint_labels(names, descriptions, class_count)
    # The transformers format has no key for the class directory names, so `train` adds this one.
    ids = declared.get("label_ids") or ()
    return Labels(labels.names, tuple(ids)) if len(ids) == class_count else labels


def _get_values(names: Any) -> Iterable[object]:
    return names.values() if isinstance(names, Mapping) else names or ()


def create_missing_head_error() -> ModelError:
    return ModelError(
        "the model is a backbone with no classifier head; train one for your classes with "
        "`mixserve train DATA --from MODEL --out DIR`."
    )


def get_flag_name(field_name: str) -> str:
    return "--image-size" if field_name == "size" else f"--{field_name.replace('_', '-')}"
