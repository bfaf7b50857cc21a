"""Selecting and testing the model that ranks the lists for a `history`.

A session member competes with the published model on the validation window's sessions. The winner
is then tested beside co-visitation, whose settings are also selected on the validation window.
"""

from dataclasses import asdict, dataclass, field, replace

import numpy as np

from nightrec.recmodels.data import EventLog, Fold, metrics
from nightrec.recmodels.data.session_cases import SessionCases, sample_session_cases
from nightrec.recmodels.evaluation import covisitation
from nightrec.recmodels.evaluation.covisitation import BaselineSettings
from nightrec.recmodels.evaluation.rule_costs import compute_generator_ndcg
from nightrec.recmodels.evaluation.selection import ModelSelection
from nightrec.recmodels.kernels import Compute
from nightrec.recmodels.members import Request
from nightrec.recmodels.ranking.list_generation import (
    FALLBACK_MEMBER,
    ListGenerator,
    PublishedModel,
)
from nightrec.recmodels.ranking.session_lists import SessionListGenerator, find_session_members
from nightrec.recmodels.rules.eligibility import Rules
from nightrec.recmodels.rules.policy import Policy
from nightrec.recmodels.training import Fit, Fits, get_fitted_members
from nightrec.recmodels.training.fits import FitFailure
from nightrec.schemas.manifest import SessionRecord


@dataclass(frozen=True)
class SessionSelection:
    """The model for the lists for a `history`, and its test results once they are known.

    Attributes:
        model: The name of a session member or of the published model. None if nothing could be
            compared, in which case a fitted session member serves.
        reason: Why `model` was selected.
        baseline_settings: The settings of co-visitation.
        failure: The error that a session member raised while it ranked. No member then serves.
        record: The test results, which `measure_sessions` adds.
    """

    model: str | None = None
    reason: str = ""
    baseline_settings: BaselineSettings = field(default_factory=BaselineSettings)
    failure: FitFailure | None = None
    record: SessionRecord | None = None

    def filter_fits(self, fits: Fits) -> Fits:
        """Return the final `fits`, with a failure in place of each unselected session member."""
        result = dict(fits)
        for name in find_session_members(get_fitted_members(fits)):
            if self.failure or self.model not in (None, name):
                skipped = FitFailure("skipped", f"{name} is not used. {self.reason}")
                result[name] = Fit(failure=self.failure or skipped, seconds=fits[name].seconds)
        return result

    def get_record(self, fits: Fits) -> SessionRecord | None:
        """Return `record`, unless the tested model is missing from the final `fits`."""
        return self.record if self.model in get_fitted_members(fits) else None


@dataclass(frozen=True)
class _SessionScorer:
    """Generates lists for one window's sessions, under the rules of the main list."""

    request: Request
    cases: SessionCases
    compute: Compute

    @classmethod
    def from_window(
        cls, log: EventLog, fold: Fold, fits: Fits, policy: Policy, end_day: float, compute: Compute
    ) -> _SessionScorer:
        cases = sample_session_cases(log, fold, end_day, policy.setup)
        rules = Rules.from_settings(fold, policy.setup.lists, policy)
        request = Request(replace(fold, users=cases.queries), rules, get_fitted_members(fits))
        return cls(request, cases, compute)

    @property
    def case_count(self) -> int:
        return len(self.cases.queries)

    def compute_ndcg(self, generator: ListGenerator) -> np.ndarray:
        variants = [(generator, self.request.rules)]
        return compute_generator_ndcg(variants, self.request, self.cases.truth, self.compute)[0]


def select_session_model(
    log: EventLog,
    fold: Fold,
    fits: Fits,
    policy: Policy,
    selection: ModelSelection,
    end_day: float,
    compute: Compute,
) -> SessionSelection:
    """Select the session member or published model with the best NDCG on a window's sessions.

    Args:
        log: All events, including those of the window.
        fold: The data before the validation window.
        fits: The members' fits at that cutoff.
        policy: The config and the tables that the rules read.
        selection: The model to publish.
        end_day: The end of the window, in epoch days.
        compute: The thread budget.

    Returns:
        The selection, which has no `model` if there is no session member or no session.
    """
    generators = _build_generators(fits, selection)
    if not generators:
        return SessionSelection()
    scorer = _SessionScorer.from_window(log, fold, fits, policy, end_day, compute)
    if not scorer.case_count:
        return SessionSelection()
    try:
        ndcg = {name: scorer.compute_ndcg(model).mean() for name, model in generators.items()}
    except Exception as error:
        return SessionSelection(failure=FitFailure.from_error(error))
    best_name, other_name = sorted(ndcg, key=lambda name: -ndcg[name])[:2]
    reason = (
        f"On {scorer.case_count:,} sessions of the validation window, {best_name} had NDCG "
        f"{ndcg[best_name]:.4f}, and {other_name} {ndcg[other_name]:.4f}."
    )
    baseline = max(
        covisitation.build_baselines(fold, covisitation.SETTINGS_GRID),
        key=lambda option: scorer.compute_ndcg(option).mean(),
    )
    return SessionSelection(best_name, reason, baseline.settings)


def measure_sessions(
    log: EventLog,
    fold: Fold,
    fits: Fits,
    policy: Policy,
    selection: ModelSelection,
    end_day: float,
    session_selection: SessionSelection | None,
    compute: Compute,
) -> SessionSelection:
    """Test the selected model on a window's sessions, beside co-visitation and the fallback list.

    Args:
        log: All events, including those of the window.
        fold: The data before the test window.
        fits: The members' fits at that cutoff.
        policy: The config and the tables that the rules read.
        selection: The model to publish.
        end_day: The end of the window, in epoch days.
        session_selection: The result of `select_session_model`, or None with no validation window.
        compute: The thread budget.

    Returns:
        The selection with its `record` or its `failure`, or unchanged if nothing can be tested.
    """
    generators = _build_generators(fits, selection)
    result = session_selection or SessionSelection()
    if generators and not result.model:
        name = next(iter(generators))
        reason = f"With no validation sessions, {name} is the default."
        result = replace(result, model=name, reason=reason)
    if result.failure or result.model is None or result.model not in generators:
        return result
    scorer = _SessionScorer.from_window(log, fold, fits, policy, end_day, compute)
    record = SessionRecord(
        model=result.model,
        choice=result.reason,
        baseline=covisitation.BASELINE_NAME,
        baseline_settings=asdict(result.baseline_settings),
        cases=scorer.case_count,
        k=scorer.cases.truth.k,
    )
    if scorer.case_count:
        try:
            ndcg = scorer.compute_ndcg(generators[result.model])
        except Exception as error:
            return replace(result, failure=FitFailure.from_error(error))
        (baseline,) = covisitation.build_baselines(fold, [result.baseline_settings])
        record.metrics = metrics.compare_paired(ndcg, scorer.compute_ndcg(baseline))
        record.fallback_ndcg = float(scorer.compute_ndcg(PublishedModel(FALLBACK_MEMBER)).mean())
    return replace(result, record=record)


def _build_generators(fits: Fits, selection: ModelSelection) -> dict[str, ListGenerator]:
    """Return the session members' generators, last first, and then the published model.

    The result is empty if `fits` has no session member. The gate measures clicks, so the blend
    with preference is turned off.
    """
    published = PublishedModel(selection.model.member)
    names = find_session_members(get_fitted_members(fits))
    generators: dict[str, ListGenerator] = {
        name: SessionListGenerator(name, published) for name in reversed(names)
    }
    return generators | {published.name: published} if generators else {}
