"""Replacement of a period's events by the events in corrected source files.

The removed events are recorded in a correction for each day, so that no later ingest restores them.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date, timedelta

import polars as pl

from nightrec.schemas import Accounting, Config, ConfigError, DataError, columns, layout
from nightrec.schemas.dates import get_day_start
from nightrec.schemas.hints import Option
from nightrec.tasks.event_store import EventStore, event_rows, revisions
from nightrec.tasks.event_store.ledger import Ledger
from nightrec.tasks.event_store.removals import Exclusions
from nightrec.tasks.ingest import logs, quarantine
from nightrec.tasks.ingest.staging import Staging
from nightrec.tasks.store import Store


def replace_period(
    config: Config, store: Store, first: date, last: date, path: str | None = None
) -> Accounting:
    """Replace the events from `first` to `last` by the events at `path`, in one revision.

    The replaced files are archived.

    Args:
        config: Specifies the log's settings, and the time zone of the period.
        store: The store to change.
        first: The period's first day.
        last: The period's last day, inclusive.
        path: The location of the corrected files. Defaults to the log's location.

    Returns:
        The row counts of the corrected files. Rows outside the period count as filtered.

    Raises:
        ConfigError: If the log has no time column, or `last` is before `first`.
        DataError: If the files have no event in the period, or their invalid row fraction exceeds
            `config.logs.max_bad_share`.
    """
    if not config.logs.time:
        raise ConfigError("Cannot replace a period, because logs.time is not set.")
    if last < first:
        raise ConfigError(f"The period's first day, {first}, is later than its last day, {last}.")
    start = get_day_start(first, config.timezone)
    end = get_day_start(last + timedelta(1), config.timezone)
    is_in_period = pl.col(columns.TIME).is_between(start, end, closed="left")

    exclusions = Exclusions.from_store(config, store)
    with Staging(config, exclusions, logs.find_logs(config, Ledger(), path)) as staging:
        staging.raise_failures()
        logs.require_distinct_event_ids(staging)
        new_days = [day for day in staging.list_days() if day and start.date() <= day <= end.date()]
        valid_count = sum(staging.read_events(day).filter(is_in_period).height for day in new_days)
        if not valid_count:
            raise DataError(
                f"The files have no event from {first} to {last}, so nothing was replaced.",
                hint=t"Name the corrected files with {Option('source')}.",
            )
        quarantine.save_quarantine(store, staging.files)
        quarantine.require_bad_fraction_within_limit(
            store, staging.build_accounting(0), config.logs.max_bad_share
        )
        logs.ingest_logs(config, store)  # So that the period's unread rows are replaced too.

        event_store = EventStore.open(store)
        old_days = [day for day in event_store.list_days(end) if day and day >= start.date()]
        no_events = staging.read_events(new_days[0]).clear()
        replacement = _Replacement(event_store, staging, is_in_period, no_events)
        files = replacement.generate_files(sorted({*old_days, *new_days}))
        old_ledger = event_store.ledger
        new_ledger = old_ledger.model_copy(
            update={"replaced": [*old_ledger.replaced, (start, end)]}
        )
        event_store = EventStore(
            store, revisions.commit_revision(store, old_ledger, new_ledger, files)
        )
        kept_count = replacement.kept_count + logs.deduplicate_event_ids(event_store, staging)
        event_store.save_inventory()
        accounting = staging.build_accounting(kept_count)

    # The staging counts every valid row that was not kept as a duplicate, even outside the period.
    duplicate_count = valid_count - kept_count
    accounting.filtered += accounting.duplicate - duplicate_count
    accounting.duplicate = duplicate_count
    return accounting


@dataclass
class _Replacement:
    """Generates the event and correction files that replace a period.

    Attributes:
        event_store: The events before the replacement.
        staging: The corrected source files.
        is_in_period: Selects the period's events. It can cover part of a UTC day.
        no_events: An empty frame with the events' schema.
        kept_count: The number of events that `generate_files` has taken from `staging`.
    """

    event_store: EventStore
    staging: Staging
    is_in_period: pl.Expr
    no_events: pl.DataFrame
    kept_count: int = 0

    def generate_files(self, days: list[date]) -> Iterator[revisions.RevisedFile]:
        """Yield the event file and the correction of each of the UTC `days`."""
        for day in days:
            events_key = layout.get_events_key(day)
            old_events = event_rows.union_events(
                self.no_events, self.event_store.read_file(events_key)
            )
            new_events = event_rows.union_events(self.no_events, self.staging.try_read_events(day))
            new_events = new_events.filter(self.is_in_period)
            self.kept_count += new_events.height
            yield events_key, pl.concat([old_events.filter(~self.is_in_period), new_events])
            correction = self._build_correction(
                day, old_events.filter(self.is_in_period), new_events
            )
            yield layout.get_corrections_key(day), correction

    def _build_correction(
        self, day: date, removed: pl.DataFrame, added: pl.DataFrame
    ) -> pl.DataFrame:
        """Build the correction of `day` from `removed`, `added` and any earlier correction."""
        earlier_correction = self.event_store.read_correction(day)
        if earlier_correction is not None:
            earlier_removed, earlier_added = event_rows.split_correction(earlier_correction)
            removed = event_rows.union_events(earlier_removed, removed)
            added = event_rows.union_events(earlier_added.filter(~self.is_in_period), added)
        return event_rows.build_correction(removed, added)
