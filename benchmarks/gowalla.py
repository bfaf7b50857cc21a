"""LightGCN's accuracy and time on Gowalla, compared with RecBole and with the dual GCN.

python -m benchmarks.gowalla [PYTHON_WITH_RECBOLE]

The settings were chosen on pairs held out of the training file.
"""

import resource
import subprocess
import sys
from pathlib import Path

import numpy as np

from benchmarks import data
from benchmarks.timing import time_call
from nightrec.recmodels import Compute, DualGCN
from nightrec.recmodels.data import metrics
from nightrec.recmodels.kernels.top_k import select_top_k, split_user_blocks

SETTINGS = {
    "dim": 256,
    "layers": 3,
    "l2": 0.8,
    "negative_weight": 0.3,
    "user_balance": 0.5,
    "item_balance": 0.3,
    "negatives": 512,
    "learning_rate": 0.07,
    "steps": 300,
    "patience": None,
}


def time_fit(train, **overrides):
    return time_call(lambda: DualGCN(compute=Compute(2), **SETTINGS | overrides).fit(train))


def main(recbole_python=None):
    train = data.load_gowalla()
    seconds, model = time_fit(train, variant="single")
    blocks = split_user_blocks(*train.shape)
    lists = np.vstack([select_top_k(model.score(rows), 20, train[rows]).items for rows in blocks])
    accuracy = metrics.compute_accuracy(lists, data.load_gowalla("test"))
    peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(
        f"One tower: Recall@20 {accuracy['recall'].mean():.4f}, "
        f"NDCG@20 {accuracy['ndcg'].mean():.4f}, {seconds:.0f} s, {peak_gb:.1f} GB",
        flush=True,
    )
    single_seconds, _ = time_fit(train, variant="single", steps=20)
    dual_seconds, _ = time_fit(train, variant="dual", steps=20)
    print(
        f"20 steps: one tower {single_seconds:.1f} s, dual {dual_seconds:.1f} s, "
        f"{dual_seconds / single_seconds:.2f} times",
        flush=True,
    )
    if recbole_python:
        script = Path(__file__).with_name("recbole_steps.py")
        data_directory = data.get_data_directory("gowalla").absolute()
        subprocess.run([recbole_python, "-P", script, data_directory], check=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
