"""Explaining why an item is, or is not, on a user's list."""

import copy
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from nightrec.recmodels.data import UserBatch, to_id_series
from nightrec.recmodels.kernels import NO_ITEM
from nightrec.recmodels.members import MemberExplanation, Request
from nightrec.recmodels.members.candidates import generate_candidates
from nightrec.recmodels.members.registry import load_member_classes
from nightrec.recmodels.ranking.list_generation import (
    FALLBACK_MEMBER,
    ListGenerator,
    PublishedModel,
)
from nightrec.recmodels.rules.eligibility import Rules
from nightrec.recmodels.serving.list_builder import ListBuilder
from nightrec.recmodels.serving.query import MAX_LIST_LENGTH, resolve_known_items
from nightrec.recmodels.serving.release import Release
from nightrec.recmodels.serving.stored_lists import ReplayListBuilder
from nightrec.schemas import columns


@dataclass
class Explanation:
    """The result of `Recommender.explain`: the ranking outcome of one item for one user.

    The values that the members report are attributes too, such as `slim_score`, `slim_terms`,
    `preference`, `exposure`, `crossings`, `trend`, `repeats`, `content_score` and
    `predicted_rating`. A value is None or empty if its member is not in the release.

    Attributes:
        user_id: The user's id as text, or None for an anonymous user.
        item_id: The item's id as text.
        title: The item's title, or None for an item with no title.
        stage: `listed`, or the stage that dropped the item: `catalogue` (unknown item), `rules`,
            `seen`, `candidates` (proposed by no generator), `category_cap` or `ranking`.
        reason: A description of the outcome. Includes the published reason if the item is listed.
        rank: The item's rank, counted from 1, or None if it is not listed.
        because: The ids of the user's items that the published reason cites.
        accounts: Each member's part of the explanation, with its values and a sentence.
    """

    user_id: str | None
    item_id: str
    title: str | None
    stage: str
    reason: str
    rank: int | None = None
    because: list[str] = field(default_factory=list)
    accounts: list[MemberExplanation] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        """Return the explanation as one flat dict, as `nightrec explain --json` prints it.

        Returns:
            Every attribute but `accounts`, and the values of every installed member.
        """
        values = {name: value for name, value in vars(self).items() if name != "accounts"}
        for member_class in load_member_classes().values():
            values |= copy.deepcopy(dict(member_class.explains))
        # `copy` and `pickle` call `__getattr__`, and so this method, before the fields are set.
        for member_explanation in vars(self).get("accounts", ()):
            values |= member_explanation.values
        return values

    def __getattr__(self, name: str) -> Any:
        values = self.to_dict()
        if name not in values:
            raise AttributeError(f"An explanation has no attribute {name!r}.")
        return values[name]


class _ItemOutcome(NamedTuple):
    stage: str
    reason: str
    rank: int | None = None
    because: list[str] = []


def explain_item(release: Release, query: UserBatch, item: Any) -> Explanation:
    """Explain the position of the item with id `item` on the main list of the one-row `query`."""
    user_id = query.ids[0]
    item_id = to_id_series([item])[0]
    item_indices = resolve_known_items(release.fold, [item])
    if not len(item_indices):
        reason = "The release does not know this item."
        return Explanation(user_id, item_id, title=None, stage="catalogue", reason=reason)
    item_index = int(item_indices[0])
    builder = release.get_main_builder(query)
    request = builder.build_request(query)
    outcome = _determine_item_outcome(builder, request, item_index)
    member_explanations = [
        member.explain(request, item_index) for member in release.members.values()
    ]
    return Explanation(
        user_id,
        item_id,
        title=release.fold.catalogue.titles[item_index],
        **outcome._asdict(),
        accounts=list(filter(None, member_explanations)),
    )


def _determine_item_outcome(builder: ListBuilder, request: Request, item: int) -> _ItemOutcome:
    """Return the rank and reason of `item`, or the first stage that excluded `item`."""
    lists, table = builder.build_block(request)
    listed_items = lists.items[0]
    position = _find_position(listed_items, item)
    if position is not None:
        row = table.row(position, named=True)
        reason = f"It is number {position + 1} on the list, from {row[columns.SOURCE]}. "
        if row[columns.REASON]:
            reason += f"Reason: {row[columns.REASON]}."
        else:
            reason += "The log supports no reason for it."
        return _ItemOutcome("listed", reason, position + 1, row[columns.BECAUSE])
    model = builder.generator if request.users.liked.nnz else PublishedModel(FALLBACK_MEMBER)
    is_replayed = isinstance(builder, ReplayListBuilder) and not builder.rules.reranking
    return _find_exclusion(request, item) or _explain_low_rank(
        model, request, item, listed_items, is_replayed
    )


def _find_exclusion(request: Request, item: int) -> _ItemOutcome | None:
    """Return the outcome for the rule that excludes `item`, or None if `item` is eligible."""
    rules = request.rules
    users = request.users
    if not rules.citable[item]:
        return _ItemOutcome("rules", "It is unavailable or on the deny list.")
    if not rules.allowed[item] and request.fold.is_discontinued[item]:
        reason = "It has stopped selling. To keep such items, set lists.keep_stopped."
        return _ItemOutcome("rules", reason)
    if not rules.build_mask(users).is_allowed(np.array([0]), np.array([item]))[0]:
        return _ItemOutcome("rules", "It fails lists.where for this user.")
    if item in users.permanently_excluded.indices:
        return _ItemOutcome("seen", "The user has returned it, or has it in the basket.")
    if item in rules.get_excluded_items(users).indices:
        return _ItemOutcome("seen", "The user has seen it, and lists.repeats is off.")
    return None


def _explain_low_rank(
    model: ListGenerator, request: Request, item: int, listed_items: np.ndarray, is_replayed: bool
) -> _ItemOutcome:
    """Return the stage that excluded the eligible `item` from `listed_items`."""
    rules = request.rules
    member = None
    if isinstance(model, PublishedModel) and not model.preference:
        member = request.members[model.member]
    is_ranker = member is not None and member.role == "ranker"
    needs_candidate = is_ranker and request.fold.trends.users[item]
    if needs_candidate and item not in generate_candidates(request).items:
        return _ItemOutcome("candidates", "No member proposed it, so the rankers never scored it.")
    # The order of a blend of two rankings depends on the depth, so it keeps the list's own depth.
    depth = min(len(rules.allowed), MAX_LIST_LENGTH) if member else rules.depth
    position = _find_position(model.rank(request, depth).items[0], item)
    if position is None:
        return _ItemOutcome("ranking", "The model gives it too low a score.")
    rank = position + 1
    if _is_category_full(rules, item, listed_items):
        return _ItemOutcome("category_cap", f"It ranks {rank}, but its category is full.")
    if rank <= rules.length and is_replayed:
        return _ItemOutcome("ranking", f"It ranks {rank}, but a refilter kept the published rows.")
    if rank <= rules.length:
        reason = f"It ranks {rank}, but boost, reserve, rotate or diversity displaces it."
        return _ItemOutcome("rules", reason)
    return _ItemOutcome("ranking", f"It ranks {rank}, and the list holds {rules.length}.")


def _is_category_full(rules: Rules, item: int, listed_items: np.ndarray) -> bool:
    """Return whether a category of `item` has `rules.cap` or more items in `listed_items`."""
    if not rules.cap:
        return False
    category_counts = rules.categories[listed_items[listed_items != NO_ITEM]].sum(axis=0)
    return bool((category_counts[rules.categories[[item]].indices] >= rules.cap).any())


def _find_position(items: np.ndarray, item: int) -> int | None:
    positions = np.flatnonzero(items == item)
    return int(positions[0]) if len(positions) else None
