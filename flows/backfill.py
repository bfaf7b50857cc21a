"""The backfill flow: one release for each date, each built by a subflow in a separate process."""

from datetime import date, timedelta
from functools import partial

from prefect.client.schemas.objects import State

from nightrec.flows.connection import nightrec_flow
from nightrec.flows.lifecycle import (
    FormText,
    create_completed_state,
    create_run_namer,
    get_scheduled_day,
    run_flow_body,
)
from nightrec.flows.nightly import build_and_publish_release, get_final_state
from nightrec.schemas import dates
from nightrec.schemas.accounting import Accounting
from nightrec.schemas.errors import UnfinishedError
from nightrec.schemas.manifest import DateResult, Outcome, Promotion
from nightrec.tasks.backfill.dates import build_dates, list_dates, promote_date
from nightrec.tasks.export.tasks import propagate_live_release
from nightrec.tasks.ingest.tasks import ingest_new_data
from nightrec.tasks.report.artifacts import attach_backfill_results
from nightrec.tasks.runtime import Run

_DEFAULT_RANGE = timedelta(days=6)  # `last` minus `first`, for a range of seven dates.


@nightrec_flow("backfill", create_run_namer("backfill", "first", "last"))
def backfill(
    config: FormText,
    first: FormText = "",
    last: FormText = "",
    models: FormText = "",
    parallel: int = 1,
    promote: bool = False,
) -> State:
    """Build a release for each date, with only what preceded that date.

    Args:
        config: The path of the config file.
        first: The first date, such as 2026-01-01. Blank is six days before the last.
        last: The last date, included. Blank is the day this run is scheduled for.
        models: Comma-separated names, as in models.use. Blank uses the config's.
        parallel: How many dates to build at once. They share the threads.
        promote: Make the newest passed release live, unless a later one is.
    """

    def run_backfill(run: Run) -> State:
        last_day = dates.parse_day(last or get_scheduled_day(run.config))
        first_day = dates.parse_day(first or last_day - _DEFAULT_RANGE)
        days = list_dates(first_day, last_day)
        ingest_new_data(run)
        subflow = partial(_call_date_flow, config, models)
        results = build_dates(run, days, max(1, parallel), partial(subflow, "never"))
        message = _summarize_results(results)
        passed_indices = [index for index, result in enumerate(results) if not result.exit_code]
        if promote and passed_indices:
            # An existing release may have to be gated again, against the current live release.
            newest = results[passed_indices[-1]]
            promoted = promote_date(run, newest.as_of, partial(subflow, "gate"))
            if promoted.release != newest.release or promoted.exit_code:
                results[passed_indices[-1]] = promoted
            message += f" {promoted.message}"
        attach_backfill_results(results)
        if promote:
            propagate_live_release(run, message, results)
        if exit_codes := [result.exit_code for result in results if result.exit_code]:
            raise UnfinishedError(message, results, min(exit_codes), "Incomplete")
        return create_completed_state("Backfilled", message, results)

    return run_flow_body("backfill", config, run_backfill, models=models, trains=False)


@nightrec_flow("backfill-date", create_run_namer("backfill", "as_of"))
def backfill_date(
    config: FormText, as_of: FormText, models: FormText, threads: int, promote: Promotion
) -> State:
    """Build one date of a backfill, from events that are already stored."""

    def run_date(run: Run) -> State:
        return get_final_state(
            build_and_publish_release(run.with_date(as_of), Accounting(), promote)
        )

    return run_flow_body("backfill date", config, run_date, models=models, threads=threads)


def _call_date_flow(
    config_path: str, models: str, promote: Promotion, day: date, threads: int
) -> DateResult:
    state = backfill_date(config_path, str(day), models, threads, promote, return_state=True)
    result = state.result(raise_on_failure=False)
    outcome = result.result if isinstance(result, UnfinishedError) else result
    if not isinstance(outcome, Outcome):
        return DateResult.from_failure(day, result)
    date_result = DateResult.from_manifest(outcome.manifest, is_new=True)
    if promote == "never":
        return date_result
    return date_result.model_copy(update={"message": outcome.message})


def _summarize_results(results: list[DateResult]) -> str:
    """Return a message with the count of passed `results` and the cause of the first failure."""
    failures = [result for result in results if result.exit_code]
    summary = f"{len(results) - len(failures)} of {len(results)} dates have a passed release."
    if failures:
        summary += f" {failures[0].as_of} {failures[0].status}: {failures[0].message}"
    return summary
