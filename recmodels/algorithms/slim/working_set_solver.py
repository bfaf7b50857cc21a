"""The SLIM solver for sparse solutions: greedy coordinate descent on a growing working set.

Each column starts from the items that most violate the optimality conditions, and is solved on
their small sub-Gram matrix. The solution is then checked against the full Gram matrix, and the
working set grows until no item violates the conditions.

The gain of a step is `step**2 * curvature`, where the curvature is the predictor's squared norm
plus `l2`. A correlation is the negative gradient of the smooth part of the objective.
"""

from typing import NamedTuple

import numpy as np

from nightrec.recmodels.algorithms.slim.settings import SolverOptions, SparseColumns, soft_threshold
from nightrec.recmodels.kernels import simd
from nightrec.recmodels.kernels.arrays import CsrArrays, allocate_aligned_zeros, ensure_capacity
from nightrec.recmodels.kernels.simd import LANES, broadcast, kernel, load, maximum, store

# While large violations remain, descent stops at this fraction of the admission threshold.
_INNER_TOLERANCE_RATIO = 0.05
# Lowers the admission threshold just below the gain that defines it, so that this gain passes.
_ADMISSION_MARGIN = np.float32(0.999)
# The extra vectors in each sub-Gram row, so that the working set can grow without a new layout.
_SUB_GRAM_EXTRA_VECTORS = 8


class _WorkingSet(NamedTuple):
    """The predictors that are being optimised, as parallel arrays.

    Past the size of the set, `weights` and `inverse_curvatures` are zero, so that the padding lanes
    take no step.

    Attributes:
        items: The item index of each member.
        weights: The current weight of each member.
        correlations: The current correlation of each member.
        curvatures: The curvature of each member.
        inverse_curvatures: The reciprocals of `curvatures`.
        cache_rows: Each member's row index in the sub-Gram cache, or -1 if it is not cached.
        cached_lengths: The number of valid elements in each member's cached row.
    """

    items: np.ndarray
    weights: np.ndarray
    correlations: np.ndarray
    curvatures: np.ndarray
    inverse_curvatures: np.ndarray
    cache_rows: np.ndarray
    cached_lengths: np.ndarray


@kernel
def solve_columns(  # noqa: C901  # The hot loops stay in one kernel for speed.
    gram: np.ndarray,
    squared_norms: np.ndarray,
    targets: np.ndarray,
    start: CsrArrays,
    options: SolverOptions,
) -> SparseColumns:
    """Solve the regression of each of `targets` sequentially, using the Gram matrix `gram`.

    Args:
        gram: `x.T @ x` in float32 or uint16, with rows padded to a multiple of `LANES`.
        squared_norms: The diagonal of `gram`.
        targets: The items to solve for.
        start: The initial weights, with one row per target item.
        options: The penalties and the stopping criteria.
    """
    width = gram.shape[1]
    curvatures = squared_norms + options.l2
    working_set = _WorkingSet(
        np.zeros(width, np.uint32),
        allocate_aligned_zeros(width),
        allocate_aligned_zeros(width),
        allocate_aligned_zeros(width),
        allocate_aligned_zeros(width),
        np.zeros(width, np.int64),
        np.zeros(width, np.int64),
    )
    # 1 / curvature for an item that may still enter the working set, and 0 for any other.
    gain_scales = allocate_aligned_zeros(width)
    for item in range(len(squared_norms)):
        if squared_norms[item] > 0:
            gain_scales[item] = 1 / curvatures[item]
    correlations = allocate_aligned_zeros(width)
    gains = allocate_aligned_zeros(width)
    sub_gram = np.empty(0, np.float32)
    counts = np.zeros(len(targets), np.int64)
    items = np.empty(0, np.int32)
    values = np.empty(0, np.float32)
    entry_count = 0

    for column, target in enumerate(targets):
        target_gain_scale = gain_scales[target]
        gain_scales[target] = 0  # A target may not predict itself.
        min_gain = np.float32(options.tolerance * options.tolerance * curvatures[target])
        size = np.int64(0)
        for entry in range(start.indptr[target], start.indptr[target + 1]):
            predictor = start.indices[entry]
            if gain_scales[predictor] > 0:
                weight = start.values[entry]
                _add_member(
                    working_set, size, predictor, weight, curvatures[predictor], gain_scales
                )
                size += 1

        stride = 0
        cached_row_count = 0
        has_converged = False
        for _ in range(options.max_sweeps):
            # Add the items with the largest optimality violations to the working set.
            _compute_correlations(gram, target, working_set, size, correlations)
            threshold = max(_compute_gains(correlations, gain_scales, options, gains), min_gain)
            previous_size = size
            for offset in range(0, width, LANES):
                lane_bits = simd.get_greater_mask(load(gains, offset), threshold)
                while lane_bits:
                    violator = np.uint32(offset + simd.count_trailing_zeros(lane_bits))
                    curvature = curvatures[violator]
                    _add_member(working_set, size, violator, np.float32(0), curvature, gain_scales)
                    size += 1
                    lane_bits &= lane_bits - 1
            if size == previous_size and has_converged:
                break

            # Optimise on the working set.
            if size > stride:
                stride = min(width, int(size // LANES + _SUB_GRAM_EXTRA_VECTORS) * LANES)
                sub_gram = ensure_capacity(sub_gram, stride * stride)
                working_set.cache_rows[:size] = -1
                cached_row_count = 0
            for member in range(size):
                l2_gradient = options.l2 * working_set.weights[member]
                correlation = correlations[working_set.items[member]]
                working_set.correlations[member] = correlation - l2_gradient
            stop_gain = max(min_gain, np.float32(_INNER_TOLERANCE_RATIO * threshold))
            cached_row_count = _run_greedy_descent(
                gram, working_set, size, sub_gram, stride, cached_row_count, options, stop_gain
            )
            has_converged = bool(stop_gain <= min_gain)

        # Copy out the non-zero weights, and empty the working set.
        items = ensure_capacity(items, entry_count + size)
        values = ensure_capacity(values, entry_count + size)
        for member in range(size):
            if working_set.weights[member] != 0:
                items[entry_count] = working_set.items[member]
                values[entry_count] = working_set.weights[member]
                entry_count += 1
                counts[column] += 1
            gain_scales[working_set.items[member]] = working_set.inverse_curvatures[member]
            working_set.weights[member] = 0
            working_set.inverse_curvatures[member] = 0
        gain_scales[target] = target_gain_scale
    return counts, items[:entry_count], values[:entry_count]


@kernel
def _add_member(
    working_set: _WorkingSet,
    member: int,
    item: int,
    weight: float,
    curvature: float,
    gain_scales: np.ndarray,
) -> None:
    """Insert `item` at index `member` of `working_set`, and zero its entry in `gain_scales`."""
    working_set.items[member] = item
    working_set.weights[member] = weight
    working_set.curvatures[member] = curvature
    working_set.inverse_curvatures[member] = gain_scales[item]
    working_set.cache_rows[member] = -1
    gain_scales[item] = 0


@kernel
def _compute_correlations(
    gram: np.ndarray, target: int, working_set: _WorkingSet, size: int, out: np.ndarray
) -> None:
    """Write `gram[target] - weights @ gram`, every item's correlation, to `out`."""
    width = gram.shape[1]
    for offset in range(0, width, LANES):
        store(out, offset, load(gram, target * width + offset))
    support = np.flatnonzero(working_set.weights[:size])
    # Unrolled by four rows, which keeps four memory streams in flight.
    unrolled_count = len(support) // 4 * 4
    for first in range(0, unrolled_count, 4):
        row_0 = working_set.items[support[first]] * width
        row_1 = working_set.items[support[first + 1]] * width
        row_2 = working_set.items[support[first + 2]] * width
        row_3 = working_set.items[support[first + 3]] * width
        weight_0 = working_set.weights[support[first]]
        weight_1 = working_set.weights[support[first + 1]]
        weight_2 = working_set.weights[support[first + 2]]
        weight_3 = working_set.weights[support[first + 3]]
        for offset in range(0, width, LANES):
            correlation = load(out, offset) - load(gram, row_0 + offset) * weight_0
            correlation -= load(gram, row_1 + offset) * weight_1
            correlation -= load(gram, row_2 + offset) * weight_2
            correlation -= load(gram, row_3 + offset) * weight_3
            store(out, offset, correlation)
    for member in support[unrolled_count:]:
        row = working_set.items[member] * width
        weight = working_set.weights[member]
        for offset in range(0, width, LANES):
            store(out, offset, load(out, offset) - load(gram, row + offset) * weight)


@kernel
def _compute_gains(
    correlations: np.ndarray, gain_scales: np.ndarray, options: SolverOptions, out: np.ndarray
) -> float:
    """Write each non-member's gain to `out`, and return a threshold that about 130 gains exceed."""
    lane_maxima = broadcast(0.0)
    for offset in range(0, len(correlations), LANES):
        excess = soft_threshold(load(correlations, offset), options)
        gain = excess * excess * load(gain_scales, offset)
        store(out, offset, gain)
        lane_maxima = maximum(lane_maxima, gain)
    # The smallest of the lane maxima is an approximate top-k threshold that needs no sort.
    return _ADMISSION_MARGIN * -simd.reduce_max(0.0 - lane_maxima)


@kernel
def _run_greedy_descent(
    gram: np.ndarray,
    working_set: _WorkingSet,
    size: int,
    sub_gram: np.ndarray,
    stride: int,
    cached_row_count: int,
    options: SolverOptions,
    stop_gain: float,
) -> int:
    """Apply the coordinate update with the largest gain, until no gain exceeds `stop_gain`.

    `sub_gram` caches rows of the members' Gram matrix, `stride` elements apart. A row is gathered
    at the first update of the corresponding member.

    Returns:
        The new number of rows in `sub_gram`.
    """
    items, weights, correlations, curvatures, inverse_curvatures, cache_rows, cached_lengths = (
        working_set
    )
    row_offset = 0
    step = np.float32(0)
    for _ in range(options.max_sweeps * size):
        # One pass applies the previous step to the correlations and finds the next step.
        best_gains = broadcast(0.0)
        best_members = broadcast(0.0)
        for offset in range(0, size, LANES):
            correlation = load(correlations, offset)
            if step != 0:
                correlation -= load(sub_gram, row_offset + offset) * step
                store(correlations, offset, correlation)
            weight = load(weights, offset)
            curvature = load(curvatures, offset)
            excess = soft_threshold(correlation + weight * curvature, options)
            steps = excess * load(inverse_curvatures, offset)
            steps -= weight
            gain = steps * steps * curvature
            members = simd.get_lane_indices() + offset
            best_members = simd.select_where_greater(gain, best_gains, members, best_members)
            best_gains = maximum(gain, best_gains)
        max_gain = simd.reduce_max(best_gains)
        if max_gain <= stop_gain:
            break

        tied_members = simd.select_where_greater(max_gain, best_gains, 0.0, best_members)
        member = np.uint32(simd.reduce_max(tied_members))
        partial_correlation = correlations[member] + weights[member] * curvatures[member]
        member_excess = simd.reduce_max(soft_threshold(broadcast(partial_correlation), options))
        new_weight = member_excess * inverse_curvatures[member]
        step = new_weight - weights[member]
        weights[member] = new_weight

        if cache_rows[member] < 0:
            cache_rows[member] = cached_row_count
            cached_lengths[member] = 0
            cached_row_count += 1
        row_offset = cache_rows[member] * stride
        if cached_lengths[member] < size:
            item = items[member]
            for column in range(np.uint64(cached_lengths[member]), np.uint64(size)):
                sub_gram[np.uint64(row_offset) + column] = gram[item, items[column]]
            for padding in range(size, -(-size // LANES) * LANES):
                sub_gram[row_offset + padding] = 0
            sub_gram[row_offset + member] = curvatures[member]
            cached_lengths[member] = size
    return cached_row_count
