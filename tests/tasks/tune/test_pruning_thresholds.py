import math

import optuna

from nightrec.tasks.tune.search import get_pruning_thresholds

LOSS_CURVES = [[5, 4, 6], [7, 3], [9, 8, 1], [6, 6, 6]]


def create_study(loss_curves):
    study = optuna.create_study()
    for losses in loss_curves:
        values = {check: -loss for check, loss in enumerate(losses)}
        study.add_trial(optuna.trial.create_trial(value=0, intermediate_values=values))
    return study


def test_pruning_thresholds_are_empty_with_fewer_than_four_trials():
    for trial_count in range(4):
        assert get_pruning_thresholds(create_study(LOSS_CURVES[:trial_count])) == ()


def test_pruning_threshold_equals_the_median_best_loss_two_checks_earlier():
    assert get_pruning_thresholds(create_study(LOSS_CURVES)) == (math.inf, math.inf, 6.5, 5, 3.5)
