"""Load an ONNX file from `mixserve export`, without its pre- and postprocessing nodes."""

import json
import math
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from models.artifacts import ModelArtifacts
from models.errors import ModelError
from models.formats.common import LoadedCheckpoint, LoadOptions
from models.labels import Labels
from models.metadata import PatchShapes
from models.normalize import PixelNormalizer
from models.onnx_graph import OnnxGraph
from models.ood import OodDetector
from models.preprocessing import Preprocessing

EXPORT_FORMAT_VERSION = 1
# The name prefix of every node and tensor that the export adds around the network.
EXPORT_NAME_PREFIX = "mixserve/"
# The value of each of these metadata keys is JSON.
METADATA_KEYS = (
    "labels",
    "activation",
    "min_probability",
    "familiarity_threshold",
    "mixserve_export",
)


def extract_export_metadata(artifacts: ModelArtifacts) -> ModelArtifacts:
    """Replace the sidecar files of an export with its embedded metadata, which is complete.

    Return `artifacts` unchanged for any other ONNX file.
    """
    content = next(iter(artifacts.weight_files.values()))
    if b"mixserve_export" not in content:
        return artifacts
    model = onnx.load_from_string(content)
    properties = {entry.key: entry.value for entry in model.metadata_props}
    if "mixserve_export" not in properties:
        return artifacts
    config = {key: json.loads(properties[key]) for key in METADATA_KEYS if key in properties}
    format_version = config["mixserve_export"]["format"]
    if format_version > EXPORT_FORMAT_VERSION:
        raise ModelError(
            f"the file has export format {format_version}, but this version supports "
            f"up to {EXPORT_FORMAT_VERSION}; upgrade mixserve."
        )
    has_ood_detector = "familiarity_threshold" in config
    return replace(
        artifacts,
        config=config,
        processor_config={},
        sidecar_metadata={},
        sidecar_label_file=None,
        ood_detector_bytes=_extract_ood_detector(model.graph, config) if has_ood_detector else None,
        training_record_bytes=None,
    )


def _extract_ood_detector(graph: onnx.GraphProto, config: dict[str, Any]) -> bytes:
    """Return the serialized `OodDetector` that is embedded in `graph`."""
    tensors = {
        tensor.name.removeprefix(EXPORT_NAME_PREFIX): numpy_helper.to_array(tensor)
        for tensor in graph.initializer
        if tensor.name.startswith(EXPORT_NAME_PREFIX)
    }
    return OodDetector(
        reference_embeddings=tensors["references"].T,
        threshold=config["familiarity_threshold"],
        center=tensors.get("centre"),
        uncentered_threshold=config["mixserve_export"]["familiarity_floor"],
    ).to_bytes()


def load_checkpoint(artifacts: ModelArtifacts, options: LoadOptions) -> LoadedCheckpoint:
    if options.overrides.keys() - {"white_level"}:
        raise ModelError(
            "an exported model includes its preprocessing; remove the preprocessing flags."
        )
    config = artifacts.config
    export_config = config["mixserve_export"]
    preprocessing = Preprocessing(**export_config["preprocessing"]).replace(**options.overrides)
    model = onnx.load_from_string(next(iter(artifacts.weight_files.values())))
    graph = model.graph
    for elements in (graph.node, graph.initializer):
        for index in reversed(range(len(elements))):
            if elements[index].name.startswith(EXPORT_NAME_PREFIX):
                del elements[index]
    shape = ("batch", preprocessing.height, preprocessing.width, 3)
    graph.input[0].CopyFrom(helper.make_tensor_value_info("pixels", TensorProto.UINT8, shape))
    network = OnnxGraph(
        content=b"",
        files={},
        # The identity, because the graph includes the normalization.
        normalizer=PixelNormalizer(
            Preprocessing(size=preprocessing.size, mean=(0,), std=(1 / 255,)), 3
        ),
        input_name="pixels",
        input_type=np.dtype(np.uint8),
        channels_last=True,
        fixed_batch_size=None,
        embedding_width=export_config["embedding_width"],
    )
    del graph.output[:]
    graph.output.extend(map(helper.make_empty_tensor_value_info, network.output_names))
    patch_shapes = export_config["patch_shapes"]
    return LoadedCheckpoint(
        replace(network, content=model.SerializeToString()),
        export_config["architecture"],
        preprocessing,
        len(config["labels"]),
        labels=Labels(tuple(config["labels"]), tuple(export_config["label_ids"])),
        activation=config["activation"],
        parameter_count=sum(math.prod(tensor.dims) for tensor in graph.initializer),
        patch_shapes=PatchShapes(**patch_shapes) if patch_shapes else None,
    )
