import numpy as np
import polars as pl
import pytest

from tests.recmodels.data.log_builders import build_fold


@pytest.fixture(scope="module")
def trends():
    """Return the trends of a fold with the items x and y.

    Item x has interactions by one user 6 days before the cutoff, and by four users 3 days before
    the cutoff. Item y has no interaction before the cutoff.
    """
    rows = [("a", "x", 0), ("b", "x", 3), ("a", "y", 7)]
    rows += [(user, "x", day) for user in "cde" for day in (1, 2, 3)]
    items = pl.DataFrame({"item_id": ["y"], "listed": [True]})
    return build_fold(rows, cutoff_day=6, items=items).trends


def test_decayed_counts_down_weight_the_three_most_recent_users(trends):
    expected = [2**-24 + (1 + 3 * 0.1) * 2**-12, 0]
    np.testing.assert_allclose(trends.get_decayed_counts(0.25), expected, rtol=1e-6)


def test_item_age_equals_the_days_since_the_first_event(trends):
    np.testing.assert_allclose(trends.age[:1], [6])


def test_item_age_is_nan_for_an_item_without_events(trends):
    np.testing.assert_allclose(trends.age[1:], [np.nan])
