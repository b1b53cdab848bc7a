"""Measure how reduced-resolution decoding changes the top-1 probability, against exact decoding."""

import argparse
from pathlib import Path

import numpy as np

from app.images.discovery import find_images
from app.pipeline.bulk import open_classifier
from app.settings import ModelSettings
from benchmarks.inputs import TEST_IMAGES, resize_with_noise
from testkit.crops import decode_image
from testkit.images import encode_image


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--model", default="mixer-cifar10")
    parser.add_argument("--stride", type=int, default=1, help="use every Nth image")
    parser.add_argument("--upscale", action="store_true", help="upscale each image to 12 MP")
    options = parser.parse_args()

    upscaled_size, _ = TEST_IMAGES["phone"]
    probability_changes = []
    is_top1_equal = []
    with open_classifier(ModelSettings(model=options.model, precision="fp32")) as classifier:
        preprocessing = classifier.metadata.preprocessing
        for path in list(find_images(options.directory))[:: options.stride]:
            data = path.read_bytes()
            if options.upscale:
                data = encode_image(resize_with_noise(path, upscaled_size, 4), "JPEG", quality=92)
            exact_crop = decode_image(data, preprocessing, allow_reduced_decode=False).pixels
            reduced_crop = decode_image(data, preprocessing, allow_reduced_decode=True).pixels
            if np.array_equal(exact_crop, reduced_crop):
                continue
            logits = classifier.runtime.runner.start_batch([exact_crop, reduced_crop])()["logits"]
            expected, actual = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
            probability_changes.append(abs(expected - actual)[expected.argmax()])
            is_top1_equal.append(expected.argmax() == actual.argmax())
    print(
        f"{len(probability_changes)} images decoded at reduced resolution: the change in top-1 "
        f"probability has a mean of {np.mean(probability_changes):.4f} and a maximum of "
        f"{max(probability_changes):.4f}; top-1 agreement is {np.mean(is_top1_equal):.1%}"
    )


if __name__ == "__main__":
    main()
