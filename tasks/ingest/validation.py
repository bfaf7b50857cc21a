"""Classification of a log file's rows as events, anonymous, filtered or quarantined."""

import contextlib
import itertools
import threading
from collections.abc import Generator
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import polars as pl

from nightrec.schemas import Config, DataError, columns
from nightrec.schemas.config import LogsConfig
from nightrec.schemas.hints import ConfigKey
from nightrec.schemas.parsing import date_order, times, values
from nightrec.schemas.parsing.date_order import DateOrder, DateParts
from nightrec.schemas.parsing.events import convert_events, find_ignorable_itemless_rows
from nightrec.tasks.ingest.row_filter import RowFilter
from nightrec.tasks.readers.chunks import ROW, Chunk, OmittedFields, PendingChunk
from nightrec.tasks.readers.containers import SkipCallback
from nightrec.tasks.readers.reader import read_chunks, translate_read_errors
from nightrec.tasks.readers.sources import Source

# Enough for daily files, since any two weeks include a day of the month after the 12th.
_SIBLING_FILE_COUNT = 40
_UNREADABLE_FILTER_REASON = "logs.where needs an unambiguous number"
_NEAREST_TIME = "nearest_time"


class DateOrderResolver:
    """Infers the order of day, month and year in each file's numeric dates. It is thread-safe.

    Args:
        logs: Specifies the time column.
        sources: All of the log's sources, sorted by name. If a file's dates are ambiguous, the
            dates of neighboring files are also used.
    """

    def __init__(self, logs: LogsConfig, sources: list[Source]) -> None:
        self._logs = logs
        self._sources = sources
        self._get_sibling_dates = cache(self._read_first_chunk_dates)
        self._get_order = cache(self._infer_order)
        self._lock = threading.Lock()

    def resolve(self, source: Source, path: Path) -> DateOrder:
        """Return the date order of `source`, whose local copy is `path`.

        Raises:
            DataError: If the dates are valid in more than one order.
        """
        with self._lock:
            order = self._get_order(source, path)
        if not order:
            raise DataError(
                f"In {source.name} and the files beside it, dates like 03/04/26 are ambiguous: "
                "the day, the month or the year could be first.",
                hint=t'Set {ConfigKey("logs.time_format")}, such as "%d/%m/%Y", "%m/%d/%Y" or '
                t'"%y/%m/%d".',
            )
        return order

    def _infer_order(self, source: Source, path: Path) -> DateOrder | None:
        dates = self._read_dates(source, path)
        if order := date_order.choose_parsing_order(dates):
            return order
        start = max(self._sources.index(source) - _SIBLING_FILE_COUNT // 2, 0)
        for sibling in self._sources[start : start + _SIBLING_FILE_COUNT]:
            if sibling != source:
                dates |= self._get_sibling_dates(sibling)
        return date_order.choose_parsing_order(dates)

    def _read_first_chunk_dates(self, source: Source) -> set[DateParts]:
        with contextlib.suppress(DataError), source.open_local_copy() as path:
            return self._read_dates(source, path, max_chunks=1)
        return set()

    def _read_dates(
        self, source: Source, path: Path, max_chunks: int | None = None
    ) -> set[DateParts]:
        logs = self._logs
        dates: set[DateParts] = set()
        chunks = read_chunks(source, path, logs, logs.get_source_columns(), key=logs.item)
        with contextlib.closing(chunks):
            for pending_chunk in itertools.islice(chunks, max_chunks):
                time_text = values.to_text(pending_chunk().rows[logs.time or ""])
                dates |= date_order.extract_numeric_dates(time_text)
        return dates


class ValidatedChunk(NamedTuple):
    """The rows of a chunk, classified as events, quarantined, anonymous or filtered.

    Attributes:
        events: The valid events, in the event store's columns.
        quarantined: The number within the chunk, the reason and the time of each bad row.
        anonymous_count: The number of rows without a user.
        filtered_count: The number of rows that the config excludes, and empty lists.
        skipped_count: The number of non-data lines, such as headers and totals.
        length: The number of file rows that the chunk spans.
        ends_in_event: Whether the chunk's last row is a valid event.
        omitted_fields: The JSON fields that the chunk lacks.
    """

    events: pl.DataFrame
    quarantined: pl.DataFrame
    anonymous_count: int
    filtered_count: int
    skipped_count: int
    length: int
    ends_in_event: bool
    omitted_fields: OmittedFields


def get_columns_to_read(logs: LogsConfig, row_filter: RowFilter | None) -> list[str]:
    """Return the columns that `logs` maps, followed by the columns that `row_filter` reads."""
    return [*logs.get_source_columns(), *(row_filter.names if row_filter else ())]


class ChunkValidator:
    """Validates the chunks of one log file, from any number of threads.

    Args:
        source: The file or the table.
        path: The local copy of `source`, which must exist until the last chunk is validated.
        config: Specifies the columns, the time zone and the event types.
        row_filter: The filter for `logs.where`, or None for no filtering.
        date_orders: Consulted only if the file has numeric dates and no `logs.time_format`.
    """

    def __init__(
        self,
        source: Source,
        path: Path,
        config: Config,
        row_filter: RowFilter | None,
        date_orders: DateOrderResolver,
    ) -> None:
        self._source = source
        self._path = path
        self._logs = config.logs
        self._event_rules = config.events
        self._timezone = config.logs.timezone or config.timezone
        self._row_filter = row_filter
        self._get_date_order = partial(date_orders.resolve, source, path)

    def read_chunks(self, on_skip: SkipCallback | None = None) -> Generator[PendingChunk]:
        """Yield the file's chunks, calling `on_skip` with each skipped part's line count."""
        names = get_columns_to_read(self._logs, self._row_filter)
        return read_chunks(
            self._source, self._path, self._logs, names, key=self._logs.item, on_skip=on_skip
        )

    def validate(self, pending_chunk: PendingChunk) -> ValidatedChunk:
        """Parse `pending_chunk` and classify the parsed rows.

        Raises:
            DataError: If the file is corrupt, or the date order is ambiguous.
        """
        chunk = pending_chunk()
        with translate_read_errors(self._source.name):
            return self._classify_rows(chunk)

    def _classify_rows(self, chunk: Chunk) -> ValidatedChunk:
        rows = chunk.rows
        events, masks_by_reason = convert_events(
            rows, self._logs, self._parse_instants, chunk.decimal_comma
        )
        has_user = events[columns.USER].is_not_null()
        is_selected = has_user & ~find_ignorable_itemless_rows(events, self._event_rules)
        if self._row_filter:
            passes, is_unreadable = self._row_filter.apply(
                rows, events[columns.TIME], chunk.decimal_comma
            )
            is_selected &= passes | is_unreadable
            masks_by_reason[_UNREADABLE_FILTER_REASON] = is_unreadable
        is_bad = is_selected & pl.select(pl.any_horizontal(*masks_by_reason.values())).to_series()
        is_kept = is_selected & ~is_bad
        quarantined = _build_quarantined_rows(chunk, events, is_bad, masks_by_reason)
        return ValidatedChunk(
            events=events.filter(is_kept),
            quarantined=quarantined,
            anonymous_count=int((~has_user).sum()),
            filtered_count=int((has_user & ~is_selected).sum()) + chunk.empty_list_count,
            skipped_count=chunk.skipped_count,
            length=chunk.length,
            ends_in_event=bool(len(is_kept) and is_kept[-1] and rows[ROW][-1] == chunk.length),
            omitted_fields=chunk.omitted_fields,
        )

    def _parse_instants(self, column: pl.Series) -> pl.Series:
        return times.parse_instants(
            column, self._timezone, self._logs.time_format, self._get_date_order
        )


def _build_quarantined_rows(
    chunk: Chunk, events: pl.DataFrame, is_bad: pl.Series, masks_by_reason: dict[str, pl.Series]
) -> pl.DataFrame:
    """Combine the chunk's rejected rows with the `is_bad` rows, recording the first reason per row.

    A row without a time inherits the nearest row's time, so runs of earlier dates ignore the row.
    """
    row_numbers = chunk.rows[ROW].alias(columns.ROW)
    quarantined = chunk.rejected_rows.with_columns(pl.lit(None, times.INSTANT).alias(columns.TIME))
    if is_bad.any():
        reasons = (
            pl.when(mask.filter(is_bad)).then(pl.lit(reason))
            for reason, mask in masks_by_reason.items()
        )
        invalid_rows = pl.select(
            row_numbers.filter(is_bad),
            pl.coalesce(reasons).alias(columns.REASON),
            events[columns.TIME].filter(is_bad),
        )
        quarantined = pl.concat([quarantined, invalid_rows])
    if quarantined.is_empty():
        return quarantined
    row_times = events.select(row_numbers, pl.col(columns.TIME).alias(_NEAREST_TIME)).drop_nulls()
    joined = quarantined.sort(columns.ROW).join_asof(row_times, on=columns.ROW, strategy="nearest")
    return joined.with_columns(pl.coalesce(columns.TIME, _NEAREST_TIME)).drop(_NEAREST_TIME)
