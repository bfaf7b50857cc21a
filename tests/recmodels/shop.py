"""Test data and recommender builders for a small simulated shop with markets and margins."""

from functools import cache

import polars as pl

from harness.projects import get_small_shop
from nightrec.recmodels import Compute, Recommender

SHOP, EVENTS = get_small_shop()
ITEMS = SHOP.build_item_table().with_columns(
    market=pl.Series(["north", "east", "south", "west"] * 50),
    margin=pl.Series([None, 0.0, 0.5, 3.0, 0.25] * 40),
    promoted=pl.Series(["no"] * 19 + ["yes"]).gather(list(range(20)) * 10),
)
USERS = SHOP.build_user_table()
COLUMN_OPTIONS = {"user": "user", "item": "item", "time": "time", "compute": Compute(1)}
TABLE_OPTIONS = {"items": ITEMS, "users": USERS, "title": "title", "category": "category"}
SAMPLE_USERS = USERS["user"][:60]


def fit_recommender(events=EVENTS, use=("slim",), shelves=None, **options):
    sections = {"models": {"use": use}, "shelves": shelves or {}}
    return Recommender.fit(events, **COLUMN_OPTIONS, **TABLE_OPTIONS | sections | options)


@cache
def get_default_recommender():
    return fit_recommender()


def join_attributes(rows, item="item_id"):
    rows = rows.join(ITEMS.drop("title"), left_on=item, right_on="item")
    return rows.join(USERS, left_on="user_id", right_on="user") if "user_id" in rows else rows
