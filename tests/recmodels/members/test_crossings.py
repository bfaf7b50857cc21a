"""Tests of GCFM's attribute fields, and of the wording of its crossings."""

import json
from datetime import timedelta

import numpy as np
import polars as pl
import pytest

from nightrec.recmodels import Compute, Recommender
from nightrec.recmodels.algorithms.gcfm.fields import fit_fields
from nightrec.recmodels.members.crossings import describe_crossing
from tests.recmodels.training_runs import CUTOFF

pytestmark = pytest.mark.xdist_group("planted_rule")

USER_COUNT = 1500
ITEM_COUNT = 45
EVENT_COUNT = 4500
RISK_LEVELS = ("Conservative", "Balanced", "Aggressive")
CATEGORIES = ("Bond", "Fund", "Stock")  # In the order of the risk levels that prefer them.
FIELDS = fit_fields(
    pl.DataFrame(
        {
            "item.country": ["GR", "FR", "GR"],
            "user.country": ["GR", "FR", "GR"],
            "item.listPrice": [5.0, 20.0, 80.0],
            "affinity.brand": [-1.0, 0.0, 2.0],
            "popularity_7d": [-9.0, -6.0, -3.0],
        }
    ),
    bins=8,
)


@pytest.fixture(scope="module")
def recommender():
    """Fit on a log in which a user's risk level determines the category of 70% of the events."""
    random = np.random.default_rng(0)
    users = random.integers(USER_COUNT, size=EVENT_COUNT)
    random_items = random.integers(ITEM_COUNT, size=EVENT_COUNT)
    preferred_items = random_items // 3 * 3 + users % 3
    events = pl.DataFrame(
        {
            "user": users,
            "item": np.where(random.random(EVENT_COUNT) < 0.7, preferred_items, random_items),
            "time": [CUTOFF - timedelta(days) for days in random.uniform(0, 120, EVENT_COUNT)],
        }
    )
    user_table = {
        "user": range(USER_COUNT),
        "riskLevel": RISK_LEVELS * (USER_COUNT // 3),
        "region": random.choice(["North", "South"], USER_COUNT),
        "tier": random.choice(["Gold", "Silver"], USER_COUNT),
    }
    item_table = {
        "item": range(ITEM_COUNT),
        "category": CATEGORIES * (ITEM_COUNT // 3),
        "price": random.uniform(1, 100, ITEM_COUNT),
    }
    return Recommender.fit(
        events,
        user="user",
        item="item",
        time="time",
        users=pl.DataFrame(user_table),
        items=pl.DataFrame(item_table),
        category="category",
        static=["riskLevel", "region", "price"],
        models={"use": ["gcfm"], "gcfm": {"max_fields": 6, "max_steps": 90, "batch_size": 256}},
        shelves={},
        compute=Compute(1),
    )


def test_static_attributes_and_affinities_are_fields_beyond_max_fields(recommender):
    field_names = [field.name for field in recommender.members["gcfm"].trained.fields]

    assert {name for name in field_names if "." in name} == {
        *("user.riskLevel", "user.region", "item.category", "item.price"),
        *("affinity.category", "affinity.price"),
    }


def test_planted_rule_leads_the_explanations(recommender):
    user_ids = recommender.fold.users.ids[:30]
    matches = []
    for user, item in recommender.recommend_many(user_ids, k=1)["user_id", "item_id"].rows():
        index = int(user) % 3
        expected = f"risk level {RISK_LEVELS[index]} x category {CATEGORIES[index]}"
        crossing = recommender.explain(user, item).crossings[0]
        matches.append(crossing["description"] == expected and crossing["contribution"] > 0)

    assert np.mean(matches) >= 0.8


def test_model_records_have_no_user_attribute_value(recommender):
    records = json.dumps(
        [record.model_dump(mode="json") for record in recommender.records.values()]
    )

    assert [level for level in RISK_LEVELS if level in records] == []


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (("item.country", "GR", "user.country", "FR"), "user country FR x item country GR"),
        (("item.listPrice", "20", "affinity.brand", "1.5"), "list price 20 x brand affinity high"),
        (("item.listPrice", None, "popularity_7d", "-12"), "list price none x popularity 7d low"),
    ],
)
def test_description_has_attribute_values_and_feature_levels(cells, expected):
    keys = ("field", "field_value", "neighbour", "neighbour_value")

    assert describe_crossing(dict(zip(keys, cells, strict=True)), FIELDS) == expected
