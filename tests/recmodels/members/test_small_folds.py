"""Tests of members on synthetic folds whose expected values are known exactly."""

import numpy as np
import polars as pl
import pytest

from nightrec.recmodels.data import lookup_indices
from nightrec.recmodels.members.base import Context, Request
from nightrec.recmodels.members.dual_gcn import DualGCNMember
from nightrec.recmodels.members.item_graph import ItemGraphMember
from nightrec.recmodels.members.slim import SlimMember
from nightrec.recmodels.members.values import IndexMapping
from nightrec.recmodels.rules.eligibility import Rules
from nightrec.schemas.lists import ListsConfig
from tests.recmodels.data.log_builders import build_fold

USER_COUNT = 40
# In the cold-start fold.
MUG_INDEX = 1
TOOL_BUYER_ROW = 0
TEA_BUYER_ROW = 1


def fit_member(member_class, fold, **settings):
    return member_class.fit(fold, member_class.Settings(**settings), Context())


def build_two_cluster_rows(even_user_items, odd_user_items):
    return [
        (f"u{user:02}", item, 0)
        for user in range(USER_COUNT)
        for item in (odd_user_items if user % 2 else even_user_items)
    ]


@pytest.fixture(scope="module")
def cold_start_request():
    """Return a request in which the cold-start item `mug` has the same category as item `cup`."""
    items = pl.DataFrame(
        {
            "item_id": ["cup", "mug", "nail", "saw", "tea"],
            "category": ["kitchen", "kitchen", "tools", "tools", "drinks"],
            "listed": True,
        }
    )
    fold = build_fold(build_two_cluster_rows(["saw", "nail"], ["tea", "cup"]), 1, items=items)
    return Request(fold, Rules.from_settings(fold, ListsConfig()), {})


@pytest.fixture(scope="module")
def fold_and_mapping():
    """Return a fold, and the index mapping from that fold to a later fold.

    The later fold has a new user and a new item, which both sort first.
    """
    rows = build_two_cluster_rows(["d", "e"], ["b", "c"])
    old_fold = build_fold(rows, 1)
    new_fold = build_fold([*rows, ("a", "a", 0)], 1)
    user_indices = lookup_indices(old_fold.users.ids, new_fold.users.ids)
    item_indices = lookup_indices(old_fold.catalogue.ids, new_fold.catalogue.ids)
    return old_fold, IndexMapping(user_indices, item_indices)


def test_slim_scores_a_cold_start_item_by_its_category(cold_start_request):
    slim = fit_member(SlimMember, cold_start_request.fold)
    mug_scores = slim.score(cold_start_request).toarray()[:, MUG_INDEX]
    assert mug_scores[TEA_BUYER_ROW] > 0
    assert mug_scores[TOOL_BUYER_ROW] == 0


def test_slim_explanation_terms_sum_to_the_cold_start_score(cold_start_request):
    slim = fit_member(SlimMember, cold_start_request.fold)
    request = cold_start_request.take(slice(TEA_BUYER_ROW, TEA_BUYER_ROW + 1))
    terms = slim.explain(request, MUG_INDEX).values["slim_terms"]
    expected = slim.score(cold_start_request).toarray()[TEA_BUYER_ROW, MUG_INDEX]
    assert sum(term["term"] for term in terms) == pytest.approx(expected)


def test_slim_warm_start_remaps_weights_by_item_id(fold_and_mapping):
    fold, mapping = fold_and_mapping
    slim = fit_member(SlimMember, fold)
    expected = np.pad(slim.weights.toarray(), (1, 0))
    np.testing.assert_array_equal(slim.carried(mapping).weights.toarray(), expected)


def test_dual_gcn_warm_start_remaps_embeddings_by_id(fold_and_mapping):
    fold, mapping = fold_and_mapping
    member = fit_member(DualGCNMember, fold, steps=3)
    old_embeddings = member.parameters[0].to_weights()["nodes"]
    new_embeddings = member.carried(mapping).parameters[0].to_weights()["nodes"]
    new_nodes = [0, USER_COUNT + 1]
    assert np.isnan(new_embeddings[new_nodes]).all()
    np.testing.assert_array_equal(np.delete(new_embeddings, new_nodes, axis=0), old_embeddings)


def test_item_graph_weights_are_shrunk_cosine_similarities():
    rows = [(f"u{user}", item, 0) for user in range(9) for item in ("a", "b" if user < 6 else "c")]
    graph = fit_member(ItemGraphMember, build_fold(rows, 1e-6)).graph.toarray()
    np.testing.assert_allclose(graph[0], [0, 6 / np.sqrt(12 * 9), 3 / np.sqrt(12 * 6)], rtol=1e-4)
    assert graph[1, 2] == 0
