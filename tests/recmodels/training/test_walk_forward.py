"""Tests that fits and model selection have no leakage from their evaluation window."""

from datetime import UTC, datetime

import polars as pl
import pytest

from harness.projects import QUICK
from nightrec.recmodels import Recommender
from nightrec.recmodels.data import codec
from nightrec.recmodels.evaluation.selection import score_models
from tests.recmodels.training_runs import (
    CUTOFF,
    ONE_THREAD,
    build_config,
    get_shop_events,
    run_training,
)

pytestmark = pytest.mark.xdist_group("walk_forward")

TEST_START = datetime(2025, 12, 26, tzinfo=UTC)
VALIDATION_START = datetime(2025, 12, 20, tzinfo=UTC)


def perturb_events_from(start):
    """Return the shop events with items shuffled, and some ids replaced, at or after `start`."""
    events = get_shop_events()
    later_events = events.filter(pl.col("time") >= start).with_columns(
        pl.col("item_id").shuffle(0).str.replace("7$", "new"),
        pl.col("user_id").str.replace("1$", "new"),
    )
    return pl.concat([events.filter(pl.col("time") < start), later_events])


@pytest.fixture(scope="module")
def recommenders():
    """Return two recommenders, fitted on the original log and with a perturbed test window."""
    options = {"user": "user_id", "item": "item_id", "time": "time", "as_of": CUTOFF.date()}
    return [
        Recommender.fit(events, **options, models=QUICK, compute=ONE_THREAD)
        for events in (get_shop_events(), perturb_events_from(TEST_START))
    ]


@pytest.fixture(scope="module")
def validation_splits():
    """Return the validation splits of the original log and of a perturbed log.

    The perturbation applies to events at or after `VALIDATION_START`.
    """
    return [
        run_training(events, build_config("slim", "stack")).splits["validation"]
        for events in (get_shop_events(), perturb_events_from(VALIDATION_START))
    ]


def test_model_selection_ignores_the_test_window(recommenders):
    original, perturbed = recommenders

    assert original.name == perturbed.name
    assert original.records["stack"].validation_ndcg > 0
    for name, record in original.records.items():
        assert record.validation_ndcg == perturbed.records[name].validation_ndcg


@pytest.mark.parametrize("name", ["trending", "slim_trend"])
def test_fitted_settings_ignore_the_test_window(recommenders, name):
    original, perturbed = recommenders
    expected = original.members[name].get_fitted_settings()
    assert perturbed.members[name].get_fitted_settings() == expected


def test_final_fit_uses_the_test_window(recommenders):
    original, perturbed = recommenders
    assert not original.recommend("u002").equals(perturbed.recommend("u002"))


def test_fits_at_the_validation_cutoff_ignore_the_validation_window(validation_splits):
    original, perturbed = validation_splits

    assert original.fits["stack"].member
    for name, fit in original.fits.items():
        assert codec.encode(fit.member).data == codec.encode(perturbed.fits[name].member).data


def test_validation_ndcg_decreases_if_the_validation_window_is_perturbed(validation_splits):
    original_ndcg, perturbed_ndcg = (
        score_models(split.holdout, split.fits, None, ONE_THREAD).ndcg["slim_trend"].mean()
        for split in validation_splits
    )
    assert original_ndcg > 1.5 * perturbed_ndcg
