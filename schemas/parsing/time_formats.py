"""The general parser of timestamp text, for values that the fast paths in `times` cannot read.

The parser normalizes each known format family to a common grammar, extracts the fields with a
regular expression, and reassembles the fields as ISO 8601.
"""

import polars as pl

from nightrec.schemas.parsing.date_order import DateOrder

_MONTH = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
# Only the abbreviations that mean one UTC offset worldwide. CST and IST are ambiguous.
_ZONE_ABBREVIATIONS = {
    "-08": "pst",
    "-07": "pdt|mst",
    "-06": "mdt",
    "-05": "est|cdt",
    "-04": "edt",
    "+01": "cet",
    "+02": "cest|eet",
    "+03": "eest",
    "+09": "jst|kst",
}
# Pairs of a pattern and its replacement, applied in order.
_REWRITES = (
    # Drop Go's monotonic clock, JavaScript's and Java's zone names, and Apache's brackets.
    (r" m=[+-][\d.]+$| \([^)]*\)$|\[[a-z_/]+\]$|^\[|\]$", ""),
    # Drop the zone name that Go writes after the offset.
    (r"(:\d\d(?:\.\d+)? ?[+-]\d\d:?\d\d) (?:[a-z]{3,5}|[+-]\d+)$", "$1"),
    # Move the year before the time in C's asctime format.
    (rf"^((?:[a-z]{{3}} )?(?:{_MONTH}) \d\d?) (\d\d:\S+(?: \S+)?) (\d{{4}})$", "$1 $3 $2"),
    # Replace a zone abbreviation by its offset.
    *((rf" (?:{names})$", offset) for offset, names in _ZONE_ABBREVIATIONS.items()),
    # Replace the dots in Oracle's clock times by colons.
    (r"(\d) (\d\d?)\.(\d\d)\.(\d\d)(\.\d+)?( [ap]m)?$", "$1 $2:$3:$4$5$6"),
    # Add minutes to an ISO time that has only an hour.
    (r"^(\d{4}-\d\d-\d\d[t ]\d\d)(z?)$", "$1:00$2"),
    # Drop ordinal suffixes.
    (r"(\d)(?:st|nd|rd|th)", "$1"),
    # Shorten a month's name to three letters between spaces.
    (rf"\.?[ /-]?({_MONTH})[a-z]*\.?,?[ /-]?", " $1 "),
)
# The pattern counts digits, because polars would accept a truncated `12:3` or `14/03/2`.
_TIMESTAMP_PATTERN = (
    r"^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,?)? ?(?P<date>\d{8}|\d{4}[-/.]\d\d?[-/.]\d\d?|"
    r"(?:\d\d?(?:[-/]\d\d?[-/]|\. ?\d\d?\. ?| [a-z]{3} )|[a-z]{3} \d\d?,?[ -])(?:\d{4}|\d\d))"
    r"(?:(?:t|,? at |,? | ?@ ?|[_:])(?P<hour>\d\d?):?(?P<minute>\d\d)(?::?(?P<second>\d\d)"
    r"(?:[.,](?P<fraction>\d+))?)? ?(?P<meridiem>[ap])?(?:\.?m\.?)?)?"
    r" ?(?P<utc>z|utc|gmt)? ?(?P<offset>[+-]\d\d:?(?:\d\d)?)?$"
)
_NUMERIC_DATE_FORMATS = {"dmy": "%d %m %y", "mdy": "%m %d %y", "ymd": "%y %m %d"}


def parse_time_text(text: pl.Series, order: DateOrder) -> tuple[pl.Series, pl.Series]:
    """Parse the timestamps in `text`, in any supported format, to UTC instants.

    Args:
        text: Lower-case text without repeated or surrounding whitespace.
        order: The field order of numeric dates such as 03/04/26.

    Returns:
        The UTC instants, with null for unparsable text, and a mask of the values that have no time
        zone. Naive values are parsed as UTC, and must be localized by the caller.
    """
    for pattern, replacement in _REWRITES:
        text = text.str.replace_all(pattern, replacement)
    fields = text.str.extract_groups(_TIMESTAMP_PATTERN).struct.unnest()

    date_texts = fields["date"].unique()
    iso_dates = _parse_dates(date_texts, order).cast(pl.String)
    hour = pl.col("hour").cast(pl.Int64, strict=False)
    meridiem = pl.col("meridiem")
    hour = (
        pl.when(meridiem == "a")
        .then(hour % 12)
        .when(meridiem == "p")
        .then(hour % 12 + 12)
        .otherwise(hour)
    )
    iso_text = pl.format(
        "{} {}:{}:{}.{}{}",
        pl.col("date").replace_strict(date_texts, iso_dates, default=None),
        hour.fill_null(0),
        pl.col("minute").fill_null("00"),
        pl.col("second").fill_null("00"),
        pl.col("fraction").fill_null("00"),
        pl.col("offset").fill_null("+00"),
    )
    instants = fields.select(iso_text.str.to_datetime("%F %T%.f%#z", strict=False, cache=False))
    is_naive = fields["utc"].is_null() & fields["offset"].is_null()
    return instants.to_series(), is_naive


def _parse_dates(date_texts: pl.Series, order: DateOrder) -> pl.Series:
    space_separated = date_texts.str.replace_all(r"^(\d{4})\W(\d+)\W|[-/, ]+", "$1 $2 ")
    short_year_formats = [_NUMERIC_DATE_FORMATS[order], "%d.%m. %y", "%d %b %y", "%b %d %y"]
    long_year_formats = [date_format.replace("%y", "%Y") for date_format in short_year_formats]
    # %Y accepts any number of digits, so the formats with it come last.
    formats = [*short_year_formats, "%Y %m %d", *long_year_formats]
    attempts = (space_separated.str.to_date(date_format, strict=False) for date_format in formats)
    return pl.select(pl.coalesce(attempts)).to_series()
