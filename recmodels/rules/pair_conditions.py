"""Evaluation of a condition for all pairs of two tables, as bitsets and without a cross join.

One table, users or items, provides the *columns* of a mask, and is indexed once. Any batch of the
other table then provides the *rows*. `AND`, `OR` and `NOT` become operations on bitsets, and a
comparison of a user's value with an item's becomes a slice of the sorted columns. Only another
predicate that reads both tables, such as `abs(item.size - user.size) < 2`, is evaluated for each
pair of distinct values.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Literal, NamedTuple

import numpy as np
import polars as pl

from nightrec.recmodels.kernels import split_into_slices
from nightrec.recmodels.kernels.bitsets import RangeBitsets, pack_bits
from nightrec.schemas.expressions import Comparison, TypedExpression
from nightrec.schemas.expressions.syntax import MIRRORED_OPERATORS

# Takes typed rows, and returns for each the bitset of the columns that satisfy a condition.
type BitsetFunction = Callable[[pl.DataFrame], np.ndarray]

_BLOCK_CELLS = 1 << 21  # Pairs of distinct values that are evaluated at once.
_INDEX = "(index)"
_KEY = "(key)"


class RowGroups(NamedTuple):
    """The distinct rows of a frame, and for each original row the index of its distinct row."""

    distinct_rows: pl.DataFrame
    group_indices: np.ndarray

    @classmethod
    def from_frame(cls, frame: pl.DataFrame) -> RowGroups:
        """Group the rows of `frame` by exact equality. A null equals a null."""
        if frame.height < 2:
            return cls(frame, np.zeros(frame.height, np.int32))
        first_equal_row = pl.col(_INDEX).first().over(frame.columns)
        first_equal_rows = frame.with_row_index(_INDEX).select(first_equal_row).to_series()
        first_rows, group_indices = np.unique(first_equal_rows.to_numpy(), return_inverse=True)
        return cls(frame[first_rows], group_indices.astype(np.int32))


def compile_conjunction(
    conditions: Sequence[TypedExpression], columns: pl.DataFrame
) -> BitsetFunction:
    """Index `columns` for the evaluation of `conditions`, which must all be true and not null.

    Args:
        conditions: At least one condition.
        columns: The typed values of one table, with a row for each column of the mask. The rows
            that are passed to the result must have the other names that `conditions` read.
    """
    operands = [_compile_condition(condition, columns, True) for condition in conditions]
    return partial(_combine_operands, operator.and_, operands)


def expand_groups(table: np.ndarray, column_groups: np.ndarray) -> np.ndarray:
    """Return the bitsets of `table[:, column_groups]`, computed once for each distinct row."""
    row_keys = pl.Series(_KEY, [row.tobytes() for row in pack_bits(table)], pl.Binary)
    groups = RowGroups.from_frame(row_keys.to_frame()).group_indices
    _, first_rows = np.unique(groups, return_index=True)
    return pack_bits(table[first_rows].take(column_groups, axis=1))[groups]


def _compile_condition(
    condition: TypedExpression, columns: pl.DataFrame, expected: bool
) -> BitsetFunction:
    """Compile the test of whether `condition` equals `expected`. A null equals neither value."""
    column_names = [name for name in condition.types if name in columns]
    if len(column_names) == len(condition.types):
        bitset = pack_bits(_test_rows(condition, columns, expected))
        return lambda rows: np.broadcast_to(bitset, (rows.height, len(bitset)))
    if not column_names:
        all_columns = pack_bits(np.ones(columns.height, bool))
        return lambda rows: all_columns * _test_rows(condition, rows, expected)[:, None]
    match condition.split_connective():
        case "NOT", [operand]:
            return _compile_condition(operand, columns, not expected)
        case connective, operands:
            # By De Morgan's laws, which also hold with nulls.
            combine = operator.and_ if (connective == "AND") == expected else operator.or_
            functions = [_compile_condition(operand, columns, expected) for operand in operands]
            return partial(_combine_operands, combine, functions)
    if comparison := condition.split_comparison():
        return _SortedComparison(comparison, columns, expected)
    column_groups = RowGroups.from_frame(columns[column_names])
    return partial(_evaluate_cross_join, condition, column_groups, expected)


class _SortedComparison:
    """Evaluates a comparison by a binary search for each row's key in the columns' sorted keys."""

    def __init__(self, comparison: Comparison, columns: pl.DataFrame, expected: bool) -> None:
        self._operator, self._row_key, column_key = comparison
        if any(name in columns for name in self._row_key.types):
            self._operator = MIRRORED_OPERATORS[self._operator]
            self._row_key, column_key = column_key, self._row_key
        self._expected = expected
        keys = column_key.evaluate(columns)
        self._columns_with_key = pack_bits(keys.is_not_null().to_numpy())
        entries = _explode_keys(keys).sort(_KEY)
        self._sorted_keys = entries[_KEY]
        self._index = RangeBitsets.from_elements(entries[_INDEX].to_numpy(), columns.height)

    def __call__(self, rows: pl.DataFrame) -> np.ndarray:
        keys = self._row_key.evaluate(rows)
        if keys.dtype.is_nested():
            bitsets = np.zeros((len(keys), len(self._columns_with_key)), np.uint32)
            entries = _explode_keys(keys)
            row_indices, starts = np.unique(entries[_INDEX].to_numpy(), return_index=True)
            bitsets[row_indices] = np.bitwise_or.reduceat(self._match_keys(entries[_KEY]), starts)
        else:
            bitsets = self._match_keys(keys)
        if not self._expected:
            bitsets ^= self._columns_with_key
        if keys.has_nulls():
            bitsets[keys.is_null().to_numpy()] = 0
        return bitsets

    def _match_keys(self, keys: pl.Series) -> np.ndarray:
        """Return the bitset of the columns for which `key operator column` holds, for each key."""
        starts = np.zeros(len(keys), np.int64)
        stops = np.full(len(keys), len(self._sorted_keys))
        if self._operator in ("=", "<=", "<"):
            side: Literal["left", "right"] = "right" if self._operator == "<" else "left"
            starts = self._sorted_keys.search_sorted(keys, side).to_numpy()
        if self._operator in ("=", ">=", ">"):
            side = "left" if self._operator == ">" else "right"
            stops = self._sorted_keys.search_sorted(keys, side).to_numpy()
        return self._index.select_slices(starts, stops)


def _explode_keys(keys: pl.Series) -> pl.DataFrame:
    """Return the columns `_INDEX` and `_KEY`, with a row for each key or tag that is not null."""
    entries = keys.to_frame(_KEY).with_row_index(_INDEX)
    if keys.dtype.is_nested():
        entries = entries.explode(_KEY).unique(maintain_order=True)
    return entries.drop_nulls()


def _combine_operands(
    combine: Callable[[np.ndarray, np.ndarray], np.ndarray],
    operands: Sequence[BitsetFunction],
    rows: pl.DataFrame,
) -> np.ndarray:
    return reduce(combine, (operand(rows) for operand in operands))


def _evaluate_cross_join(
    condition: TypedExpression, columns: RowGroups, expected: bool, rows: pl.DataFrame
) -> np.ndarray:
    row_groups = RowGroups.from_frame(rows[[name for name in condition.types if name in rows]])
    left = row_groups.distinct_rows
    right = columns.distinct_rows
    table = np.empty((left.height, right.height), bool)
    for block in split_into_slices(left.height, max(_BLOCK_CELLS // right.height, 1)):
        pairs = left[block].join(right, how="cross", maintain_order="left_right")
        table[block] = _test_rows(condition, pairs, expected).reshape(-1, right.height)
    return expand_groups(table, columns.group_indices)[row_groups.group_indices]


def _test_rows(condition: TypedExpression, rows: pl.DataFrame, expected: bool) -> np.ndarray:
    return condition.evaluate(rows).eq_missing(expected).to_numpy()
