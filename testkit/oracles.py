"""Checkpoints written by timm and transformers, and reference outputs from those libraries."""

import json
from functools import partial
from io import BytesIO

import numpy as np
import timm
import torch
from PIL import Image
from safetensors.torch import load_file
from timm.models._hub import save_for_hf
from timm.models.mlp_mixer import MlpMixer

from testkit.servers import REPO_ROOT

GOOGLE_MIXER_NAME = "mixer_b16_224.goog_in21k_ft_in1k"
PUBLISHED_MODELS = (
    "timm/resnet18.a1_in1k",
    "timm/resnet50.a1_in1k",
    "microsoft/resnet-50",
    "google/vit-base-patch16-224",
)


def randomize_weights(model, head, seed=0):
    """Replace the initial zero head and identity norms, which would make a parity test vacuous."""
    torch.manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim == 1:
                parameter.normal_(1.0 if "norm" in name and "weight" in name else 0.0, 0.1)
        head.weight.normal_(0, 8 / head.in_features**0.5)
    return model.eval()


def create_timm_mixer(name):
    torch.manual_seed(0)
    model = timm.create_model(name)
    return randomize_weights(model, model.head)


def create_small_timm_mixer(**options):
    torch.manual_seed(0)
    model = MlpMixer(num_blocks=2, embed_dim=32, **options)
    model.pretrained_cfg = timm.get_pretrained_cfg(GOOGLE_MIXER_NAME).to_dict()
    return randomize_weights(model, model.head)


def save_timm_model(model, directory, **config):
    save_for_hf(model, directory, model_config=config, safe_serialization=True)
    return directory


def save_small_vit(directory, **options):
    from transformers import ViTConfig, ViTForImageClassification, ViTImageProcessorPil

    sizes = {"hidden_size": 32, "intermediate_size": 64, "image_size": 64, "patch_size": 8}
    config = ViTConfig(
        num_hidden_layers=2, num_attention_heads=4, initializer_range=0.2, **sizes, **options
    )
    torch.manual_seed(0)
    model = ViTForImageClassification(config)
    randomize_weights(model, model.classifier).save_pretrained(directory)
    ViTImageProcessorPil(size={"height": 64, "width": 64}).save_pretrained(directory)
    return directory


def read_config(directory):
    return json.loads((directory / "config.json").read_text())


def load_timm_model(directory):
    config = read_config(directory)
    if "mixserve_format" not in config:
        return timm.create_model(f"local-dir:{directory}", pretrained=True).eval()
    model = MlpMixer(config["num_classes"], **config["model_args"])
    model.load_state_dict(load_file(directory / "model.safetensors"))
    model.pretrained_cfg = config["pretrained_cfg"]
    return model.eval()


def build_timm_transform(pretrained_cfg):
    return timm.data.create_transform(**timm.data.resolve_data_config(pretrained_cfg))


def build_timm_input(model, data):
    transform = build_timm_transform(model.pretrained_cfg)
    return transform(Image.open(BytesIO(data)).convert("RGB"))[None]


@torch.no_grad()
def compute_timm_probabilities(model, data):
    return model(build_timm_input(model, data)).softmax(dim=1)[0].numpy()


def get_probabilities(result):
    """Return the probabilities in a `/predict` response body, ordered by class index."""
    predictions = sorted(result["predictions"], key=lambda prediction: prediction["index"])
    return np.array([prediction["probability"] for prediction in predictions])


def build_library_classifier(name):
    """Return a function from encoded image bytes to the probabilities of the model's library."""
    if name == "mixer-cifar10":
        return partial(compute_timm_probabilities, load_timm_model(REPO_ROOT / "weights"))
    if name.startswith("timm/"):
        model = timm.create_model(f"hf-hub:{name}", pretrained=True).eval()
        return lambda data: compute_timm_probabilities(model, data)
    from transformers import AutoImageProcessor, AutoModelForImageClassification

    processor = AutoImageProcessor.from_pretrained(name)
    model = AutoModelForImageClassification.from_pretrained(name).requires_grad_(False)

    def classify_image(data):
        inputs = processor(Image.open(BytesIO(data)).convert("RGB"), return_tensors="pt")
        return model(**inputs).logits.softmax(dim=1)[0].numpy()

    return classify_image


def compute_agreement(results, reference_probabilities):
    """Return the top-1 agreement rate, and the mean absolute error of the top probability."""
    top_predictions = (result["predictions"][0] for result in results)
    pairs = list(zip(top_predictions, reference_probabilities, strict=True))
    matches = [actual["index"] == expected.argmax() for actual, expected in pairs]
    errors = [abs(actual["probability"] - expected.max()) for actual, expected in pairs]
    return np.mean(matches), np.mean(errors)
