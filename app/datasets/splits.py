"""A dataset split: image paths by class, independent of the source of the labels."""

import logging
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from app.errors import UsageError
from app.telemetry.progress import format_truncated_list

logger = logging.getLogger("mixserve")

# A multi-label image is in the list of each of its classes. A class with no image has an empty one.
PathsByClass = dict[str, list[Path]]
SPLIT_NAME_PATTERN = re.compile(
    r"(?:(?P<prefix>.+)[-_ ])??"
    r"(?:(?P<training>train(?:ing)?)|(?P<test>test(?:ing)?)"
    r"|(?P<validation>val|valid|validation|dev|eval))"
    r"(?:[-_ ]?(?:set|data|images))?",
    re.IGNORECASE,
)
MAX_LISTED_CLASSES = 30
MIN_IMAGES_PER_CLASS = 2
# Multiple labels on less than this fraction of the images are probably labelling errors.
MIN_MULTI_LABEL_FRACTION = 1 / 20


@dataclass(frozen=True)
class Split:
    # The directory or table that the split was read from.
    source: Path
    classes: PathsByClass
    # "training", "validation" or "test", if the split's name identifies it.
    role: str | None = None
    # Only for a table: the images labelled as belonging to no class, each image's row numbers,
    # and the number of rows whose file does not exist.
    negative_paths: list[Path] = field(default_factory=list)
    row_numbers: Mapping[Path, list[int]] = field(default_factory=dict)
    missing_file_count: int = 0

    def get_labels_by_path(self, include_negatives: bool = False) -> dict[Path, list[str]]:
        """Return each image's class names. `include_negatives` adds the images of no class."""
        labels_by_path: dict[Path, list[str]] = {
            path: [] for path in self.negative_paths if include_negatives
        }
        for name, paths in self.classes.items():
            for path in paths:
                labels_by_path.setdefault(path, []).append(name)
        return labels_by_path

    def format_summary(self) -> str:
        counts = {name: len(paths) for name, paths in self.classes.items()}
        entries = [f"{name} ({count:,})" for name, count in counts.items()][:MAX_LISTED_CLASSES]
        omitted_counts = list(counts.values())[MAX_LISTED_CLASSES:]
        if omitted_counts:
            entries.append(
                f"and {len(omitted_counts):,} more with "
                f"{min(omitted_counts):,} to {max(omitted_counts):,} each"
            )
        return (
            f"{self.source}{f' (the {self.role} split)' if self.role else ''}: "
            f"{len(self.get_labels_by_path()):,} images in {len(counts):,} "
            f"{'class' if len(counts) == 1 else 'classes'}: {', '.join(entries)}"
        )


def detect_multi_label(splits: Iterable[Split | None], is_forced: bool) -> bool:
    """Return whether the dataset is multi-label, which it always is if `is_forced`.

    Otherwise raise if some images, but under `MIN_MULTI_LABEL_FRACTION`, have multiple labels.
    """
    if is_forced:
        return True
    existing_splits = [*filter(None, splits)]
    samples = [
        (split, *pair) for split in existing_splits for pair in split.get_labels_by_path().items()
    ]
    multi_label_images = [
        f"{path.name} ({' and '.join(names)}; "
        f"row {format_truncated_list(split.row_numbers.get(path, ()))})"
        for split, path, names in samples
        if len(names) > 1
    ]
    if 0 < len(multi_label_images) < MIN_MULTI_LABEL_FRACTION * len(samples):
        raise UsageError(
            f"Only {len(multi_label_images):,} of {len(samples):,} images "
            f"(under {MIN_MULTI_LABEL_FRACTION:.0%}) have multiple labels, which may be a "
            f"labelling error: {format_truncated_list(multi_label_images, 10)}. "
            "Correct the table, or add --multi-label."
        )
    if multi_label_images:
        return True
    negatives = [path for split in existing_splits for path in split.negative_paths]
    if negatives:
        logger.info(f"Skipping {len(negatives):,} images of no class, such as {negatives[0]}")
    return False


def drop_rare_classes(training: Split, validation: Split | None) -> tuple[Split, Split | None]:
    """Drop the classes with too few training images. Multi-label data is often long-tailed."""
    rare_classes = [
        name for name, paths in training.classes.items() if len(paths) < MIN_IMAGES_PER_CLASS
    ]
    if rare_classes:
        logger.info(
            f"Skipping the classes with under {MIN_IMAGES_PER_CLASS} training images: "
            f"{format_truncated_list(rare_classes)}"
        )

    def filter_split(split: Split) -> Split:
        # The images of a dropped class remain negative examples for the other classes.
        negatives = [path for name in rare_classes for path in split.classes.get(name, ())]
        classes = {name: paths for name, paths in split.classes.items() if name not in rare_classes}
        return replace(split, classes=classes, negative_paths=[*split.negative_paths, *negatives])

    return filter_split(training), validation and filter_split(validation)


def drop_classes(split: Split, names: Iterable[str]) -> Split:
    """Remove the classes in `names`, and the images that have no other class."""
    dropped_keys = {*map(get_flag_class_key, names)}
    classes = {
        name: paths
        for name, paths in split.classes.items()
        if get_flag_class_key(name) not in dropped_keys
    }
    return replace(split, classes=classes)


def merge_classes(classes: Iterable[tuple[str, list[Path]]]) -> PathsByClass:
    """Sort `classes`, and merge those with the same class key, such as `Glass` and `glass`."""
    variants_by_key = defaultdict[str, PathsByClass](dict)
    for name, paths in classes:
        variants_by_key[get_class_key(name)].setdefault(name, []).extend(paths)
    merged_classes = {}
    for variants in variants_by_key.values():
        name = max(variants, key=lambda spelling: (len(variants[spelling]), spelling))
        all_paths = (path for paths in variants.values() for path in paths)
        merged_classes[name] = [*dict.fromkeys(all_paths)]
        if len(variants) > 1:
            logger.info(f"Merging {' and '.join(map(repr, variants))} into one class, {name}")
    return dict(sorted(merged_classes.items()))


def get_class_key(name: str) -> str:
    """Return the key common to all spellings of a class name. `A` and `a` remain distinct."""
    name = " ".join(unicodedata.normalize("NFKC", name).replace("_", " ").split())
    return name.casefold() if len(name) > 1 else name


def get_flag_class_key(name: str) -> str:
    """Return the class key for a comma-separated flag, where spaces replace a name's commas."""
    return get_class_key(name.replace(",", " "))


def normalize_name(name: str) -> str:
    """Normalize the case, separators and Unicode form (which macOS changes) of `name`."""
    name = unicodedata.normalize("NFKC", name).casefold()
    return " ".join(name.replace("_", " ").replace("-", " ").split())


def parse_split_role(name: str) -> str | None:
    """Return "training", "validation" or "test" if `name` is a split name, or else None."""
    match = SPLIT_NAME_PATTERN.fullmatch(name)
    return match.lastgroup if match else None


def check_class_sizes(image_counts: Mapping[str, int]) -> None:
    """Raise if a class has too few images for both training and validation."""
    for name, count in image_counts.items():
        if count < MIN_IMAGES_PER_CLASS:
            raise UsageError(
                f"Class {name} has {count} readable image(s); "
                f"it needs at least {MIN_IMAGES_PER_CLASS}."
            )
