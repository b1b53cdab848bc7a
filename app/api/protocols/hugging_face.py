"""Hugging Face's wire format for image classification, with fixed classes or zero-shot."""

from typing import Annotated

import msgspec
from fastapi import APIRouter, Request, Response

from app.api import schemas
from app.api.inference_request import receive_request
from app.api.streaming import build_decision_headers, build_response
from app.api.uploads.json_bodies import decode_base64, decode_json, read_json
from app.api.uploads.options import parse_class_list, read_options, validate_options
from app.pipeline.results import PredictionOptions, Result, Schema
from models.preprocessing import Activation


class HfParameters(msgspec.Struct, forbid_unknown_fields=True):
    top_k: Annotated[int, msgspec.Meta(ge=1)] | None = None
    function_to_apply: Activation | None = None
    # Raw, so that an oversized list is rejected before it is allocated.
    candidate_labels: msgspec.Raw = msgspec.field(default_factory=lambda: msgspec.Raw(b"[]"))
    hypothesis_template: str | None = None


class HfRequest(msgspec.Struct):
    inputs: str
    parameters: HfParameters | None = None


class HfScore(Schema):
    label: str
    score: float


class HfError(Schema):
    error: str


PATH_PATTERN = "/hf"
router = APIRouter(tags=["Other clients"], responses=schemas.describe_errors(HfError))
PARAMETERS_SCHEMA = msgspec.json.schema(HfParameters)["$defs"]["HfParameters"]
PARAMETERS_SCHEMA["properties"]["candidate_labels"] = {"type": "array", "items": {"type": "string"}}
JSON_SCHEMA = {
    "type": "object",
    "required": ["inputs"],
    "properties": {"inputs": {"type": "string"}, "parameters": PARAMETERS_SCHEMA},
}
JSON_CONTENT = {"schema": JSON_SCHEMA, "example": {"inputs": schemas.EXAMPLE_IMAGE}}


@router.post(
    "/hf",
    operation_id="classify_hf_post",
    response_model=list[HfScore],
    openapi_extra=schemas.describe_operation(schemas.RAW_BODY | {"application/json": JSON_CONTENT}),
)
async def predict_hugging_face(request: Request) -> Response:
    """Classify one image for `huggingface_hub.InferenceClient(model=URL)`.

    Supports `image_classification` and `zero_shot_image_classification`.
    """
    async with receive_request(request) as context:
        upload = context.upload
        read_options(request, upload.fields, allowed_names=())
        if upload.is_json():
            image, parameters = await read_json(upload.images[0].data, _parse_json_body)
        else:
            image = upload.get_single_image()
            parameters = HfParameters()
        classes = parse_class_list(parameters.candidate_labels)
        # By default, a zero-shot response has a score for every class.
        top_k = parameters.top_k or len(classes) or PredictionOptions().top_k
        options = validate_options(
            {"top_k": top_k, "classes": classes, "prompt": parameters.hypothesis_template}
        )
        body, result = await context.classify_image(
            image, options, _encode_scores, parameters.function_to_apply
        )
        return build_response([body], headers=build_decision_headers(result))


def build_error_body(status: int, code: str, detail: str) -> HfError:
    return HfError(error=detail)


def _encode_scores(result: Result) -> bytes:
    scores = [
        {"label": prediction.label, "score": prediction.probability}
        for prediction in result.predictions
    ]
    return msgspec.json.encode(scores)


def _parse_json_body(body: bytes) -> tuple[bytes, HfParameters]:
    message = decode_json(
        body, HfRequest, "set inputs to a base64-encoded image file, not to pixel values"
    )
    return decode_base64(message.inputs, "inputs"), message.parameters or HfParameters()
