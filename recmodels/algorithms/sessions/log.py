"""The inputs of the session model: complete sessions to fit on, and prefixes to continue."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from nightrec.recmodels.data.user_batch import UserBatch
from nightrec.recmodels.kernels import NO_ITEM, kernel

MAX_EVENT_COUNT = 3_000_000  # A fit reads only the newest events.


@dataclass(frozen=True, eq=False)
class SessionLog:
    """Sessions in CSR layout. The sessions of one user are adjacent, and in time order.

    Attributes:
        indptr: Shape (n_sessions + 1,). Session s has the events `indptr[s]:indptr[s + 1]`.
        item: The item index of each event. A session's events are in time order.
        time: The time of each event in days, on the same axis as `cutoff_day`.
        strength: The positive weight of each event, such as the weight of its type.
        user: Shape (n_sessions,). An integer that identifies each session's user.
        item_count: The number of items in the catalogue.
        cutoff_day: The time in days at which the model is used. No event is later.
        time_scale: The factor of every half-life.
    """

    indptr: np.ndarray
    item: np.ndarray
    time: np.ndarray
    strength: np.ndarray
    user: np.ndarray
    item_count: int
    cutoff_day: float
    time_scale: float = 1.0

    @classmethod
    def from_users(cls, users: UserBatch, time_scale: float) -> Self:
        """Return the sessions of `users` at their cutoff."""
        sessions = users.sessions
        return cls(
            indptr=sessions.indptr,
            item=sessions.item,
            time=sessions.time,
            strength=sessions.strength,
            user=sessions.rows,
            item_count=users.n_items,
            cutoff_day=users.cutoff_day,
            time_scale=time_scale,
        )

    @cached_property
    def session(self) -> np.ndarray:
        """The session index of each event, as int32."""
        return np.arange(len(self.user), dtype=np.int32).repeat(np.diff(self.indptr))

    def compute_decay(self, half_life_days: float) -> np.ndarray:
        """Return each event's float32 weight, for a half-life of `half_life_days * time_scale`."""
        half_life_counts = (self.cutoff_day - self.time) / (half_life_days * self.time_scale)
        # The bound avoids subnormal numbers, on which arithmetic is slow.
        return np.exp2(-np.minimum(half_life_counts, 40).astype(np.float32))

    def filter_events(self, is_retained: np.ndarray) -> Self:
        """Return the log of the events where `is_retained` is true, without empty sessions."""
        lengths = np.bincount(self.session[is_retained], minlength=len(self.user))
        return replace(
            self,
            indptr=np.r_[0, lengths[lengths > 0].cumsum()],
            item=self.item[is_retained].astype(np.int32, copy=False),
            time=self.time[is_retained],
            strength=self.strength[is_retained],
            user=self.user[lengths > 0],
        )

    def select_events_before(self, cutoff_day: float) -> Self:
        """Return the log as it was at `cutoff_day`."""
        return replace(self.filter_events(self.time < cutoff_day), cutoff_day=cutoff_day)

    def deduplicate_items(self, max_event_count: int = MAX_EVENT_COUNT) -> Self:
        """Return each session's first event on each item, among the newest `max_event_count`.

        A retained event has the highest strength of the events that it replaces.
        """
        log = self
        if len(self.item) > max_event_count:
            oldest_time = np.partition(self.time, -max_event_count)[-max_event_count]
            log = self.filter_events(self.time >= oldest_time)
        strength = _merge_repeats(
            log.session, log.item.astype(np.int32), log.strength.astype(np.float32), log.item_count
        )
        return replace(log, strength=strength).filter_events(strength > 0)


class Prefixes(NamedTuple):
    """The items of sessions in progress, in CSR layout.

    Attributes:
        indptr: Shape (n_prefixes + 1,). Prefix p has the items `indptr[p]:indptr[p + 1]`.
        item: Item indices, oldest first. They may repeat, and negative indices are ignored.
    """

    indptr: np.ndarray
    item: np.ndarray

    @classmethod
    def from_lists(cls, histories: list[list[int]] | list[np.ndarray]) -> Prefixes:
        """Build the prefixes from the item indices of each, oldest first."""
        indptr = np.cumsum([0, *map(len, histories)])
        return cls(indptr, np.concatenate([np.empty(0), *histories]).astype(np.int32))

    def get_newest_items(self, count: int) -> np.ndarray:
        """Return each prefix's last `count` distinct items, newest first, padded with `NO_ITEM`."""
        return _get_newest_items(self.indptr.astype(np.int64), self.item.astype(np.int32), count)


@kernel
def _merge_repeats(
    session: np.ndarray, item: np.ndarray, strength: np.ndarray, item_count: int
) -> np.ndarray:
    """Return a session's highest strength on an item at its first event there, and 0 elsewhere."""
    merged = np.zeros(len(item), np.float32)
    first_events = np.full(item_count, -1, np.int32)
    for event in range(len(item)):
        first = first_events[item[event]]
        if first < 0 or session[first] != session[event]:
            first = first_events[item[event]] = event
        merged[first] = max(merged[first], strength[event])
    return merged


@kernel
def _get_newest_items(indptr: np.ndarray, item: np.ndarray, count: int) -> np.ndarray:
    newest = np.full((len(indptr) - 1, count), NO_ITEM, np.int32)
    for row in range(len(newest)):
        for entry in range(indptr[row + 1] - 1, indptr[row] - 1, -1):
            if item[entry] < 0:
                continue
            for position in range(count):
                if newest[row, position] == NO_ITEM:
                    newest[row, position] = item[entry]
                if newest[row, position] == item[entry]:
                    break
    return newest
