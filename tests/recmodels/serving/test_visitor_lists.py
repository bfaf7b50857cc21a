"""Tests of the lists for visitors and for users without events, under rules on user attributes."""

import io
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from harness.projects import get_small_shop
from nightrec.recmodels import Recommender
from nightrec.recmodels.kernels import Compute
from nightrec.recmodels.ranking import similar_items
from nightrec.recmodels.rules.expressions import RuleExpression
from nightrec.recmodels.serving import segmentation
from nightrec.recmodels.serving.empty_lists import describe_empty_list
from nightrec.recmodels.serving.list_builder import ListBuilder
from nightrec.recmodels.serving.published_users import (
    PublishedUsers,
    build_user_rows,
    list_published_user_ids,
)
from nightrec.recmodels.serving.release import MAIN_LIST
from nightrec.recmodels.serving.shards import build_user_shard
from nightrec.recmodels.serving.visitor_lists import build_visitor_lists
from nightrec.schemas import ConfigError
from nightrec.schemas.column_types import ColumnType

pytestmark = pytest.mark.xdist_group("visitor_lists")

SHOP, EVENTS = get_small_shop()
ROW_INDEX = pl.int_range(pl.len())
ITEMS = SHOP.build_item_table().with_columns(
    market=pl.lit(pl.Series(["France", "Spain"])).gather(ROW_INDEX % 2),
    min_age=pl.lit(pl.Series([0, 0, 18])).gather(ROW_INDEX % 3),
)
# Each id with a suffix has no events, and sorts between two users who have events.
USER_IDS = EVENTS["user"].unique().sort()
USERS = pl.concat([USER_IDS, USER_IDS[:60] + "-new"]).to_frame("user")
USERS = USERS.with_columns(
    Country=pl.lit(pl.Series(["France"] * 3 + ["Spain", "Atlantis"])).gather(ROW_INDEX % 5),
    age=pl.lit(pl.Series([10, 30, 40])).gather(ROW_INDEX % 3),
)
RULE = "user.Country = item.market AND user.age >= item.min_age"
SHELVES = {
    "together": {"kind": "together"},
    "aisle": {"kind": "popular", "by": "item.category"},
    "picks": {"kind": "for_you", "length": 3},
    "again": {"kind": "again"},
}
SPANISH_CHILD = {"Country": "Spain", "age": 10}


def build_lists(release, users, names):
    builders = {name: release.get_list_builder(name) for name in names}
    return build_user_shard(release, users, builders, Compute(1))


def fit_recommender(**options):
    return Recommender.fit(
        EVENTS,
        user="user",
        item="item",
        time="time",
        items=ITEMS,
        users=USERS,
        title="title",
        category="category",
        models={"use": ["slim"]},
        **options,
    )


def with_list_rules(recommender, **rules):
    """Return `recommender` without shelves, and with `rules` changed in `[lists]`."""
    config = recommender.policy.setup
    config = config.model_copy(
        update={"lists": config.lists.model_copy(update=rules), "shelves": {}}
    )
    return replace(recommender, policy=replace(recommender.policy, setup=config), shelves={})


def build_published_users(release):
    return build_user_rows(release.fold, list_published_user_ids(release.fold, release.policy))


def read_file(visitor_lists, name):
    return pl.read_parquet(io.BytesIO(visitor_lists.files[f"{name}.parquet"].tobytes()))


def read_segment_rows(visitor_lists, name, attributes):
    values = {f"user.{key}": str(value) for key, value in attributes.items()}
    segment = read_file(visitor_lists, "segments").filter(**values)["segment"].item()
    return read_file(visitor_lists, f"segments/{name}").filter(segment=segment).drop("segment")


def list_allowed_items(attributes):
    is_allowed = (pl.col("market") == attributes["Country"]) & (
        pl.col("min_age") <= int(attributes["age"])
    )
    return set(ITEMS.filter(is_allowed)["item"])


@pytest.fixture(scope="module")
def recommender():
    return fit_recommender(lists={"where": RULE}, shelves=SHELVES)


@pytest.fixture(scope="module")
def visitor_lists(recommender):
    return build_visitor_lists(recommender, Compute(1))


@pytest.fixture(scope="module")
def shard(recommender):
    users = build_published_users(recommender)
    return build_lists(recommender, users, [MAIN_LIST, "picks", "again"])


def test_combinations_that_allow_the_same_items_share_a_segment(visitor_lists):
    table = read_file(visitor_lists, "segments")
    assert table.columns == ["segment", "user.Country", "user.age"]
    assert table.height == 9
    pairs = {
        (segment, frozenset(list_allowed_items({"Country": country, "age": age})))
        for segment, country, age in table.rows()
    }
    assert len(pairs) == len(dict(pairs)) == len({items for _, items in pairs}) == 5


@pytest.mark.parametrize("name", ["fallback", "similar_items", "shelves/together", "shelves/aisle"])
def test_segment_rows_obey_the_rule_for_every_combination(visitor_lists, name):
    assert not visitor_lists.violations
    listed_column = "similar_item_id" if name == "similar_items" else "item_id"
    for _, country, age in read_file(visitor_lists, "segments").rows():
        attributes = {"Country": country, "age": age}
        listed_items = set(read_segment_rows(visitor_lists, name, attributes)[listed_column])
        assert listed_items <= list_allowed_items(attributes)
        assert bool(listed_items) == (country != "Atlantis")


def test_python_returns_the_published_segment_rows(recommender, visitor_lists):
    fallback = read_segment_rows(visitor_lists, "fallback", SPANISH_CHILD)
    rows = recommender.recommend(k=200, attributes=SPANISH_CHILD)
    assert_frame_equal(rows.select(fallback.columns), fallback)
    queries = {
        "similar_items": recommender.similar,
        "shelves/together": recommender.together,
        "shelves/aisle": lambda key, **options: recommender.shelf("aisle", key, **options),
    }
    for name, query in queries.items():
        published = read_segment_rows(visitor_lists, name, SPANISH_CHILD)
        keys = published.to_series().unique(maintain_order=True)[:5]
        rows = pl.concat(query(key, attributes=SPANISH_CHILD) for key in keys)
        assert_frame_equal(rows.drop("title"), published.head(rows.height))


def test_similar_items_of_a_small_market_are_filled_from_the_whole_category(
    recommender, monkeypatch
):
    monkeypatch.setattr(similar_items, "_MIN_CATEGORY_CANDIDATES", 1)
    available_ids = recommender.fold.catalogue.ids.filter(recommender.rules.allowed)
    allowed_ids = list_allowed_items(SPANISH_CHILD) & set(available_ids)
    market = ITEMS.filter(pl.col("item").is_in(allowed_ids))
    for item_id, category in ITEMS.select("item", "category").rows():
        peer_count = market.filter(pl.col("item") != item_id, category=category).height
        rows = recommender.similar(item_id, 2, attributes=SPANISH_CHILD)
        assert rows.height >= min(peer_count, 2)


def test_attributes_apply_to_rank_explain_and_recommend_many(recommender):
    allowed_items = list_allowed_items(SPANISH_CHILD)
    ranking = recommender.rank(None, ITEMS["item"], attributes=SPANISH_CHILD)
    ranked_items = ranking.filter(pl.col("source") != "unranked")["item_id"]
    assert len(ranked_items) > 20
    assert set(ranked_items) <= allowed_items
    assert recommender.explain(None, ranked_items[0], attributes=SPANISH_CHILD).stage == "listed"
    assert recommender.explain(None, ranked_items[0]).stage == "rules"
    rows = recommender.recommend_many([USER_IDS[0], "unknown"], attributes=SPANISH_CHILD)
    assert rows["user_id"].n_unique() == 2
    assert set(rows["item_id"]) <= allowed_items


def test_attribute_of_none_counts_as_not_given(recommender):
    rows = recommender.recommend(attributes={"user.Country": "Spain", "age": None})
    assert set(rows["item_id"]) <= list_allowed_items(SPANISH_CHILD)
    assert rows.height == 20


def test_number_is_not_misread_if_the_table_has_decimal_commas(recommender):
    age_type = ColumnType("number", decimal_comma=True)
    policy = replace(recommender.policy, types=recommender.policy.types | {"user.age": age_type})
    rows = replace(recommender, policy=policy).recommend(attributes=SPANISH_CHILD | {"age": 10.125})
    assert rows.equals(recommender.recommend(attributes=SPANISH_CHILD))


def test_attribute_that_no_rule_reads_is_rejected(recommender):
    with pytest.raises(ConfigError, match=r"No rule reads user\.Contry"):
        recommender.similar(ITEMS["item"][0], attributes={"Contry": "Spain"})


def test_empty_list_is_attributed_to_a_value_of_the_wrong_type(recommender):
    attributes = {"Country": "Spain", "age": "ten"}
    assert recommender.recommend(attributes=attributes).is_empty()
    message = describe_empty_list(recommender, None, None, attributes)
    assert "user.age is blank or not a valid integer" in message


def test_empty_fallback_is_reported_with_the_key_to_set(visitor_lists):
    assert read_file(visitor_lists, "fallback").is_empty()
    (note,) = visitor_lists.notes
    assert "users.defaults" in note


def test_boost_on_an_attribute_separates_segments(recommender):
    boosted = with_list_rules(recommender, where="", boost="1 + item.min_age * user.age")
    visitor_lists = build_visitor_lists(boosted, Compute(1))
    for age in (10, 30, 40):
        published = read_segment_rows(visitor_lists, "fallback", {"age": age})
        rows = boosted.recommend(k=200, attributes={"age": age})
        assert_frame_equal(rows.select(published.columns), published)


def test_rule_on_the_user_id_alone_makes_no_segment_files(recommender):
    release = with_list_rules(recommender, where="item.market != user.id")
    files = build_visitor_lists(release, Compute(1)).files
    assert set(files) == {"fallback.parquet", "similar_items.parquet"}


@pytest.mark.parametrize(
    ("limit", "value", "expected_countries"),
    [
        ("MAX_COMBINATIONS", 3, {"France"}),
        ("MAX_SEGMENTS", 3, {"Atlantis", "France"}),
        ("MAX_SEGMENT_ROWS", 0, {"Atlantis"}),
    ],
)
def test_limit_retains_the_populous_segments_and_is_reported(
    recommender, monkeypatch, limit, value, expected_countries
):
    monkeypatch.setattr(segmentation, limit, value)
    visitor_lists = build_visitor_lists(with_list_rules(recommender), Compute(1))
    table = read_file(visitor_lists, "segments")
    assert set(table["user.Country"]) == expected_countries
    listed_segments = set(read_file(visitor_lists, "segments/fallback")["segment"])
    assert listed_segments == set(table.filter(pl.col("user.Country") == "France")["segment"])
    assert f"{table.height} of the 9 combinations" in visitor_lists.notes[-1]


def test_neighbours_are_computed_once_for_all_segments(recommender, monkeypatch):
    calls = []
    for member_class in map(type, recommender.members.values()):

        def record_call(member, items, original=member_class.similar):
            calls.append((member.name, len(items)))
            return original(member, items)

        monkeypatch.setattr(member_class, "similar", record_call)
    build_visitor_lists(with_list_rules(recommender), Compute(1))
    assert calls
    assert len(calls) == len(set(calls))


def test_rule_violation_in_a_segment_file_is_counted(recommender, monkeypatch):
    count_violations = ListBuilder.count_violations

    def count_under_another_rule(builder, request, lists):
        where = RuleExpression(
            "user.Country != item.market", "condition", recommender.fold, recommender.policy
        )
        return count_violations(
            builder.with_rules(replace(builder.rules, where=where)), request, lists
        )

    monkeypatch.setattr(ListBuilder, "count_violations", count_under_another_rule)
    violations = build_visitor_lists(with_list_rules(recommender), Compute(1)).violations
    assert violations["barred items in segments/similar_items.parquet"] > 0


def test_shard_has_the_rows_that_python_returns_for_everyone(recommender, shard):
    expected = recommender.recommend_many(USERS["user"].sort()).drop("title")
    assert expected["user_id"].str.ends_with("-new").any()
    assert_frame_equal(shard.tables[MAIN_LIST].rows, expected)


def test_user_without_events_is_only_in_the_shelves_that_have_a_fallback(recommender, shard):
    user_id = f"{USER_IDS[0]}-new"
    expected = recommender.shelf("picks", user_id).drop("title")
    assert expected.height == 3
    assert_frame_equal(shard.tables["picks"].rows.filter(user_id=user_id), expected)
    assert user_id not in shard.tables["again"].rows["user_id"]


def test_shard_can_consist_of_users_without_events(recommender, shard):
    user_ids = USER_IDS[:10] + "-new"
    users = build_user_rows(recommender.fold, user_ids)
    rows = build_lists(recommender, users, [MAIN_LIST]).tables[MAIN_LIST].rows
    expected = shard.tables[MAIN_LIST].rows.filter(pl.col("user_id").is_in(user_ids.implode()))
    assert_frame_equal(rows, expected)


def test_users_without_events_share_one_list_for_each_combination(shard):
    assert shard.tables[MAIN_LIST].shared_lists.rows["user_id"].n_unique() == 6


def test_shard_names_the_users_whose_rules_allow_nothing(shard):
    expected = USERS.filter(Country="Atlantis")["user"].sort()
    assert shard.users_without_list.to_list() == expected.to_list()
    assert shard.exhausted_user_count == 0


def test_rule_on_the_user_id_applies_to_each_user_without_events(recommender):
    user_id = f"{USER_IDS[7]}-new"
    release = with_list_rules(recommender, where=f"user.id != '{user_id}'")
    users = build_published_users(release)
    shard = build_lists(release, users, [MAIN_LIST])
    assert shard.users_without_list.to_list() == [user_id]


def test_user_table_is_published_although_no_rule_reads_it():
    recommender = fit_recommender(shelves={})
    users = build_published_users(recommender)
    rows = build_lists(recommender, users, [MAIN_LIST]).tables[MAIN_LIST].rows
    assert rows["user_id"].unique(maintain_order=True).to_list() == sorted(USERS["user"])


@pytest.mark.parametrize("shard_count", [1, 3, 7, 49])
def test_shards_partition_the_published_users(shard_count):
    ids = pl.Series([f"u{index:02}" for index in range(31)])
    users = PublishedUsers(ids, np.arange(31) % 4 == 1)
    shards = [users.get_shard_ids(index, shard_count) for index in range(shard_count)]
    assert pl.concat(shards).to_list() == ids.to_list()
