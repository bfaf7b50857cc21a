"""Item popularity statistics at a cutoff, robust to manipulation by fake accounts.

A user counts once for an item, at the time of the user's latest positive event on that item, and
the item's `MIN_USER_COUNT` most recent users are down-weighted.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from nightrec.recmodels.data.user_batch import UserBatch
from nightrec.recmodels.kernels import kernel, sum_columns

HALF_LIVES = (0.25, 1.0, 3.0, 7.0, 30.0, 120.0)
"""The half-lives of the decayed counts in `Trends.recent`, in days at a time scale of 1."""

MIN_USER_COUNT = 3  # An item needs more users than this before any of them counts fully.
_NEWEST_USER_WEIGHT = 0.1  # The weight of an item's `MIN_USER_COUNT` most recent users.
_MAX_DECAY_EXPONENT = 30  # A weight below exp(-30) is treated as zero.
_MONTH_INDEX = HALF_LIVES.index(30)
_MIN_SPAN_DAYS = 1e-3  # Prevents a division by zero for a log of one instant.
_MIN_TOTAL_COUNT = 1e-30  # Prevents a division by zero for a log with no recent events.

# In days before the cutoff: daily for two weeks, then every 2, 7 and 28 days, up to a year.
_PERIOD_END_DAYS = np.r_[1:15, 16:29:2, 35:113:7, 126:365:28]
_FORTNIGHT_PERIODS = 14  # The periods that cover the last 14 days.
_SEASON_PERIODS = 33  # The periods that cover the last 112 days.
_FORTNIGHTS_PER_SEASON = 8
_DISCONTINUED_P_VALUE = 1e-4  # Small, because every item of a catalogue is tested.

_LIFT_SMOOTHING = 0.2  # The pseudo-count added to each item, as a fraction of the mean count.
_MIN_LIFT = 0.01  # Added to every lift, so that it is positive.
# A conversion rate is smoothed with the average users who yield this many conversions.
_PRIOR_CONVERSION_COUNT = 3.0


@dataclass(frozen=True, eq=False)
class Trends:
    """The popularity of a fold's items over time. Only positive interactions count.

    Durations are in days, and already multiplied by the fold's time scale.

    Attributes:
        half_lives: The half-lives in days, ascending: `HALF_LIVES` times the time scale.
        recent: Exponentially decayed numbers of users, float64 of shape (half-lives, items). When
            recent traffic is below the expected traffic, the deficit in a row is imputed from the
            row of the next longer half-life.
        events: The number of positive events, of shape (items,).
        users: The number of distinct users, int64 of shape (items,).
        age: Days from the first positive event to the cutoff, float64 of shape (items,). NaN for an
            item with no positive event.
        period_ends: The upper age bound of each period except the last, in days before the cutoff,
            ascending and of shape (periods - 1,). The last period is unbounded.
        periods: The number of users whose latest event on the item falls in each period, float32
            of shape (items, periods). Period 0 is the most recent.
        discontinued_p_value: The significance level of `is_discontinued`. The default is the level
            of the releases that do not store it, so that they reproduce their published lists.
        conversion_lift: The smoothed fraction of each item's recent users who have a target event
            on it, divided by that fraction over all items. Float32 of shape (items,), or None if
            every positive event is a target.
    """

    half_lives: list[float]
    recent: np.ndarray
    events: np.ndarray
    users: np.ndarray
    age: np.ndarray
    period_ends: np.ndarray
    periods: np.ndarray
    discontinued_p_value: float = 0.01
    conversion_lift: np.ndarray | None = None

    @classmethod
    def from_users(cls, users: UserBatch, time_scale: float) -> Self:
        """Compute the trends of `users` at their cutoff, with durations scaled by `time_scale`."""
        half_lives = [days * time_scale for days in HALF_LIVES]
        period_ends = _PERIOD_END_DAYS * time_scale
        decay_rates = np.log(2) / half_lives
        older_counts, newest_ages, periods, first_times = _count_item_users(
            users.liked.indices,
            users.ages.data,
            users.first_times.data,
            users.n_items,
            decay_rates,
            period_ends,
        )
        newest_counts = np.exp(-decay_rates[:, None, None] * newest_ages).sum(axis=2)
        recent = _NEWEST_USER_WEIGHT * newest_counts + older_counts.T
        age = users.cutoff_day - first_times
        event_counts = sum_columns(users.counts)
        _impute_low_traffic_counts(recent, half_lives, float(age.max(initial=0)))
        user_counts = periods.sum(axis=1, dtype=float).astype(np.int64)
        age[event_counts == 0] = np.nan
        return cls(
            half_lives,
            recent,
            event_counts,
            user_counts,
            age,
            period_ends,
            periods,
            _DISCONTINUED_P_VALUE,
            _estimate_conversion_lift(users, half_lives[_MONTH_INDEX]),
        )

    def get_period_indices(self, ages: np.ndarray) -> np.ndarray:
        """Return the column index in `periods` for each of `ages`, which are in days."""
        return np.searchsorted(self.period_ends, ages, "right")

    def get_decayed_counts(self, half_life: float) -> np.ndarray:
        """Return the row of `recent`, of shape (items,), nearest to `half_life` days."""
        return self.recent[self._find_half_life_index(half_life)]

    def compute_share(self, half_life: float) -> np.ndarray:
        """Return each item's fraction of the decayed user counts nearest to `half_life` days."""
        return self.shares[self._find_half_life_index(half_life)]

    def compute_lift(self, half_life: float) -> np.ndarray:
        """Return each item's lift: the ratio of recent popularity to all-time popularity.

        Both popularities are normalized over the items. The recent popularity is decayed at
        `half_life` days, and the all-time popularity is smoothed.

        The result is float32 of shape (items,), and above 1 if popularity is increasing.
        """
        return self._lift_matrix[self._find_half_life_index(half_life)]

    @cached_property
    def shares(self) -> np.ndarray:
        """Each item's fraction of the sum of each row of `recent`, of shape (half-lives, items)."""
        return self.recent / np.maximum(self.recent.sum(axis=1, keepdims=True), _MIN_TOTAL_COUNT)

    @cached_property
    def items_by_recent_popularity(self) -> np.ndarray:
        """Item indices of shape (items,), by descending count at the 30-day half-life."""
        # A release of format 1 may have fewer half-lives.
        counts = self.recent[min(_MONTH_INDEX, len(self.recent) - 1)]
        return np.argsort(-counts, kind="stable")

    @cached_property
    def is_discontinued(self) -> np.ndarray:
        """Booleans of shape (items,): whether the item's events have stopped.

        An item with no user for 14 days is discontinued if a gap of that length is improbable at
        the item's historical rate. The gap is measured in interactions with all items, so a
        low-traffic period such as a holiday flags no item. The lists apply `Fold.is_discontinued`.
        """
        cumulative_volume = np.append(0, self.periods.sum(axis=0, dtype=float).cumsum())
        ages = np.nan_to_num(self.age)
        latest_periods = (self.periods > 0).argmax(axis=1)
        gap_volume = cumulative_volume[latest_periods]
        lifetime_volume = cumulative_volume[self.get_period_indices(ages) + 1]
        fortnight_count = ages.max(initial=0) / self.period_ends[_FORTNIGHT_PERIODS - 1]
        fortnight_count = np.clip(fortnight_count, 1, _FORTNIGHTS_PER_SEASON)
        fortnight_volume = cumulative_volume[_SEASON_PERIODS] / fortnight_count + 1
        p_values = (1 - gap_volume / (lifetime_volume + fortnight_volume)) ** self.users
        return (
            (latest_periods >= _FORTNIGHT_PERIODS)
            & (gap_volume > fortnight_volume / 2)
            & (p_values < self.discontinued_p_value)
        )

    @cached_property
    def _lift_matrix(self) -> np.ndarray:
        counts = self.periods.sum(axis=1, dtype=float)
        pseudo_count = _LIFT_SMOOTHING * counts.sum() / max(np.count_nonzero(counts), 1)
        smoothed = counts + pseudo_count + 1e-9
        return (self.shares / smoothed * smoothed.sum() + _MIN_LIFT).astype(np.float32)

    def _find_half_life_index(self, half_life: float) -> int:
        """Return the index in `half_lives` that is nearest to `half_life` on a log scale."""
        return int(np.abs(np.log(np.array(self.half_lives) / half_life)).argmin())


def _estimate_conversion_lift(users: UserBatch, half_life: float) -> np.ndarray | None:
    """Return `Trends.conversion_lift`, from user counts decayed at `half_life` days."""
    if users.target_types is None:
        return None
    user_counts, converter_counts = (
        np.bincount(batch.liked.indices, batch.compute_decay_weights(half_life), users.n_items)
        for batch in (users, users.restrict_to_targets())
    )
    global_rate = converter_counts.sum() / max(user_counts.sum(), _MIN_TOTAL_COUNT)
    expected_counts = user_counts * global_rate + _PRIOR_CONVERSION_COUNT
    return ((converter_counts + _PRIOR_CONVERSION_COUNT) / expected_counts).astype(np.float32)


def _impute_low_traffic_counts(
    recent: np.ndarray, half_lives: list[float], span_days: float
) -> None:
    """Increase each row of `recent` in place to the total that the next half-life predicts.

    Counts from a low-traffic period, such as a holiday, are noisy, so the deficit is distributed in
    proportion to the row of the longer half-life. Half-lives under a day are skipped, because
    traffic has a daily cycle.
    """
    span_days = max(span_days, _MIN_SPAN_DAYS)
    # Proportional to the integral of each decay curve over the span of the log.
    effective_days = [days * (1 - 0.5 ** (span_days / days)) for days in half_lives]
    for index in reversed(range(len(half_lives) - 1)):
        expected = recent[index + 1] * effective_days[index] / effective_days[index + 1]
        expected_total = expected.sum()
        if half_lives[index] >= 1 and expected_total:
            recent[index] += expected * max(1 - recent[index].sum() / expected_total, 0)


@kernel
def _count_item_users(
    pair_items: np.ndarray,
    pair_ages: np.ndarray,
    pair_first_times: np.ndarray,
    item_count: int,
    decay_rates: np.ndarray,
    period_ends: np.ndarray,
) -> tuple[np.ndarray, ...]:
    """Aggregate `pair_ages` and `pair_first_times` by `pair_items`, in one pass.

    Returns:
        The decayed counts without each item's most recent users, of shape (items, rates); the ages
        of the most recent users, of shape (items, MIN_USER_COUNT); the user counts by period; and
        each item's first event time in epoch days.
    """
    older_counts = np.zeros((item_count, len(decay_rates)))
    first_times = np.full(item_count, np.inf)
    periods = np.zeros((item_count, len(period_ends) + 1), np.float32)
    newest_ages = np.full((item_count, MIN_USER_COUNT), np.inf)
    for pair, item in enumerate(pair_items):
        age = np.float64(pair_ages[pair])
        period = 0
        for index in range(len(period_ends)):
            period += age >= period_ends[index]  # A branch-free search.
        periods[item, period] += 1
        first_times[item] = min(first_times[item], pair_first_times[pair])
        # Insert `age` into `newest_ages`. It then contains the evicted age, or infinity.
        for index in range(MIN_USER_COUNT):
            stored_age = newest_ages[item, index]
            newest_ages[item, index] = min(stored_age, age)
            age = max(stored_age, age)
        for index, rate in enumerate(decay_rates):
            if rate * age < _MAX_DECAY_EXPONENT:
                older_counts[item, index] += np.exp(np.float32(-rate * age))
    return older_counts, newest_ages, periods, first_times
