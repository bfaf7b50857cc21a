"""Tests of event and snapshot expiry, and of ingests after an expiry."""

from datetime import UTC, date, datetime, timedelta

import polars as pl
import pytest

from harness.projects import END, Project
from nightrec.schemas import layout
from nightrec.tasks.event_store.expiry import apply_expiry, plan_expiry
from nightrec.tasks.maintenance.replace import replace_period

AS_OF = date.fromisoformat(END)


def create_daily_log(directory, day_count, events_days):
    """Return an ingested project with one event on each of `day_count` days before `AS_OF`."""
    project = Project(directory, retention={"events_days": events_days})
    rows = (f"u1,i1,{AS_OF - timedelta(age)}\n" for age in range(1, day_count + 1))
    project.write("log.csv", "user,item,time\n" + "".join(rows))
    project.ingest()
    return project


def expire_events(project):
    apply_expiry(project.store, plan_expiry(project.config, project.store, AS_OF))


@pytest.mark.parametrize(
    ("elapsed_days", "events_days", "needs_confirmation"),
    [(1, 100, False), (30, 100, False), (1, 97, False), (1, 90, True), (60, 100, True)],
)
def test_expiry_requires_confirmation_if_expired_days_exceed_the_tolerance(
    tmp_path, elapsed_days, events_days, needs_confirmation
):
    project = create_daily_log(tmp_path, day_count=100, events_days=100)
    expire_events(project)
    config = project.configure(retention={"events_days": events_days}).config

    plan = plan_expiry(config, project.store, AS_OF + timedelta(elapsed_days))

    assert plan.needs_confirmation == needs_confirmation


def test_redelivered_old_rows_count_as_expired(tmp_path):
    project = create_daily_log(tmp_path, day_count=20, events_days=15)
    expire_events(project)
    project.write("again.csv", (tmp_path / "logs/log.csv").read_text() + "\n")

    accounting = project.ingest()

    assert accounting.expired == 5
    assert accounting.kept == 0


def test_unconfirmed_shorter_retention_does_not_filter_new_rows(tmp_path):
    project = create_daily_log(tmp_path, day_count=20, events_days=15)
    expire_events(project)
    project.write("late.csv", f"user,item,time\nu2,i1,{AS_OF - timedelta(10)}\n")

    assert project.configure(retention={"events_days": 1}).ingest().kept == 1


@pytest.mark.parametrize(("events_days", "expected_count"), [(18, 18), (None, 20)])
def test_longer_retention_reingests_the_source_files(tmp_path, events_days, expected_count):
    project = create_daily_log(tmp_path, day_count=20, events_days=5)
    expire_events(project)

    project.configure(retention={"events_days": events_days}).ingest()

    assert project.read_events().height == expected_count
    assert project.ingest().files == 0


def test_longer_retention_does_not_restore_rows_that_a_correction_removed(tmp_path):
    project = create_daily_log(tmp_path, day_count=20, events_days=5)
    day = AS_OF - timedelta(10)
    (tmp_path / "corrected.csv").write_text(f"user,item,time\nu2,i1,{day}\n")
    replace_period(project.config, project.store, day, day, str(tmp_path / "corrected.csv"))
    expire_events(project)

    project.configure(retention={"events_days": 30}).ingest()

    assert project.read_events().filter(pl.col("time").dt.date() == day, user_id="u1").is_empty()


def test_expiry_deletes_snapshots_superseded_before_the_cutoff(tmp_path):
    project = create_daily_log(tmp_path, day_count=20, events_days=15)
    now = datetime(2026, 1, 1, tzinfo=UTC)
    keys = [layout.get_snapshot_key("users", now - timedelta(age), "0") for age in (40, 30, 10)]
    for key in keys:
        project.store.write(key, b"")

    expire_events(project)

    assert project.store.list_keys(layout.get_snapshot_prefix("users")) == keys[1:]
