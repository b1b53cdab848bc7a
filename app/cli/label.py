import argparse
import logging
import os
import socket
import sys
import threading
import webbrowser
from contextlib import suppress
from pathlib import Path

from app.cli.flags import add_flags, read_flags
from app.datasets.options import FileOptions
from app.errors import UsageError
from app.settings import DeviceSettings
from app.telemetry.progress import escape_unprintable

logger = logging.getLogger("mixserve")

SHUTDOWN_TIMEOUT_SECONDS = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "directory", type=Path, metavar="DIR", help="image directory, searched recursively"
    )
    parser.add_argument(
        "--out", type=Path, metavar="TABLE", help="label table (default: DIR/labels.csv)"
    )
    parser.add_argument(
        "--port", type=int, default=0, help="port to listen on (default: any free port)"
    )
    parser.add_argument(
        "--no-browser", action="store_true", help="print the URL without opening it"
    )
    parser.add_argument(
        "--from", dest="backbone", metavar="MODEL", help="backbone (default: the same as for train)"
    )
    add_flags(parser, FileOptions, "files")
    add_flags(parser, DeviceSettings, "classes, device and preprocessing")


def run_command(arguments: argparse.Namespace) -> int:
    settings = read_flags(arguments, DeviceSettings)
    directory = arguments.directory
    table_path = arguments.out or directory / "labels.csv"
    if not directory.is_dir():
        raise UsageError(
            f"{escape_unprintable(directory)} is not a directory; pass an image directory."
        )
    if table_path.suffix.lower() != ".csv" or not os.access(table_path.parent, os.W_OK):
        raise UsageError(
            f"--out must be a .csv file in a writable directory, "
            f"but is {escape_unprintable(table_path)}."
        )
    if settings.labels or settings.precision != "auto":
        raise UsageError("label takes no --labels or --precision; omit them.")
    if not 0 <= arguments.port < 2**16:
        raise UsageError(f"--port must be from 0 to 65535, but is {arguments.port}.")

    import uvicorn

    from app.datasets.annotations.table import LabelTable, describe_restored_rows
    from app.labelling.annotation_store import AnnotationStore
    from app.labelling.image_pool import ImagePool
    from app.labelling.learner import ActiveLearner
    from app.labelling.routes import TokenAuthMiddleware, build_app
    from app.labelling.views import LabellingViews

    image_pool = ImagePool(directory, read_flags(arguments, FileOptions).exclude)
    store = AnnotationStore(LabelTable(table_path, directory), settings.classes)
    if restored_paths := store.get_state().restored_paths:
        logger.info(describe_restored_rows(table_path, restored_paths))
    listener = socket.create_server(("127.0.0.1", arguments.port))
    auth = TokenAuthMiddleware(listener.getsockname()[1])
    print(f"Label {len(image_pool.paths):,} images at {auth.url}")
    print(
        f"Each annotation is saved in {escape_unprintable(table_path)}. Press Ctrl+C when done.",
        flush=True,
    )
    # Model loading redirects stdout to silence libraries, so keep a duplicate of the descriptor.
    stdout_fd = os.dup(sys.stdout.fileno())
    learner = ActiveLearner(image_pool, store, arguments.backbone, settings)
    views = LabellingViews(image_pool, store, learner, _build_train_flags(arguments))
    app = build_app(views, auth, settings.white_level)
    if not arguments.no_browser:
        threading.Thread(target=webbrowser.open, args=[auth.single_use_url], daemon=True).start()
    config = uvicorn.Config(
        app,
        log_config=None,
        log_level="warning",
        timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS,
    )
    with suppress(KeyboardInterrupt):
        uvicorn.Server(config).run([listener])
    has_stopped = learner.stop_threads(SHUTDOWN_TIMEOUT_SECONDS)
    state = store.get_state()
    if state.annotations:
        lines = [
            "",
            "To train a model on these labels, and serve it:",
            *views.build_commands(state),
            "",
        ]
        os.write(stdout_fd, "\n".join(lines).encode())
    if not has_stopped:
        # A download cannot be interrupted, and there is no unsaved state.
        os._exit(0)
    return 0


def _build_train_flags(arguments: argparse.Namespace) -> list[str]:
    """Return the flags with which `train` preprocesses identically and reuses the embeddings."""
    field_names = DeviceSettings.model_fields.keys() - {"classes"}
    values = {"from": arguments.backbone}
    values |= {name: value for name, value in vars(arguments).items() if name in field_names}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in values.items() if value]
    return flags + [f"--exclude={pattern}" for pattern in vars(arguments).get("exclude", ())]
