"""Measure the label efficiency of `mixserve label`, by sending ground truth to a real server.

Each run gives the images new random filenames, which changes the server's random sample. The
label table is loaded and fitted by the same code as in `train`, and scored on the validation split.
"""

import argparse
import tempfile
from contextlib import redirect_stderr
from io import StringIO
from pathlib import Path

import numpy as np

from app.datasets.layouts import load_training_splits
from benchmarks.few_shot import FewShotBenchmark
from testkit.labelling import start_labelling_server

LABEL_BUDGETS = (16, 32, 48, 64, 80)


def score_subset(benchmark, indices):
    """Return the validation accuracy of a linear probe trained on the images at `indices`."""
    subset = benchmark.dataset.select_subset(np.sort(indices))
    probe = benchmark.fit_probe(subset, benchmark.zero_shot_weights).probe
    return benchmark.compute_validation_accuracy(probe.weight, probe.bias)


def simulate_active_learning(benchmark, pool_indices, generator):
    """Label the images that the server selects, and yield the accuracy at each label budget."""
    dataset = benchmark.dataset
    class_names = benchmark.class_names
    index_by_filename = {f"{generator.bytes(8).hex()}.jpg": index for index in pool_indices}

    def get_true_labels(image):
        return [class_names[dataset.targets[index_by_filename[image["path"]]]]]

    with tempfile.TemporaryDirectory() as directory:
        for filename, index in index_by_filename.items():
            Path(directory, filename).symlink_to(dataset.paths[index].resolve())
        with start_labelling_server(directory, "--classes", ",".join(class_names)) as server:
            server.wait_for_embeddings()
            label_count = 0
            for budget in LABEL_BUDGETS:
                # Reviewing an already labelled image also counts toward the budget.
                while label_count < budget:
                    images = server.wait_for_next_round()[: budget - label_count]
                    server.label_images(images, get_true_labels)
                    label_count += len(images)
                with redirect_stderr(StringIO()):
                    training_split, _ = load_training_splits(Path(directory))
                paths = training_split.get_labels_by_path()
                yield score_subset(benchmark, [index_by_filename[path.name] for path in paths])


def format_accuracies(accuracies):
    return " ".join(f"{accuracy:.1%}" for accuracy in accuracies)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="a dataset with train/ and val/")
    parser.add_argument("--runs", type=int, default=5)
    options = parser.parse_args()
    benchmark = FewShotBenchmark(options.directory)
    pool_indices = np.flatnonzero(~benchmark.dataset.is_validation)

    print("Labels:", *LABEL_BUDGETS)
    runs_by_strategy = {"active learning": [], "random sampling": []}
    for generator in map(np.random.default_rng, range(options.runs)):
        accuracies = list(simulate_active_learning(benchmark, pool_indices, generator))
        runs_by_strategy["active learning"].append(accuracies)
        # Random sampling trains on every label, and reserves none for an accuracy estimate.
        shuffled_indices = generator.permutation(pool_indices)
        accuracies = [score_subset(benchmark, shuffled_indices[:count]) for count in LABEL_BUDGETS]
        runs_by_strategy["random sampling"].append(accuracies)
        for strategy, runs in runs_by_strategy.items():
            print(f"  {strategy}: {format_accuracies(runs[-1])}", flush=True)
    for strategy, runs in runs_by_strategy.items():
        print(f"Mean, {strategy}: {format_accuracies(np.mean(runs, 0))}")


if __name__ == "__main__":
    main()
