"""Recovery of the runs that were interrupted or missed while `serve` was down."""

from collections.abc import Iterator
from datetime import UTC, datetime

from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.objects import FlowRun
from prefect.client.schemas.responses import DeploymentResponse
from prefect.deployments.runner import RunnerDeployment
from prefect.exceptions import ObjectNotFound
from prefect.states import Crashed, Scheduled, State

from nightrec.schemas import Config
from nightrec.tasks.release.missed_dates import iterate_scheduled_times
from nightrec.tasks.runtime import deployment_lock
from nightrec.tasks.store import open_store, releases

# Where daylight saving removes 02:30, Prefect schedules the run at 03:30 and cronsim at 03:00.
_DST_SHIFT_SECONDS = 3600


def recover_runs(
    config: Config, deployments: list[RunnerDeployment], is_local_server: bool
) -> Iterator[str]:
    """Mark interrupted runs as crashed, and reschedule a last due run that has no release.

    Args:
        config: The project's config.
        deployments: The project's deployments, with the nightly deployment first.
        is_local_server: Whether `serve` started the server. On a shared server, an unfinished run
            may belong to another machine, and is left unchanged.

    Yields:
        One message per action taken.
    """
    with get_client(sync_client=True) as client:
        for deployment in deployments:
            try:
                registered = client.read_deployment_by_name(deployment.full_name)
            except ObjectNotFound:  # It has never been served.
                continue
            if deployment_lock.is_running(registered.id):
                continue
            if is_local_server:
                yield from _mark_interrupted_runs(client, registered)
            if deployment is deployments[0]:
                yield from _schedule_missed_run(client, config, registered)


def _mark_interrupted_runs(
    client: SyncPrefectClient, deployment: DeploymentResponse
) -> Iterator[str]:
    for run in _list_runs(client, deployment, "PENDING", "RUNNING", "CANCELLING"):
        state: State = Crashed(message="Its process had exited when `serve` restarted.")
        client.set_flow_run_state(run.id, state, force=True)
        yield f"The run {run.name} was interrupted."


def _schedule_missed_run(
    client: SyncPrefectClient, config: Config, deployment: DeploymentResponse
) -> Iterator[str]:
    """Schedule the last due run, if it was interrupted or is beyond the scheduler's horizon."""
    due_time = next(iterate_scheduled_times(config, datetime.now(UTC), reverse=True), None)
    if not due_time or not deployment.created or due_time < deployment.created:
        return
    due_date = str(due_time.date())
    is_scheduled = any(
        abs(run.expected_start_time.timestamp() - due_time.timestamp()) < _DST_SHIFT_SECONDS
        for run in _list_runs(client, deployment, "SCHEDULED")
        if run.expected_start_time
    )
    release_ids = releases.list_release_ids(open_store(config.store))
    has_release = any(release_id.startswith(due_date) for release_id in release_ids)
    if not has_release and not is_scheduled:
        state: State = Scheduled(scheduled_time=due_time)
        client.create_flow_run_from_deployment(deployment.id, state=state)
        yield f"The night of {due_date} has no release, so it runs now."


def _list_runs(
    client: SyncPrefectClient, deployment: DeploymentResponse, *state_types: str
) -> list[FlowRun]:
    run_filter = FlowRunFilter(
        deployment_id={"any_": [deployment.id]}, state={"type": {"any_": state_types}}
    )
    return client.read_flow_runs(flow_run_filter=run_filter)
