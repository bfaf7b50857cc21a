import numpy as np
import pytest

from nightrec.recmodels.evaluation.selection import WindowScores, select_model
from nightrec.recmodels.members.item_knn import ItemKnnMember
from nightrec.recmodels.members.registry import load_member_classes
from nightrec.recmodels.training import Fit

USER_COUNT = 100
# Selection reads only class attributes, so the classes stand in for fitted members.
FITS = {
    name: Fit(load_member_classes()[name]) for name in ("trending", "slim", "slim_trend", "stack")
}


def build_window(stack, slim_trend, deviation=0.0, missing=None):
    """Return scores with mean NDCGs `stack` and `slim_trend`, omitting the member `missing`.

    `deviation` is the standard deviation of the stack's per-user NDCG.
    """
    ndcg = {name: np.zeros(USER_COUNT) for name in FITS if name != missing}
    ndcg["slim_trend"] += slim_trend
    ndcg["stack"] += stack + np.tile([-deviation, deviation], USER_COUNT // 2)
    return WindowScores({}, ndcg)


def select_member(*windows):
    return select_model(windows, FITS, 0).model.member


def test_generator_is_selected_if_its_lead_exceeds_the_margin_in_every_window():
    assert select_member(build_window(stack=0.40, slim_trend=0.45)) == "slim_trend"


@pytest.mark.parametrize(("stack", "slim_trend"), [(0.40, 0.45), (0.02, 0.2)])
def test_ranker_is_selected_if_the_generator_leads_in_only_one_window(stack, slim_trend):
    ranker_leads = build_window(stack=0.12, slim_trend=0.08)
    assert select_member(ranker_leads, build_window(stack, slim_trend)) == "stack"


def test_selection_includes_a_window_that_lacks_one_generator():
    ranker_leads = build_window(stack=0.12, slim_trend=0.08, missing="slim")
    assert select_member(ranker_leads, build_window(stack=0.40, slim_trend=0.45)) == "stack"


@pytest.mark.parametrize(("deviation", "expected"), [(0.2, "stack"), (0.05, "slim_trend")])
def test_generator_improvement_must_exceed_the_threshold_by_one_standard_error(deviation, expected):
    assert select_member(build_window(stack=0.10, slim_trend=0.12, deviation=deviation)) == expected


def test_generator_with_the_largest_quota_is_selected_when_there_is_no_window():
    assert select_member() == "slim_trend"


@pytest.mark.parametrize(
    ("requested_names", "item_knn_ndcg", "expected"),
    [
        (["slim"], 0.21, "slim"),
        (["slim"], 0.3, "item_knn"),
        (["trending"], 0.3, "trending"),
        (["item_knn"], 0.3, "item_knn"),
    ],
)
def test_item_knn_is_selected_only_with_a_clear_lead_and_if_models_use_allows(
    requested_names, item_knn_ndcg, expected
):
    all_fits = FITS | {"item_knn": Fit(ItemKnnMember({}, 1.0))}
    fits = {name: all_fits[name] for name in ("trending", "item_knn", *requested_names)}
    mean_ndcg = {"trending": 0.1, "slim": 0.2, "item_knn": item_knn_ndcg}
    window = WindowScores({}, {name: np.full(USER_COUNT, mean_ndcg[name]) for name in fits})

    assert select_model([window], fits, 0, requested_names).model.member == expected
