"""The tasks that ingest the logs and the attribute tables."""

import contextlib
from datetime import UTC, datetime
from itertools import batched

from nightrec.schemas import Accounting, ConfigError, DataError
from nightrec.tasks.event_store import ledger
from nightrec.tasks.ingest.logs import FileBatch, find_logs, ingest_logs
from nightrec.tasks.ingest.snapshots import require_rule_columns, take_snapshots
from nightrec.tasks.runtime import (
    CachedResult,
    Run,
    compute_cached,
    get_tracker,
    pipeline_task,
    progress,
    resolve_references,
    wait_for_result,
    workers,
)

_MAX_BATCHES = 64


def ingest_new_data(run: Run) -> Accounting:
    """Ingest all new data, first in parallel batches if Dask workers can read the files."""
    require_rule_columns(run.config)
    now = datetime.now(UTC)
    batch_results = []
    if "files" in get_tracker().backend.readable_inputs:
        batch_results = _ingest_in_batches(run, now)
    accounting = ingest_sources(run, batch_results, now)
    outcomes = ", ".join(
        f"{count:,} {outcome}"
        for outcome, count in accounting.get_outcome_counts().items()
        if count
    )
    progress.report_finding(
        f"New files: {accounting.files:,}, beside {accounting.unchanged_files:,} unchanged. "
        f"Rows: {outcomes or 'none'}."
    )
    return accounting


@pipeline_task("Ingest files")
def ingest_files(run: Run, batch: FileBatch) -> CachedResult[Accounting]:
    """Ingest the files of `batch`. File errors are deferred to `ingest_sources`."""
    return compute_cached(run, _ingest_batch, run, batch, by_content=True, retention="delete")


@pipeline_task("Ingest and validate", needs="files")
def ingest_sources(
    run: Run,
    batch_results: list[CachedResult[Accounting]] | None = None,
    now: datetime | None = None,
) -> Accounting:
    """Validate the remaining new files, store their events, and snapshot the tables.

    Args:
        run: The current run.
        batch_results: The results of `ingest_files`, which are added to the returned counts.
        now: The ingest time that those batches used.
    """
    earlier_passes = resolve_references(run, batch_results or [])
    accounting = ingest_logs(run.config, run.store, FileBatch(None, now) if now else None)
    take_snapshots(run.config, run.store)
    return accounting.add_earlier_passes(earlier_passes)


def _ingest_in_batches(run: Run, now: datetime) -> list[CachedResult[Accounting]]:
    """Ingest the new files of `run` in parallel tasks and wait, if there are at least two."""
    current_ledger = ledger.load_ledger(run.store)
    new_names = [
        source.name
        for source in find_logs(run.config, current_ledger)
        if not current_ledger.is_source_unchanged(source.name, source.etag)
    ]
    if len(new_names) < 2:
        return []
    batch_size = len(new_names) // _MAX_BATCHES + 1
    futures = []
    for index, names in enumerate(batched(new_names, batch_size, strict=False)):
        is_first = index == 0
        futures.append(ingest_files.submit(run, FileBatch(list(names), now, is_first)))
        if is_first:  # It determines how the files are parsed, so the others wait for it.
            wait_for_result(futures[0])
    return [wait_for_result(future) for future in futures]


def _ingest_batch(run: Run, batch: FileBatch) -> Accounting:
    if not workers.can_read_input("files"):  # This worker joined late, and cannot see them.
        return Accounting()
    with contextlib.suppress(ConfigError, DataError):
        if batch.is_first or ledger.load_ledger(run.store).column_mapping:
            return ingest_logs(run.config, run.store, batch)
    return Accounting()
