"""Blending a model's ranking by click probability with the dual GCN's ranking by preference."""

from functools import partial

import numpy as np
from scipy import sparse

from nightrec.recmodels.kernels import NO_ITEM, Pairs, RankedLists
from nightrec.recmodels.kernels.top_k import select_top_k
from nightrec.recmodels.members import Member, Request
from nightrec.recmodels.members.dual_gcn import DualGCNMember
from nightrec.recmodels.rules.reasons import Reasons, dispatch_reasons

BLEND_NAME = "preference_blend"
REQUIRED_MEMBER = DualGCNMember.name
_RANK_OFFSET = 10  # The constant of reciprocal rank fusion. Larger values flatten weights.


def blend_with_preference(
    request: Request, click_lists: RankedLists, preference_weight: float
) -> RankedLists:
    """Combine `click_lists` with the dual GCN's preference ranking by reciprocal rank fusion.

    Ranks are fused because the two models' scores have different scales.

    Args:
        request: The users, rules and members.
        click_lists: The click model's lists. The result has the same shape.
        preference_weight: The weight of the preference ranking, from 0 to 1.
    """
    k = click_lists.items.shape[1]
    preferences = request.member(DualGCNMember).compute_preference(request)
    items = np.hstack([click_lists.items, request.top(preferences, k).items])
    reciprocal_ranks = 1 / (_RANK_OFFSET + np.arange(k))
    weights = np.outer([1 - preference_weight, preference_weight], reciprocal_ranks).ravel()
    rows, columns = np.nonzero((items != NO_ITEM) & (weights > 0))
    # The constructor sums the two entries of an item that is in both lists.
    fused = sparse.csr_array((weights[columns], (rows, items[rows, columns])), preferences.shape)
    return select_top_k(fused, k, floor=0)


def build_blend_reasons(
    request: Request, click_member: Member, preference_weight: float, pairs: Pairs
) -> Reasons:
    """Return reasons for `pairs`: from `click_member` for its top items, else the dual GCN."""
    click_items = click_member.candidates(request, request.rules.length).items
    is_click_item = (click_items[pairs.rows] == pairs.items[:, None]).any(axis=1)
    is_click_item &= preference_weight < 1
    providers = [
        partial(request.member(DualGCNMember).reasons, request),
        partial(click_member.reasons, request),
    ]
    return dispatch_reasons(pairs, is_click_item, providers)
