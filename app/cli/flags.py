"""Derive command-line flags from a pydantic class, so that no setting is defined twice."""

import argparse
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel, ValidationError

from app.errors import UsageError


def add_flags(parser: argparse.ArgumentParser, options_class: type[BaseModel], title: str) -> None:
    group = parser.add_argument_group(title)
    # List the fields that the subclass declares before the inherited ones.
    declared_names = options_class.__annotations__
    fields = options_class.model_fields.items()
    for name, field in sorted(fields, key=lambda item: item[0] not in declared_names):
        flag = _get_flag_name(options_class, name)
        # Two option classes may have the same field.
        if flag in parser._option_string_actions:
            continue
        annotations = (field.annotation, *get_args(field.annotation))
        literals = [annotation for annotation in annotations if get_origin(annotation) is Literal]
        choices = [choice for literal in literals for choice in get_args(literal)]
        show_default = not field.default_factory and field.default not in (None, (), [], False)
        kwargs: dict[str, Any] = {"dest": name, "default": argparse.SUPPRESS}
        if bool in annotations:
            is_negatable = field.default is not False
            kwargs["action"] = argparse.BooleanOptionalAction if is_negatable else "store_true"
        else:
            if choices and int in annotations:
                choices.append("N")
            kwargs["metavar"] = "|".join(choices) or name.split("_")[-1].upper()
        if get_origin(field.annotation) is list:
            kwargs |= {"action": "append", "metavar": "GLOB"}
        default_text = f" (default: {field.default})" if show_default else ""
        group.add_argument(flag, help=f"{field.description}{default_text}", **kwargs)


def read_flags[Options: BaseModel](
    arguments: argparse.Namespace, options_class: type[Options]
) -> Options:
    """Build `options_class` from `arguments`. Raise `UsageError` for the first invalid value."""
    field_names = options_class.model_fields
    overrides = {name: value for name, value in vars(arguments).items() if name in field_names}
    try:
        return options_class(**overrides)
    except ValidationError as error:
        details = error.errors()[0]
        name = str(details["loc"][0])
        is_flag = name in overrides
        source = _get_flag_name(options_class, name) if is_flag else f"MIXSERVE_{name.upper()}"
        # The value is omitted because it may be a secret, such as --api-key.
        raise UsageError(f"{source} is not valid: {details['msg']}.") from error


def _get_flag_name(options_class: type[BaseModel], field_name: str) -> str:
    alias = options_class.model_fields[field_name].serialization_alias
    return "--" + (alias or field_name).replace("_", "-")
