"""Metrics of usable event volume: in total, by event type, and in active users."""

from functools import cache, partial

import numpy as np

from nightrec.schemas.checks import CheckKind
from nightrec.tasks.data_checks.alarms import Metric, Observation
from nightrec.tasks.data_checks.daily_log import DailyLog
from nightrec.tasks.data_checks.reference import (
    adapt_min_ratio,
    estimate_baseline_count,
    get_reference_days,
)

# Twice the Poisson variance, which allows for the error of the estimated baseline.
USER_COUNT_DISPERSION = 2.0
# A rarer type is not checked. So a value that identifies one user is never a check's subject.
MIN_TYPE_USERS_PER_DAY = 3


class VolumeMetrics:
    """Compares each day's counts with the baseline counts for the same weekday.

    A day without any row is evaluated only by the freshness check.

    Args:
        min_ratio: The value of `checks.min_volume`.
        ends_mid_day: Whether the last day of the log is incomplete.
    """

    def __init__(self, daily: DailyLog, min_ratio: float, ends_mid_day: bool) -> None:
        self._daily = daily
        self._min_ratio = min_ratio
        self._partial_day = len(daily.row_counts) - 1 if ends_mid_day else None

    def create_metrics(self) -> list[Metric]:
        """Create the metrics of volume, of active users, and of each event type's users."""
        daily = self._daily
        volume_hint = (
            "Only events with a positive weight count: check the export, the event types under "
            "[events], and the signs of the quantities."
        )
        observe_users = partial(self._observe_users, daily.user_counts, "active users")
        users_hint = "Check that logs.user still identifies each user."
        metrics = [
            Metric(CheckKind.VOLUME, cache(self._observe_pairs), hint=volume_hint),
            Metric(CheckKind.ACTIVE_USERS, cache(observe_users), hint=users_hint),
        ]
        if len(daily.type_user_counts) < 2:
            return metrics
        type_hint = "Check whether that event type was renamed, or is missing from the export."
        for name, counts in sorted(daily.type_user_counts.items()):
            if counts.max() >= MIN_TYPE_USERS_PER_DAY:
                observe = partial(self._observe_users, counts, f'users with a "{name}" event')
                metrics.append(
                    Metric(CheckKind.VOLUME, cache(observe), hint=type_hint, subject=name)
                )
        return metrics

    def _observe_pairs(self, day: int, reference_end: int) -> Observation | None:
        daily = self._daily
        reference_days = get_reference_days(daily.row_counts, reference_end)
        usual = estimate_baseline_count(daily.pair_counts, day, reference_days)
        expected = usual
        if day == self._partial_day and usual:
            expected *= self._estimate_elapsed_fraction(day, reference_days)
        if not daily.row_counts[day] or not expected:
            return None
        # Users arrive independently, but each one brings several pairs.
        pairs_per_user = usual / estimate_baseline_count(daily.user_counts, day, reference_days)
        observed = int(daily.pair_counts[day])
        min_ratio = self._get_min_ratio(daily.pair_counts, reference_days)
        description = (
            f"has {observed:,} pairs of user and item, where {expected:,.0f} are usual and the "
            f"limit is {min_ratio * expected:,.0f}"
        )
        dispersion = USER_COUNT_DISPERSION * pairs_per_user
        return Observation(observed, expected, min_ratio, dispersion, description)

    def _observe_users(
        self, counts: np.ndarray, noun: str, day: int, reference_end: int
    ) -> Observation | None:
        """Compare `counts` on `day` with the baseline, scaled to that day's total volume.

        A drop in total volume therefore raises a single alarm, and no alarm per event type.
        """
        daily = self._daily
        reference_days = get_reference_days(daily.row_counts, reference_end)
        baseline_pairs = estimate_baseline_count(daily.pair_counts, day, reference_days)
        if not baseline_pairs:
            return None
        volume_ratio = min(int(daily.pair_counts[day]) / baseline_pairs, 1.0)
        expected = volume_ratio * estimate_baseline_count(counts, day, reference_days)
        if not expected:
            return None
        observed = int(counts[day])
        min_ratio = self._get_min_ratio(counts, reference_days)
        description = (
            f"has {observed:,} {noun}, where {expected:,.0f} are usual at its volume and the "
            f"limit is {min_ratio * expected:,.0f}"
        )
        return Observation(observed, expected, min_ratio, USER_COUNT_DISPERSION, description)

    def _get_min_ratio(self, counts: np.ndarray, reference_days: list[int]) -> float:
        history = {
            day: (int(counts[day]), estimate_baseline_count(counts, day, reference_days))
            for day in reference_days
        }
        return adapt_min_ratio(self._min_ratio, history)

    def _estimate_elapsed_fraction(self, day: int, reference_days: list[int]) -> float:
        """Estimate the fraction of a day's pairs that precede the last event's time on `day`.

        The estimate is the median over `reference_days`.
        """
        daily = self._daily
        last_offset = np.float32(daily.last_event_times[day] - daily.midnights[day])
        samples = [daily.get_sample(other).pairs for other in reference_days]
        fractions = [np.mean(pairs.offsets <= last_offset) for pairs in samples if len(pairs.users)]
        return float(np.median(fractions))
