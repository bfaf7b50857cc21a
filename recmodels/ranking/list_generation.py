"""Conversion of a ranking to final lists, shared by evaluation, publication and serving."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import override

import numpy as np
import polars as pl
from scipy import sparse

from nightrec.recmodels.kernels import EligibilityMask, Pairs, RankedLists
from nightrec.recmodels.members import Request
from nightrec.recmodels.members.trending import TrendingMember
from nightrec.recmodels.ranking import cold_start, preference
from nightrec.recmodels.rules.fill import NO_FALLBACK, FilledLists
from nightrec.recmodels.rules.reason_verification import verify_reasons
from nightrec.recmodels.rules.reasons import Reasons, dispatch_reasons
from nightrec.recmodels.rules.reranking import rerank_lists
from nightrec.schemas import columns

FALLBACK_MEMBER = TrendingMember.name
_RESERVED_SLOT_EFFORT = 0.1  # Reserved slots are few, so their lists use fewer candidates.
_CAPPED_RERANK_FACTOR = 3  # A category cap removes items later, so reranking selects more.


class ListGenerator(ABC):
    """Abstract generator of one list per request row (a user, item, basket or group).

    A subclass implements `rank` and `reasons`, and this class applies the rules.
    """

    @abstractmethod
    def rank(self, request: Request, k: int) -> RankedLists:
        """Return each row's top `k` eligible items, before reranking, category caps and padding."""

    @abstractmethod
    def reasons(self, request: Request, pairs: Pairs) -> Reasons:
        """Propose a reason for each of `pairs`, which must come from this generator's ranking."""

    def get_fallback_ranking(self, request: Request) -> RankedLists:
        """Return the one-row ranking that pads incomplete lists, by default `NO_FALLBACK`."""
        return NO_FALLBACK

    def get_listed_ids(self, request: Request) -> tuple[str, pl.Series]:
        """Return the name of the listed id column, and the ids that the lists' indices refer to."""
        return columns.ITEM, request.fold.catalogue.ids

    def get_exclusions(self, request: Request) -> tuple[sparse.csr_array, EligibilityMask]:
        """Return the rows x items history exclusions and the eligibility mask of `request`."""
        rules = request.rules
        return rules.get_excluded_items(request.users), rules.build_mask(request.users)

    def generate_lists(self, request: Request) -> FilledLists:
        """Rank and rerank items for `request`, apply reserved slots and caps, and pad the lists."""
        users = request.users
        rules = request.rules
        fallback = self.get_fallback_ranking(request)
        ranked = FilledLists.from_ranked(self.rank(request, rules.depth))
        if not rules.reranking:
            return rules.filter_and_fill(users, ranked, fallback)

        pool_rules = replace(rules, length=rules.depth, cap=None)
        pool = pool_rules.filter_and_fill(users, ranked, fallback)
        rerank_length = rules.length * _CAPPED_RERANK_FACTOR if rules.cap else rules.length
        pool = rerank_lists(pool, users, rules.reranking, rerank_length)

        base_rules = replace(rules, reranking=None, cap=None, effort=_RESERVED_SLOT_EFFORT)
        reserved_lists = [
            self.generate_lists(replace(request, rules=base_rules.with_condition(reserve.where)))
            for reserve in rules.reranking.reserves
        ]
        return rules.filter_and_fill(users, pool, fallback, reserved_lists)

    def explain_rows(self, request: Request, pairs: Pairs, origins: np.ndarray) -> Reasons:
        """Return a verified reason for each of `pairs`, from the provider that `origins` selects.

        Args:
            request: The request that the lists were generated for.
            pairs: The listed rows and items.
            origins: Each pair's value in `FilledLists.origins`: the fallback, this generator or a
                reserved slot.
        """
        providers: list[Callable[[Pairs], Reasons]] = [
            partial(request.member(TrendingMember).reasons, request),
            partial(self.reasons, request),
            _build_reserved_slot_reasons,
        ]
        proposed = dispatch_reasons(pairs, origins, providers)
        return verify_reasons(request.fold, pairs, proposed, request.rules.timezone)


@dataclass(frozen=True)
class PublishedModel(ListGenerator):
    """A model that can be published: one member's ranking, with cold-start items inserted.

    Attributes:
        member: The member's name.
        preference: The weight, from 0 to 1, of the dual GCN's preference ranking in a blend.
    """

    member: str
    preference: float = 0.0

    @property
    def name(self) -> str:
        """The model's key in the manifest's `models`."""
        return preference.BLEND_NAME if self.preference else self.member

    @override
    def get_fallback_ranking(self, request: Request) -> RankedLists:
        return request.member(TrendingMember).shared_ranking

    @override
    def rank(self, request: Request, k: int) -> RankedLists:
        """Return each row's top `k` items, or none for a personalized row with no history."""
        if not self._is_personalized(request):
            return self._rank_items_by_member(request, k)
        ranked = RankedLists.create_empty(len(request.users), k)
        rows, subrequest = _select_users_with_history(request)
        if len(rows):
            lists = cold_start.insert_cold_start_items(subrequest, self._rank_items_by_member, k)
            ranked.items[rows] = lists.items
            ranked.scores[rows] = lists.scores
        return ranked

    @override
    def reasons(self, request: Request, pairs: Pairs) -> Reasons:
        if not self._is_personalized(request):
            return self._build_member_reasons(request, pairs)
        rows, subrequest = _select_users_with_history(request)
        pairs = Pairs(np.searchsorted(rows, pairs.rows), pairs.items)
        return cold_start.build_cold_start_reasons(subrequest, self._build_member_reasons, pairs)

    def _is_personalized(self, request: Request) -> bool:
        return bool(self.preference) or request.members[self.member].personal

    def _rank_items_by_member(self, request: Request, k: int) -> RankedLists:
        ranked = request.members[self.member].candidates(request, k)
        if self.preference:
            return preference.blend_with_preference(request, ranked, self.preference)
        return ranked

    def _build_member_reasons(self, request: Request, pairs: Pairs) -> Reasons:
        member = request.members[self.member]
        if self.preference:
            return preference.build_blend_reasons(request, member, self.preference, pairs)
        return member.reasons(request, pairs)


def _build_reserved_slot_reasons(pairs: Pairs) -> Reasons:
    return Reasons.from_text("featured", len(pairs.rows))


def _select_users_with_history(request: Request) -> tuple[np.ndarray, Request]:
    """Return the rows of the users with a positive interaction, and a request for those users."""
    rows = np.flatnonzero(np.diff(request.users.liked.indptr))
    if len(rows) == len(request.users):
        return rows, request
    # Later calls reuse this subrequest's cache, though their rules may differ.
    subrequest = request.memoize(PublishedModel, lambda: request.take(rows))
    return rows, replace(subrequest, rules=request.rules)
