"""Tests of the ranker features from impressions."""

import math

import pytest

from nightrec.recmodels.members.impressions import ImpressionsMember
from tests.recmodels.training_runs import build_member_request, compute_features_by_item


@pytest.fixture(scope="module")
def features():
    rows = [("ann", "ignored", "shown", 1), ("ann", "ignored", "shown", 2)]
    for index in range(8):
        rows.append((f"user{index}", "chosen", "click", 1))
        rows.append((f"user{index}", "ignored", "shown", 1))
    request = build_member_request(ImpressionsMember, rows, impressions=["shown"])
    return compute_features_by_item(request, "impressions")


def test_pair_impressions_count_only_the_requested_user(features):
    assert features["pair_impressions"] == {"chosen": 0, "ignored": 2}


def test_recent_pair_impressions_halve_each_day(features):
    assert features["recent_pair_impressions"]["ignored"] == pytest.approx(0.5 + 0.25)


def test_click_rate_is_smoothed_towards_global_rate(features):
    global_rate = (4 + 0.5) / (4 + 4.75 + 1)
    expected = math.log((4 + 5 * global_rate) / (4 + 5) / global_rate)

    assert features["click_rate_1d"]["chosen"] == pytest.approx(expected, rel=1e-5)
    assert features["click_rate_1d"]["ignored"] < 0
