from datetime import UTC, datetime

import polars as pl
import pytest

from nightrec.recmodels.data.event_encoding import compact_events
from nightrec.recmodels.data.user_batch import SHOWN
from nightrec.schemas.config import EventsConfig
from tests.recmodels.data.log_builders import build_fold


@pytest.fixture(scope="module")
def users():
    rows = [
        ("a", "0", 0, "View"),
        ("a", "1", 0, "view"),
        ("a", "1", 1, "purchase"),
        ("a", "2", 0, "shown"),
        ("a", "3", 0, "other"),
        ("a", "4", 0, "view"),
    ]
    settings = {
        "weights": {"view": 1, "Purchase": 4},
        "seen": ["purchase"],
        "impressions": ["shown"],
    }
    return build_fold(rows, 2, ["event"], **settings).users


def test_event_weights_set_the_strength_case_insensitively(users):
    assert users.liked.toarray().tolist() == [[1, 2, 0, 0, 1]]


def test_only_the_configured_event_types_mark_an_item_as_seen(users):
    assert users.seen.indices.tolist() == [1]


def test_impression_event_types_set_the_shown_flag(users):
    assert users.build_flag_matrix(SHOWN).indices.tolist() == [2]


@pytest.fixture(scope="module")
def users_with_ratings():
    rows = [("a", "0", 0, None), ("a", "0", 1, 2.0), ("a", "1", 0, 4.0)]
    return build_fold(rows, 2, ["rating"], like_rating=4).users


def test_rating_below_like_rating_is_not_a_positive_interaction(users_with_ratings):
    assert users_with_ratings.liked.indices.tolist() == [1]


def test_rating_below_like_rating_marks_the_item_as_seen(users_with_ratings):
    assert users_with_ratings.seen.indices.tolist() == [0, 1]


def test_event_weights_are_ignored_in_a_log_with_quantities_and_no_event_types():
    events = pl.DataFrame(
        {
            "user_id": "ann",
            "item_id": ["mug", "lamp"],
            "time": datetime(2026, 1, 1, tzinfo=UTC),
            "quantity": [2.0, -1.0],
        }
    )
    with_weights = compact_events(events, EventsConfig(weights={"view": 1, "purchase": 5}))
    assert with_weights.equals(compact_events(events, EventsConfig()))
