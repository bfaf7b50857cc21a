from datetime import datetime

import polars as pl
import pytest

from tests.recmodels.shop import EVENTS, USERS, fit_recommender

pytestmark = pytest.mark.xdist_group("audience_shelf")
CUTOFF = datetime(2025, 12, 18)
PAST_EVENTS = EVENTS.filter(pl.col("time") < CUTOFF)
LATER_EVENTS = EVENTS.filter(pl.col("time") >= CUTOFF)
AUDIENCE_SIZE = 30


@pytest.fixture(scope="module")
def audiences():
    recommender = fit_recommender(as_of=CUTOFF)
    items = recommender.recommend(k=60)["item_id"]
    return {item: recommender.audience(item, AUDIENCE_SIZE) for item in items}


def get_item_users(events, item):
    return set(events.filter(item=item)["user"])


def test_audience_columns_start_with_item_id_then_user_id(audiences):
    for rows in audiences.values():
        assert rows.columns[:2] == ["item_id", "user_id"]


def test_audience_excludes_users_who_have_seen_the_item(audiences):
    for item, rows in audiences.items():
        assert get_item_users(PAST_EVENTS, item).isdisjoint(rows["user_id"])


def test_audience_hit_count_exceeds_twice_the_random_baseline(audiences):
    hit_count = 0
    expected_random_hits = 0
    for item, rows in audiences.items():
        past_users = get_item_users(PAST_EVENTS, item)
        new_users = get_item_users(LATER_EVENTS, item) - past_users
        hit_count += len(new_users & set(rows["user_id"]))
        expected_random_hits += AUDIENCE_SIZE * len(new_users) / (USERS.height - len(past_users))
    assert hit_count > 2 * expected_random_hits
