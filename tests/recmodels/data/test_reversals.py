import pytest
from pydantic import ValidationError

from nightrec.schemas.config import EventsConfig
from tests.recmodels.data.log_builders import build_fold


def build_user(*events, **settings):
    """Return one user with `events` of (day, type) or (day, type, quantity) on one item."""
    extra_columns = ["event", "quantity"][: len(events[0]) - 1]
    rows = [("u", "x", *event) for event in events]
    return build_fold(rows, 9, extra_columns, reversals=["Sell"], **settings).users


def is_held(user):
    assert user.liked.nnz == user.seen.nnz
    return bool(user.liked.nnz)


@pytest.mark.parametrize("settings", [{}, {"weights": {"buy": 1}}, {"seen": ["buy"]}])
def test_reversal_ends_a_holding(settings):
    assert not is_held(build_user((0, "buy"), (1, "buy"), (2, "sell"), **settings))


def test_reversal_is_not_a_target_event_without_weights():
    assert build_user((0, "sell"), (1, "buy")).is_target.tolist() == [False, True]


def test_reversal_follows_a_purchase_with_the_same_time():
    assert not is_held(build_user((0, "sell"), (0, "buy")))


def test_holding_exists_at_a_cutoff_before_its_reversal():
    user = build_user((0, "buy"), (2, "sell"))
    assert is_held(user.filter_time_range(end=user.time[1]))


def test_purchase_after_a_reversal_starts_a_new_holding():
    assert is_held(build_user((0, "buy"), (1, "sell"), (2, "buy")))


@pytest.mark.parametrize(
    ("quantities", "expected"),
    [([4], True), ([-4], True), ([4, 6], False), ([-10], False), ([12], False), ([None], False)],
)
def test_only_sales_of_the_whole_quantity_end_a_holding(quantities, expected):
    sales = [(day, "sell", quantity) for day, quantity in enumerate(quantities, 1)]
    assert is_held(build_user((0, "buy", 10), *sales)) == expected


def test_sold_item_is_listable_despite_an_earlier_return():
    user = build_user((0, "buy", 1), (1, "buy", -1), (2, "buy", 1), (3, "sell", 1))
    assert user.permanently_excluded.nnz == 0


@pytest.mark.parametrize(
    "settings",
    [{"weights": {"sell": 1}}, {"seen": ["sell"]}, {"target": ["sell"]}, {"impressions": ["sell"]}],
)
def test_reversal_type_with_another_role_is_rejected(settings):
    with pytest.raises(ValidationError, match=f"`SELL`, which is also in {next(iter(settings))}"):
        EventsConfig(reversals=["SELL"], **settings)
