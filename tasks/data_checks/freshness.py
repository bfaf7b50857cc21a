"""The check for consecutive days without an event, within or at the end of the log."""

import math
from datetime import date

import numpy as np

from nightrec.recmodels.data import from_epoch_days
from nightrec.schemas.checks import Acceptance, Check, CheckKind
from nightrec.schemas.hints import Hint, Option
from nightrec.tasks.data_checks.alarms import Finding
from nightrec.tasks.data_checks.daily_log import DailyLog
from nightrec.tasks.data_checks.reference import RECURRENCE_COUNT

# The expected gaps are estimated from this many days, or this many active days if that is longer.
HISTORY_DAYS = 90
HISTORY_ACTIVE_DAYS = 30
RECURRING_GAP_FACTOR = 1.25
# A gap in which fewer users are expected is not significant, since a small log has many by chance.
MIN_EXPECTED_USERS = 10


def check_freshness(
    daily: DailyLog,
    as_of: date,
    cutoff: float,
    first_checked_day: int,
    max_silence_days: float,
    acceptances: list[Acceptance],
) -> list[Finding]:
    """Return a failure per unaccepted gap in `daily` above the day limit, or one passed check.

    `_estimate_allowed_days` computes the limit, which is at least `max_silence_days`.

    Args:
        daily: The log, aggregated by day.
        as_of: The run's date.
        cutoff: The start of `as_of`, in days since 1970.
        first_checked_day: A gap that ended before this day is ignored.
        max_silence_days: The value of `checks.max_silence_days`.
        acceptances: The acceptances of this check.
    """
    end_day = daily.get_day(as_of)
    active_days = np.flatnonzero(daily.row_counts[:end_day])
    gap_starts = active_days + 1
    gap_ends = np.append(active_days[1:], end_day)
    last_event_time = float(daily.last_event_times[active_days[-1]])
    silence_days = cutoff - last_event_time
    allowed_days = _estimate_allowed_days(daily, active_days, max_silence_days)
    allowed_silence_days = math.floor(allowed_days) + 1
    numbers = {"silence_days": silence_days, "allowed_days": allowed_silence_days}
    detail = (
        f"The last event is from {from_epoch_days(last_event_time):%Y-%m-%d %H:%M} UTC, "
        f"{silence_days:.1f} days before the cutoff; up to {allowed_silence_days:.1f} are allowed."
    )
    if math.floor(allowed_days) > max_silence_days:
        detail += " That is more than usual, because such gaps are normal for this log."

    failures = []
    acceptance_note = ""
    is_candidate = (gap_ends - gap_starts > max_silence_days) & (gap_ends >= first_checked_day)
    for index in np.flatnonzero(is_candidate):
        since = daily.get_date(gap_starts[index])
        until = daily.get_date(gap_ends[index])
        day_count = (until - since).days
        # In a short log, the gaps that follow this one can show that it is normal.
        limit = max(_estimate_allowed_days(daily, active_days[: index + 1], 0), allowed_days)
        if day_count <= limit:
            continue
        if any(_covers_gap(acceptance, since, until) for acceptance in acceptances):
            acceptance_note = f" The gap from {since} was accepted."
            continue
        hint: Hint = ""
        if until == as_of:
            message = f"{detail} Check the export."
            hint = t"For a historical log, run with {Option('as_of', 'latest')}."
        else:
            message = f"The {day_count} days from {since} have no event. Deliver their files."
        message += (
            " If such gaps are normal, as for a weekly export, raise checks.max_silence_days, "
            f"which is {max_silence_days:g}."
        )
        check = Check.create(CheckKind.FRESHNESS, passed=False, detail=message, numbers=numbers)
        failures.append(Finding(check, since, until, hint))
    if failures:
        return failures
    detail += acceptance_note
    return [Finding(Check.create(CheckKind.FRESHNESS, passed=True, detail=detail, numbers=numbers))]


def _estimate_allowed_days(daily: DailyLog, active_days: np.ndarray, minimum: float) -> float:
    """Estimate the longest normal gap, in days, from `active_days`; at least `minimum`."""
    recent_count = np.count_nonzero(active_days >= active_days[-1] - HISTORY_DAYS)
    recent_days = active_days[-max(int(recent_count), HISTORY_ACTIVE_DAYS) :]
    gap_lengths = np.sort(np.diff(recent_days) - 1)
    recurring_gap = gap_lengths[: 1 - RECURRENCE_COUNT].max(initial=0)
    allowed_days = max(minimum, RECURRING_GAP_FACTOR * recurring_gap)
    if recurring_gap:
        day_count = recent_days[-1] - recent_days[0] + 1
        users_per_day = max(daily.user_counts[recent_days].sum(), len(recent_days)) / day_count
        allowed_days = max(allowed_days, MIN_EXPECTED_USERS / users_per_day)
    return float(allowed_days)


def _covers_gap(acceptance: Acceptance, since: date, until: date) -> bool:
    """Return whether the gap from `since` to `until` starts with or lies within `acceptance`."""
    # Version 0.2.0 dated a gap one day earlier if the last event was at midnight.
    has_same_start = 0 <= (since - acceptance.since).days <= 1
    return has_same_start or (acceptance.since <= since and until <= acceptance.until)
