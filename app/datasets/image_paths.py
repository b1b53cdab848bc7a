"""Map the paths in a table to image files. One rule applies to every row.

A rule is the number of leading directories to drop from each path, or `SEARCH_RULE`.
"""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

from app.errors import UsageError
from app.escaping import unescape_path_cell
from app.images.discovery import find_images, is_excluded
from app.images.format_detection import IMAGE_SUFFIXES

PathParts = tuple[str, ...]
# The files that a cell matches, keyed by rule.
MatchesByRule = dict[int, list[Path]]

EXACT_RULE = 0
# The cell matches the trailing components of a path in a subdirectory.
SEARCH_RULE = -1
# A spreadsheet drops a number's leading zeros, and a data frame may append `.0`.
NUMBER_PATTERN = re.compile(r"0*(\d+)(?:\.0+)?")
# Label Studio prefixes the name of each upload with eight hexadecimal digits.
UPLOAD_PATH_PATTERN = re.compile(r"(?:.*/)?upload/(?:\d+/)?([0-9a-f]{8}-([^/]+))")
URL_PATTERN = re.compile(r".*\?d=(.+)|https?://([^?#]+).*")


class ImageIndex:
    """The images under `root`. The directory is walked only if a literal path does not exist."""

    def __init__(self, root: Path, exclude: Sequence[str] = (), is_explicit: bool = False) -> None:
        """`is_explicit` means that the user passed `root` as --images."""
        self.root = root
        self.exclude = exclude
        self._is_explicit = is_explicit

    def match_cell(self, cell: str) -> MatchesByRule:
        """Return the files that `cell` matches under each rule, the most literal rule first."""
        is_literal = is_image_name(cell) or "\\x" in cell
        if is_literal:
            path = self.root / unescape_path_cell(cell)
            if os.path.isfile(path):
                return {EXACT_RULE: [path]}
        by_full_path, by_path_suffix = self._index
        for parts in _get_lookup_keys(cell):
            matches = {EXACT_RULE: by_full_path.get(parts), SEARCH_RULE: by_path_suffix.get(parts)}
            matches |= {count: by_full_path.get(parts[count:]) for count in range(1, len(parts))}
            if any(matches.values()):
                return {
                    rule: self._prefer_included_paths(paths)
                    for rule, paths in matches.items()
                    if paths
                }
        return {}

    def resolve_cells(self, cells: Collection[str], table_path: Path) -> dict[str, list[Path]]:
        """Return the files that each cell matches under the rule chosen by majority vote."""
        matches = {cell: self.match_cell(cell) for cell in cells}
        rule = self._choose_rule(matches, table_path)
        resolved = {cell: matches[cell].get(rule, []) for cell in cells}
        return _drop_outlier_matches(resolved) if rule == SEARCH_RULE else resolved

    def _choose_rule(self, matches: dict[str, MatchesByRule], table_path: Path) -> int:
        best_rules = {cell: next(iter(rules)) for cell, rules in matches.items() if rules}
        votes = Counter(best_rules.values())
        if not votes or (votes[EXACT_RULE] and self._is_explicit):
            return EXACT_RULE
        rule = max(votes, key=lambda rule: (votes[rule], rule == EXACT_RULE))
        if rule == SEARCH_RULE and votes[EXACT_RULE]:
            examples = {rule: cell for cell, rule in best_rules.items()}
            other_path = matches[examples[SEARCH_RULE]][SEARCH_RULE][0]
            raise UsageError(
                f"In {table_path}, {examples[EXACT_RULE]!r} is relative to {self.root}, but "
                f"{examples[SEARCH_RULE]!r} matches only {other_path}; pass the base directory "
                "of the paths as --images."
            )
        return rule

    def _prefer_included_paths(self, paths: list[Path]) -> list[Path]:
        included_paths = [path for path in paths if not is_excluded(path, self.root, self.exclude)]
        return included_paths or paths[:1]

    @cached_property
    def _index(self) -> tuple[dict[PathParts, list[Path]], dict[PathParts, list[Path]]]:
        """The images keyed by relative path, and by each proper suffix of its components."""
        by_full_path = defaultdict[PathParts, list[Path]](list)
        by_path_suffix = defaultdict[PathParts, list[Path]](list)
        for path in find_images(self.root):
            name = str(path.relative_to(self.root))
            stem_parts = _split_path(name.removesuffix(path.suffix))
            keys = {_split_path(name), stem_parts}
            if match := NUMBER_PATTERN.fullmatch(path.stem):
                keys.add((*stem_parts[:-1], f"/{match[1]}"))
            for parts in keys:
                by_full_path[parts].append(path)
                for start in range(1, len(parts)):
                    by_path_suffix[parts[start:]].append(path)
        return by_full_path, by_path_suffix


def is_image_name(cell: str) -> bool:
    return os.path.splitext(cell)[1].lower() in IMAGE_SUFFIXES


def _get_lookup_keys(cell: str) -> list[PathParts]:
    """Return the index keys to try for `cell`, the most literal first."""
    names = [cell]
    if match := URL_PATTERN.fullmatch(cell):
        names.append(unquote(match[1] or match[2]))
    if match := UPLOAD_PATH_PATTERN.fullmatch(unquote(cell)):
        # Label Studio's uploaded copy, and then the original file.
        names += match.groups()
    keys = [_split_path(name) for name in names]
    if match := NUMBER_PATTERN.fullmatch(cell):
        # No file name contains a slash, so this key cannot collide with one.
        keys.append((f"/{match[1]}",))
    return keys


def _drop_outlier_matches(resolved: dict[str, list[Path]]) -> dict[str, list[Path]]:
    """If one directory has the table's images, ignore single files of the same name elsewhere."""
    counts = Counter(paths[0].parent for paths in resolved.values() if len(paths) == 1)
    main_directories = [directory for directory, count in counts.items() if count > 1]
    has_directories = any(len(_get_lookup_keys(cell)[-1]) > 1 for cell in resolved)
    if has_directories or len(main_directories) != 1 or len(counts) > counts[main_directories[0]]:
        return resolved
    return {
        cell: [] if len(paths) == 1 and paths[0].parent not in main_directories else paths
        for cell, paths in resolved.items()
    }


def _split_path(name: str) -> PathParts:
    """Split a path as Windows does, case-insensitively and at either kind of slash."""
    parts = re.split(r"[/\\]", unicodedata.normalize("NFC", name).casefold())
    return tuple(part for part in parts if part not in ("", "."))
