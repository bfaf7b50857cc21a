"""Tests of the `history` and `item_knn` members, against scores computed from the raw rows."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import sparse

from nightrec.recmodels.data.ground_truth import GroundTruth
from nightrec.recmodels.members import Context, Request
from nightrec.recmodels.members.history import HistoryMember, count_decayed_events
from nightrec.recmodels.members.item_graph import ItemGraphMember
from nightrec.recmodels.members.item_knn import ItemKnnMember
from nightrec.recmodels.members.trend_blend import Blend
from nightrec.recmodels.members.trending import TrendingMember
from nightrec.recmodels.rules.eligibility import Rules
from nightrec.recmodels.training.plan import TrainingPlan
from nightrec.schemas import Section
from nightrec.schemas.lists import ListsConfig
from tests.recmodels.training_runs import build_config, build_fold, fit_default_member

HABIT, RECENT, TRENDING = range(3)
HABIT_DAYS_AGO = (20, 21, 22, 22.1)
FUNNEL_WEIGHTS = {"view": 1, "purchase": 5}


def build_request(rows, repeats):
    fold = build_fold(rows)
    members = {
        member_class.name: fit_default_member(member_class, fold)
        for member_class in (TrendingMember, ItemGraphMember)
    }
    rules = Rules.from_settings(fold, ListsConfig(repeats=repeats, keep_stopped=True))
    return Request(fold, rules, members)


def fit_member(member_class, request, evidence=()):
    context = Context(upstream=request.members, evidence=evidence)
    return member_class.fit(request.fold, Section(), context)


@pytest.fixture(scope="module")
def history_request():
    rows = [("a", "habit", days_ago) for days_ago in HABIT_DAYS_AGO]
    return build_request([*rows, ("a", "recent", 1), ("b", "trending", 1)], True).take([0])


def test_history_score_is_the_decayed_number_of_events(history_request):
    scores = count_decayed_events(history_request.users, 7).toarray()[0]

    habit_score = sum(0.5 ** (days_ago / 7) for days_ago in HABIT_DAYS_AGO)
    np.testing.assert_allclose(scores, [habit_score, 0.5 ** (1 / 7), 0], rtol=1e-5)


def test_history_is_followed_by_trending_items(history_request):
    lists = fit_member(HistoryMember, history_request).candidates(history_request, 3)

    assert lists.items.tolist() == [[HABIT, RECENT, TRENDING]]


@pytest.mark.parametrize("relevant_item", [HABIT, RECENT])
def test_history_selects_the_half_life_that_predicted_an_earlier_window(
    history_request, relevant_item
):
    truth = GroundTruth(sparse.csr_array(np.eye(3, dtype=np.float32)[[relevant_item]]), 3)

    member = fit_member(
        HistoryMember, history_request, [HistoryMember.observe(history_request, truth)]
    )

    assert member.candidates(history_request, 1).items.tolist() == [[relevant_item]]


@pytest.mark.parametrize(
    ("sections", "expected"),
    [
        ({}, False),
        ({"lists": {"repeats": True}}, True),
        ({"events": {"seen": ["purchase"]}}, True),
        ({"events": {"weights": FUNNEL_WEIGHTS, "seen": ["purchase"]}}, True),
        ({"events": {"weights": FUNNEL_WEIGHTS, "seen": ["View", "purchase"]}}, False),
    ],
)
def test_history_is_trained_only_if_a_history_item_may_be_listed(sections, expected):
    plan = TrainingPlan.from_config(build_config("slim", **sections))

    assert ("history" in plan.settings) == expected


@pytest.mark.parametrize("repeats", [False, True])
def test_item_knn_candidates_are_the_best_of_the_dense_formula(repeats):
    random = np.random.default_rng(0)
    columns = (random.integers(60, size=500), random.integers(80, size=500), random.random(500))
    rows = [(f"u{user}", f"i{item}", 40 * age) for user, item, age in zip(*columns, strict=True)]
    request = build_request(rows, repeats)
    blend = Blend(half_life=7, trend_weight=3, lift_half_life=3, lift_power=0.5)
    member = replace(fit_member(ItemKnnMember, request), blend_settings=blend._asdict())

    lists = member.candidates(request, 5)

    histories = request.users.apply_decay(7).toarray()
    similarities = request.member(ItemGraphMember).graph.toarray() + np.eye(histories.shape[1])
    trend = request.member(TrendingMember).scores
    expected = histories / histories.sum(axis=1, keepdims=True) @ similarities
    expected = expected * request.fold.trends.compute_lift(3) ** 0.5 + 3 * trend / trend.sum()
    if not repeats:
        expected[histories > 0] = 0
    np.testing.assert_allclose(lists.scores, -np.sort(-expected)[:, :5], rtol=1e-4)
    np.testing.assert_allclose(
        lists.scores, np.take_along_axis(expected, lists.items, axis=1), rtol=1e-4
    )
