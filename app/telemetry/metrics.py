"""Prometheus metrics. prometheus_client aggregates multiple workers through shared files."""

import os
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from functools import cache
from itertools import pairwise
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector

from app.telemetry.logs import set_drop_callback
from app.telemetry.stages import STAGES, StageTimes
from app.telemetry.supervisor_metrics import SupervisorMetrics

LATENCY_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
CONFIDENCE_BUCKETS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99, 1)
# The cardinality limit per model. Labels first predicted after it is reached use one series.
MAX_LABELS = 200
OVERFLOW_LABEL = "(other)"


class ServiceMetrics:
    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        self.requests = self._add_counter("requests", "Requests completed.", "model route status")
        self.rejections = self._add_counter(
            "refusals", "Requests and images rejected.", "model code"
        )
        self.request_seconds = self._add_histogram(
            "request_seconds",
            "Latency from a request's headers to its response.",
            "model route",
            LATENCY_BUCKETS,
        )
        self.queue_depth = self._add_gauge(
            "queue_depth", "Images admitted and not yet completed.", "model", "livesum"
        )
        self._stage_seconds = self._add_histogram(
            "stage_seconds",
            "Time that an image spent in each stage.",
            "model stage",
            LATENCY_BUCKETS,
        )
        self._batch_size = self._add_histogram(
            "batch_size", "Images per forward pass.", "model", [2**n for n in range(9)]
        )
        self._predictions = self._add_counter(
            "predictions", "Images by top-1 label.", "model label"
        )
        self._confidence = self._add_histogram(
            "confidence", "The top-1 probability of each image.", "model", CONFIDENCE_BUCKETS
        )
        self._ood_images = self._add_counter(
            "unfamiliar", "Images detected as out-of-distribution.", "model"
        )
        self._model_info = self._add_gauge(
            "model_info", "1 for each version that is served.", "model version", "livemax"
        )
        self._model_up = self._add_gauge(
            "model_up", "1 while the model is healthy in every worker.", "model", "livemin"
        )
        self.reloads = SupervisorMetrics(self._registry)
        self.dropped_prediction_lines = Counter(
            "mixserve_prediction_log_lines_dropped",
            "Lines that could not be written to the prediction log.",
            registry=self._registry,
        )
        dropped_log_lines = Counter(
            "mixserve_log_lines_dropped",
            "Log lines that could not be written to stderr.",
            registry=self._registry,
        )
        set_drop_callback(dropped_log_lines.inc)
        self._served_versions: set[tuple[str, str]] = set()
        self._labels_by_model = defaultdict[str, set[str]](set)

    def record_batch(self, model_name: str, batch_size: int) -> None:
        self._batch_size(model_name).observe(batch_size)

    def record_prediction(
        self,
        model_name: str,
        label: str,
        stage_times: StageTimes,
        *,
        confidence: float | None,
        is_fixed_label: bool,
        is_ood: bool,
    ) -> None:
        """Record one image's stage latencies and top-1 `label`.

        `confidence` is None if the scores are not probabilities. `is_fixed_label` is false if the
        client supplied the classes, in which case `label` never creates a series.
        """
        for stage, (start_time, end_time) in zip(STAGES, pairwise(stage_times), strict=True):
            self._stage_seconds(model_name, stage).observe(end_time - start_time)
        tracked_labels = self._labels_by_model[model_name]
        if len(tracked_labels) < MAX_LABELS and is_fixed_label:
            tracked_labels.add(label)
        self._predictions(model_name, label if label in tracked_labels else OVERFLOW_LABEL).inc()
        if confidence is not None:
            self._confidence(model_name).observe(confidence)
        if is_ood:
            self._ood_images(model_name).inc()

    def set_model_status(self, versions: Mapping[str, str], failed_models: Container[str]) -> None:
        """Set the model gauges. `versions` maps the name of every served model to its version."""
        served_versions = set(versions.items())
        for model_name, version in self._served_versions | served_versions:
            self._model_info(model_name, version).set((model_name, version) in served_versions)
            # A model that is no longer served is not reported as down.
            self._model_up(model_name).set(model_name not in failed_models)
        for model_name in versions:
            # Create these series, so that they are exported as 0 before the first request.
            self._ood_images(model_name)
            self.queue_depth(model_name)
        self._served_versions = served_versions

    def render_exposition(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        """Yield the metrics of all workers, omitting replaced versions left in the shared files."""
        registry = self._registry
        if "PROMETHEUS_MULTIPROC_DIR" in os.environ:
            registry = CollectorRegistry()
            MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
        for metric in registry.collect():
            if metric.name == "mixserve_model_info":
                metric.samples = [sample for sample in metric.samples if sample.value]
            yield metric

    def _add_counter(self, name: str, help_text: str, labels: str) -> Callable[..., Counter]:
        return self._add_metric(Counter, name, help_text, labels)

    def _add_gauge(self, name: str, help_text: str, labels: str, mode: str) -> Callable[..., Gauge]:
        return self._add_metric(Gauge, name, help_text, labels, multiprocess_mode=mode)

    def _add_histogram(
        self, name: str, help_text: str, labels: str, buckets: Sequence[float]
    ) -> Callable[..., Histogram]:
        return self._add_metric(Histogram, name, help_text, labels, buckets=buckets)

    def _add_metric[M: (Counter, Gauge, Histogram)](
        self, metric_type: type[M], name: str, help_text: str, labels: str, **options: Any
    ) -> Callable[..., M]:
        """Register a metric. Memoize its series lookup, which costs more than an update."""
        metric = metric_type(
            f"mixserve_{name}", help_text, labels.split(), registry=self._registry, **options
        )
        return cache(metric.labels)
