"""Postprocessing: activation, top-k, OOD detection, confidence threshold and heat map."""

import base64
import json
import math
from collections.abc import Sequence
from itertools import accumulate
from typing import get_args

import numpy as np

from app.engine.runner import Outputs
from app.errors import UnprocessableContentError
from app.images.crops import Crop
from app.pipeline.model_spec import ClassifierHead, ModelSpec
from app.pipeline.results import (
    Heatmap,
    ImageInfo,
    Include,
    PatchShapes,
    Prediction,
    PredictionOptions,
    Result,
)
from models.activation import apply_activation
from models.heatmaps import HeatmapGenerator
from models.preprocessing import Activation
from models.type_aliases import FloatArray

# The model output that an `include` value is computed from.
OUTPUT_BY_INCLUDE = {"embedding": "embedding", "heatmap": "feature_map"}
# The error message for an `include` value that the model does not support.
UNAVAILABLE_MESSAGES = {
    "patch_shapes": "This model has no patch embedding",
    "embedding": "This model does not expose its embedding, like most ONNX models",
    "heatmap": "This model has no feature map that is known to localize the object",
}
# Upper bounds on JSON sizes. `PREDICTION_BYTES` excludes the label.
NUMBER_BYTES = 24
PREDICTION_BYTES = 64
RESULT_BYTES = 1024
PREVIEW_BYTES = 600 * 2**10


def get_top_k_indices(logits: FloatArray, count: int) -> list[int]:
    """Return the indices of the `count` highest logits, in descending order.

    Logits are ranked instead of probabilities, because a saturated activation produces ties.
    """
    candidates = np.arange(len(logits))
    if count < len(logits):
        candidates = np.flatnonzero(logits >= np.partition(logits, -count)[-count])
    ranking: list[int] = candidates[np.argsort(-logits[candidates], kind="stable")].tolist()
    return ranking[:count]


def _compute_max_label_bytes(labels: Sequence[str]) -> list[int]:
    """Return a list whose item `k - 1` is the total JSON size of the `k` longest labels."""
    lengths = (len(json.dumps(label, ensure_ascii=False).encode()) for label in labels)
    return [*accumulate(sorted(lengths, reverse=True))]


class ResultBuilder:
    """Builds one model's results and estimates their size."""

    def __init__(self, spec: ModelSpec, output_shapes: dict[str, tuple[int, ...]]) -> None:
        metadata = spec.metadata
        self._model_name = metadata.name
        self._model_version = metadata.version
        self._labels = metadata.labels.names
        self._activation = metadata.activation
        self._ood_detector = metadata.ood_detector
        self._confidence_threshold = metadata.confidence_threshold
        self._needs_embedding = bool(metadata.ood_detector or metadata.takes_classes)
        shapes = metadata.patch_shapes
        self.patch_shapes = PatchShapes.model_validate(shapes) if shapes else None
        is_supported = {
            field: output in metadata.output_names for field, output in OUTPUT_BY_INCLUDE.items()
        }
        is_supported |= {"patch_shapes": bool(shapes), "preview": True}
        self.supported_includes: list[Include] = [
            field for field in get_args(Include) if is_supported[field]
        ]
        self._max_label_bytes = _compute_max_label_bytes(self._labels)
        self._output_sizes = {name: math.prod(shape) for name, shape in output_shapes.items()}
        self._embedding_size = self._output_sizes.get("embedding", 0)
        layout = spec.feature_map
        self._cell_count = layout.row_count * layout.column_count if layout else 0
        self._heatmaps = HeatmapGenerator(layout, spec.pool_tokens) if layout else None
        self._model_head = spec.head

    def is_slow(self, options: PredictionOptions) -> bool:
        """Return whether a result is expensive to build, regardless of its size."""
        return "heatmap" in options.include and bool(self._heatmaps and not self._heatmaps.is_exact)

    def estimate_output_bytes(self, options: PredictionOptions) -> int:
        """Return the size in bytes of the model's float32 outputs for one image."""
        output_names = ("logits", *self.get_extra_outputs(options))
        return 4 * sum(self._output_sizes[name] for name in output_names)

    def estimate_json_bytes(
        self, options: PredictionOptions, head: ClassifierHead | None = None
    ) -> int:
        """Return an upper bound on the JSON size of one image's result."""
        label_bytes = _compute_max_label_bytes(head.class_names) if head else self._max_label_bytes
        top_k = min(options.top_k, len(label_bytes))
        byte_count = RESULT_BYTES + top_k * PREDICTION_BYTES + label_bytes[top_k - 1]
        byte_count += NUMBER_BYTES * self._embedding_size * ("embedding" in options.include)
        byte_count += 2 * NUMBER_BYTES * self._cell_count * ("heatmap" in options.include)
        return byte_count + PREVIEW_BYTES * ("preview" in options.include)

    def get_extra_outputs(self, options: PredictionOptions) -> frozenset[str]:
        """Return the required outputs other than logits. Reject unsupported `include` values."""
        for field in options.include:
            if field not in self.supported_includes:
                raise UnprocessableContentError(
                    f"{field}_unavailable",
                    f"{UNAVAILABLE_MESSAGES[field]}; remove {field} from include.",
                )
        needs_embedding = self._needs_embedding or "heatmap" in options.include
        fields = [*options.include, *(["embedding"] if needs_embedding else [])]
        return frozenset(OUTPUT_BY_INCLUDE[field] for field in fields if field in OUTPUT_BY_INCLUDE)

    def build_result(
        self,
        crop: Crop,
        outputs: Outputs,
        options: PredictionOptions,
        activation: Activation | None = None,
        head: ClassifierHead | None = None,
    ) -> Result:
        logits = outputs["logits"]
        labels = head.class_names if head else self._labels
        if head:
            logits = np.einsum("cw,w->c", head.weight, outputs["embedding"]) + head.bias
        ranking = get_top_k_indices(logits, options.top_k)
        scores = apply_activation(logits, activation or self._activation)[ranking].tolist()
        result = Result(
            model=self._model_name,
            model_version=self._model_version,
            predictions=[
                Prediction(label=labels[index], index=index, probability=score)
                for index, score in zip(ranking, scores, strict=True)
            ],
            image=ImageInfo(format=crop.format, width=crop.size[0], height=crop.size[1]),
        )
        if self._ood_detector:
            result.familiarity = self._ood_detector.compute_similarity(outputs["embedding"])
            result.familiar = result.familiarity >= self._ood_detector.threshold
        if self._confidence_threshold is not None:
            # The threshold applies to the model's default activation, not to a request's override.
            confidence = float(apply_activation(logits, self._activation)[ranking[0]])
            is_confident = confidence >= self._confidence_threshold
            result.accepted = is_confident and result.familiar is not False
        if "patch_shapes" in options.include:
            result.patch_shapes = self.patch_shapes
        if "embedding" in options.include:
            result.embedding = outputs["embedding"].tolist()
        if "heatmap" in options.include:
            result.heatmap = self._build_heatmap(outputs, head, ranking[0], crop, logits)
        if crop.preview:
            result.preview = f"data:image/jpeg;base64,{base64.b64encode(crop.preview).decode()}"
        return result

    def _build_heatmap(
        self,
        outputs: Outputs,
        head: ClassifierHead | None,
        class_index: int,
        crop: Crop,
        logits: FloatArray,
    ) -> Heatmap:
        head = head or self._model_head
        assert head and self._heatmaps
        embedding = outputs["embedding"]
        feature_map = outputs["feature_map"]
        values = self._heatmaps.compute_values(
            feature_map, embedding, head.weight, head.bias, class_index
        )
        logit = np.einsum("w,w", embedding, head.weight[class_index]) + head.bias[class_index]
        contrast = None
        if self._heatmaps.is_exact and self._activation == "softmax":
            contrast = self._heatmaps.compute_contrast(
                feature_map, embedding, head.weight, head.bias, class_index, logits
            )
        return Heatmap(
            index=class_index,
            logit=float(values.mean() if self._heatmaps.is_exact else logit),
            exact=self._heatmaps.is_exact,
            values=values.tolist(),
            contrast=None if contrast is None else contrast.tolist(),
            box=[round(edge, 2) for edge in crop.box],
        )
