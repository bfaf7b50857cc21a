"""SLIM blended with the trend: (SLIM score + prior weight x base rate) x lift ** power.

The grid of blends ranges from pure SLIM to nearly pure trending.
"""

import itertools
from functools import cached_property, partial
from typing import Any, NamedTuple, Self, override

import numpy as np
import polars as pl
from scipy import sparse

from nightrec.recmodels.data import HALF_LIVES, Fold
from nightrec.recmodels.data.ground_truth import GroundTruth
from nightrec.recmodels.kernels import (
    NO_ITEM,
    RankedLists,
    gather_entries,
    gather_list_values,
    kernel,
    replace_values,
    select_top_candidates,
    union_rows,
)
from nightrec.recmodels.members import Context, Feature, GeneratorMember, Pairs, Request
from nightrec.recmodels.members.grid_search import select_best_option
from nightrec.recmodels.members.slim import SlimMember
from nightrec.recmodels.rules.reasons import (
    POPULAR_LATELY,
    ReasonProvider,
    Reasons,
    dispatch_reasons,
)
from nightrec.schemas import Section


class BlendSettings(NamedTuple):
    """One blend of SLIM and the trend.

    Attributes:
        history_half_life: The half-life of a user's history in days, or None for no decay.
        prior_weight: The weight of an item's base rate, which is its fraction of all users.
        trend_half_life_index: The index in `HALF_LIVES` of the half-life of the lift.
        lift_power: The exponent of the lift.
    """

    history_half_life: float | None = 180.0
    prior_weight: float = 0.3
    trend_half_life_index: int = 2
    lift_power: float = 1.0

    def to_manifest_settings(self) -> dict[str, Any]:
        """Return the blend settings as a dict with the manifest's keys."""
        return {
            "memory": self.history_half_life,
            "prior": self.prior_weight,
            "horizon": self.trend_half_life_index,
            "power": self.lift_power,
        }


_HISTORY_HALF_LIVES = (None, 180.0, 45.0)
_PRIOR_WEIGHTS = (0.0, 0.3, 2.0, 20.0)
# Pairs of a trend half-life's index and a power. The first pair leaves the scores unchanged.
_BOOSTS = [(2, 0.0), *itertools.product(range(len(HALF_LIVES) - 1), (0.5, 0.75, 1.0))]
BLEND_GRID = [
    BlendSettings(half_life, prior_weight, *boost)
    for half_life, prior_weight, boost in itertools.product(
        _HISTORY_HALF_LIVES, _PRIOR_WEIGHTS, _BOOSTS
    )
]
# The grid is evaluated on the union of these blends' lists, which contains nearly every item that
# any blend would list.
_POOL_BLENDS = (
    BlendSettings(None, 0, 2, 0),
    BlendSettings(),
    BlendSettings(45, 2, 0, 1),
    BlendSettings(None, 20, 4, 0.75),
)
_POOL_DEPTH_FACTOR = 4  # Each of those lists is this many times as long as an evaluated list.
_NDCG_SUMS = "ndcg_sums"


class SlimTrendMember(GeneratorMember):
    """Scores items by the blend that had the best NDCG in the windows before the cutoff.

    Attributes:
        blend_settings: The selected blend, as `BlendSettings.to_manifest_settings` returns it.
        memory_days: The half-life of a history at the fold's time scale, or None for no decay.
        prior: The term that is added to each item's SLIM score.
        boost: The factor that then multiplies each item's score.
    """

    blend_settings: dict[str, Any]
    memory_days: float | None
    prior: np.ndarray
    boost: np.ndarray

    name = "slim_trend"
    about = "Items that go with the user's history, weighed by what is rising."
    version = 2
    renamed_fields = {2: {"mix": "blend_settings"}}
    needs = (SlimMember.name,)
    quota = 50
    automatic = True

    @staticmethod
    @override
    def observe(request: Request, truth: GroundTruth) -> pl.DataFrame:
        """Return a one-row frame with an array of the NDCG sum of each blend in `BLEND_GRID`."""
        fold = request.fold
        slim = request.member(SlimMember)
        pool_depth = _POOL_DEPTH_FACTOR * truth.k
        pool = union_rows(
            [
                SlimTrendMember.from_blend(fold, blend).candidates(request, pool_depth).items
                for blend in _POOL_BLENDS
            ]
        )
        slim_scores = []
        for half_life in _HISTORY_HALF_LIVES:
            scores = slim.score_with_decay(request, fold.scale_half_life(half_life))
            slim_scores.append(gather_list_values(scores, pool))
        lifts = [fold.trends.compute_lift(days)[pool] for days in fold.trends.half_lives]
        boosts = np.stack([lifts[index] ** np.float32(power) for index, power in _BOOSTS])
        boosts[:, pool == NO_ITEM] = 0
        base_rates = _compute_base_rates(fold)[pool]
        priors = np.multiply.outer(np.array(_PRIOR_WEIGHTS, np.float32), base_rates)
        gains = gather_list_values(truth.items, pool) / truth.compute_ideal_dcg()[:, None]
        ndcg_sums = _sum_ndcg_over_grid(np.stack(slim_scores), priors, boosts, gains, truth.k)
        return pl.DataFrame({_NDCG_SUMS: ndcg_sums.reshape(1, -1)})

    @classmethod
    @override
    def fit(cls, fold: Fold, settings: Section, context: Context) -> Self:
        windows = (window[_NDCG_SUMS] for window in context.evidence)
        index = select_best_option(windows, len(BLEND_GRID), BLEND_GRID.index(BlendSettings()))
        return cls.from_blend(fold, BLEND_GRID[index])

    @classmethod
    def from_blend(cls, fold: Fold, blend: BlendSettings) -> Self:
        """Build the member for the settings `blend`, from the trends of `fold`."""
        lifts = fold.trends.compute_lift(fold.trends.half_lives[blend.trend_half_life_index])
        return cls(
            blend_settings=blend.to_manifest_settings(),
            memory_days=fold.scale_half_life(blend.history_half_life),
            prior=blend.prior_weight * _compute_base_rates(fold),
            boost=lifts ** np.float32(blend.lift_power),
        )

    @override
    def candidates(self, request: Request, k: int) -> RankedLists:
        """Merge the top `k` items that have a SLIM score with the top `k` items by prior."""
        slim_scores = self._get_slim_scores(request)
        blended = _blend_scores(slim_scores.data, slim_scores.indices, self.prior, self.boost)
        by_slim = request.top(replace_values(slim_scores, blended), k)
        by_prior = request.select_from_shared_ranking(self._prior_ranking, k)
        items = np.hstack([by_slim.items, by_prior.items])
        scores = np.hstack([by_slim.scores, by_prior.scores])
        return select_top_candidates(_remove_duplicates(items, scores, len(self.boost)), scores, k)

    @override
    def pair_scores(self, request: Request, pairs: Pairs) -> np.ndarray:
        slim_scores = gather_entries(self._get_slim_scores(request), *pairs)
        return _blend_scores(slim_scores, pairs.items, self.prior, self.boost)

    @override
    def features(self, request: Request, pairs: Pairs) -> list[Feature]:
        log_score, relative_score = super().features(request, pairs)
        return [log_score._replace(is_prior=True), relative_score]

    @override
    def reasons(self, request: Request, pairs: Pairs) -> Reasons:
        """Cite the history if the SLIM score exceeds the prior, and otherwise the trend."""
        slim_scores = gather_entries(self._get_slim_scores(request), *pairs)
        is_from_history = slim_scores > self.prior[pairs.items]
        providers: list[ReasonProvider] = [
            lambda selected: Reasons.from_text(POPULAR_LATELY, len(selected.rows)),
            partial(request.member(SlimMember).reasons, request, half_life=self.memory_days),
        ]
        return dispatch_reasons(pairs, is_from_history, providers)

    @override
    def get_fitted_settings(self) -> dict[str, Any]:
        return self.blend_settings

    def _get_slim_scores(self, request: Request) -> sparse.csr_array:
        return request.member(SlimMember).score_with_decay(request, self.memory_days)

    @cached_property
    def _prior_ranking(self) -> RankedLists:
        return RankedLists.from_shared_scores(self.prior * self.boost)


def _compute_base_rates(fold: Fold) -> np.ndarray:
    return (fold.trends.users / max(fold.n_users, 1)).astype(np.float32)


@kernel
def _blend_scores(
    scores: np.ndarray, items: np.ndarray, prior: np.ndarray, boost: np.ndarray
) -> np.ndarray:
    blended = np.empty_like(scores)
    for index, item in enumerate(items):
        # An unsigned index avoids numba's check for a negative index.
        blended[index] = (scores[index] + prior[np.uint32(item)]) * boost[np.uint32(item)]
    return blended


@kernel
def _remove_duplicates(items: np.ndarray, scores: np.ndarray, item_count: int) -> np.ndarray:
    """Replace row-wise duplicates in `items`, and items with no positive score, by `NO_ITEM`.

    `items` is modified in place and returned.
    """
    last_rows = np.full(item_count + 1, -1, np.int32)  # The extra element is for NO_ITEM.
    for row, column in np.ndindex(items.shape):
        item = items[row, column]
        if last_rows[item] == row or not scores[row, column] > 0:
            items[row, column] = NO_ITEM
        last_rows[item] = row
    return items


@kernel
def _sum_ndcg_over_grid(
    scores: np.ndarray, priors: np.ndarray, boosts: np.ndarray, gains: np.ndarray, k: int
) -> np.ndarray:
    """Sum NDCG@k over the users, for every combination of scores, priors and boosts.

    A hit's rank is the number of items that score at least as much, so nothing is sorted.

    Args:
        scores: History half-lives x users x pool items.
        priors: Prior weights x users x pool items.
        boosts: Boosts x users x pool items.
        gains: Users x pool items of relevance, divided by the user's ideal DCG.
        k: The length of a list.

    Returns:
        History half-lives x prior weights x boosts.
    """
    ndcg_sums = np.zeros((len(scores), len(priors), len(boosts)))
    blended = np.empty(gains.shape[1], np.float32)
    for user in range(len(gains)):
        hits = np.flatnonzero(gains[user])
        if not len(hits):
            continue
        for half_life, prior, boost in np.ndindex(ndcg_sums.shape):
            for column in range(len(blended)):
                base_score = scores[half_life, user, column] + priors[prior, user, column]
                blended[column] = base_score * boosts[boost, user, column]
            for hit in hits:
                hit_score = blended[hit]
                rank = 0
                for column in range(len(blended)):
                    rank += blended[column] >= hit_score
                if rank <= k and hit_score > 0:
                    ndcg_sums[half_life, prior, boost] += gains[user, hit] / np.log2(rank + 1)
    return ndcg_sums
