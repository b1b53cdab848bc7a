"""Parses and validates the prediction options in a request's query string and form fields."""

import re
from collections.abc import Collection, Iterable, Mapping
from difflib import get_close_matches
from typing import Annotated

import msgspec
from fastapi import Request
from pydantic import Field, StringConstraints, ValidationError

from app.api.uploads.json_bodies import decode_json
from app.api.uploads.multipart import FormPart
from app.errors import UnprocessableContentError
from app.pipeline.results import PredictionOptions

MAX_OPTION_BYTES = 1024
MAX_OPTION_NAME_LENGTH = 40
MAX_CLASSES = 100
MAX_TEXT_LENGTH = 200
# Fits `MAX_CLASSES` names of `MAX_TEXT_LENGTH`, even if every character is JSON-escaped.
MAX_CLASSES_BYTES = 2**18
# The array syntax of axios, jQuery and PHP: `name[]` or `name[0]`.
ARRAY_ITEM_PATTERN = re.compile(r"(include|classes)\[\d*\]")
SPELL_CHECKED_OPTIONS = ("top_k", "include")
OPTION_ERROR_MESSAGES = {
    "top_k": "top_k must be a single integer of at least 1.",
    "include": "include must be a comma-separated list of patch_shapes, embedding, heatmap "
    "or preview.",
    "classes": f"classes must have at most {MAX_CLASSES} names of 1 to {MAX_TEXT_LENGTH} "
    "characters.",
    "prompt": f"prompt must be a single template of at most {MAX_TEXT_LENGTH} characters, "
    "with {} for the class name.",
}
BoundedText = Annotated[
    str, StringConstraints(strip_whitespace=True, min_length=1, max_length=MAX_TEXT_LENGTH)
]


class RequestOptions(PredictionOptions):
    classes: list[BoundedText] = Field([], max_length=MAX_CLASSES)
    """Class names for a zero-shot model served without --classes: repeated, or a JSON list."""
    prompt: BoundedText | None = Field(None, pattern=r"\{\}")
    """The prompt template for the request's classes, with {} for the class name."""


def read_options(
    request: Request,
    fields: list[FormPart],
    allowed_names: Collection[str] = OPTION_ERROR_MESSAGES,
    json_options: Iterable[tuple[str, str]] = (),
) -> RequestOptions:
    """Merge the options in the query string, the form `fields` and `json_options`.

    Reject an option that is not in `allowed_names`.
    """
    if not (request.scope["query_string"] or fields or json_options):
        return RequestOptions()
    pairs = [*request.query_params.multi_items(), *json_options]
    pairs += [
        (part.name, _decode_field(part))
        for part in fields
        if part.data and _is_option_name(part.name)
    ]
    pairs = [(_strip_array_suffix(name), value) for name, value in pairs]
    _check_option_names((name for name, _ in pairs), allowed_names)
    includes = [
        item.strip() for name, value in pairs if name == "include" for item in value.split(",")
    ]
    classes = [value for name, value in pairs if name == "classes"]
    if len(classes) == 1 and classes[0].lstrip().startswith("["):
        classes = parse_class_list(classes[0].encode())
    values: dict[str, object] = {"include": [item for item in includes if item], "classes": classes}
    for scalar_name in ("top_k", "prompt"):
        unique_values = {value for name, value in pairs if name == scalar_name}
        if unique_values:
            # Conflicting values remain a set, which fails validation.
            values[scalar_name] = unique_values.pop() if len(unique_values) == 1 else unique_values
    return validate_options(values)


def validate_options(values: Mapping[str, object]) -> RequestOptions:
    try:
        return RequestOptions.model_validate(values)
    except ValidationError as error:
        option_name = str(error.errors()[0]["loc"][0])
        raise UnprocessableContentError("bad_query", OPTION_ERROR_MESSAGES[option_name]) from None


def parse_class_list(text: bytes | msgspec.Raw) -> list[str]:
    """Parse a JSON list of class names. Reject an oversized list before it is allocated."""
    if len(memoryview(text)) >= MAX_CLASSES_BYTES:
        raise UnprocessableContentError("bad_query", OPTION_ERROR_MESSAGES["classes"])
    hint = 'list the classes as ["cat", "dog"]'
    return decode_json(text, list[str] | None, hint) or []  # type: ignore[arg-type]


def _strip_array_suffix(name: str) -> str:
    match = ARRAY_ITEM_PATTERN.fullmatch(name)
    return match[1] if match else name


def _is_option_name(name: str) -> bool:
    """Return whether a form field is an option or a misspelling of one, which is then rejected.

    Other fields, such as a submit button, are ignored.
    """
    close_matches = get_close_matches(
        name[:MAX_OPTION_NAME_LENGTH].lower(), SPELL_CHECKED_OPTIONS, cutoff=0.8
    )
    return bool(
        close_matches or name in OPTION_ERROR_MESSAGES or ARRAY_ITEM_PATTERN.fullmatch(name)
    )


def _decode_field(part: FormPart) -> str:
    max_bytes = MAX_CLASSES_BYTES if part.name == "classes" else MAX_OPTION_BYTES
    return part.data[:max_bytes].decode(errors="replace")


def _check_option_names(names: Iterable[str], allowed_names: Collection[str]) -> None:
    for name in names:
        if name not in allowed_names and name != "model":
            expected = ", ".join([*allowed_names, "model"])
            detail = (
                f"Unknown option {name[:MAX_OPTION_NAME_LENGTH]!r}. This route accepts {expected}."
            )
            raise UnprocessableContentError("bad_query", detail)
