"""Counts of the item pairs that occur near each other in a session, or in a user's history."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from nightrec.recmodels.algorithms.sessions.log import SessionLog
from nightrec.recmodels.kernels import kernel

# The columns of `PairCounts.counts`, for a source item i and a target item j. A pair at a distance
# of d events in one session adds 1 / d to the first four.
FORWARD = 0  # j after i, with the long half-life.
BACKWARD = 1  # j before i, with the long half-life.
MEDIUM_TERM = 2  # Either order, with the medium half-life.
SHORT_TERM = 3  # Either order, with the short half-life.
SAME_SESSION = 4  # 1 / sqrt(the session's length) at any distance, with the long half-life.
OTHER_SESSION = 5  # 1 / sqrt(d) for different sessions of one user, with the long half-life.
USER_COUNT = 6  # The number of distinct users who have the pair in one session.
CHANNEL_COUNT = 7

HALF_LIVES = (60.0, 7.0, 1.0)  # Long, medium and short, in days at a time scale of 1.
MAX_PAIR_DISTANCE = 12  # In events. It makes the time linear in the number of events.
_BLEND_WEIGHTS = np.array([1, 0.7, 1, 1, 0.7, 0.3, 0], np.float32)
_SHRINKAGE = 1.0  # The pseudo-count in the denominator of each row of `build_covisitation`.


class PairCounts(NamedTuple):
    """The strongest targets of each source item.

    Attributes:
        blend: Items x items, with unsorted indices. A fixed weighted sum of the channels.
        counts: float32 of shape (blend.nnz, CHANNEL_COUNT), in the order of `blend.data`.
        totals: float32 of shape (items, CHANNEL_COUNT). The sums over all targets, even those
            that `blend` omits.
    """

    blend: sparse.csr_array
    counts: np.ndarray
    totals: np.ndarray

    def sum_blend_rows(self) -> np.ndarray:
        """Return the blended count of each source item over all targets."""
        return (self.totals * _BLEND_WEIGHTS).sum(axis=1)


def build_covisitation(
    log: SessionLog, neighbour_count: int = 50, min_user_count: int = 0
) -> sparse.csr_array:
    """Estimate which items follow each item.

    Args:
        log: The sessions.
        neighbour_count: The maximum number of entries in a row.
        min_user_count: How many distinct users must have a pair in one session. With 0, different
            sessions of one user suffice.

    Returns:
        A float32 items x items matrix with an empty diagonal. Entry (i, j) estimates the
        probability that a session with i continues with j. Recent, adjacent and forward pairs
        count most, so an entry does not imply that j ever came after i.
    """
    pairs = count_pairs(log.deduplicate_items(), neighbour_count)
    table = pairs.blend
    table.data /= (pairs.sum_blend_rows() + _SHRINKAGE).repeat(np.diff(table.indptr))
    table.data[pairs.counts[:, USER_COUNT] < min_user_count] = 0
    table.eliminate_zeros()
    table.sort_indices()
    return table


def count_pairs(log: SessionLog, neighbour_count: int) -> PairCounts:
    """Count the pairs of a deduplicated `log`, and retain `neighbour_count` targets for an item.

    The pairs of a user who has the source item in n sessions are divided by sqrt(n), which limits
    the influence of one account.
    """
    event_count = len(log.item)
    events_by_item = sparse.csr_array(
        (np.ones(event_count, bool), log.item, np.arange(event_count + 1)),
        (event_count, log.item_count),
    ).tocsc()
    pair_bounds = np.diff(events_by_item.indptr).astype(np.int64) * 2 * MAX_PAIR_DISTANCE
    indptr, indices, blend, counts, totals = _count_pairs(
        events_by_item.indptr.astype(np.int64),
        events_by_item.indices.astype(np.int64),
        np.column_stack([log.item, log.session, log.user[log.session]]).astype(np.int32),
        np.column_stack([log.compute_decay(days) for days in HALF_LIVES]),
        (np.diff(log.indptr) ** -0.5).astype(np.float32),
        neighbour_count,
        int(np.minimum(pair_bounds, neighbour_count).sum()),
    )
    entry_count = indptr[-1]
    arrays = (blend[:entry_count].copy(), indices[:entry_count].copy(), indptr)
    matrix = sparse.csr_array(arrays, (log.item_count, log.item_count))
    return PairCounts(matrix, counts[:entry_count].copy(), totals)


@kernel
def _count_pairs(
    item_indptr: np.ndarray,
    item_events: np.ndarray,
    events: np.ndarray,
    decays: np.ndarray,
    session_weights: np.ndarray,
    neighbour_count: int,
    capacity: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Accumulate one source item at a time. A row of `events` is an item, a session and a user."""
    item_count = len(item_indptr) - 1
    indptr = np.zeros(item_count + 1, np.int32)
    indices = np.empty(capacity, np.int32)
    blend = np.empty(capacity, np.float32)
    counts = np.empty((capacity, CHANNEL_COUNT), np.float32)
    totals = np.zeros((item_count, CHANNEL_COUNT), np.float32)
    # The accumulator has a slot for each target of the current source.
    slots = np.full(item_count, -1, np.int32)
    targets = np.empty(item_count, np.int32)
    sums = np.zeros((item_count, CHANNEL_COUNT), np.float32)
    for source in range(item_count):
        source_events = item_events[item_indptr[source] : item_indptr[source + 1]]
        target_count = _accumulate_targets(
            source_events, events, decays, session_weights, slots, targets, sums
        )
        scores = np.zeros(target_count, np.float32)
        for slot in range(target_count):
            for channel in range(CHANNEL_COUNT):
                scores[slot] += _BLEND_WEIGHTS[channel] * sums[slot, channel]
                totals[source, channel] += sums[slot, channel]
        entry = indptr[source]
        for rank, slot in enumerate(np.argsort(scores)[::-1]):
            if rank < neighbour_count:
                indices[entry] = targets[slot]
                blend[entry] = scores[slot]
                for channel in range(CHANNEL_COUNT):
                    counts[entry, channel] = sums[slot, channel]
                entry += 1
            slots[targets[slot]] = -1
        sums[:target_count] = 0
        indptr[source + 1] = entry
    return indptr, indices, blend, counts, totals


@kernel
def _accumulate_targets(
    source_events: np.ndarray,
    events: np.ndarray,
    decays: np.ndarray,
    session_weights: np.ndarray,
    slots: np.ndarray,
    targets: np.ndarray,
    sums: np.ndarray,
) -> int:
    """Add the pairs of one item's `source_events` to `sums`, and return the number of targets."""
    target_count = 0
    user_start = user_stop = 0
    last_user_starts = np.empty(
        min(len(slots), 2 * MAX_PAIR_DISTANCE * len(source_events)), np.int32
    )
    for index, event in enumerate(source_events):
        source, session, user = events[event, 0], events[event, 1], events[event, 2]
        if index == user_stop:
            user_start = index
            while user_stop < len(source_events) and events[source_events[user_stop], 2] == user:
                user_stop += 1
        user_weight = 1 / np.sqrt(user_stop - user_start)
        stop = min(event + MAX_PAIR_DISTANCE + 1, len(events))
        for other in range(max(event - MAX_PAIR_DISTANCE, 0), stop):
            target = events[other, 0]
            if events[other, 2] != user or target == source:
                continue
            if slots[target] < 0:
                slots[target] = target_count
                targets[target_count] = target
                last_user_starts[target_count] = -1
                target_count += 1
            slot = slots[target]
            distance = abs(other - event)
            long_decay = user_weight * decays[other, 0]
            if events[other, 1] != session:
                sums[slot, OTHER_SESSION] += long_decay / np.sqrt(distance)
                continue
            sums[slot, FORWARD if other > event else BACKWARD] += long_decay / distance
            sums[slot, MEDIUM_TERM] += user_weight * decays[other, 1] / distance
            sums[slot, SHORT_TERM] += user_weight * decays[other, 2] / distance
            sums[slot, SAME_SESSION] += long_decay * session_weights[session]
            sums[slot, USER_COUNT] += last_user_starts[slot] != user_start
            last_user_starts[slot] = user_start
    return target_count
