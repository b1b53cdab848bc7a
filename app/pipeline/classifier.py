"""The inference pipeline, shared by the server and all CLI commands.

The steps appear in execution order:

1. Inspect, on a decode thread: read every image header to estimate the decode cost.
2. Admit, on the same thread: reject the request if its estimated queueing delay is too long.
3. Decode, on a decode thread: convert every image to a crop.
4. Infer, in the engine: run the model on a batch of crops.
5. Postprocess, on the caller's thread: convert an image's outputs to its result.
"""

import math
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

from app.engine.interface import Engine, EngineError, ForwardResult, InferenceJob, RuntimeInfo
from app.engine.runner import Outputs
from app.errors import OverloadedError, ServiceError, ServiceUnavailableError
from app.images.crops import Crop
from app.images.decoding import ImageHeader, read_image_header
from app.images.geometry import DecodeOptions
from app.images.pool import DecodePool
from app.pipeline.model_spec import ClassifierHead, ModelSpec
from app.pipeline.postprocessing import ResultBuilder
from app.pipeline.request_classes import ClassEncoder
from app.pipeline.results import PredictionOptions, Result
from app.scheduling.batch_future import BatchFuture
from app.scheduling.wait_estimator import WaitEstimator
from app.telemetry.stages import StageTimes
from models.preprocessing import Activation

# An encoded image, or a function that reads one.
ImageSource = bytes | Callable[[], bytes]
# The estimated time to read one image header.
HEADER_SECONDS = 1e-4


@dataclass(frozen=True, slots=True)
class ImageOutputs:
    """One image's crop, model outputs and stage timestamps."""

    crop: Crop
    outputs: Outputs
    stage_times: StageTimes


@dataclass(frozen=True, slots=True)
class _Request:
    sources: Sequence[ImageSource]
    decode_options: DecodeOptions
    # The names of the model outputs that are required in addition to the logits.
    extra_outputs: frozenset[str]
    max_wait: float
    # Enqueues a task in the decode pool.
    put_task: Callable[[BatchFuture[Any], float, int, Callable[[], None]], None]
    # Both are indexed like `sources`.
    future: BatchFuture[ImageOutputs | ServiceError]
    headers: dict[int, ImageHeader] = field(default_factory=dict)


class Classifier:
    """A running model. `loading.py` constructs one with a local engine."""

    def __init__(self, spec: ModelSpec, engine: Engine, pool: DecodePool) -> None:
        self.spec = spec
        self.metadata = spec.metadata
        self.engine = engine
        self.result_builder = ResultBuilder(spec, engine.runtime.output_shapes)
        self._pool = pool
        # Enough to saturate the decode threads and the model.
        self.max_images_in_flight = 32 * pool.thread_count + 3 * engine.runtime.max_batch
        self._admission_lock = threading.Lock()
        self.class_encoder = None
        prompt = self.metadata.prompt
        if spec.encode_prompts and prompt:
            self.class_encoder = ClassEncoder(spec.encode_prompts, spec.logit_bias, prompt)

    @property
    def runtime(self) -> RuntimeInfo:
        return self.engine.runtime

    def submit(
        self,
        sources: Sequence[ImageSource],
        options: PredictionOptions,
        max_wait: float = math.inf,
        use_event_loop: bool = False,
    ) -> BatchFuture[ImageOutputs | ServiceError]:
        """Start steps 1 to 4. Cancelling the returned future drops any queued work.

        With `use_event_loop`, steps 1 to 3 run on the caller's event loop if they are short.
        """
        decode_options = self.spec.decode_options
        if "preview" in options.include:
            decode_options = replace(decode_options, include_preview=True)
        extra_outputs = self.result_builder.get_extra_outputs(options)
        put_task = self._pool.put_on_event_loop if use_event_loop else self._pool.put
        future: BatchFuture[ImageOutputs | ServiceError] = BatchFuture(len(sources))
        request = _Request(sources, decode_options, extra_outputs, max_wait, put_task, future)
        future.add_done_callback(self._pool.cancel_tasks)
        future.add_done_callback(self.engine.discard_jobs)
        put_task(future, HEADER_SECONDS, 0, partial(self._inspect_image, request, 0))
        return future

    def _inspect_image(self, request: _Request, index: int) -> None:
        """Read one header and queue the next, so that a request occupies at most one thread."""
        source = request.sources[index]
        start_time = time.monotonic()
        try:
            data = source() if callable(source) else source
            request.headers[index] = read_image_header(data, request.decode_options)
        except ServiceError as error:
            request.future.set_item(index, error.clear_traceback())
        if index + 1 < len(request.sources):
            next_task = partial(self._inspect_image, request, index + 1)
            self._pool.put(request.future, time.monotonic() - start_time, 0, next_task)
        elif request.headers:
            self._admit_request(request)

    def _admit_request(self, request: _Request) -> None:
        """Queue the images, unless the estimated decode or model wait exceeds `max_wait`."""
        headers = request.headers
        future = request.future
        decode_seconds = sum(header.estimated_seconds for header in headers.values())
        units_by_estimator: dict[WaitEstimator, float] = {
            self._pool.wait_estimator: decode_seconds,
            self.engine.wait_estimator: len(headers),
        }
        with self._admission_lock:
            overloaded = [
                estimator
                for estimator, units in units_by_estimator.items()
                if estimator.estimate_wait_seconds(units) > request.max_wait
            ]
            if overloaded:
                wait_seconds = max(estimator.estimate_wait_seconds() for estimator in overloaded)
                raise OverloadedError(
                    wait_seconds - request.max_wait,
                    f"The estimated queueing delay exceeds --max-wait={request.max_wait:g} s",
                )
            for estimator, units in units_by_estimator.items():
                estimator.set_pending_units(future, units)
        if future.done():
            self.engine.discard_jobs(future)
        for index in list(headers):
            header = headers.pop(index)
            decode_task = partial(self._decode_image, request, index, header)
            request.put_task(future, header.estimated_seconds, header.memory_bytes, decode_task)

    def _decode_image(self, request: _Request, index: int, header: ImageHeader) -> None:
        """Decode one image. A decode error does not affect the request's other images."""
        start_time = time.monotonic()
        try:
            crop = header.decode_crop()
        except ServiceError as error:
            request.future.set_item(index, error.clear_traceback())
        else:
            self._pool.wait_estimator.record_duration(
                header.estimated_seconds, time.monotonic() - start_time
            )
            self._queue_inference(request, index, crop, start_time)
        self._pool.wait_estimator.subtract_units(request.future, header.estimated_seconds)

    def _queue_inference(
        self, request: _Request, index: int, crop: Crop, decode_start_time: float
    ) -> None:
        """Queue `crop` for the engine, which stores the outputs in the future."""
        future = request.future
        decode_end_time = time.monotonic()

        def store_outputs(run: ForwardResult | EngineError) -> None:
            if isinstance(run, EngineError):
                future.set_item(index, ServiceUnavailableError(run.code, run.detail))
            else:
                stage_times = (decode_start_time, decode_end_time, run.start_time, run.end_time)
                future.set_item(index, ImageOutputs(crop, run.outputs, stage_times))

        if not future.done():
            self.engine.put(InferenceJob(future, crop.pixels, request.extra_outputs, store_outputs))

    def build_result(
        self,
        image: ImageOutputs,
        options: PredictionOptions,
        activation: Activation | None = None,
        head: ClassifierHead | None = None,
    ) -> Result:
        """Rank the classes of `head`, or else the model's, and add the requested fields."""
        return self.result_builder.build_result(
            image.crop, image.outputs, options, activation, head
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.engine.close()
        if self.class_encoder:
            self.class_encoder.close()

    def is_alive(self) -> bool:
        return not self.engine.failure

    def describe_model(self) -> str:
        metadata = self.metadata
        runtime = self.runtime
        class_count = "per-request" if metadata.takes_classes else f"{len(metadata.labels.names):,}"
        return (
            f"{metadata.name} ({class_count} classes) on {runtime.device} "
            f"({runtime.backend}, {runtime.precision})"
        )

    def check_health(self) -> None:
        """Raise a `ServiceError` if the model cannot run."""
        failure = self.engine.failure
        if failure:
            raise ServiceUnavailableError(failure.code, failure.detail)
