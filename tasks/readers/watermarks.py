"""Watermarks: the cursor value at which the next incremental read of a table starts.

A watermark is the least cursor among the rows of the look-back period. That period is a duration,
regardless of the cursor's unit: the period is measured on the event times, and also on a cursor
that is temporal. Rows that are read twice merge with the stored events. A watermark stores digests
of a few rows, to detect whether the table has been reloaded.
"""

import hashlib
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import polars as pl
import pyarrow as pa
from pyarrow import parquet

from nightrec.schemas import Config, DataError
from nightrec.schemas.columns import normalize_column_name
from nightrec.schemas.parsing import times
from nightrec.tasks.event_store.ledger import TableHead, Watermark

CURSOR = "nightrec_cursor"  # The cursor's column in a query result.
# Keys of the result file's metadata. Only an incremental read has a head.
IDENTITY_KEY = b"nightrec.identity"
HEAD_KEY = b"nightrec.head"
SAMPLE_ROW_COUNT = 32
_DIGEST_BYTES = 4  # Enough to distinguish rows, and too few to identify a user.
_DIGESTIBLE_TYPE_TESTS = (
    pa.types.is_primitive,
    pa.types.is_string,
    pa.types.is_large_string,
    pa.types.is_string_view,
)
# The look-back of an integer cursor whose rows have no time.
_UNTIMED_LOOK_BACK_VALUES = 10_000
_BATCH_ROWS = 1 << 20
_MINUTE = "minute"


def compute_watermark(source_name: str, result_path: Path, config: Config) -> Watermark | None:
    """Compute the watermark after the query result that is in the file `result_path`.

    Returns:
        None if no row has a cursor.

    Raises:
        DataError: If the cursor's type has no usable order.
    """
    start = _find_look_back_start(source_name, result_path, config)
    if start is None:
        return None
    metadata = parquet.read_metadata(result_path).metadata
    head: TableHead | None
    if HEAD_KEY in metadata:
        head = TableHead.model_validate_json(metadata[HEAD_KEY])
    else:
        head = sample_head(result_path)
    return Watermark(
        of=metadata[IDENTITY_KEY].decode(),
        literal=_format_literal(start),
        row_digests=digest_first_rows(result_path, SAMPLE_ROW_COUNT, start),
        head=head,
    )


def _find_look_back_start(source_name: str, result_path: Path, config: Config) -> Any:
    """Return the cursor in `result_path` at which the look-back period starts, or None."""
    logs = config.logs
    zone = logs.timezone or config.timezone
    now = datetime.now(UTC)
    greatest_cursors: list[Any] = []
    with parquet.ParquetFile(result_path) as file:
        time_names = [
            name
            for name in file.schema_arrow.names
            if normalize_column_name(name) == normalize_column_name(logs.time or "")
        ]
        # For each column that may contain times, the least cursor of each minute in each batch.
        minima_by_column: dict[str, list[pl.DataFrame]] = {
            name: [] for name in (CURSOR, *time_names)
        }
        for batch in file.iter_batches(_BATCH_ROWS, columns=list(minima_by_column)):
            rows = pl.DataFrame(batch)
            rows = rows.filter(_has_valid_cursor(rows[CURSOR].dtype))
            _require_ordered_cursor(source_name, rows[CURSOR], logs.cursor)
            greatest_cursors += rows[CURSOR].top_k(1).to_list()
            for name, minima in minima_by_column.items():
                time_format = None if name == CURSOR else logs.time_format
                instants = times.parse_instants(rows[name], zone, time_format)
                cursors_by_minute = pl.DataFrame(
                    {_MINUTE: instants.dt.truncate("1m"), CURSOR: rows[CURSOR]}
                )
                # One row from the future must not move the watermark past those still to come.
                minima.append(
                    cursors_by_minute.filter(pl.col(_MINUTE) <= now).group_by(_MINUTE).min()
                )
    if not greatest_cursors:
        return None
    is_recent = pl.col(_MINUTE) >= pl.col(_MINUTE).max() - timedelta(hours=logs.look_back_hours)
    starts = pl.concat(
        pl.concat(minima).filter(is_recent)[CURSOR] for minima in minima_by_column.values()
    )
    if starts.is_empty() and isinstance(greatest_cursors[0], int):
        return max(greatest_cursors) - _UNTIMED_LOOK_BACK_VALUES
    return starts.min()


def _require_ordered_cursor(source_name: str, cursors: pl.Series, column_name: str) -> None:
    dtype = cursors.dtype
    if dtype.is_integer() or dtype.is_float() or dtype in (pl.Date, pl.Datetime):
        return
    if dtype == pl.String and cursors.str.contains(r"^\d{4}-\d\d-").all():
        return
    raise DataError(
        f"The cursor `{column_name}` of {source_name} may not rise with each new row.",
        hint="Choose an integer, a timestamp or ISO 8601 text, or cast it in `query`.",
    )


def _has_valid_cursor(dtype: pl.DataType) -> pl.Expr:
    """Return a predicate that excludes a null, blank, NaN or infinite cursor of type `dtype`."""
    cursor = pl.col(CURSOR)
    if dtype == pl.String:
        return cursor != ""
    if dtype.is_float():
        return cursor.is_finite()
    if dtype in (pl.Date, pl.Datetime):
        # Within what a Python datetime holds in any time zone.
        return cursor.cast(pl.Date).is_between(pl.date(1, 1, 2), pl.date(9999, 12, 30))
    return cursor.is_not_null()


def _format_literal(value: object) -> str:
    """Format the cursor `value` as an SQL literal."""
    if isinstance(value, int | float):
        return repr(value)
    return "'" + str(value).replace("'", "''") + "'"


def digest_first_rows(result_path: Path, row_count: int, start: Any = None) -> list[str]:
    """Hash the first `row_count` rows in cursor order whose cursor is at least `start`."""
    return [_digest_row(row) for row in _read_first_rows(result_path, row_count, start)]


def sample_head(result_path: Path) -> TableHead | None:
    """Return digests of up to SAMPLE_ROW_COUNT lowest-cursor rows of `result_path`, or None."""
    rows = _read_first_rows(result_path, SAMPLE_ROW_COUNT + 1)
    if not rows:
        return None
    end = rows[-1][0]
    digests = [_digest_row(row) for row in rows if row[0] < end]
    return TableHead(end_literal=_format_literal(end), row_digests=digests)


def _read_first_rows(result_path: Path, row_count: int, start: Any = None) -> list[tuple[Any, ...]]:
    """Return the first `row_count` rows from `start`, as (cursor, scalar columns as text)."""
    names = [
        field.name
        for field in parquet.read_schema(result_path)
        if field.name != CURSOR and any(test(field.type) for test in _DIGESTIBLE_TYPE_TESTS)
    ]
    rows = pl.scan_parquet(result_path, glob=False).select(CURSOR, pl.selectors.by_name(names))
    rows = rows.filter(_has_valid_cursor(rows.collect_schema()[CURSOR]))
    if start is not None:
        rows = rows.filter(pl.col(CURSOR) >= start)
    least_cursors = rows.select(CURSOR).bottom_k(row_count, by=CURSOR).collect(engine="streaming")
    if least_cursors.is_empty():
        return []
    rows = rows.filter(pl.col(CURSOR) <= least_cursors[CURSOR].max())
    rows = rows.with_columns(pl.exclude(CURSOR).cast(pl.String))
    return rows.sort(pl.all()).head(row_count).collect(engine="streaming").rows()


def _digest_row(row: tuple[Any, ...]) -> str:
    text = repr([str(value) for value in row])
    return hashlib.blake2b(text.encode(), digest_size=_DIGEST_BYTES).hexdigest()
