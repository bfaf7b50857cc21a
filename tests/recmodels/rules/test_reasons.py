from datetime import datetime, timedelta
from typing import NamedTuple

import numpy as np
import polars as pl
import pytest

from nightrec.recmodels import Recommender
from tests.recmodels.shop import (
    EVENTS,
    SAMPLE_USERS,
    USERS,
    fit_recommender,
    get_default_recommender,
)

pytestmark = pytest.mark.xdist_group("reasons")
LAST_ORDER_TIME = datetime(2025, 12, 31, 23, 30)


class Exclusions(NamedTuple):
    """A recommender, and three excluded items that would otherwise appear in u001's reasons."""

    recommender: Recommender
    returned_item: str
    denied_item: str
    unavailable_item: str


def build_orders(user, item, ages_days, quantity=1):
    times = [LAST_ORDER_TIME - timedelta(age) for age in ages_days]
    rows = pl.DataFrame({"user": user, "item": item, "time": times, "quantity": quantity})
    return rows.with_columns(order=pl.col("time").cast(pl.String))


def append_to_shop_events(*orders):
    events = EVENTS.select("user", "item", "time", quantity=pl.lit(1, pl.Int64), order=None)
    return pl.concat([events, *orders], how="vertical_relaxed")


def collect_listed_and_cited_items(rows):
    return {*rows["item_id"], *rows["because"].explode()}


@pytest.fixture(scope="module")
def exclusions():
    default = get_default_recommender()
    cited_items = default.recommend("u001")["because"].explode().drop_nulls()
    most_cited_items = cited_items.value_counts().sort("count", "because")["because"][-3:]
    returned_item, denied_item, unavailable_item = most_cited_items
    items = default.fold.catalogue.ids.to_frame("item")
    recommender = fit_recommender(
        append_to_shop_events(build_orders("u001", returned_item, [0], quantity=-99)),
        shelves={kind: {"kind": kind} for kind in ("again", "together")},
        quantity="quantity",
        lists={"deny": [denied_item], "repeats": True},
        items=items.with_columns(stock=pl.col("item") != unavailable_item),
        available="stock",
        title=None,
        category=None,
    )
    return Exclusions(recommender, returned_item, denied_item, unavailable_item)


def test_because_column_contains_the_largest_terms_of_the_published_score():
    recommender = get_default_recommender()
    slim_trend = recommender.members["slim_trend"]
    item_ids = recommender.fold.catalogue.ids
    user = recommender.fold.users.take(slice(1, 2))
    history = user.apply_decay(slim_trend.memory_days).toarray()[0]
    weights = recommender.members["slim"].weights.toarray()
    rows = recommender.recommend("u001", 100).filter(source="slim_trend")
    rows = rows.filter(pl.col("item_id").is_in(EVENTS["item"].implode()))  # No cold-start items.
    assert rows["because"].list.len().max() == 3
    for item, because, reason in rows["item_id", "because", "reason"].rows():
        item_index = item_ids.index_of(item)
        terms = history * weights[:, item_index]
        if because:
            cited_count = min(3, np.count_nonzero(terms))
            assert terms.sum() > slim_trend.prior[item_index]
            assert because == item_ids[np.argsort(-terms)[:cited_count]].to_list()
            assert reason.partition("goes with ")[2] in recommender.labels(because)
        else:
            assert "goes with" not in (reason or "")


@pytest.mark.parametrize("members", [(), ("slim", "stack")])
def test_trending_item_has_a_trend_reason_without_citations(members):
    orders = [build_orders(user, "hit", [0]) for user in USERS["user"][100:400]]
    orders.append(build_orders("u099", "hit", [40]))
    recommender = fit_recommender(append_to_shop_events(*orders), members)
    rows = recommender.recommend_many(SAMPLE_USERS).filter(item_id="hit")
    assert rows.height > 30
    assert rows["reason"].str.contains(r"^rising: \d+ times its usual rate").all()
    trend_only_rows = rows.filter(~pl.col("reason").str.contains("goes with"))
    assert trend_only_rows["because"].list.len().sum() == 0


@pytest.mark.parametrize(
    ("timezone", "local_date"), [("UTC", "28 December"), ("Asia/Tokyo", "29 December")]
)
def test_repeat_reason_reports_the_distinct_order_count_and_the_local_date(timezone, local_date):
    orders = build_orders("u001", "tea", range(3, 57, 3))
    second_lines = orders.head(2).with_columns(quantity=pl.lit(5))
    events = append_to_shop_events(orders, second_lines)
    recommender = fit_recommender(
        events.with_columns(pl.col("time").dt.replace_time_zone("UTC")),
        use=(),
        shelves={"again": {"kind": "again"}},
        order="order",
        quantity="quantity",
        timezone=timezone,
        lists={"repeats": True},
    )
    for rows in (recommender.recommend("u001"), recommender.shelf("again", "u001")):
        row = rows.filter(item_id="tea").row(0, named=True)
        assert row["reason"] == f"ordered 18 times, last on {local_date}"
        assert row["because"] == ["tea"]
    assert "ordered 18 times" in recommender.explain("u001", "tea").reason


@pytest.mark.parametrize(
    ("method", "arguments"), [("recommend", ["u001", 200]), ("shelf", ["again", "u001", 200])]
)
def test_returned_denied_and_unavailable_items_are_not_listed_or_cited(
    exclusions, method, arguments
):
    recommender, *excluded_items = exclusions
    items = collect_listed_and_cited_items(getattr(recommender, method)(*arguments))
    assert len(items) > 2
    assert items.isdisjoint(excluded_items)


def test_denied_and_unavailable_basket_items_are_not_listed_or_cited(exclusions):
    excluded_items = [exclusions.denied_item, exclusions.unavailable_item]
    rows = exclusions.recommender.together([*excluded_items, "i001"])
    items = collect_listed_and_cited_items(rows)
    assert len(items) > 2
    assert items.isdisjoint(excluded_items)


def test_audience_excludes_the_user_who_returned_the_item(exclusions):
    assert "u001" not in exclusions.recommender.audience(exclusions.returned_item, 500)["user_id"]


def test_explain_reports_that_the_user_returned_the_item(exclusions):
    assert "returned it" in exclusions.recommender.explain("u001", exclusions.returned_item).reason
