"""A checkpoint's preprocessing parameters. `--help` imports this module, so it avoids torch."""

import math
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, PositiveInt, field_validator

from models.errors import ModelError

Activation = Literal["softmax", "sigmoid", "none"]
HeadActivation = Literal["none", "relu", "gelu", "tanh"]
# In the order of Pillow's `Resampling` values.
Interpolation = Literal["nearest", "lanczos", "bilinear", "bicubic", "box", "hamming"]
CropMode = Literal["center", "squash", "border"]
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


class Preprocessing(BaseModel):
    """Resize, crop and normalization parameters. Defaults apply if a checkpoint declares none."""

    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)

    size: PositiveInt | tuple[PositiveInt, PositiveInt]
    """The side length of a square input, or its height and width, in pixels."""
    interpolation: Interpolation = "bilinear"
    crop_mode: CropMode = "squash"
    crop_pct: float = Field(1.0, gt=0, le=2)
    """The input size as a fraction of the resized image. Above 1, the image is padded."""
    crop_rounding: Literal["nearest", "down"] = "nearest"
    """How the crop offset is rounded when the margin is odd, which differs between libraries."""
    mean: tuple[FiniteFloat, ...] = IMAGENET_MEAN
    std: tuple[Annotated[FiniteFloat, Field(gt=0)], ...] = IMAGENET_STD
    channel_order: Literal["RGB", "BGR"] = "RGB"
    """The channel order of the input, `mean` and `std`."""
    white_level: int | None = Field(None, gt=0)
    """The sample value of white in images of more than 8 bits that do not declare it."""

    @field_validator("size")
    @classmethod
    def _collapse_square_size(cls, size: int | tuple[int, int]) -> int | tuple[int, int]:
        return size[0] if isinstance(size, tuple) and size[0] == size[1] else size

    @property
    def height(self) -> int:
        return self.size if isinstance(self.size, int) else self.size[0]

    @property
    def width(self) -> int:
        return self.size if isinstance(self.size, int) else self.size[1]

    def replace(self, **changes: object) -> "Preprocessing":
        return Preprocessing.model_validate(self.model_dump() | changes)


def compute_crop_pct(crop_side: int, resized_side: int) -> float:
    """Return the `crop_pct` that yields exactly `resized_side`, despite floating-point rounding."""
    crop_pct = crop_side / resized_side
    is_exact = math.floor(crop_side / crop_pct) == resized_side
    return crop_pct if is_exact else math.nextafter(crop_pct, 0)


def check_channel_count(channel_count: int) -> None:
    if channel_count not in (1, 3):
        raise ModelError(
            f"the model takes {channel_count} channels, but images are decoded to RGB (3) or "
            "grayscale (1); wrap it in a module that takes RGB and adds the other channels, and "
            "export that module to ONNX."
        )
