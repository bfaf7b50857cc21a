"""Item eligibility rules, applied identically in evaluation, publishing and serving."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import polars as pl
from scipy import sparse

from nightrec.recmodels.data import Fold, UserBatch
from nightrec.recmodels.data.catalogue import apply_tf_idf
from nightrec.recmodels.kernels import EligibilityMask, RankedLists
from nightrec.recmodels.rules.expressions import RuleExpression
from nightrec.recmodels.rules.fill import CategoryCap, FilledLists, fill_lists
from nightrec.recmodels.rules.policy import Policy
from nightrec.schemas.lists import ListRules, join_conditions
from nightrec.schemas.parsing.ids import normalize_ids

# The ranking depth as a multiple of the list length, so that a rule can skip or reorder items.
_CAP_DEPTH_FACTOR = 10
_RERANKING_DEPTH_FACTOR = 5
_REFERENCE_LENGTH = 20  # For a longer list, the candidate quotas grow in proportion.


class ReservedSlots(NamedTuple):
    """List ranks that are reserved for the highest-scoring items that satisfy a condition.

    Attributes:
        where: The condition. A row-dependent condition includes the list's own.
        ranks: The reserved ranks, counted from 1.
    """

    where: RuleExpression
    ranks: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class RerankingRules:
    """The boost, reserved slots, rotation and diversity that reorder a model's ranking.

    Attributes:
        boost: An expression that multiplies the scores.
        reserves: The `ReservedSlots` of each entry of the `reserve` setting.
        rotate: The fraction of ranks whose items change between consecutive days.
        night: A counter that increases by one each day, and selects the rotation.
        diversity: From 0 to 1, the penalty for similarity to higher-ranked items.
        terms: TF-IDF weights of shape (items, terms), whose dot product is that similarity.
    """

    boost: RuleExpression | None
    reserves: list[ReservedSlots]
    rotate: float
    night: int
    diversity: float
    terms: sparse.csr_array


@dataclass(frozen=True, eq=False)
class Rules:
    """A list's settings, resolved against one fold's catalogue.

    Attributes:
        length: The number of items in a list.
        allowed: Booleans of shape (items,): whether the item may be listed for any user.
        citable: Booleans of shape (items,): whether a reason may cite the item.
        repeats: Whether a list may contain items that the user has seen.
        categories: The catalogue's matrix of shape (items, categories).
        cap: The maximum number of items of one category in a list.
        where: A condition that reads `user.` or `with_item.` columns. An item-only condition is
            merged into `allowed`.
        reranking: The rules that reorder a list, if there are any.
        effort: A factor for the candidate generators' quotas. By default, the factor is derived
            from `length`.
        is_exhaustive: Whether `length` covers all allowed items, so that candidate generation can
            be skipped.
        timezone: The time zone of the dates in reasons.
        join_spellings: The value of `logs.join_spellings`, which also applies to denied ids.
    """

    length: int
    allowed: np.ndarray
    citable: np.ndarray
    repeats: bool
    categories: sparse.csr_array
    cap: int | None = None
    where: RuleExpression | None = None
    reranking: RerankingRules | None = None
    effort: float | None = None
    is_exhaustive: bool = False
    timezone: str = "UTC"
    join_spellings: bool = False

    @classmethod
    def from_settings(
        cls, fold: Fold, settings: ListRules, policy: Policy | None = None, night: int = 0
    ) -> Self:
        """Resolve the `settings` of `[lists]` or of a shelf against the catalogue of `fold`.

        Args:
            fold: The fold whose items are listed.
            settings: The list's section of the config.
            policy: The columns that expressions read. If None, the business rules (`where`,
                `boost`, `reserve`, `rotate` and `diversity`) are omitted.
            night: The counter that selects the rotation.
        """
        catalogue = fold.catalogue
        citable = catalogue.available.copy()
        join_spellings = policy is not None and policy.setup.logs.join_spellings
        denied_ids = normalize_ids(pl.Series(settings.deny, dtype=pl.String), join_spellings)
        citable[catalogue.find_known_indices(denied_ids)] = False
        rules = cls(
            length=settings.length,
            allowed=citable if settings.keep_stopped else citable & ~fold.is_discontinued,
            citable=citable,
            repeats=settings.repeats,
            categories=catalogue.categories,
            cap=settings.max_per_category,
            join_spellings=join_spellings,
        )
        if not policy:
            return rules
        rules = replace(rules, timezone=policy.setup.timezone)
        if settings.where:
            rules = rules.with_condition(RuleExpression(settings.where, "condition", fold, policy))
        if settings.boost or settings.reserve or settings.rotate or settings.diversity:
            reranking = _build_reranking_rules(fold, settings, policy, night, rules.where)
            rules = replace(rules, reranking=reranking)
        return rules

    def with_condition(self, where: RuleExpression) -> Self:
        """Return a copy of the rules with the condition `where` applied.

        An item-only condition restricts `allowed`. A row-dependent condition replaces `where`.
        """
        if where.depends_on_row:
            return replace(self, where=where)
        return replace(self, allowed=self.allowed & where.item_mask)

    @property
    def depth(self) -> int:
        """The ranking depth: `length` times 10 with `cap`, else 5 with `reranking`, else 1."""
        if self.cap:
            return self.length * _CAP_DEPTH_FACTOR
        if self.reranking:
            return self.length * _RERANKING_DEPTH_FACTOR
        return self.length

    @property
    def quota_factor(self) -> float:
        """The candidate quota multiplier: `effort`, or `max(1, length / _REFERENCE_LENGTH)`."""
        return self.effort or max(1.0, self.length / _REFERENCE_LENGTH)

    @cached_property
    def eligibility_key(self) -> Hashable:
        """A cache key: rules with equal keys have the same candidates."""
        condition = self.where.sql if self.where else None
        return np.packbits(self.allowed).tobytes(), condition, self.repeats, self.quota_factor

    def get_excluded_items(self, users: UserBatch) -> sparse.csr_array:
        """Return the items excluded by the histories of `users`, of shape (rows, items)."""
        return users.get_excluded_items(self.repeats)

    def build_mask(self, users: UserBatch) -> EligibilityMask:
        """Return the mask of the items that `allowed` and `where` permit for each of `users`."""
        if self.where:
            return self.where.build_mask(users).restrict_to(self.allowed)
        return EligibilityMask.from_allowed(self.allowed, len(users))

    def select_from_shared_ranking(self, users: UserBatch, ranking: RankedLists) -> RankedLists:
        """Return the first `length` eligible items of the 1-D `ranking` for each of `users`."""
        empty_lists = FilledLists.from_ranked(RankedLists.create_empty(len(users)))
        lists = self.filter_and_fill(users, empty_lists, ranking)
        return RankedLists(lists.items, lists.scores)

    def filter_and_fill(
        self,
        users: UserBatch,
        candidates: FilledLists,
        fallback_ranking: RankedLists,
        reserved_lists: list[FilledLists] | None = None,
    ) -> FilledLists:
        """Build lists of `length` from the eligible `candidates`, then from `fallback_ranking`.

        Args:
            users: The batch of users, with one row per list.
            candidates: Each row's ranking, of any depth.
            fallback_ranking: A one-dimensional ranking, common to all rows.
            reserved_lists: For each of `reranking.reserves`, the ranking of each user.
        """
        reserves = self.reranking.reserves if self.reranking else []
        reserved_ranks = [reserve.ranks for reserve in reserves]
        return fill_lists(
            candidates,
            fallback_ranking,
            self.length,
            self.get_excluded_items(users),
            self.build_mask(users),
            CategoryCap(self.categories, self.cap) if self.cap else None,
            list(zip(reserved_ranks, reserved_lists or [], strict=False)),
        )


def _build_reranking_rules(
    fold: Fold,
    settings: ListRules,
    policy: Policy,
    night: int,
    user_condition: RuleExpression | None,
) -> RerankingRules:
    reserves = []
    for reserve in settings.reserve:
        where = RuleExpression(reserve.where, "condition", fold, policy)
        if where.depends_on_row and user_condition:
            # `Rules.with_condition` would replace the list's condition, so both are combined.
            sql = join_conditions(settings.where, where.sql)
            where = RuleExpression(sql, "condition", fold, policy)
        reserves.append(ReservedSlots(where, reserve.ranks))
    catalogue = fold.catalogue
    # Only diversity reads the terms, so the title words are not computed otherwise.
    terms = catalogue.words if settings.diversity else catalogue.categories
    if not terms.nnz:
        terms = apply_tf_idf(catalogue.categories)
    boost = RuleExpression(settings.boost, "number", fold, policy) if settings.boost else None
    return RerankingRules(boost, reserves, settings.rotate, night, settings.diversity, terms)
