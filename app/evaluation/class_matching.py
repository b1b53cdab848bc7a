"""Matching of a dataset's class names to a model's class indices."""

from collections import defaultdict
from collections.abc import Collection

from app.datasets.splits import normalize_name
from app.errors import UsageError
from models.labels import Labels


def match_classes(
    class_names: Collection[str],
    labels: Labels,
    has_custom_labels: bool = False,
    first_index: int | None = None,
) -> dict[str, int]:
    """Map `class_names` to class indices: by exact label or id, then normalized, then by synonym.

    A name with no match is omitted. `has_custom_labels` means that the user passed `--labels`, so
    the ids do not take precedence. If `first_index` is set, the names are class indices that start
    at that value.
    """
    if first_index is not None:
        indices = {name: int(name) - first_index for name in class_names if name.isdecimal()}
        return {name: index for name, index in indices.items() if 0 <= index < len(labels.names)}
    index_by_id = {label_id: index for index, label_id in enumerate(labels.ids)}
    # The model's training classes match by id, even if one class's label is another's id.
    has_unique_ids = len(index_by_id) == len(labels.ids)
    if not has_custom_labels and has_unique_ids and index_by_id.keys() >= set(class_names):
        return {name: index_by_id[name] for name in class_names}
    if _are_zero_based_indices(class_names, labels):
        return {name: int(name) for name in class_names}
    exact_matches = defaultdict[str, set[int]](set)
    normalized_matches = defaultdict[str, set[int]](set)
    synonym_matches = defaultdict[str, set[int]](set)
    for index, (label, label_id) in enumerate(zip(labels.names, labels.ids, strict=True)):
        for text in (label, label_id):
            exact_matches[text].add(index)
            normalized_matches[normalize_name(text)].add(index)
        for synonym in label.split(","):
            synonym_matches[normalize_name(synonym)].add(index)
    index_by_name = {}
    for name in class_names:
        candidates = (
            exact_matches[name]
            or normalized_matches[normalize_name(name)]
            or synonym_matches[normalize_name(name)]
        )
        if len(candidates) > 1:
            candidate_ids = " or ".join(repr(labels.ids[index]) for index in sorted(candidates))
            raise UsageError(
                f"The class name {name!r} matches {len(candidates)} classes of the model; "
                f"rename it to {candidate_ids}."
            )
        if candidates:
            index_by_name[name] = min(candidates)
    return index_by_name


def _are_zero_based_indices(class_names: Collection[str], labels: Labels) -> bool:
    """Return whether `class_names` are 0-based class indices, as in ImageNetV2, and not labels."""
    if not all(name.isdecimal() for name in class_names) or any(map(str.isdecimal, labels.names)):
        return False
    indices = {int(name) for name in class_names}
    return max(indices) < len(labels.names) and indices != set(range(1, len(indices) + 1))
