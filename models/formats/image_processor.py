"""Find the `Preprocessing` that reproduces a transformers image processor.

Processors interpret their configs differently, so the config only supplies candidates, which are
verified against the processor's output.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, get_args

import transformers
from PIL import Image
from torch import Tensor
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES

from models import transforms
from models.errors import ModelError
from models.formats.common import PREPROCESSING_FIELDS
from models.preprocessing import Interpolation, Preprocessing, check_channel_count, compute_crop_pct

# The keys allowed in a config that names no processor class: those that `ViTImageProcessor` uses.
VIT_PROCESSOR_KEYS = {
    *("do_resize", "size", "resample", "do_center_crop", "crop_size", "do_convert_rgb"),
    *("do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std"),
}
# The config key of each field for which `ViTImageProcessor` has a default.
VIT_DEFAULT_KEYS = {
    "interpolation": "resample",
    "mean": "image_mean",
    "std": "image_std",
    "size": "size",
}


def infer_processor_preprocessing(
    processor_config: Mapping[str, Any],
    model_type: str,
    channel_count: int,
    overrides: Mapping[str, Any],
) -> tuple[Preprocessing, frozenset[str]]:
    """Return the preprocessing for `processor_config`, and the names of its assumed fields."""

    def match_class(class_name: str) -> Preprocessing:
        processor = _create_processor(class_name, processor_config)
        return _match_processor(processor, channel_count).replace(**overrides)

    check_channel_count(channel_count)
    if not processor_config:
        if not {"size", "mean", "std"} <= overrides.keys():
            raise ModelError(
                "preprocessor_config.json is missing; save the image processor in the model "
                "directory, or pass --image-size, --mean and --std."
            )
        return Preprocessing(**overrides), PREPROCESSING_FIELDS
    declared_class = processor_config.get("image_processor_type")
    declared_class = declared_class or processor_config.get("feature_extractor_type")
    default_class = IMAGE_PROCESSOR_MAPPING_NAMES.get(model_type, {}).get("torchvision")
    if declared_class:
        return match_class(declared_class), frozenset()
    # A handwritten config may be incompatible with the default processor for `model_type`.
    with suppress(ModelError, ValueError):
        if default_class:
            return match_class(default_class), frozenset()
    unsupported_keys = sorted(processor_config.keys() - VIT_PROCESSOR_KEYS)
    if unsupported_keys:
        raise ModelError(
            f"preprocessor_config.json names no processor class, so its key {unsupported_keys[0]} "
            "cannot be interpreted; add image_processor_type."
        )
    assumed_fields = (name for name, key in VIT_DEFAULT_KEYS.items() if key not in processor_config)
    return match_class("ViTImageProcessor"), frozenset(assumed_fields)


def build_processor_config(
    expected: Preprocessing, original_config: Mapping[str, Any], model_config: Any
) -> dict[str, Any]:
    """Return a processor config that reproduces `expected`, preferring `original_config`."""
    crop_size = {"height": expected.height, "width": expected.width}
    resized = {name: math.floor(side / expected.crop_pct) for name, side in crop_size.items()}
    resize_config = {
        "do_resize": True,
        "size": resized if expected.crop_mode == "squash" else {"shortest_edge": resized["height"]},
        "resample": get_args(Interpolation).index(expected.interpolation),
        "do_center_crop": (expected.crop_mode, expected.crop_pct) != ("squash", 1),
        "crop_size": crop_size,
    }
    channel_count = getattr(model_config, "num_channels", 3)
    generic_config = {
        "image_processor_type": "BitImageProcessor",
        "do_convert_rgb": False,
        "image_mean": (expected.mean * 3)[:channel_count],
        "image_std": (expected.std * 3)[:channel_count],
    }
    # A multimodal `processor_class` would try to load a tokenizer.
    base_config = {key: value for key, value in original_config.items() if key != "processor_class"}
    for candidate in (base_config, base_config | resize_config, generic_config | resize_config):
        with suppress(ModelError, ValueError, TypeError, KeyError):
            actual, _ = infer_processor_preprocessing(
                candidate, model_config.model_type, channel_count, {}
            )
            if transforms.is_equivalent(actual, expected, channel_count):
                return candidate
    raise ModelError(
        "No transformers image processor reproduces this preprocessing, so the saved model would "
        "not load in transformers; remove the preprocessing flags."
    )


def _match_processor(processor: Any, channel_count: int) -> Preprocessing:
    def transform_image(image: Image.Image) -> Tensor:
        image = image.convert("L") if channel_count == 1 else image
        pixels: Tensor = processor(image, return_tensors="pt")["pixel_values"][0]
        return pixels

    class_name = type(processor).__name__
    try:
        base = transforms.measure_transform(transform_image)
    except (LookupError, ValueError, TypeError, AttributeError) as error:
        raise transforms.create_mismatch_error(class_name) from error
    candidates = _generate_candidates(base, processor)
    return transforms.find_matching_preprocessing(
        transform_image, candidates, class_name, channel_count
    )


def _create_processor(class_name: str, processor_config: Mapping[str, Any]) -> Any:
    class_name = class_name.replace("FeatureExtractor", "ImageProcessor").removesuffix("Fast")
    if not ("ImageProcessor" in class_name and hasattr(transformers, class_name)):
        raise ModelError(
            f"image processor {class_name} is not part of transformers, and remote code is "
            "never run; remove preprocessor_config.json, and pass --image-size, --mean and --std."
        )
    return getattr(transformers, class_name).from_dict(dict(processor_config))


def _generate_candidates(base: Preprocessing, processor: Any) -> Iterator[Preprocessing]:
    size = dict(processor.size or {})
    side = size.get("shortest_edge") or size.get("height") or base.height
    crop_pct = getattr(processor, "crop_pct", None) or 224 / 256
    heights = [side, int(side / crop_pct), getattr(processor, "resize_short", None), base.height]
    crop_modes = ("center", "squash") if size.get("shortest_edge") else ("squash", "center")
    interpolation = get_args(Interpolation)[int(processor.resample)]
    for height in dict.fromkeys(filter(None, heights)):
        for crop_mode in crop_modes:
            for rounding in ("down", "nearest"):
                yield base.replace(
                    interpolation=interpolation,
                    crop_mode=crop_mode,
                    crop_pct=compute_crop_pct(base.height, height),
                    crop_rounding=rounding,
                )
