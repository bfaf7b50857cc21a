"""Tests that a correction replaces a period, and that the removed events are never restored."""

import pytest

from nightrec.schemas import layout
from nightrec.schemas.errors import DataError
from tests.tasks.daily_logs import (
    HEADER,
    format_day_rows,
    read_item_sequence,
    rebuild_project,
    repair_project,
    replace_days,
)

# The corrected file for days 2 and 3 has no event on day 3, and one outside the period.
CORRECTED_ROWS = format_day_rows(2, "azc") + format_day_rows(4, "y")
ITEMS_AFTER_REDELIVERY = "abc" + "azc" + "l" + "abc" * 3 + "n"


def redeliver_removed_rows(project):
    """Re-ingest days 2 and 3 into `project` with new items `l` and `n`. Return the row counts."""
    project.write("3.csv", HEADER + format_day_rows(3) + format_day_rows(7, "n"))
    project.write("copy.csv", HEADER + format_day_rows(2) + format_day_rows(3, "l"))
    return project.ingest()


def test_replace_modifies_only_events_within_the_period(project):
    replace_days(project, CORRECTED_ROWS)
    assert read_item_sequence(project) == "abc" + "azc" + "abc" * 3


def test_replace_counts_rows_outside_the_period_as_filtered(project):
    accounting = replace_days(project, CORRECTED_ROWS)
    assert accounting.read == 4
    assert accounting.kept == 3
    assert accounting.filtered == 1


def test_ingest_does_not_restore_removed_events(project):
    replace_days(project, CORRECTED_ROWS)
    assert redeliver_removed_rows(project).kept == 2
    assert read_item_sequence(project) == ITEMS_AFTER_REDELIVERY


def test_correction_persists_across_successive_rebuilds(project):
    replace_days(project, CORRECTED_ROWS)
    redeliver_removed_rows(project)
    for sections in ({}, {"timezone": "Asia/Tokyo"}, {"logs": {"event": "kind"}}):
        rebuild_project(project.configure(**sections))
        assert read_item_sequence(project) == ITEMS_AFTER_REDELIVERY


def test_correction_persists_across_successive_repairs(project):
    replace_days(project, CORRECTED_ROWS)
    redeliver_removed_rows(project)
    rebuild_project(project.configure(timezone="Asia/Tokyo"))
    for prefix in (layout.CORRECTIONS, layout.EVENTS):
        project.store.delete(project.store.list_keys(prefix)[:2])
        repair_project(project)
        rebuild_project(project)
        assert read_item_sequence(project) == ITEMS_AFTER_REDELIVERY


def test_second_correction_can_revert_the_first(project):
    replace_days(project, format_day_rows(2, "z"), last_day=2)
    replace_days(project, format_day_rows(2), last_day=2)
    rebuild_project(project)
    assert read_item_sequence(project) == "abc" * 6


def test_correction_removes_rows_that_were_not_yet_ingested(project):
    project.write("late.csv", HEADER + format_day_rows(2, "q"))
    replace_days(project, format_day_rows(2), last_day=2)
    rebuild_project(project)
    assert read_item_sequence(project) == "abc" * 6


def test_replace_rejects_files_without_events_in_the_period(project):
    with pytest.raises(DataError, match="nothing was replaced"):
        replace_days(project, format_day_rows(5))
