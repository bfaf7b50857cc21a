"""Tests of list rules on typed attribute frames, through `Recommender.fit`."""

from datetime import date, timedelta

import polars as pl
import pytest

from nightrec.schemas import ConfigError
from tests.recmodels.shop import ITEMS, USERS, fit_recommender

ITEM_IDS = ITEMS["item"].to_list()
USER_IDS = USERS["user"].to_list()
ADULT_RULE = "user.age >= item.min_age"


def repeat_values(values, frame):
    return pl.Series([values[index % len(values)] for index in range(frame.height)])


def fit_with_rule(where, item_columns=None, user_columns=None, **options):
    items, users = (
        frame.with_columns(**{name: repeat_values(values, frame) for name, values in added.items()})
        for frame, added in ((ITEMS, item_columns or {}), (USERS, user_columns or {}))
    )
    lists = {"where": where, "repeats": True, "keep_stopped": True}
    return fit_recommender(use=(), items=items, users=users, lists=lists, **options)


def list_items(recommender, user=USER_IDS[0], **options):
    return set(recommender.recommend(user, k=len(ITEM_IDS), **options)["item_id"])


@pytest.fixture(scope="module")
def age_recommender():
    return fit_with_rule(ADULT_RULE, {"min_age": ["0", "18"]}, {"age": ["9", "unknown", "30"]})


def test_ages_are_compared_as_numbers_and_an_unknown_age_fails(age_recommender):
    lists = [list_items(age_recommender, user) for user in USER_IDS[:3]]

    assert lists == [set(ITEM_IDS[::2]), set(), set(ITEM_IDS)]


@pytest.mark.parametrize(("age", "expected"), [(9, ITEM_IDS[::2]), ("adult", [])])
def test_given_attribute_is_parsed_by_the_type_of_its_column(age_recommender, age, expected):
    assert list_items(age_recommender, "visitor", attributes={"age": age}) == set(expected)


def test_ordering_a_column_of_numbers_and_words_is_rejected_with_the_key():
    with pytest.raises(ConfigError, match=r'users\.types = \{ age = "number" \}'):
        fit_with_rule(ADULT_RULE, {"min_age": [0, 18]}, {"age": ["9", "adult"]})


def test_types_option_makes_a_word_among_numbers_null():
    recommender = fit_with_rule(
        ADULT_RULE, {"min_age": [0, 18]}, {"age": ["adult", "9"]}, types={"age": "integer"}
    )

    assert [list_items(recommender, user) for user in USER_IDS[:2]] == [set(), set(ITEM_IDS[::2])]


def test_unsigned_64_bit_ids_are_compared_exactly():
    tenants = [str(2**64 - offset) for offset in (1, 2, 3)]

    recommender = fit_with_rule(
        "item.tenant = user.tenant", {"tenant": tenants}, {"tenant": tenants}
    )

    assert list_items(recommender) == set(ITEM_IDS[::3])


@pytest.mark.parametrize("convert", [lambda day: day, lambda day: f"{day:%d/%m/%Y}"])
def test_dates_are_compared_as_dates(convert):
    days = [convert(date(2025, 9, 21) + timedelta(days)) for days in (10, 0)]

    recommender = fit_with_rule("item.added >= '2025-10-01'", {"added": days})

    assert list_items(recommender) == set(ITEM_IDS[::2])


def test_dates_with_an_ambiguous_order_are_rejected_with_the_key():
    with pytest.raises(ConfigError, match=r"items\.date_order"):
        fit_with_rule("item.added >= '2025-10-01'", {"added": ["03/04/2025", "11/10/2025"]})


def test_inequality_excludes_an_item_with_that_tag_among_others():
    recommender = fit_with_rule(
        "item.category != 'Horror'", {"category": ["Music", "Horror|Music"]}
    )

    assert list_items(recommender) == set(ITEM_IDS[::2])


def test_rejection_counts_the_values_that_are_not_numbers():
    with pytest.raises(ConfigError, match="does not fit 1 of its 3 distinct values") as error:
        fit_with_rule("user.age >= 18", user_columns={"age": ["9", "30", "adult"]})

    assert "adult" not in str(error.value)


def test_default_that_does_not_fit_its_type_is_rejected():
    with pytest.raises(ConfigError, match=r"users\.defaults"):
        fit_with_rule("user.age >= 18", user_columns={"age": [9, 30]}, defaults={"age": "adult"})


def test_attribute_can_be_given_for_a_column_with_no_values():
    recommender = fit_with_rule(ADULT_RULE, {"min_age": [0, 18]}, {"age": ["unknown"]})

    assert list_items(recommender, "visitor", attributes={"age": 9}) == set(ITEM_IDS[::2])


def test_category_that_is_declared_as_text_is_not_split():
    recommender = fit_with_rule(
        "item.category != 'Horror'",
        {"category": ["Music", "Horror|Music"]},
        types={"category": "text"},
        shelves={"top": {"kind": "popular", "by": "item.category"}},
    )

    assert set(recommender.shelf("top", "Horror|Music")["item_id"]) & set(ITEM_IDS[1::2])
    assert recommender.shelf("top", "Horror").is_empty()
