import polars as pl
import pytest

from nightrec.recmodels.evaluation.concentration import (
    describe_excessive_concentration,
    measure_concentration,
)
from tests.recmodels.data.log_builders import build_fold

ITEM_IDS = [f"i{index:02}" for index in range(40)]


@pytest.fixture(scope="module")
def fold():
    """Return a fold with four categories of ten items, and one recent event on each item."""
    rows = [("a", item, 30) for item in ITEM_IDS] + [("b", ITEM_IDS[0], 0)]
    items = pl.DataFrame({"item_id": ITEM_IDS, "category": [item[1] for item in ITEM_IDS]})
    return build_fold(rows, 31, items=items)


def measure_lists(fold, *batches, has_categories=True):
    return measure_concentration(fold, {"lists": map(pl.Series, batches)}, has_categories)


def test_top_category_fractions_match_the_rows_and_the_recent_events(fold):
    result = measure_lists(fold, ["i00", "i01", "i10"], ["i01"])["lists"]
    expected = {"slot_fraction": 0.75, "event_fraction": 0.25, "top_item": "i01"}
    assert result.top_category.model_dump() == expected


def test_lists_of_one_category_cause_a_warning_that_names_the_cap(fold):
    warnings = describe_excessive_concentration(measure_lists(fold, ITEM_IDS[:10]))
    assert "100% of the slots" in warnings[0]
    assert "max_per_category" in warnings[0]


def test_lists_that_follow_the_demand_cause_no_warning(fold):
    assert describe_excessive_concentration(measure_lists(fold, ITEM_IDS)) == []


def test_no_category_is_measured_without_a_category_column(fold):
    assert measure_lists(fold, ITEM_IDS, has_categories=False)["lists"].top_category is None
