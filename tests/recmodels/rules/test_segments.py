"""Tests of what a rule allows for visitors, for users with missing attributes, and for groups."""

from functools import cache

import numpy as np
import polars as pl
import pytest

from nightrec.recmodels import Compute, Recommender
from nightrec.recmodels.serving.recommender import load_recommender
from nightrec.schemas import Config, ConfigError

ITEMS = pl.DataFrame(
    {
        "item": ["toy", "game", "wine", "adult"],  # The last id is also a user's.
        "min_age": [0, 12, 18, 18],
        "market": ["FR", "FR", "FR", "DE"],
        "seller": ["child", "teen", "adult", "adult"],
    }
)
USERS = pl.DataFrame(
    {
        "user": ["child", "teen", "adult", "blank"],
        "age": [8, 14, 40, None],
        "region": ["north", "south", "south|west", "west"],
    }
)
COUNTRIES = {"child": "FR", "teen": "FR", "adult": "DE", "blank": "FR", "no_row": "FR"}
EVENTS = pl.DataFrame(
    [(user, item, country) for user, country in COUNTRIES.items() for item in ITEMS["item"]],
    schema=["user", "item", "country"],
    orient="row",
)
AGE_RULE = "user.age >= item.min_age"
MARKET_RULE = "user.country = item.market"
SHELVES = {
    "local": {"kind": "popular", "by": "user.region"},
    "sellers": {"kind": "popular", "by": "item.seller"},
    "together": {"kind": "together"},
}


def fit_with_rule(where, **options):
    defaults = {
        "items": ITEMS,
        "users": USERS,
        "context": ["country"],
        "lists": {"where": where, "repeats": True},
        "shelves": SHELVES,
        "models": {"use": ["slim"]},
    }
    return Recommender.fit(
        EVENTS, user="user", item="item", compute=Compute(1), **defaults | options
    )


get_recommender = cache(fit_with_rule)


def get_items(rows):
    return set(rows["item_id"])


@pytest.mark.parametrize("user", [None, "nobody", "no_row"])
def test_unknown_user_gets_the_items_that_every_segment_may_see(user):
    assert get_items(get_recommender(AGE_RULE).recommend(user)) == {"toy"}


def test_unknown_user_gets_nothing_if_the_segments_share_no_item():
    assert get_recommender(MARKET_RULE).recommend().is_empty()


def test_item_keyed_lists_do_not_read_the_user_with_the_same_id():
    recommender = get_recommender(AGE_RULE)
    assert get_items(recommender.together("adult")) == {"toy"}


def test_rank_and_explain_apply_the_rule_to_a_visitor():
    recommender = get_recommender(AGE_RULE)
    ranked_rows = recommender.rank(None, ITEMS["item"]).filter(pl.col("source") != "unranked")
    assert get_items(ranked_rows) == {"toy"}
    assert recommender.explain(None, "wine").stage == "rules"


def test_allow_list_does_not_remove_a_segment():
    assert get_recommender(AGE_RULE).recommend(allow=["wine"]).is_empty()


@pytest.mark.parametrize(
    ("item", "expected_users"), [("toy", {"child", "teen", "adult", "no_row"}), ("wine", {"adult"})]
)
def test_audience_treats_a_user_with_no_row_as_a_visitor(item, expected_users):
    assert set(get_recommender(AGE_RULE).audience(item)["user_id"]) == expected_users


def test_reserved_slot_obeys_the_rule_for_a_visitor():
    reserve = [{"where": "item.min_age > 0 AND user.age > 0", "ranks": [1]}]
    recommender = fit_with_rule("", lists={"where": AGE_RULE, "reserve": reserve})
    assert get_items(recommender.recommend()) == {"toy"}


@pytest.mark.parametrize(
    ("attributes", "expected_items"),
    [
        ({"country": "FR"}, {"toy"}),
        ({"country": "DE"}, {"adult"}),
        ({"age": 14}, {"toy", "game"}),
        ({"age": 13}, {"toy", "game"}),  # No user is 13, and DE has no item for that age.
        ({"age": 30}, set()),
    ],
)
def test_missing_attributes_come_from_the_segments_that_agree(attributes, expected_items):
    recommender = get_recommender(f"{AGE_RULE} AND {MARKET_RULE}")
    assert get_items(recommender.recommend(attributes=attributes)) == expected_items


@pytest.mark.parametrize(
    ("user", "expected_items"),
    [("nobody", {"toy", "game"}), ("no_row", {"toy", "game"}), ("blank", set())],
)
def test_defaults_apply_to_missing_attributes_and_not_to_nulls(user, expected_items):
    recommender = fit_with_rule(f"{AGE_RULE} AND {MARKET_RULE}", defaults={"Age": 12})
    assert get_items(recommender.recommend(user)) == expected_items


def test_defaults_apply_to_context_columns_without_a_user_table():
    recommender = fit_with_rule(MARKET_RULE, users=None, shelves={}, defaults={"country": "DE"})
    assert get_items(recommender.recommend()) == {"adult"}


def test_users_section_with_only_defaults_describes_no_table():
    logs = {"path": "log.csv", "user": "u", "item": "i", "context": ["vip"]}
    document = {"logs": logs, "users": {"defaults": {"vip": False}}, "lists": {"where": "user.vip"}}
    config = Config.model_validate(document)
    assert config.user_table is None
    assert config.get_user_defaults() == {"user.vip": "false"}


def test_visitor_id_equals_no_other_id():
    recommender = get_recommender("item.seller != user.id")
    assert get_items(recommender.recommend()) == set(ITEMS["item"])
    assert get_items(recommender.shelf("sellers", "adult")) == {"wine", "adult"}


@pytest.mark.parametrize(
    ("where", "region", "expected_items"),
    [
        (AGE_RULE, "south", {"toy", "game"}),
        (AGE_RULE, "west", {"toy", "game", "wine", "adult"}),  # The blank age may see nothing.
        (AGE_RULE, "nowhere", {"toy"}),
        ("item.seller != user.id", "south", {"toy"}),
    ],
)
def test_group_gets_the_items_that_every_member_may_see(where, region, expected_items):
    assert get_items(get_recommender(where).shelf("local", region)) == expected_items


def test_release_that_is_loaded_for_one_user_has_all_segments(tmp_path):
    get_recommender(AGE_RULE).save(tmp_path)
    assert get_items(load_recommender(tmp_path, ["adult"]).recommend()) == {"toy"}


def test_count_users_omits_users_with_a_missing_attribute():
    segments = get_recommender(f"{AGE_RULE} AND {MARKET_RULE}").policy.segments
    assert segments.count_users(["user.country"]).rows() == [("FR", 4), ("DE", 1)]
    assert set(segments.count_users(["user.age"])["user.age"]) == {"8", "14", "40", None}


@pytest.mark.parametrize(("user", "region"), [("teen", "south"), ("adult", "south")])
def test_user_id_selects_the_list_of_the_users_group(user, region):
    recommender = get_recommender(AGE_RULE)
    assert recommender.shelf("local", user).equals(recommender.shelf("local", region))


def test_member_who_may_see_nothing_does_not_get_the_groups_list():
    assert get_recommender(AGE_RULE).shelf("local", "blank").is_empty()


def test_user_with_no_group_raises_a_config_error():
    with pytest.raises(ConfigError, match="that user has no value"):
        get_recommender(AGE_RULE).shelf("local", "no_row")


def test_shelf_condition_does_not_remove_a_segment_of_the_main_condition():
    shelves = {"older": {"kind": "for_you", "where": "item.min_age > 0"}}
    recommender = fit_with_rule(AGE_RULE, shelves=shelves)
    assert recommender.shelf("older", "nobody").is_empty()
    assert get_items(recommender.shelf("older", "teen")) == {"game"}


def test_given_value_agrees_with_a_segment_in_another_spelling():
    recommender = get_recommender(f"{AGE_RULE} AND {MARKET_RULE}")
    assert get_items(recommender.recommend(attributes={"age": "40.0"})) == {"adult"}


@pytest.mark.parametrize(
    "where", [f"item.seller != user.id AND {AGE_RULE}", f"item.seller = user.id OR {AGE_RULE}"]
)
def test_audience_mask_is_the_transpose_of_the_users_mask(where):
    recommender = get_recommender(where)
    users = recommender.fold.users
    user_indices = np.arange(len(users))
    items = np.arange(users.n_items)
    by_user = recommender.rules.where.build_mask(users).is_allowed(user_indices[:, None], items)
    audience_mask = recommender.rules.where.build_item_major_mask(items, users)
    assert 0 < by_user.sum() < by_user.size
    np.testing.assert_array_equal(audience_mask.is_allowed(items, user_indices[:, None]), by_user)
