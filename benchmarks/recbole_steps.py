"""Benchmark of RecBole's LightGCN step time on Gowalla. Requires a separate environment."""

import contextlib
import itertools
import math
import sys
import tempfile
import time
from pathlib import Path

import torch
from recbole.config import Config
from recbole.data import create_dataset, data_preparation
from recbole.model.general_recommender.lightgcn import LightGCN

STEP_COUNT = 20
BATCH_SIZE = 2048


def time_step(pairs, directory):
    """Return the mean seconds per training step, after one warm-up step."""
    Path("local").mkdir()
    lines = "".join(f"{user}\t{item}\n" for user, item in pairs)
    Path("local/local.inter").write_text(f"user_id:token\titem_id:token\n{lines}")
    options = {
        "data_path": directory,
        "n_layers": 3,
        "embedding_size": 64,
        "train_batch_size": BATCH_SIZE,
        "use_gpu": False,
        "eval_args": {"split": {"RS": [0.998, 0.001, 0.001]}},
    }
    config = Config("LightGCN", "local", config_dict=options)
    batches = data_preparation(config, create_dataset(config))[0]
    model = LightGCN(config, batches._dataset)
    optimizer = torch.optim.Adam(model.parameters())
    end_times = []
    for batch in itertools.islice(batches, STEP_COUNT + 1):
        optimizer.zero_grad()
        model.calculate_loss(batch).backward()
        optimizer.step()
        end_times.append(time.perf_counter())
    return (end_times[-1] - end_times[0]) / STEP_COUNT


def main(data_directory):
    lines = (Path(data_directory) / "train.txt").read_text().splitlines()
    pairs = [(user, item) for user, *items in map(str.split, lines) for item in items]
    torch.set_num_threads(2)
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        step_seconds = time_step(pairs, directory)
    epoch_seconds = step_seconds * math.ceil(len(pairs) / BATCH_SIZE)
    print(
        f"RecBole: {step_seconds:.2f} s a step, {epoch_seconds:.0f} s an epoch, "
        f"{5 * epoch_seconds:.0f} s for five"
    )


if __name__ == "__main__":
    main(sys.argv.pop())  # RecBole parses the remaining arguments in sys.argv.
