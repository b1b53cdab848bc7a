"""Export a model as one ONNX file, and verify that its outputs match the service's."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from io import BytesIO

import numpy as np
from PIL import Image

from app.engine.backends.open_vino import get_core
from app.engine.runner import BackendUnavailableError
from app.errors import ServiceError, UsageError
from app.export.graph import build_standalone_graph
from app.hardware import count_available_cores
from app.images.pool import DecodePool
from app.pipeline.loading import build_model_from_files, start_classifier
from app.pipeline.model_files import read_model_files
from app.pipeline.results import PredictionOptions
from app.settings import ModelSettings
from models.errors import ModelError, get_first_line, is_out_of_memory
from models.model import Model
from models.network import Network
from models.onnx_graph import open_session
from models.output_redirection import suppress_stdout
from models.sample_images import SAMPLE_DIRECTORY
from models.type_aliases import FloatArray, PixelArray

logger = logging.getLogger("mixserve")
# Maps `image` to the graph's outputs, in order.
RunGraph = Callable[[PixelArray], Sequence[FloatArray]]
# The maximum absolute difference from the service, in a probability or in `familiarity`.
TOLERANCE = 0.02
# The width and height for every bundled image: wide, tall, smaller than any input, and large.
TEST_IMAGE_SIZES = ((443, 301), (389, 517), (23, 30), (1203, 802))


@dataclass(frozen=True)
class ExportResult:
    content: bytes
    # By runtime name, the maximum absolute difference from the service.
    max_differences: dict[str, float]
    # The number of training images whose embeddings the file contains.
    embedding_count: int
    # The model's stored confidence threshold, if the file omits it.
    omitted_threshold: float | None


def export_model(settings: ModelSettings, include_ood_detector: bool = True) -> ExportResult:
    """Export the model in `settings`. Raise `UsageError` if a difference exceeds `TOLERANCE`."""
    model = build_model_from_files(settings, read_model_files(settings))
    network = model.network
    metadata = model.metadata
    if not isinstance(network, Network):
        raise UsageError(
            f"--model {metadata.name} is already an ONNX file; pass the original torch model."
        )
    if metadata.takes_classes:
        raise UsageError(
            f"An export requires fixed classes, but the zero-shot model {metadata.name} has none; "
            'set them with --classes "a,b".'
        )
    omitted_threshold = None
    if metadata.ood_detector and not include_ood_detector:
        # A stored threshold was calibrated only on images that the OOD detector accepts, so it does
        # not guarantee its target accuracy without the detector. Keep only an explicit threshold.
        if settings.min_probability is None:
            omitted_threshold = metadata.confidence_threshold
        metadata = replace(
            metadata, ood_detector=None, confidence_threshold=settings.min_probability
        )
    thread_count = settings.threads or count_available_cores()
    try:
        with suppress_stdout():
            graph = build_standalone_graph(network, metadata)
            session = open_session(graph, thread_count)
    except Exception as error:  # the exporter's and ONNX Runtime's errors have no common base
        if isinstance(error, ModelError) or is_out_of_memory(error):
            raise
        raise UsageError(
            f"{metadata.name} cannot be exported ({get_first_line(error)})."
        ) from error
    runtimes: dict[str, RunGraph] = {
        "ONNX Runtime": lambda image: session.run(None, {"image": image})
    }
    runtimes |= _compile_for_openvino(graph)
    max_differences = _measure_max_differences(model, settings, runtimes, thread_count)
    for runtime_name, difference in max_differences.items():
        if not difference <= TOLERANCE:
            raise UsageError(
                f"In {runtime_name}, the export of {metadata.name} differs from the service by "
                f"{difference:.2g}, and the tolerance is {TOLERANCE}, so it was not written; "
                "serve the original model instead."
            )
    embedding_count = (
        len(metadata.ood_detector.reference_embeddings) if metadata.ood_detector else 0
    )
    return ExportResult(graph, max_differences, embedding_count, omitted_threshold)


def _measure_max_differences(
    model: Model, settings: ModelSettings, runtimes: dict[str, RunGraph], thread_count: int
) -> dict[str, float]:
    """Return every runtime's maximum absolute difference from the service on the test images."""
    # The reference runs on eager torch, so that an exporter bug cannot affect both sides.
    overrides = {"device": "cpu", "backend": "torch", "precision": "fp32"}
    eager_settings = settings.model_copy(update=overrides)
    options = PredictionOptions(top_k=len(model.metadata.labels.names))
    differences: dict[str, list[float]] = {name: [] for name in runtimes}
    with (
        DecodePool(thread_count) as pool,
        start_classifier(model, eager_settings, pool) as classifier,
    ):
        for image in _load_test_images():
            upload = BytesIO()
            image.save(upload, "BMP")
            [outputs] = classifier.submit([upload.getvalue()], options).result()
            if isinstance(outputs, ServiceError):
                raise outputs
            expected = classifier.build_result(outputs, options)
            for name, run_graph in runtimes.items():
                scores, *similarities = run_graph(np.array(image)[None])
                differences[name] += [
                    scores[0, prediction.index] - prediction.probability
                    for prediction in expected.predictions
                ]
                differences[name] += [value[0] - expected.familiarity for value in similarities]
    return {name: float(np.abs(values).max()) for name, values in differences.items()}


def _compile_for_openvino(graph: bytes) -> dict[str, RunGraph]:
    """Compile `graph` in fp32. Only warn on failure, since that cannot produce wrong scores."""
    try:
        core = get_core()
        properties = {"INFERENCE_PRECISION_HINT": "f32"}
        compiled_model = core.compile_model(core.read_model(graph), "CPU", properties)
    except (BackendUnavailableError, RuntimeError) as error:
        logger.warning("The export is not checked in OpenVINO: %s.", get_first_line(error))
        return {}
    return {"OpenVINO": lambda image: compiled_model(image).to_tuple()}


def _load_test_images() -> Iterator[Image.Image]:
    for path, size in zip(sorted(SAMPLE_DIRECTORY.glob("*.jpg")), TEST_IMAGE_SIZES, strict=True):
        with Image.open(path) as image:
            yield image.convert("RGB").resize(size)
