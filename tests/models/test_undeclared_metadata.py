"""Values that a checkpoint does not declare are verified or required, never assumed silently."""

import json

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import transformers
from PIL import Image
from timm.models._hub import save_for_hf
from torch import nn

from models.labels import load_imagenet_labels
from models.loading import load_model
from models.sample_images import SAMPLE_DIRECTORY
from testkit import oracles
from testkit.backbones import ENCODER_CONFIG, VISION_CONFIG
from testkit.images import create_image
from testkit.loading import compute_scores, get_load_error

TABBY_INDEX = 281
ESPRESSO_INDEX = 967
NORMALIZATION = {"mean": (0.5,) * 3, "std": (0.5,) * 3}
SQUASH_RESIZE = {"crop_mode": "squash", "crop_pct": 1.0, "interpolation": "bilinear"}


def preprocess_images(images, size):
    """Apply the preprocessing of NORMALIZATION and SQUASH_RESIZE, independently of mixserve."""
    resized = [image.resize((size, size), Image.Resampling.BILINEAR) for image in images]
    return torch.tensor(np.stack(resized)).permute(0, 3, 1, 2) / 127.5 - 1


@torch.no_grad()
def build_mixer(cat_index, coffee_index):
    """Build a Mixer with 1,000 outputs that predicts these indices for the two sample images."""
    mixer = oracles.create_small_timm_mixer(img_size=32)
    images = [Image.open(SAMPLE_DIRECTORY / filename) for filename in ("cat.jpg", "coffee.jpg")]
    tokens = mixer.forward_features(preprocess_images(images, 32))
    features = mixer.forward_head(tokens, pre_logits=True)
    mixer.head.weight.zero_()
    mixer.head.bias.zero_()
    mixer.head.weight[[cat_index, coffee_index]] = 10 * torch.linalg.pinv(features).T
    return mixer


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("file_format", ["state dict", "timm", "onnx"])
@pytest.mark.parametrize(
    ("indices", "is_imagenet"),
    [((TABBY_INDEX, ESPRESSO_INDEX), True), ((11, 3), False), ((TABBY_INDEX, 3), False)],
)
def test_imagenet_labels_require_correct_sample_predictions(
    tmp_path, file_format, indices, is_imagenet
):
    mixer = build_mixer(*indices)
    path = tmp_path / "model"
    if file_format == "timm":
        oracles.save_timm_model(mixer, path)
    elif file_format == "onnx":
        torch.onnx.export(mixer, (torch.zeros(1, 3, 32, 32),), path, dynamo=False)
    else:
        torch.save(mixer.state_dict(), path)
    metadata = load_model(str(path), overrides=NORMALIZATION | SQUASH_RESIZE).metadata
    if is_imagenet:
        assert metadata.labels == load_imagenet_labels()
    else:
        assert metadata.labels.names[11] == "class_11"
        assert "sample images" in metadata.assumptions["labels"]


def test_imagenet_21k_labels_are_verified(tmp_path):
    directory = oracles.save_timm_model(oracles.create_small_timm_mixer(), tmp_path / "model")
    resnet = timm.create_model("test_resnet", num_classes=21841)
    save_for_hf(resnet, directory, safe_serialization=True)
    assert load_model(str(directory)).metadata.labels.names[0] == "class_0"


def test_bundled_imagenet_table_is_valid_label_file(tmp_path):
    torch.save(build_mixer(11, 3).state_dict(), tmp_path / "model.pth")
    model = load_model(str(tmp_path / "model.pth"), SAMPLE_DIRECTORY.with_name("imagenet.tsv"))
    assert model.metadata.labels == load_imagenet_labels()


def save_vit(path, *layers):
    """Save a ViT whose head is an `nn.Sequential` of `layers` and a linear layer."""
    torch.manual_seed(0)
    vit = timm.create_model("test_vit", num_classes=5)
    vit.head = nn.Sequential(*layers, oracles.randomize_weights(vit, vit.head).head)
    torch.save(vit.state_dict(), path)
    return vit.eval()


@pytest.mark.parametrize(
    ("layer", "activation"),
    [(nn.ReLU(), "relu"), (nn.GELU(), "gelu"), (nn.Tanh(), "tanh"), (nn.Dropout(), "none")],
)
def test_head_activation_is_required_and_applied(tmp_path, layer, activation):
    vit = save_vit(tmp_path / "vit.pth", layer)
    assert "--head-activation" in get_load_error(tmp_path / "vit.pth", architecture="test_vit")
    images = [create_image(seed=seed) for seed in range(4)]
    settings = {
        "architecture": "test_vit",
        "head_activation": activation,
        **NORMALIZATION,
        **SQUASH_RESIZE,
    }
    actual, _ = compute_scores(images, tmp_path / "vit.pth", **settings)
    expected = vit(preprocess_images(images, 160)).softmax(1).detach()
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_head_activation_changes_model_version(tmp_path):
    path = tmp_path / "vit.pth"
    save_vit(path, nn.ReLU())
    models = [
        load_model(str(path), architecture="test_vit", head_activation=activation)
        for activation in ("none", "relu", "gelu")
    ]
    assert len({model.metadata.version for model in models}) == 3


def test_head_activation_is_optional_if_sequential_starts_with_linear_layer(tmp_path):
    path = tmp_path / "vit.pth"
    save_vit(path)
    assert "head" not in load_model(str(path), architecture="test_vit").metadata.assumptions


def test_pt2_error_names_format_and_working_conversion(tmp_path):
    resnet = timm.create_model("test_resnet", num_classes=3).eval()
    program = torch.export.export(resnet, (torch.zeros(1, 3, 160, 160),))
    torch.export.save(program, tmp_path / "model.pt2")
    message = get_load_error(tmp_path / "model.pt2")
    assert "torch.export archive" in message
    assert "torch.export.load(path).state_dict" in message
    torch.save(torch.export.load(tmp_path / "model.pt2").state_dict, tmp_path / "model.pth")
    model = load_model(str(tmp_path / "model.pth"), architecture="test_resnet")
    assert torch.equal(model.network.module.fc.weight, resnet.fc.weight)


@pytest.mark.parametrize("relative_path", ["", "open_clip_model.safetensors"])
def test_open_clip_error_names_format(tmp_path, relative_path):
    (tmp_path / "open_clip_config.json").write_text(json.dumps({"model_cfg": {}}))
    state_dict = {"visual.proj": torch.ones(2, 2), "logit_scale": torch.ones(())}
    safetensors.torch.save_file(state_dict, tmp_path / "open_clip_model.safetensors")
    message = get_load_error(tmp_path / relative_path)
    assert "OpenCLIP" in message
    assert "transformers format" in message


@pytest.mark.parametrize("class_name", ["Siglip2Model", "Siglip2ForImageClassification"])
def test_naflex_error_names_format(tmp_path, class_name):
    config = transformers.Siglip2Config(text_config=ENCODER_CONFIG, vision_config=ENCODER_CONFIG)
    getattr(transformers, class_name)(config).save_pretrained(tmp_path)
    assert "NaFlex" in get_load_error(tmp_path)
    assert "fixed-resolution" in get_load_error(tmp_path, new_head_class_count=2)


@pytest.mark.filterwarnings("ignore")
def test_four_channel_error_names_cause_and_working_conversion(tmp_path):
    resnet = timm.create_model("test_resnet", num_classes=3, in_chans=4).eval()
    save_for_hf(resnet, tmp_path / "timm", model_args={"in_chans": 4}, safe_serialization=True)
    torch.save(resnet.state_dict(), tmp_path / "state.pth")
    config = transformers.ViTConfig(num_channels=4, **ENCODER_CONFIG, **VISION_CONFIG)
    transformers.ViTForImageClassification(config).save_pretrained(tmp_path / "vit")
    transformers.ViTImageProcessor(image_mean=[0.5] * 4).save_pretrained(tmp_path / "vit")
    assert "takes 4 channels" in get_load_error(tmp_path / "timm")
    assert "takes 4 channels" in get_load_error(tmp_path / "vit")
    assert "takes 4 channels" in get_load_error(tmp_path / "state.pth", architecture="test_resnet")
    wrapper = nn.Sequential(nn.ConstantPad3d((0, 0, 0, 0, 0, 1), 1), resnet).eval()
    onnx_path = tmp_path / "model.onnx"
    torch.onnx.export(wrapper, (torch.zeros(1, 3, 64, 64),), onnx_path, dynamo=False)
    scores, _ = compute_scores([create_image()], onnx_path, **NORMALIZATION)
    assert scores.shape == (1, 3)
