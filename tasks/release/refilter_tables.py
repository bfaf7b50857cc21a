"""Writing the published tables of a refiltered release, one shard at a time."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import polars as pl

from nightrec.recmodels.kernels import Compute, split_into_slices
from nightrec.recmodels.serving.list_revision import EditingListBuilder, RuleChanges
from nightrec.recmodels.serving.model_writer import write_parquet_batches
from nightrec.recmodels.serving.published_users import build_user_rows
from nightrec.recmodels.serving.refilter import Refilter
from nightrec.recmodels.serving.release import MAIN_LIST, get_list_path, get_user_keyed_lists
from nightrec.recmodels.serving.shards import Shard, build_shelf_shard, build_user_shard
from nightrec.recmodels.serving.stored_lists import StoredLists
from nightrec.recmodels.serving.table_changes import (
    PublishedTable,
    count_changes,
    count_file_changes,
)
from nightrec.recmodels.serving.visitor_lists import write_visitor_lists
from nightrec.schemas import layout
from nightrec.schemas.refilter import TableChanges
from nightrec.tasks.dataset.capacity import SHARD_ROWS, SHARD_USERS
from nightrec.tasks.release.validity import ListCounts

_SHARD_COMPUTE = Compute(1)  # The threads work on different shards.

type _ShardBuilder = Callable[[pl.Series, pl.DataFrame], Shard]


class RefilterTableWriter:
    """Writes the tables of `refilter.release`, and compares them with the published tables.

    Args:
        refilter: The release before and after the refilter.
        source_directory: The files of `refilter.previous`.
        output_directory: The root of the new release.
        compute: The thread budget.

    Attributes:
        counts: The inputs of the validity checks, complete after `write_tables`.
        changes: The differences by path, for each table that has any.
        notes: The manifest's notes on the visitors' lists.
    """

    def __init__(
        self, refilter: Refilter, source_directory: Path, output_directory: Path, compute: Compute
    ) -> None:
        self.counts = ListCounts()
        self.changes: dict[str, TableChanges] = {}
        self.notes: list[str] = []
        self._refilter = refilter
        self._release = refilter.release
        self._source_directory = source_directory
        self._output_directory = output_directory
        self._compute = compute

    def write_tables(self) -> None:
        """Edit the users' lists, and generate the other lists again, which needs no ranker."""
        release = self._release
        for name in (MAIN_LIST, *release.shelves):
            if name in get_user_keyed_lists(release.policy.setup):
                rule_changes = self._refilter.find_rule_changes(name)
                build_shard = partial(self._build_user_shard, name, rule_changes)
                self._write_list(name, self._refilter.user_ids, SHARD_USERS, build_shard)
            else:
                builder = release.get_shelf_builder(name)
                keys = release.shelves[name].get_keys(builder.full_request)
                shard_size = math.ceil(SHARD_ROWS / builder.rules.length)
                self._write_list(name, keys, shard_size, partial(self._build_shelf_shard, name))

        visitor_lists = write_visitor_lists(release, self._output_directory, self._compute)
        self.counts.add_visitor_lists(visitor_lists)
        self.notes = visitor_lists.notes
        unlisted_users = self.counts.users_without_list.to_frame()
        unlisted_users.write_parquet(self._output_directory / layout.USERS_WITHOUT_LIST)
        for path in [*visitor_lists.files, layout.USERS_WITHOUT_LIST]:
            versions = (self._source_directory / path, self._output_directory / path)
            self._add_changes(path, count_file_changes(*versions))

    def _write_list(
        self, name: str, keys: pl.Series, shard_size: int, build_shard: _ShardBuilder
    ) -> None:
        """Write the list `name`. `build_shard` takes `shard_size` of `keys`, and their old rows."""
        path = get_list_path(name)
        published = PublishedTable(self._source_directory / path)
        self._add_changes(path, published.count_removed_lists(keys))

        def revise_shard(key_range: slice) -> tuple[Shard, pl.DataFrame, TableChanges]:
            published_rows = published.read_lists(keys[key_range])
            shard = build_shard(keys[key_range], published_rows)
            rows = shard.tables[name].rows
            return shard, rows, count_changes(published_rows, rows)

        def generate_batches() -> Iterator[pl.DataFrame]:
            key_ranges = split_into_slices(len(keys), shard_size) or [slice(0)]
            results = self._compute.map_lazily(revise_shard, key_ranges, self._compute.threads)
            for shard, rows, changes in results:
                self.counts.add_shard(shard)
                self._add_changes(path, changes)
                yield rows

        (self._output_directory / path).parent.mkdir(exist_ok=True)
        write_parquet_batches(
            generate_batches(), self._output_directory / path, use_dictionary=False
        )

    def _build_user_shard(
        self,
        name: str,
        rule_changes: RuleChanges | None,
        user_ids: pl.Series,
        published_rows: pl.DataFrame,
    ) -> Shard:
        release = self._release
        builder = release.get_list_builder(name)
        if rule_changes:
            stored = StoredLists(published_rows, release.fold.catalogue.ids)
            builder = EditingListBuilder.from_builder(builder, stored, changes=rule_changes)
        users = build_user_rows(release.fold, user_ids)
        return build_user_shard(release, users, {name: builder}, _SHARD_COMPUTE)

    def _build_shelf_shard(self, name: str, keys: pl.Series, _: pl.DataFrame) -> Shard:
        return build_shelf_shard(self._release, name, keys, _SHARD_COMPUTE)

    def _add_changes(self, path: str, changes: TableChanges) -> None:
        if changes.changed_lists:
            self.changes[path] = self.changes.get(path, TableChanges()) + changes
