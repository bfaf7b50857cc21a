"""Co-visitation, the baseline of the lists for a `history`."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import override

import numpy as np
from scipy import sparse

from nightrec.recmodels.algorithms.sessions.covisitation import build_covisitation
from nightrec.recmodels.algorithms.sessions.log import SessionLog
from nightrec.recmodels.data import Fold
from nightrec.recmodels.kernels import Pairs, RankedLists, product, to_canonical_csr
from nightrec.recmodels.members import Request, SessionMember
from nightrec.recmodels.ranking.list_generation import (
    FALLBACK_MEMBER,
    ListGenerator,
    PublishedModel,
)
from nightrec.recmodels.rules.reasons import Reasons

BASELINE_NAME = "co-visitation"


@dataclass(frozen=True)
class BaselineSettings:
    """The settings of co-visitation.

    Attributes:
        half_life_factor: The factor for the half-lives of the pair counts.
        position_decay: The weight of a history's item, relative to the next newer one.
    """

    half_life_factor: float = 1.0
    position_decay: float = 0.4


SETTINGS_GRID = [
    BaselineSettings(*values) for values in itertools.product((1.0, 0.1, 10.0), (0.4, 0.8))
]


@dataclass(frozen=True, eq=False)
class CovisitationBaseline(ListGenerator):
    """Sums the rows of a history's items in a co-visitation table, and pads with trending items.

    Attributes:
        table: Shape (items, items): the probability that a row's item is followed by a column's.
        settings: The settings that `table` was built with, and that weight the history.
    """

    table: sparse.csr_array
    settings: BaselineSettings

    @override
    def get_fallback_ranking(self, request: Request) -> RankedLists:
        return PublishedModel(FALLBACK_MEMBER).get_fallback_ranking(request)

    @override
    def rank(self, request: Request, k: int) -> RankedLists:
        indptr, items = SessionMember.get_prefixes(request.users)
        newer_item_counts = indptr[1:].repeat(np.diff(indptr)) - 1 - np.arange(len(items))
        weights = self.settings.position_decay**newer_item_counts
        histories = sparse.csr_array((weights, items, indptr), request.users.liked.shape)
        return request.top(product(to_canonical_csr(histories), self.table), k)

    @override
    def reasons(self, request: Request, pairs: Pairs) -> Reasons:
        return Reasons.from_text(None, len(pairs.rows))


def build_baselines(
    fold: Fold, settings_grid: Iterable[BaselineSettings]
) -> Iterator[CovisitationBaseline]:
    """Yield a baseline on `fold` for each of `settings_grid`. Adjacent ones may share a table."""
    # The batch is copied, so that the fold does not retain its cached sessions.
    log = SessionLog.from_users(
        replace(fold.without_bots.users), fold.time_scale
    ).deduplicate_items()
    for factor, group in itertools.groupby(settings_grid, lambda option: option.half_life_factor):
        table = build_covisitation(replace(log, time_scale=factor * log.time_scale))
        for settings in group:
            yield CovisitationBaseline(table, settings)
