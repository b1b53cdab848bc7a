"""Compare each model's half-precision and fp32 predictions, and run its precision check.

The "`auto` selects" column reflects only that check. `auto` also requires a speedup.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from app.engine import parity
from app.engine.backends.cuda.optimization import optimize_for_gpu
from app.engine.backends.torch_eager import TorchRunner
from app.engine.runner import BackendUnavailableError, run_in_batches
from app.images.discovery import find_images
from app.pipeline.bulk import decode_files
from benchmarks.report import format_markdown_table
from models.activation import apply_activation
from models.loading import load_model
from testkit.engines import build_runtime
from testkit.oracles import PUBLISHED_MODELS

TABLE_HEADER = [
    "Model",
    "Logit error",
    "`auto` selects",
    "Top-1 agreement",
    "Mean probability change",
    "Maximum",
]


def measure_model(spec, image_paths, emulate_fp16, cache_directory):
    """Return the table row of the model that `spec` names."""
    model = load_model(spec)
    metadata = model.metadata
    activation = metadata.activation
    build_model_runtime = partial(build_runtime, model, cache_dir=cache_directory)
    fp32_runner = build_model_runtime(precision="fp32", backend="onnxruntime").runner
    if emulate_fp16:
        half_runner = TorchRunner(optimize_for_gpu(model.network).copy_to_device("cpu", "fp16"), 8)
    else:
        half_runner = build_model_runtime(precision="bf16", backend="openvino").runner

    sample_images = parity.load_natural_images(*model.network.crop_shape[:2])
    actual = run_in_batches(half_runner, sample_images, metadata.output_names[1:])
    expected = run_in_batches(fp32_runner, sample_images, metadata.output_names[1:])
    logit_error = parity.compute_logit_error(actual["logits"], expected["logits"], activation)
    selected_precision = "fp16" if emulate_fp16 else "bf16"
    try:
        parity.check_half_precision(actual, expected, activation)
    except BackendUnavailableError:
        selected_precision = "fp32"

    crops = [crop.pixels for _, crop in decode_files(image_paths, metadata.preprocessing)]
    half_scores = apply_activation(run_in_batches(half_runner, crops)["logits"], activation)
    fp32_scores = apply_activation(run_in_batches(fp32_runner, crops)["logits"], activation)
    is_top1_equal = half_scores.argmax(1) == fp32_scores.argmax(1)
    probability_changes = np.abs(half_scores - fp32_scores).max(1)
    return [
        metadata.name,
        f"{logit_error:.4f}",
        selected_precision,
        f"{is_top1_equal.mean():.1%}",
        f"{probability_changes.mean():.4f}",
        f"{probability_changes.max():.3f}",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="images representative of the traffic")
    parser.add_argument("--models", nargs="+", default=["mixer-cifar10", *PUBLISHED_MODELS])
    parser.add_argument("--fp16", action="store_true", help="emulate a GPU's fp16 instead of bf16")
    options = parser.parse_args()
    image_paths = list(find_images(options.directory))
    with tempfile.TemporaryDirectory() as cache_directory:
        rows = [
            measure_model(spec, image_paths, options.fp16, Path(cache_directory))
            for spec in options.models
        ]
    print(f"{len(image_paths)} images\n\n{format_markdown_table(TABLE_HEADER, rows)}")


if __name__ == "__main__":
    main()
