"""Response schemas specific to the HTTP API, and helpers for the OpenAPI document."""

import base64
from io import BytesIO
from typing import Any, Literal

from PIL import Image

from app.api.uploads.options import RequestOptions
from app.pipeline.results import Include, PatchShapes, Result, Schema
from models.preprocessing import Activation, Preprocessing


class Error(Schema):
    detail: str
    """A human-readable description of the cause, with a hint on how to fix it."""
    code: str
    """A stable, machine-readable error code."""


class BatchResult(Result):
    filename: str


class BatchFailure(Schema):
    filename: str
    error: Error


class BatchResults(Schema):
    model: str
    model_version: str
    results: list[BatchResult | BatchFailure]


class Health(Schema):
    status: Literal["ok", "degraded"]
    """`degraded` if at least one of multiple models has failed."""
    model: str
    device: str


class ModelEntry(Schema):
    name: str
    version: str
    architecture: str
    num_classes: int
    device: str
    alive: bool


class Models(Schema):
    models: list[ModelEntry]


class Layer(Schema):
    name: str
    output_shape: list[int]
    parameters: int
    multiply_adds: int


class Limits(Schema):
    max_body_bytes: int
    max_reply_bytes: int
    max_jpeg_pixels: int
    max_other_pixels: int
    max_batch_files: int
    max_classes: int
    max_class_length: int
    max_pending_requests: int
    max_pending_bytes: int
    upload_timeout_seconds: float
    max_batch: int


class ModelInfo(Schema):
    name: str
    version: str
    """The `model_version` of prediction responses."""
    architecture: str
    activation: Activation
    parameters: int
    num_classes: int
    labels: list[str]
    device: str
    precision: str
    backend: str
    fallback_reason: str | None
    """Why a GPU, or a faster backend or precision, was not selected at startup."""
    sha256: str
    """The SHA-256 hash of the weights file."""
    preprocessing: Preprocessing
    assumed: dict[str, str]
    """Values that the model's files do not declare, keyed by the overriding flag, if any."""
    patch_shapes: PatchShapes | None
    familiarity_threshold: float | None
    """Minimum `familiarity` for `familiar`; null without out-of-distribution (OOD) detection."""
    min_probability: float | None
    """The confidence threshold: minimum top probability for `accepted`; null if there is none."""
    takes_classes: bool
    """Whether every request must supply zero-shot `classes`. If so, `labels` is empty."""
    includes: list[Include]
    """The `include` values that this model supports."""
    layers: list[Layer]
    limits: Limits


def _encode_example_image() -> str:
    buffer = BytesIO()
    Image.new("RGB", (8, 8), "skyblue").save(buffer, "PNG")
    return base64.b64encode(buffer.getvalue()).decode()


# Lets "Try it out" in /docs send a valid image.
EXAMPLE_IMAGE = _encode_example_image()
BINARY_SCHEMA = {"type": "string", "format": "binary"}
RAW_BODY = {"application/octet-stream": {"schema": BINARY_SCHEMA}}
OPTION_PARAMETERS = [
    {"name": name, "in": "query", "description": schema["description"], "schema": schema}
    for name, schema in RequestOptions.model_json_schema()["properties"].items()
]
MODEL_PARAMETER = {
    "name": "model",
    "in": "query",
    "description": "A model name from /models. Defaults to the first model.",
    "schema": {"type": "string"},
}
MODEL_PARAMETER_EXTRA = {"parameters": [MODEL_PARAMETER]}
ERROR_DESCRIPTIONS = {
    400: "No image, a malformed multipart body, or multiple files where one is expected",
    401: "The API key is missing or invalid",
    404: "The model name is unknown",
    408: "The upload timed out",
    413: "A limit on body size, pixel count, file count or response size is exceeded",
    414: "The URL is too long",
    415: "The body is not an image in a supported format",
    422: "The image is corrupt, or an option is invalid",
    429: "The service is overloaded; see Retry-After",
    503: "The model failed or is unavailable",
}


def describe_errors(schema: type[Schema], *statuses: int) -> dict[int | str, dict[str, Any]]:
    """Describe the error `statuses` for OpenAPI; by default, all in `ERROR_DESCRIPTIONS`."""
    # A long URL is rejected before routing, so that error has the same schema on every route.
    return {
        status: {
            "model": Error if status == 414 else schema,
            "description": ERROR_DESCRIPTIONS[status],
        }
        for status in statuses or ERROR_DESCRIPTIONS
    }


def describe_form_body(field: str, schema: dict[str, Any] = BINARY_SCHEMA) -> dict[str, Any]:
    form = {"type": "object", "properties": {field: schema}, "required": [field]}
    return {"multipart/form-data": {"schema": form}}


def describe_operation(content: dict[str, Any], has_options: bool = False) -> dict[str, Any]:
    """Describe a route's body and parameters for OpenAPI, since FastAPI cannot infer them."""
    body = {"requestBody": {"required": True, "content": content}}
    return {**body, "parameters": [*(OPTION_PARAMETERS if has_options else []), MODEL_PARAMETER]}
