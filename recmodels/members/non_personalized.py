"""The base class of members that rank the items in the same order for every user."""

from functools import cached_property
from typing import override

import numpy as np

from nightrec.recmodels.data import Fold
from nightrec.recmodels.kernels import RankedLists
from nightrec.recmodels.members import Member, Request
from nightrec.recmodels.rules.reasons import POPULAR_LATELY

# The half-life of the recent popularity in an item's lift, at time scale 1.
LIFT_HALF_LIFE_DAYS = 3.0


class NonPersonalizedMember(Member):
    """A member with one ranking, from which each user's excluded items are removed.

    Attributes:
        scores: The score of each item.
    """

    scores: np.ndarray

    personal = False
    reason = POPULAR_LATELY

    @cached_property
    def shared_ranking(self) -> RankedLists:
        """All items in one row, best first."""
        return RankedLists.from_shared_scores(self.scores)

    @override
    def candidates(self, request: Request, k: int) -> RankedLists:
        return request.select_from_shared_ranking(self.shared_ranking, k)


def compute_popularity_tie_break(fold: Fold) -> np.ndarray:
    """Return a tie-break score for each item of `fold`: 1e-9 * (its user count + 0.5)."""
    return 1e-9 * (fold.trends.users + 0.5)
