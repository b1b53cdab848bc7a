"""Build the labelling page's JSON responses: the status, a round, and one image's details."""

import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from app.datasets.annotations.table import describe_restored_rows
from app.datasets.splits import MIN_IMAGES_PER_CLASS
from app.escaping import format_path
from app.labelling import active_learning
from app.labelling.active_learning import LearnerSnapshot
from app.labelling.annotation import Annotation, ImageLabels
from app.labelling.annotation_store import AnnotationState, AnnotationStore
from app.labelling.image_pool import ImagePool
from app.labelling.learner import ActiveLearner
from app.telemetry.progress import escape_unprintable
from models.activation import apply_activation

JsonObject = dict[str, Any]
NEIGHBOR_COUNT = 4
# While embedding is in progress, a round with fewer images than this is deferred.
MIN_ROUND_SIZE = 12
FIT_TIMEOUT_SECONDS = 2


class LabellingViews:
    def __init__(
        self,
        pool: ImagePool,
        store: AnnotationStore,
        learner: ActiveLearner,
        train_flags: Sequence[str],
    ) -> None:
        self.pool = pool
        self.store = store
        self._learner = learner
        self._train_flags = train_flags

    def get_status(self) -> JsonObject:
        pool = self.pool
        learner = self._learner
        state = self.store.get_state()
        label_sets = [annotation.labels for annotation in self._get_pool_annotations(state)]
        class_counts = Counter(name for labels in label_sets for name in labels or ())
        table_path = self.store.table.path
        restored = state.restored_paths
        return {
            "directory": format_path(pool.directory),
            "table_path": format_path(table_path),
            "revision": state.revision,
            "classes": [
                {"name": name, "image_count": class_counts[name]} for name in state.classes
            ],
            "image_count": len(pool.paths),
            "pending_count": pool.pending_count,
            "unreadable_count": pool.unreadable_count,
            "labelled_count": sum(labels is not None for labels in label_sets),
            "skipped_count": sum(labels is None for labels in label_sets),
            "no_class_count": sum(labels == () for labels in label_sets),
            "restore_message": describe_restored_rows(table_path, restored) if restored else "",
            "can_undo": self.store.can_undo,
            "is_loading": not learner.model,
            "error_message": " ".join(dict.fromkeys(list(learner.error_messages.values()))),
            "estimate": learner.estimate and asdict(learner.estimate),
            "trend": learner.trend and asdict(learner.trend),
            "commands": self.build_commands(state),
        }

    def get_next_round(self) -> list[JsonObject] | None:
        """Return the images to label next: None if they are not ready, and [] if none remain."""
        snapshot = self._learner.wait_for_snapshot(FIT_TIMEOUT_SECONDS)
        if not snapshot:
            return None
        is_embedding = bool(self.pool.pending_count)
        indices = active_learning.select_round_images(self.pool, snapshot)
        if len(indices) < MIN_ROUND_SIZE and is_embedding:
            return None
        review_indices = active_learning.select_labels_to_review(self.pool, snapshot)
        return self.serialize_images([*review_indices, *indices], snapshot)

    def serialize_images(
        self, indices: list[int], snapshot: LearnerSnapshot | None = None
    ) -> list[JsonObject]:
        """Return each image's path, current labels and predicted labels."""
        state = self.store.get_state()
        snapshot = snapshot or self._learner.snapshot
        images = self._serialize_without_predictions(indices, state)
        if not (indices and snapshot and snapshot.probe):
            return images
        no_class_mask = active_learning.predict_no_class(self.pool, snapshot, np.array(indices))
        batch_logits = snapshot.compute_out_of_fold_logits(self.pool, np.array(indices)).numpy()
        for image, logits, has_no_class in zip(images, batch_logits, no_class_mask, strict=True):
            scores = apply_activation(logits, snapshot.activation)
            top_index, *other_indices = np.argsort(-logits).tolist()
            class_indices = [top_index]
            if snapshot.is_multi_label:
                class_indices += [index for index in other_indices if logits[index] > 0]
            predicted_labels = [snapshot.state.classes[index] for index in class_indices]
            image["predicted_labels"] = [] if has_no_class else predicted_labels
            image["probability"] = None if has_no_class else float(scores[top_index])
        return images

    def list_labelled_images(self, labels: ImageLabels, limit: int) -> tuple[list[JsonObject], int]:
        """Return the latest `limit` images that have `labels`, and the total number of matches."""
        state = self.store.get_state()
        indices = self.pool.get_indices(
            path
            for path, annotation in reversed([*state.annotations.items()])
            if _has_labels(annotation, labels)
        )
        return self._serialize_without_predictions(indices[:limit], state), len(indices)

    def get_image_details(self, index: int) -> JsonObject:
        """Return the full prediction for an image, and its nearest labelled neighbors."""
        self._learner.wait_for_snapshot(FIT_TIMEOUT_SECONDS)
        result = self._learner.classify_image(self.pool.paths[index])
        model = self._learner.model
        snapshot = self._learner.snapshot
        state = self.store.get_state()
        assert model and snapshot
        other_indices = snapshot.labelled.indices[snapshot.labelled.indices != index]
        similarities = active_learning.compute_similarities(self.pool, [index], other_indices)[0]
        neighbors = similarities.argsort(descending=True)[:NEIGHBOR_COUNT]
        return {
            "result": result.model_dump(exclude={"embedding", "accepted"}, exclude_none=True),
            "model": {
                "activation": snapshot.activation,
                "preprocessing": model.metadata.preprocessing.model_dump(),
            },
            "neighbors": [
                self._serialize_image(int(other_indices[neighbor]), state) for neighbor in neighbors
            ],
        }

    def build_commands(self, state: AnnotationState) -> list[str]:
        """Return the shell commands that train a model on the label table and serve it."""
        table_path = self.store.table.path
        annotations = self._get_pool_annotations(state)
        label_sets = [annotation.labels for annotation in annotations if annotation.labels]
        argv = ["mixserve", "train", _format_path_argument(table_path), "--out", "my-model"]
        argv += self._train_flags
        if table_path.parent.resolve() != self.pool.directory.resolve():
            argv += ["--images", _format_path_argument(self.pool.directory)]
        used = {name for labels in label_sets for name in labels}
        if any(" " in name or "," in name for name in used):
            argv += ["--label-separator", ";"]
        training_counts = Counter(
            name
            for annotation in annotations
            if not annotation.is_validation
            for name in annotation.labels or ()
        )
        undersized = [
            name for name in state.classes if training_counts[name] < MIN_IMAGES_PER_CLASS
        ]
        is_multi_label = any(len(labels) > 1 for labels in label_sets)
        if is_multi_label:
            argv.append("--multi-label")
        elif self._learner.has_text_encoder():
            undersized = []
            unused = [name for name in state.classes if name not in used and "," not in name]
            if unused:
                argv.append(f"--classes={','.join(unused)}")
        else:
            dropped = [name.replace(",", " ") for name in undersized if name in used]
            if dropped:
                argv.append(f"--drop-classes={','.join(dropped)}")
        if len(state.classes) - len(undersized) < 2 or training_counts.total() < 2:
            return [
                f"# Training needs two classes with {MIN_IMAGES_PER_CLASS} images each "
                f"in the train split."
            ]
        return [escape_unprintable(shlex.join(argv)), "mixserve serve --model my-model"]

    def _get_pool_annotations(self, state: AnnotationState) -> list[Annotation]:
        return [
            annotation
            for path, annotation in state.annotations.items()
            if path in self.pool.index_by_path
        ]

    def _serialize_without_predictions(
        self, indices: list[int], state: AnnotationState
    ) -> list[JsonObject]:
        return [
            self._serialize_image(index, state) | {"predicted_labels": None} for index in indices
        ]

    def _serialize_image(self, index: int, state: AnnotationState) -> JsonObject:
        path = self.pool.paths[index]
        labels = state.annotations[path].labels if path in state.annotations else None
        return {
            "id": index,
            "path": format_path(path.relative_to(self.pool.directory)),
            "labels": labels,
        }


def _has_labels(annotation: Annotation, labels: ImageLabels) -> bool:
    """Return whether `annotation` includes `labels`. None and () must match exactly."""
    return {*labels} <= {*(annotation.labels or ())} if labels else annotation.labels == labels


def _format_path_argument(path: Path) -> str:
    """Format `path` so that it cannot be parsed as a flag."""
    return f"./{path}" if str(path).startswith("-") else str(path)
