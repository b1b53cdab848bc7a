import argparse
import codecs
import io
import logging
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from app.cli import output_formats
from app.cli.flags import add_flags, read_flags
from app.cli.output_file import OutputFile, infer_output_format
from app.datasets.options import FileOptions
from app.errors import ServiceError, UsageError
from app.escaping import escape_csv_formula, format_path
from app.pipeline.results import PredictionOptions, Result
from app.settings import ModelSettings
from app.telemetry.progress import Progress, escape_unprintable

if TYPE_CHECKING:
    from app.cli.sorting import ImageSorter
    from app.pipeline.classifier import Classifier

logger = logging.getLogger("mixserve")

# Iterated twice, to count and to classify, so that the paths are never all in memory.
PathSource = Callable[[], Iterator[Path]]
NO_IMAGES_MESSAGE = "PATH matches no images; pass image files, or directories that contain images."


@dataclass(frozen=True)
class PredictionJob:
    iter_input_paths: PathSource
    settings: ModelSettings
    options: PredictionOptions
    sorter: "ImageSorter | None"

    def classify_paths(
        self, classifier: "Classifier", paths: Iterable[Path]
    ) -> Iterator[tuple[Path, Result | ServiceError]]:
        from app.pipeline.bulk import infer_files

        if self.sorter:
            self.sorter.prepare_directory(classifier.metadata)
        for path, image in infer_files(classifier, paths, self.options):
            if isinstance(image, ServiceError):
                yield path, image
                continue
            result = classifier.build_result(image, self.options)
            if self.sorter:
                self.sorter.link_image(path, result, image.outputs["logits"])
            yield path, result


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths", nargs="+", metavar="PATH", help="files and directories; - reads them from stdin"
    )
    parser.add_argument("--top-k", default=5, metavar="K", help="number of classes (default: 5)")
    parser.add_argument(
        "--format", choices=("table", "jsonl", "csv"), help="output format (default: table)"
    )
    parser.add_argument("--out", type=Path, metavar="FILE", help="write JSONL, or CSV to a .csv")
    existing = parser.add_mutually_exclusive_group()
    existing.add_argument("--resume", action="store_true", help="skip the inputs that --out has")
    existing.add_argument("--overwrite", action="store_true", help="replace --out")
    parser.add_argument(
        "--sort-into",
        type=Path,
        metavar="DIR",
        help="symlink each image into DIR/CLASS, or DIR/review if it is not accepted",
    )
    parser.add_argument(
        "--include",
        type=lambda text: text.split(","),
        action="extend",
        default=[],
        metavar="PARTS",
        help="for jsonl: patch_shapes, embedding, heatmap, preview",
    )
    add_flags(parser, FileOptions, "files")
    add_flags(parser, ModelSettings, "model")
    parser.epilog = "The exit status is 1 if any file was skipped, and 2 if the command failed."


def run_command(arguments: argparse.Namespace) -> int:
    settings = read_flags(arguments, ModelSettings)
    options = read_flags(arguments, PredictionOptions)
    output_format = _choose_format(arguments)
    if options.include and output_format != "jsonl":
        hint = "pass a .jsonl file as --out" if arguments.out else "add --format jsonl"
        raise UsageError(f"--include requires JSONL, but the format is {output_format}; {hint}.")

    from app.cli.sorting import REVIEW_DIRECTORY_NAME, ImageSorter

    sorter = ImageSorter(arguments.sort_into) if arguments.sort_into else None
    exclude = read_flags(arguments, FileOptions).exclude
    job = PredictionJob(
        _create_path_source(arguments.paths, exclude, sorter), settings, options, sorter
    )
    if arguments.out:
        output_file = OutputFile(arguments.out, options, arguments.resume, arguments.overwrite)
        with output_file:
            exit_status = _write_predictions(job, output_file)
    else:
        exit_status = _print_predictions(job, output_format)
    if sorter:
        logger.info(
            f"Linked {sorter.linked_count:,} images into {sorter.output_directory}, "
            f"{sorter.review_count:,} of them in {REVIEW_DIRECTORY_NAME}"
        )
    return exit_status


def _choose_format(arguments: argparse.Namespace) -> str:
    if not arguments.out:
        if arguments.resume or arguments.overwrite:
            raise UsageError("--resume and --overwrite require an output file; add --out FILE.")
        return arguments.format or "table"
    if str(arguments.out) == "-":
        raise UsageError("--out takes a file, not -; for stdout, omit --out and set --format.")
    output_format = infer_output_format(arguments.out)
    if arguments.format not in (None, output_format):
        raise UsageError(
            f"The suffix of --out {arguments.out} implies {output_format.upper()}, but --format is "
            f"{arguments.format}; omit --format, or change the suffix."
        )
    return output_format


def _create_path_source(
    names: list[str], exclude: list[str], sorter: "ImageSorter | None"
) -> PathSource:
    from app.images.discovery import find_included_images

    stdin_bytes = sys.stdin.buffer.read().removeprefix(codecs.BOM_UTF8) if "-" in names else b""
    if b"\0" in stdin_bytes:
        raise UsageError(
            "Stdin contains NUL bytes, as from -print0 or UTF-16; pass one path per line."
        )

    def iter_stdin_paths() -> Iterator[str]:
        return (
            os.fsdecode(line.rstrip(b"\r\n")) for line in io.BytesIO(stdin_bytes) if line.strip()
        )

    def iter_image_paths() -> Iterator[Path]:
        for name in names:
            for root in iter_stdin_paths() if name == "-" else [name]:
                paths = find_included_images(Path(root), exclude)
                # Skip the sorter's symlinks, unless `root` itself is under --sort-into.
                if sorter and not sorter.contains_path(Path(root, "any")):
                    yield from (path for path in paths if not sorter.contains_path(path))
                else:
                    yield from paths

    return iter_image_paths


def _print_predictions(job: PredictionJob, output_format: str) -> int:
    from app.pipeline.bulk import open_classifier

    image_count = sum(1 for _ in job.iter_input_paths())
    if not image_count:
        raise UsageError(NO_IMAGES_MESSAGE)
    with (
        open_classifier(job.settings) as classifier,
        Progress("Classifying", image_count) as progress,
    ):
        metadata = classifier.metadata
        if output_format == "csv":
            sys.stdout.write(
                output_formats.format_csv_header(output_formats.get_optional_columns(metadata))
            )
        results = progress.skip_errors(job.classify_paths(classifier, job.iter_input_paths()))
        for path, result in progress.iterate_clearing_bar(results):
            if output_format == "csv":
                text = output_formats.format_csv_rows(
                    escape_csv_formula(format_path(path)), result, metadata
                )
            elif output_format == "jsonl":
                text = output_formats.format_json_line(str(path), result, metadata)
            else:
                text = output_formats.format_table_entry(str(path), result, metadata)
            sys.stdout.write(text)
    return 1 if progress.skipped_count else 0


def _write_predictions(job: PredictionJob, output_file: OutputFile) -> int:
    from app.pipeline.bulk import open_classifier

    if not next(job.iter_input_paths(), None):
        raise UsageError(NO_IMAGES_MESSAGE)
    pending_count = sum(1 for _ in output_file.iter_pending_paths(job.iter_input_paths()))
    completed_count = output_file.prediction_count + output_file.error_count
    retryable_count = 0
    with open_classifier(job.settings) as classifier:
        # Reject an --include that this model does not support, before the file is modified.
        classifier.result_builder.get_extra_outputs(job.options)
        output_file.start_writing(classifier.metadata)
        with Progress("Classifying", completed_count + pending_count, completed_count) as progress:
            for path, outcome in job.classify_paths(
                classifier, output_file.iter_pending_paths(job.iter_input_paths())
            ):
                progress.increment_count()
                if isinstance(outcome, ServiceError):
                    logger.info(f"Skipped {path}: {outcome.detail}")
                    # A system error, not a bad input. A row would stop --resume from retrying it.
                    if outcome.status >= 500:
                        retryable_count += 1
                        continue
                output_file.write_record(path, outcome)
    print(
        f"{escape_unprintable(output_file.path)}: {output_file.prediction_count:,} classified, "
        f"{output_file.error_count:,} unreadable"
    )
    if retryable_count:
        raise UsageError(
            f"{retryable_count:,} of the files failed with a system error and have no row; "
            "retry them with --resume."
        )
    return 1 if output_file.error_count else 0
