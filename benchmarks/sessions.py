"""NDCG@10 of `recommend(history=...)` on anonymous sessions, against tuned co-visitation.

python -m benchmarks.sessions [LOG or DATE ...]

The first half of a session's distinct items is the history, and the rest are the targets. The
`next` shelf, and its own co-visitation baseline, read only the last item of the history.
"""

import sys
from datetime import UTC, datetime, timedelta
from itertools import product

import numpy as np
import polars as pl
from scipy import stats

from benchmarks import data
from benchmarks.logs import LOGS
from nightrec.deployments.terminal import print_table
from nightrec.schemas import ConfigError

# Run dates by (log, window days).
CASES = {
    ("rees46-electronics", 3): ("2021-02-14", "2020-12-10", "2021-02-03"),
    ("retailrocket", 3): ("2015-09-04", "2015-07-15", "2015-08-24"),
    ("globo", 1): ("2017-10-12",),
}
K = 10
SAMPLE_SIZE = 3000
HALF_LIFE_DAYS = (0.25, 3, 30, 365)
POSITION_DECAYS = (0.4, 0.8)


def assign_sessions(events):
    """Add the column `session`, and keep each session's first event on an item."""
    gap = pl.col("time").diff().over("user_id")
    is_start = gap.is_null() | (gap > timedelta(minutes=30))
    ordered = events.sort("user_id", "time", "item_id").with_columns(session=is_start.cum_sum())
    return ordered.filter(pl.struct("session", "item_id").is_first_distinct())


def sample_queries(events):
    """Return `session`, `history` and `targets` for a sample of the sessions in `events`."""
    items = pl.col("item_id")
    sessions = assign_sessions(events).group_by("session").agg(items).sort("session")
    sessions = sessions.filter(items.list.len() > 1)
    cut = (items.list.len() + 1) // 2
    return sessions.sample(min(SAMPLE_SIZE, sessions.height), seed=0).select(
        "session", history=items.list.head(cut), targets=items.list.slice(cut)
    )


def compute_ndcg(queries, lists):
    """Return the NDCG of each query's list, in which items of the history are skipped."""
    discounts = 1 / np.log2(np.arange(K) + 2)
    values = []
    for (_, history, targets), items in zip(queries.rows(), lists, strict=True):
        top = [item for item in dict.fromkeys(items) if item not in history][:K]
        gain = sum(discounts[rank] for rank, item in enumerate(top) if item in targets)
        values.append(gain / discounts[: len(targets)].sum())
    return np.array(values)


def score_covisitation(events, cutoff, queries, history_length=None):
    """Return the NDCG of co-visitation, with the half-life and decay that are best in hindsight.

    Only the newest `history_length` items of a history are read. By default, all are.
    """
    age = (cutoff - pl.col("time")).dt.total_seconds() / 86400
    events = assign_sessions(events).with_columns(age=age)
    history = queries.select("session", source=pl.col("history").list.reverse()).explode("source")
    history = history.with_columns(position=pl.int_range(pl.len()).over("session"))
    if history_length:
        history = history.filter(pl.col("position") < history_length)
    pairs = pl.concat(
        events.select(
            "age",
            source=pl.col("item_id").shift(shift),
            target="item_id",
            weight=(pl.col("session").shift(shift) == pl.col("session"))
            * (1 / shift if shift > 0 else -0.7 / shift),
        ).filter(pl.col("weight") > 0, pl.col("source").is_in(history["source"].implode()))
        for shift in (*range(-5, 0), *range(1, 6))
    )
    results = []
    for days, position_decay in product(HALF_LIFE_DAYS, POSITION_DECAYS):
        decay = 0.5 ** (pl.col("age") / days)
        trend = events.group_by("item_id").agg(decay.sum().alias("count"))
        trending = trend.sort("count", "item_id", descending=True)["item_id"][:100].to_list()
        table = pairs.group_by("source", "target").agg(count=(pl.col("weight") * decay).sum())
        probability = pl.col("count") / (pl.col("count").sum().over("source") + 1)
        scores = (
            history.join(table.with_columns(probability=probability), on="source")
            .group_by("session", "target")
            .agg(score=(pl.col("probability") * position_decay ** pl.col("position")).sum())
            .sort("score", "target", descending=True)
        )
        lists = dict(scores.group_by("session").agg(pl.col("target").head(100)).rows())
        padded = [lists.get(session, []) + trending for session in queries["session"]]
        results.append(compute_ndcg(queries, padded))
    return max(results, key=np.mean)


def read_next_shelf(recommender, history):
    """Return the `next` shelf's list for the last item, long enough to skip the earlier items."""
    length = K + len(history)
    try:
        return recommender.shelf("next", history[-1], k=length)["item_id"]
    except ConfigError:  # The item is newer than the fit, so a site shows the fallback list.
        return recommender.recommend(history=history[-1:], k=length)["item_id"]


def compare_ndcg(ndcg, baseline):
    """Return the table columns that compare two arrays with the NDCG of each query."""
    return {
        "NDCG": ndcg.mean(),
        "Co-visitation": baseline.mean(),
        "Error of the difference": stats.sem(ndcg - baseline),
        "Ratio": ndcg.mean() / baseline.mean(),
    }


def measure_case(name, days, as_of):
    """Return a table row for the whole history, and one for the `next` shelf."""
    events = data.load_events(name)
    cutoff = datetime.fromisoformat(as_of).replace(tzinfo=UTC)
    in_window = pl.col("time").is_between(cutoff, cutoff + timedelta(days), closed="left")
    queries = sample_queries(events.filter(in_window))
    recommender = LOGS[name].fit_recommender(
        as_of, models={"use": ["trending", "session"]}, shelves={"next": {"kind": "next"}}
    )
    past_events = events.filter(pl.col("time") < cutoff)
    histories = queries["history"].to_list()
    session_lists = [recommender.recommend(history=items, k=K)["item_id"] for items in histories]
    shelf_lists = [read_next_shelf(recommender, items) for items in histories]
    rows = []
    for label, lists, history_length in (
        ("history", session_lists, None),
        ("next shelf", shelf_lists, 1),
    ):
        baseline = score_covisitation(past_events, cutoff, queries, history_length)
        comparison = compare_ndcg(compute_ndcg(queries, lists), baseline)
        rows.append({"Log": name, "As of": as_of, "Lists": label, **comparison})
    return rows


def main(*selection):
    rows = []
    for (name, days), dates in CASES.items():
        for as_of in dates:
            if not selection or name in selection or as_of in selection:
                case_rows = measure_case(name, days, as_of)
                rows += case_rows
                print(*case_rows, sep="\n", file=sys.stderr, flush=True)
    print_table(rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
