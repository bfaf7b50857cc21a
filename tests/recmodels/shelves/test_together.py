import pytest

from nightrec.schemas import ConfigError
from tests.recmodels.shelves.shelf_builders import build_events, fit_shelf_recommender
from tests.recmodels.shop import get_default_recommender

BASKETS = [("torch", "battery"), ("gin", "tonic"), ("gin", "lime")]


@pytest.fixture(scope="module")
def events():
    """Return order events in which each user orders the first two `BASKETS` on one day.

    Every second user also orders the third basket.
    """
    rows = [
        (f"u{user}", item, user % 9 + 0.5, f"{user}-{order}")
        for user in range(40)
        for order, basket in enumerate(BASKETS[: 2 + user % 2])
        for item in basket
    ]
    return build_events(rows, "order")


@pytest.fixture(scope="module")
def recommender(events):
    return fit_shelf_recommender(events, {"kind": "together"}, order="order")


def test_shelf_ranks_items_by_shared_orders_not_shared_users(recommender):
    rows = recommender.together("gin")
    assert rows["with_item_id", "item_id"].rows() == [("gin", "tonic"), ("gin", "lime")]


def test_basket_query_cites_the_co_occurring_basket_item_in_each_reason(recommender):
    rows = recommender.together(["gin", "torch", "tonic", "unknown"])
    assert dict(rows["item_id", "reason"].rows()) == {
        "battery": "often taken with torch",
        "lime": "often taken with gin",
    }


def test_events_without_order_ids_are_grouped_by_user_and_day(events):
    assert (
        "battery" in fit_shelf_recommender(events, {"kind": "together"}).together("gin")["item_id"]
    )


def test_together_raises_config_error_if_the_shelf_is_not_configured():
    with pytest.raises(ConfigError, match='kind "together"'):
        get_default_recommender().together("i001")
