"""One LightGCN tower (He et al. 2020), and the underlying graph propagation.

The nodes of the graph are all the users, followed by all the items.
"""

from typing import Any, override

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn
from torch.nn.functional import embedding_bag

from nightrec.recmodels.kernels import get_entry_rows, replace_values

# A tower appends this many columns to its embeddings, so that dot products include the biases.
BIAS_COLUMN_COUNT = 2
_INITIAL_EMBEDDING_STD = 0.1
# Added to a Gram matrix's diagonal, so that its Cholesky factor exists at any rank.
_RELATIVE_JITTER = 1e-6
_MIN_JITTER = 1e-12


class DeviceCsr:
    """A CSR matrix whose arrays are tensors on a device."""

    def __init__(self, matrix: sparse.csr_array, device: torch.device) -> None:
        self.indptr = torch.as_tensor(matrix.indptr, dtype=torch.int32, device=device)
        self.indices = torch.as_tensor(matrix.indices, dtype=torch.int32, device=device)
        self.values = torch.as_tensor(matrix.data, device=device)

    def multiply(self, dense: Tensor, values: Tensor | None = None) -> Tensor:
        """Return `self @ dense` without autograd. `values`, if set, replaces the stored values."""
        # embedding_bag is faster than torch's own CSR product.
        return embedding_bag(
            self.indices,
            dense.detach(),
            self.indptr,
            mode="sum",
            per_sample_weights=self.values if values is None else values,
            include_last_offset=True,
        )


class InteractionGraph:
    """The bipartite user-item graph of a users x items matrix, whose values are ignored.

    Attributes:
        adjacency: Nodes x nodes. Each edge has the weight 1 / sqrt(user degree * item degree).
        relative_degree: Shape (n_nodes, 1). Each node's degree, at least 1, divided by the mean
            degree of the connected users or of the connected items.
    """

    def __init__(self, clicks: sparse.csr_array, device: torch.device) -> None:
        user_degrees = np.diff(clicks.indptr)
        item_degrees = np.bincount(clicks.indices, minlength=clicks.shape[1])
        degree_products = (
            user_degrees.astype(np.float32)[get_entry_rows(clicks)]
            * item_degrees.astype(np.float32)[clicks.indices]
        )
        edges = replace_values(clicks, 1 / np.sqrt(degree_products))
        symmetric = sparse.block_array([[None, edges], [edges.T, None]]).tocsr()
        self.adjacency = DeviceCsr(symmetric, device)
        relative = np.concatenate(
            [
                np.maximum(degrees, 1) / degrees[degrees > 0].mean()
                for degrees in (user_degrees, item_degrees)
            ]
        )
        self.relative_degree = torch.tensor(relative, dtype=torch.float32, device=device)[:, None]

    def average_layers(self, nodes: Tensor, layer_count: int) -> Tensor:
        """Return the mean of `nodes` and of its first `layer_count` propagations."""
        total = nodes
        for _ in range(layer_count):
            total = self.adjacency.multiply(total).add_(nodes)
        return total / (layer_count + 1)


class _AverageLayers(torch.autograd.Function):
    """The autograd function of `average_layers`, which is a self-adjoint linear operator."""

    @staticmethod
    def forward(context: Any, nodes: Tensor, graph: InteractionGraph, layer_count: int) -> Tensor:
        context.graph = graph
        context.layer_count = layer_count
        return graph.average_layers(nodes, layer_count)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        gradient = context.graph.average_layers(gradients[0].contiguous(), context.layer_count)
        return gradient, None, None


def propagate_once(nodes: Tensor, graph: InteractionGraph) -> Tensor:
    """Return `graph.adjacency @ nodes` as a differentiable operation."""
    return 2 * _AverageLayers.apply(nodes, graph, 1) - nodes


class Tower(nn.Module):
    """A LightGCN with bias terms. The dot product of a user's and an item's output is a logit.

    Args:
        user_count: The number of user nodes.
        covariates: Shape (n_nodes, n_covariates). Known quantities, such as popularity, which
            contribute linearly to each node's bias.
        dim: The embedding size.
        layer_count: The number of propagation layers.
        generator: The source of the initial embeddings.

    Attributes:
        nodes: The embeddings, of shape (n_nodes, dim).
        item_bias: A free bias for each item.
        coefficients: The coefficient of each covariate.
    """

    def __init__(
        self,
        user_count: int,
        covariates: Tensor,
        dim: int,
        layer_count: int,
        generator: torch.Generator,
    ) -> None:
        super().__init__()
        self._user_count = user_count
        self._covariates = covariates
        self._layer_count = layer_count
        node_count, covariate_count = covariates.shape
        self.nodes = nn.Parameter(
            _INITIAL_EMBEDDING_STD * torch.randn(node_count, dim, generator=generator)
        )
        self.item_bias = nn.Parameter(torch.zeros(node_count - user_count))
        self.coefficients = nn.Parameter(torch.zeros(covariate_count))

    @override
    def forward(self, graph: InteractionGraph, l2_growth: float) -> Tensor:
        """Return node vectors that end in [bias, 1] for a user, and in [1, bias] for an item."""
        # Scaling a node down makes plain weight decay act as a penalty that grows with its degree.
        nodes = self.nodes * graph.relative_degree ** (-l2_growth / 2)
        embeddings = _AverageLayers.apply(nodes, graph, self._layer_count)
        bias = self._covariates @ self.coefficients
        user_bias = bias[: self._user_count]
        item_bias = bias[self._user_count :] + self.item_bias
        user_bias_column = torch.cat([user_bias, torch.ones_like(item_bias)])
        item_bias_column = torch.cat([torch.ones_like(user_bias), item_bias])
        return torch.cat([embeddings, user_bias_column[:, None], item_bias_column[:, None]], dim=1)


def compute_singular_values(users: Tensor, items: Tensor) -> Tensor:
    """Return the singular values of `users @ items.T`, by solving only a dim x dim problem."""
    core = _compute_gram_cholesky(users).T @ _compute_gram_cholesky(items)
    return torch.linalg.svdvals(core.nan_to_num()).float()


def compute_spectral_gap(users: Tensor, items: Tensor, rank: int) -> Tensor:
    """Return the mean of the top `rank` singular values minus the mean of the next `rank`."""
    values = compute_singular_values(users, items)
    return (values[:rank].sum() - values[rank : 2 * rank].sum()) / rank


def _compute_gram_cholesky(vectors: Tensor) -> Tensor:
    gram = (vectors.T @ vectors).double()
    jitter = _RELATIVE_JITTER * gram.diagonal().max().detach() + _MIN_JITTER
    return torch.linalg.cholesky_ex(gram + jitter * torch.eye(len(gram), device=gram.device)).L
