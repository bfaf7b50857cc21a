"""The `recent` shelf: the items in a user's history, newest first.

With `events = ["cart"]` it lists abandoned carts, since a later event of a stronger type, such as a
purchase, removes an item.
"""

from typing import Self, override

import numpy as np
from scipy import sparse

from nightrec.recmodels.data import Fold, UserBatch
from nightrec.recmodels.data.ground_truth import GroundTruth
from nightrec.recmodels.kernels import Pairs, RankedLists, gather_entries, to_canonical_csr
from nightrec.recmodels.members import Request
from nightrec.recmodels.ranking.list_generation import ListGenerator
from nightrec.recmodels.rules.history_reasons import describe_pair_events, is_purchase_type
from nightrec.recmodels.rules.reasons import Reasons
from nightrec.recmodels.shelves.base import ScoreListGenerator, Shelf
from nightrec.recmodels.shelves.context import EvaluationCases, ShelfContext
from nightrec.recmodels.shelves.event_types import match_event_types, select_event_types
from nightrec.schemas.config import EventsConfig

DEFAULT_MAX_AGE_DAYS = 30.0


class RecentShelf(Shelf, ListGenerator):
    """Lists each user's own items, with the score `1 / (1 + days since the last event)`.

    Attributes:
        event_types: The types of the events that add an item, or None for all types.
        removing_types: The types of the events that remove an item that was added no later.
        max_age_days: The age of an item's last event at which the item expires.
    """

    event_types: list[str] | None
    removing_types: list[str]
    max_age_days: float

    kind = "recent"
    baseline = "the same items, in the order of their ids"
    is_predictive = False

    @classmethod
    @override
    def fit(cls, context: ShelfContext) -> Self:
        event_types = context.settings.event_types
        removing_types = _find_removing_types(
            context.policy.setup.events, context.fold.users.event_type_names, event_types
        )
        max_age_days = context.settings.max_age_days or DEFAULT_MAX_AGE_DAYS
        return cls(event_types, removing_types, max_age_days)

    @override
    def rank(self, request: Request, k: int) -> RankedLists:
        return request.top(request.memoize(self, lambda: self._compute_scores(request.fold)), k)

    @override
    def reasons(self, request: Request, pairs: Pairs) -> Reasons:
        # Verification would name the strongest event, such as a purchase before the last cart.
        fold = select_event_types(request.fold, self.event_types)
        indices, texts = describe_pair_events(fold, pairs, request.rules.timezone)
        reasons = Reasons.from_text(None, len(pairs.rows))
        reasons.text[indices] = texts
        reasons.because[indices, 0] = pairs.items[indices]
        return reasons

    @override
    def build_evaluation_cases(self, context: ShelfContext, end: float) -> EvaluationCases:
        """Return the users with a later event, of the shelf's types or stronger, on their items."""
        if self.event_types:
            context = context.with_event_types(self.event_types + self.removing_types)
        users, truth = context.build_user_cases(end)
        is_listed = self._compute_scores(context.fold.take(users.rows)) > 0
        relevant = to_canonical_csr(truth.items[:, : users.n_items] * is_listed)
        rows = np.flatnonzero(np.diff(relevant.indptr))
        return EvaluationCases(users.take(rows), GroundTruth(relevant[rows], truth.k))

    @override
    def build_baselines(self, context: ShelfContext) -> list[ListGenerator]:
        def compute_equal_scores(request: Request) -> sparse.csr_array:
            return to_canonical_csr(self._compute_scores(request.fold) > 0)

        return [ScoreListGenerator(compute_equal_scores)]

    def _compute_scores(self, fold: Fold) -> sparse.csr_array:
        """Return scores of shape (rows, items), with an entry for each item to list."""
        users = select_event_types(fold, self.event_types).users
        pairs, added_times = _find_last_times(users, users.strength > 0)
        _, removed_times = _find_last_times(users, match_event_types(users, self.removing_types))
        ages = users.cutoff_day - added_times
        is_listed = (added_times > removed_times) & (ages <= self.max_age_days)
        is_listed &= gather_entries(users.liked, *pairs) > 0  # Not disliked or returned since.
        scores = (1 / (1 + ages[is_listed]), pairs.take(is_listed))
        return to_canonical_csr(sparse.coo_array(scores, users.liked.shape))


def _find_last_times(users: UserBatch, is_selected: np.ndarray) -> tuple[Pairs, np.ndarray]:
    """Return every row-item pair of `users`, and its last `is_selected` time or minus infinity."""
    rows = users.get_event_rows()
    is_start = (np.diff(rows, prepend=-1) != 0) | (np.diff(users.item, prepend=-1) != 0)
    starts = np.flatnonzero(is_start)
    times = np.maximum.reduceat(np.where(is_selected, users.time, -np.inf), starts)
    return Pairs(rows[starts], users.item[starts]), times


def _find_removing_types(
    config: EventsConfig, log_types: list[str], event_types: list[str] | None
) -> list[str]:
    """Return the `log_types` that are stronger than all of `event_types`.

    Types are ordered by weight, then by whether `events.seen` names them, and then by whether their
    name denotes a purchase. A seen type or a purchase that has no weight is also stronger.
    """
    if event_types is None:
        return []
    weights = {name.lower(): weight for name, weight in config.weights.items()}
    seen_types = {name.lower() for name in config.seen or ()}
    max_weight = max(weights.get(name, 0) for name in event_types)

    def get_sort_key(name: str) -> tuple[float, bool, bool]:
        return weights.get(name) or max_weight, name in seen_types, is_purchase_type(name)

    max_key = max(map(get_sort_key, event_types))
    return [name for name in log_types if get_sort_key(name) > max_key]
