from datetime import timedelta

import numpy as np
import polars as pl

from nightrec.recmodels.data import AttributeTables, EventLog, Fold, to_epoch_days
from nightrec.recmodels.members.demand import DemandMember
from tests.recmodels.training_runs import CUTOFF, SECONDS_PER_DAY, fit_default_member


def test_forecast_outperforms_all_decayed_counts_on_sawtooth_demand():
    """Each item's demand increases for 21 days and then drops to zero, so decayed counts lag."""
    random = np.random.default_rng(0)
    event_count = 60_000
    items = random.integers(160, size=event_count)
    days_after_cutoff = items - 140 + 21 * np.sqrt(random.random(event_count))
    seconds = pl.Series((days_after_cutoff * SECONDS_PER_DAY).astype(int))
    events = pl.select(
        user_id=pl.Series(random.integers(20_000, size=event_count)).cast(pl.String),
        item_id=pl.Series(items).cast(pl.String),
        time=CUTOFF + pl.duration(seconds=seconds),
    )
    past = events.filter(pl.col("time").is_between(CUTOFF - timedelta(120), CUTOFF, "left"))
    future = events.filter(pl.col("time").is_between(CUTOFF, CUTOFF + timedelta(14)))
    fold = Fold.from_log(EventLog.from_frame(past), AttributeTables(), to_epoch_days(CUTOFF))
    future_items = fold.catalogue.find_known_indices(future["item_id"])
    future_counts = np.bincount(future_items, minlength=len(fold.catalogue.ids))

    def count_top_10_events(scores):
        return future_counts[np.argsort(-scores)[:10]].sum()

    forecast = fit_default_member(DemandMember, fold).scores

    assert count_top_10_events(forecast) > 1.3 * max(map(count_top_10_events, fold.trends.recent))
