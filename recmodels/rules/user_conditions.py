"""Evaluation of a condition for query rows whose attributes may be missing."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import polars as pl

from nightrec.recmodels.data import UserBatch
from nightrec.recmodels.kernels import EligibilityMask, split_into_slices
from nightrec.recmodels.kernels.bitsets import create_empty_bitsets, intersect_by_row, pack_bits
from nightrec.recmodels.rules.pair_conditions import (
    BitsetFunction,
    RowGroups,
    compile_conjunction,
    expand_groups,
)
from nightrec.recmodels.rules.segments import QUERY_ROW, Partition, Segments
from nightrec.schemas.config import USER_ID
from nightrec.schemas.expressions import WITH_ITEM_PREFIX, TypedExpression

_SEGMENT_BLOCK_SIZE = 512  # The number of segments whose bitsets are in memory at once.
# The bitsets of a batch are cached if it has at most this many distinct rows.
_MAX_CACHED_BATCH_ROWS = 64
_MAX_CACHE_SIZE = 256  # Bitsets.


class _IndexedUsers(NamedTuple):
    """A batch of users, indexed to be the columns of a mask.

    Attributes:
        evaluate: Returns the users of each item, which is valid only for `complete_users`.
        complete_users: The bitset of the users with no missing attribute.
        incomplete_mask: A users x items mask whose rows are empty for `complete_users`.
    """

    evaluate: BitsetFunction
    complete_users: np.ndarray
    incomplete_mask: EligibilityMask


class UserCondition:
    """A conjunction that reads the query row, and that fails closed if an attribute is missing.

    Null counts as false. A row with a missing attribute, or a group, is allowed only the items that
    every segment it stands for may see, apart from the segments that may see no item. If
    the conjunction reads `with_item.` columns, such a segment may see items under another key, so
    it is disregarded only if one of its values is null.

    Args:
        conjuncts: The conditions that must all be true.
        item_values: The typed item columns that `conjuncts` read, with a row for each item.
        segments: Resolves the attributes of a query row.
    """

    def __init__(
        self, conjuncts: Sequence[TypedExpression], item_values: pl.DataFrame, segments: Segments
    ) -> None:
        self._conjuncts = conjuncts
        self._item_values = item_values
        self._segments = segments
        self._user_types = {
            name: column_type
            for conjunct in conjuncts
            for name, column_type in conjunct.types.items()
            if name not in item_values
        }
        self._reads_with_item = any(name.startswith(WITH_ITEM_PREFIX) for name in self._user_types)
        self._bitset_cache: dict[tuple, np.ndarray] = {}
        self._user_index_cache: WeakKeyDictionary[UserBatch, _IndexedUsers] = WeakKeyDictionary()

    def build_mask(self, users: UserBatch, partitions: Sequence[Partition]) -> EligibilityMask:
        """Return the users x items mask of `users`. A row in none of `partitions` is empty."""
        item_count = self._item_values.height
        blocks = []
        bitset_count = 0
        rows = np.full(len(users), -1, np.int32)
        for row_indices, given in partitions:
            bitsets, groups = self._evaluate_partition(given, users.row_type == "group")
            rows[row_indices] = bitset_count + groups
            blocks.append(bitsets)
            bitset_count += len(bitsets)
        if not blocks or rows.min(initial=0) < 0:
            rows[rows < 0] = bitset_count
            blocks.append(create_empty_bitsets((1,), item_count))
        bitsets = np.vstack(blocks) if len(blocks) > 1 else np.require(blocks[0], None, ["C", "W"])
        return EligibilityMask(bitsets, rows, np.ones(item_count, bool))

    def build_user_bitsets(self, items: np.ndarray, users: UserBatch) -> np.ndarray:
        """Return the bitset of the rows of `users` that may see each of `items`."""
        if users not in self._user_index_cache:
            self._user_index_cache[users] = self._index_users(users)
        evaluate, complete_users, incomplete_mask = self._user_index_cache[users]
        bitsets = evaluate(self._item_values[items])
        if len(incomplete_mask.bitsets) == 1 and not incomplete_mask.bitsets.any():
            return bitsets & complete_users
        distinct_rows = np.arange(len(incomplete_mask.bitsets), dtype=np.int32)
        distinct_mask = incomplete_mask._replace(rows=distinct_rows)
        table = distinct_mask.is_allowed(distinct_rows, items[:, None])
        return (bitsets & complete_users) | expand_groups(table, incomplete_mask.rows)

    @cached_property
    def _evaluate_users(self) -> BitsetFunction:
        return compile_conjunction(self._conjuncts, self._item_values)

    def _is_complete(self, given: pl.DataFrame) -> bool:
        return all(name in given or name in self._segments.defaults for name in self._user_types)

    def _parse_values(self, rows: pl.DataFrame) -> pl.DataFrame:
        values = {
            column.name: column
            for conjunct in self._conjuncts
            for column in conjunct.parse_columns(rows)
        }
        return pl.DataFrame({name: values[name] for name in self._user_types})

    def _index_users(self, users: UserBatch) -> _IndexedUsers:
        is_complete = np.ones(len(users), bool)
        incomplete_partitions = []
        for partition in self._segments.partition_rows(users):
            if not self._is_complete(partition.given):
                is_complete[partition.row_indices] = False
                incomplete_partitions.append(partition)
        values = self._parse_values(self._segments.get_values(users, list(self._user_types)))
        return _IndexedUsers(
            compile_conjunction(self._conjuncts, values),
            pack_bits(is_complete),
            self.build_mask(users, incomplete_partitions),
        )

    def _evaluate_partition(
        self, given: pl.DataFrame, is_group: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the bitsets of the distinct rows of `given`, and each row's index in those."""
        if not is_group and self._is_complete(given):
            given = self._segments.apply_defaults(given)
            given = pl.DataFrame([given[name] for name in self._user_types])
        elif USER_ID not in self._user_types:
            given = given.with_columns(pl.lit("").alias(USER_ID))  # So that more rows are equal.
        rows, groups = RowGroups.from_frame(given)
        if not 0 < rows.height <= _MAX_CACHED_BATCH_ROWS:
            return self._evaluate_rows(rows, is_group), groups
        keys = [(is_group, *row.items()) for row in rows.iter_rows(named=True)]
        cache = self._bitset_cache
        if len(cache) > _MAX_CACHE_SIZE:
            cache = self._bitset_cache = {}  # Replaced, since another thread may be reading it.
        if new_rows := [row for row, key in enumerate(keys) if key not in cache]:
            bitsets = self._evaluate_rows(rows[new_rows], is_group)
            cache.update(zip([keys[row] for row in new_rows], bitsets, strict=True))
        return np.stack([cache[key] for key in keys]), groups

    def _evaluate_rows(self, given: pl.DataFrame, is_group: bool) -> np.ndarray:
        """Return the bitset of the allowed items for each row of `given`."""
        if not is_group and self._is_complete(given):
            return self._evaluate_users(self._parse_values(given))
        expansion = self._segments.expand_rows(given, list(self._user_types), is_group)
        segments, segment_indices = RowGroups.from_frame(expansion.drop(QUERY_ROW))
        order = np.argsort(segment_indices)
        segment_indices = segment_indices[order]
        query_rows = expansion[QUERY_ROW].to_numpy()[order]
        values = self._parse_values(segments)
        result = np.tile(pack_bits(np.ones(self._item_values.height, bool)), (given.height, 1))
        has_segment = np.zeros(given.height, bool)
        is_always_counted = np.zeros(values.height, bool)
        if self._reads_with_item:
            has_user_values = pl.all_horizontal(pl.col(r"^user\..*$").is_not_null())
            is_always_counted = values.select(has_user_values).to_series().to_numpy()
        for block in split_into_slices(values.height, _SEGMENT_BLOCK_SIZE):
            bitsets = np.require(self._evaluate_users(values[block]), None, ["C", "W"])
            pairs = slice(*np.searchsorted(segment_indices, [block.start, block.stop]))
            indices = segment_indices[pairs] - np.int32(block.start)
            is_counted = (bitsets.any(axis=1) | is_always_counted[block])[indices]
            rows = query_rows[pairs][is_counted]
            intersect_by_row(result, rows, bitsets, indices[is_counted])
            has_segment[rows] = True
        result[~has_segment] = 0
        return result
