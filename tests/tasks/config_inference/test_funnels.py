"""Tests of the config that `init` proposes for a log of views, carts and purchases."""

import polars as pl
import pytest

from nightrec.recmodels.data.funnel_simulator import FunnelShop
from nightrec.recmodels.data.simulator import ShopSize
from nightrec.schemas.config_file import load_config
from nightrec.tasks.config_inference.event_types import infer_event_rules
from nightrec.tasks.config_inference.funnel_stages import find_stages
from nightrec.tasks.config_inference.proposal import propose_config
from nightrec.tasks.config_inference.shelves import propose_shelves

SHOP = FunnelShop(ShopSize(users=100, items=60, clicks=1200, days=2))
PURCHASE_TOTAL = pl.when(event="purchase").then(pl.col("revenue").sum().over("order"))


@pytest.fixture(scope="module")
def events():
    return SHOP.simulate_events().drop("rating")


@pytest.fixture(scope="module")
def items():
    """Return an item table with a complete `category_id`, and a `category_code` with nulls."""
    table = SHOP.build_item_table()
    category_id = pl.col("category").rank("dense") + 2144415922528452715
    return table.select(
        "item",
        category_id=category_id,
        category_code=pl.when(category_id % 3 > 0).then("category"),
    )


def propose_config_for_frames(directory, events, items=None):
    events.write_parquet(directory / "events.parquet")
    if items is not None:
        items.write_parquet(directory / "items.parquet")
    return propose_config(str(directory / "events.parquet"), directory)


def infer_rules(event_types):
    types = pl.Series(event_types)
    return infer_event_rules(types, types, types.clear(len(types)))[0]


@pytest.fixture(scope="module")
def config(tmp_path_factory, events, items):
    directory = tmp_path_factory.mktemp("funnel")
    path = directory / "nightrec.toml"
    path.write_text(propose_config_for_frames(directory, events, items).toml)
    return load_config(path)


@pytest.mark.parametrize(
    "weights",
    [
        {"view_item": 1, "remove_from_cart": 0, "view_cart": 1, "add_to_wishlist": 2}
        | {"add_to_cart": 3, "begin_checkout": 4, "purchase": 5},
        {"Product Viewed": 1, "Product Removed": 0, "Product Added to Wishlist": 2}
        | {"Product Added": 3, "Checkout Started": 4, "Order Completed": 5},
        {"view": 1, "addtocart": 3, "transaction": 5},
        {"pv": 1, "fav": 2, "cart": 3, "buy": 5},
        {"clicks": 1, "carts": 3, "orders": 5},
        {"ViewContent": 1, "AddToCart": 3, "InitiateCheckout": 4, "Purchase": 5},
    ],
    ids=["ga4", "segment", "retailrocket", "taobao", "otto", "meta"],
)
def test_event_rules_follow_the_funnel_stages(weights):
    assert infer_rules(list(weights)) == {
        "weights": weights,
        "seen": [name for name, weight in weights.items() if weight == 5],
        "target": [name for name, weight in weights.items() if weight >= 3],
    }


def test_list_view_is_an_impression():
    rules = infer_rules(["view_item_list", "view_item", "purchase"])
    assert rules["impressions"] == ["view_item_list"]
    assert "view_item_list" not in rules["weights"]


def test_refund_is_a_reversal_and_cart_removal_is_not():
    rules = infer_rules(["view", "cart", "removefromcart", "Order Completed", "Order Refunded"])
    assert rules["reversals"] == ["Order Refunded"]
    assert rules["weights"]["removefromcart"] == 0


@pytest.mark.parametrize(
    "event_types", [["view", "click"], ["view", "fav"], ["purchase"], ["checkout", "order"]]
)
def test_types_without_a_funnel_produce_no_event_rules(event_types):
    assert infer_rules(event_types) == {}


def test_session_order_and_value_columns_are_proposed(config):
    assert config.logs.session == "session"
    assert config.logs.order == "order"
    assert config.logs.value == "revenue"


def test_three_shelves_are_proposed(config):
    shelves = {shelf.kind: shelf for shelf in config.shelves.values()}
    assert shelves.keys() == {"next", "recent", "together"}
    assert shelves["recent"].events == ("cart",)
    assert shelves["together"].events == ("purchase",)
    assert shelves["together"].where == "item.category_id != with_item.category_id"
    assert shelves["together"].category_backoff


def test_abandoned_cart_shelf_includes_unfinished_checkouts():
    stages = find_stages(["view_item", "add_to_cart", "begin_checkout", "purchase"])
    shelf = propose_shelves(stages, has_clock_times=True, category=None)["left_in_cart"]
    assert shelf["events"] == ["add_to_cart", "begin_checkout"]


def test_funnel_has_no_category_cap(config):
    assert config.lists.max_per_category is None


def test_complete_category_column_of_the_log_is_preferred(tmp_path, events, items):
    proposal = propose_config_for_frames(tmp_path, events.join(items, on="item"))
    assert proposal.items["category"] == "category_id"


def test_category_name_with_a_space_is_quoted_in_the_rule(tmp_path, events):
    items = SHOP.build_item_table().rename({"category": "Product Category"})
    shelf = propose_config_for_frames(tmp_path, events, items).shelves["cross_sell"]
    assert shelf["where"] == 'item."Product Category" != with_item."Product Category"'


@pytest.mark.parametrize(
    "session",
    [pl.lit("s"), pl.int_range(pl.len()), pl.int_range(pl.len()) % 7],
    ids=["constant", "unique", "shared by users"],
)
def test_invalid_session_column_is_neither_session_nor_order(tmp_path, events, session):
    logs = propose_config_for_frames(
        tmp_path, events.drop("order").with_columns(session=session)
    ).logs
    assert not logs.keys() & {"session", "order"}


@pytest.mark.parametrize(
    "columns",
    [{"revenue": PURCHASE_TOTAL}, {"revenue": None, "price": "revenue", "quantity": 2}],
    ids=["order total", "unit price"],
)
def test_column_that_is_not_the_value_of_a_row_is_not_proposed(tmp_path, events, columns):
    assert "value" not in propose_config_for_frames(tmp_path, events.with_columns(**columns)).logs


def test_log_with_dates_only_has_no_next_shelf(tmp_path, events):
    proposal = propose_config_for_frames(tmp_path, events.with_columns(pl.col("time").dt.date()))
    assert list(proposal.shelves) == ["left_in_cart", "cross_sell"]


def test_purchases_without_items_produce_a_warning(tmp_path, events):
    events = events.with_columns(item=pl.when(pl.col("event") != "purchase").then("item"))
    assert (
        "`purchase` rows have no item"
        in propose_config_for_frames(tmp_path, events).doubts["event"]
    )


def test_log_without_a_funnel_has_no_funnel_keys(tmp_path, events, items):
    proposal = propose_config_for_frames(tmp_path, events.drop("event", "order"), items)
    assert not proposal.logs.keys() & {"session", "value"}
    assert proposal.items["category"] == "category_code"
    assert proposal.shelves == {}


@pytest.mark.parametrize(
    ("name", "target", "session"),
    [
        ("rees46-electronics", ["cart", "purchase"], "session"),
        ("retailrocket", ["addtocart", "transaction"], None),
    ],
)
def test_funnel_is_recognized_in_public_logs(public_data, tmp_path, name, target, session):
    proposal = propose_config(str(public_data / name), tmp_path)
    assert proposal.event_rules["target"] == target
    assert proposal.logs.get("session") == session
