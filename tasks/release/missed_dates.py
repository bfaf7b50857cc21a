"""Finding scheduled dates for which no release was built."""

from collections.abc import Iterator
from datetime import date, datetime, timedelta
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError

from nightrec.schemas import Config, dates
from nightrec.schemas.hints import Command, Hint, Option
from nightrec.tasks.store import Store, releases


def iterate_scheduled_times(
    config: Config, start: datetime, reverse: bool = False
) -> Iterator[datetime]:
    """Iterate over the times of `schedule.nightly` after `start`, or before `start` if `reverse`.

    The times are in the config's time zone. An empty or invalid cron expression yields no times.
    """
    local_start = start.astimezone(ZoneInfo(config.timezone))
    try:
        return CronSim(config.schedule.nightly, local_start, reverse)
    except CronSimError:
        return iter(())


def find_missed_dates(config: Config, store: Store, day: date) -> list[date]:
    """Return the scheduled dates strictly between `day` and the newest earlier release."""
    release_dates = (
        date.fromisoformat(release_id[:10]) for release_id in releases.list_release_ids(store)
    )
    previous_date = max((built for built in release_dates if built < day), default=day)
    missed_dates = []
    scheduled_date = _find_next_scheduled_date(config, previous_date)
    while scheduled_date and scheduled_date < day:
        missed_dates.append(scheduled_date)
        scheduled_date = _find_next_scheduled_date(config, scheduled_date)
    return missed_dates


def describe_missed_dates(missed_dates: list[date]) -> Hint:
    """Format the non-empty, sorted `missed_dates` as a hint with the backfill command."""
    first = missed_dates[0]
    last = missed_dates[-1]
    description = str(first)
    if len(missed_dates) > 1:
        description = f"{len(missed_dates)} scheduled dates, from {first} to {last}"
    backfill = Command("backfill", Option("first", first), Option("last", last))
    return (
        t"No release was built for {description}. No event is lost. To build the missing "
        t"releases, run {backfill}."
    )


def _find_next_scheduled_date(config: Config, day: date) -> date | None:
    next_midnight = dates.get_day_start(day + timedelta(days=1), config.timezone)
    # Start a second early, since a time equal to the start is excluded.
    scheduled_times = iterate_scheduled_times(config, next_midnight - timedelta(seconds=1))
    next_time = next(scheduled_times, None)
    return next_time.date() if next_time else None
