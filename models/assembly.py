"""Assemble a `Model` from a loaded checkpoint: resolve its labels, and trace one forward pass."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from models.artifacts import (
    ModelArtifacts,
)
from models.errors import ModelError, get_first_line
from models.formats.common import LoadedCheckpoint, LoadOptions, get_flag_name
from models.head_activation import apply_head_activation
from models.heatmaps import select_feature_map
from models.labels import (
    Labels,
    build_numbered_labels,
    infer_imagenet_labels,
    parse_checkpoint_labels,
)
from models.metadata import LayerProfile, ModelMetadata
from models.model import Model
from models.network import Network
from models.normalize import PixelNormalizer
from models.ood import OOD_DETECTOR_FILE, OodDetector
from models.preprocessing import Activation
from models.sample_images import generate_probe_images
from models.structure import StructureInspector
from models.summary import profile_layers
from models.text_encoder import DEFAULT_PROMPT
from models.training_record import TrainingRecord
from models.verification import recognizes_samples

if TYPE_CHECKING:
    from models.onnx_graph import OnnxGraph

VERSION_DIGITS = 12


def assemble_model(
    artifacts: ModelArtifacts, options: LoadOptions, checkpoint: LoadedCheckpoint
) -> Model:
    """Resolve the activation and labels, trace the network, and build its `ModelMetadata`."""
    activation = (
        options.activation
        or checkpoint.activation
        or _infer_activation(artifacts.config, checkpoint)
    )
    if activation == "softmax" and checkpoint.class_count == 1:
        raise ModelError(
            "softmax of a single output is always 1; use --activation sigmoid or none."
        )
    declared_labels = (
        None if options.new_head_class_count else _get_declared_labels(artifacts, checkpoint)
    )
    is_binary = checkpoint.class_count == 1 and activation == "sigmoid"
    labels = declared_labels or build_numbered_labels(2 if is_binary else checkpoint.class_count)
    preprocessing = checkpoint.preprocessing
    network = checkpoint.network
    if len(labels.names) != checkpoint.class_count:
        network = _expand_binary_head(checkpoint, is_binary)

    layers: list[LayerProfile] = []
    patch_shapes = checkpoint.patch_shapes
    parameter_count = checkpoint.parameter_count
    assumptions = dict(checkpoint.other_assumptions)
    if isinstance(network, nn.Module):
        if not options.new_head_class_count and (
            checkpoint.wrapped_head_path or options.head_activation
        ):
            traced_network, _ = _trace_network(network, checkpoint)
            assumptions |= apply_head_activation(traced_network, checkpoint, options)
        network, layers = _trace_network(network, checkpoint)
        parameter_count = sum(layer.parameters for layer in layers)
        patch_shapes = network.structure.patch_shapes
        logit_count = network.structure.class_count
        if logit_count != len(labels.names):
            raise ModelError(
                f"the network outputs {logit_count} logits for {len(labels.names)} classes; "
                "export the model to ONNX."
            )

    assumed_fields = checkpoint.assumed_fields - options.get_overridden_fields()
    imagenet = checkpoint.imagenet_labels or infer_imagenet_labels(checkpoint.class_count)
    if not declared_labels and "labels" in assumed_fields:
        assumptions["labels"] = "numbered"
    if not declared_labels and imagenet and not options.new_head_class_count:
        if recognizes_samples(network, preprocessing, imagenet):
            labels = imagenet
            if "labels" in assumed_fields:
                assumptions["labels"] = "ImageNet's"
        else:
            assumptions["labels"] = "numbered, since ImageNet's do not fit the sample images"

    ood_content = None if options.new_head_class_count else artifacts.ood_detector_bytes
    if ood_content and "embedding" not in network.output_names:
        raise ModelError(
            f"{OOD_DETECTOR_FILE} requires an embedding output, which this ONNX file lacks; "
            "serve the model directory, or create the file with `mixserve export`."
        )
    confidence_threshold = options.confidence_threshold
    if confidence_threshold is None:
        confidence_threshold = artifacts.config.get("min_probability")
    if confidence_threshold is not None and activation == "none":
        raise ModelError(
            f"the confidence threshold min_probability={confidence_threshold} requires "
            "probabilities, but the activation is none; add --activation."
        )

    prompt = (options.prompt or DEFAULT_PROMPT) if checkpoint.text_encoder else None
    field_values = preprocessing.model_dump() | {"activation": activation}
    assumed_values = {name: value for name, value in field_values.items() if name in assumed_fields}
    metadata = ModelMetadata(
        name=artifacts.name,
        architecture=checkpoint.architecture,
        preprocessing=preprocessing,
        labels=Labels((), ()) if checkpoint.takes_classes else labels,
        activation=activation,
        sha256=artifacts.sha256,
        version=_compute_version(artifacts, options, checkpoint, labels, activation, prompt),
        output_names=tuple(network.output_names),
        parameter_count=parameter_count,
        layers=layers,
        patch_shapes=patch_shapes,
        assumptions=_format_as_flags(assumed_values) | assumptions,
        ood_detector=OodDetector.from_bytes(ood_content) if ood_content else None,
        confidence_threshold=confidence_threshold,
        training_record=TrainingRecord.from_bytes(artifacts.training_record_bytes)
        if artifacts.training_record_bytes
        else None,
        prompt=prompt if checkpoint.takes_classes else None,
    )
    return Model(metadata, network, checkpoint.serializer, checkpoint.text_encoder)


def _compute_version(
    artifacts: ModelArtifacts,
    options: LoadOptions,
    checkpoint: LoadedCheckpoint,
    labels: Labels,
    activation: Activation,
    prompt: str | None,
) -> str:
    """Return `model_version`: a hash of every input that affects a prediction."""
    components: list[object] = [
        artifacts.sha256,
        artifacts.config,
        checkpoint.architecture,
        labels.names,
        activation,
        checkpoint.preprocessing.model_dump(),
    ]
    if artifacts.ood_detector_bytes and not options.new_head_class_count:
        components.append(_compute_sha256(artifacts.ood_detector_bytes))
    if artifacts.adapter:
        components.append(artifacts.adapter.config)
    if artifacts.sidecar_metadata:
        components.append(artifacts.sidecar_metadata)
    if checkpoint.text_encoder:
        components += [prompt, *map(_compute_sha256, artifacts.tokenizer_files.values())]
    if options.confidence_threshold is not None:
        components.append(options.confidence_threshold)
    if options.head_activation not in (None, "none"):
        components.append(options.head_activation)
    if options.new_head_class_count:
        components.append("untrained")
    return _compute_sha256(json.dumps(components, sort_keys=True).encode())[:VERSION_DIGITS]


def _compute_sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _get_declared_labels(artifacts: ModelArtifacts, checkpoint: LoadedCheckpoint) -> Labels | None:
    """Return the labels from --labels, the checkpoint or a sidecar file, in that priority."""
    labels = checkpoint.labels
    if artifacts.label_file:
        return artifacts.label_file.parse_labels(checkpoint.class_count, labels)
    sidecar_file = artifacts.sidecar_label_file
    if sidecar_file and not checkpoint.text_encoder and (not labels or labels.are_placeholders()):
        try:
            names = sidecar_file.parse_labels(checkpoint.class_count).names
        except ModelError as error:
            raise ModelError(
                f"{error} If the file belongs to another model, move it out of the directory."
            ) from error
        return parse_checkpoint_labels(list(names), {}, len(names))
    return labels


def _expand_binary_head(checkpoint: LoadedCheckpoint, is_sigmoid: bool) -> "nn.Module | OnnxGraph":
    """Expand a single logit z into (-z, z), whose sigmoids are (1 - p, p)."""
    network = checkpoint.network
    if not is_sigmoid:
        raise ModelError("2 labels for 1 output require the sigmoid activation; provide 1 label.")
    if not isinstance(network, nn.Module):
        return replace(network, is_binary=True)
    traced_network, _ = _trace_network(network, checkpoint)
    if not traced_network.structure.has_linear_head:
        raise ModelError(
            "the model's single output does not come from a linear layer; "
            "provide 1 label with --labels."
        )
    for head in traced_network.get_heads():
        head.out_features = head.out_channels = 2
        for parameter in head.parameters():
            parameter.data = torch.cat([-parameter.data, parameter.data])
    return network


@torch.no_grad()
def _trace_network(
    module: nn.Module, checkpoint: LoadedCheckpoint
) -> tuple[Network, list[LayerProfile]]:
    """Run `module` on a probe image to determine its structure and summarize its layers."""
    preprocessing = checkpoint.preprocessing
    # torch's fused `MultiheadAttention` fast path supports neither FLOP counting nor export.
    torch.backends.mha.set_fastpath_enabled(False)
    shape = (preprocessing.height, preprocessing.width)
    normalizer = PixelNormalizer(preprocessing, checkpoint.channel_count)
    images = normalizer(torch.from_numpy(generate_probe_images(*shape, 1)[0])[None])
    module.eval().requires_grad_(False)
    try:
        with StructureInspector(module, images) as tracer:
            layers, logits = profile_layers(module, images)
    except (RuntimeError, ValueError, AssertionError, TypeError) as error:
        raise ModelError(
            f"the forward pass failed on a {shape[0]}x{shape[1]} image ({get_first_line(error)}); "
            "pass the training resolution as --image-size."
        ) from error
    if logits.ndim != 2:
        raise ModelError(
            f"the output shape is {list(logits.shape)}, expected [batch, classes]; "
            "pass an image classifier."
        )
    structure = select_feature_map(tracer.infer_structure(logits), checkpoint.architecture, module)
    return Network(module, normalizer, structure, shape), layers


def _infer_activation(config: dict[str, Any], checkpoint: LoadedCheckpoint) -> Activation:
    """Return the activation that the transformers pipeline would apply."""
    problem_type = config.get("problem_type")
    if problem_type == "regression":
        return "none"
    is_sigmoid = problem_type == "multi_label_classification" or checkpoint.class_count == 1
    return "sigmoid" if is_sigmoid else "softmax"


def _format_as_flags(values: Mapping[str, Any]) -> dict[str, str]:
    """Map each field's command-line flag to its value in command-line syntax."""

    def format_value(field_name: str, value: Any) -> str:
        if isinstance(value, tuple):
            separator = "x" if field_name == "size" else ","
            return separator.join(f"{number:g}" for number in value)
        return value.lower() if field_name == "channel_order" else str(value)

    return {get_flag_name(name): format_value(name, value) for name, value in values.items()}
