"""Weighted sums of a sparse table's rows, for batches of short queries."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from nightrec.recmodels.algorithms.sessions.log import Prefixes
from nightrec.recmodels.kernels import NO_ITEM, kernel
from nightrec.recmodels.kernels.top_k import select_top_k


class Query(NamedTuple):
    """A weighted set of table rows for each prefix.

    Attributes:
        rows: Row indices of shape (n_prefixes, width). Negative indices are padding.
        weights: The weight of each entry of `rows`.
    """

    rows: np.ndarray
    weights: np.ndarray

    @classmethod
    def concatenate_queries(cls, *queries: Query) -> Query:
        """Return the query whose result is the sum of the results of `queries`."""
        return cls(*(np.concatenate(arrays, axis=1) for arrays in zip(*queries, strict=True)))

    def to_kernel_arrays(self) -> tuple[np.ndarray, np.ndarray]:
        """Return `rows` and `weights` in the one layout that the kernels are compiled for."""
        return np.array(self.rows, np.int32, order="C"), np.array(
            self.weights, np.float32, order="C"
        )


def multiply_query(query: Query, table: sparse.csr_array, excluded: Prefixes) -> sparse.csr_array:
    """Return `query @ table` with unsorted indices, and without each row's `excluded` items."""
    rows, weights = query.to_kernel_arrays()
    valid_rows = rows[rows >= 0]
    capacity = int((table.indptr[valid_rows + 1] - table.indptr[valid_rows]).sum())
    indptr, indices, values = _multiply_query(
        rows,
        weights,
        table.indptr,
        table.indices,
        table.data,
        excluded.indptr.astype(np.int64, copy=False),
        excluded.item.astype(np.int32, copy=False),
        table.shape[1],
        capacity,
    )
    return sparse.csr_array((values, indices, indptr), (len(rows), table.shape[1]))


def gather_query(
    query: Query, table: sparse.csr_array, columns: np.ndarray, values: np.ndarray | None = None
) -> np.ndarray:
    """Return the entries of `query @ table` at `columns`, for each channel of `values`.

    Args:
        query: The rows to sum.
        table: The sparse table.
        columns: Column indices of shape (n_prefixes, n_columns). A negative index yields 0.
        values: float32 of shape (n_entries, n_channels), which replaces `table.data`.

    Returns:
        float32 of shape (n_channels, n_prefixes, n_columns).
    """
    if values is None:
        values = table.data[:, None]
    return _gather_query(
        *query.to_kernel_arrays(),
        table.indptr,
        table.indices,
        np.ascontiguousarray(values),
        np.ascontiguousarray(columns, np.int32),
        table.shape[1],
    )


def prune_rows(matrix: sparse.csr_array, count: int) -> sparse.csr_array:
    """Return the `count` largest positive entries of each row of `matrix`, largest first."""
    top = select_top_k(matrix, count, floor=0)
    is_valid = top.items != NO_ITEM
    indptr = np.r_[0, is_valid.sum(axis=1).cumsum()].astype(np.int32)
    return sparse.csr_array((top.scores[is_valid], top.items[is_valid], indptr), matrix.shape)


def scale_rows(matrix: sparse.csr_array, factors: np.ndarray) -> sparse.csr_array:
    """Multiply each row of `matrix` by its element of `factors`, preserving the entry order."""
    values = (matrix.data * factors.repeat(np.diff(matrix.indptr))).astype(np.float32)
    return sparse.csr_array((values, matrix.indices, matrix.indptr), matrix.shape)


@kernel
def _multiply_query(
    rows: np.ndarray,
    weights: np.ndarray,
    indptr: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    excluded_indptr: np.ndarray,
    excluded: np.ndarray,
    column_count: int,
    capacity: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    result_indptr = np.zeros(len(rows) + 1, np.int32)
    result_indices = np.empty(capacity, np.int32)
    # The element at `capacity` receives the terms of the excluded columns.
    result_values = np.empty(capacity + 1, np.float32)
    # A slot before the start of the current prefix is stale, so no reset is needed.
    slots = np.full(column_count, -1, np.int32)
    size = 0
    for prefix in range(len(rows)):
        excluded_columns = excluded[excluded_indptr[prefix] : excluded_indptr[prefix + 1]]
        _assign_slots(slots, excluded_columns, capacity)
        for position, row in enumerate(rows[prefix]):
            if row < 0:
                continue
            for entry in range(indptr[row], indptr[row + 1]):
                column = indices[entry]
                if slots[column] < result_indptr[prefix]:
                    slots[column] = size
                    result_indices[size] = column
                    result_values[size] = 0
                    size += 1
                result_values[slots[column]] += weights[prefix, position] * values[entry]
        _assign_slots(slots, excluded_columns, -1)
        result_indptr[prefix + 1] = size
    return result_indptr, result_indices[:size], result_values[:size]


@kernel
def _assign_slots(slots: np.ndarray, columns: np.ndarray, slot: int) -> None:
    for column in columns:
        if column >= 0:
            slots[column] = slot


@kernel
def _gather_query(
    rows: np.ndarray,
    weights: np.ndarray,
    indptr: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    columns: np.ndarray,
    column_count: int,
) -> np.ndarray:
    channel_count = values.shape[1]
    result = np.zeros((channel_count, len(rows), columns.shape[1]), np.float32)
    # Slot 0 receives the terms of the columns that were not requested. Negative columns index the
    # extra element of `slots`, which no entry of the table has.
    slots = np.zeros(column_count + 1, np.int32)
    for prefix in range(len(rows)):
        sums = np.zeros((columns.shape[1] + 1, channel_count), np.float32)
        for index, column in enumerate(columns[prefix]):
            slots[max(column, -1)] = index + 1
        for position, row in enumerate(rows[prefix]):
            if row < 0:
                continue
            for entry in range(indptr[row], indptr[row + 1]):
                slot = slots[indices[entry]]
                for channel in range(channel_count):
                    sums[slot, channel] += weights[prefix, position] * values[entry, channel]
        for index, column in enumerate(columns[prefix]):
            for channel in range(channel_count):
                result[channel, prefix, index] = sums[slots[max(column, -1)], channel]
        for column in columns[prefix]:
            slots[max(column, -1)] = 0
    return result
