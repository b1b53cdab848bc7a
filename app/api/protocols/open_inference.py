"""The Open Inference Protocol over REST, for Triton and KServe clients."""

from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response
from starlette.convertors import PathConvertor, register_url_convertor

from app.api import schemas
from app.api.inference_request import get_classifier, get_live_classifier, receive_request
from app.api.protocols import tensors
from app.api.uploads.json_bodies import read_json
from app.api.uploads.options import RequestOptions, read_options
from app.api.uploads.request_body import MAX_BATCH_FILES
from app.errors import NotFoundError, ServiceError, UnsupportedMediaTypeError
from app.pipeline.classifier import Classifier
from app.pipeline.results import Schema


class InferenceError(Schema):
    error: str


class ServerMetadata(Schema):
    name: str
    version: str
    extensions: list[str]


class TensorMetadata(Schema):
    name: str
    datatype: str
    shape: list[int]


class ModelMetadata(Schema):
    name: str
    versions: list[str]
    platform: str
    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata]


class TensorConfig(Schema):
    name: str
    data_type: str
    dims: list[int]


class ModelConfig(Schema):
    name: str
    platform: str
    backend: str
    max_batch_size: int
    """Always 0, because `dims` includes the batch dimension."""
    input: list[TensorConfig]
    output: list[TensorConfig]


class OutputTensor(TensorMetadata):
    data: list[float] | list[str] | list[bool]


class Inference(Schema):
    model_name: str
    model_version: str
    id: str | None = None
    outputs: list[OutputTensor]


class Live(Schema):
    live: bool = True


class Ready(Schema):
    ready: bool = True


class ModelReady(Ready):
    name: str


def _describe_object(*required: str, **properties: object) -> dict[str, Any]:
    return {"type": "object", "required": required, "properties": properties}


def _describe_array(items: object, max_items: int) -> dict[str, Any]:
    return {"type": "array", "items": items, "minItems": 1, "maxItems": max_items}


INPUT_SCHEMA = _describe_object(
    *("name", "datatype", "shape", "data"),
    name={"const": "image"},
    datatype={"const": "BYTES"},
    shape=_describe_array({"type": "integer", "minimum": 1, "maximum": MAX_BATCH_FILES}, 2),
    data=_describe_array(
        {"type": "string", "description": "A base64-encoded image file."}, MAX_BATCH_FILES
    ),
)
OUTPUTS_SCHEMA = _describe_array(
    _describe_object("name", name={"enum": list(tensors.DATATYPES)}), len(tensors.DATATYPES)
)
MESSAGE_SCHEMA = _describe_object(
    "inputs", id={"type": "string"}, inputs=_describe_array(INPUT_SCHEMA, 1), outputs=OUTPUTS_SCHEMA
)
EXAMPLE_INPUT = {
    "name": "image",
    "datatype": "BYTES",
    "shape": [1],
    "data": [schemas.EXAMPLE_IMAGE],
}
REQUEST_CONTENT = {
    "application/json": {"schema": MESSAGE_SCHEMA, "example": {"inputs": [EXAMPLE_INPUT]}}
}
REQUEST_BODY = {"required": True, "content": REQUEST_CONTENT}
PROBE_PATHS = ("/v2/health/live", "/v2/health/ready")
# Clients of other servers send this version by default. It is an alias for the served version.
CURRENT_VERSION = "1"
PATH_PARAMETERS = {
    "name": {
        "description": "A model name from /models. A single model matches any name.",
        "example": "model",
    },
    "version": {
        "description": "A model_version, or 1 for the current version.",
        "example": CURRENT_VERSION,
    },
}
PATH_PATTERN = "/v2(/.*)?"
router = APIRouter(tags=["Open Inference Protocol"])
describe_errors = partial(schemas.describe_errors, InferenceError)


@router.get("/v2", operation_id="server_metadata_v2_get", responses=describe_errors(401))
async def get_server_metadata(request: Request) -> ServerMetadata:
    extensions = ["binary_tensor_data", "model_configuration"]
    return ServerMetadata(
        name=request.app.title, version=request.app.version, extensions=extensions
    )


@router.get(PROBE_PATHS[0], operation_id="live_v2_health_live_get", responses=describe_errors(503))
async def check_liveness(request: Request) -> Live:
    """Return 200 if any model is alive. Requires no API key."""
    get_live_classifier(request)
    return Live()


@router.get(
    PROBE_PATHS[1], operation_id="ready_v2_health_ready_get", responses=describe_errors(503)
)
async def check_readiness(request: Request) -> Ready:
    """Return 200 if any model is alive. Requires no API key."""
    get_live_classifier(request)
    return Ready()


async def get_model_metadata(request: Request) -> ModelMetadata:
    classifier = _get_classifier_from_path(request)
    model = classifier.metadata
    return ModelMetadata(
        name=model.name,
        versions=[model.version],
        platform=classifier.runtime.backend,
        inputs=[TensorMetadata(name="image", datatype="BYTES", shape=[-1])],
        outputs=[
            TensorMetadata(name=name, datatype=tensors.DATATYPES[name], shape=shape)
            for name, shape in tensors.get_output_shapes(model).items()
        ],
    )


async def get_model_config(request: Request) -> ModelConfig:
    """Return the model metadata in the format of Triton's model configuration."""

    def to_tensor_config(tensor: TensorMetadata) -> TensorConfig:
        datatype = "STRING" if tensor.datatype == "BYTES" else tensor.datatype
        return TensorConfig(name=tensor.name, data_type=f"TYPE_{datatype}", dims=tensor.shape)

    metadata = await get_model_metadata(request)
    return ModelConfig(
        name=metadata.name,
        platform=metadata.platform,
        backend=metadata.platform,
        max_batch_size=0,
        input=[*map(to_tensor_config, metadata.inputs)],
        output=[*map(to_tensor_config, metadata.outputs)],
    )


async def check_model_readiness(request: Request) -> ModelReady:
    classifier = _get_classifier_from_path(request)
    classifier.check_health()
    return ModelReady(name=classifier.metadata.name)


async def run_inference(request: Request) -> Response:
    """Classify image files, sent as base64 or binary data. If any fails, the request fails."""
    async with receive_request(request, request.path_params["name"]) as context:
        _check_path_parameters(request, context.classifier)
        read_options(request, context.upload.fields, allowed_names=())
        if request.headers.get("content-type", "").lower().startswith("multipart/"):
            detail = "This route does not accept a multipart form. Send it to /predict."
            raise UnsupportedMediaTypeError("unsupported_body", detail)
        model = context.classifier.metadata
        parse_body = partial(
            tensors.parse_request,
            json_length=request.headers.get(tensors.JSON_LENGTH_HEADER),
            output_names=tensors.get_output_shapes(model),
        )
        inference_request = await read_json(context.upload.images[0].data, parse_body)
        outcomes = await context.classify_images(
            inference_request.images,
            RequestOptions(top_k=1),
            partial(tensors.encode_row, inference_request, model.activation),
            extra_bytes_per_image=tensors.estimate_probabilities_bytes(
                inference_request, len(model.labels.names)
            ),
        )
        rows = []
        for index, outcome in enumerate(outcomes):
            if isinstance(outcome, ServiceError):
                outcome.detail = f"Image {index}: {outcome.detail}"
                raise outcome.copy()
            rows.append(outcome)
        return tensors.build_inference_response(inference_request, rows, model)


def build_error_body(status: int, code: str, detail: str) -> InferenceError:
    return InferenceError(error=detail)


def _get_classifier_from_path(request: Request) -> Classifier:
    classifier = get_classifier(request, request.path_params["name"])
    _check_path_parameters(request, classifier)
    return classifier


def _check_path_parameters(request: Request, classifier: Classifier) -> None:
    name = request.path_params["name"]
    # Otherwise an unsupported route, such as NAME/stats, would be accepted as a model name.
    if "/" in name and name != classifier.metadata.name:
        detail = "No model or route matches the request path. See /models and /docs."
        raise NotFoundError("unknown_model", detail)
    served_version = classifier.metadata.version
    if request.path_params.get("version", served_version) not in (served_version, CURRENT_VERSION):
        detail = f"Unknown model version. Specify {served_version}, or omit the version."
        raise NotFoundError("unknown_model", detail)


class ModelNameConvertor(PathConvertor):
    """Matches a model name in a path. The name may contain slashes, as a Hub model ID does."""

    regex = ".*[^/](?<!/infer)"


def _add_model_routes(path: str, path_id: str) -> None:
    """Register the per-model routes under `path`. `path_id` is part of their operation IDs."""
    openapi_extra = {
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}} | details
            for name, details in PATH_PARAMETERS.items()
            if name in path
        ]
    }
    router.post(
        f"{path}/infer",
        operation_id=f"infer_{path_id}_infer_post",
        response_model=Inference,
        responses={200: {"content": schemas.RAW_BODY}, **describe_errors()},
        openapi_extra={**openapi_extra, "requestBody": REQUEST_BODY},
    )(run_inference)
    router.get(
        f"{path}/ready",
        operation_id=f"model_ready_{path_id}_ready_get",
        responses=describe_errors(401, 404, 503),
        openapi_extra=openapi_extra,
    )(check_model_readiness)
    router.get(
        f"{path}/config",
        operation_id=f"model_config_{path_id}_config_get",
        responses=describe_errors(401, 404),
        openapi_extra=openapi_extra,
    )(get_model_config)
    router.get(
        path,
        operation_id=f"model_metadata_{path_id}_get",
        responses=describe_errors(401, 404),
        openapi_extra=openapi_extra,
    )(get_model_metadata)


register_url_convertor("model_name", ModelNameConvertor())
# Register longer paths first, because `name` would also match their suffixes.
_add_model_routes(
    "/v2/models/{name:model_name}/versions/{version}", "v2_models__name__versions__version_"
)
_add_model_routes("/v2/models/{name:model_name}", "v2_models__name_")
