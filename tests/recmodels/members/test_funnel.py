"""Tests of `events.target`, and of the members that read event types."""

import numpy as np
import polars as pl
import pytest
from pydantic import ValidationError

from nightrec.recmodels import Compute, Recommender
from nightrec.recmodels.data import AttributeTables, EventLog, Fold, to_epoch_days
from nightrec.recmodels.data.ground_truth import sample_window_interactions
from nightrec.recmodels.members import Context, Request
from nightrec.recmodels.members.event_types import MAX_EVENT_TYPES, EventTypesMember
from nightrec.recmodels.members.funnel import FunnelMember
from nightrec.recmodels.members.history import HistoryMember
from nightrec.recmodels.members.item_graph import ItemGraphMember
from nightrec.recmodels.members.trending import TrendingMember
from nightrec.recmodels.rules.eligibility import Rules
from nightrec.recmodels.rules.notes import describe_absent_targets
from nightrec.recmodels.shelves.context import ShelfContext
from nightrec.recmodels.training.plan import TrainingPlan
from nightrec.schemas import DataError, ModelConfig, Section
from nightrec.schemas.config import EventsConfig
from nightrec.schemas.lists import ListsConfig, ShelfConfig
from tests.recmodels.training_runs import (
    CUTOFF,
    FUNNEL_EVENTS,
    build_typed_events,
    compute_features_by_item,
    fit_default_member,
    list_item_ids,
)

CUTOFF_DAY = to_epoch_days(CUTOFF)
CONFIG = EventsConfig(**FUNNEL_EVENTS)
FIT_OPTIONS = {
    "user": "user_id",
    "item": "item_id",
    "time": "time",
    "event": "event",
    "models": {"use": ["trending"]},
    "shelves": {},
    "compute": Compute(1),
}
# "glanced" has more users than "sold", and none of them converts.
TRAFFIC = [
    *((f"viewer{index}", "glanced", "view", 1) for index in range(24)),
    *((f"buyer{index}", "sold", "view", 1.1) for index in range(20)),
    *((f"buyer{index}", "sold", "purchase", 1) for index in range(20)),
]


def build_request(rows, config=CONFIG, items=None):
    """Return a request for the first user of `rows` in id order."""
    log = EventLog.from_frame(build_typed_events(rows), config)
    fold = Fold.from_log(log, AttributeTables(items), CUTOFF_DAY)
    members = {
        member_class.name: fit_default_member(member_class, fold)
        for member_class in (TrendingMember, ItemGraphMember)
    }
    for member_class in (HistoryMember, FunnelMember, EventTypesMember):
        context = Context(upstream=members)
        members[member_class.name] = member_class.fit(fold, Section(), context)
    rules = Rules.from_settings(fold, ListsConfig(keep_stopped=True))
    return Request(fold, rules, members).take([0])


@pytest.fixture(scope="module")
def features():
    rows = [
        ("ann", "desk", "view", 8),
        ("ann", "desk", "cart", 7),
        ("ann", "lamp", "view", 3),
        ("ann", "lamp", "view", 1),
        *((f"buyer{index}", "sold", "cart", 1.05) for index in range(20)),
    ]
    return compute_features_by_item(build_request([*rows, *TRAFFIC]), "event_types")


@pytest.mark.parametrize(
    ("events", "expected_message"),
    [
        ({"weights": {"view": 1, "cart": 0}, "target": ["cart"]}, "`cart`, which has no positive"),
        ({"impressions": ["shown"], "target": ["Shown"]}, "also in impressions"),
        ({"target": []}, "target is empty"),
    ],
)
def test_invalid_target_is_rejected(events, expected_message):
    with pytest.raises(ValidationError, match=expected_message):
        EventsConfig(**events)


def test_fit_fails_if_no_event_is_a_target():
    with pytest.raises(DataError, match=r"events\.target: order"):
        Recommender.fit(build_typed_events(TRAFFIC), events={"target": ["order"]}, **FIT_OPTIONS)


def test_absent_target_type_is_named_in_a_note():
    (note,) = describe_absent_targets(EventLog.from_frame(build_typed_events(TRAFFIC), CONFIG))

    assert "`cart`" in note


def test_window_ground_truth_has_only_target_events():
    rows = [
        *((user, "desk", "view", 9) for user in ("ann", "bob")),
        ("ann", "desk", "CART", 1),
        *((user, "lamp", "view", 1) for user in ("ann", "bob")),
    ]
    log = EventLog.from_frame(build_typed_events(rows), CONFIG)

    sample = sample_window_interactions(log, CUTOFF_DAY - 2, CUTOFF_DAY, ModelConfig())

    assert log.user_ids.gather(sample.users).to_list() == ["ann"]
    assert log.item_ids.gather(sample.liked.indices).to_list() == ["desk"]


def test_changing_the_target_changes_the_cache_digest():
    log = EventLog.from_frame(build_typed_events(TRAFFIC), CONFIG)
    other_log = log.with_target(CONFIG.model_copy(update={"target": ("purchase",)}))

    assert log.compute_prefix_digests([np.inf]) != other_log.compute_prefix_digests([np.inf])


@pytest.mark.parametrize(("target", "expected_item"), [(None, "glanced"), (["purchase"], "sold")])
def test_saved_fallback_prefers_converting_items_with_a_target(target, expected_item, tmp_path):
    events = FUNNEL_EVENTS | {"target": target}
    Recommender.fit(build_typed_events(TRAFFIC), events=events, **FIT_OPTIONS).save(
        tmp_path / "model"
    )

    rows = Recommender.load(tmp_path / "model").recommend("unknown", k=1)

    assert rows["item_id"].to_list() == [expected_item]


def test_evaluate_counts_only_users_with_a_later_target_event():
    recommender = Recommender.fit(build_typed_events(TRAFFIC), events=FUNNEL_EVENTS, **FIT_OPTIONS)
    later_events = build_typed_events(
        [("viewer0", "sold", "cart", -1), ("viewer1", "sold", "view", -1)]
    )

    assert recommender.evaluate(later_events)["users"].unique().to_list() == [1]


def test_history_ranks_a_cart_above_two_views():
    rows = [("ann", "desk", "cart", 2), ("ann", "lamp", "view", 1), ("ann", "lamp", "view", 2)]

    assert list_item_ids(build_request(rows), "history", 2) == ["desk", "lamp"]


def test_history_is_filled_with_covisited_items_before_trending_items():
    rows = [("ann", "desk", "view", 1), ("bob", "desk", "view", 2), ("bob", "lamp", "view", 2)]

    assert list_item_ids(build_request([*rows, *TRAFFIC]), "history", 3) == ["desk", "lamp", "sold"]


def test_funnel_proposes_second_neighbours_and_then_the_category():
    covisits = [("bob", "desk"), ("bob", "lamp"), ("cy", "lamp"), ("cy", "bulb"), ("di", "table")]
    rows = [("ann", "desk", "cart", 1), *((user, item, "view", 1) for user, item in covisits)]
    items = pl.DataFrame({"item_id": ["desk", "table"], "category": [["office"], ["office"]]})

    item_ids = list_item_ids(build_request([*rows, *TRAFFIC], items=items), "funnel", 4)

    assert item_ids == ["desk", "lamp", "bulb", "table"]


@pytest.mark.parametrize(
    ("name", "expected_values"),
    [
        ("pair_view_count", [1, 2, 0]),
        ("pair_cart_log_days", [np.log1p(7), np.nan, np.nan]),
        ("pair_recency_rank", [0.5, 1, 0]),
        ("pair_recency", [1 / 7, 1, 0]),
        ("pair_sessions", [2, 2, 0]),
        ("pair_in_last_session", [0, 1, 0]),
    ],
)
def test_pair_feature_matches_the_users_events(features, name, expected_values):
    values = [features[name][item_id] for item_id in ("desk", "lamp", "sold")]

    np.testing.assert_allclose(values, expected_values, rtol=1e-5)


def test_conversion_rate_is_relative_to_the_global_rate(features):
    rates = features["item_purchase_rate"]

    assert rates["glanced"] < 0 < rates["sold"]


def test_abandon_rate_is_higher_for_a_cart_with_no_purchase(features):
    rates = features["item_cart_abandon_rate"]

    assert rates["desk"] > rates["sold"]


def test_rare_target_type_is_among_a_bounded_number_of_types():
    rows = [("ann", item, f"type{index}", 1) for index in range(6) for item in ("desk", "lamp")]
    request = build_request([*rows, ("ann", "desk", "order", 1)], EventsConfig(target=["order"]))

    type_names = request.members["event_types"].type_names

    assert len(type_names) == MAX_EVENT_TYPES
    assert type_names[-1] == "order"


def test_funnel_members_are_not_planned_with_one_weighted_type():
    plan = TrainingPlan.from_config(ModelConfig(events={"weights": {"view": 1, "skip": 0}}))

    assert not {"funnel", "event_types"} & plan.settings.keys()


def test_shelf_hits_are_the_later_target_events():
    rows = [("ann", "desk", "cart", 9), ("ann", "desk", "cart", -1), ("bob", "desk", "view", -1)]
    log = EventLog.from_frame(build_typed_events(rows), CONFIG)
    request = Request(Fold.from_log(log, AttributeTables(), CUTOFF_DAY), None, {})
    context = ShelfContext(log, request, ShelfConfig(kind="audience"), None, Compute(1))

    hits = context.get_future_hits(np.inf)

    assert log.user_ids.gather(hits["user"]).to_list() == ["ann"]
