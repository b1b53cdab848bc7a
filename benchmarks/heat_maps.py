"""Measure heat map localization with a grid pointing game on mosaics of four images.

A hit is a heat map, as served for the top-1 class, that is strongest in that class's quadrant.
By default only correctly classified images are used, since a faithful heat map of a
misclassification highlights the evidence for the wrong class.
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image

from app.evaluation.class_matching import match_classes
from app.images.discovery import find_images, list_subdirectories
from app.pipeline.bulk import classify_files, open_classifier
from app.pipeline.results import PredictionOptions
from app.settings import ModelSettings
from testkit.images import encode_image

TILE_SIZE = 224


def build_mosaic(paths):
    mosaic = Image.new("RGB", (2 * TILE_SIZE, 2 * TILE_SIZE))
    for index, path in enumerate(paths):
        tile = Image.open(path).convert("RGB").resize((TILE_SIZE, TILE_SIZE))
        mosaic.paste(tile, (TILE_SIZE * (index % 2), TILE_SIZE * (index // 2)))
    return encode_image(mosaic)


def find_strongest_quadrant(values):
    """Return the row-major index of the quadrant of `values` that has the highest mean."""
    halves = np.array_split(np.array(values), 2)
    quadrants = [quadrant for half in halves for quadrant in np.array_split(half, 2, axis=1)]
    return np.argmax([quadrant.mean() for quadrant in quadrants])


def select_correctly_classified(classifier, paths, class_index):
    results = classify_files(classifier, paths, PredictionOptions())
    return [path for path, result in results if result.predictions[0].index == class_index]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="test images, with a subdirectory per class")
    parser.add_argument("model", help="a zero-shot model uses the subdirectory names as classes")
    parser.add_argument("--mosaics", type=int, default=100)
    parser.add_argument("--include-misclassified", action="store_true")
    options = parser.parse_args()
    paths_by_class = {
        directory.name: list(find_images(directory))
        for directory in list_subdirectories(options.directory)
    }
    generator = np.random.default_rng(0)
    prediction_options = PredictionOptions(include=["heatmap"])
    is_hit = []
    with open_classifier(ModelSettings(model=options.model), [*paths_by_class]) as classifier:
        index_by_class = match_classes(paths_by_class, classifier.metadata.labels)
        if not options.include_misclassified:
            paths_by_class = {
                name: select_correctly_classified(classifier, paths_by_class[name], index)
                for name, index in index_by_class.items()
            }
            index_by_class = {
                name: index for name, index in index_by_class.items() if paths_by_class[name]
            }
        for _ in range(options.mosaics):
            class_names = generator.choice([*index_by_class], 4, replace=False)
            mosaic = build_mosaic(generator.choice(paths_by_class[name]) for name in class_names)
            [outputs] = classifier.submit([mosaic], prediction_options).result()
            heatmap = classifier.build_result(outputs, prediction_options).heatmap
            class_indices = [index_by_class[name] for name in class_names]
            # If the top-1 class is not in the mosaic, there is no target quadrant.
            if heatmap.index in class_indices:
                actual_quadrant = find_strongest_quadrant(heatmap.contrast or heatmap.values)
                is_hit.append(actual_quadrant == class_indices.index(heatmap.index))
    print(
        f"{options.model}: hits in {sum(is_hit)} of {len(is_hit)} mosaics ({np.mean(is_hit):.0%}); "
        f"{options.mosaics - len(is_hit)} more did not contain the top-1 class"
    )


if __name__ == "__main__":
    main()
