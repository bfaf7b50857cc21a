"""Loading a run's point-in-time data: the events before `as_of`, and each cutoff's tables."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

import polars as pl

from nightrec.recmodels.data import AttributeTables, EventLog, from_epoch_days, to_epoch_days
from nightrec.recmodels.data.event_encoding import compact_events
from nightrec.recmodels.data.event_log import require_positive_events
from nightrec.recmodels.data.windows import Window, plan_windows
from nightrec.recmodels.members import Size
from nightrec.recmodels.rules.notes import describe_absent_targets, describe_unused_settings
from nightrec.recmodels.rules.policy import Policy
from nightrec.recmodels.shelves.validation import check_shelf_inputs
from nightrec.recmodels.training import TrainingPlan
from nightrec.schemas import Accounting, ConfigError, DataError, columns, dates
from nightrec.schemas.hints import Option
from nightrec.schemas.parsing import ids
from nightrec.schemas.parsing.events import normalize_stored_events
from nightrec.schemas.sources import SourceConfig
from nightrec.tasks.dataset.capacity import check_capacity
from nightrec.tasks.dataset.table_history import TableHistory
from nightrec.tasks.event_store import EventStore
from nightrec.tasks.event_store.removals import Exclusions
from nightrec.tasks.ingest.staging import Staging
from nightrec.tasks.readers.source_discovery import list_sources
from nightrec.tasks.runtime import CachedResult, Run, compute_cached, pipeline_task, progress


@dataclass(frozen=True)
class Dataset:
    """References to a run's cached data, with the metadata required for planning.

    Attributes:
        accounting: The row counts of this run's ingest, by outcome.
        events: All events before the run's cutoff.
        prefix_digests: For each window's start and end in epoch days, a digest of the events before
            that time. A result keyed by such a digest is reused when only later events change.
        size: The counts of events, users and items.
        has_timestamps: Whether the log has a time column.
        last_event_time: The time of the last event, or None if the log has no timestamps.
        windows: The windows in time order. The last element is the final window.
        tables: The attribute tables by window start.
        policy: The list rules, with the attributes that the rules read.
        unbiased_sample: The events of evaluation.unbiased_sample, if any are before the cutoff.
        snapshot_keys: The snapshot that is current for each attribute table.
        late_tables: The tables whose current snapshot was taken after the run's date.
        unfit_values: The number of values that do not fit their type, for each column with any.
        notes: Notes for the manifest.
    """

    accounting: Accounting
    events: CachedResult[EventLog]
    prefix_digests: dict[float, str]
    size: Size
    has_timestamps: bool
    last_event_time: datetime | None
    windows: list[Window]
    tables: dict[float, CachedResult[AttributeTables]]
    policy: CachedResult[Policy]
    unbiased_sample: CachedResult[EventLog] | None
    snapshot_keys: dict[str, str]
    late_tables: list[str]
    unfit_values: dict[str, int]
    notes: list[str]

    @property
    def references(self) -> list[CachedResult]:
        """Every cached result that the dataset refers to."""
        references: list[CachedResult] = [self.events, self.policy, *self.tables.values()]
        if self.unbiased_sample:
            references.append(self.unbiased_sample)
        return references


class _EmptySampleError(Exception):
    """The unbiased sample has no event before the run's cutoff."""


@pipeline_task("Load and split by time", needs="sample")
def load_dataset(run: Run, accounting: Accounting) -> Dataset:
    """Read the events before the run's date, and plan the windows.

    Raises:
        DataError: If no event precedes the run's date, or an attribute table matches no id of the
            log.
        ConfigError: If the log exceeds the memory budget, or the unbiased sample is missing.
    """
    events = _cache_input(run, _read_events, is_large=True)
    log = events.load(run)
    check_shelf_inputs(run.config, log)
    windows = plan_windows(log, to_epoch_days(run.cutoff), run.config)
    history = TableHistory(run)
    notes = history.validate_ids(log)
    tables = {window.start: _cache_input(run, _read_tables, events, window) for window in windows}
    policy = _cache_input(run, _read_policy, events)
    notes += describe_unused_settings(run.config, log.item_ids, tables[windows[-1].start].load(run))
    unfit_values = history.count_unfit_values(policy.load(run))
    notes += _describe_unfit_values(unfit_values)
    unbiased_sample = None
    if run.config.evaluation.unbiased_sample:
        try:
            unbiased_sample = _cache_input(run, _read_unbiased_sample, events, is_large=True)
        except _EmptySampleError:
            notes.append("The unbiased sample is not used: it has no event before the run's date.")
    notes += describe_absent_targets(log)
    notes += _describe_split_limits(log, windows)
    size = Size(len(log.time), *log.shape)
    progress.report_finding(
        f"As of {run.as_of} there are {size.events:,} events "
        f"of {size.users:,} users on {size.items:,} items."
    )
    boundaries = {boundary for window in windows for boundary in (window.start, window.end)}
    return Dataset(
        accounting=accounting,
        events=events,
        prefix_digests=log.compute_prefix_digests(boundaries),
        size=size,
        has_timestamps=log.has_timestamps,
        last_event_time=from_epoch_days(float(log.time.max())) if log.has_timestamps else None,
        windows=windows,
        tables=tables,
        policy=policy,
        unbiased_sample=unbiased_sample,
        snapshot_keys=history.current_keys,
        late_tables=history.late_tables,
        unfit_values=unfit_values,
        notes=notes,
    )


def _cache_input[Value](
    run: Run, read: Callable[..., Value], *args: Any, is_large: bool = False
) -> CachedResult[Value]:
    """Call `read(run, *args)`, and cache the result by content hash until the run ends."""
    return compute_cached(
        run, read, run, *args, by_content=True, retention="delete", is_large=is_large
    )


def _describe_unfit_values(counts: dict[str, int]) -> list[str]:
    if not counts:
        return []
    descriptions = ", ".join(f"{count:,} in {column}" for column, count in counts.items())
    return [
        f"Values that do not fit their column's type are treated as null: {descriptions}. To "
        "change a type, set `types` in that section."
    ]


def _describe_split_limits(log: EventLog, windows: list[Window]) -> list[str]:
    notes = []
    if not log.has_timestamps:
        notes.append("The log has no times, so the split is random and says nothing of trends.")
    if len(windows) < 3:  # Validation, test and final.
        notes.append("Too few users return for a validation window, so no model is chosen on one.")
    if len(windows) < 2:
        notes.append("No user returns in the newest events, so there is no test and no metrics.")
    return notes


def _read_events(run: Run) -> EventLog:
    config = run.config
    event_store = EventStore.open(run.store)
    minimum_size = Size(event_store.estimate_event_count(run.cutoff), users=1, items=1)
    check_capacity(run, minimum_size, TrainingPlan.from_config(config))
    first_day = config.retention.get_first_training_day(run.as_of)
    start_time = dates.get_day_start(first_day, "UTC") if first_day else None

    def compact_day(events: pl.DataFrame) -> pl.DataFrame:
        return compact_events(normalize_stored_events(events, config.logs), config.events)

    daily_frames = event_store.load_days(run.cutoff, compact_day, run.compute, start_time)
    if not daily_frames:
        raise DataError(
            f"The log has no event before {run.as_of}.",
            hint=t"Run again with {Option('as_of', 'latest')}.",
        )
    log = EventLog.from_daily_frames(daily_frames, config.seed, config.events.like_rating)
    ids.require_consistent_id_format("user", log.user_ids)
    ids.require_consistent_id_format("item", log.item_ids)
    return require_positive_events(log.with_target(run.config.events))


def _read_policy(run: Run, log: EventLog) -> Policy:
    return TableHistory(run).build_policy(log)


def _read_tables(run: Run, log: EventLog, window: Window) -> AttributeTables:
    return TableHistory(run).build_tables(window, log)


def _read_unbiased_sample(run: Run, log: EventLog) -> EventLog:
    """Read `evaluation.unbiased_sample`, with the columns and event settings of `log`."""
    path = run.config.evaluation.unbiased_sample or ""
    sources = list_sources(SourceConfig(path=path))
    if not sources:
        raise ConfigError(f"No file is at {path}.", hint="Correct evaluation.unbiased_sample.")
    exclusions = replace(Exclusions.from_store(run.config, run.store), first_day=None)
    with Staging(run.config, exclusions, sources) as staging:
        for file in staging.files:
            if file.error:
                raise file.error
            if file.quarantined_count:
                raise DataError(
                    f"{file.source.name} has {file.quarantined_count} bad rows.",
                    hint="Correct them: every row of the unbiased sample must be valid.",
                )
        is_before_cutoff = (pl.col(columns.TIME) < run.cutoff).fill_null(True)
        daily_frames = [
            staging.read_events(day).filter(is_before_cutoff) for day in staging.list_days()
        ]
    if all(frame.is_empty() for frame in daily_frames):
        raise _EmptySampleError
    events = normalize_stored_events(pl.concat(daily_frames), run.config.logs)
    settings = run.config.events.model_copy(update={"like_rating": log.like_rating})
    return EventLog.from_frame(events, settings)
