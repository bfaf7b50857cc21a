"""Tests of the features that compare a candidate's attributes with the history's."""

import numpy as np
import polars as pl
import pytest

from nightrec.recmodels.data.attribute_tables import build_item_table
from nightrec.recmodels.members import Pairs, Request
from nightrec.recmodels.members.attributes import MAX_AFFINITIES, AttributesMember
from nightrec.recmodels.rules.eligibility import Rules
from nightrec.schemas.config import ItemColumns
from nightrec.schemas.lists import ListsConfig
from tests.recmodels.training_runs import build_fold, fit_default_member

ITEMS = pl.DataFrame(
    {
        "id": ["a", "b", "c", "d", "e"],
        "code": ["101", "101", "102", "102", None],
        "price": ["1", "2", "30", "4000", None],
    }
)
# Ann's weights are 1 for `a` and 1 / (1 + 14 / 7) for `c`, so their shares are 0.75 and 0.25.
EVENTS = [("ann", "a", 30), ("ann", "c", 44), *(("bob", item, 1) for item in "bde")]


def compute_first_user_features(rows=ITEMS, attributes=None):
    table = ItemColumns(id="id", category="code", attributes=attributes)
    fold = build_fold(EVENTS, build_item_table(rows, table, listed=True))
    request = Request(fold, Rules.from_settings(fold, ListsConfig()), {})
    pairs = Pairs(np.zeros(rows.height, int), np.arange(rows.height))
    features = fit_default_member(AttributesMember, fold).features(request, pairs)
    return {feature.name: feature.values for feature in features}, fold


@pytest.fixture(scope="module")
def features():
    return compute_first_user_features()[0]


def test_category_share_is_weighted_by_recency_within_the_history(features):
    expected = [0.75, 0.75, 0.25, 0.25, 0]
    np.testing.assert_allclose(features["category_share_of_history"], expected, rtol=1e-5)


def test_text_affinity_is_the_log_ratio_to_the_global_share():
    features, fold = compute_first_user_features()
    shares = fold.trends.compute_share(30)
    first = np.log((0.75 + 0.01) / (shares[:2].sum() + 0.01))
    second = np.log((0.25 + 0.01) / (shares[2:4].sum() + 0.01))

    expected = [first, first, second, second, 0]
    np.testing.assert_allclose(features["affinity.code"], expected, atol=1e-5)


def test_number_affinity_is_the_quantile_distance_from_the_usual_value(features):
    quantiles = np.array([1 / 8, 3 / 8, 5 / 8, 7 / 8, np.nan])
    usual_quantile = 0.75 * quantiles[0] + 0.25 * quantiles[2]

    expected = 1 - abs(quantiles - usual_quantile)
    np.testing.assert_allclose(features["affinity.price"], expected, rtol=1e-5)


def test_numeric_category_code_is_text(features):
    assert features["item.code"].to_list() == ITEMS["code"].to_list()


def test_number_of_affinities_is_bounded():
    rows = ITEMS.with_columns(**{f"price{index}": "price" for index in range(MAX_AFFINITIES)})

    features, _ = compute_first_user_features(rows, attributes=rows.columns[1:])

    assert sum(name.startswith("affinity.") for name in features) == MAX_AFFINITIES
