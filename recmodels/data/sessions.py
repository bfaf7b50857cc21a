"""Sessions: each user's positive events, split into visits and sorted by time."""

from dataclasses import dataclass

import numpy as np

SESSION_GAP_DAYS = 30 / (24 * 60)  # A longer gap ends a session of events with no session id.
# A longer gap ends a session even if the id is unchanged, since some trackers reuse an id for days.
MAX_SESSION_GAP_DAYS = 6 / 24
NO_SESSION = 0  # The session code of an event with no session id.
APPENDED_SESSION = 2**32 - 1  # The session code of the events of `UserBatch.append_events`.
_GAP_TOLERANCE_DAYS = 1e-10  # Under 10 microseconds. It absorbs the rounding of epoch days.
_MIN_ORDERED_FRACTION = 0.05  # Of the pairs of consecutive events within sessions.


@dataclass(frozen=True, eq=False)
class Sessions:
    """The sessions of a `UserBatch`, as parallel arrays in CSR layout.

    The events of session `i` are at `indptr[i]:indptr[i + 1]`, sorted by time and then by item.
    Sessions are sorted by row and then by their last event, so a row's newest session is its last.
    No session is empty, and an item may occur more than once in a session.

    Attributes:
        indptr: Int64 of shape (sessions + 1,): the offset of each session's events.
        rows: Int32 of shape (sessions,): each session's row in the batch.
        item: Int32 of shape (events,): the item's index in the catalogue.
        time: Float64 of shape (events,), in epoch days.
        strength: Float32 of shape (events,), always positive.
        event_type: Indices into the batch's `event_type_names`, of shape (events,). None if the
            batch has no event types.
        event_indices: Shape (events,): each event's index in the batch's per-event arrays.
    """

    indptr: np.ndarray
    rows: np.ndarray
    item: np.ndarray
    time: np.ndarray
    strength: np.ndarray
    event_type: np.ndarray | None
    event_indices: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def has_event_order(self) -> bool:
        """Whether the times order the events within sessions.

        This is false if the times are dates in any time zone, if nearly all sessions are baskets
        whose lines share one timestamp, and if no session has two events.
        """
        has_predecessor = np.ones(len(self.time), bool)
        has_predecessor[self.indptr[:-1]] = False
        gaps = np.diff(self.time, prepend=0)[has_predecessor]
        return bool(np.count_nonzero(gaps) > _MIN_ORDERED_FRACTION * len(gaps))


def split_into_sessions(
    rows: np.ndarray, time: np.ndarray, codes: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Group events into sessions, in the order that `Sessions` documents.

    Args:
        rows: The batch row of each event, of shape (events,).
        time: The time of each event in epoch days. Events with equal times retain their order.
        codes: The session code of each event, or None if every code is `NO_SESSION`.

    Returns:
        The permutation that sorts the events, and the CSR `indptr` of the sorted events.
    """
    order = np.lexsort((time, rows) if codes is None else (time, codes, rows))
    is_start = np.diff(rows[order], prepend=-1) != 0
    gaps = np.diff(time[order], prepend=0) - _GAP_TOLERANCE_DAYS
    if codes is None:
        is_start |= gaps > SESSION_GAP_DAYS
        return order, np.append(np.flatnonzero(is_start), len(order))

    sorted_codes = codes[order]
    is_start[1:] |= sorted_codes[1:] != sorted_codes[:-1]
    is_start |= gaps > np.where(sorted_codes == NO_SESSION, SESSION_GAP_DAYS, MAX_SESSION_GAP_DAYS)
    bounds = np.append(np.flatnonzero(is_start), len(order))
    last_events = order[bounds[1:] - 1]
    is_appended = codes[last_events] == APPENDED_SESSION
    session_order = np.lexsort((time[last_events], is_appended, rows[last_events]))
    lengths = np.diff(bounds)[session_order]
    indptr = np.append(0, np.cumsum(lengths))
    offsets = np.repeat(bounds[session_order] - indptr[:-1], lengths)
    return order[offsets + np.arange(len(order))], indptr
