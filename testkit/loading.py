"""Load a model in this process."""

import numpy as np
import pytest

from app.pipeline.bulk import open_classifier
from app.pipeline.results import PredictionOptions
from app.settings import ModelSettings
from models.activation import apply_activation
from models.artifacts import read_artifacts
from models.errors import ModelError
from models.loading import load_model
from testkit.images import encode_image


def get_load_error(spec, **options):
    """Assert that loading `spec` raises a one-line `ModelError`, and return its message."""
    with pytest.raises(ModelError) as exc_info:
        load_model(str(spec), **options)
    [message] = str(exc_info.value).splitlines()
    return message


def compute_scores(images, model, **overrides):
    """Return the scores, of shape (images, classes), and the model's metadata."""
    backend = "auto" if read_artifacts(str(model)).is_onnx else "torch"
    settings = ModelSettings(model=str(model), backend=backend, **overrides)
    with open_classifier(settings) as classifier:
        uploads = [encode_image(image, "PNG") for image in images]
        results = classifier.submit(uploads, PredictionOptions()).result()
        logits = [result.outputs["logits"] for result in results]
    return apply_activation(np.stack(logits), classifier.metadata.activation), classifier.metadata
