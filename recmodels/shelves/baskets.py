"""Multi-item orders, and the item-pair co-occurrence features that are derived from them."""

from typing import ClassVar, NamedTuple

import numpy as np
import polars as pl
from scipy import sparse

from nightrec.recmodels.data import Fold
from nightrec.recmodels.kernels import (
    CsrArrays,
    EligibilityMask,
    Pairs,
    gather_entries,
    kernel,
    product,
    replace_values,
    to_canonical_csr,
)
from nightrec.recmodels.kernels.products import compute_row_dot_products
from nightrec.recmodels.shelves.context import compute_age_weights, select_retained_pairs

_MAX_BASKET_SIZE = 1000  # A larger order is treated as a stock transfer. Its cost is quadratic.
_RECENT_HALF_LIFE_DAYS = 21.0  # The half-life of the decayed co-occurrence count.
_TREND_HALF_LIVES_DAYS = (3.0, 10.0, 60.0)  # For short-, medium- and long-term item popularity.
# Additive smoothing, which keeps the logarithms finite.
_PAIR_PSEUDO_COUNT = 0.01
_ITEM_PSEUDO_COUNT = 0.1


class Baskets(NamedTuple):
    """Orders with at least two distinct items.

    Attributes:
        items: A binary matrix of shape (orders, items).
        ages: Days before the cutoff, of shape (orders,).
        users: The index of each order's user, in ascending order.
    """

    items: sparse.csr_array
    ages: np.ndarray
    users: np.ndarray

    @classmethod
    def from_events(cls, events: pl.DataFrame, item_count: int) -> Baskets:
        """Build the baskets from the columns `order`, `user`, `item` and `age` of `events`.

        The order indices must increase with the user index.
        """
        orders = events["order"].to_numpy()
        order_count = orders.max(initial=-1) + 1
        ages = np.zeros(order_count)
        ages[orders] = events["age"].to_numpy()
        users = np.zeros(order_count, np.int32)
        users[orders] = events["user"].to_numpy()
        coordinates = (orders, events["item"].to_numpy())
        shape = (len(ages), item_count)
        items = to_canonical_csr(sparse.csr_array((np.ones(events.height), coordinates), shape) > 0)
        sizes = np.diff(items.indptr)
        rows = np.flatnonzero((sizes > 1) & (sizes <= _MAX_BASKET_SIZE))
        return cls(items[rows], ages[rows], users[rows])

    def count_pair_users(
        self, pairs: sparse.csr_array, orders_by_key: sparse.csr_array | None = None
    ) -> np.ndarray:
        """Count the users with both the key and the item in one order, for each entry of `pairs`.

        Args:
            pairs: Shape (keys, items).
            orders_by_key: Shape (keys, orders), with sorted indices. By default the keys are items.
        """
        return _count_pair_users(
            CsrArrays.from_matrix(self.items.tocsc() if orders_by_key is None else orders_by_key),
            CsrArrays.from_matrix(self.items),
            self.users,
            CsrArrays.from_matrix(pairs),
            self.items.shape[1],
        )

    def split_by_age(self, days: float) -> tuple[Baskets, Baskets]:
        """Split the baskets at the age `days`, and return the older and the newer baskets.

        The ages of the older baskets are relative to the split time.
        """
        older_rows = np.flatnonzero(self.ages > days)
        newer_rows = np.flatnonzero(self.ages <= days)
        older = Baskets(
            self.items[older_rows], self.ages[older_rows] - days, self.users[older_rows]
        )
        newer = Baskets(self.items[newer_rows], self.ages[newer_rows], self.users[newer_rows])
        return older, newer


class CoOccurrences:
    """Weighted counts of the orders that contain two items.

    A small order is stronger evidence for a pair than a large order. Three counts are stored, which
    weight an order by `size ** -0.5` (the primary count), by `1 / size`, and by `size ** -0.5`
    times a time decay.

    Attributes:
        IS_INCREASING: For each feature of `generate_candidates`, whether the trees' logit must not
            decrease as the feature increases.
    """

    IS_INCREASING: ClassVar = [True] * 6 + [False] * 4

    def __init__(self, baskets: Baskets, fold: Fold) -> None:
        self._orders = baskets.items
        self._orders_by_item = to_canonical_csr(baskets.items.T)
        self._title_words = fold.catalogue.words
        sizes = np.diff(baskets.items.indptr)
        size_weights = sizes**-0.5
        recency = compute_age_weights(fold, baskets.ages, _RECENT_HALF_LIFE_DAYS)
        self._order_weights = [size_weights, 1 / sizes, size_weights * recency]
        self._item_totals = [self._orders_by_item @ weights for weights in self._order_weights]
        self._log_shares = []
        for half_life in _TREND_HALF_LIVES_DAYS:
            weights = size_weights * compute_age_weights(fold, baskets.ages, half_life)
            counts = self._orders_by_item @ weights
            self._log_shares.append(np.log((counts + _ITEM_PSEUDO_COUNT) / (counts.sum() + 1)))

    def generate_candidates(
        self, query_items: np.ndarray, k: int, allowed: np.ndarray | EligibilityMask
    ) -> tuple[Pairs, np.ndarray]:
        """Return the most frequently co-occurring items of `query_items`, with their features.

        The selection follows `select_retained_pairs`.

        Args:
            query_items: Item indices.
            k: The number of allowed co-occurring items to select for each query item.
            allowed: Booleans of shape (items,), or a mask with a row for each query item.

        Returns:
            The pairs, whose rows index `query_items`, and float32 features of shape (pairs, 10).
            The first feature is the log probability of the candidate item given the query item.
        """
        query_orders = self._orders_by_item[query_items]
        count_matrices = [
            product(replace_values(query_orders, weights[query_orders.indices]), self._orders)
            for weights in self._order_weights
        ]
        self_pairs = sparse.eye_array(self._orders.shape[1], format="csr")[query_items]
        pairs = select_retained_pairs(count_matrices[0], k, allowed, self_pairs)
        rows, partners = pairs
        queries = query_items[rows]

        pair_counts = [gather_entries(matrix, rows, partners) for matrix in count_matrices]
        log_probabilities = [
            np.log((counts + _PAIR_PSEUDO_COUNT) / (totals[queries] + 1))
            for counts, totals in zip(pair_counts, self._item_totals, strict=True)
        ]
        primary_totals, _, recent_totals = self._item_totals
        reverse_log_probability = np.log(pair_counts[0] / (primary_totals[partners] + 1))
        title_similarity = compute_row_dot_products(
            self._title_words[query_items], self._title_words, rows, partners
        )
        short_term, medium_term, long_term = (shares[partners] for shares in self._log_shares)
        features = [
            *log_probabilities,
            reverse_log_probability,
            title_similarity,
            medium_term,
            short_term - medium_term,
            medium_term - long_term,
            np.log1p(primary_totals[queries]),
            np.log1p(recent_totals[queries]),
        ]
        return pairs, np.column_stack(features).astype(np.float32)


@kernel
def _count_pair_users(
    orders_by_key: CsrArrays,
    orders: CsrArrays,
    order_users: np.ndarray,
    pairs: CsrArrays,
    item_count: int,
) -> np.ndarray:
    pair_counts = np.zeros(len(pairs.indices), np.int32)
    # Only the elements of the current key's partners are reset and read.
    user_counts = np.zeros(item_count, np.int32)
    last_users = np.zeros(item_count, np.int32)
    for key in range(len(pairs.indptr) - 1):
        for entry in range(pairs.indptr[key], pairs.indptr[key + 1]):
            user_counts[pairs.indices[entry]] = 0
            last_users[pairs.indices[entry]] = -1
        for order_entry in range(orders_by_key.indptr[key], orders_by_key.indptr[key + 1]):
            order = orders_by_key.indices[order_entry]
            for line in range(orders.indptr[order], orders.indptr[order + 1]):
                partner = orders.indices[line]
                user_counts[partner] += last_users[partner] != order_users[order]
                last_users[partner] = order_users[order]
        for entry in range(pairs.indptr[key], pairs.indptr[key + 1]):
            pair_counts[entry] = user_counts[pairs.indices[entry]]
    return pair_counts
