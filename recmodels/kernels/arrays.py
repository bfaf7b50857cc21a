"""Sparse matrix conversions and array helpers for the compiled kernels."""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from nightrec.recmodels.kernels.simd import kernel
from nightrec.schemas import ConfigError, DataError

_CACHE_LINE_BYTES = 64
_FLOAT32_BYTES = 4


class CsrArrays(NamedTuple):
    """The arrays of a CSR matrix, in the fixed dtypes that kernels are compiled for.

    The index arrays are unsigned, so that numba emits no check for negative indices.

    Attributes:
        indptr: uint64. Row `r` occupies the entries `indptr[r]:indptr[r + 1]`.
        indices: uint32. The column of each entry.
        values: float32. The value of each entry.
    """

    indptr: np.ndarray
    indices: np.ndarray
    values: np.ndarray

    @classmethod
    def from_matrix(cls, matrix: sparse.sparray) -> CsrArrays:
        """Convert the CSR `matrix`, without copying int32 indices or float32 values.

        For a CSC matrix, the result represents the transpose.
        """
        indices = matrix.indices.astype(np.int32, copy=False).view(np.uint32)
        values = matrix.data.astype(np.float32, copy=False)
        return cls(matrix.indptr.astype(np.uint64), indices, values)


def to_canonical_csr(matrix: Any) -> sparse.csr_array:
    """Convert `matrix` to float32 CSR with sorted int32 indices, and no duplicates or zeros.

    Args:
        matrix: Any input that `scipy.sparse.csr_array` accepts, including a shape. `matrix` is not
            modified, but may share memory with the result.

    Raises:
        ConfigError: If `matrix` is a data frame.
        DataError: If `matrix` contains NaN or infinity.
    """
    if hasattr(matrix, "columns"):  # scipy would read a frame's ids and timestamps as weights.
        raise ConfigError(
            f"Expected a users x items matrix, not a frame ({type(matrix).__name__}).",
            hint="For a frame of events, use Recommender.fit(frame, user=..., item=..., time=...).",
        )
    result = sparse.csr_array(matrix, dtype=np.float32)
    if not result.has_canonical_format or not result.data.all():
        result = result.copy()
        result.sum_duplicates()
        result.eliminate_zeros()
    if result.indices.dtype != np.int32:  # Otherwise every kernel call would copy the indices.
        result.indices, result.indptr = sparse.safely_cast_index_arrays(result)
    if not np.isfinite(result.data).all():
        raise DataError(
            "The matrix contains NaN or infinity.", hint="Remove or replace those entries."
        )
    return result


def get_entry_rows(matrix: sparse.csr_array) -> np.ndarray:
    """Return the row index of each stored entry of `matrix`, as int32 of shape (nnz,)."""
    return np.repeat(np.arange(matrix.shape[0], dtype=np.int32), np.diff(matrix.indptr))


def replace_values(matrix: sparse.csr_array, values: np.ndarray) -> sparse.csr_array:
    """Return a matrix that shares the index arrays of `matrix` and has `values` as its data."""
    return sparse.csr_array((values, matrix.indices, matrix.indptr), shape=matrix.shape)


def sum_columns(matrix: sparse.csr_array, squared: bool = False) -> np.ndarray:
    """Return the float64 column sums of `matrix`, or the sums of squares if `squared` is set."""
    return _sum_columns(CsrArrays.from_matrix(matrix), matrix.shape[1], squared)


@kernel
def _sum_columns(matrix: CsrArrays, column_count: int, squared: bool) -> np.ndarray:
    sums = np.zeros(column_count)
    for entry, value in enumerate(matrix.values):
        sums[matrix.indices[entry]] += value * value if squared else value
    return sums


def multiply_to_dense(left: sparse.csr_array, right: sparse.csr_array) -> np.ndarray:
    """Return `left @ right` as a dense float32 array."""
    out = np.zeros((left.shape[0], right.shape[1]), np.float32)
    add_product(CsrArrays.from_matrix(left), CsrArrays.from_matrix(right), 0, len(out), out)
    return out


@kernel
def add_product(
    left: CsrArrays, right: CsrArrays, start_row: int, stop_row: int, out: np.ndarray
) -> None:
    """Add the rows `start_row:stop_row` of `left @ right` to the same rows of the dense `out`."""
    for row in range(start_row, stop_row):
        sums = out[row]
        for left_entry in range(left.indptr[row], left.indptr[row + 1]):
            right_row = left.indices[left_entry]
            factor = left.values[left_entry]
            for right_entry in range(right.indptr[right_row], right.indptr[right_row + 1]):
                term = out.dtype.type(factor * right.values[right_entry])
                sums[right.indices[right_entry]] += term


@kernel
def allocate_aligned_zeros(length: int) -> np.ndarray:
    """Allocate `length` float32 zeros, aligned to a cache line for vector loads."""
    buffer = np.zeros(length + _CACHE_LINE_BYTES // _FLOAT32_BYTES, np.float32)
    offset = np.int64(-np.int64(buffer.ctypes.data) % _CACHE_LINE_BYTES // _FLOAT32_BYTES)
    return buffer[offset : offset + length]


@kernel
def ensure_capacity(array: np.ndarray, length: int) -> np.ndarray:
    """Return `array` if `len(array) >= length`, or else a copy of size `2 * length`."""
    if length <= len(array):
        return array
    resized = np.empty(2 * length, array.dtype)
    for index in range(len(array)):
        resized[index] = array[index]
    return resized
