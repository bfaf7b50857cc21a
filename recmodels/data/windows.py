"""The windows of walk-forward validation.

A window's length depends on the log's horizon, which is the validity period of a list. The horizon
is estimated from the age of items at interaction time, not from the length of the log. Windows are
aligned to a fixed calendar, so that consecutive runs reuse the same windows and cached fits.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from nightrec.recmodels.data.event_log import RANDOM_SPLIT_SPAN_DAYS, EventLog, from_epoch_days
from nightrec.recmodels.data.ground_truth import find_active_users, sample_window_interactions
from nightrec.schemas import ModelConfig

Stage = Literal["training", "tuning", "validation", "test", "final"]
"""The role of a window. Models and tuned settings are selected on `SELECTION_STAGES`."""

SELECTION_STAGES: tuple[Stage, ...] = ("tuning", "validation")
REFERENCE_HORIZON_DAYS = 14.0  # The horizon at which the time scale is 1.
# A window lasts at most this fraction of the log, so that the earliest of the five cutoffs has
# three windows of history before it.
WINDOWS_PER_LOG = 8

_PAST_STAGES: tuple[Stage, ...] = ("training", "training", "tuning", "validation", "test")
_MIN_WINDOWS_FOR_TUNING = 4
_MIN_RETURNING_USERS = 100  # A window with fewer returning users is lengthened if possible.
_MAX_IDLE_DAYS = 2  # If the last event is further from the cutoff, the windows end at its day.
# The maximum length of a window takes only these values, since a change invalidates every fit.
_WINDOW_LENGTHS_DAYS = (
    *(1, 2, 3, 4, 5, 6, 7, 10),
    *(days * 2**exponent for exponent in range(10) for days in (14, 21)),
)
# The start of a log is this quantile of its times, which ignores a few very old outliers.
_START_QUANTILE = 0.01
_START_SAMPLE_EVENTS = 1_000_000
_MINUTES_PER_DAY = 1440
_ROUNDING_TOLERANCE_DAYS = 1e-6

# Lists are generated daily, so no horizon is shorter than a day.
_HORIZONS_DAYS = (1.0, 2.0, 4.0, 7.0, REFERENCE_HORIZON_DAYS)
_HORIZON_SAMPLE_EVENTS = 2_000_000
_HORIZON_LOOKBACK_DAYS = 90  # Older events do not affect the horizon.
_MIN_ITEM_EVENTS = 20  # With fewer events, the first is a poor estimate of the item's launch.
_MIN_HORIZON_EVENTS = 200  # With fewer usable events, `REFERENCE_HORIZON_DAYS` is used.

type _Interval = tuple[float, float]


@dataclass(frozen=True)
class Window:
    """An evaluation time range, for models that are fitted on the events before `start`.

    Attributes:
        stage: The window's role. The `final` window is empty, and starts at the run's cutoff.
        start: The inclusive start in epoch days, which is the cutoff of the window's fold.
        end: The exclusive end in epoch days.
        time_scale: The log's horizon divided by `REFERENCE_HORIZON_DAYS`.
    """

    stage: Stage
    start: float
    end: float
    time_scale: float

    def __str__(self) -> str:
        if self.start <= RANDOM_SPLIT_SPAN_DAYS:  # The log has no timestamps.
            return self.stage
        return f"{self.stage} {from_epoch_days(self.start):%Y-%m-%d}"


def plan_windows(log: EventLog, cutoff: float, config: ModelConfig) -> list[Window]:
    """Return a run's windows, oldest first and ending with the `final` window.

    A window with no user to evaluate is omitted. With fewer than five windows the earlier stages
    are dropped, and with fewer than four the `tuning` stage too.

    Args:
        log: The events.
        cutoff: The run's cutoff in epoch days. Ignored if `log` has no timestamps.
        config: The config. If set, `evaluation.window_days` is the window length.
    """
    window_days = config.evaluation.window_days
    if not log.has_timestamps:
        cutoff = RANDOM_SPLIT_SPAN_DAYS
        window_days = None
    horizon_days = estimate_horizon_days(log)
    intervals = _plan_intervals(log, cutoff, window_days, horizon_days)
    if intervals and not window_days:
        # Longer windows raise the time scale. Shorter ones do not lower it, because preferences
        # do not change faster when the log is short.
        start, end = intervals[0]
        horizon_days = max(horizon_days, end - start)
    time_scale = horizon_days / REFERENCE_HORIZON_DAYS

    intervals = [
        (start, end)
        for start, end in intervals
        if len(sample_window_interactions(log, start, end, config).users)
    ]
    stages = list(_PAST_STAGES)
    if len(intervals) < _MIN_WINDOWS_FOR_TUNING:
        stages.remove("tuning")
    stages = stages[len(stages) - len(intervals) :]
    windows = [
        Window(stage, start, end, time_scale)
        for stage, (start, end) in zip(stages, intervals, strict=True)
    ]
    return [*windows, Window("final", cutoff, cutoff, time_scale)]


def estimate_horizon_days(log: EventLog) -> float:
    """Estimate the validity period of a list in days, from 1 to `REFERENCE_HORIZON_DAYS`.

    The estimate is the median item age at interaction time, rounded down to one of
    `_HORIZONS_DAYS`. The median is computed over the positive events in the second half of `log`
    that are within `_HORIZON_LOOKBACK_DAYS` of the last event.
    """
    step = _compute_sampling_step(log, _HORIZON_SAMPLE_EVENTS)
    is_positive = log.strength[::step] > 0
    if not log.has_timestamps or not is_positive.any():
        return REFERENCE_HORIZON_DAYS
    items = log.item[::step][is_positive]
    times = log.time[::step][is_positive]
    start = np.quantile(times, _START_QUANTILE)
    end = times.max()

    # An item that existed when the log began may be of any age.
    launch_times = log.item_first_seen_times.copy()
    warm_up_days = min((end - start) / WINDOWS_PER_LOG, REFERENCE_HORIZON_DAYS)
    launch_times[launch_times < start + warm_up_days] = -np.inf

    is_usable = times > max(end - _HORIZON_LOOKBACK_DAYS, (start + end) / 2)
    is_usable &= (step * np.bincount(items) >= _MIN_ITEM_EVENTS)[items]
    if np.count_nonzero(is_usable) < _MIN_HORIZON_EVENTS:
        return REFERENCE_HORIZON_DAYS
    item_ages = times[is_usable] - launch_times[items[is_usable]]
    median_age = np.quantile(item_ages, 0.5, method="lower")
    return max(days for days in _HORIZONS_DAYS if days <= max(median_age, 1))


@dataclass(frozen=True)
class _WindowCalendar:
    """A calendar that computes the bounds of windows of any length before `end`.

    Attributes:
        end: The latest end of a window, in epoch days.
        midnight_offset: The fraction of a UTC day at which the cutoff's local day begins.
        is_aligned: Whether windows of a day or longer lie on a fixed calendar.
    """

    end: float
    midnight_offset: float
    is_aligned: bool

    def get_interval(self, index: int, length_days: float) -> _Interval:
        """Return the start and end of the window at `index`, where 0 is the newest window."""
        if not self.is_aligned or length_days < 1:
            start = self.end - (index + 1) * length_days
            return float(start), float(self.end - index * length_days)
        stride_days = length_days
        if length_days % 7 == 0:
            # Otherwise all windows would start on one weekday, and models would overfit to it.
            stride_days += 1
        stride_count = (self.end - self.midnight_offset + _ROUNDING_TOLERANCE_DAYS) // stride_days
        end = (stride_count - index) * stride_days
        return float(end - length_days + self.midnight_offset), float(end + self.midnight_offset)


def _plan_intervals(
    log: EventLog, cutoff: float, window_days: float | None, horizon_days: float
) -> list[_Interval]:
    """Return up to five intervals that start after the first positive event, oldest first.

    If `window_days` is None, each interval lasts `horizon_days`. That length is reduced for a short
    log, and doubled while the newest interval has fewer than `_MIN_RETURNING_USERS` returning
    users.
    """
    is_positive = log.strength > 0
    first_time = float(log.time.min(where=is_positive, initial=np.inf))
    last_time = float(log.time.max(where=is_positive, initial=-np.inf))
    end = cutoff
    if cutoff - last_time > _MAX_IDLE_DAYS:
        end = cutoff - np.ceil(cutoff - last_time) + 1
    is_short_log = end - first_time < WINDOWS_PER_LOG
    if is_short_log:
        # Windows last less than a day, so the newest ends just after the last event.
        end = min(end, last_time + (last_time - first_time + 1e-3) / 100)
    midnight_offset = round(cutoff % 1 * _MINUTES_PER_DAY) / _MINUTES_PER_DAY
    calendar = _WindowCalendar(end, midnight_offset, is_aligned=not is_short_log)

    if window_days is None:
        step = _compute_sampling_step(log, _START_SAMPLE_EVENTS)
        sampled_times = np.append(log.time[::step][is_positive[::step]], last_time)
        log_days = float(end - np.quantile(sampled_times, _START_QUANTILE))
        max_days = _round_down_length(log_days / WINDOWS_PER_LOG)
        window_days = min(horizon_days, max_days)
        while window_days < max_days:
            newest_interval = calendar.get_interval(0, window_days)
            if _count_returning_users(log, *newest_interval) >= _MIN_RETURNING_USERS:
                break
            window_days = min(2 * window_days, max_days)

    indices = reversed(range(len(_PAST_STAGES)))
    intervals = [calendar.get_interval(index, window_days) for index in indices]
    return [(start, stop) for start, stop in intervals if start > first_time]


def _compute_sampling_step(log: EventLog, max_events: int) -> int:
    """Return the smallest slice step that selects at most `max_events` events."""
    return (len(log.time) + max_events - 1) // max_events


def _round_down_length(days: float) -> float:
    """Round `days` down to a value in `_WINDOW_LENGTHS_DAYS`. A value below 1 is unchanged."""
    return max((length for length in _WINDOW_LENGTHS_DAYS if length <= days), default=days)


def _count_returning_users(log: EventLog, start: float, end: float) -> int:
    is_returning = find_active_users(log, start, end) & (log.user_first_seen_times < start)
    return int(np.count_nonzero(is_returning))
