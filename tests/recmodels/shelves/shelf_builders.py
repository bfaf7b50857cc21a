"""Builders of single-shelf recommenders, from rows of (user, item, age in days)."""

from datetime import datetime

import polars as pl

from nightrec.recmodels import Recommender
from tests.recmodels.shop import COLUMN_OPTIONS

END = datetime(2026, 1, 1)
SHELF_NAME = "tested"


def build_events(rows, *extra_columns):
    events = pl.DataFrame(rows, ["user", "item", "time", *extra_columns], orient="row")
    return events.with_columns(time=END - pl.duration(hours=(24 * pl.col("time")).cast(int)))


def fit_shelf_recommender(events, settings, /, **options):
    shelves = {SHELF_NAME: settings}
    return Recommender.fit(events, **COLUMN_OPTIONS, models={"use": []}, shelves=shelves, **options)
