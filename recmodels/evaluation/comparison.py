"""Comparison of models' lists on the same held-out events, with paired confidence intervals."""

from typing import Any

import numpy as np
import polars as pl

from nightrec.recmodels.data import UNKNOWN, EventLog, Fold, UserBatch, lookup_indices, metrics
from nightrec.recmodels.data.ground_truth import GroundTruth, sum_target_values
from nightrec.recmodels.kernels import NO_ITEM, get_entry_rows, replace_values, to_canonical_csr
from nightrec.recmodels.kernels.products import gather_entries
from nightrec.schemas import DataError, Metrics, columns

_MAX_USERS = 20_000
_METRIC_NAMES = ("ndcg", "recall", "hit_rate")


class FutureInteractions:
    """The ground truth after a fold's cutoff, for a sample of the fold's users.

    A user is included if they have a later target event with an item that their history does not
    exclude.

    Args:
        fold: The data before the cutoff.
        log: The later events.
        repeats: Whether items that a user has seen may be listed.
        k: The list length to evaluate.
        among: The user ids to sample from. By default, all.

    Attributes:
        users: The included users, with their histories at the cutoff.
        truth: The users' items after the cutoff. Items absent from `fold` get extra columns.
        repeats: The value of the `repeats` argument.

    Raises:
        DataError: If no user is included.
    """

    def __init__(
        self, fold: Fold, log: EventLog, repeats: bool, k: int, among: pl.Series | None = None
    ) -> None:
        fold_user_indices = lookup_indices(fold.users.ids, log.user_ids)
        fold_item_indices = lookup_indices(fold.catalogue.ids, log.item_ids)
        is_eligible = fold_user_indices != UNKNOWN
        if among is not None:
            is_eligible &= log.user_ids.is_in(among.implode()).to_numpy()
        shuffled = np.random.default_rng(0).permutation(np.flatnonzero(is_eligible))
        sampled = np.sort(shuffled[:_MAX_USERS])
        users = fold.users.take(fold_user_indices[sampled])

        positives = log.users.take(sampled).restrict_to_targets().liked
        exclusions = gather_entries(
            users.get_excluded_items(repeats),
            get_entry_rows(positives),
            fold_item_indices[positives.indices],
        )
        listable_values = np.where(exclusions == 0, positives.data, 0)
        positives = to_canonical_csr(replace_values(positives, listable_values))
        rows = np.flatnonzero(np.diff(positives.indptr))
        if not len(rows):
            raise DataError(
                "No user that both sides know has a new item in the later events.",
                hint="Check the dates, and that ids are written as in the log.",
            )
        positives = positives[rows]

        self.users: UserBatch = users.take(rows)
        self.repeats = repeats
        values = sum_target_values(log, sampled[rows], positives)
        self.truth = GroundTruth.from_log_indices(
            positives, fold_item_indices, len(fold.catalogue.ids), k, values
        )
        later_items = np.unique(positives.indices)
        new_items = later_items[fold_item_indices[later_items] == UNKNOWN]
        self._item_ids = pl.concat([fold.catalogue.ids, log.item_ids.gather(new_items)])

    def to_item_lists(self, table: pl.DataFrame) -> np.ndarray:
        """Convert an external system's `table` to lists, omitting duplicates and excluded items.

        Args:
            table: User ids and item ids, with each user's best item first.

        Returns:
            `users` x k column indices of `truth`. An unknown item keeps its rank, as `NO_ITEM`.
        """
        item_indices = self._item_ids.to_frame(columns.ITEM).with_row_index("index")
        pairs = table.select(columns.USER, columns.ITEM).unique(maintain_order=True)
        pairs = pairs.join(item_indices, columns.ITEM, "left", maintain_order="left")
        rows = lookup_indices(self.users.ids, pairs[columns.USER])
        items = pairs["index"].cast(pl.Int32).fill_null(NO_ITEM).to_numpy()
        is_included = rows != UNKNOWN
        rows = rows[is_included]
        items = items[is_included]

        fold_items = np.where(items < self.users.n_items, items, NO_ITEM)
        excluded = self.users.get_excluded_items(self.repeats)
        is_listable = gather_entries(excluded, rows, fold_items) == 0
        listed = (
            pl.DataFrame({"row": rows[is_listable], "item": items[is_listable]})
            .with_columns(position=pl.int_range(pl.len()).over("row"))
            .filter(pl.col("position") < self.truth.k)
        )
        lists = np.full((len(self.users), self.truth.k), NO_ITEM, np.int32)
        lists[listed["row"].to_numpy(), listed["position"].to_numpy()] = listed["item"].to_numpy()
        return lists

    def compare_lists(self, lists: dict[str, np.ndarray]) -> pl.DataFrame:
        """Evaluate each model in `lists`, and compute its paired difference from the first model.

        Args:
            lists: By model name, `users` x at least k item indices.

        Returns:
            A row for each model. For each metric, `METRIC_lead` is the first model's value minus
            this row's, and `METRIC_lead_low` and `METRIC_lead_high` bound its 95% interval. These
            are null in the first row. The columns of `GroundTruth.summarize_values` and of
            `measure_new_and_seen_items` follow.
        """
        accuracies = {
            name: metrics.compute_accuracy(items[:, : self.truth.k], self.truth.items)
            for name, items in lists.items()
        }
        reference = next(iter(accuracies.values()))
        rows = []
        for name, accuracy in accuracies.items():
            row: dict[str, Any] = {"model": name, "users": len(self.users)}
            row |= {metric: accuracy[metric].mean() for metric in _METRIC_NAMES}
            for metric in _METRIC_NAMES:
                keys = (f"{metric}_lead", f"{metric}_lead_low", f"{metric}_lead_high")
                if accuracy is reference:
                    row |= dict.fromkeys(keys)
                else:
                    lead = metrics.compute_mean_interval(reference[metric] - accuracy[metric])
                    row |= dict(zip(keys, lead, strict=True))
            row |= self.truth.summarize_values(lists[name])
            rows.append(row | measure_new_and_seen_items(lists[name], self.truth, self.users))
        return pl.DataFrame(rows)


def measure_new_and_seen_items(lists: np.ndarray, truth: GroundTruth, users: UserBatch) -> Metrics:
    """Compute the NDCG of `lists` on the new items and on the already seen items of `truth`.

    An item is seen if it is among the user's positive interactions in `users`. Each mean is over
    the users with a relevant item of that kind, and the items keep their ranks in `lists`.

    Returns:
        `ndcg_new` and `ndcg_seen`, each omitted if it has no user. Empty if no seen item is
        relevant, as when the rules exclude the history.
    """
    new_truth, seen_truth = truth.split_by_history(users.liked)
    if not seen_truth.items.nnz:
        return {}
    result = {}
    for name, subset in (("ndcg_new", new_truth), ("ndcg_seen", seen_truth)):
        rows = np.flatnonzero(np.diff(subset.items.indptr))
        if len(rows):
            result[name] = float(subset.take(rows).compute_ndcg(lists[rows]).mean())
    return result
