"""Recovery of the simulator's true preference by each variant, and the variance of two losses.

python -m benchmarks.debiasing
"""

import numpy as np
import torch
from scipy import sparse, stats

from nightrec.deployments.terminal import print_table
from nightrec.recmodels import Compute, DualGCN
from nightrec.recmodels.algorithms.dual_gcn.likelihood import compute_posteriors
from nightrec.recmodels.data import metrics
from nightrec.recmodels.data.simulator import ShopSize, SimulatedShop

SIZE = ShopSize(users=1500, items=500, clicks=50_000, days=60)
ALL_USERS = np.arange(SIZE.users)
VARIANCE_USERS = ALL_USERS[:200]
VARIANCE_LOG_COUNT = 200


def build_event_matrix(events):
    indices = tuple(events[name].str.slice(1).cast(int).to_numpy() for name in ("user", "item"))
    return sparse.csr_array((np.ones(events.height), indices), (SIZE.users, SIZE.items)) > 0


def measure_preference_recovery(seed):
    """Return the users' mean rank correlation with true preference, by (input, variant)."""
    shop = SimulatedShop(SIZE, seed)
    events = shop.simulate_events(impressions=True)
    clicks = build_event_matrix(events.filter(event="click"))
    true_ranks = stats.rankdata(shop.compute_preference(ALL_USERS), axis=1)
    correlations = {}
    for input_name, impressions in (("clicks", None), ("impressions", build_event_matrix(events))):
        for variant in ("dual", "single", "ipw"):
            model = DualGCN(seed=seed, variant=variant, compute=Compute(1))
            model.fit(clicks, impressions=impressions)
            ranks = stats.rankdata(model.score(ALL_USERS), axis=1)
            correlation = stats.pearsonr(ranks, true_ranks, axis=1).statistic
            correlations[input_name, variant] = correlation.mean()
    return correlations


def measure_loss_variance(skew):
    """Return the variance of the EM and IPW losses over resampled logs with exposure `skew`."""
    shop = SimulatedShop(SIZE, skew=skew)
    rng = np.random.default_rng(0)
    preference = shop.compute_preference(VARIANCE_USERS).astype(float)
    exposure = np.maximum(shop.compute_exposure(VARIANCE_USERS), 1e-9)
    posterior = compute_posteriors(torch.tensor(preference), torch.tensor(exposure))[0].numpy()

    def compute_loss(labels):
        return -(labels * np.log(preference) + (1 - labels) * np.log1p(-preference)).mean()

    em_losses = []
    ipw_losses = []
    for _ in range(VARIANCE_LOG_COUNT):
        clicks = rng.random(preference.shape) < preference * exposure
        em_losses.append(compute_loss(np.where(clicks, 1, posterior)))
        ipw_losses.append(compute_loss(clicks / exposure))
    return {
        "Skew": skew,
        "Tenth-percentile propensity": f"{np.quantile(exposure, 0.1):.1e}",
        "EM loss": f"{np.var(em_losses):.1e}",
        "Inverse-propensity loss": f"{np.var(ipw_losses):.1e}",
    }


def build_summary_row(runs, input_name, variant):
    correlations = np.array([run[input_name, variant] for run in runs])
    dual_correlations = np.array([run[input_name, "dual"] for run in runs])
    lead = metrics.compute_mean_interval(dual_correlations - correlations)
    return {
        "From": input_name,
        "Variant": variant,
        "Correlation": correlations.mean(),
        "Dual's lead": lead.mean,
        "95% low": lead.low,
        "95% high": lead.high,
    }


def main():
    runs = [measure_preference_recovery(seed) for seed in range(10, 15)]
    print_table(build_summary_row(runs, *key) for key in runs[0])
    print_table(measure_loss_variance(skew) for skew in (0.5, 1.0, 1.5, 2.0, 2.5))


if __name__ == "__main__":
    main()
