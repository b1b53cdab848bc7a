"""Parses JSON bodies with base64 images in bounded memory, and large ones off the event loop.

The schema is validated during parsing, so no objects are allocated for values outside it.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pybase64

from app.errors import BadRequestError, ServiceError, UnprocessableContentError
from models.errors import get_first_line

# Parsing this many bytes blocks the event loop for about a millisecond.
MAX_INLINE_JSON_BYTES = 2**18
DATA_URL_MARKER = ";base64,"
BYTE_ORDER_MARK = b"\xef\xbb\xbf"
# One thread: more would only contend with the event loop for the GIL.
_large_body_executor = ThreadPoolExecutor(1, "json")


async def read_json[T](body: bytes, parse_body: Callable[[bytes], T]) -> T:
    """Return `parse_body(body)`, run in a thread if `body` exceeds `MAX_INLINE_JSON_BYTES`."""

    def parse_or_return_error() -> T | ServiceError:
        try:
            return parse_body(body)
        except ServiceError as error:
            return error.clear_traceback()

    if len(body) <= MAX_INLINE_JSON_BYTES:
        return parse_body(body)
    loop = asyncio.get_running_loop()
    outcome = await loop.run_in_executor(_large_body_executor, parse_or_return_error)
    if isinstance(outcome, ServiceError):
        raise outcome.copy()
    return outcome


def decode_json[T](body: bytes | msgspec.Raw, schema: type[T], hint: str) -> T:
    """Decode `body` as `schema`. If it is invalid, raise an error that ends with `hint`."""
    text = memoryview(body)
    if text[: len(BYTE_ORDER_MARK)] == BYTE_ORDER_MARK:
        text = text[len(BYTE_ORDER_MARK) :]
    try:
        return msgspec.json.decode(text, type=schema)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        detail = f"The JSON is invalid ({get_first_line(error)}); {hint}."
        raise UnprocessableContentError("bad_query", detail) from None


def decode_base64(text: str, field_name: str) -> bytes:
    """Decode standard or URL-safe base64, or a data URL. Padding and line breaks are optional."""
    marker_index = text.find(DATA_URL_MARKER, 0, 256)
    if marker_index >= 0:
        text = text[marker_index + len(DATA_URL_MARKER) :]
    altchars = b"-_" if "-" in text or "_" in text else None
    try:
        return pybase64.b64decode(text, altchars, padded="=" in text, ignorechars=b" \t\r\n")
    except ValueError:
        detail = f"{field_name} is not valid base64. URLs are never fetched; send the image data."
        raise BadRequestError("no_image", detail) from None
