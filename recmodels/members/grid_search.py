"""Grid search over discrete options, such as half-lives, by their NDCG in earlier windows."""

from collections.abc import Iterable

import numpy as np
import polars as pl

from nightrec.recmodels.data.ground_truth import GroundTruth
from nightrec.recmodels.kernels import RankedLists

_TIE_BREAK_EPSILON = 1e-9


def sum_ndcg_by_option(option_lists: Iterable[RankedLists], truth: GroundTruth) -> pl.DataFrame:
    """Return a one-row frame with the NDCG of each of `option_lists`, summed over the users."""
    return pl.DataFrame(
        {
            str(index): truth.compute_ndcg(lists.items).sum()
            for index, lists in enumerate(option_lists)
        }
    )


def select_best_option(
    windows: Iterable[pl.DataFrame | pl.Series], option_count: int, default_index: int
) -> int:
    """Return the index of the option with the highest total NDCG.

    Args:
        windows: For each window, blocks x options of NDCG sums.
        option_count: The number of options.
        default_index: The index that is selected on a tie, or if `windows` is empty.
    """
    ndcg_sums = np.zeros(option_count)
    for window in windows:
        ndcg_sums += window.to_numpy().sum(axis=0)
    ndcg_sums[default_index] += _TIE_BREAK_EPSILON
    return int(ndcg_sums.argmax())
