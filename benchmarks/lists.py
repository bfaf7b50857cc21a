"""NDCG of the default lists on subsequent events, against the best baseline for those events.

python -m benchmarks.lists [LOG or DATE ...]

Each result is also printed as a JSON line when it is ready.
"""

import json
import sys
import time

import polars as pl
from scipy import stats

from benchmarks.holdout import GAINS, HoldoutWindow
from benchmarks.logs import LOGS
from nightrec.deployments.terminal import print_table
from nightrec.recmodels import Compute
from nightrec.recmodels.algorithms.torch_environment import configure_torch_environment


def build_window(log, as_of):
    return HoldoutWindow(log.load_positive_events(), as_of, log.window_days, log.repeats)


def score_best_baseline(window):
    """Return the name and the mean NDCG of the best baseline on `window`."""
    means = {name: float(ndcg.mean()) for name, ndcg in window.score_baselines().items()}
    return max(means.items(), key=lambda entry: entry[1])


def measure_lists(name, as_of):
    """Fit the default config on the log `name` as of `as_of`, and return its result row."""
    log = LOGS[name]
    window = build_window(log, as_of)
    start_seconds = time.process_time()
    recommender = log.fit_recommender(as_of, compute=Compute(1))
    table = recommender.recommend_many(list(window.truth), len(GAINS))
    cpu_seconds = time.process_time() - start_seconds
    ndcg = window.score_table(table)
    baseline, baseline_ndcg = score_best_baseline(window)
    return {
        "Log": name,
        "As of": as_of,
        "Model": recommender.name,
        "NDCG": float(ndcg.mean()),
        "Error": float(stats.sem(ndcg)),
        "Baseline": baseline,
        "Its NDCG": baseline_ndcg,
        "Ratio": float(ndcg.mean() / baseline_ndcg),
        "CPU seconds": round(cpu_seconds),
    }


def main(*selection):
    configure_torch_environment()
    rows = []
    for name, log in LOGS.items():
        for as_of in log.dates:
            if not selection or name in selection or as_of in selection:
                rows.append(measure_lists(name, as_of))
                print(json.dumps(rows[-1]), flush=True)
    results = pl.DataFrame(rows)
    mean_ratio = pl.col("Ratio").log().mean().exp()
    print_table(results.group_by("Log", maintain_order=True).agg(mean_ratio).to_dicts())
    print(f"Geometric mean of the ratios: {results.select(mean_ratio).item():.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
