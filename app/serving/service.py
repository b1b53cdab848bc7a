"""The state of one worker: models, API keys, admission control and telemetry."""

import logging
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Self

from app.hardware import count_available_cores
from app.images.pool import DecodePool
from app.pipeline.classifier import Classifier
from app.pipeline.results import Result
from app.scheduling.counters import CounterStore
from app.scheduling.work_queue import WorkQueue
from app.serving.admission import AdmissionController
from app.serving.loaders import LocalLoader, ModelLoader
from app.serving.registry import ModelRegistry, RegistryEntry
from app.serving.service_files import ServiceFiles, read_service_files
from app.serving.topology import ProcessRole, Topology
from app.settings import MIB, Settings
from app.telemetry.metrics import ServiceMetrics
from app.telemetry.prediction_log import PredictionLog
from app.telemetry.progress import format_truncated_list
from app.telemetry.stages import StageTimes

logger = logging.getLogger("mixserve")
# The fields of `Result` that the prediction log records.
LOGGED_FIELDS = {"model", "model_version", "image", "predictions", "familiar", "accepted"}
# A client can request every class, which would make log lines very long.
MAX_LOGGED_PREDICTIONS = 20
# The GIL keeps one process from using more cores than this for small images.
MAX_DECODE_THREADS = 4


@dataclass
class LoadedModels:
    """The models and API keys that a reload has loaded but not yet committed."""

    entries: dict[str, RegistryEntry]
    key_digests: tuple[bytes, ...]


class Service:
    def __init__(
        self,
        settings: Settings,
        files: ServiceFiles | None = None,
        role: ProcessRole | None = None,
        loader: ModelLoader | None = None,
    ) -> None:
        """By default, the service has no supervisor, and loads the models in this process."""
        self.settings = settings
        if not role:
            # Another server, such as uvicorn, may have started that many workers.
            worker_count = 1 if settings.workers == "auto" else settings.workers
            role = ProcessRole(topology=Topology(worker_count))
        self.role = role
        self.metrics = ServiceMetrics()
        # With --workers auto, the limits apply to all workers together.
        counters = role.counters if settings.workers == "auto" else CounterStore()
        self.limit_sharer_count = counters.process_count
        # An idle service must admit any body within --max-body-mib.
        self.max_pending_bytes = max(settings.max_pending_mib, settings.max_body_mib) * MIB
        self.admission = AdmissionController(
            settings.max_pending_requests, self.max_pending_bytes, settings.upload_timeout, counters
        )
        self.key_digests: tuple[bytes, ...] = ()
        self.prediction_log: PredictionLog | None = None
        model_thread_count, decode_thread_count = _choose_thread_counts(settings, role)
        self.has_one_core = model_thread_count == 1 and role.topology.worker_count > 1
        loader = loader or LocalLoader(role.index, model_thread_count, self.metrics.record_batch)
        with ExitStack() as stack:
            pool = stack.enter_context(DecodePool(decode_thread_count, counters))
            # One thread: more would only contend for the GIL.
            self.response_queue = WorkQueue("responses", 1, 0)
            stack.callback(self.response_queue.close)
            if settings.prediction_log and not role.is_engine:
                self.prediction_log = PredictionLog(
                    settings.prediction_log, self.metrics.dropped_prediction_lines.inc
                )
                stack.callback(self.prediction_log.close)
            self.registry = ModelRegistry(loader, pool)
            stack.callback(self.registry.close)
            self.commit_models(self.prepare_models(files or read_service_files(settings)))
            self._exit_stack = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._exit_stack.close()

    def describe_models(self) -> str:
        return ", ".join(
            classifier.describe_model() for classifier in self.registry.get_classifiers().values()
        )

    def has_live_model(self) -> bool:
        return any(classifier.is_alive() for classifier in self.registry.get_classifiers().values())

    def check_health(self) -> None:
        """Raise a `ServiceError` if any model has failed."""
        for classifier in self.registry.get_classifiers().values():
            classifier.check_health()

    def prepare_models(self, files: ServiceFiles) -> LoadedModels:
        """Load the models without serving them. This is the reload phase that can fail."""
        return LoadedModels(self.registry.build_entries(files.models), files.key_digests)

    def commit_models(self, loaded: LoadedModels) -> None:
        """Serve the loaded models, and wait for the replaced models to drain."""
        self.key_digests = loaded.key_digests
        self.admission.model_count = len(loaded.entries)
        _log_class_changes(self.registry.get_classifiers(), loaded.entries)
        loaded.entries = self.registry.swap_entries(loaded.entries)
        self.update_model_metrics()
        self.discard_models(loaded)

    def discard_models(self, loaded: LoadedModels) -> None:
        self.registry.retire_entries(loaded.entries)

    def update_model_metrics(self) -> None:
        """Publish the version and health of every served model."""
        classifiers = self.registry.get_classifiers()
        self.metrics.set_model_status(
            {name: classifier.metadata.version for name, classifier in classifiers.items()},
            {name for name, classifier in classifiers.items() if not classifier.is_alive()},
        )

    def record_result_metrics(
        self, result: Result, stage_times: StageTimes, is_probability: bool, is_fixed_label: bool
    ) -> None:
        """Record one image's result. `is_probability` is false if its scores are raw logits."""
        top_prediction = result.predictions[0]
        self.metrics.record_prediction(
            result.model,
            top_prediction.label,
            stage_times,
            confidence=top_prediction.probability if is_probability else None,
            is_fixed_label=is_fixed_label,
            is_ood=result.familiar is False,
        )

    def log_prediction(self, request_id: str, sha256: str, result: Result) -> None:
        """Append `result` to the prediction log, if it is enabled."""
        if self.prediction_log:
            predictions = result.predictions[:MAX_LOGGED_PREDICTIONS]
            truncated = result.model_copy(update={"predictions": predictions})
            fields = truncated.model_dump(include=LOGGED_FIELDS)
            self.prediction_log.write(request_id, sha256, fields)


def _choose_thread_counts(settings: Settings, role: ProcessRole) -> tuple[int, int]:
    """Return the number of threads for a model on the CPU, and for decoding."""
    core_count = count_available_cores()
    if role.is_engine:
        return max(1, core_count // role.topology.engine_count), 1
    thread_count = settings.threads or max(1, core_count // role.topology.worker_count)
    if settings.workers != "auto" or settings.threads:
        return thread_count, thread_count
    # A multi-image request is decoded by one worker, which may then use the cores of idle ones.
    return thread_count, max(thread_count, min(core_count, MAX_DECODE_THREADS))


def _log_class_changes(served: dict[str, Classifier], entries: dict[str, RegistryEntry]) -> None:
    """Log the classes that a reload adds to, removes from or renumbers in each model."""
    for name in served.keys() & entries.keys():
        old_indices, new_indices = (
            {label: index for index, label in enumerate(classifier.metadata.labels.names)}
            for classifier in (served[name], entries[name].classifier)
        )
        changes = {
            "adds": [label for label in new_indices if label not in old_indices],
            "removes": [label for label in old_indices if label not in new_indices],
            "renumbers": [
                label
                for label, index in new_indices.items()
                if old_indices.get(label, index) != index
            ],
        }
        for verb, labels in changes.items():
            if labels:
                logger.info("%s %s these classes: %s", name, verb, format_truncated_list(labels))
