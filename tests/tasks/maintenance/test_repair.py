"""Tests that corrupt files are detected, reported by key, and restored from the source files."""

import json
from datetime import date

import pytest

from harness.projects import ITEMS
from nightrec.schemas import layout
from nightrec.schemas.errors import ConfigError, DataError
from nightrec.tasks.erasure.forget import erase_users
from tests.tasks.daily_logs import (
    HEADER,
    create_ingested_project,
    delete_log_files,
    find_corruptions,
    format_day_rows,
    repair_project,
    replace_days,
)

EVENTS_KEY = layout.get_events_key(date(2026, 1, 3))


def flip_bit(data, relative_offset):
    corrupt_data = bytearray(data)
    corrupt_data[int(relative_offset * len(data))] ^= 1
    return bytes(corrupt_data)


def corrupt_event_file(store, defect, previous_data):
    if defect == "deleted":
        store.delete([EVENTS_KEY])
        return
    corrupt_contents = {
        "bit flip in data": flip_bit(store.read(EVENTS_KEY), 0.05),
        "bit flip in footer": flip_bit(store.read(EVENTS_KEY), 0.95),
        "truncated": b"",
        "other day": store.read(layout.get_events_key(date(2026, 1, 2))),
        "stale": previous_data,
    }
    store.write(EVENTS_KEY, corrupt_contents[defect])


@pytest.fixture(params=["missing", "invalid"])
def events_before_ledger_loss(request, project):
    """Return the events of `project` after a correction, and delete or corrupt the ledger."""
    replace_days(project, format_day_rows(2, "z"))
    events = project.read_events()
    if request.param == "missing":
        project.store.delete([layout.LEDGER])
    else:
        project.store.write(layout.LEDGER, b"{")
    return events


@pytest.fixture
def project_with_corrupt_snapshot(project):
    (project.directory / "items.csv").write_text("item,title,category\na,Apple,x\nb,Bun,y\n")
    project.configure(items=ITEMS).ingest()
    (key,) = project.store.list_keys(layout.ATTRIBUTES)
    project.store.write(key, project.store.read(key).replace(b"Apple", b"Ample"))
    return project


@pytest.mark.parametrize(
    ("location", "defect"),
    [
        ("s3", "deleted"),
        ("s3", "bit flip in data"),
        ("local", "deleted"),
        ("local", "bit flip in data"),
        ("local", "bit flip in footer"),
        ("local", "truncated"),
        ("local", "other day"),
        ("local", "stale"),
    ],
    indirect=["location"],
)
def test_repair_restores_a_corrupt_event_file(tmp_path, location, defect):
    project = create_ingested_project(tmp_path, day_count=3, store=location)
    previous_data = project.store.read(EVENTS_KEY)
    project.write("late.csv", HEADER + format_day_rows(3, "l"))
    project.ingest()
    expected_events = project.read_events()
    corrupt_event_file(project.store, defect, previous_data)

    with pytest.raises(DataError, match=r"date=2026-01-03.*verify CONFIG --repair"):
        project.load_dataset("latest")
    assert [corruption.key for corruption in find_corruptions(project)] == [EVENTS_KEY]

    (result,) = repair_project(project)

    assert result.is_whole
    assert project.read_events().equals(expected_events)
    assert find_corruptions(project) == []


def test_verify_repair_reports_the_unrecoverable_event_count(project):
    project.store.delete(project.store.list_keys(layout.EVENTS)[3:5])
    project.write("late.csv", HEADER + format_day_rows(4, "l"))
    with pytest.raises(DataError, match="missing"):
        delete_log_files(project).ingest()
    assert project.invoke("verify").returncode == 3

    repair_process = project.invoke("verify", "--repair", "--json")

    assert repair_process.returncode == 3
    outcomes = [repair["outcome"] for repair in json.loads(repair_process.stdout)["repairs"]]
    assert outcomes == ["1 events restored; 2 are in no file any more", "3 events restored"]
    assert project.invoke("verify").returncode == 0


@pytest.mark.usefixtures("events_before_ledger_loss")
def test_ingest_without_a_valid_ledger_fails(project):
    with pytest.raises(DataError, match=r"ledger\.json.*--repair"):
        project.configure(timezone="Asia/Tokyo").ingest()


@pytest.mark.usefixtures("events_before_ledger_loss")
def test_ledger_is_not_reconstructed_under_changed_settings(project):
    with pytest.raises(ConfigError, match="Restore the columns"):
        repair_project(project.configure(timezone="Asia/Tokyo"))


def test_ingest_after_ledger_reconstruction_adds_no_events(project, events_before_ledger_loss):
    repair_project(project)
    assert project.ingest().kept == 0
    assert project.read_events().equals(events_before_ledger_loss)


def test_reconstructed_ledger_detects_a_missing_erasure_record(project):
    erase_users(project.config, project.store, ["nobody"])
    project.store.delete([layout.LEDGER])
    repair_project(project)

    project.store.delete([layout.REMOVALS])

    with pytest.raises(DataError, match="record of erased users"):
        project.ingest()


def test_corrupt_snapshot_error_suggests_a_repair(project_with_corrupt_snapshot):
    with pytest.raises(DataError, match="verify CONFIG --repair"):
        project_with_corrupt_snapshot.load_dataset("latest")


@pytest.mark.parametrize("appended_rows", ["", "c,Cup,x\n"], ids=["same table", "changed table"])
def test_repair_replaces_a_corrupt_snapshot(project_with_corrupt_snapshot, appended_rows):
    project = project_with_corrupt_snapshot
    table_path = project.directory / "items.csv"
    table_path.write_text(table_path.read_text() + appended_rows)

    repair_project(project)

    assert find_corruptions(project) == []
    _, dataset = project.load_dataset("latest")
    assert dataset.size.events == 18


def test_repair_regenerates_a_missing_quarantine_file(project):
    project.write("invalid.csv", HEADER + format_day_rows(7) + "u,a,never,s,k\n")
    project.ingest()
    expected_rows = project.read_quarantine()
    project.store.delete(project.store.list_keys(layout.QUARANTINE))

    repair_project(project)

    assert project.read_quarantine().equals(expected_rows)
    assert expected_rows.columns == ["file", "row", "reason", "time"]
