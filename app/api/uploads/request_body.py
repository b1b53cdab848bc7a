"""Reads a request body within the size limits, and splits it into images and form fields."""

import asyncio
import re
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass

from fastapi import Request

from app.api.uploads.multipart import FormPart, FormReader, select_image_parts
from app.errors import (
    BadRequestError,
    ClientDisconnectedError,
    ContentTooLargeError,
    RequestTimeoutError,
    UnsupportedMediaTypeError,
)
from app.serving.admission import AdmissionController, Reservation
from app.settings import MIB

MAX_BATCH_FILES = 64
# Smaller chunks are coalesced, because every stored chunk has about 200 bytes of overhead.
MIN_CHUNK_BYTES = 4096
COMPRESSION_SIGNATURES = (b"\x1f\x8b", b"\x28\xb5\x2f\xfd")
JSON_START_PATTERN = re.compile(rb"(\xef\xbb\xbf)?\s{0,64}[{[]\s{0,64}[-\d\"{}[\]]")


@dataclass(frozen=True, slots=True)
class Upload:
    images: list[FormPart]
    fields: list[FormPart]

    def is_json(self) -> bool:
        return not self.images[0].name and bool(JSON_START_PATTERN.match(self.images[0].data))

    def get_image_parts(self) -> list[FormPart]:
        """Return the image parts. Reject a JSON body."""
        if self.is_json():
            raise UnsupportedMediaTypeError(
                "unsupported_body",
                "This route does not accept JSON. Send the image data as the body or as a "
                "multipart file, or send base64 to /predict.",
            )
        return self.images

    def get_single_image(self) -> bytes:
        if len(self.get_image_parts()) > 1:
            detail = (
                f"This route accepts one image, but the request has {len(self.images)}. "
                "Send multiple images to /predict/batch."
            )
            raise BadRequestError("several_files", detail)
        return self.images[0].data


def check_batch_size(image_count: int) -> None:
    if image_count > MAX_BATCH_FILES:
        detail = (
            f"The batch has {image_count} files, which exceeds the limit of {MAX_BATCH_FILES}. "
            "Split it into multiple requests."
        )
        raise ContentTooLargeError("too_many_files", detail)


async def read_upload(
    request: Request, admission: AdmissionController, reservation: Reservation, max_body_bytes: int
) -> Upload:
    headers = dict(request.scope["headers"])
    if headers.get(b"content-encoding", b"").strip().lower() not in (b"", b"identity"):
        raise _build_compressed_body_error()
    content_type = headers.get(b"content-type", b"").decode("latin-1")
    if content_type.lower().startswith("multipart/"):
        with closing(FormReader(content_type)) as reader:
            await _stream_body(request, admission, reservation, max_body_bytes, reader.write)
            parts = reader.finish_parsing()
        upload = Upload(select_image_parts(parts), [part for part in parts if not part.filename])
    else:
        chunks: list[bytes] = []
        await _stream_body(request, admission, reservation, max_body_bytes, chunks.append)
        upload = Upload(
            [FormPart("", None, b"".join(chunks))] if reservation.byte_count else [], []
        )
    if not upload.images:
        detail = "The request contains no image. Send one as the body or as the form field `file`."
        raise BadRequestError("no_image", detail)
    if not upload.images[0].name and upload.images[0].data.startswith(COMPRESSION_SIGNATURES):
        raise _build_compressed_body_error()
    return upload


async def _stream_body(
    request: Request,
    admission: AdmissionController,
    reservation: Reservation,
    max_body_bytes: int,
    write_chunk: Callable[[bytes], None],
) -> None:
    def check_body_size(body_bytes: int) -> None:
        if body_bytes > max_body_bytes:
            raise ContentTooLargeError(
                "body_too_large",
                f"The request body has at least {body_bytes:,} bytes, which exceeds the limit of "
                f"{max_body_bytes // MIB} MiB (--max-body-mib). Send a smaller image.",
            )

    content_length = int(request.headers.get("content-length", 0))
    check_body_size(content_length)
    admission.check_capacity(reservation, content_length)
    received_bytes = 0
    buffer = b""
    try:
        async with asyncio.timeout(admission.upload_timeout) as reservation.timeout:
            while True:
                message = await request.receive()
                if message["type"] == "http.disconnect":
                    raise ClientDisconnectedError
                if not reservation.timeout:
                    raise TimeoutError
                chunk = message.get("body", b"")
                received_bytes += len(chunk)
                check_body_size(received_bytes)
                admission.add_bytes(reservation, len(chunk))
                buffer += chunk
                if not message.get("more_body"):
                    write_chunk(buffer)
                    return
                if len(buffer) >= MIN_CHUNK_BYTES:
                    write_chunk(buffer)
                    buffer = b""
    except TimeoutError:
        detail = (
            f"The upload stalled after {received_bytes:,} bytes and timed out "
            "(see --upload-timeout). Retry the request."
        )
        raise RequestTimeoutError("upload_stalled", detail) from None
    finally:
        reservation.timeout = None


def _build_compressed_body_error() -> UnsupportedMediaTypeError:
    return UnsupportedMediaTypeError(
        "unsupported_body",
        "The request body is compressed (gzip or another Content-Encoding), which is not "
        "supported. Send the image file without compression.",
    )
