"""Tests of a nightly run that publishes only recent users, on a log with sessions and values."""

import json
from datetime import datetime

import polars as pl
import pytest

from harness.decoding import find_files_containing
from harness.projects import Project, get_small_shop
from nightrec.recmodels import Recommender
from nightrec.schemas import ConfigError, layout
from nightrec.tasks.dataset.run_inputs import estimate_published_user_cost
from nightrec.tasks.release.refilter import refilter_release
from nightrec.tasks.store import releases

pytestmark = pytest.mark.xdist_group("active_days")

SESSION_PREFIX = "secret-cookie-"
EVENTS = get_small_shop()[1].with_columns(
    cookie=SESSION_PREFIX + pl.col("user") + pl.col("time").dt.date().cast(pl.String),
    revenue=pl.format("${}.50", pl.int_range(pl.len()) % 90),
)
USERS = pl.DataFrame({"user": [*EVENTS["user"].unique().sort(), "no events"]})


def list_users_since(day):
    return set(EVENTS.filter(pl.col("time") >= datetime(2025, 12, day))["user"])


ACTIVE_USERS = list_users_since(31)
INACTIVE_USERS = sorted(set(EVENTS["user"]) - ACTIVE_USERS)


@pytest.fixture(scope="module")
def project(server, tmp_path_factory):
    project = Project.create_shop(
        tmp_path_factory.mktemp("active"),
        change=lambda _: EVENTS,
        logs={"session": "cookie", "value": "revenue"},
        users={"path": "users.csv", "id": "user"},
        lists={"active_days": 1},
        shelves={"more": {"kind": "for_you"}},
    )
    USERS.write_csv(project.directory / "users.csv")
    assert project.run().status == "published"
    return project


@pytest.fixture(scope="module")
def manifest(project):
    return releases.read_manifest(project.store, project.live_release)


@pytest.mark.parametrize("table", ["recommendations", "shelves/more"])
def test_only_active_users_have_published_rows(project, table):
    assert set(project.read_table(table)["user_id"]) == ACTIVE_USERS


def test_inactive_users_are_counted_apart_from_users_without_a_list(project, manifest):
    assert manifest.users_without_list == 0
    assert project.read_table("users_without_list").is_empty()
    assert f"leaves out {len(INACTIVE_USERS)} of the users" in " ".join(manifest.notes)


def test_shard_cost_counts_only_active_users(project):
    assert estimate_published_user_cost(*project.load_dataset()) == len(ACTIVE_USERS)


def test_refilter_publishes_the_list_that_a_query_gave_an_inactive_user(project, tmp_path):
    user = min(list_users_since(29) - ACTIVE_USERS)
    queried_rows = json.loads(project.invoke("recommend", user, "--json").stdout)
    project = project.copy(tmp_path).configure(lists={"active_days": 3})
    snapshot_keys = releases.read_manifest(project.store, project.live_release).inputs.snapshots

    manifest = refilter_release(
        project.run_context, project.live_release, project.config, snapshot_keys
    )

    rows = project.read_table(release=manifest.id)
    assert set(rows["user_id"]) == list_users_since(29)
    assert rows.filter(user_id=user)["item_id"].to_list() == [
        row["item_id"] for row in queried_rows
    ]


def test_manifest_and_report_have_metrics_by_value(project, manifest):
    for name in (manifest.published_model, manifest.baseline):
        assert 0 < manifest.models[name].metrics["value_recall"] < 1
    report = project.store.read(layout.get_release_key(manifest.id, layout.REPORT))
    assert b"NDCG by value</th>" in report


def test_session_ids_are_not_stored(project):
    assert not find_files_containing(project.store, SESSION_PREFIX)


def test_loaded_release_has_the_sessions_of_the_log(project):
    users = Recommender.load(project.directory / "store").fold.users
    assert len(set(users.session)) == EVENTS["cookie"].n_unique()


def test_changed_session_column_requires_a_rebuild(project, tmp_path):
    with pytest.raises(ConfigError, match=r"session.*--rebuild"):
        project.copy(tmp_path).configure(logs={"session": None}).ingest()
