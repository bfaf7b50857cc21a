import numpy as np
import polars as pl
import pytest

from nightrec.recmodels.data.funnel_simulator import VISITOR_ID_PREFIX, FunnelShop
from nightrec.recmodels.data.simulator import ShopSize

SIZE = ShopSize(users=200, items=240, clicks=8000, days=10)
ITEM_INDEX = pl.col("item").str.slice(1).cast(int)


@pytest.fixture(scope="module")
def shop():
    return FunnelShop(SIZE)


@pytest.fixture(scope="module")
def events(shop):
    return shop.simulate_events()


def test_view_count_is_near_the_requested_size(events):
    assert events.filter(event="view").height == pytest.approx(SIZE.clicks, rel=0.1)


def test_day_is_independent_of_the_simulation_order(shop, events):
    expected = events.filter(pl.col("time").dt.date() == shop.get_date(7))
    assert FunnelShop(SIZE).simulate_day(7).equals(expected)


def test_impressions_leave_the_other_events_unchanged(shop):
    events = shop.simulate_day(3, impressions=True)
    assert "impression" in events["event"]
    assert events.filter(pl.col("event") != "impression").equals(shop.simulate_day(3))


@pytest.mark.parametrize(("earlier_type", "later_type"), [("view", "cart"), ("cart", "purchase")])
def test_funnel_stage_follows_the_previous_stage(events, earlier_type, later_type):
    is_earlier_type = pl.col("event") == earlier_type
    counts = events.with_columns(count=is_earlier_type.cum_sum().over("user", "item"))
    assert counts.filter(event=later_type)["count"].min() == 1


def test_some_carts_are_abandoned_and_some_are_purchased_on_a_later_day(events):
    purchases = events.filter(event="purchase")
    carts = events.filter(event="cart").join(purchases, on=["user", "item"], how="left")
    is_later_day = carts["time_right"].dt.date() > carts["time"].dt.date()
    assert 0.2 < carts["time_right"].is_null().mean() < 0.6
    assert is_later_day.sum() > 20


def test_only_purchases_have_revenue_and_it_equals_the_price(shop, events):
    rows = events.join(shop.build_item_table(), on="item")
    expected = rows.select(pl.when(event="purchase").then("price")).to_series()
    assert rows["revenue"].equals(expected)


def test_most_user_ids_are_visitors_with_one_session(events):
    session_counts = events.group_by("user").agg(pl.col("session").n_unique())
    visitors = session_counts.filter(pl.col("user").str.starts_with(VISITOR_ID_PREFIX))
    assert visitors.height > 0.8 * session_counts.height
    assert visitors["session"].max() == 1


def test_next_view_is_usually_a_link_of_the_previous_view(shop, events):
    views = events.filter(event="view")
    pairs = views.select(ITEM_INDEX, previous=ITEM_INDEX.shift().over("session")).drop_nulls()
    is_link = shop.links[pairs["previous"].to_numpy()] == pairs["item"].to_numpy()[:, None]
    assert is_link.any(axis=1).mean() > 0.5


def test_complements_from_another_category_are_purchased_together(shop, events):
    orders = events.filter(event="purchase").group_by("order").agg(ITEM_INDEX)
    baskets = [items for items in orders["item"].to_list() if len(items) > 1]
    assert np.mean([np.isin(shop.complements[items], items).any() for items in baskets]) > 0.5
    assert (shop.category[shop.complements] != shop.category).all()
