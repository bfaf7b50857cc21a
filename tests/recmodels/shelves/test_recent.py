"""The `recent` shelf, as a list of abandoned carts and of a user's own items."""

import pytest

from nightrec.recmodels import Recommender
from nightrec.tasks.release.validity import ListCounts, check_shelf
from tests.recmodels.shelves.shelf_builders import END, build_events, fit_shelf_recommender
from tests.recmodels.shop import COLUMN_OPTIONS

pytestmark = pytest.mark.xdist_group("recent_shelf")

ROWS = [
    ("ann", "older", 9.5, "cart"),
    ("ann", "older", 0.5, "view"),
    ("ann", "newer", 2.5, "cart"),
    ("ann", "only viewed", 1.5, "view"),
    ("bob", "bought", 5.5, "cart"),
    ("bob", "bought", 4.5, "purchase"),
    ("bob", "bought at once", 3.5, "cart"),
    ("bob", "bought at once", 3.5, "purchase"),
    ("cy", "bought", 8.5, "purchase"),
    ("cy", "bought", 1.5, "cart"),
    ("dee", "older", 45.5, "cart"),
    ("eve", "older", 6.5, "cart"),
    ("eve", "newer", 6.5, "cart"),
    ("eve", "older", 5.5, "remove"),
    ("eve", "newer", 5.5, "remove"),
    ("eve", "newer", 4.5, "cart"),
]


@pytest.fixture(scope="module")
def recommender():
    return Recommender.fit(
        build_events(ROWS, "event"),
        **COLUMN_OPTIONS,
        event="event",
        as_of=END.date(),
        models={"use": []},
        lists={"keep_stopped": True},
        events={
            "weights": {"view": 1, "cart": 3, "purchase": 5},
            "seen": ["view", "purchase"],
            "reversals": ["remove"],
        },
        shelves={
            "cart": {"kind": "recent", "events": ["Cart"]},
            "old_cart": {"kind": "recent", "events": ["cart"], "max_age_days": 60},
            "last_hours": {"kind": "recent", "max_age_days": 0.1},
            "all": {"kind": "recent"},
        },
    )


def test_abandoned_carts_are_listed_newest_first_with_their_dates_and_no_padding(recommender):
    assert recommender.shelf("cart", "ann").select("item_id", "reason", "because").rows() == [
        ("newer", "added to cart on 29 December", ["newer"]),
        ("older", "added to cart on 22 December", ["older"]),
    ]


def test_a_purchase_at_or_after_the_last_cart_removes_the_item(recommender):
    assert recommender.shelf("cart", "bob").is_empty()


def test_a_cart_after_a_purchase_is_listed_with_the_cart_as_its_reason(recommender):
    rows = recommender.shelf("cart", "cy").select("item_id", "reason").rows()
    assert rows == [("bought", "added to cart on 30 December")]


@pytest.mark.parametrize(("shelf", "expected"), [("cart", []), ("old_cart", ["older"])])
def test_a_cart_expires_at_max_age_days(recommender, shelf, expected):
    assert recommender.shelf(shelf, "dee")["item_id"].to_list() == expected


def test_a_reversal_removes_an_item_until_its_next_cart(recommender):
    assert recommender.shelf("cart", "eve")["item_id"].to_list() == ["newer"]


def test_without_events_every_type_orders_the_items(recommender):
    assert recommender.shelf("all", "ann")["item_id"].to_list() == ["older", "only viewed", "newer"]


def test_a_shelf_with_no_qualifying_event_passes_the_validity_check(recommender):
    check = check_shelf(ListCounts(), recommender, "last_hours")
    assert check.passed
    assert "no event qualifies" in check.detail


def test_an_unknown_user_has_no_rows(recommender):
    assert recommender.shelf("cart", "unknown").is_empty()


def test_a_purchase_removes_a_cart_if_the_types_have_no_weights():
    recommender = fit_shelf_recommender(
        build_events(ROWS, "event"), {"kind": "recent", "events": ["cart"]}, event="event"
    )
    assert recommender.shelf("tested", "bob").is_empty()
