"""Tests of the dual GCN member on a log with a long tail and many one-item users."""

from dataclasses import replace

import numpy as np
import pytest

from nightrec.recmodels.members import Context, Pairs, Request, dual_gcn
from nightrec.recmodels.members.dual_gcn import DualGCNMember
from nightrec.recmodels.members.item_graph import ItemGraphMember
from nightrec.recmodels.rules.eligibility import Rules
from nightrec.schemas.lists import ListsConfig
from tests.recmodels.training_runs import build_fold, fit_default_member


@pytest.fixture(scope="module")
def tail_request():
    """Return a request for a user of item `lens`, which one other user paired with `tripod`."""
    rows = [("a", "lens", 1), ("b", "lens", 1), ("b", "tripod", 1)]
    rows += [(f"visitor{index}", f"popular{index % 8}", 1) for index in range(80)]
    fold = build_fold(rows)
    settings = DualGCNMember.Settings(steps=5, max_events=100)
    members = {
        ItemGraphMember.name: fit_default_member(ItemGraphMember, fold),
        DualGCNMember.name: DualGCNMember.fit(fold, settings, Context()),
    }
    rules = Rules.from_settings(fold, ListsConfig(keep_stopped=True))
    return Request(fold, rules, members).take([0])


def test_candidates_include_a_neighbour_outside_the_popular_pool(tail_request, monkeypatch):
    monkeypatch.setattr(dual_gcn, "_POPULAR_POOL_SIZE", 2)
    items = tail_request.member(DualGCNMember).candidates(tail_request, 1).items[0]
    assert tail_request.fold.catalogue.ids[items].to_list() == ["tripod"]


def test_sampled_fit_trains_on_the_users_with_several_items(tail_request):
    has_clicks = tail_request.member(DualGCNMember).towers[0].item_scale > 0
    assert tail_request.fold.catalogue.ids.filter(has_clicks).to_list() == ["lens", "tripod"]


def test_version_1_scores_by_click_probability_without_the_item_graph(tail_request):
    member = tail_request.member(DualGCNMember)
    stored = {"towers": member.towers, "parameters": [], "spectra": member.spectra}
    loaded = DualGCNMember.load(stored, 1)
    items = np.arange(tail_request.users.n_items)
    scores = loaded.pair_scores(replace(tail_request, members={}), Pairs(0 * items, items))
    logits = [tower.fold_in(tail_request.users.liked)[0] @ tower.items.T for tower in member.towers]
    np.testing.assert_allclose(scores, np.prod(1 / (1 + np.exp(-np.array(logits))), 0), rtol=1e-4)
