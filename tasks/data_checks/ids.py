"""Metrics that detect a change in the meaning or format of user ids and item ids."""

from collections.abc import Callable
from functools import cache, partial
from statistics import median

from nightrec.schemas.checks import CheckKind
from nightrec.tasks.data_checks.alarms import Metric, Observation
from nightrec.tasks.data_checks.daily_log import DailyLog
from nightrec.tasks.data_checks.id_statistics import HitCount, IdColumn, IdStatistics
from nightrec.tasks.data_checks.reference import (
    adapt_min_ratio,
    estimate_baseline_count,
    get_reference_days,
)

MIN_REFERENCE_DAYS = 3
# A hit rate decays with the age of the history, as after a gap or while frozen, so reference
# days use an equally old history. The cap bounds the cost of an old alarm.
MAX_HISTORY_LAG_DAYS = 7
# A binomial count has a dispersion of 1 - p. The floor allows for the error of the estimated p.
MIN_SHARE_DISPERSION = 0.5
# Promotions and launches shift popularity, while wrong ids reduce its hit rates to zero. Their
# limit is therefore only this fraction of the others'.
POPULARITY_LIMIT_FRACTION = 0.4
# Below this baseline fraction of popular items, as in news, the metric is uninformative.
MIN_POPULAR_SHARE = 0.1

type Statistic = Callable[[int, int], HitCount]


class IdMetrics:
    """Compares each day's id hit rates with the baseline of the reference period.

    Args:
        max_drift: The value of `checks.max_drift`.
    """

    def __init__(self, daily: DailyLog, max_drift: float) -> None:
        self._daily = daily
        self._min_ratio = 1 - max_drift
        self._statistics = IdStatistics(daily)
        self._count_reformatted_ids = cache(self._statistics.count_reformatted_ids)
        self._observe_id_format = cache(self._compute_id_format_observation)

    def create_hit_rate_metrics(self) -> list[Metric]:
        """Create the metrics that compare each day's id hit rates with their baselines."""
        statistics = self._statistics
        popularity_min_ratio = POPULARITY_LIMIT_FRACTION * self._min_ratio

        def create_observer(
            statistic: Statistic,
            phrase: str,
            min_ratio: float = self._min_ratio,
            min_baseline_rate: float = 0.0,
        ) -> Callable[[int, int], Observation | None]:
            arguments = (cache(statistic), phrase, min_ratio, min_baseline_rate)
            return cache(partial(self._observe_hit_rate, *arguments))

        return [
            Metric(
                CheckKind.KNOWN_USERS,
                create_observer(
                    statistics.count_known_user_events, "events that are by known users"
                ),
                hint="Check whether the user ids changed.",
            ),
            Metric(
                CheckKind.KNOWN_ITEMS,
                create_observer(
                    statistics.count_known_item_events, "events that are on known items"
                ),
                is_persistent=True,
                hint="Check whether the item ids changed.",
            ),
            Metric(
                CheckKind.POPULAR_ITEMS,
                create_observer(
                    statistics.count_popular_item_events,
                    "events that are on recently popular items, beyond chance",
                    popularity_min_ratio,
                    MIN_POPULAR_SHARE,
                ),
                is_persistent=True,
                hint="Check whether the item ids now refer to other items.",
            ),
            Metric(
                CheckKind.REPEATS,
                create_observer(
                    statistics.count_repeats, "events that repeat a user's earlier item"
                ),
            ),
            Metric(
                CheckKind.SESSIONS,
                create_observer(
                    statistics.count_session_events,
                    "a user's consecutive events that are minutes apart, beyond chance",
                ),
                is_persistent=True,
                hint="Check whether events have the wrong users or times.",
            ),
            Metric(
                CheckKind.ITEM_PAIRS,
                create_observer(
                    statistics.count_known_item_pairs,
                    "a user's item pairs that recently occurred together, beyond chance",
                    popularity_min_ratio,
                ),
                hint="Check whether events have the wrong users or items.",
            ),
        ]

    def create_id_format_metric(self, column: IdColumn, history_start: int) -> Metric:
        """Create the metric that detects a change of the id format in `column`.

        Args:
            column: Whether to check the user ids or the item ids.
            history_start: The first day of the last accepted change of these ids, or 0. Ids first
                seen before `history_start` keep reappearing in the accepted format.
        """
        observe = partial(self._observe_id_format, column, history_start)
        if column == "user":
            return Metric(CheckKind.USER_IDS, observe)
        return Metric(CheckKind.ITEM_IDS, observe, is_persistent=True)

    def _observe_hit_rate(
        self,
        statistic: Statistic,
        phrase: str,
        min_ratio: float,
        min_baseline_rate: float,
        day: int,
        reference_end: int,
    ) -> Observation | None:
        user_counts = self._daily.user_counts
        if not user_counts[day]:
            return None
        reference_days = get_reference_days(user_counts, reference_end)
        if len(reference_days) < MIN_REFERENCE_DAYS:
            return None
        lag = min(day - 1 - reference_days[-1], MAX_HISTORY_LAG_DAYS)
        reference = {
            other: statistic(other, other - lag) for other in reference_days if other > lag
        }
        reference = {
            other: count for other, count in reference.items() if _get_max_excess_hits(count) > 0
        }
        current = statistic(day, reference_end)
        if len(reference) < MIN_REFERENCE_DAYS or _get_max_excess_hits(current) <= 0:
            return None

        typical_users = median(user_counts[reference_days].tolist())
        excess_sum = 0.0
        headroom_sum = 0.0
        for other, count in reference.items():
            weight = min(typical_users / user_counts[other], 1.0)  # Caps a busy day's influence.
            excess_sum += weight * (count.hits - count.chance)
            headroom_sum += weight * _get_max_excess_hits(count)
        baseline_rate = float(excess_sum / headroom_sum)
        if baseline_rate <= min_baseline_rate:
            return None
        history = {
            other: (count.hits - count.chance, baseline_rate * _get_max_excess_hits(count))
            for other, count in reference.items()
        }

        # A surge of new users dilutes every hit rate, but does not reduce the number of hits.
        weekday_users = estimate_baseline_count(user_counts, day, reference_days) or typical_users
        surge = max(int(user_counts[day]) / min(weekday_users, typical_users), 1.0)
        observed = current.hits - current.chance
        expected = baseline_rate * _get_max_excess_hits(current) / surge
        share = max(observed / _get_max_excess_hits(current), 0.0)
        description = f"has {share:.1%} of {phrase}, where {baseline_rate:.1%} is usual"
        dispersion = max(1 - baseline_rate, MIN_SHARE_DISPERSION)
        min_ratio = adapt_min_ratio(min_ratio, history)
        return Observation(observed, expected, min_ratio, dispersion, description, current.chance)

    def _compute_id_format_observation(
        self, column: IdColumn, history_start: int, day: int, reference_end: int
    ) -> Observation | None:
        """Observe the number of new ids of `day` that are not format variants of earlier ids."""
        if not self._daily.user_counts[day] or not reference_end:
            return None
        current = self._count_reformatted_ids(column, day, history_start, reference_end)
        # Case-sensitive ids, such as those in base 62, collide at a steady rate.
        reference = [
            self._count_reformatted_ids(column, other, history_start, other)
            for other in get_reference_days(self._daily.user_counts, reference_end)
        ]
        reformatted_count = sum(count.hits for count in reference)
        baseline_rate = 1 - reformatted_count / (sum(count.trials for count in reference) + 1)
        description = (
            f"has {current.trials:,} new {column} ids, of which {current.hits:,} are old ones in "
            "another letter case, or with other padding or a decimal point"
        )
        # The pseudo-count makes a day without new ids evidence of recovery.
        observed = current.trials - current.hits + 1
        expected = baseline_rate * current.trials + 1
        return Observation(observed, expected, self._min_ratio, MIN_SHARE_DISPERSION, description)


def _get_max_excess_hits(count: HitCount) -> float:
    """Return the upper bound on `count.hits` in excess of `count.chance`."""
    return count.trials - count.chance
