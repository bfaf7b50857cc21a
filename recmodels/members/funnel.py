"""Candidates for a log with a funnel, whose histories are mostly one to three items.

An item's score is a weighted sum of four distributions over the items, multiplied by powers of the
item's conversion lift and trend lift. The distributions are the user's own events, their
neighbours in `item_graph`, the neighbours of those, and the trend within the user's categories.
"""

from typing import Self, override

import numpy as np
from scipy import sparse

from nightrec.recmodels.data import Fold
from nightrec.recmodels.kernels import (
    Pairs,
    gather_entries,
    product,
    replace_values,
    to_canonical_csr,
)
from nightrec.recmodels.kernels.products import compute_row_dot_products
from nightrec.recmodels.members import Context, Feature, GeneratorMember, Reasons, Request
from nightrec.recmodels.members.history import (
    compute_history_shares,
    propose_history_reasons,
    retain_top_shares,
    score_neighbours,
)
from nightrec.recmodels.members.item_graph import ItemGraphMember
from nightrec.recmodels.members.non_personalized import LIFT_HALF_LIFE_DAYS
from nightrec.recmodels.members.trending import TrendingMember
from nightrec.schemas import ModelConfig, Section, TooLittleDataError

_HISTORY_HALF_LIFE_DAYS = 14.0  # At time scale 1.
_HISTORY = "funnel_history"
_NEIGHBOURS = "funnel_neighbours"
_SECOND_NEIGHBOURS = "funnel_second_neighbours"
_CATEGORY_TREND = "funnel_category_trend"
_COMPONENT_WEIGHTS = {
    _HISTORY: 1.0,
    _NEIGHBOURS: 0.2,
    _SECOND_NEIGHBOURS: 0.1,
    _CATEGORY_TREND: 0.03,
}
_CONVERSION_LIFT_POWER = 0.5
_TREND_LIFT_POWER = 0.25
_EXPANDED_NEIGHBOUR_COUNT = 10  # The best neighbours, whose own neighbours are scored.
_ITEMS_PER_CATEGORY = 30


class FunnelMember(GeneratorMember):
    """Proposes a user's own items and the items near them, leaning to those that convert.

    Attributes:
        category_trends: Categories x items: each category's top trending items, summing to 1.
        item_factors: The factor of each item's score, of shape (items,).
    """

    category_trends: sparse.csr_array
    item_factors: np.ndarray

    name = "funnel"
    about = "The user's own items and those near them, by event type and by how well they convert."
    needs = (TrendingMember.name, ItemGraphMember.name)
    quota = 40

    @classmethod
    @override
    def is_applicable(cls, config: ModelConfig) -> bool:
        return config.events.has_funnel

    @classmethod
    @override
    def fit(cls, fold: Fold, settings: Section, context: Context) -> Self:
        if not fold.users.has_several_event_types:
            raise TooLittleDataError
        trending = context.upstream[TrendingMember.name]
        assert isinstance(trending, TrendingMember)
        scores = to_canonical_csr(fold.catalogue.categories.T * trending.scores)
        trends = fold.trends
        factors = trends.compute_lift(LIFT_HALF_LIFE_DAYS * fold.time_scale) ** _TREND_LIFT_POWER
        if trends.conversion_lift is not None:
            factors = factors * trends.conversion_lift**_CONVERSION_LIFT_POWER
        return cls(retain_top_shares(scores, _ITEMS_PER_CATEGORY), factors.astype(np.float32))

    @override
    def score(self, request: Request) -> sparse.csr_array:
        components = self._get_components(request)
        scores = to_canonical_csr(
            sum(_COMPONENT_WEIGHTS[name] * matrix for name, matrix in components.items())
        )
        return replace_values(scores, scores.data * self.item_factors[scores.indices])

    @override
    def features(self, request: Request, pairs: Pairs) -> list[Feature]:
        log_score, relative_score = super().features(request, pairs)
        features = [log_score._replace(is_prior=True), relative_score]
        components = self._get_components(request)
        for name, matrix in components.items():
            features.append(Feature.from_scores(name, gather_entries(matrix, *pairs)))
        if self.category_trends.nnz:
            categories = request.fold.catalogue.categories
            user_categories = product(components[_HISTORY], categories)
            shares = compute_row_dot_products(user_categories, categories, *pairs)
            features.append(Feature("funnel_category_share", shares, is_monotonic=True))
        return features

    @override
    def reasons(self, request: Request, pairs: Pairs) -> Reasons:
        return propose_history_reasons(request, pairs)

    def _get_components(self, request: Request) -> dict[str, sparse.csr_array]:
        return request.memoize((self, "components"), lambda: self._compute_components(request))

    def _compute_components(self, request: Request) -> dict[str, sparse.csr_array]:
        """Return each distribution as users x items, by its name in `_COMPONENT_WEIGHTS`."""
        fold = request.fold
        history_shares = compute_history_shares(
            fold.users, fold.scale_half_life(_HISTORY_HALF_LIFE_DAYS)
        )
        neighbours = score_neighbours(request, history_shares)
        best_neighbours = retain_top_shares(neighbours, _EXPANDED_NEIGHBOUR_COUNT)
        components = {
            _HISTORY: history_shares,
            _NEIGHBOURS: neighbours,
            _SECOND_NEIGHBOURS: score_neighbours(request, best_neighbours),
        }
        if self.category_trends.nnz:
            user_categories = product(history_shares, fold.catalogue.categories)
            components[_CATEGORY_TREND] = product(user_categories, self.category_trends)
        return components
