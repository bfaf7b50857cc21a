"""The item-kNN baseline: cosine neighbours of a user's history, times the trend.

It reads the graph of `item_graph`, which covers the whole catalogue, so a fit only selects a blend.
Scoring a user costs the length of the history times `models.item_graph.neighbours`.
"""

import itertools
from typing import override

from scipy import sparse

from nightrec.recmodels.kernels import product
from nightrec.recmodels.members import Pairs, Reasons, Request
from nightrec.recmodels.members.item_graph import ItemGraphMember, divide_by_row_sums
from nightrec.recmodels.members.trend_blend import Blend, TrendBlendMember
from nightrec.recmodels.members.trending import TrendingMember
from nightrec.recmodels.rules.reasons import GOES_WITH, find_largest_terms

# The first value of each tuple is the default. Half-lives are in days at time scale 1.
_HALF_LIVES = (60.0, 7.0)
_TREND_WEIGHTS = (0.3, 1e-6, 3.0)
_LIFTS = ((7.0, 0.5), (7.0, 0.0), (3.0, 1.0), (7.0, 1.0))  # Pairs of a half-life and a power.


class ItemKnnMember(TrendBlendMember):
    """Scores an item by its mean cosine similarity to the user's history, blended with the trend.

    An item's similarity to itself is 1, so the history is ranked too where it may be listed.
    """

    name = "item_knn"
    about = "The items most similar to the user's history, by shared users, times their trend."
    needs = (TrendingMember.name, ItemGraphMember.name)
    grid = tuple(
        Blend(half_life, trend_weight, *lift)
        for half_life, trend_weight, lift in itertools.product(_HALF_LIVES, _TREND_WEIGHTS, _LIFTS)
    )

    @classmethod
    @override
    def compute_personal_scores(cls, request: Request, half_life: float | None) -> sparse.csr_array:
        histories = divide_by_row_sums(request.users.apply_decay(half_life))
        return product(histories, request.member(ItemGraphMember).graph_with_self_loops)

    @override
    def reasons(self, request: Request, pairs: Pairs) -> Reasons:
        histories = request.users.apply_decay(request.fold.scale_half_life(self.blend.half_life))
        graph = request.member(ItemGraphMember).graph_by_target
        cited_items = find_largest_terms(histories, graph, pairs, request.rules.citable)
        return Reasons.from_cited_items(cited_items, GOES_WITH, request.fold)
