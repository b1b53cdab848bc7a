"""Serves the API reference from bundled files, so that it requires no external host."""

from importlib.resources import files

from fastapi import APIRouter, Response
from fastapi.openapi.docs import get_swagger_ui_html

SWAGGER_UI_ASSETS = {
    "/docs/swagger-ui-bundle.js": "text/javascript",
    "/docs/swagger-ui.css": "text/css",
}
router = APIRouter(include_in_schema=False)


@router.api_route("/docs", methods=["GET", "HEAD"])
async def get_api_reference() -> Response:
    # Relative URLs resolve correctly under any --root-path.
    return get_swagger_ui_html(
        title="mixserve API reference",
        openapi_url="openapi.json",
        swagger_js_url="docs/swagger-ui-bundle.js",
        swagger_css_url="docs/swagger-ui.css",
        swagger_favicon_url="data:,",
        swagger_ui_parameters={"validatorUrl": None},
    )


def _add_asset_route(path: str, media_type: str) -> None:
    content = (files("fastapi_swagger.resources") / path.removeprefix("/docs/")).read_bytes()

    @router.api_route(path, methods=["GET", "HEAD"])
    async def get_asset() -> Response:
        return Response(content, headers={"Cache-Control": "max-age=3600"}, media_type=media_type)


for asset_path, asset_media_type in SWAGGER_UI_ASSETS.items():
    _add_asset_route(asset_path, asset_media_type)
