"""Parsing of durations that are written as text."""

import polars as pl

_SECONDS_PER_UNIT = frozendict(weeks=604_800, days=86_400, hours=3600, minutes=60, seconds=1)
_NUMBER = r"\d+(?:\.\d+)?"
_DAYS = r"(?P<days>[+-]?\d+)"
_MINUTES_AND_SECONDS = r"(?P<minutes>[0-5]\d):(?P<seconds>[0-5]\d(?:\.\d+)?)"
# Each group is named for its unit. `10:30` matches none, since it is either mm:ss or hh:mm.
_PATTERNS = (
    rf"(?P<hours>\d+):{_MINUTES_AND_SECONDS}",
    r"(?P<minutes>\d+):(?P<seconds>[0-5]\d\.\d+)",
    # pandas, Python, PostgreSQL, Oracle and .NET.
    rf"{_DAYS}(?: days?,? \+?|[ .])(?P<hours>\d\d?):{_MINUTES_AND_SECONDS}",
    rf"{_DAYS} days?",
    # ISO 8601, without years and months, whose lengths vary.
    rf"p(?:(?P<weeks>{_NUMBER})w)?(?:(?P<days>{_NUMBER})d)?(?:t(?:(?P<hours>{_NUMBER})h)?"
    rf"(?:(?P<minutes>{_NUMBER})m)?(?:(?P<seconds>{_NUMBER})s)?)?",
    # Go and polars. `5m` alone is excluded below, since it can be five million.
    rf"(?:(?P<days>{_NUMBER}) ?d ?)?(?:(?P<hours>{_NUMBER}) ?h ?)?"
    rf"(?:(?P<minutes>{_NUMBER}) ?m(?:in)? ?)?(?:(?P<seconds>{_NUMBER}) ?s(?:ec)?)?",
)
_AMBIGUOUS_PATTERN = rf"^{_NUMBER} ?m$"
_SERIAL_DAY_AFTER_FALSE_LEAP_DAY = 61


def parse_seconds(text: pl.Series) -> pl.Series:
    """Parse each duration in `text` to seconds, with null for any other value."""
    distinct = text.drop_nulls().unique()
    normalized = distinct.str.strip_chars().str.to_lowercase().str.replace(r"(\d),(\d)", "$1.$2")
    normalized = normalized.set(normalized.str.contains(_AMBIGUOUS_PATTERN), None)
    seconds = _parse_spreadsheet_durations(normalized)
    for pattern in _PATTERNS:
        if seconds.has_nulls():
            seconds = seconds.fill_null(_parse_pattern(normalized, pattern))
    return text.replace_strict(distinct, seconds, default=None, return_dtype=pl.Float64)


def _parse_pattern(text: pl.Series, pattern: str) -> pl.Series:
    """Parse `text` to seconds. A minus sign before the match of `pattern` negates the total."""
    groups = text.str.extract_groups(f"^(?P<sign>-)??{pattern}$").struct.unnest()
    units = groups.drop("sign").columns
    terms = [
        pl.col(unit).cast(pl.Float64, strict=False) * _SECONDS_PER_UNIT[unit] for unit in units
    ]
    sign = pl.when(pl.col("sign").is_null()).then(1).otherwise(-1)
    has_unit = pl.any_horizontal(pl.col(units).is_not_null())
    return groups.select(pl.when(has_unit).then(sign * pl.sum_horizontal(terms))).to_series()


def _parse_spreadsheet_durations(text: pl.Series) -> pl.Series:
    """Convert workbook durations, read as timestamps in `text`, to seconds since serial day 0."""
    candidates = text.str.extract(r"^((?:1899-12-31|1900-\d\d-\d\d) .+)$")
    timestamps = candidates.str.to_datetime("%F %T%.f", time_unit="us", strict=False)
    elapsed = (pl.first() - pl.datetime(1899, 12, 31)).dt.total_seconds(fractional=True)
    # Spreadsheets count 29 February 1900, which did not exist.
    day = _SECONDS_PER_UNIT["days"]
    is_after_leap_day = elapsed + day >= _SERIAL_DAY_AFTER_FALSE_LEAP_DAY * day
    seconds = pl.when(is_after_leap_day).then(elapsed + day).otherwise(elapsed)
    return timestamps.to_frame().select(seconds).to_series()
