"""Statistics of one day's sample that drop when the user ids or item ids are invalid.

Each `count_*` method takes a day index and `history_end`, the exclusive end of the history.
"""

from functools import cache
from typing import Literal, NamedTuple

import numpy as np
import polars as pl

from nightrec.tasks.data_checks.daily_log import DailyLog, compute_user_weights
from nightrec.tasks.data_checks.reference import get_reference_days

RECENT_ACTIVE_DAYS = 14
POPULARITY_HALF_LIFE_DAYS = 3.0
# An item with more than this fraction of a day counts as dominant, and is excluded.
DOMINANT_ITEM_FRACTION = 0.25
SESSION_GAP_DAYS = 10 / (24 * 60)
_ID_PADDING_PATTERN = r"^[\s\"'0]+|(\.0+)?[\s\"']*$"

type IdColumn = Literal["user", "item"]


class HitCount(NamedTuple):
    """The number of `hits` among `trials` users. A user with several events counts fractionally.

    Attributes:
        chance: The hits that random ids would produce.
    """

    hits: float
    trials: float
    chance: float = 0.0


class IdStatistics:
    """Daily statistics of a log's ids, computed on each day's sample of users.

    Each `count_*` method takes a day index and the exclusive end of the reference history.
    """

    def __init__(self, daily: DailyLog) -> None:
        self._daily = daily
        self._log = daily.log
        self._get_popular_items = cache(self._compute_popular_items)
        self._get_non_dominant_items = cache(self._compute_non_dominant_items)
        self._get_pair_keys = cache(self._compute_pair_keys)
        self._get_first_variant_times = cache(self._compute_first_variant_times)

    def count_known_user_events(self, day: int, history_end: int) -> HitCount:
        """Count the events of `day` whose user first appeared before `history_end`."""
        pairs = self._daily.get_sample(day).pairs
        is_known = self._log.user_first_seen_times[pairs.users] < self._daily.midnights[history_end]
        return _count_hits(is_known, pairs.weights)

    def count_known_item_events(self, day: int, history_end: int) -> HitCount:
        """Count the events of `day` whose item first appeared before `history_end`."""
        items, weights = self._get_non_dominant_items(day)
        is_known = self._log.item_first_seen_times[items] < self._daily.midnights[history_end]
        return _count_hits(is_known, weights)

    def count_popular_item_events(self, day: int, history_end: int) -> HitCount:
        """Count the events of `day` on the items that were most popular before `history_end`.

        Those items account for half of the weighted events of the last RECENT_ACTIVE_DAYS active
        days.
        """
        popular_items = self._get_popular_items(history_end)
        if not len(popular_items):
            return HitCount(0, 0)
        items, weights = self._get_non_dominant_items(day)
        # Events on new items are left to `count_known_item_events`.
        is_known = self._log.item_first_seen_times < self._daily.midnights[history_end]
        hits, trials, _ = _count_hits(
            _is_in_sorted(items, popular_items), weights * is_known[items]
        )
        return HitCount(hits, trials, trials * len(popular_items) / int(is_known.sum()))

    def count_repeats(self, day: int, _history_end: int) -> HitCount:
        """Count the (user, item) pairs of `day` that also have an event on an earlier day."""
        pairs = self._daily.get_sample(day).pairs
        return _count_hits(pairs.is_repeat, pairs.weights)

    def count_session_events(self, day: int, _history_end: int) -> HitCount:
        """Count same-user consecutive events of `day` that are at most SESSION_GAP_DAYS apart."""
        sample = self._daily.get_sample(day)
        has_predecessor = np.diff(sample.users) == 0
        weights = compute_user_weights(sample.users[1:][has_predecessor])

        def count_short_gaps(offsets: np.ndarray) -> HitCount:
            # An offset is below 2 days, so this sorts by user and then by time.
            gaps = np.diff(np.sort(2.0 * sample.users + offsets))
            return _count_hits(gaps[has_predecessor] <= SESSION_GAP_DAYS, weights)

        permuted = count_short_gaps(_permute_values(sample.offsets))
        return count_short_gaps(sample.offsets)._replace(chance=permuted.hits)

    def count_known_item_pairs(self, day: int, history_end: int) -> HitCount:
        """Count the same-user item pairs of `day` that also co-occurred before `history_end`.

        Only the last RECENT_ACTIVE_DAYS active days of that history are searched.
        """
        recent_keys = [self._get_pair_keys(other) for other in self._get_recent_days(history_end)]
        if not recent_keys:
            return HitCount(0, 0)
        known_keys = np.sort(np.concatenate(recent_keys))
        users = self._daily.get_sample(day).pairs.users
        weights = compute_user_weights(users[1:][np.diff(users) == 0])
        is_known = _is_in_sorted(self._get_pair_keys(day), known_keys)
        is_known_by_chance = _is_in_sorted(self._get_pair_keys(day, permute=True), known_keys)
        return _count_hits(is_known, weights)._replace(chance=float(weights @ is_known_by_chance))

    def count_reformatted_ids(
        self, column: IdColumn, day: int, history_start: int, history_end: int
    ) -> HitCount:
        """Count the new ids of `day` as trials, and format variants of earlier ids as hits.

        Only id representations that first appeared on `history_start` or later are considered.
        """
        pairs = self._daily.get_sample(day).pairs
        ids = np.unique(pairs.users if column == "user" else pairs.items)
        end_time = self._daily.midnights[history_end]
        new_ids = ids[self._get_first_seen_times(column)[ids] >= end_time]
        if not len(new_ids):
            return HitCount(0, 0)
        is_reformatted = self._get_first_variant_times(column, history_start)[new_ids] < end_time
        return HitCount(int(is_reformatted.sum()), len(new_ids))

    def _get_first_seen_times(self, column: IdColumn) -> np.ndarray:
        return (
            self._log.user_first_seen_times if column == "user" else self._log.item_first_seen_times
        )

    def _compute_first_variant_times(self, column: IdColumn, history_start: int) -> np.ndarray:
        ids = self._log.user_ids if column == "user" else self._log.item_ids
        times = self._get_first_seen_times(column)
        times = np.where(times >= self._daily.midnights[history_start], times, np.inf)
        normalized_ids = ids.str.to_lowercase().str.replace_all(_ID_PADDING_PATTERN, "")
        frame = pl.DataFrame({"id": normalized_ids, "time": times})
        return frame.select(pl.col("time").min().over("id")).to_series().to_numpy()

    def _compute_popular_items(self, history_end: int) -> np.ndarray:
        recent_days = self._get_recent_days(history_end)
        if not recent_days:
            return np.empty(0, np.int64)
        samples = [self._daily.get_sample(other).pairs for other in recent_days]
        user_counts = np.array([sample.weights.sum() for sample in samples])
        # Cap each day's total weight at the median user count.
        day_weights = np.minimum(np.median(user_counts) / user_counts, 1)
        day_weights *= 0.5 ** (np.arange(len(samples))[::-1] / POPULARITY_HALF_LIFE_DAYS)
        popularity = np.zeros(self._log.shape[1])
        for sample, day_weight in zip(samples, day_weights, strict=True):
            np.add.at(popularity, sample.items, day_weight * sample.weights)
        descending = np.sort(popularity[popularity > 0])[::-1]
        threshold = descending[np.searchsorted(descending.cumsum(), descending.sum() / 2)]
        return np.flatnonzero(popularity >= threshold)

    def _get_recent_days(self, history_end: int) -> list[int]:
        return get_reference_days(self._daily.user_counts, history_end)[-RECENT_ACTIVE_DAYS:]

    def _compute_non_dominant_items(self, day: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the items and weights of the pairs of `day`, excluding dominant items.

        An item is dominant if its fraction of the day's weight exceeds PROMOTED_ITEM_SHARE.
        """
        pairs = self._daily.get_sample(day).pairs
        _, inverse = np.unique(pairs.items, return_inverse=True)
        fractions = np.bincount(inverse, pairs.weights)[inverse] / pairs.weights.sum()
        is_retained = fractions <= DOMINANT_ITEM_FRACTION
        if not is_retained.any():  # A constant id must not be excluded.
            return pairs.items, pairs.weights
        return pairs.items[is_retained], pairs.weights[is_retained]

    def _compute_pair_keys(self, day: int, permute: bool = False) -> np.ndarray:
        """Encode as int64 keys the adjacent pairs in each user's sorted items of `day`."""
        pairs = self._daily.get_sample(day).pairs
        item_count = self._log.shape[1]
        items = pairs.items.astype(np.int64)
        if permute:
            items = (
                np.sort(pairs.users * np.int64(item_count) + _permute_values(items)) % item_count
            )
        return (items[:-1] * item_count + items[1:])[np.diff(pairs.users) == 0]


def _count_hits(is_hit: np.ndarray, weights: np.ndarray) -> HitCount:
    return HitCount(float(weights[is_hit].sum()), float(weights.sum()))


def _is_in_sorted(values: np.ndarray, sorted_values: np.ndarray) -> np.ndarray:
    return sorted_values.searchsorted(values, "right") > sorted_values.searchsorted(values)


def _permute_values(values: np.ndarray) -> np.ndarray:
    return np.random.default_rng(0).permutation(values)
