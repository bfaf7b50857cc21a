"""Reasons from a user's own events, such as "ordered 18 times, last on 3 November"."""

import re
from datetime import datetime
from functools import lru_cache
from zoneinfo import ZoneInfo

import numpy as np

from nightrec.recmodels.data import UNKNOWN, Fold, UserBatch
from nightrec.recmodels.data.user_batch import BOUGHT, SAME_ORDER
from nightrec.recmodels.kernels import Pairs, kernel
from nightrec.recmodels.rules.reasons import IN_HISTORY

# The verbs, strongest first, each with a pattern for the letters of its event types' names.
_TYPE_PATTERNS = {
    "bought": "buy|bought|purchased?|transaction",
    "ordered": "order(ed)?",
    "added to cart": "(add(ed)?to)?(cart|basket)",
    "liked": "liked?",
    "rated": "rated?|rating",
    "played": "play(ed)?",
    "watched": "watch(ed)?",
    "read": "read",
    "clicked": "click(ed)?",
    "viewed": "(page|product|item|detail)?view(ed|item)?",
    "sold": "sell|sold",
    "used": ".*",
}
_VERBS = tuple(_TYPE_PATTERNS)
_ORDERED_INDEX = _VERBS.index("ordered")  # Also for a positive quantity with no recognized type.
_USED_INDEX = _VERBS.index("used")

_MAX_DAYS_WITHOUT_YEAR = 300  # An older date is written with its year.
# Times are rounded down to quarter hours, since every UTC offset is a multiple of 15 minutes.
_QUARTER_HOURS_PER_DAY = 96
_SECONDS_PER_QUARTER_HOUR = 900


def describe_pair_events(fold: Fold, pairs: Pairs, timezone: str) -> tuple[np.ndarray, np.ndarray]:
    """Describe the positive events that each row of `pairs` has on its item.

    A text gives the number and the last date, in `timezone`, of the events with the strongest verb.
    The events of a holding that a reversal has ended are omitted.

    Returns:
        The indices of the pairs that have a positive event, and a text for each of those.
    """
    users = fold.users.without_reversed_events
    counts, last_times, verb_indices = _count_pair_events(
        users.indptr,
        (users.item, users.time, users.strength, users.flags, _get_event_verb_indices(users)),
        pairs.rows.astype(np.int64),
        pairs.items.astype(np.int32),
    )
    indices = np.flatnonzero(counts)
    if not len(indices):
        return indices, np.empty(0, object)
    # Formatting is slow and few values are distinct, so each distinct value is formatted once.
    codes, code_indices = np.unique(
        counts[indices] * len(_VERBS) + verb_indices[indices], return_inverse=True
    )
    phrases = [
        _format_count(code // len(_VERBS), _VERBS[code % len(_VERBS)], fold.has_timestamps)
        for code in codes.tolist()
    ]
    texts = np.array(phrases, object)[code_indices]
    if fold.has_timestamps:
        texts += _format_dates(last_times[indices], users.cutoff_day, timezone)
    # An unknown user's events come from the query, which gives neither a type nor a time.
    texts[users.rows[pairs.rows[indices]] == UNKNOWN] = IN_HISTORY
    return indices, texts


def is_purchase_type(event_type: str) -> bool:
    """Return whether the name `event_type`, in lower case, denotes a purchase or an order."""
    return _find_verb_index(event_type) <= _ORDERED_INDEX


def _get_event_verb_indices(users: UserBatch) -> np.ndarray:
    """Return the index in `_VERBS` of each event's type."""
    if users.event_type is None:
        return np.full(len(users.item), _USED_INDEX, np.uint8)
    verb_indices = np.array([_find_verb_index(name) for name in users.event_type_names], np.uint8)
    return verb_indices[users.event_type]


@lru_cache(1000)
def _find_verb_index(event_type: str) -> int:
    letters = "".join(filter(str.isalpha, event_type))
    matches = [bool(re.fullmatch(pattern, letters)) for pattern in _TYPE_PATTERNS.values()]
    return matches.index(True)


def _format_count(count: int, verb: str, has_date: bool) -> str:
    if count > 1:
        return f"{verb} {count:,} times, last" if has_date else f"{verb} {count:,} times"
    return verb if has_date else f"{verb} once"


def _format_dates(epoch_days: np.ndarray, cutoff_day: float, timezone: str) -> np.ndarray:
    quarter_hours = np.floor(epoch_days * _QUARTER_HOURS_PER_DAY + 1e-6).astype(np.int64)
    distinct, indices = np.unique(quarter_hours, return_inverse=True)
    needs_year = cutoff_day - distinct / _QUARTER_HOURS_PER_DAY > _MAX_DAYS_WITHOUT_YEAR
    dates = [
        _format_date(timezone, quarter_hour, with_year)
        for quarter_hour, with_year in zip(distinct.tolist(), needs_year.tolist(), strict=True)
    ]
    return np.array(dates, object)[indices]


@lru_cache(100_000)
def _format_date(timezone: str, quarter_hour: int, with_year: bool) -> str:
    date = datetime.fromtimestamp(_SECONDS_PER_QUARTER_HOUR * quarter_hour, ZoneInfo(timezone))
    text = f" on {date.day} {date:%B}"
    return f"{text} {date.year}" if with_year else text


@kernel
def _count_pair_events(
    indptr: np.ndarray, events: tuple, rows: np.ndarray, items: np.ndarray
) -> tuple:
    """Return the count, last time and verb index of each pair's events with the strongest verb.

    Only positive events count, and the lines of one order count once.
    """
    event_items, times, strengths, flags, event_verbs = events
    counts = np.zeros(len(rows), np.int64)
    last_times = np.zeros(len(rows))
    verbs = np.full(len(rows), _USED_INDEX, np.int64)
    for pair, row in enumerate(rows):
        start = indptr[row]
        end = indptr[row + 1]
        event = start + np.searchsorted(event_items[start:end], items[pair])
        is_order_counted = False
        while event < end and event_items[event] == items[pair]:
            if strengths[event] > 0:
                is_order_counted &= flags[event] & SAME_ORDER > 0
                verb = np.int64(event_verbs[event])
                if verb == _USED_INDEX and flags[event] & BOUGHT:
                    verb = np.int64(_ORDERED_INDEX)
                if verb < verbs[pair]:
                    verbs[pair] = verb
                    counts[pair] = 0
                    is_order_counted = False
                if verb == verbs[pair]:
                    counts[pair] += not is_order_counted
                    last_times[pair] = times[event]
                    is_order_counted = True
            event += 1
    return counts, last_times, verbs
