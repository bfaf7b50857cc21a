"""The pairs of items that share more users than chance predicts.

Shared users are counted without bots, returns and very long histories, while the expected count
includes them. Every stored association therefore also holds for the raw events.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import sparse

from nightrec.recmodels.data.user_batch import UserBatch
from nightrec.recmodels.kernels import (
    NO_ITEM,
    Compute,
    CsrArrays,
    kernel,
    replace_values,
    split_into_slices,
)
from nightrec.recmodels.kernels.top_k import insert_sorted

# The bit flags of a pair of items. Releases store them, so their values are fixed.
ASSOCIATED = 1 << 0
FOLLOWS = 1 << 1  # They are associated, and users often had the second item after the first.
PRECEDES = 1 << 2  # They are associated, and users often had the second item before the first.
SIMILAR = 1 << 3  # The overlap is significant, given that every other item was a candidate.
_REVERSE_FLAGS = {FOLLOWS: PRECEDES, PRECEDES: FOLLOWS}

MIN_FREQUENT_USERS = 5  # The users that "often" requires.
_MIN_ASSOCIATED_USERS = 3
_MIN_ASSOCIATED_Z_SCORE = 2.0
_MIN_SIMILAR_USERS = 2
_PARTNERS_PER_ITEM = 100
_MAX_HISTORY_ITEMS = 2000  # A longer history is treated as a crawler's. Its cost is quadratic.
_BLOCK_ITEMS = 1024


@dataclass(frozen=True, eq=False)
class Associations:
    """The flags of each item's `_PARTNERS_PER_ITEM` most significant partners.

    Attributes:
        flags: Uint8 of shape (items, items), with sorted indices. A pair may be stored in the row
            of either item, so read it with the methods.
    """

    flags: sparse.csr_array

    @classmethod
    def from_users(cls, users: UserBatch, user_counts: np.ndarray, compute: Compute) -> Self:
        """Find the associations among all `users` of a fold.

        Args:
            users: The users, including bots.
            user_counts: Each item's number of users with a positive event, including bots.
            compute: The thread budget.
        """
        human_users = replace(users).without_bots  # On a copy, so that the matrices are freed.
        first_ages = (users.cutoff_day - human_users.first_times.data).astype(np.float32)
        histories = replace_values(human_users.liked, first_ages)
        del human_users
        by_user = CsrArrays.from_matrix(histories)
        by_item = CsrArrays.from_matrix(histories.tocsc())
        user_shares = user_counts / max(np.count_nonzero(np.diff(histories.indptr)), 1)
        pair_shares = user_counts / max(user_counts.sum(), 1)

        def find_block_flags(block: slice) -> sparse.csr_array:
            partners, flags = _find_partners(
                by_item, by_user, user_counts, user_shares, pair_shares, block.start, block.stop
            )
            rows, positions = np.nonzero(partners != NO_ITEM)
            cells = (rows.astype(np.int32), partners[rows, positions])
            return sparse.csr_array((flags[rows, positions], cells), (len(flags), users.n_items))

        blocks = compute.map(find_block_flags, split_into_slices(users.n_items, _BLOCK_ITEMS))
        return cls(sparse.vstack(blocks, format="csr").sorted_indices())

    def has_flag(self, first_items: np.ndarray, second_items: np.ndarray, flag: int) -> np.ndarray:
        """Return whether each pair of items has `flag`."""
        return self.find_first(first_items[:, None], second_items, flag) != NO_ITEM

    def find_first(self, candidates: np.ndarray, items: np.ndarray, flag: int) -> np.ndarray:
        """Return the first item of each row of `candidates` whose pair with `items` has `flag`.

        Args:
            candidates: The first items of the pairs, of shape (rows, k), padded with `NO_ITEM`.
            items: The second item of each row's pairs.
            flag: One of the bit flags.

        Returns:
            An item index for each row, or `NO_ITEM`.
        """
        matrix = (self.flags.indptr, self.flags.indices, self.flags.data)
        flags = (flag, _REVERSE_FLAGS.get(flag, flag))
        return _find_first(matrix, candidates.astype(np.int32), items.astype(np.int32), flags)


@kernel
def _find_partners(
    by_item: CsrArrays,
    by_user: CsrArrays,
    user_counts: np.ndarray,
    user_shares: np.ndarray,
    pair_shares: np.ndarray,
    start: int,
    stop: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the partners of the items `start:stop`, padded with `NO_ITEM`, and their flags.

    The values of both matrices are the ages of the pairs' first events. A partner's expected count
    is the higher of two: if users chose it independently, by `user_shares`, and if they chose it in
    proportion to the length of their history, by `pair_shares`. The second discounts the items that
    only heavy users have in common.
    """
    item_count = len(user_counts)
    partners = np.full((stop - start, _PARTNERS_PER_ITEM), NO_ITEM, np.int32)
    flags = np.zeros(partners.shape, np.uint8)
    counts = np.zeros((item_count, 3), np.int32)  # The users in all, later and earlier.
    visited = np.empty(item_count + 1, np.int32)
    partner_flags = np.zeros(item_count, np.uint8)
    for item in range(start, stop):
        visited_count, other_pair_count = _count_shared_users(
            by_item, by_user, item, counts, visited
        )
        top_partners = partners[item - start]
        top_scores = np.zeros(_PARTNERS_PER_ITEM, np.float32)
        for partner in visited[:visited_count]:
            shared = counts[partner, 0]
            later = counts[partner, 1]
            earlier = counts[partner, 2]
            counts[partner] = 0
            expected = max(
                user_counts[item] * user_shares[partner], other_pair_count * pair_shares[partner]
            )
            if partner == item or shared < _MIN_SIMILAR_USERS or shared <= expected:
                continue
            # The Poisson log-likelihood ratio. The p-value is at most `exp(-score)`.
            score = np.float32(shared * np.log(shared / expected) - shared + expected)
            pair_flags = SIMILAR * (score >= np.log(item_count))
            significant_count = expected + _MIN_ASSOCIATED_Z_SCORE * np.sqrt(expected)
            if shared >= _MIN_ASSOCIATED_USERS and shared >= significant_count:
                pair_flags |= ASSOCIATED
                pair_flags |= FOLLOWS * (later >= MIN_FREQUENT_USERS)
                pair_flags |= PRECEDES * (earlier >= MIN_FREQUENT_USERS)
            if pair_flags and score > top_scores[-1]:
                partner_flags[partner] = pair_flags
                insert_sorted(top_partners, top_scores, np.int64(partner), score)
        for position, partner in enumerate(top_partners):
            flags[item - start, position] = partner_flags[partner]
    return partners, flags


@kernel
def _count_shared_users(
    by_item: CsrArrays, by_user: CsrArrays, item: int, counts: np.ndarray, visited: np.ndarray
) -> tuple[int, int]:
    """Add the users of `item` to `counts`, and list the items that they have in `visited`.

    Returns:
        The number of visited items, and the total number of other items in these users' histories.
    """
    visited_count = 0
    other_pair_count = np.int64(0)
    for item_entry in range(by_item.indptr[item], by_item.indptr[item + 1]):
        user = by_item.indices[item_entry]
        age = by_item.values[item_entry]
        length = np.int64(by_user.indptr[user + 1] - by_user.indptr[user])
        if length > _MAX_HISTORY_ITEMS:
            continue
        other_pair_count += length - 1
        for entry in range(by_user.indptr[user], by_user.indptr[user + 1]):
            partner = by_user.indices[entry]
            # A branch-free append: the count advances only on the first visit.
            visited[visited_count] = partner
            visited_count += counts[partner, 0] == 0
            counts[partner, 0] += 1
            counts[partner, 1] += by_user.values[entry] < age
            counts[partner, 2] += by_user.values[entry] > age
    return visited_count, int(other_pair_count)


@kernel
def _find_first(
    matrix: tuple, candidates: np.ndarray, items: np.ndarray, flags: tuple
) -> np.ndarray:
    indptr, indices, values = matrix
    result = np.full(len(items), NO_ITEM, np.int32)
    for row, item in enumerate(items):
        for attempt in range(2 * candidates.shape[1]):
            candidate = candidates[row, attempt // 2]
            if candidate == NO_ITEM:
                break
            is_reversed = attempt % 2
            matrix_row, column = (item, candidate) if is_reversed else (candidate, item)
            # A branch-free binary search of the row.
            entry = np.int64(indptr[matrix_row])
            length = indptr[matrix_row + 1] - entry
            while length > 1:
                half = length >> 1
                entry += half * (indices[entry + half] <= column)
                length -= half
            if length and indices[entry] == column and values[entry] & flags[is_reversed]:
                result[row] = candidate
                break
    return result
