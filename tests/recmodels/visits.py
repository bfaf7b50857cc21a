"""A simulated log in which the order of a visit's items predicts the next item."""

from datetime import datetime, timedelta
from functools import cache

import numpy as np
import polars as pl

ITEM_COUNT = 150
SESSION_COUNT = 2500


def format_item(index):
    return f"i{index % ITEM_COUNT:03}"


@cache
def simulate_visits():
    """Simulate visits of four events, which mostly step to the item with the next number."""
    random = np.random.default_rng(0)
    rows = []
    for _ in range(SESSION_COUNT):
        user = f"u{random.integers(700)}"
        start = datetime(2026, 1, 1) - timedelta(days=random.uniform(0.01, 40))
        items = random.integers(ITEM_COUNT) + random.choice([1, 2], 4, p=[0.85, 0.15]).cumsum()
        rows += [
            (user, format_item(item), start + timedelta(minutes=position))
            for position, item in enumerate(items)
        ]
    return pl.DataFrame(rows, ["user", "item", "time"], orient="row")
