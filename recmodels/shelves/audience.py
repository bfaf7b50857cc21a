"""The `audience` shelf: for each item, the users who are most likely to interact with it.

A user's score is the sum of their time-decayed events on the item's nearest neighbours. It
therefore grows with activity as well as with affinity, and is comparable across users.

Users and items are transposed: each row of a request represents one item, and the lists contain the
indices of the fold's users.
"""

from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Self, override

import numpy as np
import polars as pl
from scipy import sparse

from nightrec.recmodels.data import UNKNOWN, Fold
from nightrec.recmodels.data.ground_truth import GroundTruth
from nightrec.recmodels.data.item_activity import LATELY_DAYS, scale_period
from nightrec.recmodels.kernels import (
    NO_ITEM,
    EligibilityMask,
    Pairs,
    RankedLists,
    gather_entries,
    product,
    replace_values,
    to_canonical_csr,
)
from nightrec.recmodels.kernels.top_k import select_top_k
from nightrec.recmodels.members import Request
from nightrec.recmodels.ranking.list_generation import ListGenerator, PublishedModel
from nightrec.recmodels.rules.fill import FilledLists, fill_lists
from nightrec.recmodels.rules.reasons import (
    MAX_CITED_ITEMS,
    Reasons,
    dispatch_reasons,
    find_largest_terms,
)
from nightrec.recmodels.rules.reranking import sort_by_boosted_score
from nightrec.recmodels.shelves.base import Shelf
from nightrec.recmodels.shelves.context import EvaluationCases, ShelfContext
from nightrec.recmodels.shelves.event_types import select_event_types
from nightrec.schemas import columns

_HISTORY_HALF_LIFE_DAYS = 240.0
_BASELINE_HALF_LIFE_DAYS = 30.0  # Defines an item's recent users.
# With repeats, the weight of the item itself, as a multiple of the sum of its neighbours' weights.
_SELF_WEIGHT_FACTOR = 2.0
_ACTIVITY_WEIGHT = 2e-4  # The weight of total activity, which dominates at small similarities.
_MIN_COLLABORATIVE_USERS = 3  # With fewer users, an item's neighbours are based on its text.
_NORM_EPSILON = 1e-9  # Prevents a division by zero for an empty history.
# The baseline reads every event for each evaluated item, so the number of items times the number of
# events is limited, within these bounds on the number of items.
_MAX_CASES_TIMES_EVENTS = 3e8
_MIN_CASES = 30
_MAX_CASES = 300


class AudienceShelf(Shelf):
    """Lists users for each item, scored from the fold and the members.

    Attributes:
        event_types: The types of the events that are scored, or None for all types.
    """

    event_types: list[str] | None = None

    kind = "audience"
    baseline = "look-alikes of the item's recent users"
    key = columns.ITEM

    @classmethod
    @override
    def fit(cls, context: ShelfContext) -> Self:
        return cls(context.settings.event_types)

    @override
    def get_list_generator(self, model: PublishedModel, fold: Fold) -> ListGenerator:
        return _NeighbourAudience(select_event_types(fold, self.event_types))

    @override
    def get_keys(self, request: Request) -> pl.Series:
        return request.fold.catalogue.ids.filter(request.rules.allowed)

    @override
    def build_evaluation_cases(self, context: ShelfContext, end: float) -> EvaluationCases:
        """Sample items as cases, with the known users who interact with them as ground truth.

        The interactions are those between the cutoff and `end`.
        """
        fold = context.fold
        rules = context.request.rules
        events = context.get_future_hits(end)
        users = context.fold_user_indices[events["user"].to_numpy()]
        items = events["item"].to_numpy()
        is_known = (users != UNKNOWN) & (items != UNKNOWN)
        users = users[is_known]
        items = items[is_known]
        is_excluded = gather_entries(rules.get_excluded_items(fold.users), users, items) != 0
        is_eligible = rules.allowed[items] & ~is_excluded
        shape = (fold.users.n_items, len(fold.users))
        relevant_users = to_canonical_csr(
            sparse.coo_array((is_eligible.astype(float), (items, users)), shape)
        )

        case_count = np.clip(_MAX_CASES_TIMES_EVENTS / len(fold.users.item), _MIN_CASES, _MAX_CASES)
        candidates = pl.DataFrame({"item": np.flatnonzero(np.diff(relevant_users.indptr))})
        sampled_items = context.sample_rows(candidates, int(case_count))["item"]
        rows = self.build_query_rows(fold, fold.catalogue.ids.gather(sampled_items))
        return EvaluationCases(rows, GroundTruth(relevant_users[rows.item], rules.length))

    @override
    def build_baselines(self, context: ShelfContext) -> list[ListGenerator]:
        return [_LookAlikeAudience(context.selected_fold, is_cosine) for is_cosine in (True, False)]


@dataclass(frozen=True, eq=False)
class _AudienceGenerator(ListGenerator):
    """Ranks the users of `fold` for single-item rows, with the most active users as fallback."""

    fold: Fold

    @abstractmethod
    def compute_scores(self, request: Request) -> sparse.csr_array | np.ndarray:
        """Return scores of shape (rows, users)."""

    @override
    def rank(self, request: Request, k: int) -> RankedLists:
        scores = request.memoize(self, lambda: self.compute_scores(request))
        excluded, mask = self.get_exclusions(request)
        return select_top_k(scores, k, excluded, mask, floor=0)

    @override
    def get_listed_ids(self, request: Request) -> tuple[str, pl.Series]:
        return columns.USER, self.fold.users.ids

    @override
    def get_fallback_ranking(self, request: Request) -> RankedLists:
        return self._users_by_activity

    @override
    def get_exclusions(self, request: Request) -> tuple[sparse.csr_array, EligibilityMask]:
        rules = request.rules
        items = request.users.item
        excluded_by_item = (
            self._permanently_excluded_by_item if rules.repeats else self._seen_by_item
        )
        is_active = self.user_activity > 0
        if rules.where:
            build_mask = partial(rules.where.build_item_major_mask, items, self.fold.users)
            mask = request.memoize((self, rules.where), build_mask).restrict_to(is_active)
        else:
            mask = EligibilityMask.from_allowed(is_active, len(items))
        return excluded_by_item[items], mask

    @override
    def generate_lists(self, request: Request) -> FilledLists:
        rules = request.rules
        pool = FilledLists.from_ranked(self.rank(request, rules.depth))
        if rules.reranking and rules.reranking.boost:
            listed = Pairs.from_lists(pool.items)
            users, user_rows = np.unique(listed.items, return_inverse=True)
            user_item_pairs = Pairs(user_rows, request.users.item[listed.rows])
            pool.scores[pool.items != NO_ITEM] *= rules.reranking.boost.compute_factors(
                self.fold.users.take(users), user_item_pairs
            )
            pool = sort_by_boosted_score(pool)
        excluded, mask = self.get_exclusions(request)
        return fill_lists(pool, self.get_fallback_ranking(request), rules.length, excluded, mask)

    @override
    def reasons(self, request: Request, pairs: Pairs) -> Reasons:
        texts = np.where(self._is_active_lately[pairs.items], "active lately", np.array(None))
        return Reasons.from_text(texts, len(texts))

    @cached_property
    def histories(self) -> sparse.csr_array:
        """The users x items matrix of decayed strength times the square root of event count."""
        users = self.fold.users
        decayed = users.apply_decay(self.fold.scale_half_life(_HISTORY_HALF_LIFE_DAYS))
        return replace_values(decayed, decayed.data * np.sqrt(users.counts.data))

    @cached_property
    def user_activity(self) -> np.ndarray:
        """The row sums of `histories`."""
        return self.histories.sum(axis=1)

    @cached_property
    def _is_active_lately(self) -> np.ndarray:
        """Booleans of shape (users,): whether the user has a recent positive event."""
        ages = self.fold.users.ages
        is_recent = ages.data < scale_period(LATELY_DAYS, self.fold.time_scale)
        return (replace_values(ages, is_recent).sum(axis=1) > 0) & self.fold.has_timestamps

    @cached_property
    def _users_by_activity(self) -> RankedLists:
        return RankedLists.from_shared_scores(self.user_activity)

    @cached_property
    def _seen_by_item(self) -> sparse.csr_array:
        return to_canonical_csr(self.fold.users.seen.T)

    @cached_property
    def _permanently_excluded_by_item(self) -> sparse.csr_array:
        return to_canonical_csr(self.fold.users.permanently_excluded.T)


class _NeighbourAudience(_AudienceGenerator):
    """The published audience model, which scores users by their events on the item's neighbours."""

    @override
    def compute_scores(self, request: Request) -> sparse.csr_array:
        affinity = product(self._compute_neighbour_weights(request), self._histories_by_item)
        activity = self.user_activity[affinity.indices]
        return replace_values(affinity, affinity.data + _ACTIVITY_WEIGHT * activity)

    @override
    def reasons(self, request: Request, pairs: Pairs) -> Reasons:
        # A few heavy users are in most audiences, so sorting by user reads each history once.
        order = np.argsort(pairs.items)
        user_row_pairs = Pairs(pairs.items, pairs.rows).take(order)
        weights = self._compute_neighbour_weights(request)
        because = np.empty((len(order), MAX_CITED_ITEMS), np.int32)
        because[order] = find_largest_terms(
            self.histories, weights, user_row_pairs, request.rules.citable
        )
        return Reasons.from_cited_items(because, "has interacted with", self.fold)

    @override
    def explain_rows(self, request: Request, pairs: Pairs, origins: np.ndarray) -> Reasons:
        # In the order of the origins `FILLED` and `RANKED`.
        providers = [partial(super().reasons, request), partial(self.reasons, request)]
        return dispatch_reasons(pairs, origins, providers)

    def _compute_neighbour_weights(self, request: Request) -> sparse.csr_array:
        """Return squared cosine similarities of shape (rows, items).

        If repeats are allowed, the query item's weight exceeds the sum of its neighbours' weights.
        """
        weights = _find_nearest_items(request).power(2)
        self_factor = _SELF_WEIGHT_FACTOR if request.rules.repeats else 0.0
        self_weights = self_factor * (weights.sum(axis=1) + _ACTIVITY_WEIGHT)
        return to_canonical_csr(weights + sparse.diags_array(self_weights) @ request.users.liked)

    @cached_property
    def _histories_by_item(self) -> sparse.csr_array:
        return to_canonical_csr(self.histories.T)


@dataclass(frozen=True, eq=False)
class _LookAlikeAudience(_AudienceGenerator):
    """The baseline: scores users by similarity to the mean history of the item's users.

    The mean is weighted by a time decay with the half-life `_BASELINE_HALF_LIFE_DAYS`.

    Attributes:
        is_cosine: Whether the similarity is the cosine, or else the dot product.
    """

    is_cosine: bool

    @override
    def compute_scores(self, request: Request) -> np.ndarray:
        liked = self.fold.users.liked
        norms = np.sqrt(np.diff(liked.indptr) + _NORM_EPSILON)
        recent_users = self._recent_users_by_item[request.users.item] @ sparse.diags_array(
            1 / norms
        )
        dot_products = (liked @ (recent_users @ liked).toarray().T.astype(np.float32)).T
        if self.is_cosine:
            return dot_products / norms
        return dot_products.astype(np.float64)

    @cached_property
    def _recent_users_by_item(self) -> sparse.csr_array:
        half_life = self.fold.scale_half_life(_BASELINE_HALF_LIFE_DAYS)
        return to_canonical_csr(self.fold.users.apply_decay(half_life).T)


def _find_nearest_items(request: Request) -> sparse.csr_array:
    """Return (rows, items) similarities, each row from the last member that has neighbours for it.

    A cold-start member is used only for items with fewer than `_MIN_COLLABORATIVE_USERS` users.
    """
    items = request.users.item
    similarities = to_canonical_csr((len(items), request.users.n_items))
    for member in request.members.values():
        matrix = member.similar(items)
        if matrix is None:
            continue
        is_used = np.diff(matrix.indptr) > 0
        if member.role == "cold_start":
            is_used &= request.fold.trends.users[items] < _MIN_COLLABORATIVE_USERS
        similarities = similarities * ~is_used[:, None] + matrix * is_used[:, None]
    return to_canonical_csr(similarities)
