"""The GCFM forward pass as a compiled kernel, with one of 32 samples in each SIMD lane.

The kernel is many times faster than torch at GCFM's network size, and the results are independent
of the batch size. The kernel must compute the same function as `GCFMNetwork`, which a test checks.

The kernels' buffers are flat arrays whose last axis is the lanes.
"""

from typing import NamedTuple

import numpy as np

from nightrec.recmodels.algorithms.gcfm.fields import EncodedSamples, InputField
from nightrec.recmodels.algorithms.gcfm.settings import (
    MIN_EMBEDDING_NORM,
    GCFMSettings,
    count_neighbours,
)
from nightrec.recmodels.kernels.arrays import allocate_aligned_zeros
from nightrec.recmodels.kernels.simd import (
    LANES,
    broadcast,
    kernel,
    load,
    maximum,
    minimum,
    select_where_greater,
    sqrt,
    store,
)

# The embedding axes that are crossed together, so that their sums stay in registers. The loop in
# `_apply_crossing_layer` is unrolled for this value, and embeddings are padded to a multiple of it.
_AXIS_BLOCK = 4
# Larger than any squared distance between two fields.
_MAX_DISTANCE = np.float32(1e30)
# The `removal_count` of the threshold graph. Its magnitude gives the one round that finds the
# farthest field.
_THRESHOLD_GRAPH = -1


class CompiledScorer(NamedTuple):
    """A trained network in the layout that the kernels read.

    Attributes:
        table: Shape (dim + 1, n_rows). The embedding table, transposed.
        slot_stops: For each field, the index after its last slot.
        offsets: Shape (n_fields, dim).
        filters: Shape (layers, filters, n_fields, n_fields). An additive model has no layers.
        removal_count: The number of farthest fields that are not a field's neighbours, or
            `_THRESHOLD_GRAPH`.
        density: The `density` setting.
        is_cosine_distance: Whether the graph is built from embeddings of unit length.
        is_max_pooling: Whether crossings are pooled by their maximum instead of their sum.
        pooling_scale: The factor that is applied to the pooled crossings.
        direct_weights: The linear weight of each pooled crossing.
        hidden_units: A row per hidden unit: its input weights, its bias and its output weight.
        bias: The sum of the output biases.
    """

    table: np.ndarray
    slot_stops: np.ndarray
    offsets: np.ndarray
    filters: np.ndarray
    removal_count: int
    density: np.float32
    is_cosine_distance: bool
    is_max_pooling: bool
    pooling_scale: np.float32
    direct_weights: np.ndarray
    hidden_units: np.ndarray
    bias: np.float32

    @classmethod
    def from_weights(
        cls,
        settings: GCFMSettings,
        fields: list[InputField],
        weights: dict[str, np.ndarray],
        table: np.ndarray,
    ) -> CompiledScorer:
        """Build a scorer from `settings`, `fields`, `weights` and `table` of a `TrainedGCFM`."""
        field_count = len(fields)
        density = settings.density if field_count > 2 else 1
        if settings.graph == "threshold" and density < 1:
            removal_count = _THRESHOLD_GRAPH
        else:
            removal_count = field_count - 1 - count_neighbours(field_count, density)
        layer_count = settings.layers if settings.density else 0
        unit_count = settings.hidden if settings.density else 0
        hidden_units = np.column_stack(
            [weights["hidden.weight"], weights["hidden.bias"], weights["output.weight"][0]]
        )
        bias = weights["direct.bias"][0]
        if unit_count:
            bias = bias + weights["output.bias"][0]
        return cls(
            table=table,
            slot_stops=np.cumsum([field.slots for field in fields]),
            offsets=weights["offsets"],
            filters=weights["filters"][:layer_count],
            removal_count=removal_count,
            density=np.float32(density),
            is_cosine_distance=settings.distance == "cosine",
            is_max_pooling=settings.pooling == "max",
            pooling_scale=np.float32(1 / field_count if settings.pooling == "mean" else 1),
            direct_weights=weights["direct.weight"][0],
            hidden_units=hidden_units[:unit_count],
            bias=bias,
        )

    def predict_logits(self, samples: EncodedSamples) -> np.ndarray:
        """Return the uncalibrated float32 logit of each row of `samples`."""
        return _compute_logits(self, samples.rows.T, samples.weights.T)


@kernel
def _compute_logits(scorer: CompiledScorer, rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the logits of `scorer` for `rows` and `weights` of shape (n_slots, n_samples)."""
    field_count, dim = scorer.offsets.shape
    sample_count = rows.shape[1]
    padded_dim = -(-dim // _AXIS_BLOCK) * _AXIS_BLOCK
    embeddings = allocate_aligned_zeros(field_count * padded_dim * LANES)
    next_embeddings = allocate_aligned_zeros(field_count * padded_dim * LANES)
    unit_embeddings = allocate_aligned_zeros(field_count * padded_dim * LANES)
    edges = allocate_aligned_zeros(field_count * field_count * LANES)
    pooled = allocate_aligned_zeros(len(scorer.direct_weights) * LANES)
    logits = np.zeros(sample_count + LANES, np.float32)
    for first_sample in range(0, sample_count, LANES):
        _embed_fields(scorer, rows, weights, first_sample, embeddings, logits[first_sample:])
        if len(scorer.filters):
            if scorer.is_cosine_distance:
                _normalize_embeddings(embeddings, field_count, unit_embeddings)
            _build_edges(
                scorer, unit_embeddings if scorer.is_cosine_distance else embeddings, edges
            )
            for layer in range(len(scorer.filters)):
                _apply_crossing_layer(scorer, layer, embeddings, edges, pooled, next_embeddings)
            _add_head_output(scorer, pooled, logits[first_sample:])
    return logits[:sample_count] + scorer.bias


@kernel
def _embed_fields(
    scorer: CompiledScorer,
    rows: np.ndarray,
    weights: np.ndarray,
    first_sample: int,
    embeddings: np.ndarray,
    logits: np.ndarray,
) -> None:
    """Embed up to `LANES` samples into `embeddings`, and add first-order terms to `logits`."""
    field_count, dim = scorer.offsets.shape
    table = scorer.table
    padded_dim = len(embeddings) // field_count // LANES
    lane_count = min(LANES, rows.shape[1] - first_sample)
    sums = np.empty((dim + 1, LANES), np.float32)
    first_slot = 0
    for field in range(field_count):
        sums[:] = 0
        for slot in range(first_slot, scorer.slot_stops[field]):
            slot_rows = rows[slot, first_sample : first_sample + lane_count]
            slot_weights = weights[slot, first_sample : first_sample + lane_count]
            for axis in range(dim + 1):
                axis_values = table[axis]
                axis_sums = sums[axis]
                for lane in range(np.uint64(lane_count)):
                    axis_sums[lane] += axis_values[np.uint32(slot_rows[lane])] * slot_weights[lane]
        first_slot = scorer.slot_stops[field]
        for axis in range(dim):
            value = load(sums, axis * LANES) + scorer.offsets[field, axis]
            store(embeddings, (field * padded_dim + axis) * LANES, value)
        store(logits, 0, load(logits, 0) + load(sums, dim * LANES))


@kernel
def _normalize_embeddings(
    embeddings: np.ndarray, field_count: int, unit_embeddings: np.ndarray
) -> None:
    """Write each of the `field_count` `embeddings` to `unit_embeddings`, scaled to unit length."""
    field_stride = len(embeddings) // field_count
    for start in range(0, len(embeddings), field_stride):
        squared_norm = broadcast(0.0)
        for offset in range(start, start + field_stride, LANES):
            squared_norm += load(embeddings, offset) * load(embeddings, offset)
        scale = broadcast(1.0) / maximum(sqrt(squared_norm), MIN_EMBEDDING_NORM)
        for offset in range(start, start + field_stride, LANES):
            store(unit_embeddings, offset, load(embeddings, offset) * scale)


@kernel
def _build_edges(scorer: CompiledScorer, embeddings: np.ndarray, edges: np.ndarray) -> None:
    """Write the binary adjacency matrices to `edges`, from the distances between `embeddings`."""
    field_count = len(scorer.offsets)
    field_stride = len(embeddings) // field_count
    for field in range(field_count):
        for neighbour in range(field):
            squared_distance = broadcast(0.0)
            for offset in range(0, field_stride, LANES):
                value = load(embeddings, field * field_stride + offset)
                difference = value - load(embeddings, neighbour * field_stride + offset)
                squared_distance += difference * difference
            store(edges, (field * field_count + neighbour) * LANES, squared_distance)
            store(edges, (neighbour * field_count + field) * LANES, squared_distance)
    for field in range(field_count):
        row = edges[field * field_count * LANES : (field + 1) * field_count * LANES]
        store(row, field * LANES, _MAX_DISTANCE)  # A field is not its own neighbour.
        limit = broadcast(_MAX_DISTANCE)
        nearest = broadcast(_MAX_DISTANCE)
        # Each round lowers `limit` to the largest squared distance below it.
        for _ in range(abs(scorer.removal_count)):
            farthest = broadcast(0.0)
            for offset in range(0, len(row), LANES):
                squared_distance = load(row, offset)
                below_limit = select_where_greater(limit, squared_distance, squared_distance, 0.0)
                farthest = maximum(farthest, below_limit)
                nearest = minimum(nearest, squared_distance)
            limit = farthest
        if scorer.removal_count == _THRESHOLD_GRAPH:
            radius = sqrt(nearest) + (sqrt(limit) - sqrt(nearest)) * scorer.density
            limit = radius * radius
        for offset in range(0, len(row), LANES):
            store(row, offset, select_where_greater(limit, load(row, offset), 1.0, 0.0))


@kernel
def _apply_crossing_layer(  # noqa: C901  # The hot loops stay in one kernel for speed.
    scorer: CompiledScorer,
    layer: int,
    embeddings: np.ndarray,
    edges: np.ndarray,
    pooled: np.ndarray,
    next_embeddings: np.ndarray,
) -> None:
    """Pool one layer's crossings into `pooled`, and update `embeddings` for the next layer."""
    field_count, dim = scorer.offsets.shape
    filters = scorer.filters[layer]
    field_stride = len(embeddings) // field_count
    is_last_layer = layer == len(scorer.filters) - 1
    neighbour_sums = np.empty(_AXIS_BLOCK * LANES, np.float32)
    if not is_last_layer:
        next_embeddings[:] = embeddings
    for filter_index in range(len(filters)):
        filter_output = pooled[(layer * len(filters) + filter_index) * dim * LANES :]
        for field in range(field_count):
            for first_axis in range(0, dim, _AXIS_BLOCK):
                sum_0 = sum_1 = sum_2 = sum_3 = broadcast(0.0)
                for neighbour in range(np.uint64(field_count)):
                    offset = np.int64(neighbour) * field_stride + first_axis * LANES
                    edge = load(edges, (field * field_count + np.int64(neighbour)) * LANES)
                    weight = edge * filters[filter_index, field][neighbour]
                    sum_0 += weight * load(embeddings, offset)
                    sum_1 += weight * load(embeddings, offset + LANES)
                    sum_2 += weight * load(embeddings, offset + 2 * LANES)
                    sum_3 += weight * load(embeddings, offset + 3 * LANES)
                store(neighbour_sums, 0, sum_0)
                store(neighbour_sums, LANES, sum_1)
                store(neighbour_sums, 2 * LANES, sum_2)
                store(neighbour_sums, 3 * LANES, sum_3)
                for axis in range(first_axis, min(first_axis + _AXIS_BLOCK, dim)):
                    offset = field * field_stride + axis * LANES
                    neighbour_sum = load(neighbour_sums, (axis - first_axis) * LANES)
                    crossing = neighbour_sum * load(embeddings, offset)
                    if not is_last_layer:
                        updated = load(next_embeddings, offset) + crossing / len(filters)
                        store(next_embeddings, offset, updated)
                    if field > 0:
                        previous = load(filter_output, axis * LANES)
                        if scorer.is_max_pooling:
                            crossing = maximum(previous, crossing)
                        else:
                            crossing = previous + crossing
                    store(filter_output, axis * LANES, crossing)
    if not is_last_layer:
        embeddings[:] = next_embeddings


@kernel
def _add_head_output(scorer: CompiledScorer, pooled: np.ndarray, logits: np.ndarray) -> None:
    """Scale `pooled` in place, and add the direct path and the hidden layer to `logits`."""
    total = load(logits, 0)
    input_count = len(scorer.direct_weights)
    for index in range(input_count):
        store(pooled, index * LANES, load(pooled, index * LANES) * scorer.pooling_scale)
        total += load(pooled, index * LANES) * scorer.direct_weights[index]
    for unit in scorer.hidden_units:
        activation = broadcast(unit[input_count])
        for index in range(input_count):
            activation += load(pooled, index * LANES) * unit[index]
        total += maximum(activation, 0.0) * unit[input_count + 1]
    store(logits, 0, total)
