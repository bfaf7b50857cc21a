"""The sequential test that every daily check uses: a one-sided Poisson CUSUM.

A daily count below the limit increases the CUSUM statistic, and a count above the limit decreases
the statistic. One day can raise an alarm in a large log, while a small log needs several days. The
reference period is frozen on the first day with a positive statistic, so an anomalous day never
enters the reference period of the next day.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from datetime import date
from functools import lru_cache
from typing import NamedTuple

from scipy.special import lambertw

from nightrec.schemas.checks import Acceptance, Check, CheckKind
from nightrec.schemas.hints import Hint
from nightrec.tasks.data_checks.daily_log import DailyLog

REFERENCE_DAYS = 28
# The log-likelihood ratio that raises an alarm. It bounds the rate of false alarms at about one
# in 1,000 days for each check.
ALARM_THRESHOLD = 7.0
# After an accepted drop, the limit is at most this fraction of the accepted level.
MAX_RATIO_AFTER_ACCEPTANCE = 0.5
# Below this ratio, the alternative hypothesis of the test has a mean of practically zero.
_NEGLIGIBLE_RATIO = 0.02


class Observation(NamedTuple):
    """One day's count, and the count that the reference period predicts.

    Attributes:
        observed: The count in excess of `chance`.
        expected: The predicted count in excess of `chance`. Always positive.
        min_ratio: The lowest allowed value of `observed / expected`.
        dispersion: The count's variance divided by its mean. 1 is Poisson.
        description: A verb phrase that describes the day, such as "has 3 users".
        chance: The count that random ids would produce.
    """

    observed: float
    expected: float
    min_ratio: float
    dispersion: float
    description: str
    chance: float = 0.0

    @property
    def ratio(self) -> float:
        """`observed / expected`, and at least 0."""
        return max(self.observed / self.expected, 0.0)

    @property
    def recovery_ratio(self) -> float:
        """The ratio halfway between `min_ratio` and 1, the baseline."""
        return (1 + self.min_ratio) / 2

    def compute_log_likelihood_ratio(self) -> float:
        """Return the log-likelihood ratio of a drop, which is zero at `min_ratio`."""
        limit = self.min_ratio * self.expected
        if limit <= 0:
            return -math.inf
        slope = _compute_slope((limit + self.chance) / (self.expected + self.chance))
        return slope * (limit - self.observed) / self.dispersion


@lru_cache(maxsize=4096)
def _compute_slope(break_even_ratio: float) -> float:
    """Return log(baseline mean / lower mean) for two Poisson means.

    The lower mean is chosen so that both are equally likely at a count of `break_even_ratio` times
    the baseline mean. The result is the positive root of
    `(1 - exp(-slope)) / slope = break_even_ratio`.
    """
    inverse = 1 / min(break_even_ratio, 1 - 1e-4)
    if break_even_ratio < _NEGLIGIBLE_RATIO:
        return inverse
    return inverse + float(lambertw(-inverse * math.exp(-inverse)).real)


@dataclass(frozen=True)
class Metric:
    """A daily statistic that is monitored for a drop.

    Attributes:
        observe: Takes a day index and the exclusive end of that day's reference period. Returns an
            `Observation`, or None if the data is insufficient.
        is_persistent: Whether the failing days keep the alarm open after the feed recovers,
            because their events would corrupt the models.
        hint: A sentence on the likely cause of a failure.
    """

    kind: CheckKind
    observe: Callable[[int, int], Observation | None]
    is_persistent: bool = False
    hint: str = ""
    subject: str | None = None


class Finding(NamedTuple):
    """The result of one data check.

    Attributes:
        check: The `Check` record for the manifest and the report.
        since: The first failing day, or None if the failure has no date range.
        until: The exclusive end of the failing days.
        hint: A remedy that names a command or an option, for the run's error message.
    """

    check: Check
    since: date | None = None
    until: date | None = None
    hint: Hint = ""

    def to_acceptance(self) -> Acceptance | None:
        """Return an `Acceptance` of this failure, or None if it has no date range."""
        if self.since is None or self.until is None:
            return None
        return Acceptance(
            since=self.since, until=self.until, checks=[self.check.kind], subject=self.check.subject
        )


class _AcceptedLevel:
    """The reduced baseline that applies from an accepted drop until the metric recovers."""

    def __init__(self) -> None:
        self.ratio = 1.0
        self._cusum = 0.0

    def lower_ratio(self, ratio: float) -> None:
        self.ratio = min(self.ratio, ratio)
        self._cusum = ALARM_THRESHOLD

    def update(self, observation: Observation, is_accepted: bool) -> None:
        recovery_ratio = observation.recovery_ratio
        if is_accepted and observation.ratio < recovery_ratio:
            self.lower_ratio(observation.ratio)
        elif self._cusum > 0:
            self._cusum += observation._replace(
                min_ratio=recovery_ratio
            ).compute_log_likelihood_ratio()
            self._cusum = min(self._cusum, ALARM_THRESHOLD)
            if self._cusum <= 0:
                self.ratio = 1.0

    def rescale_observation(self, observation: Observation) -> Observation:
        if self.ratio == 1:
            return observation
        return observation._replace(
            expected=self.ratio * observation.expected,
            min_ratio=min(observation.min_ratio, MAX_RATIO_AFTER_ACCEPTANCE),
        )


class _SequentialTest:
    """The CUSUM of one metric, updated one day at a time.

    Attributes:
        onset: The first day of the current suspected drop, which ends the reference period.
        has_failed: Whether the current drop has reached ALARM_THRESHOLD.
        latest: The index, observation and applied limit of the last observed day.
    """

    def __init__(self, metric: Metric, daily: DailyLog) -> None:
        self._metric = metric
        self._daily = daily
        self._accepted_level = _AcceptedLevel()
        self._cusum = 0.0
        self.onset: int | None = None
        self.has_failed = False
        self.latest: tuple[int, Observation, float] | None = None

    def update(self, day: int, is_accepted: bool, is_checked: bool) -> None:
        """Add `day` to the CUSUM, which accumulates only if `is_checked` and not `is_accepted`."""
        observation = self._metric.observe(day, day if self.onset is None else self.onset)
        if observation is None and not self.has_failed:
            # In a short log, the frozen reference can be too short to ever yield an observation.
            observation = self._metric.observe(day, day)
        if observation is None:
            if is_accepted and self._daily.row_counts[day]:
                self._accepted_level.lower_ratio(0)  # The accepted change left nothing to measure.
            return
        self._accepted_level.update(observation, is_accepted)
        rescaled = self._accepted_level.rescale_observation(observation)
        self.latest = (day, observation, self._accepted_level.ratio * rescaled.min_ratio)
        self._cusum = min(self._cusum + rescaled.compute_log_likelihood_ratio(), ALARM_THRESHOLD)
        if self._cusum <= 0 or is_accepted or not is_checked:
            self._cusum = 0.0
            self.has_failed = False
            # A fault that starts in mid-day leaves that day above the limit. So a low day stays out
            # of the next day's reference.
            is_low = rescaled.observed < rescaled.recovery_ratio * rescaled.expected
            self.onset = day if is_low and not is_accepted else None
            return
        if self.onset is None:
            self.onset = day
        if self._cusum == ALARM_THRESHOLD:
            self.has_failed = True


def evaluate_metric(
    metric: Metric, daily: DailyLog, checked_days: range, acceptances: list[Acceptance]
) -> Finding:
    """Run the sequential test of `metric`, and return the finding for the last checked day.

    Args:
        metric: The statistic to test.
        daily: The log, aggregated by day.
        checked_days: The days that can increase the CUSUM statistic, as indices into `daily`.
        acceptances: The acceptances that cover this metric. Accepted days do not increase the CUSUM
            statistic.
    """
    # An accepted drop matters for as long as a reference period has days from before it.
    accepted_spans = [
        range(max(daily.get_day(acceptance.since), 0), daily.get_day(acceptance.until))
        for acceptance in acceptances
        if daily.get_day(acceptance.until) > checked_days.start - REFERENCE_DAYS
    ]
    first_day = min([checked_days.start, *(span.start for span in accepted_spans)])
    test = _SequentialTest(metric, daily)
    for day in range(first_day, checked_days.stop):
        is_accepted = any(day in span for span in accepted_spans)
        test.update(day, is_accepted, is_checked=day >= checked_days.start)
        if test.has_failed and metric.is_persistent:
            break

    if test.latest is None:
        reason = "The log has too few users or days for this check."
        return Finding(Check.create_skipped(metric.kind, reason, metric.subject))
    day, observation, min_ratio = test.latest
    sentences = [f"The day {daily.get_date(day)} {observation.description}."]
    if min_ratio < observation.min_ratio:
        sentences.append("The limit is lower than usual, because a drop was accepted.")
    since = None
    until = None
    if test.has_failed and test.onset is not None:
        since = daily.get_date(test.onset)
        until = daily.get_date(checked_days.stop)
        if test.onset < day:
            sentences.append(f"The drop began on {since}.")
        sentences.append(metric.hint)
    check = Check.create(
        metric.kind,
        metric.subject,
        passed=not test.has_failed,
        detail=" ".join(sentences).rstrip(),
        numbers={"level": observation.ratio, "least": min_ratio},
    )
    return Finding(check, since, until)
