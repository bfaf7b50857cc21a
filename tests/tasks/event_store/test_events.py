"""Tests of event file verification, and of the date of the newest event."""

from datetime import date

import pytest

from nightrec.schemas import layout
from nightrec.schemas.errors import CorruptDataError
from nightrec.tasks.event_store import EventStore
from tests.tasks.daily_logs import create_ingested_project
from tests.tasks.logs import HEADER


def test_bit_flip_at_any_offset_is_detected(tmp_path):
    store = create_ingested_project(tmp_path, day_count=1).store
    event_store = EventStore.open(store)
    key = layout.get_events_key(date(2026, 1, 1))
    data = store.read(key)
    for offset in range(len(data)):
        corrupt_data = bytearray(data)
        corrupt_data[offset] ^= 1
        (store.root / key).write_bytes(corrupt_data)
        with pytest.raises(CorruptDataError):
            event_store.read_file(key)


@pytest.mark.parametrize(
    ("late_event_count", "expected_date"), [(1, date(2026, 1, 21)), (30, date(2026, 9, 2))]
)
def test_latest_date_excludes_trailing_events_only_below_the_outlier_limit(
    project, late_event_count, expected_date
):
    rows = [f"u{user},a,2026-01-{day:02}\n" for day in range(1, 21) for user in range(30)]
    rows += [f"u{user},a,2026-09-01\n" for user in range(late_event_count)]
    project.write("a.csv", HEADER + "".join(rows))
    project.ingest()
    assert project.run_context.with_date("latest").as_of == expected_date
