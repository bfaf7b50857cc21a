"""Repeat consumption: ranking the items in a user's history by frequency and recency.

A visit is a day on which a user has a positive event. At a time scale below 1, the length of a day
is multiplied by the time scale.
"""

from typing import Any, NamedTuple, Self, override

import numpy as np
import polars as pl
from scipy import sparse

from nightrec.recmodels.data import Fold, UserBatch
from nightrec.recmodels.data.ground_truth import GroundTruth
from nightrec.recmodels.kernels import (
    RankedLists,
    gather_entries,
    get_entry_rows,
    kernel,
    replace_values,
)
from nightrec.recmodels.members import (
    Context,
    Feature,
    GeneratorMember,
    MemberExplanation,
    Pairs,
    Request,
)
from nightrec.recmodels.members.grid_search import select_best_option, sum_ndcg_by_option
from nightrec.recmodels.members.values import format_period
from nightrec.recmodels.rules.reasons import IN_HISTORY
from nightrec.schemas import ModelConfig, Section

REPEAT_HALF_LIVES = (7.0, 30.0, 120.0, 480.0)  # In days at time scale 1.
DEFAULT_HALF_LIFE_INDEX = 2
_PRIOR_USER_COUNT = 5  # An item's rates are smoothed with this many average users.
_TIE_BREAK_HALF_LIFE_DAYS = 7
_MIN_SCORE = 1e-20  # Keeps an item listable after its decayed count has underflowed.


class Visits(NamedTuple):
    """Visit counts for each stored entry of a batch's `liked`, which is a user-item pair.

    Attributes:
        with_item: The number of visits that included the item.
        decayed: Half-lives x pairs of the same counts with time decay.
        since_last: The user's visits after the last visit that included the item.
        since_first: The user's visits from the first visit that included the item, inclusive.
        user_totals: The number of visits of each user. Indexed by user, not by pair.
    """

    with_item: np.ndarray
    decayed: np.ndarray
    since_last: np.ndarray
    since_first: np.ndarray
    user_totals: np.ndarray

    @classmethod
    def from_users(cls, users: UserBatch, time_scale: float) -> Self:
        """Count the visits of `users`. A visit spans `min(time_scale, 1)` days."""
        decay_rates = np.log(2) / np.array(REPEAT_HALF_LIVES) / time_scale
        events = (users.item, users.cutoff_day - users.time, users.strength > 0)
        pairs = (users.liked.indptr, users.liked.indices)
        visit_days = min(time_scale, 1.0)
        return cls(*_count_visits(users.indptr, events, pairs, visit_days, decay_rates))


class RepeatsMember(GeneratorMember):
    """Proposes items from the user's history, and is a baseline when repeats are allowed.

    Both rates are stored as log ratios of the item's smoothed rate to the global rate.

    Attributes:
        half_life_index: The index in `REPEAT_HALF_LIVES` with the best NDCG in earlier windows.
        repeat_visit_rate: For each item, the fraction of its users' later visits that included it.
        repeat_user_rate: For each item, the fraction of its returning users who repeated it.
    """

    half_life_index: int
    repeat_visit_rate: np.ndarray
    repeat_user_rate: np.ndarray

    name = "repeats"
    reason = IN_HISTORY
    about = "The user's own items, by how often and how lately they had them."
    version = 2
    renamed_fields = {
        2: {
            "horizon": "half_life_index",
            "repeat_rate": "repeat_visit_rate",
            "returned": "repeat_user_rate",
        }
    }
    quota = 60
    automatic = True
    simple = True
    explains = {"repeats": None}

    @classmethod
    @override
    def is_applicable(cls, config: ModelConfig) -> bool:
        return config.lists.repeats

    @staticmethod
    @override
    def observe(request: Request, truth: GroundTruth) -> pl.DataFrame:
        """Return the NDCG against `truth`, summed over users, for each of `REPEAT_HALF_LIVES`."""
        option_lists = (
            _rank_history(request, index, truth.k) for index in range(len(REPEAT_HALF_LIVES))
        )
        return sum_ndcg_by_option(option_lists, truth)

    @classmethod
    @override
    def fit(cls, fold: Fold, settings: Section, context: Context) -> Self:
        visits = Visits.from_users(fold.users, fold.time_scale)
        repeat_counts = visits.with_item - 1
        later_visit_counts = visits.since_first - 1
        return cls(
            select_best_option(context.evidence, len(REPEAT_HALF_LIVES), DEFAULT_HALF_LIFE_INDEX),
            _estimate_log_relative_rates(fold.users, repeat_counts, later_visit_counts),
            _estimate_log_relative_rates(fold.users, repeat_counts > 0, later_visit_counts > 0),
        )

    @override
    def candidates(self, request: Request, k: int) -> RankedLists:
        return _rank_history(request, self.half_life_index, k)

    @override
    def features(self, request: Request, pairs: Pairs) -> list[Feature]:
        users = request.users
        visits = _get_visits(request)
        user_rows = get_entry_rows(users.liked)
        # A pair that is not in the history gets index -1, which selects the appended default.
        entries = _find_entry_indices(users.liked, pairs)
        features = []
        for name, values in _compute_frequency_features(visits, user_rows).items():
            features.append(Feature(name, np.append(values, 0)[entries], is_monotonic=True))
        for name, values in _compute_recency_features(visits, users).items():
            features.append(Feature(name, np.append(values, np.nan)[entries]))
        repeat_totals = np.bincount(user_rows, visits.with_item - 1, len(users))
        user_rates = repeat_totals / (np.bincount(user_rows, visits.with_item, len(users)) + 1)
        return [
            *features,
            Feature("item_repeat_rate", self.repeat_visit_rate[pairs.items]),
            Feature("item_repeat_user_rate", self.repeat_user_rate[pairs.items]),
            Feature("user_repeat_rate", user_rates[pairs.rows]),
            Feature("user_visits", np.log1p(visits.user_totals)[pairs.rows]),
        ]

    @override
    def explain(self, request: Request, item: int) -> MemberExplanation | None:
        matches = np.flatnonzero(request.users.liked.indices == item)
        if not len(matches):
            return None
        visits = _get_visits(request)
        values = {
            "visits": int(visits.with_item[matches[0]]),
            "of": int(visits.user_totals[0]),
            "days_ago": float(request.users.ages.data[matches[0]]),
        }
        sentence = "The user had it on {visits} of {of} visits, last {days_ago:.1f} days ago."
        return MemberExplanation({"repeats": values}, sentence.format(**values))

    @override
    def get_fitted_settings(self) -> dict[str, Any]:
        return {"horizon": self.half_life_index}


def compute_history_scores(request: Request, half_life_index: int) -> sparse.csr_array:
    """Score each user's history items by decayed visit count, with ties broken by popularity.

    Args:
        request: The batch of users whose histories are scored.
        half_life_index: An index in `REPEAT_HALF_LIVES`.

    Returns:
        Users x items, with the sparsity pattern of `request.users.liked`.
    """
    fold = request.fold
    histories = request.users.liked
    shares = fold.trends.compute_share(_TIE_BREAK_HALF_LIFE_DAYS * fold.time_scale)
    decayed_visits = _get_visits(request).decayed[half_life_index]
    return replace_values(histories, decayed_visits + shares[histories.indices] + _MIN_SCORE)


def _rank_history(request: Request, half_life_index: int, k: int) -> RankedLists:
    scores = compute_history_scores(request, half_life_index)
    return request.with_rules(repeats=True).top(scores, k)


def _get_visits(request: Request) -> Visits:
    return request.memoize(
        Visits, lambda: Visits.from_users(request.users, request.fold.time_scale)
    )


def _estimate_log_relative_rates(
    users: UserBatch, successes: np.ndarray, trials: np.ndarray
) -> np.ndarray:
    """Return the log ratio of each item's smoothed success rate to the global rate.

    `successes` and `trials` have a count for each stored entry of `users.liked`.
    """
    global_rate = (successes.sum() + 1e-3) / (trials.sum() + 1)
    prior_trials = _PRIOR_USER_COUNT * max(trials.mean(), 1)
    item_successes = np.bincount(users.liked.indices, successes, users.n_items)
    item_trials = np.bincount(users.liked.indices, trials, users.n_items)
    item_rates = (item_successes + prior_trials * global_rate) / (item_trials + prior_trials)
    return np.log(item_rates / global_rate)


def _compute_frequency_features(visits: Visits, user_rows: np.ndarray) -> dict[str, np.ndarray]:
    features = {
        "visits_with_item": visits.with_item,
        "share_of_visits": visits.with_item / (visits.user_totals[user_rows] + 1),
        "share_of_visits_since_first_use": visits.with_item / (visits.since_first + 1),
    }
    for half_life, decayed_visits in zip(REPEAT_HALF_LIVES, visits.decayed, strict=True):
        features[f"visits_with_item_{format_period(half_life)}"] = decayed_visits
    default_visits = visits.decayed[DEFAULT_HALF_LIFE_INDEX]
    user_maxima = np.zeros(len(visits.user_totals))
    np.maximum.at(user_maxima, user_rows, default_visits)
    features["visits_relative_to_top_item"] = default_visits / (user_maxima[user_rows] + 1e-9)
    return features


def _compute_recency_features(visits: Visits, users: UserBatch) -> dict[str, np.ndarray]:
    days_since_last = users.ages.data
    span_days = users.cutoff_day - users.first_times.data - days_since_last
    mean_gap_days = span_days / np.maximum(visits.with_item - 1, 1)
    is_repeated = visits.with_item > 1
    return {
        "days_since_last_use": days_since_last,
        "visits_since_last_use": visits.since_last,
        "mean_repeat_interval": np.where(is_repeated, mean_gap_days, np.nan),
        "repeat_intervals_elapsed": np.where(
            is_repeated, days_since_last / (mean_gap_days + 1e-3), np.nan
        ),
    }


def _find_entry_indices(matrix: sparse.csr_array, pairs: Pairs) -> np.ndarray:
    """Return each pair's index in `matrix.data`, or -1 if the pair is not stored."""
    numbered = replace_values(matrix, np.arange(1, matrix.nnz + 1))
    return gather_entries(numbered, *pairs).astype(np.int64) - 1


@kernel
def _count_visits(
    event_indptr: np.ndarray,
    events: tuple,
    pairs: tuple,
    visit_days: float,
    decay_rates: np.ndarray,
) -> tuple[np.ndarray, ...]:
    """Return the fields of `Visits`, by merging each user's events and pairs in item order."""
    event_items, ages, is_positive = events
    pair_indptr, pair_items = pairs
    with_item, since_last, since_first = np.zeros((3, len(pair_items)), np.float32)
    decayed = np.zeros((len(decay_rates), len(pair_items)), np.float32)
    user_totals = np.zeros(len(event_indptr) - 1)
    for user in range(len(user_totals)):
        start = event_indptr[user]
        end = event_indptr[user + 1]
        event_days = np.ceil(ages[start:end] / visit_days)
        distinct_days = np.unique(event_days[is_positive[start:end]])
        user_totals[user] = len(distinct_days)
        pair = pair_indptr[user]
        pair_end = pair_indptr[user + 1]
        previous_day = -1.0
        for event in range(start, end):
            while pair < pair_end and pair_items[pair] < event_items[event]:
                pair += 1
                previous_day = -1.0
            if pair == pair_end or pair_items[pair] != event_items[event] or not is_positive[event]:
                continue
            day = event_days[event - start]
            if day != previous_day:
                previous_day = day
                since_last[pair] = np.searchsorted(distinct_days, day)
                since_first[pair] = max(since_first[pair], since_last[pair] + 1)
                with_item[pair] += 1
                for index, rate in enumerate(decay_rates):
                    decayed[index, pair] += np.exp(-rate * ages[event])
    return with_item, decayed, since_last, since_first, user_totals
