"""The popularity baselines: all-time popularity, and popularity with time decay."""

import itertools
from typing import Any, Self, override

import numpy as np
import polars as pl

from nightrec.recmodels.data import HALF_LIVES, Fold
from nightrec.recmodels.data.ground_truth import GroundTruth
from nightrec.recmodels.members import (
    BaselineMember,
    Context,
    Feature,
    GeneratorMember,
    MemberExplanation,
    Pairs,
    Request,
)
from nightrec.recmodels.members.grid_search import select_best_option, sum_ndcg_by_option
from nightrec.recmodels.members.non_personalized import (
    LIFT_HALF_LIFE_DAYS,
    NonPersonalizedMember,
    compute_popularity_tie_break,
)
from nightrec.recmodels.members.values import format_period
from nightrec.schemas import Section

_DEFAULT_HALF_LIFE_INDEX = HALF_LIVES.index(3.0)
_LOG_SHARE_OFFSET = 1e-6  # Keeps the logarithm of a zero fraction finite.


class PopularityMember(NonPersonalizedMember, BaselineMember):
    """Ranks items by their number of users over the whole log."""

    name = "popularity"
    about = "The same list for everyone: what has been used most ever."
    automatic = True
    simple = True

    @classmethod
    @override
    def fit(cls, fold: Fold, settings: Section, context: Context) -> Self:
        return cls(fold.trends.users.astype(np.float32))


class TrendingMember(NonPersonalizedMember, GeneratorMember):
    """Ranks items by their time-decayed number of users, and supplies the fallback list.

    With `events.target`, that number is multiplied by the item's `Trends.conversion_lift`.

    Attributes:
        half_life_index: The index in `HALF_LIVES` that had the best NDCG in earlier windows.
        half_life_days: The selected half-life at the fold's time scale. None with no timestamps.
    """

    half_life_index: int
    half_life_days: float | None

    name = "trending"
    about = "The same list for everyone: what has been used most lately."
    version = 2
    renamed_fields = {2: {"horizon": "half_life_index"}}
    quota = 25
    automatic = True
    essential = True
    simple = True
    explains = {"trend": {}}

    @staticmethod
    @override
    def observe(request: Request, truth: GroundTruth) -> pl.DataFrame:
        """Return the NDCG against `truth`, summed over users, for each of `HALF_LIVES`."""
        option_lists = []
        for index in range(len(HALF_LIVES)):
            ranking = TrendingMember.from_half_life_index(request.fold, index).shared_ranking
            option_lists.append(request.rules.select_from_shared_ranking(request.users, ranking))
        return sum_ndcg_by_option(option_lists, truth)

    @classmethod
    @override
    def fit(cls, fold: Fold, settings: Section, context: Context) -> Self:
        index = select_best_option(context.evidence, len(HALF_LIVES), _DEFAULT_HALF_LIFE_INDEX)
        return cls.from_half_life_index(fold, index)

    @classmethod
    def from_half_life_index(cls, fold: Fold, index: int) -> Self:
        """Build the member for the half-life `HALF_LIVES[index]`."""
        scores = fold.trends.recent[index]
        if fold.trends.conversion_lift is not None:
            scores = scores * fold.trends.conversion_lift
        scores = scores + compute_popularity_tie_break(fold)
        return cls(scores.astype(np.float32), index, fold.scale_half_life(HALF_LIVES[index]))

    @override
    def features(self, request: Request, pairs: Pairs) -> list[Feature]:
        """Return features of `pairs`: log popularity by half-life, differences and log lift."""
        trends = request.fold.trends
        log_shares = {
            format_period(half_life): np.log(
                shares[pairs.items] + _LOG_SHARE_OFFSET, dtype=np.float32
            )
            for half_life, shares in zip(HALF_LIVES, trends.shares, strict=True)
        }
        features = [
            Feature(f"popularity_{period}", values, is_monotonic=True)
            for period, values in log_shares.items()
        ]
        features[-1] = features[-1]._replace(is_prior=True)
        for short_period, long_period in itertools.pairwise(log_shares):
            growth = log_shares[short_period] - log_shares[long_period]
            features.append(Feature(f"growth_{short_period}_over_{long_period}", growth))
        lifts = trends.compute_lift(LIFT_HALF_LIFE_DAYS * request.fold.time_scale)
        features.append(Feature("trend_lift", np.log(lifts[pairs.items])))
        return features

    @override
    def explain(self, request: Request, item: int) -> MemberExplanation:
        trends = request.fold.trends
        half_life_days = LIFT_HALF_LIFE_DAYS * request.fold.time_scale
        trend = {
            "recent_events": float(trends.get_decayed_counts(half_life_days)[item]),
            "half_life_days": half_life_days,
            "events": float(trends.events[item]),
            "lift": float(trends.compute_lift(half_life_days)[item]),
        }
        sentence = (
            "Trend: {lift:.1f} times its usual share, from {recent_events:.1f} recent users "
            "(half-life {half_life_days:.3g} days) and {events:,.0f} in all."
        )
        return MemberExplanation({"trend": trend}, sentence.format(**trend))

    @override
    def get_fitted_settings(self) -> dict[str, Any]:
        return {"horizon": self.half_life_index, "half_life_days": self.half_life_days}
