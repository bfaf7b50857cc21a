"""Tests of exports to PostgreSQL and Redis, of Prefect events and of Prometheus metrics."""

import json
import threading

import pytest
from prefect.client.orchestration import SyncPrefectClient
from prometheus_client.parser import text_string_to_metric_families

from harness.databases import PASSWORD
from harness.projects import END, HOSTILE, Project
from harness.services import find_free_port
from nightrec.flows.rollback import rollback
from nightrec.schemas.errors import UnfinishedError
from nightrec.tasks.erasure import revisions
from nightrec.tasks.export.exports import export_live
from nightrec.tasks.release.health import check_health
from nightrec.tasks.runtime import task_execution
from nightrec.tasks.store import pointer, releases

pytestmark = pytest.mark.xdist_group("exports")
EXPORTS = {
    "warehouse": {"kind": "postgres", "url_env": "SHOP_DB"},
    "site": {"kind": "redis", "url_env": "SITE_REDIS"},
}
USER = f"u001{HOSTILE}"


@pytest.fixture(scope="module")
def published_project(server, tmp_path_factory):
    """Return a project with two releases. The second has `lists.length` 12 and a popular shelf."""
    project = Project.create_shop(tmp_path_factory.mktemp("site"), hostile=True)
    project.run("2025-12-31")
    shelves = {"by-kind": {"kind": "popular", "by": "category"}}
    project.configure(lists={"length": 12}, shelves=shelves).run(promote="force")
    return project


@pytest.fixture
def project(published_project, postgres, redis, tmp_path):
    return published_project.copy(tmp_path).configure(exports=EXPORTS)


def run_exports(project):
    results = export_live(project.config, project.store)
    assert [result.error for result in results] == [None, None]


def parse_item_ids(list_json):
    return [entry["item_id"] for entry in json.loads(list_json)]


def assert_targets_have_live_release(project, postgres, redis):
    lists = project.read_table()
    postgres_rows = postgres.query("SELECT * FROM nightrec.recommendations ORDER BY user_id, rank")
    assert postgres_rows.drop("release_id").equals(lists.sort("user_id", "rank"))
    redis_lists = {
        user: parse_item_ids(list_json)
        for user, list_json in redis.hgetall("nightrec:recommendations").items()
    }
    assert redis_lists == dict(lists.group_by("user_id").agg("item_id").rows())
    assert postgres.query("SELECT release FROM nightrec.release").item() == project.live_release
    assert redis.get("nightrec:release") == project.live_release


def test_export_command_writes_lists_shelves_and_fallback(project, postgres, redis):
    assert project.invoke("export").returncode == 0

    assert_targets_have_live_release(project, postgres, redis)
    shelf = project.read_table("shelves/by-kind")
    assert postgres.query('SELECT * FROM nightrec."shelf_by-kind"').drop("release_id").equals(shelf)
    assert redis.hlen("nightrec:shelf_by-kind") == shelf["category"].n_unique()
    expected_fallback = project.read_table("fallback")["item_id"].to_list()
    assert parse_item_ids(redis.hget("nightrec:fallback", "*")) == expected_fallback


def test_rollback_updates_the_exports(project, postgres, redis):
    run_exports(project)
    postgres.execute("CREATE VIEW dependent AS SELECT user_id FROM nightrec.recommendations")

    rollback(project.path)

    assert_targets_have_live_release(project, postgres, redis)
    assert postgres.query('SELECT * FROM nightrec."shelf_by-kind"').is_empty()
    assert not redis.exists("nightrec:shelf_by-kind")


def test_forget_removes_the_user_from_every_exported_table(project, postgres, redis, monkeypatch):
    monkeypatch.setattr(revisions, "READER_GRACE_SECONDS", 0)
    run_exports(project)

    assert project.invoke("forget", USER).returncode == 0

    assert_targets_have_live_release(project, postgres, redis)
    tables = postgres.query("SELECT tablename::text FROM pg_tables WHERE schemaname = 'nightrec'")
    dump = [
        postgres.query(f'SELECT * FROM nightrec."{name}"').write_json()
        for name in tables.to_series()
    ]
    dump += [str(redis.hgetall(key)) for key in redis.scan_iter(_type="hash")]
    assert "u001<" not in str(dump)
    assert "u002<" in str(dump)


def test_concurrent_reader_observes_only_complete_releases(project, postgres, redis):
    run_exports(project)
    stop_event = threading.Event()
    observations = set()
    query = (
        "SELECT (SELECT release FROM nightrec.release), max(rank), count(*) "
        "FROM nightrec.recommendations"
    )

    def read_lists_until_stopped():
        while not stop_event.is_set():
            try:
                observations.add(postgres.query(query).row(0))
                commands = redis.pipeline().get("nightrec:release")
                release, lists = commands.hvals("nightrec:recommendations").execute()
                lengths = [len(json.loads(list_json)) for list_json in lists]
                observations.add((release, max(lengths), sum(lengths)))
            except Exception as error:
                observations.add(error)

    release_ids = releases.list_release_ids(project.store)
    reader = threading.Thread(target=read_lists_until_stopped)
    reader.start()
    for release in release_ids * 3:
        pointer.roll_back_release(project.store, release)
        run_exports(project)
    stop_event.set()
    reader.join()

    expected = set()
    for release in release_ids:
        rows = project.read_table(release=release)
        expected.add((release, rows["rank"].max(), rows.height))
    assert observations == expected


def test_export_failure_is_reported_until_the_next_run_retries_it(
    project, postgres, redis, alerts, monkeypatch
):
    project.configure(schedule={"notify": "custom-webhook/on-call"})
    monkeypatch.setattr(task_execution, "RETRY_DELAYS_SECONDS", [0])
    with monkeypatch.context() as patch, pytest.raises(UnfinishedError) as error:
        patch.setenv("SITE_REDIS", f"redis://:{PASSWORD}@127.0.0.1:{find_free_port()}")
        project.run()
    assert error.value.state_name == "ExportFailed"
    assert "The export site failed" in alerts[0]
    assert PASSWORD not in alerts[0]
    health = check_health(project.config, project.store)
    assert health.exports == {"warehouse": True, "site": False}

    assert project.run().status == "nothing_new"
    assert_targets_have_live_release(project, postgres, redis)


def test_each_change_of_the_live_release_emits_one_event(published_project, tmp_path, monkeypatch):
    project = published_project.copy(tmp_path)
    send_request = SyncPrefectClient.request
    events = []

    def record_events(client, method, path, **options):
        response = send_request(client, method, path, **options)
        if path == "/events":
            events.extend(options["json"])
        return response

    monkeypatch.setattr(SyncPrefectClient, "request", record_events)
    old_release, new_release = releases.list_release_ids(project.store)
    pointer.roll_back_release(project.store)  # This emits no event itself.
    rollback(project.path, unpin=True)
    rollback(project.path, release=new_release)

    assert {event["event"] for event in events} == {"nightrec.release.changed"}
    changes = [(event["payload"]["previous"], event["payload"]["release"]) for event in events]
    assert changes == [(new_release, old_release), (old_release, new_release)]


def test_status_prints_valid_prometheus_metrics(published_project):
    result = published_project.invoke("status", "--prometheus")

    families = text_string_to_metric_families(result.stdout)
    samples = {sample.name: sample for family in families for sample in family.samples}
    assert result.returncode == 0
    assert samples["nightrec_healthy"].value == 0
    assert samples["nightrec_release_info"].labels["release"].startswith(END)
    assert samples["nightrec_release_age_seconds"].value > 86_400
