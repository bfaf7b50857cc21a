"""Ingest of the logs: adds the events of new files to the store, and accounts for every row."""

import contextlib
from datetime import UTC, date, datetime
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

import polars as pl

from nightrec.recmodels.kernels.compute import Compute
from nightrec.schemas import Accounting, Config, columns, layout
from nightrec.schemas.errors import ConfigError, CorruptDataError, DataError, MissingColumnError
from nightrec.schemas.hints import ConfigKey
from nightrec.schemas.parsing import ids
from nightrec.schemas.sources import SourceConfig
from nightrec.tasks.event_store import EventStore, event_rows
from nightrec.tasks.event_store.expiry import reopen_expired_sources
from nightrec.tasks.event_store.ledger import LastRow, Ledger, SourceFileRecord
from nightrec.tasks.event_store.removals import Exclusions
from nightrec.tasks.ingest import ingest_stats, quarantine
from nightrec.tasks.ingest.staging import Staging, select_last_row
from nightrec.tasks.readers.chunks import find_omitted_field_error
from nightrec.tasks.readers.source_discovery import list_sources
from nightrec.tasks.readers.sources import Source
from nightrec.tasks.runtime import progress
from nightrec.tasks.store import Store

# The sample of stored ids whose format is compared with that of the new ids.
_SPELLING_SAMPLE_DAYS = 4
_SPELLING_SAMPLE_ROWS_PER_DAY = 20_000
# About half of a day's write is spent waiting for the store.
_WRITERS_PER_THREAD = 2


class FileBatch(NamedTuple):
    """The files of one delivery that a single task ingests.

    Attributes:
        source_names: The names of the batch's sources, or None for all unread sources.
        arrival_time: The time of the delivery, equal for all batches of the delivery.
        is_first: Whether this batch is ingested before the other batches start.
    """

    source_names: list[str] | None
    arrival_time: datetime
    is_first: bool = False


def ingest_logs(config: Config, store: Store, batch: FileBatch | None = None) -> Accounting:
    """Add the events of new and changed log files to `store`.

    The files are recorded in the ledger last, so an interrupted ingest is completed on the next
    call.

    Args:
        config: Specifies the logs and their columns.
        store: The store to add the events to.
        batch: The files to read. Default: all unread files.

    Returns:
        The counts of the files and rows that were read.

    Raises:
        ConfigError: If the path or, at the first ingest, a column name is wrong.
        DataError: If the new events fail a check, in which case no event is stored. Also if a file
            cannot be read, in which case the events of the other files are stored first.
    """
    reopen_expired_sources(config, store)
    event_store = EventStore.open(store)
    batch = batch or FileBatch(None, datetime.now(UTC))
    ledger = event_store.ledger.model_copy(deep=True)
    ledger.record_ingest_settings(config)
    exclusions = Exclusions.from_store(config, store)
    sources = find_logs(config, event_store.ledger)
    with Staging(config, exclusions, sources, ledger, batch.source_names) as staging:
        if not event_store.ledger.column_mapping:
            require_events(staging)
        require_distinct_event_ids(staging)
        _require_consistent_id_format(event_store, staging)
        # With new parser options, the ledger drops the files that had bad rows, to reread them.
        stale_digests = event_store.ledger.quarantined.keys() - ledger.quarantined.keys()
        event_store.save_inventory(lambda current: current.record_ingest_settings(config))
        store.delete(map(layout.get_quarantine_key, sorted(stale_digests)))
        remove_truncated_rows(event_store, staging)

        def store_day(day: date | None) -> int:
            progress.set_detail(f"storing {day or 'the events'}")
            events = staging.read_events(day)
            return event_store.add_events(day, events) if events.height else 0

        writers = Compute(_WRITERS_PER_THREAD * staging.thread_count)
        kept_count = sum(writers.map(store_day, staging.list_days()))
        kept_count += deduplicate_event_ids(event_store, staging)
        record_files(event_store, staging, kept_count, batch.arrival_time)
        staging.raise_failures()
        return staging.build_accounting(kept_count)


def find_logs(config: Config, ledger: Ledger, path: str | None = None) -> list[Source]:
    """List the log's sources, except the store, the attribute tables and the unbiased sample.

    Log files may be rotated away, so after the first ingest a valid path may match no file.

    Args:
        config: Specifies the logs.
        ledger: Records whether the path has matched files before.
        path: A path to list in place of the config's logs.

    Raises:
        ConfigError: If the path matches no file, and is not known to be valid.
    """
    source_config = SourceConfig(path=path) if path else config.logs
    log_path = source_config.path
    table_paths = [table.path for table in (config.items, config.user_table) if table]
    sample_path = config.evaluation.unbiased_sample or ""
    sources = list_sources(source_config, ignore=[config.store, *table_paths, sample_path])
    if sources:
        return sources
    has_matched = log_path == ledger.path or any(fnmatch(name, log_path) for name in ledger.files)
    if ledger.column_mapping and (has_matched or Path(log_path).is_dir()):
        return []
    raise ConfigError(
        f"No file is at {log_path}.",
        hint="Correct logs.path. A relative path starts at the config's directory.",
    )


def require_events(staging: Staging) -> None:
    """Check that `staging` has events in a first ingest, before the column mapping is stored.

    Raises:
        ConfigError: If every file lacks a column, or a JSON field's name is wrong.
        DataError: If there is no event for another reason.
    """
    errors = [file.error for file in staging.files if file.error]
    has_events = any(
        file.valid_count + file.erased_count + file.expired_count
        for file in staging.files
        if not file.error
    )
    error = find_omitted_field_error(
        staging.omitted_fields, only_misspelt=has_events or bool(errors)
    )
    if error:
        raise ConfigError(error.message, hint=error.hint)
    if has_events:
        return
    if all(isinstance(file.error, MissingColumnError) for file in staging.files):
        raise ConfigError(errors[0].message, hint=errors[0].hint)
    staging.raise_failures()

    totals = staging.build_accounting(0)
    example = ""
    for file in staging.files:
        if file.quarantined_count:
            first_bad_row = quarantine.build_quarantine_table(file).head(1)
            example = f" For example, {quarantine.format_examples(first_bad_row)}."
            break
    raise DataError(
        f"The log at {staging.config.logs.display_name} is empty: of {totals.read:,} rows, "
        f"{totals.anonymous:,} have no user, {totals.filtered:,} are filtered out and "
        f"{totals.quarantined:,} are unreadable.{example}",
        hint=t"Check the export, the column names, logs.where and {ConfigKey('logs.time_format')}.",
    )


def require_distinct_event_ids(staging: Staging) -> None:
    """Check that `logs.event_id`, if set, uniquely identifies events.

    Raises:
        DataError: If over `logs.max_bad_share` of the rows have the same event id as a row of the
            same day that has another user or item.
    """
    logs = staging.config.logs
    if not logs.event_id:
        return
    row_count = 0
    conflict_count = 0
    for day in staging.list_days():
        events = staging.read_events(day).select(event_rows.IDENTITY_COLUMNS).drop_nulls()
        repeated = events.filter(pl.col(columns.EVENT_ID).is_duplicated()).unique()
        row_count += events.height
        conflict_count += repeated.height - repeated[columns.EVENT_ID].n_unique()
    if conflict_count > logs.max_bad_share * row_count:
        raise DataError(
            f"{conflict_count:,} of {row_count:,} rows share their `{logs.event_id}` with a row "
            "that has another user or item, so that column does not identify an event.",
            hint="If it identifies an order or a session, remove logs.event_id.",
        )


def _require_consistent_id_format(event_store: EventStore, staging: Staging) -> None:
    """Check that ids sampled from `staging` and `event_store` use a consistent id format.

    Only a sample is checked at ingest; a run checks all ids.
    """
    if staging.config.logs.join_spellings or not staging.id_samples:
        return
    samples = list(staging.id_samples)
    keys = event_store.list_keys()
    key_step = len(keys) // _SPELLING_SAMPLE_DAYS + 1
    for key in keys[::-key_step]:
        with contextlib.suppress(CorruptDataError):  # A run reports it.
            stored_ids = pl.DataFrame(event_store.read_file(key, [columns.USER, columns.ITEM]))
            row_step = stored_ids.height // _SPELLING_SAMPLE_ROWS_PER_DAY + 1
            samples.append(stored_ids.gather_every(row_step))
    sample = pl.concat(samples)
    ids.require_consistent_id_format("user", sample[columns.USER])
    ids.require_consistent_id_format("item", sample[columns.ITEM])


def remove_truncated_rows(event_store: EventStore, staging: Staging) -> None:
    """Remove from `event_store` the events that were parsed from a truncated last line.

    Such a line is recognized when a staged file extends the earlier file, and lacks that line's
    event.
    """
    for file in staging.files:
        if file.error:
            continue
        for last_row in file.continued_rows:
            _remove_truncated_row(event_store, staging, last_row)


def _remove_truncated_row(event_store: EventStore, staging: Staging, last_row: LastRow) -> None:
    day = last_row.time.date() if last_row.time else None
    stored_events = event_store.read_file(layout.get_events_key(day))
    if stored_events is None:
        return
    candidates = select_last_row(stored_events, last_row)
    truncated_events = event_rows.subtract_events(candidates, staging.try_read_events(day))
    if truncated_events.height:
        event_store.remove_events(day, truncated_events)


def deduplicate_event_ids(event_store: EventStore, staging: Staging) -> int:
    """Remove the events in `event_store` that repeat an event id of `staging` on another day.

    Returns:
        The change in the number of stored events, which is zero or negative.
    """
    days = staging.list_days()
    if not staging.config.logs.event_id or not days or not event_store.list_days():
        return 0
    event_ids = pl.concat(staging.read_events(day)[columns.EVENT_ID] for day in days)
    return event_store.deduplicate_across_days(event_ids, days)


def record_files(
    event_store: EventStore, staging: Staging, kept_count: int, arrived: datetime | None = None
) -> None:
    """Save the quarantined rows of `staging`, and record the staged files in the ledger as read.

    A file that failed is not recorded, and the record of a deleted file is removed.

    Args:
        event_store: The store, which already contains the staged events.
        staging: The staged files.
        kept_count: The number of staged events that were new to the store.
        arrived: The time of the delivery. Default: now.
    """
    arrived = arrived or datetime.now(UTC)
    files = [file for file in staging.files if not file.error]
    quarantine.save_quarantine(event_store.store, files)
    ingest_record = ingest_stats.summarize_staging(staging, kept_count)

    def update_ledger(ledger: Ledger) -> None:
        ledger.record_ingest_settings(staging.config)
        ingest_stats.append_ingest_record(ledger, ingest_record)
        records_by_digest = {record.digest: record for record in ledger.files.values()}
        for file in files:
            etag = file.source.etag
            if file.is_new:
                ledger.quarantined[file.digest] = file.quarantined_count
                records_by_digest[file.digest] = SourceFileRecord(
                    etag=etag,
                    digest=file.digest,
                    arrived=arrived,
                    valid=file.valid_count,
                    tail=file.last_row,
                )
            # A copy of an earlier file inherits that file's record.
            record = records_by_digest.get(file.digest)
            record = record or SourceFileRecord(etag=etag, digest=file.digest)
            ledger.files[file.source.name] = record.model_copy(
                update={"etag": etag, "mark": file.watermark}
            )
        names = (source.name for source in staging.sources)
        ledger.files = {name: ledger.files[name] for name in names if name in ledger.files}
        ledger.path = staging.config.logs.path

    event_store.save_inventory(update_ledger)
