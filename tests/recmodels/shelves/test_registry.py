"""Contract tests for every registered shelf kind, and tests of shelf config validation."""

from typing import get_args

import pytest

from nightrec.recmodels import Recommender
from nightrec.recmodels.shelves.registry import SHELF_CLASSES, restore_shelf
from nightrec.schemas import ConfigError
from nightrec.schemas.lists import ShelfKind
from tests.recmodels.shelves.shelf_builders import build_events
from tests.recmodels.shop import fit_recommender

pytestmark = pytest.mark.xdist_group("shelf_registry")


@pytest.fixture(scope="module", params=["time", None], ids=["with_times", "without_times"])
def two_event_recommender(request):
    """Return a recommender with a shelf of each kind that needs no sessions, named after it."""
    shelves = {
        kind: {"kind": kind} for kind in SHELF_CLASSES if not SHELF_CLASSES[kind].needs_sessions
    }
    shelves["popular"]["by"] = "page"
    events = build_events([("a", "x", 1.0, "p"), ("b", "y", 1.0, "q")], "page")
    return Recommender.fit(
        events, user="user", item="item", time=request.param, context="page", shelves=shelves
    )


def test_the_config_accepts_exactly_the_registered_kinds():
    assert set(get_args(ShelfKind)) == set(SHELF_CLASSES)


@pytest.mark.parametrize(
    ("kind", "key", "expected"),
    [
        ("for_you", "a", ["y"]),
        ("again", "a", ["x"]),
        ("recent", "a", ["x"]),
        ("together", "x", []),
        ("audience", "x", ["b"]),
        ("popular", "p", ["x", "y"]),
    ],
)
def test_each_shelf_kind_returns_the_expected_list_for_a_two_event_log(
    two_event_recommender, kind, key, expected
):
    assert two_event_recommender.shelf(kind, key)[:, 1].to_list() == expected


@pytest.mark.parametrize(("kind", "version"), [("for_you", 2), ("unregistered", 1)])
def test_restore_shelf_rejects_an_unknown_kind_or_version(kind, version):
    with pytest.raises(ConfigError, match="Upgrade nightrec"):
        restore_shelf({"kind": kind, "version": version, "fields": {}})


@pytest.mark.parametrize(
    ("shelves", "message"),
    [
        ({"a": {"kind": "popular"}}, "needs `by`"),
        ({"a": {"kind": "popular", "by": "regoin"}}, "Did you mean `region`"),
        ({"a": {"kind": "popular", "by": "source"}}, "write user.source"),
        ({"a": {"kind": "audience", "rotate": 0.5}}, "no meaning"),
        ({"a": {"kind": "again", "lenght": 5}}, "Did you mean `shelves.a.length`"),
        ({"../a": {"kind": "again"}}, "cannot name a file"),
        ({"a": {"kind": "other"}}, "for_you"),
    ],
)
def test_invalid_shelf_settings_raise_a_config_error_with_the_cause(shelves, message):
    with pytest.raises(ConfigError, match=message):
        fit_recommender(shelves=shelves)
