"""Tests of the features that describe an item's users."""

import math

import pytest

from nightrec.recmodels.members.item_users import ItemUsersMember
from tests.recmodels.training_runs import build_member_request, compute_features_by_item


@pytest.fixture(scope="module")
def features():
    """Ten returning users with two items adopt "sequel", and ten new users adopt "advert"."""
    rows = []
    for index in range(10):
        rows.append((f"regular{index}", f"old{index}", "view", 400))
        rows.append((f"regular{index}", "sequel", "view", 1))
        rows.append((f"visitor{index}", "advert", "view", 1))
    return compute_features_by_item(build_member_request(ItemUsersMember, rows), "item_users")


def test_returning_user_lift_is_smoothed_ratio_to_global_fraction(features):
    decayed_count = 10 * 0.5
    expected = math.log((decayed_count + 3 * 0.5) / (decayed_count + 3) / 0.5)

    assert features["returning_user_lift_1d"]["sequel"] == pytest.approx(expected, rel=1e-5)


def test_equal_trends_differ_among_returning_users(features):
    popularity = features["returning_user_popularity_7d"]

    assert popularity["sequel"] > popularity["advert"] + 1


def test_long_history_matches_item_of_users_with_long_histories(features):
    match = features["history_length_match"]

    assert match["sequel"] > 0 > match["advert"]
