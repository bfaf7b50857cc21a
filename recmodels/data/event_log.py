"""The event log of a run, as arrays whose order is independent of the input file order."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from functools import cached_property

import numpy as np
import polars as pl

from nightrec.recmodels.data.event_encoding import (
    BLOCK_SIZE,
    FLAGS_COLUMN,
    STRENGTH_COLUMN,
    argsort_by_user_and_item,
    compact_events,
    encode_event_types,
    encode_ids,
    gather_in_blocks,
    pop_column,
)
from nightrec.recmodels.data.orders import apply_returns, mark_repeated_order_lines
from nightrec.recmodels.data.ratings import (
    infer_like_rating,
    mark_low_ratings,
    select_earliest_ratings,
)
from nightrec.recmodels.data.user_batch import UserBatch
from nightrec.recmodels.kernels import kernel, split_into_slices
from nightrec.schemas import DataError, columns
from nightrec.schemas.config import EventsConfig

# In a log without timestamps, each user-item pair gets a random time within this many days of the
# epoch, so that a split by time is a random split.
RANDOM_SPLIT_SPAN_DAYS = 80.0
_DIGEST_FIELDS = ("time", "strength", "flags", "rating", "order", "session", "value")
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_SECONDS_PER_DAY = 86_400
_MICROSECONDS_PER_DAY = 86_400e6


def to_epoch_days(instant: datetime) -> float:
    """Convert a time-zone-aware datetime to fractional days since 1970-01-01 UTC."""
    return (instant - _EPOCH) // timedelta(microseconds=1) / _MICROSECONDS_PER_DAY


def from_epoch_days(days: float) -> datetime:
    """Convert fractional days since 1970-01-01 to a UTC datetime, rounded to the millisecond."""
    return _EPOCH + timedelta(seconds=round(days * _SECONDS_PER_DAY, 3))


@dataclass(frozen=True)
class EventLog:
    """All events of a run, as parallel arrays of shape (events,) sorted by user, item and time.

    Attributes:
        user_ids: The sorted vocabulary of users. A fold's vocabulary differs, because a fold ends
            at a cutoff.
        item_ids: The sorted vocabulary of items. A fold's item vocabulary also differs.
        user: Indices into `user_ids`, int32.
        item: Indices into `item_ids`, int32.
        time: Epoch days, float64. The times are random if `has_timestamps` is false.
        strength: The weight as positive feedback, float32. Zero for an impression, a return or a
            reversal.
        flags: The bit flags that `user_batch` defines, uint8.
        rating: Float32, NaN for an event with no rating. None if the log has no ratings.
        context: A text series for each context column.
        has_timestamps: Whether every event has a time.
        order: Hashes of the order ids, uint32, or `orders.NO_ORDER`. None if the log has none.
        event_type: Indices into `event_type_names`. None if the log has no event types.
        event_type_names: The sorted event types, in lower case.
        target_types: The event types that count as a hit, in lower case. None if all do.
        like_rating: The lowest rating that is a positive interaction, configured or inferred. None
            if the log has no ratings.
        session: Hashes of the session ids, uint32, or `NO_SESSION`. None if the log has none.
        value: The monetary value, float32, and zero if missing. None if the log has no values.
    """

    user_ids: pl.Series
    item_ids: pl.Series
    user: np.ndarray
    item: np.ndarray
    time: np.ndarray
    strength: np.ndarray
    flags: np.ndarray
    rating: np.ndarray | None = None
    context: dict[str, pl.Series] = field(default_factory=dict)
    has_timestamps: bool = True
    order: np.ndarray | None = None
    event_type: np.ndarray | None = None
    event_type_names: list[str] = field(default_factory=list)
    target_types: list[str] | None = None
    like_rating: float | None = None
    session: np.ndarray | None = None
    value: np.ndarray | None = None

    @property
    def shape(self) -> tuple[int, int]:
        """The number of users and the number of items."""
        return len(self.user_ids), len(self.item_ids)

    @classmethod
    def from_frame(
        cls, events: pl.DataFrame, config: EventsConfig | None = None, seed: int = 0
    ) -> EventLog:
        """Build a log from `events`, a frame with the schema of stored events."""
        config = config or EventsConfig()
        log = cls.from_daily_frames([compact_events(events, config)], seed, config.like_rating)
        return log.with_target(config)

    @classmethod
    def from_daily_frames(
        cls, frames: list[pl.DataFrame], seed: int, like_rating: float | None = None
    ) -> EventLog:
        """Build a log from each day's result of `compact_events`.

        Args:
            frames: One frame per day, oldest first. Columns are removed as they are converted, so
                that only about one column is duplicated in memory at any time.
            seed: Seeds the random times of a log without timestamps.
            like_rating: The value of `events.like_rating`. If None, it is inferred from the
                earliest ratings.
        """
        names = frames[0].columns
        users = encode_ids(pop_column(frames, columns.USER))
        items = encode_ids(pop_column(frames, columns.ITEM))
        permutation = argsort_by_user_and_item(users, items)
        user_ids = users.ids
        item_ids = items.ids
        user = gather_in_blocks(users.codes, permutation)
        item = gather_in_blocks(items.codes, permutation)
        del users, items

        def pop_sorted_array(name: str) -> np.ndarray:
            return gather_in_blocks(pop_column(frames, name).to_numpy(), permutation)

        has_timestamps = not any(frame[columns.TIME].has_nulls() for frame in frames)
        if has_timestamps:
            time = pop_sorted_array(columns.TIME) / _MICROSECONDS_PER_DAY
        else:
            time = _draw_random_times(user, item, seed)
        rating = pop_sorted_array(columns.RATING) if columns.RATING in names else None
        context = {
            name: pop_column(frames, name).gather(permutation).cast(pl.String)
            for name in names
            if name.startswith(columns.CONTEXT_PREFIX)
        }
        strength = pop_sorted_array(STRENGTH_COLUMN)
        flags = pop_sorted_array(FLAGS_COLUMN)
        if rating is not None:
            if like_rating is None:
                like_rating = infer_like_rating(select_earliest_ratings(rating, time))
            mark_low_ratings(rating, like_rating, strength, flags)
        if columns.QUANTITY in names:
            apply_returns(user, item, pop_sorted_array(columns.QUANTITY), strength, flags)
        order = None
        if columns.ORDER in names:
            order = pop_sorted_array(columns.ORDER)
            mark_repeated_order_lines(user, item, order, strength, flags)
        event_type = None
        event_type_names = []
        if columns.EVENT in names:
            event_types = encode_event_types(pop_column(frames, columns.EVENT))
            event_type = gather_in_blocks(event_types.codes, permutation)
            event_type_names = event_types.ids.to_list()
        return cls(
            user_ids=user_ids,
            item_ids=item_ids,
            user=user,
            item=item,
            time=time,
            strength=strength,
            flags=flags,
            rating=rating,
            context=context,
            has_timestamps=has_timestamps,
            order=order,
            event_type=event_type,
            event_type_names=event_type_names,
            like_rating=like_rating,
            session=pop_sorted_array(columns.SESSION) if columns.SESSION in names else None,
            value=pop_sorted_array(columns.VALUE) if columns.VALUE in names else None,
        )

    def with_target(self, config: EventsConfig) -> EventLog:
        """Return the same events, with `config.target` as the types that count as a hit."""
        return replace(self, target_types=config.get_target_types())

    @cached_property
    def users(self) -> UserBatch:
        """All users with all their events, in the log's indices and with an infinite cutoff."""
        user_count, item_count = self.shape
        row_bounds = np.arange(user_count + 1, dtype=np.int32)
        return UserBatch(
            ids=self.user_ids,
            rows=row_bounds[:-1],
            cutoff_day=np.inf,
            n_items=item_count,
            indptr=np.searchsorted(self.user, row_bounds),
            item=self.item,
            time=self.time,
            strength=self.strength,
            flags=self.flags,
            rating=self.rating,
            event_type=self.event_type,
            event_type_names=self.event_type_names,
            target_types=self.target_types,
            session=self.session,
        )

    @cached_property
    def user_first_seen_times(self) -> np.ndarray:
        """The time of each user's first event in epoch days, of shape (users,)."""
        return _find_first_times(self.user, self.time, len(self.user_ids))

    @cached_property
    def item_first_seen_times(self) -> np.ndarray:
        """The time of each item's first event in epoch days, of shape (items,)."""
        return _find_first_times(self.item, self.time, len(self.item_ids))

    def compute_prefix_digests(self, cutoffs: Iterable[float]) -> dict[float, str]:
        """Return a digest of the events before each of `cutoffs`, which are in epoch days.

        A digest is a sum of row hashes, so events at or after the cutoff do not change the digest.
        """
        hash_sums = dict.fromkeys(cutoffs, 0)
        user_hashes = self.user_ids.hash()
        item_hashes = self.item_ids.hash()
        fields = {name: getattr(self, name) for name in _DIGEST_FIELDS} | self.context
        fields = {name: values for name, values in fields.items() if values is not None}
        type_hashes = pl.Series(self.event_type_names, dtype=pl.String).hash()
        for block in split_into_slices(len(self.time), BLOCK_SIZE):
            rows = pl.DataFrame({name: values[block] for name, values in fields.items()})
            rows = rows.with_columns(
                user=user_hashes.gather(self.user[block]), item=item_hashes.gather(self.item[block])
            )
            if self.event_type is not None:  # The codes depend on later events, so hash the names.
                rows = rows.with_columns(event_type=type_hashes.gather(self.event_type[block]))
            row_hashes = rows.hash_rows().to_numpy()
            for cutoff in hash_sums:
                hash_sums[cutoff] += int(row_hashes @ (self.time[block] < cutoff))
        settings = f"{self.has_timestamps} {self.like_rating} {self.target_types} {list(fields)}"
        return {cutoff: f"{total % 2**64:x} {settings}" for cutoff, total in hash_sums.items()}


def require_positive_events(log: EventLog) -> EventLog:
    """Validate that `log` has an event with a positive strength, and return `log`.

    Raises:
        DataError: If no event has a positive strength, or none of those is a target.
    """
    if not (log.strength > 0).any():
        raise DataError(
            "No event counts as a positive interaction.",
            hint="Check the names under [events] against the log's event types, and like_rating "
            "against its ratings.",
        )
    if log.target_types and not log.users.is_target.any():
        raise DataError(
            f"No positive event has a type in events.target: {', '.join(log.target_types)}.",
            hint="Check events.target against the values of the column logs.event.",
        )
    return log


def _draw_random_times(user: np.ndarray, item: np.ndarray, seed: int) -> np.ndarray:
    """Draw a random time per `user`-`item` pair, so that a pair's events are in one split."""
    is_pair_start = (np.diff(user, prepend=-1) != 0) | (np.diff(item, prepend=-1) != 0)
    pair_indices = np.cumsum(is_pair_start) - 1
    del is_pair_start
    rng = np.random.default_rng(seed)
    return rng.uniform(0, RANDOM_SPLIT_SPAN_DAYS, pair_indices[-1] + 1)[pair_indices]


@kernel
def _find_first_times(codes: np.ndarray, times: np.ndarray, code_count: int) -> np.ndarray:
    first_times = np.full(code_count, np.inf)
    for event, code in enumerate(codes):
        first_times[code] = min(first_times[code], times[event])
    return first_times
