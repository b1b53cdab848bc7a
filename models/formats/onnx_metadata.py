"""Parse preprocessing from ONNX metadata: the standard keys, Custom Vision's and Ultralytics'."""

from collections.abc import Collection, Mapping
from typing import Any, NoReturn

from models.errors import ModelError
from models.formats.checkpoint_metadata import to_builtin
from models.formats.common import get_flag_name

# The input values for black and white.
PIXEL_RANGES = {
    "nominalrange_0_255": (0, 255),
    "normalized_0_1": (0, 1),
    "normalized_1_1": (-1, 1),
    "nominalrange_16_235": (16, 235),
}
CHANNEL_ORDERS = {"rgb8": "RGB", "gray8": "RGB", "bgr8": "BGR"}
CUSTOM_VISION_PREFIX = "customvision.preprocess."
# Keyed by Custom Vision's crop method, or by its resize method if it does not crop.
CROP_MODES = {"fullimageshorterside": "center", "stretch": "squash"}


def parse_onnx_preprocessing(
    properties: Mapping[str, Any], overridden_fields: Collection[str]
) -> dict[str, Any]:
    """Return the `Preprocessing` fields that `properties` declares.

    Raise `ModelError` for an unsupported value, unless its field is in `overridden_fields`.
    """
    # ONNX defines its metadata keys and values as case-insensitive.
    lowercase = {key.lower(): str(value).lower() for key, value in properties.items()}
    declared: dict[str, Any] = {}

    def parse_choice(field_name: str, key: str, choices: Mapping[str, Any]) -> Any:
        is_unsupported = key in lowercase and lowercase[key] not in choices
        if is_unsupported and field_name not in overridden_fields:
            _raise_unsupported(properties, key, f"override it with {get_flag_name(field_name)}")
        return choices.get(lowercase.get(key, ""))

    if lowercase.get("image.colorspacegamma", "srgb") != "srgb":
        _raise_unsupported(properties, "image.colorspacegamma", "use a model for sRGB images")
    postprocess_key = "customvision.postprocess.method"
    if not lowercase.get(postprocess_key, "class").startswith("class"):
        _raise_unsupported(properties, postprocess_key, "use a classifier")
    declared["channel_order"] = parse_choice(
        "channel_order", "image.bitmappixelformat", CHANNEL_ORDERS
    )
    pixel_range = parse_choice("mean", "image.nominalpixelrange", PIXEL_RANGES)
    if pixel_range:
        black, white = pixel_range
        mean = to_builtin(lowercase.get(f"{CUSTOM_VISION_PREFIX}normalizemean")) or [0]
        std = to_builtin(lowercase.get(f"{CUSTOM_VISION_PREFIX}normalizestd")) or [1]
        declared["mean"] = tuple((value - black) / (white - black) for value in mean)
        declared["std"] = tuple(value / (white - black) for value in std)
    has_crop = lowercase.get(f"{CUSTOM_VISION_PREFIX}cropmethod", "nocrop") != "nocrop"
    method_key = CUSTOM_VISION_PREFIX + ("cropmethod" if has_crop else "resizemethod")
    crop_mode = parse_choice("crop_mode", method_key, CROP_MODES)
    if crop_mode:
        declared |= {"crop_mode": crop_mode, "crop_pct": 1.0}
    sides = [
        to_builtin(lowercase.get(f"{CUSTOM_VISION_PREFIX}target{side}"))
        for side in ("height", "width")
    ]
    declared["size"] = tuple(sides) if all(sides) else None
    if lowercase.get("author") == "ultralytics" or lowercase.get("task") == "classify":
        declared |= _get_ultralytics_preprocessing(properties)
    return {name: value for name, value in declared.items() if value is not None}


def _get_ultralytics_preprocessing(properties: Mapping[str, Any]) -> dict[str, Any]:
    if properties.get("task") != "classify":
        _raise_unsupported(properties, "task", "use a classifier")
    height, width = to_builtin(properties.get("imgsz")) or (0, 0)
    return {
        "mean": (0,),
        "std": (1,),
        "channel_order": "RGB",
        "interpolation": "bilinear",
        "crop_mode": "center" if height == width else "squash",
        "crop_pct": 1.0,
    }


def _raise_unsupported(properties: Mapping[str, Any], lowercase_key: str, hint: str) -> NoReturn:
    key = next((key for key in properties if key.lower() == lowercase_key), lowercase_key)
    raise ModelError(
        f"metadata key {key} is {properties.get(key)}, which is not supported; {hint}."
    )
