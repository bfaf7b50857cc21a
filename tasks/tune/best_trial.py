"""Comparison of a study's best trial with the current settings, and storage of the result."""

from datetime import UTC, datetime

from optuna.trial import TrialState

from nightrec.recmodels.evaluation.selection import WindowScores
from nightrec.recmodels.evaluation.trials import compare_trial
from nightrec.recmodels.rules.holdout import Holdout
from nightrec.recmodels.training.plan import get_member_names
from nightrec.schemas import TrainingError, layout
from nightrec.schemas.manifest import TuningResult
from nightrec.tasks.dataset.run_inputs import load_tuning_results
from nightrec.tasks.runtime import CachedResult, Run, pipeline_task, resolve_references
from nightrec.tasks.tune.search import TrialSettings, TuningSearch
from nightrec.tasks.tune.study import open_study


@pipeline_task("Read the study")
def get_best_trial(run: Run, search: TuningSearch) -> tuple[TrialSettings, list[float | None]]:
    """Return the best trial's settings, and each trial's NDCG or None for an incomplete trial.

    Raises:
        TrainingError: If no trial completed.
    """
    with open_study(run, search.study) as study:
        trials = study.trials
        if not any(trial.state == TrialState.COMPLETE for trial in trials):
            raise TrainingError(f"Every trial failed. {trials[-1].user_attrs.get('failure', '')}")
        values = [trial.value if trial.state == TrialState.COMPLETE else None for trial in trials]
        return study.best_params, values


@pipeline_task("Look for the study's winner")
def load_finished_result(run: Run, search: TuningSearch, trial_count: int) -> TuningResult | None:
    """Return the stored result of `search`, or None if absent or below `trial_count` trials."""
    for result in load_tuning_results(run):
        if result.study == search.study and len(result.trials) >= trial_count:
            return result
    return None


@pipeline_task("Record the winner")
def save_best_trial(
    run: Run,
    search: TuningSearch,
    best_settings: TrialSettings,
    trial_values: list[float | None],
    holdouts: list[CachedResult[Holdout]],
    best_scores: list[CachedResult[WindowScores]],
    current_scores: list[CachedResult[WindowScores]],
) -> TuningResult:
    """Store `best_settings` if `compare_trial` adopts them, and otherwise the current settings.

    Args:
        run: The current run.
        search: The study's search space and current settings.
        best_settings: The best trial's settings.
        trial_values: Each trial's NDCG.
        holdouts: The holdout of each scored window.
        best_scores: Each window's scores under `best_settings`.
        current_scores: Each window's scores under the current settings.
    """
    comparison = compare_trial(
        get_member_names(search.space),
        resolve_references(run, best_scores),
        resolve_references(run, current_scores),
        [holdout.load(run).fold.users.ids for holdout in holdouts],
        challenger_count=len(trial_values) - 1,  # One trial has the current settings.
    )
    is_adopted = comparison.is_adopted
    result = TuningResult(
        study=search.study,
        as_of=run.as_of,
        created=datetime.now(UTC),
        settings=best_settings if is_adopted else search.current_settings,
        ndcg=comparison.current_ndcg + (comparison.gain if is_adopted else 0),
        gain=comparison.gain,
        gain_low=comparison.gain_low,
        adopted=is_adopted,
        trials=trial_values,
        journal=run.store.get_location(layout.get_journal_key(search.study)),
    )
    run.store.write(layout.get_tuning_result_key(search.study), result.to_bytes())
    return result
