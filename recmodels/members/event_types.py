"""Ranker features from event types: a pair's events by type and recency, and conversion rates.

The types are treated as the stages of a funnel, ordered from the most to the least frequent, such
as view, cart and purchase. docs/models.md lists the features.
"""

from typing import Self, override

import numpy as np
from scipy import sparse

from nightrec.recmodels.data import Fold, UserBatch
from nightrec.recmodels.data.user_batch import NO_EVENT_TYPE
from nightrec.recmodels.kernels import gather_entries, get_entry_rows, replace_values
from nightrec.recmodels.members import Context, Feature, FeatureMember, Pairs, Request
from nightrec.schemas import ModelConfig, Section, TooLittleDataError

MAX_EVENT_TYPES = 4  # Target types are selected first, and then the most frequent types.
_SHARE_HALF_LIFE_DAYS = 7.0  # At time scale 1, as is the next.
_RATE_HALF_LIFE_DAYS = 30.0
_PRIOR_SUCCESS_COUNT = 2.0  # A rate is smoothed with the trials that yield this many successes.
_LOG_SHARE_OFFSET = 1e-5  # Keeps the logarithm of a zero fraction finite.


class EventTypesMember(FeatureMember):
    """Computes features of each event type for the pair, the user, the item and its categories.

    Attributes:
        type_names: The event types that have features, most frequent first.
        item_features: By feature name, float32 values of shape (items,).
    """

    type_names: list[str]
    item_features: dict[str, np.ndarray]

    name = "event_types"
    about = "Each user's and item's events by type and recency, and the item's conversion rates."
    automatic = True

    @classmethod
    @override
    def is_applicable(cls, config: ModelConfig) -> bool:
        return config.events.has_funnel

    @classmethod
    @override
    def fit(cls, fold: Fold, settings: Section, context: Context) -> Self:
        type_names = _select_event_types(fold.users)
        if len(type_names) < 2:
            raise TooLittleDataError
        features = _compute_item_features(fold, type_names)
        return cls(
            type_names, {name: values.astype(np.float32) for name, values in features.items()}
        )

    @override
    def features(self, request: Request, pairs: Pairs) -> list[Feature]:
        users = request.users
        features = []
        for type_name in self.type_names:
            typed_users = users.restrict_to_types([type_name])
            counts = gather_entries(typed_users.counts, *pairs)
            days = np.where(counts > 0, gather_entries(typed_users.ages, *pairs), np.nan)
            item_counts = np.diff(typed_users.liked.indptr)
            features += [
                Feature(f"pair_{type_name}_count", counts, is_monotonic=True),
                Feature(f"pair_{type_name}_log_days", np.log1p(days)),
                Feature(f"user_{type_name}_items", np.log1p(item_counts)[pairs.rows]),
            ]
        features += _compute_recency_features(users, pairs)
        for name, values in self.item_features.items():
            features.append(Feature(name, values[pairs.items]))
        return features


def _select_event_types(users: UserBatch) -> list[str]:
    """Return up to `MAX_EVENT_TYPES` types of positive events, most frequent first."""
    if users.event_type is None:
        return []
    names = users.event_type_names
    counts = np.bincount(users.event_type[users.strength > 0], minlength=len(names))
    counts[NO_EVENT_TYPE] = 0
    by_frequency = [names[code] for code in np.argsort(-counts, kind="stable") if counts[code]]
    by_priority = sorted(by_frequency, key=lambda name: name not in (users.target_types or ()))
    return [name for name in by_frequency if name in by_priority[:MAX_EVENT_TYPES]]


def _compute_item_features(fold: Fold, type_names: list[str]) -> dict[str, np.ndarray]:
    """Return each item's decayed share of each type, and its conversion and abandonment rates."""
    users = fold.users
    pairs = Pairs(get_entry_rows(users.liked), users.liked.indices)
    features = {}
    has_type = []  # For each type, whether each stored entry of `users.liked` has such an event.
    for type_name in type_names:
        typed_users = users.restrict_to_types([type_name])
        has_type.append(gather_entries(typed_users.liked, *pairs) > 0)
        weights = _compute_decay_weights(typed_users, fold.scale_half_life(_SHARE_HALF_LIFE_DAYS))
        counts = np.bincount(typed_users.liked.indices, weights, users.n_items)
        shares = counts / max(counts.sum(), 1e-30)
        features[f"item_{type_name}_share"] = np.log(shares + _LOG_SHARE_OFFSET)

    outcomes = {}  # For each rate, which pairs are successes and which are trials.
    for index, type_name in enumerate(type_names[1:], start=1):
        outcomes[f"{type_name}_rate"] = (has_type[index], np.ones(len(pairs.items), bool))
        if later_stages := has_type[index + 1 :]:
            is_abandoned = has_type[index] & ~np.any(later_stages, axis=0)
            outcomes[f"{type_name}_abandon_rate"] = (is_abandoned, has_type[index])
    weights = _compute_decay_weights(users, fold.scale_half_life(_RATE_HALF_LIFE_DAYS))
    categories = fold.catalogue.categories
    for name, (is_success, is_trial) in outcomes.items():
        successes = np.bincount(pairs.items, weights * is_success, users.n_items)
        trials = np.bincount(pairs.items, weights * is_trial, users.n_items)
        item_rates, category_rates = _estimate_log_relative_rates(successes, trials, categories)
        features[f"item_{name}"] = item_rates
        if categories.nnz:
            features[f"category_{name}"] = category_rates
    return features


def _compute_decay_weights(users: UserBatch, half_life: float | None) -> np.ndarray:
    """Return a weight for each stored entry of `users.liked`. None means no decay."""
    if half_life is None:
        return np.ones(users.liked.nnz)
    return users.compute_decay_weights(half_life)


def _estimate_log_relative_rates(
    successes: np.ndarray, trials: np.ndarray, categories: sparse.csr_array
) -> tuple[np.ndarray, np.ndarray]:
    """Return the log ratios to the global rate of each item's rate, and of its categories' rate.

    An item's rate is smoothed towards that of its categories, and theirs towards the global rate.

    Args:
        successes: The decayed counts of shape (items,).
        trials: The decayed counts of shape (items,).
        categories: The binary matrix of shape (items, categories).
    """
    global_rate = (successes.sum() + 0.5) / (trials.sum() + 1)
    prior_trials = _PRIOR_SUCCESS_COUNT / global_rate
    category_successes = categories @ (successes @ categories)
    category_trials = categories @ (trials @ categories)
    category_rates = (category_successes + _PRIOR_SUCCESS_COUNT) / (category_trials + prior_trials)
    item_rates = (successes + prior_trials * category_rates) / (trials + prior_trials)
    return np.log(item_rates / global_rate), np.log(category_rates / global_rate)


def _compute_recency_features(users: UserBatch, pairs: Pairs) -> list[Feature]:
    """Return the features of `pairs` that compare an item with the user's latest items."""
    liked = users.liked
    rows = get_entry_rows(liked)
    ages = users.ages.data
    latest_ages = np.full(len(users), np.nan, np.float32)
    np.fmin.at(latest_ages, rows, ages)
    positions = np.empty(liked.nnz, np.float32)
    positions[np.lexsort((ages, rows))] = np.arange(1, liked.nnz + 1) - liked.indptr[rows]

    def gather_pair_values(values: np.ndarray) -> np.ndarray:
        return gather_entries(replace_values(liked, values), *pairs)

    session_counts, is_in_last_session = _count_pair_sessions(users, pairs)
    return [
        Feature("pair_recency_rank", gather_pair_values(1 / positions), is_monotonic=True),
        Feature(
            "pair_recency",
            gather_pair_values(1 / (1 + ages - latest_ages[rows])),
            is_monotonic=True,
        ),
        Feature("pair_sessions", session_counts, is_monotonic=True),
        Feature("pair_in_last_session", is_in_last_session, is_monotonic=True),
        Feature("user_idle_log_days", np.log1p(np.nan_to_num(latest_ages))[pairs.rows]),
    ]


def _count_pair_sessions(users: UserBatch, pairs: Pairs) -> tuple[np.ndarray, np.ndarray]:
    """Return the number of sessions with each of `pairs`, and 1 if the user's last is one."""
    sessions = users.sessions
    session_items = sparse.csr_array(
        (np.ones(len(sessions.item), np.float32), sessions.item, sessions.indptr),
        (len(sessions), users.n_items),
        copy=True,
    )
    session_items.sum_duplicates()
    session_indices = get_entry_rows(session_items)
    is_last_session = np.diff(sessions.rows, append=len(users)) > 0
    coordinates = (sessions.rows[session_indices], session_items.indices)

    def sum_by_pair(values: np.ndarray) -> np.ndarray:
        matrix = sparse.csr_array((values.astype(np.float32), coordinates), users.liked.shape)
        return gather_entries(matrix, *pairs)

    return sum_by_pair(np.ones(session_items.nnz)), sum_by_pair(is_last_session[session_indices])
