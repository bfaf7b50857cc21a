"""KuaiRand: the dual GCN against one tower, on videos that were shown at random.

python -m benchmarks.kuairand

The models train on the platform's own log up to the start of the random exposures, and rank the
videos that each user was then shown at random. The defaults were chosen on the users with even ids,
so the figures are from those with odd ids.
"""

from datetime import datetime

import numpy as np
import polars as pl

from benchmarks import data
from nightrec.deployments.terminal import print_table
from nightrec.recmodels import Compute, DualGCN
from nightrec.recmodels.data import metrics
from nightrec.recmodels.kernels.top_k import select_top_k, split_user_blocks

EXPERIMENT_START = datetime(2022, 4, 21, 16)  # In UTC.
MATRIX_SHAPE = (27_285, 7_583)
LIST_LENGTH = 10


def load_matrices(file_name, time_filter):
    """Return the boolean users x videos matrices of the shown pairs and of the clicked pairs."""
    path = data.get_data_directory("kuairand-pure") / file_name
    shown = pl.read_parquet(path, columns=["user_id", "item_id", "time", "event"])
    shown = shown.filter(time_filter).cast({"user_id": int, "item_id": int})
    return [
        data.build_binary_matrix(events["user_id"], events["item_id"], MATRIX_SHAPE) > 0
        for events in (shown, shown.filter(pl.col("event") != "impression"))
    ]


class RandomExposureTest:
    """The training matrices, and the random exposures of pairs that they do not contain."""

    def __init__(self):
        is_training = pl.col("time") < EXPERIMENT_START
        self.impressions, self.clicks = load_matrices("events.parquet", is_training)
        self.candidates, self.hits = (
            matrix > self.impressions for matrix in load_matrices("random.parquet", ~is_training)
        )
        is_evaluated = (self.clicks.sum(axis=1) > 0) & (self.hits.sum(axis=1) > 0)
        is_evaluated &= self.candidates.sum(axis=1) >= LIST_LENGTH
        is_evaluated[::2] = False
        self.users = np.flatnonzero(is_evaluated)

    def compute_ndcg(self, score_users):
        """Return each evaluated user's NDCG, given a function from user rows to dense scores."""
        lists = []
        for block in split_user_blocks(len(self.users), MATRIX_SHAPE[1]):
            rows = self.users[block]
            scores = np.where(self.candidates[rows].toarray(), score_users(rows), -np.inf)
            lists.append(select_top_k(scores, LIST_LENGTH).items)
        return metrics.compute_accuracy(np.vstack(lists), self.hits[self.users])["ndcg"]


def evaluate_variant(test, variant, impressions):
    """Return each user's NDCG by row label, for `variant` at its default settings."""
    model = DualGCN(variant=variant, compute=Compute(1)).fit(test.clicks, impressions=impressions)
    label = f"{variant}, {'clicks alone' if impressions is None else 'with impressions'}"
    results = {label: test.compute_ndcg(model.score)}
    if variant == "dual":
        results[f"{label}: exposure tower"] = test.compute_ndcg(model.exposure)
        model.settings = model.settings.model_copy(update={"exposure_evidence": 0})
        results[f"{label}: preference tower"] = test.compute_ndcg(model.score)
    return results


def main():
    test = RandomExposureTest()
    results = {}
    for variant in ("dual", "single"):
        for impressions in (test.impressions, None):
            results |= evaluate_variant(test, variant, impressions)
    results["popularity"] = test.compute_ndcg(lambda rows: test.clicks.sum(axis=0))
    table = []
    for label, ndcg in results.items():
        lead = metrics.compute_mean_interval(results["dual, with impressions"] - ndcg)
        table.append(
            {
                "Model": label,
                "NDCG@10": ndcg.mean(),
                "Dual's lead": lead.mean,
                "95% low": lead.low,
                "95% high": lead.high,
            }
        )
    print_table(table)


if __name__ == "__main__":
    main()
