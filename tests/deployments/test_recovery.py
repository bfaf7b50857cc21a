"""Tests of automatic recovery after a process is stopped or killed."""

import os
import signal
import sqlite3
import subprocess
import sys
from datetime import UTC, date, datetime, timedelta

import polars as pl
import pytest
from prefect.client.orchestration import get_client
from prefect.client.schemas.filters import FlowRunFilter

from harness import services
from harness.projects import END, Project
from harness.services import have_exited, list_descendants, wait_until
from harness.serving import ServedProject

pytestmark = pytest.mark.drill

# As sitecustomize.py, this blocks each fit of a Python process while the file `blocked` exists.
BARRIER_SOURCE = """
import pathlib, sys, time
marker = pathlib.Path(__file__).with_name("blocked")

def block_fit(event, arguments):
    if event == "os.rename" and "run_fit" in str(arguments[1]) and marker.exists():
        marker.with_name("reached").touch()
        while marker.exists():
            time.sleep(0.05)

sys.addaudithook(block_fit)
"""


class FitBarrier:
    """Barrier that blocks model fits in every process that is started with `environment`."""

    def __init__(self, directory):
        (directory / "sitecustomize.py").write_text(BARRIER_SOURCE)
        (directory / "blocked").touch()
        self.directory = directory
        self.environment = {"PYTHONPATH": str(directory)}

    def wait_for_blocked_fit(self):
        wait_until((self.directory / "reached").exists)

    def release_fits(self):
        (self.directory / "blocked").unlink()


@pytest.fixture
def fit_barrier(tmp_path_factory):
    return FitBarrier(tmp_path_factory.mktemp("barrier"))


def start_cli(project, *arguments, **environment):
    command = [sys.executable, "-m", "nightrec.deployments.cli", arguments[0], project.path]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return services.run_process(
        [*command, *arguments[1:]], None, environment, start_new_session=True, **options
    )


def list_state_names(project):
    with get_client(sync_client=True) as client:
        run_filter = FlowRunFilter(name={"like_": project.directory.name})
        return sorted(run.state.name for run in client.read_flow_runs(flow_run_filter=run_filter))


def test_serve_recovers_after_sigkill_of_its_process_group_or_prefect_server(tmp_path, fit_barrier):
    now = datetime.now(UTC)
    shift = now.date() - date(2026, 1, 1)
    project = Project.create_shop(
        tmp_path / "shop",
        change=lambda events: events.with_columns(pl.col("time") + shift),
        schedule={"nightly": "0 0 * * *", "tuning": ""},
    )
    served = ServedProject(project)
    with served.run_server(**fit_barrier.environment) as process:
        first_run_id = served.create_run()
        fit_barrier.wait_for_blocked_fit()
        children = list_descendants(process)
        os.killpg(process.pid, signal.SIGKILL)
    fit_barrier.release_fits()
    wait_until(lambda: have_exited(children))
    with sqlite3.connect(served.home / "prefect.db") as database:  # Backdate the deployments.
        database.execute("UPDATE deployment SET created = '2025-01-01 00:00:00.000000'")
    with served.run_server() as process:
        assert served.wait_for_run(first_run_id)["state_type"] == "CRASHED"
        assert wait_until(lambda: project.live_release)[:10] in (
            str(now.date()),
            str(now.date() + timedelta(1)),
        )
        (server,) = (child for child in list_descendants(process) if "start" in child.cmdline())
        server.kill()
        wait_until(lambda: have_exited([server]) and services.is_listening(served.port))
        assert (
            served.wait_for_run(served.create_run(as_of=str(now.date() - timedelta(1))))[
                "state_name"
            ]
            == "Held"
        )


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGTERM])
def test_signal_to_a_backfill_terminates_its_subflows(server, tmp_path, fit_barrier, stop_signal):
    project = Project.create_shop(tmp_path)
    with start_cli(
        project, "backfill", "--from", "2025-12-28", "--to", END, **fit_barrier.environment
    ) as process:
        fit_barrier.wait_for_blocked_fit()
        children = list_descendants(process)
        process.send_signal(stop_signal)
        assert process.wait(60)
    wait_until(lambda: have_exited(children))
    assert list_state_names(project) == ["Cancelled", "Crashed"]


def test_run_succeeds_if_the_prefect_server_is_killed(prefect_home, tmp_path, fit_barrier):
    project = Project.create_shop(tmp_path / "shop")
    port = services.find_free_port()
    environment = fit_barrier.environment | {"PREFECT_API_URL": f"http://127.0.0.1:{port}/api"}
    with (
        services.run_prefect_server(prefect_home(tmp_path / "home"), port) as server,
        start_cli(project, "run", "--as-of", END, **environment) as process,
    ):
        fit_barrier.wait_for_blocked_fit()
        server.kill()
        fit_barrier.release_fits()
        output = process.communicate(timeout=100)[0]
    assert process.returncode == 0, output
    assert project.live_release.startswith(END)
    assert "stopped answering" in output
    assert "Traceback" not in output


def test_temporary_server_is_private_to_its_parent_process(prefect_home, tmp_path, fit_barrier):
    project = Project.create_shop(tmp_path)
    settings = {"PREFECT_HOME": str(prefect_home(tmp_path / "home")), "PREFECT_API_URL": ""}
    with start_cli(
        project, "run", "--as-of", END, **fit_barrier.environment, **settings
    ) as process:
        fit_barrier.wait_for_blocked_fit()
        (server,) = (child for child in list_descendants(process) if "uvicorn" in child.cmdline())
        api = services.create_api_client(f"http://127.0.0.1:{server.cmdline()[-1]}/api")
        assert api.post("/flow_runs/count", json={}).status_code == 401
        process.kill()
    wait_until(lambda: have_exited([server]))
