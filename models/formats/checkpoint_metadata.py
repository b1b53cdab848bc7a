"""Parse checkpoint metadata: a training script's `args`, hyperparameters, or ONNX metadata.

Each entry that affects the input or output is either applied, or fails the load with an error that
names it. A flag that sets the same field overrides the entry in both cases.
"""

import ast
import re
from argparse import Namespace
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, get_args

from models.errors import ModelError
from models.formats.common import get_flag_name
from models.labels import Labels, parse_checkpoint_labels
from models.preprocessing import CropMode, Interpolation, compute_crop_pct

MAX_DEPTH = 4
# Keys that hold tensors or apply only to training.
IGNORED_KEY_PATTERN = re.compile(
    r"optim|sched|scaler|callbacks|loops|saver|history|state|metric|result|score|accurac"
    r"|(^|_)(train(?!_(mean|std|class))|aug|augment\w*|random|rand|teacher|kd|loss|mask|min|max|test)(_|$)"
)
# This mapping is passed to `timm.create_model`, so it is not flattened.
MODEL_KWARGS_KEY = "model_kwargs"
# Keys that affect the input or output but are not supported, by the field that overrides them.
UNSUPPORTED_KEY_PATTERNS = {
    "size": r"(\w+_)?(img|image|input|im|crop|resize)_?(size|shape|res|height|width|h|w)"
    r"|resolution|crop|naflex_loader",
    "mean": r"(\w+_)?(normali[sz](e|ation)|transforms?|preprocess\w*|rescale\w*)",
    "channel_order": r"(\w+_)?(bgr|to_rgb|color_?(mode|space|format))",
    "crop_mode": r"letterbox|keep_(aspect_)?ratio|resize_(mode|method)",
    "activation": r"calibrat\w*temperature|temperature_scal\w+|(final|output)_activation",
    "labels": r"class_map|(class|label)_?(map|mapping|list)_?(file|path)?",
}
# Values for which those keys have no effect.
NO_OP_VALUES = ("true", "rgb", "imagenet", "default", "none")


def _parse_size(value: Any) -> tuple[int, int]:
    sides = [*map(to_builtin, value)] if isinstance(value, list) else [value]
    sides = sides[1:] if len(sides) == 3 and sides[0] in (1, 3) else sides
    sides = sides[:2] if len(sides) == 3 and sides[2] in (1, 3) else sides
    if len(sides) > 2 or not all(type(side) is int and side > 0 for side in sides):
        raise ValueError
    return sides[0], sides[-1]


def _parse_channel_values(value: Any) -> tuple[float, ...]:
    """Parse a mean or std. Reject magnitudes above 1, for which the pixel scale is ambiguous."""
    numbers = tuple(map(float, value if isinstance(value, list) else [value]))
    if len(numbers) not in (1, 3) or max(map(abs, numbers)) > 1:
        raise ValueError
    return numbers


def _create_choice_parser(choices: Collection[str]) -> Callable[[Any], str]:
    choices_by_key = {choice.lower(): choice for choice in choices}
    return lambda value: choices_by_key[value.lower().rpartition(".")[2]]


def _parse_activation(value: Any) -> str | None:
    """Return the activation for a task type, or None for any other value, which `task` may have."""
    text = re.sub("[-_ ]", "", str(value).lower())
    if value is True or text.startswith("multilabel"):
        return "sigmoid"
    if text.startswith(("multiclass", "singlelabel")):
        return "softmax"
    return "none" if text == "regression" else None


def _parse_class_names(value: Any) -> Any:
    """Return `value` if it holds class names, or None for a count, a string or an index list."""
    is_name_list = isinstance(value, list) and any(isinstance(item, str) for item in value)
    return value if is_name_list or isinstance(value, dict) else None


PIXEL_KEY_PREFIX = r"((img|image|data|dataset|train|norm|normali[sz]e|pixel|input)_)?"
# For each field: the pattern of the keys that declare it, and the parser of their values.
FIELD_PARSERS: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "size": (r"((val|eval)_)?((img|image|input|crop)_?(size|shape)|imgsz)", _parse_size),
    "resized": (r"((val|eval)_)?resize(_size)?", _parse_size),
    "crop_pct": (r"((val|eval)_)?crop_(pct|ratio|fraction)", float),
    "crop_mode": ("crop_mode", _create_choice_parser(get_args(CropMode))),
    "interpolation": (
        r"((val|eval)_)?interpolation",
        _create_choice_parser(get_args(Interpolation)),
    ),
    "mean": (rf"{PIXEL_KEY_PREFIX}mean", _parse_channel_values),
    "std": (rf"{PIXEL_KEY_PREFIX}std", _parse_channel_values),
    "channel_order": ("channel_order", _create_choice_parser(("RGB", "BGR"))),
    "activation": (r"task|problem_type|(is_)?multi_?label", _parse_activation),
    "labels": (
        r"(train_)?classes|labels|names|categories|(class|label|category)_?(names|list|labels|map|mapping)"
        r"|(class|label)_?(to|2)_?(idx|index|id)|(idx|index|id)_?(to|2)_?(class|label|name)",
        _parse_class_names,
    ),
}


@dataclass(frozen=True)
class MetadataEntry:
    # The dotted path of the entry, such as `args.img_size`.
    path: str
    key: str
    value: Any


class CheckpointMetadata:
    """A checkpoint's flattened metadata. Entries for `overridden_fields` never raise errors."""

    def __init__(self, tree: Mapping[str, Any], overridden_fields: Collection[str]) -> None:
        self._entries = list(_flatten_entries(tree, "", MAX_DEPTH))
        self._overridden_fields = overridden_fields

    def __contains__(self, key: str) -> bool:
        return any(entry.key == key for entry in self._entries)

    def get(self, key: str) -> Any:
        """Return the first value of `key` that is not None."""
        values = (entry.value for entry in self._entries if entry.key == key)
        return next((value for value in values if value is not None), None)

    def parse_fields(self) -> dict[str, Any]:
        """Return the declared `Preprocessing` fields and `activation`."""
        for entry in self._entries:
            if entry.value is False and re.fullmatch(r"(do_)?normali[sz]e", entry.key):
                self._require_override(entry, "mean")
        for entry in self._iter_nonempty_entries():
            for field_name, pattern in UNSUPPORTED_KEY_PATTERNS.items():
                is_no_op = str(entry.value).lower() in NO_OP_VALUES
                is_switch = re.search("bgr|naflex|letterbox|ratio", entry.key)
                if re.fullmatch(pattern, entry.key) and (is_switch or not is_no_op):
                    self._check_supported(entry, field_name)
        values = {name: self._parse_field(name) for name in FIELD_PARSERS if name != "labels"}
        size = values["size"]
        resized = values.pop("resized")
        if resized and size:
            values["crop_mode"] = values["crop_mode"] or "center"
            values["crop_pct"] = compute_crop_pct(size[0], resized[0])
        values["size"] = size or resized
        return {name: value for name, value in values.items() if value is not None}

    def parse_labels(self, class_count: int) -> Labels | None:
        if "labels" in self._overridden_fields:
            return None
        entries_by_labels = {}
        for entry in self._find_entries("labels"):
            if _parse_class_names(entry.value):
                origin = f"metadata key {entry.path}"
                try:
                    labels = parse_checkpoint_labels(entry.value, {}, class_count, origin)
                except ModelError as error:
                    raise ModelError(f"{error} Use --labels to override them.") from error
                entries_by_labels[labels] = entry
        unique_labels: Labels | None = self._get_unique_value(entries_by_labels, "labels")
        return unique_labels

    def _iter_nonempty_entries(self) -> Iterator[MetadataEntry]:
        entries = (entry for entry in self._entries if entry.value not in (None, "", [], {}))
        return (entry for entry in entries if entry.value is not False)

    def _find_entries(self, field_name: str) -> list[MetadataEntry]:
        pattern, _ = FIELD_PARSERS[field_name]
        entries = self._iter_nonempty_entries()
        return [entry for entry in entries if re.fullmatch(pattern, entry.key)]

    def _parse_field(self, field_name: str) -> Any:
        _, parse_value = FIELD_PARSERS[field_name]
        entries_by_value = {}
        for entry in self._find_entries(field_name):
            try:
                entries_by_value[parse_value(entry.value)] = entry
            except (ValueError, TypeError, LookupError, AttributeError):
                # `resize=True` enables resizing but declares no size.
                if entry.value is not True:
                    self._require_override(entry, "size" if field_name == "resized" else field_name)
        entries_by_value.pop(None, None)
        overriding_field = "crop_pct" if field_name == "resized" else field_name
        return self._get_unique_value(entries_by_value, overriding_field)

    def _get_unique_value(
        self, entries_by_value: Mapping[Any, MetadataEntry], field_name: str
    ) -> Any:
        if len(entries_by_value) > 1 and field_name not in self._overridden_fields:
            first, second, *_ = (entry.path for entry in entries_by_value.values())
            raise ModelError(
                f"metadata keys {first} and {second} conflict; pass {get_flag_name(field_name)}."
            )
        return next(iter(entries_by_value), None)

    def _check_supported(self, entry: MetadataEntry, field_name: str) -> None:
        if field_name == "labels" and _parse_class_names(entry.value):
            return
        patterns = (pattern for pattern, _ in FIELD_PARSERS.values())
        is_supported = any(re.fullmatch(pattern, entry.key) for pattern in patterns)
        if field_name == "labels" or not is_supported:
            self._require_override(entry, field_name)

    def _require_override(self, entry: MetadataEntry, field_name: str) -> None:
        """Raise `ModelError` for an unsupported `entry`, unless a flag sets `field_name`."""
        if field_name not in self._overridden_fields:
            raise ModelError(
                f"metadata key {entry.path} is {str(entry.value)[:60]!r}, which is not "
                f"supported; override it with {get_flag_name(field_name)}."
            )


def _flatten_entries(
    tree: Mapping[Any, Any], prefix: str, max_depth: int
) -> Iterator[MetadataEntry]:
    leaf_pattern = f"{FIELD_PARSERS['labels'][0]}|{MODEL_KWARGS_KEY}"
    for name, value in tree.items():
        if not isinstance(name, str):
            continue
        key = name.lower().replace("-", "_")
        if IGNORED_KEY_PATTERN.search(key):
            continue
        value = vars(value) if isinstance(value, Namespace) else value
        if not isinstance(value, Mapping) or re.fullmatch(leaf_pattern, key):
            yield MetadataEntry(prefix + name, key, to_builtin(value))
        elif max_depth:
            yield from _flatten_entries(value, f"{prefix}{name}.", max_depth - 1)


def to_builtin(value: Any) -> Any:
    """Convert `value` to built-in types, parsing the strings that ONNX metadata and YAML yield."""
    if hasattr(value, "tolist"):
        # A metadata tensor is small, unlike a weight tensor.
        flattened = value.reshape(-1)
        if len(flattened) >= 50_000:
            return None
        return flattened.tolist() if value.ndim else value.tolist()
    if isinstance(value, str):
        literals = {"true": True, "false": False, "null": None}
        with suppress(ValueError, SyntaxError, RecursionError):
            value = literals[value] if value in literals else ast.literal_eval(value)
    return [*value] if isinstance(value, tuple) else value
