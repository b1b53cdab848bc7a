"""Load an ONNX file with one image input and one output of class scores."""

import dataclasses
import math
from typing import Any

import numpy as np
import onnx
from onnx import helper

from models.artifacts import ModelArtifacts, is_timm_config
from models.errors import ModelError, get_first_line
from models.formats.checkpoint_metadata import CheckpointMetadata
from models.formats.common import (
    DECLARABLE_FIELDS,
    PREPROCESSING_FIELDS,
    LoadedCheckpoint,
    LoadOptions,
    parse_config_labels,
)
from models.formats.onnx_metadata import parse_onnx_preprocessing
from models.formats.timm_config import (
    build_timm_preprocessing,
    get_pretrained_config,
    get_undeclared_fields,
)
from models.normalize import PixelNormalizer
from models.onnx_graph import OnnxGraph, open_session
from models.preprocessing import Activation, Preprocessing
from models.sample_images import generate_probe_images

ACTIVATION_OPS: dict[str, Activation] = {"Softmax": "softmax", "Sigmoid": "sigmoid"}
# Operators that may follow the final activation without changing the meaning of its output.
PASSTHROUGH_OPS = {
    *("Identity", "Cast", "Flatten", "Reshape", "Squeeze", "Unsqueeze"),
    *("QuantizeLinear", "DequantizeLinear"),
}
# Operators that turn probabilities into custom scores, such as percentages or a single class's.
POSTPROCESSING_OPS = {"Mul", "Div", "Clip", "Round", "Slice", "Gather", "Transpose"}


def load_checkpoint(artifacts: ModelArtifacts, options: LoadOptions) -> LoadedCheckpoint:
    (_, content), *external_files = artifacts.weight_files.items()
    model = onnx.load_from_string(content)
    graph = model.graph
    initializer_names = {tensor.name for tensor in graph.initializer}
    inputs = [value for value in graph.input if value.name not in initializer_names]
    if len(inputs) != 1 or len(graph.output) != 1:
        raise ModelError(
            f"the graph has {len(inputs)} inputs and {len(graph.output)} outputs; "
            "export it with one image input and one output of class scores."
        )
    tensor_type = inputs[0].type.tensor_type
    input_dtype = helper.tensor_dtype_to_np_dtype(tensor_type.elem_type)
    if input_dtype not in (np.float16, np.float32, np.float64, np.uint8):
        raise ModelError(
            f"the input dtype is {input_dtype}; export the model with a float or uint8 input."
        )
    output_dtype = helper.tensor_dtype_to_np_dtype(graph.output[0].type.tensor_type.elem_type)
    if output_dtype.kind != "f":
        raise ModelError(
            f"the output dtype is {output_dtype}; export the model with one float score per class."
        )
    input_shape = [dimension.dim_value for dimension in tensor_type.shape.dim]
    batch_size, channel_count, size, is_channels_last = _parse_input_shape(input_shape, artifacts)

    properties = {entry.key: entry.value for entry in model.metadata_props}
    sidecar_metadata = dict(artifacts.sidecar_metadata)
    properties = sidecar_metadata.pop("metadata_properties.json", {}) | properties
    metadata = CheckpointMetadata(
        {"metadata": properties, **sidecar_metadata}, options.get_overridden_fields()
    )
    declared = metadata.parse_fields() | parse_onnx_preprocessing(
        properties, options.get_overridden_fields()
    )
    activation = _strip_activation(graph) or declared.get("activation")
    declared.pop("activation", None)
    if size:
        declared["size"] = size
    preprocessing, assumed_fields = _resolve_preprocessing(
        artifacts, options, channel_count, declared, input_dtype == np.uint8
    )

    network = OnnxGraph(
        content=model.SerializeToString(),
        files=dict(external_files),
        normalizer=PixelNormalizer(preprocessing, channel_count),
        input_name=inputs[0].name,
        input_type=input_dtype,
        channels_last=is_channels_last,
        fixed_batch_size=batch_size,
    )
    scores = _run_probe_images(network, preprocessing)
    class_count = scores.shape[1]
    if (
        not activation
        and class_count > 1
        and scores.min() >= 0
        and np.allclose(scores.sum(1), 1, 0.01)
    ):
        network = dataclasses.replace(network, outputs_probabilities=True)
        activation = "softmax"
    labels = parse_config_labels(artifacts.config, class_count) or metadata.parse_labels(
        class_count
    )
    if not artifacts.config:
        assumed_fields |= (
            DECLARABLE_FIELDS - PREPROCESSING_FIELDS - ({"activation"} if activation else set())
        )
    return LoadedCheckpoint(
        network,
        "onnx",
        preprocessing,
        class_count,
        channel_count,
        labels,
        assumed_fields,
        activation=activation,
        parameter_count=sum(math.prod(tensor.dims) for tensor in graph.initializer),
    )


def _parse_input_shape(
    shape: list[int], artifacts: ModelArtifacts
) -> tuple[int | None, int, tuple[int, int] | None, bool]:
    """Return the static batch size, channel count, static image size, and whether it is NHWC."""
    # A dynamic dimension has the value 0 or -1.
    shape = [max(length, 0) for length in shape]
    if len(shape) == 4 and not any(shape[1:]) and artifacts.processor_config:
        shape[1] = artifacts.config.get("num_channels", 3)
    if len(shape) != 4 or not {shape[1], shape[3]} & {1, 3}:
        raise ModelError(
            f"the input shape is {[length or '?' for length in shape]}; "
            "export the model for a batch of RGB or grayscale images, NCHW or NHWC."
        )
    is_channels_last = shape[1] not in (1, 3)
    channel_count, height, width = (shape[3], *shape[1:3]) if is_channels_last else shape[1:]
    size = (height, width) if height and width else None
    return shape[0] or None, channel_count, size, is_channels_last


def _resolve_preprocessing(
    artifacts: ModelArtifacts,
    options: LoadOptions,
    channel_count: int,
    declared: dict[str, Any],
    is_uint8_input: bool,
) -> tuple[Preprocessing, frozenset[str]]:
    """Return the preprocessing and its assumed fields. `declared` comes from the ONNX file."""
    overrides = {
        "white_level": artifacts.config.get("white_level"),
        **declared,
        **options.overrides,
    }
    if is_uint8_input:
        if {"mean", "std"} & options.overrides.keys():
            raise ModelError("the graph takes unnormalized uint8 pixels; remove --mean and --std.")
        overrides |= {"mean": (0,), "std": (1 / 255,)}
    if is_timm_config(artifacts.config):
        preprocessing = build_timm_preprocessing(
            get_pretrained_config(artifacts.config), channel_count
        )
        return preprocessing.replace(**overrides), get_undeclared_fields(
            artifacts.config
        ).difference(overrides)
    if artifacts.processor_config:
        from models.formats.image_processor import infer_processor_preprocessing  # slow to import

        model_type = artifacts.config.get("model_type", "")
        preprocessing, assumed_fields = infer_processor_preprocessing(
            artifacts.processor_config, model_type, channel_count, overrides
        )
        return preprocessing, assumed_fields.difference(overrides)
    if not {"mean", "std"} <= overrides.keys():
        raise ModelError(
            "the ONNX file does not declare its normalization; pass --mean and --std on a scale "
            "of 0 to 1 (--mean 0 --std 1 only divides by 255), or put the model's config.json "
            "in the same directory."
        )
    if "size" not in overrides:
        raise ModelError("the graph has a dynamic input size; pass --image-size.")
    return Preprocessing(**overrides), PREPROCESSING_FIELDS.difference(overrides)


def _strip_activation(graph: onnx.GraphProto) -> Activation | None:
    """Make `graph` output the logits of its final activation, and return that activation.

    Return "none" and leave `graph` unchanged if it postprocesses the activation's output.
    """
    producers = {name: node for node in graph.node for name in node.output}
    node = producers.get(graph.output[0].name)
    is_postprocessed = False
    while node and node.op_type in PASSTHROUGH_OPS | POSTPROCESSING_OPS:
        is_postprocessed |= node.op_type in POSTPROCESSING_OPS
        parents = [producers.get(name) for name in node.input]
        computed = [parent for parent in parents if parent and parent.op_type != "Constant"]
        # A product of two computed tensors is part of the network, as in SiLU.
        is_gate = node.op_type in ("Mul", "Div") and len(computed) > 1
        node = computed[0] if computed and not is_gate else None
    if not node:
        return None
    activation = ACTIVATION_OPS.get(node.op_type.removeprefix("QLinear"))
    if not activation:
        return None
    if is_postprocessed:
        return "none"
    logits_name = node.input[0]
    if node.op_type.startswith("QLinear"):
        # The first three inputs are the 8-bit logits, their scale and their zero point.
        logits_name = f"{logits_name} as floats"
        graph.node.append(helper.make_node("DequantizeLinear", node.input[:3], [logits_name]))
    graph.output[0].CopyFrom(helper.make_empty_tensor_value_info(logits_name))
    return activation


def _run_probe_images(network: OnnxGraph, preprocessing: Preprocessing) -> np.ndarray[Any, Any]:
    """Run the graph on two probe images, and return the scores."""
    crops = generate_probe_images(preprocessing.height, preprocessing.width, 2)
    try:
        session = open_session(network.content, 1, files=network.files)
        return network.compute_logits(session, crops)
    except ModelError:
        raise
    except Exception as error:  # ONNX Runtime's exceptions have no common base class
        raise ModelError(
            f"ONNX Runtime cannot run the graph ({get_first_line(error)}); "
            "check --image-size, or export the model again."
        ) from error
