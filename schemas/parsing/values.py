"""Conversion of columns of any dtype to text, numbers and Booleans."""

import polars as pl

from nightrec.schemas.parsing import durations
from nightrec.schemas.parsing.ids import NULL_TOKENS

# Below these magnitudes, a float represents every integer exactly.
_EXACT_INTEGER_LIMITS: dict[type, float] = {pl.Float32: 2.0**24, pl.Float64: 2.0**53}
_BOOLEAN_TOKENS = {
    **dict.fromkeys(["true", "t", "yes", "y", "1", "1.0"], True),
    **dict.fromkeys(["false", "f", "no", "n", "0", "0.0"], False),
}
_NULL_NUMBER_TOKENS = ["na", *(token.lower().replace(" ", "") for token in NULL_TOKENS)]
# Such as 1234,5 and 1.234,5 and 1.234.567.
_DECIMAL_COMMA_NUMBER = r"^[+-]?((\d+|\d{1,3}(\.\d{3})+),\d+|\d{1,3}(\.\d{3}){2,})$"
# Such as 1,234 and 1,234.5.
_COMMA_GROUPED_NUMBER = r"^[+-]?\d{1,3}(,\d{3})+(\.\d+)?$"
# A currency symbol before or after a number, inside any sign or accounting parentheses.
_CURRENCY_SYMBOL = r"^([\s(+\-\u2212]*)\p{Sc}|\p{Sc}([\s)\-]*)$"


def to_text(column: pl.Series, list_separator: str = "|") -> pl.Series:
    """Convert `column` to strings, leaving existing strings unchanged.

    An integral float such as 17850.0 becomes `17850`, NaN becomes null, a duration becomes its
    seconds, and a list is flattened and joined with `list_separator`.
    """
    if column.dtype == pl.Duration:
        column = parse_numbers(column, decimal_comma=False)
    if column.dtype.is_float():
        return _format_numbers(column.fill_nan(None))
    if column.dtype.is_decimal():
        return _format_numbers(column)
    if column.dtype.is_nested():
        while column.dtype.inner.is_nested():  # type: ignore[attr-defined]
            column = column.list.eval(pl.element().explode())
        return column.cast(pl.List(pl.String)).list.join(list_separator)
    return column.cast(pl.String)


def to_text_table(rows: pl.DataFrame, list_separator: str) -> pl.DataFrame:
    """Convert every column of `rows` as `to_text` does, and replace blank strings by null."""
    text_columns = (to_text(column, list_separator) for column in rows)
    return pl.DataFrame([text.set(is_blank(text), None) for text in text_columns])


def find_inexact_floats(column: pl.Series) -> pl.Series | None:
    """Return the mask `abs(column) >= _EXACT_INTEGER_LIMITS[dtype]`, or None for other dtypes."""
    limit = _EXACT_INTEGER_LIMITS.get(column.dtype.base_type())
    if limit is None:
        return None
    return (column.fill_nan(None).abs() >= limit).fill_null(False)


def is_blank(text: pl.Series) -> pl.Series:
    """Return a mask of the values of `text` that are null, empty or only whitespace."""
    return (text.str.strip_chars() == "").fill_null(True)


def parse_numbers(column: pl.Series, decimal_comma: bool) -> pl.Series:
    """Convert `column` to Float64. Durations and clock times become seconds.

    Args:
        column: A column of any dtype.
        decimal_comma: Whether the source probably writes a comma as the decimal separator.

    Returns:
        Null for a missing value, and NaN for text that is not an unambiguous number.
    """
    if column.dtype == pl.Time:
        column = column.cast(pl.Duration("ns"))
    if column.dtype == pl.Duration:
        return column.dt.total_seconds(fractional=True)
    if column.dtype.is_numeric() or column.dtype == pl.Boolean:
        return column.cast(pl.Float64).fill_nan(None)
    text = to_text(column)
    numbers = text.cast(pl.Float64, strict=False)
    is_fully_parsed = numbers.is_not_nan().sum() == (text.str.len_bytes() > 0).sum()
    if is_fully_parsed and not (decimal_comma and text.str.contains(".", literal=True).any()):
        return numbers
    return _parse_localized_numbers(text, decimal_comma).alias(column.name)


def parse_amounts(column: pl.Series, decimal_comma: bool) -> pl.Series:
    """Parse `column` as `parse_numbers` does, ignoring a leading or trailing currency symbol."""
    if not column.dtype.is_numeric():
        column = to_text(column).str.replace(_CURRENCY_SYMBOL, "${1}${2}")
    return parse_numbers(column, decimal_comma)


def fill_durations(numbers: pl.Series, column: pl.Series) -> pl.Series:
    """Replace each NaN of `numbers` by seconds, where `column` has text such as `00:10:30`."""
    is_unparsed = numbers.is_nan().fill_null(False)
    if not is_unparsed.any():
        return numbers
    seconds = durations.parse_seconds(to_text(column).set(~is_unparsed, None))
    return seconds.fill_null(numbers).alias(column.name)


def parse_booleans(column: pl.Series) -> pl.Series:
    """Parse Boolean text in `column`, such as `yes`, `F` or `1`, with null for other values."""
    tokens = to_text(column).str.strip_chars().str.to_lowercase()
    return tokens.replace_strict(_BOOLEAN_TOKENS, default=None, return_dtype=pl.Boolean)


def parse_numbers_or_booleans(column: pl.Series, decimal_comma: bool) -> pl.Series:
    """Parse `column` as `parse_numbers` does, and also read Boolean text as 1.0 or 0.0."""
    numbers = parse_numbers(column, decimal_comma)
    is_unparsed = numbers.is_nan()
    if not is_unparsed.any():
        return numbers
    flags = parse_booleans(column).cast(pl.Float64).fill_null(numbers)
    return numbers.zip_with(~is_unparsed, flags)


def _format_numbers(numbers: pl.Series) -> pl.Series:
    """Convert `numbers`, floats or decimals, to strings, omitting a zero fractional part."""
    integers = numbers.cast(pl.Int128, strict=False)
    is_integral = (integers.cast(numbers.dtype, strict=False) == numbers).fill_null(False)
    return integers.cast(pl.String).zip_with(is_integral, numbers.cast(pl.String))


def _parse_localized_numbers(text: pl.Series, decimal_comma: bool) -> pl.Series:
    """Parse numbers in `text` with digit grouping, a decimal comma or an accounting-style sign."""
    compact = pl.first().str.normalize("NFKC").str.replace_all(r"[\s'\u2019]", "")
    # Accounting formats write -5 as (5) or 5-.
    signed = compact.str.replace("\u2212", "-").str.replace(r"^\((.+)\)$|^(.+)-$", "-${1}${2}")
    # 1,234 and 1.234 can each be a decimal or a grouped integer. Only the one with the expected
    # decimal separator is parsed.
    unexpected_separator = "." if decimal_comma else ","
    is_ambiguous = signed.str.contains(rf"^[+-]?[1-9]\d{{0,2}}[{unexpected_separator}]\d{{3}}$")
    standardized = (
        pl.when(is_ambiguous)
        .then(None)
        .when(signed.str.contains(_DECIMAL_COMMA_NUMBER))
        .then(signed.str.replace_all(".", "", literal=True).str.replace(",", "."))
        .when(signed.str.contains(_COMMA_GROUPED_NUMBER))
        .then(signed.str.replace_all(",", ""))
        .otherwise(signed)
    )
    number = standardized.cast(pl.Float64, strict=False).fill_null(float("nan"))
    is_missing = compact.str.to_lowercase().is_in(_NULL_NUMBER_TOKENS)
    return text.to_frame().select(pl.when(~is_missing).then(number)).to_series()
