"""Assigns a request ID, records request metrics and writes the access log."""

import random
import re
import time
from functools import partial
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from app.serving.service import Service
from app.telemetry.logs import flush_log, log_access

REQUEST_ID_PATTERN = re.compile(rb"[\w.:-]{1,64}")
ACCESS_LOG_FORMAT = (
    "%(client)s %(method)s %(path)s %(status)d %(milliseconds).1f ms id=%(request_id)s"
)


async def _flush_log_and_send(send: Send, message: Message) -> None:
    # After shutdown, uvicorn re-raises SIGTERM, which terminates the process without cleanup.
    if message["type"].startswith("lifespan.shutdown"):
        flush_log()
    await send(message)


class AccessLogMiddleware:
    def __init__(self, app: ASGIApp, access_log: bool) -> None:
        self._app = app
        self._access_log = access_log

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, partial(_flush_log_and_send, send))
            return
        start_time = time.monotonic()
        request_id = dict(scope["headers"]).get(b"x-request-id", b"")
        if not REQUEST_ID_PATTERN.fullmatch(request_id):
            request_id = b"%016x" % random.getrandbits(64)
        scope["mixserve.request_id"] = request_id.decode()
        status = 500

        async def send_with_request_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", request_id)]
            await send(message)

        try:
            await self._app(scope, receive, send_with_request_id)
        finally:
            self._record_request(scope, status, time.monotonic() - start_time, request_id.decode())

    def _record_request(self, scope: Scope, status: int, seconds: float, request_id: str) -> None:
        # Use the route template, never the request path, to bound label cardinality.
        route = getattr(scope.get("route"), "path_format", "other")
        service: Service = scope["app"].state.service
        model = scope.get("mixserve.model", "")
        service.metrics.requests(model, route, status).inc()
        service.metrics.request_seconds(model, route).observe(seconds)
        if self._access_log:
            # Omit the query string and the headers, which may contain secrets.
            fields = {
                "client": quote((scope.get("client") or "-")[0], safe=":"),
                "method": scope["method"],
                "path": quote(scope["path"][:200]),
                "status": status,
                "milliseconds": round(1000 * seconds, 2),
                "request_id": request_id,
            }
            log_access(ACCESS_LOG_FORMAT, fields)
