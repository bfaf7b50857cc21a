"""Candidates from one and two steps along the co-visitation table, over the whole catalogue.

It suits long-tailed catalogues and short histories, where the order of a user's events says more
than the set of items does.
"""

from dataclasses import replace
from functools import cached_property
from typing import Self, override

from pydantic import Field
from scipy import sparse

from nightrec.recmodels.algorithms.sessions.covisitation import build_covisitation
from nightrec.recmodels.algorithms.sessions.log import MAX_EVENT_COUNT, SessionLog
from nightrec.recmodels.data import Fold
from nightrec.recmodels.kernels import gather_entries, product, replace_values, to_canonical_csr
from nightrec.recmodels.members import (
    Between,
    Context,
    Feature,
    GeneratorMember,
    Pairs,
    Request,
    Size,
)
from nightrec.recmodels.members.history import retain_top_shares, weight_histories_by_recency
from nightrec.recmodels.rules.reasons import GOES_WITH, Reasons, find_largest_terms
from nightrec.schemas import Section, TooLittleDataError

_EXPANDED_ITEM_COUNT = 20  # The best items of the first step, from which the second step starts.
_SECOND_STEP_WEIGHT = 1.0
_LIFT_HALF_LIFE_DAYS = 7.0  # At time scale 1.
_LIFT_POWER = 0.25
_BYTES_PER_EVENT = 100
_BYTES_PER_TABLE_ENTRY = 50


class CovisitsSettings(Section):
    """The section `[models.covisits]`."""

    neighbours: int = Field(50, ge=1, le=1000)
    """The number of co-visited items that are kept for each item."""
    memory_days: float = Field(7.0, gt=0)
    """A history item counts half if it is this much older than the user's latest item."""


class CovisitsMember(GeneratorMember):
    """Scores an item by a random walk of one or two steps from the user's history.

    Attributes:
        table: Items x items: the probability that a session continues with the column's item.
        memory_days: `CovisitsSettings.memory_days` at the fold's time scale.
    """

    table: sparse.csr_array
    memory_days: float

    name = "covisits"
    about = "Items that others opened just before or after those in the user's history."
    Settings = CovisitsSettings
    search_space = {"memory_days": Between(0.3, 100)}
    quota = 30
    optional = True

    @classmethod
    @override
    def fit(cls, fold: Fold, settings: CovisitsSettings, context: Context) -> Self:
        if not fold.has_sessions:
            raise TooLittleDataError
        # `sample` may return the fold's batch, which would retain its cached sessions.
        users = replace(fold.users.sample(MAX_EVENT_COUNT, context.seed))
        log = SessionLog.from_users(users, fold.time_scale)
        table = to_canonical_csr(build_covisitation(log, settings.neighbours))
        return cls(table, settings.memory_days * fold.time_scale)

    @classmethod
    @override
    def memory(cls, size: Size, settings: CovisitsSettings) -> dict[str, float]:
        event_bytes = _BYTES_PER_EVENT * min(size.events, MAX_EVENT_COUNT)
        table_bytes = _BYTES_PER_TABLE_ENTRY * size.items * settings.neighbours
        return {"neighbours": event_bytes + table_bytes}

    @override
    def score(self, request: Request) -> sparse.csr_array:
        first_step, second_step = self._get_steps(request)
        scores = to_canonical_csr(first_step + _SECOND_STEP_WEIGHT * second_step)
        lifts = request.fold.trends.compute_lift(_LIFT_HALF_LIFE_DAYS * request.fold.time_scale)
        return replace_values(scores, scores.data * lifts[scores.indices] ** _LIFT_POWER)

    @override
    def features(self, request: Request, pairs: Pairs) -> list[Feature]:
        log_score, relative_score = super().features(request, pairs)
        first_step, second_step = self._get_steps(request)
        return [
            log_score._replace(is_prior=True),
            relative_score,
            Feature.from_scores("covisits_first_step", gather_entries(first_step, *pairs)),
            Feature.from_scores("covisits_second_step", gather_entries(second_step, *pairs)),
        ]

    @override
    def reasons(self, request: Request, pairs: Pairs) -> Reasons:
        histories = weight_histories_by_recency(request.users, self.memory_days)
        cited_items = find_largest_terms(
            histories, self._table_by_target, pairs, request.rules.citable
        )
        return Reasons.from_cited_items(cited_items, GOES_WITH, request.fold)

    def _get_steps(self, request: Request) -> tuple[sparse.csr_array, sparse.csr_array]:
        """Return the users x items probabilities after one step and after two, from the cache."""

        def compute_steps() -> tuple[sparse.csr_array, sparse.csr_array]:
            histories = weight_histories_by_recency(request.users, self.memory_days)
            first_step = product(histories, self.table)
            best_items = retain_top_shares(first_step, _EXPANDED_ITEM_COUNT)
            return first_step, product(best_items, self.table)

        return request.memoize((self, "steps"), compute_steps)

    @cached_property
    def _table_by_target(self) -> sparse.csr_array:
        return to_canonical_csr(self.table.T)
