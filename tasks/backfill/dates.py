"""Running each date of a backfill as a subflow in a separate process.

Process isolation bounds memory use, and confines a crash or hang to one date.
"""

import contextlib
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextvars import copy_context
from datetime import date, timedelta
from typing import Any

import httpx
from joblib.externals.loky import BrokenProcessPool, ProcessPoolExecutor
from prefect.client.orchestration import get_client
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.sorting import FlowRunSort
from prefect.context import hydrated_context, serialize_context
from prefect.runtime import flow_run
from prefect.settings import get_current_settings
from prefect.states import Cancelled, Crashed, State

from nightrec.schemas import ConfigError, Manifest, NightrecError
from nightrec.schemas.accounting import Accounting
from nightrec.schemas.manifest import DateResult
from nightrec.tasks.dataset.loading import load_dataset
from nightrec.tasks.dataset.run_inputs import resolve_run_inputs
from nightrec.tasks.release.idempotency import find_release_for_inputs
from nightrec.tasks.runtime import Run, cache, limits, parent_watchdog, pipeline_task, progress
from nightrec.tasks.store import releases

MAX_DATES = 3660
_GRACE_SECONDS = 120  # For a process to start, and to exit by itself at its own time limit.
_IDLE_TIMEOUT_SECONDS = 10  # loky terminates an idle worker after this timeout.

type Subflow = Callable[[date, int], DateResult]  # Takes the date and a thread count.


def list_dates(first: date, last: date) -> list[date]:
    """Return the dates from `first` to `last`, inclusive.

    Raises:
        ConfigError: If `first` is after `last`, or the range is longer than MAX_DATES.
    """
    day_count = (last - first).days + 1
    if not 1 <= day_count <= MAX_DATES:
        raise ConfigError(
            f"The dates from {first} to {last} are not a valid range.",
            hint=f"The first date must be the last, or up to {MAX_DATES:,} days earlier.",
        )
    return [first + timedelta(days=offset) for offset in range(day_count)]


def build_dates(run: Run, days: list[date], parallel: int, subflow: Subflow) -> list[DateResult]:
    """Run `subflow` for `days`, `parallel` at a time, and return the results in input order.

    The threads of `run` are divided among the concurrent subflows.
    """
    threads = max(1, run.compute.threads // parallel)
    unfinished_state: State = Crashed(message="Its process hung or was killed.")

    def build_date_with_progress(number: int, day: date) -> DateResult:
        result = build_date(run, day, subflow, threads)
        progress.report_finding(f"Date {number} of {len(days)}, {day}: {result.status}.")
        return result

    pool = ThreadPoolExecutor(parallel)
    try:
        futures = [
            pool.submit(copy_context().run, build_date_with_progress, number, day)
            for number, day in enumerate(days, start=1)
        ]
        # Short waits, because polars' signal handler makes a long one resume after Ctrl-C.
        while wait(futures, limits.POLL_SECONDS).not_done:
            pass
        return [future.result() for future in futures]
    except BaseException:
        unfinished_state = Cancelled(message="The backfill was stopped.")
        limits.current_limits.get().stop()
        raise
    finally:
        pool.shutdown(cancel_futures=True)
        _finalize_subflow_runs(unfinished_state)


def _get_failure_message(result: DateResult) -> str | None:
    return result.message if result.exit_code else None


@pipeline_task("Build a date", run_name="Build {day}", get_failure_message=_get_failure_message)
def build_date(run: Run, day: date, subflow: Subflow, threads: int) -> DateResult:
    """Run `subflow` for `day`, unless a release with the same inputs already exists."""
    run = run.with_date(day)
    try:
        if manifest := _find_existing_release(run):
            return DateResult.from_manifest(manifest, is_new=False)
    except NightrecError as error:
        return DateResult.from_failure(day, error)
    return _run_in_subprocess(run, day, subflow, threads)


@pipeline_task("Promote a date", run_name="Promote {day}", get_failure_message=_get_failure_message)
def promote_date(run: Run, day: date, subflow: Subflow) -> DateResult:
    """Run `subflow`, which evaluates the gate for the release of `day`, in a subprocess."""
    return _run_in_subprocess(run, day, subflow, run.compute.threads)


def _find_existing_release(run: Run) -> Manifest | None:
    release_ids = releases.list_release_ids(run.store)
    if not any(release_id.startswith(str(run.as_of)) for release_id in release_ids):
        return None  # Avoids loading the events.
    dataset = load_dataset.function(run, Accounting())
    cache.delete_results(run, dataset.references)
    run_inputs = resolve_run_inputs.function(run, dataset, [], [])
    return find_release_for_inputs(run, run_inputs.release_inputs.key)


def _run_in_subprocess(run: Run, day: date, subflow: Subflow, threads: int) -> DateResult:
    environment = get_current_settings().to_environment_variables(exclude_unset=True)
    environment["POLARS_MAX_THREADS"] = str(threads)
    # Unlike Prefect's process runner, loky does not run the caller's script again in the child.
    executor = ProcessPoolExecutor(
        1,
        timeout=_IDLE_TIMEOUT_SECONDS,
        env=environment,
        initializer=parent_watchdog.exit_with_parent,
        initargs=(os.getpid(),),
    )
    future = executor.submit(_call_subflow, serialize_context(), subflow, day, threads)
    deadline = time.monotonic() + 60 * run.config.compute.max_minutes + _GRACE_SECONDS
    try:
        while not future.done() and time.monotonic() < deadline:
            time.sleep(limits.POLL_SECONDS)  # Between short waits this thread can be interrupted.
        return future.result(0)
    except BrokenProcessPool, TimeoutError:
        return DateResult.from_failure(
            day, "Its process hung or was killed, perhaps for lack of memory."
        )
    finally:
        executor.shutdown(kill_workers=not future.done())


def _call_subflow(
    parent_context: dict[str, Any], subflow: Subflow, day: date, threads: int
) -> DateResult:
    """Call `subflow` in the child process, as a subflow of the parent's flow run."""
    with hydrated_context(parent_context):
        return subflow(day, threads)


def _finalize_subflow_runs(state: State) -> None:
    """Set `state` on each subflow run that has crashed or is not in a final state."""
    subflow_filter = FlowRunFilter(parent_flow_run_id={"any_": [flow_run.id]})
    with contextlib.suppress(httpx.HTTPError), get_client(sync_client=True) as client:
        subflow_runs = client.read_flow_runs(
            flow_run_filter=subflow_filter, sort=FlowRunSort.START_TIME_DESC
        )
        for subflow_run in subflow_runs:
            current_state = subflow_run.state
            if current_state and (current_state.is_crashed() or not current_state.is_final()):
                client.set_flow_run_state(subflow_run.id, state, force=True)
