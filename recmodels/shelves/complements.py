"""The category back-off of the `together` shelf: what is ordered with items of the key's category.

In a large catalogue most items have never been in an order with an item of another category, but
their categories have.
"""

import numpy as np
from scipy import sparse

from nightrec.recmodels.data import Fold
from nightrec.recmodels.kernels import (
    Pairs,
    gather_entries,
    get_entry_rows,
    product,
    replace_values,
    to_canonical_csr,
)
from nightrec.recmodels.kernels.top_k import select_top_k
from nightrec.recmodels.ranking.similar_items import find_smallest_categories
from nightrec.recmodels.shelves.baskets import Baskets
from nightrec.recmodels.shelves.context import compute_age_weights

_MIN_USERS = 3  # Who had the complement in one order with an item of the category.
_MAX_COMPLEMENTS = 1000  # Per category. It bounds the memory of a block of keys.
_HALF_LIFE_DAYS = 60.0
# The upper bound of a score. It lets the direct evidence for one item of a basket outweigh the
# back-off for another.
_MAX_SCORE = 0.01


class CategoryComplements:
    """For each category, the items of other categories that were in one order with its items.

    Args:
        baskets: The orders before the cutoff.
        fold: Provides the categories. An item with several belongs to its smallest one.
    """

    def __init__(self, baskets: Baskets, fold: Fold) -> None:
        categories = fold.catalogue.categories
        pairs = find_smallest_categories(categories, np.arange(categories.shape[0]))
        self._memberships = _build_matrix(np.ones(len(pairs.rows)), pairs, categories.shape)
        orders_by_category = to_canonical_csr(product(baskets.items, self._memberships).T > 0)

        order_weights = compute_age_weights(fold, baskets.ages, _HALF_LIFE_DAYS)
        order_weights /= np.sqrt(np.diff(baskets.items.indptr))
        weighted = replace_values(orders_by_category, order_weights[orders_by_category.indices])
        counts = to_canonical_csr(product(weighted, baskets.items))
        has_support = baskets.count_pair_users(counts, orders_by_category) >= _MIN_USERS
        totals = weighted.sum(axis=1)[get_entry_rows(counts)]
        shares = replace_values(counts, has_support * counts.data / (totals + 1))
        own_items = to_canonical_csr(categories.T)
        pairs = Pairs.from_lists(select_top_k(shares, _MAX_COMPLEMENTS, own_items, floor=0).items)
        self._shares = _build_matrix(gather_entries(shares, *pairs), pairs, shares.shape)

    def score_items(self, keys: np.ndarray, direct_scores: sparse.csr_array) -> sparse.csr_array:
        """Score the complements of each key's category, below all of the key's `direct_scores`.

        Args:
            keys: Item indices.
            direct_scores: Shape (keys, items): the scores of the items that were ordered with the
                key itself.

        Returns:
            Shape (keys, items). It has no entry that `direct_scores` has.
        """
        upper_bounds = np.full(len(keys), _MAX_SCORE, np.float32)
        np.minimum.at(upper_bounds, get_entry_rows(direct_scores), direct_scores.data)
        shares = product(self._memberships[keys], self._shares)
        rows = get_entry_rows(shares)
        is_new = gather_entries(direct_scores, rows, shares.indices) == 0
        return to_canonical_csr(replace_values(shares, is_new * shares.data * upper_bounds[rows]))


def _build_matrix(values: np.ndarray, pairs: Pairs, shape: tuple[int, int]) -> sparse.csr_array:
    return to_canonical_csr(sparse.coo_array((values, pairs), shape))
