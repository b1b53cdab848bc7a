"""Select a new model's classes and their order, consistent with the previous model."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from app.datasets.splits import get_class_key, get_flag_class_key
from app.errors import UsageError
from app.telemetry.progress import format_truncated_list
from models.formats.common import parse_config_labels
from models.labels import LabelFile, Labels

logger = logging.getLogger("mixserve")


def get_saved_labels(config: Mapping[str, Any]) -> Labels | None:
    """Return the labels in a config.json that `train` wrote, and None for any other."""
    names = config.get("label_names") or config.get("id2label")
    return (
        parse_config_labels(config, len(names)) if names and "mixserve_format" in config else None
    )


def find_missing_classes(class_ids: Sequence[str], previous_labels: Labels) -> list[str]:
    """Return the classes of `previous_labels` whose name and id are both not in `class_ids`."""
    spellings = {*map(get_flag_class_key, class_ids)}
    return [
        name
        for name, class_id in zip(previous_labels.names, previous_labels.ids, strict=True)
        if not spellings & {get_flag_class_key(name), get_flag_class_key(class_id)}
    ]


def check_no_missing_classes(
    class_ids: Sequence[str], previous_labels: Labels, model_name: str
) -> None:
    """Raise `UsageError` if a class of `previous_labels` is missing from `class_ids`.

    `class_ids` contains the new model's classes and those in --drop-classes.
    """
    if missing_classes := find_missing_classes(class_ids, previous_labels):
        raise UsageError(
            f"The training data lacks these classes of {model_name}: "
            f"{format_truncated_list(missing_classes, 50)}. "
            "The new model is trained only on this data, so add the previous training images. "
            "To remove the classes, list them in --drop-classes."
        )


def choose_labels(
    class_ids: Sequence[str], label_file: Path | None, previous_labels: Labels | None
) -> Labels:
    """Return the labels, ordered so that the classes of `previous_labels` keep their indices."""
    if len(class_ids) < 2:
        raise UsageError(
            f"Training requires at least 2 classes, but the data has {len(class_ids)}: "
            f"{format_truncated_list(class_ids) or 'none'}."
        )
    if label_file:
        names = _read_class_names(class_ids, label_file)
    else:
        names = {class_id: class_id for class_id in class_ids}
    if not previous_labels:
        return Labels(tuple(names.values()), tuple(class_ids))
    index_by_key = {get_class_key(name): index for index, name in enumerate(previous_labels.names)}
    index_by_key |= {
        get_class_key(class_id): index for index, class_id in enumerate(previous_labels.ids)
    }
    previous_indices = {
        class_id: index_by_key[get_class_key(class_id)]
        for class_id in class_ids
        if get_class_key(class_id) in index_by_key
    }
    if not label_file:
        for class_id, index in previous_indices.items():
            names[class_id] = previous_labels.names[index]
    ordered_ids = sorted(
        class_ids, key=lambda class_id: previous_indices.get(class_id, len(previous_labels.ids))
    )
    reindexed_ids = [
        class_id
        for index, class_id in enumerate(ordered_ids)
        if previous_indices.get(class_id, index) != index
    ]
    if reindexed_ids:
        logger.info(
            "These classes have different indices than in the previous model: %s",
            format_truncated_list(reindexed_ids),
        )
    return Labels(tuple(names[class_id] for class_id in ordered_ids), tuple(ordered_ids))


def _read_class_names(class_ids: Sequence[str], label_file: Path) -> dict[str, str]:
    """Return the name in `label_file` for each of the sorted `class_ids`."""
    labels = LabelFile.from_path(label_file).parse_labels(len(class_ids))
    if set(labels.ids) == set(class_ids):
        name_by_id = dict(zip(labels.ids, labels.names, strict=True))
        return {class_id: name_by_id[class_id] for class_id in class_ids}
    if all(map(str.isdecimal, class_ids)) and sorted(class_ids, key=int) != list(class_ids):
        raise UsageError(
            f"The class ids are numbers, so the order of {label_file} is ambiguous: numeric, or "
            f"lexicographic ({format_truncated_list(class_ids, 4)}). "
            f'Pass --labels a JSON list of pairs, such as [["{class_ids[0]}", "cat"], ...].'
        )
    return dict(zip(class_ids, labels.names, strict=True))
