"""`ModelError`, and helpers that translate library exceptions into one-line messages."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import ValidationError

# Native libraries share no exception type for allocation failures. This matches the messages of
# libc, C++, torch, ONNX Runtime, protobuf, the dynamic loader and Python's `threading`.
OUT_OF_MEMORY_PATTERN = re.compile(
    r"(can't|cannot|failed to|unable to) allocate|out of memory|not enough memory|bad.alloc"
    r"|alloc failed|failed to map segment|can't start new thread|pthread_create failed",
    re.IGNORECASE,
)
OPEN_CLIP_MESSAGE = (
    "the OpenCLIP format is not supported; use a CLIP or SigLIP checkpoint in the "
    "transformers format, such as google/siglip2-base-patch16-224."
)
OUT_OF_MEMORY_MESSAGE = (
    "there is not enough memory for the model; free memory or raise the memory limit."
)


class ModelError(Exception):
    """A model cannot be built, loaded or run. The message states the cause and a hint."""


def get_first_line(error: BaseException) -> str:
    """Return the first line of an exception's message, truncated for use in another message."""
    lines = str(error).strip().splitlines()
    return lines[0][:200].rstrip(".") if lines else type(error).__name__


def is_out_of_memory(error: BaseException | None) -> bool:
    """Return whether `error`, or any exception in its chain, is an allocation failure."""
    while error:
        # Match the class name, to include torch's `OutOfMemoryError` without importing torch.
        if type(error).__name__.endswith("MemoryError") or OUT_OF_MEMORY_PATTERN.search(str(error)):
            return True
        error = error.__cause__ or error.__context__
    return False


@contextmanager
def translate_load_errors(spec: str) -> Iterator[None]:
    """Translate any exception in the block into a `ModelError` that names the model `spec`."""
    try:
        yield
    except Exception as error:  # libraries raise arbitrary exception types on malformed files
        raise ModelError(f"Cannot load model {spec}: {_describe_error(error)}") from error


def _describe_error(error: Exception) -> str:
    if is_out_of_memory(error):
        return OUT_OF_MEMORY_MESSAGE
    if isinstance(error, ModelError):
        return str(error)
    if isinstance(error, ValidationError):
        details = error.errors()[0]
        return f"{details['loc'][0]} is invalid ({details['msg']}); correct the configuration."
    return (
        f"the checkpoint format is not recognized ({type(error).__name__}: "
        f"{get_first_line(error)}); export the model to ONNX, or report this error."
    )
