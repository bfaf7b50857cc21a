"""Tests of unattended operation: reruns, rollbacks, store failures, timeouts and cleanup."""

import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl
import pytest
from prefect.client.orchestration import get_client
from prefect.client.schemas.filters import FlowRunFilter
from sklearn.metrics import ndcg_score

from benchmarks import faults
from harness.projects import END, Project, get_small_shop
from nightrec.flows.backfill import backfill
from nightrec.flows.nightly import nightly
from nightrec.flows.rollback import rollback
from nightrec.recmodels import Recommender
from nightrec.recmodels.members.slim import SlimMember
from nightrec.recmodels.training.fits import run_fit
from nightrec.schemas import layout
from nightrec.schemas.errors import ConfigError, DataError, StoreError, TimedOutError
from nightrec.tasks.release.write import write_release
from nightrec.tasks.runtime import cache, limits, task_execution
from nightrec.tasks.store import pointer, releases
from nightrec.tasks.store.local import LocalStore

pytestmark = [pytest.mark.usefixtures("server"), pytest.mark.xdist_group("operations")]
TRENDING = {"use": ["trending"]}
PREVIOUS_DAY = "2025-12-31"


@pytest.fixture(scope="module")
def published_template(server, tmp_path_factory):
    project = Project.create_shop(tmp_path_factory.mktemp("published"))
    project.run(PREVIOUS_DAY)
    return project


@pytest.fixture
def published_project(published_template, tmp_path):
    """Return a project whose live release has the as-of date `PREVIOUS_DAY`."""
    return published_template.copy(tmp_path / "published")


@pytest.fixture
def project(tmp_path):
    """Return a project without any runs."""
    return Project.create_shop(tmp_path)


def test_rerun_with_equal_inputs_reuses_the_existing_release(tmp_path, bucket, monkeypatch):
    project = Project.create_shop(tmp_path, store=bucket)
    release_id = project.run().manifest.id
    monkeypatch.delattr(SlimMember, "fit")
    assert nightly(project.path, END, return_state=True).name == "NothingNew"
    assert releases.list_release_ids(project.store) == [release_id]

    releases.download_release(project.store, release_id, tmp_path / "copy")
    rows = Recommender.load(tmp_path / "copy").recommend("u001").drop("title")
    assert rows.equals(project.read_table().filter(user_id="u001"))


def test_concurrent_runs_with_equal_inputs_produce_one_release(tmp_path, location):
    project = Project.create_shop(tmp_path, store=location, models=TRENDING)
    with ThreadPoolExecutor(2) as pool:
        outcomes = list(pool.map(lambda _: project.run(), range(2)))
    assert {outcome.manifest.id for outcome in outcomes} == {project.live_release}
    assert releases.list_release_ids(project.store) == [project.live_release]


def test_fit_is_retried_after_a_transient_store_error(published_project, monkeypatch):
    original_write = LocalStore.write
    failed_keys = []

    def fail_first_fit(store, key, data):
        if run_fit.__name__ in key and not failed_keys:
            failed_keys.append(key)
            raise StoreError("SlowDown")
        original_write(store, key, data)

    monkeypatch.setattr(LocalStore, "write", fail_first_fit)
    manifest = published_project.run().manifest
    assert failed_keys
    assert manifest.published_model == "slim_trend"
    assert not any(record.failure for record in manifest.models.values())


def test_run_tolerates_concurrently_deleted_or_corrupted_cache_entries(
    published_template, project, monkeypatch
):
    original_fit = SlimMember.fit

    def fit_member_with_cache_corruption(fold, settings, context):
        if context.stage == "test":
            keys = project.store.list_keys(layout.CACHE)
            project.store.delete(keys[::2])
            for key in keys[1::2]:
                project.store.write(key, b"junk")
            cache.free_memory()
        return original_fit(fold, settings, context)

    monkeypatch.setattr(SlimMember, "fit", fit_member_with_cache_corruption)
    project.run(PREVIOUS_DAY)
    assert project.read_table().equals(published_template.read_table())


def corrupt_live_release(project):
    """Flip one bit in the live lists of `project`, and return the release directory."""
    directory = project.directory / "store/releases" / project.live_release
    path = directory / "recommendations.parquet"
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    return directory


def test_loading_a_corrupt_release_raises_an_error_with_the_file_name(published_project):
    with pytest.raises(DataError, match=r"recommendations\.parquet"):
        Recommender.load(corrupt_live_release(published_project))


def test_downloading_a_corrupt_release_creates_no_output_directory(published_project, tmp_path):
    corrupt_live_release(published_project)
    with pytest.raises(DataError, match=r"recommendations\.parquet"):
        releases.download_release(
            published_project.store, published_project.live_release, tmp_path / "copy"
        )
    assert not (tmp_path / "copy").exists()


def test_run_replaces_a_corrupt_live_release_with_a_gated_release(published_project):
    corrupt_live_release(published_project)
    manifest = published_project.run().manifest
    assert manifest.verdict.checks[0].numbers["users"] > 0
    assert any("cannot be read" in note for note in manifest.notes)
    assert published_project.live_release == manifest.id


def edit_live_manifest(project, **fields):
    key = layout.get_release_key(project.live_release, "manifest.json")
    document = json.loads(project.store.read(key))
    project.store.write(key, json.dumps(document | fields).encode())


def test_download_rejects_a_manifest_path_outside_the_release_directory(
    published_project, tmp_path
):
    edit_live_manifest(published_project, checksums={"../x": "0"})
    published_project.store.write("releases/x", b"outside")
    with pytest.raises(DataError, match="plain path"):
        releases.download_release(
            published_project.store, published_project.live_release, tmp_path / "out/copy"
        )
    assert not (tmp_path / "out").exists()


def test_loading_a_newer_release_format_raises_an_error_with_an_upgrade_hint(published_project):
    edit_live_manifest(published_project, format_version=99)
    with pytest.raises(ConfigError, match="Upgrade"):
        Recommender.load(published_project.directory / "store")


def test_pin_applies_until_unpinned_despite_a_corrupt_pointer(tmp_path):
    project = Project.create_shop(tmp_path, models=TRENDING)
    pinned_id = project.run("2025-12-30").manifest.id
    project.run(PREVIOUS_DAY)
    assert rollback(project.path, note="bad lists").release == pinned_id
    project.store.write("current.json", b"{")

    assert project.run().status == "held"
    assert project.live_release == pinned_id
    assert "pinned" in project.invoke("status").stdout

    assert project.invoke("rollback", "--unpin").returncode == 0
    assert project.run().manifest.id == project.live_release
    actions = [change.action for change in pointer.list_changes(project.store)]
    assert actions == ["promote", "promote", "rollback", "unpin", "promote"]


def test_failed_upload_leaves_the_store_in_a_resumable_state(published_project, monkeypatch):
    project = published_project
    old_id = project.live_release
    original_upload = LocalStore.upload
    failed_keys = []

    def fail_list_upload(store, key, file):
        if "recommendations" in key:
            failed_keys.append(key)
            raise StoreError("InternalError")
        original_upload(store, key, file)

    with monkeypatch.context() as patch, pytest.raises(StoreError):
        patch.setattr(LocalStore, "upload", fail_list_upload)
        patch.setattr(write_release.prefect_task, "retry_delay_seconds", 0)
        project.run()
    assert len(failed_keys) == 1 + len(task_execution.RETRY_DELAYS_SECONDS)
    assert releases.list_release_ids(project.store) == [old_id]
    assert project.live_release == old_id
    assert {step.reused for step in project.run().manifest.steps if "Fit" in step.name} == {True}


@pytest.mark.drill
def test_store_is_consistent_after_process_kills_at_random_points(tmp_path):
    assert faults.run_kill_trials(tmp_path, tmp_path / "store", count=2, commands=["run"]) == []


@pytest.mark.drill
def test_latest_date_is_live_after_concurrent_publishes(tmp_path, location):
    assert faults.run_race_trials(tmp_path, location, count=3) == []


def test_retention_deletes_only_expired_unpinned_release_directories(tmp_path):
    project = Project.create_shop(tmp_path, models=TRENDING)
    pinned_id, _, previous_id = (project.run(f"2025-12-{day}").manifest.id for day in (27, 28, 29))
    pointer.roll_back_release(project.store, pinned_id)
    abandoned_id = "2025-12-01-dead"
    uploading_id = "2025-12-02-abc"
    for release_id in (abandoned_id, uploading_id):
        project.store.write(layout.get_release_key(release_id, "fallback.parquet"), b"")
    releases_directory = project.directory / "store/releases"
    os.utime(releases_directory / abandoned_id / "fallback.parquet", (0, 0))

    newest_id = project.configure(schedule={"keep_days": 0, "keep_releases": 1}).run().manifest.id
    remaining_ids = {path.name for path in releases_directory.iterdir()}
    assert remaining_ids == {pinned_id, previous_id, newest_id, uploading_id}


def compute_ndcg_by_user(lists, start_time):
    """Compute the per-user NDCG of `lists` with scikit-learn.

    The relevant items are known users' previously unseen items at or after `start_time`.
    """
    events = get_small_shop()[1].select("time", user_id="user", item_id="item")
    history = events.filter(pl.col("time") < start_time)
    positives = (
        events.filter(pl.col("time") >= start_time)
        .join(history, on=["user_id", "item_id"], how="anti")
        .join(history, on="user_id", how="semi")
    )
    item_ids = events["item_id"].unique().sort()
    scores = []
    for (user_id,), user_positives in positives.group_by("user_id"):
        rows = lists.filter(pl.col("rank") <= 10, user_id=user_id)
        relevance = item_ids.is_in(user_positives["item_id"].implode())
        ranking = item_ids.replace_strict(rows["item_id"], -rows["rank"], default=-99)
        scores.append(ndcg_score([relevance], [ranking], k=10))
    return scores


def test_track_record_scores_the_published_lists_on_later_events(project):
    project.configure(events={"like_rating": 0})  # The independent evaluator counts every event.
    project.run("2025-12-25")
    expected_scores = compute_ndcg_by_user(project.read_table(), pl.datetime(2025, 12, 25))
    (entry,) = project.run().manifest.track_record
    assert entry.users == len(expected_scores)
    assert entry.days == 7
    assert entry.ndcg == pytest.approx(np.mean(expected_scores))


class TestBackfill:
    """Tests of a two-date backfill in which no event precedes the first date."""

    @pytest.fixture(scope="class")
    @classmethod
    def project(cls, server, tmp_path_factory):
        project = Project.create_shop(
            tmp_path_factory.mktemp("backfill"),
            models=TRENDING,
            change=lambda events: events.filter(pl.col("time") >= pl.datetime(2025, 12, 31)),
        )
        project.state = backfill(project.path, PREVIOUS_DAY, END, parallel=2, return_state=True)
        return project

    def test_failed_date_does_not_abort_the_other_dates(self, project):
        error = project.state.result(raise_on_failure=False)
        assert [result.status for result in error.result] == ["failed", "built"]
        assert error.exit_code == 3

    def test_backfill_promotes_no_release_by_default(self, project):
        assert project.live_release is None

    def test_each_date_is_a_subflow_run(self, project):
        parent_id = project.state.state_details.flow_run_id
        subflow_filter = FlowRunFilter(parent_flow_run_id={"any_": [parent_id]})
        with get_client(sync_client=True) as client:
            subflow_runs = client.read_flow_runs(flow_run_filter=subflow_filter)
        states = {run.parameters["as_of"]: run.state.name for run in subflow_runs}
        assert states == {PREVIOUS_DAY: "BadData", END: "Held"}

    def test_rerun_with_promote_publishes_the_existing_release(self, project, tmp_path):
        copy = project.copy(tmp_path)
        (result,) = backfill(copy.path, END, END, promote=True)
        assert result.status == "skipped"
        assert copy.live_release == result.release


@pytest.mark.drill
def test_command_with_a_hung_fit_exits_at_the_time_limit(project):
    script = (
        "import threading; from nightrec.recmodels import SLIM; "
        "SLIM.fit = lambda *args, **kwargs: threading.Event().wait(); "
        "from nightrec.deployments.cli import main; main()"
    )
    project.configure(compute={"max_minutes": 0.05})
    command = [sys.executable, "-c", script, "run", project.path, "--as-of", END]
    process = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert process.returncode == 1
    assert "compute.max_minutes" in process.stderr
    name_filter = FlowRunFilter(name={"like_": project.directory.name})
    with get_client(sync_client=True) as client:
        (flow_run,) = client.read_flow_runs(flow_run_filter=name_filter)
    assert flow_run.state.name == "TimedOut"
    assert project.configure(compute={"max_minutes": 10}).run().status == "published"


@pytest.mark.parametrize("is_interruptible", [False, True])
def test_timeout_does_not_block_the_next_run_in_the_process(
    published_project, monkeypatch, is_interruptible
):
    fit_threads = []
    test_ended = threading.Event()

    def block_fit(*_):
        fit_threads.append(threading.current_thread())
        limits.current_limits.get().deadline = 0
        while not test_ended.wait(0.01 if is_interruptible else None):
            pass

    with monkeypatch.context() as patch, pytest.raises(TimedOutError, match="max_minutes"):
        patch.setattr(SlimMember, "fit", block_fit)
        patch.setattr(limits, "_THREAD_EXIT_TIMEOUT_SECONDS", 5 if is_interruptible else 0.1)
        published_project.run()
    assert fit_threads[0].is_alive() != is_interruptible
    test_ended.set()
    assert published_project.run().status == "published"


def test_data_error_sends_an_alert_through_the_configured_block(published_project, alerts):
    published_project.configure(schedule={"notify": "custom-webhook/on-call"})
    assert nightly(published_project.path, "2026-02-01", return_state=True).name == "BadData"
    assert "BadData" in alerts[0]
    assert "days before the cutoff" in alerts[0]
