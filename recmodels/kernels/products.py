"""Sparse matrix products whose cost per row is proportional to the number of non-zero terms."""

import numpy as np
from scipy import sparse

from nightrec.recmodels.kernels.arrays import CsrArrays
from nightrec.recmodels.kernels.simd import kernel

_NO_ROW = -1


def product(left: sparse.csr_array, right: sparse.csr_array) -> sparse.csr_array:
    """Compute `left @ right` as a float32 sparse matrix.

    A row's indices are not sorted. The indices are in order of first occurrence during the
    multiplication, which does not depend on the other rows of `left`.
    """
    left_arrays = CsrArrays.from_matrix(left)
    column_count = right.shape[1]
    capacity = int(_estimate_max_entries(left_arrays, right.indptr.astype(np.int64), column_count))
    # The kernel's branch-free append writes one element past the last entry.
    indices = np.empty(capacity + 1, np.int32)
    values = np.empty(capacity + 1, np.float32)
    indptr = _multiply_rows(
        left_arrays, CsrArrays.from_matrix(right), column_count, indices, values
    )
    entry_count = indptr[-1]
    return sparse.csr_array(
        (values[:entry_count], indices[:entry_count], indptr), shape=(left.shape[0], column_count)
    )


def gather_entries(
    scores: np.ndarray | sparse.csr_array, rows: np.ndarray, items: np.ndarray
) -> np.ndarray:
    """Return `scores[rows, items]` for a dense or a sparse matrix.

    For a sparse matrix, an item of `NO_ITEM` yields 0, and the lookup is fastest when equal rows
    are adjacent.
    """
    if isinstance(scores, np.ndarray):
        return scores[rows, items]
    return _gather_sparse_entries(
        CsrArrays.from_matrix(scores),
        rows.astype(np.int64),
        items.astype(np.int32),
        scores.shape[1],
    )


def compute_row_dot_products(
    left: sparse.csr_array, right: sparse.csr_array, rows: np.ndarray, items: np.ndarray
) -> np.ndarray:
    """Return `(left @ right.T)[rows, items]` as float32, without computing the other entries."""
    return _compute_row_dot_products(
        CsrArrays.from_matrix(left),
        CsrArrays.from_matrix(right),
        rows.astype(np.int64),
        items.astype(np.int32),
        left.shape[1],
    )


@kernel
def _estimate_max_entries(left: CsrArrays, right_indptr: np.ndarray, column_count: int) -> int:
    """Return an upper bound on the entry count of a product, from `left` and `right_indptr`."""
    total = 0
    for row in range(len(left.indptr) - 1):
        term_count = 0
        for right_row in left.indices[left.indptr[row] : left.indptr[row + 1]]:
            term_count += right_indptr[right_row + 1] - right_indptr[right_row]
        total += min(term_count, column_count)
    return total


@kernel
def _multiply_rows(
    left: CsrArrays, right: CsrArrays, column_count: int, indices: np.ndarray, values: np.ndarray
) -> np.ndarray:
    """Write the entries of `left @ right` to `indices` and `values`, and return the `indptr`."""
    indptr = np.zeros(len(left.indptr), np.int32)
    entry_count = np.uint64(0)
    sums = np.zeros(column_count, np.float32)
    last_row = np.full(column_count, _NO_ROW, np.int32)  # The last row that reached each column.
    for row in range(len(indptr) - 1):
        for left_entry in range(left.indptr[row], left.indptr[row + 1]):
            right_row = left.indices[left_entry]
            factor = left.values[left_entry]
            for right_entry in range(right.indptr[right_row], right.indptr[right_row + 1]):
                column = right.indices[right_entry]
                # A branch-free append: the count advances only if the column is new in this row.
                indices[entry_count] = column
                entry_count += np.uint64(last_row[column] != row)
                last_row[column] = row
                sums[column] += factor * right.values[right_entry]
        for entry in range(np.uint64(indptr[row]), entry_count):
            column = np.uint32(indices[entry])
            values[entry] = sums[column]
            sums[column] = 0
        indptr[row + 1] = entry_count
    return indptr


@kernel
def _scatter_row(matrix: CsrArrays, row: int, previous_row: int, dense: np.ndarray) -> None:
    """Replace `previous_row`, which may be `_NO_ROW`, with `row` in the buffer `dense`."""
    if previous_row >= 0:
        for entry in range(matrix.indptr[previous_row], matrix.indptr[previous_row + 1]):
            dense[matrix.indices[entry]] = 0
    for entry in range(matrix.indptr[row], matrix.indptr[row + 1]):
        dense[matrix.indices[entry]] = matrix.values[entry]


@kernel
def _gather_sparse_entries(
    matrix: CsrArrays, rows: np.ndarray, columns: np.ndarray, column_count: int
) -> np.ndarray:
    values = np.empty(len(rows), np.float32)
    dense = np.zeros(column_count + 1, np.float32)  # NO_ITEM, -1, reads the extra last element.
    previous_row = _NO_ROW
    for index, row in enumerate(rows):
        if row != previous_row:
            _scatter_row(matrix, row, previous_row, dense)
        values[index] = dense[columns[index]]
        previous_row = row
    return values


@kernel
def _compute_row_dot_products(
    left: CsrArrays,
    right: CsrArrays,
    left_rows: np.ndarray,
    right_rows: np.ndarray,
    column_count: int,
) -> np.ndarray:
    dot_products = np.zeros(len(left_rows), np.float32)
    dense = np.zeros(column_count, np.float32)
    previous_row = _NO_ROW
    for index, row in enumerate(left_rows):
        if row != previous_row:
            _scatter_row(left, row, previous_row, dense)
        previous_row = row
        total = np.float32(0)
        for entry in range(right.indptr[right_rows[index]], right.indptr[right_rows[index] + 1]):
            total += dense[right.indices[entry]] * right.values[entry]
        dot_products[index] = total
    return dot_products
