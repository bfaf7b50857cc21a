"""A batch of user histories: their events, and the sparse matrices that aggregate them."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import polars as pl
from scipy import sparse

from nightrec.recmodels.data.sessions import (
    APPENDED_SESSION,
    NO_SESSION,
    Sessions,
    split_into_sessions,
)
from nightrec.recmodels.data.vocabulary import UNKNOWN
from nightrec.recmodels.kernels import kernel, replace_values, to_canonical_csr

# The bit flags of an event. Releases store them, so their values are fixed.
SEEN = 1 << 0  # The item is excluded from the user's list, unless repeats are allowed.
SHOWN = 1 << 1  # An impression.
# It cancels the pair's earlier positive events. With `SEEN`, it is a low rating or a full return.
# Without `SEEN`, it is a reversal that ends a holding, which also makes the item listable again.
DISLIKED = 1 << 2
BOT = 1 << 3  # Set on every event of a user that `detect_bots` flagged.
BOUGHT = 1 << 4  # A purchase with a positive quantity.
RETURNED = 1 << 5  # A return that leaves the user with none of the item.
SAME_ORDER = 1 << 6  # A repeated line of the same item in one order.
IN_BASKET = 1 << 7  # An item of the query's basket, which is excluded even with repeats.

EVENT_FIELDS = ("item", "time", "strength", "flags")  # The per-event arrays that are never None.
EVENT_TYPE_FIELD = "event_type"
SESSION_FIELD = "session"
NO_EVENT_TYPE = 0  # In a fold, the code of an event with no type. Its name is empty.
MAX_HALVINGS = 40  # Decay stops after this many half-lives, so that a weight never reaches zero.
_APPENDED_EVENT_GAP_DAYS = 1e-9  # The time step that orders the events of `append_events`.


class _PositivePairs(NamedTuple):
    """The CSR structure of the positive user-item pairs, with four value arrays."""

    indptr: np.ndarray
    items: np.ndarray
    strengths: np.ndarray
    event_counts: np.ndarray
    ages: np.ndarray
    first_times: np.ndarray


@dataclass(frozen=True, eq=False)
class UserBatch:
    """The histories of a batch of users at a cutoff, with CSR matrices of shape (rows, items).

    A row is usually a user of the fold. Every other query is expressed as a pseudo-user, so that
    members and rules need only one input type:

    - an unknown user, from `create_unknown_users`, with a session added by `append_events`;
    - a basket, from `create_visitor_rows`, whose events have the flag `IN_BASKET`;
    - one item, from `create_single_item_rows`, for lists that are keyed by item;
    - a group of users, from `create_group_rows`, for lists that are keyed by group.

    The events are parallel arrays sorted by row, item and time. The events of row `i` are at
    `indptr[i]:indptr[i + 1]`. Most members need only the matrices, such as `liked`.

    Attributes:
        ids: Text of shape (rows,): the id of each row's user, item or group.
        rows: Int32 of shape (rows,): the user's index in the complete fold, and so in a `PerUser`
            array. `UNKNOWN` for a pseudo-user.
        cutoff_day: The cutoff in epoch days, which are fractional days since 1970-01-01 UTC.
        n_items: The number of items in the catalogue.
        indptr: Int64 of shape (rows + 1,): the offset of each row's events.
        item: Int32 of shape (events,): the item's index in the catalogue.
        time: Float64 of shape (events,), in epoch days.
        strength: Float32 of shape (events,): the unitless weight as positive feedback. In a fold,
            the strength is 1 for the median pair and at most 4. Zero for an impression, dislike,
            return or reversal.
        flags: Uint8 of shape (events,): bit flags such as `SEEN` and `SHOWN`.
        rating: Float32 of shape (events,) on the log's scale, NaN for an event with no rating.
            None if the log has no ratings.
        attributes: A series of shape (rows,) for each feature of the user table, and the latest
            value of each context column. A missing value is null.
        hidden: Shape (rows, items). If set, `hidden` overrides the seen items derived from `flags`.
        rule_attributes: A frame of (rows,) values under names such as `user.region`. If set, the
            list rules read these values instead of the values stored in the release. A null is a
            given value, which fails a rule.
        row_type: How the rules read a row. For `user`, `ids` are user ids, or null. For `visitor`,
            they identify something else, such as an item, and the list is for an unknown user.
            For `group`, the list is for all users who have the row's `rule_attributes`.
        event_type: Unsigned integers of shape (events,): indices into `event_type_names`. None if
            the log has no event types, and in a release of format 1 or 2.
        event_type_names: The sorted event types, in lower case.
        target_types: The event types that count as a hit, in lower case. None if all do.
        session: Uint32 of shape (events,): a hash of the session id, or `NO_SESSION`. None if no
            event has a session id.
    """

    ids: pl.Series
    rows: np.ndarray
    cutoff_day: float
    n_items: int
    indptr: np.ndarray
    item: np.ndarray
    time: np.ndarray
    strength: np.ndarray
    flags: np.ndarray
    rating: np.ndarray | None = None
    attributes: dict[str, pl.Series] = field(default_factory=dict)
    hidden: sparse.csr_array | None = None
    rule_attributes: pl.DataFrame | None = None
    row_type: Literal["user", "visitor", "group"] = "user"
    event_type: np.ndarray | None = None
    event_type_names: list[str] = field(default_factory=list)
    target_types: list[str] | None = None
    session: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def stored_event_fields(self) -> tuple[str, ...]:
        """The names of the per-event arrays that a release stores."""
        optional_fields = (EVENT_TYPE_FIELD, SESSION_FIELD)
        return EVENT_FIELDS + tuple(
            name for name in optional_fields if getattr(self, name) is not None
        )

    def create_unknown_users(self, ids: pl.Series) -> Self:
        """Return a row for each of `ids` at the same cutoff, with no events and null attributes."""
        row_count = len(ids)
        return replace(
            self.take(slice(0)),
            ids=ids,
            rows=np.full(row_count, UNKNOWN, np.int32),
            indptr=np.zeros(row_count + 1, np.int64),
            attributes={name: values.clear(row_count) for name, values in self.attributes.items()},
            hidden=None,
            rule_attributes=None,
            row_type="user",
        )

    def create_visitor_rows(self, ids: pl.Series) -> Self:
        """Return rows like those of `create_unknown_users`, for `ids` that are not user ids."""
        return replace(self.create_unknown_users(ids), row_type="visitor")

    def create_single_item_rows(self, ids: pl.Series, items: np.ndarray) -> Self:
        """Return a batch with one pseudo-user for each of `items`: a basket of only that item.

        Args:
            ids: The item ids, of shape (rows,).
            items: The catalogue indices of `ids`, stored as the result's `item`.
        """
        baskets = self.create_visitor_rows(ids)
        return baskets.append_events(np.arange(len(items)), items, SEEN | IN_BASKET)

    def create_group_rows(self, groups: pl.Series, rule_columns: list[str]) -> Self:
        """Return a batch with one pseudo-user, which has no events, for each of `groups`.

        Args:
            groups: The groups' values, of shape (rows,).
            rule_columns: The column names under which the list rules read a row's value, such as
                `user.region`. Empty for groups of items.
        """
        rows = self.create_visitor_rows(groups)
        if not rule_columns:
            return rows
        rule_attributes = pl.DataFrame(dict.fromkeys(rule_columns, groups))
        return replace(rows, rule_attributes=rule_attributes, row_type="group")

    def append_events(self, event_rows: np.ndarray, items: np.ndarray, flags: int = SEEN) -> Self:
        """Return a copy with untyped events of strength 1 appended at the cutoff, and no ratings.

        A row's new events form a session of their own, which is the row's newest.

        Args:
            event_rows: The batch row of each new event, in ascending order.
            items: The item index of each new event, oldest first within a row.
            flags: The flags of all new events.
        """
        count = len(items)
        later_event_counts = np.searchsorted(event_rows, event_rows, "right") - 1 - np.arange(count)
        new_events = {
            "item": items,
            "time": self.cutoff_day - _APPENDED_EVENT_GAP_DAYS * later_event_counts,
            "strength": np.ones(count),
            "flags": np.full(count, flags),
            EVENT_TYPE_FIELD: np.full(count, NO_EVENT_TYPE),
            SESSION_FIELD: np.full(count, APPENDED_SESSION),
        }
        old_events = {name: getattr(self, name) for name in self.stored_event_fields}
        old_events.setdefault(SESSION_FIELD, np.full(len(self.item), NO_SESSION, np.uint32))
        events = {}
        for name, values in old_events.items():
            events[name] = np.append(values, new_events[name].astype(values.dtype))
        order = np.lexsort((events["item"], np.append(self.get_event_rows(), event_rows)))
        indptr = self.indptr + np.searchsorted(event_rows, np.arange(len(self) + 1))
        sorted_events: dict[str, Any] = {name: values[order] for name, values in events.items()}
        return replace(self, indptr=indptr, rating=None, **sorted_events)

    def take(self, indices: np.ndarray | slice) -> Self:
        """Return the rows at `indices`, in that order."""
        starts = self.indptr[:-1][indices]
        event_counts = self.indptr[1:][indices] - starts
        indptr = np.append(0, np.cumsum(event_counts))
        events = np.repeat(starts - indptr[:-1], event_counts) + np.arange(indptr[-1])
        return replace(
            self,
            ids=self.ids[indices],
            rows=self.rows[indices],
            indptr=indptr,
            **self._select_events(events),
            attributes={name: values[indices] for name, values in self.attributes.items()},
            rule_attributes=None if self.rule_attributes is None else self.rule_attributes[indices],
            hidden=None if self.hidden is None else self.hidden[indices],
        )

    def filter_time_range(self, start: float = -np.inf, end: float = np.inf) -> Self:
        """Return the same rows with the events in [start, end) epoch days, and `end` as cutoff."""
        is_in_range, indptr = _mask_time_range(self.indptr, self.time, start, end)
        if indptr[-1] == len(is_in_range):
            return replace(self, cutoff_day=end)
        return replace(self, cutoff_day=end, indptr=indptr, **self._select_events(is_in_range))

    def has_events_between(self, start: float, end: float) -> np.ndarray:
        """Return booleans of shape (rows,): whether the row has an event in [start, end)."""
        _, indptr = _mask_time_range(self.indptr, self.time, start, end)
        return np.diff(indptr) > 0

    def sample(self, event_budget: int, seed: int, cost_per_row: int = 0) -> Self:
        """Return random rows, in their original order, with about `event_budget` events in total.

        Args:
            event_budget: The target number of events. A batch within the budget is returned as is.
            seed: The random seed.
            cost_per_row: The fixed cost of each row in events, added to the row's event count.
        """
        if len(self.item) + cost_per_row * len(self) <= event_budget:
            return self
        permutation = np.random.default_rng(seed).permutation(len(self))
        cumulative_costs = (np.diff(self.indptr)[permutation] + cost_per_row).cumsum()
        row_count = np.searchsorted(cumulative_costs, event_budget) + 1
        del cumulative_costs
        return self.take(np.sort(permutation[:row_count]))

    @cached_property
    def liked(self) -> sparse.csr_array:
        """The positive interactions, float32 of shape (rows, items).

        A pair's value is the largest `strength` among the events after the pair's last `DISLIKED`
        event.
        """
        pairs = self._positive_pairs
        return sparse.csr_array((pairs.strengths, pairs.items, pairs.indptr), self._matrix_shape)

    @property
    def is_appended(self) -> np.ndarray:
        """Booleans of shape (events,): whether `append_events` added the event."""
        if self.session is None:
            return np.zeros(len(self.item), bool)
        return self.session == APPENDED_SESSION

    @property
    def is_target(self) -> np.ndarray:
        """Booleans of shape (events,): whether the event is positive, and one of `target_types`."""
        is_positive = self.strength > 0
        if self.target_types is None:
            return is_positive
        return is_positive & self._match_event_types(self.target_types)

    @property
    def has_several_event_types(self) -> bool:
        """Whether the fold has two event types or more, besides that of `NO_EVENT_TYPE`."""
        return sum(map(bool, self.event_type_names)) > 1

    def restrict_to_types(self, type_names: list[str]) -> Self:
        """Return the batch with zero strength for events whose type is not in `type_names`."""
        return replace(self, strength=self.strength * self._match_event_types(type_names))

    def restrict_to_targets(self) -> Self:
        """Return the batch with zero strength outside `is_target`, so that `liked` has the hits."""
        if self.target_types is None:
            return self
        return self.restrict_to_types(self.target_types)

    @property
    def counts(self) -> sparse.csr_array:
        """The number of positive events of each pair, with the entries and shape of `liked`."""
        return replace_values(self.liked, self._positive_pairs.event_counts)

    @cached_property
    def ages(self) -> sparse.csr_array:
        """Days since each pair's last positive event, with the entries and shape of `liked`."""
        return replace_values(self.liked, self._positive_pairs.ages)

    @property
    def first_times(self) -> sparse.csr_array:
        """Each pair's first positive event in epoch days, with the entries and shape of `liked`."""
        return replace_values(self.liked, self._positive_pairs.first_times)

    @cached_property
    def seen(self) -> sparse.csr_array:
        """A binary matrix (rows, items) of the items that a list without repeats excludes."""
        if self.hidden is not None:
            return self.hidden
        return self.without_reversed_events.build_flag_matrix(SEEN)

    @property
    def is_reversal(self) -> np.ndarray:
        """Booleans of shape (events,): whether the event is a reversal that ends a holding."""
        return self.flags & (SEEN | DISLIKED) == DISLIKED

    @property
    def without_reversed_events(self) -> Self:
        """The batch with zero strength and flags for the events before a pair's last reversal."""
        is_reversal = self.is_reversal
        if not is_reversal.any():
            return self
        is_retained = ~_mask_reversed_events(self.indptr, self.item, is_reversal)
        return replace(self, strength=self.strength * is_retained, flags=self.flags * is_retained)

    @cached_property
    def permanently_excluded(self) -> sparse.csr_array:
        """A binary matrix (rows, items) of the items that are excluded even with repeats.

        These are the items in the basket, and the items that were returned and not repurchased.
        """
        if not (self.flags & (RETURNED | IN_BASKET)).any():
            return sparse.csr_array(self._matrix_shape, dtype=np.float32)
        # Between boolean matrices, `a > b` means "a and not b".
        returned = (self.without_reversed_events.build_flag_matrix(RETURNED) > 0) > (self.liked > 0)
        return to_canonical_csr(returned + (self.build_flag_matrix(IN_BASKET) > 0))

    def get_excluded_items(self, repeats: bool) -> sparse.csr_array:
        """Return `permanently_excluded` if `repeats` is true, and `seen` otherwise."""
        return self.permanently_excluded if repeats else self.seen

    @cached_property
    def without_bots(self) -> Self:
        """A copy of the batch with the strength, flags and ratings of bot events cleared."""
        is_bot_event = (self.flags & BOT) > 0
        if not is_bot_event.any():
            # A copy, because caching `self` would make a reference cycle that is freed late.
            return replace(self)
        rating = self.rating
        if rating is not None:
            rating = np.where(is_bot_event, np.float32("nan"), rating)
        return replace(
            self,
            strength=np.where(is_bot_event, 0, self.strength),
            flags=np.where(is_bot_event, 0, self.flags),
            rating=rating,
        )

    def build_flag_matrix(self, flags: int) -> sparse.csr_array:
        """Return a binary matrix (rows, items) of the pairs with an event that matches `flags`."""
        indptr, items = _collect_flagged_pairs(self.indptr, self.item, (self.flags & flags) > 0)
        return sparse.csr_array(
            (np.ones(len(items), np.float32), items, indptr), self._matrix_shape
        )

    def apply_decay(self, half_life: float | None) -> sparse.csr_array:
        """Return `liked`, halved for every `half_life` days of age. None means no decay."""
        if half_life is None:
            return self.liked
        weights = self.compute_decay_weights(half_life)
        weights *= self.liked.data
        return replace_values(self.liked, weights)

    def compute_decay_weights(self, half_life: float) -> np.ndarray:
        """Return `2 ** (-age / half_life)` for each stored entry of `liked`, with both in days."""
        exponents = self.ages.data / np.float32(-half_life)
        np.maximum(exponents, -MAX_HALVINGS, out=exponents)
        return np.exp2(exponents, out=exponents)

    def get_event_rows(self) -> np.ndarray:
        """Return the batch row of each event, as int32 of shape (events,)."""
        return np.repeat(np.arange(len(self), dtype=np.int32), np.diff(self.indptr))

    def sequences(self) -> pl.DataFrame:
        """Return the positive events, sorted by row and time.

        Returns:
            The columns `user` (the batch row), `item` (the item index) and `time` (epoch days).
        """
        events = pl.DataFrame({"user": self.get_event_rows(), "item": self.item, "time": self.time})
        return events.filter(self.strength > 0).sort("user", "time", "item")

    @cached_property
    def sessions(self) -> Sessions:
        """The positive events, grouped by session id or else split at gaps of over 30 minutes.

        Their order is meaningful only if `Fold.has_sessions` is true.
        """
        events = np.flatnonzero(self.strength > 0)
        rows = self.get_event_rows()[events]
        codes = None if self.session is None else self.session[events]
        order, indptr = split_into_sessions(rows, self.time[events], codes)
        events = events[order]
        return Sessions(
            indptr=indptr,
            rows=rows[order[indptr[:-1]]],
            item=self.item[events],
            time=self.time[events],
            strength=self.strength[events],
            event_type=None if self.event_type is None else self.event_type[events],
            event_indices=events,
        )

    def count_ratings(self) -> int:
        """Return the number of events that have a rating."""
        if self.rating is None:
            return 0
        return len(self.rating) - int(np.isnan(self.rating).sum())

    def get_last_ratings(self) -> sparse.csr_array:
        """Return each pair's last rating, of shape (rows, items). A zero is a stored entry."""
        rating = np.empty(0, np.float32) if self.rating is None else self.rating
        indptr, items, values = _collect_last_ratings(
            self.indptr, self.item, rating, self.count_ratings()
        )
        return sparse.csr_array((values, items, indptr), self._matrix_shape)

    def _match_event_types(self, type_names: list[str]) -> np.ndarray:
        """Return whether each event's type is in `type_names`. All true if the log has no types."""
        if self.event_type is None:
            return np.ones(len(self.item), bool)
        return np.isin(self.event_type_names, type_names)[self.event_type]

    def _select_events(self, selection: np.ndarray) -> dict[str, Any]:
        """Return the per-event fields by name, indexed by `selection`."""
        fields = {name: getattr(self, name)[selection] for name in self.stored_event_fields}
        fields["rating"] = None if self.rating is None else self.rating[selection]
        return fields

    @property
    def _matrix_shape(self) -> tuple[int, int]:
        return len(self), self.n_items

    @cached_property
    def _positive_pairs(self) -> _PositivePairs:
        events = (self.item, self.time, self.strength, self.flags)
        return _PositivePairs(*_aggregate_positive_pairs(self.indptr, events, self.cutoff_day))


@kernel
def _mask_time_range(
    indptr: np.ndarray, time: np.ndarray, start: float, end: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the mask of the events in [start, end), and the `indptr` of those events."""
    is_in_range = (time >= start) & (time < end)
    new_indptr = np.zeros(len(indptr), np.int64)
    for row in range(len(indptr) - 1):
        new_indptr[row + 1] = new_indptr[row] + is_in_range[indptr[row] : indptr[row + 1]].sum()
    return is_in_range, new_indptr


@kernel
def _mask_reversed_events(
    indptr: np.ndarray, item: np.ndarray, is_reversal: np.ndarray
) -> np.ndarray:
    """Return the mask of the events that precede an `is_reversal` event of the same pair."""
    is_reversed = np.zeros(len(item), np.bool_)
    for row in range(len(indptr) - 1):
        for event in range(indptr[row + 1] - 1, indptr[row], -1):
            if item[event - 1] == item[event]:
                is_reversed[event - 1] = is_reversal[event] or is_reversed[event]
    return is_reversed


@kernel
def _aggregate_positive_pairs(
    indptr: np.ndarray, events: tuple[np.ndarray, ...], cutoff_day: float
) -> tuple[np.ndarray, ...]:
    """Aggregate `events` by user-item pair, and return the fields of `_PositivePairs`."""
    item, time, strength, flags = events
    pair_indptr = np.zeros(len(indptr), np.int32)
    items = np.empty_like(item)
    first_times = np.empty_like(time)
    strengths, counts, ages = np.empty((3, len(item)), np.float32)
    size = 0
    for row in range(len(indptr) - 1):
        for event in range(indptr[row], indptr[row + 1]):
            has_entry = size > pair_indptr[row] and items[size - 1] == item[event]
            if flags[event] & DISLIKED:
                if has_entry:  # A dislike cancels the pair's earlier positive events.
                    size -= 1
            elif strength[event] > 0:
                if not has_entry:
                    items[size] = item[event]
                    first_times[size] = time[event]
                    strengths[size] = 0
                    counts[size] = 0
                    size += 1
                strengths[size - 1] = max(strengths[size - 1], strength[event])
                counts[size - 1] += 1
                ages[size - 1] = cutoff_day - time[event]
        pair_indptr[row + 1] = size
    return (
        pair_indptr,
        items[:size],
        strengths[:size],
        counts[:size],
        ages[:size],
        first_times[:size],
    )


@kernel
def _collect_flagged_pairs(
    indptr: np.ndarray, item: np.ndarray, is_flagged: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Return the CSR `indptr` and `indices` of the pairs with an `is_flagged` event."""
    pair_indptr = np.zeros(len(indptr), np.int32)
    items = np.empty_like(item)
    size = 0
    for row in range(len(indptr) - 1):
        for event in range(indptr[row], indptr[row + 1]):
            if is_flagged[event] and (size == pair_indptr[row] or items[size - 1] != item[event]):
                items[size] = item[event]
                size += 1
        pair_indptr[row + 1] = size
    return pair_indptr, items[:size]


@kernel
def _collect_last_ratings(
    indptr: np.ndarray, item: np.ndarray, rating: np.ndarray, rating_count: int
) -> tuple[np.ndarray, ...]:
    """Return the CSR `indptr`, `indices` and `data` of each pair's last rating."""
    pair_indptr = np.zeros(len(indptr), np.int32)
    items = np.empty(rating_count, np.int32)
    values = np.empty(rating_count, np.float32)
    if rating_count == 0:  # `rating` may then be empty.
        return pair_indptr, items, values
    size = 0
    for row in range(len(indptr) - 1):
        for event in range(indptr[row], indptr[row + 1]):
            if not np.isnan(rating[event]):
                if size == pair_indptr[row] or items[size - 1] != item[event]:
                    size += 1
                items[size - 1] = item[event]
                values[size - 1] = rating[event]
        pair_indptr[row + 1] = size
    return pair_indptr, items[:size], values[:size]
