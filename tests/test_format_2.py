"""Tests of backward compatibility with a format 2 store, written by commit 1c38ffb."""

import json
import shutil
import sqlite3
import tomllib
from contextlib import closing
from pathlib import Path

import optuna
import polars as pl
import pytest
from optuna.storages.journal import JournalFileBackend, JournalStorage

from harness.projects import END, Project
from harness.reason_audit import ReasonAuditor
from nightrec.recmodels import Recommender
from nightrec.recmodels.data import from_epoch_days
from nightrec.tasks.maintenance.verify import verify_store

FIXTURE = Path(__file__).parent / "fixtures/format-2/shop"
ANSWERS = json.loads((FIXTURE / "answers.json").read_text())
RELEASES = sorted(ANSWERS)
PINNED_RELEASE = RELEASES[1]
ERASED_USER = "u007"
SHELF_KEYS = {
    "cheap": "u001",
    "again": "u001",
    "together": "i005",
    "local": "north",
    "audience": "i005",
}


@pytest.fixture
def project(tmp_path, monkeypatch):
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SHOP_DB", "sqlite:///shop.db")
    project = Project(tmp_path, **tomllib.loads((FIXTURE / "nightrec.toml").read_text()))
    return project.configure(logs={"path": None})


def load_release(release):
    return Recommender.load(FIXTURE / "store/releases" / release)


def read_fixture_events():
    return pl.read_parquet(FIXTURE / "store/events/*/*.parquet").sort(pl.all())


def drop_reasons(value):
    """Return `value` without nested reasons and crossings.

    0.2.0 did not verify reasons against the log, and had other feature names and attributions.
    """
    if isinstance(value, dict):
        keys = value.keys() - {"reason", "because", "crossings"}
        return {key: drop_reasons(value[key]) for key in keys}
    return list(map(drop_reasons, value)) if isinstance(value, list) else value


def approximate_floats(expected):
    """Return `expected` with each nested float wrapped in `pytest.approx`."""
    if isinstance(expected, dict):
        return {key: approximate_floats(value) for key, value in expected.items()}
    if isinstance(expected, list):
        return [approximate_floats(value) for value in expected]
    if isinstance(expected, float):
        return pytest.approx(expected, rel=1e-4, abs=1e-6)
    return expected


def insert_event(user):
    with closing(sqlite3.connect("shop.db")) as connection, connection:
        connection.execute(
            "INSERT INTO events (user, item, time, event) VALUES (?, 'i001', ?, 'click')",
            (user, "2025-12-31 23:59:00"),
        )


@pytest.mark.parametrize("release", RELEASES)
def test_loaded_release_reproduces_published_lists(release):
    published = pl.read_parquet(FIXTURE / "store/releases" / release / "recommendations.parquet")
    users = published["user_id"].unique(maintain_order=True)

    served = load_release(release).recommend_many(users)

    columns = ["user_id", "item_id", "rank", "source"]
    assert served[columns].equals(published[columns])


@pytest.mark.parametrize("release", RELEASES)
def test_loaded_release_reproduces_recorded_query_results(release):
    recommender = load_release(release)
    expected = ANSWERS[release]

    # The release has no session member, whose key an explanation has nevertheless.
    expected = expected | {"explained": expected["explained"] | {"session_score": None}}
    answers = {
        "history": recommender.recommend(history=["i005", "i006"]).to_dicts(),
        "rank": recommender.rank("u001", ["i010", "i020", "i030", "i040"]).to_dicts(),
        "explained": recommender.explain("u001", expected["explained"]["item_id"]).to_dict(),
        "shelves": {
            name: recommender.shelf(name, key).to_dicts() for name, key in SHELF_KEYS.items()
        },
    }

    assert drop_reasons(json.loads(json.dumps(answers))) == approximate_floats(
        drop_reasons(expected)
    )


def test_loaded_release_reproduces_recorded_crossing_contributions():
    expected = ANSWERS[RELEASES[-1]]["explained"]

    crossings = load_release(RELEASES[-1]).explain("u001", expected["item_id"]).crossings

    assert [crossing["contribution"] for crossing in crossings] == approximate_floats(
        [crossing["contribution"] for crossing in expected["crossings"]]
    )


def test_loaded_release_gives_verified_reasons():
    recommender = load_release(RELEASES[-1])
    events = read_fixture_events().rename(
        {"user_id": "user", "item_id": "item", "order_id": "order"}
    )
    config = recommender.policy.setup.events
    is_disliked = (pl.col("rating") < (config.like_rating or 0)).fill_null(False)
    events = events.with_columns(
        is_interaction=~pl.col("event").is_in(config.impressions) & ~is_disliked
    )
    catalogue = recommender.fold.catalogue
    auditor = ReasonAuditor(
        events,
        from_epoch_days(recommender.fold.users.cutoff_day),
        pl.DataFrame({"item": catalogue.ids, "title": catalogue.titles}),
        recommender.fold.time_scale,
    )

    rows = auditor.audit_rows(recommender.recommend_many(recommender.fold.users.ids[:20]))

    assert {"goes_with", "popular_lately"} <= set(rows["kind"])
    assert rows.filter(~pl.col("is_true")).to_dicts() == []


def test_shelf_filters_still_replace_those_of_the_main_list(tmp_path):
    load_release(RELEASES[-1]).save(tmp_path)

    assert Recommender.load(tmp_path).policy.setup.shelves["cheap"].override_filters


def test_loaded_release_can_be_saved_in_the_current_format(tmp_path):
    recommender = load_release(RELEASES[-1])

    recommender.save(tmp_path)

    assert Recommender.load(tmp_path).recommend("u001").equals(recommender.recommend("u001"))


def test_verify_finds_no_corruption(project):
    assert verify_store(project.config, project.store).corruptions == []


def test_releases_command_lists_every_release(project):
    rows = json.loads(project.invoke("releases", "--json").stdout)

    assert [row["release"] for row in rows] == RELEASES


def test_releases_command_marks_the_pinned_release(project):
    rows = json.loads(project.invoke("releases", "--json").stdout)

    assert [row["release"] for row in rows if row["live"] == "pinned"] == [PINNED_RELEASE]


def test_database_cursor_resumes_from_the_stored_watermark(project):
    insert_event("u001")

    accounting = project.ingest()

    assert accounting.kept == 1
    assert accounting.read < read_fixture_events().height / 10


def test_erased_user_is_not_ingested_again(project):
    insert_event(ERASED_USER)

    assert project.ingest().erased >= 1
    assert project.read_events().equals(read_fixture_events())


def test_rebuild_reproduces_the_events_after_a_correction_and_an_erasure(project):
    assert project.invoke("ingest", "--rebuild").returncode == 0

    assert project.read_events().equals(read_fixture_events())


def test_optuna_loads_the_stored_study():
    (study_directory,) = (FIXTURE / "store/tuning").iterdir()
    storage = JournalStorage(JournalFileBackend(str(study_directory / "journal.log")))

    study = optuna.load_study(study_name=study_directory.name, storage=storage)

    assert len(study.trials) == 4


def test_next_run_resumes_from_the_persisted_pipeline_state(server, project):
    (study_directory,) = (FIXTURE / "store/tuning").iterdir()

    outcome = project.run(END, models="slim")

    volume_check = next(check for check in outcome.manifest.data_checks if check.name == "volume")
    assert volume_check.passed
    assert outcome.manifest.inputs.tuning.study == study_directory.name
    assert outcome.manifest.track_record
    assert outcome.status == "held"
    assert project.live_release == PINNED_RELEASE
