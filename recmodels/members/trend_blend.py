"""The base class of simple baselines that blend a sparse personal score with the trend.

An item's score is: personal score x lift ** power + trend weight x share of the trend.
"""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, Self, override

import numpy as np
import polars as pl
from scipy import sparse

from nightrec.recmodels.data import Fold
from nightrec.recmodels.data.ground_truth import GroundTruth
from nightrec.recmodels.kernels import (
    RankedLists,
    gather_entries,
    gather_list_values,
    replace_values,
    select_top_candidates,
    union_rows,
)
from nightrec.recmodels.members import Context, GeneratorMember, Pairs, Request
from nightrec.recmodels.members.grid_search import select_best_option, sum_ndcg_by_option
from nightrec.recmodels.members.trending import TrendingMember
from nightrec.schemas import Section

_POOL_DEPTH_FACTOR = 3  # The lists of the evaluation pool are this many times `evaluation.k` long.


class Blend(NamedTuple):
    """One option of a member's grid. Durations are in days at a time scale of 1.

    Attributes:
        half_life: The half-life of the user's history.
        trend_weight: The factor of the item's share of the `trending` member's scores.
        lift_half_life: The half-life of the recent popularity in the item's lift.
        lift_power: The exponent of the lift. With 0, the personal score is unchanged.
    """

    half_life: float
    trend_weight: float
    lift_half_life: float = 7.0
    lift_power: float = 0.0


class TrendBlendMember(GeneratorMember):
    """Ranks by the blend in `grid` that had the best NDCG in the windows before the cutoff.

    Implement `compute_personal_scores` and a reason. The trend breaks ties and fills the lists.

    Attributes:
        blend_settings: The fields of the selected `Blend`.
        trend_total: The sum of the `trending` member's scores.
        grid: The blends to select from. The first is used if no window has evidence.
    """

    blend_settings: dict[str, float]
    trend_total: float

    grid: ClassVar[Sequence[Blend]]
    needs: ClassVar[tuple[str, ...]] = (TrendingMember.name,)
    automatic = True
    simple = True

    @classmethod
    @abstractmethod
    def compute_personal_scores(cls, request: Request, half_life: float | None) -> sparse.csr_array:
        """Return users x items scores, from histories decayed at `half_life` days unless None."""

    @classmethod
    @override
    def observe(cls, request: Request, truth: GroundTruth) -> pl.DataFrame:
        """Return the NDCG against `truth`, summed over users, for each blend in `grid`.

        The blends rank one pool of items: the trending list, and for each half-life the lists of
        the lowest and the highest lift power. It has nearly every item that any blend would list.
        """
        trending = request.member(TrendingMember)
        options = [cls._from_blend(blend, trending) for blend in cls.grid]
        depth = _POOL_DEPTH_FACTOR * truth.k
        pool_lists = [trending.candidates(request, depth).items]
        for half_life in dict.fromkeys(blend.half_life for blend in cls.grid):
            variants = [option for option in options if option.blend.half_life == half_life]
            variants.sort(key=lambda option: option.blend.lift_power)
            for option in (variants[0], variants[-1]):
                pool_lists.append(option._rank_personal_items(request, depth).items)
        pool = union_rows(pool_lists)
        return sum_ndcg_by_option(
            (option._rank_pool(request, pool, truth.k) for option in options), truth
        )

    @classmethod
    @override
    def fit(cls, fold: Fold, settings: Section, context: Context) -> Self:
        trending = context.upstream[TrendingMember.name]
        assert isinstance(trending, TrendingMember)
        index = select_best_option(context.evidence, len(cls.grid), default_index=0)
        return cls._from_blend(cls.grid[index], trending)

    @property
    def blend(self) -> Blend:
        """The selected blend."""
        return Blend(**self.blend_settings)

    def get_personal_scores(self, request: Request) -> sparse.csr_array:
        """Return `compute_personal_scores` at the selected half-life, from the request's cache."""
        half_life = request.fold.scale_half_life(self.blend.half_life)
        return request.memoize(
            (self.name, half_life), lambda: self.compute_personal_scores(request, half_life)
        )

    @override
    def candidates(self, request: Request, k: int) -> RankedLists:
        """Merge the top `k` items that have a personal score with the top `k` trending items."""
        personal_lists = self._rank_personal_items(request, k)
        trending_lists = request.member(TrendingMember).candidates(request, k)
        return self._rank_pool(request, union_rows([personal_lists.items, trending_lists.items]), k)

    @override
    def pair_scores(self, request: Request, pairs: Pairs) -> np.ndarray:
        personal_scores = gather_entries(self.get_personal_scores(request), *pairs)
        return self._blend_scores(request, personal_scores, pairs.items)

    @override
    def get_fitted_settings(self) -> dict[str, Any]:
        return self.blend_settings

    @classmethod
    def _from_blend(cls, blend: Blend, trending: TrendingMember) -> Self:
        return cls(blend._asdict(), float(trending.scores.sum()))

    def _rank_personal_items(self, request: Request, k: int) -> RankedLists:
        scores = self.get_personal_scores(request)
        blended = self._blend_scores(request, scores.data, scores.indices)
        return request.top(replace_values(scores, blended), k)

    def _rank_pool(self, request: Request, pool: np.ndarray, k: int) -> RankedLists:
        """Return the best `k` items in each row of `pool`, which is padded with `NO_ITEM`."""
        personal_scores = gather_list_values(self.get_personal_scores(request), pool)
        return select_top_candidates(pool, self._blend_scores(request, personal_scores, pool), k)

    def _blend_scores(self, request: Request, scores: np.ndarray, items: np.ndarray) -> np.ndarray:
        """Blend the personal `scores` with the trend of `items`, which has the same shape."""
        blend = self.blend
        fold = request.fold
        if blend.lift_power:
            lifts = fold.trends.compute_lift(blend.lift_half_life * fold.time_scale)
            scores = scores * lifts.take(items) ** np.float32(blend.lift_power)
        trend_scores = request.member(TrendingMember).scores.take(items)
        return scores + trend_scores * np.float32(blend.trend_weight / self.trend_total)
