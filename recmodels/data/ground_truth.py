"""The ground truth of a window: the target events of a sample of its users."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse

from nightrec.recmodels.data import metrics
from nightrec.recmodels.data.event_log import EventLog
from nightrec.recmodels.data.vocabulary import UNKNOWN
from nightrec.recmodels.kernels import get_entry_rows, to_canonical_csr
from nightrec.recmodels.kernels.products import gather_entries
from nightrec.schemas import ModelConfig

# Users drawn per user requested, since some active users have no relevant item in the window.
_OVERSAMPLING_FACTOR = 4


class WindowInteractions(NamedTuple):
    """A sample of a window's users, in the log's user and item indices.

    Attributes:
        users: The sorted user indices, of shape (users,).
        liked: Shape (users, items): the pairs with a target event that are not `hidden`.
        hidden: Shape (users, items): the items that a list at the window's start must exclude.
    """

    users: np.ndarray
    liked: sparse.csr_array
    hidden: sparse.csr_array


def find_active_users(log: EventLog, start: float, end: float) -> np.ndarray:
    """Return booleans of shape (users,): whether the user has an event in [start, end).

    If `log` has target types, only target events count.
    """
    if log.target_types is None:
        return log.users.has_events_between(start, end)
    is_active = np.zeros(len(log.user_ids), bool)
    is_active[log.user[log.users.is_target & (log.time >= start) & (log.time < end)]] = True
    return is_active


def sample_window_interactions(
    log: EventLog, start: float, end: float, config: ModelConfig, known_users: bool = True
) -> WindowInteractions:
    """Sample up to `evaluation.max_users` users who have a relevant item in a window.

    Args:
        log: The events.
        start: The window's inclusive start, in epoch days.
        end: The window's exclusive end, in epoch days.
        config: Specifies the sample size, the seed, and whether repeats are relevant.
        known_users: Whether to sample users first seen before `start`, or else cold-start users.
    """
    max_users = config.evaluation.max_users
    rng = np.random.default_rng(config.seed)
    is_in_population = (log.user_first_seen_times < start) == known_users
    active_users = np.flatnonzero(find_active_users(log, start, end) & is_in_population)
    sample = log.users.take(rng.permutation(active_users)[: _OVERSAMPLING_FACTOR * max_users])
    excluded = sample.filter_time_range(end=start).get_excluded_items(config.lists.repeats)
    # Between boolean matrices, `a > b` means "a and not b".
    hits = sample.filter_time_range(start, end).restrict_to_targets().liked
    relevant = to_canonical_csr((hits > 0) > excluded)
    rows = np.flatnonzero(np.diff(relevant.indptr))[:max_users]
    rows = rows[np.argsort(sample.rows[rows])]
    return WindowInteractions(sample.rows[rows], relevant[rows], to_canonical_csr(excluded[rows]))


def sum_target_values(
    log: EventLog,
    users: np.ndarray,
    relevant: sparse.csr_array,
    start: float = -np.inf,
    end: float = np.inf,
) -> np.ndarray | None:
    """Sum the monetary values of the target events in [start, end) of each `relevant` pair.

    Args:
        log: The events.
        users: The log's user index of each row of `relevant`.
        relevant: Shape (users, log items).
        start: The inclusive start, in epoch days.
        end: The exclusive end, in epoch days.

    Returns:
        A non-negative value for each stored entry of `relevant`, or None if `log` has no values.
    """
    if log.value is None:
        return None
    events = np.flatnonzero(log.users.is_target & (log.time >= start) & (log.time < end))
    sums = to_canonical_csr(
        sparse.coo_array((log.value[events], (log.user[events], log.item[events])), log.shape)
    )
    return np.maximum(gather_entries(sums, users[get_entry_rows(relevant)], relevant.indices), 0)


@dataclass(frozen=True, eq=False)
class GroundTruth:
    """The relevant items of each evaluated row.

    Attributes:
        items: Shape (rows, fold items + new items). An item that is not in the fold has a column
            after the fold's items, and counts as relevant although no list can contain that item.
        k: The list length at which metrics are computed.
        values: The monetary value of each relevant item, with the shape of `items`. None if the log
            has no values.
    """

    items: sparse.csr_array
    k: int
    values: sparse.csr_array | None = None

    @classmethod
    def from_log_indices(
        cls,
        relevant: sparse.csr_array,
        fold_indices: np.ndarray,
        item_count: int,
        k: int,
        values: np.ndarray | None = None,
    ) -> GroundTruth:
        """Convert relevant items from the log's item indices to a fold's.

        Args:
            relevant: Shape (rows, log items).
            fold_indices: The fold's index of each of the log's items, or `UNKNOWN`.
            item_count: The number of items in the fold.
            k: The list length at which metrics are computed.
            values: The result of `sum_target_values` for `relevant`.
        """
        indices = fold_indices[relevant.indices]
        is_new = indices == UNKNOWN
        new_items, new_indices = np.unique(relevant.indices[is_new], return_inverse=True)
        indices[is_new] = item_count + new_indices
        shape = (relevant.shape[0], item_count + len(new_items))
        matrix = sparse.csr_array((relevant.data, indices, relevant.indptr), shape)
        if values is None:
            return cls(to_canonical_csr(matrix), k)
        value_matrix = sparse.csr_array((values, indices, relevant.indptr), shape)
        return cls(to_canonical_csr(matrix), k, to_canonical_csr(value_matrix))

    def take(self, indices: np.ndarray | slice) -> GroundTruth:
        """Return the ground truth of the rows at `indices`."""
        values = None if self.values is None else self.values[indices]
        return GroundTruth(self.items[indices], self.k, values)

    def compute_ndcg(self, lists: np.ndarray) -> np.ndarray:
        """Return each row's NDCG@k for `lists`, item indices of shape (rows, list length)."""
        return metrics.compute_accuracy(lists[:, : self.k], self.items)["ndcg"]

    def summarize_values(self, lists: np.ndarray) -> dict[str, float]:
        """Return `metrics.summarize_values` at k for `lists`, or {} if no item has a value."""
        if self.values is None or not self.values.nnz:
            return {}
        return metrics.summarize_values(lists[:, : self.k], self.values, self.k)

    def split_by_history(self, histories: sparse.csr_array) -> tuple[GroundTruth, GroundTruth]:
        """Return the ground truth of the items that are new to each row, and of the other items.

        `histories` has shape (rows, fold items). A row of either result may be empty.
        """
        is_in_history = sparse.csr_array(
            (histories.data > 0, histories.indices, histories.indptr), self.items.shape
        )
        seen = to_canonical_csr(self.items * is_in_history)
        return GroundTruth(to_canonical_csr(self.items - seen), self.k), GroundTruth(seen, self.k)

    def compute_ideal_dcg(self) -> np.ndarray:
        """Return each row's ideal DCG@k."""
        return metrics.compute_ideal_dcg(np.diff(self.items.indptr), self.k)
