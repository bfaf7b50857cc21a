"""The types of attribute columns: their inference from text, and the parsing of text by them.

Tables are stored as text. A column's type, and the format in which the column spells that type,
are inferred once. After that, the result for a value is independent of the column's other values.
The only later change is `widen_column_type`, which preserves each value that already fitted.
"""

from dataclasses import dataclass, replace
from typing import Self

import polars as pl

from nightrec.schemas.columns import TypeName
from nightrec.schemas.parsing import date_order, time_formats, times, values
from nightrec.schemas.parsing.date_order import DateOrder
from nightrec.schemas.parsing.ids import NULL_TOKENS

DTYPES: dict[TypeName, pl.DataType] = {
    "integer": pl.Int128(),  # Holds signed and unsigned 64-bit ids.
    "number": pl.Float64(),
    "date": pl.Datetime("us"),  # Local time.
    "boolean": pl.Boolean(),
    "text": pl.String(),
    "tags": pl.List(pl.String),
}
# Lower-case spellings of a missing value. Inference ignores them, and they remain valid as text.
PLACEHOLDERS = frozenset(
    {token.lower() for token in NULL_TOKENS}
    | {"na", "n.a.", "unknown", "missing", "not available", "tbd", "?", "--", "0000-00-00"}
    | {"#div/0!", "#num!", "#null!"}
)
MAX_EXACT_FLOAT = 2**53  # Up to this magnitude, a float represents every integer.

# A column is parsed as a type only if this many of its values match the type's pattern.
_PROBE_SIZE = 100
_PROBE_PATTERNS: dict[TypeName, str] = {
    "integer": r"^[\d\W]+$",
    "number": r"^[\d\WeE]+$",
    "boolean": r"^[\w.]{1,5}$",
    # A version such as 1.2.10 does not match.
    "date": r"\d{4}\W|\W\d{4}|^\d{8}T|\d[-/ ]\w+[-/ ]\d|\d\d\.\d\d\.\d\d",
}
_LEADING_ZERO = r"^[+-]?0\d"
_CURRENCY_SYMBOL = r"\p{Sc}"
_ZERO_FRACTION = r"[.,]0+$"
_UNAMBIGUOUS_DECIMAL_COMMA = r",(\d{1,2}|\d{4,})\)?-?$|\..*,|^-?(0|\d{4,}),|^\d{1,3}(\.\d{3}){2,}$"
_UNAMBIGUOUS_DECIMAL_POINT = r"\.(\d{1,2}|\d{4,})\)?-?$|,.*\.|^-?(0|\d{4,})\.|^\d{1,3}(,\d{3}){2,}$"
_GROUPED_INTEGER = r"^[+-]?[1-9]\d{{0,2}}([{separators}]\d{{3}})+$"


@dataclass(frozen=True)
class ColumnType:
    """The type of a column, and the format of its values.

    Attributes:
        name: The type.
        decimal_comma: Whether a comma is the decimal separator. If None, `1,234` does not fit.
        has_leading_zeros: Whether `007` is a number. Otherwise it is a code, and does not fit.
        currency_symbol: The symbol that may precede or follow a number. Any other does not fit.
        date_order: The field order of dates such as 03/04/2026. If None, they do not fit.
        has_times: Whether a date's text form includes the clock time.
        is_orderable: Whether text may be compared with `<`. It is false for text that may be
            meant as numbers or dates, whose alphabetical order would be wrong.
        list_separator: The separator of tags.
        timezone: The zone to which a time with an offset is converted.
    """

    name: TypeName
    decimal_comma: bool | None = None
    has_leading_zeros: bool = False
    currency_symbol: str | None = None
    date_order: DateOrder | None = None
    has_times: bool = False
    is_orderable: bool = True
    list_separator: str = "|"
    timezone: str = "UTC"

    def parse_text(self, text: pl.Series) -> pl.Series:
        """Convert `text` to `DTYPES[self.name]`, with null for a value that does not fit."""
        text = text.cast(pl.String).str.strip_chars().replace("", None)
        match self.name:
            case "text":
                return text
            case "tags":
                return self._parse_tags(text)
            case "boolean":
                return values.parse_booleans(text)
            case "integer":
                return self._parse_integers(text)
            case "number":
                return self._parse_numbers(text)
            case "date":
                return self._parse_dates(text)

    def with_format_of(self, text: pl.Series) -> Self:
        """Return a copy with the format of the values `text`. A known `date_order` is retained."""
        if self.name in ("integer", "number"):
            symbols = text.str.extract(_CURRENCY_SYMBOL, 0).drop_nulls().unique()
            currency_symbol = symbols[0] if len(symbols) == 1 else None
            text = _strip_currency_symbol(text, currency_symbol)
            has_commas = text.str.contains(_UNAMBIGUOUS_DECIMAL_COMMA).any()
            has_points = text.str.contains(_UNAMBIGUOUS_DECIMAL_POINT).any()
            return replace(
                self,
                decimal_comma=self.decimal_comma if has_commas == has_points else has_commas,
                has_leading_zeros=text.str.contains(_LEADING_ZERO).any(),
                currency_symbol=currency_symbol,
            )
        if self.name == "date":
            order = self.date_order
            if not order and (numeric_dates := date_order.extract_numeric_dates(text)):
                order = date_order.infer_date_order(numeric_dates)
            has_times = self.has_times or text.str.contains(r"\d:\d\d").any()
            return replace(self, date_order=order, has_times=has_times)
        return self

    def lacks_date_order(self, text: pl.Series) -> bool:
        """Return whether `text` has dates such as 03/04/2026, and their order is unknown."""
        if self.name != "date" or self.date_order:
            return False
        return bool(date_order.extract_numeric_dates(text))

    def _parse_tags(self, text: pl.Series) -> pl.Series:
        tag = pl.element().str.strip_chars()
        tags = text.str.split(self.list_separator).list.eval(tag.filter(tag != ""))
        return _mask_values(tags, tags.list.len() == 0)

    def _parse_integers(self, text: pl.Series) -> pl.Series:
        text = self._normalize_number_text(text)
        integers = text.cast(pl.Int128, strict=False)
        if integers.null_count() == text.null_count():
            return integers
        # 1,000 and 1.000 are integers under either decimal separator, but different ones.
        decimal_separator = "," if self.decimal_comma else r"\."
        text = text.str.replace(rf"{decimal_separator}0+$|[.,]00?$", "")
        return text.cast(pl.Int128, strict=False)

    def _parse_numbers(self, text: pl.Series) -> pl.Series:
        text = self._normalize_number_text(text)
        numbers = values.parse_numbers(text, bool(self.decimal_comma))
        integers = text.cast(pl.Int128, strict=False)
        is_rounded = (numbers.cast(pl.Int128, strict=False) != integers).fill_null(False)
        return _mask_values(numbers, is_rounded | ~numbers.is_finite())

    def _normalize_number_text(self, text: pl.Series) -> pl.Series:
        """Remove the currency symbol and integers' digit grouping, and replace codes by null."""
        text = _strip_currency_symbol(text, self.currency_symbol)
        if not self.has_leading_zeros:
            text = _mask_values(text, text.str.contains(_LEADING_ZERO))
        separators = " '\u00a0\u202f" + {None: "", True: ".", False: ","}[self.decimal_comma]
        is_grouped = text.str.contains(_GROUPED_INTEGER.format(separators=separators))
        if not is_grouped.any():
            return text
        return text.str.replace_all(f"[{separators}]", "").zip_with(is_grouped, text)

    def _parse_dates(self, text: pl.Series) -> pl.Series:
        distinct = text.drop_nulls().unique()
        if distinct.is_empty():
            return pl.Series(text.name, dtype=DTYPES["date"]).extend_constant(None, len(text))
        parsed = self._parse_distinct_dates(distinct)
        return text.replace_strict(distinct, parsed, default=None, return_dtype=DTYPES["date"])

    def _parse_distinct_dates(self, text: pl.Series) -> pl.Series:
        """Parse `text` as the log's times are parsed, but with no limit on a written year."""
        if not self.date_order:
            text = _mask_values(text, text.str.contains(date_order.NUMERIC_DATE))
        order = self.date_order or "dmy"
        normalized = text.str.replace_all(r"\s+", " ").str.to_lowercase()
        instants, is_naive = time_formats.parse_time_text(normalized, order)
        naive_times = instants.dt.replace_time_zone(None)
        local_times = naive_times.zip_with(is_naive, to_local_times(instants, self.timezone))
        unparsed = _mask_values(text, local_times.is_not_null())
        if unparsed.count():  # Such as Unix times and spreadsheet serial days.
            instants = times.parse_instants(unparsed, self.timezone, None, lambda: order)
            local_times = local_times.fill_null(to_local_times(instants, self.timezone))
        return local_times.cast(DTYPES["date"])


def to_local_times(instants: pl.Series, timezone: str) -> pl.Series:
    """Convert `instants` to the naive times in `timezone`, which the type `date` holds."""
    return instants.dt.convert_time_zone(timezone).dt.replace_time_zone(None)


def infer_decimal_comma(rows: pl.DataFrame) -> bool | None:
    """Return whether the text table `rows` has decimal commas, or None if it has both or none."""
    has_commas, has_points = (
        any(column.str.contains(rf"^-?\d+{separator}\d\d?$").any() for column in rows)
        for separator in (",", r"\.")
    )
    return None if has_commas == has_points else has_commas


def select_informative_values(text: pl.Series) -> pl.Series:
    """Return the distinct stripped values of `text` that are neither blank nor placeholders."""
    distinct = text.drop_nulls().unique().str.strip_chars()
    return distinct.filter(~distinct.str.to_lowercase().is_in(PLACEHOLDERS))


def infer_column_type(text: pl.Series, text_type: ColumnType) -> ColumnType | None:
    """Infer the first type that every value of `text` fits, ignoring `PLACEHOLDERS`.

    Args:
        text: The column.
        text_type: The type `text`, with the table's `list_separator`, `timezone`, any
            configured `date_order`, and the `decimal_comma` to assume if `text` does not show it.

    Returns:
        The type, or None if the column has no informative value.
    """
    distinct = select_informative_values(text)
    if distinct.is_empty():
        return None
    candidate_names: list[TypeName] = ["integer", "number", "boolean", "date"]
    if distinct.str.contains(_ZERO_FRACTION).any():
        candidate_names[:2] = ["number", "integer"]  # A price of 12.00 may later be 12.50.
    for name in candidate_names:
        if not distinct.head(_PROBE_SIZE).str.contains(_PROBE_PATTERNS[name]).all():
            continue
        candidate = replace(text_type, name=name).with_format_of(distinct)
        if not candidate.has_leading_zeros and _fits_all_values(candidate, distinct):
            return candidate
    if distinct.str.contains(text_type.list_separator, literal=True).any():
        return replace(text_type, name="tags")
    return replace(text_type, is_orderable=_is_alphabetical(distinct))


def widen_column_type(column_type: ColumnType, text: pl.Series) -> ColumnType:
    """Return the inferred `column_type`, or a wider type if the later values `text` require one.

    Text becomes tags if a value has the separator. An integer becomes a number if a value has a
    fraction, and every value is exact as a number.
    """
    if column_type.name == "text":
        has_separator = text.str.contains(column_type.list_separator, literal=True).any()
        return replace(column_type, name="tags") if has_separator else column_type
    if column_type.name != "integer" or not text.str.contains(r"[.,]\d").any():
        return column_type
    distinct = select_informative_values(text)
    number_type = replace(column_type, name="number")
    if column_type.decimal_comma is None:
        decimal_comma = column_type.with_format_of(distinct).decimal_comma
        number_type = replace(number_type, decimal_comma=decimal_comma)
    numbers = number_type.parse_text(distinct)
    has_fraction = (numbers != numbers.floor()).any()
    return (
        number_type if has_fraction and is_exact_as_number(number_type, distinct) else column_type
    )


def is_exact_as_number(column_type: ColumnType, text: pl.Series) -> bool:
    """Return whether the type `number` represents every integer of `text` exactly."""
    integers = replace(column_type, name="integer").parse_text(text)
    return integers.cast(pl.Float64).abs().lt(MAX_EXACT_FLOAT).all()


def _strip_currency_symbol(text: pl.Series, symbol: str | None) -> pl.Series:
    if not symbol:
        return text
    return text.str.replace(rf"^([+-]?)[{symbol}]\s*|\s*[{symbol}]$", "${1}")


def _fits_all_values(column_type: ColumnType, text: pl.Series) -> bool:
    """Return whether all of `text` fits `column_type`, in some date order if that is unknown."""
    if column_type.name != "date":
        return not column_type.parse_text(text).has_nulls()
    if text.cast(pl.Float64, strict=False).count():
        return False  # A number is a date only if it is declared as one.
    if not text.str.contains(_PROBE_PATTERNS["date"]).all():
        return False
    fits = pl.repeat(False, len(text), eager=True)
    orders: list[DateOrder] = ["dmy", "mdy", "ymd"]
    for order in [column_type.date_order] if column_type.date_order else orders:
        fits |= replace(column_type, date_order=order).parse_text(text).is_not_null()
        if fits.all():
            return True
    return False


def _is_alphabetical(distinct: pl.Series) -> bool:
    """Return whether `distinct` has no digits, or only codes of one shape, like `R1` or `007`."""
    if not distinct.str.contains(r"\d").any():
        return True
    shapes = distinct.str.replace_all(r"\p{L}", "a").str.replace_all(r"\d", "9")
    return shapes.n_unique() == 1 and not shapes.str.contains(r"^-|^99?\W").any()


def _mask_values(column: pl.Series, is_masked: pl.Series) -> pl.Series:
    if not is_masked.any():
        return column
    return pl.select(pl.when(~is_masked).then(column)).to_series().alias(column.name)
