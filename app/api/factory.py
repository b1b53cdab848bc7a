"""Builds the FastAPI application."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version

from fastapi import FastAPI
from fastapi.middleware.cors import CORSMiddleware
from starlette.exceptions import HTTPException
from starlette.middleware.errors import ServerErrorMiddleware

from app.api import docs, page, status
from app.api.error_responses import build_error_response
from app.api.middleware.access_log import AccessLogMiddleware
from app.api.middleware.auth import PUBLIC_PATHS, ApiKeyMiddleware
from app.api.middleware.lingering_close import LingeringCloseMiddleware
from app.api.middleware.root_path import RootPathMiddleware
from app.api.protocols.registry import PROTOCOLS
from app.api.protocols.tensors import JSON_LENGTH_HEADER
from app.api.streaming import DECISION_HEADERS
from app.errors import ServiceError
from app.serving.service import Service
from app.settings import Settings
from app.telemetry import tracing

logger = logging.getLogger("mixserve")


def create_app(settings: Settings, service: Service | None = None) -> FastAPI:
    """Build the application. If `service` is None, the models are loaded at startup."""

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        app.state.service = service or Service(settings)
        with tracing.flush_spans_on_exit(), app.state.service:
            if not service:
                logger.info("Serving %s", app.state.service.describe_models())
            yield

    app = FastAPI(
        title="mixserve",
        summary="Image classification with the model that you already have.",
        version=version("mixserve"),
        lifespan=lifespan,
        docs_url=None,
        telemetry=tracing.configure_tracing(),
        redoc_url=None,
        exception_handlers=dict.fromkeys((ServiceError, HTTPException), build_error_response),
    )
    for module in (*PROTOCOLS, status, page, docs):
        app.include_router(module.router)
    # Middleware is added from innermost to outermost.
    if settings.api_key or settings.api_key_file:
        app.add_middleware(ApiKeyMiddleware)
        _add_security_scheme(app)
    # FastAPI's instance is outermost, so its responses would lack X-Request-ID and CORS headers.
    app.add_middleware(ServerErrorMiddleware, handler=build_error_response)
    if settings.cors_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.cors_origins,
            allow_methods=["GET", "POST", "PUT"],
            allow_headers=["Authorization", "Content-Type", "X-Request-ID", JSON_LENGTH_HEADER],
            expose_headers=[
                "X-Request-ID",
                "Retry-After",
                JSON_LENGTH_HEADER,
                *DECISION_HEADERS.values(),
            ],
        )
    app.add_middleware(AccessLogMiddleware, access_log=settings.access_log)
    if prefix := settings.root_path.rstrip("/"):
        paths = {*app.openapi()["paths"], *PUBLIC_PATHS}
        app.add_middleware(RootPathMiddleware, prefix=prefix, route_paths=paths)
    app.add_middleware(LingeringCloseMiddleware)
    return app


def _add_security_scheme(app: FastAPI) -> None:
    """Declare Bearer authentication in the OpenAPI document, for the Authorize button in /docs."""
    document = app.openapi()
    document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    for path in document["paths"].keys() - PUBLIC_PATHS:
        for operation in document["paths"][path].values():
            operation["security"] = [{"key": []}]
