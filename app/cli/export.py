import argparse
from pathlib import Path

from app.atomic_files import atomic_write
from app.cli.flags import add_flags, read_flags
from app.errors import UsageError
from app.settings import ModelSettings
from app.telemetry.progress import escape_unprintable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out", type=Path, required=True, metavar="FILE.onnx", help="the output file"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace --out if it exists")
    parser.add_argument(
        "--no-familiarity",
        action="store_true",
        help="omit out-of-distribution detection: the training images' embeddings, the output "
        "`familiarity`, and a stored confidence threshold, which was calibrated with it",
    )
    add_flags(parser, ModelSettings, "model")


def run_command(arguments: argparse.Namespace) -> int:
    settings = read_flags(arguments, ModelSettings)
    output_path = arguments.out
    if settings.precision not in ("auto", "fp32"):
        raise UsageError(
            f"An export is always in fp32, but --precision is {settings.precision}; omit the flag."
        )
    if output_path.suffix != ".onnx" or not output_path.parent.is_dir():
        raise UsageError(
            f"--out must end in .onnx and be in an existing directory, but is {output_path}."
        )
    if output_path.exists() and not arguments.overwrite:
        raise UsageError(f"{output_path} exists; choose another --out, or add --overwrite.")

    from app.export.exporter import export_model

    result = export_model(settings, include_ood_detector=not arguments.no_familiarity)
    with atomic_write(output_path) as stream:
        stream.write(result.content)
    max_difference = max(result.max_differences.values())
    runtime_names = " and ".join(result.max_differences)
    print(
        f"{escape_unprintable(output_path)}: {len(result.content) / 1e6:,.1f} MB, "
        f"within {max_difference:.4f} of the service in {runtime_names}"
    )
    if result.embedding_count:
        print(
            f"The file contains the embeddings of {result.embedding_count:,} training images, for "
            "the output `familiarity`. To omit both, add --no-familiarity."
        )
    if result.omitted_threshold is not None:
        print(
            f"The file omits the stored min_probability={result.omitted_threshold:.3g}, which was "
            "calibrated with out-of-distribution detection, so predictions have no `accepted`. "
            "To set a threshold, add --min-probability."
        )
    return 0
