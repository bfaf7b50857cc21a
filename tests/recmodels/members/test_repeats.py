import numpy as np
import pytest

from nightrec.recmodels.kernels import NO_ITEM
from nightrec.recmodels.members import Pairs, Request
from nightrec.recmodels.members.repeats import RepeatsMember
from nightrec.recmodels.rules.eligibility import Rules
from nightrec.schemas.lists import ListsConfig
from tests.recmodels.training_runs import build_fold, fit_default_member

MILK, SALT, TEA, YAM = range(4)


@pytest.fixture
def shop_request():
    """Return a request in which user `a` has five visits, three of them with milk.

    The first visit with milk has two events.
    """
    milk_rows = [("a", "milk", days_ago) for days_ago in (29.5, 29.4, 19.5, 9.5)]
    fold = build_fold([*milk_rows, ("a", "salt", 39.5), ("a", "tea", 0.5), ("b", "yam", 3)])
    members = {"repeats": fit_default_member(RepeatsMember, fold)}
    return Request(fold, Rules.from_settings(fold, ListsConfig(repeats=True)), members)


def compute_milk_and_yam_features(request):
    pairs = Pairs(np.zeros(2, int), np.array([MILK, YAM]))
    features = request.member(RepeatsMember).features(request, pairs)
    return {feature.name: feature.values for feature in features}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("visits_with_item", [3, 0]),
        ("share_of_visits", [3 / 6, 0]),
        ("share_of_visits_since_first_use", [3 / 5, 0]),
        (
            "visits_with_item_30d",
            [sum(0.5 ** (days_ago / 30) for days_ago in (29.5, 19.5, 9.5)), 0],
        ),
        ("visits_since_last_use", [1, np.nan]),
        ("mean_repeat_interval", [10, np.nan]),
        ("repeat_intervals_elapsed", [0.95, np.nan]),
    ],
)
def test_features_count_same_day_events_as_one_visit(shop_request, name, expected):
    values = compute_milk_and_yam_features(shop_request)[name]
    np.testing.assert_allclose(values, expected, rtol=1e-3)


def test_repeated_item_has_the_higher_repeat_rate(shop_request):
    milk_rate, yam_rate = compute_milk_and_yam_features(shop_request)["item_repeat_rate"]
    assert milk_rate > yam_rate


def test_candidates_are_the_history_sorted_by_decayed_visits(shop_request):
    candidates = shop_request.member(RepeatsMember).candidates(shop_request, 4)
    assert candidates.items.tolist() == [[MILK, TEA, SALT, NO_ITEM], [YAM, *[NO_ITEM] * 3]]
