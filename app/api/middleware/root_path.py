"""Serves the routes under `--root-path`, independently of the ASGI server."""

from collections.abc import Iterable
from urllib.parse import urlsplit

from fastapi import Request
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from app.api.error_responses import get_route_path


class RootPathMiddleware:
    """Accepts a path with the prefix, or without it as probes and most proxies send it."""

    def __init__(self, app: ASGIApp, prefix: str, route_paths: Iterable[str]) -> None:
        self._app = app
        self._prefix = prefix
        # With a prefix such as /v2, a path that starts with it may be an unprefixed route.
        self._is_ambiguous = any(f"{path}/".startswith(f"{prefix}/") for path in route_paths)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        path = get_route_path(Request(scope))
        if self._is_ambiguous or not f"{path}/".startswith(f"{self._prefix}/"):
            path = self._prefix + path
        scope.update(root_path=self._prefix, path=path)

        async def send_with_relative_redirect(message: Message) -> None:
            # Only the client knows the scheme, host and port at which it reached the proxy.
            if message.get("status") == 307:
                headers = MutableHeaders(scope=message)
                location = urlsplit(headers["location"])
                headers["location"] = location._replace(scheme="", netloc="").geturl()
            await send(message)

        await self._app(scope, receive, send_with_relative_redirect)
