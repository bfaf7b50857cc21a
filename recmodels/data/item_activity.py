"""Which items are new, rising or popular, by definitions that can be recomputed from raw events.

Unlike `Trends`, these counts have no decay or smoothing, and they include the events of bots.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from nightrec.recmodels.data.user_batch import UserBatch
from nightrec.recmodels.kernels import kernel

# Periods that end at the cutoff, in days. `scale_period` shortens them for a fast-changing log.
LATELY_DAYS = 14.0
_NEW_DAYS = 30.0
_RISING_DAYS = 7.0
_USUAL_DAYS = 28.0  # It ends where the period of `_RISING_DAYS` starts.

MIN_POPULAR_USERS = 5
_MIN_RISING_USERS = 20
_MIN_RISING_FACTOR = 2
_ROUNDING_TOLERANCE = 1e-9


@dataclass(frozen=True, eq=False)
class ItemActivity:
    """Each item's activity before a cutoff. All arrays have shape (items,).

    Attributes:
        user_counts: The number of users with a positive event.
        is_popular: Whether the item is popular by `user_counts`.
        is_popular_lately: Whether the item is popular among the users of the last `LATELY_DAYS`.
        is_new: Whether the item's first event of any type is in the last `_NEW_DAYS`, and at least
            that long after the first event of the log.
        rising_factors: The ratio of the recent to the usual rate, rounded down. Zero for an item
            that is not rising.
    """

    user_counts: np.ndarray
    is_popular: np.ndarray
    is_popular_lately: np.ndarray
    is_new: np.ndarray
    rising_factors: np.ndarray

    @classmethod
    def from_users(cls, users: UserBatch, time_scale: float | None) -> Self:
        """Count the events of all `users` of a fold. `time_scale` is None with no timestamps."""
        user_counts, _ = _count_events(users, -np.inf, np.inf)
        is_popular = _find_popular(user_counts)
        if time_scale is None:
            no_items = np.zeros(users.n_items, bool)
            return cls(user_counts, is_popular, no_items, no_items, np.zeros_like(user_counts))
        recent_user_counts, _ = _count_events(users, -np.inf, scale_period(LATELY_DAYS, time_scale))
        first_times = np.full(users.n_items, np.inf)
        np.minimum.at(first_times, users.item, users.time)
        ages = users.cutoff_day - first_times  # Minus infinity for an item with no event.
        new_days = scale_period(_NEW_DAYS, time_scale)
        return cls(
            user_counts=user_counts,
            is_popular=is_popular,
            is_popular_lately=_find_popular(recent_user_counts),
            is_new=(ages >= 0) & (ages <= min(new_days, ages.max(initial=0) - new_days)),
            rising_factors=_compute_rising_factors(users, ages, time_scale),
        )


def scale_period(days: float, time_scale: float) -> float:
    """Return `days` times `time_scale`, but at most `days`, so that "lately" stays recent."""
    return days * min(time_scale, 1)


def _find_popular(user_counts: np.ndarray) -> np.ndarray:
    """Flag the `user_counts` that reach `MIN_POPULAR_USERS` and the mean of the non-zero counts."""
    mean_count = user_counts.sum() / max(np.count_nonzero(user_counts), 1)
    return user_counts >= max(mean_count, MIN_POPULAR_USERS)


def _compute_rising_factors(users: UserBatch, ages: np.ndarray, time_scale: float) -> np.ndarray:
    """Return `ItemActivity.rising_factors`, from the `ages` of the items' first events in days.

    The usual rate is the higher of the rates in the preceding `_USUAL_DAYS` and in the item's whole
    earlier life. The factor is the lower of those for events and for users per day, so that one
    user's burst of events does not raise it.
    """
    recent_days = scale_period(_RISING_DAYS, time_scale)
    usual_days = scale_period(_USUAL_DAYS, time_scale)
    recent_users, recent = _count_events(users, -np.inf, recent_days)
    _, preceding = _count_events(users, recent_days, recent_days + usual_days)
    earlier_users, earlier = _count_events(users, recent_days, np.inf)
    earlier_days = ages - recent_days
    items = np.flatnonzero(
        (recent_users >= _MIN_RISING_USERS) & (earlier_users > 0) & (earlier_days >= recent_days)
    )
    usual_rates = np.maximum(
        preceding[:, items] / np.minimum(usual_days, earlier_days[items]),
        earlier[:, items] / earlier_days[items],
    )
    ratios = (recent[:, items] / recent_days / usual_rates).min(axis=0)
    factors = np.zeros(users.n_items, np.int32)
    factors[items] = np.floor(ratios + _ROUNDING_TOLERANCE)
    factors[factors < _MIN_RISING_FACTOR] = 0
    return factors


def _count_events(
    users: UserBatch, min_age: float, max_age: float
) -> tuple[np.ndarray, np.ndarray]:
    """Count the positive events whose age in days is above `min_age` and at most `max_age`.

    Returns:
        Each item's distinct users, and an array of shape (2, items) with its events and its
        distinct pairs of a user and a day.
    """
    events = (users.item, users.time, users.strength)
    ages = (float(min_age), float(max_age))
    counts = _count_events_by_item(users.indptr, events, users.cutoff_day, ages, users.n_items)
    return counts[0].copy(), counts[1:]


@kernel
def _count_events_by_item(
    indptr: np.ndarray, events: tuple, cutoff_day: float, age_range: tuple, item_count: int
) -> np.ndarray:
    items, times, strengths = events
    min_age, max_age = age_range
    counts = np.zeros((3, item_count), np.int32)
    for row in range(len(indptr) - 1):
        previous_item = -1
        previous_day = 0.0
        for event in range(indptr[row], indptr[row + 1]):
            # The tolerance keeps an event at the exact start of a period within that period.
            age = cutoff_day - times[event] - _ROUNDING_TOLERANCE
            if strengths[event] > 0 and min_age < age <= max_age:
                item = items[event]
                day = np.ceil(age)
                counts[0, item] += item != previous_item
                counts[1, item] += 1
                counts[2, item] += item != previous_item or day != previous_day
                previous_item = item
                previous_day = day
    return counts
