"""Repair of the corrupt files that `verify_store` detects.

Each replaced or removed document, snapshot and event file is first copied to the archive.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import date
from typing import NamedTuple

import polars as pl

from nightrec.schemas import Config, ConfigError, layout
from nightrec.schemas.errors import CorruptDataError
from nightrec.schemas.hints import Command, HintRenderer, Option
from nightrec.schemas.parsing.events import get_event_schema
from nightrec.tasks.event_store import EventStore, event_rows, format_1, revisions
from nightrec.tasks.event_store.footer_checksum import FOOTER_PREFIX, read_footer
from nightrec.tasks.event_store.ledger import InventoryEntry, Ledger, update_ledger
from nightrec.tasks.event_store.removals import Exclusions
from nightrec.tasks.ingest import logs, snapshots
from nightrec.tasks.ingest.staging import Staging
from nightrec.tasks.maintenance.conversion import measure_overlap
from nightrec.tasks.maintenance.verify import Area, Corruption, verify_store
from nightrec.tasks.store import Store, pointer, releases
from nightrec.tasks.store.documents import REMOVALS
from nightrec.tasks.store.parquet import from_parquet

# A file of format 1 matches the config if its overlap with the source files exceeds this.
_MIN_SOURCE_OVERLAP = 0.5
# A ledger is reconstructed only if at least this fraction of the comparable files matches.
_MIN_MATCHING_FILE_FRACTION = 0.5


class RepairResult(NamedTuple):
    """The result of repairing one file or release. The field names are keys of `verify --json`.

    Attributes:
        key: The file's key, or the release's id.
        outcome: The action taken, or the action required of the user.
        is_whole: Whether the repair is complete, with no data lost.
    """

    key: str
    outcome: str
    is_whole: bool = True


def repair_store(config: Config, store: Store, corruptions: list[Corruption]) -> list[RepairResult]:
    """Repair the `corruptions` that `verify_store` found, from the sources where possible.

    Raises:
        ConfigError: If the ledger is unreadable and the events were ingested under another config.
    """
    results = []
    if _select_keys(corruptions, "ledger"):
        results.append(_reconstruct_ledger(config, store))
        # Without a ledger, the event files could not be verified.
        corruptions = verify_store(config, store).corruptions
    for key in _select_keys(corruptions, "removals"):
        results.append(_reset_removals(store, key))
    if event_keys := _select_keys(corruptions, "events"):
        results += _restore_events(config, store, event_keys)
    if quarantine_keys := _select_keys(corruptions, "quarantine"):
        results += _regenerate_quarantine(config, store, quarantine_keys)
    for key in _select_keys(corruptions, "pointer"):
        results.append(_restore_pointer(store, key))

    snapshot_keys = _select_keys(corruptions, "attributes")
    restored_keys = snapshots.restore_snapshots(config, store, snapshot_keys)
    results += [RepairResult(key, "read again from its file") for key in restored_keys]
    document_keys = _select_keys(corruptions, "documents")
    for key in sorted({*snapshot_keys, *document_keys} - set(restored_keys)):
        _move_to_archive(store, key)
        results.append(RepairResult(key, "moved to the archive"))
    if snapshot_keys:
        snapshots.take_snapshots(config, store)

    results += _delete_corrupt_releases(store, _select_keys(corruptions, "releases"))
    return results


def _select_keys(corruptions: list[Corruption], area: Area) -> list[str]:
    return [corruption.key for corruption in corruptions if corruption.area == area]


def _reconstruct_ledger(config: Config, store: Store) -> RepairResult:
    """Rebuild the ledger from the event files in `store`, if they were ingested under `config`."""
    ledger = Ledger()
    ledger.record_ingest_settings(config)
    with contextlib.suppress(CorruptDataError):  # The next verification reports it.
        ledger.erasures = REMOVALS.load(store).erasures
    schema = get_event_schema(config.logs)
    matches_config = []
    with Staging(config, Exclusions(), logs.find_logs(config, ledger)) as staging:
        event_store = EventStore(store, ledger)
        for key in (*event_store.list_keys(), *event_store.list_keys(layout.CORRECTIONS)):
            data = store.read(key) or b""
            entry = format_1.build_inventory_entry(key, data)
            if footer := read_footer(data):
                entry = InventoryEntry(rows=entry.rows, version=footer.version)
                ledger.generation = max(ledger.generation, footer.version.generation)
                matches_config.append(footer.file_identity == ledger.get_file_identity(key))
            elif FOOTER_PREFIX in data:  # It has a footer with a wrong checksum, so it is corrupt.
                entry.checksum = None
            elif entry.rows and layout.parse_events_day(key) in staging.list_days():
                events = from_parquet(key, data)
                matches_config.append(
                    events.schema == schema
                    and measure_overlap(events, staging) > _MIN_SOURCE_OVERLAP
                )
            ledger.inventory[key] = entry
    if sum(matches_config) < _MIN_MATCHING_FILE_FRACTION * len(matches_config):
        raise ConfigError(
            f"Cannot reconstruct {layout.LEDGER}: the stored events were read with other settings "
            "than the config's.",
            hint="Restore the columns, `where` and the time zone, and repair; then change them "
            "and rebuild.",
        )
    _move_to_archive(store, layout.LEDGER)
    store.write(layout.LEDGER, ledger.to_bytes())
    return RepairResult(layout.LEDGER, "reconstructed from the stored events")


def _reset_removals(store: Store, key: str) -> RepairResult:
    def reset_erasure_count(ledger: Ledger) -> None:
        ledger.erasures = 0

    _move_to_archive(store, key)
    update_ledger(store, reset_erasure_count)
    return RepairResult(key, "lost: restore it, or forget those users again", is_whole=False)


def _restore_events(config: Config, store: Store, corrupt_keys: list[str]) -> list[RepairResult]:
    """Restore the event and correction files `corrupt_keys` from the sources, in one revision."""
    event_store = EventStore.open(store)
    ledger = event_store.ledger
    ingest_config = ledger.restore_ingest_config(config)
    exclusions = Exclusions.from_store(config, store)
    with Staging(ingest_config, exclusions, logs.find_logs(config, ledger)) as staging:
        staging.raise_failures()
        repair = _EventRepair(event_store, staging, corrupt_keys)
        new_ledger = revisions.commit_revision(store, ledger, ledger, repair.generate_files())
        repaired_store = EventStore(store, new_ledger)
        logs.deduplicate_event_ids(repaired_store, staging)
        repaired_store.save_inventory()
    return repair.results


@dataclass
class _EventRepair:
    """Generates the replacements for corrupt event and correction files.

    Attributes:
        event_store: The events before the repair.
        staging: The source files, read under the settings of the stored events.
        corrupt_keys: The files to replace.
        results: One result for each file that `generate_files` has yielded.
    """

    event_store: EventStore
    staging: Staging
    corrupt_keys: list[str]
    results: list[RepairResult] = field(default_factory=list)

    def generate_files(self) -> Iterator[revisions.RevisedFile]:
        """Yield a replacement for each of `corrupt_keys`."""
        for day in sorted(set(map(layout.parse_events_day, self.corrupt_keys)), key=str):
            yield from self._generate_day_files(day)

    def _generate_day_files(self, day: date | None) -> Iterator[revisions.RevisedFile]:
        events_key = layout.get_events_key(day)
        correction_key = layout.get_corrections_key(day)
        no_events = get_event_schema(self.staging.config.logs).to_frame()
        source_events = event_rows.union_events(no_events, self.staging.try_read_events(day))
        stored_events = self._read_valid_rows(events_key)
        correction = self._read_valid_rows(correction_key)

        if correction_key in self.corrupt_keys:
            if stored_events is None:
                correction = event_rows.build_correction(no_events, no_events)
                outcome = HintRenderer().render(t"lost: run {Option('replace')} again")
            else:
                # The correction removed the events that the sources have and the stored day lacks.
                correction = event_rows.build_correction(source_events, stored_events)
                outcome = "derived from its day's events"
            self.results.append(RepairResult(correction_key, outcome, stored_events is not None))
            yield correction_key, correction

        if events_key in self.corrupt_keys:
            events = event_rows.union_events(source_events, stored_events)
            if correction is not None:
                _, added_events = event_rows.split_correction(correction)
                events = event_rows.apply_correction(events, correction)
                events = event_rows.union_events(events, added_events)
            self.results.append(self._describe_restored_events(events_key, events.height))
            yield events_key, events

    def _read_valid_rows(self, key: str) -> pl.DataFrame | None:
        """Return the rows of `key`, or None if it is missing or fails a footer check.

        The rows of a stale file version are valid.
        """
        if key not in self.corrupt_keys:
            return self.event_store.read_file(key)
        data = self.event_store.store.read(key) or b""
        footer = read_footer(data)
        if footer and footer.file_identity == self.event_store.ledger.get_file_identity(key):
            return from_parquet(key, data)
        return None

    def _describe_restored_events(self, key: str, restored_count: int) -> RepairResult:
        lost_count = self.event_store.ledger.get_inventory_entry(key).rows - restored_count
        outcome = f"{restored_count:,} events restored"
        if lost_count > 0:
            outcome += f"; {lost_count:,} are in no file any more"
        return RepairResult(key, outcome, is_whole=lost_count <= 0)


def _regenerate_quarantine(config: Config, store: Store, keys: list[str]) -> list[RepairResult]:
    """Regenerate the quarantine files `keys` by re-ingesting their source files."""

    def mark_sources_unread(ledger: Ledger) -> None:
        ledger.quarantined = {
            digest: invalid_count
            for digest, invalid_count in ledger.quarantined.items()
            if layout.get_quarantine_key(digest) not in keys
        }

    event_store = EventStore.open(store)
    event_store.save_inventory(mark_sources_unread)
    store.delete(keys)
    logs.ingest_logs(event_store.ledger.restore_ingest_config(config), store)
    return [RepairResult(key, "regenerated, if its source file still exists") for key in keys]


def _restore_pointer(store: Store, key: str) -> RepairResult:
    if pointer.restore_pointer(store):
        return RepairResult(key, "restored from the log")
    return RepairResult(key, "lost: run again", is_whole=False)


def _delete_corrupt_releases(store: Store, release_ids: list[str]) -> list[RepairResult]:
    """Delete the releases in `release_ids`, except the live release."""
    live = pointer.read_pointer(store)
    results = []
    for release in release_ids:
        if live and live.release == release:
            hint = t"it is live, so publish another with {Command('run')}, or roll back"
            results.append(RepairResult(release, HintRenderer().render(hint), is_whole=False))
        else:
            releases.delete_release(store, release)
            results.append(RepairResult(release, "deleted; a backfill of its date builds it again"))
    return results


def _move_to_archive(store: Store, key: str) -> None:
    data = store.read(key)
    if data is not None:
        store.write(layout.get_archive_key(layout.create_revision_name(), key), data)
        store.delete([key])
