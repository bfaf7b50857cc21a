"""Ranker features from the kind of users who adopt each item: new or returning, light or heavy.

Lists are for returning users, and NDCG weights every user equally. A plain trend also counts
one-time visitors, and is dominated by heavy users.
"""

from typing import Self, override

import numpy as np

from nightrec.recmodels.data import Fold
from nightrec.recmodels.kernels import get_entry_rows
from nightrec.recmodels.members import Context, Feature, FeatureMember, Pairs, Request
from nightrec.recmodels.members.values import format_period
from nightrec.schemas import Section

# All durations are in days at time scale 1.
_TREND_HALF_LIVES = (1.0, 7.0)
_ACTIVITY_HALF_LIFE = 7.0  # Of the recent activity that distinguishes light users.
_HISTORY_LENGTH_HALF_LIFE = 30.0
_RETURN_GAP = 1.0  # A user is returning from this long after their first event.
_PRIOR_USER_COUNT = 3.0  # An item's means are smoothed with this many average users.
_MAX_EVENTS = 3_000_000
_LOG_SHARE_OFFSET = 1e-6  # Keeps the logarithm of a zero fraction finite.


class ItemUsersMember(FeatureMember):
    """Computes each item's trend among returning and light users, and its users' history length.

    Attributes:
        item_features: By feature name, float32 values of shape (items,).
        mean_log_length: The mean log history length of the user of a recent pair.
    """

    item_features: dict[str, np.ndarray]
    mean_log_length: float

    name = "item_users"
    about = "Whether an item's users are new or returning, and light or heavy."
    automatic = True

    @classmethod
    @override
    def fit(cls, fold: Fold, settings: Section, context: Context) -> Self:
        users = fold.users.sample(_MAX_EVENTS, context.seed)
        rows = get_entry_rows(users.liked)
        pair_ages = (users.cutoff_day - users.first_times.data) / fold.time_scale
        user_ages = np.zeros(len(users))
        np.maximum.at(user_ages, rows, pair_ages)
        is_returning = user_ages[rows] - pair_ages > _RETURN_GAP
        activity = np.bincount(rows, np.exp2(-pair_ages / _ACTIVITY_HALF_LIFE))
        lightness = 1 / np.sqrt(1 + activity[rows])

        def average_by_item(values: np.ndarray, half_life: float) -> tuple[np.ndarray, float]:
            """Return each item's smoothed, decayed mean of the pairs' `values`, and that of all."""
            weights = np.exp2(-pair_ages / half_life)
            global_mean = float(weights @ values / max(weights.sum(), 1e-30))
            sums = np.bincount(users.liked.indices, weights * values, users.n_items)
            counts = np.bincount(users.liked.indices, weights, users.n_items)
            means = (sums + _PRIOR_USER_COUNT * global_mean) / (counts + _PRIOR_USER_COUNT)
            return means, global_mean

        features = {}
        for half_life in _TREND_HALF_LIVES:
            period = format_period(half_life)
            shares = fold.trends.compute_share(half_life * fold.time_scale)
            for group, values in (("returning", is_returning), ("light", lightness)):
                means, global_mean = average_by_item(values, half_life)
                lifts = means / global_mean if global_mean else np.ones(users.n_items)
                features[f"{group}_user_lift_{period}"] = np.log(lifts)
                features[f"{group}_user_popularity_{period}"] = np.log(
                    shares * lifts + _LOG_SHARE_OFFSET
                )
        log_lengths = np.log(np.diff(users.liked.indptr)[rows])
        means, mean_log_length = average_by_item(log_lengths, _HISTORY_LENGTH_HALF_LIFE)
        features["item_history_length"] = means - mean_log_length
        return cls(
            {name: values.astype(np.float32) for name, values in features.items()}, mean_log_length
        )

    @override
    def features(self, request: Request, pairs: Pairs) -> list[Feature]:
        features = [
            Feature(name, values[pairs.items], is_monotonic="popularity" in name)
            for name, values in self.item_features.items()
        ]
        user_lengths = np.log(np.diff(request.users.liked.indptr).clip(1)) - self.mean_log_length
        item_lengths = self.item_features["item_history_length"]
        match = user_lengths[pairs.rows] * item_lengths[pairs.items]
        return [*features, Feature("history_length_match", match)]
