"""The base classes of the member roles. The rankers' base class is in the module `ranker`."""

from abc import abstractmethod

import numpy as np

from nightrec.recmodels.data import UserBatch
from nightrec.recmodels.kernels import Pairs, RankedLists
from nightrec.recmodels.members.base import Member, Request
from nightrec.recmodels.members.values import Feature


class BaselineMember(Member):
    """A member whose lists are only evaluated, on the test window.

    Implement `fit`, and `score` or `candidates`.
    """

    role = "baseline"


class GeneratorMember(Member):
    """A candidate generator that also computes ranker features and can be the published model.

    Implement `fit`, and either `score`, or `candidates` and `pair_scores`.
    """

    role = "generator"


class FeatureMember(Member):
    """A member that proposes no candidates, and only computes ranker features.

    Implement `fit` and `features`.
    """

    role = "features"

    @abstractmethod
    def features(self, request: Request, pairs: Pairs) -> list[Feature]:
        """Compute the ranker features of each user-item pair in `pairs`."""


class ColdStartMember(Member):
    """A member that ranks only items with no interactions, fitted at the last cutoff only.

    The rankers have no training examples of such items, so these are inserted into the published
    model's lists afterwards. The first cold-start member in training order supplies them.

    Attributes:
        cold_start_items: The sorted indices of the items that the member ranks.
    """

    cold_start_items: np.ndarray

    role = "cold_start"

    @abstractmethod
    def candidates(self, request: Request, k: int) -> RankedLists:
        """Return each user's best `k` cold-start items that the rules allow."""

    @abstractmethod
    def compute_threshold(self, request: Request) -> np.ndarray | float:
        """Return the score that a cold-start item must exceed to displace another item.

        Args:
            request: The users, under rules that exclude the cold-start items.

        Returns:
            Users x 1 scores, or one score for all users.
        """


class SessionMember(Member):
    """A member that ranks the items for a query with a `history`, and for no published list.

    It is fitted at the validation, test and final cutoffs. A release includes it unless the
    published model predicts the validation window's sessions better. If it implements `carried`,
    each fit receives the previous one as `context.start`.

    Implement `fit`, and `score` or `candidates`, on the result of `get_prefixes`. Scores must be
    positive.
    """

    role = "session"

    @staticmethod
    def get_prefixes(users: UserBatch) -> tuple[np.ndarray, np.ndarray]:
        """Return the CSR `indptr` and item indices of each row's `history`, oldest first.

        A repeated item occurs once, at its last position. Stored events are not included.
        """
        events = np.flatnonzero(users.is_appended)
        rows = users.get_event_rows()[events]
        items = users.item[events]
        is_last_of_pair = (np.diff(rows, append=-1) != 0) | (np.diff(items, append=-1) != 0)
        rows = rows[is_last_of_pair]
        order = np.lexsort((users.time[events[is_last_of_pair]], rows))
        return np.searchsorted(rows, np.arange(len(users) + 1)), items[is_last_of_pair][order]
