"""The lists for a `history`, and their selection and evaluation, through `Recommender.fit`."""

import polars as pl
import pytest

from nightrec.recmodels import Compute, Recommender
from nightrec.recmodels.kernels import RankedLists
from nightrec.recmodels.members.session import SessionModelMember
from nightrec.tasks.release.gate import check_session_ndcg
from tests.recmodels.visits import ITEM_COUNT, format_item, simulate_visits

pytestmark = pytest.mark.xdist_group("session_lists")


def fit_recommender(events=None, use=("session",), **options):
    return Recommender.fit(
        simulate_visits() if events is None else events,
        user="user",
        item="item",
        time="time",
        models={"use": use, "session": {"trees": 5}},
        shelves={},
        evaluation={"max_users": 200},
        compute=Compute(1),
        **options,
    )


@pytest.fixture(scope="module")
def recommender():
    return fit_recommender()


def list_items(recommender, *arguments, **options):
    return recommender.recommend(*arguments, **options)["item_id"].to_list()


@pytest.mark.parametrize(
    ("history", "expected_item"),
    [(["i010", "i080"], "i081"), (["i080", "i010"], "i011"), (["i010", "i080", "i010"], "i011")],
)
def test_list_starts_with_the_successor_of_the_newest_item(recommender, history, expected_item):
    rows = recommender.recommend(history=history)

    assert rows["item_id"][0] == expected_item
    assert rows["source"][0] == "session"


def test_reason_cites_the_history_item_that_the_listed_item_follows(recommender):
    rows = recommender.recommend(history=["i010", "i080"])

    row = rows.row(by_predicate=pl.col("item_id") == "i011", named=True)
    assert row["because"] == ["i010"]
    assert row["reason"].endswith("often follows i010")


def test_denied_item_is_neither_listed_nor_cited(recommender):
    rows = recommender.recommend(history=["i010", "i080"], deny=["i010", "i081"])

    assert rows.height == 20
    assert "i081" not in rows["item_id"]
    assert "i010" not in rows["because"].explode()


def test_allowed_items_are_all_listed(recommender):
    allowed = ["i120", "i011", "i060"]

    items = list_items(recommender, history=["i010"], allow=allowed)

    assert items[0] == "i011"
    assert set(items) == set(allowed)


def test_history_of_unknown_items_is_ignored(recommender):
    assert recommender.recommend("u1", history=["other"]).equals(recommender.recommend("u1"))


def find_user_without_items(items):
    visits = simulate_visits()
    return min(set(visits["user"]) - set(visits.filter(pl.col("item").is_in(items))["user"]))


def test_known_user_gets_the_successor_and_no_seen_item(recommender):
    user = find_user_without_items(["i010", "i011"])
    seen_items = set(simulate_visits().filter(user=user)["item"])

    items = list_items(recommender, user, 100, history=["i010"])

    assert items[0] == "i011"
    assert not set(items) & {"i010", *seen_items}


def test_long_term_list_raises_only_a_known_users_scores(recommender):
    user = find_user_without_items(["i010"])
    rows = recommender.recommend(user, history=["i010"])
    anonymous_rows = recommender.recommend(history=["i010"], k=100)

    rows = rows.join(anonymous_rows, on="item_id", suffix="_anonymous")
    gains = rows["score"] - rows["score_anonymous"]

    assert 0.01 < gains.max() < 0.1


def test_rank_follows_the_order_of_the_history(recommender):
    rows = recommender.rank(None, ["i011", "i081", "other"], history=["i010", "i080"])

    assert rows["item_id"].to_list() == ["i081", "i011", "other"]
    assert rows["source"].to_list() == ["session", "session", "unranked"]


def test_explanation_has_the_rank_and_the_session_score(recommender):
    explanation = recommender.explain(None, "i081", history=["i010", "i080"])

    assert explanation.rank == 1
    assert explanation.session_score > 0


def test_explanation_of_an_unlisted_item_names_the_ranking_stage(recommender):
    listed_items = {"i010", *list_items(recommender, history=["i010"])}
    item = min(set(map(format_item, range(ITEM_COUNT))) - listed_items)

    assert recommender.explain(None, item, history=["i010"]).stage == "ranking"


def test_saved_model_has_the_same_session_lists_and_record(recommender, tmp_path):
    recommender.save(tmp_path / "model")

    loaded = Recommender.load(tmp_path / "model")

    assert loaded.recommend(history=["i010"]).equals(recommender.recommend(history=["i010"]))
    assert loaded.session_record == recommender.session_record


def test_session_model_and_covisitation_both_beat_trending(recommender):
    record = recommender.session_record

    assert record.model == "session"
    assert record.cases == 200
    assert min(record.metrics["ndcg"], record.metrics["baseline"]) > 5 * record.fallback_ndcg


@pytest.mark.parametrize(("high", "expected_pass"), [(-0.01, True), (-0.2, False)])
def test_gate_fails_only_far_below_covisitation(recommender, high, expected_pass):
    metrics = {"ndcg": 0.2, "baseline": 0.5, "difference": -0.3, "low": -0.4, "high": high}
    record = recommender.session_record.model_copy(update={"metrics": metrics})

    assert check_session_ndcg(record, margin=0.1).passed == expected_pass


def test_published_model_serves_if_it_predicts_validation_sessions_better(monkeypatch):
    rank_items = SessionModelMember.candidates

    def rank_worst_items_first(member, request, k):
        items, scores = rank_items(member, request, 100)
        return RankedLists(items[:, ::-1][:, :k], scores[:, :k])

    monkeypatch.setattr(SessionModelMember, "candidates", rank_worst_items_first)

    recommender = fit_recommender()

    assert recommender.session_record.model == recommender.name
    assert "is not used" in recommender.records["session"].skipped
    assert recommender.recommend(history=["i010"])["source"][0] == recommender.name


@pytest.mark.parametrize("method_name", ["fit", "candidates"])
def test_crash_of_the_member_leaves_the_published_model_serving(monkeypatch, method_name):
    monkeypatch.setattr(SessionModelMember, method_name, lambda *arguments: 1 / 0)

    recommender = fit_recommender()

    assert recommender.records["session"].crashed
    assert recommender.session_record is None
    assert recommender.recommend(history=["i010"])["source"][0] == recommender.name


def test_log_with_dates_only_has_no_session_model():
    recommender = fit_recommender(simulate_visits().with_columns(pl.col("time").dt.truncate("1d")))

    assert "session" not in recommender.records
    assert recommender.session_record is None
