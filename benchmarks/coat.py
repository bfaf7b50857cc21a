"""Coat: the dual GCN against its one-tower variants, on randomly exposed ratings.

python -m benchmarks.coat

All variants use the same sampled settings. In each of 10 splits, 20% of the users select the
best trial, and the rest are test users. Impressions are the coats that a user rated in training.
"""

from concurrent.futures import ProcessPoolExecutor
from itertools import repeat

import numpy as np
from scipy import sparse

from benchmarks import data
from nightrec.deployments.terminal import print_table
from nightrec.recmodels import Compute, DualGCN
from nightrec.recmodels.data import metrics
from nightrec.recmodels.kernels.top_k import select_top_k

TRIAL_COUNT = 40
SPLIT_COUNT = 10
TRAIN = data.load_coat("train")
TEST = data.load_coat("test")
CANDIDATES = (TEST > 0) & (TRAIN == 0)
USERS = np.flatnonzero((CANDIDATES & (TEST >= 4)).any(axis=1))
VARIANTS = {
    "dual": {},
    "LightGCN": {"variant": "single"},
    "MF": {"variant": "single", "layers": 0},
    "inverse-propensity MF": {"variant": "ipw", "layers": 0},
}
ABLATIONS = {
    **{f"dual, {n} layers": {"layers": n} for n in (0, 1, 3)},
    "dual, no spectral term": {"exposure_spectral": 0},
}


def compute_ndcg(scores):
    """Return NDCG@5 for each of USERS, among their randomly shown and unrated coats."""
    lists = select_top_k(scores[USERS], 5, sparse.csr_array(~CANDIDATES[USERS])).items
    relevant = sparse.csr_array(CANDIDATES & (TEST >= 4))[USERS]
    return metrics.compute_accuracy(lists, relevant)["ndcg"]


def evaluate_settings(settings, use_impressions):
    impressions = TRAIN > 0 if use_impressions else None
    model = DualGCN(compute=Compute(1), **settings).fit(TRAIN >= 4, impressions=impressions)
    return compute_ndcg(model.score(np.arange(len(TRAIN))))


def sample_settings(trial_index, fixed_settings):
    """Sample hyperparameters with the seed `trial_index`, overridden by `fixed_settings`.

    The ranges come from held-out training ratings, never from test ratings.
    """
    rng = np.random.default_rng(trial_index)

    def draw_log_uniform(low, high):
        return float(np.exp(rng.uniform(np.log(low), np.log(high))))

    sampled_layers = int(np.random.default_rng([trial_index, 1]).integers(1, 4))
    layers = fixed_settings.get("layers", sampled_layers)
    return {
        "seed": trial_index,
        "dim": 64,
        "steps": 100,
        "patience": None,
        "layers": layers,
        "l2": draw_log_uniform(1.5, 4) / (layers + 1),  # Averaging layers shrinks the vectors.
        "l2_growth": float(rng.choice([0.25, 0.5])),
        "negative_weight": draw_log_uniform(0.005, 0.1),
        "impression_weight": draw_log_uniform(0.15, 0.6),
        "impression_trust": rng.uniform(0, 1),
        "exposure_l2": draw_log_uniform(2, 10),
        "exposure_popularity": rng.uniform(0.25, 0.75),
        "exposure_spectral": rng.uniform(-0.8, 0),
        "min_propensity": draw_log_uniform(0.05, 0.5),
    } | fixed_settings


def evaluate_variant(pool, fixed_settings, use_impressions):
    """Return the selected trial's NDCG, of shape (splits, users), with NaN for validation users."""
    trials = [sample_settings(index, fixed_settings) for index in range(TRIAL_COUNT)]
    ndcg_by_trial = np.array(list(pool.map(evaluate_settings, trials, repeat(use_impressions))))
    results = []
    for split_index in range(SPLIT_COUNT):
        is_validation = np.random.default_rng(split_index).permutation(len(USERS)) < len(USERS) // 5
        best_trial = ndcg_by_trial[:, is_validation].mean(axis=1).argmax()
        results.append(np.where(is_validation, np.nan, ndcg_by_trial[best_trial]))
    return np.array(results)


def build_summary_row(name, ndcg, dual_ndcg):
    split_means = np.nanmean(ndcg, axis=1)
    lead = metrics.compute_mean_interval(np.nanmean(dual_ndcg - ndcg, axis=0))
    return {
        "Model": name,
        "NDCG@5": split_means.mean(),
        "Spread": split_means.std(),
        "Dual's lead": lead.mean,
        "95% low": lead.low,
        "95% high": lead.high,
    }


def main():
    with ProcessPoolExecutor(Compute().threads) as pool:
        for use_impressions in (True, False):
            variants = VARIANTS | ABLATIONS if use_impressions else VARIANTS
            results = {
                name: evaluate_variant(pool, fixed_settings, use_impressions)
                for name, fixed_settings in variants.items()
            }
            print("With impressions" if use_impressions else "From clicks alone")
            print_table(
                build_summary_row(name, ndcg, results["dual"]) for name, ndcg in results.items()
            )
            defaults = [{"seed": seed} for seed in range(5)]
            default_ndcg = list(pool.map(evaluate_settings, defaults, repeat(use_impressions)))
            print(f"At the defaults, over 5 seeds: {np.mean(default_ndcg):.4f}\n", flush=True)
    popularity = np.tile((TRAIN >= 4).sum(axis=0), (len(TRAIN), 1))
    print(f"Popularity: {compute_ndcg(popularity).mean():.4f}")


if __name__ == "__main__":
    main()
