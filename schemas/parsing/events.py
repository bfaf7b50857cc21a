"""Conversion of a log's source columns, from a file or a data frame, to stored event columns."""

import hashlib
from collections.abc import Callable

import polars as pl

from nightrec.schemas import columns
from nightrec.schemas.config import EventsConfig, LogColumns
from nightrec.schemas.dates import MAX_YEAR, MIN_YEAR
from nightrec.schemas.parsing import ids, times, values

MAX_ID_BYTES = 1024
_MAX_MAGNITUDE = 1e15  # The exclusive limit on the absolute value of a number in an event.
_MAX_SESSION_CODE = 2**32 - 2  # Zero and the largest 32-bit integer are reserved for the models.
_INVALID_TIME_REASON = f"no readable time between the years {MIN_YEAR} and {MAX_YEAR}"

# Maps a quarantine reason to the Boolean mask of the rows that it applies to.
type Violations = dict[str, pl.Series]


def get_event_schema(log_columns: LogColumns) -> pl.Schema:
    """Return the stored event schema for `log_columns`, which always includes a time column."""
    dtypes = {
        columns.TIME: times.INSTANT,
        columns.SESSION: pl.UInt32(),
        **dict.fromkeys(columns.NUMERIC_COLUMNS, pl.Float64()),
    }
    names = [*log_columns.get_column_mapping(), columns.TIME]
    return pl.Schema({name: dtypes.get(name, pl.String()) for name in names})


def convert_events(
    rows: pl.DataFrame,
    log_columns: LogColumns,
    parse_times: Callable[[pl.Series], pl.Series],
    decimal_comma: bool = False,
) -> tuple[pl.DataFrame, Violations]:
    """Convert source rows to events, and find the invalid rows without dropping rows.

    Args:
        rows: A table with the source columns that `log_columns` references, of any dtypes.
        log_columns: The mapping from source columns to stored columns.
        parse_times: Converts the time column to UTC instants, with null for an invalid value.
        decimal_comma: Whether the source probably writes a comma as the decimal separator.

    Returns:
        One event for each of `rows`, and a mask without nulls for each quarantine reason.
    """
    converted: dict[str, pl.Series] = {}
    violations: Violations = {}
    for name, source_name in log_columns.get_column_mapping().items():
        source_column = rows[source_name]
        if name == columns.TIME:
            if log_columns.time_of_day:
                clock_times = rows[log_columns.time_of_day]
                source_column = times.join_date_and_time(source_column, clock_times)
            column = parse_times(source_column)
            violations[_INVALID_TIME_REASON] = column.is_null()
        elif name == columns.WEIGHT:
            column = values.parse_numbers(source_column, decimal_comma)
            column = values.fill_durations(column, source_column)
            violations |= _find_number_violations(name, column)
            if source_name == log_columns.quantity:  # A negative quantity is a return.
                column = column.abs()
            violations["the weight is negative"] = column < 0
        elif name in columns.NUMERIC_COLUMNS:
            parse = values.parse_amounts if name == columns.VALUE else values.parse_numbers
            column = parse(source_column, decimal_comma)
            violations |= _find_number_violations(name, column)
        elif name == columns.SESSION:
            column = _hash_session_ids(ids.normalize_ids(values.to_text(source_column)))
        elif name in (columns.USER, columns.ITEM):
            column = _normalize_id_column(name, values.to_text(source_column), log_columns)
            violations |= _find_id_violations(name, source_column, column)
        else:
            column = ids.normalize_ids(values.to_text(source_column))
        converted[name] = column
    if columns.TIME not in converted:
        converted[columns.TIME] = pl.repeat(None, len(rows), dtype=times.INSTANT, eager=True)
    masks = {reason: mask.fill_null(False) for reason, mask in violations.items()}
    return pl.DataFrame(converted), masks


def find_ignorable_itemless_rows(events: pl.DataFrame, events_config: EventsConfig) -> pl.Series:
    """Return a mask of the events that have no item and whose type the config does not use."""
    used_types = events_config.get_used_types()
    if used_types is None:
        return pl.repeat(False, len(events), eager=True)
    has_used_type = events[columns.EVENT].str.to_lowercase().is_in(used_types).fill_null(False)
    return events[columns.ITEM].is_null() & ~has_used_type


def normalize_stored_events(events: pl.DataFrame, log_columns: LogColumns) -> pl.DataFrame:
    """Expand the impressions of stored events, and normalize their ids under the current config.

    An earlier version or config may have stored ids that are now null, or equal to other ids.
    Events that become invalid or duplicate in this way are dropped.
    """
    if columns.SHOWN in events:
        events = _expand_impressions(events)
    id_columns = [columns.USER, columns.ITEM]
    normalized = events.with_columns(
        _normalize_id_column(name, events[name], log_columns) for name in id_columns
    )
    if normalized[id_columns].equals(events[id_columns]):
        return events
    return normalized.drop_nulls(id_columns).unique()


def _expand_impressions(events: pl.DataFrame) -> pl.DataFrame:
    """Append a row for each item in `shown`, and make `shown` a flag that marks those rows."""
    impressions = (
        events.select(columns.USER, columns.TIME, pl.col(f"^{columns.CONTEXT_PREFIX}.*$"))
        .with_columns(events[columns.SHOWN].str.split("|").alias(columns.ITEM))
        .explode(columns.ITEM)
        .drop_nulls(columns.ITEM)
        .with_columns(**{columns.SHOWN: True})
    )
    return pl.concat([events.with_columns(**{columns.SHOWN: False}), impressions], how="diagonal")


def _hash_session_ids(session_ids: pl.Series) -> pl.Series:
    """Replace each of `session_ids` by a code from 1 to `_MAX_SESSION_CODE`, retaining nulls.

    A session id may be a cookie or a token, and is never stored. The code only has to distinguish
    the sessions of one user. Unlike `Series.hash`, it is the same in every version of polars.
    """
    distinct_ids = session_ids.drop_nulls().unique()
    codes = [
        int.from_bytes(hashlib.blake2b(session_id, digest_size=8).digest()) % _MAX_SESSION_CODE + 1
        for session_id in distinct_ids.cast(pl.Binary).to_list()
    ]
    return session_ids.replace_strict(
        distinct_ids, pl.Series(codes, dtype=pl.UInt32), default=None, return_dtype=pl.UInt32
    )


def _normalize_id_column(name: str, text: pl.Series, log_columns: LogColumns) -> pl.Series:
    anonymous_ids = log_columns.anonymous if name == columns.USER else ()
    return ids.normalize_ids(text, log_columns.join_spellings, anonymous_ids)


def _find_number_violations(name: str, numbers: pl.Series) -> Violations:
    is_valid = numbers.abs() < _MAX_MAGNITUDE  # False for NaN and infinity.
    return {f"the {name} is not a finite, unambiguous number": ~is_valid}


def _find_id_violations(name: str, source_column: pl.Series, id_text: pl.Series) -> Violations:
    violations: Violations = {}
    if name == columns.ITEM:
        violations["no item"] = id_text.is_null()

    concatenated_ids = id_text.str.join()  # One search of this is much faster than one per id.
    is_malformed = id_text.str.len_bytes() > MAX_ID_BYTES
    if concatenated_ids.str.contains("\0", literal=True).any():
        is_malformed |= id_text.str.contains("\0", literal=True)
    violations[f"the {name} is over {MAX_ID_BYTES} bytes or holds a NUL"] = is_malformed

    is_inexact = values.find_inexact_floats(source_column)
    if is_inexact is not None:
        violations[f"the {name} is a float too large to be exact"] = is_inexact
    if source_column.dtype == pl.String:
        is_rounded = ids.find_rounded_ids(id_text, concatenated_ids)
        if is_rounded is not None:
            cause = "was rounded by a spreadsheet, like 4.71E+12 (export that column as text)"
            violations[f"the {name} {cause}"] = is_rounded
    if source_column.dtype.is_nested():
        violations[f"the {name} is a list"] = source_column.list.len() > 1
    return violations
