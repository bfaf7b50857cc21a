"""Rules that read the `with_item.` columns of a shelf's key."""

from dataclasses import replace

import polars as pl
import pytest

from nightrec.recmodels import Recommender
from nightrec.recmodels.serving.refilter import Refilter
from nightrec.recmodels.serving.segmentation import Segmentation
from nightrec.schemas import ConfigError
from tests.recmodels.shelves.shelf_builders import build_events
from tests.recmodels.shop import COLUMN_OPTIONS

pytestmark = pytest.mark.xdist_group("with_item")

OTHER_CATEGORY = "item.category != with_item.category"
RIVAL_CARDS = [f"card{index}" for index in range(120)]  # More than a key's retained candidates.
ITEMS = pl.DataFrame(
    [
        *((item, "cards", 100, 0) for item in ("card", *RIVAL_CARDS)),
        ("cable", "cables", 5, 0),
        ("adapter", "cables", 8, 0),
        ("game", "games", 40, 18),
        ("sticker", None, 1, 0),
    ],
    ["item", "category", "price", "min_age"],
    orient="row",
)
ORDERS = [
    *[["card", *RIVAL_CARDS]] * 30,
    *[["card", "cable", "adapter", "game", "sticker"]] * 2,
    ["card", "cable"],
]
USERS = pl.DataFrame(
    {
        "user": [f"u{index}" for index in range(len(ORDERS))],
        "age": [12] + [30] * (len(ORDERS) - 1),
        "budget": [106, 110] + [200] * (len(ORDERS) - 2),
    }
)
SHELF_RULES = {
    "cross": {"where": OTHER_CATEGORY},
    "budget": {"where": f"{OTHER_CATEGORY} AND item.price + with_item.price <= user.budget"},
    "high_budget": {
        "where": "item.id = 'cable' AND item.price + 2 * with_item.price <= user.budget + 5"
    },
    "games": {"where": "user.age >= item.min_age AND item.price * 2.5 = with_item.price"},
    "boost": {
        "where": OTHER_CATEGORY,
        "boost": "CASE WHEN item.price * 2.5 = with_item.price THEN 99 END",
    },
    "reserve": {
        "where": OTHER_CATEGORY,
        "reserve": [{"where": "item.price * 3 > with_item.price", "ranks": [1]}],
    },
    "same_age": {"where": "item.age_days = with_item.age_days AND item.id < with_item.id"},
}


def fit_recommender(**options):
    rows = [(f"u{index}", item, 1.5) for index, order in enumerate(ORDERS) for item in order]
    tables = {"items": ITEMS, "users": USERS, "category": "category"}
    return Recommender.fit(
        build_events(rows), **COLUMN_OPTIONS, **tables, models={"use": []}, **options
    )


@pytest.fixture(scope="module")
def recommender():
    shelves = {name: {"kind": "together", **rules} for name, rules in SHELF_RULES.items()}
    return fit_recommender(shelves=shelves)


def list_items(recommender, shelf, key, **attributes):
    return recommender.shelf(shelf, key, attributes=attributes)["item_id"].to_list()


def test_complements_are_listed_although_same_category_items_are_more_frequent(recommender):
    assert list_items(recommender, "cross", "card") == ["cable", "adapter", "game"]


def test_a_key_with_a_null_value_fails_the_condition(recommender):
    assert list_items(recommender, "cross", "sticker") == []


def test_the_condition_holds_for_every_item_of_a_basket(recommender):
    assert list_items(recommender, "cross", ["card", "cable"]) == ["game"]


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [({"budget": 110}, ["cable", "adapter"]), ({}, ["cable"])],
    ids=["given", "missing"],
)
def test_a_predicate_reads_the_user_the_item_and_the_key(recommender, attributes, expected):
    assert list_items(recommender, "budget", "card", **attributes) == expected


def test_a_visitor_is_not_shown_a_key_s_only_partner_if_a_segment_may_not_see_it(recommender):
    assert list_items(recommender, "games", "card", age=30) == ["game"]
    assert list_items(recommender, "games", "card") == []


def test_a_visitor_gets_no_rows_for_a_key_that_exhausts_the_lowest_budget(recommender):
    assert list_items(recommender, "high_budget", "card", budget=200) == ["cable"]
    assert list_items(recommender, "high_budget", "card") == []


@pytest.mark.parametrize("shelf", ["boost", "reserve"])
def test_reranking_rules_read_the_key(recommender, shelf):
    assert list_items(recommender, shelf, "card") == ["game", "cable", "adapter"]


def test_built_in_columns_of_the_key_are_readable(recommender):
    assert list_items(recommender, "same_age", "cable") == ["adapter"]


def test_users_whose_lists_differ_only_by_key_are_in_different_segments(recommender):
    assert Segmentation.from_release(recommender).combinations["segment"].n_unique() == 3


def test_a_refilter_applies_a_changed_column_of_the_key(recommender):
    category = pl.col("item.category").replace("cards", "cables")
    policy = replace(recommender.policy, items=recommender.policy.items.with_columns(category))
    refilter = Refilter.from_tables(recommender, recommender.fold.catalogue, policy)
    assert refilter.changes_query_results()
    assert list_items(Recommender.from_release(refilter.release), "cross", "card") == ["game"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lists": {"where": OTHER_CATEGORY}}, "not keyed by an item"),
        ({"shelves": {"a": {"kind": "audience", "boost": "with_item.price"}}}, "not keyed by"),
        ({"shelves": {"a": {"kind": "together", "where": "with_item.prise > 1"}}}, "`price`"),
    ],
)
def test_invalid_use_of_with_item_raises_a_config_error(options, message):
    with pytest.raises(ConfigError, match=message):
        fit_recommender(**options)
