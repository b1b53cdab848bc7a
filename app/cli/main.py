"""Dispatch to a command. Only that command's module is imported, which keeps `--help` fast."""

import argparse
import os
import signal
import sys
from contextlib import ExitStack
from importlib import import_module

from app.errors import ServiceError, UsageError

COMMANDS = {
    "serve": "run the HTTP service",
    "predict": "classify files and directories, without a server",
    "evaluate": "score a model on labelled images",
    "train": "train a model on labelled images",
    "rollback": "swap a trained model with the one that it replaced",
    "label": "label a directory of images in a local web UI, with active learning",
    "export": "export a model as a self-contained ONNX file",
    "summary": "print each layer's output shape and size",
}
BATCH_COMMANDS = ("predict", "evaluate", "train")


class _VersionAction(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        print(import_module("importlib.metadata").version("mixserve"))
        parser.exit()


def _open_closed_streams() -> None:
    """Open closed standard streams on /dev/null, so that no file reuses their descriptors."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            stream = open(os.devnull, mode)  # noqa: SIM115
            setattr(sys, name, stream)
            os.set_inheritable(stream.fileno(), True)


def main() -> int:
    if sys.argv[1:2] == ["serve"]:
        # Ignore SIGHUP until the server installs its handler. There is nothing to reload yet.
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
    from models.errors import ModelError, is_out_of_memory  # it imports pydantic, which is slow

    _open_closed_streams()
    parser = argparse.ArgumentParser("mixserve", description="Image classification, served.")
    parser.add_argument("--version", action=_VersionAction, nargs=0, help="print the version")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if sys.argv[1:2] == [name]:
            import_module(f"app.cli.{name}").add_arguments(command)
    arguments = parser.parse_args()
    # Labels and file names can be in any script, whatever the locale.
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    if arguments.command != "serve":
        import_module("app.telemetry.logs").configure_terminal_logging()
    try:
        with ExitStack() as stack:
            if arguments.command in BATCH_COMMANDS:
                stack.enter_context(import_module("app.telemetry.progress").log_heartbeats())
            command_module = import_module(f"app.cli.{arguments.command}")
            exit_status = int(command_module.run_command(arguments))
        sys.stdout.flush()
    except BrokenPipeError:
        # For example after `| head`. Python would raise again when it flushes stdout on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (UsageError, ModelError, ServiceError, OSError) as error:
        print(f"mixserve: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        print("mixserve: Out of memory; free memory, or raise the limit.", file=sys.stderr)
        return 2
    return exit_status
