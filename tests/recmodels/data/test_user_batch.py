import numpy as np
import polars as pl
import pytest

from tests.recmodels.data.log_builders import START_DAY, build_fold


@pytest.fixture(scope="module")
def users():
    rows = [("a", "x", 4), ("a", "y", 1), ("a", "x", 0), ("a", "z", 2), ("b", "z", 3)]
    return build_fold(rows, cutoff_day=5).users


def test_counts_matrix_contains_the_event_count_per_pair(users):
    assert users.counts.toarray().tolist() == [[2, 1, 1], [0, 0, 1]]


def test_ages_matrix_contains_the_days_since_the_last_event_per_pair(users):
    assert users.ages.toarray().tolist() == [[1, 4, 3], [0, 0, 2]]


def test_first_times_matrix_contains_the_first_event_time_per_pair(users):
    assert (users.first_times.data - START_DAY).tolist() == [0, 1, 2, 3]


def test_sequences_are_sorted_by_batch_row_and_time(users):
    assert users.take(np.array([1, 0])).sequences()["item"].to_list() == [2, 0, 1, 2, 0]


def test_append_events_preserves_the_order_of_the_items(users):
    unknown_user = users.create_unknown_users(pl.Series(["new"]))
    session = unknown_user.append_events(np.zeros(4, int), np.array([2, 0, 2, 1]))
    assert session.sequences()["item"].to_list() == [2, 0, 2, 1]


def test_group_rows_store_the_group_value_in_rule_attributes(users):
    rows = users.create_group_rows(pl.Series(["east", "west"]), ["user.region"])
    assert rows.rule_attributes.to_dict(as_series=False) == {"user.region": ["east", "west"]}
