"""Serves the static files of the web UI."""

from collections.abc import Awaitable, Callable
from pathlib import Path

from fastapi import APIRouter, Response

from app.images.format_detection import IMAGE_SUFFIXES

STATIC_DIRECTORY = Path(__file__).with_name("static")
PARTIALS_PATH = STATIC_DIRECTORY / "parts.html"
MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' blob: data:; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
}


def list_static_files(*extra_directories: Path) -> dict[str, Path]:
    """Map URL paths to static files. Files in `extra_directories` extend or override them."""
    return {
        f"/{file.name}".removesuffix("index.html"): file
        for directory in (STATIC_DIRECTORY, *extra_directories)
        for file in directory.iterdir()
        if file.suffix in MEDIA_TYPES and file != PARTIALS_PATH
    }


def build_static_router(files: dict[str, Path]) -> APIRouter:
    router = APIRouter(include_in_schema=False)
    for path, file in files.items():
        router.add_api_route(path, _build_endpoint(file), methods=["GET", "HEAD"])
    return router


def _build_endpoint(file: Path) -> Callable[[], Awaitable[Response]]:
    content = file.read_bytes().replace(b"{parts}", PARTIALS_PATH.read_bytes())
    # The page filters a directory's files by the same suffixes as the CLI commands.
    content = content.replace(b"{suffixes}", ",".join(sorted(IMAGE_SUFFIXES)).encode())
    headers = SECURITY_HEADERS | {"Cache-Control": "no-cache"}

    async def get_static_file() -> Response:
        return Response(content, headers=headers, media_type=MEDIA_TYPES[file.suffix])

    return get_static_file


STATIC_FILES = list_static_files()
router = build_static_router(STATIC_FILES)
