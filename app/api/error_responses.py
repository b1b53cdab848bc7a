"""Converts exceptions to error responses in the wire format of the requested route."""

import re
from collections.abc import Mapping

from fastapi import Request, Response
from starlette.exceptions import HTTPException

from app.api.dependencies import get_service
from app.api.protocols.registry import PROTOCOLS
from app.errors import ServiceError
from models.errors import is_out_of_memory

HEADERS_BY_STATUS = {401: {"WWW-Authenticate": "Bearer"}}
ROUTING_ERRORS = {
    404: ("not_found", "No route matches the request path. See /docs for the routes."),
    405: ("method_not_allowed", "This route does not support the method. See the Allow header."),
}


def get_route_path(request: Request) -> str:
    """Return the request path without the `root_path` prefix, as the router matches it."""
    return str(request.scope["path"]).removeprefix(request.scope.get("root_path", "")) or "/"


async def build_error_response(request: Request, error: Exception) -> Response:
    headers: Mapping[str, str] | None = None
    if isinstance(error, ServiceError):
        status = error.status
        code = error.code
        detail = error.detail
        headers = (
            {"Retry-After": str(error.retry_after)}
            if error.retry_after
            else HEADERS_BY_STATUS.get(status)
        )
    elif isinstance(error, HTTPException):
        status = error.status_code
        headers = error.headers
        code, detail = ROUTING_ERRORS.get(status, ("bad_request", error.detail))
    else:
        if is_out_of_memory(error):
            status = 503
            code = "out_of_memory"
            detail = "The service ran out of memory. Retry the request."
        else:
            status = 500
            code = "internal_error"
            detail = "An internal error occurred. See the server log for the cause."
        # The server logs the error, and then closes the connection.
        headers = {"Connection": "close"}
    get_service(request).metrics.rejections(request.scope.get("mixserve.model", ""), code).inc()
    path = get_route_path(request)
    protocol = next(
        module for module in reversed(PROTOCOLS) if re.fullmatch(module.PATH_PATTERN, path, re.S)
    )
    body = protocol.build_error_body(status, code, detail)
    return Response(body.model_dump_json(), status, headers, "application/json")
