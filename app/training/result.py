"""The result of a training run, from which the model directory and the report are built."""

import json
from dataclasses import dataclass
from typing import Any

from app.evaluation.metrics import EvaluatedImage, MetricsAccumulator
from app.evaluation.thresholds import REUSED_SAMPLE_WEIGHT
from models.loading import LATEST_FORMAT_VERSION
from models.training_record import TRAINING_RECORD_FILE, TrainingRecord


@dataclass(frozen=True)
class TrainingResult:
    # In the layout of the model's own library.
    files: dict[str, bytes]
    # The keys that mixserve adds to the config.json in `files`.
    config_overrides: dict[str, object]
    record: TrainingRecord
    # The predictions that select the confidence threshold: out-of-fold ones for a linear probe,
    # and those that selected the epoch for a Mixer.
    selection_metrics: MetricsAccumulator
    # From images that influenced neither weights nor hyperparameters. A Mixer always has them.
    validation_metrics: MetricsAccumulator | None

    def build_model_files(
        self, target_accuracy: float | None, confidence_threshold: float | None
    ) -> dict[str, bytes]:
        """Return the content of every file of the model directory, by file name."""
        config = json.loads(self.files["config.json"]) | self.config_overrides
        config |= {"mixserve_format": LATEST_FORMAT_VERSION, "training": TRAINING_RECORD_FILE}
        # These may have been inherited from the base model.
        config.pop("min_probability", None)
        config.pop("target_accuracy", None)
        if confidence_threshold is not None:
            config |= {"min_probability": confidence_threshold, "target_accuracy": target_accuracy}
        config_json = json.dumps(config, indent=2, ensure_ascii=False) + "\n"
        return self.files | {
            "config.json": config_json.encode(),
            TRAINING_RECORD_FILE: self.record.to_bytes(),
        }

    def build_report(self, confidence_threshold: float | None) -> dict[str, Any]:
        """Return the metrics to print. The key `basis` describes the images that were scored."""
        if self.validation_metrics:
            return self.validation_metrics.build_report(confidence_threshold) | {
                "basis": "validation images"
            }
        report = self.selection_metrics.build_report(confidence_threshold, REUSED_SAMPLE_WEIGHT)
        return report | {"basis": "images, by cross-validation"}

    def rank_label_errors(self) -> list[EvaluatedImage]:
        """Return every scored image, in ascending order of its label's predicted probability."""
        accumulators = filter(None, [self.selection_metrics, self.validation_metrics])
        predictions = (
            prediction for metrics in accumulators for prediction in metrics.evaluated_images
        )
        return sorted(predictions, key=lambda prediction: prediction.true_label_probability)
