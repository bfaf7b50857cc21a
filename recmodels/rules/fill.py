"""List construction by rank, from the reserved slots, the model's ranking and the fallback."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from nightrec.recmodels.kernels import NO_ITEM, CsrArrays, EligibilityMask, RankedLists, kernel
from nightrec.recmodels.kernels.bitsets import has_bit, list_common_bits, pack_bits, toggle_bit

# The origins of a listed item. They also index the reason providers in `explain_rows`.
FILLED = 0  # From the fallback ranking.
RANKED = 1  # From the model's ranking.
RESERVED = 2  # From the ranking for a reserved slot.

NO_FALLBACK = RankedLists.from_shared_scores(np.empty(0, np.float32))
_NO_CATEGORIES = CsrArrays.from_matrix(sparse.csr_array((0, 0)))
# A row with fewer eligible items than the fallback's length divided by this sorts those items by
# their fallback rank. Otherwise the row would scan most of the fallback.
_FALLBACK_FILTER_RATIO = 128


class FilledLists(NamedTuple):
    """Lists with the origin of each item. All arrays have shape (rows, length).

    Attributes:
        items: Item indices, padded with `NO_ITEM`.
        scores: The scores, on the scale of each item's origin.
        origins: `FILLED`, `RANKED` or `RESERVED`.
    """

    items: np.ndarray
    scores: np.ndarray
    origins: np.ndarray

    @classmethod
    def from_ranked(cls, ranked: RankedLists | FilledLists, origin: int = RANKED) -> FilledLists:
        """Wrap `ranked`, with `origin` as the origin of every item."""
        return cls(ranked.items, ranked.scores, np.full(ranked.items.shape, origin, np.int8))


class CategoryCap(NamedTuple):
    """A limit on the number of items of one category in a list.

    Attributes:
        categories: A binary matrix of shape (items, categories).
        max_count: The limit.
    """

    categories: sparse.csr_array
    max_count: int


class _CategoryCounter(NamedTuple):
    """The kernel's state for a `CategoryCap`. A `max_count` of zero means no cap."""

    categories: CsrArrays
    counts: np.ndarray
    max_count: int


def fill_lists(
    candidates: FilledLists,
    fallback_ranking: RankedLists,
    length: int,
    excluded: sparse.csr_array,
    mask: EligibilityMask,
    cap: CategoryCap | None = None,
    reserves: Sequence[tuple[Sequence[int], FilledLists]] = (),
) -> FilledLists:
    """Build lists of `length` distinct eligible items from `candidates` and `fallback_ranking`.

    A reserved rank is assigned the first eligible item of the matching entry of `reserves`. If that
    entry has no eligible item, or the rank is not reserved, the rank is assigned the next eligible
    item of `candidates`, or else of `fallback_ranking`.

    Args:
        candidates: Each row's ranking, of any depth.
        fallback_ranking: A one-dimensional ranking, common to all rows.
        length: The length of the lists.
        excluded: Shape (rows, items): the items that each row's history excludes.
        mask: The items that the rules permit for each row.
        cap: The limit per category, if any.
        reserves: For each reservation, the 1-based ranks and each row's ranking.

    Returns:
        Lists of shape (rows, length), padded with `NO_ITEM` if too few items are eligible.
    """
    # The kernel takes the candidates and all reserves side by side, and each rank's column range.
    depth = candidates.items.shape[1]
    blocks = [candidates]
    reserve_bounds = np.zeros((length, 2), np.int64)
    start = depth
    for ranks, reserve in reserves:
        stop = start + reserve.items.shape[1]
        reserve_bounds[[rank - 1 for rank in ranks if rank <= length]] = (start, stop)
        blocks.append(FilledLists.from_ranked(reserve, RESERVED))
        start = stop
    pool = FilledLists(
        np.hstack([block.items for block in blocks]),
        np.hstack([block.scores for block in blocks]),
        np.hstack([block.origins for block in blocks]),
    )

    items, scores, origins = _fill_rows(
        pool,
        depth,
        reserve_bounds,
        fallback_ranking,
        CsrArrays.from_matrix(excluded),
        mask,
        pack_bits(mask.allowed),
        _create_category_counter(cap),
    )
    return FilledLists(items, scores, origins)


def _create_category_counter(cap: CategoryCap | None) -> _CategoryCounter:
    if cap is None:
        return _CategoryCounter(_NO_CATEGORIES, np.zeros(0, np.int64), 0)
    counts = np.zeros(cap.categories.shape[1], np.int64)
    return _CategoryCounter(CsrArrays.from_matrix(cap.categories), counts, cap.max_count)


@kernel
def _try_count_item(counter: _CategoryCounter, item: int) -> bool:
    """Increment the category counts of `item`, unless any has reached `counter.max_count`.

    Returns:
        Whether the counts were incremented.
    """
    indptr = counter.categories.indptr
    categories = counter.categories.indices[indptr[item] : indptr[item + 1]]
    for category in categories:
        if counter.counts[category] >= counter.max_count:
            return False
    for category in categories:
        counter.counts[category] += 1
    return True


@kernel
def _reset_counts(counter: _CategoryCounter, items: np.ndarray) -> None:
    """Zero the counts of the categories of `items`, which is cheaper than zeroing all counts."""
    if not counter.max_count:
        return
    indptr = counter.categories.indptr
    for item in items:
        for entry in range(indptr[item], indptr[item + 1]):
            counter.counts[counter.categories.indices[entry]] = 0


@kernel
def _invert_ranking(ranked_items: np.ndarray, item_count: int) -> np.ndarray:
    """Return each item's 0-based rank in `ranked_items`, or -1."""
    item_ranks = np.full(item_count, -1, np.int32)
    for rank in range(len(ranked_items)):
        item_ranks[ranked_items[rank]] = rank
    return item_ranks


@kernel
def _list_fallback_ranks(
    bitset: np.ndarray, allowed_bitset: np.ndarray, item_ranks: np.ndarray, all_ranks: np.ndarray
) -> np.ndarray:
    """Return the ascending fallback ranks that a row must scan.

    Args:
        bitset: The row's bitset in the mask.
        allowed_bitset: The mask's `allowed`, as a bitset.
        item_ranks: Each item's 0-based rank in the fallback, or -1.
        all_ranks: All ranks of the fallback, which are returned unless few items are eligible.
    """
    items = np.empty(len(all_ranks) // _FALLBACK_FILTER_RATIO, np.int32)
    item_count = list_common_bits(bitset, allowed_bitset, items)
    if item_count < 0:
        return all_ranks
    # A pass through a bitset sorts the ranks. `items` is reused for the result.
    rank_bitset = np.zeros_like(bitset)
    for item in items[:item_count]:
        if item_ranks[item] >= 0:
            toggle_bit(rank_bitset, item_ranks[item])
    return items[: list_common_bits(rank_bitset, rank_bitset, items)]


@kernel
def _fill_rows(
    pool: FilledLists,
    depth: int,
    reserve_bounds: np.ndarray,
    fallback: RankedLists,
    excluded: CsrArrays,
    mask: EligibilityMask,
    allowed_bitset: np.ndarray,
    counter: _CategoryCounter,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Fill each list from `pool` and `fallback`, and return the fields of `FilledLists`.

    The first `depth` columns of `pool` are candidates. The remaining columns are for reserved
    ranks.
    """
    length = len(reserve_bounds)
    shape = (len(pool.items), length)
    items = np.full(shape, NO_ITEM, np.int32)
    scores = np.zeros(shape, np.float32)
    origins = np.zeros(shape, np.int8)
    # For each item, the last row that excludes or lists it. This needs no reset between rows.
    blocked_row = np.full(len(mask.allowed), -1, np.int32)
    all_ranks = np.arange(len(fallback.items), dtype=np.int32)
    item_ranks = _invert_ranking(fallback.items, len(mask.allowed))
    fallback_ranks = all_ranks
    for row in range(len(items)):
        for entry in range(excluded.indptr[row], excluded.indptr[row + 1]):
            blocked_row[excluded.indices[entry]] = row
        bitset = mask.bitsets[mask.rows[row]]
        if row == 0 or mask.rows[row] != mask.rows[row - 1]:
            fallback_ranks = _list_fallback_ranks(bitset, allowed_bitset, item_ranks, all_ranks)
        size = 0
        cursor = 0  # Runs over the candidates, and from `depth` on over the fallback.
        reserve_cursor = reserve_bounds[0, 0]
        while size < length:
            if reserve_cursor < reserve_bounds[size, 1]:
                column = reserve_cursor
                is_in_pool = True
                reserve_cursor += 1
            elif cursor < depth + len(fallback_ranks):
                is_in_pool = cursor < depth
                column = cursor if is_in_pool else fallback_ranks[cursor - depth]
                cursor += 1
            else:
                break
            item = pool.items[row, column] if is_in_pool else fallback.items[column]
            is_allowed = item != NO_ITEM and has_bit(bitset, item) and mask.allowed[item]
            if not is_allowed or blocked_row[item] == row:
                continue
            if counter.max_count and not _try_count_item(counter, item):
                continue
            blocked_row[item] = row
            items[row, size] = item
            if is_in_pool:
                scores[row, size] = pool.scores[row, column]
                origins[row, size] = pool.origins[row, column]
            else:
                scores[row, size] = fallback.scores[column]
                origins[row, size] = FILLED
            size += 1
            reserve_cursor = reserve_bounds[min(size, length - 1), 0]
        _reset_counts(counter, items[row, :size])
    return items, scores, origins
