"""A buffer of events, partitioned by UTC day, that spills to a temporary directory."""

from collections import defaultdict
from datetime import date
from pathlib import Path
from typing import Self

import polars as pl

from nightrec.schemas import columns, tables
from nightrec.tasks.store.temp_directories import TempDirectory

_MAX_UNPARTITIONED_ROWS = 1_000_000
_MAX_MEMORY_BYTES = 1 << 30  # Events past this size are spilled.
_STRING_VIEW_BYTES = 16  # Each string takes these, which polars omits from its size estimate.
_DAY = "day"


class DayPartitions:
    """A buffer of events keyed by UTC day. Events without a timestamp have the key None.

    Use the buffer as a context manager, which deletes the spilled files on exit.
    """

    def __init__(self) -> None:
        self._spill_directory = TempDirectory()
        self._spill_count = 0
        self._buffer: list[pl.DataFrame] = []
        self._buffered_row_count = 0
        self._partitioned_bytes = 0
        self._blocks_by_day: dict[date | None, list[pl.DataFrame | Path]] = defaultdict(list)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._spill_directory.cleanup()

    def add(self, events: pl.DataFrame) -> None:
        """Append `events`, which have the event store's columns, to the buffer."""
        self._buffer.append(events)
        self._buffered_row_count += events.height
        if self._buffered_row_count > _MAX_UNPARTITIONED_ROWS:
            self._partition_buffer()

    def list_days(self) -> list[date | None]:
        """List the days that have events, in ascending order and with None last."""
        self._partition_buffer()
        return sorted(self._blocks_by_day, key=str)

    def read_events(self, day: date | None) -> pl.DataFrame:
        """Return the events of a `day` from `list_days`, in the order they were added."""
        return pl.concat(
            block if isinstance(block, pl.DataFrame) else pl.read_ipc(block)
            for block in self._blocks_by_day[day]
        )

    def try_read_events(self, day: date | None) -> pl.DataFrame | None:
        """Return the events of `day`, or None if `day` has no events."""
        self._partition_buffer()
        return self.read_events(day) if day in self._blocks_by_day else None

    def _partition_buffer(self) -> None:
        if not self._buffered_row_count:
            return
        events = tables.EVENTS.validate(pl.concat(self._buffer))
        self._buffer = []
        self._buffered_row_count = 0
        string_count = events.height * events.dtypes.count(pl.String())
        self._partitioned_bytes += int(events.estimated_size()) + _STRING_VIEW_BYTES * string_count
        events = events.with_columns(pl.col(columns.TIME).dt.date().alias(_DAY))
        for (day,), block in events.partition_by(_DAY, include_key=False, as_dict=True).items():
            if self._partitioned_bytes > _MAX_MEMORY_BYTES:
                self._blocks_by_day[day].append(self._spill_block(block))
            else:
                self._blocks_by_day[day].append(block)

    def _spill_block(self, block: pl.DataFrame) -> Path:
        path = Path(self._spill_directory.name) / str(self._spill_count)
        block.write_ipc(path)
        self._spill_count += 1
        return path
