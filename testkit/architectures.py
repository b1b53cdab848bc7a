"""Save models with random weights in their libraries' formats, serve them, and compare outputs."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from unittest import mock

import numpy as np
import timm
import torch
import torchvision
import transformers
from PIL import Image
from timm.models._hub import save_for_hf
from torch import nn

from app.pipeline.bulk import classify_files, open_classifier
from app.pipeline.results import PredictionOptions
from app.settings import ModelSettings

# Only a classification head has this output width, so the width identifies the heads.
CLASS_COUNT = 11
# (height, width) of each test image.
IMAGE_SHAPES = ((260, 347), (351, 283), (300, 300), (241, 402))
# Resize implementations round differently, so this tolerance is relative to the standard
# deviation of the outputs across images.
RELATIVE_TOLERANCE = 0.05
PROBABILITY_TOLERANCE = 0.01
# With a lower standard deviation of the logits across images, the comparison would be vacuous.
MIN_LOGIT_STD = 0.02


@dataclass
class SavedModel:
    """The library's model and transform, and the settings that serve the saved checkpoint."""

    module: nn.Module
    transform: Callable
    settings: dict
    # The image processor, for a transformers model.
    processor: object = None


@dataclass
class ComparisonResult:
    backend: str
    fallback_reason: str | None
    includes: list[str]
    max_batch_size: int
    # The largest mean absolute error, divided by the standard deviation across images.
    relative_error: float
    failures: list[str] = field(default_factory=list)


def generate_images():
    """Yield images that differ in tint, contrast and texture, which global pooling preserves."""
    generator = np.random.default_rng(1)
    for (height, width), grid_size in zip(IMAGE_SHAPES, (3, 7, 16, 40), strict=True):
        pixels = generator.random((grid_size, grid_size, 3)) * generator.uniform(60, 255, 3)
        coarse_image = Image.fromarray(pixels.astype(np.uint8))
        yield coarse_image.resize((width, height), Image.Resampling.BICUBIC)


def save_timm_model(directory, name, model_args=None, **config_overrides):
    """Save a timm model. `config_overrides` replaces keys of the published `pretrained_cfg`."""
    model_args = model_args or {}
    module = timm.create_model(
        name, num_classes=CLASS_COUNT, pretrained_cfg_overlay=config_overrides, **model_args
    )
    data_config = timm.data.resolve_model_data_config(module)
    transform = timm.data.create_transform(**data_config)
    mode = "L" if data_config["input_size"][0] == 1 else "RGB"
    settings = {"model": str(directory)}
    saved = SavedModel(module, lambda image: transform(image.convert(mode)), settings)
    _randomize_parameters(saved)
    save_for_hf(module, directory, model_args=model_args, safe_serialization=True)
    return saved


def save_transformers_model(
    directory, model_name, config_args, processor_name, processor_args, max_shard_size="1GB"
):
    """Save a transformers model. `model_name` and `processor_name` are class name prefixes."""
    model_class = getattr(transformers, f"{model_name}ForImageClassification", None)
    model_class = model_class or getattr(transformers, model_name)
    module = model_class(model_class.config_class(num_labels=CLASS_COUNT, **config_args))
    processor = getattr(transformers, f"{processor_name}ImageProcessor")(**processor_args)
    saved = SavedModel(module, _build_transform(processor), {"model": str(directory)}, processor)
    _randomize_parameters(saved)
    module.save_pretrained(directory, max_shard_size=max_shard_size)
    processor.save_pretrained(directory)
    return saved


def save_timm_wrapper(directory, name):
    """Save a timm model in the format that transformers writes after fine-tuning."""
    pretrained_cfg = json.loads(json.dumps(timm.get_pretrained_cfg(name).to_dict()))
    config = transformers.TimmWrapperConfig.from_dict(
        {"architecture": name, "num_classes": CLASS_COUNT, "pretrained_cfg": pretrained_cfg}
    )
    module = transformers.TimmWrapperForImageClassification(config)
    processor = transformers.TimmWrapperImageProcessor(
        pretrained_cfg=pretrained_cfg, architecture=name
    )
    saved = SavedModel(module, _build_transform(processor), {"model": str(directory)})
    _randomize_parameters(saved)
    module.save_pretrained(directory)
    processor.save_pretrained(directory)
    return saved


def save_torchvision_model(directory, name, **model_args):
    module = torchvision.models.get_model(name, num_classes=CLASS_COUNT, **model_args)
    transform = torchvision.models.get_model_weights(name)["DEFAULT"].transforms()
    weights_path = directory / "weights.pth"
    settings = {"model": str(weights_path), "architecture": f"torchvision:{name}"}
    saved = SavedModel(module, transform, settings)
    _randomize_parameters(saved)
    torch.save(module.state_dict(), weights_path)
    return saved


def compare_with_library(saved, directory):
    """Serve `saved` in fp32 with otherwise default settings, and compare with its library.

    Raise `ModelError` if the model is rejected.
    """
    paths = [directory / f"{index}.png" for index in range(len(IMAGE_SHAPES))]
    for path, image in zip(paths, generate_images(), strict=True):
        image.save(path, compress_level=0)
    settings = ModelSettings(
        **saved.settings, device="cpu", precision="fp32", cache_dir=directory / "cache"
    )
    with open_classifier(settings) as classifier:
        runtime = classifier.runtime
        includes = classifier.result_builder.supported_includes
        options = PredictionOptions(top_k=CLASS_COUNT, include=includes)
        runner_class = type(runtime.runner)
        with mock.patch.object(
            runner_class, "start_batch", autospec=True, side_effect=runner_class.start_batch
        ) as start_spy:
            results = [result for _, result in classify_files(classifier, paths, options)]
    max_batch_size = max(len(call.args[1]) for call in start_spy.call_args_list)

    logits, embeddings = compute_library_outputs(saved, build_library_inputs(saved))
    logit_std = _compute_std_across_images(logits)
    expected = logits.softmax(1)
    actual = torch.tensor([_get_class_probabilities(result) for result in results])
    errors = {"probabilities": (actual.log() - expected.log()).abs().mean() / logit_std}
    if "heatmap" in includes:
        errors["heatmap"] = _compute_heatmap_error(results, logits) / logit_std
    if "embedding" in includes:
        actual_embeddings = torch.tensor([result.embedding for result in results])
        embedding_std = _compute_std_across_images(embeddings)
        errors["embedding"] = (actual_embeddings - embeddings).abs().mean() / embedding_std

    # The comparisons are negated so that NaN is a failure.
    failures = [
        f"{name}: relative error {error:.2g} exceeds {RELATIVE_TOLERANCE}"
        for name, error in errors.items()
        if not error <= RELATIVE_TOLERANCE
    ]
    probability_error = (actual - expected).abs().max()
    if not probability_error <= PROBABILITY_TOLERANCE:
        failures.append(
            f"probabilities: absolute error {probability_error:.2g} exceeds {PROBABILITY_TOLERANCE}"
        )
    if not logit_std >= MIN_LOGIT_STD:
        failures.append(f"logits: std across images {logit_std:.2g} is below {MIN_LOGIT_STD}")
    max_error = float(max(errors.values()))
    return ComparisonResult(
        runtime.backend, runtime.fallback_reason, includes, max_batch_size, max_error, failures
    )


def build_library_inputs(saved):
    return torch.stack([saved.transform(image) for image in generate_images()])


@torch.no_grad()
def compute_library_outputs(saved, images):
    """Return the logits and the embeddings, which are the concatenated inputs of the heads."""
    head_inputs = []
    hooks = [
        head.register_forward_pre_hook(lambda _, inputs: head_inputs.append(inputs[0]))
        for head in _find_heads(saved.module)
    ]
    output = saved.module(images)
    for hook in hooks:
        hook.remove()
    embeddings = [tensor.mean((2, 3)) if tensor.ndim == 4 else tensor for tensor in head_inputs]
    return getattr(output, "logits", output), torch.cat(embeddings, 1)


def _get_class_probabilities(result):
    predictions = sorted(result.predictions, key=lambda prediction: prediction.index)
    return [prediction.probability for prediction in predictions]


def _compute_heatmap_error(results, logits):
    """Return the mean absolute error of the logits that the heatmaps imply."""
    heatmaps = [result.heatmap for result in results]
    # The mean of a heatmap equals its logit only if the heatmap is exact.
    actual = [np.mean(heatmap.values) if heatmap.exact else heatmap.logit for heatmap in heatmaps]
    expected = logits[range(len(results)), [heatmap.index for heatmap in heatmaps]]
    return (torch.tensor(actual) - expected).abs().mean()


def _build_transform(processor):
    return lambda image: processor(image, return_tensors="pt")["pixel_values"][0]


def _compute_std_across_images(outputs):
    return outputs.std(0).mean()


def _find_heads(module):
    layers = (layer for layer in module.modules() if isinstance(layer, nn.Linear | nn.Conv2d))
    return [layer for layer in layers if len(layer.weight) == CLASS_COUNT]


@torch.no_grad()
def _randomize_parameters(saved):
    """Replace the initial zero heads, unit norms and tiny layer scales, which would mask errors."""
    torch.manual_seed(0)
    module = saved.module.eval()
    # He initialization: without normalization layers, each ReLU halves the activation variance.
    gain = 1 if any("Norm" in type(layer).__name__ for layer in module.modules()) else 2**0.5
    for layer in module.modules():
        for name, parameter in layer.named_parameters(recurse=False):
            if parameter.ndim > 1 and name.endswith("weight"):
                parameter.normal_(0, gain * parameter[0].numel() ** -0.5)
            elif name.endswith(("weight", "gain", "alpha")):
                parameter.uniform_(0.6, 1.2)
            elif any(keyword in name for keyword in ("gamma", "lambda", "scale")):
                parameter.uniform_(0.3, 0.8)
            else:
                parameter.add_(0.1 * torch.randn_like(parameter))

    def calibrate_statistics(norm, inputs):
        mean_square = inputs[0].square().mean()
        norm.running_mean.normal_(0, 0.1).mul_(mean_square.sqrt())
        norm.running_var.uniform_(0.7, 1.3).mul_(mean_square)

    # Running statistics at the input's scale keep the activations from vanishing or exploding.
    norms = [layer for layer in module.modules() if getattr(layer, "running_var", None) is not None]
    hooks = [norm.register_forward_pre_hook(calibrate_statistics) for norm in norms]
    logits, _ = compute_library_outputs(saved, build_library_inputs(saved))
    for hook in hooks:
        hook.remove()
    for head in _find_heads(module):
        for parameter in head.parameters():
            parameter.mul_(2 / logits.std())
