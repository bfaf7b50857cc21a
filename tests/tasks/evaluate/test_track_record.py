"""Tests of the serving intervals that are derived from the pointer log."""

from datetime import UTC, date, datetime
from types import SimpleNamespace

import pytest

from nightrec.schemas.pointer import PointerChange
from nightrec.tasks.evaluate.track_record import ServingInterval, list_serving_intervals
from nightrec.tasks.store import pointer


def create_timestamp(day, hour=0):
    return datetime(2026, 1, day, hour, tzinfo=UTC)


def get_release_id(day):
    return f"2026-01-{day:02}-a"


@pytest.fixture
def list_intervals(project, monkeypatch):
    """Return a function that computes the serving intervals as of 8 January.

    The argument `changes` contains (time, action, release day) triples.
    """

    def list_intervals(changes, manifests=()):
        pointer_changes = [
            PointerChange(
                id=str(index), time=time, action=action, release=get_release_id(day), previous=None
            )
            for index, (time, action, day) in enumerate(changes)
        ]
        monkeypatch.setattr(pointer, "list_changes", lambda _: pointer_changes)
        return list_serving_intervals(project.run_context.with_date("2026-01-08"), list(manifests))

    return list_intervals


def test_intervals_of_scheduled_runs_use_wall_clock_time(list_intervals):
    changes = [
        (create_timestamp(1, 2), "promote", 1),
        (create_timestamp(2, 3), "promote", 2),
        (create_timestamp(2, 9), "rollback", 1),
        (create_timestamp(5, 9), "unpin", 1),
        (create_timestamp(7, 2), "promote", 4),
        (create_timestamp(8, 1), "promote", 8),
    ]
    assert list_intervals(changes) == [
        ServingInterval(get_release_id(1), create_timestamp(1, 2), create_timestamp(2, 3)),
        ServingInterval(get_release_id(2), create_timestamp(2, 3), create_timestamp(2, 9)),
        ServingInterval(get_release_id(1), create_timestamp(2, 9), create_timestamp(7, 2)),
        ServingInterval(get_release_id(4), create_timestamp(7, 2), None),
    ]


def test_intervals_of_replayed_runs_use_release_dates(list_intervals):
    changes = [
        (create_timestamp(20, 1), "promote", 1),
        (create_timestamp(20, 2), "promote", 3),
        (create_timestamp(20, 4), "rollback", 1),
    ]
    manifests = [
        SimpleNamespace(as_of=date(2026, 1, 5), created=create_timestamp(20, 3)),
        SimpleNamespace(as_of=date(2026, 1, 7), created=create_timestamp(20, 5)),
    ]
    assert list_intervals(changes, manifests) == [
        ServingInterval(get_release_id(1), create_timestamp(1), create_timestamp(3)),
        ServingInterval(get_release_id(3), create_timestamp(3), create_timestamp(5)),
        ServingInterval(get_release_id(1), create_timestamp(5), None),
    ]


def test_refilter_after_the_cutoff_leaves_the_served_intervals_unchanged(project, monkeypatch):
    base_id = get_release_id(1)
    entries = [
        (create_timestamp(1, 2), "promote", base_id, None),
        (create_timestamp(6, 9), "refilter", f"{base_id}-f1", base_id),
        (create_timestamp(8, 1), "refilter", f"{base_id}-f2", f"{base_id}-f1"),
    ]
    changes = [
        PointerChange(id=str(index), time=time, action=action, release=release, previous=previous)
        for index, (time, action, release, previous) in enumerate(entries)
    ]
    monkeypatch.setattr(pointer, "list_changes", lambda _: changes)

    assert list_serving_intervals(project.run_context.with_date("2026-01-08"), []) == [
        ServingInterval(base_id, create_timestamp(1, 2), create_timestamp(6, 9)),
        ServingInterval(f"{base_id}-f1", create_timestamp(6, 9), None),
    ]
