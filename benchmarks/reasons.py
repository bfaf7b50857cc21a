"""Count the false reasons in 10,000 sampled rows of each of three public logs.

    python -m benchmarks.reasons [LOG ...] [--models slim,sequence]

The rows come in equal parts from each generator's lists with and without repeats, the fallback and
each shelf. The exit code is 1 if a reason is false.
"""

import argparse
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any, NamedTuple

import polars as pl

from benchmarks.data import get_data_directory, load_retail_titles
from harness.reason_audit import ReasonAuditor
from nightrec.recmodels import Recommender
from nightrec.recmodels.ranking.list_generation import PublishedModel

SAMPLE_ROWS = 10_000
SAMPLE_KEYS = 150  # The users, items or groups whose lists are generated, for each kind of list.


class Log(NamedTuple):
    """A log in the columns of `ReasonAuditor`, and the options of `Recommender.fit` for it."""

    events: pl.DataFrame
    items: pl.DataFrame
    cutoff: datetime
    options: dict[str, Any]


def load_online_retail():
    paths = sorted(get_data_directory("online-retail").glob("*.csv.gz"))
    rows = pl.concat(pl.read_csv(path, infer_schema=False) for path in paths)
    events = rows.drop_nulls("CustomerID").select(
        user="CustomerID",
        item="StockCode",
        time=pl.col("InvoiceDate").str.to_datetime(time_zone="UTC"),
        quantity=pl.col("Quantity").cast(int),
        order="InvoiceNo",
        group="Country",
    )
    events = events.with_columns(is_interaction=pl.col("quantity") > 0)
    items = load_retail_titles().with_columns(pl.col("title").str.strip_chars())
    options = {"quantity": "quantity", "order": "order", "context": ["group"], "title": "title"}
    return Log(events, items, datetime(2011, 11, 26, tzinfo=UTC), options)


def load_typed_log(name, weights, cutoff, item_columns):
    """Load a Parquet log with event types. Its groups are the item categories."""
    directory = get_data_directory(name)
    items = pl.read_parquet(directory / "items.parquet").select(item="item_id", **item_columns)
    items = items.with_columns(pl.all().str.strip_chars(), group="category")
    events = pl.read_parquet(directory / "events.parquet").select(
        pl.col("time").dt.replace_time_zone("UTC"),
        "event",
        user="user_id",
        item="item_id",
        is_interaction=pl.col("event").is_in(list(weights)),
    )
    events = events.join(items.select("item", "group"), "item", "left")
    options = {"event": "event", "events": {"weights": weights}}
    return Log(events, items, cutoff, options | {name: name for name in item_columns})


LOADERS = {
    "online-retail": load_online_retail,
    "rees46-electronics": lambda: load_typed_log(
        "rees46-electronics",
        {"view": 1, "cart": 3, "purchase": 5},
        datetime(2021, 2, 14, tzinfo=UTC),
        {"category": "category_id"},
    ),
    "far-trans": lambda: load_typed_log(
        "far-trans",
        {"buy": 1},
        datetime(2021, 12, 1, tzinfo=UTC),
        {"title": "assetName", "category": "assetCategory"},
    ),
}


def fit_recommender(log, models):
    shelves = {kind: {"kind": kind} for kind in ("again", "together", "audience")}
    shelves["popular"] = {"kind": "popular", "by": "group"}
    shelves["repeats"] = {"kind": "for_you", "repeats": True}
    return Recommender.fit(
        log.events,
        user="user",
        item="item",
        time="time",
        as_of=log.cutoff.date(),
        items=log.items,
        models={"use": models},
        shelves=shelves,
        **log.options,
    )


def sample_keys(keys):
    return keys.sample(min(SAMPLE_KEYS, len(keys)), seed=0)


def generate_tables(recommender):
    """Yield the lists of a sample of keys, for each model and each shelf."""
    users = sample_keys(recommender.fold.users.ids)
    names = [name for name, member in recommender.members.items() if member.role == "generator"]
    for name in dict.fromkeys([recommender.model.member, *names]):
        variant = replace(recommender, model=PublishedModel(name))
        yield variant.recommend_many(users)
        yield pl.concat(variant.shelf("repeats", user) for user in users)
    yield recommender.recommend(k=200)
    for name in ("again", "together", "popular", "audience"):
        keys = recommender.shelves[name].get_keys(recommender.get_shelf_builder(name).full_request)
        yield pl.concat(recommender.shelf(name, key) for key in sample_keys(keys))


def sample_rows(tables):
    """Return `SAMPLE_ROWS` rows, in equal parts from `tables` as far as their lengths allow."""
    shuffled = [table.sample(fraction=1, shuffle=True, seed=0).with_row_index() for table in tables]
    rows = pl.concat(shuffled, how="diagonal").sort("index", maintain_order=True)
    return rows.head(SAMPLE_ROWS)


def audit_recommender(log, recommender):
    auditor = ReasonAuditor(log.events.unique(), log.cutoff, log.items, recommender.fold.time_scale)
    return auditor.audit_rows(sample_rows(generate_tables(recommender)))


def count_by_kind(rows):
    counts = rows.group_by("kind").agg(rows=pl.len(), false=(~pl.col("is_true")).sum())
    return counts.sort("rows", "kind", descending=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs", nargs="*", choices=LOADERS)
    parser.add_argument("--models", default="slim,sequence")
    arguments = parser.parse_args()
    pl.Config(tbl_rows=-1, tbl_formatting="MARKDOWN")
    false_count = 0
    for name in arguments.logs or LOADERS:
        log = LOADERS[name]()
        counts = count_by_kind(
            audit_recommender(log, fit_recommender(log, arguments.models.split(",")))
        )
        print(name, counts)
        false_count += counts["false"].sum()
    raise SystemExit(false_count > 0)


if __name__ == "__main__":
    main()
