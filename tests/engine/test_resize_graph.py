"""Per-pixel parity of the exported resize with Pillow's, in ONNX Runtime and OpenVINO."""

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper
from PIL import Image

from app.engine.backends.open_vino import get_core
from app.export.builder import GraphBuilder
from app.export.resize import add_preprocessing
from models import cropping
from models.preprocessing import Preprocessing


def build_graph(preprocessing):
    image = helper.make_tensor_value_info("image", TensorProto.UINT8, [1, "height", "width", 3])
    graph = helper.make_graph(
        [], "resize", [image], [helper.make_empty_tensor_value_info("pixels")]
    )
    builder = GraphBuilder(graph)
    add_preprocessing(builder, preprocessing)
    graph.node.extend(builder.nodes)
    opsets = [helper.make_opsetid("", 20)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=9).SerializeToString()


@pytest.mark.parametrize("interpolation", ["nearest", "bilinear", "bicubic"])
@pytest.mark.parametrize(
    "settings",
    [
        {"size": 32},
        {"size": 32, "crop_mode": "center", "crop_pct": 0.875},
        {"size": 32, "crop_mode": "center", "crop_pct": 0.9, "crop_rounding": "down"},
        {"size": (24, 40), "crop_mode": "center"},
        {"size": 32, "crop_mode": "center", "crop_pct": 1.2},
        {"size": 32, "crop_mode": "border", "crop_pct": 0.95},
    ],
    ids=str,
)
def test_pixels_match_pillow(settings, interpolation):
    preprocessing = Preprocessing(interpolation=interpolation, **settings)
    graph = build_graph(preprocessing)
    session = onnxruntime.InferenceSession(graph)
    core = get_core()
    compiled_model = core.compile_model(
        core.read_model(graph), "CPU", {"INFERENCE_PRECISION_HINT": "f32"}
    )
    generator = np.random.default_rng(0)
    sizes = [generator.integers(side, 2 * side, 2).tolist() for side in range(10, 110, 5)]
    for height, width in [(32, 32), (1, 1), *sizes]:
        pixels = generator.integers(0, 256, (1, height, width, 3), np.uint8)
        image = Image.fromarray(pixels[0])
        crop = cropping.resize_and_crop(image, preprocessing, image.size, (0, 0, *image.size))
        expected = np.asarray(cropping.pad_crop(crop, preprocessing)).astype(int)
        for actual in (session.run(None, {"image": pixels})[0], compiled_model(pixels)[0]):
            differences = np.abs(actual[0] - expected)
            if interpolation == "nearest":
                # Pillow breaks ties by accumulated rounding error.
                assert (differences > 0).mean() < 0.2, (height, width)
            else:
                assert differences.max() <= 2, (height, width)
                assert differences.mean() < 0.1, (height, width)
