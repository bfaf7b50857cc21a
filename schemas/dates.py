"""Parsing of a run's `as_of` date, and conversion between local dates and instants."""

from datetime import UTC, date, datetime, time
from zoneinfo import ZoneInfo

from nightrec.schemas.errors import ConfigError

LATEST = "latest"  # The `as_of` value that means the day after the newest event.
# The years in which a date or an event's time is plausible, both inclusive.
MIN_YEAR = 1990
MAX_YEAR = 2099


def get_day_start(day: date, timezone: str) -> datetime:
    """Return the UTC instant at which `day` starts in `timezone`."""
    return datetime.combine(day, time(), ZoneInfo(timezone)).astimezone(UTC)


def to_local_date(instant: datetime, timezone: str) -> date:
    """Return the calendar date of `instant` in `timezone`."""
    return instant.astimezone(ZoneInfo(timezone)).date()


def parse_day(text: str | date) -> date:
    """Parse an ISO 8601 date.

    Raises:
        ConfigError: If `text` is not a date from `MIN_YEAR` to `MAX_YEAR`.
    """
    try:
        day = date.fromisoformat(str(text).strip())
    except ValueError:
        day = None
    if day is None or not MIN_YEAR <= day.year <= MAX_YEAR:
        raise ConfigError(
            f"{text!r} is not a date from {MIN_YEAR} to {MAX_YEAR}.",
            hint="Write it like 2026-01-31.",
        )
    return day


def parse_instant(text: str, timezone: str) -> datetime:
    """Parse an ISO 8601 time, which is in `timezone` unless it has an offset.

    A date means its start. A local time that occurs twice means its first occurrence.

    Raises:
        ConfigError: If `text` is not a date or time from `MIN_YEAR` to `MAX_YEAR`.
    """
    try:
        instant = datetime.fromisoformat(text.strip())
    except ValueError:
        instant = None
    if instant is None or not MIN_YEAR <= instant.year <= MAX_YEAR:
        raise ConfigError(
            f"{text!r} is not a date or a time from {MIN_YEAR} to {MAX_YEAR}.",
            hint="Write it like 2026-01-31, 2026-01-31T14:30 or 2026-01-31T14:30+01:00.",
        )
    return instant if instant.tzinfo else instant.replace(tzinfo=ZoneInfo(timezone))
