"""Background threads that keep the embeddings, linear probe and accuracy estimate current."""

import logging
import threading
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path

from torch import Tensor

from app.errors import ServiceUnavailableError, UsageError
from app.images.discovery import read_image
from app.labelling.accuracy_estimate import AccuracyEstimate, estimate_accuracy
from app.labelling.active_learning import LearnerSnapshot, build_snapshot
from app.labelling.annotation_store import AnnotationState, AnnotationStore
from app.labelling.convergence import ConvergenceTracker, ConvergenceTrend
from app.labelling.image_pool import ImagePool
from app.pipeline.model_spec import ClassifierHead
from app.pipeline.results import PredictionOptions, Result
from app.settings import DeviceSettings
from app.training import backbones
from app.training.embeddings import Embedder
from app.training.probe_training import limit_torch_threads
from models.errors import ModelError
from models.model import Model

logger = logging.getLogger("mixserve")
# The interval between checks for spreadsheet edits and new embeddings.
POLL_INTERVAL_SECONDS = 0.5


class ActiveLearner:
    def __init__(
        self,
        pool: ImagePool,
        store: AnnotationStore,
        backbone: str | None,
        settings: DeviceSettings,
    ) -> None:
        self._pool = pool
        self._store = store
        self._settings = settings
        self._is_default_backbone = backbone is None
        self._convergence_tracker = ConvergenceTracker(pool)
        self.model: Model | None = None
        self.snapshot: LearnerSnapshot | None = None
        self.estimate: AccuracyEstimate | None = None
        self.trend: ConvergenceTrend | None = None
        # Keyed by the name of the task that failed.
        self.error_messages: dict[str, str] = {}
        self._embedder: Embedder | None = None
        self._snapshot_key: object = None
        self._evaluated_snapshot: LearnerSnapshot | None = None
        self._get_zero_shot_weights = lru_cache(maxsize=1)(self._compute_zero_shot_weights)
        self._update_condition = threading.Condition()
        self._stop_event = threading.Event()
        thread_targets = (
            lambda: self._run_task("model", lambda: self._embed_pool(backbone)),
            lambda: self._run_periodically("fit", self._update_snapshot),
            lambda: self._run_periodically("evaluate", self._evaluate_snapshot),
            lambda: self._run_periodically("identify", store.identify_images),
        )
        self._threads = [threading.Thread(target=target, daemon=True) for target in thread_targets]
        for thread in self._threads:
            thread.start()

    def wait_for_snapshot(self, timeout: float) -> LearnerSnapshot | None:
        """Return a snapshot of the current annotations, or None after `timeout` seconds."""
        revision = self._store.get_state().revision

        def get_current_snapshot() -> LearnerSnapshot | None:
            snapshot = self.snapshot
            return snapshot if snapshot and snapshot.state.revision >= revision else None

        with self._update_condition:
            self._update_condition.notify_all()
            return self._update_condition.wait_for(get_current_snapshot, timeout)

    def classify_image(self, path: Path) -> Result:
        """Classify an image with the current linear probe, with its preview and any heat map."""
        snapshot = self.snapshot
        if not (self._embedder and snapshot and snapshot.probe):
            raise ServiceUnavailableError("not_ready", "No model is available yet.")
        weight = snapshot.probe.weight.numpy()
        bias = snapshot.probe.bias.numpy()
        with self._embedder.acquire_classifier() as classifier:
            includes = [
                name
                for name in classifier.result_builder.supported_includes
                if name in ("preview", "heatmap")
            ]
            options = PredictionOptions(include=[*includes, "embedding"])
            [output] = classifier.submit([partial(read_image, path)], options).result()
        if isinstance(output, Exception):
            raise output
        classes = ClassifierHead(snapshot.state.classes, weight, bias)
        return classifier.build_result(output, options, snapshot.activation, classes)

    def has_text_encoder(self) -> bool:
        """Until the backbone has loaded, only the default one is known to have a text encoder."""
        return bool(self.model.text_encoder) if self.model else self._is_default_backbone

    def stop_threads(self, timeout: float) -> bool:
        """Stop the threads. Return whether each one exited within `timeout` seconds."""
        self._stop_event.set()
        for thread in self._threads:
            thread.join(timeout)
        return not any(thread.is_alive() for thread in self._threads)

    def _embed_pool(self, backbone: str | None) -> None:
        # Only the embeddings are used, so the model's head and classes are irrelevant.
        settings = self._settings.model_copy(update={"classes": ()})
        model = backbones.build_model_with_new_head(backbones.read_backbone(backbone), 2, settings)
        model = backbones.disable_center_crop(model, settings)
        with Embedder(model, settings) as embedder:
            self.model = model
            self._embedder = embedder
            # Embed labelled images first, so that labels from an earlier run apply immediately.
            annotations = self._store.get_state().annotations
            labelled_paths = [path for path, annotation in annotations.items() if annotation.labels]
            self._pool.embed_images(embedder, labelled_paths, lambda: not self._stop_event.is_set())
            self._stop_event.wait()

    def _update_snapshot(self) -> None:
        state = self._store.get_state()
        snapshot_key = state.revision, self._count_embedded_annotations(state)
        if self.model and snapshot_key != self._snapshot_key and self._pool.is_embedded.any():
            snapshot = build_snapshot(self._pool, state, self._get_zero_shot_weights(state.classes))
            with self._update_condition:
                self.snapshot = snapshot
                self._snapshot_key = snapshot_key
                self._update_condition.notify_all()

    def _evaluate_snapshot(self) -> None:
        snapshot = self.snapshot
        if not snapshot or snapshot is self._evaluated_snapshot:
            return
        self._evaluated_snapshot = snapshot
        with limit_torch_threads(self._pool.embeddings[:0]):
            # Compute both before publishing either, so that they describe the same snapshot.
            accuracy_estimate = estimate_accuracy(self._pool, snapshot)
            trend = self._convergence_tracker.compute_trend(snapshot)
            self.estimate = accuracy_estimate
            self.trend = trend

    def _count_embedded_annotations(self, state: AnnotationState) -> int:
        return int(self._pool.is_embedded[self._pool.get_indices(state.annotations)].sum())

    def _compute_zero_shot_weights(self, classes: tuple[str, ...]) -> Tensor | None:
        assert self.model
        if not classes:
            return None
        return backbones.build_zero_shot_head(self.model, classes, self._settings.prompt)

    def _run_periodically(self, task_name: str, task: Callable[[], None]) -> None:
        while not self._stop_event.is_set():
            self._run_task(task_name, task)
            with self._update_condition:
                self._update_condition.wait(POLL_INTERVAL_SECONDS)

    def _run_task(self, task_name: str, task: Callable[[], None]) -> None:
        """Call `task`. Record any error for the page to display, so that labelling continues."""
        try:
            task()
        except Exception as error:
            if self.error_messages.get(task_name) != str(error):
                is_expected = isinstance(error, UsageError | ModelError | OSError)
                logger.error("%s", error, exc_info=not is_expected)
            self.error_messages[task_name] = str(error)
        else:
            self.error_messages.pop(task_name, None)
