from datetime import UTC, date, datetime, timedelta
from itertools import pairwise
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl
import pytest

from nightrec.recmodels.data import AttributeTables, EventLog, Fold, to_epoch_days
from tests.recmodels.data.log_builders import build_fold

MINUTE = 1 / 1440


def list_sessions(fold, users=None):
    """Return each session as its user's id and its item ids, joined."""
    users = users or fold.users
    sessions = users.sessions
    item_ids = fold.catalogue.ids.gather(sessions.item).to_list()
    return [
        (users.ids[int(row)], "".join(item_ids[start:end]))
        for row, (start, end) in zip(sessions.rows, pairwise(sessions.indptr), strict=True)
    ]


def build_session_fold(rows):
    """Build a fold of one user from rows of (item, minute, session code)."""
    events = [("u", item, minute * MINUTE, code) for item, minute, code in rows]
    return build_fold(events, 30, ["session"])


def test_gap_of_over_thirty_minutes_ends_a_session():
    rows = [("u", "c", 0), ("u", "a", 30 * MINUTE), ("u", "b", 61 * MINUTE), ("v", "a", 0)]
    assert list_sessions(build_fold(rows, 1)) == [("u", "ca"), ("u", "b"), ("v", "a")]


def test_sessions_omit_events_that_are_not_positive():
    rows = [("u", "a", 0, "view"), ("u", "b", MINUTE, "shown"), ("u", "c", 2 * MINUTE, "view")]
    fold = build_fold(rows, 1, ["event"], impressions=["shown"])
    assert list_sessions(fold) == [("u", "ac")]


def test_session_id_spans_a_gap_and_separates_interleaved_visits():
    fold = build_session_fold([("a", 0, 7), ("b", 1, 9), ("c", 2, 9), ("d", 90, 7)])
    assert list_sessions(fold) == [("u", "bc"), ("u", "ad")]


def test_session_id_that_is_reused_on_another_day_starts_a_new_session():
    fold = build_session_fold([("a", 0, 7), ("b", 5, 7), ("c", 1440, 7)])
    assert list_sessions(fold) == [("u", "ab"), ("u", "c")]


def test_events_without_a_session_id_are_split_at_gaps():
    fold = build_session_fold([("a", 0, None), ("b", 5, None), ("c", 60, None), ("d", 61, 7)])
    assert list_sessions(fold) == [("u", "ab"), ("u", "c"), ("u", "d")]


@pytest.mark.parametrize("step", [1, -1])
def test_equal_times_are_ordered_independently_of_the_row_order(step):
    rows = [("b", 0, 7), ("a", 0, 7), ("a", 0, 9), ("c", 0, 9)]
    assert list_sessions(build_session_fold(rows[::step])) == [("u", "ab"), ("u", "ac")]


def test_appended_events_form_the_newest_session_in_their_order():
    fold = build_fold([("u", item, 1 - MINUTE) for item in "abc"], 1)
    users = fold.users.append_events(np.zeros(3, int), np.array([2, 0, 2]))
    assert list_sessions(fold, users) == [("u", "abc"), ("u", "cac")]


def test_fold_with_clock_times_has_sessions():
    assert build_fold([("u", "a", 0), ("u", "b", MINUTE)], 1).has_sessions


@pytest.mark.parametrize("session", [None, 7])
@pytest.mark.parametrize("timezone", ["UTC", "Europe/London", "Asia/Kathmandu"])
def test_fold_with_dates_only_has_no_sessions(timezone, session):
    days = [date(2026, 3, 25) + timedelta(index // 2) for index in range(20)]  # Spans a DST change.
    midnights = [datetime(*day.timetuple()[:3], tzinfo=ZoneInfo(timezone)) for day in days]
    times = [midnight.astimezone(UTC) for midnight in midnights]
    events = pl.DataFrame({"user_id": "u", "item_id": list("ab" * 10), "time": times})
    log = EventLog.from_frame(events.with_columns(session=pl.lit(session, pl.UInt32)))
    assert not Fold.from_log(log, AttributeTables(), to_epoch_days(times[-1]) + 1).has_sessions
