import numpy as np
import pytest

from tests.recmodels.shelves.shelf_builders import SHELF_NAME, build_events, fit_shelf_recommender

pytestmark = pytest.mark.xdist_group("again_shelf")
PERIOD_DAYS = 40.0


@pytest.fixture(scope="module")
def recommender():
    """Return a recommender with an `again` shelf, fitted on repeats with a 40-day period.

    The most recently used item is therefore the least likely to be repeated next.
    """
    rng = np.random.default_rng(0)
    rows = [
        (f"u{user}", f"i{item}", age)
        for user in range(300)
        for item in rng.choice(30, 6, replace=False)
        for age in np.arange(rng.uniform(0.1, PERIOD_DAYS), 300, PERIOD_DAYS)
    ]
    for item, last_age in [("i1", 2), ("i2", 35)]:
        rows += [("target", item, last_age + PERIOD_DAYS * index) for index in range(6)]
    return fit_shelf_recommender(build_events(rows), {"kind": "again"})


def test_shelf_ranks_the_history_by_repeat_probability(recommender):
    assert recommender.shelf(SHELF_NAME, "target")["item_id"].to_list() == ["i2", "i1"]


def test_shelf_is_empty_for_an_unknown_user(recommender):
    assert recommender.shelf(SHELF_NAME, "nobody").is_empty()


def test_shelf_does_not_enable_repeats_in_the_main_list(recommender):
    assert {"i1", "i2"}.isdisjoint(recommender.recommend("target")["item_id"])
