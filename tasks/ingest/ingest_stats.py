"""Per-ingest statistics in the ledger, aggregated for each release since the previous release."""

from collections import Counter
from datetime import UTC, datetime

import polars as pl

from nightrec.schemas import Accounting, columns
from nightrec.schemas.accounting import IngestSummary
from nightrec.tasks.event_store.ledger import IngestRecord, Ledger, load_ledger
from nightrec.tasks.ingest.staging import Staging, build_file_accounting
from nightrec.tasks.store import Store, releases

# These bound the ledger's size. Above _MAX_INGEST_RECORDS, the two oldest records are merged.
_MAX_INGEST_RECORDS = 200
_MAX_LISTED_FILES = 12
_MAX_LISTED_REASONS = 12
_ISO_DATE_LENGTH = len("2026-01-31")  # A release id starts with its date.


def summarize_staging(staging: Staging, kept_count: int) -> IngestRecord:
    """Build the record of an ingest that stored `kept_count` of the events in `staging`."""
    reasons = [pl.Series(columns.REASON, [], pl.String)]
    accounting_by_file = {}
    for file in staging.new_files:
        reasons += [block[columns.REASON] for block in file.quarantined_blocks]
        accounting_by_file[file.source.name] = build_file_accounting([file], file.valid_count)
    summary = IngestSummary(
        through=datetime.now(UTC),
        files=accounting_by_file,
        reasons=dict(pl.concat(reasons).value_counts().rows()),
    )
    record = IngestRecord(accounting=staging.build_accounting(kept_count), intake=summary)
    return _merge_records([record])  # This applies the limits on files and reasons.


def append_ingest_record(ledger: Ledger, record: IngestRecord) -> None:
    """Append `record` to `ledger.ingests`, unless the ingest read no file."""
    if record.accounting.files:
        ledger.ingests.append(record)
    if len(ledger.ingests) > _MAX_INGEST_RECORDS:
        ledger.ingests[:2] = [_merge_records(ledger.ingests[:2])]


def summarize_since_previous_release(
    store: Store, as_of: str, run_accounting: Accounting
) -> IngestRecord:
    """Merge the records of the ingests since the newest release before `as_of`.

    Args:
        store: The store of the ledger and the releases.
        as_of: The current run's date, in ISO 8601.
        run_accounting: The counts of the current run's ingest, the only source of the current file
            count.
    """
    since = _find_previous_report_time(store, as_of)
    ledger = load_ledger(store)
    records = ledger.ingests
    if since:
        records = [record for record in records if (record.intake.through or since) > since]
    merged = _merge_records(records)
    merged.intake.since = since
    merged.intake.through = merged.intake.through or since
    merged.intake.tables = ledger.table_accounting
    file_count = run_accounting.files + run_accounting.unchanged_files
    merged.accounting.unchanged_files = max(file_count - merged.accounting.files, 0)
    return merged


def _find_previous_report_time(store: Store, as_of: str) -> datetime | None:
    """Return the time through which the newest release before `as_of` reports ingests."""
    earlier_ids = [
        release_id
        for release_id in releases.list_base_releases(store)
        if release_id[:_ISO_DATE_LENGTH] < as_of
    ]
    manifest = releases.try_read_manifest(store, earlier_ids[-1]) if earlier_ids else None
    if not manifest:
        return None
    return manifest.intake.through or manifest.created


def _merge_records(records: list[IngestRecord]) -> IngestRecord:
    """Sum `records`, keeping the top _MAX_LISTED_FILES files and _MAX_LISTED_REASONS reasons."""
    files: dict[str, Accounting] = {}
    reason_counts = Counter[str]()
    for record in records:
        reason_counts += Counter(record.intake.reasons)
        for name, accounting in record.intake.files.items():
            files[name] = accounting.add_earlier_passes([files[name]] if name in files else [])
    ranked_names = sorted(files, key=lambda name: (-files[name].quarantined, -files[name].read))
    summary = IngestSummary(
        through=max(filter(None, (record.intake.through for record in records)), default=None),
        files={name: files[name] for name in sorted(ranked_names[:_MAX_LISTED_FILES])},
        reasons=dict(reason_counts.most_common(_MAX_LISTED_REASONS)),
    )
    total = Accounting().add_earlier_passes([record.accounting for record in records])
    return IngestRecord(accounting=total, intake=summary)
