"""The model registry: loads, swaps and drains the models that a worker serves."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from app.errors import NotFoundError, UsageError
from app.images.pool import DecodePool
from app.pipeline.classifier import Classifier
from app.serving.loaders import ModelLoader
from app.serving.service_files import ModelSnapshot
from models.errors import ModelError


@dataclass(eq=False)
class RegistryEntry:
    classifier: Classifier
    content_hash: str
    # The number of requests that are using the classifier.
    reference_count: int = 0


class ModelRegistry:
    def __init__(self, loader: ModelLoader, pool: DecodePool) -> None:
        self._loader = loader
        self._pool = pool
        # Includes those that a reload has prepared, and excludes those that are draining.
        self._loaded_entries: set[RegistryEntry] = set()
        # Replaced atomically and never mutated while served, so any thread can read it.
        self._entries: dict[str, RegistryEntry] = {}
        self._condition = threading.Condition()

    def get_classifiers(self) -> dict[str, Classifier]:
        return {name: entry.classifier for name, entry in self._entries.items()}

    def get(self, name: str | None) -> Classifier:
        """Return the model called `name`, or the default model if `name` is None."""
        return self._get_entry(name).classifier

    @contextmanager
    def acquire_classifier(
        self, name: str | None = None, content_hash: str | None = None
    ) -> Iterator[Classifier]:
        """Yield a model, and keep it running until the block exits even if a reload replaces it.

        `content_hash` selects a loaded model, whether or not it is being served yet.
        """
        with self._condition:
            entry = self._find_loaded_entry(content_hash) if content_hash else self._get_entry(name)
            entry.reference_count += 1
        try:
            yield entry.classifier
        finally:
            with self._condition:
                entry.reference_count -= 1
                if entry not in self._loaded_entries:
                    self._condition.notify_all()

    def build_entries(self, snapshots: Mapping[str, ModelSnapshot]) -> dict[str, RegistryEntry]:
        """Load new, changed and failed models, and reuse the others. Do not serve them yet."""
        entries: dict[str, RegistryEntry] = {}
        try:
            for name, snapshot in snapshots.items():
                entries[name] = self._build_entry(name, snapshot, prefix_errors=len(snapshots) > 1)
        except BaseException:
            self.retire_entries(entries)
            raise
        return entries

    def swap_entries(self, entries: dict[str, RegistryEntry]) -> dict[str, RegistryEntry]:
        """Start serving `entries`, and return the previous entries."""
        with self._condition:
            previous_entries = self._entries
            self._entries = entries
        return previous_entries

    def retire_entries(self, entries: dict[str, RegistryEntry]) -> None:
        """Clear `entries`, then drain and close those that are not being served."""
        unserved = [entry for entry in entries.values() if entry not in self._entries.values()]
        entries.clear()
        if not unserved:
            return
        with self._condition:
            self._loaded_entries.difference_update(unserved)
            self._condition.wait_for(lambda: not any(entry.reference_count for entry in unserved))
        while unserved:
            unserved.pop().classifier.close()
        self._loader.release_memory()

    def close(self) -> None:
        for entry in self._entries.values():
            entry.classifier.close()

    def _get_entry(self, name: str | None) -> RegistryEntry:
        entries = self._entries
        entry = entries.get(next(iter(entries)) if name is None else name)
        if entry:
            return entry
        raise NotFoundError(
            "unknown_model", f"Unknown model {str(name)[:64]!r}; /models lists the served models."
        )

    def _find_loaded_entry(self, content_hash: str) -> RegistryEntry:
        for entry in self._loaded_entries:
            if entry.content_hash == content_hash:
                return entry
        raise UsageError("The engine was restarted or reloaded, and no longer has this model.")

    def _build_entry(
        self, name: str, snapshot: ModelSnapshot, prefix_errors: bool
    ) -> RegistryEntry:
        content_hash = snapshot.content_hash
        current = self._entries.get(name)
        if current and current.content_hash == content_hash and current.classifier.is_alive():
            return current
        try:
            classifier = self._loader.load_classifier(name, snapshot, self._pool)
        except (ModelError, UsageError) as error:
            if prefix_errors:
                raise UsageError(f"models.{name}: {error}") from error
            raise
        entry = RegistryEntry(classifier, content_hash)
        with self._condition:
            self._loaded_entries.add(entry)
        return entry
