"""Nearest neighbours among the columns of a sparse matrix, by cosine similarity."""

import numpy as np
from scipy import sparse

from nightrec.recmodels.kernels.arrays import CsrArrays, to_canonical_csr
from nightrec.recmodels.kernels.compute import Compute, split_into_slices
from nightrec.recmodels.kernels.simd import kernel
from nightrec.recmodels.kernels.top_k import NO_ITEM, insert_sorted

# The approximate number of blocks for the thread pool, subject to the minimum block size.
_TARGET_BLOCK_COUNT = 64
_MIN_BLOCK_COLUMNS = 256
# Added to each product, because a sum of exactly zero marks a column as not yet visited.
_VISITED_EPSILON = np.float32(1e-30)


def find_nearest_neighbours(
    x: sparse.csr_array, norms: np.ndarray, columns: np.ndarray, k: int, compute: Compute
) -> sparse.csr_array:
    """Find the `k` nearest neighbours of each of `columns` among the other columns of `x`.

    The similarity of columns i and j is `x[:, i] @ x[:, j] / (norms[i] * norms[j])`.

    Args:
        x: A non-negative matrix of shape (n_rows, n_columns).
        norms: Shape (n_columns,). The Euclidean norms yield the cosine. Larger values shrink the
            similarity.
        columns: The indices of the columns whose neighbours are needed.
        k: The maximum number of neighbours of a column.
        compute: The thread budget.

    Returns:
        Shape (n_columns, n_columns). Row i has the `k` largest positive similarities of column i,
        and is empty if i is not in `columns`.
    """
    column_count = x.shape[1]
    by_column = CsrArrays.from_matrix(x.tocsc())
    by_row = CsrArrays.from_matrix(x)
    norms = norms.astype(np.float32)
    block_size = max(_MIN_BLOCK_COLUMNS, len(columns) // _TARGET_BLOCK_COUNT)
    blocks = split_into_slices(len(columns), block_size) or [slice(0)]
    results = compute.map(
        lambda block: _find_block_neighbours(by_column, by_row, norms, columns[block], k), blocks
    )
    neighbours, cosines = (np.vstack(arrays) for arrays in zip(*results, strict=True))
    is_valid = neighbours != NO_ITEM
    coordinates = (columns[np.nonzero(is_valid)[0]].astype(np.int32), neighbours[is_valid])
    shape = (column_count, column_count)
    return to_canonical_csr(sparse.coo_array((cosines[is_valid], coordinates), shape))


@kernel
def _find_block_neighbours(
    by_column: CsrArrays, by_row: CsrArrays, norms: np.ndarray, columns: np.ndarray, k: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the top `k` neighbours of `columns` and their cosines, in descending order.

    Both arrays have shape (len(columns), k).
    """
    neighbours = np.full((len(columns), k), NO_ITEM, np.int32)
    cosines = np.zeros((len(columns), k), np.float32)
    sums = np.zeros(len(norms), np.float32)
    visited = np.empty(len(norms) + 1, np.uint32)
    for index, column in enumerate(columns):
        visited_count = np.uint64(0)
        for column_entry in range(by_column.indptr[column], by_column.indptr[column + 1]):
            row = by_column.indices[column_entry]
            for row_entry in range(by_row.indptr[row], by_row.indptr[row + 1]):
                neighbour = by_row.indices[row_entry]
                # A branch-free append: the count advances only on the first visit.
                visited[visited_count] = neighbour
                visited_count += np.uint64(sums[neighbour] == 0)
                term = by_column.values[column_entry] * by_row.values[row_entry]
                sums[neighbour] += term + _VISITED_EPSILON
        for neighbour in visited[:visited_count]:
            cosine = sums[neighbour] / (norms[column] * norms[neighbour])
            sums[neighbour] = 0
            if cosine > cosines[index, k - 1] and neighbour != column:
                insert_sorted(neighbours[index], cosines[index], np.int64(neighbour), cosine)
    return neighbours, cosines
