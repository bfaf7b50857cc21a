"""Checks of the fraction of quarantined rows in each checked day and each new delivery."""

from collections import Counter
from datetime import datetime

import polars as pl

from nightrec.schemas import columns, layout
from nightrec.schemas.checks import Check, CheckKind
from nightrec.tasks.data_checks.alarms import Finding, Metric, Observation
from nightrec.tasks.data_checks.daily_log import DailyLog
from nightrec.tasks.event_store.ledger import Ledger
from nightrec.tasks.ingest import quarantine
from nightrec.tasks.runtime import Run
from nightrec.tasks.store.parquet import read_parquet

# A file that is still being written ends in a bad row, however small it is.
MIN_BAD_ROWS = 3
# `logs.max_bad_share` is a hard limit, so the sequential test allows for no sampling noise.
_NEGLIGIBLE_DISPERSION = 1e-9
_MICROSECONDS_PER_DAY = 86_400e6
_EPOCH_DAYS = "epoch_days"
_ARRIVAL_TIME = "arrival_time"


class BadRowChecker:
    """Checks the fraction of quarantined rows. Corrected or removed log files are excluded."""

    def __init__(self, run: Run, ledger: Ledger) -> None:
        self._store = run.store
        self._max_share = run.config.logs.max_bad_share
        self._files = list({file.digest: file for file in ledger.files.values()}.values())
        time = pl.col(columns.TIME)
        is_not_replaced = [~time.is_between(*span, "left") for span in ledger.replaced]
        is_relevant = pl.all_horizontal(time < run.cutoff, *is_not_replaced).fill_null(True)
        frames = [
            read_parquet(run.store, layout.get_quarantine_key(file.digest))
            .filter(is_relevant)
            .with_columns(
                (time.dt.epoch("us") / _MICROSECONDS_PER_DAY).alias(_EPOCH_DAYS),
                pl.lit(file.arrived, pl.Datetime("us", "UTC")).alias(_ARRIVAL_TIME),
            )
            for file in self._files
            if ledger.quarantined.get(file.digest)
        ]
        self._rows = pl.concat(frames) if frames else None

    def create_metric(self, daily: DailyLog) -> Metric:
        """Create the metric that monitors the fraction of valid rows on each day of `daily`."""

        def observe_valid_fraction(day: int, _reference_end: int) -> Observation:
            min_ratio = 1 - self._max_share
            if self._rows is None:
                return Observation(1, 1, min_ratio, 1, "has no quarantined rows")
            start, end = daily.midnights[day : day + 2]
            bad_rows = self._rows.filter(pl.col(_EPOCH_DAYS).is_between(start, end, "left"))
            valid_count = int(daily.row_counts[day])
            description = f"has {bad_rows.height:,} quarantined rows"
            if bad_rows.height < MIN_BAD_ROWS:
                return Observation(1, 1, min_ratio, _NEGLIGIBLE_DISPERSION, description)
            if message := self._describe_excess_bad_rows(bad_rows, valid_count):
                description = f"has too many bad rows: {message.removesuffix('.')}"
            row_count = valid_count + bad_rows.height
            return Observation(
                valid_count, row_count, min_ratio, _NEGLIGIBLE_DISPERSION, description
            )

        return Metric(CheckKind.BAD_ROWS, observe_valid_fraction, is_persistent=True)

    def check_deliveries(
        self, first_checked_time: float, last_valid_arrival: datetime | None
    ) -> list[Finding]:
        """Check the quarantined rows that the daily metric does not cover, grouped by delivery.

        Args:
            first_checked_time: Rows with no timestamp, or a timestamp before this time in days
                since 1970, are checked.
            last_valid_arrival: Deliveries up to this time have passed or were accepted.
        """
        if self._rows is None:
            return []
        is_unchecked = (pl.col(_EPOCH_DAYS) < first_checked_time).fill_null(True)
        unchecked_rows = self._rows.filter(is_unchecked).drop_nulls(_ARRIVAL_TIME)
        valid_counts = Counter[datetime | None]()
        for file in self._files:
            valid_counts[file.arrived] += file.valid
        for (arrival,), bad_rows in unchecked_rows.group_by(_ARRIVAL_TIME, maintain_order=True):
            if last_valid_arrival and arrival <= last_valid_arrival:
                continue
            if message := self._describe_excess_bad_rows(bad_rows, valid_counts[arrival]):
                detail = f"In the delivery of {arrival:%Y-%m-%d %H:%M} UTC, {message}"
                return [Finding(Check.create(CheckKind.DELIVERY, passed=False, detail=detail))]
        return []

    def _describe_excess_bad_rows(self, bad_rows: pl.DataFrame, valid_count: int) -> str | None:
        """Return an error message if the fraction of `bad_rows` exceeds `logs.max_bad_share`."""
        if bad_rows.height < MIN_BAD_ROWS:
            return None
        return quarantine.describe_excess_bad_rows(
            self._store, bad_rows, bad_rows.height, valid_count, self._max_share
        )
