"""Tests of sparse propagation and singular values against dense linear algebra."""

import pytest
import torch

from nightrec.recmodels.algorithms.dual_gcn.tower import (
    InteractionGraph,
    compute_singular_values,
    compute_spectral_gap,
    propagate_once,
)
from nightrec.recmodels.kernels import to_canonical_csr

USER_COUNT = 23
ITEM_COUNT = 31
DIM = 4


@pytest.fixture
def clicks():
    return torch.rand(USER_COUNT, ITEM_COUNT, generator=torch.Generator().manual_seed(0)) < 0.2


@pytest.fixture
def graph(clicks):
    return InteractionGraph(to_canonical_csr(clicks.numpy()), torch.device("cpu"))


@pytest.fixture
def dense_adjacency(clicks):
    edges = clicks / (clicks.sum(1, keepdim=True) * clicks.sum(0)).clamp(min=1).sqrt()
    return torch.block_diag(edges, edges.T).roll(USER_COUNT, dims=1)


@pytest.fixture
def nodes():
    return torch.randn(USER_COUNT + ITEM_COUNT, DIM, generator=torch.Generator().manual_seed(1))


def test_layer_average_matches_dense_propagation(graph, dense_adjacency, nodes):
    first_layer = dense_adjacency @ nodes
    expected = (nodes + first_layer + dense_adjacency @ first_layer) / 3
    torch.testing.assert_close(graph.average_layers(nodes, 2), expected)


def test_propagation_gradient_matches_dense_propagation(graph, dense_adjacency, nodes):
    nodes.requires_grad_()
    actual = torch.autograd.grad(propagate_once(nodes, graph).square().sum(), nodes)
    expected = torch.autograd.grad((dense_adjacency @ nodes).square().sum(), nodes)
    torch.testing.assert_close(actual, expected)


def test_singular_values_match_the_svd_of_the_score_matrix(nodes):
    users, items = nodes.split([USER_COUNT, ITEM_COUNT])
    expected = torch.linalg.svdvals(users @ items.T)[:DIM]
    torch.testing.assert_close(
        compute_singular_values(users, items), expected, rtol=1e-4, atol=1e-4
    )


def test_spectral_gap_is_the_difference_of_mean_singular_values(nodes):
    users, items = nodes.split([USER_COUNT, ITEM_COUNT])
    values = torch.linalg.svdvals(users @ items.T)
    expected = values[:2].mean() - values[2:4].mean()
    torch.testing.assert_close(
        compute_spectral_gap(users, items, 2), expected, rtol=1e-3, atol=1e-3
    )
