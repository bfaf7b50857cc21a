"""The item-level aggregates of a session log, and the retrieval of candidates from them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from nightrec.recmodels.algorithms.sessions.attributes import ItemAttributes
from nightrec.recmodels.algorithms.sessions.covisitation import count_pairs
from nightrec.recmodels.algorithms.sessions.log import Prefixes, SessionLog
from nightrec.recmodels.algorithms.sessions.products import (
    Query,
    multiply_query,
    prune_rows,
    scale_rows,
)
from nightrec.recmodels.kernels import NO_ITEM, RankedLists
from nightrec.recmodels.kernels.top_k import select_top_k

type Selector = Callable[[sparse.csr_array, int], RankedLists]
"""Selects the k best eligible items of each row of positive scores, as `Request.top` does."""

_TREND_HALF_LIVES = (1 / 12, 0.5, 3.0, 14.0, 60.0)  # In days at a time scale of 1.
_CURRENT_TREND_INDEX = 2
_PREFIX_LENGTH = 10  # Older items of a prefix are only excluded.
_POSITION_DECAY = 0.6  # The weight of a prefix's item, relative to the next newer one.
_SHRINKAGE = 3.0  # The number of pairs at which an item's own row and its terms' rows weigh alike.
_TERM_POSITION_COUNT = 3  # The number of newest items whose terms retrieve candidates.
_MIN_TERM_WEIGHT = 0.1
_SECOND_HOP_WIDTH = 15
_SECOND_HOP_WEIGHT = 0.5
_TRENDING_COUNT = 200
_TRENDING_WEIGHT = 0.05
_EPSILON = 1e-9
_MIN_BLEND = 1e-30


class Retrieval(NamedTuple):
    """The candidates of a batch of prefixes, and the queries of `transitions` that found them.

    Attributes:
        candidates: The items and their scores under the fixed blend.
        history: Each prefix's newest items, newest first, with position weights that sum to 1.
        terms: The rows of those items' terms.
        second_hop: The best items of the first hop with their scores, eligible or not.
    """

    candidates: RankedLists
    history: Query
    terms: Query
    second_hop: Query


@dataclass(frozen=True, eq=False)
class SessionTables:
    """What follows each item and each term, and each item's statistics. No session is stored.

    Attributes:
        transitions: Shape (items + terms + 1, items), with unsorted indices. A row estimates the
            distribution of the next item after an item, after a term or, in the last row, overall.
        pair_counts: The co-visitation channels of the entries in the item rows of `transitions`.
        support: Shape (items,). The blended number of pairs of each item.
        term_transitions: Terms x terms. The distribution of the next item's first term in a field.
        item_features: float32 of shape (items, features): trends, age and other statistics.
    """

    transitions: sparse.csr_array
    pair_counts: np.ndarray
    support: np.ndarray
    term_transitions: sparse.csr_array
    item_features: np.ndarray

    @classmethod
    def from_log(cls, log: SessionLog, attributes: ItemAttributes, neighbour_count: int) -> Self:
        """Aggregate the deduplicated `log`, with at most `neighbour_count` entries in a row."""
        pairs = count_pairs(log, neighbour_count)
        support = pairs.sum_blend_rows()
        trends = np.array([_count_events(log, log.compute_decay(d)) for d in _TREND_HALF_LIVES])
        shares = trends / (trends.sum(axis=1, keepdims=True) + _EPSILON)
        popularity = shares.mean(axis=0)
        # Pairs are mostly older than the trend, so a target is scaled by its growth since then.
        smoothing = 1 / (trends[_CURRENT_TREND_INDEX].sum() + 1)
        growth = (shares[_CURRENT_TREND_INDEX] + smoothing) / (shares[-1] + smoothing)
        followers = pairs.blend
        followers.data *= np.sqrt(growth, dtype=np.float32)[followers.indices]
        blocks = [
            scale_rows(followers, 1 / (support + _SHRINKAGE)),
            _build_term_rows(followers, popularity, attributes, neighbour_count),
            prune_rows(sparse.csr_array(popularity[None].astype(np.float32)), _TRENDING_COUNT),
        ]
        return cls(
            transitions=sparse.vstack(blocks, format="csr"),
            pair_counts=pairs.counts,
            support=support,
            term_transitions=_build_term_transitions(followers, attributes, neighbour_count),
            item_features=_compute_item_features(log, trends, support),
        )

    def retrieve_candidates(
        self, prefixes: Prefixes, attributes: ItemAttributes, count: int, select: Selector
    ) -> Retrieval:
        """Select `count` candidates for each of `prefixes`, other than its own items.

        The score is a fixed blend of the rows of the prefix's items, their terms, their best
        followers and the overall trend.
        """
        items = prefixes.get_newest_items(_PREFIX_LENGTH)
        weights = (items != NO_ITEM) * _POSITION_DECAY ** np.arange(_PREFIX_LENGTH)
        history = Query(items, weights / (weights.sum(axis=1, keepdims=True) + _EPSILON))
        first_hop = multiply_query(history, self.transitions, prefixes)
        second_hop = Query(*select_positive(first_hop, _SECOND_HOP_WIDTH))
        terms = self._build_term_query(history, attributes)
        trending_rows = np.full((len(items), 1), self.transitions.shape[0] - 1)
        query = Query.concatenate_queries(
            history,
            terms,
            Query(second_hop.rows, _SECOND_HOP_WEIGHT * second_hop.weights),
            Query(trending_rows, np.full(trending_rows.shape, _TRENDING_WEIGHT)),
        )
        candidates = select(multiply_query(query, self.transitions, prefixes), count)
        return Retrieval(candidates, history, terms, second_hop)

    def _build_term_query(self, history: Query, attributes: ItemAttributes) -> Query:
        """Query the terms of the newest items, which weigh more for an item with few pairs."""
        items = history.rows[:, :_TERM_POSITION_COUNT]
        backoff = _MIN_TERM_WEIGHT + _SHRINKAGE / (self.support[items] + _SHRINKAGE)
        weights = attributes.weights[items]
        weights /= weights.sum(axis=2, keepdims=True) + _EPSILON
        weights *= (backoff * history.weights[:, :_TERM_POSITION_COUNT])[:, :, None]
        rows = np.where(weights > 0, attributes.terms[items] + len(self.support), NO_ITEM)
        shape = (len(items), rows.shape[1] * rows.shape[2])
        return Query(rows.reshape(shape), weights.reshape(shape))


def select_positive(scores: sparse.csr_array, k: int) -> RankedLists:
    """Select the `k` highest positive `scores` of each row: the `Selector` with no filter."""
    return select_top_k(scores, k, floor=0)


def to_logits(blend: np.ndarray) -> np.ndarray:
    """Return the logarithm of the retrieval scores `blend`, which is finite even for padding."""
    return np.log(np.maximum(blend, _MIN_BLEND))


def _count_events(log: SessionLog, weights: np.ndarray | None = None) -> np.ndarray:
    return np.bincount(log.item, weights, log.item_count)


def _normalize_rows(matrix: sparse.csr_array, shrinkage: float) -> sparse.csr_array:
    return scale_rows(matrix, 1 / (matrix.sum(axis=1) + shrinkage))


def _build_term_rows(
    followers: sparse.csr_array, popularity: np.ndarray, attributes: ItemAttributes, count: int
) -> sparse.csr_array:
    """Return terms x items: the mean of what follows a term's items and of their popularity."""
    term_items = attributes.to_matrix().T.tocsr()
    after_term = _normalize_rows(term_items @ followers, _SHRINKAGE)
    # An item with no event is still a candidate, after the term's other items.
    term_items.data *= (popularity + _EPSILON)[term_items.indices]
    return prune_rows((after_term + _normalize_rows(term_items, _EPSILON)) / 2, count)


def _build_term_transitions(
    followers: sparse.csr_array, attributes: ItemAttributes, count: int
) -> sparse.csr_array:
    transitions = sparse.csr_array((attributes.term_count,) * 2, dtype=np.float32)
    for column in attributes.field_offsets[:-1]:
        first_terms = attributes.to_matrix([column])
        transitions += first_terms.T.tocsr() @ followers @ first_terms
    return prune_rows(_normalize_rows(transitions, _SHRINKAGE), count)


def _compute_item_features(log: SessionLog, trends: np.ndarray, support: np.ndarray) -> np.ndarray:
    """Return each item's statistics, on scales that are comparable between cutoffs."""
    smoothed = trends + 0.1
    shares = smoothed / (trends.sum(axis=1, keepdims=True) + 1)
    ages = (log.cutoff_day - log.time).astype(np.float32)
    oldest_ages = np.zeros(log.item_count, np.float32)
    np.maximum.at(oldest_ages, log.item, ages)
    newest_ages = np.full(log.item_count, ages.max(initial=0))
    np.minimum.at(newest_ages, log.item, ages)
    is_continuation = np.diff(log.session, prepend=-1) == 0
    event_counts = _count_events(log) + 1
    columns = [
        support,
        *shares,
        *(shares[:-1] / shares[1:]),
        oldest_ages,
        newest_ages,
        _count_events(log, is_continuation) / event_counts,
        _count_events(log, log.strength) / event_counts,
    ]
    return np.stack(columns, axis=1, dtype=np.float32)
