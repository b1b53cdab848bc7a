"""Protocol-independent handling of an inference request: model lookup, upload and results."""

import hashlib
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial

from fastapi import Request

from app.api.dependencies import get_service
from app.api.futures import wait_for_future
from app.api.uploads.options import RequestOptions
from app.api.uploads.request_body import Upload, check_batch_size, read_upload
from app.errors import (
    ClientDisconnectedError,
    ContentTooLargeError,
    ServiceError,
    UnprocessableContentError,
)
from app.pipeline.classifier import Classifier, ImageOutputs, ImageSource
from app.pipeline.model_spec import ClassifierHead
from app.pipeline.results import PredictionOptions, Result
from app.scheduling.batch_future import BatchFuture
from app.serving.admission import Reservation
from app.serving.service import Service
from app.settings import MIB
from app.telemetry.tracing import record_stage_spans
from models.preprocessing import Activation

# Encodes one image's result for the response. The first argument is the image's index.
type ResultEncoder[T] = Callable[[int, Result, ImageOutputs], T]
# A response up to this size is built in under a millisecond, so it is built on the event loop.
MAX_INLINE_RESPONSE_BYTES = 24 * 2**10
# A worker with one core gains nothing from decoding an upload up to this size in a thread.
MAX_EVENT_LOOP_UPLOAD_BYTES = 2**19
NO_CLASSES_MESSAGE = (
    "This zero-shot model has no default classes. Send classes to /predict or candidate_labels "
    "to /hf, or serve it with --classes."
)


def get_classifier(request: Request, name_in_path: str | None = None) -> Classifier:
    """Return the classifier named by `name_in_path` or `?model=`, or else the default one."""
    classifier = get_service(request).registry.get(_get_model_name(request, name_in_path))
    # Metric labels use this name, so only names of existing models are recorded.
    request.scope["mixserve.model"] = classifier.metadata.name
    return classifier


def _get_model_name(request: Request, name_in_path: str | None) -> str | None:
    names = set(request.query_params.getlist("model")) if request.scope["query_string"] else set()
    # With a single --model, any name in the path resolves to that model.
    if name_in_path is not None and get_service(request).settings.config:
        names.add(name_in_path)
    if len(names) > 1:
        detail = f"The URL specifies {len(names)} different models; expected one."
        raise UnprocessableContentError("bad_query", detail)
    return names.pop() if names else None


def get_live_classifier(request: Request) -> Classifier:
    """Return the named classifier, or else any live one. Raise `ServiceError` if it has failed."""
    classifier = get_classifier(request)
    if "model" not in request.query_params:
        candidates = get_service(request).registry.get_classifiers().values()
        live_classifiers = (candidate for candidate in candidates if candidate.is_alive())
        classifier = next(live_classifiers, classifier)
    classifier.check_health()
    return classifier


@dataclass(frozen=True, slots=True)
class InferenceContext:
    request: Request
    service: Service
    classifier: Classifier
    upload: Upload
    _reservation: Reservation

    async def classify_images[T](
        self,
        images: Sequence[bytes],
        options: RequestOptions,
        encode_result: ResultEncoder[T],
        activation: Activation | None = None,
        extra_bytes_per_image: int = 0,
    ) -> list[T | ServiceError]:
        """Classify `images`, and return the encoded result or the error for each.

        `extra_bytes_per_image` is an upper bound on what `encode_result` adds to a result's size.
        """
        service = self.service
        classifier = self.classifier
        model = classifier.metadata
        classes = await self._encode_classes(options, activation or model.activation)
        result_bytes = (
            classifier.result_builder.estimate_json_bytes(options, classes) + extra_bytes_per_image
        )
        self._reserve_capacity(len(images), options, result_bytes)
        content_hashes: dict[int, str] = {}
        sources: Sequence[ImageSource] = images
        if service.prediction_log:
            # Hash in the decode pool, because a large upload takes milliseconds.
            sources = [
                partial(_hash_upload, data, content_hashes, index)
                for index, data in enumerate(images)
            ]
        is_small_upload = len(images) == 1 and len(images[0]) <= MAX_EVENT_LOOP_UPLOAD_BYTES
        use_event_loop = is_small_upload and service.has_one_core
        future = classifier.submit(sources, options, service.settings.max_wait, use_event_loop)
        queue_depth = service.metrics.queue_depth(model.name)
        queue_depth.inc(len(images))
        try:
            outcomes = await self._await_results(future)
        finally:
            queue_depth.dec(len(images))
        times_by_image = (
            outcome.stage_times if isinstance(outcome, ImageOutputs) else None
            for outcome in outcomes
        )
        record_stage_spans(model.name, model.version, times_by_image)

        def build_item(index: int) -> T | ServiceError:
            outcome = outcomes[index]
            if isinstance(outcome, ServiceError):
                return outcome
            result = classifier.build_result(outcome, options, activation, classes)
            has_probabilities = (activation or model.activation) != "none"
            service.record_result_metrics(
                result, outcome.stage_times, has_probabilities, not classes
            )
            if service.prediction_log:
                request_id = self.request.scope["mixserve.request_id"]
                service.log_prediction(request_id, content_hashes[index], result)
            return encode_result(index, result, outcome)

        is_small = len(images) * result_bytes <= MAX_INLINE_RESPONSE_BYTES
        if is_small and not classifier.result_builder.is_slow(options):
            return [build_item(index) for index in range(len(images))]
        items_future = service.response_queue.map(build_item, len(images), result_bytes)
        return await self._await_results(items_future)

    async def _encode_classes(
        self, options: RequestOptions, activation: Activation
    ) -> ClassifierHead | None:
        """Encode the request's zero-shot classes. Return None if the model's classes are fixed."""
        encoder = self.classifier.class_encoder
        class_names = options.classes
        if not encoder:
            if class_names or options.prompt:
                detail = "This model has fixed classes. Omit the classes and prompt options."
                raise UnprocessableContentError("bad_query", detail)
            return None
        if not class_names:
            raise UnprocessableContentError("no_classes", NO_CLASSES_MESSAGE)
        min_class_count = 2 if activation == "softmax" else 1
        unique_count = len(set(class_names))
        if unique_count < max(len(class_names), min_class_count):
            detail = (
                f"classes must have at least {min_class_count} name(s) and no duplicates, but has "
                f"{len(class_names)} ({unique_count} unique). Repeat the option once per class, or "
                "send a JSON list."
            )
            raise UnprocessableContentError("bad_query", detail)
        future = encoder.submit(class_names, options.prompt, self.service.settings.max_wait)
        return encoder.build_head(class_names, await self._await_results(future))

    def _reserve_capacity(
        self, image_count: int, options: PredictionOptions, result_bytes: int
    ) -> None:
        """Reserve memory for the images and the response, or raise before any image is decoded."""
        check_batch_size(image_count)
        limit_mib = self.service.settings.max_reply_mib
        response_bytes = image_count * result_bytes
        if image_count > 1 and response_bytes > limit_mib * MIB:
            max_image_count = max(1, limit_mib * MIB // result_bytes)
            raise ContentTooLargeError(
                "reply_too_large",
                f"The response for {image_count} images could reach {response_bytes / MIB:.1f} "
                f"MiB, which exceeds --max-reply-mib={limit_mib}. Request less output per image, "
                f"or send at most {max_image_count} per request.",
            )
        preprocessing = self.classifier.metadata.preprocessing
        work_bytes = 3 * preprocessing.height * preprocessing.width
        work_bytes += self.classifier.result_builder.estimate_output_bytes(options)
        self.service.admission.admit_request(
            self._reservation, image_count * work_bytes, response_bytes
        )

    async def _await_results[T](self, future: BatchFuture[T]) -> list[T]:
        await wait_for_future(future, self.request.receive)
        if future.cancelled():
            raise ClientDisconnectedError
        error = future.exception()
        if isinstance(error, ServiceError):
            raise error.copy()
        return future.result()

    async def classify_image(
        self,
        image: bytes,
        options: RequestOptions,
        encode_result: Callable[[Result], bytes],
        activation: Activation | None = None,
    ) -> tuple[bytes, Result]:
        """Classify one image and return the response body and its result, or raise its error."""
        [outcome] = await self.classify_images(
            [image], options, lambda _, result, __: (encode_result(result), result), activation
        )
        if not isinstance(outcome, ServiceError):
            return outcome
        is_urlencoded = "urlencoded" in self.request.headers.get("content-type", "")
        if (
            is_urlencoded
            and outcome.status in (415, 422)
            and b"\n" not in image
            and not image.isascii()
        ):
            hint = "with curl, use --data-binary @FILE: -d strips bytes"
            outcome.detail = f"{outcome.detail.removesuffix('.')} ({hint})."
        raise outcome.copy()


@asynccontextmanager
async def receive_request(
    request: Request, name_in_path: str | None = None
) -> AsyncIterator[InferenceContext]:
    """Read the request body, which counts against the admission limits until the context exits."""
    service = get_service(request)
    get_classifier(request, name_in_path).check_health()
    with service.admission.open_reservation(request.scope["mixserve.model"]) as reservation:
        max_body_bytes = service.settings.max_body_mib * MIB
        upload = await read_upload(request, service.admission, reservation, max_body_bytes)
        if service.settings.config and any(part.name == "model" for part in upload.fields):
            detail = "model cannot be a form field. Specify it in the URL, as ?model=NAME."
            raise UnprocessableContentError("bad_query", detail)
        # Acquire the model after the upload, so that a slow one cannot retain a replaced model.
        model_name = _get_model_name(request, name_in_path) if service.settings.config else None
        with service.registry.acquire_classifier(model_name) as classifier:
            # A reload during the upload may have changed the default model.
            request.scope["mixserve.model"] = classifier.metadata.name
            yield InferenceContext(request, service, classifier, upload, reservation)


def _hash_upload(data: bytes, content_hashes: dict[int, str], index: int) -> bytes:
    content_hashes[index] = hashlib.sha256(data).hexdigest()
    return data
