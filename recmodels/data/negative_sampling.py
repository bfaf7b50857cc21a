"""Subsampling of the negative examples that a classifier or ranker is trained on."""

import numpy as np


def sample_negatives(
    labels: np.ndarray, rate: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Select every positive example, and each negative example with probability `rate`.

    Args:
        labels: Booleans of shape (examples,), true for a positive.
        rate: The sampling probability of a negative, in (0, 1].
        rng: The generator. One number is drawn for each example, positives included.

    Returns:
        The mask of the selected examples, and the inverse-probability weights that correct the
        sampling bias: 1 for a positive and `1 / rate` for a negative. Both have shape (examples,).
    """
    is_selected = labels | (rng.random(len(labels)) < rate)
    return is_selected, np.where(labels, 1, 1 / rate)
