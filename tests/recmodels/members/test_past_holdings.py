"""Tests of the generator that proposes ended holdings."""

from nightrec.recmodels.members.past_holdings import PastHoldingsMember
from tests.recmodels.training_runs import build_member_request, list_item_ids

EVENTS = {"weights": {"buy": 1}, "reversals": ["sell"]}
TRADES = [
    *(("ann", item, "buy", 50) for item in ("held", "sold_early", "sold_late")),
    ("ann", "sold_early", "sell", 40),
    ("ann", "sold_late", "sell", 5),
    *(("bob", item, "buy", 3) for item in ("held", "sold_early", "sold_late", "never_held")),
]


def test_only_sold_items_are_proposed_latest_first():
    request = build_member_request(PastHoldingsMember, TRADES, **EVENTS)

    assert list_item_ids(request, "past_holdings", 4) == ["sold_late", "sold_early"]


def test_repurchased_item_is_not_proposed_without_repeats():
    rows = [*TRADES, ("ann", "sold_late", "buy", 2)]

    request = build_member_request(PastHoldingsMember, rows, **EVENTS)

    assert list_item_ids(request, "past_holdings", 4) == ["sold_early"]
