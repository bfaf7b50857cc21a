"""Tests of the tuning objective, and of the paired test that adopts a trial."""

import numpy as np
import polars as pl
import pytest
from scipy import stats

from nightrec.recmodels.evaluation.selection import WindowScores
from nightrec.recmodels.evaluation.trials import compare_trial, compute_trial_objective

USER_COUNT = 400
BASE_NDCG = np.full(USER_COUNT, 0.5)
NOISE = np.resize([0.1, -0.1], USER_COUNT)  # The standard error of its mean is 0.005.


def build_scores(**ndcg):
    return WindowScores({}, {name: np.array(values, float) for name, values in ndcg.items()})


def compare_gains(window_gains, challenger_count=1, has_same_users=False):
    """Compare a trial whose per-user gains over the current settings are `window_gains`."""
    user_ids = [
        pl.Series(np.arange(USER_COUNT) + (0 if has_same_users else index * USER_COUNT))
        for index in range(len(window_gains))
    ]
    trial = [build_scores(stack=BASE_NDCG + gains) for gains in window_gains]
    current = [build_scores(stack=BASE_NDCG)] * len(window_gains)
    return compare_trial({"slim"}, trial, current, user_ids, challenger_count)


def test_objective_pools_the_last_ranker_over_the_users_of_all_windows():
    windows = [
        build_scores(slim=[1], gcfm=[1], stack=[0.2]),
        build_scores(slim=[1, 1, 1], gcfm=[1, 1, 1], stack=[0.6, 0.6, 0.6]),
    ]
    assert compute_trial_objective({"slim"}, windows) == pytest.approx(0.5)


def test_lower_bound_for_distinct_users_equals_that_of_a_t_test():
    gains = np.random.default_rng(0).normal(0.01, 0.1, (2, USER_COUNT))
    expected = stats.ttest_1samp(gains.ravel(), 0, alternative="greater").confidence_interval()
    assert compare_gains(gains).gain_low == pytest.approx(expected.low)


def test_duplicate_window_of_the_same_users_does_not_narrow_the_interval():
    gains = NOISE + 0.01
    duplicated = compare_gains([gains, gains], has_same_users=True)
    assert duplicated.gain_low == pytest.approx(compare_gains([gains]).gain_low)


def test_gain_of_two_standard_errors_is_adopted_from_one_trial_but_not_from_many():
    assert compare_gains([NOISE + 0.01], challenger_count=1).is_adopted
    assert not compare_gains([NOISE + 0.01], challenger_count=29).is_adopted


def test_significant_gain_with_a_loss_in_one_window_is_not_adopted():
    comparison = compare_gains([NOISE + 0.2, NOISE - 0.01])
    assert comparison.gain_low > 0
    assert not comparison.is_adopted


def test_trial_is_adopted_if_the_ranker_fails_under_the_current_settings():
    trial = [build_scores(slim=BASE_NDCG, stack=BASE_NDCG + NOISE)]
    current = [build_scores(slim=BASE_NDCG)]
    comparison = compare_trial({"stack"}, trial, current, [pl.Series(range(USER_COUNT))], 29)
    assert comparison.is_adopted
