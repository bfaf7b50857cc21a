"""Building the output tables of the main list, the shelves and the similar items."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self, override

import numpy as np
import polars as pl
import pyarrow as pa

from nightrec.recmodels.data import UserBatch
from nightrec.recmodels.kernels import NO_ITEM, Compute, Pairs, gather_list_values
from nightrec.recmodels.members import Request
from nightrec.recmodels.ranking.list_generation import FALLBACK_MEMBER, ListGenerator
from nightrec.recmodels.ranking.similar_items import SimilarItemsGenerator
from nightrec.recmodels.rules.eligibility import Rules
from nightrec.recmodels.rules.fill import RESERVED, FilledLists
from nightrec.schemas import columns

# Values of the `source` column for rows that no model ranked.
RESERVE_SOURCE = "reserve"  # The row fills a rank of `lists.reserve`.
ACTIVITY_SOURCE = "activity"  # The row pads an audience with one of the most active users.


@dataclass(frozen=True, eq=False)
class ListBuilder:
    """Generates one kind of list of a release, as a table with ranks, sources and reasons.

    A query is a `UserBatch` with one row for each list. For a shelf, a row can also represent an
    item, a basket or a group.

    Attributes:
        generator: Ranks the entries and generates their reasons.
        source: The `source` value of the rows that `generator` ranked.
        key: The name of the table's first column, which identifies a list.
        full_request: The request for all users of the fold, with the list's rules.
    """

    generator: ListGenerator
    source: str
    key: str
    full_request: Request

    @property
    def rules(self) -> Rules:
        """The list rules of `full_request`."""
        return self.full_request.rules

    @property
    def width(self) -> int:
        """The number of ids that can be listed: items, or users for an audience."""
        _, listed_ids = self.generator.get_listed_ids(self.full_request)
        return len(listed_ids)

    def with_rules(self, rules: Rules) -> Self:
        """Return a copy that applies `rules`."""
        return replace(self, full_request=replace(self.full_request, rules=rules))

    def build_request(self, queries: UserBatch) -> Request:
        """Return the request for `queries`, with this list's rules and members."""
        fold = replace(self.full_request.fold, users=queries)
        return Request(fold, self.rules, self.full_request.members)

    def map_blocks[Value](
        self, function: Callable[[Request], Value], request: Request, compute: Compute
    ) -> list[Value]:
        """Apply `function` to blocks of `request` that are small enough for `build_block`."""
        return request.map_blocks(lambda block, _: function(block), compute, self.width)

    def build_table(self, queries: UserBatch, compute: Compute | None = None) -> pl.DataFrame:
        """Return the table of `build_block` for any number of queries, computed in blocks."""
        request = self.build_request(queries)
        if len(queries) < 2:
            return self.build_block(request)[1]
        tables = self.map_blocks(
            lambda block: self.build_block(block)[1], request, compute or Compute()
        )
        return pl.concat(tables)

    def build_block(self, request: Request) -> tuple[FilledLists, pl.DataFrame]:
        """Generate the lists of one block of queries, under this builder's rules.

        Args:
            request: Queries whose dense (queries, `width`) score matrix fits in memory. Its rules
                are ignored, so that several builders can share one request and its cached scores.

        Returns:
            The lists as arrays, and as a table with the columns `key`, the listed id, `rank`,
            `score`, `source`, `because`, `reason` and `title`.
        """
        request = replace(request, rules=self.rules)
        lists = self.generator.generate_lists(request)
        return lists, self.build_rows(request, lists)

    def build_rows(self, request: Request, lists: FilledLists) -> pl.DataFrame:
        """Return the table of `build_block` for `lists`, whose `NO_ITEM` entries are skipped."""
        catalogue = request.fold.catalogue
        is_occupied = lists.items != NO_ITEM
        origins = lists.origins[is_occupied]
        pairs = Pairs.from_lists(lists.items)
        listed_column, listed_ids = self.generator.get_listed_ids(request)
        if listed_column == columns.ITEM:
            padding_source = FALLBACK_MEMBER
            title_indices = pairs.items
        else:  # An audience lists users, and takes the title of the item that it is for.
            padding_source = ACTIVITY_SOURCE
            title_indices = request.users.item[pairs.rows]
        sources_by_origin = pl.Series([padding_source, self.source, RESERVE_SOURCE])
        cited_items, reason_texts = self.generator.explain_rows(request, pairs, origins)
        table = {
            self.key: request.users.ids.gather(pairs.rows),
            listed_column: listed_ids.gather(pairs.items),
            columns.RANK: _compute_ranks(is_occupied),
            columns.SCORE: lists.scores[is_occupied],
            columns.SOURCE: sources_by_origin.gather(origins),
            columns.BECAUSE: _gather_id_lists(catalogue.ids, cited_items),
            columns.REASON: pl.Series(reason_texts.tolist(), dtype=pl.String),
            columns.TITLE: catalogue.titles.gather(title_indices),
        }
        return pl.DataFrame(table)

    def count_violations(self, request: Request, lists: FilledLists) -> Counter[str]:
        """Count the rule violations in `lists`, and the empty lists that have eligible items.

        Returns:
            A count for each type of violation. The keys are stored in the gate's validity check.
        """
        request = replace(request, rules=self.rules)
        excluded, mask = self.generator.get_exclusions(request)
        is_allowed = mask.is_allowed(*Pairs.from_lists(lists.items))
        empty_list_count = 0
        if len(self.generator.get_fallback_ranking(request).items) > 0:
            is_empty = lists.items[:, 0] == NO_ITEM
            empty_list_count = int(np.count_nonzero(is_empty & (mask.count_allowed(excluded) > 0)))
        return Counter(
            {
                "barred items": int(np.count_nonzero(~is_allowed)),
                "seen items": int(np.count_nonzero(gather_list_values(excluded, lists.items))),
                "users without a list": empty_list_count,
            }
        )


class SimilarItemsBuilder(ListBuilder):
    """Generates the similar items of single-item queries."""

    @classmethod
    def from_request(cls, full_request: Request) -> Self:
        """Create the builder for the fold, the rules and the members of `full_request`."""
        return cls(SimilarItemsGenerator(), "", columns.ITEM, full_request)

    @override
    def build_block(self, request: Request) -> tuple[FilledLists, pl.DataFrame]:
        """Generate the lists of one block of queries, under this builder's rules.

        Returns:
            The lists as arrays, and as a table with the columns `item_id`, `similar_item_id`,
            `rank`, `score`, `source` and `title`. The `source` of a ranked row is the member that
            proposed it, or `category`.
        """
        request = replace(request, rules=self.rules)
        catalogue = request.fold.catalogue
        generator = self.generator
        assert isinstance(generator, SimilarItemsGenerator)
        lists = generator.generate_lists(request)
        is_occupied = lists.items != NO_ITEM
        pairs = Pairs.from_lists(lists.items)
        is_reserved = pl.Series(lists.origins[is_occupied] == RESERVED)
        sources = generator.find_sources(request, pairs).set(is_reserved, RESERVE_SOURCE)
        table = {
            columns.ITEM: request.users.ids.gather(pairs.rows),
            columns.SIMILAR_ITEM: catalogue.ids.gather(pairs.items),
            columns.RANK: _compute_ranks(is_occupied),
            columns.SCORE: lists.scores[is_occupied],
            columns.SOURCE: sources,
            columns.TITLE: catalogue.titles.gather(pairs.items),
        }
        return lists, pl.DataFrame(table)


def _compute_ranks(is_occupied: np.ndarray) -> np.ndarray:
    """Return the 1-based column number of each true cell, in row-major order."""
    return np.nonzero(is_occupied)[1].astype(np.int32) + 1


def _gather_id_lists(ids: pl.Series, indices: np.ndarray) -> pl.Series:
    """Map each row of `indices`, which is padded with `NO_ITEM`, to a list of `ids`."""
    is_occupied = indices != NO_ITEM
    offsets = np.append(0, np.count_nonzero(is_occupied, axis=1).cumsum())
    values = ids.gather(indices[is_occupied]).to_arrow()
    return pl.Series(pa.LargeListArray.from_arrays(offsets, values))
