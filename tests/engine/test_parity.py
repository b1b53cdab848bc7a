"""The precision check, which accepts or rejects half precision."""

import numpy as np
import pytest

from app.engine.parity import check_half_precision
from app.engine.runner import BackendUnavailableError


def generate_outputs(class_count, noise=0.0, shift=0.0):
    generator = np.random.default_rng(0)
    logits = generator.normal(0, 3, (8, class_count))
    return {"logits": logits + generator.normal(shift, noise, logits.shape)}


def test_logit_error_limit_is_lower_for_model_with_few_classes():
    check_half_precision(generate_outputs(1000, 0.02), generate_outputs(1000), "softmax")
    check_half_precision(generate_outputs(6, 0.008), generate_outputs(6), "softmax")
    for class_count, noise in ((1000, 0.05), (6, 0.02)):
        actual = generate_outputs(class_count, noise)
        with pytest.raises(BackendUnavailableError, match="logits differ"):
            check_half_precision(actual, generate_outputs(class_count), "softmax")


@pytest.mark.parametrize("activation", ["sigmoid", "none"])
def test_constant_logit_shift_passes_only_with_softmax(activation):
    check_half_precision(generate_outputs(6, shift=0.1), generate_outputs(6), "softmax")
    with pytest.raises(BackendUnavailableError):
        check_half_precision(generate_outputs(6, shift=0.1), generate_outputs(6), activation)


def test_feature_map_check_tolerates_single_outlier_but_not_scale_error():
    expected = generate_outputs(6) | {"feature_map": np.ones((8, 7, 7, 64))}
    actual = generate_outputs(6) | {"feature_map": expected["feature_map"].copy()}
    actual["feature_map"][0, 0, 0, 0] = 3
    check_half_precision(actual, expected, "softmax")
    actual["feature_map"] = 1.2 * expected["feature_map"]
    with pytest.raises(BackendUnavailableError, match="feature_map"):
        check_half_precision(actual, expected, "softmax")
