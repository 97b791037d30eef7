"""Types and conversions for probabilities and logits, as arrays of shape (rows, classes)."""

import numpy as np
from numpy.typing import NDArray

FloatArray = NDArray[np.float64]
Probs = FloatArray
Scores = FloatArray  # logits or causal effects; the argmax of a row is its predicted class


def softmax(scores: Scores) -> Probs:
    """Convert `scores` to probabilities along the last axis."""
    exponentials = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return exponentials / exponentials.sum(axis=-1, keepdims=True)


def clipped_log(probs: Probs) -> Scores:
    """Return the logarithm of `probs`, clipped at 1e-30 so that causal effects stay finite."""
    return np.log(np.maximum(probs, 1e-30))
