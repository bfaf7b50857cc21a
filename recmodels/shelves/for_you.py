"""The `for_you` shelf: the published model's lists, under the shelf's list rules."""

from functools import partial
from typing import override

from scipy import sparse

from nightrec.recmodels.data import Fold
from nightrec.recmodels.kernels import RankedLists
from nightrec.recmodels.members import Request
from nightrec.recmodels.members.history import (
    HISTORY_HALF_LIVES,
    HistoryMember,
    count_decayed_events,
)
from nightrec.recmodels.ranking.list_generation import (
    FALLBACK_MEMBER,
    ListGenerator,
    PublishedModel,
)
from nightrec.recmodels.shelves.base import ScoreListGenerator, Shelf
from nightrec.recmodels.shelves.context import ShelfContext


class ForYouShelf(Shelf):
    """A stateless shelf that lists items for each user with the model of the main list."""

    kind = "for_you"
    baseline = "the best simple model"

    @override
    def get_list_generator(self, model: PublishedModel, fold: Fold) -> ListGenerator:
        return model

    @override
    def build_baselines(self, context: ShelfContext) -> list[ListGenerator]:
        members = context.request.members
        baselines: list[ListGenerator] = [
            PublishedModel(name) for name, member in members.items() if member.simple
        ]
        if context.settings.repeats and HistoryMember.name not in members:
            for half_life in HISTORY_HALF_LIVES:
                baselines.append(_PaddedListGenerator(partial(_score_history, half_life)))
        return baselines


class _PaddedListGenerator(ScoreListGenerator):
    """A baseline whose short lists are padded with the fallback list."""

    @override
    def get_fallback_ranking(self, request: Request) -> RankedLists:
        return PublishedModel(FALLBACK_MEMBER).get_fallback_ranking(request)


def _score_history(half_life: float, request: Request) -> sparse.csr_array:
    return count_decayed_events(request.users, request.fold.scale_half_life(half_life))
