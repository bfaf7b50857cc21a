"""Ranker features from the time distributions of item popularity and user activity."""

from typing import Self, override

import numpy as np

from nightrec.recmodels.data import Fold
from nightrec.recmodels.kernels import get_entry_rows, kernel
from nightrec.recmodels.members import Context, Feature, FeatureMember, Pairs, Request
from nightrec.schemas import Section

_MAX_AGE_DAYS = 63.0  # At time scale 1. A greater age would only reflect the length of the log.
# `Trends.periods` has 14 periods of one day, 7 of two days, and then weeks. These are the indices
# at which bins of about a week start. The last bin contains all older periods.
_WEEK_START_PERIODS = [0, 7, 14, 17, *range(21, 33)]


class TimingMember(FeatureMember):
    """Computes features of item popularity over time, user activity and their overlap.

    Attributes:
        popularity: The log of each item's fraction of all users.
        period_shares: Items x periods of each item's fraction of the period's users.
        median_log_share: The median of each item's weekly log fraction of users.
        peak_log_share: The maximum of each item's weekly log fraction of users.
        max_age_days: The value at which ages are clipped.
    """

    popularity: np.ndarray
    period_shares: np.ndarray
    median_log_share: np.ndarray
    peak_log_share: np.ndarray
    max_age_days: float

    name = "timing"
    about = "When items are used, and when the user comes by."
    version = 2
    renamed_fields = {
        2: {"steady": "median_log_share", "peak": "peak_log_share", "long_ago": "max_age_days"}
    }
    automatic = True

    @classmethod
    @override
    def fit(cls, fold: Fold, settings: Section, context: Context) -> Self:
        user_counts = fold.trends.users
        period_counts = fold.trends.periods
        week_counts = np.add.reduceat(period_counts, _WEEK_START_PERIODS, axis=1)
        if week_counts.any():
            week_counts = week_counts[:, week_counts.sum(axis=0) > 0]
        log_week_shares = np.log(week_counts / (week_counts.sum(axis=0) + 1) + 1e-5)
        del week_counts
        return cls(
            popularity=np.log((user_counts + 0.5) / (user_counts.sum() + 1)),
            period_shares=period_counts / (period_counts.sum(axis=0) + 1),
            median_log_share=np.median(log_week_shares, axis=1),
            peak_log_share=log_week_shares.max(axis=1),
            max_age_days=_MAX_AGE_DAYS * fold.time_scale,
        )

    @override
    def features(self, request: Request, pairs: Pairs) -> list[Feature]:
        users = request.users
        trends = request.fold.trends
        periods = trends.get_period_indices(users.ages.data)
        period_count = trends.periods.shape[1]
        cells = get_entry_rows(users.liked).astype(np.int64) * period_count + periods
        activity = np.bincount(cells, minlength=len(users) * period_count).reshape(-1, period_count)
        # An item that became popular while the user was inactive is new to the user. An item that
        # was popular while the user was active has probably been seen and ignored.
        overlaps, counts_since_visit = _compute_activity_overlaps(
            activity, self.period_shares, trends.periods, pairs
        )
        features = [
            Feature("popularity", self.popularity[pairs.items]),
            Feature("median_weekly_popularity", self.median_log_share[pairs.items]),
            Feature("peak_weekly_popularity", self.peak_log_share[pairs.items]),
            Feature("item_age", np.minimum(trends.age[pairs.items], self.max_age_days)),
        ]
        for name, values in self._compute_user_features(request, periods).items():
            features.append(Feature(name, values[pairs.rows]))
        return [
            *features,
            Feature("popularity_while_user_active", np.log(overlaps + 1e-3)),
            Feature(
                "popularity_since_last_visit", counts_since_visit / (trends.events[pairs.items] + 1)
            ),
        ]

    def _compute_user_features(
        self, request: Request, periods: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Return the per-user features by name.

        `periods` contains the period index of each stored entry of `request.users.liked`.
        """
        histories = request.users.liked
        ages = request.users.ages.data
        items = histories.indices
        user_rows = get_entry_rows(histories)
        lengths = np.diff(histories.indptr)

        def average_values_by_user(values: np.ndarray) -> np.ndarray:
            return np.bincount(user_rows, values, len(lengths)) / lengths.clip(1)

        idle_days = np.full(len(lengths), self.max_age_days, np.float32)
        np.minimum.at(idle_days, user_rows, ages)
        item_ages = np.nan_to_num(request.fold.trends.age[items])
        days_after_launch = np.clip(item_ages - ages, 0, self.max_age_days)
        log_period_shares = np.log(self.period_shares[items, periods] + 1e-4)
        return {
            "user_history_length": np.log1p(lengths),
            "user_days_inactive": idle_days,
            "user_popularity_bias": average_values_by_user(self.popularity[items]),
            "user_trend_bias": average_values_by_user(log_period_shares),
            "user_adoption_delay": average_values_by_user(np.log1p(days_after_launch)),
        }


@kernel
def _compute_activity_overlaps(
    activity: np.ndarray, item_shares: np.ndarray, item_counts: np.ndarray, pairs: Pairs
) -> tuple[np.ndarray, np.ndarray]:
    """Compute the temporal overlap of user activity and item popularity for each of `pairs`.

    The periods are ordered newest first.

    Args:
        activity: Users x periods of interaction counts.
        item_shares: Items x periods of each item's fraction of the period's users.
        item_counts: Items x periods of user counts.
        pairs: The user rows and items.

    Returns:
        The dot product of the user's `activity` and the item's `item_shares`, and the item's number
        of users in the periods after the user's last active period.
    """
    rows, items = pairs
    overlaps = np.zeros(len(items))
    counts_since_visit = np.zeros(len(items))
    for pair, item in enumerate(items):
        overlap = 0.0
        count = 0.0
        is_inactive = True
        for period, interaction_count in enumerate(activity[rows[pair]]):
            is_inactive &= interaction_count == 0
            overlap += interaction_count * item_shares[item, period]
            count += is_inactive * item_counts[item, period]  # Avoids a branch in the inner loop.
        overlaps[pair] = overlap
        counts_since_visit[pair] = count
    return overlaps, counts_since_visit
