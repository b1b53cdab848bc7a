import argparse
from pathlib import Path

from app.errors import UsageError
from app.telemetry.progress import escape_unprintable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "directory", type=Path, metavar="DIR", help="model directory: the --out of train"
    )
    parser.epilog = "A second call undoes the first."


def run_command(arguments: argparse.Namespace) -> int:
    from app.training.publishing import ModelPublisher

    directory = arguments.directory
    if not directory.is_dir():
        raise UsageError(
            f"{escape_unprintable(directory)} is not a directory; pass the --out of train."
        )
    publisher = ModelPublisher(directory)
    with publisher.lock_directory():
        publisher.roll_back_model()
    print(
        f"Swapped the models in {escape_unprintable(directory)} "
        f"and {escape_unprintable(publisher.previous_directory)}."
    )
    print("Send SIGHUP to a running server to load it.")
    return 0
