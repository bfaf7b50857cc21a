"""The task that runs the data checks, and updates the alarm state for the next run."""

import math
from collections import Counter
from collections.abc import Iterator
from datetime import UTC, date, datetime

import polars as pl

from nightrec.recmodels.data import EventLog, to_epoch_days
from nightrec.schemas import DataError
from nightrec.schemas.checks import AlarmState, Check, CheckKind
from nightrec.schemas.hints import Command, Option
from nightrec.tasks.data_checks import feed, tables
from nightrec.tasks.data_checks.alarms import Finding
from nightrec.tasks.data_checks.bad_rows import BadRowChecker
from nightrec.tasks.data_checks.daily_log import DailyLog
from nightrec.tasks.dataset.loading import Dataset
from nightrec.tasks.dataset.table_history import TableHistory
from nightrec.tasks.event_store import ledger
from nightrec.tasks.runtime import Run, pipeline_task, progress
from nightrec.tasks.store import pointer
from nightrec.tasks.store.documents import ALARMS


@pipeline_task("Check the data", needs="store")
def check_data(run: Run, data: Dataset, accept: bool = False) -> list[Check]:
    """Check the events, the deliveries and the attribute tables.

    Args:
        run: The current run.
        data: The run's events and tables.
        accept: Whether to record each failed check as accepted, instead of raising.

    Raises:
        DataError: If a check fails and `accept` is false.
    """
    log = data.events.load(run)
    file_ledger = ledger.load_ledger(run.store)
    history = TableHistory(run)
    stored_alarms = ALARMS.load(run.store)
    findings = list(_check_log(run, log, file_ledger, stored_alarms))
    reference_keys = {}
    for kind, snapshots in history.snapshots.items():
        current_key = history.current_keys[kind]
        last_valid_key = stored_alarms.last_valid_snapshots.get(kind)
        reference_keys[kind] = tables.select_reference_key(snapshots, current_key, last_valid_key)
        if run.config.checks.enabled:
            max_loss = run.config.checks.max_table_loss
            findings += tables.check_table(
                snapshots, current_key, reference_keys[kind], _get_recent_ids(log, kind), max_loss
            )
    failures = [finding for finding in findings if not finding.check.passed]
    can_continue = accept or not failures
    live = pointer.read_pointer(run.store)

    def update_alarms(alarms: AlarmState) -> None:
        open_since = alarms.open_since
        feed.record_failures(alarms, failures, accept)
        if (open_since or date.min) >= run.as_of or (live and live.as_of > run.as_of):
            alarms.open_since = open_since  # A backfill neither opens nor closes a current alarm.
        for kind, key in (history.current_keys if can_continue else reference_keys).items():
            alarms.last_valid_snapshots[kind] = max(key, alarms.last_valid_snapshots.get(kind, key))
        if can_continue:
            arrivals = [file.arrived for file in file_ledger.files.values()]
            alarms.last_valid_delivery_time = max(
                filter(None, [alarms.last_valid_delivery_time, *arrivals]), default=None
            )

    ALARMS.update(run.store, update_alarms)
    if not can_continue:
        raise _build_failure_error(run.as_of, failures)
    result_counts = Counter(finding.check.result for finding in findings)
    summary = ", ".join(f"{count} {result}" for result, count in result_counts.items())
    progress.report_finding(f"Data checks: {summary}.")
    return [finding.check for finding in findings]


def _get_recent_ids(log: EventLog, table_name: str) -> pl.Series:
    """Return the id in `table_name` of each event of the last 24 hours of `log`."""
    is_recent = log.time > log.time.max() - 1
    if table_name == "items":
        return log.item_ids.gather(log.item[is_recent])
    return log.user_ids.gather(log.user[is_recent])


def _check_log(
    run: Run, log: EventLog, file_ledger: ledger.Ledger, alarms: AlarmState
) -> Iterator[Finding]:
    bad_rows = BadRowChecker(run, file_ledger)
    if not log.has_timestamps:
        yield from bad_rows.check_deliveries(math.inf, alarms.last_valid_delivery_time)
        yield Finding(Check.create_skipped(CheckKind.FEED, "The log has no times."))
        return
    daily = DailyLog(log, run.config.timezone)
    checked_days = feed.get_checked_days(daily, run.as_of, alarms)
    yield from bad_rows.check_deliveries(
        daily.midnights[checked_days.start], alarms.last_valid_delivery_time
    )
    yield feed.check_metric(bad_rows.create_metric(daily), daily, checked_days, alarms)
    if not run.config.checks.enabled:
        yield Finding(Check.create_skipped(CheckKind.FEED, "checks.enabled is false."))
        return
    ends_mid_day = run.ends_mid_day or run.cutoff > datetime.now(UTC)
    checker = feed.FeedChecker(daily, run.config.checks, ends_mid_day)
    yield from checker.check_events(run.as_of, to_epoch_days(run.cutoff), alarms)


def _build_failure_error(as_of: date, failures: list[Finding]) -> DataError:
    details = " ".join(
        f'The check "{failure.check.name}" failed. {failure.check.detail}' for failure in failures
    )
    hint = (
        t"Fix the export, and if it has delivered wrong events, replace their days with "
        t"{Command('ingest', Option('replace'))}. If the data is correct, run once with "
        t"{Option('promote', 'force')}, which is stored."
    )
    for failure in failures:
        if failure.hint:
            hint = t"{failure.hint} {hint}"
    return DataError(f"The data as of {as_of} fails its checks. {details}", hint=hint)
