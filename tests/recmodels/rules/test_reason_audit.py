"""Every kind of reason, recomputed from the raw events of a simulated shop."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl
import pytest

from harness.reason_audit import PATTERNS, ReasonAuditor
from nightrec.recmodels import Compute, Recommender
from nightrec.recmodels.data import codec
from nightrec.recmodels.members import Member, Reasons
from nightrec.recmodels.members.slim import SlimMember
from nightrec.recmodels.ranking.list_generation import PublishedModel
from nightrec.recmodels.rules.reasons import SIMILAR_HISTORIES

pytestmark = pytest.mark.xdist_group("reason_audit")

CUTOFF = datetime(2026, 1, 1, tzinfo=UTC)
# They need a category column or reversals: see test_complements.py and test_holdings.py.
KINDS_AUDITED_ELSEWHERE = {"taken_with_items_like", "held_before"}
PRODUCTS = ("teapot", "lantern", "doormat", "kettle")
USERS = [f"u{index:03}" for index in range(400)]
SPECIAL_ITEMS = ("steady", "rising", "burst", "launch", "faded", "rare", "old", "unsold")


def simulate_events():
    """Return 150 days of events. Each user orders one product type, and some special items."""
    random = np.random.default_rng(0)
    rows = []
    for index, user in enumerate(USERS):
        product = PRODUCTS[index % len(PRODUCTS)]
        for age in random.uniform(0.1, 150, 3):
            for number in random.choice(12, 2, replace=False):
                types = ["view", "cart", "purchase"][: random.integers(1, 4)]
                rows += [(user, f"{product}{number}", age, event) for event in types]
        rows.append((user, "steady", 150 * (index + 0.5) / len(USERS), "purchase"))
    rows += [(user, "rising", 10 + index, "view") for index, user in enumerate(USERS[100:200])]
    rows += [(user, "rising", 2, "view") for user in USERS[200:230]]
    rows += [(user, "burst", 1 + index / 2, "view") for index, user in enumerate(USERS[100:])]
    rows += [("u399", "burst", 1 + index / 100, "view") for index in range(100)]
    rows += [(user, "launch", 9, "view") for user in USERS[300:304]]
    rows += [(user, "faded", 40 + index / 4, "view") for index, user in enumerate(USERS[100:])]
    rows += [("u398", "rare", 50, "view"), ("viewer", "old", 59, "view")]
    rows += [("u397", "old", 145, "sell")]
    rows = [(user, item, CUTOFF - timedelta(age), event) for user, item, age, event in rows]
    events = pl.DataFrame(rows, ["user", "item", "time", "event"], orient="row")
    return events.with_columns(
        group=pl.col("user").str.tail(1), is_interaction=pl.col("event") != "sell"
    )


def build_items():
    titles = {
        f"{product}{number}": f"{product} no{number}"
        for product in PRODUCTS
        for number in range(12)
    }
    titles |= {item: item for item in SPECIAL_ITEMS} | {"unsold": "painted teapot"}
    items = pl.DataFrame({"item": list(titles), "title": list(titles.values())})
    return items.with_columns(is_featured=pl.col("item") == "kettle0")


EVENTS = simulate_events()
ITEMS = build_items()


class CollaborativeMember(SlimMember):
    """Proposes the dual GCN's claim for SLIM's lists, since a dual GCN is slow to fit."""

    def reasons(self, request, pairs):
        return Reasons.from_text(SIMILAR_HISTORIES, len(pairs.rows))


class PluginMember(SlimMember):
    reason = "picked by our buyers"
    reasons = Member.reasons


def publish_member(recommender, member):
    members = {**recommender.members, member.name: member}
    return replace(recommender, members=members, model=PublishedModel(member.name))


def publish_slim_as(recommender, member_class):
    fields = codec.get_fields(recommender.members["slim"])
    return publish_member(recommender, member_class(**fields))


def get_reason(recommender, item, user=None):
    (reason,) = recommender.recommend(user, allow=[item])["reason"]
    return reason


@pytest.fixture(scope="module")
def recommender():
    shelves = {kind: {"kind": kind} for kind in ("again", "together", "audience")}
    shelves["popular"] = {"kind": "popular", "by": "group"}
    reserve = {"where": "item.id = 'kettle0'", "ranks": [2]}
    shelves["featured"] = {"kind": "for_you", "reserve": [reserve]}
    return Recommender.fit(
        EVENTS,
        user="user",
        item="item",
        time="time",
        event="event",
        context=["group"],
        as_of=CUTOFF.date(),
        items=ITEMS.drop("is_featured"),
        title="title",
        events={"weights": {"view": 1, "cart": 3, "purchase": 5}, "seen": ["purchase"]},
        lists={"keep_stopped": True},
        models={"use": ["slim", "sequence"]},
        evaluation={"window_days": 14},
        shelves=shelves,
        compute=Compute(1),
    )


@pytest.fixture(scope="module")
def auditor(recommender):
    return ReasonAuditor(EVENTS, CUTOFF, ITEMS, recommender.fold.time_scale)


@pytest.fixture(scope="module")
def audited_rows(recommender, auditor):
    variants = [
        publish_member(recommender, member)
        for member in recommender.members.values()
        if member.role in ("generator", "baseline")
    ]
    variants.append(publish_slim_as(recommender, CollaborativeMember))
    tables = [variant.recommend_many([*USERS[:4], "viewer"]) for variant in variants]
    with_repeats = replace(recommender.rules, repeats=True, length=60)
    visitor = recommender.fold.users.create_unknown_users(pl.Series([None], dtype=pl.String))
    visitor = visitor.append_events(
        np.zeros(1, int), recommender.fold.catalogue.find_known_indices(["teapot1"])
    )
    visitor_rows = (
        recommender.get_main_builder(visitor).with_rules(with_repeats).build_table(visitor)
    )
    tables += [
        visitor_rows.with_columns(history=["teapot1"]),
        recommender.recommend(k=100),
        recommender.recommend("u000", allow=["unsold"]),
        recommender.shelf("again", "u001"),
        recommender.shelf("featured", "u001"),
        recommender.shelf("popular", "1"),
        recommender.together("teapot1"),
        recommender.audience("teapot1"),
        recommender.audience("old"),
    ]
    return auditor.audit_rows(pl.concat(tables, how="diagonal"))


@pytest.mark.parametrize("kind", [*sorted(PATTERNS.keys() - KINDS_AUDITED_ELSEWHERE), "absent"])
def test_reasons_of_each_kind_are_true(audited_rows, kind):
    rows = audited_rows.filter(kind=kind)

    assert rows.height > 0
    assert rows.filter(~pl.col("is_true")).to_dicts() == []


def test_most_rows_have_a_reason(recommender):
    reasons = recommender.recommend_many(USERS, 10)["reason"]

    assert reasons.null_count() < 0.2 * len(reasons)


@pytest.mark.parametrize(
    ("item", "expected"),
    [
        ("steady", "popular lately"),
        ("rising", "rising: 4 times its usual rate"),
        ("burst", "popular lately"),
        ("launch", "new"),
        ("faded", "popular overall"),
        ("rare", None),
        ("old", None),
        ("unsold", None),
    ],
)
def test_fallback_reason_follows_the_activity_of_the_item(recommender, item, expected):
    assert get_reason(recommender, item) == expected


def test_viewed_item_has_the_date_of_the_view(recommender):
    assert get_reason(recommender, "old", "viewer") == "viewed on 3 November"


def test_loaded_recommender_gives_the_same_reasons(recommender, tmp_path):
    recommender.save(tmp_path)

    assert (
        Recommender.load(tmp_path).recommend_many(USERS).equals(recommender.recommend_many(USERS))
    )


def test_plugin_reason_is_published_unchanged(recommender):
    rows = publish_slim_as(recommender, PluginMember).recommend("u001", 3)

    assert set(rows["reason"]) == {PluginMember.reason}


def test_explain_says_that_a_row_has_no_reason(recommender):
    user, item = recommender.recommend_many(USERS).filter(pl.col("reason").is_null()).row(0)[:2]

    assert recommender.explain(user, item).reason.endswith("The log supports no reason for it.")


@pytest.mark.parametrize(
    ("item", "reason", "because"),
    [
        ("steady", "rising: 2 times its usual rate", []),
        ("rising", "rising: 5 times its usual rate", []),
        ("rising", "rising: 4 times its usual rate, and goes with old", ["old"]),
        ("faded", "popular lately", []),
        ("rare", "popular overall", []),
        ("rare", "popular in r", []),
        ("old", "new", []),
        ("old", "viewed on 4 November", ["old"]),
        ("old", "viewed 2 times, last on 3 November", ["old"]),
        ("old", "bought on 3 November", ["old"]),
        ("old", "often follows old", ["old"]),
        ("steady", "goes with old", ["old"]),
        ("steady", "often taken with old", ["old"]),
        ("steady", "liked by people with similar histories", []),
        ("steady", "in this history", []),
        ("steady", "featured", []),
        ("steady", "active lately", []),
        ("steady", "has interacted with rare", ["rare"]),
        ("unsold", "described like old", ["old"]),
        ("steady", None, ["old"]),
    ],
)
def test_auditor_rejects_a_false_reason(auditor, item, reason, because):
    row = {"user_id": "viewer", "group": "r", "item_id": item, "reason": reason, "because": because}

    _, is_true = auditor.check_row(row)

    assert not is_true


def test_auditor_raises_value_error_for_an_unknown_kind(auditor):
    with pytest.raises(ValueError, match="no known kind"):
        auditor.check_row({"item_id": "steady", "reason": "a bargain", "because": []})
