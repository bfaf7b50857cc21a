"""Tests of the default schedules, and of cron schedules at daylight saving time transitions."""

import asyncio
import uuid
from datetime import UTC, date, datetime, timedelta
from pathlib import Path
from types import SimpleNamespace
from zoneinfo import ZoneInfo, available_timezones

import pytest
import yaml
from prefect.server.schemas.schedules import CronSchedule

from harness.projects import Project
from nightrec.deployments import recovery
from nightrec.deployments.serve import build_deployments
from nightrec.schemas import layout
from nightrec.tasks.release.missed_dates import find_missed_dates

DEPLOYMENTS_DIRECTORY = Path(__file__).parents[2] / "deployments"
ZONE_NAME = "Europe/Berlin"
TRANSITION_DATES = [date(2026, 3, 29), date(2026, 10, 25)]


def get_prefect_run_times(cron, first_date, run_count):
    start = datetime.combine(first_date, datetime.min.time(), ZoneInfo(ZONE_NAME))
    return asyncio.run(CronSchedule(cron=cron, timezone=ZONE_NAME).get_dates(run_count, start))


def test_cronjob_time_occurs_once_per_day_in_every_time_zone():
    cronjob = yaml.safe_load((DEPLOYMENTS_DIRECTORY / "cronjob.yaml").read_text())
    minute, hour = map(int, cronjob["spec"]["schedule"].split()[:2])
    affected_zones = set()
    for zone_name in available_timezones():
        first_run = datetime(2026, 1, 1, hour, minute, tzinfo=ZoneInfo(zone_name))
        for day_index in range(365):
            local_time = first_run + timedelta(days=day_index)
            # The two folds differ exactly where a local time is skipped or repeated.
            if local_time.utcoffset() != local_time.replace(fold=1).utcoffset():
                affected_zones.add(zone_name)
    assert affected_zones == set()


@pytest.mark.parametrize("transition_date", TRANSITION_DATES)
def test_default_schedule_runs_once_on_a_dst_transition_date(tmp_path, transition_date):
    cron = Project(tmp_path).config.schedule.nightly
    expected_dates = [transition_date + timedelta(days=offset) for offset in (-1, 0, 1)]
    run_times = get_prefect_run_times(cron, expected_dates[0], run_count=3)
    assert [run_time.date() for run_time in run_times] == expected_dates


@pytest.mark.parametrize("transition_date", TRANSITION_DATES)
def test_missed_dst_transition_date_is_reported_once(tmp_path, transition_date):
    project = Project(tmp_path, timezone=ZONE_NAME)
    previous_release = f"{transition_date - timedelta(days=1)}-abc"
    project.store.write(layout.get_release_key(previous_release, layout.MANIFEST), b"{}")
    next_date = transition_date + timedelta(days=1)
    assert find_missed_dates(project.config, project.store, next_date) == [transition_date]


@pytest.mark.parametrize("transition_date", TRANSITION_DATES)
@pytest.mark.parametrize("is_scheduled", [True, False])
def test_recovery_creates_a_run_on_a_dst_transition_only_if_none_is_scheduled(
    tmp_path, monkeypatch, transition_date, is_scheduled
):
    cron = "30 2 * * *"
    config = Project(tmp_path, timezone=ZONE_NAME, schedule={"nightly": cron}).config
    (run_time,) = get_prefect_run_times(cron, transition_date, run_count=1)
    run_time = run_time.astimezone(UTC)
    scheduled_runs = [SimpleNamespace(expected_start_time=run_time)] if is_scheduled else []
    created_runs = []
    client = SimpleNamespace(
        read_flow_runs=lambda **_: scheduled_runs,
        create_flow_run_from_deployment=lambda _, state: created_runs.append(state),
    )
    deployment = SimpleNamespace(id=uuid.uuid4(), created=datetime(2025, 1, 1, tzinfo=UTC))
    now = run_time + timedelta(hours=5)
    monkeypatch.setattr(recovery, "datetime", SimpleNamespace(now=lambda _: now))
    list(recovery._schedule_missed_run(client, config, deployment))
    assert len(scheduled_runs) + len(created_runs) == 1


@pytest.mark.parametrize(
    ("schedule", "expected_names"),
    [({}, ["shop-nightly"]), ({"tuning": "0 12 * * 0"}, ["shop-nightly", "shop-tune"])],
)
def test_tune_deployment_is_scheduled_only_on_request(tmp_path, schedule, expected_names):
    project = Project.create_shop(tmp_path / "shop", schedule=schedule)

    deployments = build_deployments(project.path, project.config)

    assert "shop-tune" in [deployment.name for deployment in deployments]
    assert [deployment.name for deployment in deployments if deployment.schedules] == expected_names
