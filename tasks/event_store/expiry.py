"""Deleting the events and snapshots that are older than `retention.events_days`."""

from datetime import UTC, date, datetime
from itertools import pairwise
from typing import NamedTuple

from nightrec.schemas import Config, ConfigError, dates, layout
from nightrec.schemas.hints import Command, Option
from nightrec.schemas.removals import Removals
from nightrec.tasks.event_store import ledger
from nightrec.tasks.event_store.events import EventStore
from nightrec.tasks.store import Store, pointer
from nightrec.tasks.store.documents import REMOVALS

CONFIRMATION_HINT = (
    t"If that is intended, run {Command('expire', Option('confirm'))}; if not, correct the setting."
)
# An expiry is expected to delete one day per elapsed day, up to 31 for a monthly schedule.
_MAX_EXPECTED_DAYS = 31
# The tolerated excess over the expected day count, if the expired event fraction is small.
_MAX_EXTRA_DAYS = 7
_MAX_EXPIRED_FRACTION = 0.1


class ExpiryPlan(NamedTuple):
    """The cutoff date of an expiry, and the counts of the days and events to delete.

    Attributes:
        as_of: The reference date from which the retention period is subtracted.
        first_kept_day: The oldest UTC day that is retained.
        day_count: The number of older days that have events.
        event_count: The number of events on the expired days.
        stored_event_count: The number of all stored events.
        needs_confirmation: Whether `day_count` exceeds the days since the last expiry (clamped to
            1 to `_MAX_EXPECTED_DAYS`) by more than `_MAX_EXTRA_DAYS`, or by any amount if the
            expired event fraction exceeds `_MAX_EXPIRED_FRACTION`.
    """

    as_of: date
    first_kept_day: date
    day_count: int
    event_count: int
    stored_event_count: int
    needs_confirmation: bool

    def format_summary(self) -> str:
        """Format the event counts, `day_count` and `first_kept_day` as a noun phrase."""
        return (
            f"{self.event_count:,} of {self.stored_event_count:,} events, on the "
            f"{self.day_count:,} days before {self.first_kept_day}"
        )


def plan_expiry(config: Config, store: Store, as_of: date | None = None) -> ExpiryPlan:
    """Compute the days and events that `retention.events_days` would delete. This is a dry run.

    Args:
        config: Specifies the retention period.
        store: Contains the events.
        as_of: The reference date. By default it is the date of the run whose expiry
            awaits confirmation, or else of the live release, or else of the newest event.

    Raises:
        ConfigError: If no retention is set, or no reference date can be determined.
    """
    event_store = EventStore.open(store)
    record = REMOVALS.load(store)
    as_of = as_of or _find_default_reference_date(event_store, record)
    first_kept_day = config.retention.get_first_retained_day(as_of)
    if not as_of or not first_kept_day:
        raise ConfigError(
            "Nothing can expire: retention.events_days is unset, or "
            f"{store.get_location()} is empty."
        )

    row_counts = {day: event_store.get_row_count(day) for day in event_store.list_days() if day}
    expired_counts = [count for day, count in row_counts.items() if day < first_kept_day and count]
    elapsed_days = (as_of - (record.retained_as_of or as_of)).days
    extra_days = len(expired_counts) - min(max(elapsed_days, 1), _MAX_EXPECTED_DAYS)
    is_large_fraction = sum(expired_counts) > _MAX_EXPIRED_FRACTION * sum(row_counts.values())
    allowed_extra_days = 0 if is_large_fraction else _MAX_EXTRA_DAYS
    return ExpiryPlan(
        as_of=as_of,
        first_kept_day=first_kept_day,
        day_count=len(expired_counts),
        event_count=sum(expired_counts),
        stored_event_count=sum(row_counts.values()),
        needs_confirmation=extra_days > allowed_extra_days,
    )


def defer_expiry(store: Store, plan: ExpiryPlan) -> None:
    """Record in `store` that `plan` awaits confirmation, which `nightrec status` reports."""

    def set_unconfirmed_date(record: Removals) -> None:
        record.unconfirmed_as_of = max(record.unconfirmed_as_of or plan.as_of, plan.as_of)

    REMOVALS.update(store, set_unconfirmed_date)


def apply_expiry(store: Store, plan: ExpiryPlan) -> None:
    """Delete the events, corrections, archives and superseded snapshots that `plan` expires."""

    def is_expired(key: str) -> bool:
        day = layout.parse_events_day(key) if layout.is_events_key(key) else None
        return day is not None and day < plan.first_kept_day

    correction_keys = filter(is_expired, store.list_keys(layout.CORRECTIONS))
    corrected_days = set(filter(None, map(layout.parse_events_day, correction_keys)))

    def update_expiry_record(record: Removals) -> None:
        record.retained_as_of = max(record.retained_as_of or plan.as_of, plan.as_of)
        record.expired_before = max(record.expired_before or date.min, plan.first_kept_day)
        record.expired_corrections = sorted({*record.expired_corrections, *corrected_days})
        record.unconfirmed_as_of = None

    def remove_from_inventory(current: ledger.Ledger) -> None:
        for key in list(filter(is_expired, current.inventory)):
            del current.inventory[key]

    REMOVALS.update(store, update_expiry_record)
    # The inventory is updated first, so that it never lists deleted files after a kill.
    ledger.update_ledger(store, remove_from_inventory)
    for area in (layout.EVENTS, layout.CORRECTIONS, layout.ARCHIVE, layout.PENDING):
        store.delete(list(filter(is_expired, store.list_keys(area))))
    _delete_superseded_snapshots(store, plan.first_kept_day)


def reopen_expired_sources(config: Config, store: Store) -> None:
    """Mark the sources in `store` as unread if `config.retention` includes expired days."""
    record = REMOVALS.load(store)
    if not record.retained_as_of:
        return
    first_kept_day = config.retention.get_first_retained_day(record.retained_as_of) or date.min
    expired_before = record.expired_before or _find_oldest_day(store)
    if first_kept_day < expired_before:
        ledger.update_ledger(store, _mark_sources_unread)
    boundary = min(first_kept_day, expired_before)

    def set_expiry_cutoff(current: Removals) -> None:
        current.expired_before = boundary

    if record.expired_before != boundary:
        REMOVALS.update(store, set_expiry_cutoff)


def _mark_sources_unread(current: ledger.Ledger) -> None:
    """Remove each source's digest from `current`, which forces a full re-read of the source."""
    for source in current.files.values():
        current.quarantined.pop(source.digest, None)


def _find_oldest_day(store: Store) -> date:
    """Return the oldest day in `store`, as the expiry cutoff that version 0.2.0 did not record."""
    return min(filter(None, EventStore.open(store).list_days()), default=date.max)


def _find_default_reference_date(event_store: EventStore, record: Removals) -> date | None:
    if record.unconfirmed_as_of:
        return record.unconfirmed_as_of
    if live := pointer.read_pointer(event_store.store):
        return live.as_of
    newest_event = event_store.find_last_regular_event_time(datetime.now(UTC))
    return newest_event.date() if newest_event else None


def _delete_superseded_snapshots(store: Store, first_kept_day: date) -> None:
    """Delete the snapshots in `store` that were superseded before `first_kept_day`."""
    boundary = dates.get_day_start(first_kept_day, "UTC")
    for table_name in ("items", "users"):
        pairs = pairwise(store.list_keys(layout.get_snapshot_prefix(table_name)))
        boundary_key = layout.get_snapshot_key(table_name, boundary)
        store.delete([key for key, next_key in pairs if next_key < boundary_key])
