"""Builds responses from chunks. A large one is streamed, and counts as pending until it is sent."""

import asyncio
from collections.abc import Mapping, Sequence

import msgspec
from fastapi import Response
from starlette.types import Receive, Scope, Send

from app.pipeline.results import Result
from app.serving.admission import MAX_SMALL_RESPONSE_BYTES
from app.serving.service import Service

# The header for each boolean field of `Result`, in wire formats whose body cannot hold it.
DECISION_HEADERS = {"accepted": "X-Mixserve-Accepted", "familiar": "X-Mixserve-Familiar"}
# Stands for pre-encoded JSON in a message. JSON escapes NUL, so no string can produce this byte.
JSON_PLACEHOLDER = msgspec.Raw(b"\0")


def build_response(
    chunks: Sequence[bytes],
    media_type: str = "application/json",
    headers: Mapping[str, str] | None = None,
) -> Response:
    """Build a response whose body is the concatenation of `chunks`."""
    body_size = sum(map(len, chunks))
    if body_size <= MAX_SMALL_RESPONSE_BYTES:
        return Response(b"".join(chunks), 200, headers, media_type)
    return _StreamedResponse(chunks, body_size, media_type, headers or {})


def build_decision_headers(result: Result) -> dict[str, str]:
    values = {header: getattr(result, field) for field, header in DECISION_HEADERS.items()}
    return {header: str(value).lower() for header, value in values.items() if value is not None}


def encode_json_chunks(message: object, fragments: Sequence[bytes]) -> list[bytes]:
    """Encode `message` as JSON chunks, with `fragments` substituted for its placeholders in order.

    The fragments are not copied. Encoding them as `msgspec.Raw` values would hold the GIL for a
    copy of the whole body, and use twice the memory that admission control reserved.
    """
    prefix, *separators = msgspec.json.encode(message).split(JSON_PLACEHOLDER)
    chunks = [prefix]
    for fragment, separator in zip(fragments, separators, strict=True):
        chunks += (fragment, separator)
    return chunks


class _StreamedResponse(Response):
    def __init__(
        self, chunks: Sequence[bytes], body_size: int, media_type: str, headers: Mapping[str, str]
    ) -> None:
        super().__init__(None, 200, {**headers, "content-length": str(body_size)}, media_type)
        self._chunks = chunks
        self._body_size = body_size

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service: Service = scope["app"].state.service
        abort_connection = scope.get("mixserve.drop")
        with service.admission.track_response(
            scope["mixserve.model"], self._body_size, abort_connection
        ):
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            for chunk in self._chunks:
                for offset in range(0, len(chunk), MAX_SMALL_RESPONSE_BYTES):
                    body = chunk[offset : offset + MAX_SMALL_RESPONSE_BYTES]
                    # Backpressure: `send` blocks until the client has read the previous chunk.
                    await send({"type": "http.response.body", "body": body, "more_body": True})
                    # A fast client never blocks `send`, and would monopolize the event loop.
                    await asyncio.sleep(0)
            await send({"type": "http.response.body"})
