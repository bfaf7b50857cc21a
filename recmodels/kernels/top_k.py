"""Top-k selection from blocks of scores, and the containers for its inputs and results."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from nightrec.recmodels.kernels.arrays import CsrArrays
from nightrec.recmodels.kernels.bitsets import WORD_BITS, EligibilityMask, has_bit
from nightrec.recmodels.kernels.compute import split_into_slices
from nightrec.recmodels.kernels.products import gather_entries
from nightrec.recmodels.kernels.simd import (
    LANES,
    count_trailing_zeros,
    get_greater_mask,
    kernel,
    load,
)

# The item index that pads a short list.
NO_ITEM = -1
# The number of scores per dense block: 8 MiB of float32, so that a block fits in the CPU cache.
_DEFAULT_BLOCK_CELLS = 1 << 21
_MIN_BLOCK_USERS = 16


class RankedLists(NamedTuple):
    """A ranked item list for each user, in descending order of score.

    Attributes:
        items: int32 item indices of shape (n_users, k). Unused ranks contain `NO_ITEM`.
        scores: The score of each entry of `items`.
    """

    items: np.ndarray
    scores: np.ndarray

    @classmethod
    def create_empty(cls, n_users: int, k: int = 0) -> RankedLists:
        """Create lists of shape (n_users, k) that contain only `NO_ITEM` padding."""
        return cls(np.full((n_users, k), NO_ITEM, np.int32), np.zeros((n_users, k), np.float32))

    @classmethod
    def from_shared_scores(cls, scores: np.ndarray) -> RankedLists:
        """Rank all items by `scores` of shape (n_items,), as one 1-D ranking for all users."""
        items = np.argsort(-scores, kind="stable").astype(np.int32)
        return cls(items, scores[items])


class Pairs(NamedTuple):
    """A sequence of (user, item) pairs.

    Attributes:
        rows: Shape (n_pairs,). The user's row in the batch.
        items: Shape (n_pairs,). The item index.
    """

    rows: np.ndarray
    items: np.ndarray

    @classmethod
    def from_lists(cls, lists: np.ndarray) -> Pairs:
        """Flatten `lists` of shape (n_users, k) in row-major order, dropping `NO_ITEM`."""
        rows, ranks = np.nonzero(lists != NO_ITEM)
        return cls(rows, lists[rows, ranks])

    def take(self, selection: np.ndarray) -> Pairs:
        """Return the pairs at `selection`, which is an index array or a boolean mask."""
        return Pairs(self.rows[selection], self.items[selection])


def split_user_blocks(n_users: int, n_items: int, cells: int = _DEFAULT_BLOCK_CELLS) -> list[slice]:
    """Split `n_users` rows into slices whose dense score matrices have about `cells` elements."""
    return split_into_slices(n_users, max(_MIN_BLOCK_USERS, cells // max(n_items, 1)))


def select_top_k(
    scores: np.ndarray | sparse.csr_array,
    k: int,
    excluded: sparse.csr_array | None = None,
    allowed: np.ndarray | EligibilityMask | None = None,
    floor: float = -np.inf,
    among: np.ndarray | None = None,
) -> RankedLists:
    """Select the `k` highest-scoring eligible items of each row of `scores`.

    Args:
        scores: Shape (n_users, n_items), or (n_users, len(among)). In a sparse matrix, only stored
            entries are candidates. Ties are broken by storage order.
        k: The list length, at least 1.
        excluded: Shape (n_users, n_items). The stored entries of `excluded` are never selected.
        allowed: The eligible items, as a boolean array of shape (n_items,) or as a mask by user.
            None allows every item.
        floor: Only scores strictly above this value are selected.
        among: The item index of each column of `scores`. By default, all items. It requires
            `allowed`.

    Returns:
        Lists of shape (n_users, k), padded with the item `NO_ITEM` and the score `floor`.
    """
    user_count, column_count = scores.shape
    if excluded is None:
        excluded = sparse.csr_array(scores.shape)
    if allowed is None:
        allowed = np.ones(column_count, bool)
    if not isinstance(allowed, EligibilityMask):
        allowed = EligibilityMask.from_allowed(allowed, user_count)
    is_dense = isinstance(scores, np.ndarray)
    if is_dense:
        score_arrays = CsrArrays(
            indptr=np.arange(user_count + 1, dtype=np.uint64) * np.uint64(column_count),
            indices=np.arange(column_count, dtype=np.uint32),
            values=np.ascontiguousarray(scores, np.float32).ravel(),
        )
    else:
        score_arrays = CsrArrays.from_matrix(scores)
    if among is not None:
        items = among[score_arrays.indices].astype(score_arrays.indices.dtype)
        score_arrays = score_arrays._replace(indices=items)
    is_word_aligned = is_dense and among is None and LANES == WORD_BITS
    items, top_scores = _select_top_k(
        score_arrays,
        is_dense,
        is_word_aligned,
        k,
        CsrArrays.from_matrix(excluded),
        allowed,
        np.float32(floor),
    )
    return RankedLists(items, top_scores)


@kernel
def _select_top_k(
    scores: CsrArrays,
    is_dense: bool,
    is_word_aligned: bool,
    k: int,
    excluded: CsrArrays,
    mask: EligibilityMask,
    floor: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Select each row's top `k`.

    If `is_dense`, all rows share one row of `scores.indices`. If `is_word_aligned`, each vector of
    scores belongs to the items of one word of a bitset.
    """
    user_count = len(scores.indptr) - 1
    top_items = np.full((user_count, k), NO_ITEM, np.int32)
    top_scores = np.full((user_count, k), floor, np.float32)
    # The last user for whom each item was excluded, which needs no reset between users.
    excluded_for = np.full(len(mask.allowed), -1, np.int32)
    for user in range(user_count):
        for excluded_item in excluded.indices[excluded.indptr[user] : excluded.indptr[user + 1]]:
            excluded_for[excluded_item] = user
        list_items = top_items[user]
        list_scores = top_scores[user]
        bitset = mask.bitsets[mask.rows[user]]
        start = np.int64(scores.indptr[user])
        stop = np.int64(scores.indptr[user + 1])
        index_shift = start if is_dense else 0
        for offset in range(start, stop, LANES):
            # One comparison skips every score of a vector that cannot enter the list.
            if offset + LANES <= stop:
                lane_bits = get_greater_mask(load(scores.values, offset), list_scores[k - 1])
            else:
                lane_bits = (1 << (stop - offset)) - 1
            if is_word_aligned:
                lane_bits &= np.int64(bitset[(offset - start) // WORD_BITS])
            while lane_bits:
                entry = offset + count_trailing_zeros(lane_bits)
                lane_bits &= lane_bits - 1
                item = np.int64(scores.indices[entry - index_shift])
                score = scores.values[entry]
                is_allowed = has_bit(bitset, item) and mask.allowed[item]
                if is_allowed and score > list_scores[k - 1] and excluded_for[item] != user:
                    insert_sorted(list_items, list_scores, item, score)
    return top_items, top_scores


@kernel
def insert_sorted(items: np.ndarray, scores: np.ndarray, item: int, score: float) -> None:
    """Insert `item` and `score` into `items` and `scores` in descending order of score.

    The last entry is dropped.
    """
    rank = len(items) - 1
    while rank > 0 and scores[rank - 1] < score:
        items[rank] = items[rank - 1]
        scores[rank] = scores[rank - 1]
        rank -= 1
    items[rank] = item
    scores[rank] = score


def select_top_candidates(candidates: np.ndarray, scores: np.ndarray, k: int) -> RankedLists:
    """Select the `k` entries with the highest `scores` from each row of `candidates`.

    Args:
        candidates: Item indices of shape (n_users, n_candidates). `NO_ITEM` entries are skipped.
        scores: The score of each entry of `candidates`.
        k: The list length.

    Returns:
        Lists of shape (n_users, k), padded with the item `NO_ITEM` and the score 0.
    """
    top = select_top_k(np.where(candidates == NO_ITEM, -np.inf, scores), k)
    items = np.take_along_axis(candidates, top.items, axis=1)
    is_valid = top.items != NO_ITEM
    return RankedLists(np.where(is_valid, items, top.items), np.where(is_valid, top.scores, 0))


def union_rows(lists: list[np.ndarray]) -> np.ndarray:
    """Concatenate `lists` row by row, sort each row, and replace duplicates with `NO_ITEM`."""
    items = np.sort(np.hstack(lists), axis=1)
    is_duplicate = items[:, 1:] == items[:, :-1]
    items[:, 1:][is_duplicate] = NO_ITEM
    return items


def gather_list_values(matrix: sparse.csr_array, items: np.ndarray) -> np.ndarray:
    """Return `matrix[row, items[row, rank]]` in the shape of `items`, with 0 for `NO_ITEM`."""
    rows = np.arange(len(items)).repeat(items.shape[1])
    return gather_entries(matrix, rows, items.ravel()).reshape(items.shape)
