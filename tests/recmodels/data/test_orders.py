from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nightrec.recmodels.data import EventLog
from nightrec.recmodels.data.user_batch import SAME_ORDER
from nightrec.schemas.config import EventsConfig

START = datetime(2025, 1, 1, tzinfo=UTC)


def build_single_pair_log(quantities, days=None, config=None, **extra_columns):
    """Build the log of one user-item pair with `quantities`, from a reverse-ordered frame."""
    times = [START + timedelta(day) for day in days or range(len(quantities))]
    events = pl.DataFrame(
        {"time": times, "quantity": pl.Series(quantities, dtype=float), **extra_columns}
    )
    events = events.with_columns(user_id=pl.lit("u"), item_id=pl.lit("i"))
    return EventLog.from_frame(events.reverse(), config)


@pytest.mark.parametrize(
    ("quantities", "is_positive", "is_excluded"),
    [
        ([12, -2], True, False),
        ([12, -12], False, True),
        ([0.1, 0.2, -0.3], False, True),
        ([-5], False, True),
        ([-5, 1], True, False),
        ([3, -3, None], False, True),
        ([0], False, False),
    ],
)
def test_returns_are_netted_against_earlier_purchases(quantities, is_positive, is_excluded):
    users = build_single_pair_log(quantities).users
    assert users.liked.nnz == is_positive
    assert users.get_excluded_items(repeats=True).nnz == is_excluded


def test_a_return_sorts_after_a_purchase_with_the_same_timestamp():
    users = build_single_pair_log([-2, 2], days=[0, 0]).users
    assert users.get_excluded_items(repeats=True).nnz == 1


def test_a_cart_quantity_does_not_count_as_a_purchase():
    config = EventsConfig(weights={"cart": 2, "purchase": 5})
    event_types = ["cart", "purchase", "refund"]
    users = build_single_pair_log([1, 1, -1], config=config, event=event_types).users
    assert users.liked.nnz == 0
    assert users.get_excluded_items(repeats=True).nnz == 1


@given(st.lists(st.integers(-4, 4), min_size=2, max_size=10))
def test_a_later_return_does_not_change_the_digest_of_earlier_events(quantities):
    full_log = build_single_pair_log(quantities)
    prefix_log = build_single_pair_log(quantities[:-1])
    cutoffs = [full_log.time[-1]]
    assert full_log.compute_prefix_digests(cutoffs) == prefix_log.compute_prefix_digests(cutoffs)


def test_same_order_flag_is_set_only_on_a_repeated_order_line():
    log = build_single_pair_log([1] * 5, order_id=["a", "a", "b", None, None])
    assert np.flatnonzero(log.flags & SAME_ORDER).tolist() == [1]
