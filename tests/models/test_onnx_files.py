"""Load user-supplied ONNX files, and compare with the torch modules they were exported from."""

import json
import shutil

import numpy as np
import onnx
import pytest
import torch
from onnxruntime import InferenceSession, quantization
from PIL import Image
from torch import nn
from torchvision import transforms

from app.engine.backends.onnx_file import OnnxFileRunner
from models import onnx_graph
from models.activation import apply_activation
from models.loading import load_model
from models.sample_images import generate_probe_images
from testkit.images import encode_image
from testkit.loading import compute_scores, get_load_error
from testkit.oracles import get_probabilities, read_config
from testkit.servers import REPO_ROOT, start_server

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

# The same images as uint8 HWC arrays, as a uint8 NCHW tensor, and normalized.
CROPS = generate_probe_images(8, 12, 5)
PIXELS = torch.from_numpy(np.stack(CROPS)).permute(0, 3, 1, 2)
INPUTS = (PIXELS / 255 - 0.5) / 0.25
NORMALIZATION = {"mean": (0.5,), "std": (0.25,)}
NORMALIZATION_FLAGS = ("--mean", "0.5", "--std", "0.25")
DYNAMIC_SIZE_AXES = {0: "batch", 2: "height", 3: "width"}


class SmallConvNet(nn.Module):
    def __init__(self, preprocess=None, postprocess=None, channel_count=3):
        super().__init__()
        torch.manual_seed(0)
        self.preprocess = preprocess or nn.Identity()
        self.postprocess = postprocess or nn.Identity()
        self.conv = nn.Conv2d(channel_count, 64, 3)
        self.head = nn.Linear(64, 4)
        self.eval().requires_grad_(False)
        self.head.weight.mul_(5)

    def forward(self, images):
        features = self.conv(self.preprocess(images)).relu().mean((2, 3))
        return self.postprocess(self.head(features))


EXPECTED_SCORES = SmallConvNet()(INPUTS).softmax(1).numpy()


@pytest.fixture
def export_onnx(tmp_path):
    def export_onnx(module=None, example_input=INPUTS[:1], dynamic_axes=None):
        path = tmp_path / "model.onnx"
        if dynamic_axes is None:
            dynamic_axes = {0: "batch"}
        options = {"input_names": ["x"], "dynamic_axes": {"x": dynamic_axes}, "dynamo": False}
        torch.onnx.export(module or SmallConvNet(), (example_input,), path, **options)
        return path

    return export_onnx


def compute_max_error(path, expected=EXPECTED_SCORES, overrides=NORMALIZATION):
    """Return the maximum absolute difference between the scores for `CROPS` and `expected`."""
    model = load_model(str(path), overrides=overrides)
    logits = OnnxFileRunner(model.network, 8, 1, "cpu").start_batch(CROPS)()["logits"]
    actual = apply_activation(logits, model.metadata.activation)
    return np.abs(actual - np.asarray(expected)).max()


def set_metadata(path, metadata):
    model = onnx.load(path)
    onnx.helper.set_model_props(model, metadata)
    onnx.save(model, path)


@pytest.mark.parametrize("fixed_batch_size", [None, 1, 4])
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("postprocess", [None, nn.Softmax(1)])
def test_input_layout_and_batch_size_are_detected(
    export_onnx, fixed_batch_size, channels_last, postprocess
):
    module = SmallConvNet(postprocess=postprocess)
    example_input = INPUTS[: fixed_batch_size or 2]
    if channels_last:
        module = SmallConvNet(lambda x: x.permute(0, 3, 1, 2), postprocess)
        example_input = example_input.permute(0, 2, 3, 1)
    path = export_onnx(module, example_input, dynamic_axes={} if fixed_batch_size else None)
    assert compute_max_error(path) < 1e-5


@pytest.mark.parametrize(
    "postprocess",
    [
        nn.LogSoftmax(1),
        lambda x: x.exp() / x.exp().sum(1, keepdim=True),
        lambda x: x[:, :, None, None].softmax(1).flatten(1),
        lambda x: x[:, None].softmax(2),
    ],
)
def test_softmax_is_applied_once(export_onnx, postprocess):
    assert compute_max_error(export_onnx(SmallConvNet(postprocess=postprocess))) < 1e-5


@pytest.mark.parametrize(
    "postprocess", [nn.Sigmoid(), lambda x: 100 * x.softmax(1), lambda x: x.softmax(1)[:, 1:]]
)
def test_scores_computed_by_graph_are_preserved(export_onnx, postprocess):
    module = SmallConvNet(postprocess=postprocess)
    assert compute_max_error(export_onnx(module), module(INPUTS)) < 1e-4


@pytest.mark.parametrize(
    ("label_text", "expected_names"),
    [("cat\ndog", ("cat", "dog")), ("", ("class_0", "class_1")), ("dog", ("dog",))],
)
def test_single_sigmoid_output_yields_one_score_per_label(export_onnx, label_text, expected_names):
    module = SmallConvNet(postprocess=lambda x: x[:, :1].sigmoid())
    path = export_onnx(module)
    if label_text:
        path.with_name("labels.txt").write_text(label_text)
    binary_scores = torch.cat([1 - module(INPUTS), module(INPUTS)], 1)
    assert compute_max_error(path, binary_scores[:, -len(expected_names) :]) < 1e-5
    assert load_model(str(path), overrides=NORMALIZATION).metadata.labels.names == expected_names


def test_quantized_softmax_is_applied_once(export_onnx):
    class CalibrationReader(quantization.CalibrationDataReader):
        feeds = iter([{"x": INPUTS.numpy()}])

        def get_next(self):
            return next(self.feeds, None)

    path = export_onnx(SmallConvNet(postprocess=nn.Softmax(1)))
    options = {"activation_type": quantization.QuantType.QUInt8, "reduce_range": True}
    quantization.quantize_static(
        path, path, CalibrationReader(), quantization.QuantFormat.QOperator, **options
    )
    assert "QLinearSoftmax" in [node.op_type for node in onnx.load(path).graph.node]
    [expected] = InferenceSession(path).run(None, {"x": INPUTS.numpy()})
    assert compute_max_error(path, expected) < 1 / 200


@pytest.mark.parametrize(
    ("pixel_range", "scale_to_unit_range"),
    [
        ("NominalRange_0_255", lambda x: x / 255),
        ("Normalized_1_1", lambda x: (x + 1) / 2),
        ("nominalrange_16_235", lambda x: (x - 16) / 219),
    ],
)
def test_pixel_format_and_range_metadata_are_applied(export_onnx, pixel_range, scale_to_unit_range):
    path = export_onnx(SmallConvNet(lambda x: (scale_to_unit_range(x).flip(1) - 0.5) / 0.25))
    set_metadata(path, {"Image.BitmapPixelFormat": "Bgr8", "Image.NominalPixelRange": pixel_range})
    assert compute_max_error(path, overrides={}) < 1e-5


def test_custom_vision_properties_file_is_applied(export_onnx):
    properties = {
        "CustomVision.Preprocess.CropMethod": "FullImageShorterSide",
        "CustomVision.Preprocess.NormalizeMean": "[0.5]",
        "CustomVision.Preprocess.NormalizeStd": "[0.25]",
        "Image.NominalPixelRange": "Normalized_0_1",
    }
    path = export_onnx()
    path.with_name("metadata_properties.json").write_text(json.dumps(properties))
    assert compute_max_error(path, overrides={}) < 1e-5
    assert load_model(str(path)).metadata.preprocessing.crop_mode == "center"


def test_channel_order_setting_supports_undeclared_bgr_input(export_onnx):
    path = export_onnx(SmallConvNet(lambda x: x.flip(1)))
    images = map(Image.fromarray, CROPS)
    actual, _ = compute_scores(images, path, channel_order="bgr", mean=0.5, std=0.25)
    assert actual == pytest.approx(EXPECTED_SCORES, abs=1e-5)


@pytest.mark.parametrize(
    "metadata",
    [
        {"Image.ColorSpaceGamma": "Linear"},
        {"Image.BitmapPixelFormat": "Yuv8"},
        {"CustomVision.Preprocess.CropMethod": "FullImageLongerSide"},
        {"task": "detect", "author": "Ultralytics"},
        {"letterbox": "true"},
    ],
)
def test_unsupported_metadata_error_names_key(export_onnx, metadata):
    path = export_onnx()
    set_metadata(path, metadata)
    unsupported_key = next(iter(metadata))
    assert unsupported_key in get_load_error(path, overrides=NORMALIZATION)


def test_custom_metadata_sets_normalization_and_labels(export_onnx):
    path = export_onnx()
    set_metadata(path, {"mean": "[0.5]", "std": "0.25", "labels": '["a","b","c","d"]'})
    assert compute_max_error(path, overrides={}) < 1e-5
    assert load_model(str(path)).metadata.labels.names == tuple("abcd")


def test_uint8_input_receives_unnormalized_pixels(export_onnx):
    path = export_onnx(SmallConvNet(lambda x: (x.float() / 255 - 0.5) / 0.25), PIXELS[:1])
    assert compute_max_error(path, overrides={}) < 1e-5
    assert "remove --mean and --std" in get_load_error(path, overrides=NORMALIZATION)


@pytest.mark.parametrize("postprocess", [None, nn.Softmax(1)])
def test_fp16_graph_matches_torch(export_onnx, postprocess):
    path = export_onnx(SmallConvNet(postprocess=postprocess).half(), INPUTS[:1].half())
    assert compute_max_error(path) < 3e-3


def test_dynamic_input_size_requires_image_size(export_onnx):
    path = export_onnx(dynamic_axes=DYNAMIC_SIZE_AXES)
    assert "--image-size" in get_load_error(path, overrides=NORMALIZATION)
    assert compute_max_error(path, overrides={**NORMALIZATION, "size": (8, 12)}) < 1e-5


def test_image_size_that_conflicts_with_graph_is_rejected(export_onnx):
    assert "--image-size" in get_load_error(export_onnx(), overrides={**NORMALIZATION, "size": 16})


def test_grayscale_graph_matches_torch(export_onnx):
    gray_pixels = np.stack([Image.fromarray(crop).convert("L") for crop in CROPS])
    inputs = (torch.from_numpy(gray_pixels)[:, None] / 255 - 0.5) / 0.25
    module = SmallConvNet(channel_count=1)
    assert compute_max_error(export_onnx(module, inputs[:1]), module(inputs).softmax(1)) < 1e-3


@pytest.mark.parametrize("postprocess", [None, nn.Softmax(1)])
def test_external_data_is_loaded_and_required(export_onnx, postprocess):
    path = export_onnx(SmallConvNet(postprocess=postprocess))
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="model.onnx.data")
    assert compute_max_error(path) < 1e-5
    path.with_name("model.onnx.data").unlink()
    assert "model.onnx.data is missing" in get_load_error(path)


def test_ultralytics_metadata_sets_preprocessing_and_labels(export_onnx):
    names = str(dict(enumerate(["a", "b's", "猫", "d"])))
    path = export_onnx(SmallConvNet(postprocess=nn.Softmax(1)), INPUTS[:1, :, :, :8])
    set_metadata(
        path, {"author": "Ultralytics", "task": "classify", "imgsz": "[8, 8]", "names": names}
    )
    # Equivalent to Ultralytics' `classify_transforms`.
    transform = transforms.Compose(
        [transforms.Resize(8), transforms.CenterCrop(8), transforms.ToTensor()]
    )
    images = [Image.fromarray(pixels) for pixels in generate_probe_images(30, 41, 3)]
    expected = SmallConvNet()(torch.stack([transform(image) for image in images])).softmax(1)
    actual, metadata = compute_scores(images, path)
    assert actual == pytest.approx(expected, abs=1e-5)
    assert metadata.labels.names == ("a", "b's", "猫", "d")
    assert metadata.assumptions == {}


TIMM_CONFIG = {
    "architecture": "resnet18",
    "label_names": [*"abcd"],
    "pretrained_cfg": NORMALIZATION,
}
TRANSFORMERS_CONFIG = {"model_type": "vit", "id2label": dict(enumerate("abcd"))}
PROCESSOR_CONFIG = {
    "size": {"height": 8, "width": 12},
    "image_mean": [0.5] * 3,
    "image_std": [0.25] * 3,
}


@pytest.mark.parametrize("relative_path", ["", "model.onnx"])
@pytest.mark.parametrize("config", [TIMM_CONFIG, TRANSFORMERS_CONFIG])
def test_sidecar_config_sets_preprocessing_and_labels(export_onnx, config, relative_path):
    dynamic_axes = {**DYNAMIC_SIZE_AXES, 1: "channels"} if config is TRANSFORMERS_CONFIG else None
    directory = export_onnx(dynamic_axes=dynamic_axes).parent
    (directory / "config.json").write_text(json.dumps(config))
    (directory / "preprocessor_config.json").write_text(json.dumps(PROCESSOR_CONFIG))
    spec = directory / relative_path
    assert compute_max_error(spec, overrides={}) < 1e-5
    assert load_model(str(spec)).metadata.labels.names == tuple("abcd")


@pytest.mark.parametrize("relative_path", ["", "onnx/model.onnx"])
def test_optimum_layout_loads_with_untyped_processor_config(export_onnx, relative_path):
    path = export_onnx()
    graph_path = path.parent / "onnx" / path.name
    graph_path.parent.mkdir()
    onnx.save(onnx.load(path), graph_path, save_as_external_data=True, location="data")
    path.unlink()
    config = TRANSFORMERS_CONFIG | {"model_type": "resnet"}
    path.with_name("config.json").write_text(json.dumps(config))
    processor_path = path.with_name("preprocessor_config.json")
    processor_path.write_text(json.dumps(PROCESSOR_CONFIG))
    spec = path.parent / relative_path
    assert compute_max_error(spec, overrides={}) < 1e-5
    assert load_model(str(spec)).metadata.assumptions == {"--interpolation": "bilinear"}
    processor_path.write_text(json.dumps(PROCESSOR_CONFIG | {"pad_to_square": True}))
    assert "pad_to_square" in get_load_error(spec)


def test_graph_without_embedding_is_rejected_if_directory_has_ood_detector(export_onnx):
    path = export_onnx(dynamic_axes=DYNAMIC_SIZE_AXES)
    shutil.copytree(REPO_ROOT / "tests/fixtures/format-2", path.parent, dirs_exist_ok=True)
    config = read_config(path.parent) | TRANSFORMERS_CONFIG
    path.with_name("config.json").write_text(json.dumps(config))
    assert "familiarity.safetensors requires an embedding output" in get_load_error(path)


def test_directory_with_only_onnx_file_loads(export_onnx):
    assert compute_max_error(export_onnx().parent) < 1e-5


@pytest.mark.parametrize("flags", [(), NORMALIZATION_FLAGS[:2]])
def test_undeclared_normalization_requires_mean_and_std(export_onnx, command, flags):
    status, _, stderr = command("summary", "--model", export_onnx(), *flags)
    assert status == 2
    assert "pass --mean and --std" in stderr


@pytest.mark.parametrize(
    ("module", "example_input", "expected_message"),
    [
        (
            SmallConvNet(postprocess=lambda x: x.reshape(-1, 2, 2)),
            INPUTS,
            "one score per class is expected",
        ),
        (
            SmallConvNet(postprocess=lambda x: torch.cat([x, x, x])),
            INPUTS,
            "one score per class is expected",
        ),
        (
            nn.Sequential(nn.Conv2d(3, 1, 1), nn.Sigmoid()),
            INPUTS,
            "one score per class is expected",
        ),
        (SmallConvNet(postprocess=lambda x: (x, x + 1)), INPUTS, "2 outputs"),
        (SmallConvNet(postprocess=lambda x: x.argmax(1)), INPUTS, "output dtype is int64"),
        (nn.Linear(5, 2), torch.ones(1, 5), "input shape is"),
        (nn.Embedding(5, 2), torch.ones(1, 5).long(), "input dtype is int64"),
    ],
)
def test_graph_that_is_not_image_classifier_is_rejected(
    export_onnx, module, example_input, expected_message
):
    path = export_onnx(module, example_input)
    assert expected_message in get_load_error(path, overrides=NORMALIZATION)


def test_truncated_file_is_rejected(export_onnx):
    path = export_onnx()
    path.write_bytes(path.read_bytes()[:-500])
    assert "ONNX file is corrupt" in get_load_error(path)


def test_server_returns_scores_and_rejects_unavailable_includes(export_onnx):
    image = encode_image(Image.fromarray(CROPS[0]), "PNG")
    path = export_onnx(example_input=INPUTS[:4], dynamic_axes={})
    with start_server("--model", path, *NORMALIZATION_FLAGS) as server:
        actual = get_probabilities(server.predict_image(image))
        assert actual == pytest.approx(EXPECTED_SCORES[0], abs=1e-4)
        model_info = server.get("/model-info").json()
        assert model_info["backend"] == "onnxruntime"
        assert model_info["device"] == "cpu"
        for include in ("embedding", "heatmap", "patch_shapes"):
            assert server.post(f"/predict?include={include}", content=image).status_code == 422


def test_cuda_libraries_are_preloaded_before_session_opens(monkeypatch):
    calls = []
    monkeypatch.setattr(onnx_graph.onnxruntime, "preload_dlls", lambda: calls.append("preload"))
    monkeypatch.setattr(onnx_graph.onnxruntime, "InferenceSession", lambda *_: calls.append("open"))
    onnx_graph.open_session(b"", 1, "cuda:0")
    assert calls == ["preload", "open"]
