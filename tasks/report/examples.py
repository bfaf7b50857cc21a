"""Example lists for the report, with the history that a reader needs to verify their reasons.

User-keyed lists are shown for a synthetic anonymous user. Real users appear only if the config sets
`report.sample_users`. `erasure.report_examples` matches the labels and markup of these examples.
"""

from typing import NamedTuple

import numpy as np
import polars as pl

from nightrec.recmodels.data import UserBatch, from_epoch_days
from nightrec.recmodels.rules.eligibility import Rules
from nightrec.recmodels.rules.policy import Policy
from nightrec.recmodels.serving import segmentation
from nightrec.recmodels.serving.query import build_user_query
from nightrec.recmodels.serving.recommender import Recommender
from nightrec.schemas import columns, dates
from nightrec.schemas.lists import ShelfConfig

_EXAMPLE_LENGTH = 5  # The rows shown of each list, and of each history.
_ANONYMOUS_HISTORY_LENGTH = 3
_MIN_GROUP_SIZE = 10  # In users. The name of a smaller group could identify a person.
_MAX_TRIED_COMBINATIONS = 100  # In the search for a visitor who may see an item.
_MAIN_LIST_NAME = "The main list"


class ExampleEntry(NamedTuple):
    """One row of an example list or history.

    Attributes:
        id: The item's id. Empty in an audience list, which must not expose user ids.
        title: The item's title, if available.
        note: The row's reason if any, or the user's event count and last event date for the item.
    """

    id: str
    title: str | None
    note: str


class ListExample(NamedTuple):
    """The first rows of one list.

    Attributes:
        name: The shelf's name, or the main list's.
        key_label: The item or group that the list is for. Empty for a user's list.
        entries: The rows.
    """

    name: str
    key_label: str
    entries: list[ExampleEntry]


class UserExample(NamedTuple):
    """A user's history and lists.

    Attributes:
        label: The heading.
        history: The `_EXAMPLE_LENGTH` newest items, and older items that a reason cites.
        lists: The main list, and each shelf that is keyed by user.
    """

    label: str
    history: list[ExampleEntry]
    lists: list[ListExample]


def build_anonymous_user_example(recommender: Recommender) -> UserExample:
    """Build the example of a synthetic anonymous user from `recommender`.

    The visitor has the attributes of `_select_visitor_attributes`, and the history is the first
    `_ANONYMOUS_HISTORY_LENGTH` items of `_list_popular_items`.
    """
    attributes = _select_visitor_attributes(recommender)
    history = _list_popular_items(recommender, recommender.rules, attributes)
    history = history.head(_ANONYMOUS_HISTORY_LENGTH)
    user = build_user_query(recommender.fold, recommender.policy, None, history, attributes)
    label = "A synthetic visitor"
    if attributes:
        label += f", with the most common {', '.join(attributes)}"
    return _build_example(recommender, label, user)


def build_user_example(recommender: Recommender, user_index: int) -> UserExample:
    """Build the example of the fold's user at `user_index`, labelled with the user's id."""
    user = recommender.fold.users.take(slice(user_index, user_index + 1))
    return _build_example(recommender, f"{user.ids[0]} · {user.liked.nnz:,} items in all", user)


def build_shelf_examples(recommender: Recommender) -> list[ListExample]:
    """Build one example list for each shelf of `recommender` that is keyed by item or group."""
    attributes = _select_visitor_attributes(recommender)
    segmented_shelves = segmentation.get_segmented_shelves(recommender.policy.setup)
    examples = []
    for name in recommender.shelves:
        shelf_attributes = attributes if name in segmented_shelves else {}
        if key_and_label := _select_example_key(recommender, name, shelf_attributes):
            key, label = key_and_label
            rows = recommender.shelf(name, key, attributes=shelf_attributes)
            examples.append(ListExample(name, label, _build_entries(rows)))
    return examples


def _select_visitor_attributes(recommender: Recommender) -> dict[str, str]:
    """Return the most common attribute values for which the main list's rules allow an item.

    The report must not show these values. The result is empty if no rule reads an attribute.
    """
    all_rules = recommender.policy.setup.all_lists.values()
    names = sorted(
        {name for rules in all_rules for name in segmentation.get_attribute_names(rules)}
    )
    if not names:
        return {}
    combinations = segmentation.count_combinations(recommender.policy, names).select(names)
    for attributes in combinations.head(_MAX_TRIED_COMBINATIONS).iter_rows(named=True):
        if len(_list_popular_items(recommender, recommender.rules, attributes)):
            return attributes
    return {}


def _build_example(recommender: Recommender, label: str, user: UserBatch) -> UserExample:
    builders = {_MAIN_LIST_NAME: recommender.get_main_builder(user)}
    for name in recommender.shelves:
        builder = recommender.get_shelf_builder(name)
        if builder.key == columns.USER and not recommender.policy.setup.shelves[name].by:
            builders[name] = builder
    lists = []
    cited_ids: set[str] = set()
    for name, builder in builders.items():
        rows = builder.build_table(user).head(_EXAMPLE_LENGTH)
        lists.append(ListExample(name, "", _build_entries(rows)))
        cited_ids.update(*rows[columns.BECAUSE].to_list())
    return UserExample(label, _build_history(recommender, user, cited_ids), lists)


def _build_history(
    recommender: Recommender, user: UserBatch, cited_ids: set[str]
) -> list[ExampleEntry]:
    """Return the `_EXAMPLE_LENGTH` newest items of `user`, plus any in `cited_ids`, by age."""
    catalogue = recommender.fold.catalogue
    history = []
    for recency_rank, offset in enumerate(np.argsort(user.ages.data, kind="stable")):
        item = int(user.liked.indices[offset])
        if recency_rank >= _EXAMPLE_LENGTH and catalogue.ids[item] not in cited_ids:
            continue
        event_count = int(user.counts.data[offset])
        note = "once" if event_count == 1 else f"{event_count:,} times"
        if recommender.fold.has_timestamps:
            last_time = from_epoch_days(user.cutoff_day - float(user.ages.data[offset]))
            note += f", last on {dates.to_local_date(last_time, recommender.policy.setup.timezone)}"
        history.append(ExampleEntry(catalogue.ids[item], catalogue.titles[item], note))
    return history


def _build_entries(rows: pl.DataFrame) -> list[ExampleEntry]:
    """Convert the first `_EXAMPLE_LENGTH` of `rows` to entries, omitting audience user ids."""
    is_audience = rows.columns[1] == columns.USER
    entries = []
    for row in rows.head(_EXAMPLE_LENGTH).iter_rows(named=True):
        note = row[columns.REASON] or ""
        if is_audience:
            entries.append(ExampleEntry("", f"The user at rank {row[columns.RANK]}", note))
            continue
        if cited_ids := ", ".join(row[columns.BECAUSE] or ()):
            note += f" (from {cited_ids})"
        entries.append(ExampleEntry(row[columns.ITEM], row[columns.TITLE], note))
    return entries


def _list_popular_items(
    recommender: Recommender, rules: Rules, attributes: dict[str, str]
) -> pl.Series:
    """Return the ids of the items that `rules` allow, by descending recent popularity.

    User-dependent conditions apply only if there are `attributes`.
    """
    items = recommender.fold.trends.items_by_recent_popularity
    items = items[rules.allowed[items]]
    if attributes:
        visitor = build_user_query(recommender.fold, recommender.policy, None, None, attributes)
        items = items[rules.build_mask(visitor).is_allowed(np.zeros_like(items), items)]
    return recommender.fold.catalogue.ids.gather(items)


def _select_example_key(
    recommender: Recommender, name: str, attributes: dict[str, str]
) -> tuple[str, str] | None:
    """Return a key of the shelf `name` with its label, or None if no key is eligible."""
    builder = recommender.get_shelf_builder(name)
    settings = recommender.policy.setup.shelves[name]
    keys = recommender.shelves[name].get_keys(builder.full_request)
    if settings.by:
        group = _find_largest_group(recommender.policy, settings, keys)
        return None if group is None else (group, group)
    if builder.key == columns.USER:
        return None
    popular_ids = _list_popular_items(recommender, builder.rules, attributes)
    popular_keys = popular_ids.filter(popular_ids.is_in(keys.implode()))
    if popular_keys.is_empty():
        return None
    item_id = popular_keys[0]
    (title,) = recommender.labels([item_id])
    return item_id, item_id if title == item_id else f"{title} ({item_id})"


def _find_largest_group(policy: Policy, settings: ShelfConfig, groups: pl.Series) -> str | None:
    """Return the largest of `groups`, ignoring user groups below `_MIN_GROUP_SIZE`, or None."""
    column = policy.setup.resolve_group_column(settings)
    is_user_column = column in policy.users
    table = policy.users if is_user_column else policy.items
    sizes = table.group_by(group=column).len().filter(pl.col("group").is_in(groups.implode()))
    if is_user_column:
        sizes = sizes.filter(pl.col("len") >= _MIN_GROUP_SIZE)
    if sizes.is_empty():
        return None
    return sizes.sort("len", "group")["group"][-1]
