"""The users who have a published row, and their query rows."""

from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Self

import numpy as np
import polars as pl

from nightrec.recmodels.data import (
    UNKNOWN,
    Fold,
    UserBatch,
    from_epoch_days,
    lookup_indices,
    to_epoch_days,
)
from nightrec.recmodels.rules.policy import Policy
from nightrec.schemas import ModelConfig, dates, layout

# The cost of a user without events in a shard, relative to a user with events. Such a user's rows
# are copied from another user's, and are never ranked.
NO_EVENTS_COST = 0.25


@dataclass(frozen=True, eq=False)
class PublishedUsers:
    """The result of `list_published_user_ids`, prepared for partitioning.

    Attributes:
        ids: The sorted ids.
        has_events: Booleans of the shape of `ids`.
    """

    ids: pl.Series
    has_events: np.ndarray

    @classmethod
    def from_fold(cls, fold: Fold, policy: Policy) -> Self:
        """Select the published users of the final `fold` and of the user table in `policy`."""
        ids = list_published_user_ids(fold, policy)
        return cls(ids, lookup_indices(fold.users.ids, ids) != UNKNOWN)

    def get_shard_ids(self, shard_index: int, shard_count: int) -> pl.Series:
        """Return one of `shard_count` consecutive ranges of `ids`, which have equal costs."""
        if self.ids.is_empty():
            return self.ids
        costs = np.where(self.has_events, 1.0, NO_EVENTS_COST).cumsum()
        bounds = costs[-1] * np.array([shard_index, shard_index + 1]) / shard_count
        start, stop = np.searchsorted(costs, bounds, "right").tolist()
        return self.ids[start:stop]


def describe_users_without_list(user_count: int) -> list[str]:
    """Return the manifest's note on `user_count` users without a list, if there are any."""
    if not user_count:
        return []
    subject = "1 user has" if user_count == 1 else f"{user_count:,} users have"
    return [
        f"{subject} no list, because the rules allow them no item that they have not seen. Their "
        f"ids are in {layout.USERS_WITHOUT_LIST}. Do not serve them the fallback."
    ]


def select_active_user_ids(users: UserBatch, cutoff_day: float, config: ModelConfig) -> pl.Series:
    """Return the ids of the `users` who have an event within `lists.active_days`, if that is set.

    Args:
        users: The users, with their events before `cutoff_day`. An event of any type counts.
        cutoff_day: The start of the run's date, in epoch days.
        config: Specifies the number of days, which are calendar days in its time zone.
    """
    if not config.lists.active_days:
        return users.ids
    as_of = dates.to_local_date(from_epoch_days(cutoff_day), config.timezone)
    start = dates.get_day_start(as_of - timedelta(config.lists.active_days), config.timezone)
    return users.ids.filter(users.has_events_between(to_epoch_days(start), cutoff_day))


def list_active_user_ids(fold: Fold, policy: Policy) -> pl.Series:
    """Return the sorted ids of the published users who have an event."""
    return select_active_user_ids(fold.users, fold.users.cutoff_day, policy.setup)


def list_published_user_ids(fold: Fold, policy: Policy) -> pl.Series:
    """Return the sorted ids of the active users with `lists.active_days`, or else of all users."""
    if policy.setup.lists.active_days:
        return list_active_user_ids(fold, policy)
    return list_known_user_ids(fold, policy)


def list_known_user_ids(fold: Fold, policy: Policy) -> pl.Series:
    """Return the sorted ids of everyone who has an event or is in the user table."""
    table_ids = policy.users.to_series()
    ids_without_events = table_ids.filter(lookup_indices(fold.users.ids, table_ids) == UNKNOWN)
    frames = [ids.to_frame("id") for ids in (fold.users.ids, ids_without_events)]
    return frames[0].merge_sorted(frames[1], "id").to_series()


def build_user_rows(fold: Fold, ids: pl.Series) -> UserBatch:
    """Return a query row for each of the distinct `ids`, in that order.

    An id that `fold` lacks has a row with no events, whose index in `rows` is `UNKNOWN`.
    """
    indices = lookup_indices(fold.users.ids, ids)
    is_known = indices != UNKNOWN
    known_indices = indices[is_known]
    if np.array_equal(known_indices, np.arange(len(fold.users))):
        known_users = fold.users  # `take` would copy every event.
    else:
        known_users = fold.users.take(known_indices)
    if is_known.all():
        return known_users
    known_counts = np.append(0, is_known.cumsum())
    known_rows = pl.Series(np.where(is_known, known_counts[:-1], UNKNOWN)).replace(UNKNOWN, None)
    rows = np.full(len(ids), UNKNOWN, np.int32)
    rows[is_known] = known_users.rows
    return replace(
        known_users,
        ids=ids,
        rows=rows,
        indptr=known_users.indptr[known_counts],
        attributes={
            name: values.gather(known_rows) for name, values in known_users.attributes.items()
        },
    )
