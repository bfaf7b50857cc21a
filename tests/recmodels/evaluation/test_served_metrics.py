"""Tests that the recorded metrics are those of the served lists, recomputed from the raw events."""

import math
from datetime import timedelta

import numpy as np
import polars as pl
import pytest

from nightrec.recmodels import Recommender
from nightrec.recmodels.data import from_epoch_days
from nightrec.recmodels.serving import in_memory_training
from tests.recmodels.shop import (
    COLUMN_OPTIONS,
    EVENTS,
    ITEMS,
    TABLE_OPTIONS,
    USERS,
    join_attributes,
)

pytestmark = pytest.mark.xdist_group("served_metrics")

K = 10
LENGTH = 6
LIST_RULES = {
    "length": LENGTH,
    "where": "item.market = user.region",
    "boost": "1 + item.margin",
    "max_per_category": 3,
}


def build_funnel_events():
    """Return the shop's events as purchases, and repeated views of one item by each user."""
    end = EVENTS["time"].max()
    viewed_items = ITEMS["item"].sample(len(USERS), with_replacement=True, seed=0)
    pairs = USERS.select("user", item=viewed_items, event=pl.lit("view"))
    views = [pairs.with_columns(time=end - timedelta(days)) for days in range(0, 100, 5)]
    purchases = EVENTS.select("user", "item", event=pl.lit("purchase"), time="time")
    return pl.concat([purchases, *views], how="vertical_relaxed")


@pytest.fixture(scope="module")
def funnel_run():
    """Return a recommender under `LIST_RULES`, its events, its test window and its test lists."""
    events = build_funnel_events()
    results = {}

    def record_result(function):
        def call_and_record(*arguments):
            results[function.__name__] = function(*arguments)
            return results[function.__name__]

        return call_and_record

    with pytest.MonkeyPatch.context() as patch:
        for name in ("plan_windows", "measure_models"):
            patch.setattr(
                in_memory_training, name, record_result(getattr(in_memory_training, name))
            )
        recommender = Recommender.fit(
            events,
            **COLUMN_OPTIONS | TABLE_OPTIONS,
            models={"use": ["stack"]},
            shelves={},
            event="event",
            events={"seen": ["purchase"]},
            lists=LIST_RULES,
        )
    window = results["plan_windows"][-2]
    bounds = [from_epoch_days(day).replace(tzinfo=None) for day in (window.start, window.end)]
    return recommender, events, bounds, results["measure_models"].selected_lists


def collect_items_by_user(events):
    return {user: set(items) for user, items in events.group_by("user").agg("item").iter_rows()}


def compute_mean_ndcg(lists, relevant_by_user):
    dcg = dict.fromkeys(relevant_by_user, 0)
    for user, item, rank in lists.iter_rows():
        if item in relevant_by_user.get(user, ()):
            dcg[user] += 1 / math.log2(rank + 1)
    return np.mean(
        [
            dcg[user] / sum(1 / math.log2(index + 2) for index in range(min(len(items), K)))
            for user, items in relevant_by_user.items()
            if items
        ]
    )


def test_test_window_lists_obey_the_served_rules(funnel_run):
    *_, lists = funnel_run

    rows = join_attributes(lists)

    assert rows["rank"].max() == LENGTH
    assert (rows["market"] == rows["region"]).all()


@pytest.mark.parametrize("metric", ["ndcg", "ndcg_new", "ndcg_seen"])
def test_recorded_ndcg_equals_the_recomputed_ndcg(funnel_run, metric):
    recommender, events, (start, end), lists = funnel_run
    past = events.filter(pl.col("time") < start)
    histories = collect_items_by_user(past)
    purchases = collect_items_by_user(past.filter(event="purchase"))
    later = collect_items_by_user(events.filter(pl.col("time").is_between(start, end, "left")))
    relevant_by_user = {}
    for user in later.keys() & histories.keys():
        items = later[user] - purchases.get(user, set())
        subsets = {"ndcg_new": items - histories[user], "ndcg_seen": items & histories[user]}
        relevant_by_user[user] = subsets.get(metric, items)

    recorded = recommender.evaluate().filter("published")[metric].item()

    assert recorded > 0
    assert recorded == pytest.approx(compute_mean_ndcg(lists, relevant_by_user))


def test_served_lists_include_the_repeatedly_viewed_items_as_own_history_does(funnel_run):
    metrics = funnel_run[0].evaluate()

    history_ndcg = metrics.filter(model="history")["ndcg_seen"].item()

    assert history_ndcg > 2 * metrics.filter(model="trending")["ndcg_seen"].item()
    assert metrics.filter("published")["ndcg_seen"].item() > 0.9 * history_ndcg
