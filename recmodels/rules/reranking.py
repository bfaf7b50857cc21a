"""Reranking of a candidate pool by the list rules: boost, then rotate, then diversify."""

import numpy as np

from nightrec.recmodels.data import UserBatch
from nightrec.recmodels.kernels import NO_ITEM, CsrArrays, Pairs, kernel
from nightrec.recmodels.rules.eligibility import RerankingRules
from nightrec.recmodels.rules.fill import RANKED, FilledLists

_ROTATION_PERIOD = 3  # The number of items that alternate at a rotating rank, one per day.
_ROUNDING_TOLERANCE = 1e-9
# An item's cost is log(index + this offset). A larger offset flattens the costs of the top ranks.
_RANK_OFFSET = 2


def rerank_lists(
    pool: FilledLists, users: UserBatch, rules: RerankingRules, diversified_count: int
) -> FilledLists:
    """Reorder each row of `pool` by the boost, the rotation and the diversity of `rules`.

    Args:
        pool: Eligible items, of shape (rows, depth).
        users: The batch of users, with one user per row of `pool`.
        rules: The reranking rules. Reserved slots are applied later, by `fill_lists`.
        diversified_count: The number of leading ranks that are diversified.
    """
    if rules.boost:
        scores = pool.scores.copy()
        factors = rules.boost.compute_factors(users, Pairs.from_lists(pool.items))
        scores[pool.items != NO_ITEM] *= factors
        pool = sort_by_boosted_score(pool._replace(scores=scores))
    if rules.rotate:
        rotation = compute_rotation(pool.items.shape[1], rules.rotate, rules.night)
        padding_last = np.argsort(pool.items[:, rotation] == NO_ITEM, axis=1, kind="stable")
        pool = _permute_items(pool, rotation[padding_last])
    if rules.diversity:
        # Maps the setting's range of 0 to 1 onto a penalty weight of 0 to 200.
        penalty_weight = 2 * rules.diversity / (1.01 - rules.diversity)
        terms = CsrArrays.from_matrix(rules.terms)
        order = _compute_diverse_order(
            pool.items, terms, rules.terms.shape[1], penalty_weight, diversified_count
        )
        pool = _permute_items(pool, order)
    return pool


def sort_by_boosted_score(pool: FilledLists) -> FilledLists:
    """Sort each row of `pool` by descending score, with fallback items last.

    Fallback scores are on a different scale from the model's.
    """
    order = np.lexsort((-pool.scores, pool.origins != RANKED, pool.items == NO_ITEM), axis=1)
    return FilledLists(*(np.take_along_axis(array, order, axis=1) for array in pool))


def compute_rotation(depth: int, fraction: float, night: int) -> np.ndarray:
    """Return the permutation of `range(depth)` that rotates a ranking for the counter `night`.

    A `fraction` of the ranks rotate, evenly spaced. Each rotating rank alternates among
    `_ROTATION_PERIOD` consecutive items of the ranking, and `night` selects the current item. The
    unselected items move to the end.
    """
    is_rotating = np.diff(np.floor(np.arange(depth + 1) * fraction + _ROUNDING_TOLERANCE)) > 0
    group_sizes = np.where(is_rotating, _ROTATION_PERIOD, 1)
    group_starts = group_sizes.cumsum() - group_sizes
    offsets = np.where(is_rotating, (night + is_rotating.cumsum()) % _ROTATION_PERIOD, 0)
    is_selected = np.isin(np.arange(depth), group_starts + offsets)
    return np.argsort(~is_selected, kind="stable")


def _permute_items(pool: FilledLists, order: np.ndarray) -> FilledLists:
    """Permute the items and origins of `pool` by `order`. The scores stay in descending order."""
    items = np.take_along_axis(pool.items, order, axis=1)
    origins = np.take_along_axis(pool.origins, order, axis=1)
    return FilledLists(items, pool.scores, origins)


@kernel
def _compute_diverse_order(  # noqa: C901 - One kernel, so that the inner loops make no calls.
    items: np.ndarray,
    terms: CsrArrays,
    term_count: int,
    penalty_weight: float,
    diversified_count: int,
) -> np.ndarray:
    """Return a greedy diversifying permutation of each row of `items`.

    Each step selects the item with the lowest cost: the logarithm of the item's original rank, plus
    `penalty_weight` times the summed similarity to the previously selected items. The effective
    rank thus grows exponentially with that similarity.
    """
    row_count, depth = items.shape
    orders = np.empty((row_count, depth), np.int64)
    selected_terms = np.zeros(term_count, np.float32)  # The sum of the selected items' rows.
    rank_costs = np.log(np.arange(depth) + _RANK_OFFSET)
    for row in range(row_count):
        order = orders[row]
        size = 0
        for index in range(depth):
            order[index] = index
            if items[row, index] != NO_ITEM:
                size += 1
        step_count = min(diversified_count, size)
        for step in range(step_count):
            best_index = step
            best_cost = np.inf
            for index in range(step, size):
                cost = rank_costs[order[index]]
                if cost >= best_cost:  # Rank costs ascend, so no later item can be cheaper.
                    break
                item = items[row, order[index]]
                for entry in range(terms.indptr[item], terms.indptr[item + 1]):
                    term = terms.indices[entry]
                    cost += penalty_weight * selected_terms[term] * terms.values[entry]
                if cost < best_cost:
                    best_index = index
                    best_cost = cost
            # Move the selected item to `step`, and keep the remaining items in order.
            best_column = order[best_index]
            for index in range(best_index, step, -1):
                order[index] = order[index - 1]
            order[step] = best_column
            item = items[row, best_column]
            for entry in range(terms.indptr[item], terms.indptr[item + 1]):
                selected_terms[terms.indices[entry]] += terms.values[entry]
        for column in order[:step_count]:
            item = items[row, column]
            for entry in range(terms.indptr[item], terms.indptr[item + 1]):
                selected_terms[terms.indices[entry]] = 0
    return orders
