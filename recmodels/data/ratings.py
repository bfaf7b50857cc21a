"""The threshold between low ratings and positive interactions, and its application to events."""

import numpy as np

from nightrec.recmodels.data.user_batch import DISLIKED, SEEN

SCALE_SAMPLE_SIZE = 500  # The number of earliest ratings from which a run infers the scale.
_SCALE_MAXIMA = (1, 2, 3, 5, 7, 10, 20, 100)
_OUTLIER_FRACTION = 0.01  # This fraction of the ratings at each end may lie outside the scale.
_MIN_POSITIVE_FRACTION = 0.1  # With fewer values in the upper half, a column is not a rating scale.
_MAX_ZERO_FRACTION = 0.4  # With more zeros, 0 is a placeholder for "not rated".


def infer_like_rating(ratings: np.ndarray) -> float:
    """Return the midpoint of the scale of `ratings`, below which a rating is low.

    The scale runs from 0 to the smallest of `_SCALE_MAXIMA` that covers the ratings, so the result
    does not depend on how generous the users are. It is 0 for a scale that is centred on 0, and for
    values that fit no scale, such as play counts. No value of a constant column is low.

    Args:
        ratings: The ratings, of shape (events,). NaN is ignored.
    """
    ratings = ratings[np.isfinite(ratings)]
    if not len(ratings):
        return 0.0
    lowest = float(np.quantile(ratings, _OUTLIER_FRACTION, method="lower"))
    highest = float(np.quantile(ratings, 1 - _OUTLIER_FRACTION, method="higher"))
    if highest <= 0:
        return highest
    if highest > _SCALE_MAXIMA[-1]:
        return 0.0
    maximum = next(maximum for maximum in _SCALE_MAXIMA if maximum >= highest)
    if lowest < -highest / 3:
        return 0.0
    midpoint = maximum / 2
    if lowest == highest:
        return min(midpoint, lowest)
    is_binary = maximum == 1
    has_few_positives = (ratings >= midpoint).mean() < _MIN_POSITIVE_FRACTION
    has_placeholders = (ratings == 0).mean() > _MAX_ZERO_FRACTION
    return 0.0 if not is_binary and (has_few_positives or has_placeholders) else midpoint


def select_earliest_ratings(ratings: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Return the `SCALE_SAMPLE_SIZE` earliest `ratings` that are not NaN, and any ties in `times`.

    Later events do not change this sample, so a threshold that is inferred from it is the same on
    every night and at every later cutoff.
    """
    is_rated = ~np.isnan(ratings)
    rated_times = times[is_rated]
    if len(rated_times) <= SCALE_SAMPLE_SIZE:
        return ratings[is_rated]
    rated_times.partition(SCALE_SAMPLE_SIZE - 1)
    return ratings[is_rated & (times <= rated_times[SCALE_SAMPLE_SIZE - 1])]


def mark_low_ratings(
    ratings: np.ndarray, like_rating: float, strength: np.ndarray, flags: np.ndarray
) -> None:
    """Turn events with `ratings` below `like_rating` into dislikes, in `strength` and `flags`."""
    is_low = ratings < like_rating
    strength[is_low] = 0
    flags[is_low] |= SEEN | DISLIKED
