"""The encoding of a frame's columns as weighted rows of one embedding table.

Each column is a field. A sample has a fixed number of slots per field, and each slot contains a
table row index and a weight. A field's embedding is the weighted sum over the field's slots.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl

from nightrec.recmodels.data import UNKNOWN, lookup_indices, to_id_series
from nightrec.recmodels.kernels import kernel
from nightrec.schemas import DataError

MAX_FIELDS = 200
MAX_VALUES_PER_FIELD = 100_000
MAX_TAGS_PER_CELL = 16
# The table row for an out-of-vocabulary value. It is fixed at zero.
UNSEEN_ROW = 0

# In a low-cardinality numeric field, each frequent value also has a dedicated table row.
_MAX_DISTINCT_NUMBERS = 500
_MIN_FREQUENT_NUMBER_COUNT = 10
_KNOT_SLOT_COUNT = 2


class EncodedSamples(NamedTuple):
    """A batch of samples, encoded as embedding table row indices and weights.

    Attributes:
        rows: int32 of shape (n_samples, n_slots). Each slot's row of the embedding table.
        weights: float32 of the same shape. Each slot's weight.
    """

    rows: np.ndarray
    weights: np.ndarray


@dataclass(frozen=True)
class InputField:
    """The embedding table rows of one input column: the null row, knot rows, then value rows.

    A number is interpolated between two knots. A text value has one row, and a list of tags is the
    mean of its tags' rows.

    Attributes:
        name: The column's name.
        first: The index of the field's first row.
        slots: The number of slots that a sample fills.
        values: The sorted values that have a dedicated row: text, tags or frequent numbers.
        knots: The ascending knots of a numeric field. None for any other field.
    """

    name: str
    first: int
    slots: int
    values: pl.Series | None = None
    knots: np.ndarray | None = None

    @property
    def row_count(self) -> int:
        """The number of table rows that the field occupies."""
        knot_count = 0 if self.knots is None else len(self.knots)
        value_count = 0 if self.values is None else len(self.values)
        return 1 + knot_count + value_count

    def encode_column(self, column: pl.Series, rows: np.ndarray, weights: np.ndarray) -> None:
        """Encode `column` into the outputs `rows` and `weights`, of shape (slots, n_samples).

        Raises:
            DataError: If the field is numeric and `column` cannot be converted to numbers.
        """
        if self.knots is None:
            self._encode_categories(column, rows, weights)
            return
        # Writable float64 copies, so that the kernel is compiled for only one signature.
        numbers = np.array(_to_numbers(column), float)
        knots = np.array(self.knots, float)
        frequent_numbers = np.array([] if self.values is None else self.values.to_numpy(), float)
        _encode_numbers(numbers, knots, frequent_numbers, self.first, rows, weights)

    def _encode_categories(self, column: pl.Series, rows: np.ndarray, weights: np.ndarray) -> None:
        assert self.values is not None
        if column.dtype.is_nested():
            tags = column.cast(pl.List(pl.String)).list.drop_nulls().list.head(self.slots)
            # An empty list becomes one null.
            slot_counts = np.maximum(tags.list.len().fill_null(0).to_numpy().astype(np.int64), 1)
            column = tags.explode(empty_as_null=True, keep_nulls=True)
        else:
            slot_counts = np.ones(len(column), np.int64)
        column = to_id_series(column)
        value_indices = lookup_indices(self.values, column)
        table_rows = np.where(value_indices == UNKNOWN, UNSEEN_ROW, self.first + 1 + value_indices)
        table_rows[column.is_null().to_numpy()] = self.first
        samples = np.repeat(np.arange(len(slot_counts)), slot_counts)
        slots = np.arange(len(samples)) - (np.cumsum(slot_counts) - slot_counts)[samples]
        rows[slots, samples] = table_rows
        weights[slots, samples] = 1 / slot_counts[samples]


def fit_fields(frame: pl.DataFrame, bins: int) -> list[InputField]:
    """Build a field per column of `frame`, with at most `bins` knots if numeric or temporal.

    Raises:
        DataError: If `frame` has no columns, or more than `MAX_FIELDS`.
    """
    if not 0 < frame.width <= MAX_FIELDS:
        raise DataError(
            f"GCFM takes 1 to {MAX_FIELDS} columns, but frame has {frame.width}.",
            hint="Select the columns to use.",
        )
    fields = []
    first_row = UNSEEN_ROW + 1
    for column in frame:
        if column.dtype.is_numeric() or column.dtype.is_temporal():
            field = _fit_numeric_field(column, first_row, bins)
        else:
            field = _fit_categorical_field(column, first_row)
        fields.append(field)
        first_row += field.row_count
    return fields


def encode_samples(fields: list[InputField], frame: pl.DataFrame) -> EncodedSamples:
    """Encode each row of `frame`. The arrays are in Fortran order, so each slot is contiguous.

    Raises:
        DataError: If a field's column is missing, or a numeric field's column is not numeric.
    """
    if missing := [field.name for field in fields if field.name not in frame.columns]:
        raise DataError(f"frame lacks columns that GCFM was fitted on: {', '.join(missing)}.")
    shape = (sum(field.slots for field in fields), frame.height)
    rows = np.full(shape, UNSEEN_ROW, np.int32)
    weights = np.zeros(shape, np.float32)
    first_slot = 0
    for field in fields:
        slots = slice(first_slot, first_slot + field.slots)
        field.encode_column(frame[field.name], rows[slots], weights[slots])
        first_slot += field.slots
    return EncodedSamples(rows.T, weights.T)


def _fit_numeric_field(column: pl.Series, first_row: int, bins: int) -> InputField:
    numbers = _to_numbers(column)
    finite = numbers[np.isfinite(numbers)]
    distinct, counts = np.unique(finite if len(finite) else [0.0], return_counts=True)
    knots = distinct
    if len(distinct) > bins:
        knots = np.unique(np.quantile(finite, np.linspace(0, 1, bins), method="nearest"))
    frequent = distinct[counts >= _MIN_FREQUENT_NUMBER_COUNT]
    if len(distinct) <= _MAX_DISTINCT_NUMBERS and len(frequent) > 1:
        return InputField(column.name, first_row, _KNOT_SLOT_COUNT + 1, pl.Series(frequent), knots)
    return InputField(column.name, first_row, _KNOT_SLOT_COUNT, knots=knots)


def _fit_categorical_field(column: pl.Series, first_row: int) -> InputField:
    slot_count = 1
    values = column
    if column.dtype.is_nested():
        tags = column.cast(pl.List(pl.String))
        max_tag_count = tags.list.len().fill_null(0).to_numpy().max(initial=0)
        slot_count = int(np.clip(max_tag_count, 1, MAX_TAGS_PER_CELL))
        values = tags.explode()
    counts = to_id_series(values).drop_nulls().alias("value").value_counts()
    most_frequent = counts.sort("count", "value", descending=True).head(MAX_VALUES_PER_FIELD)
    return InputField(column.name, first_row, slot_count, values=most_frequent["value"].sort())


def _to_numbers(column: pl.Series) -> np.ndarray:
    """Convert `column` to floats, with NaN for null, and Unix seconds for a date or a datetime."""
    if column.dtype.is_float():
        return column.to_numpy()
    is_timestamp = column.dtype == pl.Date or isinstance(column.dtype, pl.Datetime)
    try:
        return (column.dt.epoch("s") if is_timestamp else column).cast(pl.Float64).to_numpy()
    except pl.exceptions.PolarsError:
        raise DataError(
            f"Column `{column.name}` was numeric in training, but now has type {column.dtype}."
        ) from None


@kernel
def _encode_numbers(
    numbers: np.ndarray,
    knots: np.ndarray,
    frequent_numbers: np.ndarray,
    first_row: int,
    rows: np.ndarray,
    weights: np.ndarray,
) -> None:
    """Encode `numbers`: the adjacent `knots` in slots 0 and 1, and any frequent value in slot 2.

    The loops over the samples are innermost and have no branches, so that they vectorise.
    """
    positions = np.zeros(len(numbers))  # The fractional knot index of each number.
    for knot in range(1, len(knots)):
        lower_knot = knots[knot - 1]
        slope = 1 / (knots[knot] - knots[knot - 1])
        for sample in range(len(numbers)):
            positions[sample] += min(max((numbers[sample] - lower_knot) * slope, 0.0), 1.0)
    for sample in range(len(numbers)):
        is_number = numbers[sample] == numbers[sample]  # NaN takes the null row, at offset 0.
        lower_offset = np.int32(positions[sample]) + 1 if is_number else 0
        rows[0, sample] = first_row + lower_offset
        rows[1, sample] = first_row + min(lower_offset + 1, len(knots))
        weights[1, sample] = positions[sample] + 1 - lower_offset if is_number else 0
        weights[0, sample] = 1 - weights[1, sample]
    if len(frequent_numbers):
        value_rows = np.zeros(len(numbers), np.int32)  # UNSEEN_ROW, unless a value matches.
        for index, value in enumerate(frequent_numbers):
            row = first_row + 1 + len(knots) + index
            for sample in range(len(numbers)):
                value_rows[sample] += (numbers[sample] == value) * row
        for sample in range(len(numbers)):
            rows[2, sample] = value_rows[sample]
            weights[2, sample] = 1
