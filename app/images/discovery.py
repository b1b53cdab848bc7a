"""Discovery and reading of image files on disk."""

import errno
import os
from collections.abc import Iterator, Sequence
from io import BytesIO
from itertools import takewhile
from pathlib import Path

from app.errors import BadRequestError, ContentTooLargeError, ServiceUnavailableError
from app.images.errors import create_out_of_memory_error
from app.images.format_detection import IMAGE_SUFFIXES, has_image_signature
from app.images.formats.base import SIGNATURE_BYTES

# Metadata that file managers and archivers create. Hidden files are ignored too.
IGNORED_NAMES = {"thumbs.db", "desktop.ini", "__macosx", "@eadir"}
# Fits the largest image that the decoder accepts, as uncompressed 16-bit RGBA.
MAX_FILE_BYTES = 2**30
# These errors are not caused by the file, so a resumed run retries it.
TRANSIENT_ERRNOS = (
    errno.EIO,
    errno.EMFILE,
    errno.ENFILE,
    errno.ENOMEM,
    errno.ESTALE,
    errno.ETIMEDOUT,
)
READ_CHUNK_BYTES = 2**18
# Identifies the review directory of `predict --sort-into`, which is not a class.
REVIEW_MARKER_NAME = ".mixserve-review"


def find_images(path: Path, _ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yield the images under `path` recursively, and unreadable paths for the caller to report."""
    try:
        names = _list_visible_names(path)
    except OSError:
        yield path
        return
    resolved_path = path.resolve()
    if resolved_path in _ancestors:
        return
    for name in names:
        child = path / name
        if child.is_dir():
            yield from find_images(child, _ancestors | {resolved_path})
        elif _is_image_candidate(child):
            yield child


def is_excluded(path: Path, root: Path, patterns: Sequence[str]) -> bool:
    """Return whether a glob matches the end of `path`, or of a directory between it and `root`."""
    if not patterns:
        return False
    candidates = [path, *takewhile(lambda parent: parent != root, path.parents)]
    if not path.is_relative_to(root) or path == root:
        candidates = [path]
    return any(
        candidate.absolute().match(pattern, case_sensitive=False)
        for candidate in candidates
        for pattern in patterns
    )


def find_included_images(root: Path, exclude: Sequence[str]) -> Iterator[Path]:
    return (path for path in find_images(root) if not is_excluded(path, root, exclude))


def list_subdirectories(directory: Path) -> list[Path]:
    children = (directory / name for name in _list_visible_names(directory))
    return [child for child in children if child.is_dir()]


def list_top_level_images(directory: Path) -> list[Path]:
    """Return the images directly in `directory`, without recursing."""
    children = (directory / name for name in _list_visible_names(directory))
    return [child for child in children if _is_image_candidate(child)]


def is_empty_directory(directory: Path) -> bool:
    return not _list_visible_names(directory)


def read_image(path: Path) -> bytes:
    try:
        return _read_file(path)
    except MemoryError as error:
        raise create_out_of_memory_error() from error
    except OSError as error:
        detail = f"The file cannot be read: {error.strerror}."
        error_class = (
            ServiceUnavailableError if error.errno in TRANSIENT_ERRNOS else BadRequestError
        )
        raise error_class("unreadable_file", detail) from error


def _read_file(path: Path) -> bytes:
    """Read an entire image, but only the first chunk of any other file: enough to reject it."""
    # A blocking open would hang on a FIFO that has no writer.
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
        os.set_blocking(file.fileno(), True)
        chunk = file.read(READ_CHUNK_BYTES)
        if not chunk and path.is_fifo():
            raise BadRequestError("unreadable_file", "The pipe is empty; start its writer first.")
        if not has_image_signature(chunk):
            return chunk
        # A pipe reports no size, so the limit also applies to the bytes read.
        reported_size = os.fstat(file.fileno()).st_size
        content = BytesIO()
        while max(reported_size, content.tell()) <= MAX_FILE_BYTES:
            if not chunk:
                return content.getvalue()
            content.write(chunk)
            chunk = file.read(READ_CHUNK_BYTES)
    raise ContentTooLargeError(
        "file_too_large",
        f"The file has at least {max(reported_size, content.tell()):,} bytes, which exceeds the "
        f"limit of {MAX_FILE_BYTES // 2**30} GiB; compress or downscale it.",
    )


def _list_visible_names(directory: Path) -> list[str]:
    names = os.listdir(directory)
    return sorted(name for name in names if name[0] != "." and name.lower() not in IGNORED_NAMES)


def _is_image_candidate(path: Path) -> bool:
    """Return whether `path` may be an image, based on its suffix or file signature.

    A pipe or device is never a candidate, since reading it may not terminate.
    """
    if not path.is_file():
        return path.suffix.lower() in IMAGE_SUFFIXES and not path.exists()
    if path.suffix.lower() in IMAGE_SUFFIXES:
        return True
    try:
        with path.open("rb") as stream:
            return has_image_signature(stream.read(SIGNATURE_BYTES))
    except OSError:
        return True
