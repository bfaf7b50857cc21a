"""The tasks of tuning by graph Bayesian optimisation. No task reads the test window."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import optuna
from optuna.trial import TrialState

from nightrec.recmodels.evaluation.model_metrics import collect_fit_notes
from nightrec.recmodels.evaluation.selection import WindowScores
from nightrec.recmodels.evaluation.trials import (
    SCORED_WINDOW_COUNT,
    compute_trial_objective,
    get_windows_before_test,
)
from nightrec.recmodels.training import Fits, get_fitted_members
from nightrec.recmodels.training.plan import TrainingPlan, apply_tuned_settings, get_member_names
from nightrec.recmodels.training.search_space import (
    SearchSpace,
    build_search_space,
    get_tuned_settings,
)
from nightrec.schemas import ModelConfig
from nightrec.schemas.manifest import TuningResult
from nightrec.tasks.dataset.capacity import check_capacity
from nightrec.tasks.dataset.folds import FitRefs, SplitFutures
from nightrec.tasks.dataset.loading import Dataset
from nightrec.tasks.dataset.run_inputs import apply_tuning_results, load_tuning_results
from nightrec.tasks.runtime import (
    CachedResult,
    Run,
    compute_digest_with_code,
    pipeline_task,
    progress,
    resolve_references,
)
from nightrec.tasks.train.fits import submit_training
from nightrec.tasks.tune.study import create_conflict_error, open_study

_MAX_EARLIER_RESULTS = 2  # How many earlier tuning results are tried again as the first trials.
_MIN_TRIALS_FOR_PRUNING = 4
_PRUNING_LAG_CHECKS = 2  # A trial is compared with the median loss of this many checks earlier.

type TrialSettings = dict[str, Any]  # By names such as "slim.l1".


@dataclass(frozen=True)
class TuningSearch:
    """The search space, config and initial settings of one Optuna study.

    Attributes:
        study: The study's name.
        space: The values that each tuned setting may take.
        config: The config, with earlier results applied to the members that are not tuned.
        plan: The plan at the tuned members' default settings.
        initial_settings: The first trials: the defaults, and then earlier results.
        current_settings: The settings of nightly runs, which are the baseline for the best trial.
    """

    study: str
    space: SearchSpace
    config: ModelConfig
    plan: TrainingPlan
    initial_settings: list[TrialSettings]
    current_settings: TrialSettings

    def build_plan(self, settings: TrialSettings) -> TrainingPlan:
        """Return the training plan of a trial with `settings`."""
        plan = TrainingPlan.from_config(apply_tuned_settings(self.config, settings))
        return plan.with_required_members(self.plan.required_members)


@dataclass(frozen=True)
class Trial:
    """A suggested trial. `number` counts from 0 within the study."""

    number: int
    settings: TrialSettings
    plan: TrainingPlan


class TrialResult(NamedTuple):
    """A trial with its fits and scores for each scored window, oldest first."""

    trial: Trial
    fits: list[FitRefs]
    scores: list[CachedResult[WindowScores]]


@pipeline_task("Plan the search")
def plan_search(run: Run, dataset: Dataset) -> TuningSearch:
    """Build the `TuningSearch`, whose study name hashes the data, config, space and code."""
    space = build_search_space(run.config, run.config.tuning.models)
    earlier_results = load_tuning_results(run)
    config = apply_tuning_results(
        run.config, earlier_results, excluded_members=get_member_names(space)
    )
    plan = TrainingPlan.from_config(config)
    check_capacity(run, dataset.size, plan)
    plan = plan.with_required_members(plan.settings)  # Otherwise trials would share no fits.
    study_digest = compute_digest_with_code(
        dataset.references,
        dataset.windows,
        (config.seed, config.lists, config.evaluation),
        plan.to_config_section(),
        sorted(space),
        plan.member_classes,
    )
    current_plan = TrainingPlan.from_config(apply_tuning_results(run.config, earlier_results))
    return TuningSearch(
        study=f"{run.as_of}-{study_digest}",
        space=space,
        config=config,
        plan=plan,
        initial_settings=_list_initial_settings(plan, space, earlier_results),
        current_settings=get_tuned_settings(current_plan, space),
    )


@pipeline_task("Check that there is enough to tune on")
def get_tuning_blocker(run: Run, search: TuningSearch, default_fits: FitRefs) -> str | None:
    """Return an error message if all tuned members in `default_fits` lack data, else None."""
    fits = resolve_references(run, default_fits)
    tuned_members = get_member_names(search.space)
    if tuned_members & _list_members_with_sufficient_data(fits):
        return None
    notes = " ".join(dict.fromkeys(collect_fit_notes(fits)))
    return (
        f"As of {run.as_of}, too few users return in the log to tune "
        f"{', '.join(sorted(tuned_members))}. Tune on a longer log, or change tuning.models. "
        f"{notes}"
    )


@pipeline_task("Suggest trials")
def suggest_trials(run: Run, search: TuningSearch, trial_count: int) -> list[Trial]:
    """Return the next batch of trials, which is empty once the study has `trial_count` trials.

    Nothing is saved, so a terminated run leaves no trial in the running state.
    """
    with open_study(run, search.study) as study:
        finished_count = len(study.trials)
        tuned_members = get_member_names(search.space)
        thresholds = {}
        if len(tuned_members) == 1:  # Only then does one member's loss predict a trial's result.
            thresholds = dict.fromkeys(tuned_members, get_pruning_thresholds(study))
        for settings in search.initial_settings[finished_count:]:
            study.enqueue_trial(settings)
        trials = []
        for _ in range(min(trial_count - finished_count, run.config.tuning.parallel)):
            suggestion = study.ask(search.space)
            plan = replace(search.build_plan(suggestion.params), pruning_thresholds=thresholds)
            trials.append(Trial(suggestion.number, suggestion.params, plan))
        return trials


@pipeline_task("Record trials")
def record_trials(
    run: Run, search: TuningSearch, default_fits: FitRefs, results: list[TrialResult]
) -> None:
    """Add the finished trials in `results` to the study of `search`.

    Raises:
        ConfigError: If a concurrent run has added other trials.
    """
    fits = resolve_references(run, default_fits)
    tuned_members = get_member_names(search.space) & _list_members_with_sufficient_data(fits)
    required_members = tuned_members | get_fitted_members(fits).keys()
    with open_study(run, search.study, save=True) as study:
        for result in results:
            trial = result.trial
            if trial.number < len(study.trials):
                if study.trials[trial.number].params != trial.settings:
                    raise create_conflict_error(search.study)
                continue  # An earlier attempt of this task has recorded it.
            study.enqueue_trial(trial.settings)
            _finish_trial(run, study.ask(search.space), result, tuned_members, required_members)
            recorded = study.trials[-1]
            outcome = recorded.state.name.lower()
            if recorded.state == TrialState.COMPLETE:
                outcome = f"NDCG {recorded.value:.4f}"
            progress.report_finding(f"Trial {trial.number + 1}: {outcome}.")


def submit_scored_splits(run: Run, dataset: Dataset, plan: TrainingPlan) -> list[SplitFutures]:
    """Submit the fits of `plan` before the test window, and return the scored windows' splits.

    The result is empty if fewer than `SCORED_WINDOW_COUNT` windows precede the test window.
    """
    windows = get_windows_before_test(dataset.windows)
    if len(windows) < SCORED_WINDOW_COUNT:
        return []
    splits = submit_training(run, dataset, plan, windows)
    return [splits[window.stage] for window in windows[-SCORED_WINDOW_COUNT:]]


def get_pruning_thresholds(study: optuna.Study) -> tuple[float, ...]:
    """Return, for each validation check of a fit, the loss above which its trial is pruned.

    The threshold is the completed trials' median best loss, _PRUNING_LAG_CHECKS checks earlier.
    The result is empty until there are _MIN_TRIALS_FOR_PRUNING such trials.
    """
    best_loss_curves = []
    for trial in study.get_trials(deepcopy=False, states=(TrialState.COMPLETE,)):
        if losses := [-value for value in trial.intermediate_values.values()]:
            best_loss_curves.append(np.minimum.accumulate(losses))
    if len(best_loss_curves) < _MIN_TRIALS_FOR_PRUNING:
        return ()
    thresholds = [np.inf] * _PRUNING_LAG_CHECKS
    for check in range(max(map(len, best_loss_curves))):
        best_losses = [curve[min(check, len(curve) - 1)] for curve in best_loss_curves]
        thresholds.append(np.median(best_losses))
    return tuple(thresholds)


def _finish_trial(
    run: Run,
    optuna_trial: optuna.Trial,
    result: TrialResult,
    tuned_members: set[str],
    required_members: set[str],
) -> None:
    """Report the losses of `result` to `optuna_trial`, and set the objective or failure state."""
    study = optuna_trial.study
    window_fits = resolve_references(run, result.fits)
    losses = [loss for name in sorted(tuned_members) for loss in window_fits[0][name].losses]
    for check, loss in enumerate(losses):
        optuna_trial.report(-loss, check)
    failures = [
        fit.failure
        for fits in window_fits
        for name, fit in fits.items()
        if fit.failure and name in required_members
    ]
    if not failures:
        scores = resolve_references(run, result.scores)
        study.tell(optuna_trial, compute_trial_objective(tuned_members, scores))
    elif failures[0].kind == "pruned":
        study.tell(optuna_trial, state=TrialState.PRUNED)
    else:
        optuna_trial.set_user_attr("failure", failures[0].reason)
        study.tell(optuna_trial, state=TrialState.FAIL)


def _list_initial_settings(
    plan: TrainingPlan, space: SearchSpace, earlier_results: list[TuningResult]
) -> list[TrialSettings]:
    defaults = get_tuned_settings(plan, space)
    initial_settings = [defaults]
    relevant_results = [
        result for result in earlier_results if result.settings.keys() & space.keys()
    ]
    for result in relevant_results[-_MAX_EARLIER_RESULTS:]:
        settings = {name: result.settings.get(name, defaults[name]) for name in space}
        if settings not in initial_settings:
            initial_settings.append(settings)
    return initial_settings


def _list_members_with_sufficient_data(fits: Fits) -> set[str]:
    return {name for name, fit in fits.items() if not fit.failure or fit.failure.kind != "dropped"}
