"""The checks of a log's events, and the mapping from acceptances to the checks they cover."""

from collections.abc import Iterator
from datetime import date

import numpy as np

from nightrec.schemas.checks import Acceptance, AlarmState, Check, CheckKind
from nightrec.schemas.config import ChecksConfig
from nightrec.tasks.data_checks.alarms import REFERENCE_DAYS, Finding, Metric, evaluate_metric
from nightrec.tasks.data_checks.daily_log import DailyLog
from nightrec.tasks.data_checks.freshness import check_freshness
from nightrec.tasks.data_checks.id_statistics import IdColumn
from nightrec.tasks.data_checks.ids import IdMetrics
from nightrec.tasks.data_checks.volume import VolumeMetrics

MAX_CHECKED_DAYS = 365
# A gap that the feed has recovered from opens an alarm only while it is this recent.
GAP_LOOKBACK_DAYS = 7

_ID_CHANGE_KINDS: dict[IdColumn, set[CheckKind]] = {
    "user": {CheckKind.KNOWN_USERS, CheckKind.USER_IDS},
    "item": {CheckKind.KNOWN_ITEMS, CheckKind.ITEM_IDS},
}
_ITEM_CHANGE_KINDS = {*_ID_CHANGE_KINDS["item"], CheckKind.POPULAR_ITEMS}
# One change necessarily lowers other statistics, some of which need more days to show it. An
# acceptance of a cause therefore also accepts the level that the key had on the same days.
_CAUSES = {
    CheckKind.KNOWN_USERS: _ID_CHANGE_KINDS["user"],
    CheckKind.USER_IDS: _ID_CHANGE_KINDS["user"],
    CheckKind.KNOWN_ITEMS: _ID_CHANGE_KINDS["item"],
    CheckKind.ITEM_IDS: _ID_CHANGE_KINDS["item"],
    CheckKind.POPULAR_ITEMS: _ID_CHANGE_KINDS["item"],
    CheckKind.SESSIONS: {CheckKind.VOLUME},
    CheckKind.ITEM_PAIRS: {*_ITEM_CHANGE_KINDS, CheckKind.SESSIONS, CheckKind.VOLUME},
    CheckKind.REPEATS: {*_ITEM_CHANGE_KINDS, *_ID_CHANGE_KINDS["user"], CheckKind.SESSIONS},
}


class FeedChecker:
    """Runs the event checks, and caches the daily statistics for reuse across dates.

    Args:
        ends_mid_day: Whether the last day of the log is incomplete.
    """

    def __init__(self, daily: DailyLog, limits: ChecksConfig, ends_mid_day: bool = False) -> None:
        self._daily = daily
        self._limits = limits
        self._id_metrics = IdMetrics(daily, limits.max_drift)
        self._metrics = [
            *VolumeMetrics(daily, limits.min_volume, ends_mid_day).create_metrics(),
            *self._id_metrics.create_hit_rate_metrics(),
        ]

    def check_events(self, as_of: date, cutoff: float, alarms: AlarmState) -> Iterator[Finding]:
        """Check the events before `as_of`. `cutoff` is that date's start, in days since 1970."""
        daily = self._daily
        yield from check_freshness(
            daily,
            as_of,
            cutoff,
            get_checked_days(daily, as_of, alarms, GAP_LOOKBACK_DAYS).start,
            self._limits.max_silence_days,
            _select_acceptances(alarms, {CheckKind.FRESHNESS}),
        )
        checked_days = get_checked_days(daily, as_of, alarms)
        for metric in self._metrics:
            yield check_metric(metric, daily, checked_days, alarms)
        for column, kinds in _ID_CHANGE_KINDS.items():
            changes = [
                change
                for change in _select_acceptances(alarms, kinds)
                if daily.get_day(change.since) in range(checked_days.stop)
            ]
            last_change = max(changes, key=lambda change: change.since, default=None)
            history_start = daily.get_day(last_change.since) if last_change else 0
            metric = self._id_metrics.create_id_format_metric(column, history_start)
            yield check_metric(metric, daily, checked_days, alarms)
            if last_change and (as_of - last_change.until).days < REFERENCE_DAYS:
                detail = f"A change of {column} ids on {last_change.since} was accepted."
                kind = CheckKind.ACCEPTED_CHANGE
                yield Finding(Check.create(kind, f"{column}s", passed=True, detail=detail))


def get_checked_days(
    daily: DailyLog, as_of: date, alarms: AlarmState, day_count: int = REFERENCE_DAYS
) -> range:
    """Return the `day_count` days up to the last event, extended to the oldest open alarm."""
    end_day = int(np.flatnonzero(daily.row_counts[: daily.get_day(as_of)])[-1]) + 1
    first_day = end_day - day_count
    if alarms.open_since:
        first_day = min(first_day, daily.get_day(alarms.open_since))
    return range(max(first_day, end_day - MAX_CHECKED_DAYS, 0), end_day)


def check_metric(
    metric: Metric, daily: DailyLog, checked_days: range, alarms: AlarmState
) -> Finding:
    """Evaluate `metric` on `checked_days`, applying the acceptances in `alarms`."""
    kinds = {metric.kind, *_CAUSES.get(metric.kind, ())}
    acceptances = _select_acceptances(alarms, kinds, metric.subject)
    return evaluate_metric(metric, daily, checked_days, acceptances)


def record_failures(alarms: AlarmState, failures: list[Finding], accept: bool) -> None:
    """Record `failures` in `alarms`: as acceptances if `accept`, otherwise as an open alarm."""
    acceptances = [acceptance for failure in failures if (acceptance := failure.to_acceptance())]
    if accept:
        alarms.accepted += acceptances
        alarms.open_since = None
    else:
        alarms.open_since = min((acceptance.since for acceptance in acceptances), default=None)


def _select_acceptances(
    alarms: AlarmState, kinds: set[CheckKind], subject: str | None = None
) -> list[Acceptance]:
    return [
        acceptance
        for acceptance in alarms.accepted
        if acceptance.subject == subject and not kinds.isdisjoint(acceptance.checks)
    ]
