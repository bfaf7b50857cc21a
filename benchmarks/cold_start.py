"""Ranking of cold-start items from their titles, on Online Retail.

python -m benchmarks.cold_start [DATE ...]

The past events of 10% of the items with future sales are removed. Only those items are ranked, for
each user who later buys one. The log is shifted to end today, because a table snapshot is valid
only from its first ingest.
"""

import sys
import tempfile
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import polars as pl
from scipy import linalg, stats
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.kernel_ridge import KernelRidge

from benchmarks import data
from benchmarks.examples import create_minimal_project
from benchmarks.holdout import HoldoutWindow
from harness import services
from nightrec.deployments.terminal import print_table
from nightrec.recmodels import Recommender

WINDOW_DAYS = 14


def measure_case(directory, as_of, seed):
    """Publish a release for `as_of` without the cold items' events, and return its result row."""
    start = datetime.fromisoformat(as_of).replace(tzinfo=UTC)
    today = datetime.now(UTC).date()
    events = data.load_events("online-retail")
    titles = data.load_retail_titles()
    later = events.filter(pl.col("time").is_between(start, start + timedelta(WINDOW_DAYS), "left"))
    cold_items = later["item_id"].unique().sort().sample(fraction=0.1, seed=seed)
    is_cold = pl.col("item_id").is_in(cold_items.implode())
    past = events.filter(pl.col("time") < start, ~is_cold)
    shifted = past.with_columns(pl.col("time") + (today - start.date()))
    items = {"path": "items.csv", "id": "item", "title": "title"}
    project = create_minimal_project(shifted, directory, items=items)
    titles.write_csv(directory / "items.csv")
    project.run(str(today))

    recommender = Recommender.load(directory / "store")
    window = HoldoutWindow(pl.concat([past, later.filter(is_cold)]), as_of, WINDOW_DAYS)
    rng = np.random.default_rng(seed)
    lists = {
        user: recommender.recommend(user, 10, allow=cold_items)["item_id"] for user in window.truth
    }
    random_lists = {user: rng.permutation(cold_items.to_list()) for user in window.truth}
    ndcg = window.score_lists(lists)
    return {
        "As of": as_of,
        "Seed": seed,
        "Items": len(cold_items),
        "Users": len(ndcg),
        "NDCG": ndcg.mean(),
        "Error": stats.sem(ndcg),
        "Random": window.score_lists(random_lists).mean(),
        **score_title_baselines(window, dict(titles.fill_null("").rows()), cold_items.to_numpy()),
    }


def score_title_baselines(window, titles, cold_items):
    """Score two TF-IDF baselines: cosine to the history, and a ridge fit of its EASE scores."""
    vectorizer = TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 5), sublinear_tf=True)
    vectorizer.fit(titles.values())
    warm_vectors = vectorizer.transform(map(titles.get, window.items))
    cold_vectors = vectorizer.transform(map(titles.get, cold_items))
    gram = (window.seen.T @ window.seen).toarray()
    inverse = linalg.inv(gram + 400 * np.eye(len(gram)))
    history = window.seen[window.evaluated_rows].toarray()
    ease_scores = history - history @ inverse / inverse.diagonal()
    scores_by_baseline = {
        "Cosine": history @ (warm_vectors @ cold_vectors.T),
        "Ridge": KernelRidge().fit(warm_vectors, ease_scores.T).predict(cold_vectors).T,
    }
    results = {}
    for name, scores in scores_by_baseline.items():
        lists = cold_items[np.argsort(-scores)[:, :10]]
        results[name] = window.score_lists(dict(zip(window.truth, lists, strict=True))).mean()
    return results


def main(*dates):
    with (
        tempfile.TemporaryDirectory() as temp_directory,
        services.use_prefect_server(Path(temp_directory)),
    ):
        print_table(
            measure_case(Path(temp_directory) / f"{as_of}-{seed}", as_of, seed)
            for as_of in dates or ["2011-11-26"]
            for seed in range(3)
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
