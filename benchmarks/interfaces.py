"""Measure the throughput of each protocol, image format and command, and the startup time."""

import argparse
import base64
import hashlib
import json
import struct
import sys
import tempfile
import time
from functools import cache, partial
from pathlib import Path

from PIL import ImageChops, ImageOps

from benchmarks.inputs import (
    BENCH_DIRECTORY,
    create_if_missing,
    get_model_directory,
    resize_with_noise,
)
from benchmarks.load import PostRequest, run_load_test
from benchmarks.report import format_markdown_table
from testkit.images import CAT_PATH, encode_image
from testkit.servers import run_cli, start_server

BATCH_SIZE = 8
SMALL = "640 x 480"
LARGE = "12 MP"
IMAGE_SIZES = {SMALL: (640, 480), LARGE: (4000, 3000)}
# Each format's name in Pillow, and its encoder options.
FORMATS = {
    "JPEG": ("JPEG", {"quality": 90}),
    "PNG": ("PNG", {"compress_level": 3}),
    "WebP": ("WEBP", {"quality": 80, "method": 2}),
    # Tiled, like an iPhone's images.
    "HEIC": ("HEIF", {"quality": 50, "tile_size": 512, "enc_params": {"preset": "ultrafast"}}),
}
# The numbers of files that `predict` processes in a few seconds.
PREDICT_FILE_COUNTS = {
    SMALL: {"JPEG": 2000, "PNG": 600, "WebP": 600, "HEIC": 300},
    LARGE: {"JPEG": 150, "PNG": 20, "WebP": 20, "HEIC": 12},
}
DATASET_IMAGE_COUNTS = {SMALL: 1500, LARGE: 120}
# The size of the dataset on which a command's startup is timed.
STARTUP_IMAGE_COUNT = 24


class InputFiles:
    """Files derived from the image at `source_path`, and cached on disk between runs."""

    def __init__(self, source_path):
        digest = hashlib.sha256(source_path.read_bytes()).hexdigest()
        self.directory = BENCH_DIRECTORY / f"interfaces-{digest[:8]}"
        self._get_image = cache(
            lambda size: ImageOps.mirror(resize_with_noise(source_path, IMAGE_SIZES[size], 5))
        )

    def get_image_path(self, size, format):
        def write_image(path):
            pillow_format, options = FORMATS[format]
            path.write_bytes(encode_image(self._get_image(size), pillow_format, **options))

        width, _ = IMAGE_SIZES[size]
        return create_if_missing(self.directory / f"{width}.{format.lower()}", write_image)

    def get_dataset_directory(self, size, image_count):
        def write_dataset(directory):
            for index in range(image_count):
                class_directory = directory / ("cat", "dog")[index % 2]
                class_directory.mkdir(parents=True, exist_ok=True)
                # Each image has a different offset, so that none is detected as a near-duplicate.
                image = ImageChops.offset(self._get_image(size), 37 * index, 23 * index)
                image.save(class_directory / f"{index}.jpg", quality=90)

        width, _ = IMAGE_SIZES[size]
        return create_if_missing(self.directory / f"classes-{width}-{image_count}", write_dataset)


def build_json_request(path, key, image, **options):
    body = json.dumps({key: base64.b64encode(image).decode()}).encode()
    return PostRequest(path, body, "application/json", **options)


def build_open_inference_request(image):
    """Build a request that uses the protocol's binary data extension."""
    tensor_data = struct.pack("<I", len(image)) + image
    input_tensor = {"name": "image", "shape": [1], "datatype": "BYTES"}
    input_tensor["parameters"] = {"binary_data_size": len(tensor_data)}
    outputs = [{"name": "probabilities"}, {"name": "label"}]
    json_header = json.dumps({"inputs": [input_tensor], "outputs": outputs}).encode()
    return PostRequest(
        "/v2/models/any/infer",
        json_header + tensor_data,
        pattern='"data":[^"0-9]*"([^"]*)"',
        extra_headers={"Inference-Header-Content-Length": str(len(json_header))},
    )


REQUEST_BUILDERS = {
    "raw body": partial(PostRequest, "/predict"),
    "multipart": partial(PostRequest.build_multipart, "/predict"),
    "JSON": partial(build_json_request, "/predict", "image"),
    f"batches of {BATCH_SIZE}": partial(
        PostRequest.build_multipart, "/predict/batch", image_count=BATCH_SIZE
    ),
    "`/hf`, JSON": partial(build_json_request, "/hf", "inputs", pattern='"label": *"([^"]*)"'),
    "`/v2`, binary": build_open_inference_request,
    "with a heat map": partial(PostRequest, "/predict?include=heatmap"),
    "with a preview": partial(PostRequest, "/predict?include=preview"),
}


def measure_request_rate(server, inputs, format, interface, seconds, size):
    request = REQUEST_BUILDERS[interface](inputs.get_image_path(size, format).read_bytes())
    images_per_request = BATCH_SIZE if "batch" in request.path else 1
    is_slow = size == LARGE and format != "JPEG"
    client_count = 4 if is_slow else 16 // images_per_request
    result = run_load_test(server, request, client_count, seconds * 3 // 2 if is_slow else seconds)
    failure_suffix = f" ({result['failed']} failed)" if result["failed"] else ""
    return f"{images_per_request * result['rate']:.1f}{failure_suffix}"


def measure_command_seconds(command, image_directory):
    with tempfile.TemporaryDirectory() as temporary_directory:
        output_directory = Path(temporary_directory, "model")
        flags_by_command = {
            "predict": ["--format", "jsonl"],
            "evaluate": [],
            "train": ["--from", "mixer-cifar10", "--head-only", "--out", output_directory],
        }
        start_time = time.monotonic()
        process = run_cli(command, image_directory, *flags_by_command[command], timeout=120)
        if process.returncode:
            raise RuntimeError(process.stderr[-400:])
        return time.monotonic() - start_time


@cache
def measure_command_startup(inputs, command):
    directory = inputs.get_dataset_directory(SMALL, STARTUP_IMAGE_COUNT)
    return measure_command_seconds(command, directory)


def measure_command_rate(inputs, command, image_directory, image_count):
    """Return images per second, formatted as "excluding startup (including startup)"."""
    total_seconds = measure_command_seconds(command, image_directory)
    net_seconds = total_seconds - measure_command_startup(inputs, command)
    net_rate = f"{image_count / net_seconds:.1f}" if net_seconds > 0.5 else "too short to measure"
    return f"{net_rate} ({image_count / total_seconds:.1f})"


def measure_predict_rate(inputs, format, size):
    image_path = inputs.get_image_path(size, format)
    file_count = PREDICT_FILE_COUNTS[size][format]
    with tempfile.TemporaryDirectory(dir=inputs.directory) as directory:
        for index in range(file_count):
            Path(directory, f"{index}{image_path.suffix}").hardlink_to(image_path)
        return measure_command_rate(inputs, "predict", directory, file_count)


def measure_dataset_rate(inputs, command, size):
    image_count = DATASET_IMAGE_COUNTS[size]
    directory = inputs.get_dataset_directory(size, image_count)
    return measure_command_rate(inputs, command, directory, image_count)


def measure_server_startup(model, cache_directory, _column):
    start_time = time.monotonic()
    with start_server("--model", model, "--cache-dir", cache_directory):
        return f"{time.monotonic() - start_time:.1f}"


def measure_row(title, measure_cell, columns=IMAGE_SIZES):
    cells = [title]
    for column in columns:
        try:
            cells.append(measure_cell(column))
        except Exception as error:  # One failure must not abort the other measurements.
            print(f"{title}, {column}: {error!r}"[:600], file=sys.stderr)
            cells.append("failed")
    print(*cells, sep=" | ", file=sys.stderr, flush=True)
    return cells


def build_request_table(inputs, seconds):
    cases = [("JPEG", interface) for interface in REQUEST_BUILDERS]
    cases += [(format, "raw body") for format in FORMATS if format != "JPEG"]
    rows = []
    with start_server() as server:
        for format, interface in cases:
            measure_cell = partial(measure_request_rate, server, inputs, format, interface, seconds)
            rows.append(measure_row(f"{format}, {interface}", measure_cell))
    return format_markdown_table(["Images per second", *IMAGE_SIZES], rows)


def build_command_table(inputs, _seconds):
    # Warm the caches, so that the first timed command does not include filling them.
    run_cli("predict", inputs.get_image_path(SMALL, "JPEG"))
    rows = [
        measure_row(f"`predict`, {format}", partial(measure_predict_rate, inputs, format))
        for format in FORMATS
    ]
    rows += [
        measure_row(f"`{command}`, JPEG", partial(measure_dataset_rate, inputs, command))
        for command in ("evaluate", "train")
    ]
    return format_markdown_table(["Images per second (including startup)", *IMAGE_SIZES], rows)


def build_startup_table(_inputs, _seconds):
    models = {
        "Bundled": get_model_directory("bundled"),
        "ResNet-50": get_model_directory("resnet50", use_random_weights=False),
        "`microsoft/resnet-50`": "microsoft/resnet-50",
    }
    # The first startup fills the cache directory that the second one reuses.
    columns = ("Cold cache", "Warm cache")
    rows = []
    for title, model in models.items():
        with tempfile.TemporaryDirectory() as cache_directory:
            measure_cell = partial(measure_server_startup, model, cache_directory)
            rows.append(measure_row(title, measure_cell, columns))
    return format_markdown_table(["Startup time (s)", *columns], rows)


TABLE_BUILDERS = {
    "requests": build_request_table,
    "commands": build_command_table,
    "startup": build_startup_table,
}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=4, help="the duration of each load test")
    parser.add_argument("--image", type=Path, default=CAT_PATH, help="the source of all inputs")
    parser.add_argument("--tables", nargs="+", choices=TABLE_BUILDERS, default=list(TABLE_BUILDERS))
    options = parser.parse_args(arguments)
    inputs = InputFiles(options.image)
    for name in options.tables:
        print(TABLE_BUILDERS[name](inputs, options.seconds), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
