"""Limits on the influence of single accounts, and the detection of shilling rings.

Volume alone cannot distinguish a crawler from a wholesaler, so a heavy account is down-weighted and
never excluded. Shared rare items alone cannot distinguish a ring from the fans of a series, so a
ring needs further evidence.
"""

import numpy as np
from scipy import sparse

from nightrec.recmodels.data.trends import MIN_USER_COUNT
from nightrec.recmodels.data.user_batch import BOUGHT, UserBatch
from nightrec.recmodels.kernels import (
    CsrArrays,
    kernel,
    replace_values,
    sum_columns,
    to_canonical_csr,
)

_HALF_LIFE_DAYS = 14.0  # Defines "recent", at a time scale of 1.
_MIN_RECENT_WEIGHT = 0.5  # A larger decay weight means an age of less than one half-life.
_MIN_ACTIVE_USERS = 30  # With fewer active users, no account is flagged or down-weighted.
# The reference influence is that of the first active user after the heavy users.
_HEAVY_USER_FRACTION = 0.05
_MIN_HEAVY_USERS = 2 * MIN_USER_COUNT
_MAX_INFLUENCE_RATIO = 6.0  # The maximum ratio of a user's influence to the reference.

_MAX_RARE_ITEM_USERS = 3 * MIN_USER_COUNT  # An item with fewer recent users is rare.
_POPULAR_ITEM_QUANTILE = 0.9  # An item above this quantile of the recent user counts is popular.
_MIN_RING_SIZE = MIN_USER_COUNT  # `Trends` already discounts a smaller group.
_MIN_SHARED_RARE_ITEMS = 10
_MIN_POPULAR_ITEMS = 3
_MIN_HISTORY_OVERLAP = 0.7  # The shared items, as a fraction of the longer of two histories.


def compute_user_weights(users: UserBatch, time_scale: float) -> np.ndarray:
    """Return the factor that limits each user's influence to a multiple of a heavy user's.

    A user's influence is the sum of their recent events, each divided by the number of other recent
    users of its item.

    Args:
        users: All users of a fold.
        time_scale: The fold's factor for half-lives.

    Returns:
        Float32 of shape (users,), in (0, 1]. It is 1 for a user within the limit.
    """
    recency = _compute_recency(users, time_scale)
    is_active = _find_active_users(recency)
    active_count = is_active.sum()
    if active_count < _MIN_ACTIVE_USERS:
        return np.ones(len(users), np.float32)
    other_user_counts = np.maximum(sum_columns(recency) - MIN_USER_COUNT, 0)
    influence = _compute_influence(
        CsrArrays.from_matrix(recency), users.counts.data, other_user_counts
    )
    heavy_count = max(int(_HEAVY_USER_FRACTION * active_count), _MIN_HEAVY_USERS)
    limit = _MAX_INFLUENCE_RATIO * np.sort(influence[is_active])[-heavy_count - 1]
    return (limit / np.maximum(influence, limit)).astype(np.float32)


def detect_bots(users: UserBatch, time_scale: float) -> np.ndarray:
    """Flag the members of shilling rings, which pair rare target items with popular items.

    A ring has at least `_MIN_RING_SIZE` accounts whose whole histories are nearly identical. They
    recently interacted with the same rare items and with popular items, and made no purchase.

    Args:
        users: All users of a fold.
        time_scale: The fold's factor for half-lives.

    Returns:
        Booleans of shape (users,).
    """
    is_bot = np.zeros(len(users), bool)
    recency = _compute_recency(users, time_scale)
    if _find_active_users(recency).sum() < _MIN_ACTIVE_USERS:
        return is_bot
    user_counts = sum_columns(recency)
    is_rare = user_counts < _MAX_RARE_ITEM_USERS
    popular_count = np.quantile(user_counts[user_counts > 0], _POPULAR_ITEM_QUANTILE)
    is_popular = ~is_rare & (user_counts >= popular_count)

    recent = replace_values(recency, (recency.data > _MIN_RECENT_WEIGHT).astype(np.float32))
    suspects = np.flatnonzero(
        (recent @ is_rare.astype(np.float32) >= _MIN_SHARED_RARE_ITEMS)
        & (recent @ is_popular.astype(np.float32) >= _MIN_POPULAR_ITEMS)
    )
    purchase_counts = np.diff(users.take(suspects).build_flag_matrix(BOUGHT).indptr)
    suspects = suspects[purchase_counts == 0]
    rare_items = to_canonical_csr(recent[suspects][:, is_rare])
    duplicate_counts = _count_duplicate_accounts(users.liked[suspects], rare_items)
    is_bot[suspects] = duplicate_counts + 1 >= _MIN_RING_SIZE
    return is_bot


def _compute_recency(users: UserBatch, time_scale: float) -> sparse.csr_array:
    """Return the decay weight of each positive pair of `users`, of shape (users, items)."""
    return replace_values(users.liked, users.compute_decay_weights(_HALF_LIFE_DAYS * time_scale))


def _find_active_users(recency: sparse.csr_array) -> np.ndarray:
    return recency.sum(axis=1) > _MIN_RECENT_WEIGHT


@kernel
def _compute_influence(
    recency: CsrArrays, event_counts: np.ndarray, other_user_counts: np.ndarray
) -> np.ndarray:
    """Sum `recency` * `event_counts` / (1 + `other_user_counts`) over each user's items."""
    influence = np.zeros(len(recency.indptr) - 1)
    for user in range(len(influence)):
        for entry in range(recency.indptr[user], recency.indptr[user + 1]):
            other_count = other_user_counts[recency.indices[entry]]
            influence[user] += recency.values[entry] * event_counts[entry] / (1 + other_count)
    return influence


def _count_duplicate_accounts(
    histories: sparse.csr_array, rare_items: sparse.csr_array
) -> np.ndarray:
    """Count the other rows that share each row's `rare_items` and most of its `histories`."""
    rare_overlaps = sparse.triu(rare_items @ rare_items.T, 1, "coo")
    is_candidate = rare_overlaps.data >= _MIN_SHARED_RARE_ITEMS
    first = rare_overlaps.row[is_candidate]
    second = rare_overlaps.col[is_candidate]
    lengths = np.diff(histories.indptr)
    shared_counts = np.diff((histories[first] * histories[second]).indptr)
    is_duplicate = shared_counts >= _MIN_HISTORY_OVERLAP * np.maximum(
        lengths[first], lengths[second]
    )
    rows = np.append(first[is_duplicate], second[is_duplicate])
    return np.bincount(rows, minlength=len(lengths))
