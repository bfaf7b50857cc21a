"""A fold: the users, items and trends that were known at one cutoff."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl

from nightrec.recmodels.data.bot_detection import compute_user_weights, detect_bots
from nightrec.recmodels.data.catalogue import (
    AttributeTables,
    Catalogue,
    align_to_ids,
    extract_attributes,
)
from nightrec.recmodels.data.event_encoding import gather_in_blocks
from nightrec.recmodels.data.event_log import EventLog
from nightrec.recmodels.data.log_statistics import LogStatistics
from nightrec.recmodels.data.trends import Trends
from nightrec.recmodels.data.user_batch import BOT, DISLIKED, UserBatch
from nightrec.recmodels.data.vocabulary import UNKNOWN, lookup_indices
from nightrec.recmodels.kernels import Compute, kernel
from nightrec.schemas import columns
from nightrec.schemas.heuristics import FeedbackCounts

_MEDIAN_SAMPLE_EVENTS = 500_000  # The sample size for estimating the median strength.
_SESSION_SAMPLE_EVENTS = 100_000  # The sample size for deciding `has_sessions`.
_MAX_STRENGTH = 4.0  # After compression, which maps the median strength to 1.
_RECENT_HALF_LIFE_DAYS = 21.0  # Defines "recent" for features, at a time scale of 1.


@dataclass(frozen=True, eq=False)
class Fold:
    """All data that is available to a model at one cutoff, which is `users.cutoff_day`.

    Nothing in a fold depends on later events: a user or item first seen later has no index in the
    fold. Indices therefore differ from one fold to the next.

    Attributes:
        users: The users with an event before the cutoff, sorted by id, and their events. After
            `take`, and in a request, `users` contains only the selected rows.
        catalogue: The items, with their titles, categories and attributes.
        trends: Each item's popularity over time, without the events of bots.
        time_scale: The unitless factor that `scale_half_life` applies. The factor is 1 for a log
            whose lists remain valid for 14 days, less for a shorter horizon and more for a longer
            horizon.
        has_timestamps: Whether the log has times. If not, every event's time is the cutoff.
        n_users: The number of users in the complete fold, even if `users` is a subset.
        feedback_counts: The users and events that are excluded or down-weighted. None in a release
            of format 1 or 2.
        statistics: What reasons and similar items are verified against. Set only in a release,
            of format 2 or later.
        has_sessions: Whether the times order the events within `users.sessions`. False for a log
            with no times or with dates only, and in a release of format 1 or 2.
    """

    users: UserBatch
    catalogue: Catalogue
    trends: Trends
    time_scale: float
    has_timestamps: bool
    n_users: int
    feedback_counts: FeedbackCounts | None = None
    statistics: LogStatistics | None = None
    has_sessions: bool = False

    @classmethod
    def from_log(
        cls, log: EventLog, tables: AttributeTables, cutoff: float, time_scale: float = 1.0
    ) -> Self:
        """Build the fold of the events strictly before `cutoff`.

        Bots are flagged, and the strengths of users with an outlying influence are reduced.

        Args:
            log: The events, which may extend past the cutoff.
            tables: The item and user tables as they were known at the cutoff.
            cutoff: The exclusive upper bound of the event times, in epoch days.
            time_scale: The factor for all half-lives; see `Window.time_scale`.
        """
        item_ids = log.item_ids.filter(log.item_first_seen_times < cutoff)
        catalogue = Catalogue.from_table(item_ids, tables.items)
        users = _build_users(log, catalogue, tables, cutoff)
        is_bot = detect_bots(users, time_scale)
        weights = np.where(is_bot, 1, compute_user_weights(users, time_scale))
        users = _apply_user_limits(users, is_bot, weights)
        counts = _count_affected_feedback(users, is_bot, weights < 1, log.like_rating)
        trends = Trends.from_users(users.without_bots, time_scale)
        sample = users.without_bots.sample(_SESSION_SAMPLE_EVENTS, seed=0)
        return cls(
            users=users,
            catalogue=catalogue,
            trends=trends,
            time_scale=time_scale,
            has_timestamps=log.has_timestamps,
            n_users=len(users),
            feedback_counts=counts,
            has_sessions=sample.sessions.has_event_order,
        )

    def take(self, indices: np.ndarray | slice) -> Self:
        """Return the same fold with only the users at `indices`. Item indices do not change."""
        return replace(self, users=self.users.take(indices))

    def compute_statistics(self, compute: Compute) -> LogStatistics:
        """Compute the value of `statistics`. The fold must contain all its users."""
        time_scale = self.time_scale if self.has_timestamps else None
        return LogStatistics.from_users(self.users, time_scale, compute)

    @cached_property
    def without_bots(self) -> Self:
        """The fold that members are fitted on, in which bots have a row but no feedback.

        Lists are generated from the original fold, so a bot's list is still based on the bot's
        history.
        """
        return replace(self, users=self.users.without_bots)

    @property
    def is_discontinued(self) -> np.ndarray:
        """Booleans of shape (items,): whether the item is inferred to be discontinued.

        Nothing is inferred if the item table states the availability, because a gap in the events
        of an available item may be time out of stock.
        """
        if self.catalogue.has_availability:
            return np.zeros(self.users.n_items, bool)
        return self.trends.is_discontinued

    @cached_property
    def feedback_user_counts(self) -> np.ndarray:
        """The number of users who like or have disliked each item, of shape (items,).

        An item with only dislikes is not a cold-start item. This needs the complete fold.
        """
        disliked_items = self.users.build_flag_matrix(DISLIKED).indices
        return self.trends.users + np.bincount(disliked_items, minlength=self.users.n_items)

    @property
    def recent_half_life(self) -> float | None:
        """The decay half-life of recent-history features in days, or None without timestamps."""
        return self.scale_half_life(_RECENT_HALF_LIFE_DAYS)

    def scale_half_life(self, days: float | None) -> float | None:
        """Return `days` times `time_scale`.

        The result is None, meaning no decay, if `days` is None or zero or the log has no times.
        """
        if not days or not self.has_timestamps:
            return None
        return days * self.time_scale


def find_latest_context(log: EventLog, cutoff: float, names: Iterable[str]) -> dict[str, pl.Series]:
    """Return each user's last non-null value before `cutoff` in the context columns `names`.

    This value is a proxy for the context at scoring time, which is unknown.

    Returns:
        A series for each name, aligned with `log.user_ids`, and null for a user with no value.
    """
    latest_values = {}
    for name in names:
        is_usable = log.context[name].is_not_null().to_numpy() & (log.time < cutoff)
        events = _find_latest_events(log.users.indptr, log.time, is_usable)
        latest_values[name] = log.context[name].gather(pl.Series(events).replace(UNKNOWN, None))
    return latest_values


def _build_users(
    log: EventLog, catalogue: Catalogue, tables: AttributeTables, cutoff: float
) -> UserBatch:
    """Return the users with an event before `cutoff`, in the fold's user and item indices."""
    past = _reencode_event_types(log.users.filter_time_range(end=cutoff))
    log_indices = np.flatnonzero(log.user_first_seen_times < cutoff)
    ids = log.user_ids.gather(log_indices)
    context = find_latest_context(log, cutoff, log.context)
    attributes = {name: values.gather(log_indices) for name, values in context.items()}
    if tables.users is not None:
        attributes |= extract_attributes(align_to_ids(tables.users, columns.USER, ids))
    users = replace(
        past,
        ids=ids,
        rows=np.arange(len(log_indices), dtype=np.int32),
        n_items=len(catalogue.ids),
        indptr=np.append(past.indptr[log_indices], len(past.item)),
        item=gather_in_blocks(lookup_indices(catalogue.ids, log.item_ids), past.item),
        time=past.time if log.has_timestamps else np.full(len(past.time), cutoff),
        attributes=attributes,
    )
    return replace(users, strength=_compress_strengths(users))


def _apply_user_limits(users: UserBatch, is_bot: np.ndarray, weights: np.ndarray) -> UserBatch:
    """Return a copy of `users` with the `BOT` flags of `is_bot`, and scaled by `weights`.

    A strength is multiplied by the square root of its user's weight, so that a co-occurrence, which
    is a product of two strengths, is multiplied by the weight.
    """
    event_counts = np.diff(users.indptr)
    flags = users.flags
    if is_bot.any():
        flags = flags | np.repeat(np.where(is_bot, np.uint8(BOT), np.uint8(0)), event_counts)
    strength = np.repeat(np.sqrt(weights), event_counts)
    strength *= users.strength
    return replace(users, flags=flags, strength=strength)


def _count_affected_feedback(
    users: UserBatch, is_bot: np.ndarray, is_down_weighted: np.ndarray, like_rating: float | None
) -> FeedbackCounts:
    event_counts = np.diff(users.indptr)
    counts = FeedbackCounts(
        bot_users=int(is_bot.sum()),
        bot_events=int(event_counts[is_bot].sum()),
        down_weighted_users=int(is_down_weighted.sum()),
        down_weighted_events=int(event_counts[is_down_weighted].sum()),
    )
    if users.rating is not None and like_rating is not None:
        counts.like_rating = like_rating
        counts.low_rating_events = int((users.rating < like_rating).sum())
    return counts


def _reencode_event_types(users: UserBatch) -> UserBatch:
    """Restrict the event type names to the types in `users`, after that of `NO_EVENT_TYPE`."""
    if users.event_type is None:
        return users
    used_codes = pl.Series(users.event_type).unique()
    names = sorted({"", *(users.event_type_names[code] for code in used_codes)})
    new_codes = np.searchsorted(names, users.event_type_names)
    new_codes = new_codes.astype(np.min_scalar_type(len(names)))
    return replace(
        users, event_type=gather_in_blocks(new_codes, users.event_type), event_type_names=names
    )


def _compress_strengths(users: UserBatch) -> np.ndarray:
    """Return `sqrt(strength / median strength)` for `users`, clipped at `_MAX_STRENGTH`.

    Weights such as quantities span a far wider range than the preference that they express.
    """
    sample = users.sample(_MEDIAN_SAMPLE_EVENTS, seed=0).liked.data
    median = np.median(sample) if len(sample) else np.float32(1)
    strengths = users.strength / median
    np.sqrt(strengths, out=strengths)
    return np.minimum(strengths, _MAX_STRENGTH, out=strengths)


@kernel
def _find_latest_events(indptr: np.ndarray, time: np.ndarray, is_usable: np.ndarray) -> np.ndarray:
    """Return the index of each user's latest event that `is_usable` selects, or `UNKNOWN`."""
    latest = np.full(len(indptr) - 1, UNKNOWN)
    for user in range(len(latest)):
        for event in range(indptr[user], indptr[user + 1]):
            if is_usable[event] and (latest[user] == UNKNOWN or time[event] >= time[latest[user]]):
                latest[user] = event
    return latest
