"""Tests that `nightrec init` writes the rating threshold and the category cap."""

import tomllib

import polars as pl
import pytest

from nightrec.tasks.config_inference.proposal import propose_config

ITEM_IDS = [f"sku{index}" for index in range(120)]


def propose_document(directory, ratings=(1, 5), categories=None):
    rows = [
        (f"u{index % 37}", ITEM_IDS[index % 120], "2025-12-30", ratings[index % 7 % len(ratings)])
        for index in range(600)
    ]
    schema = ["user_id", "item_id", "time", "rating"]
    pl.DataFrame(rows, schema, orient="row").write_csv(directory / "ratings.csv")
    if categories:
        items = pl.DataFrame({"item_id": ITEM_IDS, "category": categories})
        items.write_csv(directory / "items.csv")
    return tomllib.loads(propose_config(str(directory), directory).toml)


@pytest.mark.parametrize(
    ("ratings", "expected"), [((1, 2, 3, 4, 5), 2.5), ((2, 7, 10), 5), ((0, 1), 0.5)]
)
def test_like_rating_is_the_midpoint_of_the_scale(tmp_path, ratings, expected):
    assert propose_document(tmp_path, ratings)["events"]["like_rating"] == expected


@pytest.mark.parametrize(("category_count", "expected"), [(12, 5), (3, 10), (2, None), (120, None)])
def test_category_cap_is_proposed_only_if_it_leaves_lists_full(tmp_path, category_count, expected):
    categories = [f"c{index % category_count}" for index in range(len(ITEM_IDS))]
    document = propose_document(tmp_path, categories=categories)
    assert document.get("lists", {}).get("max_per_category") == expected


def test_no_cap_is_proposed_if_every_item_shares_a_tag(tmp_path):
    categories = [f"Books|c{index % 12}" for index in range(len(ITEM_IDS))]
    assert "lists" not in propose_document(tmp_path, categories=categories)
