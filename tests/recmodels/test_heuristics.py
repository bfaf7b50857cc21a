"""Tests that the heuristics limit attacks, retain honest data, and count what they affect."""

from dataclasses import replace
from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest

from nightrec.recmodels import Recommender
from nightrec.recmodels.data import lookup_indices
from nightrec.recmodels.members import Context
from nightrec.recmodels.members.slim import SlimMember
from tests.recmodels.shop import (
    EVENTS,
    ITEMS,
    SAMPLE_USERS,
    fit_recommender,
    get_default_recommender,
)

pytestmark = pytest.mark.xdist_group("heuristics")
LAST_DAY = datetime(2025, 12, 31, 12)
BEST_SELLER = EVENTS["item"].mode().min()
ITEMS_BY_POPULARITY = EVENTS["item"].value_counts().sort("count", "item")["item"].to_list()
SERIES = [f"volume{index}" for index in range(12)]
NICHE_ITEMS = ITEMS_BY_POPULARITY[:20]
RING_ITEMS = NICHE_ITEMS + ITEMS_BY_POPULARITY[-10:]


def append_events(users, items, days_ago=(0,), events=EVENTS, **values):
    """Return `events` and an event for each combination of `users`, `items` and `days_ago`."""
    rows = [
        {"user": user, "item": item, "time": LAST_DAY - timedelta(days), **values}
        for user in users
        for item in items
        for days in days_ago
    ]
    return pl.concat([events, pl.DataFrame(rows)], how="diagonal_relaxed")


def create_user_ids(count):
    return [f"extra{index}" for index in range(count)]


def get_user_counts(recommender, items):
    fold = recommender.fold
    return fold.trends.users[lookup_indices(fold.catalogue.ids, items)]


@pytest.fixture(scope="module")
def rated_recommender():
    """Return a recommender whose log has 70 one-star ratings of a copy of the best seller."""
    copy = ITEMS.filter(item=BEST_SELLER).with_columns(item=pl.lit("disliked"))
    events = EVENTS.with_columns(stars=4 + pl.int_range(pl.len()) % 2)
    events = append_events(create_user_ids(70), ["disliked"], events=events, stars=1)
    shelves = {"local": {"kind": "popular", "by": "item.category"}}
    return fit_recommender(events, shelves=shelves, rating="stars", items=pl.concat([ITEMS, copy]))


@pytest.fixture(scope="module")
def events_with_stockout():
    is_before_stockout = pl.col("time") < LAST_DAY - timedelta(21)
    return EVENTS.filter((pl.col("item") != BEST_SELLER) | is_before_stockout)


def test_item_with_only_low_ratings_is_in_no_list(rated_recommender):
    rows = rated_recommender.recommend_many([*SAMPLE_USERS, "visitor"])
    assert "disliked" not in rows["item_id"]


def test_item_with_only_low_ratings_is_not_a_cold_start_item(rated_recommender):
    items = rated_recommender.members["content"].cold_start_items
    assert "disliked" not in rated_recommender.fold.catalogue.ids.gather(items)


def test_item_with_only_low_ratings_is_not_popular_in_its_category(rated_recommender):
    category = ITEMS.filter(item=BEST_SELLER)["category"].item()
    assert "disliked" not in rated_recommender.shelf("local", category)["item_id"].head(5)


def test_saved_recommender_retains_the_threshold_and_the_count(rated_recommender, tmp_path):
    rated_recommender.save(tmp_path)
    counts = Recommender.load(tmp_path).heuristics
    assert counts.like_rating == 2.5
    assert counts.low_rating_events == 70


@pytest.mark.parametrize(
    ("users", "items", "days_ago"),
    [
        pytest.param(create_user_ids(10), SERIES[:6], [0], id="fans of a new series"),
        pytest.param(create_user_ids(5), SERIES, [0], id="fans of a long series"),
        pytest.param(SAMPLE_USERS[:5], SERIES, [0], id="regular customers buy a series"),
        pytest.param(create_user_ids(2), RING_ITEMS, [0], id="two colleagues"),
        pytest.param(create_user_ids(1), ITEMS_BY_POPULARITY, [0, 7, 14], id="wholesaler"),
    ],
)
def test_honest_users_count_for_each_of_their_items(users, items, days_ago):
    recommender = fit_recommender(append_events(users, items, days_ago), use=())
    expected = [EVENTS.filter(item=item)["user"].n_unique() + len(users) for item in items]
    assert get_user_counts(recommender, items).tolist() == expected
    assert recommender.heuristics.bot_users == 0


def test_shilling_ring_is_excluded_and_counted():
    counts = fit_recommender(append_events(create_user_ids(3), RING_ITEMS), use=()).heuristics
    assert counts.bot_users == 3
    assert counts.bot_events == 3 * len(RING_ITEMS)


def test_accounts_with_identical_purchases_are_not_a_ring():
    events = append_events(create_user_ids(3), RING_ITEMS).with_columns(units=1)
    assert fit_recommender(events, use=(), quantity="units").heuristics.bot_users == 0


@pytest.mark.parametrize("crawler_count", [1, 2])
def test_crawlers_do_not_put_their_items_in_other_lists(crawler_count):
    events = append_events(create_user_ids(crawler_count), RING_ITEMS, np.arange(0, 40, 0.5))
    recommender = fit_recommender(events, shelves={"together": {"kind": "together"}})
    assert recommender.heuristics.down_weighted_users == crawler_count
    assert recommender.recommend_many(SAMPLE_USERS)["item_id"].is_in(NICHE_ITEMS).mean() < 0.01
    assert not recommender.shelf("together", RING_ITEMS[-1])["item_id"][:5].is_in(NICHE_ITEMS).any()


def test_weekly_orders_of_one_buyer_keep_items_listed():
    items = ITEMS_BY_POPULARITY[-12:]
    is_early = pl.col("time") < LAST_DAY - timedelta(28)
    events = EVENTS.filter(~pl.col("item").is_in(items) | is_early)
    recommender = fit_recommender(append_events(["trade"], items, range(6, 56, 7), events), use=())
    assert set(recommender.recommend(allow=items)["item_id"]) == set(items)


def test_item_without_recent_events_is_counted_as_discontinued(events_with_stockout):
    recommender = fit_recommender(events_with_stockout, use=())
    assert recommender.heuristics.discontinued_items == 1


def test_restocked_item_is_listed_if_the_table_marks_it_available(events_with_stockout):
    items = ITEMS.with_columns(stock=(pl.col("item") != NICHE_ITEMS[0]).cast(int))
    recommender = fit_recommender(events_with_stockout, use=(), items=items, available="stock")
    assert BEST_SELLER in recommender.recommend(k=200)["item_id"]
    assert recommender.heuristics.discontinued_items == 0
    assert recommender.heuristics.unavailable_items == 1


def test_slim_half_life_is_multiplied_by_the_time_scale():
    fold = get_default_recommender().fold

    def fit_weights(time_scale, half_life_days):
        settings = SlimMember.Settings(half_life_days=half_life_days)
        return SlimMember.fit(replace(fold, time_scale=time_scale), settings, Context()).weights

    np.testing.assert_array_equal(fit_weights(0.25, 80).toarray(), fit_weights(1, 20).toarray())


def test_restocked_item_is_listed_after_one_sale(events_with_stockout):
    events = append_events(["buyer"], [BEST_SELLER], events=events_with_stockout)
    assert BEST_SELLER in fit_recommender(events, use=()).recommend(k=200)["item_id"]
