"""The inputs, the validation metric and the output that the peers' scripts share.

This module runs in each peer's interpreter, so it needs only Python 3.13, numpy and pyarrow.
"""

import json
import sys
from collections import Counter, defaultdict
from datetime import UTC, datetime, timedelta
from importlib import metadata
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

LIST_LENGTH = 10
GAINS = 1 / np.log2(np.arange(LIST_LENGTH) + 2)
USERS_PER_BLOCK = 500


class Split:
    """The events before `cutoff`, and the `users` who need lists at that time.

    Attributes:
        events: A table of `user_id`, `item_id` and `time`, in time order.
        excluded_items: The items that may not be listed, by user id. It is empty with `repeats`.
    """

    def __init__(self, events, cutoff, users, window_days, repeats):
        self.events = events.filter(pc.field("time") < cutoff)
        self.cutoff = cutoff
        self.users = users
        self.window_days = window_days
        self.repeats = repeats
        self.excluded_items = defaultdict(set)
        if not repeats:
            pairs = self.events.select(["user_id", "item_id"]).to_pydict().values()
            for user, item in zip(*pairs, strict=True):
                self.excluded_items[user].add(item)
        recent_counts = Counter(self.select_recent_events(window_days)["item_id"].to_pylist())
        self._popular_items = [item for item, _ in recent_counts.most_common()]

    def select_recent_events(self, days):
        """Return the events of the `days` days before the cutoff, or all if `days` is None."""
        if days is None:
            return self.events
        return self.events.filter(pc.field("time") >= self.cutoff - timedelta(days))

    def fill_lists(self, lists):
        """Return every user's list, filling short or missing ones with recently popular items."""
        filled_lists = {}
        for user in self.users:
            items = lists.get(user, [])
            excluded = self.excluded_items[user].union(items)
            fallback_items = (item for item in self._popular_items if item not in excluded)
            filled_lists[user] = list(islice(chain(items, fallback_items), LIST_LENGTH))
        return filled_lists


class Task(NamedTuple):
    """One log at one date. `validation` has its cutoff one window before that of `final`."""

    directory: Path
    budget_seconds: float
    validation: Split
    validation_hits: dict[str, list[str]]
    final: Split

    def score_validation_lists(self, lists):
        """Return the mean NDCG@10 of `lists`, once filled, on the validation window."""
        ndcg = []
        for user, items in self.validation.fill_lists(lists).items():
            hits = self.validation_hits[user]
            dcg = sum(gain for gain, item in zip(GAINS, items, strict=False) if item in hits)
            ndcg.append(dcg / GAINS[: len(hits)].sum())
        return float(np.mean(ndcg))

    def write_result(self, package, lists, details):
        """Write the final `lists`, once filled, with the version of `package` and `details`."""
        result = {
            "version": metadata.version(package),
            "lists": self.final.fill_lists(lists),
            "details": details,
        }
        (self.directory / "result.json").write_text(json.dumps(result))


def load_task():
    """Return the `Task` of the command line `DIRECTORY BUDGET_SECONDS`."""
    pa.set_cpu_count(1)
    directory = Path(sys.argv[1])
    request = json.loads((directory / "request.json").read_text())
    events = pq.read_table(directory / "events.parquet")
    cutoff = datetime.fromisoformat(request["as_of"]).replace(tzinfo=UTC)
    days, repeats, hits = request["window_days"], request["repeats"], request["validation_hits"]
    validation = Split(events, cutoff - timedelta(days), list(hits), days, repeats)
    final = Split(events, cutoff, request["users"], days, repeats)
    return Task(directory, float(sys.argv[2]), validation, hits, final)


def select_top_items(split, users, scores, item_indices):
    """Return the top items of each of `users`, without the excluded items or scores of -inf.

    Args:
        split: The `Split` whose `excluded_items` apply.
        users: The user id of each row of `scores`.
        scores: A dense users x items array, which is modified in place.
        item_indices: The column of each item id, in column order.
    """
    item_ids = list(item_indices)
    lists = {}
    for user, row in zip(users, scores, strict=True):
        excluded = split.excluded_items[user]
        row[[item_indices[item] for item in excluded if item in item_indices]] = -np.inf
        columns = np.flatnonzero(row > -np.inf)
        if len(columns) > LIST_LENGTH:
            columns = columns[np.argpartition(-row[columns], LIST_LENGTH)[:LIST_LENGTH]]
        lists[user] = [item_ids[column] for column in columns[np.argsort(-row[columns])]]
    return lists
