"""The list for a query with a `history`, which a session member ranks."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, override

import numpy as np
from scipy import sparse

from nightrec.recmodels.kernels import NO_ITEM, Pairs, RankedLists, gather_entries, to_canonical_csr
from nightrec.recmodels.members import Member, Request
from nightrec.recmodels.ranking.list_generation import ListGenerator, PublishedModel
from nightrec.recmodels.rules.reasons import Reasons, dispatch_reasons

# The score that the first item of the long-term list gains, relative to the session's best item.
# It reorders near ties and displaces the session's weakest items.
_LONG_TERM_WEIGHT = 0.05
_LONG_TERM_RANK_OFFSET = 10  # The gain is halved this many ranks down the long-term list.


class _ScoreParts(NamedTuple):
    """The two terms of the scores, each of shape (rows, items)."""

    session: sparse.csr_array
    long_term: sparse.csr_array


@dataclass(frozen=True)
class SessionListGenerator(ListGenerator):
    """Ranks by the current session, and lets the long-term list break ties and fill.

    The long-term list is used for a user with stored events, and for any row for which the member
    has too few eligible items. Other rows do not run the long-term model.

    Attributes:
        member: The name of a member with the role "session".
        long_term: The model of the main list.
    """

    member: str
    long_term: PublishedModel

    @property
    def name(self) -> str:
        """The model's key in the manifest's `models`."""
        return self.member

    @override
    def get_fallback_ranking(self, request: Request) -> RankedLists:
        return self.long_term.get_fallback_ranking(request)

    @override
    def rank(self, request: Request, k: int) -> RankedLists:
        parts = self._get_score_parts(request, k)
        return request.top(parts.session + parts.long_term, k)

    @override
    def reasons(self, request: Request, pairs: Pairs) -> Reasons:
        """Return the reason of whichever model contributed more to the score of each of `pairs`."""
        parts = self._get_score_parts(request, request.rules.depth)
        is_long_term = gather_entries(parts.long_term - parts.session, *pairs) > 0
        providers = [
            partial(request.members[self.member].reasons, request),
            partial(self.long_term.reasons, request),
        ]
        return dispatch_reasons(pairs, is_long_term.astype(np.int8), providers)

    def _get_score_parts(self, request: Request, k: int) -> _ScoreParts:
        cache_key = (self, request.rules.eligibility_key, request.rules.length, k)
        return request.memoize(cache_key, lambda: self._compute_score_parts(request, k))

    def _compute_score_parts(self, request: Request, k: int) -> _ScoreParts:
        users = request.users
        ranked = request.members[self.member].candidates(request, k)
        best_scores = np.where(ranked.items[:, :1] == NO_ITEM, 1, ranked.scores[:, :1])
        session_scores = _scatter_scores(ranked.items, ranked.scores / best_scores, users.n_items)

        has_stored_events = np.bincount(users.get_event_rows(), ~users.is_appended, len(users)) > 0
        is_short = np.diff(session_scores.indptr) < min(k, request.rules.length)
        uses_long_term = has_stored_events | is_short
        if not uses_long_term.any():
            return _ScoreParts(session_scores, to_canonical_csr(session_scores.shape))
        items = np.where(uses_long_term[:, None], self.long_term.rank(request, k).items, NO_ITEM)
        gains = _LONG_TERM_WEIGHT / (1 + np.arange(k) / _LONG_TERM_RANK_OFFSET)
        gains = np.broadcast_to(gains, items.shape)
        return _ScoreParts(session_scores, _scatter_scores(items, gains, users.n_items))


def find_session_members(members: Mapping[str, Member]) -> list[str]:
    """Return the names of the `members` with the role "session", in training order."""
    return [name for name, member in members.items() if member.role == "session"]


def _scatter_scores(items: np.ndarray, scores: np.ndarray, item_count: int) -> sparse.csr_array:
    """Convert padded lists and their scores to a matrix of shape (rows, `item_count`)."""
    entries = (scores[items != NO_ITEM], tuple(Pairs.from_lists(items)))
    return to_canonical_csr(sparse.csr_array(entries, (len(items), item_count)))
