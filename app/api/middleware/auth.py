"""Requires the API key on every path except those in `PUBLIC_PATHS`."""

import hashlib
import hmac

from fastapi import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from app.api.dependencies import get_service
from app.api.docs import SWAGGER_UI_ASSETS
from app.api.error_responses import build_error_response, get_route_path
from app.api.page import STATIC_FILES
from app.api.protocols.open_inference import PROBE_PATHS
from app.errors import UnauthorizedError

PUBLIC_PATHS = {
    "/health",
    "/ping",
    "/docs",
    "/openapi.json",
    *PROBE_PATHS,
    *STATIC_FILES,
    *SWAGGER_UI_ASSETS,
}


class ApiKeyMiddleware:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or self._is_authorized(Request(scope)):
            await self._app(scope, receive, send)
            return
        detail = "The API key is missing or invalid. Send it as `Authorization: Bearer KEY`."
        response = await build_error_response(
            Request(scope), UnauthorizedError("unauthorized", detail)
        )
        await response(scope, receive, send)

    def _is_authorized(self, request: Request) -> bool:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        digest = hashlib.sha256(token.strip().encode("latin-1")).digest()
        matches = [hmac.compare_digest(digest, key) for key in get_service(request).key_digests]
        has_valid_key = any(matches) and scheme.lower() == "bearer"
        # A public path with a trailing slash only returns a redirect.
        return has_valid_key or (get_route_path(request).rstrip("/") or "/") in PUBLIC_PATHS
