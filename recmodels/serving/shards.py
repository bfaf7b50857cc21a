"""Generation and validation of a release's tables in shards, partitioned by key range."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from typing import NamedTuple, Self

import numpy as np
import polars as pl
from pandera.errors import SchemaError

from nightrec.recmodels.data import UNKNOWN, Fold, UserBatch
from nightrec.recmodels.data.catalogue import align_to_ids
from nightrec.recmodels.data.log_statistics import LogStatistics
from nightrec.recmodels.evaluation.selection import ModelSelection
from nightrec.recmodels.kernels import Compute
from nightrec.recmodels.kernels.top_k import split_user_blocks
from nightrec.recmodels.members import Request
from nightrec.recmodels.rules.policy import Policy
from nightrec.recmodels.serving.list_builder import ListBuilder
from nightrec.recmodels.serving.published_users import PublishedUsers, build_user_rows
from nightrec.recmodels.serving.release import MAIN_LIST, Release
from nightrec.recmodels.serving.segmentation import get_user_columns
from nightrec.recmodels.training import Fits
from nightrec.recmodels.training.shelf_fits import ShelfFit
from nightrec.schemas import columns
from nightrec.schemas.config import USER_ID
from nightrec.schemas.tables import build_list_schema

_REPRESENTATIVE = "representative"
_MASK_BLOCK_CELLS = 1 << 27  # The user-item pairs of one mask, which takes a bit for each.
_ROW_BYTES = 200  # The estimated size of a row in memory, which is many times its compressed size.


@dataclass(frozen=True, eq=False)
class SharedLists:
    """The lists of users without events, stored once for all users with equal rule attributes.

    Attributes:
        rows: The rows of one representative user for each combination of attribute values.
        users: The sorted column `user_id` of the users who have a list, and `_REPRESENTATIVE`.
    """

    rows: pl.DataFrame
    users: pl.DataFrame

    @classmethod
    def from_rows(cls, rows: pl.DataFrame, users: pl.DataFrame) -> Self:
        """Create the lists, omitting those of `users` whose representative has no row."""
        has_list = pl.col(_REPRESENTATIVE).is_in(rows[columns.USER].unique().implode())
        return cls(rows, users.filter(has_list))

    def expand_rows(self) -> pl.DataFrame:
        """Return the rows of every user, sorted by user and rank."""
        rows = self.rows.rename({columns.USER: _REPRESENTATIVE})
        rows = self.users.join(rows, _REPRESENTATIVE, maintain_order="left_right")
        return rows.drop(_REPRESENTATIVE)


@dataclass(frozen=True, eq=False)
class ShardTable:
    """The rows of one list or shelf in one shard.

    Attributes:
        individual_rows: The rows of all keys but the users without events.
        violations: The number of violations of each type. Empty if the rows are valid.
        shared_lists: The lists of the users without events, if the shard has such users.
    """

    individual_rows: pl.DataFrame
    violations: dict[str, int]
    shared_lists: SharedLists | None = None

    @property
    def rows(self) -> pl.DataFrame:
        """All rows as they are published, sorted by key and rank."""
        if not self.shared_lists:
            return self.individual_rows
        return self.individual_rows.merge_sorted(self.shared_lists.expand_rows(), columns.USER)

    @property
    def listed_keys(self) -> pl.Series:
        """The keys that have a list, in no particular order."""
        keys = self.individual_rows.to_series().unique()
        return pl.concat([keys, self.shared_lists.users.to_series()]) if self.shared_lists else keys

    @property
    def nbytes(self) -> int:
        """The estimated size in memory."""
        row_count = self.individual_rows.height
        if self.shared_lists:
            row_count += self.shared_lists.rows.height + self.shared_lists.users.height
        return _ROW_BYTES * row_count


@dataclass(frozen=True, eq=False)
class Shard:
    """The tables for one key range, for all lists that have the same keys.

    Attributes:
        tables: The tables, by shelf name or `MAIN_LIST`.
        users_without_list: The sorted ids of the users who have no row in the main list.
        exhausted_user_count: How many of those users have seen every item that the rules allow
            them. The rules allow the others no item.
    """

    tables: dict[str, ShardTable]
    users_without_list: pl.Series = field(default_factory=lambda: pl.Series(dtype=pl.String))
    exhausted_user_count: int = 0

    @property
    def nbytes(self) -> int:
        """The estimated size in memory."""
        return sum(table.nbytes for table in self.tables.values())


class _Block(NamedTuple):
    rows: pl.DataFrame
    violations: Counter[str]


def build_shard(
    fold: Fold,
    statistics: LogStatistics,
    fits: Fits,
    selection: ModelSelection,
    policy: Policy,
    as_of: date,
    shelves: Mapping[str, ShelfFit],
    published_users: PublishedUsers,
    names: list[str],
    partition: list[int],
    compute: Compute,
) -> Shard:
    """Generate and validate one shard of the lists in `names`.

    Args:
        fold: The final fold.
        statistics: The statistics of `fold`, which reasons are verified against.
        fits: The members, fitted on `fold`.
        selection: Specifies the model that ranks the main list.
        policy: The config, and the attributes that its rules read.
        as_of: The release's date.
        shelves: The fitted shelves, which include those in `names`.
        published_users: The keys of the user-keyed lists.
        names: `MAIN_LIST` with the shelves that are keyed by user, or one other shelf.
        partition: The index of this shard, and the number of shards.
        compute: The thread budget.
    """
    release = Release.from_fits(selection.model, fits, fold, statistics, policy, as_of, shelves)
    if MAIN_LIST in names:
        user_ids = published_users.get_shard_ids(*partition)
        builders = {name: release.get_list_builder(name) for name in names}
        return build_user_shard(release, build_user_rows(fold, user_ids), builders, compute)
    (name,) = names
    keys = release.shelves[name].get_keys(release.get_shelf_builder(name).full_request)
    return build_shelf_shard(release, name, keys[_get_shard_slice(len(keys), *partition)], compute)


def build_shelf_shard(release: Release, name: str, keys: pl.Series, compute: Compute) -> Shard:
    """Generate and validate the lists of the shelf `name` for `keys`, which are items or groups."""
    queries = release.shelves[name].build_query_rows(release.fold, keys)
    return Shard(_build_tables({name: release.get_shelf_builder(name)}, queries, compute))


def build_user_shard(
    release: Release, users: UserBatch, builders: dict[str, ListBuilder], compute: Compute
) -> Shard:
    """Generate and validate the user-keyed lists of `builders` for the sorted `users`."""
    has_events = users.rows != UNKNOWN
    known_users = users if has_events.all() else users.take(np.flatnonzero(has_events))
    tables = _build_tables(builders, known_users, compute)
    if not has_events.all():
        assignments = _assign_representatives(release.policy, users.ids.filter(~has_events))
        representatives = users.create_unknown_users(assignments[_REPRESENTATIVE].unique().sort())
        for name, shared in _build_tables(builders, representatives, compute).items():
            violations = Counter(tables[name].violations) + Counter(shared.violations)
            shared_lists = SharedLists.from_rows(shared.individual_rows, assignments)
            tables[name] = ShardTable(tables[name].individual_rows, dict(violations), shared_lists)
    if MAIN_LIST not in tables:
        return Shard(tables)
    has_list = users.ids.is_in(tables[MAIN_LIST].listed_keys.implode()).to_numpy()
    exhausted_count = _count_eligible_users(
        release, users.take(np.flatnonzero(has_events & ~has_list))
    )
    return Shard(tables, users.ids.filter(~has_list), exhausted_count)


def count_schema_violations(rows: pl.DataFrame) -> Counter[str]:
    """Validate a table of lists, whose id columns precede `rank`, against the list schema."""
    id_columns = rows.columns[: rows.get_column_index(columns.RANK)]
    try:
        build_list_schema(*id_columns).validate(rows)
    except SchemaError:
        return Counter({"malformed tables": 1})
    return Counter()


def _assign_representatives(policy: Policy, user_ids: pl.Series) -> pl.DataFrame:
    """Pair each of `user_ids`, who have no events, with the first user who gets the same lists."""
    users = align_to_ids(policy.users, columns.USER, user_ids)
    user_id = pl.col(columns.USER)
    if any(USER_ID in get_user_columns(rules) for rules in policy.setup.all_lists.values()):
        representative = user_id
    elif attribute_names := users.columns[1:]:
        representative = user_id.first().over(attribute_names)
    else:
        representative = user_id.first()
    return users.select(user_id, representative.alias(_REPRESENTATIVE))


def _count_eligible_users(release: Release, users: UserBatch) -> int:
    """Count those of `users` whom the main list's rules allow an item, seen or not."""
    user_count = 0
    for block in split_user_blocks(len(users), users.n_items, _MASK_BLOCK_CELLS):
        bitsets = release.rules.build_mask(users.take(block)).to_bitsets()
        user_count += int(np.count_nonzero(bitsets.any(axis=1)))
    return user_count


def _get_shard_slice(key_count: int, shard_index: int, shard_count: int) -> slice:
    start = key_count * shard_index // shard_count
    stop = key_count * (shard_index + 1) // shard_count
    return slice(start, stop)


def _build_tables(
    builders: dict[str, ListBuilder], queries: UserBatch, compute: Compute
) -> dict[str, ShardTable]:
    """Build a table for `queries` with each of `builders`, reusing each block's score cache."""

    def build_blocks(request: Request) -> dict[str, _Block]:
        blocks = {}
        for name, builder in builders.items():
            lists, table = builder.build_block(request)
            violations = builder.count_violations(request, lists)
            blocks[name] = _Block(table.drop(columns.TITLE), violations)
        return blocks

    first_builder = next(iter(builders.values()))
    request = first_builder.build_request(queries)
    results = first_builder.map_blocks(build_blocks, request, compute)
    if not results:  # A shard with no keys still needs tables with the right schema.
        results = [build_blocks(request)]
    return {name: _merge_blocks([blocks[name] for blocks in results]) for name in builders}


def _merge_blocks(blocks: Sequence[_Block]) -> ShardTable:
    rows = pl.concat(block.rows for block in blocks)
    violations = sum((block.violations for block in blocks), count_schema_violations(rows))
    return ShardTable(rows, dict(violations))
