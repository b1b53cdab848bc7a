"""Measure int8's agreement with fp32: calibrate on each fifth of the classes, test on the rest."""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import mean

from testkit.servers import run_cli

FOLD_COUNT = 5


def evaluate_fold(model, class_directories, fold_index):
    """Calibrate on the classes of `fold_index`, and compare int8 with fp32 on the others."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        calibration_directory = Path(temporary_directory, "calibration")
        test_directory = Path(temporary_directory, "test")
        for index, directory in enumerate(class_directories):
            parent = calibration_directory if index % FOLD_COUNT == fold_index else test_directory
            parent.mkdir(exist_ok=True)
            (parent / directory.name).symlink_to(directory.resolve())
        flags = ["--precision", "int8", "--calibration", calibration_directory]
        flags += ["--compare-fp32", "--json"]
        process = run_cli("evaluate", test_directory, "--model", model, *flags)
    process.check_returncode()
    return json.loads(process.stdout)["against_fp32"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="images, with a subdirectory per class")
    parser.add_argument("--model", default="timm/resnet50.a1_in1k")
    options = parser.parse_args()
    class_directories = sorted(path for path in options.directory.iterdir() if path.is_dir())
    results = []
    for fold_index in range(FOLD_COUNT):
        results.append(evaluate_fold(options.model, class_directories, fold_index))
        print(results[-1], flush=True)
    print("Mean:", {name: mean(result[name] for result in results) for name in results[0]})


if __name__ == "__main__":
    main()
