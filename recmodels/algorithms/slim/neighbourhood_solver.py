"""The SLIM solver that regresses each item only on its nearest neighbours.

This is fsSLIM (Ning and Karypis 2011). Time and memory grow with the number of events, not with the
square of the catalogue. The co-occurrence of two neighbours is stored if either is among the
other's nearest. Otherwise the co-occurrence is small, and is approximated by the expected value
under independence. With enough neighbours the solution is exact.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from nightrec.recmodels.algorithms.slim import working_set_solver
from nightrec.recmodels.algorithms.slim.settings import SolverOptions, SparseColumns
from nightrec.recmodels.kernels import (
    Compute,
    CsrArrays,
    get_entry_rows,
    replace_values,
    sum_columns,
)
from nightrec.recmodels.kernels.arrays import ensure_capacity
from nightrec.recmodels.kernels.neighbours import find_nearest_neighbours
from nightrec.recmodels.kernels.simd import LANES, kernel


class Neighbourhoods(NamedTuple):
    """A sparse approximation of the Gram matrix `x.T @ x`.

    Attributes:
        co_occurrences: Items x items. Row i has the Gram entries of item i's nearest neighbours.
        squared_norms: Shape (n_items,). The diagonal.
        background: Shape (n_items,). Any other entry (i, j) is `background[i] * background[j]`.
    """

    co_occurrences: CsrArrays
    squared_norms: np.ndarray
    background: np.ndarray

    @classmethod
    def from_matrix(
        cls, x: sparse.csr_array, squared_norms: np.ndarray, l2: float, k: int, compute: Compute
    ) -> Neighbourhoods:
        """Find the `k` nearest neighbours of each column of `x`, by coordinate step gain."""
        norms = np.sqrt(squared_norms + np.float32(l2))
        user_totals = x.sum(axis=1).astype(float)
        cosines = find_nearest_neighbours(x, norms, np.arange(len(norms)), k, compute)
        co_occurrences = replace_values(
            cosines, cosines.data * norms[cosines.indices] * norms[get_entry_rows(cosines)]
        )
        background = sum_columns(x) * np.linalg.norm(user_totals) / user_totals.sum()
        # An item with fewer than k neighbours has all of its non-zero entries stored.
        background[np.diff(cosines.indptr) < k] = 0
        return cls(
            CsrArrays.from_matrix(co_occurrences), squared_norms, background.astype(np.float32)
        )


@kernel
def solve_columns(
    neighbourhoods: Neighbourhoods, targets: np.ndarray, options: SolverOptions
) -> SparseColumns:
    """Solve each of `targets` with the working-set solver, on its neighbours' Gram matrix."""
    indptr, neighbours, co_occurrences = neighbourhoods.co_occurrences
    local_indices = np.full(len(neighbourhoods.squared_norms), -1, np.int32)
    counts = np.zeros(len(targets), np.int64)
    items = np.empty(0, np.int32)
    values = np.empty(0, np.float32)
    entry_count = 0
    for column, target in enumerate(targets):
        row = slice(indptr[target], indptr[target + 1])
        # Only a neighbour whose co-occurrence exceeds l1 can be non-zero. The target is last.
        subset = np.append(neighbours[row][co_occurrences[row] > options.l1], np.uint32(target))
        gram = _build_local_gram(neighbourhoods, subset, local_indices)
        empty_start = CsrArrays(
            np.zeros(len(subset) + 1, np.uint64), neighbours[:0], co_occurrences[:0]
        )
        local_target = np.full(1, len(subset) - 1)
        _, predictors, weights = working_set_solver.solve_columns(
            gram, neighbourhoods.squared_norms[subset], local_target, empty_start, options
        )
        items = ensure_capacity(items, entry_count + len(subset))
        values = ensure_capacity(values, entry_count + len(subset))
        for index in range(len(predictors)):
            items[entry_count + index] = subset[predictors[index]]
            values[entry_count + index] = weights[index]
        entry_count += len(predictors)
        counts[column] = len(predictors)
    return counts, items[:entry_count], values[:entry_count]


@kernel
def _build_local_gram(
    neighbourhoods: Neighbourhoods, subset: np.ndarray, local_indices: np.ndarray
) -> np.ndarray:
    """Return the dense Gram matrix of the items in `subset`, with rows padded to full vectors.

    `local_indices` is a buffer with one element per item. Every element is -1 on entry and on
    return.
    """
    indptr, neighbours, co_occurrences = neighbourhoods.co_occurrences
    size = len(subset)
    gram = np.zeros((size, size // LANES * LANES + LANES), np.float32)
    background = np.empty(size, np.float32)
    for row in range(size):
        local_indices[subset[row]] = row
        background[row] = neighbourhoods.background[subset[row]]
    for row in range(size):
        for column in range(size):
            gram[row, column] = background[row] * background[column]
    for row in range(size):
        gram[row, row] = neighbourhoods.squared_norms[subset[row]]
        for entry in range(indptr[subset[row]], indptr[subset[row] + 1]):
            neighbour = local_indices[neighbours[entry]]
            if neighbour >= 0:
                co_occurrence = co_occurrences[entry]
                gram[row, neighbour] = co_occurrence
                gram[neighbour, row] = co_occurrence
    for row in range(size):
        local_indices[subset[row]] = -1
    return gram
