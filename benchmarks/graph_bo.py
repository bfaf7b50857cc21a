"""Median best loss over seeds of graph BO, TPE, random search and Optuna's GPSampler.

python -m benchmarks.graph_bo [--table]     (--table first trains GCFM at every cell again)
"""

import itertools
import sys
import warnings
from pathlib import Path

import numpy as np
import optuna
import polars as pl
from optuna.samplers import GPSampler, RandomSampler, TPESampler

from benchmarks import data
from benchmarks.timing import time_call
from nightrec.deployments.terminal import print_table
from nightrec.recmodels import Compute, GraphBOSampler

TABLE = Path(__file__).with_name("gcfm_table.csv")
# The sampler was developed on other seeds. The table is noisy, so it uses more seeds.
SEEDS = range(100, 112)
TABLE_SEEDS = range(100, 140)
GRID = {
    "layers": [1, 2],
    "filters": [1, 2, 4],
    "density": [0.25, 0.6, 1.0],
    "pooling": ["sum", "mean", "max"],
    "dim": [4, 8],
    "learning_rate": [0.001, 0.004, 0.016, 0.064],
    "l2": [1.0, 10.0, 100.0],
}
POOLINGS = ["sum", "mean", "max"]
BRANIN_SCALE_AND_SHIFT = {"a": (1.5, 4), "b": (1, 0), "c": (2, 1), "d": (1.2, 9)}
ACTIVATION_PENALTIES = {"relu": 0.1, "gelu": 0, "tanh": 0.4, "elu": 0.2}
SAMPLERS = {"Graph BO": GraphBOSampler, "GPSampler": GPSampler, "Random": RandomSampler}


def write_table():
    """Write GCFM's validation log loss on a sample of bank marketing, for every cell of GRID."""
    from nightrec.recmodels import GCFM

    features, y = data.load_bank_marketing()
    is_train = np.arange(len(y)) % 10 == 0
    is_validation = np.arange(len(y)) % 10 == 8
    rows = []
    for cell in itertools.product(*GRID.values()):
        settings = dict(zip(GRID, cell, strict=True))
        losses = []
        GCFM(compute=Compute(1), epochs=3, **settings).fit(
            features.filter(is_train),
            y[is_train],
            validation=(features.filter(is_validation), y[is_validation]),
            on_check=losses.append,
        )
        rows.append(settings | {"loss": round(min(losses), 5)})
    pl.DataFrame(rows).write_csv(TABLE)


def load_table_objective():
    """Return an objective that looks up its trial's regret, times 100, in TABLE."""
    losses = {row[:-1]: row[-1] for row in pl.read_csv(TABLE).iter_rows()}
    best_loss = min(losses.values())

    def compute_regret(trial):
        cell = []
        for name, values in GRID.items():
            if name == "pooling":
                cell.append(trial.suggest_categorical(name, values))
            else:  # An index, so that every sampler can use the order of the values.
                cell.append(values[trial.suggest_int(name, 0, len(values) - 1)])
        return 100 * (losses[tuple(cell)] - best_loss)

    return compute_regret


def evaluate_mixed_branin(trial):
    x = trial.suggest_float("x", -5, 10)
    y = trial.suggest_int("y", 0, 15)
    scale, shift = BRANIN_SCALE_AND_SHIFT[trial.suggest_categorical("kind", "abcd")]
    branin = (
        (y - 5.1 * x * x / (4 * np.pi**2) + 5 * x / np.pi - 6) ** 2
        + 10 * (1 - 1 / (8 * np.pi)) * np.cos(x)
        + 10
    )
    return scale * branin + shift


def evaluate_synthetic_network(trial):
    """Return a synthetic loss with interactions of rate with depth, and of width with pooling."""
    layers = trial.suggest_int("layers", 1, 5)
    log_width = np.log2(trial.suggest_int("width", 8, 256, log=True))
    log_rate = np.log10(trial.suggest_float("rate", 1e-5, 1, log=True))
    dropout = trial.suggest_float("dropout", 0, 0.8)
    pooling_index = POOLINGS.index(trial.suggest_categorical("pooling", POOLINGS))
    activation = trial.suggest_categorical("activation", list(ACTIVATION_PENALTIES))
    return (
        0.3 * (log_rate + 1.5 + 0.4 * layers) ** 2
        + 0.1 * (layers - 3) ** 2
        + 0.08 * (log_width - 5 - pooling_index) ** 2
        + 2 * (dropout - 0.04 * log_width) ** 2
        + ACTIVATION_PENALTIES[activation]
        + 0.15 * abs(pooling_index - 1)
    )


def evaluate_conditional_space(trial):
    log_rate = np.log10(trial.suggest_float("rate", 1e-4, 1, log=True))
    if trial.suggest_categorical("graph", ["nearest", "threshold"]) == "nearest":
        graph_loss = 0.02 * (trial.suggest_int("neighbours", 1, 12) - 4) ** 2
    else:
        graph_loss = 0.15 + (trial.suggest_float("reach", 0, 1) - 0.7) ** 2
    filter_count = trial.suggest_int("filters", 1, 8)
    return graph_loss + 0.4 * (log_rate + 2.3) ** 2 + 0.1 * abs(filter_count - 6)


def compute_median_curve(objective, sampler_class, trial_count, seeds):
    """Return the median, over seeds, of the best loss up to each trial."""
    curves = []
    for seed in seeds:
        study = optuna.create_study(sampler=sampler_class(seed=seed))
        study.optimize(objective, trial_count)
        curves.append(np.minimum.accumulate([trial.value for trial in study.trials]))
    return np.median(curves, axis=0)


def compare_samplers(space_name, objective, seeds):
    row = {"Space": space_name}
    for name, sampler_class in SAMPLERS.items():
        row[f"{name} 30"] = compute_median_curve(objective, sampler_class, 30, seeds)[-1]
    tpe_curve = compute_median_curve(objective, TPESampler, 60, seeds)
    return row | {"TPE 30": tpe_curve[29], "TPE 60": tpe_curve[-1]}


def time_suggestion():
    """Return the seconds per suggestion after 100 trials."""
    study = optuna.create_study(sampler=GraphBOSampler(seed=0, n_startup_trials=100))
    study.optimize(evaluate_synthetic_network, 100)
    seconds, _ = time_call(lambda: study.optimize(evaluate_synthetic_network, 5))
    return seconds / 5


def main():
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    warnings.simplefilter("ignore")
    if "--table" in sys.argv:
        write_table()
    rows = [
        compare_samplers("GCFM table (regret x 100)", load_table_objective(), TABLE_SEEDS),
        compare_samplers("Mixed Branin", evaluate_mixed_branin, SEEDS),
        compare_samplers("Network-like", evaluate_synthetic_network, SEEDS),
        compare_samplers("Conditional", evaluate_conditional_space, SEEDS),
    ]
    print_table(rows)
    print(f"A suggestion at 100 trials: {time_suggestion():.3f} s")


if __name__ == "__main__":
    main()
