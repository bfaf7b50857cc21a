"""Tests of GCFM's graph construction and feature crosses against reference implementations."""

import itertools

import numpy as np
import pytest
import torch
from sklearn.neighbors import kneighbors_graph

from nightrec.recmodels.algorithms.gcfm.network import build_adjacency, compute_crossings


def generate_embeddings(field_count):
    return torch.randn(5, field_count, 4, generator=torch.Generator().manual_seed(0))


def test_complete_graph_crossings_equal_twice_the_factorization_machine_pair_term():
    embeddings = generate_embeddings(6).double()
    pair_term = sum(
        (embeddings[:, left] * embeddings[:, right]).sum(1)
        for left, right in itertools.combinations(range(6), 2)
    )
    edges = build_adjacency(embeddings, 1.0, "nearest")
    crossings = compute_crossings(embeddings, edges, filters=torch.ones(1, 6, 6))
    torch.testing.assert_close(crossings.sum((1, 2, 3)), 2 * pair_term)


@pytest.mark.parametrize("field_count", [9, 30], ids=["by removal", "by kthvalue"])
def test_nearest_graph_matches_scikit_learn(field_count):
    embeddings = generate_embeddings(field_count)
    adjacency = build_adjacency(embeddings, 3 / (field_count - 1), "nearest")
    for sample, edges in zip(embeddings, adjacency, strict=True):
        np.testing.assert_array_equal(edges, kneighbors_graph(sample, 3).toarray())


@pytest.mark.parametrize("field_count", [9, 30])
def test_threshold_graph_connects_fields_within_the_interpolated_radius(field_count):
    embeddings = generate_embeddings(field_count)
    adjacency = build_adjacency(embeddings, 0.4, "threshold")
    for sample, edges in zip(embeddings, adjacency, strict=True):
        distances = torch.cdist(sample, sample)
        farthest = distances.amax(1)
        nearest = distances.fill_diagonal_(torch.inf).amin(1)
        radius = nearest + 0.4 * (farthest - nearest)
        assert torch.equal(edges > 0, distances <= radius[:, None])
