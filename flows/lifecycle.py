"""The lifecycle that all flows share: config loading, locks, timeout, final state and alerts."""

import contextlib
import math
from collections.abc import Callable, Iterator
from datetime import UTC, date, datetime
from pathlib import Path
from typing import Annotated, Any

from prefect import get_run_logger
from prefect.client.schemas.objects import State
from prefect.context import FlowRunContext
from prefect.runtime import deployment, flow_run
from prefect.states import Completed, Failed
from pydantic import BeforeValidator

from nightrec.flows.alerts import Alerts
from nightrec.flows.connection import record_final_state
from nightrec.schemas import Accounting, Config, NightrecError, Outcome, dates
from nightrec.schemas.config_file import load_config
from nightrec.schemas.errors import CrashError, UnfinishedError
from nightrec.schemas.hints import FormHintRenderer, HintRenderer
from nightrec.schemas.run_state import RunRecord
from nightrec.tasks.erasure.forget import guard_against_erasures
from nightrec.tasks.ingest.tasks import ingest_new_data
from nightrec.tasks.report import front_page
from nightrec.tasks.report.artifacts import attach_links
from nightrec.tasks.runtime import Run, limits, prefect_logs
from nightrec.tasks.runtime.cluster import open_backend
from nightrec.tasks.runtime.deployment_lock import lock_deployment
from nightrec.tasks.runtime.environment import use_environment
from nightrec.tasks.runtime.task_execution import track_tasks

# A text field in the Prefect UI's form, which from Python also takes a path, a date or None.
FormText = Annotated[
    str, BeforeValidator(lambda value: "" if value is None else str(value).strip())
]
_GENERIC_CONFIG_STEMS = ("nightrec", "config")


def create_run_namer(prefix: str, *date_parameters: str) -> Callable[[], str]:
    """Return a function that names a flow run, such as "nightly shop 2026-01-31".

    Args:
        prefix: The first word of the run name.
        *date_parameters: The flow parameters whose values end the name. If all values are blank,
            the scheduled date is used.
    """

    def get_run_name() -> str:
        parameters = flow_run.parameters
        config_path = Path(str(parameters["config"])).absolute()
        days = [str(parameters[name]) for name in date_parameters if parameters.get(name)]
        if date_parameters and not days:
            with contextlib.suppress(NightrecError):
                days = [str(get_scheduled_day(load_config(config_path)))]
        return " ".join([prefix, get_project_name(config_path), *days])

    return get_run_name


def get_project_name(config_path: Path) -> str:
    """Return the stem of `config_path`, or its directory's name if the stem is generic."""
    if config_path.stem in _GENERIC_CONFIG_STEMS and config_path.parent.name:
        return config_path.parent.name
    return config_path.stem


def get_scheduled_day(config: Config) -> date:
    """Return the local date for which the flow run was scheduled, even if it started late."""
    return dates.to_local_date(flow_run.scheduled_start_time, config.timezone)


def ingest_for_date(run: Run, as_of: str) -> tuple[Run, Accounting]:
    """Ingest new files, and return `run` with its date set from `as_of`, and the row counts.

    Args:
        run: The run, without a date.
        as_of: A date, which is validated before anything is read; "latest", which is resolved
            after the ingest; or "" for the scheduled day.
    """
    day = as_of.lower() or get_scheduled_day(run.config)
    if day != dates.LATEST:
        run.with_date(day)
    accounting = ingest_new_data(run)
    return run.with_date(day), accounting


def to_nightrec_error(exception: Exception) -> NightrecError:
    """Return `exception` if it is a `NightrecError`, and otherwise its `CrashError`."""
    if isinstance(exception, NightrecError):
        return exception
    return CrashError.from_exception(exception)


def create_completed_state(name: str, message: str, result: Any) -> State:
    """Return a `Completed` state with the given `name` and `message`, and `result` as its data."""
    return Completed(name=name, message=message, data=result)


@use_environment()  # A deployed run does not pass through `NightrecFlow.__call__`.
def run_flow_body(
    flow_name: str,
    config_path: str,
    body: Callable[[Run], State],
    *,
    models: str = "",
    threads: int = 0,
    trains: bool = True,
    ingests: bool = True,
) -> State:
    """Call `body` and return the flow's final state. On an error, send an alert.

    Args:
        flow_name: The name of the deployment lock and of the entry on the front page.
        config_path: The path of the config file.
        body: The flow's implementation, which returns the final state on success.
        models: Comma-separated members that override `models.use`. Ignored if blank.
        threads: The thread count that overrides `compute.threads`. Ignored if 0.
        trains: Whether the timeout and the Dask cluster apply.
        ingests: Whether to guard against erasures. False for a rollback, which must succeed
            regardless of the state of the event files.
    """
    prefect_logs.install_log_filter()
    alerts = Alerts(config_path)
    hints = FormHintRenderer(config_path) if deployment.id else HintRenderer()
    run = None
    try:
        config = load_config(config_path)
        if threads:
            compute = config.compute.model_copy(update={"threads": threads})
            config = config.model_copy(update={"compute": compute})
        run = Run(config, hints=hints)
        run = run.with_models(models)
        with _acquire_run_resources(run, flow_name, trains, ingests):
            state = body(run)
        _report_success(state, alerts)
    except Exception as error:
        state = _report_failure(error, alerts, hints)
    if alerts.error_message:
        get_run_logger().error("%s", alerts.error_message)
    if run:
        _update_front_page(run, flow_name, state)
    record_final_state(state)
    return state


@contextlib.contextmanager
def _acquire_run_resources(run: Run, flow_name: str, trains: bool, ingests: bool) -> Iterator[None]:
    """Acquire the locks of `run`, open its execution backend, and start task tracking."""
    compute = run.config.compute
    with contextlib.ExitStack() as stack:
        lease = None
        if deployment_id := _get_flow_run_deployment_id():
            lease = stack.enter_context(
                lock_deployment(run.store, flow_name, deployment_id, get_run_logger().info)
            )
        if ingests:
            stack.enter_context(guard_against_erasures(run.config, run.store))
        backend = stack.enter_context(open_backend(run, compute.dask if trains else None))
        stack.enter_context(track_tasks(run, backend, compute.max_minutes if trains else math.inf))
        if lease:
            run_limits = limits.current_limits.get()
            lease.on_lost = run_limits.stop
            if lease.is_lost:
                run_limits.stop()
        yield


def _get_flow_run_deployment_id() -> object | None:
    """Return the id of the deployment that started the current flow run, or None.

    For a subflow the result is None, whereas `deployment.id` identifies the deployment of the
    parent flow run, which holds the deployment lock.
    """
    context = FlowRunContext.get()
    return context.flow_run.deployment_id if context and context.flow_run else None


def _report_success(state: State, alerts: Alerts) -> None:
    """Alert on missed dates or a failed refilter, and append any alert error to the message."""
    outcome = state.data if isinstance(state.data, Outcome) else None
    if outcome and outcome.missed and deployment.id:
        alerts.send("Missed dates", state.message or "")
    if outcome and outcome.refilter and outcome.refilter.status == "failed":
        alerts.send("Refilter failed", outcome.refilter.message)
    state.message = " ".join(filter(None, [state.message, alerts.error_message]))
    if outcome and alerts.error_message:
        outcome.message = state.message


def _report_failure(exception: Exception, alerts: Alerts, hints: HintRenderer) -> State:
    """Send an alert for `exception`, and return the corresponding `Failed` state."""
    error = to_nightrec_error(exception)
    if isinstance(error, CrashError) and error.frames:
        get_run_logger().error("It crashed here:\n%s", error.frames)
    alerts.send(error.state_name, error.format_message(hints))
    error.addendum = f"{error.addendum} {alerts.error_message}".strip()
    return Failed(name=error.state_name, message=error.format_message(hints), data=error)


def _update_front_page(run: Run, flow_name: str, state: State) -> None:
    result = state.data.result if isinstance(state.data, UnfinishedError) else state.data
    manifest = result.manifest if isinstance(result, Outcome) else None
    record = RunRecord(
        flow=flow_name,
        as_of=str(manifest.as_of) if manifest else _get_requested_day(run.config),
        ended=datetime.now(UTC),
        state=state.name or "",
        is_good=state.is_completed(),
        message=state.message or "",
        release=manifest.id if manifest else None,
    )
    with contextlib.suppress(NightrecError):  # The run may have failed on a store error.
        front_page.update_front_page(run.config, run.store, record)
        attach_links(run.store, record.release)


def _get_requested_day(config: Config) -> str:
    """Return the flow run's `as_of`, or "" for a flow without that parameter."""
    as_of = flow_run.parameters.get("as_of")
    if as_of is None:
        return ""
    return str(as_of or get_scheduled_day(config))
