"""Measure `train` at each dataset size, with a cold cache, and optionally after adding images."""

import argparse
import os
import subprocess
import tempfile
import time
from pathlib import Path

from app.images.discovery import find_images, list_subdirectories
from testkit.servers import MIXSERVE_COMMAND


def link_images(source_directory, dataset_directory, image_count):
    """Symlink `image_count` images into `dataset_directory`, round-robin over the classes."""
    paths_by_class = [find_images(directory) for directory in list_subdirectories(source_directory)]
    interleaved_paths = [path for paths in zip(*paths_by_class, strict=False) for path in paths]
    for path in interleaved_paths[:image_count]:
        link_path = dataset_directory / path.parent.name / path.name
        link_path.parent.mkdir(parents=True, exist_ok=True)
        link_path.unlink(missing_ok=True)
        link_path.symlink_to(path.resolve())


def measure_training(dataset_directory, flags):
    """Run `train` on `dataset_directory`, and return its duration and peak RSS as text."""
    command = [*MIXSERVE_COMMAND, "train", dataset_directory]
    command += ["--out", dataset_directory.with_name("model"), "--overwrite"]
    command += ["--cache-dir", dataset_directory.with_name("cache"), *flags]
    start_time = time.monotonic()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, process.returncode, usage = os.wait4(process.pid, 0)
    assert not process.returncode, command
    return f"{time.monotonic() - start_time:.1f} s, {usage.ru_maxrss / 2**10:,.0f} MiB"


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags are passed to train.")
    parser.add_argument("directory", type=Path, help="images, with a subdirectory per class")
    parser.add_argument("--counts", type=int, nargs="+", required=True, help="the dataset sizes")
    parser.add_argument(
        "--add-from", type=Path, help="retrain after adding 20 images from this directory"
    )
    options, flags = parser.parse_known_args()
    for image_count in options.counts:
        with tempfile.TemporaryDirectory() as temporary_directory:
            dataset_directory = Path(temporary_directory, "dataset")
            link_images(options.directory, dataset_directory, image_count)
            result = measure_training(dataset_directory, flags)
            print(f"Training on {image_count:,} images: {result}", flush=True)
            if options.add_from:
                link_images(options.add_from, dataset_directory, 20)
                result = measure_training(dataset_directory, flags)
                print(f"Retraining after adding 20 images: {result}", flush=True)


if __name__ == "__main__":
    main()
