"""Print reference.md, generated from the commands' argument parsers. Run by `make reference`."""

import argparse
from importlib import import_module

from app.cli.main import COMMANDS
from app.serving.config import PER_MODEL_FIELDS
from app.settings import Settings

INTRODUCTION = """# Command and settings reference

`make reference` generates this page from the definitions behind `mixserve COMMAND --help`.
"""
SETTINGS_INTRODUCTION = """## Settings

Each setting is a flag and an environment variable: `--api-key` is `MIXSERVE_API_KEY`. The flag
takes precedence. A per-model setting is also a key in a [`--config`](operations.md) table.
"""


def build_parser(command):
    parser = argparse.ArgumentParser(add_help=False)
    import_module(f"app.cli.{command}").add_arguments(parser)
    return parser


def format_usage(action):
    names = ", ".join(action.option_strings)
    if action.nargs == 0:
        return f"`{names}`"
    value = action.metavar or "|".join(map(str, action.choices or [action.dest.upper()]))
    return f"`{f'{names} {value}'.strip()}`"


def format_table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    escaped_lines = ([cell.replace("|", r"\|") for cell in line] for line in lines)
    return "".join(f"| {' | '.join(line)} |\n" for line in escaped_lines)


def format_command(command, parser):
    rows = [
        [format_usage(action), action.help]
        for action in parser._actions
        if action.dest not in Settings.model_fields or action.default != argparse.SUPPRESS
    ]
    summary = COMMANDS[command][0].upper() + COMMANDS[command][1:]
    if len(rows) < len(parser._actions):
        summary += ". It takes the [settings](#settings) that list it"
    paragraphs = [f"## mixserve {command}\n", f"{summary}.\n"]
    if rows:
        paragraphs.append(format_table(["Argument", "Description"], rows))
    if parser.epilog:
        paragraphs.append(f"{parser.epilog}\n")
    return "\n".join(paragraphs)


def format_settings(parsers):
    rows = []
    for action in parsers["serve"]._actions:
        commands = [
            command
            for command, parser in parsers.items()
            if any(
                other.dest == action.dest and other.default == argparse.SUPPRESS
                for other in parser._actions
            )
        ]
        scope = "Model" if action.dest in PER_MODEL_FIELDS else "Process"
        variable = f"`MIXSERVE_{action.dest.upper()}`"
        rows.append([format_usage(action), variable, action.help, scope, ", ".join(commands)])
    header = ["Flag", "Variable", "Description", "Scope", "Commands"]
    return f"{SETTINGS_INTRODUCTION}\n{format_table(header, rows)}"


def main():
    parsers = {command: build_parser(command) for command in COMMANDS}
    sections = [format_command(command, parser) for command, parser in parsers.items()]
    print(INTRODUCTION, *sections, format_settings(parsers), sep="\n", end="")


if __name__ == "__main__":
    main()
