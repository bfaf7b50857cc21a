"""Builders of small logs and folds, from rows of (user, item, days after `START`)."""

from datetime import UTC, datetime, timedelta

import polars as pl

from nightrec.recmodels.data import AttributeTables, EventLog, Fold, to_epoch_days
from nightrec.schemas.config import EventsConfig

START = datetime(2026, 1, 1, tzinfo=UTC)
START_DAY = to_epoch_days(START)


def build_log(rows, extra_columns=(), **event_settings):
    schema = ["user_id", "item_id", "time", *extra_columns]
    events = pl.DataFrame(rows, schema, orient="row", infer_schema_length=None)
    times = pl.Series("time", [START + timedelta(day) for day in events["time"]])
    return EventLog.from_frame(events.with_columns(times), EventsConfig(**event_settings))


def build_fold(rows, cutoff_day, extra_columns=(), items=None, **event_settings):
    log = build_log(rows, extra_columns, **event_settings)
    return Fold.from_log(log, AttributeTables(items), START_DAY + cutoff_day)
