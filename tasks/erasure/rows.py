"""Erasing users from the events, their archives and the attribute snapshots."""

from functools import partial

import polars as pl

from nightrec.schemas import columns, layout
from nightrec.schemas.checks import AlarmState
from nightrec.schemas.errors import CorruptDataError
from nightrec.tasks.erasure.erasure_pass import ErasurePass
from nightrec.tasks.event_store import EventStore, event_rows
from nightrec.tasks.event_store.ledger import Ledger
from nightrec.tasks.ingest import snapshots
from nightrec.tasks.store.documents import ALARMS
from nightrec.tasks.store.parquet import read_parquet, to_parquet


def erase_from_events(erasure: ErasurePass) -> None:
    """Rewrite the event and correction files of `erasure.store` without the erased users."""
    history = EventStore.open(erasure.store)
    changed_events: set[tuple] = set()

    def filter_events(events: pl.DataFrame) -> pl.DataFrame:
        retained = event_rows.deduplicate_events(erasure.exclusions.drop_erased(events))
        changed_events.update(
            event_rows.subtract_events(events, retained).select(columns.TIME, columns.ITEM).rows()
        )
        return retained

    def erase_from_file(key: str) -> None:
        try:
            events = history.read_file(key)
        except CorruptDataError as error:
            erasure.receipt.left.append(str(error))
            return
        receipt_field = "events" if key.startswith(layout.EVENTS) else "archived_events"
        if events is None or _drop_erased_events(erasure, events, receipt_field).equals(events):
            return
        if not erasure.is_dry_run:
            history.filter_file(key, filter_events)

    def clear_last_rows(ledger: Ledger) -> None:
        for file in ledger.files.values():
            if file.tail and (file.tail.time, file.tail.item) in changed_events:
                file.tail = None

    erasure.compute.map(
        erase_from_file, [*history.list_keys(), *history.list_keys(layout.CORRECTIONS)]
    )
    if not erasure.is_dry_run:
        history.save_inventory(clear_last_rows)


def erase_from_archives(erasure: ErasurePass) -> None:
    """Rewrite the archived and pending event files of `erasure.store` without the erased users."""
    store = erasure.store

    def erase_from_file(key: str) -> None:
        try:
            events = read_parquet(store, key)
        except CorruptDataError:
            erasure.delete_files("unreadable_files", [key])
            return
        retained = _drop_erased_events(erasure, events, "archived_events")
        if not erasure.is_dry_run and not retained.equals(events):
            store.write(key, to_parquet(retained))

    keys = [*store.list_keys(layout.ARCHIVE), *store.list_keys(layout.PENDING)]
    erasure.compute.map(erase_from_file, filter(layout.is_events_key, keys))
    corrupt_snapshots = [key for key in keys if f"/{layout.ATTRIBUTES}" in key]
    erasure.delete_files("unreadable_files", corrupt_snapshots)


def erase_from_snapshots(erasure: ErasurePass) -> None:
    """Rewrite each snapshot that references an erased user, under a key with the new digest."""
    store = erasure.store
    for key in store.list_keys(layout.ATTRIBUTES):
        table_name = "users" if key.startswith(layout.get_snapshot_prefix("users")) else "items"
        try:
            snapshot = snapshots.read_snapshot(store, key)
        except CorruptDataError:
            erasure.delete_files("unreadable_files", [key])
            continue
        retained = _erase_from_snapshot(erasure, table_name, snapshot)
        if not erasure.is_dry_run and not retained.equals(snapshot):
            new_key = layout.replace_snapshot_digest(
                key, snapshots.compute_snapshot_digest(retained)
            )
            store.write(new_key, to_parquet(retained))
            ALARMS.update(store, partial(_rename_snapshot, key, new_key))
            store.delete([key])


def _drop_erased_events(
    erasure: ErasurePass, events: pl.DataFrame, receipt_field: str
) -> pl.DataFrame:
    """Return `events` without erased users, and add the dropped row count to `receipt_field`."""
    retained = erasure.exclusions.drop_erased(events)
    if retained.height < events.height:
        erasure.find_erased_ids(events[columns.USER])
        erasure.add_count(receipt_field, events.height - retained.height)
    for column in events.select(pl.col(f"^{columns.CONTEXT_PREFIX}.*$")):
        if erasure.exclusions.find_erased_references(column, column.name):
            erasure.add_reference_column(f"logs.{column.name.removeprefix(columns.CONTEXT_PREFIX)}")
    return retained


def _erase_from_snapshot(
    erasure: ErasurePass, table_name: str, snapshot: pl.DataFrame
) -> pl.DataFrame:
    config = erasure.config
    table = snapshots.get_attribute_tables(config).get(table_name)
    is_user_table = table_name == "users"
    if table and not is_user_table and table.shares_rows_with(config.logs):
        # Version 0.2.0 stored every column of the log, including the last buyer's address.
        snapshot = snapshots.drop_unused_columns(config, erasure.store, table_name, snapshot)

    id_name = columns.normalize_column_name(table.id) if table else None
    id_columns = [
        name for name in snapshot.columns if columns.normalize_column_name(name) == id_name
    ]
    if not id_columns and is_user_table:
        # The config has changed since, so any unique column could be the id.
        id_columns = [c.name for c in snapshot if c.drop_nulls().n_unique() == snapshot.height]

    retained = snapshot
    for id_column in id_columns if is_user_table else ():
        erased_ids = erasure.find_erased_ids(retained[id_column])
        retained = retained.filter(~pl.col(id_column).is_in(erased_ids))

    id_column = id_columns[0] if id_columns else ""
    list_separator = table.list_separator if table else "|"
    cleared = erasure.exclusions.erase_from_table(
        retained, id_column, is_user_table, list_separator
    )
    erasure.add_count("snapshot_rows", snapshot.height - cleared.height)
    for column in cleared:
        if not column.equals(retained[column.name]):
            erasure.add_reference_column(f"{table_name}.{column.name}")
    return cleared


def _rename_snapshot(old_key: str, new_key: str, alarms: AlarmState) -> None:
    for table_name, key in alarms.last_valid_snapshots.items():
        if key == old_key:
            alarms.last_valid_snapshots[table_name] = new_key
