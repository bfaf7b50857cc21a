"""Tests of the log, task states and state messages of a flow run in the Prefect UI."""

import time

import pytest
from prefect.client.orchestration import get_client
from prefect.client.schemas.filters import FlowRunFilter, LogFilter

from harness.projects import END, Project
from harness.services import flush_prefect_queues, wait_until
from nightrec.flows.nightly import nightly
from nightrec.flows.rollback import rollback
from nightrec.recmodels.members.slim import SlimMember
from nightrec.schemas.errors import ConfigError
from nightrec.tasks.runtime import progress

pytestmark = [pytest.mark.usefixtures("server"), pytest.mark.xdist_group("run_page")]


def read_log(state):
    flush_prefect_queues()
    log_filter = LogFilter(flow_run_id={"any_": [state.state_details.flow_run_id]})
    with get_client(sync_client=True) as client:
        return "\n".join(line.message for line in client.read_logs(log_filter))


def list_failed_tasks(state):
    run_filter = FlowRunFilter(id={"any_": [state.state_details.flow_run_id]})
    with get_client(sync_client=True) as client:
        task_runs = client.read_task_runs(flow_run_filter=run_filter)
    return {run.name for run in task_runs if run.state and run.state.is_failed()}


@pytest.fixture(scope="module")
def published_project(server, tmp_path_factory):
    """Return a project after one run, whose final fit exceeds the heartbeat interval.

    The attribute `log` contains the log of that run.
    """
    project = Project.create_shop(tmp_path_factory.mktemp("run_page"))
    original_fit = SlimMember.fit

    def fit_member_with_delay(fold, settings, context):
        if context.stage == "final":
            time.sleep(0.6)
        return original_fit(fold, settings, context)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(progress, "HEARTBEAT_SECONDS", 0.2)
        patch.setattr(SlimMember, "fit", fit_member_with_delay)
        project.log = read_log(nightly(project.path, "2025-12-31", return_state=True))
    return project


@pytest.fixture
def project(published_project, tmp_path):
    return published_project.copy(tmp_path)


@pytest.mark.parametrize(
    "text", ["New files: 1", "users on", "Starting: Fit slim", "Still working: ", "The gate passes"]
)
def test_log_contains_the_expected_progress_message(published_project, text):
    assert text in published_project.log


def test_log_omits_the_final_state_of_each_task(published_project):
    assert published_project.log.count("Finished in state") == 1


def test_gate_rejection_fails_the_gate_and_publish_tasks_without_a_traceback(project, task_states):
    state = nightly(project.path, END, "trending", return_state=True)
    assert "Traceback" not in read_log(state)
    wait_until(lambda: list_failed_tasks(state) == {"Gate", "Publish"})


def test_rollback_state_message_reports_the_pin(project):
    state = rollback(project.path, project.live_release, return_state=True)
    assert "is live and pinned" in state.message


def test_rollback_rejects_a_release_together_with_unpin(project):
    with pytest.raises(ConfigError, match="not both"):
        rollback(project.path, project.live_release, unpin=True)


@pytest.mark.parametrize(
    ("as_of", "message"), [("31 Feb", "is not a date"), ("2001-01-01", "no event before")]
)
def test_invalid_date_is_logged_once_without_a_traceback(project, as_of, message):
    log = read_log(nightly(project.path, as_of, return_state=True))
    assert log.count(message) == 1
    assert "Traceback" not in log


def test_error_hint_of_a_direct_run_references_the_command_line_option(project):
    state = nightly(project.path, "2001-01-01", return_state=True)
    assert state.message.endswith("Run again with --as-of latest.")
