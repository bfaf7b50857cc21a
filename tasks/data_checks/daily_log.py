"""A log aggregated by calendar day: exact counts, and a sample of each day's users.

Nothing that is computed for a day depends on a later event. Time and memory are linear in the
number of events.
"""

from dataclasses import dataclass
from datetime import date, timedelta
from functools import cached_property

import numpy as np

from nightrec.recmodels.data import EventLog, from_epoch_days, to_epoch_days
from nightrec.recmodels.data.user_batch import RETURNED
from nightrec.recmodels.kernels import kernel
from nightrec.schemas import dates

# Enough to measure a fraction of 2% with a relative standard error of 16%.
SAMPLE_USERS_PER_DAY = 2000
MAX_EVENT_TYPES = 32


@dataclass(frozen=True)
class DaySample:
    """The positive events of one day's sampled users, sorted by user, item and time."""

    users: np.ndarray
    items: np.ndarray
    offsets: np.ndarray  # In days since midnight.
    is_repeat: np.ndarray  # Whether the user's previous event on the item was on an earlier day.

    @cached_property
    def pairs(self) -> DaySample:
        """The first event of each (user, item) pair."""
        is_first = (np.diff(self.users, prepend=-1) != 0) | (np.diff(self.items, prepend=-1) != 0)
        return DaySample(
            self.users[is_first],
            self.items[is_first],
            self.offsets[is_first],
            self.is_repeat[is_first],
        )

    @cached_property
    def weights(self) -> np.ndarray:
        """Event weights that sum to 1 for each user."""
        return compute_user_weights(self.users)


def compute_user_weights(sorted_users: np.ndarray) -> np.ndarray:
    """Return a weight for each entry of `sorted_users`, normalized to sum to 1 per user.

    The normalization prevents one large order from dominating a statistic.
    """
    starts = np.flatnonzero(np.diff(sorted_users, prepend=-1))
    row_counts = np.diff(starts, append=len(sorted_users))
    return np.repeat(1 / row_counts, row_counts)


class DailyLog:
    """A log by local calendar day. A day is an index, and 0 is the day of the first event.

    Attributes:
        midnights: The start of each day and the end of the last, in days since 1970.
        last_event_times: The time of each day's last event, in days since 1970.
        row_counts: The number of events per day, including events that no model uses.
        pair_counts: The number of distinct (user, item) pairs per day with a positive event.
        user_counts: The number of distinct users per day with a positive event.
        type_user_counts: For each event type, the distinct users of each day who have an event
            of that type that the models use: a positive, a dislike, a seen item or an impression.
    """

    def __init__(self, log: EventLog, timezone: str) -> None:
        self.log = log
        self.first_date = dates.to_local_date(from_epoch_days(float(log.time.min())), timezone)
        last_date = dates.to_local_date(from_epoch_days(float(log.time.max())), timezone)
        day_count = self.get_day(last_date) + 1
        calendar = map(self.get_date, range(day_count + 1))
        self.midnights = np.array(
            [to_epoch_days(dates.get_day_start(day, timezone)) for day in calendar]
        )
        self._event_days = _assign_days(log.time, self.midnights)
        self.last_event_times = np.full(day_count, -np.inf)
        np.maximum.at(self.last_event_times, self._event_days, log.time)
        self.row_counts, self.pair_counts, self.user_counts = _count_by_day(
            log.user, log.item, log.strength, self._event_days, day_count
        )
        self.type_user_counts = self._count_users_by_type()
        self._samples: dict[int, DaySample] = {}

    def get_day(self, calendar_date: date) -> int:
        """Return the day index of `calendar_date`, which may lie outside the log."""
        return (calendar_date - self.first_date).days

    def get_date(self, day: int) -> date:
        """Return the local date of the index `day`."""
        return self.first_date + timedelta(int(day))

    def get_sample(self, day: int) -> DaySample:
        """Return the positive events of about SAMPLE_USERS_PER_DAY users of `day`."""
        if day not in self._samples:
            event_indices, indptr = self._sample_index
            events = event_indices[indptr[day] : indptr[day + 1]]
            log = self.log
            previous = np.maximum(events - 1, 0)
            is_repeat = log.user[previous] == log.user[events]
            is_repeat &= log.item[previous] == log.item[events]
            is_repeat &= self._event_days[previous] < day
            offsets = (log.time[events] - self.midnights[day]).astype(np.float32)
            self._samples[day] = DaySample(log.user[events], log.item[events], offsets, is_repeat)
        return self._samples[day]

    @cached_property
    def _sample_index(self) -> tuple[np.ndarray, np.ndarray]:
        """The sampled event indices by day, and `indptr`. Sampling by id hash is deterministic."""
        user_quantiles = self.log.user_ids.hash().to_numpy() / 2.0**64
        sampling_rates = SAMPLE_USERS_PER_DAY / np.maximum(self.user_counts, 1)
        return _group_sampled_events(
            self.log.user, self.log.strength, self._event_days, user_quantiles, sampling_rates
        )

    def _count_users_by_type(self) -> dict[str, np.ndarray]:
        """Count distinct users per day for the MAX_EVENT_TYPES most frequent used event types."""
        log = self.log
        if log.event_type is None:
            return {}
        is_used = (log.strength > 0) | ((log.flags != 0) & (log.flags & RETURNED == 0))
        # A partial reversal has no flags, so select reversals by type. If their feed stops, ended
        # holdings stay in the histories.
        reversal_counts = _count_by_type(
            log.event_type, log.users.is_reversal, len(log.event_type_names)
        )
        if reversal_counts.any():
            is_used |= (reversal_counts > 0)[log.event_type]
        event_counts = _count_by_type(log.event_type, is_used, len(log.event_type_names))
        codes = np.argsort(-event_counts, kind="stable")[:MAX_EVENT_TYPES]
        codes = codes[event_counts[codes] > 0]
        row_by_code = np.full(len(event_counts), -1)
        row_by_code[codes] = np.arange(len(codes))
        counts = np.zeros((len(codes), len(self.row_counts)), np.int64)
        _add_users_by_type(log.user, log.event_type, is_used, self._event_days, row_by_code, counts)
        return {log.event_type_names[code]: counts[row] for row, code in enumerate(codes)}


@kernel
def _assign_days(times: np.ndarray, midnights: np.ndarray) -> np.ndarray:
    last_day = len(midnights) - 2
    days = np.empty(len(times), np.int32)
    for event, time in enumerate(times):
        day = min(int(time - midnights[0]), last_day)
        # A change of the UTC offset moves midnight.
        if day > 0 and time < midnights[day]:
            day -= 1
        elif day < last_day and time >= midnights[day + 1]:
            day += 1
        days[event] = day
    return days


@kernel
def _count_by_day(
    users: np.ndarray, items: np.ndarray, strengths: np.ndarray, days: np.ndarray, day_count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Count rows, positive pairs and users per day, in events sorted by user and item."""
    row_counts = np.zeros(day_count, np.int64)
    pair_counts = np.zeros(day_count, np.int64)
    user_counts = np.zeros(day_count, np.int64)
    last_users = np.full(day_count, -1)
    last_items = np.full(day_count, -1)
    for event, day in enumerate(days):
        row_counts[day] += 1
        if not strengths[event] > 0:
            continue
        if users[event] != last_users[day]:
            user_counts[day] += 1
            pair_counts[day] += 1
        elif items[event] != last_items[day]:
            pair_counts[day] += 1
        last_users[day] = users[event]
        last_items[day] = items[event]
    return row_counts, pair_counts, user_counts


@kernel
def _count_by_type(codes: np.ndarray, is_used: np.ndarray, type_count: int) -> np.ndarray:
    """Count the occurrences of `codes` where `is_used`, without `np.bincount`'s 64-bit copy."""
    counts = np.zeros(type_count, np.int64)
    for event, code in enumerate(codes):
        if is_used[event]:
            counts[code] += 1
    return counts


@kernel
def _add_users_by_type(
    users: np.ndarray,
    codes: np.ndarray,
    is_used: np.ndarray,
    days: np.ndarray,
    row_by_code: np.ndarray,
    counts: np.ndarray,
) -> None:
    """Add distinct users to `counts`, of shape (types, days), from events sorted by user."""
    last_users = np.full(counts.shape, -1)
    for event, day in enumerate(days):
        row = row_by_code[codes[event]]
        if row >= 0 and is_used[event] and last_users[row, day] != users[event]:
            last_users[row, day] = users[event]
            counts[row, day] += 1


@kernel
def _group_sampled_events(
    users: np.ndarray,
    strengths: np.ndarray,
    days: np.ndarray,
    user_quantiles: np.ndarray,
    sampling_rates: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the sampled positive events, counting-sorted by day, and `indptr`."""
    is_sampled = np.zeros(len(days), np.bool_)
    indptr = np.zeros(len(sampling_rates) + 1, np.int64)
    for event, day in enumerate(days):
        if strengths[event] > 0 and user_quantiles[users[event]] <= sampling_rates[day]:
            is_sampled[event] = True
            indptr[day + 1] += 1
    indptr = indptr.cumsum()
    next_indices = indptr.copy()
    event_indices = np.empty(indptr[-1], np.int32)
    for event, day in enumerate(days):
        if is_sampled[event]:
            event_indices[next_indices[day]] = event
            next_indices[day] += 1
    return event_indices, indptr
