"""Tests of the default promotion checks, redaction of personal data, and health reporting."""

import json
import re
import subprocess
import sys
from datetime import UTC, date, datetime, timedelta
from functools import partial
from unittest.mock import Mock

import polars as pl
import pytest
from prefect.client.orchestration import get_client
from prefect.client.schemas.filters import FlowRunFilter, LogFilter

from harness.projects import END, QUICK, Project, get_small_shop
from harness.services import flush_prefect_queues, wait_until
from nightrec.flows.nightly import nightly
from nightrec.flows.rollback import rollback
from nightrec.recmodels import Recommender
from nightrec.recmodels.members.slim import SlimMember
from nightrec.recmodels.members.trending import TrendingMember
from nightrec.schemas import layout
from nightrec.schemas.errors import ConfigError, DataError, RefusedError, StoreError
from nightrec.tasks.release.health import check_health
from nightrec.tasks.store import pointer, releases, retention

pytestmark = pytest.mark.usefixtures("server")

WEBHOOK_SCHEDULE = {"notify": "custom-webhook/on-call"}
TIME = pl.col("time")
CARD_NUMBER = "4111111111111111"


@pytest.fixture
def empty_project(tmp_path):
    """Return a project without any runs."""
    return Project.create_shop(tmp_path)


@pytest.fixture(scope="module")
def published_project(server, tmp_path_factory):
    """Return a project with releases for three consecutive dates, listed in `release_ids`."""
    project = Project.create_shop(tmp_path_factory.mktemp("published"))
    days = ("2025-12-30", "2025-12-31", END)
    project.release_ids = [project.run(day).manifest.id for day in days]
    return project


@pytest.fixture
def project(published_project, tmp_path):
    return published_project.copy(tmp_path)


@pytest.fixture
def release_ids(published_project):
    return published_project.release_ids


def shift_events_to_present(events, days_ago=0):
    """Shift the timestamps of `events` so that the log ends `days_ago` days before today."""
    end_date = datetime.now(UTC).date() - timedelta(days=days_ago)
    return events.with_columns(TIME + (end_date - date.fromisoformat(END)))


def create_bot_events(items, click_count, day_count):
    """Return `click_count` clicks by each of three bots on each of `items`.

    The clicks are evenly spaced over the last `day_count` days of the log.
    """
    last_time = datetime(2025, 12, 31, 23, 59)
    times = [last_time - timedelta(day_count * index / click_count) for index in range(click_count)]
    bots = pl.DataFrame({"user": ["bot1", "bot2", "bot3"]})
    return bots.join(items.to_frame(), how="cross").join(pl.DataFrame({"time": times}), how="cross")


def get_health_message(project):
    return check_health(project.config, project.store).message


def inject_rollback_before_call(monkeypatch, module, function_name, store, release):
    """Patch `module.function_name` to roll back to `release` before each call.

    Returns:
        A list that collects each `StoreError` that the rollback raises.
    """
    function = getattr(module, function_name)
    errors = []

    def call_original_after_rollback(*arguments):
        try:
            pointer.roll_back_release(store, release)
        except StoreError as error:
            errors.append(error)
        return function(*arguments)

    monkeypatch.setattr(module, function_name, call_original_after_rollback)
    return errors


def delete_old_releases(project):
    config = project.configure(schedule={"keep_days": 0, "keep_releases": 1}).config
    retention.delete_expired_objects(project.store, config)


def read_prefect_records(project):
    """Return the flow runs of `project`, and their task runs, logs, artifacts and messages."""
    flush_prefect_queues()
    with get_client(sync_client=True) as client:
        name_filter = FlowRunFilter(name={"like_": project.directory.name})
        flow_runs = client.read_flow_runs(flow_run_filter=name_filter)
        id_filter = FlowRunFilter(id={"any_": [run.id for run in flow_runs]})
        task_runs = wait_until(lambda: client.read_task_runs(flow_run_filter=id_filter))
        logs = client.read_logs(LogFilter(flow_run_id=id_filter.id.model_dump()))
        artifacts = client.read_artifacts(flow_run_filter=id_filter)
    messages = [run.state.message for run in (*flow_runs, *task_runs) if run.state]
    return flow_runs, [task_runs, logs, artifacts, messages]


@pytest.mark.parametrize(
    ("click_count", "day_count", "models"), [(1, 1, "all"), (75, 1, None), (300, 40, None)]
)
def test_bot_clicks_do_not_raise_the_rank_of_unpopular_items(
    tmp_path, click_count, day_count, models
):
    _, events = get_small_shop()
    recent_counts = events.group_by("item").agg(count=(datetime(2025, 12, 18) <= TIME).sum())
    items_by_popularity = recent_counts.sort("count", "item")["item"]
    target_items = items_by_popularity.head(20)
    # Clicks on popular items too make the targets their neighbours.
    clicked_items = pl.concat([target_items, items_by_popularity.tail(10)])
    bot_events = create_bot_events(clicked_items, click_count, day_count)
    project = Project.create_shop(
        tmp_path, models=models, change=lambda log: pl.concat([log, bot_events], how="diagonal")
    )

    project.run()

    is_target = pl.col("item_id").is_in(target_items.implode())
    assert project.read_table("fallback").head(10).filter(is_target).is_empty()
    assert project.read_table().select(is_target.mean()).item() < 0.01


def test_change_of_item_id_format_requires_only_one_override(tmp_path):
    def uppercase_recent_items(events):
        renamed = pl.when(datetime(2025, 12, 20) <= TIME).then(pl.col("item").str.to_uppercase())
        return events.with_columns(renamed.otherwise("item"))

    project = Project.create_shop(tmp_path, change=uppercase_recent_items, items=None)
    project.run("2025-12-20")
    with pytest.raises(DataError, match="letter case"):
        project.run("2025-12-21")

    project.run("2025-12-22", promote="force")

    for day in (23, 28):  # The change is in the test window, and then before it.
        assert project.run(f"2025-12-{day}").status == "published"
    assert [change.action for change in pointer.list_changes(project.store)].count("override") == 1


def test_future_date_is_rejected_even_with_force(empty_project):
    with pytest.raises(ConfigError, match="in the future"):
        empty_project.run("2072-12-01", promote="force")


def test_gate_rejects_a_single_item_log_even_with_force(tmp_path):
    project = Project.create_shop(
        tmp_path, change=lambda events: events.with_columns(item=pl.lit("i001"))
    )

    with pytest.raises(RefusedError, match=r"Only 0 of \d+ users"):
        project.run(promote="force")


@pytest.mark.xdist_group("safety")
class TestPublishedStore:
    def test_future_dated_live_release_is_treated_as_invalid(self, project):
        manifest = releases.read_manifest(project.store, project.live_release)
        future = manifest.model_copy(update={"id": "2072-12-01-00", "checksums": {}})
        project.store.write(layout.get_release_key(future.id, layout.MANIFEST), future.to_bytes())
        pointer.promote_release(project.store, future)

        assert "in the future" in get_health_message(project)
        assert project.run().status == "published"

    def test_rollback_to_a_refused_release_requires_force(self, project):
        with pytest.raises(RefusedError) as error:
            project.run(models="trending")
        refused_id = error.value.result.manifest.id

        with pytest.raises(ConfigError, match=r"was refused.*force"):
            rollback(project.path, refused_id)
        assert project.invoke("rollback", refused_id, "--force").returncode == 0
        assert "Overrides" in pointer.read_pointer(project.store).change.note

    def test_republishing_a_rolled_back_release_requires_force(self, project, release_ids):
        assert rollback(project.path).release == release_ids[1]
        assert project.run().status == "held"
        rollback(project.path, unpin=True)

        with pytest.raises(RefusedError, match=f"A rollback withdrew {release_ids[2]}"):
            project.run()
        assert project.run(promote="force").manifest.id == release_ids[2]
        assert project.live_release == release_ids[2]

    def test_rollback_tolerates_a_corrupt_log_entry(self, project, release_ids):
        project.store.write(project.store.list_keys(layout.POINTER_LOG)[1], b"corrupt")

        assert rollback(project.path).release == release_ids[1]

    def test_health_reports_a_missing_pointer(self, project):
        project.store.delete([layout.POINTER])

        assert "current.json is missing" in get_health_message(project)

    def test_load_recovers_a_missing_pointer_from_the_log(self, project, release_ids):
        pointer.roll_back_release(project.store)
        project.store.delete([layout.POINTER])

        served = Recommender.load(project.store.root).recommend("u001").drop("title")

        assert served.equals(project.read_table(release=release_ids[1]).filter(user_id="u001"))

    def test_run_restores_a_missing_pointer_with_its_pin(self, project, release_ids):
        project.store.write(project.store.list_keys(layout.POINTER_LOG)[1], b"corrupt")
        pointer.roll_back_release(project.store)
        project.store.delete([layout.POINTER])

        assert project.run().status == "held"
        assert json.loads(project.store.read(layout.POINTER))["release"] == release_ids[1]

    def test_repair_restores_a_corrupt_store_to_a_valid_state(self, project, release_ids):
        store = project.store
        store.write(store.list_keys(layout.POINTER_LOG)[1], b"corrupt")
        pointer.roll_back_release(store)
        store.delete([layout.POINTER, layout.get_release_key(release_ids[0], layout.FALLBACK)])
        assert project.invoke("verify").returncode == 3

        assert project.invoke("verify", "--repair").returncode == 0

        assert project.invoke("verify").returncode == 0
        assert releases.list_release_ids(store) == release_ids[1:]
        assert pointer.read_pointer(store).pinned

    def test_rollback_before_the_retention_lease_prevents_the_deletion(
        self, project, release_ids, monkeypatch
    ):
        oldest_id = release_ids[0]
        errors = inject_rollback_before_call(
            monkeypatch, retention, "lease_release", project.store, oldest_id
        )

        delete_old_releases(project)

        assert errors == []
        assert project.live_release == oldest_id
        assert oldest_id in releases.list_release_ids(project.store)

    def test_rollback_to_a_release_being_deleted_fails(self, project, release_ids, monkeypatch):
        oldest_id = release_ids[0]
        errors = inject_rollback_before_call(
            monkeypatch, releases, "delete_release", project.store, oldest_id
        )

        delete_old_releases(project)

        assert errors
        assert project.live_release == release_ids[2]
        assert oldest_id not in releases.list_release_ids(project.store)

    def test_run_on_the_next_scheduled_date_reports_no_missed_date(self, project):
        assert project.run().missed == []


def test_status_fails_until_a_corrupt_release_is_rebuilt(tmp_path):
    project = Project.create_shop(tmp_path, change=shift_events_to_present)
    key = layout.get_release_key(project.run("").manifest.id, layout.RECOMMENDATIONS)
    assert project.invoke("status").returncode == 0

    overwrite_file = partial(project.store.write, key, b"corrupt")
    delete_file = partial(project.store.delete, [key])
    for corrupt_release in (overwrite_file, delete_file):
        corrupt_release()
        result = project.invoke("status")
        assert result.returncode == 1
        assert "recommendations.parquet" in result.stdout

    assert project.run("").status == "published"
    assert project.invoke("status").returncode == 0


def test_status_fails_if_the_newest_event_is_stale(tmp_path):
    project = Project.create_shop(tmp_path, change=partial(shift_events_to_present, days_ago=14))
    project.run("", promote="force")

    result = project.invoke("status")

    assert result.returncode == 1
    assert re.search(r"newest event is 1[45]\.\d days old", result.stdout)


def test_outcome_lists_missed_dates_with_their_backfill_command(empty_project):
    empty_project.configure(schedule={"nightly": "0 2 * * 1-5"}).run("2025-12-25")

    outcome = empty_project.run("2025-12-31")

    assert [missed_date.day for missed_date in outcome.missed] == [26, 29, 30]
    assert "--from 2025-12-26 --to 2025-12-30" in outcome.message


def test_alert_http_error_is_reported_without_the_webhook_url(empty_project, alerts):
    alerts.status = 403
    empty_project.configure(schedule=WEBHOOK_SCHEDULE)

    state = nightly(empty_project.path, "2026-02-01", return_state=True)

    assert state.name == "BadData"
    assert len(alerts) == 1
    assert "alert to custom-webhook/on-call failed (HTTP 403)" in state.message
    assert "hunter2" not in state.message


def test_missing_notification_block_is_reported(empty_project):
    empty_project.configure(models={"use": ["trending"]}, schedule={"notify": "slack-webhook/none"})

    assert "cannot be loaded" in empty_project.run().message


def test_invalid_config_sends_an_alert(empty_project, alerts):
    empty_project.configure(schedule=WEBHOOK_SCHEDULE, stor="x")

    state = nightly(empty_project.path, return_state=True)

    assert state.name == "BadConfig"
    assert "`stor` is not a key" in alerts[0]


def test_failing_runs_leak_no_personal_data(tmp_path, alerts, monkeypatch, task_states):
    def add_personal_data(events):
        return events.with_columns(pl.col("user") + "@mail.example", card=pl.lit(CARD_NUMBER))

    models = {**QUICK, "use": ["slim"]}
    project = Project.create_shop(
        tmp_path, change=add_personal_data, schedule=WEBHOOK_SCHEDULE, models=models
    )
    invalid_rows = f"zed@mail.example,i001,never,click,,{CARD_NUMBER}\n" * 2000
    invalid_file = project.write("bad.csv", f"user,item,time,event,rating,card\n{invalid_rows}")
    result = project.run_cli("run", "--as-of", END)
    assert result.returncode == 3
    assert "bad.csv row 2" in result.stderr
    invalid_file.unlink()
    for member_class in (TrendingMember, SlimMember):
        with monkeypatch.context() as patch:
            patch.setattr(member_class, "fit", Mock(side_effect=KeyError("zed@mail.example")))
            state = nightly(project.path, END, return_state=True)
        assert "KeyError" in str(state.result(raise_on_failure=False))

    flow_runs, prefect_records = read_prefect_records(project)
    store_files = (tmp_path / "store").rglob("*")
    documents = [file.read_text() for file in store_files if file.suffix in (".json", ".html")]
    quarantine = project.read_quarantine().rows()
    outputs = [result.stderr, alerts, flow_runs, prefect_records, documents, quarantine]

    assert len(flow_runs) == 3
    assert len(alerts) == 2
    assert not re.search(rf"mail\W*(&#46;)?example|{CARD_NUMBER}", repr(outputs))


def test_recommender_returns_results_without_a_writable_kernel_cache(full_run):
    script = (
        "import sys, numba.core.caching as caching\n"
        "caching._CacheLocator.ensure_cache_path = lambda _: open('/nonexistent/cache', 'w')\n"
        "from nightrec.recmodels import Recommender\n"
        "print(Recommender.load(sys.argv[1]).similar('i005').height)"
    )

    output = subprocess.check_output(
        [sys.executable, "-c", script, full_run.directory / "store"], text=True
    )

    assert output.strip() == "10"
