"""Tests of how denied ids are matched to items, and of the notes on unused settings."""

import logging

import polars as pl
import pytest

from nightrec.recmodels import Compute, Recommender

EVENTS = pl.DataFrame(
    {"user": list("aabbcc"), "item": ["100", "200", "100.0", "300", "200", "300"]}
)


def fit_with_joined_spellings(**options):
    return Recommender.fit(
        EVENTS,
        user="user",
        item="item",
        join_spellings=True,
        models={"use": []},
        compute=Compute(1),
        **{"shelves": {}} | options,
    )


@pytest.mark.parametrize(
    ("lists", "filters", "expected_items"),
    [
        ({"deny": ["100.0"]}, {}, {"200", "300"}),
        ({}, {"deny": ["100.0"]}, {"200", "300"}),
        ({}, {"allow": ["100.0", "200"]}, {"100", "200"}),
    ],
)
def test_filter_matches_another_spelling_of_an_id(lists, filters, expected_items):
    rows = fit_with_joined_spellings(lists=lists).recommend(**filters)
    assert set(rows["item_id"]) == expected_items


def test_unmatched_ids_and_unread_defaults_are_reported(caplog):
    with caplog.at_level(logging.INFO, "nightrec.train"):
        fit_with_joined_spellings(
            lists={"deny": ["100.0", "POST"]},
            shelves={"more": {"kind": "for_you", "deny": ["404"]}},
            defaults={"age": 18},
        )
    assert "lists.deny has ids that match no item: 'POST'." in caplog.messages
    assert "shelves.more.deny has ids that match no item: '404'." in caplog.messages
    assert "users.defaults has `age`, but no rule reads user.age." in caplog.messages
