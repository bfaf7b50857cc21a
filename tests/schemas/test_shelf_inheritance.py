"""Tests of how a shelf's `deny` and `where` combine with those of `[lists]`."""

import pytest

from nightrec.schemas import ModelConfig
from nightrec.schemas.lists import join_conditions

SHOP_FILTERS = {"deny": ["fee"], "where": "item.age_days > 1 -- comment"}
SHELF_FILTERS = {"deny": "box", "where": "item.age_days < 9"}


def build_config(shelf):
    return ModelConfig(lists=SHOP_FILTERS, shelves={"new": {"kind": "for_you", **shelf}})


@pytest.mark.parametrize(
    ("shelf", "expected_deny", "expected_where"),
    [
        ({}, ("fee",), SHOP_FILTERS["where"]),
        (
            SHELF_FILTERS,
            ("fee", "box"),
            join_conditions(SHOP_FILTERS["where"], SHELF_FILTERS["where"]),
        ),
        ({"deny": [], "where": ""}, (), ""),
        (SHELF_FILTERS | {"override_filters": True}, ("box",), SHELF_FILTERS["where"]),
    ],
    ids=["inherited", "added", "dropped", "overridden"],
)
def test_shelf_filters_are_resolved_once(shelf, expected_deny, expected_where):
    config = build_config(shelf)
    assert config.shelves["new"].deny == expected_deny
    assert config.shelves["new"].where == expected_where
    assert ModelConfig.model_validate_json(config.model_dump_json()) == config
