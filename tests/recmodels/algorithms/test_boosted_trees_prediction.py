"""Tests of the predictions of serialized trees, which are evaluated without LightGBM."""

import lightgbm
import numpy as np
import pytest

from nightrec.recmodels.algorithms.boosted_trees import BoostedTrees, TreeSettings

pytestmark = [
    pytest.mark.parametrize("row_count", [50, 350, 5000]),
    pytest.mark.parametrize("exact_splits", [False, True]),
]


def fit_trees(row_count, exact_splits):
    """Return `row_count` random feature rows, and trees with a monotone constraint on feature 0."""
    random = np.random.default_rng(0)
    x = random.normal(size=(row_count, 4)).astype(np.float32)
    labels = x[:, 0] - x[:, 1] * x[:, 2] + random.normal(size=row_count) > 0
    is_monotonic = [True, False, False, False]
    weights = np.ones(row_count)
    return x, BoostedTrees.fit(x, labels, weights, is_monotonic, TreeSettings(), 0, 1, exact_splits)


def test_logits_match_lightgbm(monkeypatch, row_count, exact_splits):
    boosters = []
    original_train = lightgbm.train

    def train_and_record_booster(*arguments, **options):
        boosters.append(original_train(*arguments, **options))
        return boosters[-1]

    monkeypatch.setattr(lightgbm, "train", train_and_record_booster)

    x, trees = fit_trees(row_count, exact_splits)

    expected = boosters[0].predict(x, raw_score=True, num_threads=1)
    np.testing.assert_allclose(trees.predict_logits(x), expected, atol=1e-5)


def test_logits_are_non_decreasing_in_a_monotonic_feature(row_count, exact_splits):
    x, trees = fit_trees(row_count, exact_splits)
    assert (trees.predict_logits(x + np.array([0.5, 0, 0, 0])) >= trees.predict_logits(x)).all()
