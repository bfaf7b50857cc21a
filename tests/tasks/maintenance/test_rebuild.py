"""Tests that a rebuild applies a changed config and retains events whose files were deleted."""

import polars as pl
import pytest

from harness.projects import Project
from nightrec.schemas import columns, layout
from nightrec.schemas.errors import ConfigError
from tests.tasks.daily_logs import (
    HEADER,
    create_ingested_project,
    delete_log_files,
    find_corruptions,
    format_day_rows,
    read_item_sequence,
    rebuild_project,
    repair_project,
)


@pytest.fixture
def project_with_all_columns(tmp_path):
    keys = [*columns.CONFIG_KEYS.values(), "time_of_day"]
    project = Project(tmp_path, logs={key: key for key in keys})
    row = dict.fromkeys(keys, "1") | {"time": "2026-01-01", "time_of_day": "09:30", "country": "x"}
    project.write("all.csv", pl.DataFrame([row]))
    project.ingest()
    return project


def test_ingest_under_a_changed_timezone_requires_a_rebuild(project):
    with pytest.raises(ConfigError, match=r"timezone.*--rebuild"):
        project.configure(timezone="Asia/Tokyo").ingest()


@pytest.mark.parametrize("utc_offset", ["", "Z"])
def test_rebuild_under_a_changed_timezone_equals_an_ingest_of_all_files(tmp_path, utc_offset):
    reference = create_ingested_project(
        tmp_path / "reference", utc_offset=utc_offset, timezone="Asia/Tokyo"
    )
    project = create_ingested_project(tmp_path / "shop", utc_offset=utc_offset)
    delete_log_files(project).configure(timezone="Asia/Tokyo")

    result = rebuild_project(project)

    assert result.carried_count == 12
    assert project.read_events().equals(reference.read_events())


def test_rebuild_produces_a_consistent_ledger(project):
    rebuild_project(delete_log_files(project).configure(timezone="Asia/Tokyo"))
    assert project.ingest().read == 0
    assert find_corruptions(project) == []


@pytest.mark.parametrize(
    ("log_settings", "expected_items"),
    [
        ({"event": "kind"}, "abc" * 6),
        ({"where": "item != 'b'"}, "ac" * 6),
        ({"where": "kind = 'k0'"}, "abc" * 4 + "ac" * 2),
    ],
)
def test_rebuild_retains_events_whose_files_are_deleted(project, log_settings, expected_items):
    rebuild_project(delete_log_files(project).configure(logs=log_settings))
    assert read_item_sequence(project) == expected_items


def test_rebuild_archives_the_previous_events(project):
    rebuild_project(delete_log_files(project).configure(logs={"where": "item != 'b'"}))
    assert pl.read_parquet(project.directory / "store/archive/*/events/*/*.parquet").height == 18


def test_rebuild_preserves_every_mapped_column(project_with_all_columns):
    project = project_with_all_columns
    expected_events = project.read_events().with_columns(context_country=pl.lit("x"))
    rebuild_project(project.configure(logs={"context": ["country"]}))
    assert project.read_events().equals(expected_events)


def test_repair_restores_every_mapped_column(project_with_all_columns):
    project = project_with_all_columns
    expected_events = project.read_events()
    project.store.delete(project.store.list_keys(layout.EVENTS))
    repair_project(project)
    assert project.read_events().equals(expected_events)


def test_rebuild_without_any_source_file_retains_all_events(project):
    rebuild_project(delete_log_files(project, range(1, 7)).configure(timezone="Europe/Paris"))
    assert read_item_sequence(project) == "abc" * 6


def test_rebuild_accepts_a_renamed_source_column(project):
    delete_log_files(project, range(1, 7))
    project.write("7.csv", HEADER.replace("user", "customer") + format_day_rows(7))
    rebuild_project(project.configure(logs={"user": "customer"}))
    assert read_item_sequence(project) == "abc" * 7


def test_rebuild_aborts_if_stored_events_are_not_convertible(project):
    expected_events = project.read_events()
    delete_log_files(project).configure(logs={"user": "session"})

    with pytest.raises(ConfigError, match=r"^12 stored .* --files-only"):
        rebuild_project(project)

    assert project.read_events().equals(expected_events)


def test_files_only_rebuild_discards_events_whose_files_are_deleted(project):
    delete_log_files(project).configure(logs={"user": "session"})
    assert project.invoke("ingest", "--rebuild", "--files-only").returncode == 0
    assert project.read_events()["user_id"].to_list() == ["s0", "s0", "s1", "s1", "s2", "s2"]
