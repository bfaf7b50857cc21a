"""Per-user ranking metrics with binary relevance or by value, and paired metric comparisons.

In this module, `lists` contains item indices of shape (users, k), padded with `NO_ITEM`; `truth` is
a CSR matrix of shape (users, items) with an entry for each relevant item; and `popularity` counts
the users of each item. A user with an empty list scores zero.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse, special

from nightrec.recmodels.kernels import NO_ITEM, gather_list_values, get_entry_rows, replace_values

_LONG_TAIL_QUANTILE = 0.8  # The head is the most popular 20% of the items that have users.
_INTERVAL_QUANTILE = 0.975  # For a two-sided 95% interval.


def compute_accuracy(lists: np.ndarray, truth: sparse.csr_array) -> dict[str, np.ndarray]:
    """Return `ndcg`, `recall`, `precision`, `map` and `hit_rate` at k, each of shape (users,)."""
    k = lists.shape[1]
    is_hit = gather_list_values(truth, lists) > 0
    relevant_counts = np.maximum(np.diff(truth.indptr), 1)
    ranks = np.arange(1, k + 1)
    discounts = 1 / np.log2(ranks + 1)
    cumulative_hits = is_hit.cumsum(axis=1)
    hit_counts = cumulative_hits[:, -1]
    return {
        "ndcg": is_hit @ discounts / compute_ideal_dcg(relevant_counts, k),
        "recall": hit_counts / relevant_counts,
        "precision": hit_counts / k,
        "map": (is_hit * cumulative_hits / ranks).sum(axis=1) / np.minimum(relevant_counts, k),
        "hit_rate": (hit_counts > 0).astype(float),
    }


def compute_ideal_dcg(relevant_counts: np.ndarray, k: int) -> np.ndarray:
    """Return the ideal DCG@`k` for each of `relevant_counts`, which must be positive."""
    cumulative_discounts = np.cumsum(1 / np.log2(np.arange(2, k + 2)))
    return cumulative_discounts[np.minimum(relevant_counts, k) - 1]


def compute_weighted_recall(
    lists: np.ndarray, truth: sparse.csr_array, item_weights: np.ndarray
) -> np.ndarray:
    """Return each user's recall weighted by `item_weights`, omitting users of zero weight."""
    weighted_truth = replace_values(truth, item_weights[truth.indices].astype(np.float32))
    total_weights = np.bincount(get_entry_rows(truth), weighted_truth.data, truth.shape[0])
    hit_weights = gather_list_values(weighted_truth, lists).sum(axis=1)
    has_weight = total_weights > 0
    return hit_weights[has_weight] / total_weights[has_weight]


def estimate_propensities(popularity: np.ndarray, minimum: float = 0.05) -> np.ndarray:
    """Estimate each item's exposure probability, for a log without impressions.

    The estimate is the square root of the item's popularity relative to the most popular item,
    clipped below at `minimum`.
    """
    return np.maximum(np.sqrt(popularity / max(popularity.max(initial=0), 1)), minimum)


def find_long_tail(popularity: np.ndarray) -> np.ndarray:
    """Return a mask of the long tail: all but the top 20% of items with nonzero `popularity`."""
    nonzero_popularity = popularity[popularity > 0]
    if not len(nonzero_popularity):
        return popularity <= 0
    return popularity <= np.quantile(nonzero_popularity, _LONG_TAIL_QUANTILE)


def summarize_lists(
    lists: np.ndarray, truth: sparse.csr_array, popularity: np.ndarray
) -> dict[str, float]:
    """Return the means of the metrics of `compute_accuracy`, and popularity bias metrics.

    Returns:
        The accuracy means, and: `ipw_recall`, the recall weighted by inverse propensity;
        `tail_recall` and `tail_share`, the recall of long-tail items and their fraction of the
        listed items; `popularity_bias`, the ratio of the mean popularity of listed items to that of
        past interactions; and `coverage`, the fraction of items that are listed, among the items
        that have users or are listed.
    """
    listed_items = lists[lists != NO_ITEM]
    is_long_tail = find_long_tail(popularity)
    interaction_popularity = (popularity**2).sum() / max(popularity.sum(), 1)
    samples = {
        **compute_accuracy(lists, truth),
        "ipw_recall": compute_weighted_recall(lists, truth, 1 / estimate_propensities(popularity)),
        "tail_recall": compute_weighted_recall(lists, truth, is_long_tail),
        "tail_share": is_long_tail[listed_items],
        "popularity_bias": popularity[listed_items] / max(interaction_popularity, 1),
    }
    summary = {name: _compute_mean(values) for name, values in samples.items()}
    is_active = (popularity > 0) | (np.bincount(listed_items, minlength=len(popularity)) > 0)
    summary["coverage"] = len(np.unique(listed_items)) / max(int(is_active.sum()), 1)
    return summary


def summarize_values(lists: np.ndarray, values: sparse.csr_array, k: int) -> dict[str, float]:
    """Return the metrics of `lists` in which a relevant item counts by its monetary value.

    Args:
        lists: Item indices of shape (users, at most k).
        values: Shape (users, items), with at least one entry. All entries are positive.
        k: The length of the ideal list.

    Returns:
        `value_recall`, the fraction of the sum of `values` that is on the lists; and `value_ndcg`,
        the NDCG with the values as gains, averaged over the users who have an entry.
    """
    gains = gather_list_values(values, lists).astype(np.float64)
    discounts = 1 / np.log2(np.arange(k) + 2)
    rows = get_entry_rows(values)
    ideal_gains = values.data[np.lexsort((-values.data, rows))]
    rank_indices = np.arange(values.nnz) - values.indptr[rows]
    is_top_k = rank_indices < k
    ideal_dcg = np.bincount(
        rows[is_top_k], ideal_gains[is_top_k] * discounts[rank_indices[is_top_k]], len(lists)
    )
    dcg = gains @ discounts[: lists.shape[1]]
    has_value = ideal_dcg > 0
    return {
        "value_recall": float(gains.sum() / values.data.sum(dtype=np.float64)),
        "value_ndcg": _compute_mean(dcg[has_value] / ideal_dcg[has_value]),
    }


class ConfidenceInterval(NamedTuple):
    """A mean, with the bounds of its 95% confidence interval."""

    mean: float
    low: float
    high: float


def compute_mean_interval(values: np.ndarray) -> ConfidenceInterval:
    """Return the mean of `values` with its 95% Student's t confidence interval.

    For a paired interval, pass the differences as `values`.
    """
    mean = _compute_mean(values)
    count = len(values)
    if count < 2:
        # The metrics lie in [0, 1], so this interval excludes no value.
        return ConfidenceInterval(mean, mean - 1, mean + 1)
    t_quantile = special.stdtrit(count - 1, _INTERVAL_QUANTILE)
    half_width = float(t_quantile * np.std(values, ddof=1) / count**0.5)
    return ConfidenceInterval(mean, mean - half_width, mean + half_width)


def compare_paired(candidate_ndcg: np.ndarray, baseline_ndcg: np.ndarray) -> dict[str, float]:
    """Compare `candidate_ndcg` with `baseline_ndcg`, which are paired by evaluation case.

    Returns:
        The means as `ndcg` and `baseline`, and their `difference` with the bounds `low` and `high`
        of its 95% interval.
    """
    difference = compute_mean_interval(candidate_ndcg - baseline_ndcg)
    return {
        "ndcg": _compute_mean(candidate_ndcg),
        "baseline": _compute_mean(baseline_ndcg),
        "difference": difference.mean,
        "low": difference.low,
        "high": difference.high,
    }


def _compute_mean(values: np.ndarray) -> float:
    return float(np.mean(values)) if len(values) else 0.0
