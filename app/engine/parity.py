"""Numerical parity checks of a runner's outputs against eager fp32 torch."""

import numpy as np
from PIL import Image, ImageOps

from app.engine.runner import (
    BackendUnavailableError,
    Crops,
    Outputs,
    Runner,
    are_outputs_finite,
    run_in_batches,
)
from models.activation import apply_activation
from models.preprocessing import Activation
from models.sample_images import SAMPLE_DIRECTORY
from models.type_aliases import FloatArray

# In fp32: absolute for probabilities, and relative to the maximum magnitude for any other output.
FP32_TOLERANCE = 1e-3
# The lower bound on the magnitude that `FP32_TOLERANCE` is relative to.
MIN_OUTPUT_MAGNITUDE = 10
INT8_CHECK_IMAGE_COUNT = 16
# The limit on the mean total variation distance between int8 and fp32 probabilities. A top-1
# comparison would fail on low-confidence samples.
MAX_TOTAL_VARIATION = 0.3
TOP_CLASS_COUNT = 5
# The limit on the RMS error of the top logits in half precision. The supporting measurements are
# in docs/precision.md, and come from benchmarks/half_precision.py.
MAX_LOGIT_ERROR = 0.03
# A model with fewer classes than ImageNet probably has no class for any bundled image. Its error on
# in-distribution images is two or three times that on the bundled ones, so its limit is lower.
MIN_GENERAL_CLASS_COUNT = 1000
MAX_SPECIALIZED_LOGIT_ERROR = 0.012
# The limit on the relative L2 error of any other output.
MAX_RELATIVE_ERROR = 0.1
# The limit on the relative L2 error of logits that are served without an activation.
MAX_RAW_LOGIT_ERROR = 0.003


class PrecisionError(BackendUnavailableError):
    """Half precision fails the precision check. This is common, and is not a malfunction."""


def check_finite_outputs(outputs: Outputs) -> None:
    if not are_outputs_finite(outputs):
        raise BackendUnavailableError("its output is not finite")


def check_fp32_parity(actual: Outputs, expected: Outputs, activation: Activation) -> None:
    """Raise `BackendUnavailableError` if an fp32 output exceeds `FP32_TOLERANCE`."""
    for name, values in actual.items():
        pair = np.stack([values, expected[name]])
        magnitude = max(MIN_OUTPUT_MAGNITUDE, np.abs(pair[1]).max())
        _check_max_difference(name, pair, FP32_TOLERANCE * magnitude)
        if name == "logits" and activation != "none":
            _check_max_difference(
                "probabilities", apply_activation(pair, activation), FP32_TOLERANCE
            )


def load_natural_images(height: int, width: int) -> Crops:
    """Return two crops of every bundled image: the full image, and its mirrored center.

    Synthetic images do not expose a model's rounding errors.
    """
    crops = []
    for path in sorted(SAMPLE_DIRECTORY.glob("*.jpg")):
        with Image.open(path) as image:
            center_crop = ImageOps.mirror(ImageOps.fit(image, (width, height), bleed=0.2))
            full_crop = ImageOps.fit(image, (width, height))
            crops += [np.array(full_crop), np.array(center_crop)]
    return crops


def check_half_precision(actual: Outputs, expected: Outputs, activation: Activation) -> None:
    """Raise `PrecisionError` if half-precision outputs for `load_natural_images` exceed a limit.

    It compares logits, since the probabilities of a few images are mostly saturated.
    """
    for name, values in actual.items():
        error_norm = np.linalg.norm(values - expected[name])
        relative_error = error_norm / (np.linalg.norm(expected[name]) or 1)
        is_raw_logits = name == "logits" and activation == "none"
        limit = MAX_RAW_LOGIT_ERROR if is_raw_logits else MAX_RELATIVE_ERROR
        if not relative_error <= limit:
            raise PrecisionError(
                f"its {name} would differ from fp32's by {relative_error:.1%}, "
                f"and the limit is {limit:.1%}"
            )
    rms_error = compute_logit_error(actual["logits"], expected["logits"], activation)
    is_general_model = expected["logits"].shape[1] >= MIN_GENERAL_CLASS_COUNT
    limit = MAX_LOGIT_ERROR if is_general_model else MAX_SPECIALIZED_LOGIT_ERROR
    if activation != "none" and not rms_error <= limit:
        raise PrecisionError(
            f"its logits differ from fp32's by {rms_error:.2g} RMS, and the limit is {limit}"
        )


def compute_logit_error(actual: FloatArray, expected: FloatArray, activation: Activation) -> float:
    """Return the RMS error over the `TOP_CLASS_COUNT` highest expected logits of every image."""
    top_indices = np.argsort(-expected)[:, :TOP_CLASS_COUNT]
    errors = np.take_along_axis(actual - expected, top_indices, axis=1)
    if activation == "softmax":
        # Softmax is invariant to a constant added to all logits.
        return float(np.sqrt(errors.var(axis=1, ddof=1).mean()))
    return float(np.sqrt(np.square(errors).mean()))


def check_int8_parity(runner: Runner, reference_runner: Runner, calibration_images: Crops) -> None:
    """Raise if int8 severely degrades the model, as it can with depthwise convolutions."""
    images = calibration_images[:INT8_CHECK_IMAGE_COUNT]
    actual = run_in_batches(runner, images)["logits"]
    expected = run_in_batches(reference_runner, images)["logits"]
    differences = np.abs(
        apply_activation(actual, "softmax") - apply_activation(expected, "softmax")
    )
    total_variation = differences.sum(1).mean() / 2
    if not total_variation <= MAX_TOTAL_VARIATION:
        raise BackendUnavailableError(
            f"it shifts {total_variation:.0%} of the probability mass on the calibration images, "
            f"and the limit is {MAX_TOTAL_VARIATION:.0%}"
        )


def _check_max_difference(name: str, pair: FloatArray, tolerance: float) -> None:
    difference = np.abs(pair[0] - pair[1]).max()
    if not difference <= tolerance:
        raise BackendUnavailableError(
            f"its output `{name}` differs from fp32 torch by {difference:.2g}, "
            f"and the tolerance is {tolerance:.2g}"
        )
