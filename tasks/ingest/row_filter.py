"""The SQL condition `logs.where`, applied to columns that are read as text."""

from dataclasses import replace
from typing import Self

import polars as pl

from nightrec.schemas import Config, ConfigError
from nightrec.schemas.column_types import ColumnType, to_local_times
from nightrec.schemas.columns import normalize_column_name
from nightrec.schemas.config import LogsConfig
from nightrec.schemas.parsing import ids, values
from nightrec.schemas.parsing.date_order import get_order_from_format
lazy from nightrec.schemas.expressions import Expression, TypedExpression, TypeMismatchError

# The zeros that end a decimal fraction, so that 10.50 and 10.5 can be compared as text.
_TRAILING_ZEROS = r"^(-?\d+)\.0+$|^(-?\d+\.\d*?[1-9])0+$"


class RowFilter:
    """A SQL row filter whose column types depend on the config alone, and not on the rows.

    A column has the type that `logs.types` declares, or else the type that the condition implies:
    `Quantity > 0` reads numbers, and `Code = '007'` reads text. The time column is a local time,
    regardless of its format in the file, unless it is compared with a number.

    Args:
        logs: Has the condition, the declared types and the time column.
        timezone: The zone of the dates in the condition.

    Attributes:
        names: The columns that the condition reads.

    Raises:
        ConfigError: If the condition is invalid, or does not match the types.
    """

    def __init__(self, logs: LogsConfig, timezone: str) -> None:
        try:
            expression = Expression(logs.where or "", "condition")
        except ValueError as error:
            raise ConfigError(
                f"logs.where is not a SQL condition: {str(error).partition('. Write')[0]}.",
                hint='Write it like Quantity > 0, with double quotes around a name like "order".',
            ) from None
        self.names = expression.names
        self._timezone = timezone
        time_name = normalize_column_name(logs.time or "")
        self._time_column = next(
            (name for name in self.names if normalize_column_name(name) == time_name), None
        )
        self._untyped_names: set[str] = set()
        try:
            self._condition = self._bind_types(expression, logs)
        except TypeMismatchError as error:
            raise ConfigError(
                f"logs.where does not match its columns' types: {error}.",
                hint="Compare each column with either numbers or 'quoted text', write dates as "
                "'2026-01-31', or declare the column in logs.types.",
            ) from None

    @classmethod
    def from_config(cls, config: Config) -> Self | None:
        """Create the filter for `logs.where`, or return None if `logs.where` is unset."""
        logs = config.logs
        return cls(logs, logs.timezone or config.timezone) if logs.where else None

    def apply(
        self, rows: pl.DataFrame, instants: pl.Series, decimal_comma: bool
    ) -> tuple[pl.Series, pl.Series]:
        """Evaluate the SQL condition on `rows`.

        Args:
            rows: The columns `names`, unparsed.
            instants: The parsed time of each row, in UTC.
            decimal_comma: Whether a comma in a number is the decimal separator.

        Returns:
            A mask of the rows that pass, and a mask of the rows with a value that does not fit its
            column's type.
        """
        typed_columns = {}
        is_unreadable = pl.repeat(False, len(rows), eager=True)
        for name, column_type in self._condition.types.items():
            if name == self._time_column and column_type.name == "date":
                typed_columns[name] = to_local_times(instants, self._timezone)
                is_unreadable |= instants.is_null()
            elif column_type.name == "number":
                numbers = values.parse_numbers_or_booleans(rows[name], decimal_comma)
                numbers = values.fill_durations(numbers, rows[name])
                typed_columns[name] = numbers.fill_nan(None)
                is_unreadable |= numbers.is_nan().fill_null(False)
            else:
                text = values.to_text(rows[name])
                if name in self._untyped_names:
                    text = text.str.replace(_TRAILING_ZEROS, "${1}${2}")
                source_type = replace(column_type, decimal_comma=decimal_comma)
                typed_columns[name] = source_type.parse_text(text)
                is_unreadable |= _find_unfit_values(text, typed_columns[name])
        passes = self._condition.evaluate(pl.DataFrame(typed_columns))
        return passes.fill_null(False), is_unreadable

    def _bind_types(self, expression: Expression, logs: LogsConfig) -> TypedExpression:
        base_type = ColumnType(
            "text",
            has_leading_zeros=True,
            date_order=get_order_from_format(logs.time_format or ""),
            has_times=True,
            timezone=self._timezone,
        )
        declared_names = {normalize_column_name(name): logs.types[name] for name in logs.types}
        types = {
            name: replace(base_type, name=declared_names[normalize_column_name(name)])
            for name in self.names
            if normalize_column_name(name) in declared_names
        }
        if self._time_column and self._time_column not in types:
            implied_types = expression.find_implied_types(types, ordering_default=None)
            if implied_types.get(self._time_column) not in ("integer", "number"):
                types[self._time_column] = replace(base_type, name="date")
        for name, type_name in expression.find_implied_types(types).items():
            # A flag may also be a count, and a Boolean word is also read as a number.
            types[name] = replace(base_type, name="number" if type_name == "boolean" else type_name)
        self._untyped_names = set(self.names) - types.keys()
        return expression.bind_types(types)


def _find_unfit_values(text: pl.Series, parsed: pl.Series) -> pl.Series:
    """Return a mask of the values of `text` that are not missing, but are null in `parsed`."""
    is_unparsed = parsed.is_null() & text.is_not_null()
    if not is_unparsed.any():
        return is_unparsed
    return is_unparsed & ids.normalize_ids(text).is_not_null()
