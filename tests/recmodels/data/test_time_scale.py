"""Tests that the time scale depends on the item turnover rate, and not on the log's length."""

from datetime import timedelta

import polars as pl
import pytest

from nightrec.recmodels.data import EventLog, to_epoch_days
from nightrec.recmodels.data.windows import plan_windows
from nightrec.schemas import ModelConfig
from tests.recmodels.training_runs import CUTOFF, get_shop_events, simulate_news_events

pytestmark = pytest.mark.parametrize("day_count", [14, 200])


def plan_default_windows(events):
    log = EventLog.from_frame(events.filter(pl.col("time") < CUTOFF))
    return plan_windows(log, to_epoch_days(CUTOFF), ModelConfig())


def test_news_log_yields_windows_with_a_one_day_horizon(day_count):
    windows = plan_default_windows(simulate_news_events(day_count))[:-1]

    assert {window.end - window.start for window in windows} == {1}
    assert {window.time_scale for window in windows} == {1 / 14}


def test_shop_log_yields_a_time_scale_of_one(day_count):
    events = get_shop_events().filter(pl.col("time") > CUTOFF - timedelta(day_count))
    assert plan_default_windows(events)[0].time_scale == 1
