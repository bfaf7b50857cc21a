"""Migration from format 1 of the ledger.

Format 1 had no inventory, its event files had no footer checksum, and its quarantine files
contained the text of invalid rows.
"""

from nightrec.schemas import columns, layout
from nightrec.schemas.checksums import compute_sha256
from nightrec.schemas.errors import CorruptDataError
from nightrec.tasks.event_store.ledger import InventoryEntry, Ledger, update_ledger
from nightrec.tasks.store import Store
from nightrec.tasks.store.parquet import from_parquet, read_parquet, to_parquet


def upgrade_ledger(store: Store, ledger: Ledger) -> Ledger:
    """Upgrade and return the format 1 `ledger` of `store`. Event files are not rewritten."""
    if ledger.format_version > 1:
        return ledger
    _remove_quarantined_text(store)
    event_keys = filter(layout.is_events_key, store.list_keys(layout.EVENTS))
    inventory = {key: build_inventory_entry(key, store.read(key) or b"") for key in event_keys}

    def add_inventory(current: Ledger) -> None:
        if current.format_version == 1:  # A concurrent command may have upgraded it.
            current.format_version = layout.LEDGER_VERSION
            current.inventory = inventory

    return update_ledger(store, add_inventory)


def build_inventory_entry(key: str, data: bytes) -> InventoryEntry:
    """Build the inventory entry of `key` from `data`, which has no footer checksum.

    If `data` decodes, it is assumed valid. Otherwise the entry has no checksum, so that reading
    the file raises `CorruptDataError`.
    """
    try:
        row_count = from_parquet(key, data)[columns.USER].len()
    except CorruptDataError:
        return InventoryEntry(rows=0)
    return InventoryEntry(rows=row_count, checksum=compute_sha256([data]))


def _remove_quarantined_text(store: Store) -> None:
    """Drop the `text` column, which is personal data, from all quarantine files in `store`."""
    archived_keys = [
        key for key in store.list_keys(layout.ARCHIVE) if f"/{layout.QUARANTINE}" in key
    ]
    for key in (*store.list_keys(layout.QUARANTINE), *archived_keys):
        try:
            store.write(key, to_parquet(read_parquet(store, key).drop("text", strict=False)))
        except CorruptDataError:
            store.delete([key])
