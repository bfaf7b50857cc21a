"""The GCFM network in torch, which computes feature crossings on a per-sample field graph."""

from typing import override

import numpy as np
import torch
from torch import Tensor, nn

from nightrec.recmodels.algorithms.gcfm.fields import UNSEEN_ROW, EncodedSamples, InputField
from nightrec.recmodels.algorithms.gcfm.settings import (
    MIN_EMBEDDING_NORM,
    GCFMSettings,
    count_neighbours,
)
from nightrec.recmodels.algorithms.torch_setup import create_seeded_linear, load_frozen_weights

# A pair's gradient is proportional to both embeddings, so categories start large enough to cross
# before the L2 penalty shrinks them. A numeric field starts nearly flat, since its rows accumulate.
_INITIAL_CATEGORICAL_STD = 0.2
_INITIAL_NUMERIC_STD = 0.03
# The offsets scale the main effects that the crossings represent. Large ones hide the interactions.
_INITIAL_OFFSET_STD = 0.05
_INITIAL_FILTER_MEAN = 0.5
_INITIAL_FILTER_STD = 0.5
_INITIAL_DIRECT_GAIN = 2
# Each knot's increment is scaled by sqrt(_CURVE_SCALE / knot count).
_CURVE_SCALE = 4

# Up to this many non-neighbours per field, removing the farthest one by one is several times
# faster than `kthvalue`.
_MAX_REMOVAL_ROUNDS = 14
_TIE_BREAK_EPSILON = 1e-7  # Multiplied by the field index, and added to squared distances.
_REMOVAL_OFFSET = 1e12  # Subtracted from a squared distance, whose sign then marks it as removed.
_SELF_DISTANCE = 1e9  # Excludes a field from the search for its own nearest neighbour.

# The number of midpoints at which integrated gradients are evaluated.
_INTEGRATION_STEPS = 64


@torch.no_grad()
def build_adjacency(embeddings: Tensor, density: float, graph_type: str) -> Tensor:
    """Build each sample's directed graph, from the Euclidean distances between its fields.

    Args:
        embeddings: Shape (n_samples, n_fields, dim).
        density: The `density` setting. With fewer than three fields, any positive value acts as 1.
        graph_type: `"nearest"` or `"threshold"`.

    Returns:
        Shape (n_samples, n_fields, n_fields), with 1 where the column's field is a neighbour of
        the row's field, and otherwise 0.
    """
    sample_count, field_count, _ = embeddings.shape
    off_diagonal = 1 - torch.eye(field_count, dtype=embeddings.dtype, device=embeddings.device)
    if density == 0:
        return torch.zeros_like(off_diagonal).expand(sample_count, -1, -1)
    if density == 1 or field_count < 3:
        return off_diagonal.expand(sample_count, -1, -1)
    products = embeddings @ embeddings.mT
    squared_norms = products.diagonal(dim1=1, dim2=2).clone()
    squared_distances = (
        products.mul_(-2).add_(squared_norms[:, None]).add_(squared_norms[:, :, None]).clamp_(min=0)
    )
    if graph_type == "nearest":
        edges = _mark_nearest_fields(squared_distances, count_neighbours(field_count, density))
        return edges.mul_(off_diagonal)
    # If the distances were uniformly distributed, this radius would keep `density` of the edges.
    distances = squared_distances.sqrt_()
    farthest = distances.amax(dim=2, keepdim=True)
    nearest = (distances + (1 - off_diagonal) * _SELF_DISTANCE).amin(dim=2, keepdim=True)
    radius = nearest.lerp_(farthest, density)
    return distances.le_(radius).mul_(off_diagonal)


def _mark_nearest_fields(squared_distances: Tensor, neighbour_count: int) -> Tensor:
    """Binarise `squared_distances` in place: 1 for each field and its nearest neighbours."""
    field_count = squared_distances.shape[1]
    field_indices = torch.arange(field_count, device=squared_distances.device)
    squared_distances += _TIE_BREAK_EPSILON * field_indices
    removal_count = field_count - 1 - neighbour_count
    if removal_count > _MAX_REMOVAL_ROUNDS:
        radius = squared_distances.kthvalue(neighbour_count + 1, dim=2, keepdim=True).values
        return squared_distances.le_(radius)
    for _ in range(removal_count):
        farthest = squared_distances.amax(dim=2, keepdim=True)
        squared_distances.sub_(squared_distances.clone().ge_(farthest), alpha=_REMOVAL_OFFSET)
    return squared_distances.ge_(0)


def compute_crossings(embeddings: Tensor, edges: Tensor, filters: Tensor) -> Tensor:
    """Compute the graph convolution E * ((A * W) @ E) for each filter W.

    Args:
        embeddings: E, of shape (n_samples, n_fields, dim).
        edges: A, of shape (n_samples, n_fields, n_fields).
        filters: Shape (n_filters, n_fields, n_fields).

    Returns:
        Shape (n_samples, n_filters, n_fields, dim).
    """
    weighted_edges = (edges[:, None] * filters).flatten(1, 2)
    return (weighted_edges @ embeddings).unflatten(1, filters.shape[:2]) * embeddings[:, None]


class GCFMNetwork(nn.Module):
    """The trainable GCFM network. A field vector is an embedding followed by a first-order term.

    The parameters' names are the keys of stored weights, so renaming a parameter requires a
    migration.

    Attributes:
        table: Shape (n_rows, dim + 1). A knot's row contains the increment from the previous knot,
            so that the L2 penalty keeps a numeric field's curve smooth.
        offsets: Shape (n_fields, dim). Added to each field's embedding and never penalised, because
            a crossing of zero vectors has no gradient.
        filters: Shape (layers, filters, n_fields, n_fields).
        direct: The linear path from the pooled crossings to the logit, and the global bias.
        hidden: The hidden layer of the prediction head.
        output: The output layer of the prediction head.
    """

    def __init__(
        self, fields: list[InputField], settings: GCFMSettings, generator: torch.Generator
    ) -> None:
        super().__init__()
        self.settings = settings
        field_count = len(fields)
        slot_counts = torch.tensor([field.slots for field in fields])
        self._slot_fields = _create_buffer(torch.repeat_interleave(slot_counts))
        self._create_knot_buffers(fields)

        row_count = fields[-1].first + fields[-1].row_count
        table = torch.randn(row_count, settings.dim + 1, generator=generator)
        for field in fields:
            std = _INITIAL_CATEGORICAL_STD if field.knots is None else _INITIAL_NUMERIC_STD
            table[field.first : field.first + field.row_count] *= std
        table[:, -1] = 0
        table[UNSEEN_ROW] = 0
        self.table = nn.Parameter(table)
        offsets = torch.randn(field_count, settings.dim, generator=generator)
        self.offsets = nn.Parameter(_INITIAL_OFFSET_STD * offsets)
        filter_shape = (settings.layers, settings.filters, field_count, field_count)
        noise = torch.randn(filter_shape, generator=generator)
        self.filters = nn.Parameter(noise * _INITIAL_FILTER_STD + _INITIAL_FILTER_MEAN)
        pooled_size = settings.layers * settings.filters * settings.dim
        hidden_size = max(settings.hidden, 1)
        self.direct = create_seeded_linear(pooled_size, 1, generator)
        self.direct.weight.data *= _INITIAL_DIRECT_GAIN
        self.hidden = create_seeded_linear(pooled_size, hidden_size, generator)
        self.output = create_seeded_linear(hidden_size, 1, generator)

    @classmethod
    def from_weights(
        cls, fields: list[InputField], settings: GCFMSettings, weights: dict[str, np.ndarray]
    ) -> GCFMNetwork:
        """Restore a trained network from `weights`, in float64 and with frozen parameters."""
        return load_frozen_weights(cls(fields, settings, torch.Generator()), weights)

    @override
    def forward(
        self, rows: Tensor, weights: Tensor, dropout_generator: torch.Generator | None = None
    ) -> Tensor:
        """Return the logits of `rows` and `weights`, with dropout if `dropout_generator` is set."""
        field_vectors = self.embed_fields(rows, weights)
        edges = self.build_edges(field_vectors)
        return self.compute_logits(field_vectors, edges, dropout_generator)

    def build_embedding_table(self) -> Tensor:
        """Return the embedding table, with each numeric field's knot increments accumulated.

        A field's curve is shifted so that its middle knot equals the field's null row.
        """
        curves = (self.table[self._knot_rows] * self._increment_scales).cumsum(0)
        curves = curves - curves[self._middle_knots] + self.table[self._null_rows]
        return self.table.index_copy(0, self._knot_rows, curves)

    def embed_fields(self, rows: Tensor, weights: Tensor) -> Tensor:
        """Embed `rows` and `weights` as field vectors of shape (n_samples, n_fields, dim + 1)."""
        slots = self.build_embedding_table().index_select(0, rows.flatten())
        slots = slots.unflatten(0, rows.shape) * (weights * (rows != UNSEEN_ROW))[:, :, None]
        field_vectors = slots.new_zeros(len(rows), len(self.offsets), slots.shape[-1])
        offsets = nn.functional.pad(self.offsets, (0, 1))
        return field_vectors.index_add(1, self._slot_fields, slots) + offsets

    def build_edges(self, field_vectors: Tensor) -> Tensor:
        """Return each sample's adjacency matrix, built from the embeddings in `field_vectors`."""
        embeddings = field_vectors.detach()[:, :, :-1]
        if self.settings.distance == "cosine":
            embeddings = nn.functional.normalize(embeddings, dim=2, eps=MIN_EMBEDDING_NORM)
        return build_adjacency(embeddings, self.settings.density, self.settings.graph)

    def compute_logits(
        self, field_vectors: Tensor, edges: Tensor, dropout_generator: torch.Generator | None = None
    ) -> Tensor:
        """Return each sample's logit from `field_vectors` and `edges`.

        Without edges, the logit is additive in the fields.
        """
        first_order = field_vectors[:, :, -1].sum(1) + self.direct.bias
        if not self.settings.density:
            return first_order
        pooled = self._pool_crossings(field_vectors[:, :, :-1].contiguous(), edges)
        if dropout_generator is not None and self.settings.dropout:
            keep_probability = 1 - self.settings.dropout
            uniform = torch.empty_like(pooled).uniform_(generator=dropout_generator)
            pooled = pooled * uniform.lt_(keep_probability).div_(keep_probability)
        logits = first_order + pooled @ self.direct.weight[0]
        if self.settings.hidden:
            logits = logits + self.output(self.hidden(pooled).relu())[:, 0]
        return logits

    def integrate_edge_gradients(self, samples: EncodedSamples) -> tuple[np.ndarray, np.ndarray]:
        """Attribute each logit of `samples` to edges, by integrated gradients.

        The integration path starts at the empty graph. This explains only the models of format 2,
        which store no background samples.

        Returns:
            The adjacency matrices and the mean gradients along the path, which are the
            contributions where an edge exists. Both have shape (n_samples, n_fields, n_fields).
        """
        rows, weights = map(torch.from_numpy, samples)
        field_vectors = self.embed_fields(rows, weights.double())
        edges = self.build_edges(field_vectors)
        contributions = torch.zeros(edges.shape, dtype=torch.float64)
        if self.settings.density:
            steps = torch.arange(_INTEGRATION_STEPS, dtype=torch.float64)[:, None, None]
            path = (steps + 0.5) / _INTEGRATION_STEPS
            for sample in range(len(edges)):
                scaled_edges = (path * edges[sample]).requires_grad_()
                repeated_vectors = field_vectors[sample].expand(_INTEGRATION_STEPS, -1, -1)
                logits = self.compute_logits(repeated_vectors, scaled_edges)
                contributions[sample] = torch.autograd.grad(logits.sum(), scaled_edges)[0].mean(0)
        return edges.numpy(), contributions.numpy()

    def _create_knot_buffers(self, fields: list[InputField]) -> None:
        """Create the buffers of `build_embedding_table`, which have one element per knot."""
        knot_rows: list[int] = []
        null_rows = []
        middle_knots = []
        increment_scales = []
        for field in fields:
            if field.knots is None:
                continue
            knot_count = len(field.knots)
            middle_knots += [len(knot_rows) + knot_count // 2] * knot_count
            null_rows += [field.first] * knot_count
            increment_scales += [(_CURVE_SCALE / knot_count) ** 0.5] * knot_count
            knot_rows += range(field.first + 1, field.first + 1 + knot_count)
        self._knot_rows = _create_buffer(torch.tensor(knot_rows).long())
        self._null_rows = _create_buffer(torch.tensor(null_rows).long())
        self._middle_knots = _create_buffer(torch.tensor(middle_knots).long())
        self._increment_scales = _create_buffer(torch.tensor(increment_scales)[:, None])

    def _pool_crossings(self, embeddings: Tensor, edges: Tensor) -> Tensor:
        """Pool the crossings of `embeddings` into shape (n_samples, layers * filters * dim)."""
        pooling = self.settings.pooling
        layer_outputs = []
        for layer, filters in enumerate(self.filters, 1):
            crossings = compute_crossings(embeddings, edges, filters)
            layer_outputs.append(crossings.amax(2) if pooling == "max" else crossings.sum(2))
            if layer < len(self.filters):
                embeddings = embeddings + crossings.mean(1)
        pooled = torch.cat(layer_outputs, dim=1).flatten(1)
        return pooled / edges.shape[1] if pooling == "mean" else pooled


def _create_buffer(tensor: Tensor) -> Tensor:
    """Wrap `tensor` in a non-persistent module buffer, which the state dict omits."""
    return nn.Buffer(tensor, persistent=False)
