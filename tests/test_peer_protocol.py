"""Tests of the inputs and the list handling that the peers' benchmark scripts share."""

from datetime import UTC, datetime

import numpy as np
import polars as pl
import pyarrow as pa
import pytest

from benchmarks.logs import PublicLog
from benchmarks.peers import protocol
from benchmarks.peers.__main__ import write_inputs

# The validation window starts on 2025-01-15, and the test window on 2025-01-29.
AS_OF = "2025-01-29"
EVENTS = [
    ("ann", "mug", 1),
    ("bob", "pot", 2),
    ("bob", "cup", 3),
    ("ann", "cup", 15),
    ("bob", "jug", 20),
    ("ann", "jug", 29),
]


@pytest.fixture
def task(tmp_path, monkeypatch):
    rows = [(user, item, datetime(2025, 1, day, tzinfo=UTC)) for user, item, day in EVENTS]
    events = pl.DataFrame(rows, schema=["user_id", "item_id", "time"], orient="row")
    monkeypatch.setattr(PublicLog, "load_events", lambda log: events)
    monkeypatch.setattr(pa, "set_cpu_count", lambda count: None)  # It would affect later tests.
    monkeypatch.setattr("sys.argv", ["peer", str(tmp_path), "1"])
    write_inputs(tmp_path, "online-retail", AS_OF)
    return protocol.load_task()


def test_peer_inputs_omit_the_test_window(task):
    assert pl.read_parquet(task.directory / "events.parquet")["time"].max().day == 20


def test_validation_split_omits_the_validation_window(task):
    assert task.validation.events["item_id"].to_pylist() == ["mug", "pot", "cup"]


def test_top_items_omit_seen_items(task):
    item_indices = {"mug": 0, "pot": 1, "cup": 2, "jug": 3}
    scores = np.array([[4.0, 1.0, 3.0, 2.0]])
    lists = protocol.select_top_items(task.final, ["ann"], scores, item_indices)
    assert lists == {"ann": ["jug", "pot"]}


def test_short_list_is_filled_with_unseen_recent_items(task):
    assert task.final.fill_lists({"ann": ["pot"]}) == {"ann": ["pot", "jug"]}


def test_validation_score_is_the_mean_ndcg(task):
    ndcg = task.score_validation_lists({"ann": ["pot", "cup"], "bob": ["jug"]})
    assert ndcg == pytest.approx((1 / np.log2(3) + 1) / 2)
