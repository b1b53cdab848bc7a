"""The labelling page's HTTP application, which requires a URL token and a local Host header."""

import secrets
from collections.abc import Awaitable, Callable
from pathlib import Path

from fastapi import APIRouter, FastAPI, HTTPException, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse, RedirectResponse
from pydantic import BaseModel, PositiveInt

from app.api.page import SECURITY_HEADERS, build_static_router, list_static_files
from app.errors import ServiceError, UsageError
from app.evaluation.report.page import encode_thumbnail
from app.images.decoding import read_image_header
from app.images.discovery import read_image
from app.images.geometry import DecodeOptions
from app.labelling.annotation import ImageLabels
from app.labelling.views import JsonObject, LabellingViews
from models.preprocessing import Preprocessing

THUMBNAIL_SIDE = 384
PRIVACY_HEADERS = {"Referrer-Policy": "no-referrer", "Cache-Control": "no-store"}


class LabelUpdate(BaseModel):
    id: int
    # The labels that the page displayed. The update is a conflict if they have changed since.
    expected_labels: ImageLabels
    # Null skips the image, and [] means that no class applies.
    labels: ImageLabels


class ClassUpdate(BaseModel):
    name: str
    # The class to rename. If null, a class is added.
    old_name: str | None = None


class LabelledQuery(BaseModel):
    # One class; [] for the images of no class; or null for the skipped images.
    labels: ImageLabels
    limit: PositiveInt


class TokenAuthMiddleware:
    """Rejects a request unless it has a local Host header and its path starts with the token."""

    def __init__(self, port: int) -> None:
        self._allowed_hosts = (f"127.0.0.1:{port}", f"localhost:{port}")
        self.prefix = f"/{secrets.token_urlsafe(18)}"
        self._single_use_prefix = f"/{secrets.token_urlsafe(18)}"
        self.url = f"http://{self._allowed_hosts[0]}{self.prefix}/"
        # Other users can read the browser's command line, so it receives a single-use URL.
        self.single_use_url = f"http://{self._allowed_hosts[0]}{self._single_use_prefix}"

    async def __call__(
        self, request: Request, call_next: Callable[[Request], Awaitable[Response]]
    ) -> Response:
        first_segment = b"/" + request.scope["raw_path"].removeprefix(b"/").partition(b"/")[0]
        response: Response = PlainTextResponse("Open the URL that mixserve label printed.", 404)
        if request.headers.get("host") in self._allowed_hosts:
            if secrets.compare_digest(first_segment, self.prefix.encode()):
                response = await call_next(request)
            elif secrets.compare_digest(first_segment, self._single_use_prefix.encode()):
                response = RedirectResponse(self.url)
                self._single_use_prefix = ""
        for name, value in (SECURITY_HEADERS | PRIVACY_HEADERS).items():
            response.headers.setdefault(name, value)
        return response


def build_app(
    views: LabellingViews, auth_middleware: TokenAuthMiddleware, white_level: int | None
) -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.middleware("http")(auth_middleware)
    static_files = list_static_files(Path(__file__).with_name("static"))
    app.include_router(build_static_router(static_files), prefix=auth_middleware.prefix)
    app.include_router(_build_router(views, white_level), prefix=auth_middleware.prefix)

    @app.exception_handler(UsageError)
    @app.exception_handler(ServiceError)
    @app.exception_handler(OSError)
    def handle_error(_: Request, error: Exception) -> Response:
        return JSONResponse({"detail": str(error)}, 409)

    return app


def _build_router(views: LabellingViews, white_level: int | None) -> APIRouter:
    router = APIRouter()
    pool = views.pool
    store = views.store
    thumbnail_options = DecodeOptions(Preprocessing(size=THUMBNAIL_SIDE, white_level=white_level))

    def validate_index(index: int) -> None:
        if not 0 <= index < len(pool.paths):
            raise HTTPException(404, f"The image id must be from 0 to {len(pool.paths) - 1}.")

    @router.get("/status")
    def get_status() -> JsonObject:
        return views.get_status()

    @router.get("/round")
    def get_next_round() -> JsonObject:
        return {"images": views.get_next_round(), "status": views.get_status()}

    @router.get("/images/{index}.jpg")
    def get_thumbnail(index: int) -> Response:
        validate_index(index)
        header = read_image_header(read_image(pool.paths[index]), thumbnail_options)
        jpeg = encode_thumbnail(header.decode_crop())
        return Response(
            jpeg, headers={"Cache-Control": "private, max-age=600"}, media_type="image/jpeg"
        )

    @router.get("/images/{index}")
    def get_image_details(index: int) -> JsonObject:
        validate_index(index)
        return views.get_image_details(index)

    @router.post("/labels")
    def update_labels(updates: list[LabelUpdate]) -> JsonObject:
        updates_by_path = {}
        for update in updates:
            validate_index(update.id)
            path = pool.paths[update.id]
            is_validation = bool(pool.is_validation[update.id])
            updates_by_path[path] = update.expected_labels, update.labels, is_validation
        conflicts = store.update_labels(updates_by_path)
        return {"conflict_count": len(conflicts), "status": views.get_status()}

    @router.post("/classes")
    def add_or_rename_class(body: ClassUpdate) -> JsonObject:
        if body.old_name is None:
            store.add_class(body.name)
        else:
            store.rename_class(body.old_name, body.name)
        return {"status": views.get_status()}

    @router.post("/classes/delete")
    def delete_class(body: ClassUpdate) -> JsonObject:
        store.delete_class(body.name)
        return {"status": views.get_status()}

    @router.post("/labelled")
    def list_labelled_images(query: LabelledQuery) -> JsonObject:
        images, match_count = views.list_labelled_images(query.labels, query.limit)
        return {"images": images, "match_count": match_count, "status": views.get_status()}

    @router.post("/undo")
    def undo_last_step() -> JsonObject:
        description, paths = store.undo_last_step()
        images = views.serialize_images(pool.get_indices(paths))
        return {"description": description, "images": images, "status": views.get_status()}

    return router
