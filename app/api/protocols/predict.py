"""The native wire format: `/predict` and `/predict/batch`."""

from typing import Any

import msgspec
from fastapi import APIRouter, Request, Response
from fastapi.routing import APIRoute

from app.api import schemas
from app.api.inference_request import receive_request
from app.api.schemas import BatchFailure, BatchResult, BatchResults, Error
from app.api.streaming import JSON_PLACEHOLDER, build_response, encode_json_chunks
from app.api.uploads.json_bodies import decode_base64, decode_json, read_json
from app.api.uploads.options import MAX_OPTION_BYTES, RequestOptions, parse_class_list, read_options
from app.api.uploads.request_body import MAX_BATCH_FILES
from app.errors import ServiceError
from app.pipeline.results import Result, Schema

PATH_PATTERN = ".*"


class PassthroughRoute(APIRoute):
    """Calls the endpoint directly, without FastAPI's request parsing or response serialization."""

    def get_route_handler(self) -> Any:
        return self.endpoint


router = APIRouter(
    tags=["Predict"], responses=schemas.describe_errors(Error), route_class=PassthroughRoute
)
FILES_SCHEMA = {
    "type": "array",
    "items": schemas.BINARY_SCHEMA,
    "minItems": 1,
    "maxItems": MAX_BATCH_FILES,
}


class JsonRequest(msgspec.Struct, forbid_unknown_fields=True):
    """The JSON body of `/predict`. `image` is base64 or a data URL; no URL is fetched."""

    image: str
    top_k: int | None = None
    # Raw, so that an oversized list is rejected before it is allocated.
    include: msgspec.Raw = msgspec.Raw(b"[]")
    classes: msgspec.Raw = msgspec.Raw(b"[]")
    prompt: str | None = None


JSON_SCHEMA = {
    "type": "object",
    "required": ["image"],
    "properties": {"image": {"type": "string"}, **RequestOptions.model_json_schema()["properties"]},
}
JSON_BODY = {
    "application/json": {"schema": JSON_SCHEMA, "example": {"image": schemas.EXAMPLE_IMAGE}}
}


@router.post(
    "/predict",
    operation_id="predict_predict_post",
    response_model=Result,
    openapi_extra=schemas.describe_operation(
        schemas.describe_form_body("file") | schemas.RAW_BODY | JSON_BODY, has_options=True
    ),
)
async def predict_image(request: Request) -> Response:
    """Classify one image, sent as a multipart file, as the raw body, or as base64 in JSON."""
    async with receive_request(request) as context:
        upload = context.upload
        json_options: list[tuple[str, str]] = []
        if upload.is_json():
            image, json_options = await read_json(upload.images[0].data, _parse_json_body)
        else:
            image = upload.get_single_image()
        options = read_options(request, upload.fields, json_options=json_options)
        body, _ = await context.classify_image(image, options, _encode_json)
        return build_response([body])


@router.post(
    "/predict/batch",
    operation_id="predict_batch_predict_batch_post",
    response_model=BatchResults,
    openapi_extra=schemas.describe_operation(
        schemas.describe_form_body("files", FILES_SCHEMA), has_options=True
    ),
)
async def predict_batch(request: Request) -> Response:
    """Classify up to 64 images. An image that fails gets an `error`, and the others succeed."""
    async with receive_request(request) as context:
        upload = context.upload
        options = read_options(request, upload.fields)
        filenames = [part.filename or "" for part in upload.get_image_parts()]

        def encode_result(index: int, result: Result, _: object) -> bytes:
            return _encode_json(BatchResult(filename=filenames[index], **dict(result)))

        images = [part.data for part in upload.get_image_parts()]
        outcomes = await context.classify_images(images, options, encode_result)
        context.classifier.check_health()
    model = context.classifier.metadata
    encoded_results = []
    for filename, outcome in zip(filenames, outcomes, strict=True):
        if isinstance(outcome, ServiceError):
            context.service.metrics.rejections(model.name, outcome.code).inc()
            failure = BatchFailure(filename=filename, error=Error.model_validate(outcome))
            encoded_results.append(_encode_json(failure))
        else:
            encoded_results.append(outcome)
    message = {
        "model": model.name,
        "model_version": model.version,
        "results": [JSON_PLACEHOLDER] * len(encoded_results),
    }
    return build_response(encode_json_chunks(message, encoded_results))


def build_error_body(status: int, code: str, detail: str) -> Error:
    return Error(detail=detail, code=code)


def _encode_json(message: Schema) -> bytes:
    return message.model_dump_json(exclude_none=True).encode()


def _parse_json_body(body: bytes) -> tuple[bytes, list[tuple[str, str]]]:
    """Return the image in a JSON body, and its options as query-style (name, value) pairs."""
    hint = 'send {"image": "<base64-encoded file>"}, optionally with top_k and include'
    message = decode_json(body, JsonRequest, hint)
    include_json = bytes(memoryview(message.include)[:MAX_OPTION_BYTES])
    include: list[str] | str | None = decode_json(
        include_json,
        list[str] | str | None,  # type: ignore[arg-type]
        hint,
    )
    include_items = [include] if isinstance(include, str) else include or []
    options = [("include", item) for item in include_items]
    if message.top_k is not None:
        options.append(("top_k", str(message.top_k)))
    if message.prompt is not None:
        options.append(("prompt", message.prompt))
    classes = parse_class_list(message.classes)
    if classes:
        options.append(("classes", msgspec.json.encode(classes).decode()))
    return decode_base64(message.image, "image"), options
