from dataclasses import replace
from datetime import timedelta

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nightrec.recmodels.rules.reranking import compute_rotation
from tests.recmodels.shop import (
    ITEMS,
    SAMPLE_USERS,
    fit_recommender,
    get_default_recommender,
    join_attributes,
)

pytestmark = pytest.mark.xdist_group("reranking")
FRACTIONS = st.floats(0.01, 1)
DAY_COUNTERS = st.integers(0, 10**6)


@pytest.fixture(scope="module")
def reserved_lists():
    """Return lists by user id, fitted with two `lists.reserve` rules.

    The first rule reserves ranks 2 and 5 for `item.promoted`. The second rule reserves rank 3 and
    matches no item.
    """
    reserves = [
        {"where": "item.promoted", "ranks": [2, 5]},
        {"where": "item.price > 1e9", "ranks": [3]},
    ]
    recommender = fit_recommender(lists={"reserve": reserves})
    return {
        user: join_attributes(recommender.recommend(user).drop("user_id")).sort("rank")
        for user in (*SAMPLE_USERS[:20], "nobody")
    }


@pytest.fixture(scope="module")
def rotated_item_sets():
    """Return the item sets of user u001 on four consecutive dates, with `lists.rotate` 0.3."""
    recommender = fit_recommender(lists={"rotate": 0.3})
    dates = [recommender.as_of + timedelta(days) for days in range(4)]
    return [set(replace(recommender, as_of=date).recommend("u001")["item_id"]) for date in dates]


@pytest.fixture(scope="module")
def lists_by_diversity():
    """Return top-10 lists by `diversity` value, for items whose category is only in the title."""
    items = ITEMS.select("item", title="big " + pl.col("category"))
    lists = {}
    for diversity in (0, 0.3):
        recommender = fit_recommender(items=items, category=None, lists={"diversity": diversity})
        lists[diversity] = join_attributes(recommender.recommend_many(SAMPLE_USERS, 10))
    return lists


def get_max_category_count(rows):
    return rows.group_by("user_id", "category").len()["len"].max()


def test_boost_multiplies_the_scores():
    unboosted = join_attributes(get_default_recommender().recommend("u001", 100))
    expected = (
        unboosted.filter(source="slim_trend")
        .with_columns(pl.col("score") * (1 + pl.col("margin")).fill_null(1))
        .sort("score", descending=True)
        .head(10)
    )
    recommender = fit_recommender(lists={"boost": "1 + 5000 * item.margin / 5000"})
    rows = recommender.recommend("u001").head(10)
    assert rows["item_id"].equals(expected["item_id"])
    np.testing.assert_allclose(rows["score"], expected["score"], rtol=1e-5)


def test_reserved_ranks_contain_items_that_satisfy_the_condition(reserved_lists):
    for rows in reserved_lists.values():
        assert rows.filter(source="reserve")["rank", "promoted"].rows() == [(2, "yes"), (5, "yes")]


def test_reserve_preserves_the_order_of_the_other_items(reserved_lists):
    for user, rows in reserved_lists.items():
        reserved_items = rows.filter(source="reserve")["item_id"]
        expected = get_default_recommender().recommend(user, 18, deny=reserved_items)["item_id"]
        assert rows.filter(pl.col("source") != "reserve")["item_id"][:8].equals(expected[:8])


@given(FRACTIONS, DAY_COUNTERS)
def test_rotation_is_a_permutation(fraction, day_counter):
    assert sorted(compute_rotation(100, fraction, day_counter)) == list(range(100))


@given(FRACTIONS, DAY_COUNTERS, st.sampled_from([10, 20]))
def test_rotation_replaces_the_given_fraction_of_the_top_k_per_day(fraction, day_counter, k):
    top_k = set(compute_rotation(100, fraction, day_counter)[:k])
    next_top_k = set(compute_rotation(100, fraction, day_counter + 1)[:k])
    assert len(top_k - next_top_k) == int(k * fraction + 1e-9)


def test_rotation_advances_with_the_release_date(rotated_item_sets):
    assert len(rotated_item_sets[0] - rotated_item_sets[1]) == 6


def test_rotation_has_a_period_of_three_days(rotated_item_sets):
    assert rotated_item_sets[3] == rotated_item_sets[0]


def test_diversity_reduces_category_concentration_using_only_titles(lists_by_diversity):
    assert get_max_category_count(lists_by_diversity[0]) >= 6
    assert get_max_category_count(lists_by_diversity[0.3]) <= 4


@pytest.mark.parametrize("diversity", [0, 0.3])
def test_scores_descend_with_rank_at_any_diversity(lists_by_diversity, diversity):
    rows = lists_by_diversity[diversity].sort("user_id", "rank")
    assert rows.select(pl.col("score").diff().over("user_id"))["score"].max() <= 0
