"""Prediction options and result schemas, shared by the HTTP API and the CLI."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

Include = Literal["patch_shapes", "embedding", "heatmap", "preview"]


class Schema(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True, from_attributes=True)


class PredictionOptions(Schema):
    top_k: int = Field(5, ge=1)
    """The number of classes to return. If it exceeds the class count, all are returned."""
    include: list[Include] = []
    """Optional result fields. Repeat the parameter, or separate the values with commas."""


class Prediction(Schema):
    label: str
    index: int
    probability: float
    """The score after the model's activation: softmax, sigmoid or none."""


class ImageInfo(Schema):
    """The uploaded image's format, and its size after EXIF orientation is applied."""

    format: str
    width: int
    height: int


class PatchShapes(Schema):
    input: list[int]
    projected: list[int]
    tokens: list[int]
    patch_size: int


class Heatmap(Schema):
    """A class activation map: the contribution of each image region to the top-1 class."""

    index: int
    logit: float
    exact: bool
    """Whether the mean of `values` is the logit. If not, `values` only rank the cells."""
    values: list[list[float]]
    """Row-major per-cell logits, or per-cell probabilities if `exact` is false."""
    contrast: list[list[float]] | None = None
    """For exact softmax maps: `values` minus the other classes' maps, weighted by probability."""
    box: list[float]
    """The region that the grid covers in the EXIF-oriented image: left, top, right, bottom."""


class Result(Schema):
    model: str
    model_version: str
    """A hash of the weights, labels, prompt, preprocessing, activation and confidence threshold."""
    predictions: list[Prediction]
    image: ImageInfo
    familiar: bool | None = None
    """False if the image is out-of-distribution (OOD). Only for a model with an OOD detector."""
    familiarity: float | None = None
    """The k-NN score behind `familiar`: the highest cosine similarity to a training image."""
    accepted: bool | None = None
    """Whether the top-1 probability reaches the confidence threshold and the image is not OOD.

    Only for a model with a confidence threshold.
    """
    patch_shapes: PatchShapes | None = None
    embedding: list[float] | None = None
    """The feature vector that is the input of the classifier head."""
    heatmap: Heatmap | None = None
    preview: str | None = None
    """The uncropped, EXIF-oriented image as a JPEG data URL, at most 768 px per side."""
