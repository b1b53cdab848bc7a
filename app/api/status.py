"""Status routes: `/health`, `/models`, `/model-info` and `/metrics`."""

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST

from app.api.dependencies import get_service
from app.api.inference_request import get_classifier, get_live_classifier
from app.api.schemas import (
    MODEL_PARAMETER_EXTRA,
    Error,
    Health,
    Layer,
    Limits,
    ModelEntry,
    ModelInfo,
    Models,
    describe_errors,
)
from app.api.uploads.options import MAX_CLASSES, MAX_TEXT_LENGTH
from app.api.uploads.request_body import MAX_BATCH_FILES
from app.images.errors import MAX_JPEG_PIXELS, MAX_NON_JPEG_PIXELS
from app.settings import MIB

router = APIRouter(tags=["Status"])


@router.head("/health", include_in_schema=False)
@router.get(
    "/health",
    operation_id="health_health_get",
    responses=describe_errors(Error, 404, 422, 503),
    openapi_extra=MODEL_PARAMETER_EXTRA,
)
async def get_health(request: Request) -> Health:
    """Return 200 if the named model is alive or, by default, if any is. Requires no API key."""
    live_classifier = get_live_classifier(request)
    classifiers = get_service(request).registry.get_classifiers().values()
    return Health(
        status="ok" if all(classifier.is_alive() for classifier in classifiers) else "degraded",
        model=live_classifier.metadata.name,
        device=live_classifier.runtime.device,
    )


@router.get("/models", operation_id="models_models_get", responses=describe_errors(Error, 401))
async def list_models(request: Request) -> Models:
    """List the served models. The first is the default."""
    return Models(
        models=[
            ModelEntry(
                name=name,
                version=classifier.metadata.version,
                architecture=classifier.metadata.architecture,
                num_classes=len(classifier.metadata.labels.names),
                device=classifier.runtime.device,
                alive=classifier.is_alive(),
            )
            for name, classifier in get_service(request).registry.get_classifiers().items()
        ]
    )


@router.get(
    "/model-info",
    operation_id="model_info_model_info_get",
    responses=describe_errors(Error, 401, 404, 422),
    openapi_extra=MODEL_PARAMETER_EXTRA,
)
async def get_model_info(request: Request) -> ModelInfo:
    """Return the model's metadata, its runtime configuration and the service's limits."""
    service = get_service(request)
    settings = service.settings
    classifier = get_classifier(request)
    model = classifier.metadata
    runtime = classifier.runtime
    return ModelInfo(
        name=model.name,
        version=model.version,
        activation=model.activation,
        architecture=model.architecture,
        parameters=model.parameter_count,
        num_classes=len(model.labels.names),
        labels=list(model.labels.names),
        device=runtime.device,
        precision=runtime.precision,
        backend=runtime.backend,
        fallback_reason=runtime.fallback_reason,
        sha256=model.sha256,
        preprocessing=model.preprocessing,
        assumed=model.assumptions,
        patch_shapes=classifier.result_builder.patch_shapes,
        familiarity_threshold=model.ood_detector.threshold if model.ood_detector else None,
        min_probability=model.confidence_threshold,
        takes_classes=model.takes_classes,
        includes=classifier.result_builder.supported_includes,
        layers=[Layer.model_validate(layer) for layer in model.layers],
        limits=Limits(
            max_body_bytes=settings.max_body_mib * MIB,
            max_reply_bytes=settings.max_reply_mib * MIB,
            max_jpeg_pixels=MAX_JPEG_PIXELS,
            max_other_pixels=MAX_NON_JPEG_PIXELS,
            max_batch_files=MAX_BATCH_FILES,
            max_classes=MAX_CLASSES,
            max_class_length=MAX_TEXT_LENGTH,
            max_pending_requests=settings.max_pending_requests,
            max_pending_bytes=service.max_pending_bytes,
            upload_timeout_seconds=settings.upload_timeout,
            max_batch=runtime.max_batch,
        ),
    )


@router.get(
    "/metrics",
    operation_id="metrics_metrics_get",
    response_class=Response,
    responses={200: {"content": {"text/plain": {}}}, **describe_errors(Error, 401)},
)
async def get_metrics(request: Request) -> Response:
    """Return the metrics in Prometheus text format, aggregated across workers."""
    service = get_service(request)
    service.update_model_metrics()
    return Response(service.metrics.render_exposition(), media_type=CONTENT_TYPE_LATEST)
