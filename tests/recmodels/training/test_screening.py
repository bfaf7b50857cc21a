"""Tests of member screening on a news log, where trend scores outperform personalized scores."""

import pytest

from nightrec.recmodels.data.windows import SELECTION_STAGES
from nightrec.recmodels.evaluation.selection import score_models, select_model
from nightrec.recmodels.training import TrainingPlan
from tests.recmodels.training_runs import (
    ONE_THREAD,
    build_config,
    run_training,
    simulate_news_events,
)

pytestmark = pytest.mark.xdist_group("screening")


@pytest.fixture(scope="module")
def news_run():
    return run_training(simulate_news_events(14), build_config("slim", "dual_gcn"))


def test_screening_skips_an_optional_member_with_low_relative_ndcg(news_run):
    failure = news_run.splits["final"].fits["dual_gcn"].failure

    assert failure.kind == "skipped"
    assert "its NDCG was at most" in failure.reason


def test_trending_is_selected_on_a_news_log(news_run):
    splits = [news_run.splits[stage] for stage in SELECTION_STAGES]
    windows = [score_models(split.holdout, split.fits, None, ONE_THREAD) for split in splits]

    selection = select_model(windows, news_run.splits["final"].fits, 0)

    assert selection.model.name == "trending"


def test_trending_half_life_is_below_0_3_days_on_a_news_log(news_run):
    assert news_run.members["trending"].half_life_days < 0.3


def test_screening_does_not_skip_a_required_member():
    config = build_config("slim", "dual_gcn")

    run = run_training(simulate_news_events(14), config, required_members=["dual_gcn"])

    assert "dual_gcn" in run.members


def test_with_required_members_includes_their_dependencies():
    plan = TrainingPlan.from_config(build_config("slim")).with_required_members(["slim_trend"])
    assert plan.required_members == {"slim", "slim_trend"}
