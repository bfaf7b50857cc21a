"""Tests of `GraphBOSampler` in Optuna studies with analytic objective functions."""

import numpy as np
import optuna
import pytest
from optuna.distributions import IntDistribution

from nightrec.recmodels import GraphBOSampler

pytestmark = pytest.mark.xdist_group("graph_bo")

optuna.logging.set_verbosity(optuna.logging.ERROR)


def compute_quadratic_loss(trial):
    """Return the loss of `trial` over three hyperparameter types. The minimum loss is 0."""
    rate = trial.suggest_float("rate", 1e-4, 1, log=True)
    depth = trial.suggest_int("depth", 1, 8)
    category = trial.suggest_categorical("category", ["a", "b", None])
    return (np.log10(rate) + 2) ** 2 + (depth - 6) ** 2 / 4 + (0 if category == "b" else 1)


def compute_conditional_loss(trial):
    """Return the loss of `trial` in a conditional search space; fail or prune if |x| > 0.6."""
    x = trial.suggest_float("x", -1, 1)
    trial.suggest_int("fixed", 3, 3)
    if x > 0.6:
        return float("nan")
    if x < -0.6:
        raise optuna.TrialPruned
    if trial.suggest_categorical("deep", [False, True]):
        return x * x + abs(trial.suggest_int("width", 8, 512, log=True) - 64) / 200
    return x * x + 0.3 + trial.suggest_float("step", 0, 1, step=0.25)


@pytest.fixture(scope="module")
def conditional_study():
    study = optuna.create_study(sampler=GraphBOSampler(seed=1))
    study.optimize(compute_conditional_loss, n_trials=40)
    return study


@pytest.fixture(scope="module")
def resumed_study():
    storage = optuna.storages.InMemoryStorage()
    for trial_count in (3, 6):
        study = optuna.create_study(
            storage=storage, study_name="study", sampler=GraphBOSampler(seed=0), load_if_exists=True
        )
        study.optimize(compute_quadratic_loss, n_trials=trial_count)
    return study


@pytest.mark.parametrize(("direction", "sign"), [("minimize", 1), ("maximize", -1)])
def test_sampler_finds_the_optimum_in_either_direction(direction, sign):
    study = optuna.create_study(sampler=GraphBOSampler(seed=0), direction=direction)
    study.optimize(lambda trial: sign * compute_quadratic_loss(trial), n_trials=30)
    assert sign * study.best_value < 0.02


def test_sampler_finds_the_optimum_of_a_conditional_space(conditional_study):
    assert conditional_study.best_value < 0.05


def test_sampler_avoids_regions_where_trials_fail_or_are_pruned(conditional_study):
    later_trials = conditional_study.trials[20:]
    assert sum(abs(trial.params["x"]) > 0.6 for trial in later_trials) < 6


def test_resumed_study_matches_an_uninterrupted_study(resumed_study):
    uninterrupted = optuna.create_study(sampler=GraphBOSampler(seed=0))
    uninterrupted.optimize(compute_quadratic_loss, n_trials=9)
    expected = [trial.params for trial in uninterrupted.trials]
    assert [trial.params for trial in resumed_study.trials] == expected


def test_resumed_study_repeats_no_suggestion(resumed_study):
    assert len({trial.params["rate"] for trial in resumed_study.trials}) == 9


def test_sampler_suggests_distinct_values_for_concurrent_trials():
    study = optuna.create_study(sampler=GraphBOSampler(seed=0))
    space = {"a": IntDistribution(0, 9), "b": IntDistribution(0, 9)}
    for _ in range(8):
        trial = study.ask(space)
        study.tell(trial, (trial.params["a"] - 3) ** 2 + trial.params["b"])
    suggestions = {tuple(study.ask(space).params.values()) for _ in range(4)}
    assert len(suggestions) == 4
