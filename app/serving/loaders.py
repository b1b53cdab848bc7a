"""How the registry turns a model's snapshot into a running classifier."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from app.images.pool import DecodePool
from app.pipeline.classifier import Classifier
from app.pipeline.loading import free_closed_models, load_classifier
from app.serving.service_files import ModelSnapshot


class ModelLoader(Protocol):
    def load_classifier(self, name: str, snapshot: ModelSnapshot, pool: DecodePool) -> Classifier:
        """Start the model. Raise `ModelError` or `UsageError` if it cannot run."""

    def release_memory(self) -> None:
        """Return the memory of closed classifiers to the operating system."""


@dataclass(frozen=True)
class LocalLoader:
    """Runs the models in this process."""

    # Selects the GPU, unless the settings do.
    device_index: int
    thread_count: int
    # Called with the model's name and the size of every batch.
    on_batch: Callable[[str, int], None]

    def load_classifier(self, name: str, snapshot: ModelSnapshot, pool: DecodePool) -> Classifier:
        settings = snapshot.settings.model_copy(update={"threads": self.thread_count})
        on_batch = partial(self.on_batch, name)
        return load_classifier(settings, pool, snapshot.files, self.device_index, on_batch)

    def release_memory(self) -> None:
        free_closed_models()
