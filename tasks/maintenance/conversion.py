"""Conversion of stored events to a changed config, when their source files no longer exist."""

import math
from dataclasses import dataclass
from typing import Self

import polars as pl

from nightrec.schemas import Config, columns
from nightrec.schemas.parsing import times
from nightrec.schemas.parsing.events import get_event_schema
from nightrec.tasks.event_store import event_rows
from nightrec.tasks.ingest.day_partitions import DayPartitions
from nightrec.tasks.ingest.row_filter import RowFilter

# A conversion is validated on evenly spaced sample days, and requires a minimum mean overlap.
_MAX_SAMPLE_DAYS = 8
_MIN_MEAN_OVERLAP = 0.3


@dataclass(frozen=True)
class EventConversion:
    """Converts events that were stored under an earlier config.

    Attributes:
        config: The new config.
        old_timezone: The time zone in which the source's naive times were interpreted. None if the
            stored instants are unchanged, as when the source's times have an offset.
    """

    config: Config
    old_timezone: str | None = None

    @classmethod
    def infer_from_events(
        cls,
        old_config: Config,
        config: Config,
        old_events: DayPartitions,
        new_events: DayPartitions,
    ) -> Self | None:
        """Infer the conversion from the source files that still exist.

        Args:
            old_config: The config under which the stored events were read.
            config: The new config.
            old_events: The events of the existing files under `old_config`.
            new_events: The events of the same files under `config`.

        Returns:
            The conversion of `old_events` with the highest mean overlap with `new_events`. None if
            the mean is below `_MIN_MEAN_OVERLAP`, or if only one config has a time column.
        """
        if bool(old_config.logs.time) != bool(config.logs.time):
            return None
        days = old_events.list_days()
        if not days or not new_events.list_days():
            return cls(config)
        stride = math.ceil(len(days) / _MAX_SAMPLE_DAYS)
        samples = [old_events.read_events(day) for day in days[::stride]]
        candidates = [cls(config), cls(config, old_timezone=old_config.logs.timezone)]
        overlap_sums = [
            sum(measure_overlap(candidate.convert_events(sample), new_events) for sample in samples)
            for candidate in candidates
        ]
        best_sum = max(overlap_sums)
        if best_sum < _MIN_MEAN_OVERLAP * len(samples):
            return None
        return candidates[overlap_sums.index(best_sum)]

    def convert_events(self, events: pl.DataFrame) -> pl.DataFrame:
        """Convert `events` or a correction to the new schema. Newly mapped columns are null."""
        if self.old_timezone:
            local_times = events[columns.TIME].dt.convert_time_zone(self.old_timezone)
            new_timezone = self.config.logs.timezone or self.config.timezone
            new_times = times.to_utc(local_times.dt.replace_time_zone(None), new_timezone)
            events = events.with_columns(new_times)
        schema = get_event_schema(self.config.logs)
        column_names = schema.names()
        if event_rows.REMOVED in events.columns:
            column_names.append(event_rows.REMOVED)
        return pl.concat([schema.to_frame(), events], how="diagonal").select(column_names)

    def apply_row_filter(self, events: pl.DataFrame) -> pl.DataFrame:
        """Filter `events` by `logs.where`, unless a column that it references is missing or null.

        An event for which `logs.where` cannot be evaluated is retained.
        """
        row_filter = RowFilter.from_config(self.config)
        if not row_filter:
            return events
        stored_names = {
            columns.normalize_column_name(source_name): column
            for column, source_name in self.config.logs.get_column_mapping().items()
            if column != columns.SESSION  # Only a digest of the source's value is stored.
        }
        filter_columns = {}
        for source_name in row_filter.names:
            column = stored_names.get(columns.normalize_column_name(source_name))
            if not column or not events[column].count():
                return events
            filter_columns[source_name] = column
        filter_input = events.select(**filter_columns)
        is_selected, is_unreadable = row_filter.apply(filter_input, events[columns.TIME], False)
        return events.filter(is_selected | is_unreadable)


def measure_overlap(events: pl.DataFrame, others: DayPartitions) -> float:
    """Return the overlap coefficient of `events` and the events of the same days in `others`.

    The coefficient is the intersection size divided by the size of the smaller set, from 0 to 1.
    """
    day_frames = map(others.try_read_events, events[columns.TIME].dt.date().unique())
    other_events = pl.concat([events.clear(), *(day for day in day_frames if day is not None)])
    unmatched_count = event_rows.subtract_events(
        events, other_events, event_rows.KEY_COLUMNS
    ).height
    return (events.height - unmatched_count) / max(min(events.height, other_events.height), 1)
