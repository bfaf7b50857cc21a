"""The hyperparameter tuning flow, whose best settings later nightly runs use."""

import time

from prefect.client.schemas.objects import State

from nightrec.flows.connection import nightrec_flow
from nightrec.flows.lifecycle import (
    FormText,
    create_completed_state,
    create_run_namer,
    ingest_for_date,
    run_flow_body,
)
from nightrec.schemas import TooLittleDataError
from nightrec.schemas.manifest import TuningResult
from nightrec.tasks.data_checks.tasks import check_data
from nightrec.tasks.dataset.folds import wait_for_fits
from nightrec.tasks.dataset.loading import Dataset, load_dataset
from nightrec.tasks.evaluate.scores import submit_scoring
from nightrec.tasks.release.publish import delete_cached_results
from nightrec.tasks.report.artifacts import attach_tuning_result
from nightrec.tasks.runtime import Run, wait_for_result, wait_for_tasks
from nightrec.tasks.train.fits import preload_modules
from nightrec.tasks.tune.best_trial import get_best_trial, load_finished_result, save_best_trial
from nightrec.tasks.tune.search import (
    Trial,
    TrialResult,
    TuningSearch,
    get_tuning_blocker,
    plan_search,
    record_trials,
    submit_scored_splits,
    suggest_trials,
)


@nightrec_flow("tune", create_run_namer("tune", "as_of"))
def tune(config: FormText, as_of: FormText = "", trials: int = 0) -> State:
    """Search the models' settings by graph Bayesian optimisation. A stopped search resumes.

    Args:
        config: The path of the config file.
        as_of: A date such as 2026-01-31, or "latest". Blank is the day this run is scheduled for.
        trials: The study's total number of trials. With 0, tuning.trials is used.
    """

    def run_tuning(run: Run) -> State:
        run, accounting = ingest_for_date(run, as_of)
        dataset = load_dataset(run, accounting)
        check_data(run, dataset)
        result = search_settings(run, dataset, trials if trials > 0 else run.config.tuning.trials)
        attach_tuning_result(result)
        delete_cached_results(run, [*dataset.references, *wait_for_tasks()])
        return create_completed_state("Tuned", result.format_summary(), result)

    return run_flow_body("tune", config, run_tuning)


def try_tune_settings(run: Run, dataset: Dataset, trial_count: int) -> list[str]:
    """Run `trial_count` trials, catching `TooLittleDataError`, and return manifest notes."""
    try:
        finished_count = len(search_settings(run, dataset, trial_count).trials)
    except TooLittleDataError as error:
        return [f"Tuning is dropped. {error.format_message(run.hints)}"]
    if finished_count < trial_count:
        return [f"Tuning stopped at its time limit, after {finished_count} trials."]
    return []


def search_settings(run: Run, dataset: Dataset, trial_count: int) -> TuningResult:
    """Run `trial_count` trials before the test window, and adopt the best if it is significant.

    Raises:
        TooLittleDataError: If the log is too short to tune any of the members.
    """
    search = plan_search(run, dataset)
    if result := load_finished_result(run, search, trial_count):
        return result
    preload_modules(run, [search.plan])
    _run_trials(run, dataset, search, trial_count)
    best_settings, trial_values = get_best_trial(run, search)

    best_splits = submit_scored_splits(run, dataset, search.build_plan(best_settings))
    best_scores = [submit_scoring(run, split) for split in best_splits]
    current_scores = best_scores
    if best_settings != search.current_settings:
        current_plan = search.build_plan(search.current_settings)
        current_splits = submit_scored_splits(run, dataset, current_plan)
        current_scores = [submit_scoring(run, split) for split in current_splits]
    wait_for_tasks()
    return save_best_trial(
        run,
        search,
        best_settings,
        trial_values,
        [wait_for_result(split.holdout) for split in best_splits],
        [wait_for_result(scores) for scores in best_scores],
        [wait_for_result(scores) for scores in current_scores],
    )


def _run_trials(run: Run, dataset: Dataset, search: TuningSearch, trial_count: int) -> None:
    """Run batches until the study has `trial_count` trials or `tuning.max_minutes` elapses."""
    deadline = time.monotonic() + 60 * run.config.tuning.max_minutes
    default_splits = submit_scored_splits(run, dataset, search.plan)
    wait_for_tasks()
    default_fits = wait_for_fits(default_splits[0]) if default_splits else {}
    if blocker := get_tuning_blocker(run, search, default_fits):
        raise TooLittleDataError(blocker)
    while trials := suggest_trials(run, search, trial_count):
        earlier_task_count = len(wait_for_tasks())
        record_trials(run, search, default_fits, _run_trial_batch(run, dataset, trials))
        delete_cached_results(run, wait_for_tasks()[earlier_task_count:])
        if time.monotonic() >= deadline:
            break


def _run_trial_batch(run: Run, dataset: Dataset, trials: list[Trial]) -> list[TrialResult]:
    """Train and score `trials` concurrently, using the nightly flow's training tasks."""
    trial_splits = [submit_scored_splits(run, dataset, trial.plan) for trial in trials]
    trial_scores = [[submit_scoring(run, split) for split in splits] for splits in trial_splits]
    wait_for_tasks()
    return [
        TrialResult(trial, list(map(wait_for_fits, splits)), list(map(wait_for_result, scores)))
        for trial, splits, scores in zip(trials, trial_splits, trial_scores, strict=True)
    ]
