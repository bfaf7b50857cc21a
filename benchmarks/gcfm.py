"""Test AUC over five splits, and speed, of GCFM, torchfm's networks and boosted trees.

python -m benchmarks.gcfm

Rows are split by index mod 10: eight parts for training, one for early stopping and one for test.
"""

import copy
import time
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl
import torch
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import roc_auc_score
from torchfm.model.dfm import DeepFactorizationMachineModel
from torchfm.model.fm import FactorizationMachineModel
from torchfm.model.xdfm import ExtremeDeepFactorizationMachineModel

from benchmarks import data
from nightrec.deployments.terminal import print_table
from nightrec.recmodels import GCFM, Compute
from nightrec.recmodels.data import metrics

NETWORKS = {
    "FM": lambda sizes: FactorizationMachineModel(sizes, 16),
    "DeepFM": lambda sizes: DeepFactorizationMachineModel(sizes, 16, (400, 400, 400), 0.2),
    "xDeepFM": lambda sizes: ExtremeDeepFactorizationMachineModel(
        sizes, 16, (400, 400), 0.2, (32, 32), False
    ),
}
ROTATION_COUNT = 5
BIN_COUNT = 24
BATCH_SIZE = 1024
MAX_EPOCHS = 40
EARLY_STOPPING_PATIENCE = 3


class Split(NamedTuple):
    """Boolean masks of the training, validation and test rows."""

    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray


def load_movielens_features():
    """Return MovieLens features and labels. `genres` is one category, as torchfm has no tags."""
    movies = pl.read_csv(data.get_data_directory("ml-latest-small") / "movies.csv")
    rows = data.load_movielens().join(movies, on="movieId", maintain_order="left")
    year = pl.col("title").str.extract(r"\((\d{4})\)\s*$").cast(int)
    features = rows.select(pl.col("userId", "movieId").cast(str), "genres", year=year)
    return features, (rows["rating"] >= 4).to_numpy()


def encode_features(features, is_train):
    """Return integer codes for torchfm, with numbers in BIN_COUNT quantile bins."""
    quantiles = np.linspace(0, 1, BIN_COUNT + 1)[1:-1]
    codes = []
    for column in features:
        if column.dtype.is_numeric():
            values = column.fill_null(0).to_numpy()
            bin_edges = np.unique(np.quantile(values[is_train], quantiles))
            codes.append(np.searchsorted(bin_edges, values))
        else:
            codes.append(column.rank("dense").to_numpy() - 1)
    return torch.tensor(np.column_stack(codes).astype(np.int64))


def fit_network(name, features, y, split):
    """Fit the torchfm network `name`, and return its test scores and training rows per second."""
    torch.manual_seed(0)
    torch.set_num_threads(2)
    x = encode_features(features, split.train)
    labels = torch.tensor(y, dtype=torch.float32)
    model = NETWORKS[name]((x.amax(0) + 1).tolist())
    learning_rate = 5e-3 if name == "FM" else 1e-3
    optimizer = torch.optim.Adam(model.parameters(), learning_rate, weight_decay=1e-5)
    train_rows = torch.tensor(np.flatnonzero(split.train))
    best_auc = 0
    best_epoch = 0
    train_seconds = 0
    for epoch in range(1, MAX_EPOCHS + 1):
        start_time = time.perf_counter()
        for batch in train_rows[torch.randperm(len(train_rows))].split(BATCH_SIZE):
            optimizer.zero_grad()
            loss = torch.nn.functional.binary_cross_entropy(model.train()(x[batch]), labels[batch])
            loss.backward()
            optimizer.step()
        train_seconds += time.perf_counter() - start_time
        with torch.no_grad():
            auc = roc_auc_score(y[split.validation], model.eval()(x[split.validation]))
        if auc > best_auc:
            best_auc = auc
            best_epoch = epoch
            best_model = copy.deepcopy(model)
        if epoch - best_epoch >= EARLY_STOPPING_PATIENCE:
            break
    with torch.no_grad():
        return best_model(x[split.test]).numpy(), epoch * len(train_rows) / train_seconds


def fit_trees(features, y, split):
    x = features.with_columns(pl.col(pl.String).rank("dense")).to_numpy()
    is_categorical = [dtype == pl.String for dtype in features.dtypes]
    model = HistGradientBoostingClassifier(
        learning_rate=0.05, max_iter=500, categorical_features=is_categorical, early_stopping=True
    )
    model.fit(x[split.train], y[split.train], X_val=x[split.validation], y_val=y[split.validation])
    return model.predict_proba(x[split.test])[:, 1], None


def fit_gcfm(features, y, split, **settings):
    model = GCFM(compute=Compute(2), **settings)
    start_time = time.perf_counter()  # Unlike the peers' time, it includes encoding and validation.
    validation = (features.filter(split.validation), y[split.validation])
    model.fit(features.filter(split.train), y[split.train], validation=validation)
    seconds = time.perf_counter() - start_time
    return model.predict_proba(features.filter(split.test)), model.rows_trained / seconds


def fit_gcfm_with_tags(features, y, split):
    return fit_gcfm(features.with_columns(pl.col("genres").str.split("|")), y, split)


def compare_models(features, y, peers):
    """Print the mean AUC of GCFM and each of `peers`, and their paired AUC differences."""
    models = {"GCFM": fit_gcfm, "GCFM, complete graph": partial(fit_gcfm, density=1), **peers}
    aucs = {}
    rows = []
    for name, fit_model in models.items():
        model_aucs = []
        speeds = []
        for rotation in range(ROTATION_COUNT):
            part = (np.arange(len(y)) + 2 * rotation) % 10
            split = Split(part < 8, part == 8, part == 9)
            scores, rows_per_second = fit_model(features, y, split)
            model_aucs.append(roc_auc_score(y[split.test], scores))
            speeds.append(rows_per_second)
        aucs[name] = np.array(model_aucs)
        lead = metrics.compute_mean_interval(aucs["GCFM"] - aucs[name])
        rows.append(
            {
                "Model": name,
                "AUC": aucs[name].mean(),
                "GCFM's lead": lead.mean,
                "95% low": lead.low,
                "95% high": lead.high,
                "Rows/s": int(np.median(speeds)) if speeds[0] else None,
            }
        )
    print_table(rows)


def main():
    networks = {name: partial(fit_network, name) for name in NETWORKS}
    print("Bank marketing")
    compare_models(*data.load_bank_marketing(), networks | {"Boosted trees": fit_trees})
    print("ml-latest-small")
    peers = {"DeepFM": networks["DeepFM"], "GCFM, genres as tags": fit_gcfm_with_tags}
    compare_models(*load_movielens_features(), peers)


if __name__ == "__main__":
    main()
