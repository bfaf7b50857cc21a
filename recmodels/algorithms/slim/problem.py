"""Solver selection for SLIM, and parallel execution over blocks of columns."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
from scipy import sparse

from nightrec.recmodels.algorithms.slim import (
    neighbourhood_solver,
    residual_solver,
    working_set_solver,
)
from nightrec.recmodels.algorithms.slim.settings import SlimSettings, SolverOptions, SparseColumns
from nightrec.recmodels.kernels import Compute, split_into_slices, sum_columns
from nightrec.recmodels.kernels.arrays import CsrArrays, add_product, get_entry_rows, replace_values
from nightrec.recmodels.kernels.simd import LANES, kernel, pad_to_lanes

# The working-set solver is not used if its dense Gram matrix would be larger than this.
MAX_GRAM_BYTES = 2 << 30
# The approximate number of blocks for the thread pool, subject to the minimum block size.
_TARGET_BLOCK_COUNT = 32
_MIN_BLOCK_COLUMNS = 256
_GRAM_BLOCK_ROWS = 128

# The measured cost model that chooses between the exact solvers, in nanoseconds per column.
_PROBE_TOLERANCE = 3e-3  # For the approximate solve that estimates each column's weight count.
_GRAM_NS_PER_ROW_BYTE = 0.5
_GRAM_NS_PER_WEIGHT_AND_ROW_BYTE = 0.08
_GRAM_NS_PER_WEIGHT_PAIR = 0.7
_RESIDUAL_NS_PER_ENTRY = 0.9
# Beyond this many users the residuals miss the CPU cache, and the cost per entry grows linearly.
_MAX_CACHED_USERS = 8000
_MAX_CACHE_MISS_FACTOR = 8

# Scan limits for finding the items that co-occur with a seed item.
_MAX_SCANNED_USERS = 64
_MAX_SCANNED_HISTORY_ITEMS = 1024

type _BlockSolver = Callable[[np.ndarray], SparseColumns]


class SlimProblem:
    """The inputs of a SLIM fit, in which each target column is an independent regression.

    Args:
        x: A canonical CSR matrix of shape (n_users, n_items).
        settings: The hyperparameters.
        start: The initial weights, with one row per target.
        entry_times: For `past_only`, the time of each stored entry of `x`. Otherwise None.
    """

    def __init__(
        self,
        x: sparse.csr_array,
        settings: SlimSettings,
        start: CsrArrays,
        entry_times: np.ndarray | None,
    ) -> None:
        self._x = x
        self._settings = settings
        self._start = start
        self._options = SolverOptions.from_settings(settings)
        self._user_count, self._item_count = x.shape
        self._by_user = CsrArrays.from_matrix(x)
        self._squared_norms = sum_columns(x, squared=True).astype(np.float32)
        self._time_ranks = None  # In the entry order of `_by_item`.
        if entry_times is not None:
            self._time_ranks = replace_values(x, _rank_entries_by_time(x, entry_times)).tocsc().data
        self._is_non_negative = bool(settings.positive and (x.data > 0).all())
        # The co-occurrence counts of a binary matrix take half the memory if they fit in 16 bits.
        fits_uint16 = (x.data == 1).all() and self._squared_norms.max(initial=0) < 1 << 16
        self._gram_dtype = np.dtype(np.uint16 if fits_uint16 else np.float32)

    def solve(self, is_target: np.ndarray, compute: Compute) -> sparse.csc_array:
        """Solve the columns where `is_target` is True, and return the n_items x n_items weights."""
        targets = np.flatnonzero(is_target & (self._squared_norms > 0))
        targets, solver = self._select_solver(targets, compute)
        max_weights = self._settings.max_weights

        def solve_block(block: slice) -> SparseColumns:
            columns = solver(targets[block])
            return columns if max_weights is None else _keep_largest_weights(columns, max_weights)

        # Blocks are multiples of LANES columns, and do not depend on the thread count.
        block_size = max(_MIN_BLOCK_COLUMNS, pad_to_lanes(len(targets) // _TARGET_BLOCK_COUNT))
        blocks = split_into_slices(len(targets), block_size)
        return self._assemble_weights(targets, compute.map(solve_block, blocks))

    @cached_property
    def _by_item(self) -> CsrArrays:
        return CsrArrays.from_matrix(self._x.tocsc())

    def _select_solver(
        self, targets: np.ndarray, compute: Compute
    ) -> tuple[np.ndarray, _BlockSolver]:
        """Return `targets` in solving order, and the function that solves a block of targets."""
        options = self._options
        neighbour_count = self._settings.neighbours
        if neighbour_count and self._is_non_negative and self._time_ranks is None and len(targets):
            neighbourhoods = neighbourhood_solver.Neighbourhoods.from_matrix(
                self._x, self._squared_norms, float(options.l2), neighbour_count, compute
            )
            return targets, lambda block: neighbourhood_solver.solve_columns(
                neighbourhoods, block, options
            )
        if self._is_gram_cheaper(targets):
            gram = self._compute_gram(compute)
            return targets, lambda block: working_set_solver.solve_columns(
                gram, self._squared_norms, block, self._start, options
            )
        grouped_targets = _group_targets_by_overlap(self._by_user, self._by_item, targets)
        return grouped_targets, lambda block: self._solve_on_residuals(block, options)

    def _solve_on_residuals(self, targets: np.ndarray, options: SolverOptions) -> SparseColumns:
        temporal_mask = None
        if self._time_ranks is not None:
            target_ranks = np.full(self._user_count * LANES, np.inf, np.float32)
            temporal_mask = residual_solver.TemporalMask(self._time_ranks, target_ranks)
        return residual_solver.solve_columns(
            self._by_user,
            self._by_item,
            self._squared_norms,
            targets,
            self._start,
            options,
            self._is_non_negative,
            temporal_mask,
        )

    def _is_gram_cheaper(self, targets: np.ndarray) -> bool:
        """Estimate whether the working-set solver is faster than the residual solver.

        The estimate uses operation counts from an approximate solve of up to `LANES` columns.
        The estimate uses no timings, so that the solver choice and the weights are reproducible.
        """
        row_bytes = self._item_count * self._gram_dtype.itemsize
        gram_bytes = row_bytes * pad_to_lanes(self._item_count)
        if gram_bytes > MAX_GRAM_BYTES or self._time_ranks is not None or not len(targets):
            return False
        by_popularity = targets[np.argsort(self._squared_norms[targets], kind="stable")]
        stride = -(-len(by_popularity) // LANES)
        sample = by_popularity[len(by_popularity) // (2 * LANES) :: stride]
        probe_options = self._options._replace(tolerance=_PROBE_TOLERANCE)
        weight_counts, predictors, _ = self._solve_on_residuals(sample, probe_options)

        ns_per_weight = (
            _GRAM_NS_PER_WEIGHT_AND_ROW_BYTE * row_bytes + _GRAM_NS_PER_WEIGHT_PAIR * weight_counts
        )
        gram_ns = np.mean(_GRAM_NS_PER_ROW_BYTE * row_bytes + weight_counts * ns_per_weight)
        entry_count = np.diff(self._by_item.indptr)[np.unique(predictors)].sum()
        cache_miss_factor = np.clip(self._user_count / _MAX_CACHED_USERS, 1, _MAX_CACHE_MISS_FACTOR)
        residual_ns = _RESIDUAL_NS_PER_ENTRY * entry_count * cache_miss_factor
        return bool(gram_ns < residual_ns)

    def _compute_gram(self, compute: Compute) -> np.ndarray:
        """Return `x.T @ x` as a dense array whose rows are padded to a multiple of `LANES`."""
        gram = np.zeros((self._item_count, pad_to_lanes(self._item_count)), self._gram_dtype)
        by_item = self._by_item
        compute.map(
            lambda rows: add_product(by_item, self._by_user, rows.start, rows.stop, gram),
            split_into_slices(self._item_count, _GRAM_BLOCK_ROWS),
        )
        return gram

    def _assemble_weights(
        self, targets: np.ndarray, blocks: list[SparseColumns]
    ) -> sparse.csc_array:
        """Combine the solved `blocks` of `targets` into one weight matrix, in item order."""
        item_count = self._item_count
        if not blocks:
            return sparse.csc_array((item_count, item_count), dtype=np.float32)
        counts, items, values = (np.concatenate(arrays) for arrays in zip(*blocks, strict=True))
        index_dtype = np.int32 if len(items) < 1 << 31 else np.int64
        indptr = np.insert(np.cumsum(counts, dtype=index_dtype), 0, 0)
        columns = sparse.csc_array((values, items, indptr), (item_count, len(targets)))
        if np.array_equal(targets, np.arange(item_count)):
            return columns
        # Every item that is not a target maps to one extra, empty column.
        columns.resize(item_count, len(targets) + 1)
        item_to_column = np.full(item_count, len(targets))
        item_to_column[targets] = np.arange(len(targets))
        return columns[:, item_to_column]


def _rank_entries_by_time(x: sparse.csr_array, entry_times: np.ndarray) -> np.ndarray:
    """Return the dense rank of each of `entry_times` within its row of `x`.

    The solver compares in float32, which represents ranks exactly but not timestamps.
    """
    order = np.lexsort((entry_times, get_entry_rows(x)))
    global_ranks = np.concatenate([[0], np.cumsum(np.diff(entry_times[order]) != 0)])
    ranks = np.empty(x.nnz, np.float32)
    ranks[order] = global_ranks - global_ranks[x.indptr[get_entry_rows(x)]]
    return ranks


@kernel
def _group_targets_by_overlap(
    by_user: CsrArrays, by_item: CsrArrays, targets: np.ndarray
) -> np.ndarray:
    """Reorder `targets` greedily, to maximise the user overlap in each block of `LANES` items.

    The residual solver updates all lanes together, so similar targets reuse the same updates.
    """
    is_assigned = np.ones(len(by_item.indptr) - 1, np.bool_)
    is_assigned[targets] = False
    overlap = np.zeros(len(is_assigned), np.float32)
    visited = np.empty(len(is_assigned), np.int64)
    order = np.empty_like(targets)
    assigned_count = 0
    for seed in targets:
        if is_assigned[seed]:
            continue
        is_assigned[seed] = True
        order[assigned_count] = seed
        assigned_count += 1

        visited_count = 0
        users = by_item.indices[by_item.indptr[seed] : by_item.indptr[seed + 1]]
        for user in users[:_MAX_SCANNED_USERS]:
            history = by_user.indices[by_user.indptr[user] : by_user.indptr[user + 1]]
            for item in history[:_MAX_SCANNED_HISTORY_ITEMS]:
                if not is_assigned[item]:
                    # A branch-free append: the count advances only on the first visit.
                    visited[visited_count] = item
                    visited_count += overlap[item] == 0
                    overlap[item] += 1 / len(history)

        free_lane_count = -assigned_count % LANES
        for _ in range(min(visited_count, free_lane_count)):
            best = visited[0]
            for candidate in visited[:visited_count]:
                best = candidate if overlap[candidate] > overlap[best] else best
            is_assigned[best] = True
            order[assigned_count] = best
            assigned_count += 1
            overlap[best] = 0
        for candidate in visited[:visited_count]:
            overlap[candidate] = 0
    return order


def _keep_largest_weights(columns: SparseColumns, max_weights: int) -> SparseColumns:
    """Retain the `max_weights` weights of largest magnitude in each of `columns`."""
    counts, items, values = columns
    is_retained = np.ones(len(values), bool)
    stops = np.cumsum(counts)
    for column in np.flatnonzero(counts > max_weights):
        start = stops[column] - counts[column]
        by_magnitude = np.argpartition(-np.abs(values[start : stops[column]]), max_weights)
        is_retained[start + by_magnitude[max_weights:]] = False
    return np.minimum(counts, max_weights), items[is_retained], values[is_retained]
