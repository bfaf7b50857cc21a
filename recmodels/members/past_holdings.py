"""Candidates from the holdings that a user has ended, since traders often buy an item back.

A reversal removes the item from the history that the other members read.
"""

from typing import Self, override

from scipy import sparse

from nightrec.recmodels.data import Fold
from nightrec.recmodels.kernels import gather_entries
from nightrec.recmodels.members import Context, Feature, GeneratorMember, Pairs, Request
from nightrec.recmodels.members.history import sum_decayed_events
from nightrec.recmodels.members.values import format_period
from nightrec.schemas import ModelConfig, Section

_HALF_LIVES = (30.0, 3.0)  # In days at time scale 1. The score uses the first.


class PastHoldingsMember(GeneratorMember):
    """Scores an item by the decayed number of the user's events of `events.reversals` on it."""

    name = "past_holdings"
    about = "The items that the user has held and sold."
    reason = "held before"

    @classmethod
    @override
    def is_applicable(cls, config: ModelConfig) -> bool:
        return bool(config.events.reversals)

    @classmethod
    @override
    def fit(cls, fold: Fold, settings: Section, context: Context) -> Self:
        return cls()

    @override
    def score(self, request: Request) -> sparse.csr_array:
        half_life = request.fold.scale_half_life(_HALF_LIVES[0])
        return sum_decayed_events(request.users, half_life, request.users.is_reversal)

    @override
    def features(self, request: Request, pairs: Pairs) -> list[Feature]:
        users = request.users
        is_trade = users.is_reversal | (users.strength > 0)
        features = super().features(request, pairs)
        for days in _HALF_LIVES:
            trades = sum_decayed_events(users, request.fold.scale_half_life(days), is_trade)
            name = f"pair_trades_{format_period(days)}"
            features.append(Feature.from_scores(name, gather_entries(trades, *pairs)))
        return features
