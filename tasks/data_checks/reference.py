"""Baseline counts and limits for a day, estimated from the preceding reference period."""

from collections.abc import Mapping
from statistics import median, median_low

import numpy as np

from nightrec.tasks.data_checks.alarms import REFERENCE_DAYS

DAYS_PER_WEEK = 7
# A level that the log fell to in this many weeks of the reference period is normal for that log.
RECURRENCE_COUNT = 3
# The limit stays this far below such a recurring level.
RECURRING_LEVEL_FRACTION = 0.7


def get_reference_days(counts: np.ndarray, reference_end: int) -> list[int]:
    """Return the days with non-zero `counts` among the REFERENCE_DAYS before `reference_end`."""
    start = max(reference_end - REFERENCE_DAYS, 0)
    return (start + np.flatnonzero(counts[start:reference_end])).tolist()


def estimate_baseline_count(counts: np.ndarray, day: int, reference_days: list[int]) -> float:
    """Return the median of `counts` over `reference_days` on the weekday of `day`, or 0."""
    same_weekday = [
        int(counts[other]) for other in reference_days if (day - other) % DAYS_PER_WEEK == 0
    ]
    if not same_weekday:
        return 0.0
    if len(same_weekday) < RECURRENCE_COUNT:
        # A median of so few days is not robust to a single outlier.
        return min(*same_weekday, median(counts[reference_days].tolist()))
    return median_low(same_weekday)


def adapt_min_ratio(min_ratio: float, history: Mapping[int, tuple[float, float]]) -> float:
    """Return `min_ratio`, lowered if drops recur in RECURRENCE_COUNT weeks of `history`.

    Args:
        min_ratio: The configured limit on `observed / expected`.
        history: The observed and the expected count of each reference day.
    """
    last_day = max(history, default=0)
    weekly_minima: dict[int, float] = {}
    for day, (observed, expected) in history.items():
        if expected > 0:
            # An upper confidence bound, because the sequential test allows for sampling noise.
            ratio = (max(observed, 0) ** 0.5 + 1) ** 2 / expected
            week = (last_day - day) // DAYS_PER_WEEK
            weekly_minima[week] = min(ratio, weekly_minima.get(week, ratio))
    recurring_ratio = max(sorted(weekly_minima.values())[:RECURRENCE_COUNT], default=np.inf)
    return min(min_ratio, RECURRING_LEVEL_FRACTION * recurring_ratio)
