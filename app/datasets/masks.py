"""Detect segmentation masks in a class directory, which would become training images."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from app.errors import UsageError
from app.telemetry.progress import format_truncated_list

LOSSLESS_SUFFIXES = (".png", ".bmp", ".tif", ".tiff", ".gif")
MASK_NAME_PATTERN = re.compile(r"[-_. ](mask|gt|seg|segmentation|label)s?$", re.IGNORECASE)
SIBLING_DIRECTORIES = {"image", "images", "img", "imgs", "mask", "masks", "gt", "annotations"}
# Fewer pairs than this fraction of a class, or a single pair, are a coincidence of names.
MIN_PAIRED_FRACTION = 0.1


def check_no_masks(class_directory: Path, paths: Sequence[Path]) -> None:
    """Raise if images are paired as `x.jpg` with `x.png`, `x_mask.png` or `masks/x.png`."""
    paths_by_name = defaultdict[tuple[str, ...], list[Path]](list)
    for path in paths:
        directories = path.parts[len(class_directory.parts) : -1]
        key = [name for name in directories if name.lower() not in SIBLING_DIRECTORIES]
        paths_by_name[*key, MASK_NAME_PATTERN.sub("", path.stem)].append(path)
    pairs = [
        f"{group[0]} and {group[1]}"
        for group in paths_by_name.values()
        if len(group) > 1 and any(path.suffix.lower() in LOSSLESS_SUFFIXES for path in group)
    ]
    if len(pairs) > 1 and len(pairs) >= MIN_PAIRED_FRACTION * len(paths_by_name):
        raise UsageError(
            f"{len(pairs):,} images in {class_directory} have a second file that may be a mask: "
            f"{format_truncated_list(pairs, 3)}. Skip the masks with --exclude, "
            f"such as --exclude '*.png', "
            "or rename the files if they are all images."
        )
