"""Ranker features that compare a candidate's attributes with those of the user's history."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl
from scipy import sparse

from nightrec.recmodels.data import Fold
from nightrec.recmodels.data.catalogue import build_membership_matrix
from nightrec.recmodels.kernels import Pairs, get_entry_rows, product
from nightrec.recmodels.kernels.products import compute_row_dot_products

# The periods are in days at time scale 1.
_SHORT_HALF_LIFE_DAYS = 3.0
_MEDIUM_HALF_LIFE_DAYS = 7.0
_LONG_HALF_LIFE_DAYS = 30.0
_AFFINITY_SMOOTHING = 0.01  # Added to both shares, so that a rare value has a bounded ratio.
_GROWTH_SMOOTHING = 1e-4
_SHARE_OFFSET = 1e-6  # Keeps the logarithm of a zero share finite.


@dataclass(frozen=True, eq=False)
class TextProfile:
    """An item attribute of text or tags. It contains no value, only their indices.

    Attributes:
        item_values: The binary matrix of shape (items, values).
        global_shares: For each item, the share of recent interactions that its values have.
    """

    item_values: sparse.csr_array
    global_shares: np.ndarray

    @classmethod
    def from_column(cls, column: pl.Series, fold: Fold) -> Self:
        """Build the profile of `column`, which has a value for each item of `fold`."""
        item_values = build_membership_matrix([column], len(column))
        return cls(item_values, _sum_shares_by_value(item_values, fold, _LONG_HALF_LIFE_DAYS))

    def compute_affinity(self, histories: sparse.csr_array, pairs: Pairs) -> np.ndarray:
        """Return the log ratio of the item's values' share of `histories` to their global share.

        It is 0 for an item with no value.
        """
        user_shares = compute_history_value_shares(histories, self.item_values, pairs)
        global_shares = self.global_shares[pairs.items]
        return np.log((user_shares + _AFFINITY_SMOOTHING) / (global_shares + _AFFINITY_SMOOTHING))


@dataclass(frozen=True, eq=False)
class NumberProfile:
    """A numeric item attribute, as quantiles, which do not depend on its unit or its outliers.

    Attributes:
        quantiles: Each item's quantile among the items, or NaN if it has no value.
    """

    quantiles: np.ndarray

    @classmethod
    def from_column(cls, column: pl.Series) -> Self:
        """Build the profile of `column`, which has a value for each item."""
        numbers = column.cast(pl.Float64).fill_nan(None)
        quantiles = (numbers.rank() - 0.5) / max(numbers.count(), 1)
        return cls(quantiles.to_numpy().astype(np.float32))

    def compute_affinity(self, histories: sparse.csr_array, pairs: Pairs) -> np.ndarray:
        """Return 1 minus the distance of the item's quantile from the mean of `histories`.

        It is NaN for an item with no value. A history with no value has the mean 0.5.
        """
        offsets = self.quantiles[histories.indices] - 0.5
        has_value = np.isfinite(offsets)
        rows = get_entry_rows(histories)[has_value]
        weights = histories.data[has_value]
        user_count = histories.shape[0]
        offset_sums = np.bincount(rows, weights * offsets[has_value], user_count)
        usual_quantiles = 0.5 + offset_sums / (np.bincount(rows, weights, user_count) + 1e-9)
        return 1 - np.abs(self.quantiles[pairs.items] - usual_quantiles[pairs.rows])


def compute_history_value_shares(
    histories: sparse.csr_array, item_values: sparse.csr_array, pairs: Pairs
) -> np.ndarray:
    """Return for each of `pairs` the share of the user's history that has the item's values."""
    return compute_row_dot_products(product(histories, item_values), item_values, *pairs)


def compute_category_trends(fold: Fold) -> dict[str, np.ndarray]:
    """Return the features of each item's categories by name, each of shape (items,)."""
    categories = fold.catalogue.categories
    if not categories.nnz:
        return {}
    long_shares = _sum_shares_by_value(categories, fold, _LONG_HALF_LIFE_DAYS)
    short_shares = _sum_shares_by_value(categories, fold, _SHORT_HALF_LIFE_DAYS)
    item_shares = fold.trends.compute_share(_MEDIUM_HALF_LIFE_DAYS * fold.time_scale)
    ratios = {
        "popularity_in_category": (item_shares + _SHARE_OFFSET) / (long_shares + _GROWTH_SMOOTHING),
        "category_growth": (short_shares + _GROWTH_SMOOTHING) / (long_shares + _GROWTH_SMOOTHING),
    }
    has_category = np.diff(categories.indptr) > 0
    return {
        name: np.where(has_category, np.log(values), np.nan).astype(np.float32)
        for name, values in ratios.items()
    }


def _sum_shares_by_value(item_values: sparse.csr_array, fold: Fold, half_life: float) -> np.ndarray:
    """Return for each item the total decayed share of users of the items with the same values."""
    shares = fold.trends.compute_share(half_life * fold.time_scale)
    return (item_values @ (shares @ item_values)).astype(np.float32)
