"""uvicorn's HTTP protocol, with limits on the memory and parsing work that a client can cause."""

import asyncio
import json
import socket
import struct
from contextlib import suppress
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import (
    STATUS_LINE,
    HttpToolsProtocol,
    RequestResponseCycle,
)

from app.transport.buffers import BufferLimiter
from app.transport.flow_control import ReadScheduler, ScheduledFlowControl

# Applies to the request line and headers, and separately to chunk sizes, extensions and trailers.
MAX_FRAMING_BYTES = 64 * 2**10
# The framing budget of a chunked body grows by one byte for this many payload bytes.
BODY_BYTES_PER_FRAMING_BYTE = 8
MAX_URL_BYTES = 16 * 2**10
MAX_HEADERS = 128
# Bytes fed to the parser per call. A parsed request takes 100 times its wire size in memory.
PARSE_SLICE_BYTES = 2048
# After this many body chunks, a connection yields the event loop to other connections.
MAX_CHUNKS_PER_ITERATION = 256
# Error responses, as (status, code, detail).
URL_TOO_LONG = (
    414,
    "url_too_long",
    f"The URL exceeds the limit of {MAX_URL_BYTES // 1024} KiB; shorten it.",
)
HEADERS_TOO_LARGE = (
    431,
    "headers_too_large",
    f"The headers exceed the limit of {MAX_FRAMING_BYTES // 1024} KiB or {MAX_HEADERS} lines; "
    "send fewer or shorter headers.",
)
FRAMING_TOO_LARGE = (
    413,
    "too_much_framing",
    f"The chunked encoding overhead exceeds the limit of {MAX_FRAMING_BYTES // 1024} KiB: the "
    "chunks are too small or the trailers too long. Send the body with a Content-Length.",
)


class BoundedProtocol(HttpToolsProtocol):
    """One HTTP connection, with the header timeout and buffer limits that uvicorn lacks."""

    flow: ScheduledFlowControl

    def __init__(
        self,
        *,
        timeout: float,
        read_scheduler: ReadScheduler,
        buffer_limiter: BufferLimiter,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._timeout = timeout
        self._read_scheduler = read_scheduler
        self._buffer_limiter = buffer_limiter
        # Data received after a pipelined request, or beyond this iteration's chunk limit.
        self._unparsed_data = b""
        self._remaining_body_bytes = 0
        self._chunk_count = 0
        self._active_cycle: RequestResponseCycle | None = None
        self._header_timer: asyncio.TimerHandle | None = None
        self._is_parsing_body = False
        self._framing_budget: float = MAX_FRAMING_BYTES
        # The header size of the latest request, which stays in memory until the next one starts.
        self._header_bytes = 0
        self.url = b""
        self.headers = []

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.flow = ScheduledFlowControl(
            transport, self._read_scheduler, lambda: bool(self.pipeline or self._unparsed_data)
        )
        self._header_timer = self.loop.call_later(self.timeout_keep_alive, transport.close)

    def data_received(self, data: bytes | memoryview) -> None:
        data = self._unparsed_data + data if self._unparsed_data else bytes(data)
        start = 0
        self._chunk_count = 0
        while start < len(data) and not self.pipeline and not self.transport.is_closing():
            if self._chunk_count >= MAX_CHUNKS_PER_ITERATION:
                self.flow.pause_reading()
                self.loop.call_soon(self._read_scheduler.schedule_read, self._resume_parsing)
                break
            end = start + (self._remaining_body_bytes or PARSE_SLICE_BYTES)
            self._parse_slice(data[start:end])
            start = end
        self._unparsed_data = data[start:]
        self._report_buffer_usage()

    def _resume_parsing(self) -> None:
        if self._unparsed_data and not self.pipeline:
            self.data_received(b"")
        self.flow.resume_reading()

    def _report_buffer_usage(self) -> None:
        if self in self.connections:
            unsent_bytes = self.transport.get_write_buffer_size()
            buffered_bytes = self._header_bytes + len(self._unparsed_data) + unsent_bytes
            self._buffer_limiter.record_usage(self, buffered_bytes)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._report_buffer_usage()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._report_buffer_usage()

    def _parse_slice(self, data: bytes) -> None:
        if not self._is_parsing_body:
            if self._framing_budget == MAX_FRAMING_BYTES:
                self._cancel_header_timer()
                self._header_timer = self.loop.call_later(self._timeout, self.transport.close)
                self._header_bytes = 0
            self._header_bytes += len(data)
        # Charge the whole slice as framing. `on_body` credits the payload bytes back.
        self._framing_budget = min(self._framing_budget, MAX_FRAMING_BYTES) - len(data)
        self._unset_keepalive_if_required()
        self._feed_parser(data)
        if self._framing_budget < 0:
            self._reject_request(
                *(FRAMING_TOO_LARGE if self._is_parsing_body else HEADERS_TOO_LARGE)
            )

    def _reject_request(self, status: int, code: str, detail: str) -> None:
        """Send an error response and close the connection.

        The response is omitted if the client would attribute it to another request.
        """
        cycle = self._active_cycle
        if self._is_parsing_body:
            can_respond = cycle is self.cycle and not self.cycle.response_started
        else:
            can_respond = not cycle or cycle.response_complete
        if can_respond and not self.transport.is_closing():
            body = json.dumps({"detail": detail, "code": code}).encode()
            headers = b"content-type: application/json\r\nconnection: close\r\ncontent-length: %d"
            self.transport.write(STATUS_LINE[status] + headers % len(body) + b"\r\n\r\n" + body)
        self.transport.close()

    def _feed_parser(self, data: bytes) -> None:
        while data:
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserError:
                self._reject_request(400, "bad_request", "The request is not valid HTTP.")
                return
            except httptools.HttpParserUpgrade as upgrade:
                if not self._should_upgrade():
                    self._reject_request(400, "bad_request", "CONNECT is not supported.")
                    return
                data = self._serialize_head_without_upgrade() + data[upgrade.args[0] :]
                self.parser = httptools.HttpRequestParser(self)
                self.parser.set_dangerous_leniencies(lenient_data_after_close=True)

    def _should_upgrade(self) -> bool:
        """Make uvicorn skip an upgrade request, which `_feed_parser` replays as plain HTTP."""
        return self.parser.get_method() != b"CONNECT"

    def _serialize_head_without_upgrade(self) -> bytes:
        """Return the request head without `Upgrade`, which makes the parser skip the body."""
        version = self.parser.get_http_version().encode()
        lines = [b"%s %s HTTP/%s" % (self.parser.get_method(), self.url, version)]
        lines += [b"%s: %s" % header for header in self.headers if header[0] != b"upgrade"]
        return b"\r\n".join([*lines, b"", b""])

    def on_url(self, url: bytes) -> None:
        super().on_url(url)
        if len(self.url) > MAX_URL_BYTES:
            self._reject_request(*URL_TOO_LONG)

    def on_header(self, name: bytes, value: bytes) -> None:
        # Ignore trailers: as headers, they would bypass a reverse proxy's header checks.
        if not self._is_parsing_body:
            super().on_header(name, value)
            if len(self.headers) > MAX_HEADERS:
                self._reject_request(*HEADERS_TOO_LARGE)

    def on_headers_complete(self) -> None:
        if self.transport.is_closing():
            raise httptools.HttpParserError("The request was rejected.")
        self._cancel_header_timer()
        self._is_parsing_body = True
        self._framing_budget = MAX_FRAMING_BYTES
        self._remaining_body_bytes = int(dict(self.headers).get(b"content-length", 0))
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._remaining_body_bytes = max(0, self._remaining_body_bytes - len(body))
        self._framing_budget += len(body) + len(body) / BODY_BYTES_PER_FRAMING_BYTE
        self._chunk_count += 1
        # Concatenating to empty bytes is zero-copy, whereas uvicorn's bytearray would copy twice.
        self.cycle.body = self.cycle.body or b""  # type: ignore[assignment]
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._is_parsing_body = False
        self._framing_budget = MAX_FRAMING_BYTES
        self._remaining_body_bytes = 0
        super().on_message_complete()

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._active_cycle = cycle
        cycle.scope["mixserve.drop"] = self.reset_connection  # type: ignore[typeddict-unknown-key]
        super()._start_asgi_task(cycle, app)

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._resume_parsing()
        self._report_buffer_usage()

    def reset_if_slow_reader(self) -> None:
        if self.flow.is_client_too_slow(self._timeout):
            self.reset_connection()

    def reset_connection(self) -> None:
        """Close with a TCP reset, so that the kernel also discards its unsent bytes."""
        with suppress(OSError):
            client_socket = self.transport.get_extra_info("socket")
            client_socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_header_timer()
        # uvicorn notifies only the latest request, which with pipelining is not the active one.
        if self._active_cycle and not self._active_cycle.response_complete:
            self._active_cycle.disconnected = True
            self._active_cycle.message_event.set()
        self._active_cycle = None
        self._unparsed_data = b""
        self.pipeline.clear()
        self._unset_keepalive_if_required()
        super().connection_lost(exc)
        self._buffer_limiter.record_usage(self, 0)
        # This object is in a reference cycle, so it would retain the request until the next GC.
        self.cycle = self.scope = self.headers = self.url = None  # type: ignore[assignment]

    def _cancel_header_timer(self) -> None:
        if self._header_timer:
            self._header_timer.cancel()
