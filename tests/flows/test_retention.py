"""Tests that event expiry requires a successful run, and confirmation above the expiry limit."""

from datetime import date, timedelta

import pytest

from harness.projects import END, Project
from nightrec.schemas import layout
from nightrec.schemas.errors import DataError
from nightrec.tasks.event_store.expiry import apply_expiry, plan_expiry
from nightrec.tasks.maintenance.replace import replace_period
from nightrec.tasks.maintenance.verify import verify_store
from nightrec.tasks.release.health import check_health

pytestmark = pytest.mark.xdist_group("retention")

AS_OF = date.fromisoformat(END)
LOG_DAYS = 56  # The length of the log of `Project.create_shop`.


def find_oldest_partition_date(project):
    """Return the oldest event partition date of `project`, including corrections and archives."""
    keys = filter(layout.is_events_key, project.store.list_keys(""))
    return min(map(layout.parse_events_day, keys))


def get_status_message(project):
    return check_health(project.config, project.store).message


@pytest.fixture(scope="module")
def daily_expiry(server, tmp_path_factory):
    """Return a project after two runs with a 50-day retention, and the second run's outcome."""
    project = Project.create_shop(tmp_path_factory.mktemp("daily"), retention={"events_days": 50})
    config = project.config
    project.ingest()
    replace_period(config, project.store, date(2025, 11, 1), date(2025, 11, 12))
    apply_expiry(project.store, plan_expiry(config, project.store, date(2025, 12, 30)))
    project.run("2025-12-31", promote="force")
    return project, project.run(END, promote="force")


@pytest.fixture(scope="module")
def large_expiry(server, tmp_path_factory):
    """Return a project after one run with a 39-day retention, and that run's outcome."""
    project = Project.create_shop(
        tmp_path_factory.mktemp("large"),
        retention={"events_days": 39},
        models={"use": ["trending"]},
    )
    return project, project.run()


def test_successful_run_deletes_expired_days(daily_expiry):
    project, _ = daily_expiry
    assert find_oldest_partition_date(project) == AS_OF - timedelta(50)


def test_daily_expiry_does_not_invalidate_the_cache(daily_expiry):
    _, outcome = daily_expiry
    assert any(step.reused for step in outcome.manifest.steps)


def test_store_passes_verification_after_an_expiry(daily_expiry):
    project, _ = daily_expiry
    assert verify_store(project.config, project.store).corruptions == []


def test_failed_run_expires_no_events(server, tmp_path):
    project = Project(tmp_path, retention={"events_days": 30})
    rows = [f"u1,i1,{AS_OF - timedelta(age)}\n" for age in range(1, 21)]
    project.write("log.csv", "user,item,time\n" + "".join(rows))
    project.ingest()

    with pytest.raises(DataError):
        project.run("2026-06-01")

    assert project.read_events().height == 20
    assert project.invoke("ingest", "--rebuild").returncode == 0
    assert project.read_events().height == 20


def test_run_with_a_large_expiry_publishes_a_release(large_expiry):
    _, outcome = large_expiry
    assert outcome.status == "published"


def test_run_with_a_large_expiry_requests_confirmation(large_expiry):
    _, outcome = large_expiry
    assert "nightrec expire CONFIG --confirm" in outcome.message


def test_status_reports_an_unconfirmed_expiry(large_expiry):
    project, _ = large_expiry
    assert "expire CONFIG --confirm" in get_status_message(project)


def test_expire_command_without_confirm_deletes_nothing(large_expiry, tmp_path):
    original, _ = large_expiry
    project = original.copy(tmp_path)
    project.invoke("expire")
    assert find_oldest_partition_date(project) == AS_OF - timedelta(LOG_DAYS)


def test_expire_command_with_confirm_applies_the_expiry(large_expiry, tmp_path):
    original, _ = large_expiry
    project = original.copy(tmp_path)

    assert project.invoke("expire", "--confirm").returncode == 0

    assert find_oldest_partition_date(project) == AS_OF - timedelta(39)
    assert "--confirm" not in get_status_message(project)
