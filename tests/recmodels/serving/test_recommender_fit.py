"""Tests of `Recommender` trained on data frames, without a server or store."""

import subprocess
import sys
from datetime import datetime

import numpy as np
import polars as pl
import pytest

from benchmarks.holdout import HoldoutWindow
from nightrec.recmodels import SLIM, DualGCN, Recommender
from nightrec.schemas import ConfigError, DataError
from tests.recmodels.shop import (
    COLUMN_OPTIONS,
    EVENTS,
    ITEMS,
    SAMPLE_USERS,
    fit_recommender,
    get_default_recommender,
)

pytestmark = pytest.mark.xdist_group("recommender_fit")

CUTOFF = "2025-12-18"
SEEN_ITEMS = EVENTS.filter(user="u001")["item"].unique().sort()
DENIED_ITEM = "i002"
ITEMS_TO_RANK = ["unknown", *ITEMS["item"][:60], *SEEN_ITEMS, "i003"]


@pytest.fixture(scope="module")
def recommender():
    return get_default_recommender()


@pytest.fixture(scope="module")
def earlier_recommender():
    return fit_recommender(as_of=CUTOFF)


@pytest.fixture(scope="module")
def recommender_with_shelves():
    shelves = {"again": {"kind": "again"}, "local": {"kind": "popular", "by": "region"}}
    rules = {"where": "user.region != item.market", "rotate": 0.2}
    return fit_recommender(shelves=shelves, lists=rules)


@pytest.fixture(scope="module")
def reloaded_recommender(recommender_with_shelves, tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    recommender_with_shelves.save(directory)
    return Recommender.load(directory)


@pytest.fixture(scope="module")
def recommender_with_deny_list():
    return fit_recommender(lists={"deny": [DENIED_ITEM], "keep_stopped": True})


@pytest.fixture(scope="module")
def ranked_rows(recommender_with_deny_list):
    return recommender_with_deny_list.rank("u001", ITEMS_TO_RANK)


@pytest.fixture(scope="module", params=["{}.0", "00{}"])
def id_format(request):
    return request.param


@pytest.fixture(scope="module")
def recommender_with_numeric_ids(id_format):
    events = EVENTS.with_columns(
        pl.format(id_format, pl.col(name).str.slice(1).cast(int)).alias(name)
        for name in ("user", "item")
    )
    return Recommender.fit(events, **COLUMN_OPTIONS, models={"use": ["slim"]}, shelves={})


def test_shuffled_pandas_frame_produces_the_same_lists_as_polars(recommender):
    events = EVENTS.sample(fraction=1, shuffle=True, seed=0).to_pandas()

    from_pandas = fit_recommender(events.astype({"item": "category"}), items=ITEMS.to_pandas())

    expected = recommender.recommend_many(SAMPLE_USERS)
    assert from_pandas.recommend_many(SAMPLE_USERS.to_pandas()).equals(expected)


def test_fit_has_no_orchestration_or_storage_side_effects(tmp_path):
    script = (
        "import sys, polars as pl; from nightrec.recmodels import Recommender\n"
        "frame = pl.DataFrame({'u': [1, 1, 2], 'i': ['a', 'b', 'a'], 't': ['2025-01-01'] * 3})\n"
        "print(Recommender.fit(frame, user='u', item='i', time='t').recommend(2)['item_id'][0])\n"
        "print({'prefect', 'boto3'} & {*sys.modules})"
    )

    result = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, cwd=tmp_path
    )

    assert result.stdout.splitlines() == ["b", "set()"], result.stderr
    assert list(tmp_path.iterdir()) == []


def test_evaluate_matches_an_independent_implementation(earlier_recommender):
    events = EVENTS.rename({"user": "user_id", "item": "item_id"})
    events = events.with_columns(pl.col("time").dt.replace_time_zone("UTC"))
    future = HoldoutWindow(events, CUTOFF, 14)
    expected_ndcg = future.score_table(earlier_recommender.recommend_many(future.truth))

    published_row = earlier_recommender.evaluate(EVENTS).row(0, named=True)

    assert published_row["users"] == len(expected_ndcg)
    assert published_row["ndcg"] == pytest.approx(expected_ndcg.mean())


def test_evaluate_returns_a_lower_bound_on_the_ndcg_difference_per_baseline(earlier_recommender):
    published_row, *baseline_rows = earlier_recommender.evaluate(EVENTS).to_dicts()

    assert baseline_rows
    for row in baseline_rows:
        assert 0 < row["ndcg_lead_low"] < published_row["ndcg"] - row["ndcg"]


def test_evaluate_without_a_frame_flags_only_the_published_model(recommender):
    assert recommender.evaluate().filter("published")["model"].to_list() == [recommender.name]


def test_evaluate_rejects_a_frame_that_ends_before_the_cutoff(earlier_recommender):
    training_events = EVENTS.filter(pl.col("time") < datetime.fromisoformat(CUTOFF))

    with pytest.raises(DataError, match=f"before the model's cutoff, {CUTOFF}"):
        earlier_recommender.evaluate(training_events)


def test_saved_model_reproduces_the_main_lists(recommender_with_shelves, reloaded_recommender):
    expected = recommender_with_shelves.recommend_many(SAMPLE_USERS)

    assert reloaded_recommender.recommend_many(SAMPLE_USERS).equals(expected)


def test_saved_model_preserves_the_test_metrics(recommender_with_shelves, reloaded_recommender):
    assert reloaded_recommender.evaluate().equals(recommender_with_shelves.evaluate())


@pytest.mark.parametrize(("name", "key"), [("again", "u001"), ("local", "east")])
def test_saved_model_reproduces_the_shelves(
    recommender_with_shelves, reloaded_recommender, name, key
):
    assert reloaded_recommender.shelf(name, key).equals(recommender_with_shelves.shelf(name, key))


def test_save_replaces_an_earlier_saved_model(recommender, recommender_with_shelves, tmp_path):
    recommender.save(tmp_path)

    recommender_with_shelves.save(tmp_path)

    expected = recommender_with_shelves.recommend_many(SAMPLE_USERS)
    assert Recommender.load(tmp_path).recommend_many(SAMPLE_USERS).equals(expected)


def test_save_rejects_a_directory_with_other_files(recommender, tmp_path):
    (tmp_path / "notes.txt").touch()

    with pytest.raises(ConfigError, match="holds other files"):
        recommender.save(tmp_path)


def test_load_rejects_a_file_with_a_checksum_mismatch(recommender, tmp_path):
    recommender.save(tmp_path)
    (tmp_path / "model/users.parquet").write_bytes(b"")

    with pytest.raises(DataError, match="checksum"):
        Recommender.load(tmp_path)


def test_recommend_many_equals_recommend_for_each_distinct_user(recommender):
    users = ["u007", "unknown", "u001"]
    expected = pl.concat(recommender.recommend(user, 5) for user in users)

    assert recommender.recommend_many([*users, "u007"], 5).equals(expected)


def test_recommend_many_preserves_the_schema_for_empty_input(recommender):
    assert recommender.recommend_many([]).schema == recommender.recommend("u001").schema


def test_rank_returns_each_distinct_item_once(ranked_rows):
    assert sorted(ranked_rows["item_id"]) == sorted(set(ITEMS_TO_RANK))


def test_rank_assigns_consecutive_ranks_from_one(ranked_rows):
    assert ranked_rows["rank"].to_list() == list(range(1, ranked_rows.height + 1))


def test_rank_marks_unknown_and_denied_items_as_unranked(ranked_rows):
    assert ranked_rows.filter(source="unranked")["item_id"].to_list() == ["unknown", DENIED_ITEM]


def test_rank_order_of_unseen_items_matches_recommend(recommender_with_deny_list, ranked_rows):
    expected = recommender_with_deny_list.recommend("u001", 4, allow=ITEMS_TO_RANK)["item_id"]

    unseen_rows = ranked_rows.filter(~pl.col("item_id").is_in(SEEN_ITEMS.implode()))

    assert unseen_rows["item_id"].head(4).equals(expected)


def test_rank_returns_every_item_for_an_unknown_user(recommender):
    assert recommender.rank("unknown", ITEMS_TO_RANK).height == len(set(ITEMS_TO_RANK))


def test_rank_accepts_an_empty_list(recommender):
    assert recommender.rank("u001", []).is_empty()


def test_basket_increases_the_count_of_same_category_items_for_a_known_user(recommender):
    default_items = set(recommender.recommend("u001")["item_id"])
    category = ITEMS.filter(~pl.col("item").is_in(default_items))["category"].mode().min()
    category_items = ITEMS.filter(category=category)["item"]
    basket = category_items[:8]

    items = set(recommender.recommend("u001", history=basket)["item_id"])

    assert items.isdisjoint({*basket, *SEEN_ITEMS})
    assert len(items.intersection(category_items)) > len(default_items & set(category_items)) + 1
    assert len(items & default_items) >= 5


@pytest.mark.parametrize(
    "call",
    [
        pytest.param(lambda model, _: model.recommend(17), id="int"),
        pytest.param(lambda model, _: model.recommend(17.0), id="float"),
        pytest.param(lambda model, _: model.recommend_many(np.array([17])), id="recommend_many"),
        pytest.param(lambda model, text_id: model.recommend(text_id, deny=[17]), id="deny"),
        pytest.param(lambda model, text_id: model.rank(text_id, pl.Series([17])), id="rank"),
        pytest.param(lambda model, _: model.audience(17), id="audience"),
        pytest.param(lambda model, text_id: model.explain(17, text_id), id="explain"),
    ],
)
def test_numeric_id_is_rejected_if_the_stored_id_has_a_different_format(
    recommender_with_numeric_ids, id_format, call
):
    text_id = id_format.format(17)

    with pytest.raises(ConfigError, match=f"only as '{text_id}'"):
        call(recommender_with_numeric_ids, text_id)


def test_recommend_returns_the_fallback_for_an_unknown_numeric_id(recommender_with_numeric_ids):
    assert set(recommender_with_numeric_ids.recommend(99999)["source"]) == {"trending"}


@pytest.mark.parametrize("model_class", [SLIM, DualGCN])
@pytest.mark.parametrize("as_pandas", [False, True])
def test_matrix_model_rejects_a_frame(model_class, as_pandas):
    frame = pl.DataFrame({"user": [1, 2], "item": [3, 4]})

    with pytest.raises(ConfigError, match=r"Recommender\.fit"):
        model_class().fit(frame.to_pandas() if as_pandas else frame)


@pytest.mark.parametrize(
    ("frame", "options", "error_class", "message"),
    [
        (EVENTS, {"user": "usr"}, ConfigError, "Did you mean `user`"),
        (EVENTS, {"list": {}}, ConfigError, "Did you mean `lists`"),
        (EVENTS, {"title": "title"}, ConfigError, "Pass the item table as `items`"),
        (EVENTS, {"as_of": "2020-01-01"}, DataError, "No event is before"),
        (EVENTS.with_columns(time=pl.lit("soon")), {}, DataError, "no readable time"),
        (EVENTS.with_columns(time=pl.lit("03/04/2025")), {}, DataError, "day or the month"),
        (EVENTS.clear(), {}, DataError, "no row with a user"),
        ("events.csv", {}, ConfigError, "not a str"),
    ],
)
def test_invalid_fit_argument_raises_an_error_that_states_the_cause(
    frame, options, error_class, message
):
    with pytest.raises(error_class, match=message):
        Recommender.fit(frame, **COLUMN_OPTIONS | options)
