import pytest

from tests.recmodels.shelves.shelf_builders import SHELF_NAME, build_events, fit_shelf_recommender
from tests.recmodels.shop import fit_recommender, join_attributes


@pytest.fixture(scope="module")
def device_recommender():
    """Return a recommender with a `popular` shelf that is grouped by the `device` context.

    Every user's latest device is "desk", so "phone" occurs only in the context of earlier events.
    """
    rows = [(f"u{user}", "case", 3.0, "phone") for user in range(30)]
    rows += [(f"u{user}", "mouse", 2.0, "desk") for user in range(50)]
    settings = {"kind": "popular", "by": "device"}
    return fit_shelf_recommender(build_events(rows, "device"), settings, context=["device"])


@pytest.mark.parametrize(("device", "expected_item"), [("phone", "case"), ("desk", "mouse")])
def test_context_groups_use_the_context_of_each_event(device_recommender, device, expected_item):
    row = device_recommender.shelf(SHELF_NAME, device).row(0, named=True)
    assert row["device"] == device
    assert row["item_id"] == expected_item
    assert row["source"] == "popular"


def test_an_unknown_group_falls_back_to_the_global_list(device_recommender):
    row = device_recommender.shelf(SHELF_NAME, "watch").row(0, named=True)
    assert row["device"] == "watch"
    assert row["item_id"] == "mouse"
    assert row["source"] == "trending"


def test_a_category_group_lists_the_global_ranking_within_the_category():
    recommender = fit_recommender(use=(), shelves={"aisle": {"kind": "popular", "by": "category"}})
    global_list = join_attributes(recommender.recommend(k=200).drop("user_id")).sort("rank")
    expected = global_list.filter(category="lamp")["item_id"]
    listed_items = recommender.shelf("aisle", "lamp")["item_id"]
    assert set(listed_items) == set(expected)
    assert set(listed_items[:5]) == set(expected[:5])
