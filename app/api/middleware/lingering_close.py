"""Lingering close: delivers an early error response to a client that is still uploading.

Closing a socket with unread data sends a TCP reset, which discards the response before a client
that reads only after sending can receive it. The response is therefore sent immediately, and the
rest of the request body is drained before the connection closes.
"""

import asyncio
from contextlib import suppress

from starlette.types import ASGIApp, Message, Receive, Scope, Send

IDLE_TIMEOUT_SECONDS = 5
DRAIN_TIMEOUT_SECONDS = 60


class LingeringCloseMiddleware:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope.get("headers", ()))
        has_unread_body = (
            headers.get(b"content-length", b"0") != b"0" or b"transfer-encoding" in headers
        )
        is_timed_out = False

        async def receive_and_track_body() -> Message:
            nonlocal has_unread_body
            message = await receive()
            has_unread_body = message.get("more_body", False)
            return message

        async def send_and_drain_body(message: Message) -> None:
            nonlocal is_timed_out
            if has_unread_body and message["type"] == "http.response.start":
                is_timed_out = message["status"] == 408
                message["headers"] = [*message["headers"], (b"connection", b"close")]
            elif has_unread_body and not is_timed_out and not message.get("more_body"):
                await send({**message, "more_body": True})
                await _drain_body(receive)
                message = {"type": "http.response.body"}
            await send(message)

        await self._app(scope, receive_and_track_body, send_and_drain_body)


async def _drain_body(receive: Receive) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(DRAIN_TIMEOUT_SECONDS):
            while (await asyncio.wait_for(receive(), IDLE_TIMEOUT_SECONDS)).get("more_body"):
                pass
