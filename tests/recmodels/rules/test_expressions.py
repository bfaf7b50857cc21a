import polars as pl
import pytest

from nightrec.schemas import ConfigError
from tests.recmodels.shop import ITEMS, SAMPLE_USERS, USERS, fit_recommender

SAME_MARKET = "user.region = item.market"


@pytest.mark.parametrize(
    "where",
    ["item.promoted", "item.promoted = 'yes'", "item.promoted = true", "Item.Promoted / 2 > 0"],
)
def test_boolean_column_can_be_read_as_boolean_text_or_number(where):
    recommender = fit_recommender(use=(), lists={"where": where, "keep_stopped": True})
    assert set(recommender.recommend()["item_id"]) == set(ITEMS.filter(promoted="yes")["item"])


def test_attribute_values_are_not_interpreted_as_sql():
    sql_text = pl.lit("x' OR 1=1 OR user.region = '")
    recommender = fit_recommender(
        users=USERS.with_columns(region=sql_text),
        items=ITEMS.with_columns(market=pl.when(pl.col("item") == "i007").then(sql_text)),
        lists={"where": SAME_MARKET, "repeats": True},
    )
    assert set(recommender.recommend_many(SAMPLE_USERS)["item_id"]) == {"i007"}


@pytest.mark.parametrize(
    ("lists", "message"),
    [
        ({"where": "item.price <"}, "not a SQL expression"),
        ({"where": "item.price < 3 foo"}, "not a SQL expression"),
        ({"where": "item.id IN (SELECT * FROM read_csv('x'))"}, "holds a query"),
        ({"where": "price < 3"}, "item.price or user.price"),
        ({"where": "item.price + 1"}, "not true or false"),
        ({"where": "max(item.price) > 3"}, "one user and one item"),
        ({"where": "item.prise < 3"}, "Did you mean `price`"),
        ({"boost": "item.price > 3"}, "not a number"),
        ({"boost": "1 + item.market"}, "item.market holds text"),
        ({"reserve": [{"where": "item.promoted", "ranks": [21]}]}, "the length is 20"),
        ({"reserve": [{"where": "item.promoted", "ranks": [2, 2]}]}, "twice"),
    ],
)
def test_invalid_rule_raises_a_config_error_with_the_cause(lists, message):
    with pytest.raises(ConfigError, match=message):
        fit_recommender(lists=lists)
