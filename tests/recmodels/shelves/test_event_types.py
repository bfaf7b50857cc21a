"""The `events` key, which restricts a shelf to some event types."""

import polars as pl
import pytest

from nightrec.recmodels import Recommender
from nightrec.schemas import ConfigError
from tests.recmodels.shelves.shelf_builders import build_events, fit_shelf_recommender
from tests.recmodels.shop import COLUMN_OPTIONS

pytestmark = pytest.mark.xdist_group("shelf_event_types")

WEIGHTS = {"view": 1, "purchase": 5, "refund": 0}
VIEWS = [(f"viewer{n}", item, 1.5, "view") for n in range(9) for item in ("camera", "rival")]
PURCHASES = [(f"buyer{n}", item, 1.5, "purchase") for n in range(3) for item in ("camera", "bag")]
EVENTS = build_events([*VIEWS, *PURCHASES, ("buyer0", "rival", 0.5, "view")], "event")


@pytest.fixture(scope="module")
def recommender():
    shelves = {}
    for kind in ("together", "popular", "again", "audience"):
        shelves[kind] = {"kind": kind, "repeats": True}
        if kind == "popular":
            shelves[kind]["by"] = "category"
        shelves[f"{kind}_bought"] = shelves[kind] | {"events": ["purchase"]}
    return Recommender.fit(
        EVENTS,
        **COLUMN_OPTIONS,
        event="event",
        items=pl.DataFrame({"item": ["camera", "rival", "bag"], "category": "photo"}),
        category="category",
        events={"weights": WEIGHTS},
        models={"use": []},
        shelves=shelves,
    )


@pytest.mark.parametrize(
    ("kind", "key", "expected"),
    [
        ("together", "camera", {"bag"}),
        ("popular", "photo", {"camera", "bag"}),
        ("again", "buyer0", {"camera", "bag"}),
        ("audience", "camera", {"buyer0", "buyer1", "buyer2"}),
    ],
)
def test_a_shelf_is_built_from_only_its_event_types(recommender, kind, key, expected):
    assert set(recommender.shelf(f"{kind}_bought", key)[:, 1]) == expected
    assert set(recommender.shelf(kind, key)[:, 1]) > expected


def test_a_saved_shelf_retains_its_event_types(recommender, tmp_path):
    recommender.save(tmp_path)
    rows = Recommender.load(tmp_path).shelf("again_bought", "buyer0")
    assert set(rows["item_id"]) == {"camera", "bag"}


@pytest.mark.parametrize(
    ("kind", "event_type", "options", "message"),
    [
        ("again", "purchase", {"event": None}, "needs logs.event"),
        ("again", "refund", {"events": {"weights": WEIGHTS}}, "has no weight"),
        ("again", "purchse", {}, "Did you mean `purchase`"),
        ("again", "cart", {"events": {"weights": WEIGHTS | {"cart": 3}}}, "no positive event"),
        ("for_you", "purchase", {}, "Set events.target"),
    ],
)
def test_invalid_event_types_raise_a_config_error(kind, event_type, options, message):
    with pytest.raises(ConfigError, match=message):
        fit_shelf_recommender(
            EVENTS, {"kind": kind, "events": [event_type]}, **{"event": "event"} | options
        )
