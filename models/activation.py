"""Convert logits to scores."""

import numpy as np
from numpy.typing import NDArray

from models.preprocessing import Activation


def apply_activation(logits: NDArray[np.float32], activation: Activation) -> NDArray[np.float32]:
    """Apply `activation` along the last axis."""
    if activation == "softmax":
        exponentials = np.exp(logits - logits.max(axis=-1, keepdims=True))
        return np.asarray(exponentials / exponentials.sum(axis=-1, keepdims=True))
    # This form of the sigmoid cannot overflow.
    return np.exp(-np.logaddexp(0, -logits)) if activation == "sigmoid" else logits
