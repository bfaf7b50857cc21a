"""The `popular` shelf: the most popular items of each group.

The shelf's `by` names a column of the user table, of the log's context or of the item table. For a
group of users or contexts, an item's score is its global trend times its smoothed lift in the
group. For a group of items, it is the global trend of the group's items.
"""

from collections.abc import Callable
from typing import Self, override

import numpy as np
import polars as pl
from scipy import sparse

from nightrec.recmodels.data import UNKNOWN, EventLog, Fold, Trends, UserBatch, lookup_indices
from nightrec.recmodels.data.attribute_tables import split_tags
from nightrec.recmodels.data.catalogue import align_to_ids
from nightrec.recmodels.data.item_activity import MIN_POPULAR_USERS, scale_period
from nightrec.recmodels.data.vocabulary import build_vocabulary
from nightrec.recmodels.kernels import (
    Pairs,
    RankedLists,
    gather_entries,
    get_entry_rows,
    replace_values,
    split_into_slices,
    to_canonical_csr,
)
from nightrec.recmodels.members import Request
from nightrec.recmodels.ranking.list_generation import (
    FALLBACK_MEMBER,
    ListGenerator,
    PublishedModel,
)
from nightrec.recmodels.rules.fill import NO_FALLBACK
from nightrec.recmodels.rules.policy import Policy
from nightrec.recmodels.rules.reasons import POPULAR_LATELY, Reasons
from nightrec.recmodels.shelves.base import Shelf
from nightrec.recmodels.shelves.context import (
    MIN_RETAINED_ITEMS,
    EvaluationCases,
    ShelfContext,
    compute_age_weights,
    select_retained_pairs,
)
from nightrec.schemas import ConfigError, columns, lists

MAX_GROUPS = 100_000
_BLOCK_CELLS = 500_000  # The number of group-item scores that a fit processes per block.
_HALF_LIFE_DAYS = 365.0  # The half-life of a user's weight in a group's counts.
_POPULAR_DAYS = 90.0  # The period that the reason "popular in" refers to.
_PRIOR_USER_COUNT = 1.5  # Added to the observed and expected counts, to shrink a lift towards 1.
_ITEM_PREFIX = "item."


class PopularShelf(Shelf, ListGenerator):
    """Lists items for each value of the column `by`. Query rows represent groups, not users.

    Attributes:
        groups: The sorted values of the column.
        scores: Shape (groups + 1, items). The last row is empty, and serves any unknown group.
        names: The names under which the rules read the grouping column, such as `user.region`.
            Empty if items are grouped.
        popular_items: A binary matrix with the shape of `scores`: whether the item is popular in
            the group. None in a release of format 2.
    """

    groups: pl.Series
    scores: sparse.csr_array
    names: list[str]
    popular_items: sparse.csr_array | None = None

    kind = "popular"
    baseline = "the global list"
    scores_per_key = MIN_RETAINED_ITEMS

    @classmethod
    @override
    def fit(cls, context: ShelfContext) -> Self:
        """Fit the scores of all groups.

        Raises:
            ConfigError: If there are more than `MAX_GROUPS` groups.
        """
        column = context.policy.setup.resolve_group_column(context.settings)
        groups, counts = _count_items_by_group(context, column)
        scores = _compute_group_scores(context, counts, uses_lift=not _is_item_column(column))
        normalized_column = columns.normalize_column_name(column)
        rule_columns = [
            name
            for name in context.policy.users.columns
            if columns.normalize_column_name(name) == normalized_column
        ]
        # The reason "popular in" refers to interactions of every type.
        popular_items = _find_popular_items(context.with_event_types(None), groups)
        return cls(groups, scores, rule_columns, popular_items)

    @override
    def rank(self, request: Request, k: int) -> RankedLists:
        # `UNKNOWN` is -1, and so selects the empty last row.
        return request.top(self.scores[lookup_indices(self.groups, request.users.ids)], k)

    @override
    def get_fallback_ranking(self, request: Request) -> RankedLists:
        if not self.names:  # A group of items lists only its own items.
            return NO_FALLBACK
        return PublishedModel(FALLBACK_MEMBER).get_fallback_ranking(request)

    @override
    def reasons(self, request: Request, pairs: Pairs) -> Reasons:
        reasons = Reasons.from_text(POPULAR_LATELY, len(pairs.rows))
        if self.popular_items is not None:
            group_indices = lookup_indices(self.groups, request.users.ids)
            is_popular = gather_entries(self.popular_items[group_indices], *pairs) > 0
            texts = "popular in " + request.users.ids.fill_null("").to_numpy()
            reasons.text[is_popular] = texts[pairs.rows[is_popular]]
        return reasons

    @override
    def get_keys(self, request: Request) -> pl.Series:
        return self.groups

    @override
    def build_query_rows(self, fold: Fold, keys: pl.Series) -> UserBatch:
        return fold.users.create_group_rows(keys, self.names)

    def find_user_group(self, policy: Policy, user_id: pl.Series) -> pl.Series:
        """Return the group of the one user in `user_id`, as a series of length 1, or 0 if none.

        For a user with several tags, it is the first that has a list.
        """
        name = self.names[0]
        values = align_to_ids(policy.users, columns.USER, user_id)[name]
        if name not in policy.setup.get_context_columns():
            values = split_tags(values, policy.types.get(name))
        groups = _explode_groups(values.to_frame("group"))["group"]
        return groups.filter(lookup_indices(self.groups, groups) != UNKNOWN).head(1)

    @override
    def build_evaluation_cases(self, context: ShelfContext, end: float) -> EvaluationCases:
        """Sample pairs of a user and a group, with the user's later items in that group."""
        events = _assign_groups(context, context.get_future_hits(end))
        case_columns = ["user", "group"]
        cases = context.sample_rows(events.select(case_columns).unique().sort(case_columns))
        case_events = events.join(cases.with_row_index("case"), case_columns)
        truth = context.build_ground_truth(
            case_events["case"].to_numpy(), case_events, cases.height
        )
        return EvaluationCases(self.build_query_rows(context.fold, cases["group"]), truth)


def count_groups(
    settings: lists.ShelfConfig, policy: Policy, load_log: Callable[[], EventLog]
) -> int:
    """Return an upper bound on the group count of the shelf in `settings`, without a fit.

    Args:
        settings: The shelf's settings.
        policy: The config, and the rules' columns, which contain the user and item groups.
        load_log: Returns the log. Called only if the groups are the log's context.
    """
    config = policy.setup
    column = config.resolve_group_column(settings)
    if context_column := config.get_context_columns().get(column):
        values = load_log().context[context_column]
    else:
        rows = policy.items if _is_item_column(column) else policy.users
        values = split_tags(rows[column], policy.types.get(column))
    group_count = _explode_groups(pl.DataFrame({"group": values})).height
    return min(group_count, MAX_GROUPS)


def _count_items_by_group(context: ShelfContext, column: str) -> tuple[pl.Series, sparse.csr_array]:
    """Return the sorted groups, and a matrix of shape (groups + 1, items) whose last row is empty.

    For groups of items, an entry is 1 for each item of the group. Otherwise it is the decayed
    number of the group's users who interacted with the item.
    """
    if _is_item_column(column):
        pairs = _list_item_groups(context, column)
    else:
        events = _assign_groups(context, context.past_events)
        pairs = events.sort("age").unique(["user", "item", "group"], keep="first")
        del events
    groups = build_vocabulary(pairs["group"])
    if len(groups) > MAX_GROUPS:
        raise ConfigError(
            f"{column} has {len(groups):,} distinct values, but a shelf can have at most "
            f"{MAX_GROUPS:,} groups.",
            hint="Choose a coarser `by`.",
        )
    pairs = pairs.sort(pl.exclude("group"))  # Floating-point sums depend on the order.
    if _is_item_column(column):
        weights = np.ones(pairs.height)
    else:
        ages = pairs["age"].to_numpy()
        weights = compute_age_weights(context.fold, ages, _HALF_LIFE_DAYS).astype(np.float32)
    coordinates = (lookup_indices(groups, pairs["group"]), pairs["item"].to_numpy())
    shape = (len(groups) + 1, context.fold.users.n_items)
    return groups, to_canonical_csr(sparse.coo_array((weights, coordinates), shape))


def _find_popular_items(context: ShelfContext, groups: pl.Series) -> sparse.csr_array:
    """Flag the items whose recent users in a group reach `MIN_POPULAR_USERS` and the group's mean.

    Returns:
        A binary matrix of shape (groups + 1, items), whose last row is empty.
    """
    events = context.get_recent_events(scale_period(_POPULAR_DAYS, context.fold.time_scale))
    user_count = pl.col("user_count")
    popular = (
        _assign_groups(context, events)
        .group_by("group", "item")
        .agg(user_count=pl.col("user").n_unique())
        .filter(user_count >= MIN_POPULAR_USERS, user_count >= user_count.mean().over("group"))
        .filter(pl.col("group").is_in(groups.implode()))
    )
    coordinates = (lookup_indices(groups, popular["group"]), popular["item"].to_numpy())
    shape = (len(groups) + 1, context.fold.users.n_items)
    return to_canonical_csr(sparse.coo_array((np.ones(popular.height), coordinates), shape))


def _compute_group_scores(
    context: ShelfContext, counts: sparse.csr_array, uses_lift: bool
) -> sparse.csr_array:
    """Multiply the global trend by per-group factors, and retain each group's top scores.

    The factors are the lifts if `uses_lift` is true, and otherwise `counts`.
    """
    allowed = context.request.rules.allowed
    retained_count = context.retained_item_count
    trend = _compute_global_trend(context)
    ranked_items = RankedLists.from_shared_scores(trend).items
    top_items = ranked_items[allowed[ranked_items]][:retained_count]
    item_totals = counts.sum(axis=0)
    total = counts.sum(axis=1).sum()
    blocks = []
    for rows in split_into_slices(counts.shape[0], max(_BLOCK_CELLS // retained_count, 1)):
        factors = counts[rows]
        if uses_lift:
            factors = _compute_lifts(factors, top_items, item_totals, total)
        scores = replace_values(factors, factors.data * trend[factors.indices])
        pairs = select_retained_pairs(scores, retained_count, allowed)
        retained_scores = sparse.coo_array((gather_entries(scores, *pairs), pairs), scores.shape)
        blocks.append(to_canonical_csr(retained_scores))
    return to_canonical_csr(sparse.vstack(blocks))


def _compute_global_trend(context: ShelfContext) -> np.ndarray:
    """Return each item's normalized global-list score plus its mean normalized popularity.

    The mean is over all half-lives but the shortest. This equal-weight blend usually performs close
    to the best single half-life. The global list counts every event type, so a shelf with `events`
    has only the mean, over its own types.
    """
    request = context.request
    if context.settings.events:
        trends = Trends.from_users(
            context.selected_fold.users.without_bots, request.fold.time_scale
        )
        return trends.shares[1:].mean(axis=0).astype(np.float32)
    global_ranking = PublishedModel(FALLBACK_MEMBER).get_fallback_ranking(request)
    shares = request.fold.trends.shares[1:].mean(axis=0)
    shares[global_ranking.items] += global_ranking.scores / global_ranking.scores.sum()
    return shares.astype(np.float32)


def _compute_lifts(
    counts: sparse.csr_array, top_items: np.ndarray, item_totals: np.ndarray, total: float
) -> sparse.csr_array:
    """Return the ratio of `counts` to the expected group-item counts, shrunk towards 1.

    Args:
        counts: Shape (groups, items), for a block of the groups.
        top_items: Items whose lift is computed in every non-empty group, even at a zero count.
        item_totals: Each item's count over all groups.
        total: The count over all groups and items.
    """
    group_sizes = counts.sum(axis=1)
    active_groups = np.flatnonzero(group_sizes)
    top_rows = active_groups.repeat(len(top_items))
    top_columns = np.tile(top_items, len(active_groups))
    pattern = to_canonical_csr(
        counts + sparse.coo_array((np.ones(len(top_rows)), (top_rows, top_columns)), counts.shape)
    )
    rows = get_entry_rows(pattern)
    expected = group_sizes[rows] * item_totals[pattern.indices] / max(total, 1e-30)
    observed = gather_entries(counts, rows, pattern.indices)
    return replace_values(pattern, (observed + _PRIOR_USER_COUNT) / (expected + _PRIOR_USER_COUNT))


def _assign_groups(context: ShelfContext, events: pl.DataFrame) -> pl.DataFrame:
    """Return `events` with a `group` column and one row per event and group.

    Events with no group are dropped.
    """
    config = context.policy.setup
    log = context.log
    column = config.resolve_group_column(context.settings)
    if _is_item_column(column):
        known_events = events.filter(pl.col("item") != UNKNOWN)
        return known_events.join(_list_item_groups(context, column), "item")
    if context_column := config.get_context_columns().get(column):
        groups = log.context[context_column].gather(events["event"])
        return events.with_columns(group=groups).drop_nulls()
    values = align_to_ids(context.policy.users, columns.USER, log.user_ids)[column]
    groups = split_tags(values, context.policy.types.get(column)).gather(events["user"])
    return _explode_groups(events.with_columns(group=groups))


def _list_item_groups(context: ShelfContext, column: str) -> pl.DataFrame:
    """Return the columns `item` and `group`, with a row for each group of each item."""
    values = align_to_ids(context.policy.items, columns.ITEM, context.fold.catalogue.ids)[column]
    items = pl.int_range(len(values), dtype=pl.Int32, eager=True)
    groups = split_tags(values, context.policy.types.get(column))
    return _explode_groups(pl.DataFrame({"item": items, "group": groups}))


def _explode_groups(rows: pl.DataFrame) -> pl.DataFrame:
    """Explode the column `group` of `rows`, and drop duplicate rows and empty groups."""
    if rows["group"].dtype.is_nested():
        rows = rows.explode("group")
    return rows.filter(pl.col("group") != "").unique(maintain_order=True)


def _is_item_column(column: str) -> bool:
    return column.startswith(_ITEM_PREFIX)
