"""Tests of the `num_threads` parameter that is passed to LightGBM."""

import sys

import lightgbm
import numpy as np
import pytest

from nightrec.recmodels.algorithms import boosted_trees


@pytest.fixture
def thread_counts(monkeypatch):
    """Return a dict that records the `num_threads` passed to LightGBM's `train` and `predict`."""
    counts = {}
    original_train = lightgbm.train
    original_predict = lightgbm.Booster.predict

    def record_training_thread_count(parameters, *args):
        counts["train"] = parameters.get("num_threads")
        return original_train(parameters, *args)

    def record_prediction_thread_count(booster, data, **parameters):
        counts["predict"] = parameters.get("num_threads")
        return original_predict(booster, data, **parameters)

    monkeypatch.setattr(lightgbm, "train", record_training_thread_count)
    monkeypatch.setattr(lightgbm.Booster, "predict", record_prediction_thread_count)
    return counts


@pytest.mark.parametrize(("platform", "expected"), [("linux", 2), ("darwin", 1)])
def test_lightgbm_thread_count_depends_on_the_platform(
    thread_counts, monkeypatch, platform, expected
):
    features = np.random.default_rng(0).random((200, 2))
    monkeypatch.setattr(sys, "platform", platform)
    boosted_trees.predict_growth(
        features, features[:, 0], np.ones(200), features, seed=0, threads=2
    )
    assert thread_counts == {"train": expected, "predict": expected}
