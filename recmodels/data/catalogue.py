"""A fold's items, with their titles, categories, availability and attributes."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl
from scipy import sparse

from nightrec.recmodels.data.vocabulary import UNKNOWN, build_vocabulary, lookup_indices
from nightrec.recmodels.kernels import to_canonical_csr
from nightrec.schemas import columns

_MAX_TITLE_WORDS = 30  # Later words of a title are ignored.
_NORM_EPSILON = 1e-9  # Prevents a division by zero for an item with no terms.


@dataclass(frozen=True, eq=False)
class AttributeTables:
    """The item and user tables as they were known at a cutoff, each sorted by its id column.

    Attributes:
        items: Has `item_id`, and optionally `title`, `category`, `available`, `listed` (true if the
            item can be recommended before its first event) and `attribute_` columns.
        users: Has `user_id`, and optionally `attribute_` columns.
    """

    items: pl.DataFrame | None = None
    users: pl.DataFrame | None = None


@dataclass(frozen=True, eq=False)
class Catalogue:
    """The items of a fold. An item index is an index into `ids`.

    Attributes:
        ids: The item ids, as sorted text of shape (items,).
        available: Booleans of shape (items,). All true if the item table has no such column.
        titles: Text of shape (items,), null for an item with no title.
        categories: A float32 CSR matrix of shape (items, categories), with a 1 for each of an
            item's categories. An item may have zero or more categories. If the item table has no
            category column, the values of its text attributes serve as categories.
        attributes: A series of shape (items,) for each attribute name: Float32 in the unit of the
            item table, text, or lists of tags. A missing value is null.
        has_availability: Whether `available` comes from a column of the item table.
    """

    ids: pl.Series
    available: np.ndarray
    titles: pl.Series
    categories: sparse.csr_array
    attributes: dict[str, pl.Series]
    has_availability: bool = False

    @classmethod
    def from_table(cls, event_item_ids: pl.Series, table: pl.DataFrame | None) -> Self:
        """Build the catalogue of the items that have events or that the table marks as `listed`.

        Args:
            event_item_ids: The sorted ids of the items with an event before the cutoff.
            table: The item table, as `AttributeTables.items` describes it.
        """
        if table is None:
            table = event_item_ids.to_frame(columns.ITEM)
        listed_rows = table.filter(table.get_column(columns.LISTED, default=False))
        ids = build_vocabulary(event_item_ids, listed_rows[columns.ITEM])
        rows = align_to_ids(table, columns.ITEM, ids)
        attributes = extract_attributes(rows)
        available = rows.get_column(columns.AVAILABLE, default=ids.is_not_null())
        category_columns = list(attributes.values())
        if columns.CATEGORY in rows:
            category_columns = [rows[columns.CATEGORY]]
        return cls(
            ids=ids,
            available=available.fill_null(False).to_numpy(writable=True),
            titles=rows.get_column(columns.TITLE, default=ids.clear(len(ids))),
            categories=build_membership_matrix(category_columns, len(ids)),
            attributes=attributes,
            has_availability=columns.AVAILABLE in rows,
        )

    def find_known_indices(self, ids: Iterable[object]) -> np.ndarray:
        """Return the item indices of `ids`, omitting ids that are not in the catalogue."""
        indices = lookup_indices(self.ids, [ids] if isinstance(ids, str) else ids)
        return indices[indices != UNKNOWN]

    @cached_property
    def labels(self) -> np.ndarray:
        """Strings of shape (items,): each item's title, or its id if it has no title."""
        return self.titles.fill_null(self.ids).to_numpy()

    @cached_property
    def words(self) -> sparse.csr_array:
        """TF-IDF weights of shape (items, words), for words that occur in at least two titles.

        Each non-empty row has an L2 norm of 1.
        """
        return apply_tf_idf(build_membership_matrix([self.split_titles()], len(self.ids)))

    def split_titles(self) -> pl.Series:
        """Return a list of lower-case words for each item: the first 30 words of its title."""
        return self.titles.str.to_lowercase().str.extract_all(r"\w+").list.head(_MAX_TITLE_WORDS)


def apply_tf_idf(terms: sparse.csr_array) -> sparse.csr_array:
    """Weight `terms` by inverse document frequency, and scale the rows to an L2 norm of 1.

    Args:
        terms: A binary matrix of shape (items, terms).

    Returns:
        A matrix with the same rows, and a column for each term that at least two items have.
    """
    item_counts = terms.sum(axis=0)
    is_shared = item_counts > 1
    idf = np.log(terms.shape[0] / item_counts[is_shared])
    terms = to_canonical_csr(terms[:, is_shared] * idf)
    inverse_norms = 1 / np.sqrt(terms.power(2).sum(axis=1) + _NORM_EPSILON)
    return to_canonical_csr(terms * inverse_norms[:, None])


def align_to_ids(table: pl.DataFrame, id_column: str, ids: pl.Series) -> pl.DataFrame:
    """Return the row of `table` for each of `ids`, with nulls for an id that has no row.

    `table` must be sorted by `id_column`.
    """
    row_indices = pl.Series(lookup_indices(table[id_column], ids)).replace(UNKNOWN, None)
    return table.select(pl.all().gather(row_indices))


def extract_attributes(rows: pl.DataFrame) -> dict[str, pl.Series]:
    """Return the `attribute_` columns of `rows`, keyed by their names without that prefix."""
    return {
        column.name.removeprefix(columns.ATTRIBUTE_PREFIX): column
        for column in rows
        if column.name.startswith(columns.ATTRIBUTE_PREFIX)
    }


def build_membership_matrix(fields: Iterable[pl.Series], item_count: int) -> sparse.csr_array:
    """Encode the text and list columns in `fields` as a multi-hot matrix (items, values).

    Each field has a separate block of columns, sorted by value. Numeric fields are
    skipped.
    """
    blocks = [sparse.csr_array((item_count, 0), dtype=np.float32)]
    for field in fields:
        if field.dtype.is_numeric():
            continue
        pairs = field.alias("value").to_frame().with_row_index("item")
        if field.dtype.is_nested():
            pairs = pairs.explode("value")
        pairs = pairs.drop_nulls()
        vocabulary = build_vocabulary(pairs["value"])
        item_indices = pairs["item"].to_numpy().astype(np.int32)
        value_indices = lookup_indices(vocabulary, pairs["value"])
        shape = (item_count, len(vocabulary))
        blocks.append(
            sparse.csr_array((np.ones(pairs.height), (item_indices, value_indices)), shape)
        )
    return to_canonical_csr(sparse.hstack(blocks, format="csr") > 0)
