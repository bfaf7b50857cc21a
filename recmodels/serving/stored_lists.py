"""Published lists that are read back, to revise them or to answer queries with them.

A refilter edits lists instead of generating them again, so its model alone would not reproduce
them. A refiltered release therefore replays its published rows for as long as they answer a query.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self, override

import numpy as np
import polars as pl

from nightrec.recmodels.data import UNKNOWN, lookup_indices
from nightrec.recmodels.data.user_batch import IN_BASKET
from nightrec.recmodels.kernels import NO_ITEM, Compute, Pairs, RankedLists
from nightrec.recmodels.members import Request
from nightrec.recmodels.ranking.list_generation import FALLBACK_MEMBER
from nightrec.recmodels.rules.fill import FILLED, NO_FALLBACK, RANKED, RESERVED, FilledLists
from nightrec.recmodels.rules.reasons import DESCRIBED_LIKE
from nightrec.recmodels.serving.list_builder import RESERVE_SOURCE, ListBuilder
from nightrec.schemas import columns

NO_ROW = -1  # Pads an array of row or column indices, as `NO_ITEM` pads a list.


class RetainedLists(NamedTuple):
    """Stored lists without the rows that break a rule. The remaining rows are renumbered.

    Attributes:
        lists: Arrays of shape (users, length).
        row_indices: Shape (users, length). Each item's row in `StoredLists.rows`, or `NO_ROW`.
        has_valid_reason: Shape (users, length). False if the row's stored reason is outdated.
        is_intact: Shape (users,). Whether the user has a stored list that needs no change.
    """

    lists: FilledLists
    row_indices: np.ndarray
    has_valid_reason: np.ndarray
    is_intact: np.ndarray


@dataclass(frozen=True, eq=False)
class StoredLists:
    """The published rows of a list or shelf that is keyed by user.

    Attributes:
        rows: The published columns, sorted by user and rank.
        item_ids: The ids of the catalogue.
    """

    rows: pl.DataFrame
    item_ids: pl.Series

    def filter_lists(
        self,
        request: Request,
        citable: np.ndarray | None = None,
        has_new_description: np.ndarray | None = None,
    ) -> RetainedLists:
        """Apply the eligibility rules and the category cap of `request` to its users' lists.

        Args:
            request: The users and the rules. Rows beyond the rules' `length` are ignored.
            citable: Booleans of shape (items,): whether a stored reason may cite the item. The
                default is `request.rules.citable`.
            has_new_description: Booleans of shape (items,): whether a stored `DESCRIBED_LIKE`
                reason that lists or cites the item is invalid. By default, none is.
        """
        stored_indices = self._find_row_indices(request.users.ids, request.rules.length)
        row_indices = gather_columns(
            stored_indices, find_eligible_columns(request, self._items[stored_indices])
        )
        is_citable = np.append(request.rules.citable if citable is None else citable, True)
        cited_items = self._cited_items[row_indices]
        has_valid_reason = is_citable[cited_items].all(axis=2)
        if has_new_description is not None and has_new_description.any():
            is_changed = np.append(has_new_description, False)
            is_affected = is_changed[self._items[row_indices]] | is_changed[cited_items].any(axis=2)
            has_valid_reason &= ~(is_affected & self._compares_descriptions[row_indices])
        is_intact = ((row_indices == stored_indices) & has_valid_reason).all(axis=1)
        is_intact &= stored_indices[:, 0] != NO_ROW
        lists = FilledLists(
            self._items[row_indices], self._scores[row_indices], self._origins[row_indices]
        )
        return RetainedLists(lists, row_indices, has_valid_reason, is_intact)

    def build_rows(self, row_indices: np.ndarray, titles: pl.Series) -> pl.DataFrame:
        """Return the rows at `row_indices`, in the columns of `ListBuilder.build_block`.

        Args:
            row_indices: Shape (users, length). A row's column becomes its rank, and `NO_ROW` is
                skipped.
            titles: The titles of the catalogue.
        """
        user_rows, rank_indices = np.nonzero(row_indices != NO_ROW)
        indices = row_indices[user_rows, rank_indices]
        return self.rows[indices].with_columns(
            pl.Series(columns.RANK, rank_indices.astype(np.int32) + 1),
            titles.gather(self._items[indices]).alias(columns.TITLE),
        )

    def _find_row_indices(self, user_ids: pl.Series, length: int) -> np.ndarray:
        """Return the first `length` rows of each of `user_ids`, padded with `NO_ROW`."""
        stored_ids, bounds = self._list_bounds
        list_indices = lookup_indices(stored_ids, user_ids)
        row_indices = bounds[list_indices, None] + np.arange(length)
        is_stored = (row_indices < bounds[list_indices + 1, None]) & (
            list_indices[:, None] != UNKNOWN
        )
        return np.where(is_stored, row_indices, NO_ROW)

    @cached_property
    def _list_bounds(self) -> tuple[pl.Series, np.ndarray]:
        """The sorted user ids, and the offsets at which their lists start and the last ends."""
        starts = np.flatnonzero(self.rows[columns.RANK].to_numpy() == 1)
        return self.rows[columns.USER].gather(starts), np.append(starts, self.rows.height)

    # Each of the following arrays has an element for each row, and a last one for `NO_ROW`.

    @cached_property
    def _items(self) -> np.ndarray:
        return np.append(self._encode_items(self.rows[columns.ITEM]), np.int32(NO_ITEM))

    @cached_property
    def _scores(self) -> np.ndarray:
        return np.append(self.rows[columns.SCORE].to_numpy(), np.float32(0))

    @cached_property
    def _origins(self) -> np.ndarray:
        sources = self.rows[columns.SOURCE]
        origins = np.full(len(sources) + 1, RANKED, np.int8)
        origins[(sources == FALLBACK_MEMBER).arg_true()] = FILLED
        origins[(sources == RESERVE_SOURCE).arg_true()] = RESERVED
        return origins

    @cached_property
    def _cited_items(self) -> np.ndarray:
        because = self.rows[columns.BECAUSE]
        counts = np.append(because.list.len().fill_null(0).to_numpy(), 0)
        is_occupied = np.arange(counts.max()) < counts[:, None]
        cited_items = np.full(is_occupied.shape, NO_ITEM, np.int32)
        cited_items[is_occupied] = self._encode_items(because.explode().drop_nulls())
        return cited_items

    @cached_property
    def _compares_descriptions(self) -> np.ndarray:
        has_claim = self.rows[columns.REASON].str.contains(DESCRIBED_LIKE, literal=True)
        return np.append(has_claim.fill_null(False).to_numpy(), False)

    def _encode_items(self, ids: pl.Series) -> np.ndarray:
        """Return the catalogue indices of `ids`. Hashing is faster here than `lookup_indices`."""
        return ids.cast(pl.Enum(self.item_ids)).to_physical().to_numpy().astype(np.int32)


class ReusedLists(NamedTuple):
    """The lists of a block of users that need not be generated.

    Attributes:
        is_reused: Shape (users,).
        lists: Arrays of shape (users, length), whose rows are undefined unless `is_reused`.
        table: The rows of the reused lists.
    """

    is_reused: np.ndarray
    lists: FilledLists
    table: pl.DataFrame


@dataclass(frozen=True, eq=False)
class ReplayListBuilder(ListBuilder):
    """Returns a user's stored list if it obeys the query's rules, and otherwise generates one.

    Attributes:
        stored: The published lists.
        published_length: The `length` under which they were published.
    """

    stored: StoredLists
    published_length: int

    @classmethod
    def from_builder(cls, builder: ListBuilder, stored: StoredLists, **fields: Any) -> Self:
        """Wrap the `builder` of a published list. `fields` are those that a subclass adds."""
        return cls(**vars(builder), stored=stored, published_length=builder.rules.length, **fields)

    @override
    def build_block(self, request: Request) -> tuple[FilledLists, pl.DataFrame]:
        request = replace(request, rules=self.rules)
        users = request.users
        has_own_values = users.rule_attributes is not None or (users.flags & IN_BASKET).any()
        if has_own_values or self.rules.length > self.published_length:
            return super().build_block(request)

        is_reused, lists, table = self.reuse_lists(request)
        other_users = np.flatnonzero(~is_reused)
        if not len(other_users):
            return lists, table
        blocks = super().map_blocks(super().build_block, request.take(other_users), Compute(1))
        generated_lists, generated_tables = zip(*blocks, strict=True)
        for array, *generated_arrays in zip(lists, *generated_lists, strict=True):
            array[other_users] = np.concat(generated_arrays)
        is_generated = ~is_reused[Pairs.from_lists(lists.items).rows]
        return lists, interleave_rows(table, pl.concat(generated_tables), is_generated)

    def reuse_lists(self, request: Request) -> ReusedLists:
        """Return the stored lists of `request` that need no change."""
        retained = self.stored.filter_lists(request)
        titles = request.fold.catalogue.titles
        table = self.stored.build_rows(retained.row_indices[retained.is_intact], titles)
        return ReusedLists(retained.is_intact, retained.lists, table)


def find_eligible_columns(request: Request, items: np.ndarray) -> np.ndarray:
    """Select the first distinct `items` of each user that the rules and the category cap allow.

    Args:
        request: The users and the rules, whose reranking is not applied.
        items: Shape (users, depth), padded with `NO_ITEM`.

    Returns:
        Column indices of `items`, of shape (users, `rules.length`), padded with `NO_ROW`.
    """
    # The scores carry each item's column through the filter.
    column_indices = np.tile(np.arange(items.shape[1], dtype=np.float32), (len(items), 1))
    candidates = FilledLists.from_ranked(RankedLists(items, column_indices))
    lists = request.rules.filter_and_fill(request.users, candidates, NO_FALLBACK)
    return np.where(lists.items == NO_ITEM, NO_ROW, lists.scores.astype(np.intp))


def gather_columns(
    values: np.ndarray, column_indices: np.ndarray, padding: int = NO_ROW
) -> np.ndarray:
    """Return each row's `values` at its `column_indices`, with `padding` for `NO_ROW`."""
    selected = np.take_along_axis(values, column_indices, axis=1)
    selected[column_indices == NO_ROW] = padding
    return selected


def interleave_rows(
    first: pl.DataFrame, second: pl.DataFrame, is_second: np.ndarray
) -> pl.DataFrame:
    """Merge two tables, each in its own order, into rows that follow the pattern `is_second`."""
    if second.is_empty():
        return first
    row_indices = np.where(is_second, first.height + is_second.cumsum(), (~is_second).cumsum()) - 1
    return pl.concat([first, second])[row_indices]
