"""Rendering of an evaluation as a self-contained HTML page, with no scripts or network requests."""

import base64
from collections import defaultdict
from collections.abc import Iterable, Iterator
from io import BytesIO
from pathlib import Path
from typing import Any

import jinja2
from PIL import Image

from app.datasets.training_images import TrainingImageIndex
from app.errors import ServiceError
from app.escaping import format_path
from app.evaluation.confusion import ConfusionMatrix
from app.evaluation.evaluator import EvaluationResult
from app.evaluation.metrics import EvaluatedImage
from app.images.crops import Crop
from app.pipeline.bulk import decode_files
from app.telemetry.progress import escape_unprintable
from models.preprocessing import Preprocessing

MAX_MATRIX_CLASSES = 20
MAX_MISCLASSIFIED_IMAGES = 24
MAX_DISPLAYED_PAIRS = 5
MAX_IMAGES_PER_PAIR = 6
THUMBNAIL_SIDE = 224


def render_page(
    report: dict[str, Any], evaluation: EvaluationResult, training_images: Iterable[Path]
) -> str:
    """Render the page, with each misclassified image's nearest neighbor in `training_images`."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        # The output of a macro is already markup.
        finalize=lambda value: value if hasattr(value, "__html__") else escape_unprintable(value),
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "format_percent": lambda value: "none" if value is None else f"{value:.1%}",
        "format_count": "{:,}".format,
        "format_path": format_path,
    }
    metrics = evaluation.metrics
    misclassified = metrics.get_misclassified_images()
    pairs = _find_confused_pairs(misclassified) if not metrics.is_multi_label else []
    displayed_paths = [image.path for image in misclassified[:MAX_MISCLASSIFIED_IMAGES]]
    displayed_paths += [image.path for _, images in pairs for image in images[:MAX_IMAGES_PER_PAIR]]
    embeddings = {
        path: evaluation.embeddings[path]
        for path in displayed_paths
        if path in evaluation.embeddings
    }
    nearest_neighbors = TrainingImageIndex(evaluation.metadata).find_nearest_images(
        embeddings, training_images
    )
    thumbnail_paths = dict.fromkeys([*displayed_paths, *nearest_neighbors.values()])
    white_level = evaluation.metadata.preprocessing.white_level
    sort_metric = "average_precision" if metrics.is_multi_label else "top1"
    return environment.get_template("page.html").render(
        report=report,
        calibration_bins=metrics.calibration_bins,
        matrix=None if metrics.is_multi_label else _build_matrix_table(metrics.confusion_matrix),
        classes=sorted(report["classes"], key=lambda row: row[sort_metric]),
        misclassified=misclassified[:MAX_MISCLASSIFIED_IMAGES],
        misclassified_count=len(misclassified),
        pairs=[(labels, images[:MAX_IMAGES_PER_PAIR], len(images)) for labels, images in pairs],
        nearest_neighbors=nearest_neighbors,
        thumbnails=dict(_iter_thumbnails(thumbnail_paths, white_level)),
    )


def _find_confused_pairs(
    misclassified: list[EvaluatedImage],
) -> list[tuple[list[str], list[EvaluatedImage]]]:
    """Return the most frequently confused pairs of labels, each with its misclassified images."""
    images_by_pair = defaultdict[frozenset[str], list[EvaluatedImage]](list)
    for image in misclassified:
        images_by_pair[frozenset([image.true_label, image.predicted_label])].append(image)
    largest_groups = sorted(images_by_pair.values(), key=len, reverse=True)[:MAX_DISPLAYED_PAIRS]
    return [
        ([images[0].true_label, images[0].predicted_label], images) for images in largest_groups
    ]


def _build_matrix_table(matrix: ConfusionMatrix) -> dict[str, Any]:
    """Build the template's table. Beyond `MAX_MATRIX_CLASSES`, the rest merge into one column."""
    pair_counts = matrix.pair_counts
    class_counts = matrix.class_counts
    all_indices = sorted({index for pair in pair_counts for index in pair})
    displayed_indices = all_indices
    if len(all_indices) > MAX_MATRIX_CLASSES:
        # Off-diagonal pairs first, in descending order of count.
        ranked_pairs = sorted(
            pair_counts, key=lambda pair: (pair[0] == pair[1], -pair_counts[pair])
        )
        ranked_indices = dict.fromkeys(index for pair in ranked_pairs for index in pair)
        displayed_indices = list(ranked_indices)[:MAX_MATRIX_CLASSES]
    is_truncated = len(displayed_indices) < len(all_indices)
    rows = []
    for true_index in displayed_indices:
        image_count = class_counts[true_index]
        if not image_count:
            continue
        cells = [
            (pair_counts[true_index, predicted_index], true_index == predicted_index)
            for predicted_index in displayed_indices
        ]
        if is_truncated:
            cells.append((image_count - sum(count for count, _ in cells), False))
        rows.append(
            {"label": matrix.class_names[true_index], "image_count": image_count, "cells": cells}
        )
    return {
        "columns": [matrix.class_names[index] for index in displayed_indices],
        "rows": rows,
        "is_truncated": is_truncated,
        "class_count": len(all_indices),
    }


def _iter_thumbnails(paths: Iterable[Path], white_level: int | None) -> Iterator[tuple[Path, str]]:
    """Yield each path with a base64 JPEG of its uncropped image. Skip files that are unreadable."""
    preprocessing = Preprocessing(size=THUMBNAIL_SIDE, white_level=white_level)
    for path, crop in decode_files(paths, preprocessing):
        if not isinstance(crop, ServiceError):
            yield path, base64.b64encode(encode_thumbnail(crop)).decode()


def encode_thumbnail(crop: Crop) -> bytes:
    """Encode `crop`, which was resized to a square, as a JPEG with the original aspect ratio."""
    crop_side = len(crop.pixels)
    width, height = (max(1, crop_side * side // max(crop.size)) for side in crop.size)
    output = BytesIO()
    Image.fromarray(crop.pixels).resize((width, height)).save(output, "JPEG")
    return output.getvalue()
