"""Detect a dataset's layout: a label table, class directories, or splits that contain either."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from app.datasets.masks import check_no_masks
from app.datasets.options import TableOptions
from app.datasets.splits import (
    SPLIT_NAME_PATTERN,
    PathsByClass,
    Split,
    merge_classes,
    normalize_name,
    parse_split_role,
)
from app.datasets.table_layout import ParsedTable
from app.datasets.tables import find_label_tables, open_table, read_table_splits
from app.errors import UsageError
from app.images.discovery import (
    REVIEW_MARKER_NAME,
    find_images,
    find_included_images,
    is_empty_directory,
    is_excluded,
    list_subdirectories,
    list_top_level_images,
)
from app.telemetry.progress import format_truncated_list

logger = logging.getLogger("mixserve")

# A lazy loader for each split, keyed by role. A dataset without splits has the key None.
SplitLoaders = dict[str | None, Callable[[], Split]]
# CVAT and other tools export the images without a label in a directory with such a name.
UNLABELLED_NAMES = ("no label", "unlabeled", "unlabelled")
LABEL_LIST_SUFFIXES = (".txt", ".json")
MAX_LABEL_LIST_FILES = 8
DEFAULT_TABLE_OPTIONS = TableOptions()


def load_training_splits(
    data_path: Path,
    validation_path: Path | None = None,
    options: TableOptions = DEFAULT_TABLE_OPTIONS,
    output_directory: Path | None = None,
) -> tuple[Split, Split | None]:
    """Return the training split, and any validation split with the training class names."""
    ignored_paths = {path.resolve() for path in (validation_path, output_directory) if path}
    loaders = _discover_splits(data_path, options, ignored_paths)
    training = _load_first_split(loaders, "training", None)
    if not training:
        raise UsageError(
            f"{data_path} has no training split; pass the directory of classes to train on."
        )
    validation = None
    if validation_path:
        validation_loaders = _discover_splits(validation_path, options)
        validation = _load_first_split(validation_loaders, "validation", "test", None, "training")
    validation = validation or _load_first_split(loaders, "validation", "test")
    _check_table_flags(options, training, validation)
    if not validation:
        return training, None
    if validation.source == training.source and not validation_path:
        # One table has one set of classes, even if some have no training image yet.
        training_names = {*map(normalize_name, training.classes)}
        extra_classes = [
            (name, list[Path]())
            for name in validation.classes
            if normalize_name(name) not in training_names
        ]
        training = replace(
            training, classes=merge_classes([*training.classes.items(), *extra_classes])
        )
    return training, _align_class_names(validation, training)


def load_evaluation_split(data_path: Path, options: TableOptions = DEFAULT_TABLE_OPTIONS) -> Split:
    """Return the split to score. Prefer test, because validation was used for model selection."""
    split = _load_first_split(_discover_splits(data_path, options), "test", "validation", None)
    if not split:
        raise UsageError(
            f"{data_path} has no test or validation split with classes; to score the training "
            "images, pass their directory or a table of only those images."
        )
    _check_table_flags(options, split)
    return drop_empty_classes(split)


def drop_empty_classes(split: Split) -> Split:
    empty_classes = [name for name, paths in split.classes.items() if not paths]
    if empty_classes:
        logger.info(
            f"Skipping the classes that have no image in {split.source}: "
            f"{format_truncated_list(empty_classes)}"
        )
    return replace(split, classes={name: paths for name, paths in split.classes.items() if paths})


def find_adjacent_training_images(
    data_path: Path, scored_split: Split, options: TableOptions
) -> list[Path]:
    """Return the images of any training split that is inside `data_path` or a sibling of it."""
    is_table_split = scored_split.role and scored_split.row_numbers
    if is_table_split and scored_split.source.parent in (data_path, data_path.parent):
        table = open_table(scored_split.source, options)
        training = read_table_splits(table, options).get("training")
        return [*training.get_labels_by_path()] if training else []
    root = data_path if scored_split.role else data_path.absolute().parent
    directories = [
        child for child in list_subdirectories(root) if parse_split_role(child.name) == "training"
    ]
    return [path for directory in directories for path in find_images(directory)]


def _check_table_flags(options: TableOptions, *splits: Split | None) -> None:
    flags = options.get_table_flags()
    if flags and not any(split and split.row_numbers for split in splits):
        raise UsageError(
            f"{flags[0]} applies only to a label table, but these labels come from directories."
        )


def _load_first_split(loaders: SplitLoaders, *roles: str | None) -> Split | None:
    return next((loaders[role]() for role in roles if role in loaders), None)


def _discover_splits(
    data_path: Path, options: TableOptions, ignored_paths: Collection[Path] = ()
) -> SplitLoaders:
    if data_path.is_file():
        return _create_table_loaders(open_table(data_path, options), options)
    if not data_path.is_dir():
        raise UsageError(f"{data_path} is not a directory or a label table; pass one of those.")
    directory = _unwrap_nested_directory(data_path)
    tables = find_label_tables(directory, options)
    if not tables and _may_have_label_list(directory):
        tables = find_label_tables(directory, options, LABEL_LIST_SUFFIXES)
    tables = [table for table in tables if table.path.resolve() not in ignored_paths]
    if tables:
        return _discover_table_splits(tables, options)
    read_directories = partial(_read_class_directories, directory, ignored_paths, options.exclude)
    return _discover_directory_splits(directory, options) or {None: read_directories}


def _may_have_label_list(directory: Path) -> bool:
    """Return False if text and JSON files are metadata: per image, or next to class directories."""
    file_count = sum(path.suffix.lower() in LABEL_LIST_SUFFIXES for path in directory.iterdir())
    return file_count <= MAX_LABEL_LIST_FILES and len(_list_image_directories(directory)) < 2


def _create_table_loaders(table: ParsedTable, options: TableOptions) -> SplitLoaders:
    return {
        role: partial(replace, split) for role, split in read_table_splits(table, options).items()
    }


def _discover_table_splits(tables: list[ParsedTable], options: TableOptions) -> SplitLoaders:
    """Return the splits of a single table, or of multiple tables named after their splits."""
    if len(tables) == 1:
        return _create_table_loaders(tables[0], options)
    paths_by_role = {parse_split_role(table.path.stem): table.path for table in tables}
    if None in paths_by_role or len(paths_by_role) < len(tables):
        names = " and ".join(str(table.path) for table in tables)
        raise UsageError(f"{names} both label these images; pass the table to use.")
    return {role: partial(_load_split, path, role, options) for role, path in paths_by_role.items()}


def _discover_directory_splits(directory: Path, options: TableOptions) -> SplitLoaders:
    """Return the split subdirectories of `directory`, or none if its subdirectories are classes."""
    children = [
        child
        for child in _list_image_directories(directory)
        if not is_excluded(child, directory, options.exclude)
    ]
    matches = {
        child: match for child in children if (match := SPLIT_NAME_PATTERN.fullmatch(child.name))
    }
    # seg_train is a split next to seg_test, but freight_train and steam_train are classes.
    prefixed_roles = {(match["prefix"], match.lastgroup) for match in matches.values()}
    prefix_counts = Counter(prefix for prefix, _ in prefixed_roles)
    roles = {
        child: match.lastgroup
        for child, match in matches.items()
        if not match["prefix"] or prefix_counts[match["prefix"]] > 1
    }
    # A single split name among other names is a class, such as `train` in a vehicle dataset.
    if len(roles) < min(2, len(children)):
        return {}
    paths_by_role: dict[str | None, Path] = {}
    for child, role in roles.items():
        unwrapped = _unwrap_nested_directory(child)
        is_labelled = _list_image_directories(unwrapped) or find_label_tables(unwrapped, options)
        if is_labelled and paths_by_role.setdefault(role, child) != child:
            raise UsageError(
                f"{paths_by_role[role]} and {child} are both the {role} split; "
                "merge them or move one."
            )
    if not paths_by_role and len(roles) > 1:
        raise UsageError(
            f"{' and '.join(map(str, roles))} are named as splits but have no class "
            "subdirectories; create one per class inside them or, if they are classes, rename one."
        )
    for child in children if paths_by_role else ():
        if child not in paths_by_role.values():
            logger.info(f"Skipping {child}: it is not a split with a subdirectory for each class.")
    return {role: partial(_load_split, path, role, options) for role, path in paths_by_role.items()}


def _load_split(split_path: Path, role: str | None, options: TableOptions) -> Split:
    split = _load_first_split(_discover_splits(split_path, options), role, None)
    if not split:
        raise UsageError(
            f"{split_path} is named as the {role} split but contains other splits; "
            "pass a single split."
        )
    return replace(split, role=role)


def _unwrap_nested_directory(directory: Path) -> Path:
    """Descend into the subdirectory of the same name that extracting an archive often creates."""
    nested = directory / directory.resolve().name
    is_only_child = (
        nested.is_dir()
        and _list_image_directories(directory) == [nested]
        and not list_top_level_images(directory)
    )
    if is_only_child and _list_image_directories(nested):
        return _unwrap_nested_directory(nested)
    return directory


def _list_image_directories(directory: Path) -> list[Path]:
    """Return the subdirectories that contain an image at any depth."""
    return [child for child in list_subdirectories(directory) if any(find_images(child))]


def _read_class_directories(
    directory: Path, ignored_paths: Collection[Path], exclude: Sequence[str]
) -> Split:
    classes = []
    for child in list_subdirectories(directory):
        if child.resolve() in ignored_paths or is_excluded(child, directory, exclude):
            continue
        is_review_directory = (child / REVIEW_MARKER_NAME).exists()
        paths = [] if is_review_directory else list(find_included_images(child, exclude))
        if normalize_name(child.name) in UNLABELLED_NAMES:
            logger.info(f"Skipping {child}: its {len(paths):,} images are unlabelled.")
        elif paths or is_empty_directory(child):
            check_no_masks(child, paths)
            # A name that is not valid UTF-8 must still produce a unique label.
            classes.append((os.fsencode(child.name).decode(errors="backslashreplace"), paths))
        else:
            logger.info(f"Skipping {child}: it contains no image of a class.")
    if not any(paths for _, paths in classes):
        raise UsageError(
            f"{directory} has no subdirectory with images and no label table; create a "
            "subdirectory for each class, or label the images with `mixserve label`."
        )
    top_level_images = list_top_level_images(directory)
    if top_level_images:
        names = format_truncated_list((path.name for path in top_level_images), 5)
        logger.info(
            f"Skipping {len(top_level_images):,} image(s) in {directory} outside any class "
            f"directory: {names}"
        )
    return Split(directory, merge_classes(classes))


def _align_class_names(validation: Split, training: Split) -> Split:
    """Rename the classes of `validation` as in `training`. Raise if it is a subset of that."""
    training_paths = set[Path]()
    if validation.role is None:
        training_paths = {path.resolve() for path in training.get_labels_by_path()}
    if training_paths and training_paths >= {
        path.resolve() for path in validation.get_labels_by_path()
    }:
        raise UsageError(
            f"Every image in {validation.source} is a training image; pass other images as --val, "
            "or omit --val."
        )
    training_names = {normalize_name(name): name for name in training.classes}
    classes: PathsByClass = {}
    for name, paths in drop_empty_classes(validation).classes.items():
        training_name = (
            name if name in training.classes else training_names.get(normalize_name(name))
        )
        if training_name is None:
            raise UsageError(
                f"{name} in {validation.source} is not a class of {training.source}; rename or "
                f"move it, or pass only {training.source} to validate on a subset of its images."
            )
        classes.setdefault(training_name, []).extend(paths)
    return replace(validation, classes=classes)
