"""The NDCG that the nightly GCFM's crossings add on logs with attributes, and its explanations.

python -m benchmarks.crossings [LOG ...]

The gain is over the same network with no edges, paired by user, on the test window before each
date. The pooled interval is the mean of the dates' intervals, which is valid however they
correlate.
"""

import sys

import polars as pl

from benchmarks.logs import LOGS
from nightrec.deployments.terminal import print_table
from nightrec.recmodels import Compute

EXPLAINED_USER_COUNT = 60
MODELS = {"use": ["slim", "gcfm"]}


def explain_top_items(recommender):
    """Return the crossings of the first item of each of `EXPLAINED_USER_COUNT` random users."""
    user_ids = recommender.fold.users.ids.sample(EXPLAINED_USER_COUNT, seed=0)
    top_items = recommender.recommend_many(user_ids, k=1).select("user_id", "item_id")
    explanations = [recommender.explain(user, item).crossings for user, item in top_items.rows()]
    return [crossings for crossings in explanations if crossings]


def names_an_attribute(crossing):
    return any("." in crossing[key] for key in ("field", "neighbour"))


def measure_recommender(recommender):
    gain = recommender.records["gcfm"].details["parts"]["crossings"]
    explanations = explain_top_items(recommender)
    return {
        "NDCG": recommender.records["gcfm"].metrics["ndcg"],
        "Added": gain["gain"],
        "Low": gain["low"],
        "High": gain["high"],
        "Distinct leaders": len({crossings[0]["description"] for crossings in explanations}),
        "With an attribute": sum(any(map(names_an_attribute, rows)) for rows in explanations),
    }


def main(*names):
    rows = []
    for name in names or [name for name, log in LOGS.items() if log.item_columns]:
        for as_of in LOGS[name].dates:
            recommender = LOGS[name].fit_recommender(as_of, models=MODELS, compute=Compute(1))
            rows.append({"Log": name, "As of": as_of} | measure_recommender(recommender))
            print(rows[-1], file=sys.stderr, flush=True)
    print_table(rows)
    means = pl.DataFrame(rows).drop("As of").group_by("Log", maintain_order=True).mean()
    print_table(means.to_dicts())


if __name__ == "__main__":
    main(*sys.argv[1:])
