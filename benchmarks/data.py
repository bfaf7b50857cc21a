"""Loaders of the public data sets in `NIGHTREC_DATA`. docs/benchmarks.md lists their sources."""

import os
from pathlib import Path

import numpy as np
import polars as pl
from scipy import sparse


def get_data_directory(name):
    path = Path(os.environ.get("NIGHTREC_DATA", "examples/data")) / name
    if not path.is_dir():
        raise FileNotFoundError(f"{path} is missing: set NIGHTREC_DATA to the data sets' directory")
    return path


def build_binary_matrix(users, items, shape=None):
    users, items = np.asarray(users), np.asarray(items)
    matrix = sparse.csr_array((np.ones(len(users), np.float32), (users, items)), shape=shape)
    matrix.data[:] = 1
    return matrix


def build_pairs_matrix(frame, user, item):
    codes = frame.select(pl.col(user, item).rank("dense").cast(pl.Int32) - 1)
    return build_binary_matrix(codes[user].to_numpy(), codes[item].to_numpy())


def load_purchases():
    paths = sorted(get_data_directory("online-retail").glob("*.csv.gz"))
    rows = pl.concat(pl.read_csv(path, infer_schema=False) for path in paths)
    return rows.filter(pl.col("CustomerID").is_not_null(), pl.col("Quantity").cast(int) > 0)


def load_retail_titles():
    return (
        load_purchases().select(item="StockCode", title="Description").unique("item", keep="last")
    )


def load_events(name, extra_columns=()):
    """Return `user_id`, `item_id`, `time` and, for Parquet, `extra_columns` of the log `name`."""
    if name == "online-retail":
        time = pl.col("InvoiceDate").str.to_datetime()
        rows = load_purchases().select(user_id="CustomerID", item_id="StockCode", time=time)
    elif name == "movietweetings":
        parts = pl.Series(
            (get_data_directory(name) / "ratings.dat").read_text().splitlines()
        ).str.split("::")
        user, item, _, seconds = (parts.list.get(index) for index in range(4))
        rows = pl.select(user_id=user, item_id=item, time=pl.from_epoch(seconds.cast(int)))
    elif name == "ml-latest-small":
        ids = {"user_id": pl.col("userId").cast(str), "item_id": pl.col("movieId").cast(str)}
        rows = load_movielens().select(**ids, time=pl.from_epoch("timestamp"))
    else:
        rows = pl.read_parquet(get_data_directory(name) / "events.parquet")
        rows = rows.select("user_id", "item_id", "time", *extra_columns)
    return rows.with_columns(pl.col("time").dt.replace_time_zone("UTC"))


def load_online_retail():
    return build_pairs_matrix(load_events("online-retail"), "user_id", "item_id")


def load_gowalla(part="train"):
    text = (get_data_directory("gowalla") / f"{part}.txt").read_text()
    lines = [np.array(line.split(), np.int32) for line in text.splitlines()]
    users = np.concatenate([np.full(len(line) - 1, line[0]) for line in lines])
    return build_binary_matrix(
        users, np.concatenate([line[1:] for line in lines]), (29_858, 40_981)
    )


def load_coat(part):
    return np.loadtxt(get_data_directory("coat") / f"{part}.ascii")


def load_movielens():
    return pl.read_csv(get_data_directory("ml-latest-small") / "ratings.csv")


def load_bank_marketing():
    path = get_data_directory("bank-marketing") / "bank-additional-full.csv"
    rows = pl.read_csv(path, separator=";", infer_schema_length=None)
    return rows.drop("duration", "y"), (rows["y"] == "yes").to_numpy()
