"""The own-history baseline: the items of a user's own events, by their decayed number."""

import itertools
from functools import partial
from typing import override

import numpy as np
from scipy import sparse

from nightrec.recmodels.data import UserBatch
from nightrec.recmodels.data.user_batch import MAX_HALVINGS
from nightrec.recmodels.kernels import (
    gather_entries,
    get_entry_rows,
    product,
    replace_values,
    to_canonical_csr,
)
from nightrec.recmodels.kernels.top_k import select_top_k
from nightrec.recmodels.members import Feature, Pairs, Reasons, Request
from nightrec.recmodels.members.item_graph import ItemGraphMember, divide_by_row_sums
from nightrec.recmodels.members.trend_blend import Blend, TrendBlendMember
from nightrec.recmodels.members.trending import TrendingMember
from nightrec.recmodels.rules.reasons import (
    GOES_WITH,
    IN_HISTORY,
    ReasonProvider,
    dispatch_reasons,
    find_largest_terms,
)
from nightrec.schemas import ModelConfig

HISTORY_HALF_LIVES = (30.0, 1.0, 3.0, 7.0, 120.0, 480.0)  # In days at time scale 1.
# With the smaller weight the trend only breaks ties. With the larger, it displaces old events.
_TREND_WEIGHTS = (1e-4, 1.0)
_NEIGHBOUR_WEIGHT = 0.5  # The total score of the neighbours, where that of the history is 1.


class HistoryMember(TrendBlendMember):
    """Ranks a user's own items by their decayed number of positive events, then trending items.

    Unlike `repeats`, which counts days and suits periodic purchases, it counts every event and has
    half-lives down to one day, which suits recently viewed items.

    In a log with several event types, an event counts by its type's weight, each user's scores sum
    to 1, and the history's neighbours in `item_graph` are added, since such histories are short.
    """

    name = "history"
    about = "The user's own recent and frequent items, followed by what is trending."
    needs = (TrendingMember.name, ItemGraphMember.name)
    grid = tuple(itertools.starmap(Blend, itertools.product(HISTORY_HALF_LIVES, _TREND_WEIGHTS)))

    @classmethod
    @override
    def is_applicable(cls, config: ModelConfig) -> bool:
        return config.may_list_history

    @classmethod
    @override
    def compute_personal_scores(cls, request: Request, half_life: float | None) -> sparse.csr_array:
        users = request.users
        if not users.has_several_event_types:
            return count_decayed_events(users, half_life)
        histories = compute_history_shares(users, half_life)
        return to_canonical_csr(
            histories + _NEIGHBOUR_WEIGHT * score_neighbours(request, histories)
        )

    @override
    def features(self, request: Request, pairs: Pairs) -> list[Feature]:
        log_score, relative_score = super().features(request, pairs)
        return [log_score._replace(is_prior=request.users.has_several_event_types), relative_score]

    @override
    def reasons(self, request: Request, pairs: Pairs) -> Reasons:
        if not request.users.has_several_event_types:
            return _state_in_history(pairs)
        return propose_history_reasons(request, pairs)


def compute_history_shares(users: UserBatch, half_life: float | None) -> sparse.csr_array:
    """Return each pair's fraction of its user's events, weighted by type and decayed by age."""
    event_weights = users.strength**2  # A fold's strength is the square root of the weight.
    counts = count_decayed_events(users, half_life, event_weights)
    return divide_by_row_sums(to_canonical_csr(counts))


def weight_histories_by_recency(users: UserBatch, memory_days: float) -> sparse.csr_array:
    """Return users x items of each item's share of the user's history, by frequency and recency.

    An item counts half if it is `memory_days` older than the user's latest. The decay is
    hyperbolic, so old items still count, however long the user has been inactive.
    """
    rows = get_entry_rows(users.liked)
    latest_ages = np.full(len(users), np.inf, np.float32)
    np.minimum.at(latest_ages, rows, users.ages.data)
    decay = 1 + (users.ages.data - latest_ages[rows]) / memory_days
    weights = np.sqrt(users.counts.data) * users.liked.data / decay
    return divide_by_row_sums(replace_values(users.liked, weights))


def count_decayed_events(
    users: UserBatch, half_life: float | None, event_weights: np.ndarray | None = None
) -> sparse.csr_array:
    """Return each pair's number of positive events, with the entries and shape of `users.liked`.

    Args:
        users: The histories.
        half_life: The age in days at which an event's weight is halved. None means no decay.
        event_weights: The undecayed weights, of shape (events,). By default 1 for a positive event.
    """
    if event_weights is None:
        if half_life is None:
            return users.counts
        event_weights = users.strength > 0
    sums = sum_decayed_events(users, half_life, event_weights)
    liked = users.liked
    return replace_values(liked, gather_entries(sums, get_entry_rows(liked), liked.indices))


def sum_decayed_events(
    users: UserBatch, half_life: float | None, event_weights: np.ndarray
) -> sparse.csr_array:
    """Return users x items sums of `event_weights`, halved for every `half_life` days of age."""
    halvings = np.minimum((users.cutoff_day - users.time) / (half_life or np.inf), MAX_HALVINGS)
    weights = (np.exp2(-halvings) * event_weights).astype(np.float32)
    shape = (len(users), users.n_items)
    return to_canonical_csr(sparse.csr_array((weights, users.item, users.indptr), shape))


def retain_top_shares(scores: sparse.csr_array, k: int) -> sparse.csr_array:
    """Return the `k` largest positive entries of each row of `scores`, scaled to a sum of 1."""
    top_items = Pairs.from_lists(select_top_k(scores, k, floor=0).items)
    top_scores = sparse.csr_array((gather_entries(scores, *top_items), top_items), scores.shape)
    return divide_by_row_sums(to_canonical_csr(top_scores))


def score_neighbours(request: Request, histories: sparse.csr_array) -> sparse.csr_array:
    """Return the neighbours of `histories` with scores that sum to 1 for each user who has any.

    A cosine divides the co-visits by the square root of the neighbour's popularity, so multiplying
    by the square root of its trend approximates the recent co-visits.
    """
    similarities = product(histories, request.member(ItemGraphMember).graph)
    trend_scores = request.member(TrendingMember).scores[similarities.indices]
    scores = replace_values(similarities, similarities.data * np.sqrt(trend_scores))
    return divide_by_row_sums(to_canonical_csr(scores))


def propose_history_reasons(request: Request, pairs: Pairs) -> Reasons:
    """Return `IN_HISTORY` for a user's own item, and else cite its neighbours in the history."""
    is_in_history = gather_entries(request.users.liked, *pairs) > 0
    providers: list[ReasonProvider] = [
        partial(_cite_history_neighbours, request),
        _state_in_history,
    ]
    return dispatch_reasons(pairs, is_in_history.astype(int), providers)


def _state_in_history(pairs: Pairs) -> Reasons:
    return Reasons.from_text(IN_HISTORY, len(pairs.rows))


def _cite_history_neighbours(request: Request, pairs: Pairs) -> Reasons:
    histories = request.users.apply_decay(request.fold.recent_half_life)
    graph = request.member(ItemGraphMember).graph_by_target
    cited_items = find_largest_terms(histories, graph, pairs, request.rules.citable)
    return Reasons.from_cited_items(cited_items, GOES_WITH, request.fold)
