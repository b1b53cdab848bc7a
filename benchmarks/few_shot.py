"""Few-shot linear probes: fit on random samples, and score on one fixed validation split.

The images are embedded once. Each sample is then fitted and scored by the same code as in `train`.
"""

import argparse
import time
from contextlib import redirect_stderr
from dataclasses import replace
from io import StringIO
from pathlib import Path

import numpy as np

from app.datasets.layouts import load_training_splits
from app.datasets.splits import Split
from app.evaluation.thresholds import evaluate_threshold, select_confidence_threshold
from app.images.discovery import find_images
from app.settings import DeviceSettings
from app.training import backbones
from app.training.probe_training import embed_dataset, fit_and_score_probe, limit_torch_threads


class FewShotBenchmark:
    def __init__(self, directory, backbone=None, max_images_per_class=None, ood_directory=None):
        splits = tuple(
            truncate_classes(split, max_images_per_class)
            for split in load_training_splits(directory)
        )
        self.class_names = list(splits[0].classes)
        self.settings = DeviceSettings()
        artifacts = backbones.read_backbone(backbone)
        model = backbones.build_model_with_new_head(artifacts, len(self.class_names), self.settings)
        self.model = backbones.disable_center_crop(model, self.settings)
        self.dataset = embed_dataset(self.model, splits, self.class_names, False, self.settings)
        self.zero_shot_weights = backbones.build_zero_shot_head(self.model, self.class_names, None)
        self.ood_directory = ood_directory

    def fit_probe(self, dataset, zero_shot_weights, class_names=None):
        is_centered = self.model.metadata.is_image_encoder
        with redirect_stderr(StringIO()), limit_torch_threads(dataset.embeddings):
            return fit_and_score_probe(
                dataset, class_names or self.class_names, 0, zero_shot_weights, is_centered
            )

    def sample_dataset(self, images_per_class, seed):
        """Return `images_per_class` training images of each class, and all validation images."""
        dataset = self.dataset
        generator = np.random.default_rng(seed)
        indices = [np.flatnonzero(dataset.is_validation)]
        for class_index in range(len(self.class_names)):
            candidates = np.flatnonzero((dataset.targets == class_index) & ~dataset.is_validation)
            indices.append(generator.choice(candidates, images_per_class, replace=False))
        return dataset.select_subset(np.sort(np.concatenate(indices)))

    def select_training_images(self):
        return self.dataset.select_subset(np.flatnonzero(~self.dataset.is_validation))

    def compute_validation_accuracy(self, weight, bias=0):
        predictions = (self.dataset.embeddings @ weight.T + bias).argmax(1).numpy()
        is_correct = predictions == self.dataset.targets
        return is_correct[self.dataset.is_validation].mean()

    def report_accuracy(self):
        priors = {"images only": None}
        if self.zero_shot_weights is not None:
            print(f"Zero-shot: {self.compute_validation_accuracy(self.zero_shot_weights):.1%}")
            numbered_names = [f"class_{index}" for index in range(len(self.class_names))]
            priors["correct class names"] = self.zero_shot_weights
            priors["incorrect class names"] = self.zero_shot_weights.roll(1, 0)
            priors["uninformative class names"] = backbones.build_zero_shot_head(
                self.model, numbered_names, None
            )
        for images_per_class in (5, 20):
            for title, zero_shot_weights in priors.items():
                accuracies = []
                for seed in range(5):
                    dataset = self.sample_dataset(images_per_class, seed)
                    probe = self.fit_probe(dataset, zero_shot_weights).probe
                    accuracies.append(self.compute_validation_accuracy(probe.weight, probe.bias))
                details = " ".join(f"{accuracy:.1%}" for accuracy in accuracies)
                print(
                    f"{images_per_class}-shot, {title}: mean {np.mean(accuracies):.1%} ({details})"
                )

    def report_thresholds(self):
        for target_accuracy in (0.9, 0.95):
            self.report_threshold(target_accuracy)

    def report_threshold(self, target_accuracy):
        """A sample that yields no threshold counts as missing `target_accuracy`, at 0 coverage."""
        met_count = 0
        coverages = []
        for seed in range(10):
            fit = self.fit_probe(self.sample_dataset(30, seed), self.zero_shot_weights)
            threshold = select_confidence_threshold(
                fit.out_of_fold_metrics.outcomes, target_accuracy
            )
            result = evaluate_threshold(fit.validation_metrics.outcomes, threshold or np.inf)
            accuracy = result["accuracy"] or 0
            met_count += accuracy >= target_accuracy
            coverages.append(result["accepted"])
            print(f"  coverage {result['accepted']:.1%}, accuracy {accuracy:.1%}")
        print(
            f"Target accuracy {target_accuracy:.0%}: met in {met_count} of 10 samples, "
            f"mean coverage {np.mean(coverages):.1%}"
        )

    def report_label_errors(self):
        """Corrupt 5% of the labels, and count those among the 10% of least probable labels."""
        dataset = self.select_training_images()
        image_count = len(dataset.paths)
        class_count = len(self.class_names)
        is_detected = []
        for generator in map(np.random.default_rng, range(10)):
            indices = generator.choice(image_count, image_count // 20, replace=False)
            offsets = generator.integers(1, class_count, len(indices))
            targets = dataset.targets.copy()
            targets[indices] = (targets[indices] + offsets) % class_count
            fit = self.fit_probe(replace(dataset, targets=targets), self.zero_shot_weights)
            ranked_images = sorted(
                fit.out_of_fold_metrics.evaluated_images,
                key=lambda image: image.true_label_probability,
            )
            flagged_paths = {image.path for image in ranked_images[: image_count // 10]}
            is_detected += [dataset.paths[index] in flagged_paths for index in indices]
        print(
            "Corrupted labels among the 10% most likely label errors: "
            f"{sum(is_detected)} of {len(is_detected)}"
        )

    def report_ood_detection(self):
        dataset = self.dataset
        detector = self.fit_probe(dataset, None).ood_detector
        rate = compute_ood_rate(detector, dataset.embeddings[dataset.is_validation])
        print(f"In-distribution images flagged (false positives): {rate:.1%}")
        if self.ood_directory:
            split = Split(self.ood_directory, {"other": list(find_images(self.ood_directory))})
            ood_dataset = embed_dataset(self.model, (split, None), ["other"], False, self.settings)
            rate = compute_ood_rate(detector, ood_dataset.embeddings)
            print(f"Far-OOD images flagged: {rate:.1%}")
        rates = []
        for excluded_class in range(len(self.class_names)):
            is_excluded = dataset.targets == excluded_class
            subset = dataset.select_subset(np.flatnonzero(~is_excluded))
            subset = replace(subset, targets=subset.targets - (subset.targets > excluded_class))
            class_names = np.delete(self.class_names, excluded_class).tolist()
            detector = self.fit_probe(subset, None, class_names).ood_detector
            embeddings = dataset.embeddings[dataset.is_validation & is_excluded]
            rates.append(compute_ood_rate(detector, embeddings))
        print(f"Near-OOD images (a class excluded from training) flagged: {np.mean(rates):.1%}")

    def report_fit_time(self):
        dataset = self.select_training_images()
        start_time = time.monotonic()
        self.fit_probe(dataset, self.zero_shot_weights)
        seconds = time.monotonic() - start_time
        print(f"Deduplicating, fitting and scoring {len(dataset.paths)} images: {seconds:.1f} s")


STUDIES = {
    "accuracy": FewShotBenchmark.report_accuracy,
    "threshold": FewShotBenchmark.report_thresholds,
    "label-errors": FewShotBenchmark.report_label_errors,
    "ood": FewShotBenchmark.report_ood_detection,
    "fit-time": FewShotBenchmark.report_fit_time,
}


def compute_ood_rate(detector, embeddings):
    """Return the fraction of `embeddings` that `detector` flags as out-of-distribution."""
    similarities = map(detector.compute_similarity, embeddings.numpy())
    return np.mean([similarity < detector.threshold for similarity in similarities])


def truncate_classes(split, max_images_per_class):
    classes = {name: paths[:max_images_per_class] for name, paths in split.classes.items()}
    return replace(split, classes=classes)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="a dataset with train/ and val/")
    parser.add_argument("--from", dest="backbone", help="default: the default backbone of train")
    parser.add_argument("--studies", nargs="+", choices=STUDIES, default=list(STUDIES))
    parser.add_argument("--max-images-per-class", type=int, help="applies to each split")
    parser.add_argument("--unrelated", type=Path, help="a directory of out-of-distribution images")
    options = parser.parse_args()
    benchmark = FewShotBenchmark(
        options.directory, options.backbone, options.max_images_per_class, options.unrelated
    )
    for name in options.studies:
        STUDIES[name](benchmark)


if __name__ == "__main__":
    main()
