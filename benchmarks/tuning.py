"""The gain in NDCG from 30 tuning trials on the window after the study's date, by sampler.

python -m benchmarks.tuning SETUP [LOG ...]

The study runs in memory, with the search space, objective and adoption test of `nightrec tune`.
The samplers share their start-up trials. No attribute table is used.
"""

import sys
import time
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from typing import NamedTuple

import numpy as np
import optuna
import polars as pl
from optuna.samplers import GPSampler, TPESampler

from benchmarks.logs import LOGS
from nightrec.deployments.terminal import print_table
from nightrec.recmodels import GraphBOSampler
from nightrec.recmodels.data import AttributeTables, EventLog, Fold, to_epoch_days
from nightrec.recmodels.data.windows import plan_windows
from nightrec.recmodels.evaluation.selection import score_models
from nightrec.recmodels.evaluation.trials import (
    SCORED_WINDOW_COUNT,
    compare_trial,
    compute_trial_objective,
    get_windows_before_test,
)
from nightrec.recmodels.kernels import Compute
from nightrec.recmodels.ranking.list_generation import PublishedModel
from nightrec.recmodels.rules.holdout import Holdout
from nightrec.recmodels.serving.frames import parse_events
from nightrec.recmodels.training import TrainingPlan
from nightrec.recmodels.training.fits import fit_member, observe_window
from nightrec.recmodels.training.plan import apply_tuned_settings, get_member_names
from nightrec.recmodels.training.search_space import build_search_space, get_tuned_settings
from nightrec.recmodels.training.walk_forward import WindowSplit, run_walk_forward
from nightrec.schemas.config import RecommenderConfig

TRIAL_COUNT = 30
STARTUP_TRIAL_COUNT = 6
SAMPLERS = {"Graph BO": GraphBOSampler, "TPE": TPESampler, "GPSampler": GPSampler}
COMPUTE = Compute(1)
LOG_NAMES = ("online-retail", "movietweetings", "far-trans-repeats", "rees46-electronics")


class Setup(NamedTuple):
    """The `[models]` section of a study, the model that is scored, and the samplers to compare."""

    models: dict
    scored_model: str
    sampler_names: tuple[str, ...]


_GENERATORS = ["slim", "sequence", "repeats"]
_SMALL_SEQUENCE = {"sequence": {"max_items": 500}}
SETUPS = {
    "slim": Setup({"use": ["slim"]}, "slim_trend", tuple(SAMPLERS)),
    "stack": Setup({"use": [*_GENERATORS, "stack"], **_SMALL_SEQUENCE}, "stack", ("Graph BO",)),
}


class TrialRunner:
    """Fits and scores settings on one log. The defaults' fits and evidence are reused."""

    def __init__(self, log_name, setup):
        public_log = LOGS[log_name]
        document = {
            "logs": {"user": "user_id", "item": "item_id", "time": "time"},
            "lists": {"repeats": public_log.repeats},
            "models": setup.models,
        }
        if public_log.events:
            document["logs"]["event"] = "event"
            document["events"] = public_log.events
        self.config = RecommenderConfig.model_validate(document)
        self.model = PublishedModel(setup.scored_model)
        self.space = build_search_space(self.config)
        self.tuned_names = get_member_names(self.space)
        self.defaults = get_tuned_settings(TrainingPlan.from_config(self.config), self.space)

        as_of = datetime.fromisoformat(public_log.dates[1]).replace(tzinfo=UTC)
        events = parse_events(public_log.load_events(), self.config)
        past_log = EventLog.from_frame(events.filter(pl.col("time") < as_of), self.config.events)
        *past_windows, final = plan_windows(past_log, to_epoch_days(as_of), self.config)
        following = replace(final, end=final.start + public_log.window_days)
        self.windows = [*past_windows, following]
        self.study_windows = get_windows_before_test(self.windows)
        self.splits = {window: self._build_split(past_log, window) for window in past_windows}
        full_log = EventLog.from_frame(events, self.config.events)
        self.splits[following] = self._build_split(full_log, following)
        self._default_results = {}
        self._scores = {}

    def score_study_windows(self, settings):
        return self._score(settings, self.study_windows, SCORED_WINDOW_COUNT)

    def score_following_window(self, settings):
        (scores,) = self._score(settings, self.windows, 1)
        return scores.ndcg[self.model.name]

    def get_scored_user_ids(self):
        windows = self.study_windows[-SCORED_WINDOW_COUNT:]
        return [self.splits[window].holdout.fold.users.ids for window in windows]

    def _build_split(self, log, window):
        fold = Fold.from_log(log, AttributeTables(), window.start, window.time_scale)
        return WindowSplit(window, fold, Holdout.from_window(log, fold, window, self.config))

    def _score(self, settings, windows, scored_count):
        key = (tuple(sorted(settings.items())), windows[-1])
        if key not in self._scores:
            plan = TrainingPlan.from_config(apply_tuned_settings(self.config, settings))
            plan = plan.with_required_members(plan.settings).restrict_to_member(self.model.name)
            is_default = settings == self.defaults
            results = self._default_results if is_default else dict(self._default_results)
            splits = run_walk_forward(
                plan,
                windows,
                self.splits.get,
                partial(fit_cached, results),
                partial(observe_cached, results),
            )
            self._scores[key] = [
                score_models(split.holdout, split.fits, None, COMPUTE, [self.model])
                for split in list(splits.values())[-scored_count:]
            ]
        return self._scores[key]


def fit_cached(results, job, fold, upstream, previous, evidence, screenings):
    key = (job, *upstream.values(), job.get_warm_start(previous), *evidence)
    if key not in results:
        results[key] = fit_member(job, fold, upstream, previous, evidence, compute=COMPUTE)
    return results[key]


def observe_cached(results, window, observer, holdout, fits):
    key = (window, observer, *fits.values())
    if key not in results:
        results[key] = observe_window(observer, holdout, fits, COMPUTE)
    return results[key]


def run_study(runner, sampler, startup_trials):
    """Return a study of `TRIAL_COUNT` trials, which begins with the settings `startup_trials`."""
    study = optuna.create_study(sampler=sampler, direction="maximize")
    for settings in startup_trials:
        study.enqueue_trial(settings)
    for _ in range(TRIAL_COUNT):
        trial = study.ask(runner.space)
        scores = runner.score_study_windows(trial.params)
        study.tell(trial, compute_trial_objective(runner.tuned_names, scores))
    return study


def compare_samplers(log_name, setup):
    """Yield a row for each sampler, with the best trial's gains in per cent of the defaults."""
    runner = TrialRunner(log_name, setup)
    default_scores = runner.score_study_windows(runner.defaults)
    default_ndcg = runner.score_following_window(runner.defaults)
    startup_trials = [runner.defaults]
    for sampler_name in setup.sampler_names:
        start_seconds = time.process_time()
        sampler = SAMPLERS[sampler_name](seed=0, n_startup_trials=STARTUP_TRIAL_COUNT)
        study = run_study(runner, sampler, startup_trials)
        startup_trials = [trial.params for trial in study.trials[:STARTUP_TRIAL_COUNT]]
        comparison = compare_trial(
            runner.tuned_names,
            runner.score_study_windows(study.best_params),
            default_scores,
            runner.get_scored_user_ids(),
            TRIAL_COUNT - 1,
        )
        gains = runner.score_following_window(study.best_params) - default_ndcg
        gain_percentages = 100 * gains / default_ndcg.mean()
        row = {
            "Log": log_name,
            "Defaults": default_ndcg.mean(),
            "Sampler": sampler_name,
            "In the study": 100 * comparison.gain / comparison.current_ndcg,
            "Lower bound": 100 * comparison.gain_low / comparison.current_ndcg,
            "Adopted": comparison.is_adopted,
            "Following": gain_percentages.mean(),
            "Error": gain_percentages.std(ddof=1) / np.sqrt(len(gains)),
            "CPU seconds": round(time.process_time() - start_seconds),
        }
        print(row, study.best_params, file=sys.stderr, flush=True)
        yield row


def main(setup_name, *log_names):
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    rows = []
    for log_name in log_names or LOG_NAMES:
        rows += compare_samplers(log_name, SETUPS[setup_name])
    print_table(rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
