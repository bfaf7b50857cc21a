"""Helpers that inject faults and run the data checks on consecutive dates, without a store."""

from datetime import datetime, timedelta

import polars as pl

from nightrec.recmodels.data import EventLog, to_epoch_days
from nightrec.schemas import dates
from nightrec.schemas.checks import AlarmState
from nightrec.schemas.config import ChecksConfig
from nightrec.tasks.data_checks import daily_log
from nightrec.tasks.data_checks.feed import FeedChecker, record_failures

TIME = pl.col("time")
USER = pl.col("user")
ITEM = pl.col("item")
ONSET = datetime(2025, 12, 10)


def inject_fault(fault, start=0, day_count=100):
    """Return a function that applies `fault` to the events of `day_count` consecutive days.

    The first affected day is `start` days after `ONSET`.
    """
    first_time = ONSET + timedelta(start)
    is_affected = TIME.is_between(first_time, first_time + timedelta(day_count), "left")
    return lambda events: pl.concat(
        [events.filter(~is_affected), fault(events.filter(is_affected))]
    )


def simulate_nights(events, offsets, accepted_offsets=(), timezone="UTC"):
    """Run the data checks on `events` as of each of `offsets`, in days after `ONSET`.

    Failures at `accepted_offsets` are recorded as accepted. Days start at midnight in `timezone`.

    Returns:
        The names of the failed checks, keyed by offset. Offsets without failures are omitted.
    """
    frame = events.select(user_id=USER, item_id=ITEM, time=TIME.dt.replace_time_zone(timezone))
    checker = FeedChecker(daily_log.DailyLog(EventLog.from_frame(frame), timezone), ChecksConfig())
    alarms = AlarmState()
    failed_checks = {}
    for offset in offsets:
        as_of = ONSET.date() + timedelta(offset)
        findings = checker.check_events(
            as_of, to_epoch_days(dates.get_day_start(as_of, timezone)), alarms
        )
        failures = [finding for finding in findings if not finding.check.passed]
        record_failures(alarms, failures, accept=offset in accepted_offsets)
        if failures:
            failed_checks[offset] = [failure.check.name for failure in failures]
    return failed_checks
