"""Tests that the live release obeys the newest tables, and that its history can be queried."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import polars as pl
import pytest

from harness.projects import END, Project, get_small_shop
from nightrec.flows.refilter import refilter
from nightrec.schemas import DataError, layout
from nightrec.schemas.errors import RefusedError
from nightrec.tasks.erasure import revisions
from nightrec.tasks.release import live_refilter
from nightrec.tasks.release.health import check_health
from nightrec.tasks.store import pointer, releases, retention

pytestmark = pytest.mark.xdist_group("live_refilter")

USER = "u001"
TIMEZONE = "Asia/Tokyo"
SNAPSHOT_TIME = datetime(2025, 12, 1, tzinfo=UTC)


def edit_table(project, name, edit):
    path = project.directory / f"{name}.csv"
    edit(pl.read_csv(path)).write_csv(path)


def list_items(project, release=None):
    return project.read_table(release=release).filter(user_id=USER)["item_id"].to_list()


def withdraw_top_item(project, release=None):
    """Mark the first item on the list of `USER` as unavailable, and return the item's id."""
    item = list_items(project, release)[0]
    is_available = pl.col("in_stock") & (pl.col("item") != item)
    edit_table(project, "items", lambda items: items.with_columns(in_stock=is_available))
    return item


def is_listed(project, item):
    return item in project.read_table()["item_id"]


def invoke_json(project, *arguments):
    result = project.invoke(*arguments, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def get_live_since(project):
    return pointer.read_pointer(project.store).change.time


@pytest.fixture(scope="module")
def published_project(server, tmp_path_factory):
    """Return a project with two published nights, and snapshots that precede both dates."""
    project = Project.create_shop(
        tmp_path_factory.mktemp("refilter"),
        timezone=TIMEZONE,
        models={"use": []},
        change=lambda events: events.with_columns(device=pl.lit("phone")),
        logs={"context": ["device"]},
        items={"available": "in_stock"},
        users={"path": "users.csv", "id": "user"},
        lists={"where": "item.price <= user.budget AND user.device != 'tv'", "length": 5},
        shelves={"cheap": {"kind": "for_you", "where": "item.price < 12"}},
    )
    edit_table(project, "items", lambda items: items.with_columns(in_stock=True))
    users = get_small_shop()[0].build_user_table().select("user", budget=1000)
    users.write_csv(project.directory / "users.csv")
    project.ingest()
    store = project.store
    for table_name in ("items", "users"):
        [key] = store.list_keys(layout.get_snapshot_prefix(table_name))
        digest = layout.parse_snapshot_digest(key)
        store.write(layout.get_snapshot_key(table_name, SNAPSHOT_TIME, digest), store.read(key))
        store.delete([key])
    project.run("2025-12-31")
    project.run()
    return project


@pytest.fixture
def project(published_project, tmp_path):
    return published_project.copy(tmp_path)


@pytest.fixture(scope="module")
def old_id(published_project):
    return releases.list_release_ids(published_project.store)[0]


@pytest.fixture(scope="module")
def live_id(published_project):
    return published_project.live_release


@pytest.fixture(scope="module")
def refiltered_project(published_project, tmp_path_factory):
    """Return a copy of `published_project` after a withdrawal and a refilter."""
    project = published_project.copy(tmp_path_factory.mktemp("refiltered"))
    project.published_at = get_live_since(project)
    project.withdrawn_item = withdraw_top_item(project)
    project.result = invoke_json(project, "refilter", "--note", "a recall")
    return project


class TestRefilterCommand:
    def test_withdrawn_item_leaves_the_live_lists(self, refiltered_project, live_id):
        project = refiltered_project
        assert project.result["release"] == project.live_release == f"{live_id}-f1"
        assert not is_listed(project, project.withdrawn_item)

    def test_pointer_log_has_the_action_and_the_note(self, refiltered_project, live_id):
        entry = invoke_json(refiltered_project, "releases", "--log")[-1]
        assert entry["action"] == "refilter"
        assert entry["note"] == "a recall"
        assert entry["previous"] == live_id

    def test_front_page_names_the_refilter(self, refiltered_project, live_id):
        page = refiltered_project.store.read(layout.FRONT_PAGE).decode()
        assert f"{live_id}-f1" in page
        assert "It is a refilter of" in page

    def test_stale_release_stays_unhealthy(self, refiltered_project):
        health = check_health(refiltered_project.config, refiltered_project.store)
        assert "too old" in health.message

    def test_second_refilter_changes_nothing(self, refiltered_project, live_id):
        assert invoke_json(refiltered_project, "refilter")["status"] == "unchanged"
        assert refiltered_project.live_release == f"{live_id}-f1"

    def test_prefect_is_not_imported_without_a_server(self, project, tmp_path):
        withdraw_top_item(project)
        environment = {name: value for name, value in os.environ.items() if "PREFECT" not in name}
        environment["PREFECT_HOME"] = str(tmp_path / "prefect")
        program = (
            "import atexit, sys; from nightrec.deployments.cli import main; "
            "atexit.register(lambda: print('prefect' in sys.modules)); main()"
        )
        command = [sys.executable, "-c", program, "refilter", project.path]

        output = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

        assert output.startswith("Refiltered")
        assert output.split()[-1] == "False"

    def test_exports_follow_the_refilter(self, project, live_id, postgres, redis):
        exports = {
            "warehouse": {"kind": "postgres", "url_env": "SHOP_DB"},
            "site": {"kind": "redis", "url_env": "SITE_REDIS"},
        }
        invoke_json(project.configure(exports=exports), "export")
        item = withdraw_top_item(project)

        invoke_json(project, "refilter")

        rows = postgres.query("SELECT * FROM nightrec.recommendations")
        assert rows.height == project.read_table().height
        assert item not in rows["item_id"]
        entries = json.loads(redis.hget("nightrec:recommendations", USER))
        assert [entry["item_id"] for entry in entries] == list_items(project)
        assert project.live_release == f"{live_id}-f1"

    def test_flow_applies_a_new_rule_of_the_config(self, project):
        item = list_items(project)[0]
        project.configure(lists={"deny": [item]})

        assert refilter(project.path).status == "refiltered"
        assert not is_listed(project, item)

    def test_truncated_table_is_applied_only_with_force(self, project, live_id):
        edit_table(project, "items", lambda items: items.head(60))

        result = project.invoke("refilter")
        assert result.returncode == 3
        assert "--force" in result.stderr
        assert project.live_release == live_id

        assert invoke_json(project, "refilter", "--force")["status"] == "refiltered"
        assert "Overrides" in pointer.read_pointer(project.store).change.note

    def test_table_with_other_ids_fails_its_check(self, project):
        edit_table(project, "items", lambda items: items.with_columns(pl.col("item") + "x"))
        assert "of the newest events' ids" in project.invoke("refilter").stderr

    def test_rule_that_empties_the_lists_is_refused(self, project, live_id):
        project.configure(lists={"where": "item.price < 0"})

        assert project.invoke("refilter").returncode == 4
        assert project.live_release == live_id

    def test_pin_survives_a_refilter_and_the_loss_of_the_pointer(self, project, old_id):
        pointer.roll_back_release(project.store)
        withdraw_top_item(project)
        project.invoke("refilter")
        project.store.delete([layout.POINTER])

        recovered = pointer.read_pointer(project.store)

        assert recovered.release == f"{old_id}-f1"
        assert recovered.pinned

    def test_release_that_goes_live_meanwhile_is_refiltered_instead(
        self, project, old_id, live_id, monkeypatch
    ):
        item = withdraw_top_item(project, old_id)
        project.configure(lists={"deny": list_items(project)})
        replace_with_refilter = pointer.replace_with_refilter

        def roll_back_then_replace(store, source_id, *arguments):
            if source_id == live_id:
                pointer.roll_back_release(store)
            return replace_with_refilter(store, source_id, *arguments)

        monkeypatch.setattr(pointer, "replace_with_refilter", roll_back_then_replace)
        live_refilter.refilter_on_request(project.run_context)

        assert releases.list_release_ids(project.store) == [old_id, f"{old_id}-f1", live_id]
        assert project.live_release == f"{old_id}-f1"
        assert not is_listed(project, item)

    def test_concurrent_callers_reserve_distinct_ids(self, project, live_id):
        with ThreadPoolExecutor(4) as pool:
            ids = set(pool.map(releases.reserve_refilter_id, [project.store] * 8, [live_id] * 8))
        assert ids == {f"{live_id}-f{number}" for number in range(1, 9)}


class TestRollback:
    def test_unfiltered_target_is_never_live(self, project, old_id):
        budget = pl.when(user=USER).then(10).otherwise("budget")
        edit_table(project, "users", lambda users: users.with_columns(budget=budget))
        prices = dict(pl.read_csv(project.directory / "items.csv")["item", "price"].rows())
        assert max(map(prices.get, list_items(project, old_id))) > 10

        project.invoke("rollback")

        assert max(map(prices.get, list_items(project))) <= 10
        changes = pointer.list_changes(project.store)[2:]
        assert [(change.action, change.release) for change in changes] == [
            ("rollback", f"{old_id}-f1")
        ]

    def test_default_target_is_the_previous_model(self, refiltered_project, old_id, tmp_path):
        project = refiltered_project.copy(tmp_path)
        assert layout.get_base_id(invoke_json(project, "rollback")["release"]) == old_id

    def test_rules_of_the_config_are_not_applied(self, project, old_id):
        project.configure(lists={"deny": list_items(project, old_id)})
        assert invoke_json(project, "rollback")["release"] == old_id

    @pytest.mark.parametrize("context", [["device"], [], ["device", "budget"]], ids=str)
    def test_rule_that_the_config_has_dropped_reads_the_newest_table(self, project, context):
        where = "user.budget > 0 AND user.device != 'tv'" if "budget" in context else None
        project.configure(
            lists={"where": where}, users={"attributes": []}, logs={"context": context}
        )
        budget = pl.when(user=USER).then(-1).otherwise("budget")
        edit_table(project, "users", lambda users: users.with_columns(budget=budget))

        assert project.invoke("rollback").returncode == 0
        assert list_items(project) == []

    def test_base_id_selects_its_last_served_refilter(self, project, live_id):
        project.configure(lists={"deny": list_items(project)})
        project.invoke("refilter")
        project.invoke("rollback")

        assert invoke_json(project, "rollback", live_id)["release"] == f"{live_id}-f1"

    def test_base_id_of_the_live_release_undoes_its_refilter(self, project, live_id):
        project.configure(lists={"deny": list_items(project)})
        project.invoke("refilter")

        assert invoke_json(project, "rollback", live_id)["release"] == live_id

    @pytest.mark.parametrize(
        ("fault", "warning"), [("missing", "cannot be read"), ("truncated", "last valid snapshot")]
    )
    def test_last_valid_snapshot_replaces_a_faulty_table(self, project, old_id, fault, warning):
        item = withdraw_top_item(project, old_id)
        project.ingest()
        edit_table(project, "items", lambda items: items.head(3))
        if fault == "missing":
            (project.directory / "items.csv").unlink()

        result = project.invoke("rollback")

        assert warning in result.stdout
        assert not is_listed(project, item)
        assert len(list_items(project)) == 5

    def test_target_that_cannot_be_refiltered_needs_force(self, project, old_id, live_id):
        edit_table(project, "users", lambda users: users.with_columns(budget=-1))

        assert project.invoke("rollback").returncode == 4
        assert project.live_release == live_id
        assert invoke_json(project, "rollback", "--force")["release"] == old_id


class TestNightlyRun:
    def test_pinned_night_refilters_the_live_release(self, project, old_id):
        pointer.roll_back_release(project.store)
        item = withdraw_top_item(project)

        outcome = project.run()

        assert outcome.status == "held"
        assert f"Refiltered {old_id} as {old_id}-f1" in outcome.message
        assert not is_listed(project, item)

    def test_refused_night_refilters_the_live_release(self, project, old_id):
        pointer.roll_back_release(project.store)
        pointer.unpin_release(project.store)
        item = withdraw_top_item(project)

        with pytest.raises(RefusedError, match=f"A rollback withdrew.*Refiltered {old_id}"):
            project.run()
        assert not is_listed(project, item)

    def test_night_with_a_stale_log_refilters_the_live_release(self, project, live_id):
        item = withdraw_top_item(project)

        with pytest.raises(DataError, match=f"fails its checks.*Refiltered {live_id}"):
            project.run("2026-01-10")
        assert not is_listed(project, item)

    def test_night_with_the_same_inputs_keeps_the_refilter(self, refiltered_project, tmp_path):
        project = refiltered_project.copy(tmp_path)

        assert project.run().status == "nothing_new"
        assert project.live_release == refiltered_project.live_release

    def test_promote_never_leaves_the_live_release(self, project, live_id):
        withdraw_top_item(project)

        project.run(promote="never")

        assert project.live_release == live_id

    def test_release_for_a_past_date_goes_live_under_the_newest_tables(self, project):
        item = withdraw_top_item(project)
        project.store.delete([layout.POINTER, *project.store.list_keys(layout.POINTER_LOG)])

        outcome = project.run(END, promote="force")

        assert [change.release for change in pointer.list_changes(project.store)] == [
            outcome.manifest.id
        ]
        assert not is_listed(project, item)
        assert item in list_items(project, layout.get_base_id(outcome.manifest.id))


class TestStoredRefilters:
    def test_retention_keeps_the_previous_refilter_and_both_models(self, project, old_id, live_id):
        project.configure(schedule={"keep_days": 0, "keep_releases": 2})
        for _ in range(3):
            withdraw_top_item(project)
            live_refilter.refilter_on_request(project.run_context)

        retention.delete_expired_objects(project.store, project.config)

        expected_ids = [old_id, live_id, f"{live_id}-f2", f"{live_id}-f3"]
        assert releases.list_release_ids(project.store) == expected_ids

    def test_erasure_revises_the_refilter_and_its_source(
        self, refiltered_project, live_id, tmp_path, monkeypatch
    ):
        monkeypatch.setattr(revisions, "READER_GRACE_SECONDS", 0)
        project = refiltered_project.copy(tmp_path)

        assert project.invoke("forget", USER).returncode == 0

        assert project.live_release == f"{live_id}-f1-r1"
        for release in releases.list_release_ids(project.store):
            assert list_items(project, release) == []
        rows = invoke_json(project, "recommend", "u002", "--at", refiltered_project.published_at)
        assert {row["release"] for row in rows} == {f"{live_id}-r1"}


class TestRecommendAt:
    def test_rows_are_those_published_before_the_refilter(self, refiltered_project, live_id):
        project = refiltered_project
        published = project.read_table(release=live_id).filter(user_id=USER)

        rows = invoke_json(project, "recommend", USER, "--at", project.published_at)

        assert rows == published.with_columns(release=pl.lit(live_id)).to_dicts()

    def test_time_without_an_offset_is_in_the_time_zone_of_the_config(
        self, refiltered_project, live_id
    ):
        local_time = get_live_since(refiltered_project).astimezone(ZoneInfo(TIMEZONE))
        time = local_time.replace(tzinfo=None) - timedelta(microseconds=1)

        rows = invoke_json(refiltered_project, "recommend", USER, "--at", time)

        assert rows[0]["release"] == live_id

    def test_shelf_rows_are_limited_by_k(self, refiltered_project):
        project = refiltered_project
        published = project.read_table("shelves/cheap").filter(user_id=USER)
        options = ["--shelf", "cheap", "-k", 2, "--at", get_live_since(project)]

        rows = invoke_json(project, "recommend", USER, *options)

        assert [row["item_id"] for row in rows] == published["item_id"].head(2).to_list()

    def test_unknown_user_gets_the_fallback(self, refiltered_project):
        project = refiltered_project

        rows = invoke_json(project, "recommend", "unknown", "--at", get_live_since(project))

        expected_items = project.read_table("fallback")["item_id"].head(5).to_list()
        assert [row["item_id"] for row in rows] == expected_items

    def test_user_without_a_list_gets_no_fallback(self, project):
        budget = pl.when(user=USER).then(-1).otherwise("budget")
        edit_table(project, "users", lambda users: users.with_columns(budget=budget))
        live_refilter.refilter_on_request(project.run_context)

        assert invoke_json(project, "recommend", USER, "--at", get_live_since(project)) == []

    def test_expired_release_is_named(self, project, old_id):
        releases.delete_release(project.store, old_id)
        time = pointer.list_changes(project.store)[0].time

        result = project.invoke("recommend", USER, "--at", time)

        assert result.returncode == 2
        assert f"{old_id} was live" in result.stderr
        assert "expired" in result.stderr

    def test_lost_log_entry_is_not_replaced_by_its_predecessor(self, refiltered_project, tmp_path):
        project = refiltered_project.copy(tmp_path)
        project.store.write(project.store.list_keys(layout.POINTER_LOG)[1], b"corrupt")

        result = project.invoke("recommend", USER, "--at", refiltered_project.published_at)

        assert result.returncode == 3

    @pytest.mark.parametrize(
        ("time", "message"), [("2020-01-01", "Nothing was live"), ("noon", "not a date or a time")]
    )
    def test_time_without_a_release_is_an_error(self, published_project, time, message):
        result = published_project.invoke("recommend", USER, "--at", time)

        assert result.returncode == 2
        assert message in result.stderr
