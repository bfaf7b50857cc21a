"""Contract tests, parametrized over all built-in and plugin members."""

import dataclasses
import json
import re
from functools import cache
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from safetensors import numpy as safetensors

from harness.projects import get_small_shop
from nightrec.recmodels.data import AttributeTables, codec
from nightrec.recmodels.kernels import NO_ITEM, gather_list_values
from nightrec.recmodels.members import Between, Pairs, Request, Size
from nightrec.recmodels.members.base import FEATURE_PRODUCING_ROLES
from nightrec.recmodels.members.registry import BUILT_IN, load_member_classes, restore_member
from nightrec.recmodels.rules.eligibility import Rules
from nightrec.recmodels.training.fits import fit_member
from nightrec.schemas.lists import ListsConfig
from tests.recmodels.training_runs import (
    FUNNEL_EVENTS,
    ONE_THREAD,
    build_config,
    get_shop_events,
    run_training,
)

pytestmark = pytest.mark.xdist_group("members")

CLASSES = load_member_classes()
USER_COUNT = 60
LIST_LENGTH = 15

for_all_members = pytest.mark.parametrize("name", CLASSES)
for_members_with_candidates = pytest.mark.parametrize(
    "name", [name for name in CLASSES if CLASSES[name].role != "features"]
)
for_members_with_features = pytest.mark.parametrize(
    "name", [name for name in CLASSES if CLASSES[name].role in FEATURE_PRODUCING_ROLES]
)
for_unknown_users = pytest.mark.parametrize("history", [[], [5, 6, 5]], ids=["empty", "short"])


@cache
def train_members_on_shop_log(names, repeats):
    shop, _ = get_small_shop()
    items = shop.build_item_table().select(
        "title", "category", item_id="item", attribute_look="look"
    )
    cold_start_items = items.head(30).with_columns(pl.col("item_id") + "-new")
    items = pl.concat([items, cold_start_items]).sort("item_id").with_columns(listed=True)
    users = shop.build_user_table().select(user_id="user", attribute_region="region")
    config = build_config(*names, lists=ListsConfig(repeats=repeats))
    return run_training(get_shop_events(), config, AttributeTables(items, users))


@cache
def train_members_on_funnel_log():
    shop, _ = get_small_shop()
    items = shop.build_item_table().select("category", item_id="item").sort("item_id")
    events = get_shop_events().drop("rating")
    event_types = np.random.default_rng(0).choice(
        [*FUNNEL_EVENTS["weights"], "shown", "sell"], events.height, p=[0.5, 0.3, 0.1, 0.05, 0.05]
    )
    events_section = FUNNEL_EVENTS | {"impressions": ["shown"], "reversals": ["sell"]}
    config = build_config("funnel", "past_holdings", "stack", events=events_section)
    return run_training(events.with_columns(event=event_types), config, AttributeTables(items))


def requires_repeat_events(name):
    return not CLASSES[name].is_applicable(build_config())


def requires_funnel(name):
    return not CLASSES[name].is_applicable(build_config(lists=ListsConfig(repeats=True)))


def get_training_run(name):
    """Return a training run that fitted the member `name`.

    Most built-in members use the same cached run of all members.
    """
    if requires_funnel(name):
        return train_members_on_funnel_log()
    member_class = CLASSES[name]
    is_in_shared_run = member_class in BUILT_IN and not requires_repeat_events(name)
    is_trained_alone = member_class.role == "generator" and not is_in_shared_run
    return train_members_on_shop_log(
        (name,) if is_trained_alone else (), requires_repeat_events(name)
    )


def build_request(name, rows=slice(USER_COUNT)):
    run = get_training_run(name)
    rules = Rules.from_settings(run.fold, ListsConfig(repeats=requires_repeat_events(name)))
    fold = run.fold.take(rows)
    if CLASSES[name].role == "session":  # It ranks by a `history`, which here depends on the user.
        items = (fold.users.rows[:, None] + [0, 40]).ravel() % fold.users.n_items
        users = fold.users.append_events(np.arange(len(fold.users)).repeat(2), items)
        fold = dataclasses.replace(fold, users=users)
    return Request(fold, rules, run.members)


def build_unknown_user_request(name, history):
    request = build_request(name)
    user = request.users.create_unknown_users(pl.Series(["new"]))
    user = user.append_events(np.zeros(len(history), int), np.array(history, np.int32))
    return dataclasses.replace(request, fold=dataclasses.replace(request.fold, users=user))


def compute_features(name, request):
    """Return the features of member `name` for `request`, as users x items arrays keyed by name."""
    shape = (len(request.users), request.users.n_items)
    rows, items = np.indices(shape)
    pairs = Pairs(rows.ravel(), items.ravel().astype(np.int32))
    features = request.members[name].features(request, pairs)
    return {feature.name: np.asarray(feature.values).reshape(shape) for feature in features}


def compute_outputs(name, request):
    """Return the features, candidates and reasons of member `name` for `request`.

    Each output is an array with one row per user.
    """
    member = request.members[name]
    outputs = {}
    if member.role in FEATURE_PRODUCING_ROLES:
        outputs |= compute_features(name, request)
    if member.role != "features":
        items, scores = member.candidates(request, LIST_LENGTH)
        reasons = member.reasons(request, Pairs.from_lists(items))
        cited_items = np.zeros((*items.shape, 3), int)
        cited_items[items != NO_ITEM] = reasons.because
        texts = np.zeros(items.shape, object)
        texts[items != NO_ITEM] = reasons.text
        outputs |= {"(items)": items, "(scores)": scores, "(cited)": cited_items, "(text)": texts}
    return outputs


def assert_outputs_equal(actual, expected):
    assert expected
    assert list(actual) == list(expected)
    for key, values in expected.items():
        np.testing.assert_array_equal(actual[key], values, err_msg=key)


def find_matching_feature_names(is_invalid, features):
    return {
        name
        for name, values in features.items()
        if values.dtype.kind == "f" and is_invalid(values).any()
    }


def assert_valid_explanation(explanation, member):
    assert explanation.sentence
    assert set(explanation.values) <= set(member.explains)
    json.dumps(explanation.values, allow_nan=False)


@for_all_members
def test_search_space_contains_only_valid_settings(name):
    for key, values in CLASSES[name].search_space.items():
        for value in (values.low, values.high) if isinstance(values, Between) else values:
            CLASSES[name].Settings(**{key: value})


@for_all_members
def test_memory_estimate_is_keyed_by_setting_names(name):
    settings = CLASSES[name].Settings()

    estimate = CLASSES[name].memory(Size(events=5000, users=200, items=100), settings)

    assert set(estimate) <= set(type(settings).model_fields)


@for_all_members
def test_memory_estimate_is_monotonic_in_the_data_size(name):
    settings = CLASSES[name].Settings()

    small = CLASSES[name].memory(Size(events=5000, users=200, items=100), settings)
    large = CLASSES[name].memory(Size(events=50_000, users=2000, items=1000), settings)

    assert all(0 < small[key] <= large[key] for key in small)


@for_all_members
def test_dependencies_precede_the_member_in_training_order(name):
    names = list(CLASSES)
    assert set(CLASSES[name].needs) <= set(names[: names.index(name)])


@for_all_members
def test_fit_is_a_pure_function_of_its_inputs(name):
    run = get_training_run(name)
    job, *inputs = run.final_fit_arguments[name]
    encoded_inputs = codec.encode(inputs).data

    refitted = fit_member(job, *inputs, compute=ONE_THREAD).member

    assert codec.encode(refitted).data == codec.encode(run.members[name]).data
    assert codec.encode(inputs).data == encoded_inputs


@for_all_members
def test_fitted_member_is_immutable(name):
    with pytest.raises(dataclasses.FrozenInstanceError):
        get_training_run(name).members[name].new_attribute = 1


@for_all_members
def test_output_for_a_user_does_not_depend_on_the_batch(name):
    batch_outputs = compute_outputs(name, build_request(name))

    for row in (0, 17, USER_COUNT - 1):
        expected = {key: values[[row]] for key, values in batch_outputs.items()}
        assert_outputs_equal(compute_outputs(name, build_request(name, [row])), expected)


@for_all_members
def test_serialization_round_trip_preserves_member_output(name):
    request = build_request(name)
    saved = codec.decode(*codec.encode(request.members[name], set_users_apart=True))

    members = {**request.members, name: restore_member(saved)}

    assert saved["kind"] == name
    assert saved["version"] == CLASSES[name].version
    assert_outputs_equal(
        compute_outputs(name, Request(request.fold, request.rules, members)),
        compute_outputs(name, request),
    )


@for_all_members
def test_arrays_with_a_row_for_each_user_are_annotated_as_per_user(name):
    run = get_training_run(name)
    user_count = len(run.fold.users)

    data, per_user = codec.encode(run.members[name], set_users_apart=True)

    assert all(len(rows) == user_count for rows in per_user.values())
    shared_arrays = [array for array in safetensors.load(data).values() if array.dtype != np.uint8]
    assert all(user_count not in array.shape for array in shared_arrays)


@for_members_with_candidates
def test_candidates_satisfy_the_eligibility_rules(name):
    request = build_request(name)
    is_allowed = np.arange(request.users.n_items) % 3 > 0
    request = request.with_rules(allowed=is_allowed)

    items, _ = request.members[name].candidates(request, LIST_LENGTH)

    assert items.shape == (USER_COUNT, LIST_LENGTH)
    min_fill = 0.02 if name == "past_holdings" else 0.5  # A user has few ended holdings.
    assert (items != NO_ITEM).mean() > min_fill
    assert is_allowed[items[items != NO_ITEM]].all()
    assert not gather_list_values(request.rules.get_excluded_items(request.users), items).any()


@for_members_with_candidates
def test_candidate_lists_contain_no_duplicates(name):
    request = build_request(name)

    items, _ = request.members[name].candidates(request, LIST_LENGTH)

    for row_items in items:
        count = np.count_nonzero(row_items != NO_ITEM)
        assert len(set(row_items[:count]) - {NO_ITEM}) == count


@for_members_with_candidates
def test_candidates_are_sorted_by_descending_finite_score(name):
    request = build_request(name)

    items, scores = request.members[name].candidates(request, LIST_LENGTH)

    for row_items, row_scores in zip(items, scores, strict=True):
        count = np.count_nonzero(row_items != NO_ITEM)
        assert np.isfinite(row_scores[:count]).all()
        assert (np.diff(row_scores[:count]) <= 0).all()


@for_members_with_features
def test_features_are_never_infinite(name):
    features = compute_features(name, build_request(name, slice(None)))

    assert features
    assert find_matching_feature_names(np.isinf, features) == set()


@for_members_with_features
def test_every_built_in_feature_is_in_the_manual(name):
    if CLASSES[name] not in BUILT_IN:
        pytest.skip("a plugin documents its own features")
    page = (Path(__file__).parents[2] / "docs/features.md").read_text().partition("\n## ")[0]
    cells = [line.split("|")[2] for line in page.splitlines() if line.startswith("|")]
    placeholders = {"MEMBER": name, "PERIOD": r"\d+[hd]", "TYPE": "[a-z]+", "COLUMN": r"\w+"}
    patterns = [
        re.sub("[A-Z]+", lambda match: placeholders[match[0]], re.escape(documented_name))
        for documented_name in re.findall("`(.+?)`", "".join(cells))
    ]

    features = compute_features(name, build_request(name))

    assert [key for key in features if not re.fullmatch("|".join(patterns), key)] == []


@for_members_with_features
def test_no_feature_is_nan_for_all_pairs(name):
    features = compute_features(name, build_request(name, slice(None)))

    assert find_matching_feature_names(lambda values: np.isnan(values).all(), features) == set()


@for_unknown_users
@for_members_with_features
def test_unknown_user_has_nan_only_in_nullable_features(name, history):
    nullable_names = find_matching_feature_names(
        np.isnan, compute_features(name, build_request(name))
    )

    features = compute_features(name, build_unknown_user_request(name, history))

    assert find_matching_feature_names(np.isinf, features) == set()
    assert find_matching_feature_names(np.isnan, features) <= nullable_names


@for_unknown_users
@for_members_with_candidates
def test_candidates_for_an_unknown_user_have_finite_scores(name, history):
    outputs = compute_outputs(name, build_unknown_user_request(name, history))

    assert np.isfinite(outputs["(scores)"]).all()


@for_unknown_users
@for_members_with_candidates
def test_candidates_for_an_unknown_user_have_non_empty_reasons(name, history):
    outputs = compute_outputs(name, build_unknown_user_request(name, history))

    assert all(outputs["(text)"][outputs["(items)"] != NO_ITEM])


@for_all_members
def test_explanation_of_the_top_candidate_has_the_declared_keys(name):
    request = build_request(name, [0])
    member = request.members[name]
    item = 9 if member.role == "features" else int(member.candidates(request, 1).items[0, 0])

    explanation = member.explain(request, item)

    assert bool(explanation and explanation.values) == bool(member.explains)
    if explanation:
        assert_valid_explanation(explanation, member)


@for_unknown_users
@for_all_members
def test_explanation_for_an_unknown_user_satisfies_the_schema_if_present(name, history):
    request = build_unknown_user_request(name, history)
    member = request.members[name]

    if explanation := member.explain(request, 9):
        assert_valid_explanation(explanation, member)
