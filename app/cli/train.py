import argparse
import logging
import shlex
import sys
from pathlib import Path

from app.cli.flags import add_flags, read_flags
from app.cli.metrics_report import (
    format_top1_accuracy,
    print_class_metrics,
    print_confidence_thresholds,
)
from app.datasets.options import TableOptions
from app.settings import DeviceSettings
from app.telemetry.progress import escape_unprintable
from app.training.mixer.dimensions import MixerDimensions
from app.training.options import TrainingOptions

logger = logging.getLogger("mixserve")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "data", type=Path, metavar="DATA", help="class directories, splits, or a label table"
    )
    parser.add_argument(
        "--val", type=Path, metavar="DATA", help="validation images, in directories or a table"
    )
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="model directory")
    parser.add_argument(
        "--resume", action="store_true", help="resume training a Mixer from its last checkpoint"
    )
    parser.add_argument(
        "--overwrite",
        action="store_true",
        help="replace a model in DIR, keeping it in DIR/previous",
    )
    add_flags(parser, TrainingOptions, "training (defaults depend on the dataset and device)")
    add_flags(parser, TableOptions, "files and label tables")
    add_flags(parser, DeviceSettings, "device, preprocessing and zero-shot classification")
    add_flags(parser, MixerDimensions, "dimensions, when training from scratch")
    parser.epilog = (
        "The exit status is 1 if --target-accuracy was missed, and 2 if the command failed. "
        "In both cases no model is written."
    )


def run_command(arguments: argparse.Namespace) -> int:
    table_options = read_flags(arguments, TableOptions)
    options = read_flags(arguments, TrainingOptions)
    dimensions = read_flags(arguments, MixerDimensions)
    settings = read_flags(arguments, DeviceSettings)

    from app.training.run import TrainingJob, train_model
    from app.training.run_directory import RunDirectory

    job = TrainingJob(arguments.data, arguments.val, table_options, options, dimensions, settings)
    with RunDirectory(arguments.out, arguments.resume, arguments.overwrite) as run_directory:
        report = {} if run_directory.is_finished else train_model(job, run_directory)
    if report:
        print_class_metrics(report)
        print_confidence_thresholds(report)
        accuracy = format_top1_accuracy(report)
        print(f"Validation top-1: {accuracy}, on {report['images']:,} {report['basis']}")
    else:
        print("That run had finished, and its model is already saved.")
    if "missed_target" in report:
        sys.stdout.flush()
        logger.info(f"No model was written to {arguments.out}. {report['missed_target']}")
        if run_directory.has_checkpoint():
            logger.info(
                "To keep these weights, repeat the command with --resume and a lower "
                "--target-accuracy."
            )
        return 1
    print(
        f"Serve it with: mixserve serve --model "
        f"{escape_unprintable(shlex.quote(str(arguments.out)))}"
    )
    return 0
