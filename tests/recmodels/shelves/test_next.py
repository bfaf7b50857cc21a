"""The `next` shelf: direction, back-off, reasons and the log that it needs."""

from datetime import UTC, timedelta

import polars as pl
import pytest

from harness.reason_audit import ReasonAuditor
from nightrec.recmodels import Recommender
from nightrec.schemas import ConfigError
from tests.recmodels.shelves.shelf_builders import END, SHELF_NAME, fit_shelf_recommender
from tests.recmodels.shop import COLUMN_OPTIONS

pytestmark = pytest.mark.xdist_group("next_shelf")

SESSIONS = [
    *[["search", "printer", "toner"]] * 6,
    *[["card"]] * 40,
    *[["laser"]] * 3,
    ["scanner", "toner"],
    ["unvisited printer"],
    ["uncategorized"],
]
CATEGORIES = dict.fromkeys(("printer", "laser", "unvisited printer"), "printers")
CATEGORIES |= {"card": "cards", "toner": "supplies", "scanner": "scanners", "search": "pages"}
ITEMS = pl.DataFrame({"item": list(CATEGORIES), "category": list(CATEGORIES.values())})
EVENTS = pl.DataFrame(
    {"user": f"u{index}", "item": item, "time": END - timedelta(hours=5, minutes=-position)}
    for index, session in enumerate(SESSIONS)
    for position, item in enumerate(session)
)


@pytest.fixture(scope="module")
def recommender():
    shelves = {
        SHELF_NAME: {"kind": "next"},
        "cross": {"kind": "next", "where": "item.category != with_item.category"},
    }
    options = {"items": ITEMS, "category": "category", "models": {"use": []}}
    return Recommender.fit(EVENTS, **COLUMN_OPTIONS, **options, shelves=shelves)


def list_items(recommender, key, shelf=SHELF_NAME):
    return recommender.shelf(shelf, key)["item_id"].to_list()


def test_the_following_item_outranks_the_preceding_item(recommender):
    assert list_items(recommender, "printer")[:2] == ["toner", "search"]


def test_an_item_with_one_co_visit_backs_off_to_paths_of_two_steps(recommender):
    assert set(list_items(recommender, "scanner")) == {"toner", "printer", "search"}


def test_an_item_with_no_co_visit_backs_off_to_only_its_own_category(recommender):
    assert list_items(recommender, "unvisited printer") == ["printer", "laser"]
    assert list_items(recommender, "uncategorized") == []


def test_a_condition_on_the_key_also_applies_to_the_back_off(recommender):
    assert list_items(recommender, "printer", "cross") == ["toner", "search", "scanner"]


def test_reasons_are_true_of_the_log_and_respect_the_direction(recommender):
    rows = recommender.shelf(SHELF_NAME, "printer")
    reasons = dict(rows.select("item_id", "reason").rows())
    assert reasons["toner"] == "often follows printer"
    assert reasons["search"] == "goes with printer"
    assert reasons["laser"] == "described like printer"
    events = EVENTS.with_columns(pl.col("time").dt.replace_time_zone("UTC"), is_interaction=True)
    assert ReasonAuditor(events, END.replace(tzinfo=UTC), ITEMS).audit_rows(rows)["is_true"].all()


def test_a_basket_raises_a_config_error(recommender):
    with pytest.raises(ConfigError, match="not a basket"):
        recommender.shelf(SHELF_NAME, ["printer", "toner"])


def test_a_log_with_dates_only_raises_a_config_error():
    with pytest.raises(ConfigError, match="the log has no sessions"):
        fit_shelf_recommender(EVENTS.with_columns(pl.col("time").dt.date()), {"kind": "next"})
