"""What the pipeline needs to know about a model, apart from its network."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from app.images.geometry import DecodeOptions
from models.heatmaps import TokenPooler, build_token_pooler
from models.metadata import ModelMetadata
from models.model import Model
from models.network import Network
from models.structure import FeatureMap
from models.type_aliases import FloatArray

PromptEncoder = Callable[[Sequence[str]], FloatArray]
# The fields of `ModelSpec` that hold weights. They stay in the process that loaded the model.
FUNCTION_FIELDS = ("encode_prompts", "pool_tokens")


@dataclass(frozen=True)
class ClassifierHead:
    """Class names, and the linear layer that maps an embedding to their logits."""

    class_names: Sequence[str]
    weight: FloatArray
    bias: FloatArray


@dataclass(frozen=True)
class ModelSpec:
    """A model without its network. Apart from `FUNCTION_FIELDS`, it can be pickled."""

    metadata: ModelMetadata
    decode_options: DecodeOptions
    # Both are set if the model has heat maps.
    feature_map: FeatureMap | None = None
    head: ClassifierHead | None = None
    # Set if the feature map is pooled by attention.
    pool_tokens: TokenPooler | None = None
    # Set if each request supplies its classes, whose logits are offset by `logit_bias`.
    encode_prompts: PromptEncoder | None = None
    logit_bias: float = 0


def build_model_spec(model: Model, decode_options: DecodeOptions) -> ModelSpec:
    spec = ModelSpec(model.metadata, decode_options)
    network = model.network
    if isinstance(network, Network) and network.structure.feature_map:
        parameters = (parameter.numpy() for parameter in network.get_head_parameters())
        spec = replace(
            spec,
            feature_map=network.structure.feature_map,
            head=ClassifierHead(model.metadata.labels.names, *parameters),
            pool_tokens=build_token_pooler(network, network.structure.feature_map),
        )
    # If the classes are fixed, the text encoder is not retained.
    if model.text_encoder and model.metadata.takes_classes:
        encoder = model.text_encoder
        spec = replace(spec, encode_prompts=encoder.encode_prompts, logit_bias=encoder.logit_bias)
    return spec
