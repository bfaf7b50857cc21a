"""NDCG of each published shelf and its baseline on later events, and the shelves' run time.

python -m benchmarks.shelves [online-retail] [ta-feng]

The evaluation shares no code with the product. Each baseline is tuned on the test window.
"""

import sys
import tempfile
from datetime import UTC, date, datetime, timedelta
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
from scipy import sparse, stats

from benchmarks import data
from benchmarks.examples import create_example_project, create_minimal_project
from benchmarks.holdout import PAIR, TREND_DAYS, HoldoutWindow
from benchmarks.timing import NIGHTREC, measure_process, time_call
from harness import services
from nightrec.deployments.terminal import print_table
from nightrec.recmodels import Recommender

WINDOW_DAYS = 14
AUDIENCE_LENGTH = 100
RERANKING_RULES = {
    "rotate": 0.3,
    "diversity": 0.3,
    "reserve": [{"where": "item.age_days < 30", "ranks": [4]}],
}


def create_online_retail_case(directory):
    """Return a project, its events with `order` and `group` columns, and the date to run."""
    project = create_example_project("online-retail", directory)
    events = data.load_purchases().select(
        user_id="CustomerID",
        item_id="StockCode",
        time=pl.col("InvoiceDate").str.to_datetime(time_zone="UTC"),
        order="InvoiceNo",
        group="Country",
    )
    events = events.filter(~pl.col("item_id").is_in(project.document["lists"]["deny"]))
    return project, events, "2011-11-26"


def create_ta_feng_case(directory):
    """Return a project, its events with `order` and `group` columns, and the date to run."""
    items_path = data.get_data_directory("ta-feng").absolute() / "items.parquet"
    users_path = items_path.with_name("users.parquet")
    events = data.load_events("ta-feng")
    project = create_minimal_project(
        events,
        directory,
        items={"path": str(items_path), "id": "item_id", "category": "category"},
        users={"path": str(users_path), "id": "user_id"},
        shelves={
            "again": {"kind": "again"},
            "together": {"kind": "together"},
            "fresh": {"kind": "for_you", "boost": "1 + item.price / 5000", **RERANKING_RULES},
            "local": {"kind": "popular", "by": "area"},
            "audience": {"kind": "audience", "length": AUDIENCE_LENGTH},
        },
    )
    areas = pl.read_parquet(users_path).select("user_id", group="area")
    events = events.join(areas, "user_id").with_columns(order=pl.format("{} {}", "user_id", "time"))
    return project, events, "2001-02-15"


def compute_ndcg(queries, lists, k=10):
    """Return the NDCG@`k` of each of `queries`, a pair of a key of `lists` and relevant ids."""
    gains = 1 / np.log2(np.arange(2, k + 2))
    ndcg = []
    for key, relevant in queries:
        is_hit = np.isin(list(lists.get(key, ()))[:k], list(relevant))
        ndcg.append(gains[: len(is_hit)] @ is_hit / gains[: len(set(relevant))].sum())
    return np.array(ndcg)


def group_lists(rows):
    """Map each value of the first column of `rows` to an ordered list of the second column."""
    key_column, listed_column = rows.columns[:2]
    return dict(rows.group_by(key_column, maintain_order=True).agg(listed_column).rows())


def sum_decayed_weights(half_life):
    return (0.5 ** (pl.col("age") / half_life)).sum()


class ShelfEvaluator:
    """Scores shelves on the WINDOW_DAYS days from `as_of`.

    Each `evaluate_NAME` takes the published rows of the shelf NAME. The method returns the
    baseline's name, the shelf's NDCG per query, and the baseline's NDCG for each setting.
    """

    def __init__(self, events, as_of):
        self.events = events
        self.as_of = as_of
        start = datetime.fromisoformat(as_of).replace(tzinfo=UTC)
        age_days = (start - pl.col("time")).dt.total_seconds() / 86_400
        self.past = events.filter(age_days > 0).with_columns(age=age_days)
        self.later = events.filter(age_days <= 0, age_days > -WINDOW_DAYS)
        later_items = self.later.group_by("user_id", "group").agg("item_id")
        self.group_queries = later_items.sort("user_id", "group").drop("user_id").rows()

    def evaluate_fresh(self, rows):
        window = HoldoutWindow(self.events, self.as_of, WINDOW_DAYS)
        return "trending", window.score_table(rows), map(window.score_trending, TREND_DAYS)

    def evaluate_again(self, rows):
        queries = group_lists(self.later.join(self.past, PAIR, "semi").select(PAIR)).items()
        purchases = self.past.unique([*PAIR, "order"])
        popularity = self.past.group_by("item_id").agg(popularity=sum_decayed_weights(7))
        baseline_scores = []
        for half_life in (7, 30, 120, 480):
            history = purchases.group_by(PAIR).agg(score=sum_decayed_weights(half_life))
            ranked = history.join(popularity, "item_id").sort(
                "score", "popularity", descending=True
            )
            baseline_scores.append(compute_ndcg(queries, group_lists(ranked)))
        return "own history", compute_ndcg(queries, group_lists(rows)), baseline_scores

    def evaluate_together(self, rows):
        """Evaluate `rows` by predicting each later order's other items from one known item."""
        orders = self.later.group_by("order").agg(pl.col("item_id").unique().sort()).sort("order")
        rng = np.random.default_rng(0)
        known_items = set(self.past["item_id"])
        queries = []
        for order in orders.filter(pl.col("item_id").list.len() > 1)["item_id"].to_list():
            if known := [item for item in order if item in known_items]:
                query_item = str(rng.choice(known))
                queries.append((query_item, set(order) - {query_item}))

        item_ids, x = self._build_matrix("order")
        counts = (x.T @ x).tolil()
        counts.setdiag(0)
        counts = counts.tocsr()
        item_indices = {item: index for index, item in enumerate(item_ids)}
        baseline_lists = {}
        for item in {item for item, _ in queries}:
            row = counts[[item_indices[item]]]
            baseline_lists[item] = item_ids[row.indices[np.argsort(-row.data)[:10]]]
        baseline_scores = [compute_ndcg(queries, baseline_lists)]
        return "order co-occurrence", compute_ndcg(queries, group_lists(rows)), baseline_scores

    def evaluate_local(self, rows):
        last_events = self.past.group_by(PAIR).agg(pl.min("age"))
        baseline_scores = []
        for half_life in TREND_DAYS[2:]:
            popularity = last_events.group_by("item_id").agg(score=sum_decayed_weights(half_life))
            top_items = popularity.sort("score", descending=True)["item_id"].head(10)
            baseline_scores.append(self.score_global_list(top_items))
        ndcg = compute_ndcg(self.group_queries, group_lists(rows))
        return "the best global trend", ndcg, baseline_scores

    def evaluate_audience(self, rows):
        new_pairs = self.later.join(self.past, "user_id", "semi").join(self.past, PAIR, "anti")
        new_buyers = new_pairs.join(self.past, "item_id", "semi").group_by("item_id").agg("user_id")
        new_buyers = new_buyers.sort("item_id").sample(1000, seed=0)
        queries = new_buyers.rows()
        item_ids, x = self._build_matrix("user_id")
        user_ids = self.past["user_id"].unique().sort().to_numpy()
        item_indices = item_ids.searchsorted(new_buyers["item_id"])
        norms = np.sqrt(x.sum(axis=1))
        has_bought = x.T.tocsr()[item_indices].toarray()
        baseline_scores = []
        for half_life in (14, 60):
            _, decayed = self._build_matrix("user_id", half_life)
            buyers = decayed.T.tocsr()[item_indices] @ sparse.diags_array(1 / norms)
            similarity = (x @ (buyers @ x).toarray().T).T - 1e9 * has_bought
            for scores in (similarity, similarity / norms):
                top_users = user_ids[np.argsort(-scores, axis=1)[:, :AUDIENCE_LENGTH]]
                lists = dict(zip(new_buyers["item_id"], top_users, strict=True))
                baseline_scores.append(compute_ndcg(queries, lists, AUDIENCE_LENGTH))
        ndcg = compute_ndcg(queries, group_lists(rows), AUDIENCE_LENGTH)
        return "look-alikes", ndcg, baseline_scores

    def score_global_list(self, item_ids):
        """Return the NDCG per query when every group is served the same `item_ids`."""
        lists = dict.fromkeys(self.events["group"].unique(), item_ids)
        return compute_ndcg(self.group_queries, lists)

    def _build_matrix(self, row_column, half_life=np.inf):
        """Return the sorted item ids, and a `row_column` x items matrix of decayed weights."""
        pairs = self.past.group_by(row_column, "item_id").agg(pl.min("age"))
        indices = pairs.select(pl.col(row_column, "item_id").rank("dense") - 1).to_numpy().T
        weights = np.exp2(-pairs["age"].to_numpy() / half_life).astype(np.float32)
        item_ids = pairs["item_id"].unique().sort().to_numpy()
        return item_ids, sparse.csr_array((weights, tuple(indices)))


def time_consecutive_runs(project, as_of, store):
    """Return the durations in seconds of the runs for the day before `as_of` and for `as_of`."""
    project.configure(store=store, checks={"enabled": False})
    run_dates = (date.fromisoformat(as_of) - timedelta(1), as_of)
    return [
        measure_process(NIGHTREC, "run", project.path, "--as-of", day).seconds for day in run_dates
    ]


def build_summary_row(log_name, shelf, baseline_name, ndcg, baseline_ndcg):
    low, high = stats.ttest_rel(ndcg, baseline_ndcg).confidence_interval()
    return {
        "Log": log_name,
        "Shelf": shelf,
        "Baseline": baseline_name,
        "Cases": len(ndcg),
        "NDCG": ndcg.mean(),
        "Its NDCG": baseline_ndcg.mean(),
        "From": low,
        "To": high,
    }


def print_latencies(log_name, recommender):
    users = recommender.fold.users.ids.sample(1000, seed=0)
    items = recommender.fold.catalogue.ids.sample(100, seed=0)
    rank_seconds = [time_call(partial(recommender.rank, user, items))[0] for user in users[:200]]
    print(log_name, "recommend_many:", time_call(partial(recommender.recommend_many, users), 3)[0])
    print(log_name, "rank, median and 99th percentile:", np.percentile(rank_seconds[1:], [50, 99]))


def benchmark_log(log_name, project, events, as_of):
    shelves = project.document.pop("shelves")
    bare_seconds = time_consecutive_runs(project, as_of, "bare")
    full_seconds = time_consecutive_runs(project.configure(shelves=shelves), as_of, "full")
    print(log_name, "first and later night:", bare_seconds, "and with shelves:", full_seconds)
    print_latencies(log_name, Recommender.load(project.directory / "full"))

    evaluator = ShelfEvaluator(events, as_of)
    rows = []
    for shelf in shelves:
        evaluate_shelf = getattr(evaluator, f"evaluate_{shelf}")
        baseline_name, ndcg, baseline_scores = evaluate_shelf(
            project.read_table(f"shelves/{shelf}")
        )
        if shelf == "local":
            fallback_ndcg = evaluator.score_global_list(project.read_table("fallback")["item_id"])
            rows.append(
                build_summary_row(log_name, shelf, "the published global list", ndcg, fallback_ndcg)
            )
        baseline_ndcg = max(baseline_scores, key=np.mean)
        rows.append(build_summary_row(log_name, shelf, baseline_name, ndcg, baseline_ndcg))
    print_table(rows)


def main(*log_names):
    case_factories = {"online-retail": create_online_retail_case, "ta-feng": create_ta_feng_case}
    with (
        tempfile.TemporaryDirectory() as temp_directory,
        services.use_prefect_server(Path(temp_directory)),
    ):
        for name in log_names or case_factories:
            benchmark_log(name, *case_factories[name](Path(temp_directory) / name))


if __name__ == "__main__":
    main(*sys.argv[1:])
