"""Keep each label with its image when files are moved, swapped, edited or replaced."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

import msgspec
import numpy as np

from app.datasets.annotations.journal import AnnotationRecord, ImageIdentity, Journal, JournalEntry
from app.datasets.duplicates import THUMBNAIL_SIZE
from app.datasets.perceptual_hash import PerceptualHashIndex, compute_perceptual_hashes
from app.errors import ServiceError
from app.escaping import escape_table_path, unescape_path_cell
from app.images.decoding import read_image_header
from app.images.discovery import find_images, read_image
from app.images.geometry import DecodeOptions
from app.pipeline.bulk import HashingReader
from models.preprocessing import Preprocessing
from models.training_record import compute_content_hash
from models.type_aliases import PixelArray

THUMBNAIL_DECODE_OPTIONS = DecodeOptions(Preprocessing(size=THUMBNAIL_SIZE))


def identify_image(path: Path) -> ImageIdentity | None:
    """Return None if the file cannot be read. The hash is empty if it cannot be decoded."""
    try:
        file_stat = path.stat()
        content = read_image(path)
    except (OSError, ServiceError):
        return None
    thumbnail = _decode_thumbnail(content)
    perceptual_hash = (
        b"" if thumbnail is None else compute_perceptual_hashes(thumbnail[None]).tobytes()
    )
    return ImageIdentity(
        file_stat.st_size, file_stat.st_mtime_ns, compute_content_hash(content), perceptual_hash
    )


def detect_moved_images(journal: Journal, root: Path) -> JournalEntry:
    """Return the entry that points each record at the file that now has its image.

    A record whose image is missing is unchanged, unless another image now has its path. It then
    gets a nonexistent path, from which it is relocated if the image reappears.
    """
    hash_cache = HashingReader()
    entry = JournalEntry()
    paths = {
        record_id: root / unescape_path_cell(record.path)
        for record_id, record in journal.records.items()
    }
    stale_identities = {
        record_id: identity
        for record_id, identity in journal.identities.items()
        if record_id in paths and not _is_same_file(paths[record_id], identity, hash_cache)
    }
    if not stale_identities:
        return entry
    occupied_paths = {
        path for record_id, path in paths.items() if record_id not in stale_identities
    }
    sizes = {identity.size for identity in stale_identities.values()}
    candidates: dict[int | None, list[Path]] = {}
    for path in find_images(root):
        with suppress(OSError):
            if path not in occupied_paths and path.stat().st_size in sizes:
                candidates.setdefault(hash_cache.hash_file(path), []).append(path)
    new_paths = {
        record_id: candidates[identity.content_hash].pop(0)
        for record_id, identity in stale_identities.items()
        if candidates.get(identity.content_hash)
    }
    occupied_paths |= {*new_paths.values()}
    record_paths = {*paths.values()}

    def is_path_used(name: str) -> bool:
        return Path(name) in occupied_paths or Path(name) in record_paths or os.path.lexists(name)

    for record_id, identity in stale_identities.items():
        path = paths[record_id]
        if record_id not in new_paths and path not in occupied_paths and not os.path.exists(path):
            continue
        if record_id not in new_paths and (
            path in occupied_paths or not _is_edited_copy(path, identity)
        ):
            new_paths[record_id] = Path(make_replaced_path(str(path), is_path_used))
            occupied_paths.add(new_paths[record_id])
        elif new_identity := identify_image(new_paths.get(record_id, path)):
            entry.identities[record_id] = new_identity
    entry.changes = _rename_records(journal.records, new_paths, root)
    return entry


def _rename_records(
    records: Mapping[str, AnnotationRecord], new_paths: Mapping[str, Path], root: Path
) -> dict[str, AnnotationRecord | None]:
    return {
        record_id: msgspec.structs.replace(
            records[record_id], path=escape_table_path(path.relative_to(root))
        )
        for record_id, path in new_paths.items()
    }


def _is_same_file(path: Path, identity: ImageIdentity, hash_cache: HashingReader) -> bool:
    try:
        file_stat = path.stat()
    except OSError:
        return False
    if file_stat.st_size != identity.size:
        return False
    return (
        file_stat.st_mtime_ns == identity.mtime_ns
        or hash_cache.hash_file(path) == identity.content_hash
    )


def _is_edited_copy(path: Path, identity: ImageIdentity) -> bool:
    """Return whether the file matches `identity` up to re-encoding, resizing or `np.rot90`."""
    try:
        thumbnail = _decode_thumbnail(read_image(path))
    except ServiceError:
        thumbnail = None
    if thumbnail is None or not identity.perceptual_hash:
        # There is no evidence that it is another image.
        return True
    index = PerceptualHashIndex(np.frombuffer(identity.perceptual_hash, np.uint8)[None])
    return any(index.contains(np.rot90(thumbnail, rotation_count)) for rotation_count in range(4))


def _decode_thumbnail(content: bytes) -> PixelArray | None:
    with suppress(ServiceError):
        return read_image_header(content, THUMBNAIL_DECODE_OPTIONS).decode_crop().pixels
    return None


def make_replaced_path(path: str, is_path_used: Callable[[str], bool]) -> str:
    """Return an unused path for a record whose `path` now belongs to another image."""
    while is_path_used(path):
        stem, suffix = os.path.splitext(path)
        path = f"{stem} (replaced){suffix}"
    return path
