"""A forecast of each item's fraction of future interactions, from its popularity time series.

The rankers train on one cutoff per window. This model needs no per-user data, so it can treat the
end of every past day as a cutoff. All durations here are in days at time scale 1.
"""

from typing import NamedTuple, Self, override

import numpy as np
lazy from scipy import optimize

from nightrec.recmodels.algorithms.boosted_trees import predict_growth
from nightrec.recmodels.data import Fold
from nightrec.recmodels.data.trends import MIN_USER_COUNT
from nightrec.recmodels.members import Context, Feature, GeneratorMember, Pairs, Request
from nightrec.recmodels.members.non_personalized import (
    NonPersonalizedMember,
    compute_popularity_tie_break,
)
from nightrec.schemas import Section, TooLittleDataError

_HALF_LIVES = np.array([0.125, 0.25, 1, 3, 7, 30, 120])
_ONE_DAY_INDEX = 2
_ONE_WEEK_INDEX = 4
# Each short half-life is compared with the long half-life at the same list index.
_SHORT_TERM_INDICES = [1, 2, 3]
_LONG_TERM_INDICES = [4, 6, 6]

_FORECAST_DAYS = 14
_WARM_UP_DAYS = 7  # The first days yield no examples, since the decayed counts start at zero.
_MIN_HISTORY_DAYS = _WARM_UP_DAYS + _FORECAST_DAYS + 2
_MAX_HISTORY_DAYS = 196
_MAX_ITEM_AGE_DAYS = 63
_LOG_START_MARGIN_DAYS = 2  # An item first seen this close to the log's start predates the log.

_MAX_EVENTS = 3_000_000
_MAX_ITEMS = 4000
_ITEMS_PER_DAY = 200

_SHARE_OFFSET = 1e-5  # Keeps the logarithm of a zero fraction finite.
_FIRST_USERS_WEIGHT = 0.1  # Down-weights an item's first MIN_USER_COUNT users.
_PEAK_DECAY_PER_DAY = 0.995
_MIN_COEFFICIENT = 1e-3  # Keeps the linear forecast positive.
_TAIL_HALF_LIFE_DAYS = 7  # Items with no forecast are ranked by popularity at this half-life,
_TAIL_CAP_QUANTILE = 0.1  # capped at this quantile of the forecasts.


class DailyDemand(NamedTuple):
    """The demand statistics of the most popular items at the end of one day.

    Attributes:
        items: The indices among the head items. Other items are not modelled.
        shares: Items x (half-lives + 1). The last column is the running peak of the weekly
            fraction of interactions.
        features: Items x the inputs of the boosted trees.
    """

    items: np.ndarray
    shares: np.ndarray
    features: np.ndarray


class DemandMember(NonPersonalizedMember, GeneratorMember):
    """Ranks items by a linear forecast of their demand, corrected by boosted trees."""

    name = "demand"
    about = "The same list for everyone: a forecast of what will be used most."

    @classmethod
    @override
    def fit(cls, fold: Fold, settings: Section, context: Context) -> Self:
        trends = fold.trends
        users = fold.users.sample(_MAX_EVENTS, context.seed)
        pair_ages = (users.cutoff_day - users.first_times.data) / fold.time_scale
        day_count = int(min(np.ceil(pair_ages.max(initial=0)), _MAX_HISTORY_DAYS))
        if not fold.has_timestamps or day_count < _MIN_HISTORY_DAYS:
            raise TooLittleDataError
        head_items = np.sort(np.argsort(-trends.shares.max(axis=0), kind="stable")[:_MAX_ITEMS])
        counts, decayed_counts = _count_new_users_by_day(
            users.liked.indices, pair_ages, head_items, users.n_items, day_count
        )
        item_ages = np.nan_to_num(trends.age[head_items]) / fold.time_scale
        days = _build_daily_demand(decayed_counts, item_ages)
        linear_forecast, growth_factors = _forecast_demand_fractions(days, counts, context)

        scores = trends.compute_share(_TAIL_HALF_LIFE_DAYS * fold.time_scale)
        scores = scores + compute_popularity_tie_break(fold)
        scores = np.minimum(scores, np.quantile(linear_forecast, _TAIL_CAP_QUANTILE))
        scores[head_items[days[-1].items]] = linear_forecast * np.sqrt(growth_factors)
        return cls(scores.astype(np.float32))

    @override
    def features(self, request: Request, pairs: Pairs) -> list[Feature]:
        log_scores = np.log(self.scores[pairs.items] + _SHARE_OFFSET)
        return [Feature("demand", log_scores, is_monotonic=True, is_prior=True)]


def _forecast_demand_fractions(
    days: list[DailyDemand], counts: np.ndarray, context: Context
) -> tuple[np.ndarray, np.ndarray]:
    """Return a linear forecast for the items of `days[-1]`, and the trees' correction factors.

    Args:
        days: The state at the end of each day, oldest first.
        counts: Days x head items of new users.
        context: The seed and the threads.

    Raises:
        TooLittleDataError: If no training item has a new user in its forecast period.
    """
    training_days = days[_WARM_UP_DAYS:-_FORECAST_DAYS]
    totals = counts.cumsum(axis=0)
    future_shares = totals[_WARM_UP_DAYS + _FORECAST_DAYS :] - totals[_WARM_UP_DAYS:-_FORECAST_DAYS]
    future_shares /= np.maximum(future_shares.sum(axis=1, keepdims=True), 1)
    targets = np.concatenate(
        [row[day.items] for row, day in zip(future_shares, training_days, strict=True)]
    )
    if not targets.any():
        raise TooLittleDataError
    shares = np.concatenate([day.shares for day in training_days])
    features = np.concatenate([day.features for day in training_days])

    # Fit a non-negative linear model first, so that the trees only learn a correction.
    row_weights = shares.mean(axis=1) ** -0.5
    coefficients, _ = optimize.nnls(shares * row_weights[:, None], targets * row_weights)
    coefficients += _MIN_COEFFICIENT
    growth_factors = predict_growth(
        features,
        targets * _ITEMS_PER_DAY,
        shares @ coefficients * _ITEMS_PER_DAY,
        days[-1].features,
        context.seed,
        context.compute.threads,
    )
    return days[-1].shares @ coefficients, growth_factors


def _count_new_users_by_day(
    pair_items: np.ndarray,
    pair_ages: np.ndarray,
    head_items: np.ndarray,
    item_count: int,
    day_count: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Count the user-item pairs by the day of their first event, oldest day first.

    Returns:
        Days x head items of counts, and days x half-lives x head items of the same counts as
        decayed to the end of their day.
    """
    head_count = len(head_items)
    head_indices = np.full(item_count, -1)
    head_indices[head_items] = np.arange(head_count)
    is_counted = (head_indices[pair_items] >= 0) & (pair_ages < day_count)
    days_ago, day_fractions = np.divmod(pair_ages[is_counted].astype(np.float32), 1)
    day_indices = np.maximum(day_count - 1 - days_ago.astype(int), 0)
    cells = day_indices * head_count + head_indices[pair_items[is_counted]]

    def sum_weights_by_cell(weights: np.ndarray) -> np.ndarray:
        return np.bincount(cells, weights, day_count * head_count).reshape(day_count, -1)

    decayed_counts = [
        sum_weights_by_cell(np.exp2(day_fractions / np.float32(-half_life)))
        for half_life in _HALF_LIVES
    ]
    return sum_weights_by_cell(np.ones_like(day_fractions)), np.stack(decayed_counts, axis=1)


def _build_daily_demand(decayed_counts: np.ndarray, item_ages: np.ndarray) -> list[DailyDemand]:
    """Accumulate `decayed_counts` (days x half-lives x head items) into a state for each day."""
    daily_decay = np.exp2(-1 / _HALF_LIVES)
    predates_log = item_ages > item_ages.max() - _LOG_START_MARGIN_DAYS
    usage = np.zeros(decayed_counts.shape[1:])
    peak_shares = np.zeros(len(item_ages))
    days = []
    for day_index, new_counts in enumerate(decayed_counts):
        usage = usage * daily_decay[:, None] + new_counts
        discounted = np.maximum(usage - MIN_USER_COUNT, 0)
        discounted += _FIRST_USERS_WEIGHT * np.minimum(usage, MIN_USER_COUNT)
        shares = discounted / (discounted.sum(axis=1, keepdims=True) + 1e-9) + _SHARE_OFFSET
        if day_index >= _WARM_UP_DAYS:
            peak_shares = np.maximum(_PEAK_DECAY_PER_DAY * peak_shares, shares[_ONE_WEEK_INDEX])

        items = np.argsort(-shares.max(axis=0), kind="stable")[:_ITEMS_PER_DAY]
        item_shares = np.vstack([shares[:, items], peak_shares[items] + _SHARE_OFFSET]).T
        log_shares = np.log(item_shares)
        days_ago = len(decayed_counts) - 1 - day_index
        ages = np.minimum(item_ages[items] - days_ago, _MAX_ITEM_AGE_DAYS)
        ages[predates_log[items]] = _MAX_ITEM_AGE_DAYS
        daily_rates = usage.sum(axis=1) * (1 - daily_decay) + 1e-3
        log_traffic_ratio = np.log(daily_rates[_ONE_DAY_INDEX] / daily_rates[_ONE_WEEK_INDEX])
        features = [
            log_shares,
            np.diff(log_shares),
            log_shares[:, _SHORT_TERM_INDICES] - log_shares[:, _LONG_TERM_INDICES],
            ages,
            np.full(len(items), log_traffic_ratio),
        ]
        days.append(DailyDemand(items, item_shares, np.column_stack(features)))
    return days
