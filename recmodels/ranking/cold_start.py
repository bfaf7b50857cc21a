"""Insertion of cold-start items, for which no ranker has training examples, into lists."""

from collections.abc import Callable
from functools import partial

import numpy as np

from nightrec.recmodels.kernels import NO_ITEM, Pairs, RankedLists
from nightrec.recmodels.members import ColdStartMember, Request
from nightrec.recmodels.rules.reasons import Reasons, dispatch_reasons

# Their scores are uncertain, so cold-start items displace others only at ranks 11, 21 and so on.
_SLOT_INTERVAL = 10


def insert_cold_start_items(
    request: Request, rank_items: Callable[[Request, int], RankedLists], k: int
) -> RankedLists:
    """Rank the warm items, which have interactions, and insert cold-start items among them.

    A cold-start item fills one slot in every `_SLOT_INTERVAL` if its score exceeds the member's
    threshold. It also fills any empty slot if the rules allow fewer than `k` warm items.

    Args:
        request: The users, rules and members.
        rank_items: Ranks the items that a request allows, to a given length.
        k: The length of each list.
    """
    split = _separate_cold_start_items(request)
    if split is None:
        return rank_items(request, k)
    member, warm_request = split
    warm = rank_items(warm_request, k)
    cold = member.candidates(request, k)

    # The two lists are merged by a sort key, which for a warm item is its index.
    indices = np.arange(k)
    excluded = request.rules.get_excluded_items(request.users)
    warm_counts = warm_request.rules.build_mask(request.users).count_allowed(excluded)
    fills_empty_slot = indices < k - warm_counts[:, None]
    cold_keys = np.where(fills_empty_slot, k + indices, np.inf)
    exceeds_threshold = cold.scores > member.compute_threshold(warm_request)
    takes_periodic_slot = exceeds_threshold & (indices < k // _SLOT_INTERVAL)
    preceding_warm_counts = _SLOT_INTERVAL * (indices + 1) - indices
    cold_keys = np.where(takes_periodic_slot, preceding_warm_counts - 0.5, cold_keys)
    cold.items[np.isinf(cold_keys)] = NO_ITEM
    items = np.hstack([warm.items, cold.items])
    sort_keys = np.hstack([np.broadcast_to(indices, cold_keys.shape), cold_keys])
    sort_keys[items == NO_ITEM] = np.inf
    order = np.argsort(sort_keys, axis=1, kind="stable")[:, :k]

    # To keep the scores sorted, a cold-start item gets the score of the item above it. It keeps
    # its own score only in a list with no warm item.
    cold_scores = np.where(warm.items[:, :1] == NO_ITEM, cold.scores, np.inf)
    scores = np.take_along_axis(np.hstack([warm.scores, cold_scores]), order, axis=1)
    return RankedLists(
        np.take_along_axis(items, order, axis=1), np.minimum.accumulate(scores, axis=1)
    )


def build_cold_start_reasons(
    request: Request, build_warm_reasons: Callable[[Request, Pairs], Reasons], pairs: Pairs
) -> Reasons:
    """Return reasons for `pairs`: from `build_warm_reasons`, or from the cold-start member."""
    split = _separate_cold_start_items(request)
    if split is None:
        return build_warm_reasons(request, pairs)
    member, warm_request = split
    is_warm = warm_request.rules.allowed[pairs.items]
    providers = [partial(member.reasons, request), partial(build_warm_reasons, warm_request)]
    return dispatch_reasons(pairs, is_warm, providers)


def _separate_cold_start_items(request: Request) -> tuple[ColdStartMember, Request] | None:
    """Return the cold-start member, and a copy of `request` that excludes cold-start items.

    Return None if `request` has no cold-start member or allows no cold-start item.
    """
    members = request.members.values()
    member = next((member for member in members if isinstance(member, ColdStartMember)), None)
    if member is None or not request.rules.allowed[member.cold_start_items].any():
        return None
    is_allowed = request.rules.allowed.copy()
    is_allowed[member.cold_start_items] = False
    return member, request.with_rules(allowed=is_allowed)
