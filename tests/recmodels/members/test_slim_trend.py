import pytest

from nightrec.recmodels.members import Request
from nightrec.recmodels.members.slim_trend import BLEND_GRID, SlimTrendMember
from nightrec.recmodels.training import get_fitted_members
from tests.recmodels.training_runs import build_config, get_shop_events, run_training


def test_observed_ndcg_of_each_blend_matches_the_ndcg_of_generated_lists():
    split = run_training(get_shop_events(), build_config("slim")).splits["validation"]
    truth = split.holdout.truth
    request = Request(split.holdout.fold, split.holdout.rules, get_fitted_members(split.fits))
    expected = []
    for blend in BLEND_GRID:
        lists = SlimTrendMember.from_blend(request.fold, blend).candidates(request, truth.k)
        expected.append(truth.compute_ndcg(lists.items).sum())

    evidence = SlimTrendMember.observe(request, truth)

    assert evidence["ndcg_sums"].to_numpy()[0] == pytest.approx(expected, rel=0.01)
