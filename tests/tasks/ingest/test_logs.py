"""Tests of repeated ingests: redelivery, duplicates, truncated files, concurrency and failures."""

import gzip
from concurrent.futures import ThreadPoolExecutor

import polars as pl
import pytest

from harness.projects import Project
from nightrec.schemas import layout
from nightrec.schemas.errors import ConfigError, DataError, StoreError
from nightrec.tasks.ingest import day_partitions, staging
from tests.tasks.logs import HEADER


def format_rows(day, items="ab"):
    return "".join(f"u,{item},2026-01-{day:02} 10:00:00\n" for item in items)


@pytest.fixture
def any_store_project(tmp_path, location):
    """Return a project that has ingested January 4, parametrized over local and S3 stores."""
    project = Project(tmp_path, store=location)
    project.write("today.csv", HEADER + format_rows(4))
    project.ingest()
    return project


def test_overwritten_file_appends_to_the_stored_events(any_store_project):
    any_store_project.write("today.csv", HEADER + format_rows(5))
    assert any_store_project.ingest().kept == 2
    assert any_store_project.read_events().height == 4


def test_copy_of_an_ingested_file_counts_as_unchanged(any_store_project):
    any_store_project.write("copy.csv", HEADER + format_rows(4))
    accounting = any_store_project.ingest()
    assert accounting.files == 0
    assert accounting.unchanged_files == 2
    assert accounting.read == 0


def test_late_file_is_merged_into_day_partitions(any_store_project):
    any_store_project.write("late.csv", HEADER + format_rows(1) + format_rows(4, "bc"))
    accounting = any_store_project.ingest()
    assert accounting.files == 1
    assert accounting.kept == 3
    assert accounting.duplicate == 1
    days = map(layout.parse_events_day, any_store_project.store.list_keys("events/"))
    assert list(map(str, days)) == ["2026-01-01", "2026-01-04"]


def test_deleting_a_log_file_preserves_its_stored_events(any_store_project):
    (any_store_project.directory / "logs/today.csv").unlink()
    assert any_store_project.ingest().read == 0
    assert any_store_project.read_events().height == 2


def test_unchanged_file_is_not_opened(project, monkeypatch):
    project.write("1.csv", HEADER + format_rows(1))
    project.ingest()
    opened_names = []
    digest_file = staging._digest_file

    def record_path_and_digest_file(source, path):
        opened_names.append(path.name)
        return digest_file(source, path)

    monkeypatch.setattr(staging, "_digest_file", record_path_and_digest_file)
    project.write("2.csv", HEADER + format_rows(2))
    project.ingest()
    assert opened_names == ["2.csv"]


def test_day_without_new_events_is_not_rewritten(project):
    project.write("1.csv", HEADER + format_rows(1))
    project.ingest()
    (first_entry,) = project.store.list_entries("events/")
    project.write("2.csv", HEADER + format_rows(2))
    project.ingest()
    assert project.store.list_entries("events/")[0] == first_entry


def test_next_ingest_reads_the_remaining_rows_of_partially_written_files(project):
    plain_log = HEADER + format_rows(1, "abcd")
    compressed_log = gzip.compress((HEADER + format_rows(2, "abcd")).encode())
    project.write("a.csv", plain_log[:-12])
    project.write("b.csv.gz", compressed_log[:-12])
    with pytest.raises(DataError, match="still being written"):
        project.ingest()
    assert project.read_events().height == 3

    project.write("a.csv", plain_log)
    project.write("b.csv.gz", compressed_log)
    project.ingest()
    assert project.read_events().height == 8


@pytest.mark.parametrize("final_name", ["a.csv", "renamed.csv"])
@pytest.mark.parametrize(
    ("header", "complete_row", "truncated_row", "event_id"),
    [
        ("user,time,item", "u,2026-01-02,item123", "u,2026-01-02,item1", None),
        ("id,user,item,time", "9,u,b,2026-01-02 10:30:00", "9,u,b,2026-01-02", "id"),
    ],
)
def test_truncated_last_row_is_replaced_by_the_complete_row(
    tmp_path, header, complete_row, truncated_row, event_id, final_name
):
    project = Project(tmp_path / "project", logs={"event_id": event_id})
    reference = Project(tmp_path / "reference", logs={"event_id": event_id})
    truncated_path = project.write("a.csv", f"{header}\n{truncated_row}")
    assert project.ingest().kept == 1
    truncated_path.unlink()
    project.write(final_name, f"{header}\n{complete_row}\n")
    reference.write(final_name, f"{header}\n{complete_row}\n")
    reference.ingest()

    assert project.ingest().kept == 1
    assert project.read_events().equals(reference.read_events())


def test_complete_last_row_without_a_line_ending_is_never_removed(project):
    versions = [format_rows(1), format_rows(1) + format_rows(2), format_rows(3)]
    for rows, expected_event_count in zip(versions, [2, 4, 6], strict=True):
        project.write("today.csv", HEADER + rows.rstrip())
        assert project.ingest().kept == 2
        assert project.read_events().height == expected_event_count


def test_rows_that_differ_only_in_event_type_are_not_duplicates(project):
    rows = "".join(f"u,a,2026-01-01,{event_type}\n" for event_type in ("view", "purchase", "view"))
    project.write("a.csv", f"USER_ID,ITEM_ID,TIMESTAMP,EVENT_TYPE\n{rows}")
    logs = {"user": "user_id", "item": "item_id", "time": "timestamp", "event": "event_type"}
    accounting = project.configure(logs=logs).ingest()
    assert accounting.kept == 2
    assert accounting.duplicate == 1


@pytest.mark.parametrize("file_order", [(0, 1), (1, 0)])
def test_repeated_event_id_on_the_next_day_is_a_duplicate(project, file_order):
    file_rows = [
        "1,u,a,2026-01-01 23:59:59\n2,u,a,2026-01-01 23:59:59\n",
        "1,u,a,2026-01-02 00:00:01\n",
    ]
    project.configure(logs={"event_id": "id"})
    kept_count = 0
    for index in file_order:
        project.write(f"{index}.csv", f"id,{HEADER}{file_rows[index]}")
        kept_count += project.ingest().kept
    assert kept_count == 2
    assert project.read_events()["time"].dt.day().to_list() == [1, 1]


@pytest.mark.parametrize(("later_day", "expected_kept_count"), [(15, 0), (16, 1)])
def test_event_ids_are_deduplicated_within_two_weeks_only(project, later_day, expected_kept_count):
    project.configure(logs={"event_id": "id"}).write("a.csv", f"id,{HEADER}1,u,a,2026-01-01\n")
    project.ingest()
    project.write("b.csv", f"id,{HEADER}1,u,a,2026-01-{later_day}\n")
    assert project.ingest().kept == expected_kept_count


def test_non_unique_column_is_rejected_as_an_event_id(project):
    rows = "".join(f"{item // 20},u,{item},2026-01-01\n" for item in range(100))
    project.configure(logs={"event_id": "order"}).write("a.csv", f"order,{HEADER}{rows}")
    with pytest.raises(DataError, match=r"95 of 100 rows share their `order`"):
        project.ingest()
    assert project.configure(logs={"event_id": None}).ingest().kept == 100


def test_repeated_event_id_with_another_item_is_not_a_duplicate(project):
    for day in (1, 2):  # As from an exporter that numbers each file's rows from 1.
        project.write(f"{day}.csv", f"id,{HEADER}1,u,item{day},2026-01-0{day}\n")
    assert project.configure(logs={"event_id": "id"}).ingest().kept == 2


def test_hive_partitioned_directory_with_marker_files_is_ingested(project):
    for day in (1, 2):
        directory = f"time=2026-01-0{day}"
        project.write(f"{directory}/part.parquet", pl.DataFrame({"user": ["u"], "item": ["a"]}))
        project.write(f"{directory}/_SUCCESS", "done")
    assert project.ingest().kept == 2


def test_empty_glob_match_is_accepted_after_log_rotation(project):
    path = project.configure(logs={"path": "logs/*.csv"}).write("a.csv", HEADER + format_rows(1))
    project.ingest()
    path.unlink()
    assert project.ingest().read == 0


def test_changed_glob_that_matches_nothing_raises_config_error(project):
    project.configure(logs={"path": "logs/*.csv"}).write("a.csv", HEADER + format_rows(1))
    project.ingest()
    with pytest.raises(ConfigError, match=r"No file is at .*cvs"):
        project.configure(logs={"path": "logs/*.cvs"}).ingest()


def test_concurrent_ingests_store_each_event_exactly_once(tmp_path, location):
    projects = [Project(tmp_path / str(index), store=location) for index in range(4)]
    for index, project in enumerate(projects):
        rows = "".join(format_rows(day, ["shared", index]) for day in range(1, 9))
        project.write("a.csv", HEADER + rows)

    with ThreadPoolExecutor(4) as pool:
        kept_count = sum(accounting.kept for accounting in pool.map(Project.ingest, projects))

    events = projects[0].read_events()
    assert kept_count == 40
    assert events.height == 40
    assert events.n_unique() == 40


@pytest.mark.parametrize("successful_write_count", range(5))
def test_retry_completes_an_ingest_that_failed_at_any_write(
    project, monkeypatch, successful_write_count
):
    project.write("a.csv", HEADER + format_rows(1) + format_rows(2) + format_rows(3))
    store_class = type(project.store)
    compare_and_swap = store_class.compare_and_swap
    allowed_writes = iter(range(successful_write_count))

    def compare_and_swap_with_fault(*arguments):
        if next(allowed_writes, None) is None:
            raise StoreError("Injected failure.")
        return compare_and_swap(*arguments)

    with monkeypatch.context() as patch, pytest.raises(StoreError):
        patch.setattr(store_class, "compare_and_swap", compare_and_swap_with_fault)
        project.ingest()
    project.ingest()
    assert project.read_events().height == 6


def test_events_that_spill_to_disk_are_stored(project, monkeypatch):
    monkeypatch.setattr(day_partitions, "_MAX_UNPARTITIONED_ROWS", 3)
    monkeypatch.setattr(day_partitions, "_MAX_MEMORY_BYTES", 400)
    for index in range(5):
        rows = format_rows(1, [index, "x"]) + format_rows(2, [index])
        project.write(f"{index}.csv", HEADER + rows)
    assert project.ingest().kept == 11


@pytest.mark.parametrize("content", ["", HEADER, HEADER + ",a,2026-01-01\n"])
def test_log_without_events_is_rejected_before_the_store_is_created(project, content):
    project.write("a.csv", content)
    with pytest.raises(DataError, match="empty"):
        project.ingest()
    assert not (project.directory / "store").exists()


def test_online_retail_ingest_produces_the_expected_row_counts(tmp_path, public_data):
    logs = {
        "path": str(public_data / "online-retail"),
        "user": "CustomerID",
        "item": "StockCode",
        "time": "InvoiceDate",
        "where": "Quantity > 0",
    }
    accounting = Project(tmp_path, logs=logs).ingest()
    assert accounting.read == 541_909
    assert accounting.anonymous == 135_080
    assert accounting.filtered == 8_905
    assert accounting.quarantined == 0
