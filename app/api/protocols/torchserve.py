"""TorchServe's image-classifier wire format."""

import msgspec
from fastapi import APIRouter, Request, Response

from app.api import schemas
from app.api.inference_request import get_live_classifier, receive_request
from app.api.streaming import build_decision_headers, build_response
from app.api.uploads.options import read_options
from app.pipeline.results import Result, Schema


class TorchServeError(Schema):
    code: int
    type: str
    message: str


class Ping(Schema):
    status: str


PATH_PATTERN = "/ping|/predictions/.*"
router = APIRouter(tags=["Other clients"])
EXCEPTION_TYPES = {
    401: "InvalidKeyException",
    404: "ResourceNotFoundException",
    405: "MethodNotAllowedException",
    429: "ServiceUnavailableException",
    500: "InternalServerException",
    503: "ServiceUnavailableException",
}


def build_error_body(status: int, code: str, detail: str) -> TorchServeError:
    exception_type = EXCEPTION_TYPES.get(status, "BadRequestException")
    return TorchServeError(code=status, type=exception_type, message=detail)


async def predict_torchserve(request: Request, name: str) -> Response:
    """Return the top 5 classes as `{label: probability}`. A single model matches any `name`."""
    async with receive_request(request, name.partition("/")[0]) as context:
        options = read_options(request, context.upload.fields, allowed_names=())
        image = context.upload.get_single_image()
        body, result = await context.classify_image(image, options, _encode_probabilities)
        return build_response([body], headers=build_decision_headers(result))


def _encode_probabilities(result: Result) -> bytes:
    probabilities: dict[str, float] = {}
    for prediction in result.predictions:
        label = prediction.label
        # Labels are not always unique: ImageNet has two classes named "crane".
        if label in probabilities:
            label = f"{label} ({prediction.index})"
        probabilities[label] = prediction.probability
    return msgspec.json.encode(probabilities)


for method in ("POST", "PUT"):
    # The `path` convertor also matches TorchServe's optional version suffix: `name/1.0`.
    router.add_api_route(
        "/predictions/{name:path}",
        predict_torchserve,
        methods=[method],
        operation_id=f"predictions_predictions__name__{method.lower()}",
        response_model=dict[str, float],
        responses=schemas.describe_errors(TorchServeError),
        openapi_extra=schemas.describe_operation(
            schemas.describe_form_body("data") | schemas.RAW_BODY
        ),
    )


@router.get(
    "/ping", operation_id="ping_ping_get", responses=schemas.describe_errors(TorchServeError, 503)
)
async def get_ping_status(request: Request) -> Ping:
    """Return 200 if any model is alive. Requires no API key."""
    get_live_classifier(request)
    return Ping(status="Healthy")
