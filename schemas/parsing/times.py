"""Conversion of time columns of any dtype and format to UTC instants."""

import re
from collections.abc import Callable
from datetime import UTC, datetime, timedelta

import polars as pl

from nightrec.schemas.dates import MAX_YEAR, MIN_YEAR
from nightrec.schemas.errors import ConfigError
from nightrec.schemas.hints import ConfigKey
from nightrec.schemas.parsing import date_order, time_formats, values
from nightrec.schemas.parsing.date_order import DateOrder

INSTANT = pl.Datetime("us", "UTC")
# The range of plausible instants. A time outside it is parsed as null.
EARLIEST = datetime(MIN_YEAR, 1, 1, tzinfo=UTC)
LATEST = datetime(MAX_YEAR + 1, 1, 1, tzinfo=UTC)

# Within the plausible range, Unix times in different units have disjoint magnitudes.
_MAX_EPOCH_SECONDS = 1e10
_MAX_EPOCH_MILLISECONDS = 1e13
_MAX_EPOCH_MICROSECONDS = 1e16
# Integers of the form YYYYMMDDHH. As Unix seconds, they would be in the years 2033 to 2036.
_COMPACT_HOUR_RANGE = (1990_01_01_00, 2100_01_01_00)
# Integers in that range are read as YYYYMMDDHH if more than this fraction of them is valid.
_MIN_COMPACT_HOUR_FRACTION = 0.9
_COMPACT_TIMESTAMP_DIGITS = 17  # YYYYMMDDHHMMSS and milliseconds.
_SPREADSHEET_EPOCH = datetime(1899, 12, 30)
_MAX_SPREADSHEET_SERIAL_DAY = 1e5
_SECONDS_PER_DAY = 86_400
_ISO_TIMESTAMP = re.compile(
    r"\d{4}-\d\d-\d\d"
    r"(?:(?P<separator>[ T])\d\d:\d\d:\d\d(?P<fraction>\.\d+)?"
    r"(?:(?P<utc>Z)|(?P<offset>[+-][\d:]+))?)?"
)
# By the length of the fraction with its dot. A fixed width parses faster than `%.f`.
_FIXED_FRACTION_FORMATS = {4: "%.3f", 7: "%.6f"}


def parse_instants(
    column: pl.Series,
    timezone: str,
    time_format: str | None = None,
    get_date_order: Callable[[], DateOrder] = lambda: "dmy",
) -> pl.Series:
    """Parse `column` to `INSTANT`, with null for a value outside [`EARLIEST`, `LATEST`].

    Args:
        column: The source column, of text, numbers, dates or datetimes.
        timezone: The time zone of naive values.
        time_format: A strftime format to try before the detected formats.
        get_date_order: Called only if there are numeric dates such as 03/04/2026 whose order
            `time_format` does not specify.

    Raises:
        ConfigError: If `time_format` is invalid.
    """
    if column.dtype.is_nested():
        column = values.to_text(column)
    if column.dtype.is_numeric() and not time_format:
        instants = _parse_numeric_times(column, timezone)
    elif column.dtype == pl.Date:
        instants = to_utc(column.cast(pl.Datetime), timezone)
    elif isinstance(column.dtype, pl.Datetime):
        instants = to_utc(column, timezone)
    else:
        instants = _parse_text_times(values.to_text(column), timezone, time_format, get_date_order)
    return _mask_implausible_times(instants)


def join_date_and_time(dates: pl.Series, clock_times: pl.Series) -> pl.Series:
    """Concatenate the columns `dates` and `clock_times` into timestamp text.

    The midnight that a workbook adds to each date, and the date that a workbook adds to each clock
    time, are dropped. A clock time of one or two digits is an hour.
    """
    date_text = values.to_text(dates).str.strip_chars()
    date_text = date_text.str.replace(r"[ T]00:00(:00(\.0+)?)?$", "")
    clock_text = values.to_text(clock_times).str.strip_chars()
    clock_text = clock_text.str.replace(r"^\d{4}-\d\d-\d\d[ T]", "")
    clock_text = clock_text.str.replace(r"^(\d\d?)$", "$1:00")
    return (date_text + " " + clock_text.fill_null("")).str.strip_chars().alias(dates.name)


def to_utc(times: pl.Series, timezone: str) -> pl.Series:
    """Convert `times` to `INSTANT`, interpreting naive values in `timezone`.

    At a daylight saving transition, an ambiguous local time is taken as its first occurrence, and
    a nonexistent local time is shifted forward by one hour.
    """
    times = times.dt.cast_time_unit("us")
    if times.dtype.time_zone:  # type: ignore[attr-defined]
        return times.dt.convert_time_zone("UTC")
    localized = _localize_times(times, timezone)
    if localized.null_count() > times.null_count():
        localized = localized.fill_null(_localize_times(times + timedelta(hours=1), timezone))
    return localized.dt.convert_time_zone("UTC")


def _localize_times(times: pl.Series, timezone: str) -> pl.Series:
    return times.dt.replace_time_zone(timezone, ambiguous="earliest", non_existent="null")


def _mask_implausible_times(instants: pl.Series) -> pl.Series:
    plausible = pl.when(pl.first().is_between(EARLIEST, LATEST)).then(pl.first())
    return instants.to_frame().select(plausible).to_series()


def _parse_numeric_times(numbers: pl.Series, timezone: str) -> pl.Series:
    """Parse `numbers` as Unix times, compact timestamps (20260314) or spreadsheet serial days."""
    integers = numbers.cast(pl.Int64, strict=False)
    is_hour_candidate = integers.is_between(*_COMPACT_HOUR_RANGE)
    if is_hour_candidate.any():
        compact_times = _parse_compact_timestamps(integers, timezone)
        valid_count = compact_times.filter(is_hour_candidate).count()
        if valid_count > _MIN_COMPACT_HOUR_FRACTION * int(is_hour_candidate.sum()):
            other_numbers = numbers.set(is_hour_candidate.fill_null(False), None)
            return _parse_numeric_times(other_numbers, timezone).fill_null(compact_times)
    instants = _parse_unix_times(numbers)
    if instants.null_count() > numbers.null_count():
        instants = instants.fill_null(_parse_compact_timestamps(integers, timezone))
        instants = instants.fill_null(_parse_serial_days(numbers, timezone))
    return instants


def _parse_unix_times(numbers: pl.Series) -> pl.Series:
    """Parse `numbers` as Unix times in seconds, milliseconds, microseconds or nanoseconds."""
    number = pl.first()
    microseconds = (
        pl.when(number < _MAX_EPOCH_SECONDS)
        .then(number.cast(pl.Float64) * 1e6)
        .when(number < _MAX_EPOCH_MILLISECONDS)
        .then(number.cast(pl.Float64) * 1e3)
        .when(number < _MAX_EPOCH_MICROSECONDS)
        .then(number.cast(pl.Float64))
        .otherwise((number.cast(pl.Int64, strict=False) // 1000).cast(pl.Float64))
    )
    is_plausible = microseconds.is_between(EARLIEST.timestamp() * 1e6, LATEST.timestamp() * 1e6)
    instant = pl.when(is_plausible).then(microseconds.round()).cast(pl.Int64).cast(INSTANT)
    return numbers.to_frame().select(instant).to_series()


def _parse_compact_timestamps(integers: pl.Series, timezone: str) -> pl.Series:
    """Parse integers with a precision from days (20260314) to milliseconds (20260314093000000)."""
    digits = integers.cast(pl.String).str.extract(r"^(\d{8}(?:\d\d){0,3}|\d{17})$")
    padded_digits = digits.str.pad_end(_COMPACT_TIMESTAMP_DIGITS, "0")
    return _parse_times_with_format(padded_digits, "%Y%m%d%H%M%S%3f", timezone)


def _parse_serial_days(numbers: pl.Series, timezone: str) -> pl.Series:
    """Parse `numbers` as fractional spreadsheet serial days, rounded to the nearest second."""
    is_in_range = pl.first().is_between(0, _MAX_SPREADSHEET_SERIAL_DAY)
    days = pl.when(is_in_range).then(pl.first().cast(pl.Float64))
    elapsed = pl.duration(seconds=(days * _SECONDS_PER_DAY).round().cast(pl.Int64))
    local_times = numbers.to_frame().select(_SPREADSHEET_EPOCH + elapsed).to_series()
    return _mask_implausible_times(to_utc(local_times, timezone))


def _parse_text_times(
    text: pl.Series,
    timezone: str,
    time_format: str | None,
    get_date_order: Callable[[], DateOrder],
) -> pl.Series:
    """Parse `text` with a single format, then the distinct unparsed values with every format."""
    if time_format:
        instants = _parse_times_with_format(text, time_format, timezone)
    else:
        instants = _parse_times_with_first_row_format(text, timezone)
    if not instants.null_count():
        return instants

    unparsed = text.filter(instants.is_null()).drop_nulls().unique(maintain_order=True)
    order = date_order.get_order_from_format(time_format or "")
    if not order:
        order = get_date_order() if date_order.extract_numeric_dates(unparsed) else "dmy"
    parsed = _parse_times_with_all_formats(unparsed, timezone, order)
    remaining = text.replace_strict(unparsed, parsed, default=None, return_dtype=INSTANT)
    return instants.fill_null(remaining)


def _parse_times_with_all_formats(text: pl.Series, timezone: str, order: DateOrder) -> pl.Series:
    normalized = text.str.strip_chars().str.replace_all(r"\s+", " ").str.to_lowercase()
    # .NET's JSON wraps Unix milliseconds as `/Date(1772616600000)/`.
    normalized = normalized.str.replace(r"^/date\((\d+)(?:[+-]\d{4})?\)/$", "$1")
    instants = _parse_numeric_times(normalized.cast(pl.Int64, strict=False), timezone)
    decimals = normalized.str.replace(",", ".").cast(pl.Float64, strict=False)
    instants = instants.fill_null(_parse_numeric_times(decimals, timezone))
    utc_times, is_naive = time_formats.parse_time_text(normalized, order)
    localized = to_utc(utc_times.dt.replace_time_zone(None), timezone)
    return instants.fill_null(localized.zip_with(is_naive, utc_times))


def _parse_times_with_first_row_format(text: pl.Series, timezone: str) -> pl.Series:
    """Parse `text` with the ISO 8601 format of its first row, or else as integers.

    This is the fast path for a typical file, in which all rows have one format.
    """
    first_value = text[0] if len(text) else None
    match = _ISO_TIMESTAMP.fullmatch(first_value or "")
    if not match:
        return _parse_numeric_times(text.cast(pl.Int64, strict=False), timezone)
    time_format = "%Y-%m-%d"
    if match["separator"]:
        time_format += f"{match['separator']}%H:%M:%S"
    if match["fraction"]:
        time_format += _FIXED_FRACTION_FORMATS.get(len(match["fraction"]), "%.f")
    if match["utc"]:
        time_format += "Z"
    if match["offset"]:
        time_format += "%#z"
    # A value of another length could be truncated, like `12:3`, which polars would accept.
    same_length = text.set(text.str.len_bytes() != len(match[0]), None)
    return _parse_times_with_format(same_length, time_format, "UTC" if match["utc"] else timezone)


def _parse_times_with_format(text: pl.Series, time_format: str, timezone: str) -> pl.Series:
    try:
        times = text.str.to_datetime(time_format, time_unit="us", strict=False, cache=False)
    except pl.exceptions.PolarsError:
        raise ConfigError(
            f"The time format {time_format!r} is incomplete or invalid.",
            hint=t'Set {ConfigKey("logs.time_format")} to a format such as "%d/%m/%Y %H:%M".',
        ) from None
    is_unix_time = "%s" in time_format
    return _mask_implausible_times(to_utc(times, "UTC" if is_unix_time else timezone))
