"""Erasure of users: a durable erasure record, followed by a resumable pass over the store."""

import contextlib
from collections.abc import Collection, Iterator

import polars as pl

from nightrec.schemas import Config, ConfigError, layout
from nightrec.schemas.removals import Removals
from nightrec.tasks.erasure import revisions, rows
from nightrec.tasks.erasure.erasure_pass import ErasurePass
from nightrec.tasks.erasure.receipt import Receipt
from nightrec.tasks.erasure.writers import list_writers, register_writer
from nightrec.tasks.event_store import EventStore, removals
from nightrec.tasks.event_store.removals import Exclusions
from nightrec.tasks.event_store.user_references import UserColumns, canonicalize_user_ids
from nightrec.tasks.store import Store, releases
from nightrec.tasks.store.documents import REMOVALS
from nightrec.tasks.store.temp_directories import delete_abandoned_directories
lazy from nightrec.tasks.export.exports import export_live

# Increment this when a pass covers more data, so that earlier erasures are rerun.
_PASS_VERSION = 2


def erase_users(
    config: Config, store: Store, user_ids: Collection[str], dry_run: bool = False
) -> Receipt:
    """Erase `user_ids` from `store` and the exports, and exclude them from later ingests.

    Raises:
        ConfigError: If the store is empty, which suggests that `config.store` is incorrect.
    """
    if not EventStore.open(store).ledger.column_mapping:
        raise ConfigError(
            f"Nothing is stored in {store.get_location()}.", hint="Check `store` in the config."
        )
    canonical_ids = _canonicalize_ids(user_ids)
    receipt = Receipt(dry_run=dry_run, users=len(canonical_ids))
    if dry_run:
        user_columns = UserColumns.from_config(config)
        exclusions = Exclusions(hashes=frozenset(canonical_ids), user_columns=user_columns)
        revision = removals.load_removals(store).erasures + 1
        erasure = ErasurePass(config, store, exclusions, revision, receipt)
        _run_erasure_pass(erasure)
        found_ids = erasure.found_ids
    else:
        removals.record_erasure(store, canonical_ids)
        _record_overlapping_writers(store)
        found_ids = _erase_from_store(config, store, receipt)
        _erase_from_exports(config, store)
    receipt.not_found = len(canonical_ids - _canonicalize_ids(found_ids))
    return receipt


def resume_erasure(config: Config, store: Store) -> None:
    """Resume an erasure in `store` that was interrupted or overlapped a concurrent writer."""
    delete_abandoned_directories()
    record = removals.load_removals(store)
    if not record.users:
        return
    is_interrupted = not record.is_finished and not record.is_store_clean
    if is_interrupted:
        _record_overlapping_writers(store)
    if (
        is_interrupted
        or record.overlapping_writers
        or record.pass_version < _PASS_VERSION
        or not _verify_new_releases(config, store, record)
    ):
        _erase_from_store(config, store, Receipt())
    _erase_from_exports(config, store)


@contextlib.contextmanager
def guard_against_erasures(config: Config, store: Store) -> Iterator[None]:
    """Register a writer of `store` for the context, and rerun overlapping erasures on exit."""
    resume_erasure(config, store)
    try:
        with register_writer(store):
            yield
    finally:
        resume_overlapping_erasure(config, store)


def resume_overlapping_erasure(config: Config, store: Store) -> None:
    """Rerun the last erasure if a writer of `store` overlapped it, and so may have undone it."""
    if REMOVALS.load(store).overlapping_writers:
        resume_erasure(config, store)


def _canonicalize_ids(user_ids: Collection[str]) -> set[str]:
    return set(canonicalize_user_ids(pl.Series(list(user_ids), dtype=pl.String)))


def _record_overlapping_writers(store: Store) -> None:
    """Add the active writers of `store` to `Removals.overlapping_writers`.

    A writer that starts later loads the erasure record before its first read.
    """
    writers = list_writers(store)

    def add_writers(record: Removals) -> None:
        record.overlapping_writers = sorted({*record.overlapping_writers, *writers})

    REMOVALS.update(store, add_writers)


def _verify_new_releases(config: Config, store: Store, record: Removals) -> bool:
    """Return whether all releases outside `record.clean_releases` are free of erased ids.

    If so, those releases are added to `Removals.clean_releases`.
    """
    release_ids = releases.list_release_ids(store)
    erasure = ErasurePass(
        config, store, Exclusions.from_store(config, store), record.erasures, Receipt()
    )
    new_releases = set(release_ids) - set(record.clean_releases)
    if not all(revisions.is_release_sanitized(erasure, release) for release in new_releases):
        return False

    def mark_releases_clean(current: Removals) -> None:
        if current.erasures == record.erasures:
            current.clean_releases = sorted(release_ids)

    REMOVALS.update(store, mark_releases_clean)
    return True


def _erase_from_store(config: Config, store: Store, receipt: Receipt) -> set[str]:
    """Repeat erasure passes until none overlaps a new erasure. Return the ids found in `store`."""

    def mark_erasure_unfinished(record: Removals) -> None:
        record.is_finished = False
        record.is_store_clean = False

    found_ids: set[str] = set()
    while True:
        record = REMOVALS.update(store, mark_erasure_unfinished)
        ended_writers = set(record.overlapping_writers) - set(list_writers(store))
        receipt.left = []
        erasure = ErasurePass(
            config, store, Exclusions.from_store(config, store), record.erasures, receipt
        )
        clean_releases = _run_erasure_pass(erasure)
        found_ids |= erasure.found_ids
        if _record_erasure_pass(erasure, clean_releases, ended_writers):
            return found_ids


def _run_erasure_pass(erasure: ErasurePass) -> list[str]:
    """Apply `erasure` to every store area, releases first. Return the clean release ids."""
    clean_releases = revisions.erase_from_releases(erasure)
    rows.erase_from_events(erasure)
    rows.erase_from_archives(erasure)
    rows.erase_from_snapshots(erasure)
    erasure.delete_files("saved_work", erasure.store.list_keys(layout.CACHE))
    if not erasure.is_dry_run:
        erasure.store.delete_incomplete_writes(erasure.start_time)
        delete_abandoned_directories()
    return clean_releases


def _record_erasure_pass(
    erasure: ErasurePass, clean_releases: list[str], ended_writers: set[str]
) -> bool:
    """Persist the result of `erasure`. Return False if another erasure was recorded during it."""
    existing_releases = set(releases.list_release_ids(erasure.store))

    def update_record(record: Removals) -> None:
        if record.erasures == erasure.revision:
            record.clean_releases = sorted(existing_releases.intersection(clean_releases))
            record.overlapping_writers = sorted(set(record.overlapping_writers) - ended_writers)
            record.is_store_clean = not erasure.receipt.left
            record.pass_version = _PASS_VERSION

    return REMOVALS.update(erasure.store, update_record).erasures == erasure.revision


def _erase_from_exports(config: Config, store: Store) -> None:
    """Update `config.exports`, and mark the erasure in `store` finished if no export fails."""
    record = REMOVALS.load(store)
    if record.is_finished:
        return
    if config.exports and any(result.error for result in export_live(config, store)):
        return

    def mark_erasure_finished(current: Removals) -> None:
        if current.erasures == record.erasures:
            current.is_finished = current.is_store_clean

    REMOVALS.update(store, mark_erasure_finished)
