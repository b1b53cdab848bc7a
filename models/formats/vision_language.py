"""Load CLIP or SigLIP in the transformers format, with a zero-shot head or a linear probe."""

import hashlib
import json
import tempfile
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional

from models.artifacts import ModelArtifacts
from models.errors import ModelError
from models.formats.common import (
    LoadedCheckpoint,
    LoadOptions,
    create_missing_head_error,
    parse_config_labels,
)
from models.formats.image_processor import infer_processor_preprocessing
from models.formats.tensor_files import StateDict, read_checkpoint
from models.formats.transformers import (
    load_from_state_dict,
    parse_transformers_config,
    serialize_transformers_model,
)
from models.labels import Labels
from models.preprocessing import Preprocessing
from models.text_encoder import DEFAULT_PROMPT, TextEncoder, build_prompts

# The class names of the image encoder and the text encoder, by model family.
ENCODER_CLASSES = {
    "clip": ("CLIPVisionModelWithProjection", "CLIPTextModelWithProjection"),
    "siglip": ("SiglipVisionModel", "SiglipTextModel"),
}
# The classes used for the precision check if each request supplies its classes.
PLACEHOLDER_CLASSES = ("astronaut", "cat", "coffee", "rocket", "dog")


class ImageEncoderClassifier(nn.Module):
    """An image encoder whose L2-normalized embedding is the input of a linear head."""

    def __init__(self, encoder: Any, class_count: int) -> None:
        super().__init__()
        # The attribute names are the layer names in `/model-info`.
        self.tower = encoder
        is_projected = hasattr(encoder, "visual_projection")
        width = encoder.config.projection_dim if is_projected else encoder.config.hidden_size
        self.classifier = nn.Linear(width, class_count)

    def forward(self, images: Tensor) -> Tensor:
        embedding = functional.normalize(_get_embedding(self.tower(images)).float())
        logits: Tensor = self.classifier(embedding)
        return logits


def load_checkpoint(artifacts: ModelArtifacts, options: LoadOptions) -> LoadedCheckpoint:
    config = parse_transformers_config(artifacts.config)
    state_dict = read_checkpoint(artifacts).state_dict
    vision_config = getattr(config, "vision_config", config)
    family = config.model_type.partition("_")[0]
    text_encoder = None
    if vision_config is not config:
        if family == "clip":
            vision_config.projection_dim = config.projection_dim
            config.text_config.projection_dim = config.projection_dim
        text_encoder = _create_text_encoder(artifacts, options, config, state_dict)

    head = {name: state_dict.pop(f"classifier.{name}", None) for name in ("weight", "bias")}
    labels = None
    takes_classes = False
    if options.new_head_class_count:
        class_count = options.new_head_class_count
    elif text_encoder:
        labels = _get_zero_shot_labels(artifacts, options)
        takes_classes = not labels
        class_names = labels.names if labels else PLACEHOLDER_CLASSES
        prompts = build_prompts(class_names, options.prompt or DEFAULT_PROMPT)
        zero_shot_weights = text_encoder.encode_prompts_cached(prompts)
        class_count = len(class_names)
        head = {
            "weight": torch.tensor(zero_shot_weights),
            "bias": torch.full((class_count,), text_encoder.logit_bias),
        }
    elif head["bias"] is not None:
        class_count = len(head["bias"])
        labels = parse_config_labels(artifacts.config, class_count)
    else:
        raise create_missing_head_error()

    image_encoder = _load_encoder(ENCODER_CLASSES[family][0], vision_config, state_dict)
    module = ImageEncoderClassifier(image_encoder, class_count)
    if not options.new_head_class_count:
        module.classifier.load_state_dict(head)
    overrides = {"white_level": artifacts.config.get("white_level"), **options.overrides}
    preprocessing, assumed_fields = infer_processor_preprocessing(
        artifacts.processor_config, family, 3, overrides
    )
    return LoadedCheckpoint(
        module,
        vision_config.model_type,
        preprocessing,
        class_count,
        labels=labels,
        assumed_fields=assumed_fields,
        activation="softmax" if text_encoder else None,
        serializer=partial(_serialize_model, module, artifacts.processor_config),
        text_encoder=text_encoder,
        takes_classes=takes_classes,
    )


def _get_zero_shot_labels(artifacts: ModelArtifacts, options: LoadOptions) -> Labels | None:
    """Return the classes from --labels, --classes or `options.default_classes`, if any."""
    if artifacts.label_file and options.classes:
        raise ModelError("--classes and --labels both specify the classes; pass only one of them.")
    names = artifacts.label_file.parse_labels().names if artifacts.label_file else options.classes
    names = names or options.default_classes
    return Labels(names, names) if names else None


def _get_embedding(output: Any) -> Tensor:
    keys = ("image_embeds", "text_embeds", "pooler_output")
    embedding: Tensor = next(output[key] for key in keys if key in output)
    return embedding


def _load_encoder(class_name: str, config: Any, state_dict: StateDict) -> Any:
    encoder_class = getattr(transformers, class_name)
    encoder, uninitialized_keys, _ = load_from_state_dict(encoder_class, config, state_dict)
    if uninitialized_keys:
        raise ModelError(
            f"tensor {uninitialized_keys[0]} is missing, or its shape does not match config.json; "
            "save the model again with save_pretrained."
        )
    return encoder.eval()


def _create_text_encoder(
    artifacts: ModelArtifacts, options: LoadOptions, config: Any, state_dict: StateDict
) -> TextEncoder:
    """Create the lazily built text encoder, and remove its tensors from `state_dict`."""
    if not artifacts.tokenizer_files.keys() & {"tokenizer.json", "vocab.json", "spiece.model"}:
        raise ModelError(
            "tokenizer.json is missing; save the processor or tokenizer in the model directory."
        )
    files = {**artifacts.tokenizer_files, "config.json": json.dumps(artifacts.config).encode()}
    text_state = {key: state_dict.pop(key) for key in list(state_dict) if key.startswith("text_")}

    def build_components() -> tuple[Any, Callable[..., Tensor]]:
        with tempfile.TemporaryDirectory() as directory:
            for filename, content in files.items():
                Path(directory, filename).write_bytes(content)
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                directory, trust_remote_code=False
            )
        encoder = _load_encoder(
            ENCODER_CLASSES[config.model_type][1], config.text_config, text_state
        )
        return tokenizer, lambda token_ids: _get_embedding(encoder(token_ids))

    cache_key_parts = [artifacts.sha256, version("transformers")]
    cache_key_parts += [hashlib.sha256(content).hexdigest() for content in files.values()]
    return TextEncoder(
        build_components,
        " ".join(cache_key_parts),
        options.cache_lookup,
        config.text_config.max_position_embeddings,
        float(state_dict["logit_scale"].exp()),
        float(state_dict.get("logit_bias", 0)),
    )


def _serialize_model(
    module: ImageEncoderClassifier,
    processor_config: dict[str, Any],
    labels: Labels,
    preprocessing: Preprocessing,
) -> dict[str, bytes]:
    """Serialize the image encoder as transformers does, adding the head's weight and bias."""
    files = serialize_transformers_model(module.tower, processor_config, labels, preprocessing)
    state_dict = safetensors.torch.load(files["model.safetensors"])
    state_dict |= module.classifier.state_dict(prefix="classifier.")
    return files | {"model.safetensors": safetensors.torch.save(state_dict, {"format": "pt"})}
