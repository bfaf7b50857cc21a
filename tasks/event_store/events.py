"""The stored events: one Parquet file per UTC day, verified on every read.

Adding events is a set union under a conditional write. It is idempotent and commutative, so an
ingest can be repeated, reordered or killed without losing or duplicating an event. A change that
must be atomic across days goes through `revisions`.
"""

from collections.abc import Callable
from datetime import date, datetime, timedelta
from typing import Self

import numpy as np
import polars as pl

from nightrec.recmodels.kernels.compute import Compute
from nightrec.schemas import columns, dates, layout
from nightrec.schemas.checksums import compute_sha256
from nightrec.schemas.errors import CorruptDataError
from nightrec.tasks.event_store import event_rows, format_1, revisions
from nightrec.tasks.event_store.footer_checksum import (
    FileVersion,
    Footer,
    read_footer,
    write_with_footer,
)
from nightrec.tasks.event_store.ledger import InventoryEntry, Ledger, load_ledger, update_ledger
from nightrec.tasks.store import Store
from nightrec.tasks.store.parquet import from_parquet

# Rows with the same event id are deduplicated if they are at most this far apart.
DEDUPLICATION_WINDOW_DAYS = 14
_DAY_INDEX = "day_index"

# The newest events are outliers if they are few and follow a long gap, as after a clock error.
_MIN_DAYS_FOR_OUTLIER_DETECTION = 3
# A gap is long if it exceeds both a week and a multiple of a high quantile of all gaps.
_MIN_LONG_GAP_DAYS = 7
_LONG_GAP_FACTOR = 3
_LONG_GAP_QUANTILE = 0.9
# The maximum outlier count is max(median daily count / 10, min(3, total count / 50)).
_MEDIAN_DAY_DIVISOR = 10
_SMALL_EVENT_COUNT = 3
_TOTAL_EVENTS_DIVISOR = 50


class EventStore:
    """Reads and writes the event files of a store. Construct it with `EventStore.open`.

    A `day` is a UTC date, or None for the events of a log without times. Every method that reads a
    file raises `CorruptDataError` if it is corrupt, and `StoreError` if another command has
    committed a revision since the ledger was loaded.

    Attributes:
        store: The underlying store.
        ledger: The ledger as it was last loaded or saved.
    """

    def __init__(self, store: Store, ledger: Ledger) -> None:
        self.store = store
        self.ledger = ledger
        self._updated_entries: dict[str, InventoryEntry] = {}

    @classmethod
    def open(cls, store: Store) -> Self:
        """Load the ledger, upgrade it to the current format, and finish any interrupted revision.

        Raises:
            CorruptDataError: If the ledger is invalid, or is missing although there are events.
        """
        # Listed before the ledger is read, since a first ingest writes them in the opposite order.
        has_events = bool(store.list_keys(layout.EVENTS))
        ledger = load_ledger(store)
        if has_events and not ledger.column_mapping and not ledger.rebuilding:
            raise CorruptDataError(f"The store has events, but {layout.LEDGER} is missing")
        ledger = format_1.upgrade_ledger(store, ledger)
        return cls(store, revisions.finish_revision(store, ledger))

    def list_keys(self, prefix: str = layout.EVENTS) -> list[str]:
        """Return the sorted event file keys under `prefix`, from the store and the inventory."""
        expected_keys = [key for key in self.ledger.inventory if key.startswith(prefix)]
        return sorted(filter(layout.is_events_key, {*self.store.list_keys(prefix), *expected_keys}))

    def list_days(
        self, before: datetime | None = None, since: datetime | None = None
    ) -> list[date | None]:
        """Return the sorted stored days that overlap the UTC interval [`since`, `before`)."""
        first_day = since.date() if since else date.min
        last_day = (before - timedelta(microseconds=1)).date() if before else date.max
        days = map(layout.parse_events_day, self.list_keys())
        return [day for day in days if not day or first_day <= day <= last_day]

    def read_file(self, key: str, column_names: list[str] | None = None) -> pl.DataFrame | None:
        """Verify and decode the event or correction file `key`, or return None if unwritten."""
        data = self.store.read(key)
        self._verify_file(key, data)
        return None if data is None else from_parquet(key, data, column_names)

    def read_day(self, day: date | None, column_names: list[str] | None = None) -> pl.DataFrame:
        """Return `column_names` (default: all) of the events of `day`, a result of `list_days`."""
        events = self.read_file(layout.get_events_key(day), column_names)
        assert events is not None
        return events

    def read_correction(self, day: date | None) -> pl.DataFrame | None:
        """Return the correction of `day`, or None if it has none."""
        key = layout.get_corrections_key(day)
        return self.read_file(key) if key in self.ledger.inventory else None

    def add_events(self, day: date | None, events: pl.DataFrame) -> int:
        """Add `events` to `day`, except duplicates and removed events. Return the added count."""
        new_events = event_rows.apply_correction(events, self.read_correction(day))
        return self._rewrite_file(
            layout.get_events_key(day), lambda stored: event_rows.union_events(stored, new_events)
        )

    def filter_file(self, key: str, transform: Callable[[pl.DataFrame], pl.DataFrame]) -> None:
        """Atomically replace the rows of the existing file `key` by the result of `transform`."""
        self._rewrite_file(key, lambda stored: transform(pl.DataFrame(stored)))

    def remove_events(self, day: date | None, events: pl.DataFrame) -> int:
        """Remove `events` from `day`, and return the change in its row count, which is <= 0."""

        def subtract_from_stored_events(stored: pl.DataFrame | None) -> pl.DataFrame:
            return events.clear() if stored is None else event_rows.subtract_events(stored, events)

        return self._rewrite_file(layout.get_events_key(day), subtract_from_stored_events)

    def deduplicate_across_days(self, event_ids: pl.Series, new_days: list[date | None]) -> int:
        """Deduplicate `event_ids` across days, retaining the earliest row of each event.

        Such duplicates result from client retries, for example.

        Args:
            event_ids: The event ids that were just added.
            new_days: The days that received `event_ids`. The days within
                `DEDUPLICATION_WINDOW_DAYS` of `new_days` are searched.

        Returns:
            The change in the number of stored events, which is <= 0.
        """
        offsets = range(-DEDUPLICATION_WINDOW_DAYS, DEDUPLICATION_WINDOW_DAYS + 1)
        nearby_days = {day + timedelta(offset) for day in new_days if day for offset in offsets}
        days = [day for day in self.list_days() if not day or day in nearby_days]
        if not days:
            return 0

        def read_events_with_day_index(
            index: int, column_names: list[str] | None = None
        ) -> pl.DataFrame:
            day_index = pl.lit(index, pl.Int32).alias(_DAY_INDEX)
            return self.read_day(days[index], column_names).with_columns(day_index)

        event_id = pl.col(columns.EVENT_ID)
        repeated_ids = (
            pl.concat(
                read_events_with_day_index(index, [columns.EVENT_ID]) for index in range(len(days))
            )
            .filter(event_id.is_in(event_ids.drop_nulls().implode()))
            .filter(event_id.is_duplicated())
        )
        if repeated_ids.is_empty():
            return 0
        candidates = pl.concat(
            read_events_with_day_index(index).join(day_ids, columns.EVENT_ID, "semi")
            for (index,), day_ids in repeated_ids.group_by(_DAY_INDEX, maintain_order=True)
        )
        duplicates = candidates.filter(~pl.struct(event_rows.IDENTITY_COLUMNS).is_first_distinct())
        row_count_change = 0
        for (index,), day_duplicates in duplicates.group_by(_DAY_INDEX):
            row_count_change += self.remove_events(days[index], day_duplicates.drop(_DAY_INDEX))
        return row_count_change

    def save_inventory(self, edit: Callable[[Ledger], None] | None = None) -> None:
        """Record this object's writes in the ledger's inventory, and apply `edit` atomically.

        Raises:
            StoreError: If another command has committed a revision since the ledger was loaded.
        """

        def merge_entries(ledger: Ledger) -> None:
            if ledger.generation != self.ledger.generation:
                raise revisions.create_conflict_error()
            for key, entry in self._updated_entries.items():
                if entry.version >= ledger.inventory.get(key, entry).version:
                    ledger.inventory[key] = entry
            if edit:
                edit(ledger)

        self.ledger = update_ledger(self.store, merge_entries)

    def find_last_event_time(self, before: datetime) -> datetime | None:
        """Return the maximum event time earlier than the UTC instant `before`, or None."""
        for day in reversed(self.list_days(before)):
            times = self.read_file(layout.get_events_key(day), [columns.TIME])
            if times is None:
                continue
            last_time = times.filter(pl.col(columns.TIME) < before)[columns.TIME].max()
            if isinstance(last_time, datetime):
                return last_time
        return None

    def find_last_regular_event_time(self, before: datetime) -> datetime | None:
        """Return the maximum event time before the UTC instant `before`, excluding outliers."""
        days = [day for day in self.list_days(before) if day and self.get_row_count(day)]
        first_outlier_day = _find_first_outlier_day(days, [self.get_row_count(day) for day in days])
        if first_outlier_day:
            before = dates.get_day_start(first_outlier_day, "UTC")
        return self.find_last_event_time(before)

    def get_row_count(self, day: date | None) -> int:
        """Return the number of events of `day` according to the inventory."""
        return self.ledger.get_inventory_entry(layout.get_events_key(day)).rows

    def estimate_event_count(self, before: datetime) -> int:
        """Estimate the event count before the UTC instant `before` from the inventory."""
        return sum(map(self.get_row_count, self.list_days(before)))

    def load_days(
        self,
        before: datetime,
        transform: Callable[[pl.DataFrame], pl.DataFrame],
        compute: Compute,
        since: datetime | None = None,
    ) -> list[pl.DataFrame]:
        """Read the days before `before` in parallel, and apply `transform` to each.

        The raw events of all days are never in memory at the same time.

        Args:
            before: The exclusive upper bound on event times, in UTC.
            transform: Reduces one day's events to the data that the caller retains.
            compute: Provides the threads.
            since: An instant on the first day to read. That whole day is included.

        Returns:
            The non-empty results of `transform`, oldest day first.
        """

        def load_day(day: date | None) -> pl.DataFrame:
            events = self.read_day(day)
            if day == before.date():
                events = events.filter(pl.col(columns.TIME) < before)
            return transform(events)

        frames = compute.map(load_day, self.list_days(before, since))
        return [frame for frame in frames if frame.height]

    def _rewrite_file(
        self, key: str, transform: Callable[[pl.DataFrame | None], pl.DataFrame]
    ) -> int:
        """Apply `transform` to the rows of `key` atomically. Return the change in row count."""
        row_count_change = 0

        def transform_bytes(data: bytes | None) -> bytes | None:
            nonlocal row_count_change
            entry = self._verify_file(key, data)
            old_rows = None if data is None else from_parquet(key, data)
            new_rows = transform(old_rows)
            row_count_change = new_rows.height - (0 if old_rows is None else old_rows.height)
            if old_rows is not None and new_rows.equals(old_rows):
                self._updated_entries[key] = entry.model_copy(update={"rows": old_rows.height})
                return None
            version = FileVersion(self.ledger.generation, entry.version.writes + 1)
            self._updated_entries[key] = InventoryEntry(rows=new_rows.height, version=version)
            return write_with_footer(new_rows, Footer(version, self.ledger.get_file_identity(key)))

        self.store.update(key, transform_bytes)
        return row_count_change

    def _verify_file(self, key: str, data: bytes | None) -> InventoryEntry:
        """Verify `data`, the content of `key`, and return its up-to-date inventory entry."""
        entry = self.ledger.get_inventory_entry(key)
        if data is None:
            if key in self.ledger.inventory:
                raise CorruptDataError(f"{key} is missing from the store")
            return entry
        footer = read_footer(data)
        if footer:
            if footer.version.generation > self.ledger.generation:
                raise revisions.create_conflict_error()
            has_expected_identity = footer.file_identity == self.ledger.get_file_identity(key)
            if has_expected_identity and footer.version >= entry.version:
                return InventoryEntry(rows=entry.rows, version=footer.version)
        if compute_sha256([data]) == entry.checksum:  # An unmodified file of format 1.
            return entry
        if footer:
            raise CorruptDataError(
                f"{key} in the store is not the file that was last written there"
            )
        raise CorruptDataError(f"{key} in the store is damaged")


def _find_first_outlier_day(days: list[date], row_counts: list[int]) -> date | None:
    """Return the first of `days` that begins a run of trailing outliers, or None.

    The preceding gap must exceed both `_MIN_LONG_GAP_DAYS` and `_LONG_GAP_FACTOR` times the
    `_LONG_GAP_QUANTILE` of all gaps. The sum of `row_counts` from that day onward must not exceed
    max(median / 10, min(3, total / 50)) of `row_counts`.
    """
    if len(days) < _MIN_DAYS_FOR_OUTLIER_DETECTION:
        return None
    gaps = np.diff([day.toordinal() for day in days])
    baseline_gap = np.quantile(gaps, _LONG_GAP_QUANTILE, method="lower")
    is_long_gap = gaps > max(_MIN_LONG_GAP_DAYS, _LONG_GAP_FACTOR * baseline_gap)

    total_count = sum(row_counts)
    max_outlier_count = max(
        float(np.median(row_counts)) / _MEDIAN_DAY_DIVISOR,
        min(_SMALL_EVENT_COUNT, total_count / _TOTAL_EVENTS_DIVISOR),
    )
    counts_after_gap = total_count - np.cumsum(row_counts)[:-1]
    gap_indices = np.flatnonzero(is_long_gap & (counts_after_gap <= max_outlier_count))
    return days[int(gap_indices[0]) + 1] if len(gap_indices) else None
