"""The inputs of a shelf's fit and evaluation, and functions shared by shelf kinds."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy import sparse

from nightrec.recmodels.data import EventLog, Fold, UserBatch, lookup_indices
from nightrec.recmodels.data.ground_truth import GroundTruth, sample_window_interactions
from nightrec.recmodels.data.user_batch import MAX_HALVINGS
from nightrec.recmodels.data.windows import REFERENCE_HORIZON_DAYS, WINDOWS_PER_LOG
from nightrec.recmodels.kernels import (
    Compute,
    EligibilityMask,
    Pairs,
    gather_entries,
    to_canonical_csr,
)
from nightrec.recmodels.kernels.bitsets import pack_bits
from nightrec.recmodels.kernels.top_k import select_top_k
from nightrec.recmodels.members import Request
from nightrec.recmodels.rules.policy import Policy
from nightrec.recmodels.shelves.event_types import match_event_types, select_event_types
from nightrec.schemas import ModelConfig, lists

MIN_RETAINED_ITEMS = (
    200  # For each key, so that a request may ask for more than the shelf's length.
)
_RETAINED_DISALLOWED_ITEMS = 10  # For each key, so that evaluation can measure the rules' cost.
_MAX_EVENTS = 5_000_000  # A shelf reads only this many of the newest events of a time range.


class EvaluationCases(NamedTuple):
    """A shelf's test set.

    Attributes:
        rows: The users, items or groups to generate lists for at the cutoff.
        truth: The relevant entries of each row's list.
    """

    rows: UserBatch
    truth: GroundTruth


@dataclass(frozen=True, eq=False)
class ShelfContext:
    """The inputs for fitting and evaluating a shelf.

    Frames of events have the columns `event` and `user` (indices in the log), `item` (the index in
    the fold, or `UNKNOWN`) and `age` (days before the cutoff, negative after it). They have
    only the types in the shelf's `events`, as do `selected_fold` and the ground truth.

    Attributes:
        log: All events. A fit must not read those at or after the cutoff: use `past_events`.
        request: A request for all of the fold's users, under the shelf's rules.
        settings: The shelf's section of the config.
        policy: The rest of the config, and the columns that the rules read.
        compute: The thread budget.
    """

    log: EventLog
    request: Request
    settings: lists.ShelfConfig
    policy: Policy
    compute: Compute

    @property
    def fold(self) -> Fold:
        """The complete fold at the cutoff."""
        return self.request.fold

    @cached_property
    def selected_fold(self) -> Fold:
        """`fold`, in which only events of the shelf's types are positive. Its trends count all."""
        return select_event_types(self.fold, self.settings.event_types)

    @property
    def seed(self) -> int:
        """The config's random seed."""
        return self.policy.setup.seed

    @property
    def retained_item_count(self) -> int:
        """The number of items stored per key: `rules.depth`, at least `MIN_RETAINED_ITEMS`."""
        return max(self.request.rules.depth, MIN_RETAINED_ITEMS)

    @property
    def horizon_days(self) -> float:
        """The prediction horizon in days: 14 times the time scale, at most 1/8 of the log."""
        log_days = np.nan_to_num(self.fold.trends.age).max(initial=0)
        return min(REFERENCE_HORIZON_DAYS * self.fold.time_scale, log_days / WINDOWS_PER_LOG)

    @cached_property
    def fold_user_indices(self) -> np.ndarray:
        """The fold's index of each of the log's users, or `UNKNOWN`."""
        return lookup_indices(self.fold.users.ids, self.log.user_ids)

    @cached_property
    def fold_item_indices(self) -> np.ndarray:
        """The fold's index of each of the log's items, or `UNKNOWN`."""
        return lookup_indices(self.fold.catalogue.ids, self.log.item_ids)

    @cached_property
    def past_events(self) -> pl.DataFrame:
        """The last `_MAX_EVENTS` positive events before the cutoff, without bots and returns."""
        events = self._select_positive_events(-np.inf, self.fold.users.cutoff_day)
        users = self.fold_user_indices[events["user"].to_numpy()]
        items = events["item"].to_numpy()
        return events.filter(gather_entries(self.fold.without_bots.users.liked, users, items) > 0)

    def with_event_types(self, event_types: list[str] | None) -> ShelfContext:
        """Return a copy whose shelf is built from `event_types`, or from all types for None."""
        settings = self.settings.model_copy(update={"events": tuple(event_types or ())})
        return replace(self, settings=settings)

    def build_candidate_mask(self, items: np.ndarray) -> EligibilityMask:
        """Return the items that the rules may allow in the list keyed by each of `items`."""
        rules = self.request.rules
        if not rules.where:
            return EligibilityMask.from_allowed(rules.allowed, len(items))
        rows = self.fold.users.create_single_item_rows(self.fold.catalogue.ids.gather(items), items)
        return rules.where.build_candidate_mask(rows).restrict_to(rules.allowed)

    def get_recent_events(self, days: float) -> pl.DataFrame:
        """Return the positive events of the last `days` before the cutoff, including bots' events.

        In a log with no timestamps, all events before the cutoff are recent.
        """
        cutoff = self.fold.users.cutoff_day
        start = cutoff - days if self.fold.has_timestamps else -np.inf
        return self._select_positive_events(start, cutoff)

    def get_future_events(self, end: float) -> pl.DataFrame:
        """Return the positive events from the cutoff until `end`. For evaluation only."""
        return self._select_positive_events(self.fold.users.cutoff_day, end)

    def get_future_hits(self, end: float) -> pl.DataFrame:
        """Return the future events until `end` that have the shelf's types, or else the target."""
        events = self.get_future_events(end)
        if self.settings.event_types or self.log.target_types is None:
            return events
        return events.filter(self.log.users.is_target[events["event"].to_numpy()])

    def build_ground_truth(
        self, case_indices: np.ndarray, events: pl.DataFrame, case_count: int
    ) -> GroundTruth:
        """Return the ground truth in which the item of event `i` belongs to `case_indices[i]`."""
        items = self.log.item[events["event"].to_numpy()]
        shape = (case_count, len(self.log.item_ids))
        relevant = sparse.csr_array((np.ones(len(case_indices)), (case_indices, items)), shape)
        return self._convert_to_ground_truth(to_canonical_csr(relevant))

    def build_user_cases(self, end: float) -> EvaluationCases:
        """Sample known users, with their hits until `end`: the shelf's types, or the target."""
        config = ModelConfig(
            seed=self.seed,
            evaluation=self.policy.setup.evaluation,
            lists=lists.ListsConfig(repeats=self.settings.repeats),
        )
        log = replace(self.log, target_types=self.settings.event_types or self.log.target_types)
        sample = sample_window_interactions(log, self.fold.users.cutoff_day, end, config)
        users = self.fold.users.take(self.fold_user_indices[sample.users])
        return EvaluationCases(users, self._convert_to_ground_truth(sample.liked))

    def sample_rows(self, rows: pl.DataFrame, max_count: int | None = None) -> pl.DataFrame:
        """Return a seeded sample of at most `max_count` of `rows`, in their original order.

        `max_count` defaults to `evaluation.max_users`.
        """
        max_count = max_count or self.policy.setup.evaluation.max_users
        permutation = np.random.default_rng(self.seed).permutation(rows.height)
        return rows[np.sort(permutation[:max_count])]

    def _convert_to_ground_truth(self, relevant: sparse.csr_array) -> GroundTruth:
        """Convert `relevant`, of shape (cases, log items), to a ground truth in fold indices."""
        k = min(self.policy.setup.evaluation.k, self.settings.length)
        item_count = self.fold.users.n_items
        return GroundTruth.from_log_indices(relevant, self.fold_item_indices, item_count, k)

    def _select_positive_events(self, start: float, end: float) -> pl.DataFrame:
        log = self.log
        is_selected = (log.time >= start) & (log.time < end) & (log.strength > 0)
        if event_types := self.settings.event_types:
            is_selected &= match_event_types(log.users, event_types)
        events = np.flatnonzero(is_selected)
        if len(events) > _MAX_EVENTS:
            min_time = np.partition(log.time[events], -_MAX_EVENTS)[-_MAX_EVENTS]
            events = events[log.time[events] >= min_time]
        return pl.DataFrame(
            {
                "event": events,
                "user": log.user[events],
                "item": self.fold_item_indices[log.item[events]],
                "age": self.fold.users.cutoff_day - log.time[events],
            }
        )


def compute_age_weights(fold: Fold, ages: np.ndarray, half_life_days: float) -> np.ndarray:
    """Return the exponential decay weights of `ages`, or ones if `fold` has no timestamps.

    The half-life is `half_life_days` multiplied by the fold's time scale.
    """
    halvings = ages / (fold.scale_half_life(half_life_days) or np.inf)
    return np.exp2(-np.minimum(halvings, MAX_HALVINGS))


def select_retained_pairs(
    scores: sparse.csr_array,
    k: int,
    allowed: np.ndarray | EligibilityMask,
    excluded: sparse.csr_array | None = None,
) -> Pairs:
    """Select the key-item pairs that a shelf stores: the top positive `scores` of each key.

    Args:
        scores: Shape (keys, items).
        k: The number of allowed items to select for each key. Up to `_RETAINED_DISALLOWED_ITEMS`
            disallowed items are added, so that evaluation can measure the rules' accuracy cost.
        allowed: Booleans of shape (items,), or a mask with a row for each key.
        excluded: Shape (keys, items): entries that are never selected.
    """
    if isinstance(allowed, np.ndarray):
        allowed = EligibilityMask.from_allowed(allowed, scores.shape[0])
    all_items = np.ones_like(allowed.allowed)
    other_bitsets = (allowed.bitsets & pack_bits(allowed.allowed)) ^ pack_bits(all_items)
    disallowed = EligibilityMask(other_bitsets, allowed.rows, all_items)
    allowed_items = select_top_k(scores, k, excluded, allowed, floor=0).items
    other_items = select_top_k(
        scores, _RETAINED_DISALLOWED_ITEMS, excluded, disallowed, floor=0
    ).items
    return Pairs.from_lists(np.hstack([allowed_items, other_items]))
