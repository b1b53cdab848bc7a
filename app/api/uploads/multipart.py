"""Parses multipart bodies incrementally in memory. Nothing is spooled to disk."""

import logging
import re
from dataclasses import dataclass
from urllib.parse import unquote_to_bytes

from python_multipart import MultipartParser
from python_multipart.multipart import parse_options_header

from app.errors import BadRequestError, ContentTooLargeError
from app.images.format_detection import has_image_signature

MAX_PARTS = 256
# The total across all headers of a body. Parameters are parsed one by one, in Python.
MAX_PARAMETERS = 4096
# .NET sends a non-ASCII name in `filename*`, and a MIME encoded-word in `filename`.
EXTENDED_FILENAME = re.compile(rb";\s*filename\*=utf-8'[\w-]*'([^;\s]+)", re.IGNORECASE)
IMAGE_FIELD_NAMES = ("file", "files", "image", "data", "body")

# The library would log fragments of a malformed upload.
logging.getLogger("python_multipart").setLevel(logging.CRITICAL)


@dataclass(frozen=True, slots=True)
class FormPart:
    name: str
    filename: str | None
    data: bytes


def select_image_parts(parts: list[FormPart]) -> list[FormPart]:
    """Return the parts with a filename or an image signature, or else select by field name."""
    # Image headers contain a NUL byte, and text does not.
    detected_images = [
        part
        for part in parts
        if part.filename or (has_image_signature(part.data) and b"\0" in part.data[:64])
    ]
    return detected_images or [part for part in parts if part.name in IMAGE_FIELD_NAMES]


class FormReader:
    def __init__(self, content_type: str) -> None:
        self._parts: list[FormPart] = []
        self._chunks: list[memoryview] = []
        self._header_name = b""
        self._header_value = b""
        self._disposition = b""
        self._is_complete = False
        self._parameter_count = 0
        try:
            self._parser: MultipartParser | None = MultipartParser(
                self._parse_parameters(content_type.encode("latin-1"))[b"boundary"],
                {
                    "on_header_field": self._append_header_name,
                    "on_header_value": self._append_header_value,
                    "on_header_end": self._finish_header,
                    "on_part_data": self._append_part_data,
                    "on_part_end": self._finish_part,
                    "on_end": self._mark_complete,
                },
            )
        except (KeyError, ValueError) as error:
            reason = "has no valid boundary. Let your HTTP client set the Content-Type header"
            raise _build_multipart_error(reason) from error

    def write(self, chunk: bytes) -> None:
        try:
            if self._parser and not self._is_complete:
                self._parser.write(chunk)
        except ValueError as error:
            raise _build_multipart_error("is malformed. Let your HTTP client encode it") from error

    def finish_parsing(self) -> list[FormPart]:
        if not self._is_complete:
            raise _build_multipart_error("ends before its closing boundary. Send the complete body")
        return self._parts

    def close(self) -> None:
        """Release the parser, whose callbacks form a reference cycle that retains the upload."""
        self._parser = None

    def _parse_parameters(self, header: bytes) -> dict[bytes, bytes]:
        self._parameter_count += header.count(b";")
        if self._parameter_count > MAX_PARAMETERS:
            reason = f"exceeds the limit of {MAX_PARAMETERS:,} header parameters. Send fewer"
            raise _build_multipart_error(reason)
        return parse_options_header(header)[1]

    def _append_header_name(self, data: bytes, start: int, end: int) -> None:
        self._header_name += data[start:end]

    def _append_header_value(self, data: bytes, start: int, end: int) -> None:
        self._header_value += data[start:end]

    def _finish_header(self) -> None:
        if self._header_name.lower() == b"content-disposition":
            self._disposition = self._header_value
        self._header_name = b""
        self._header_value = b""

    def _append_part_data(self, data: bytes, start: int, end: int) -> None:
        self._chunks.append(memoryview(data)[start:end])

    def _finish_part(self) -> None:
        if len(self._parts) == MAX_PARTS:
            detail = f"The multipart body exceeds the limit of {MAX_PARTS} parts. Send fewer."
            raise ContentTooLargeError("too_many_files", detail)
        parameters = self._parse_parameters(self._disposition)
        if match := EXTENDED_FILENAME.search(self._disposition):
            parameters[b"filename"] = unquote_to_bytes(match[1])
        name = parameters.get(b"name", b"").decode(errors="replace")
        filename = parameters.get(b"filename", b"").decode(errors="replace")
        self._parts.append(FormPart(name, filename or None, b"".join(self._chunks)))
        self._chunks = []
        self._disposition = b""

    def _mark_complete(self) -> None:
        self._is_complete = True


def _build_multipart_error(reason: str) -> BadRequestError:
    return BadRequestError("broken_multipart", f"The multipart body {reason}.")
