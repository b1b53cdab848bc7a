"""Compare the HTTP predictions of published models with their source libraries, on real images."""

import argparse
import csv
from concurrent.futures import ThreadPoolExecutor
from itertools import compress
from pathlib import Path

from PIL import ExifTags, Image

from testkit.backbones import build_zero_shot_scorer
from testkit.oracles import PUBLISHED_MODELS, build_library_classifier, compute_agreement
from testkit.servers import start_server

ZERO_SHOT_MODEL = "google/siglip2-base-patch16-224"
CLASS_NAMES = ["a dog", "a bird", "a fish", "a vehicle", "a building", "food", "a tool", "clothing"]
TABLE_HEADER = (
    "| Model | Images | Top-1 agreement | Mean change in top-1 probability |\n|---|---|--:|--:|"
)


def is_comparable(path):
    """Return whether the image is at most 1 MP, with no ICC profile or EXIF rotation.

    The libraries' transforms would ignore the profile and the rotation.
    """
    image = Image.open(path)
    is_upright = image.getexif().get(ExifTags.Base.Orientation, 1) in (0, 1)
    return is_upright and image.width * image.height <= 10**6 and "icc_profile" not in image.info


def compute_library_probabilities(model, images):
    if model != ZERO_SHOT_MODEL:
        return list(map(build_library_classifier(model), images))
    compute_logits = build_zero_shot_scorer(model, [f"a photo of {name}" for name in CLASS_NAMES])
    return [compute_logits(image).softmax(0).numpy() for image in images]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="images, listed in its reference.csv")
    parser.add_argument(
        "--models", nargs="+", default=["mixer-cifar10", *PUBLISHED_MODELS, ZERO_SHOT_MODEL]
    )
    options = parser.parse_args()
    directory = options.directory
    with (directory / "reference.csv").open() as stream:
        rows = [row for row in csv.DictReader(stream) if is_comparable(directory / row["path"])]
    masks = {"plain": [row["plain"] == "1" for row in rows], "under 1 MP": [True] * len(rows)}
    images = [(directory / row["path"]).read_bytes() for row in rows]
    print(TABLE_HEADER)
    for model in options.models:
        flags = ["--classes", ",".join(CLASS_NAMES)] if model == ZERO_SHOT_MODEL else []
        with start_server("--model", model, *flags) as server, ThreadPoolExecutor(4) as pool:
            results = list(pool.map(server.predict_image, images))
        expected = compute_library_probabilities(model, images)
        for title, mask in masks.items():
            agreement, mean_change = compute_agreement(
                compress(results, mask), compress(expected, mask)
            )
            print(
                f"| {model} | {sum(mask)} {title} | {agreement:.1%} | {mean_change:.5f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
