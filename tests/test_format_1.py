"""Tests of backward compatibility with a format 1 store, written by commit af6a37f."""

import json
import shutil
import tomllib
from datetime import UTC, datetime, timedelta
from functools import cache
from pathlib import Path

import optuna
import polars as pl
import pytest
from optuna.storages.journal import JournalFileBackend, JournalStorage

from harness.projects import END, Project
from nightrec.recmodels import Recommender
from nightrec.schemas import ConfigError
from nightrec.tasks.dataset.run_inputs import load_tuning_results
from nightrec.tasks.export.tables import ExportTable
from nightrec.tasks.maintenance.verify import verify_store
from nightrec.tasks.release.health import check_health

pytestmark = pytest.mark.xdist_group("format_1")

FIXTURE = Path(__file__).parent / "fixtures/format-1/shop"
RELEASES_DIRECTORY = FIXTURE / "store/releases"
ANSWERS = json.loads((FIXTURE / "answers.json").read_text())
RELEASES = sorted(ANSWERS)
PINNED_RELEASE = RELEASES[-2]
DUAL_GCN_RELEASE = RELEASES[2]
LIST_LENGTH = 10


def copy_fixture(directory):
    shutil.copytree(FIXTURE, directory, dirs_exist_ok=True)
    return Project(directory, **tomllib.loads((FIXTURE / "nightrec.toml").read_text()))


@cache
def load_release(release):
    return Recommender.load(RELEASES_DIRECTORY / release)


def read_published_table(release, name="recommendations"):
    return pl.read_parquet(RELEASES_DIRECTORY / release / f"{name}.parquet")


def read_published_items(release, user):
    return read_published_table(release).filter(user_id=user)["item_id"].to_list()


def load_tuning_result(project):
    (result,) = load_tuning_results(project.run_context.with_date(END))
    return result


def list_corrupt_keys(project):
    return [fault.key for fault in verify_store(project.config, project.store).corruptions]


@pytest.fixture
def project(tmp_path):
    return copy_fixture(tmp_path)


@pytest.fixture(scope="module")
def upgraded_project(server, tmp_path_factory):
    """Return the format 1 project after one run of the current version.

    The attribute `outcome` contains the result of that run.
    """
    project = copy_fixture(tmp_path_factory.mktemp("upgraded"))
    project.outcome = project.configure(models={"warm_start": True}).run()
    return project


@pytest.mark.parametrize("release", RELEASES)
class TestLoadedRelease:
    def test_name_equals_the_published_model_in_the_manifest(self, release):
        manifest = json.loads((RELEASES_DIRECTORY / release / "manifest.json").read_text())

        assert load_release(release).name == manifest["published_model"]

    def test_recommend_returns_the_published_rows_for_known_users(self, release):
        published = read_published_table(release)
        users = published["user_id"].unique(maintain_order=True)

        served = load_release(release).recommend_many(users)

        assert served.select(published.columns).equals(published)
        first_list = load_release(release).recommend(users[0]).drop("title", "reason")
        assert first_list.equals(published.filter(user_id=users[0]))

    def test_similar_items_equal_the_published_rows_apart_from_padding(self, release):
        recommender = load_release(release)
        item_ids = recommender.fold.catalogue.ids.gather_every(4)

        served = pl.concat(map(recommender.similar, item_ids))

        published = read_published_table(release, "similar_items").filter(
            pl.col("source") != "trending", pl.col("item_id").is_in(item_ids.implode())
        )
        assert served.drop("title").filter(pl.col("source") != "category").equals(published)

    def test_recommend_returns_the_published_fallback_for_an_unknown_user(self, release):
        served = load_release(release).recommend("unknown", 200)

        expected = read_published_table(release, "fallback")
        assert served.drop("user_id", "because", "reason", "title").equals(expected)

    def test_larger_k_extends_the_published_list(self, release):
        items = load_release(release).recommend("u001", 25)["item_id"].to_list()

        assert items[:LIST_LENGTH] == read_published_items(release, "u001")
        assert len(set(items)) == 25

    def test_denied_item_is_replaced_at_the_end_of_the_list(self, release):
        denied_item, *other_items = read_published_items(release, "u001")

        items = load_release(release).recommend("u001", deny=[denied_item])["item_id"].to_list()

        assert items[:-1] == other_items
        assert len(items) == LIST_LENGTH

    def test_explain_matches_the_recorded_explanation_without_crossings(self, release):
        expected = ANSWERS[release]["explained"] | {"crossings": []}

        explanation = load_release(release).explain("u001", expected["item_id"]).to_dict()

        assert explanation["reason"].startswith(expected.pop("reason"))
        for key, value in expected.items():
            is_exact = isinstance(value, list | str | None)
            assert explanation[key] == (value if is_exact else pytest.approx(value, rel=1e-5)), key

    def test_recommend_from_history_uses_the_best_migrated_model(self, release):
        recommender = load_release(release)

        served = recommender.recommend(history=["i005", "i006"])

        if recommender.name in ("stack", "gcfm"):  # The rankers are not migrated.
            assert served["source"].to_list() == ["slim_trend"] * LIST_LENGTH
        else:
            served = served.select("item_id", "rank", "source", "title")
            assert served.equals(pl.DataFrame(ANSWERS[release]["history"], served.schema))

    def test_save_raises_config_error(self, release, tmp_path):
        with pytest.raises(ConfigError, match="cannot be saved"):
            load_release(release).save(tmp_path)


def test_exported_list_has_a_null_reason_column():
    path = RELEASES_DIRECTORY / PINNED_RELEASE / "recommendations.parquet"

    (rows,) = ExportTable("recommendations", path).iterate_batches()

    assert rows["reason"].null_count() == rows.height


def test_health_derives_the_newest_event_from_the_freshness_check(project):
    cutoff = datetime.fromisoformat(PINNED_RELEASE[:10]).replace(tzinfo=UTC)
    events = pl.read_parquet(FIXTURE / "store/events/*/*.parquet")
    newest_time = events.filter(pl.col("time") < cutoff)["time"].max()

    health = check_health(project.config, project.store)

    expected_gap_days = (cutoff - newest_time) / timedelta(days=1)
    assert health.newest_event_days - health.age_days == pytest.approx(expected_gap_days, abs=1e-4)


def test_releases_command_lists_every_release(project):
    rows = json.loads(project.invoke("releases", "--json").stdout)

    assert [row["release"] for row in rows] == RELEASES


def test_releases_command_marks_the_pinned_release(project):
    rows = json.loads(project.invoke("releases", "--json").stdout)

    assert [row["live"] for row in rows[-2:]] == ["pinned", None]


def test_explain_command_prints_the_slim_score(project):
    assert "SLIM score" in project.invoke("explain", "u001", "i010").stdout


def test_pull_downloads_the_release_that_a_rollback_selected(project, tmp_path):
    assert project.invoke("rollback", DUAL_GCN_RELEASE).returncode == 0
    assert project.invoke("pull", tmp_path / "copy").returncode == 0

    assert Recommender.load(tmp_path / "store").name == "dual_gcn"
    assert Recommender.load(tmp_path / "copy").name == "dual_gcn"


def test_tuning_result_without_an_interval_is_adopted_by_the_sign_of_its_gain(project):
    result = load_tuning_result(project)
    assert result.gain_low is None
    assert result.adopted == (result.gain > 0)


def test_optuna_loads_the_stored_study(project):
    result = load_tuning_result(project)
    journal = JournalFileBackend(
        str(project.directory / "store/tuning" / result.study / "journal.log")
    )

    study = optuna.load_study(study_name=result.study, storage=JournalStorage(journal))

    assert study.best_params == result.settings


def test_next_run_does_not_replace_the_pinned_release(upgraded_project):
    assert upgraded_project.outcome.status == "held"
    assert upgraded_project.live_release == PINNED_RELEASE


def test_next_run_compares_with_the_live_settings(upgraded_project):
    checks = {check.name: check for check in upgraded_project.outcome.manifest.verdict.checks}

    assert checks["against the live settings"].numbers["baseline"] > 0


def test_next_run_uses_the_tuned_settings(upgraded_project):
    settings = upgraded_project.outcome.manifest.models["slim"].settings

    assert settings["l2"] == load_tuning_result(upgraded_project).settings["slim.l2"]


def test_next_run_adds_the_live_release_to_the_track_record(upgraded_project):
    assert upgraded_project.outcome.manifest.track_record[-1].release == PINNED_RELEASE


def test_next_run_preserves_the_stored_history(upgraded_project, project):
    expected_events = pl.read_parquet(FIXTURE / "store/events/*/*.parquet").sort(pl.all())

    assert upgraded_project.read_events().equals(expected_events)
    assert upgraded_project.read_quarantine().equals(project.read_quarantine().drop("text"))
    assert upgraded_project.store.list_keys("archive/")


def test_pointer_switches_between_releases_of_different_formats(upgraded_project, tmp_path):
    project = upgraded_project.copy(tmp_path)
    new_release = upgraded_project.outcome.manifest.id

    assert project.invoke("rollback", "--unpin").returncode == 0
    assert project.run().manifest.id == new_release
    assert project.live_release == new_release

    assert project.invoke("rollback").returncode == 0
    assert project.live_release == PINNED_RELEASE


def test_verify_finds_no_corruption(project):
    assert list_corrupt_keys(project) == []


def test_migration_removes_the_raw_text_of_quarantined_rows(project):
    project.read_events()  # Opening the event store migrates it.

    for file in project.directory.rglob("quarantine/*"):
        assert "text" not in pl.read_parquet_schema(file)


def test_rebuild_without_source_files_preserves_a_repaired_partition(project):
    expected_events = project.read_events()
    key = project.store.list_keys("events/")[-1]
    project.store.write(key, project.store.read(key) + b"PAR1")
    assert list_corrupt_keys(project) == [key]

    assert project.invoke("verify", "--repair").returncode == 0
    for file in (project.directory / "logs").iterdir():
        file.unlink()
    assert project.configure(timezone="Asia/Tokyo").invoke("ingest", "--rebuild").returncode == 0

    assert project.read_events().equals(expected_events)
