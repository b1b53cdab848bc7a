"""Re-save a model from `architectures` in the other formats that its library supports.

Each function in `SAVE_VARIANTS` modifies the `SavedModel` and its directory, and returns False if
the library does not support the variant for that model.
"""

import argparse
import json
import warnings
from functools import partial

import peft
import timm
import tokenizers
import torch
import torchvision
import transformers
from timm.models._hub import save_for_hf
from torch import nn

from models.structure import get_logits
from testkit.architectures import CLASS_COUNT, build_library_inputs


def get_library_name(saved):
    if saved.processor:
        return "transformers"
    return "torchvision" if "architecture" in saved.settings else "timm"


def save_checkpoint(saved, directory, metadata=None):
    library = get_library_name(saved)
    if library == "transformers":
        saved.module.save_pretrained(directory)
        saved.processor.save_pretrained(directory)
    elif library == "timm":
        save_for_hf(saved.module, directory, safe_serialization=True, data_config=metadata)
    else:
        checkpoint = {"model": saved.module.state_dict(), **(metadata or {})}
        torch.save(checkpoint, saved.settings["model"])


def save_combined_processor(saved, directory):
    """Save the image processor combined with a tokenizer, as a vision-language model does."""
    class_name = type(saved.processor).__name__.replace("ImageProcessor", "Processor")
    if class_name not in ("CLIPProcessor", "SiglipProcessor"):
        return False
    word_tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=word_tokenizer)
    (directory / "preprocessor_config.json").unlink()
    getattr(transformers, class_name)(saved.processor, tokenizer).save_pretrained(directory)
    return True


def save_half_precision(saved, directory):
    saved.module.half()
    save_checkpoint(saved, directory)
    saved.module.float()
    return True


def save_adapter(saved, directory, config=peft.LoraConfig, **options):
    """Save a PEFT adapter, with its own copy of the head, beside the base model."""
    layers = dict(saved.module.named_modules())
    candidate_names = [
        name
        for name, layer in layers.items()
        if type(layer) in (nn.Linear, nn.Conv2d) and getattr(layer, "groups", 1) == 1
    ]
    head_names = [name for name in candidate_names if len(layers[name].weight) == CLASS_COUNT]
    target_names = [name for name in candidate_names if name not in head_names][-3:]
    if not target_names:
        return False
    torch.manual_seed(1)
    peft_config = config(target_modules=target_names, modules_to_save=head_names or None, **options)
    peft_model = peft.get_peft_model(saved.module, peft_config)
    with torch.no_grad():
        for name, parameter in peft_model.named_parameters():
            if parameter.requires_grad:
                noise_std = parameter.std() / 3 if "modules_to_save" in name else 0.05
                parameter.add_(noise_std * torch.randn_like(parameter))
    peft_model.save_pretrained(directory)
    # The reference outputs come from the unmerged adapter, as in training.
    saved.module.eval()
    return _can_run_forward(saved)


def save_other_input_size(saved, directory):
    library = get_library_name(saved)
    size = 192
    if library == "timm":
        if timm.models.get_model_input_config(saved.module)["fixed_input_size"]:
            if not hasattr(saved.module, "set_input_size"):
                return False
            size = 448 if "swin" in type(saved.module).__name__.lower() else 112
            saved.module.set_input_size(img_size=(size, size))
        metadata = {"input_size": (3, size, size), "crop_pct": 0.9}
        data_config = timm.data.resolve_model_data_config(saved.module, metadata)
        saved.transform = timm.data.create_transform(**data_config)
    elif library == "torchvision":
        metadata = {
            "args": argparse.Namespace(
                val_crop_size=size, val_resize_size=200, interpolation="bicubic", weights="DEFAULT"
            )
        }
        bicubic = torchvision.transforms.InterpolationMode.BICUBIC
        saved.transform = type(saved.transform)(
            crop_size=size, resize_size=200, interpolation=bicubic
        )
    else:
        metadata = None
        processor_config = json.loads(saved.processor.to_json_string())
        for key in {"size", "crop_size"} & processor_config.keys():
            processor_config[key] = dict.fromkeys(processor_config[key], size)
        saved.processor = type(saved.processor).from_dict(processor_config)

        def transform_image(image):
            return saved.processor(image, return_tensors="pt")["pixel_values"][0]

        saved.transform = transform_image
        if not _can_run_forward(saved):
            saved.module.forward = partial(saved.module.forward, interpolate_pos_encoding=True)
    if not _can_run_forward(saved):
        return False
    save_checkpoint(saved, directory, metadata)
    return True


def save_onnx_export(saved, directory):
    """Replace the weights with an ONNX export, and keep any configuration files."""

    class LogitsWrapper(nn.Module):
        def __init__(self):
            super().__init__()
            self.module = saved.module

        def forward(self, images):
            return get_logits(self.module(images))

    is_torchvision = get_library_name(saved) == "torchvision"
    onnx_path = directory / ("onnx/model.onnx" if saved.processor else "model.onnx")
    onnx_path.parent.mkdir(exist_ok=True)
    (directory / ("weights.pth" if is_torchvision else "model.safetensors")).unlink()
    options = {"dynamo": False, "opset_version": 20, "input_names": ["images"]}
    with warnings.catch_warnings(action="ignore"):
        example_input = build_library_inputs(saved)[:1]
        torch.onnx.export(LogitsWrapper().eval(), (example_input,), onnx_path, **options)
    if is_torchvision:
        # torchvision writes no configuration file, so the settings declare the preprocessing.
        transform = saved.transform
        saved.settings = {
            "model": str(onnx_path),
            "mean": transform.mean,
            "std": transform.std,
            "crop_mode": "center",
            "crop_pct": transform.crop_size[0] / (transform.resize_size[0] + 0.1),
            "interpolation": transform.interpolation.value,
        }
    return True


@torch.no_grad()
def _can_run_forward(saved):
    try:
        saved.module(build_library_inputs(saved)[:1])
    except (ValueError, RuntimeError, AssertionError, TypeError, AttributeError):
        return False
    return True


SAVE_VARIANTS = [
    save_combined_processor,
    save_half_precision,
    save_adapter,
    save_other_input_size,
    save_onnx_export,
]
