"""Tests that `forget` permanently erases the target user's data and preserves other users' data."""

import json
import os
import shutil
import subprocess
import sys
import threading
import tomllib
from datetime import date, datetime
from pathlib import Path

import polars as pl
import pytest
from typer.testing import CliRunner

from harness.decoding import find_files_containing
from harness.projects import END, HOSTILE, Project, get_small_shop
from nightrec.deployments.cli import app
from nightrec.recmodels import Recommender
from nightrec.schemas import layout
from nightrec.schemas.errors import ConfigError, DataError
from nightrec.tasks.erasure import revisions
from nightrec.tasks.erasure.forget import erase_users, guard_against_erasures, resume_erasure
from nightrec.tasks.erasure.writers import register_writer
from nightrec.tasks.ingest import logs
from nightrec.tasks.maintenance.rebuild import rebuild_logs
from nightrec.tasks.maintenance.replace import replace_period
from nightrec.tasks.maintenance.verify import verify_store
from nightrec.tasks.release import write
from nightrec.tasks.release.health import check_health
from nightrec.tasks.store import pointer, releases
from nightrec.tasks.store.local import LocalStore

# One test uses `full_run`, which a group with another name would create again.
pytestmark = pytest.mark.xdist_group("full_run")

ERASED_USER = "zoe@example.org"
IS_OTHER_USER = pl.col("user_id") != ERASED_USER
FIXTURES = Path(__file__).parents[1] / "fixtures"


class SimulatedKill(BaseException):
    pass


@pytest.fixture(scope="module", autouse=True)
def skip_reader_grace_period():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(revisions, "READER_GRACE_SECONDS", 0)
        yield


@pytest.fixture(scope="module")
def published_project(server, tmp_path_factory):
    """Return a project with two releases, shelves, a user table, a correction and archives.

    `ERASED_USER` is a buyer, the seller of a third of the items, and the referrer of a third of
    the users.
    """
    shop, events = get_small_shop()
    busiest_user = events.filter(pl.col("time") > datetime(2025, 12, 20))["user"].mode().min()
    renamed = pl.col("user").replace(busiest_user, ERASED_USER)
    people = pl.lit(pl.Series([ERASED_USER, "u001", "u002"])).gather(pl.int_range(pl.len()) % 3)
    project = Project.create_shop(
        tmp_path_factory.mktemp("company"),
        change=lambda rows: rows.with_columns(renamed, invited_by=people),
        logs={"context": ["invited_by"]},
        users={"path": "users.csv", "id": "user"},
        shelves={
            "again": {"kind": "again"},
            "crowd": {"kind": "audience"},
            "stalls": {"kind": "popular", "by": "item.seller", "where": ""},
        },
        lists={"where": "user.region != 'nowhere' OR user.referred_by = item.seller"},
        report={"sample_users": 3},
    )
    shop.build_user_table().with_columns(renamed, referred_by=people).write_csv(
        project.directory / "users.csv"
    )
    shop.build_item_table().with_columns(seller=people).write_csv(project.directory / "items.csv")
    project.ingest()
    replace_period(project.config, project.store, date(2025, 12, 10), date(2025, 12, 31))
    for day in ("2025-12-31", END):
        project.run(day, promote="force")
    return project


@pytest.fixture
def project(published_project, tmp_path):
    return published_project.copy(tmp_path)


@pytest.fixture(scope="module")
def erased_project(published_project, tmp_path_factory):
    """Return a copy of `published_project` without `ERASED_USER`, with the erasure's `receipt`."""
    project = published_project.copy(tmp_path_factory.mktemp("erased"))
    project.receipt = erase_user(project)
    return project


def erase_user(project, *user_ids, **options):
    return erase_users(project.config, project.store, user_ids or [ERASED_USER], **options)


def resume_pending_erasure(project):
    resume_erasure(project.config, project.store)


def find_id_locations(project, user_id=ERASED_USER):
    """Return the top-level store directories and release file names that contain `user_id`."""
    keys = find_files_containing(project.store, user_id)
    return {key.split("/")[-1 if key.startswith(layout.RELEASES) else 0] for key in keys}


def open_fixture(name, directory):
    shutil.copytree(FIXTURES / name / "shop", directory, dirs_exist_ok=True)
    project = Project(directory, **tomllib.loads((directory / "nightrec.toml").read_text()))
    return project.configure(logs={"path": None}) if name == "format-2" else project


def inject_kill_after_writes(monkeypatch, write_count):
    """Patch `LocalStore` to raise `SimulatedKill` on every write after the first `write_count`."""
    replace_file = LocalStore._commit_file
    remaining_writes = iter(range(write_count, -10_000, -1))

    def replace_file_or_raise_kill(*arguments):
        if next(remaining_writes) <= 0:
            raise SimulatedKill
        replace_file(*arguments)

    monkeypatch.setattr(LocalStore, "_commit_file", replace_file_or_raise_kill)


def test_id_search_decodes_every_file_type_that_contains_ids(project):
    assert find_id_locations(project) >= {
        *("events", "corrections", "archive", "attributes", "work"),
        *("recommendations.parquet", "again.parquet", "crowd.parquet", "stalls.parquet"),
        *("users.parquet", "user_facts.parquet", "items.safetensors", "stalls.safetensors"),
    }


def test_dry_run_returns_the_same_receipt_without_modifying_the_store(project, erased_project):
    entries = project.store.list_entries("")

    predicted = erase_user(project, dry_run=True)

    assert project.store.list_entries("") == entries
    ignored = {"time", "dry_run"}
    assert predicted.model_dump(exclude=ignored) == erased_project.receipt.model_dump(
        exclude=ignored
    )


def test_forget_command_prints_the_receipt_of_a_complete_erasure(project):
    event_count = project.read_events().filter(~IS_OTHER_USER).height

    result = project.invoke("forget", ERASED_USER, "nobody", "--json")

    assert result.returncode == 0
    assert find_id_locations(project) == set()
    assert ERASED_USER not in result.stdout + result.stderr
    receipt = json.loads(result.stdout)
    assert receipt["events"] == event_count > 0
    assert receipt["not_found"] == 1
    assert receipt["reference_columns"] == ["items.seller", "logs.invited_by", "users.referred_by"]


def test_erasure_preserves_the_events_and_lists_of_other_users(project, erased_project):
    event_keys = project.read_events().filter(IS_OTHER_USER).select("user_id", "item_id", "time")
    lists = project.read_table().filter(IS_OTHER_USER)
    stalls = project.read_table("shelves/stalls")

    assert erased_project.read_events().select(event_keys.columns).equals(event_keys)
    assert erased_project.read_table().equals(lists)
    assert verify_store(erased_project.config, erased_project.store).corruptions == []
    recommender = Recommender.load(erased_project.directory / "store")
    assert recommender.recommend("u001")["item_id"].equals(lists.filter(user_id="u001")["item_id"])
    expected_stall = stalls.filter(pl.first() == "u002")["item_id"]
    assert recommender.shelf("stalls", "u002")["item_id"].equals(expected_stall)


def test_audience_ranks_are_consecutive_after_an_erasure(erased_project):
    audiences = erased_project.read_table("shelves/crowd")

    expected_ranks = pl.int_range(1, pl.len() + 1).over("item_id")
    assert audiences.filter(pl.col("rank") != expected_ranks).is_empty()


def test_erased_user_is_not_restored_by_ingest_rebuild_run_or_rollback(
    published_project, erased_project, tmp_path
):
    first_release = releases.list_release_ids(published_project.store)[0]
    project = erased_project.copy(tmp_path)

    project.write("again.csv", (project.directory / "logs/all.csv").read_text() + "\n")
    assert project.ingest().erased >= erased_project.receipt.events
    rebuild_logs(project.config, project.store, files_only=True)
    assert project.run(promote="force").status == "published"
    assert pointer.roll_back_release(
        project.store, first_release
    ).release == layout.format_revision_id(first_release, 1)

    assert find_id_locations(project) == set()


def test_erasure_preserves_a_pin(project):
    first_release = releases.list_release_ids(project.store)[0]
    pointer.roll_back_release(project.store, first_release)

    erase_user(project)

    assert project.live_release == layout.format_revision_id(first_release, 1)
    assert pointer.read_pointer(project.store).pinned


def test_erasure_removes_only_the_target_user_from_members_and_the_report(full_run, tmp_path):
    project = full_run.copy(tmp_path)
    lists = project.read_table()
    page = project.store.read(layout.get_release_key(project.live_release, layout.REPORT)).decode()
    user_ids = lists["user_id"].unique(maintain_order=True)
    erased_user, *other_samples = (user for user in user_ids if f">{user[:4]}&lt;" in page)

    erase_user(project, erased_user)

    assert find_id_locations(project, erased_user[:5]) == set()
    assert len(other_samples) == 3
    assert all("report.html" in find_id_locations(project, user[:5]) for user in other_samples)
    served = Recommender.load(project.directory / "store").recommend_many([f"u001{HOSTILE}"])
    assert served["item_id"].equals(lists.filter(user_id=f"u001{HOSTILE}")["item_id"])


@pytest.mark.parametrize(("fixture", "user_id"), [("format-1", "u036"), ("format-2", "u009")])
def test_erasure_in_released_formats_removes_only_the_target_user(tmp_path, fixture, user_id):
    project = open_fixture(fixture, tmp_path)
    old_releases = releases.list_release_ids(project.store)
    assert {"attributes", "events", "recommendations.parquet"} <= find_id_locations(
        project, user_id
    )

    erase_user(project, user_id)

    assert find_id_locations(project, user_id) == set()
    for old, new in zip(old_releases, releases.list_release_ids(project.store), strict=True):
        before = Recommender.load(FIXTURES / fixture / "shop/store" / layout.get_release_key(old))
        after = Recommender.load(tmp_path / "store" / layout.get_release_key(new))
        assert after.recommend("u008", 25).equals(before.recommend("u008", 25))


def test_erasure_preserves_other_sample_users_in_a_format_1_report(tmp_path):
    project = open_fixture("format-1", tmp_path)
    assert "report.html" in find_id_locations(project, "u036")

    erase_user(project, "u036")

    assert "report.html" in find_id_locations(project, "u080")


def test_erasure_removes_only_the_target_value_from_the_ranker_vocabulary(tmp_path):
    project = open_fixture("format-2", tmp_path).configure(erasure={"user_columns": ["category"]})
    assert "gcfm.safetensors" in find_id_locations(project, '"lamp"')

    erase_user(project, "lamp")

    assert find_id_locations(project, '"lamp"') == set()
    assert "gcfm.safetensors" in find_id_locations(project, '"mug"')
    assert Recommender.load(tmp_path / "store").recommend("u001").height == 10


@pytest.mark.parametrize("write_count", [5, 10, 20, 45, 70])
def test_next_command_resumes_an_interrupted_erasure(project, monkeypatch, write_count):
    event_count = project.read_events().filter(IS_OTHER_USER).height
    with monkeypatch.context() as patch, pytest.raises(SimulatedKill):
        inject_kill_after_writes(patch, write_count)
        erase_user(project)
    releases.verify_stored_release(project.store, project.live_release)
    assert check_health(project.config, project.store).erasure_unfinished

    resume_pending_erasure(project)

    assert find_id_locations(project) == set()
    assert project.read_events().height == event_count
    assert verify_store(project.config, project.store).corruptions == []


def test_next_command_deletes_cache_files_that_a_killed_run_wrote_after_the_erasure(project):
    store = project.store
    keys = [key for key in find_files_containing(store, ERASED_USER) if key.startswith("work/")]
    cache_files = {key: store.read(key) for key in keys}

    with register_writer(store):  # Unlike `guard_against_erasures`, it cleans nothing up on exit.
        erase_user(project)
        for key, data in cache_files.items():
            store.write(key, data)
    assert find_id_locations(project) == {"work"}
    resume_pending_erasure(project)

    assert find_id_locations(project) == set()


def test_cache_files_written_after_a_completed_erasure_are_retained(project):
    with guard_against_erasures(project.config, project.store):
        erase_user(project)
    project.store.write(layout.get_cache_key("fit"), b"")

    resume_pending_erasure(project)

    assert project.store.list_keys(layout.CACHE) == [layout.get_cache_key("fit")]


def test_next_command_deletes_only_the_temp_directories_of_killed_processes(tmp_path):
    program = (
        "import sys; from nightrec.tasks.store.temp_directories import TempDirectory\n"
        "directory = TempDirectory(); print(directory.name, flush=True); sys.stdin.read()"
    )
    options = {"env": os.environ | {"TMPDIR": str(tmp_path)}, "text": True}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        subprocess.Popen([sys.executable, "-c", program], **pipes, **options) as killed,
        subprocess.Popen([sys.executable, "-c", program], **pipes, **options) as running,
    ):
        killed_directory = Path(killed.stdout.readline().strip())
        running_directory = Path(running.stdout.readline().strip())
        killed.kill()
        killed.wait()
        assert killed_directory.exists()

        Project(tmp_path / "shop").run_cli("status", env=options["env"])

        assert not killed_directory.exists()
        assert running_directory.exists()


def test_compare_command_does_not_restore_a_concurrently_erased_user(project, monkeypatch):
    late_event = pl.read_csv(project.directory / "logs/all.csv").filter(user=ERASED_USER).head(1)
    project.write("late.csv", late_event.with_columns(item=pl.lit("late-item")))
    (project.directory / "external.csv").write_text("user,item,rank\nu001,i001,1\n")
    check_event_ids = logs.require_distinct_event_ids

    def erase_user_after_staging(staging):
        erase_user(project)
        check_event_ids(staging)

    monkeypatch.setattr(logs, "require_distinct_event_ids", erase_user_after_staging)
    arguments = [project.path, project.directory / "external.csv", "--as-of", "2026-06-01"]
    result = CliRunner().invoke(app, ["compare", *map(str, arguments)])

    assert "2026-06-01" in str(result.exception)  # It fails after ingest: no later events.
    assert find_id_locations(project) == set()


def test_erasure_is_pending_until_the_user_is_removed_from_the_exports(project, redis, monkeypatch):
    project.configure(exports={"site": {"kind": "redis", "url_env": "SITE_REDIS"}})
    assert project.invoke("export").returncode == 0
    with monkeypatch.context() as patch:
        patch.delenv("SITE_REDIS")
        erase_user(project)
    assert redis.hexists("nightrec:recommendations", ERASED_USER)
    assert check_health(project.config, project.store).erasure_unfinished

    assert project.invoke("ingest").returncode == 0

    assert not redis.hexists("nightrec:recommendations", ERASED_USER)
    assert not check_health(project.config, project.store).erasure_unfinished


def test_concurrent_reader_always_loads_a_complete_release(project):
    stop_event = threading.Event()
    list_lengths = []

    def read_lists_until_stopped():
        while not stop_event.is_set():
            try:
                recommender = Recommender.load(project.directory / "store")
                list_lengths.append(recommender.recommend("u004").height)
            except Exception as error:
                list_lengths.append(error)

    reader = threading.Thread(target=read_lists_until_stopped)
    reader.start()
    for user_id in (ERASED_USER, "u005"):
        erase_user(project, user_id)
    stop_event.set()
    reader.join()

    assert set(list_lengths) == {20}


def test_run_excludes_a_concurrently_erased_user_from_its_release(project, monkeypatch):
    write_files = write._write_files

    def erase_user_before_write(*arguments):
        erase_user(project)
        write_files(*arguments)

    monkeypatch.setattr(write, "_write_files", erase_user_before_write)
    outcome = project.configure(lists={"length": 12}).run(promote="force")

    assert outcome.status == "published"
    assert project.live_release == outcome.manifest.id
    assert find_id_locations(project) == set()


def test_erasure_key_from_the_environment_is_not_stored(project, monkeypatch):
    key = "0123456789abcdef0123"
    monkeypatch.setenv("NIGHTREC_ERASURE_KEY", key)

    erase_user(project)

    assert find_id_locations(project, key) == set()
    assert not project.store.list_keys(layout.ERASURE_KEY)


@pytest.mark.parametrize(
    ("missing_key", "error_class", "message"),
    [
        (layout.ERASURE_KEY, ConfigError, "NIGHTREC_ERASURE_KEY"),
        (layout.REMOVALS, DataError, "record of erased users"),
    ],
)
def test_ingest_raises_if_the_erasure_key_or_record_is_missing(
    erased_project, tmp_path, missing_key, error_class, message
):
    project = erased_project.copy(tmp_path)
    project.store.delete([missing_key])

    with pytest.raises(error_class, match=message):
        project.ingest()


def test_erasure_removes_the_id_from_all_s3_objects(published_project, bucket, tmp_path):
    project = published_project.copy(tmp_path).configure(store=bucket)
    store = project.store
    for key in published_project.store.list_keys(""):
        store.upload(key, Path(published_project.store.get_location(key)))

    assert erase_user(project).events > 0

    assert find_id_locations(project) == set()
