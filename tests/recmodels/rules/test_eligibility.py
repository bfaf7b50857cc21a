from datetime import datetime

import polars as pl
import pytest

from tests.recmodels.shop import (
    EVENTS,
    ITEMS,
    SAMPLE_USERS,
    USERS,
    fit_recommender,
    get_default_recommender,
    join_attributes,
)

pytestmark = pytest.mark.xdist_group("eligibility")
SAME_MARKET = "user.region = item.market"
LIST_LENGTH = 10
BEST_SELLER = EVENTS["item"].mode().min()


@pytest.fixture(scope="module", params=[("slim",), ("slim", "stack")], ids="+".join)
def market_recommender(request):
    shelves = {"again": {"kind": "again"}, "local": {"kind": "popular", "by": "region"}}
    lists = {"where": SAME_MARKET, "length": LIST_LENGTH}
    return fit_recommender(use=request.param, lists=lists, shelves=shelves)


@pytest.fixture(scope="module")
def events_with_discontinued_item():
    return EVENTS.filter(
        (pl.col("item") != BEST_SELLER) | (pl.col("time") < datetime(2025, 12, 10))
    )


def test_user_condition_preserves_the_list_length(market_recommender):
    rows = market_recommender.recommend_many(SAMPLE_USERS)
    assert rows.height == len(SAMPLE_USERS) * LIST_LENGTH


@pytest.mark.parametrize(
    ("method", "arguments"),
    [("recommend_many", [SAMPLE_USERS]), ("audience", ["i004"]), ("shelf", ["again", "u001"])],
)
def test_results_for_known_users_satisfy_the_user_condition(market_recommender, method, arguments):
    rows = join_attributes(getattr(market_recommender, method)(*arguments))
    assert rows.height > 0
    assert rows["region"].to_list() == rows["market"].to_list()


def test_user_condition_reads_the_group_of_a_popular_shelf(market_recommender):
    rows = join_attributes(market_recommender.shelf("local", "east"))
    assert set(rows["market"]) == {"east"}


def test_user_condition_reads_the_attributes_of_a_request(market_recommender):
    rows = market_recommender.recommend(attributes={"Region": "east"}).drop("user_id")
    assert set(join_attributes(rows)["market"]) == {"east"}


def test_rank_marks_items_that_fail_the_condition_as_unranked(market_recommender):
    rows = market_recommender.rank("u001", ITEMS["item"][:8])
    ranked_rows = join_attributes(rows.filter(pl.col("source") != "unranked"))
    assert ranked_rows["market"].to_list() == [USERS["region"][1]] * 2


def test_explain_reports_the_condition_that_an_item_fails(market_recommender):
    item = ITEMS.filter(pl.col("market") != USERS["region"][1])["item"][0]
    assert "fails lists.where" in market_recommender.explain("u001", item).reason


def test_item_condition_equals_an_allow_list_of_the_matching_items():
    recommender = fit_recommender(lists={"where": "item.price < 12 AND NOT item.promoted"})
    matching_items = ITEMS.filter(pl.col("price") < 12, promoted="no")["item"]
    unrestricted = get_default_recommender()
    expected_lists = unrestricted.recommend_many(SAMPLE_USERS, allow=matching_items)
    assert recommender.recommend_many(SAMPLE_USERS).equals(expected_lists)
    assert recommender.similar("i005").equals(unrestricted.similar("i005", allow=matching_items))


def test_discontinued_item_is_excluded_from_lists_and_similar_items(events_with_discontinued_item):
    recommender = fit_recommender(events_with_discontinued_item)
    assert BEST_SELLER not in recommender.recommend(k=200)["item_id"]
    assert BEST_SELLER not in recommender.build_similar_items()["similar_item_id"]
    assert "stopped selling" in recommender.explain("nobody", BEST_SELLER).reason


def test_keep_stopped_retains_a_discontinued_item(events_with_discontinued_item):
    recommender = fit_recommender(events_with_discontinued_item, lists={"keep_stopped": True})
    assert BEST_SELLER in recommender.recommend(k=200)["item_id"]
    assert BEST_SELLER in recommender.build_similar_items()["similar_item_id"]


def test_period_without_any_events_does_not_mark_items_as_discontinued():
    trends_after_gap = fit_recommender(use=(), as_of="2026-01-25").fold.trends
    baseline_count = get_default_recommender().fold.trends.is_discontinued.sum()
    assert trends_after_gap.is_discontinued.sum() <= baseline_count + 2
