"""Selection of the newest item and user tables that pass their check, whatever a run's date."""

from datetime import UTC, datetime, timedelta
from typing import NamedTuple

import polars as pl

from nightrec.schemas import DataError, NightrecError, columns
from nightrec.schemas.checks import AlarmState, Check
from nightrec.schemas.parsing.events import normalize_stored_events
from nightrec.tasks.data_checks import tables
from nightrec.tasks.event_store import EventStore
from nightrec.tasks.ingest.snapshots import Snapshots, get_attribute_tables, take_snapshots
from nightrec.tasks.runtime import Run
from nightrec.tasks.store.documents import ALARMS

_RECENT_PERIOD = timedelta(days=1)


class NewestTables(NamedTuple):
    """The snapshots that a live release must obey.

    Attributes:
        snapshot_keys: The key of each table's newest snapshot that passed or was accepted.
        failed_checks: For each table whose newest snapshot failed its check, that check.
    """

    snapshot_keys: dict[str, str]
    failed_checks: list[Check]

    def describe_failures(self) -> str:
        """Return a message that states each of `failed_checks`, or "" if there is none."""
        return " ".join(
            f'The check "{check.name}" failed. {check.detail}' for check in self.failed_checks
        )


def try_take_snapshots(run: Run) -> list[str]:
    """Take a snapshot of each table whose source is readable. Return a warning for each other."""
    warnings = []
    for table_name in get_attribute_tables(run.config):
        try:
            take_snapshots(run.config, run.store, table_name)
        except (NightrecError, OSError) as error:
            cause = error.message if isinstance(error, NightrecError) else f"{error}."
            warnings.append(
                f"The {table_name} table cannot be read, so its stored snapshot is used. {cause}"
            )
    return warnings


def select_newest_tables(run: Run, accept: bool = False) -> NewestTables:
    """Check the stored snapshots that are newer than the last valid ones, and record the result.

    Args:
        run: Provides the config and the store. Its date is ignored.
        accept: Whether to record a newest snapshot as valid even if it fails its check.

    Raises:
        DataError: If a table has no snapshot, or a snapshot that must be checked is corrupt.
    """
    last_valid_keys = ALARMS.load(run.store).last_valid_snapshots
    result = NewestTables({}, [])
    for table_name, table in get_attribute_tables(run.config).items():
        snapshots = Snapshots(run.store, table_name, table)
        for key in reversed(snapshots.keys):
            failed_checks = _find_failed_checks(
                run, snapshots, key, last_valid_keys.get(table_name)
            )
            if key == snapshots.keys[-1]:
                result.failed_checks.extend(failed_checks)
            if accept or not failed_checks:
                result.snapshot_keys[table_name] = key
                break

    def record_valid_keys(alarms: AlarmState) -> None:
        valid_keys = alarms.last_valid_snapshots
        for table_name, key in result.snapshot_keys.items():
            valid_keys[table_name] = max(key, valid_keys.get(table_name, key))

    if not result.snapshot_keys.items() <= last_valid_keys.items():
        ALARMS.update(run.store, record_valid_keys)
    return result


def _find_failed_checks(
    run: Run, snapshots: Snapshots, key: str, last_valid_key: str | None
) -> list[Check]:
    reference_key = tables.select_reference_key(snapshots, key, last_valid_key)
    if key == reference_key or not run.config.checks.enabled:
        return []
    try:
        recent_ids = _read_recent_ids(run, snapshots.table_name)
    except DataError:  # A rollback must not depend on the event files.
        recent_ids = snapshots.read_rows(reference_key)[snapshots.table.id]
    max_loss = run.config.checks.max_table_loss
    findings = tables.check_table(snapshots, key, reference_key, recent_ids, max_loss)
    return [finding.check for finding in findings if not finding.check.passed]


def _read_recent_ids(run: Run, table_name: str) -> pl.Series:
    """Return the id in `table_name` of each stored event of the log's last 24 hours.

    For a log without times, the ids of all events are returned.
    """
    column = columns.ITEM if table_name == "items" else columns.USER
    event_store = EventStore.open(run.store)
    end_time = datetime.now(UTC)
    start_time = None
    if last_time := event_store.find_last_regular_event_time(end_time):
        start_time = last_time - _RECENT_PERIOD
        end_time = last_time + timedelta(microseconds=1)

    def select_ids(events: pl.DataFrame) -> pl.DataFrame:
        if start_time:
            events = events.filter(pl.col(columns.TIME) > start_time)
        return normalize_stored_events(events, run.config.logs).select(column)

    daily_ids = event_store.load_days(end_time, select_ids, run.compute, start_time)
    return pl.concat(daily_ids)[column] if daily_ids else pl.Series(dtype=pl.String)
