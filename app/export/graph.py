"""Add the service's preprocessing and postprocessing to a network's ONNX graph."""

import json
from dataclasses import asdict
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from app.engine.graphs.export import export_network
from app.export.builder import GraphBuilder
from app.export.resize import add_preprocessing
from models.formats.exported import EXPORT_FORMAT_VERSION
from models.metadata import ModelMetadata
from models.network import Network
from models.ood import OodDetector

ACTIVATION_OPERATORS = {"softmax": "Softmax", "sigmoid": "Sigmoid", "none": "Identity"}


def build_standalone_graph(network: Network, metadata: ModelMetadata) -> bytes:
    """Return a self-contained ONNX file that maps an RGB image of any size to probabilities."""
    onnx_model = onnx.load_from_string(export_network(network, int8=False))
    graph = onnx_model.graph
    node = GraphBuilder(graph)
    add_preprocessing(node, metadata.preprocessing)
    node.nodes += graph.node
    scores = node(ACTIVATION_OPERATORS[metadata.activation], "logits", output="probabilities")
    output_shapes = {scores: [1, len(metadata.labels.names)]}
    if metadata.ood_detector:
        similarity = _add_ood_similarity(node, metadata.ood_detector)
        output_shapes[similarity] = [1]
    inputs = [helper.make_tensor_value_info("image", TensorProto.UINT8, [1, "height", "width", 3])]
    outputs = [
        helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)
        for name, shape in output_shapes.items()
    ]
    graph.CopyFrom(helper.make_graph(node.nodes, "mixserve", inputs, outputs, graph.initializer))
    properties = {
        key: json.dumps(value)
        for key, value in _build_properties(network, metadata).items()
        if value is not None
    }
    helper.set_model_props(onnx_model, properties)
    return bytes(onnx_model.SerializeToString())


def _build_properties(network: Network, metadata: ModelMetadata) -> dict[str, object]:
    ood_detector = metadata.ood_detector
    return {
        "labels": metadata.labels.names,
        "activation": metadata.activation,
        "min_probability": metadata.confidence_threshold,
        "familiarity_threshold": ood_detector.threshold if ood_detector else None,
        "mixserve_export": {
            "format": EXPORT_FORMAT_VERSION,
            "architecture": metadata.architecture,
            "familiarity_floor": ood_detector.uncentered_threshold if ood_detector else None,
            "label_ids": metadata.labels.ids,
            "preprocessing": metadata.preprocessing.model_dump(),
            "patch_shapes": metadata.patch_shapes and asdict(metadata.patch_shapes),
            "embedding_width": sum(head.weight.shape[1] for head in network.get_heads()),
        },
    }


def _add_ood_similarity(node: GraphBuilder, ood_detector: OodDetector) -> str:
    """Add the output `familiarity`: the k-NN similarity that `OodDetector` computes."""

    def add_max_cosine(query: str, references: Any) -> str:
        return node("ReduceMax", node("MatMul", query, references), [1], keepdims=0)

    one = np.float32(1)
    unit_embedding = node("LpNormalization", "embedding")
    references = node.add_constant(ood_detector.reference_embeddings.T, "references")
    uncentered_cosine = add_max_cosine(unit_embedding, references)
    if ood_detector.center is None:
        return node("Min", uncentered_cosine, one, output="familiarity")
    center = node.add_constant(ood_detector.center, "centre")
    centered_embedding = node("LpNormalization", node("Sub", unit_embedding, center))
    distance = node(
        "Mul", node("Sub", one, uncentered_cosine), np.float32(ood_detector.distance_scale)
    )
    upper_bound = node("Sub", one, distance)
    centered_cosine = add_max_cosine(centered_embedding, ood_detector.centered_references.T)
    return node("Min", centered_cosine, upper_bound, one, output="familiarity")
