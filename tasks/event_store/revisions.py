"""Atomic changes to the event files of many days: a correction, a rebuild or a repair.

A revision stages its files under `pending/`, and commits with one conditional write of the ledger.
The files are then moved to their keys, by the same command or by the next that opens the store. So
after a kill the revision either has no effect, or is completed later.
"""

from collections.abc import Iterable
from functools import partial

import polars as pl

from nightrec.schemas import StoreError, layout
from nightrec.tasks.event_store.footer_checksum import (
    FileVersion,
    Footer,
    read_footer,
    write_with_footer,
)
from nightrec.tasks.event_store.ledger import InventoryEntry, Ledger, update_ledger
from nightrec.tasks.store import Store

# The key and the new rows of one file of a revision.
type RevisedFile = tuple[str, pl.DataFrame]


def create_conflict_error() -> StoreError:
    """Create the `StoreError` for a ledger that a concurrent command has modified."""
    return StoreError(
        "Another command changed the stored events concurrently.", hint="Run this command again."
    )


def commit_revision(
    store: Store, expected_ledger: Ledger, new_ledger: Ledger, files: Iterable[RevisedFile]
) -> Ledger:
    """Replace the ledger and `files` atomically, and archive the replaced files.

    Args:
        store: The store to change.
        expected_ledger: The ledger from which `files` were computed.
        new_ledger: The ledger to commit. The generation and inventory of a copy are updated.
        files: The new files. Consumed one at a time, to bound memory use.

    Returns:
        The stored ledger after the revision.

    Raises:
        StoreError: If the stored ledger no longer equals `expected_ledger`.
    """
    revision_name = layout.create_revision_name()
    version = FileVersion(expected_ledger.generation + 1, writes=0)
    new_ledger = new_ledger.model_copy(
        update={"generation": version.generation, "pending": revision_name}, deep=True
    )
    for key, rows in files:
        old_data = store.read(key)
        if old_data is not None:
            store.write(layout.get_archive_key(revision_name, key), old_data)
        footer = Footer(version, new_ledger.get_file_identity(key))
        store.write(layout.get_pending_key(revision_name, key), write_with_footer(rows, footer))
        new_ledger.inventory[key] = InventoryEntry(rows=rows.height, version=version)

    def replace_ledger(data: bytes | None) -> bytes:
        if Ledger.from_bytes_or_default(layout.LEDGER, data) != expected_ledger:
            raise create_conflict_error()
        return new_ledger.to_bytes()

    store.update(layout.LEDGER, replace_ledger)
    return finish_revision(store, new_ledger)


def finish_revision(store: Store, ledger: Ledger) -> Ledger:
    """Move the files of the revision `ledger.pending` to their keys. Return the new ledger.

    This is idempotent, and several commands may run it concurrently.
    """
    while ledger.pending:  # Another command can commit the next revision during an iteration.
        revision_name = ledger.pending
        prefix = layout.get_pending_key(revision_name)
        pending_keys = store.list_keys(prefix)
        for pending_key in pending_keys:
            read_new_content = partial(
                _read_pending_file_unless_moved, store, pending_key, ledger.generation
            )
            store.update(pending_key.removeprefix(prefix), read_new_content)
        ledger = update_ledger(store, partial(_clear_pending_revision, revision_name))
        store.delete(pending_keys)
    return ledger


def _read_pending_file_unless_moved(
    store: Store, pending_key: str, generation: int, target_data: bytes | None
) -> bytes | None:
    """Return the content of `pending_key`, or None if `target_data` is at `generation` or later."""
    footer = read_footer(target_data) if target_data else None
    if footer and footer.version.generation >= generation:
        return None
    return store.read(pending_key)


def _clear_pending_revision(revision_name: str, ledger: Ledger) -> None:
    if ledger.pending == revision_name:
        ledger.pending = None
