"""The SLIM solver for dense solutions and large catalogues: coordinate descent on residuals.

The solver processes 32 target columns in parallel and needs no Gram matrix. Each SIMD lane contains
the residuals of one target, so a coordinate step for all 32 costs two vector operations per user of
the predictor.

The gain of a step is `step**2 * curvature`, where the curvature is the predictor's squared norm
plus `l2`.
"""

from typing import Any, NamedTuple

import numpy as np

from nightrec.recmodels.algorithms.slim.settings import SolverOptions, SparseColumns, soft_threshold
from nightrec.recmodels.kernels import simd
from nightrec.recmodels.kernels.arrays import CsrArrays, allocate_aligned_zeros, ensure_capacity
from nightrec.recmodels.kernels.simd import LANES, broadcast, kernel, load, maximum, store

# If fewer than one item in this many is a candidate, only those items' users' residuals are reset.
_SPARSE_RESET_RATIO = 8
# Avoids 0 / 0 when l2 is 0 and the temporal mask zeroes a predictor's entire column.
_MIN_CURVATURE = 1e-30
# Knuth's 64-bit linear congruential generator.
_LCG_MULTIPLIER = np.uint64(6364136223846793005)
_LCG_INCREMENT = np.uint64(1442695040888963407)


class TemporalMask(NamedTuple):
    """The time ranks with which `past_only` masks a user's items that do not precede a target.

    Attributes:
        entry_ranks: For each entry of `by_item`, its rank by time in the user's history.
        target_ranks: Users x lanes, flattened. The rank of the lane's target in the user's history,
            or infinity if the target is not in that history. Every element is infinity between
            blocks.
    """

    entry_ranks: np.ndarray
    target_ranks: np.ndarray


class _Workspace(NamedTuple):
    """The buffers that are reused for each block of `LANES` targets.

    Attributes:
        residuals: Users x lanes, flattened.
        weights: Items x lanes, flattened.
        is_marked: A temporary flag per item, which is all False between uses.
        target_lanes: The lane of each item that is a target of the block, and -1 for other items.
        min_gains: For each lane, the gain that a step must exceed.
        squared_norms: The squared norm of each item's column.
    """

    residuals: np.ndarray
    weights: np.ndarray
    is_marked: np.ndarray
    target_lanes: np.ndarray
    min_gains: np.ndarray
    squared_norms: np.ndarray


@kernel
def solve_columns(  # noqa: C901  # The hot loops stay in one kernel for speed.
    by_user: CsrArrays,
    by_item: CsrArrays,
    squared_norms: np.ndarray,
    targets: np.ndarray,
    start: CsrArrays,
    options: SolverOptions,
    is_non_negative: bool,
    temporal_mask: TemporalMask | None,
) -> SparseColumns:
    """Solve the regression of each of `targets`, in consecutive blocks of `LANES` columns.

    Args:
        by_user: The users x items matrix.
        by_item: The transpose of `by_user`.
        squared_norms: The squared norm of each item's column.
        targets: The items to solve for.
        start: The initial weights, with one row per target item.
        options: The penalties and the stopping criteria.
        is_non_negative: Whether both the data and the weights are non-negative, which allows
            predictors to be screened out by their co-occurrence.
        temporal_mask: The mask for `past_only`, or None.
    """
    user_count = len(by_user.indptr) - 1
    item_count = len(squared_norms)
    residuals = allocate_aligned_zeros(user_count * LANES)
    weights = allocate_aligned_zeros(item_count * LANES)
    is_marked = np.zeros(item_count, np.bool_)
    target_lanes = np.full(item_count, -1, np.int8)
    min_gains = allocate_aligned_zeros(LANES)
    workspace = _Workspace(residuals, weights, is_marked, target_lanes, min_gains, squared_norms)
    counts = np.zeros(len(targets), np.int64)
    items = np.empty(0, np.int32)
    values = np.empty(0, np.float32)
    entry_count = 0

    for first_column in range(0, len(targets), LANES):
        # With zero weights, the residuals are the target columns.
        block = targets[first_column : first_column + LANES]
        for lane, target in enumerate(block):
            target_lanes[target] = lane
            curvature = squared_norms[target] + options.l2
            min_gains[lane] = options.tolerance * options.tolerance * curvature
            for entry in range(by_item.indptr[target], by_item.indptr[target + 1]):
                offset = by_item.indices[entry] * LANES + lane
                residuals[offset] = by_item.values[entry]
                if temporal_mask is not None:
                    temporal_mask.target_ranks[offset] = temporal_mask.entry_ranks[entry]
        if is_non_negative:
            candidates = _screen_predictors(by_user, by_item, block, workspace, options.l1)
        else:
            candidates = np.flatnonzero(squared_norms)
        _apply_warm_start(by_item, block, start, candidates, workspace, temporal_mask)

        # Sweep the active set, which is a prefix of `order`, until a full sweep takes no step.
        order = candidates.copy()
        random_state = np.uint64(block[0])
        active_count = len(order)
        for sweep in range(options.max_sweeps):
            random_state = _shuffle_prefix(order, active_count, random_state)
            is_full_sweep = active_count == len(order)
            active_count, has_changed = _run_sweep(
                by_item, order, active_count, workspace, options, temporal_mask
            )
            if is_full_sweep and not has_changed:
                break
            # Most predictors enter the active set early, so a full sweep also follows the
            # sweeps numbered 1, 2, 4, 8 and so on.
            if not has_changed or not sweep & (sweep + 1):
                active_count = len(order)

        # Count each target's weights, copy them out, and reset the buffers.
        write_offsets = np.zeros(LANES + 1, np.int64)
        for item in candidates:
            lane_bits = _get_nonzero_mask(load(weights, item * LANES))
            while lane_bits:
                counts[first_column + simd.count_trailing_zeros(lane_bits)] += 1
                lane_bits &= lane_bits - 1
        for lane, target in enumerate(block):
            write_offsets[lane] = entry_count
            entry_count += counts[first_column + lane]
            target_lanes[target] = -1
            _fill_user_vectors(by_item, target, residuals, 0.0)
            if temporal_mask is not None:
                _fill_user_vectors(by_item, target, temporal_mask.target_ranks, np.inf)
        items = ensure_capacity(items, entry_count)
        values = ensure_capacity(values, entry_count)
        has_few_candidates = len(candidates) * _SPARSE_RESET_RATIO < item_count
        for item in candidates:
            lane_bits = _get_nonzero_mask(load(weights, item * LANES))
            while lane_bits:
                lane = simd.count_trailing_zeros(lane_bits)
                items[write_offsets[lane]] = item
                values[write_offsets[lane]] = weights[item * LANES + lane]
                write_offsets[lane] += 1
                lane_bits &= lane_bits - 1
            store(weights, item * LANES, 0.0)
            if has_few_candidates:
                _fill_user_vectors(by_item, item, residuals, 0.0)
        if not has_few_candidates:
            residuals[:] = 0
    return counts, items[:entry_count], values[:entry_count]


@kernel
def _get_nonzero_mask(vector: Any) -> int:
    """Return a bit mask whose bit n is set if lane n of `vector` is non-zero."""
    return simd.get_greater_mask(maximum(vector, 0.0 - vector), 0.0)


@kernel
def _fill_user_vectors(by_item: CsrArrays, item: int, array: np.ndarray, value: float) -> None:
    """Set all lanes of the users x lanes `array` to `value`, for each user of `item`."""
    for entry in range(by_item.indptr[item], by_item.indptr[item + 1]):
        store(array, by_item.indices[entry] * LANES, value)


@kernel
def _screen_predictors(
    by_user: CsrArrays, by_item: CsrArrays, block: np.ndarray, workspace: _Workspace, l1: float
) -> np.ndarray:
    """Return the items whose co-occurrence with some target of `block` exceeds `l1`.

    With non-negative data and weights, no other item can have a non-zero weight.
    """
    residuals = workspace.residuals
    co_occurrences = workspace.weights  # Reused as a zeroed buffer, and cleared again below.
    is_marked = workspace.is_marked
    visited = np.empty(len(is_marked) + 1, np.int64)
    visited_count = 0
    for lane, target in enumerate(block):
        for user in by_item.indices[by_item.indptr[target] : by_item.indptr[target + 1]]:
            target_values = load(residuals, user * LANES)
            if simd.count_trailing_zeros(simd.get_greater_mask(target_values, 0.0)) < lane:
                continue  # An earlier lane has already added this user to all lanes.
            for entry in range(by_user.indptr[user], by_user.indptr[user + 1]):
                item = by_user.indices[entry]
                # A branch-free append: the count advances only on the first visit.
                visited[visited_count] = item
                visited_count += not is_marked[item]
                is_marked[item] = True
                total = load(co_occurrences, item * LANES) + target_values * by_user.values[entry]
                store(co_occurrences, item * LANES, total)
    retained_count = 0
    for index in range(visited_count):
        candidate = visited[index]
        visited[retained_count] = candidate
        retained_count += simd.get_greater_mask(load(co_occurrences, candidate * LANES), l1) != 0
        is_marked[candidate] = False
        store(co_occurrences, candidate * LANES, 0.0)
    return visited[:retained_count]


@kernel
def _apply_warm_start(
    by_item: CsrArrays,
    block: np.ndarray,
    start: CsrArrays,
    candidates: np.ndarray,
    workspace: _Workspace,
    temporal_mask: TemporalMask | None,
) -> None:
    """Copy the candidates' initial weights from `start`, and update the residuals to match."""
    residuals = workspace.residuals
    weights = workspace.weights
    is_marked = workspace.is_marked
    for item in candidates:
        is_marked[item] = True
    for lane, target in enumerate(block):
        for entry in range(start.indptr[target], start.indptr[target + 1]):
            predictor = start.indices[entry]
            if is_marked[predictor] and predictor != target:
                weights[predictor * LANES + lane] = start.values[entry]
    for item in candidates:
        is_marked[item] = False
        if _get_nonzero_mask(load(weights, item * LANES)):
            _update_residuals(by_item, item, load(weights, item * LANES), residuals, temporal_mask)


@kernel
def _shuffle_prefix(order: np.ndarray, length: int, state: np.uint64) -> np.uint64:
    """Shuffle `order[:length]` in place, and return the random generator's next state.

    A fixed coordinate order converges many times slower, because popular items are all correlated.
    """
    for index in range(length - 1, 0, -1):
        state = state * _LCG_MULTIPLIER + _LCG_INCREMENT
        swap_index = ((state >> np.uint64(32)) * np.uint64(index + 1)) >> np.uint64(32)
        order[index], order[swap_index] = order[swap_index], order[index]
    return state


@kernel
def _mask_predictor(
    value: float, entry: int, user_offset: int, temporal_mask: TemporalMask | None
) -> Any:
    """Broadcast an entry's `value`, with 0 in lanes whose target is not after `entry`."""
    if temporal_mask is None:
        return broadcast(value)
    target_ranks = load(temporal_mask.target_ranks, user_offset)
    return simd.select_where_greater(target_ranks, temporal_mask.entry_ranks[entry], value, 0.0)


@kernel
def _update_residuals(
    by_item: CsrArrays,
    item: int,
    step: Any,
    residuals: np.ndarray,
    temporal_mask: TemporalMask | None,
) -> None:
    """Subtract the column of `item`, multiplied by the vector `step`, from the residuals."""
    for entry in range(by_item.indptr[item], by_item.indptr[item + 1]):
        offset = by_item.indices[entry] * LANES
        predictor = _mask_predictor(by_item.values[entry], entry, offset, temporal_mask)
        store(residuals, offset, load(residuals, offset) - step * predictor)


@kernel
def _run_sweep(
    by_item: CsrArrays,
    order: np.ndarray,
    length: int,
    workspace: _Workspace,
    options: SolverOptions,
    temporal_mask: TemporalMask | None,
) -> tuple[int, bool]:
    """Apply one coordinate update to each item of `order[:length]`.

    Returns:
        The number of items with a non-zero weight, which move to the front of `order`, and whether
        any weight changed.
    """
    residuals, weights, _, target_lanes, min_gains, squared_norms = workspace
    indptr, users, values = by_item
    active_count = 0
    has_changed = False
    for index in range(length):
        item = order[index]
        old_weights = load(weights, item * LANES)
        correlation = broadcast(0.0)
        # Under a temporal mask the norm differs by lane, so the loop accumulates it.
        squared_norm = broadcast(squared_norms[item] if temporal_mask is None else np.float32(0))
        for entry in range(indptr[item], indptr[item + 1]):
            predictor = _mask_predictor(values[entry], entry, users[entry] * LANES, temporal_mask)
            correlation += load(residuals, users[entry] * LANES) * predictor
            if temporal_mask is not None:
                squared_norm += predictor * predictor
        curvature = maximum(squared_norm + options.l2, _MIN_CURVATURE)
        new_weights = soft_threshold(correlation + old_weights * squared_norm, options) / curvature
        if target_lanes[item] >= 0:  # A target may not predict itself, so zero its own lane.
            distance = simd.get_lane_indices() - target_lanes[item]
            new_weights = simd.select_where_greater(distance * distance, 0.0, new_weights, 0.0)
        step = new_weights - old_weights
        if simd.get_greater_mask(step * step * curvature, load(min_gains, 0)):
            has_changed = True
            store(weights, item * LANES, new_weights)
            _update_residuals(by_item, item, step, residuals, temporal_mask)
        if _get_nonzero_mask(load(weights, item * LANES)):
            order[index] = order[active_count]
            order[active_count] = item
            active_count += 1
    return active_count, has_changed
