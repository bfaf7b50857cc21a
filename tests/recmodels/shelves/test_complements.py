"""The `category_backoff` of a `together` shelf."""

from datetime import UTC

import polars as pl
import pytest

from harness.reason_audit import ReasonAuditor
from nightrec.recmodels import Recommender
from nightrec.schemas import ConfigError
from tests.recmodels.shelves.shelf_builders import END, build_events, fit_shelf_recommender
from tests.recmodels.shop import COLUMN_OPTIONS

pytestmark = pytest.mark.xdist_group("complements")

SETTINGS = {"kind": "together", "category_backoff": True}
ITEMS = pl.DataFrame(
    [
        *((item, "printers") for item in ("laser", "inkjet", "plotter")),
        *((item, "supplies") for item in ("paper", "toner", "labels")),
        ("cable", "cables"),
        ("mug", "gifts"),
        ("sticker", None),
    ],
    ["item", "category"],
    orient="row",
)
ORDERS = [
    *((f"paper{index}", ["laser", "paper"]) for index in range(6)),
    *((f"printers{index}", ["laser", "inkjet"]) for index in range(3)),
    ("toner0", ["laser", "toner"]),
    ("toner1", ["laser", "toner"]),
    ("toner2", ["inkjet", "toner"]),
    ("cable0", ["inkjet", "cable"]),
    *[("labels0", ["laser", "labels"])] * 4,  # One user's orders are not evidence for a category.
    ("plotter0", ["plotter"]),
    ("mug0", ["mug"]),
    ("sticker0", ["sticker"]),
]
EVENTS = build_events(
    [
        (user, item, index % 9 + 0.5, str(index))
        for index, (user, items) in enumerate(ORDERS)
        for item in items
    ],
    "order",
)


@pytest.fixture(scope="module")
def recommender():
    shelves = {
        "backoff": SETTINGS,
        "direct": {"kind": "together"},
        "filtered": SETTINGS | {"where": "item.id != 'paper'"},
    }
    return Recommender.fit(
        EVENTS,
        **COLUMN_OPTIONS,
        order="order",
        items=ITEMS,
        category="category",
        models={"use": []},
        shelves=shelves,
    )


def list_items(recommender, shelf_name, key):
    return recommender.shelf(shelf_name, key)["item_id"].to_list()


def test_item_without_shared_orders_gets_the_complements_of_its_category(recommender):
    assert list_items(recommender, "direct", "plotter") == []
    assert recommender.shelf("backoff", "plotter")["item_id", "reason"].rows() == [
        ("paper", "taken with items like plotter"),
        ("toner", "taken with items like plotter"),
    ]


def test_own_partners_precede_the_complements_with_unchanged_rows(recommender):
    direct_rows = recommender.shelf("direct", "inkjet")
    rows = recommender.shelf("backoff", "inkjet")
    assert rows.head(-1).equals(direct_rows)
    assert rows["item_id"][-1] == "paper"


@pytest.mark.parametrize("key", ["mug", "sticker"])
def test_item_whose_category_has_no_complements_has_no_rows(recommender, key):
    assert list_items(recommender, "backoff", key) == []


def test_rules_apply_to_the_complements(recommender):
    assert list_items(recommender, "filtered", "plotter") == ["toner"]


def test_reasons_are_true_after_saving_and_loading(recommender, tmp_path):
    recommender.save(tmp_path)
    loaded = Recommender.load(tmp_path)
    events = EVENTS.with_columns(pl.col("time").dt.replace_time_zone("UTC"), is_interaction=True)
    auditor = ReasonAuditor(events, END.replace(tzinfo=UTC), ITEMS, loaded.fold.time_scale)

    rows = auditor.audit_rows(pl.concat(loaded.shelf("backoff", key) for key in ITEMS["item"]))

    assert {"taken_with_items_like", "often_taken_with"} <= set(rows["kind"])
    assert rows.filter(~pl.col("is_true")).to_dicts() == []


@pytest.mark.parametrize(
    ("kind", "message"), [("together", "needs items.category"), ("next", 'kind "together"')]
)
def test_inapplicable_backoff_is_a_config_error(kind, message):
    with pytest.raises(ConfigError, match=message):
        fit_shelf_recommender(EVENTS, SETTINGS | {"kind": kind})
