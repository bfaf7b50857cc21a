"""`Recommender.fit` on a bank's log, whose sales end holdings and whose trades have a value."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import ndcg_score

from harness.reason_audit import ReasonAuditor, find_holding_ends
from nightrec.recmodels import Compute, Recommender
from nightrec.recmodels.ranking.list_generation import PublishedModel
from nightrec.schemas import ConfigError, DataError

pytestmark = pytest.mark.xdist_group("holdings")

CUTOFF = datetime(2026, 1, 1, tzinfo=UTC)
USERS = [f"u{index:03}" for index in range(200)]
FUNDS = [f"fund{index:02}" for index in range(24)]
COLUMNS = {name: name for name in ("user", "item", "time", "event", "quantity", "value")}


def simulate_trades():
    """Return trades around CUTOFF. Each user buys five funds, and sells all of one, half of one."""
    random = np.random.default_rng(0)
    rows = []
    for index, user in enumerate(USERS):
        funds = random.choice(FUNDS[index % 3 :: 3], 5, replace=False).tolist()
        ages = [80, 70, *random.uniform(0.1, 60, 2), -1]
        rows += [(user, fund, age, "buy", 10) for fund, age in zip(funds, ages, strict=True)]
        rows += [(user, funds[0], 30, "sell", 10), (user, funds[1], 30, "sell", 5)]
        rows += [(user, funds[0], -2, "buy", 10), (user, funds[1], -2, "sell", 1)]
    rows = [(user, fund, CUTOFF - timedelta(age), *rest) for user, fund, age, *rest in rows]
    trades = pl.DataFrame(rows, list(COLUMNS)[:-1], orient="row")
    return trades.with_columns(value=random.integers(1, 900, trades.height) + 0.5)


TRADES = simulate_trades()
PAST_TRADES = TRADES.filter(pl.col("time") < CUTOFF)
SOLD_PAIRS = set(find_holding_ends(PAST_TRADES, ["sell"]).select("user", "item").rows())
HELD_PAIRS = set(PAST_TRADES.select("user", "item").rows()) - SOLD_PAIRS


def list_pairs(rows):
    return set(rows.select("user_id", "item_id").rows())


@pytest.fixture(scope="module")
def recommender():
    return Recommender.fit(
        TRADES,
        **COLUMNS,
        as_of=CUTOFF.date(),
        events={"reversals": ["sell"]},
        lists={"keep_stopped": True},
        models={"use": ["slim"]},
        evaluation={"k": 3},
        shelves={"again": {"kind": "again"}},
        compute=Compute(1),
    )


def test_lists_have_the_sold_items_and_not_the_held_items(recommender):
    pairs = list_pairs(recommender.recommend_many(USERS, len(FUNDS)))
    assert len(SOLD_PAIRS) == len(USERS)
    assert pairs >= SOLD_PAIRS
    assert not pairs & HELD_PAIRS


def test_again_shelf_has_only_held_items(recommender):
    expected = {pair for pair in HELD_PAIRS if pair[0] == USERS[0]}
    assert list_pairs(recommender.shelf("again", USERS[0])) == expected


def test_reasons_are_true_and_cite_no_sold_item(recommender):
    events = TRADES.with_columns(is_interaction=True)
    items = pl.DataFrame({"item": FUNDS})
    auditor = ReasonAuditor(events, CUTOFF, items, recommender.fold.time_scale, reversals=["sell"])
    rows = auditor.audit_rows(recommender.recommend_many(USERS[:10], len(FUNDS)))
    cited_pairs = set(rows.select("user_id", "because").explode("because").drop_nulls().rows())
    assert cited_pairs
    assert cited_pairs <= HELD_PAIRS
    assert rows["is_true"].all()


def test_past_holdings_gives_a_true_reason_for_each_sold_item():
    recommender = Recommender.fit(
        PAST_TRADES,
        **COLUMNS,
        as_of=CUTOFF.date(),
        events={"reversals": ["sell"]},
        lists={"keep_stopped": True},
        models={"use": ["past_holdings"]},
        shelves={},
        compute=Compute(1),
    )
    rows = replace(recommender, model=PublishedModel("past_holdings")).recommend_many(USERS[:10])
    events = TRADES.with_columns(is_interaction=True)
    auditor = ReasonAuditor(events, CUTOFF, pl.DataFrame({"item": FUNDS}), reversals=["sell"])

    audited_rows = auditor.audit_rows(rows.filter(reason="held before"))

    assert audited_rows["is_true"].to_list() == [True] * 10


def test_metrics_by_value_equal_those_of_the_later_purchases(recommender):
    values = np.zeros((len(USERS), len(FUNDS)))
    purchases = TRADES.filter(pl.col("time") >= CUTOFF, event="buy")
    for user, fund, value in purchases.select("user", "item", "value").rows():
        values[USERS.index(user), FUNDS.index(fund)] += value
    scores = np.zeros_like(values)
    lists = recommender.recommend_many(USERS).filter(pl.col("rank") <= 3)
    for user, fund, rank in lists.select("user_id", "item_id", "rank").rows():
        scores[USERS.index(user), FUNDS.index(fund)] = 1 / rank

    result = recommender.evaluate(TRADES).row(0, named=True)

    assert result["value_recall"] == pytest.approx(values[scores > 0].sum() / values.sum())
    assert result["value_ndcg"] == pytest.approx(ndcg_score(values, scores, k=3))


def test_every_tested_model_has_metrics_by_value(recommender):
    assert (recommender.evaluate()["value_ndcg"] > 0).all()


def test_values_may_have_a_currency_symbol_and_a_decimal_comma(recommender):
    text = pl.col("value").cast(pl.String).str.replace(".", ",", literal=True) + "0 €"
    assert recommender.evaluate(TRADES.with_columns(text)).equals(recommender.evaluate(TRADES))


def test_unreadable_value_is_rejected(recommender):
    with pytest.raises(DataError, match="the value is not a finite"):
        recommender.evaluate(TRADES.with_columns(value=pl.lit("a lot")))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"events": {"reversals": ["sell"]}}, "logs.event"),
        ({"lists": {"active_days": 9}}, "logs.time"),
    ],
)
def test_setting_without_its_column_is_rejected(options, expected):
    with pytest.raises(ConfigError, match=expected):
        Recommender.fit(TRADES, user="user", item="item", **options)
