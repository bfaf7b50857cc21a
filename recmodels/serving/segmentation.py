"""Segments: the combinations of user attribute values that get the same lists as a visitor."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import polars as pl

from nightrec.recmodels.data import UserBatch
from nightrec.recmodels.kernels import split_into_slices
from nightrec.recmodels.rules.eligibility import Rules
from nightrec.recmodels.rules.policy import Policy
from nightrec.recmodels.rules.segments import USER_COUNT
from nightrec.recmodels.serving.release import Release
from nightrec.recmodels.shelves.registry import SHELF_CLASSES
from nightrec.schemas import columns, layout
from nightrec.schemas.config import USER_ID, RecommenderConfig
from nightrec.schemas.lists import ListRules

MAX_COMBINATIONS = 30_000
MAX_SEGMENTS = 2_000
MAX_SEGMENT_ROWS = 60_000_000  # In all segment files of a release.
_BLOCK_CELLS = 1 << 23  # Pairs of a combination and an item that are evaluated at once.
_ID_BYTES = 8
_ALLOWS_NOTHING = "allows_nothing"


def get_user_columns(settings: ListRules, *keys: str) -> set[str]:
    """Return the `user.` columns that the rules `keys` of `settings` read, by default all rules."""
    return {
        name
        for key, expression in settings.get_expressions()
        for name in expression.names
        if name.startswith("user.") and (not keys or key in keys)
    }


def get_attribute_names(settings: ListRules, *keys: str) -> list[str]:
    """Return the sorted `get_user_columns`, without `user.id`, which defines no segment."""
    return sorted(get_user_columns(settings, *keys) - {USER_ID})


def get_segmented_shelves(config: RecommenderConfig) -> list[str]:
    """Return the shelves keyed by item or by an item column whose rules read a user attribute."""
    names = []
    for name, settings in config.shelves.items():
        if settings.by:
            has_item_key = config.resolve_group_column(settings).startswith("item.")
        else:
            has_item_key = SHELF_CLASSES[settings.kind].key == columns.WITH_ITEM
        if has_item_key and get_attribute_names(settings):
            names.append(name)
    return names


def count_combinations(policy: Policy, names: list[str]) -> pl.DataFrame:
    """Return the known users' combinations of `names` and `USER_COUNT`, most frequent first.

    Combinations with a null are omitted, since a visitor either has a value or gives none.
    """
    return policy.segments.count_users(names).drop_nulls()


def describe_empty_fallback(config: RecommenderConfig) -> list[str]:
    """Return the note for an empty fallback, if the rules of `config` read a user attribute."""
    names = get_attribute_names(config.lists, "where")
    if not names:
        return []
    return [
        f"The fallback is empty, because lists.where allows no item for a visitor who gives no "
        f"{', '.join(names)}. Serve {layout.get_segment_path(layout.FALLBACK)}, or set what the "
        "rules assume of such a visitor in users.defaults."
    ]


@dataclass(frozen=True, eq=False)
class Segmentation:
    """The segments of a release, in the order in which they are published up to the limits.

    Segments whose rules allow no item in some list come first, since the plain files do not
    respect their rules. The others follow by descending number of users.

    Attributes:
        combinations: The `MAX_COMBINATIONS` most populous combinations, with the column `segment`
            and then the attributes.
        segment_ids: The first `MAX_SEGMENTS` distinct values of the column `segment`, in order.
        combination_count: The number of combinations, including those beyond the limit.
    """

    combinations: pl.DataFrame
    segment_ids: pl.Series
    combination_count: int

    @classmethod
    def from_release(cls, release: Release) -> Self:
        """Group the combinations of the known users of `release` by the lists that they get."""
        config = release.policy.setup
        lists: list[tuple[ListRules, Rules]] = [(config.lists, release.rules)]
        for name in get_segmented_shelves(config):
            lists.append((config.shelves[name], release.get_shelf_builder(name).rules))
        names = sorted({name for settings, _ in lists for name in get_attribute_names(settings)})
        counts = count_combinations(release.policy, names)
        combinations = counts.head(MAX_COMBINATIONS)
        combinations = combinations.hstack(_identify_segments(release, lists, combinations[names]))
        segments = combinations.group_by(columns.SEGMENT, _ALLOWS_NOTHING).agg(pl.sum(USER_COUNT))
        segments = segments.sort(_ALLOWS_NOTHING, USER_COUNT, columns.SEGMENT, descending=True)
        return cls(
            combinations.select(columns.SEGMENT, *names),
            segments[columns.SEGMENT].head(MAX_SEGMENTS),
            counts.height,
        )

    def iterate_segments(self) -> Iterator[tuple[str, pl.DataFrame]]:
        """Yield each of `segment_ids` with one of its combinations, as a frame with one row."""
        for segment_id in self.segment_ids:
            rows = self.combinations.filter(pl.col(columns.SEGMENT) == segment_id)
            yield segment_id, rows.head(1).drop(columns.SEGMENT)

    def build_lookup_table(self, segment_count: int) -> pl.DataFrame:
        """Return the content of `layout.SEGMENTS` for the first `segment_count` segments."""
        is_published = pl.col(columns.SEGMENT).is_in(self.segment_ids[:segment_count].implode())
        return self.combinations.filter(is_published).sort(pl.exclude(columns.SEGMENT))

    def describe_omissions(self, segment_count: int) -> list[str]:
        """Return a note if the first `segment_count` segments lack any combination."""
        published_count = self.build_lookup_table(segment_count).height
        if published_count == self.combination_count:
            return []
        names = ", ".join(self.combinations.columns[1:])
        return [
            f"Lists by segment are published for the most populous {published_count:,} of the "
            f"{self.combination_count:,} combinations of {names}. "
            f"The limits are {MAX_COMBINATIONS:,} combinations, {MAX_SEGMENTS:,} segments and "
            f"{MAX_SEGMENT_ROWS:,} rows. Serve no published list to a visitor with another "
            "combination, since the plain files may violate that visitor's rules."
        ]


def _identify_segments(
    release: Release, lists: list[tuple[ListRules, Rules]], combinations: pl.DataFrame
) -> pl.DataFrame:
    """Return the columns `segment` and `_ALLOWS_NOTHING` for `combinations`.

    A segment's id is a digest of the ids of the items that each condition allows, and of the
    attribute values that a boost reads or that a condition combines with `with_item.` columns,
    since the effect of those values varies within a file.
    """
    no_ids = pl.Series(dtype=pl.String).clear(combinations.height)
    visitors = release.fold.users.create_unknown_users(no_ids)
    visitors = replace(visitors, rule_attributes=combinations)
    item_ids = release.fold.catalogue.ids
    allows_nothing = np.zeros(combinations.height, bool)
    components: list[list[str | None]] = []
    for settings, rules in lists:
        digests = _digest_allowed_items(rules, visitors, item_ids)
        allows_nothing |= np.array([not digest for digest in digests], bool)
        components.append(digests)
        conditions = [rules.where] if rules.where else []
        for reserve in rules.reranking.reserves if rules.reranking else []:
            conditions.append(reserve.where)
            reserve_rules = rules.with_condition(reserve.where)
            components.append(_digest_allowed_items(reserve_rules, visitors, item_ids))
        names = get_attribute_names(settings, "boost")
        names += [name for condition in conditions for name in condition.basket_user_names]
        components += [combinations[name].to_list() for name in names if name != USER_ID]
    segment_ids = [_compute_digest(list(values)) for values in zip(*components, strict=True)]
    return pl.DataFrame(
        {columns.SEGMENT: pl.Series(segment_ids, dtype=pl.String), _ALLOWS_NOTHING: allows_nothing}
    )


def _digest_allowed_items(
    rules: Rules, visitors: UserBatch, item_ids: pl.Series
) -> list[str | None]:
    """Return a digest of the ids that `rules` allow each of `visitors`, or None for no item."""
    items = np.flatnonzero(rules.allowed)
    # An unordered digest of a set is the sum of the digests of its elements, modulo 2 ** 64.
    item_digests = np.array([int(_compute_digest(id_), 16) for id_ in item_ids[items]], np.uint64)
    digests: list[str | None] = []
    for block in split_into_slices(len(visitors), max(_BLOCK_CELLS // max(len(items), 1), 1)):
        mask = rules.build_mask(visitors.take(block))
        for is_allowed in mask.is_allowed(np.arange(len(mask.rows))[:, None], items[None, :]):
            digests.append(str(item_digests.sum(where=is_allowed)) if is_allowed.any() else None)
    return digests


def _compute_digest(value: str | list[str | None]) -> str:
    return hashlib.blake2b(json.dumps(value).encode(), digest_size=_ID_BYTES).hexdigest()
