"""A size-bounded LRU disk cache for expensive results. A cache failure is never fatal.

Each file name consists of the hash of the key and the checksum of the content, so corruption is
detected on read.
"""

import hashlib
import logging
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from app.atomic_files import atomic_write

logger = logging.getLogger("mixserve")
MAX_CACHE_BYTES = 2 * 2**30
# The path of the cache file, or the content itself if it could not be stored.
CacheEntry = Path | bytes
# A cache file, or the temporary file that a killed writer left.
CACHE_FILE_PATTERN = re.compile(
    r"\.?[0-9a-f]{32}-[0-9a-f]{64}\.(onnx|json|safetensors)(\.[0-9a-f]{32})?"
)


def get_or_build_entry(
    cache_directory: Path, key: str, build: Callable[[], bytes], suffix: str
) -> CacheEntry:
    """Return the entry for `key`. On a cache miss, call `build` and store its result."""
    for path in find_entries(cache_directory, key, suffix):
        touch_entry(path)
        return path
    return store_entry(cache_directory, key, build(), suffix)


def read_entry(entry: CacheEntry) -> bytes:
    return entry.read_bytes() if isinstance(entry, Path) else entry


def find_entries(cache_directory: Path, key: str, suffix: str) -> Iterator[Path]:
    """Yield each file stored under `key` whose checksum matches, and delete the corrupt ones."""
    try:
        for path in sorted(cache_directory.glob(f"{_hash_key(key)}-*.{suffix}")):
            with path.open("rb") as stream:
                checksum = hashlib.file_digest(stream, "sha256").hexdigest()
            if path.stem.endswith(checksum):
                yield path
            else:
                path.unlink(missing_ok=True)
    except OSError as error:
        logger.warning("Cannot read the cache directory %s: %s", cache_directory, error.strerror)


def store_entry(cache_directory: Path, key: str, content: bytes, suffix: str) -> CacheEntry:
    """Store `content` under `key` and return its path, or `content` itself if the write fails."""
    checksum = hashlib.sha256(content).hexdigest()
    path = cache_directory / f"{_hash_key(key)}-{checksum}.{suffix}"
    try:
        # The cache contains copies of weights and image thumbnails, which may be private.
        cache_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        _evict_entries(cache_directory, MAX_CACHE_BYTES - len(content))
        with atomic_write(path) as output:
            output.write(content)
    except OSError as error:
        logger.info(
            "Cannot write to the cache directory %s, so each run recomputes this result: %s",
            cache_directory,
            error.strerror,
        )
        return content
    return path


def read_source_files(*directories: Path) -> list[bytes]:
    """Return the content of each Python file under `directories`.

    As part of a cache key, it prevents one release from using the results of another.
    """
    return [
        path.read_bytes() for directory in directories for path in sorted(directory.rglob("*.py"))
    ]


def touch_entry(path: Path) -> None:
    """Mark `path` as most recently used, so that it is evicted last."""
    with suppress(OSError):
        path.touch()


def _hash_key(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()[:32]


def _evict_entries(cache_directory: Path, max_bytes: int) -> None:
    """Delete the least recently used files until the total size is at most `max_bytes`."""
    # Another process may be evicting concurrently.
    with suppress(FileNotFoundError):
        file_stats = {
            path: path.stat()
            for path in cache_directory.iterdir()
            if CACHE_FILE_PATTERN.fullmatch(path.name)
        }
        total_bytes = 0
        for path in sorted(file_stats, key=lambda path: -file_stats[path].st_mtime_ns):
            total_bytes += file_stats[path].st_size
            if total_bytes > max_bytes:
                path.unlink(missing_ok=True)
