"""Class labels from a checkpoint, a label file, or the built-in ImageNet-1k table."""

import json
import re
from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from models.errors import ModelError, get_first_line

SYNSET_LINE_PATTERN = re.compile(r"(n\d{8})(?:[\s,:]+(.+))?")
LEADING_INDEX_PATTERN = re.compile(r"(?P<index>\d+)(?:\s*[:,]\s*|[.)]?\s+|\.(?=\D))(?P<name>\S.*)")
TRAILING_INDEX_PATTERN = re.compile(r"(?P<name>.*[^\s:,])[\s:,]+(?P<index>\d+)")
ORDINAL_PREFIX_PATTERN = re.compile(r"(?P<index>\d+)(?P<separator>[-_. ]+)(?P<name>[^\W\d].*)")
# The default label that transformers assigns to an unnamed class.
PLACEHOLDER_PATTERN = re.compile(r"LABEL_\d+")


@dataclass(frozen=True)
class Labels:
    names: tuple[str, ...]
    # An alternative name per class that a dataset's directories may use, such as a synset id.
    ids: tuple[str, ...]

    def are_placeholders(self) -> bool:
        return all(map(PLACEHOLDER_PATTERN.fullmatch, self.names))


@cache
def load_imagenet_labels() -> Labels:
    rows = Path(__file__).with_name("imagenet.tsv").read_text("utf-8").splitlines()
    ids, names = zip(*(row.split("\t") for row in rows), strict=True)
    return Labels(names, ids)


def build_numbered_labels(class_count: int) -> Labels:
    names = tuple(f"class_{index}" for index in range(class_count))
    return Labels(names, names)


def infer_imagenet_labels(class_count: int) -> Labels | None:
    """Return the ImageNet-1k labels if `class_count` matches. A match does not confirm them."""
    return load_imagenet_labels() if class_count == len(load_imagenet_labels().names) else None


def parse_checkpoint_labels(
    entries: object, descriptions: Mapping[str, str], class_count: int, origin: str = "config.json"
) -> Labels:
    """Parse a checkpoint's list or mapping of labels. `origin` names it in error messages."""
    imagenet = load_imagenet_labels()
    ids = _validate_names(entries, class_count, origin)
    if ids == imagenet.ids and not descriptions:
        return imagenet
    names = tuple(descriptions.get(name, name) for name in ids)
    return Labels(names, imagenet.ids if _is_imagenet(names) else ids)


@dataclass(frozen=True)
class LabelFile:
    """A label file: one name per line, a JSON list, or a JSON map between indices and names."""

    path: Path
    text: str

    @classmethod
    def from_path(cls, path: Path) -> "LabelFile":
        try:
            return cls(path, path.read_text("utf-8-sig").strip())
        except (OSError, UnicodeError) as error:
            raise ModelError(
                f"Label file {path} cannot be read ({get_first_line(error)}); "
                "pass a file encoded as UTF-8."
            ) from error

    def parse_labels(self, class_count: int = 0, declared_labels: Labels | None = None) -> Labels:
        """Parse the names, taking the ids from the file or else from `declared_labels`.

        If `class_count` is nonzero, raise `ModelError` unless the file has that many labels.
        """
        origin = f"Label file {self.path}"
        is_json = self.path.suffix.lower() == ".json"
        parsed: object = _parse_lines([line.strip() for line in self.text.splitlines()])
        try:
            if self.text.startswith(("[", "{")) or is_json:
                parsed = json.loads(self.text)
        except ValueError as error:
            # A text file may start with a name like "[unknown]", but JSON also ends in a bracket.
            if self.text.endswith(("]", "}")) or is_json:
                raise ModelError(f"{origin} is not valid JSON ({error}); correct it.") from error
        class_count = class_count or (len(parsed) if isinstance(parsed, Sized) else 0)
        entries = _order_by_index(parsed, class_count, origin)
        # The TorchServe and Keras format has an [id, name] pair per class.
        if entries and all(isinstance(entry, list) and len(entry) == 2 for entry in entries):
            columns = zip(*entries, strict=True)
            ids, names = (_validate_names([*column], class_count, origin) for column in columns)
            return Labels(names, ids)
        names = _validate_names(entries, class_count, origin)
        if declared_labels and len(declared_labels.ids) == len(names):
            return Labels(names, declared_labels.ids)
        default_labels = infer_imagenet_labels(len(names)) or build_numbered_labels(len(names))
        return Labels(names, default_labels.ids)


def _parse_lines(lines: list[str]) -> list[Any]:
    """Split off the synset id, or strip the 0- or 1-based index, if every line has one."""
    synsets = [match for line in lines if (match := SYNSET_LINE_PATTERN.fullmatch(line))]
    if len(synsets) == len(lines):
        return [[match[1], match[2] or match[1]] for match in synsets]
    for pattern in (LEADING_INDEX_PATTERN, TRAILING_INDEX_PATTERN):
        matches = filter(None, map(pattern.fullmatch, lines))
        names_by_index = {int(match["index"]): match["name"] for match in matches}
        first_index = min(names_by_index, default=0)
        expected_indices = range(first_index, first_index + len(lines))
        if first_index <= 1 and names_by_index.keys() == set(expected_indices):
            names = [names_by_index[index] for index in sorted(names_by_index)]
            if not _is_number_significant(names):
                return strip_ordinals(names)
    return strip_ordinals(lines)


def strip_ordinals(names: Sequence[str]) -> list[str]:
    """Strip a prefix such as the `004.` of `004.House_Finch`, if every name has a unique one."""
    matches = [match for name in names if (match := ORDINAL_PREFIX_PATTERN.fullmatch(name))]
    stripped = [match["name"] for match in matches]
    numbers = {int(match["index"]) for match in matches}
    if len(numbers) < len(names) or (len(names) > 1 and _is_number_significant(stripped)):
        return list(names)
    # The numbers in "1 person" and "2_people" have neither a period nor zero padding.
    has_periods = all("." in match["separator"] for match in matches)
    is_padded = any(re.match(r"0\d", name) for name in names)
    return stripped if has_periods or is_padded else list(names)


def _is_number_significant(stripped_names: Sequence[str]) -> bool:
    """Return whether the stripped numbers were part of the names, as in "0 stars" and "1 star".

    Two classes may have the same name, so at least half of `stripped_names` must be duplicates.
    """
    return 2 * len({name.rstrip("s") for name in stripped_names}) <= len(stripped_names)


def _order_by_index(entries: object, class_count: int, origin: str) -> list[Any]:
    """Return the entries of a list or mapping in class index order."""
    if isinstance(entries, Mapping):
        mapping = {str(key): value for key, value in entries.items()}
        indices = [*range(len(mapping))]
        is_keyed_by_index = mapping.keys() == {*map(str, indices)}
        # ImageFolder's `class_to_idx` enumerates the sorted names, even if they are numeric.
        if [mapping[name] for name in sorted(mapping)] == indices or (
            not is_keyed_by_index and all(index in mapping.values() for index in indices)
        ):
            return sorted(mapping, key=mapping.__getitem__)
        if not is_keyed_by_index:
            raise ModelError(f"{origin} must map each index from 0 to {class_count - 1} to a name.")
        return [mapping[str(index)] for index in indices]
    if not isinstance(entries, list):
        raise ModelError(
            f"{origin} must contain a list of names or a map from index to name, "
            f"got {type(entries).__name__}."
        )
    return entries


def _validate_names(entries: object, class_count: int, origin: str) -> tuple[str, ...]:
    names = _order_by_index(entries, class_count, origin)
    # A binary classifier may have one output and two labels.
    if len(names) != class_count and (len(names), class_count) != (2, 1):
        raise ModelError(
            f"{origin} has {len(names)} labels but the model has {class_count} classes; "
            "provide one label per class."
        )
    for index, name in enumerate(names):
        if not isinstance(name, str | int) or not str(name).strip() or "\0" in str(name):
            raise ModelError(
                f"{origin} has no valid name for class {index}; provide a non-empty string."
            )
    return tuple(str(name) for name in names)


def _is_imagenet(names: Sequence[str]) -> bool:
    """Return whether more than 95% of `names` match the ImageNet-1k name at the same index."""
    expected_names = load_imagenet_labels().names
    if len(names) != len(expected_names):
        return False
    match_count = sum(
        actual.split(",")[0] == expected.split(",")[0]
        for actual, expected in zip(names, expected_names, strict=True)
    )
    return match_count > 0.95 * len(expected_names)
